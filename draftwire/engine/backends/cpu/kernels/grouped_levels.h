/* The integer part of a quantized product: unpacking a block of levels, and summing their products with 8-bit inputs.
 *
 * The sums are exact, so no instruction set or tile can change them. cpu_grouped.py describes the layouts. */
#pragma once

#include "linear_tile.h"

enum {
    QUADS = BLOCK / 4, /* a lane holds the levels of four inputs */
    COLUMN = LINE / 4, /* outputs whose levels are stored together */
};

/* One task's share of a product. */
struct grouped_strip {
    const struct form *form;
    const char *weights;
    int blocks, rows;
    const void *inputs; /* [blocks, stride], rounded */
    int stride;
    float *sums; /* [rows, STRIP] */
};

INLINE const char *strip_weights(const struct form *form, int strip) {
    return (const char *)form + LINE + strip * form->strip_bytes;
}

INLINE int level_bytes(int bits) { return bits * STRIP * BLOCK / 8; }

/* Where an output's levels begin, among columns that have so many lines each. */
INLINE const char *column_at(const char *levels, int lines, unsigned output) {
    return levels + output / COLUMN * lines * LINE + output % COLUMN * 4;
}

INLINE words line_of(const char *column, int line) { return (words)load(column + line * LINE); }

/* Quad q of those in three lines: one from each line, and then one from the highest bits of all three. */
INLINE words six_bits(const char *three, int q) {
    if (q < 3) return line_of(three, q) & 0x3f3f3f3fu;
    const words low = (line_of(three, 0) >> 6 & 0x03030303u) | (line_of(three, 1) >> 4 & 0x0c0c0c0cu);
    return low | (line_of(three, 2) >> 2 & 0x30303030u);
}

/* Quad q of a block's levels for LANES outputs, a byte each. */
INLINE words unpack(int bits, const char *column, int q) {
    if (bits == 8) return line_of(column, q) ^ (SIGNED_LEVELS ? 0x80808080u : 0);
    if (bits == 6) return six_bits(column + q / 4 * 3 * LINE, q % 4);
    if (bits == 3) return (q < 6 ? line_of(column, q / 2) : six_bits(column, 3)) >> q % 2 * 3 & 0x07070707u;
    if (bits == 2) return line_of(column, q / 4) >> q % 4 * 2 & 0x03030303u;
    const words low = line_of(column, q / 2) >> q % 2 * 4 & 0x0f0f0f0fu;
    if (bits == 4) return low;
    const words high = q < 4 ? line_of(column, 4) << (4 - q) : line_of(column, 4) >> (q - 4);
    return low | (high & 0x10101010u);
}

/* One lane's level for one of a block's inputs. */
INLINE int lane_level(const words quads[QUADS], int lane, int input) {
    const uint32_t level = quads[input / 4][lane] >> input % 4 * 8;
    return SIGNED_LEVELS ? (int8_t)level : (uint8_t)level;
}

/* Hides where a pointer came from. GCC would otherwise give each of a tile's addresses a register, and spill them. */
INLINE const void *opaque(const void *pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

#if defined(MATRIX_PRODUCT)
enum { QUADS_AT_ONCE = 2 };
#else
enum { QUADS_AT_ONCE = 1 };
#endif

/* A matrix instruction takes two rows, and keeps their sums in its own order. This goes to that order, or back. */
INLINE void transpose_pairs(int rows, int vectors, ints sums[][2]) {
#if defined(MATRIX_PRODUCT)
    UNROLL for (int r = 1; r < rows; r += 2) UNROLL for (int v = 0; v < vectors; v++)
        transpose_halves(&sums[r - 1][v], &sums[r][v]);
#endif
}

/* Adds the products of `count` quads from `first` on. Each row's inputs are `stride` bytes after the last one's. */
INLINE void add_quads(int rows, int vectors, ints sums[][2], const words levels[][QUADS], int first, int count,
                      const int8_t *inputs, size_t stride) {
    int paired = 0;
#if defined(MATRIX_PRODUCT)
    paired = rows - rows % 2;
    UNROLL for (int q = first; q < first + count; q += 2) UNROLL for (int r = 0; r < paired; r += 2) {
        const int8_t *upper = inputs + r * stride + 4 * q;
        UNROLL for (int v = 0; v < vectors; v++)
            add_quad_pairs(&sums[r][v], &sums[r + 1][v], levels[v] + q, upper, upper + stride);
    }
#endif
    UNROLL for (int q = first; q < first + count; q++) UNROLL for (int r = paired; r < rows; r++) {
        const words quad = splat_quad(inputs + r * stride + 4 * q);
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = add_quad(sums[r][v], levels[v][q], quad);
    }
}

/* Rounds `count` inputs to whole multiples of `scale`, as 32-bit and as 8-bit numbers. */
INLINE void round_inputs(const float *source, int count, float scale, int32_t *wide, int8_t *narrow) {
    const float inverse = scale ? 1 / scale : 0;
    for (int i = 0; i < count; i += LANES)
        store(wide + i, (floats)((ints)(load(source + i) * inverse + ROUNDER) << 24 >> 24));
    for (int i = 0; i < count; i++) narrow[i] = (int8_t)wide[i];
}
