/* The kernels for any processor, in 128-bit vectors that the compiler maps to its instructions, such as NEON. */
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#if !defined(DOT_PRODUCT)
#define RUN run_portable
#endif
#define LANES 4
#define TILE_VECTORS 4
#define TILE_STEPS 1
#define GROUPED_ROWS 2
#define GROUPED_VECTORS 2
#define SIGNED_LEVELS 1
#define SHORT_SUMS 0
#include "vector.h"

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef int8_t byte_pairs __attribute__((vector_size(2 * LANES)));

INLINE floats splat(float value) { return (floats){value, value, value, value}; }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }

INLINE pairs load_byte_pairs(const void *source) {
    byte_pairs stored;
    memcpy(&stored, source, sizeof stored);
    return __builtin_convertvector(stored, pairs);
}

INLINE floats load_float8s(const void *source) {
    int16_t widened[LANES];
    for (int i = 0; i < LANES; i++) widened[i] = (int16_t)(((const int8_t *)source)[i] * 128 & ~0x4000);
    return load_halves(widened);
}

INLINE ints load_bytes(const void *source) { return (ints)(splat_quad(source) << (words){24, 16, 8, 0}) >> 24; }

INLINE pairs look_up_grid(const uint16_t grid[GRID], const uint8_t *stored, int byte, pairs odd) {
    pairs found = {0};
    UNROLL for (int h = 0; h < 2 * LANES; h++) found[h] = (int16_t)grid[2 * stored[2 * h + byte] + odd[h]];
    return found;
}

INLINE ints as_multipliers(ints values) { return values; }
INLINE ints add_multiples(ints totals, ints sums, ints multipliers) { return totals + sums * multipliers; }

#if defined(__aarch64__)
/* Each of these is an instruction or two there, which no compiler reliably finds in the arithmetic below. */
INLINE floats fused(floats a, floats b, floats c) { return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE floats load_halves(const void *source) { return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source))); }

INLINE void store_halves(void *destination, floats values) {
    vst1_u16(destination, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)values)));
}

INLINE ints add_products(ints sums, pairs weights, pairs inputs) {
    int16x8_t left = (int16x8_t)weights, right = (int16x8_t)inputs;
    return sums + (ints)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}

INLINE words look_up(const uint8_t table[16], words indices) { return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices); }

INLINE ints add_quad(ints sums, words levels, words inputs) {
    int8x16_t left = (int8x16_t)levels, right = (int8x16_t)inputs;
#if defined(DOT_PRODUCT)
    /* In assembly, since compilers differ in whether a pragma unlocks the intrinsic. */
    __asm__(".arch_extension dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(left), "w"(right));
    return sums;
#else
    /* Inputs are never -128, so a pair of products fits in 16 bits. */
    int16x8_t both = vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
    return (ints)vpadalq_s16((int32x4_t)sums, both);
#endif
}

#if defined(MATRIX_PRODUCT)
/* Between four outputs of each of two rows, and two outputs of both rows in each vector. */
INLINE void transpose_halves(ints *first, ints *second) {
    const int64x2_t upper = (int64x2_t)*first, lower = (int64x2_t)*second;
    *first = (ints)vzip1q_s64(upper, lower);
    *second = (ints)vzip2q_s64(upper, lower);
}

/* Two quads of levels with two rows of inputs. The sums are as transpose_halves leaves them. */
INLINE void add_quad_pairs(ints *first, ints *second, const words levels[2], const int8_t *upper, const int8_t *lower) {
    const int8x16_t inputs = vcombine_s8(vld1_s8(upper), vld1_s8(lower));
    const uint32x4_t early = (uint32x4_t)levels[0], late = (uint32x4_t)levels[1];
    __asm__(".arch_extension i8mm\nsmmla %0.4s, %1.16b, %2.16b" : "+w"(*first) : "w"(inputs), "w"(vzip1q_u32(early, late)));
    __asm__(".arch_extension i8mm\nsmmla %0.4s, %1.16b, %2.16b" : "+w"(*second) : "w"(inputs), "w"(vzip2q_u32(early, late)));
}
#endif
#else
INLINE floats fused(floats a, floats b, floats c) {
    return (floats){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]), fmaf(a[3], b[3], c[3])};
}

INLINE floats load_halves(const void *source) {
    halves stored;
    memcpy(&stored, source, sizeof stored);
    words bits = __builtin_convertvector(stored, words), magnitude = bits & 0x7fff;
    floats normal = (floats)((magnitude << 13) + (112u << 23));
    floats subnormal = __builtin_convertvector((ints)magnitude, floats) * 0x1p-24f;
    words not_finite = (words)(magnitude >= 0x7c00) & 0x7f800000u;
    return (floats)((words)choose(magnitude < 0x400, subnormal, normal) | not_finite | (bits & 0x8000) << 16);
}

INLINE void store_halves(void *destination, floats values) {
    words magnitude = (words)values & 0x7fffffffu;
    words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so this addition does the rounding. */
    words subnormal = (words)((floats)magnitude + 0.5f) - (126u << 23);
    words bits = (words)choose(magnitude < 113u << 23, (floats)subnormal, (floats)normal);
    halves stored = __builtin_convertvector(bits | ((words)values >> 16 & 0x8000), halves);
    memcpy(destination, &stored, sizeof stored);
}

INLINE ints add_products(ints sums, pairs weights, pairs inputs) {
    const ints low = ((ints)((words)weights << 16) >> 16) * ((ints)((words)inputs << 16) >> 16);
    return sums + low + ((ints)weights >> 16) * ((ints)inputs >> 16);
}

INLINE words look_up(const uint8_t table[16], words indices) {
    for (uint8_t *byte = (uint8_t *)&indices; byte < (uint8_t *)(&indices + 1); byte++) *byte = table[*byte];
    return indices;
}

INLINE ints add_quad(ints sums, words levels, words inputs) {
    /* Inputs are never -128, so a pair of products fits in 16 bits. */
    const pairs even = ((pairs)(levels << 8) >> 8) * ((pairs)(inputs << 8) >> 8);
    const words both = (words)(even + ((pairs)levels >> 8) * ((pairs)inputs >> 8));
    return sums + ((ints)(both << 16) >> 16) + ((ints)both >> 16);
}
#endif

#include "interpreter.h"
