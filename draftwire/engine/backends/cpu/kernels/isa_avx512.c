/* The kernels for AVX-512 with VNNI. */
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#endif

#define RUN run_avx512
#define LANES 16
#define TILE_VECTORS 4
#define TILE_STEPS 1
#define GROUPED_ROWS 2
#define GROUPED_VECTORS 2
#define SIGNED_LEVELS 0
#define SHORT_SUMS 1
#include "vector.h"

INLINE floats splat(float value) { return _mm512_set1_ps(value); }
INLINE floats fused(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats smaller(floats a, floats b) { return _mm512_min_ps(a, b); }
INLINE floats load_halves(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }
INLINE ints load_bytes(const void *source) { return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(source)); }
INLINE pairs load_byte_pairs(const void *source) { return (pairs)_mm512_cvtepi8_epi16(_mm256_loadu_si256(source)); }

INLINE void store_halves(void *destination, floats values) {
    _mm256_storeu_si256(destination, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE ints add_products(ints sums, pairs weights, pairs inputs) {
    /* With the intrinsic, GCC 12 copies every sum to another register and back on each step. */
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}

INLINE floats load_float8s(const void *source) {
    return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(source)), 7) & _mm256_set1_epi16(~0x4000));
}

INLINE words look_up(const uint8_t table[16], words indices) {
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

/* One permutation chooses among 64 rows. */
INLINE pairs look_up_grid(const uint16_t grid[GRID], const uint8_t *stored, int byte, pairs odd) {
    const words both = (words)load(stored), rows = ((byte ? both >> 7 : both << 1) & 0x01fe01feu) | (words)odd;
    __m512i found[GRID / 64];
    UNROLL for (int i = 0; i < GRID / 64; i++)
        found[i] = _mm512_permutex2var_epi16((__m512i)load(grid + 64 * i), (__m512i)rows, (__m512i)load(grid + 64 * i + 32));
    UNROLL for (int bit = 6; bit < 9; bit++) {
        const __mmask32 is_set = _mm512_test_epi16_mask((__m512i)rows, _mm512_set1_epi16(1 << bit));
        UNROLL for (int i = 0; i < GRID / 2 >> bit; i++) found[i] = _mm512_mask_blend_epi16(is_set, found[2 * i], found[2 * i + 1]);
    }
    return (pairs)found[0];
}

INLINE ints add_quad(ints sums, words levels, words inputs) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(inputs));
    return sums;
}

/* A 16-bit product costs a third of what a 32-bit one and its addition do. The sums' high halves are times 0. */
INLINE ints as_multipliers(ints values) { return values & 0xffff; }

INLINE ints add_multiples(ints totals, ints sums, ints multipliers) {
    return add_products(totals, (pairs)sums, (pairs)multipliers);
}

#include "interpreter.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
