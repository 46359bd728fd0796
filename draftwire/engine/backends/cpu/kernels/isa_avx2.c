/* The kernels for AVX2 with FMA and F16C. */
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define RUN run_avx2
#define LANES 8
#define TILE_VECTORS 2
#define TILE_STEPS 8
#include "vector.h"

INLINE floats splat(float value) { return _mm256_set1_ps(value); }
INLINE floats fused(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE floats load_halves(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }
INLINE pairs load_byte_pairs(const void *source) { return (pairs)_mm256_cvtepi8_epi16(_mm_loadu_si128(source)); }

INLINE void store_halves(void *destination, floats values) {
    _mm_storeu_si128(destination, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE ints add_products(ints sums, pairs weights, int32_t inputs) {
    return sums + (ints)_mm256_madd_epi16((__m256i)weights, _mm256_set1_epi32(inputs));
}

#include "interpreter.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
