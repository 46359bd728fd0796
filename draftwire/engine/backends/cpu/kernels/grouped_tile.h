/* A GROUPED matrix times 8-bit inputs that have a scale for each BLOCK.
 *
 * A block's levels are unpacked once, and stay in registers while every row goes past them. Each output adds up its
 * blocks in input order. */
#pragma once

#include "grouped_types.h"

enum { WIDTH = GROUPED_VECTORS * LANES }; /* outputs in a tile */

/* BLOCK inputs of one row. Their sum of products starts at ROUNDER's bits, so that it can be read as a float without a
 * conversion: that float * scale + shift is the product, rounded once. */
struct rounded {
    _Alignas(LINE) int8_t levels[BLOCK];
    float scale, shift;
    int32_t starts[2]; /* for each group: ROUNDER's bits, less what the levels' zero adds to the sum */
    float sum;         /* of the inputs, negated, for the offsets */
};

INLINE void round_block(const struct form *form, const float *source, struct rounded *result) {
    union { float value; int32_t bits; } scale = {largest_magnitude(source, BLOCK) / 127}, start = {ROUNDER};
    scale.bits = scale.value < 1e-30f ? 0 : scale.bits & ~3; /* with two bits spare, `shift` is exact */
    int32_t levels[BLOCK], sum = 0;
    round_inputs(source, BLOCK, scale.value, levels, result->levels);
    for (int i = 0; i < BLOCK; i++) sum += levels[i];
    result->scale = scale.value;
    result->shift = scale.value * -ROUNDER;
    int32_t later = 0;
    if (multiplier_groups(form->type) == 2) for (int i = BLOCK / 2; i < BLOCK; i++) later += levels[i];
    result->starts[0] = start.bits - unpacked_zero(form) * (sum - later);
    result->starts[1] = start.bits - unpacked_zero(form) * later;
    result->sum = scale.value * (float)-sum;
}

/* Walks along a strip, block by block. */
struct cursor {
    _Alignas(LINE) float scales[STRIP], span_offsets[STRIP], block_offsets[STRIP];
    const float *offsets; /* one of those two */
    struct form form;
    const char *next;
    int blocks_left; /* in this span */
};

INLINE void open_strip(struct cursor *cursor, const struct form *form, const char *weights) {
    cursor->form = *form;
    cursor->next = weights;
    cursor->blocks_left = 0;
    cursor->offsets = form->minimums ? cursor->block_offsets : cursor->span_offsets;
}

INLINE const char *read_floats(int format, const char *source, float *result) {
    UNROLL for (int first = 0; first < HALF; first += LANES) UNROLL for (int v = 0; v < 2; v++)
        store(result + column(first, v), load_weights(format, source, first, v));
    return source + step_bytes(format);
}

INLINE const char *read_scales(int format, const char *source, float *result) {
    if (format == FLOAT16) return read_floats(FLOAT16, source, result);
    if (format == BFLOAT16) return read_floats(BFLOAT16, source, result);
    return read_floats(FLOAT32, source, result);
}

/* Reads the next block's scales and offsets, and returns its levels. */
INLINE const char *next_block(int type, int offsets, struct cursor *cursor) {
    const struct form *form = &cursor->form;
    const char *next = cursor->next;
    if (!cursor->blocks_left--) {
        cursor->blocks_left = form->span_blocks - 1;
        next = read_scales(form->scale_format, next, cursor->scales);
        if (offsets) next = read_scales(form->scale_format, next, cursor->span_offsets);
    }
    if (offsets && form->minimums) {
        UNROLL for (int output = 0; output < STRIP; output += LANES) {
            const floats minimums = __builtin_convertvector(load_bytes(next + output) & 0xff, floats);
            store(cursor->block_offsets + output, load(cursor->span_offsets + output) * minimums);
        }
        next += STRIP;
    }
    cursor->next = next + grouped_block_bytes(type);
    return next;
}

