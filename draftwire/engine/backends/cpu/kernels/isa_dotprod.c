/* The portable kernels again, for Arm processors that have the dot product instructions. */
#if defined(__aarch64__)
#if !defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define RUN run_dotprod
#define DOT_PRODUCT
#include "isa_portable.c"
#endif
