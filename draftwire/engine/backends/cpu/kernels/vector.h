/* Vectors of LANES floats, and the arithmetic that every instruction set shares.
 *
 * Lanes hold different outputs, never parts of one sum, so the width of a vector cannot change a result.
 * Before including this, an isa_*.c file defines the following; after it, the functions declared here.
 *
 *     LANES
 *     TILE_VECTORS, TILE_STEPS        the width of a tile of TILE rows, and how far its loop is unrolled
 *     GROUPED_ROWS, GROUPED_VECTORS   the tile of a GROUPED matrix
 *     SIGNED_LEVELS                   whether add_quad reads a level as a signed byte
 *     SHORT_SUMS                      how many 16-bit sums add_multiples reads from a lane; 0 if it reads one of 32 bits */
#pragma once

#include <math.h>
#include <string.h>

#include "program.h"

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#if defined(__clang__)
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
#else
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif

#if defined(__x86_64__) && LANES == 4
/* On x86 the portable kernels are only a reference, and unrolling them would double the time to build. */
#define UNROLL NO_UNROLL
#elif defined(__clang__)
/* Given a count, clang unrolls before it knows the loop's length, and a tile's sums then stay in memory. */
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

/* Calls `call` with a constant row count first, so that each count gets its own register allocation. */
#define WITH_CONSTANT_ROWS(rows, call, ...)    \
    switch (rows) {                            \
    case 1: call(1, __VA_ARGS__); break;       \
    case 2: call(2, __VA_ARGS__); break;       \
    case 3: call(3, __VA_ARGS__); break;       \
    case 4: call(4, __VA_ARGS__); break;       \
    case 5: call(5, __VA_ARGS__); break;       \
    default: call(TILE, __VA_ARGS__); break;   \
    }

enum { LINE = 64 }; /* bytes in a line of the processor's cache */

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int16_t pairs __attribute__((vector_size(4 * LANES))); /* two to a lane */
typedef int8_t bytes __attribute__((vector_size(4 * LANES)));  /* four to a lane */

INLINE floats splat(float value);
INLINE floats fused(floats a, floats b, floats c); /* a * b + c, rounded once */
INLINE floats larger(floats a, floats b);          /* b, if either is NaN */
INLINE floats smaller(floats a, floats b);         /* likewise */
INLINE floats load_halves(const void *source);
INLINE void store_halves(void *destination, floats values); /* to nearest even; values are in range */
INLINE ints load_bytes(const void *source);                 /* signed, one to a lane */
INLINE pairs load_byte_pairs(const void *source);
INLINE ints add_products(ints sums, pairs weights, pairs inputs); /* of each lane's two pairs */
INLINE floats load_float8s(const void *source);                   /* E4M3, each divided by 256 */
INLINE words look_up(const uint8_t table[16], words indices);

/* Half h of the result is the grid's row 2 * stored[2 * h + byte] + odd[h]. No gather does this: where Downfall is
 * mitigated, one takes three times as long as its loads. */
INLINE pairs look_up_grid(const uint16_t grid[GRID], const uint8_t *stored, int byte, pairs odd);

/* Adds the products of each lane's four levels and four inputs. With two SHORT_SUMS, each takes two of them. */
INLINE ints add_quad(ints sums, words levels, words inputs);

/* totals + sums * multipliers, where add_quad made the sums and as_multipliers the multipliers. */
INLINE ints add_multiples(ints totals, ints sums, ints multipliers);
INLINE ints as_multipliers(ints values);

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return divide_up(a, b) * b; }

/* Few rows leave registers for more vectors, which hides the latency of each sum. */
INLINE int tile_vectors(int rows) { return rows <= 2 ? 4 : TILE_VECTORS; }

INLINE floats load(const void *source) {
    floats values;
    memcpy(&values, source, sizeof values);
    return values;
}

INLINE words splat_quad(const void *source) {
    uint32_t quad;
    memcpy(&quad, source, sizeof quad);
    return (words){0} + quad;
}

INLINE void store(void *destination, floats values) { memcpy(destination, &values, sizeof values); }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats clamp(floats values, float limit) { return smaller(splat(limit), larger(splat(-limit), values)); }

INLINE float largest_lane(floats values) {
    float largest = values[0];
    for (int i = 1; i < LANES; i++) largest = values[i] > largest ? values[i] : largest;
    return largest;
}

/* Magnitudes order as their bits do, with NaN on top: so a row that holds one gives NaN, as it does unquantized. */
INLINE float largest_magnitude(const float *values, int count) {
    union { int32_t bits; float value; } largest = {0};
    for (int i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        largest.bits = max(largest.bits, bits & 0x7fffffff);
    }
    return largest.value;
}

/* Adding this leaves the nearest integer in a float's low bits. */
#define ROUNDER 0x1.8p23f

/* Our own, because every library's differs in the last bit. Exactly 0 below -87, so masked scores add nothing. */
INLINE floats exponential(floats x) {
    floats bounded = clamp(x, 87.0f);
    floats rounded = fused(bounded, splat(1.44269504f), splat(ROUNDER));
    floats whole = rounded - ROUNDER;
    floats rest = fused(whole, splat(-0x1.7f7d1cp-20f), fused(whole, splat(-0x1.62e4p-1f), bounded));
    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    floats series = splat(1.0f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = fused(series, rest, splat(taylor[i]));
    return choose(x < -87.0f, splat(0), series * (floats)(((words)rounded + 127) << 23));
}

INLINE floats sigmoid(floats x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE floats silu(floats x) { return x / (1.0f + exponential(-x)); }

/* cap * tanh(x / cap) */
INLINE floats soft_cap(floats x, float cap) { return (1.0f - 2.0f / (1.0f + exponential(x * (2 / cap)))) * cap; }

/* For the end of a row that fills no whole vector. */
INLINE floats load_some(const float *source, int count) {
    if (count >= LANES) return load(source);
    floats values = {0};
    memcpy(&values, source, count * sizeof(float));
    return values;
}

INLINE void store_some(float *destination, floats values, int count) {
    if (count >= LANES) store(destination, values);
    else memcpy(destination, &values, count * sizeof(float));
}
