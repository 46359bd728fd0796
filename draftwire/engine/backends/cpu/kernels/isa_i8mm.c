/* The portable kernels again, for Arm processors that also multiply small matrices of bytes. */
#include "program.h"

#if defined(HAS_I8MM)
#if !defined(__clang__) && !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define RUN run_i8mm
#define DOT_PRODUCT
#define MATRIX_PRODUCT
#include "isa_portable.c"
#endif
