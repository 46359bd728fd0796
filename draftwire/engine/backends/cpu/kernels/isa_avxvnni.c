/* The AVX2 kernels again, for processors that have VNNI without AVX-512. */
#include "program.h"

#if defined(HAS_AVXVNNI)
/* AVX-512 has the same instructions in another encoding, so a test can run these kernels there by choosing that. */
#if !defined(VNNI_ENCODING)
#define VNNI_ENCODING "%{vex%} "
#endif

#define RUN run_avxvnni
#define VNNI
#include "isa_avx2.c"
#endif
