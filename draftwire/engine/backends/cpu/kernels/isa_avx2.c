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

#if defined(VNNI)
#define GROUPED_ROWS 4
#define SHORT_SUMS 1
#else
#define RUN run_avx2
#define GROUPED_ROWS 1
#define SHORT_SUMS 2
#endif
#define LANES 8
#define TILE_VECTORS 2
#define TILE_STEPS 8
#define GROUPED_VECTORS 1
#define SIGNED_LEVELS 0
#include "vector.h"

INLINE floats splat(float value) { return _mm256_set1_ps(value); }
INLINE floats fused(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm256_min_ps(a, b); }
INLINE floats load_halves(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }
INLINE ints load_bytes(const void *source) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(source)); }
INLINE pairs load_byte_pairs(const void *source) { return (pairs)_mm256_cvtepi8_epi16(_mm_loadu_si128(source)); }

INLINE void store_halves(void *destination, floats values) {
    _mm_storeu_si128(destination, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE floats load_float8s(const void *source) {
    return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(source)), 7) & _mm_set1_epi16(~0x4000));
}

INLINE words look_up(const uint8_t table[16], words indices) {
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)indices);
}

/* For each lane, the two rows of the grid that its first byte numbers. */
INLINE __m256i grid_row_pairs(const uint16_t grid[GRID], const uint8_t *stored) {
    __m256i found[LANES];
    UNROLL for (int i = 0; i < LANES; i++) found[i] = (__m256i)splat_quad(grid + 2 * stored[4 * i]);
    UNROLL for (int i = 0; i < LANES; i += 2) found[i] = _mm256_blend_epi32(found[i], found[i + 1], 0xaa);
    UNROLL for (int i = 0; i < LANES; i += 4) found[i] = _mm256_blend_epi32(found[i], found[i + 2], 0xcc);
    return _mm256_blend_epi32(found[0], found[4], 0xf0);
}

INLINE pairs look_up_grid(const uint16_t grid[GRID], const uint8_t *stored, int byte, pairs odd) {
    const __m256i low = grid_row_pairs(grid, stored + byte), high = grid_row_pairs(grid, stored + 2 + byte);
    const __m256i even_rows = _mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xaa);
    const __m256i odd_rows = _mm256_blend_epi16(_mm256_srli_epi32(low, 16), high, 0xaa);
    return (pairs)_mm256_blendv_epi8(even_rows, odd_rows, (__m256i)-odd);
}

#if defined(VNNI)
/* In assembly, since compilers differ in what they call these, and GCC 12 copies every sum around the intrinsics. */
INLINE ints add_products(ints sums, pairs weights, pairs inputs) {
    __asm__(VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
}

INLINE ints add_quad(ints sums, words levels, words inputs) {
    __asm__(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(levels), "x"(inputs));
    return sums;
}

INLINE ints as_multipliers(ints values) { return values & 0xffff; }
#else
INLINE ints add_products(ints sums, pairs weights, pairs inputs) {
    return sums + (ints)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs);
}

INLINE ints add_quad(ints sums, words levels, words inputs) {
    __m256i result = _mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)levels, (__m256i)inputs));
    __asm__("" : "+x"(result)); /* or compilers make all the products first, and run out of registers */
    return (ints)result;
}

INLINE ints as_multipliers(ints values) {
    const __m256i low_half_twice = _mm256_set_epi64x(0x0d0c0d0c09080908, 0x0504050401000100,
                                                     0x0d0c0d0c09080908, 0x0504050401000100);
    return (ints)_mm256_shuffle_epi8((__m256i)values, low_half_twice);
}
#endif

INLINE ints add_multiples(ints totals, ints sums, ints multipliers) {
    return add_products(totals, (pairs)sums, (pairs)multipliers);
}

#include "interpreter.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
