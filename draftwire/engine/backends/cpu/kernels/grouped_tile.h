/* A strip of a GROUPED matrix times 8-bit inputs.
 *
 * A block's levels are unpacked once, and stay in registers while every row goes past them. A group's integer sum is
 * exact, and each output adds up its groups in input order, so no instruction set or tile can change a result. */
#pragma once

#include "grouped_weights.h"

struct grouped_tile {
    words levels[GROUPED_VECTORS][QUADS];
    floats scales[2][GROUPED_VECTORS], offsets[2][GROUPED_VECTORS];
};

INLINE void grouped_rows(int rows, int bits, int offsets, const struct grouped_tile *tile, const struct rounded *inputs,
                         float *totals) {
    const int quads = QUADS / block_groups(bits), run = quads_at_once(unpacked_bits(bits));
    UNROLL for (int group = 0; group < block_groups(bits); group++) {
        ints sums[GROUPED_ROWS][GROUPED_VECTORS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < GROUPED_VECTORS; v++) sums[r][v] = (ints){0} + inputs[r].starts[group];
        UNROLL for (int q = group * quads; q < (group + 1) * quads; q += run)
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < GROUPED_VECTORS; v++)
                sums[r][v] = add_quads(unpacked_bits(bits), sums[r][v], tile->levels[v] + q, inputs[r].levels + 4 * q);
        UNROLL for (int r = 0; r < rows; r++) {
            const floats scale = splat(inputs[r].scale), shift = splat(inputs[r].shift), sum = splat(inputs[r].sums[group]);
            UNROLL for (int v = 0; v < GROUPED_VECTORS; v++) {
                float *place = totals + r * STRIP + v * LANES;
                floats total = fused(fused((floats)sums[r][v], scale, shift), tile->scales[group][v], load(place));
                store(place, offsets ? fused(sum, tile->offsets[group][v], total) : total);
            }
        }
    }
}

INLINE void grouped_tile(int bits, int offsets, const struct cursor *cursor, const char *block, int first, int rows,
                         const struct rounded *inputs, float *totals) {
    struct grouped_tile tile;
    UNROLL for (int v = 0; v < GROUPED_VECTORS; v++) {
        unpack(bits, block, first + v * LANES, tile.levels[v]);
        UNROLL for (int group = 0; group < block_groups(bits); group++) {
            tile.scales[group][v] = load(cursor->scales[group] + first + v * LANES);
            if (offsets) tile.offsets[group][v] = load(cursor->offsets[group] + first + v * LANES);
        }
    }
    totals += first;
    for (; rows >= GROUPED_ROWS; rows -= GROUPED_ROWS, inputs += GROUPED_ROWS, totals += GROUPED_ROWS * STRIP)
        grouped_rows(GROUPED_ROWS, bits, offsets, &tile, inputs, totals);
    UNROLL for (int rest = 1; rest < GROUPED_ROWS; rest++)
        if (rows == rest) grouped_rows(rest, bits, offsets, &tile, inputs, totals);
}

struct grouped_strip {
    const char *matrix;
    int strip, blocks, rows;
    const struct rounded *inputs; /* [blocks, stride] */
    int stride;
    float *sums; /* [rows, STRIP] */
};

INLINE void grouped_blocks(int bits, int offsets, const struct grouped_strip *strip) {
    enum { WIDTH = GROUPED_VECTORS * LANES, TILES = STRIP / WIDTH };
    const int rows = strip->rows;
    const struct rounded *inputs = strip->inputs;
    struct cursor cursor;
    open_strip(&cursor, strip->matrix, strip->strip);
    /* Each tile prefetches its share of a later block, so that memory is read at an even pace. */
    const size_t share = cursor.form.strip_bytes / strip->blocks / TILES;
    const int lines = divide_up(stored_bits(bits) * WIDTH * BLOCK / 8 + 4 * LINE / TILES, LINE);
    const char *ahead = cursor.next + LOOKAHEAD;
    for (int i = 0; i < strip->blocks; i++, inputs += strip->stride) {
        const char *block = next_block(bits, &cursor);
#if LANES > 4 /* with narrower vectors, the code would outgrow the processor's cache */
        UNROLL
#endif
        for (int first = 0; first < STRIP; first += WIDTH, ahead += share) {
            UNROLL for (int line = 0; line < lines; line++) __builtin_prefetch(ahead + line * LINE, 0, 3);
            grouped_tile(bits, offsets, &cursor, block, first, rows, inputs, strip->sums);
        }
    }
}

/* Each in a function of its own: inlined together, they get a far worse allocation of registers. */
#define VARIANTS(bits)                                                                                \
    static void grouped_##bits(const struct grouped_strip *strip) { grouped_blocks(bits, 0, strip); } \
    static void grouped_##bits##_offsets(const struct grouped_strip *strip) { grouped_blocks(bits, 1, strip); }
VARIANTS(FP4) VARIANTS(4) VARIANTS(5) VARIANTS(6) VARIANTS(8)

static void multiply_grouped(const struct grouped_strip *strip) {
    static void (*const variants[][2])(const struct grouped_strip *) = {
        [FP4] = {grouped_FP4, grouped_FP4_offsets}, [4] = {grouped_4, grouped_4_offsets}, [5] = {grouped_5, grouped_5_offsets},
        [6] = {grouped_6, grouped_6_offsets},       [8] = {grouped_8, grouped_8_offsets},
    };
    const struct form *form = (const struct form *)strip->matrix;
    variants[level_kind(form)][form->offsets](strip);
}