struct grouped_tile {
    words levels[GROUPED_VECTORS][QUADS];
    words high_levels[GROUPED_VECTORS][QUADS]; /* only where the levels are split */
    floats scales[2][GROUPED_VECTORS];         /* for each group */
    floats offsets[GROUPED_VECTORS];
};

/* Where add_quad sums in 16 bits, one pair of 8-bit levels can overflow them. Those go as two halves of 4 bits. */
INLINE int is_split(int type) { return SHORT_SUMS == 2 && unpacked_bits(type) == 8; }

/* Adds the products of `count` quads times `weight`, in runs of as many quads as 16 bits can add up. */
INLINE void add_in_runs(int rows, int bits, ints sums[][2], const words levels[][QUADS], int first, int count, int weight,
                        const struct rounded *inputs) {
    const int run = QUADS >> (bits - 4);
    UNROLL for (int q = first; q < first + count; q += run) {
        ints shorts[GROUPED_ROWS][2] = {0};
        add_quads(rows, GROUPED_VECTORS, shorts, levels, q, run, inputs->levels, sizeof *inputs);
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < GROUPED_VECTORS; v++)
            sums[r][v] = add_products(sums[r][v], (pairs)shorts[r][v], (pairs){0} + (int16_t)weight);
    }
}

INLINE void add_group(int rows, int type, int offsets, const struct grouped_tile *tile, int group,
                      const struct rounded *inputs, float *totals) {
    const int count = QUADS / multiplier_groups(type), first = group * count;
    ints sums[GROUPED_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < GROUPED_VECTORS; v++)
        sums[r][v] = (ints){0} + inputs[r].starts[group];
    if (is_split(type)) {
        add_in_runs(rows, 4, sums, tile->levels, first, count, 1, inputs);
        add_in_runs(rows, 4, sums, tile->high_levels, first, count, 16, inputs);
    } else if (SHORT_SUMS == 2) {
        add_in_runs(rows, unpacked_bits(type), sums, tile->levels, first, count, 1, inputs);
    } else {
        transpose_pairs(rows, GROUPED_VECTORS, sums);
        add_quads(rows, GROUPED_VECTORS, sums, tile->levels, first, count, inputs->levels, sizeof *inputs);
        transpose_pairs(rows, GROUPED_VECTORS, sums);
    }
    UNROLL for (int r = 0; r < rows; r++) {
        const floats scale = splat(inputs[r].scale), shift = splat(inputs[r].shift), sum = splat(inputs[r].sum);
        UNROLL for (int v = 0; v < GROUPED_VECTORS; v++) {
            float *place = totals + r * STRIP + v * LANES;
            floats total = fused(fused((floats)sums[r][v], scale, shift), tile->scales[group][v], load(place));
            store(place, offsets ? fused(sum, tile->offsets[v], total) : total);
        }
    }
}

INLINE void grouped_rows(int rows, int type, int offsets, const struct grouped_tile *tile, const struct rounded *inputs,
                         float *totals) {
    UNROLL for (int group = 0; group < multiplier_groups(type); group++)
        add_group(rows, type, offsets, tile, group, inputs, totals);
}

INLINE void grouped_tile(int type, int offsets, const struct cursor *cursor, const char *block, int first, unsigned rows,
                         const struct rounded *inputs, float *totals) {
    struct grouped_tile tile;
    UNROLL for (int v = 0; v < GROUPED_VECTORS; v++) {
        const int output = first + v * LANES;
        unpack_block(type, cursor->form.grid, block, output, tile.levels[v]);
        if (is_split(type)) UNROLL for (int q = 0; q < QUADS; q++) {
            tile.high_levels[v][q] = tile.levels[v][q] >> 4 & 0x0f0f0f0fu;
            tile.levels[v][q] &= 0x0f0f0f0fu;
        }
        UNROLL for (int group = 0; group < multiplier_groups(type); group++)
            tile.scales[group][v] = group_scales(type, cursor->scales, block, group, output);
        if (offsets) tile.offsets[v] = load(cursor->offsets + output);
    }
    totals += first;
    for (; rows % GROUPED_ROWS; rows--, inputs++, totals += STRIP)
        grouped_rows(1, type, offsets, &tile, inputs, totals);
    for (; rows; rows -= GROUPED_ROWS, inputs += GROUPED_ROWS, totals += GROUPED_ROWS * STRIP)
        grouped_rows(GROUPED_ROWS, type, offsets, &tile, inputs, totals);
}

