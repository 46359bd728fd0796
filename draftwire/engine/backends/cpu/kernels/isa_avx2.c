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
#define GROUPED_ROWS 1
#define GROUPED_VECTORS 1
#define SIGNED_LEVELS 0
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

INLINE floats load_float8s(const void *source) {
    return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(source)), 7) & _mm_set1_epi16(~0x4000));
}

INLINE words look_up(const uint8_t table[16], words bytes) {
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)bytes);
}

/* As many as 16 bits can add up. One pair of 8-bit levels can overflow them, so those go as two halves. */
INLINE int quads_at_once(int bits) { return bits == 8 ? 8 : 8 >> (bits - 4); }

INLINE pairs pair_products(words levels, words inputs) { return (pairs)_mm256_maddubs_epi16((__m256i)levels, (__m256i)inputs); }

INLINE ints add_quads(int bits, ints sums, const words *levels, const int8_t *inputs) {
    pairs low = {0}, high = {0};
    UNROLL for (int q = 0; q < quads_at_once(bits); q++) {
        const words quad = splat_quad(inputs + 4 * q);
        low += pair_products(bits == 8 ? levels[q] & 0x0f0f0f0fu : levels[q], quad);
        if (bits == 8) high += pair_products(levels[q] >> 4 & 0x0f0f0f0fu, quad);
    }
    sums = add_products(sums, low, 0x00010001);
    return bits == 8 ? add_products(sums, high, 0x00100010) : sums;
}

#include "interpreter.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
