/* The innermost loops of a matrix product: up to TILE rows times a few vectors of outputs, over one block of inputs.
 *
 * Every output is one chain of fused multiply-adds in input order, whatever the tile's shape. The layouts of the
 * weights are described in cpu_matrix.py. */
#pragma once

#include "prefetch.h"

enum {
    HALF = STRIP / 2,
    BAND = 15 * TILE, /* the most rows in a task */
    LOOKAHEAD = 4096, /* bytes ahead of a lone tile; several tiles together prefetch the whole next block */
};

struct tile {
    float *sums;        /* [rows, STRIP] */
    const char *inputs; /* [rows, block_inputs(format)] */
    const char *weights;
    int depth;          /* inputs in this block */
    const char *ahead;  /* the place to give prefetch_ahead next */
    int ahead_step;     /* bytes for each step of the loop */
};

INLINE int is_quantized(int format) { return format == INT8 || format == INT4; }
INLINE int rounds_inputs(int format) { return format == GROUPED || format == K_QUANT; } /* to 8 bits */

INLINE int block_inputs(int format) {
    if (format == K_QUANT) return SPAN;
    if (format == GROUPED) return BLOCK;
    return is_quantized(format) ? GROUP : 128;
}

/* One step of the loop takes one input, or two when quantized. */
INLINE int step_bytes(int format) { return STRIP * (format == FLOAT32 ? 4 : format == INT4 || format == FLOAT8 ? 1 : 2); }

/* Of the scales that follow each block. */
INLINE int scale_bytes(int format) { return STRIP * (is_quantized(format) ? 2 : format == FLOAT8 ? 4 : 0); }

/* Even vectors lie in the strip's first half and odd ones in its second: bfloat16 and int4 store them together. */
INLINE int column(int first, int vector) { return first + vector / 2 * LANES + vector % 2 * HALF; }

INLINE floats load_weights(int format, const char *step, int first, int vector) {
    if (format == FLOAT32) return load(step + 4 * column(first, vector));
    if (format == FLOAT16) return load_halves(step + 2 * column(first, vector));
    if (format == FLOAT8) return load_float8s(step + column(first, vector));
    words both = (words)load(step + 4 * column(first, vector & ~1));
    return (floats)(vector % 2 ? both & 0xffff0000u : both << 16);
}

INLINE pairs load_levels(int format, const char *step, int first, int vector) {
    if (format == INT8) return load_byte_pairs(step + 2 * column(first, vector));
    pairs both = load_byte_pairs(step + 2 * column(first, vector & ~1));
    return vector % 2 ? both >> 4 : (pairs)(((words)both & 0x000f000fu) << 12) >> 12;
}

/* A tile's loop prefetches once for each stretch of so many steps. */
INLINE int stretch_steps(int format) { return step_bytes(format) > STRIP ? 8 : 16; }

INLINE const char *prefetch_stretch(int format, int vectors, const char *ahead, int ahead_step) {
    prefetch_ahead(ahead, stretch_steps(format) * step_bytes(format) * vectors * LANES / STRIP);
    return ahead + stretch_steps(format) * ahead_step;
}

INLINE void float_step(int rows, int vectors, int format, floats sums[][4], const float *inputs, const char *step,
                       int first) {
    floats weights[4];
    UNROLL for (int v = 0; v < vectors; v++) weights[v] = load_weights(format, step, first, v);
    UNROLL for (int r = 0; r < rows; r++) {
        floats input = splat(inputs[r * block_inputs(format)]);
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = fused(input, weights[v], sums[r][v]);
    }
}

INLINE void float_tile(int rows, int vectors, int format, struct tile *tile, int first) {
    floats sums[TILE][4];
    const float *inputs = (const float *)tile->inputs, *end = inputs + tile->depth;
    const char *step = tile->weights, *ahead = tile->ahead;
    const int ahead_step = tile->ahead_step;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = format == FLOAT8 ? splat(0) : load(tile->sums + r * STRIP + column(first, v));
    while (end - inputs >= stretch_steps(format)) {
        ahead = prefetch_stretch(format, vectors, ahead, ahead_step);
        /* A full tile is bound by its instructions, so some processors gain from unrolling it. */
        const int unrolled = rows == TILE ? TILE_STEPS : 1;
        const float *stop = inputs + stretch_steps(format);
        NO_UNROLL for (; inputs < stop; inputs += unrolled, step += unrolled * step_bytes(format))
            UNROLL for (int i = 0; i < unrolled; i++)
                float_step(rows, vectors, format, sums, inputs + i, step + i * step_bytes(format), first);
    }
    NO_UNROLL for (; inputs < end; inputs++, step += step_bytes(format))
        float_step(rows, vectors, format, sums, inputs, step, first);
    const float *scales = (const float *)(tile->weights + block_inputs(format) * step_bytes(format));
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) {
        float *total = tile->sums + r * STRIP + column(first, v);
        store(total, format == FLOAT8 ? fused(sums[r][v], load(scales + column(first, v)), load(total)) : sums[r][v]);
    }
    tile->ahead = ahead;
}

INLINE void integer_step(int rows, int vectors, int format, ints sums[][4], const char *inputs, const char *step,
                         int first) {
    pairs levels[4];
    UNROLL for (int v = 0; v < vectors; v++) levels[v] = load_levels(format, step, first, v);
    UNROLL for (int r = 0; r < rows; r++) {
        const pairs pair = (pairs)splat_quad(inputs + r * 2 * GROUP);
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = add_products(sums[r][v], levels[v], pair);
    }
}

/* A group's integer sum is exact: 64 products of an 8-bit and a 16-bit number fit in 32 bits. */
INLINE void integer_tile(int rows, int vectors, int format, struct tile *tile, int first) {
    ints sums[TILE][4];
    const char *inputs = tile->inputs, *step = tile->weights, *ahead = tile->ahead;
    const int ahead_step = tile->ahead_step;
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (ints){0};
    NO_UNROLL for (const char *end = inputs + 2 * GROUP; inputs < end;) {
        ahead = prefetch_stretch(format, vectors, ahead, ahead_step);
        const char *stop = inputs + 4 * stretch_steps(format);
        NO_UNROLL for (; inputs < stop; inputs += 4, step += step_bytes(format))
            integer_step(rows, vectors, format, sums, inputs, step, first);
    }
    UNROLL for (int v = 0; v < vectors; v++) {
        floats scales = load_halves(step + 2 * column(first, v));
        UNROLL for (int r = 0; r < rows; r++) {
            float *total = tile->sums + r * STRIP + column(first, v);
            store(total, fused(__builtin_convertvector(sums[r][v], floats), scales, load(total)));
        }
    }
    tile->ahead = ahead;
}

INLINE int tiles_per_strip(int rows) { return STRIP / (tile_vectors(rows) * LANES); }

INLINE void multiply_tiles(int rows, int format, struct tile *tile) {
    const int vectors = tile_vectors(rows);
    for (int first = 0; first < HALF; first += vectors / 2 * LANES)
        if (is_quantized(format)) integer_tile(rows, vectors, format, tile, first);
        else float_tile(rows, vectors, format, tile, first);
}