INLINE void grouped_blocks(int type, int offsets, const struct grouped_strip *strip) {
    const int rows = strip->rows;
    const struct rounded *inputs = strip->inputs;
    const size_t share = strip->form->strip_bytes / strip->blocks / (STRIP / WIDTH);
    struct cursor cursor;
    open_strip(&cursor, strip->form, strip->weights);
    for (int i = 0; i < strip->blocks; i++, inputs += strip->stride) {
        const char *block = next_block(type, offsets, &cursor);
        const char *place = strip->weights + i * share * (STRIP / WIDTH);
#if LANES > 4 /* with narrower vectors, the code would outgrow the processor's cache */
        UNROLL
#endif
        for (int first = 0; first < STRIP; first += WIDTH, place += share) {
            prefetch_ahead(place, (level_bytes(column_lines(type)) + 4 * STRIP) * WIDTH / STRIP);
            grouped_tile(type, offsets, &cursor, block, first, rows, inputs, strip->sums);
        }
    }
}

/* Each in a function of its own: inlined together, they get a far worse allocation of registers. */
#define VARIANT(type) \
    static void grouped_##type(const struct grouped_strip *strip) { grouped_blocks(type, 0, strip); }
#define VARIANTS(bits) \
    VARIANT(bits) static void grouped_##bits##_offsets(const struct grouped_strip *strip) { grouped_blocks(bits, 1, strip); }
VARIANTS(4) VARIANTS(5) VARIANTS(6) VARIANTS(8)
VARIANT(MXFP4) VARIANT(NVFP4) VARIANT(IQ4_NL) VARIANT(IQ4_XS) VARIANT(IQ3_S)

static void multiply_grouped(const struct grouped_strip *strip) {
    static void (*const variants[][2])(const struct grouped_strip *) = {
        [4] = {grouped_4, grouped_4_offsets}, [5] = {grouped_5, grouped_5_offsets},
        [6] = {grouped_6, grouped_6_offsets}, [8] = {grouped_8, grouped_8_offsets},
        [MXFP4] = {grouped_MXFP4}, [NVFP4] = {grouped_NVFP4},
        [IQ4_NL] = {grouped_IQ4_NL}, [IQ4_XS] = {grouped_IQ4_XS}, [IQ3_S] = {grouped_IQ3_S},
    };
    variants[strip->form->type][strip->form->offsets](strip);
}

static void expand_grouped_row(const struct form *form, int row, int width, float *result) {
    const int type = form->type, output = row % STRIP, lane = output % LANES, zero = unpacked_zero(form);
    const int group_size = BLOCK / multiplier_groups(type);
    struct cursor cursor;
    open_strip(&cursor, form, strip_weights(form, row / STRIP));
    for (int first = 0; first < width; first += BLOCK) {
        words quads[QUADS];
        const char *block = next_block(type, form->offsets, &cursor);
        unpack_block(type, form->grid, block, output - lane, quads);
        float scale = 0;
        for (int i = 0; i < min(BLOCK, width - first); i++) {
            if (!(i & (group_size - 1))) scale = group_scales(type, cursor.scales, block, i / group_size, output - lane)[lane];
            float weight = (float)(lane_level(quads, lane, i) - zero) * scale;
            if (form->offsets) weight -= cursor.offsets[output];
            result[form->order ? form->order[first + i] : first + i] = weight;
        }
    }
}
