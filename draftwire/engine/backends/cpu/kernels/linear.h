/* A matrix product, with its bias, gate and residual.
 *
 * A task streams one strip of weights once, block by block. While the tiles work on a block in the first-level cache
 * they prefetch a later one at an even pace, so a pass costs the larger of its memory time and its arithmetic. */
#pragma once

#include "linear_tile.h"
#include "norm.h"

enum {
    BAND = 15 * TILE, /* the most rows in a task */
    LOOKAHEAD = 4096, /* bytes ahead of a lone tile; several tiles together prefetch the whole next block */
};

struct product {
    const struct op *op;
    const struct pass *pass;
    char *inputs;      /* [blocks, rows, block_inputs]: float32, or int16 for quantized weights */
    float *row_scales; /* what one int16 step is worth in each row */
    int blocks, strips, bands;
};

INLINE size_t input_block_bytes(int format) { return block_inputs(format) * (is_quantized(format) ? 2 : 4); }

INLINE char *input_block(const struct product *product, int format, int block, int row) {
    return product->inputs + ((size_t)block * product->pass->rows + row) * input_block_bytes(format);
}

/* Magnitudes order as their bits do, with NaN on top: so a row that holds one gives NaN, as it does unquantized. */
static float largest_magnitude(const float *values, int count) {
    union { int32_t bits; float value; } largest = {0};
    for (int i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        largest.bits = max(largest.bits, bits & 0x7fffffff);
    }
    return largest.value;
}

static void quantize_row(const struct product *product, const float *source, int row) {
    int width = product->op->inputs;
    float largest = largest_magnitude(source, width), inverse = largest > 1e-30f ? INT16_MAX / largest : 0;
    product->row_scales[row] = largest / INT16_MAX;
    for (int block = 0; block < product->blocks; block++, source += GROUP) {
        int16_t *levels = (int16_t *)input_block(product, INT8, block, row);
        int count = min(GROUP, width - block * GROUP);
        for (int i = 0; i < count; i++) {
            union { float value; int32_t bits; } rounded = {source[i] * inverse + ROUNDER};
            levels[i] = (int16_t)rounded.bits;
        }
        for (int i = count; i < GROUP; i++) levels[i] = 0;
    }
}

static void arrange_task(const void *context, int task, int worker) {
    const struct product *product = context;
    const struct op *op = product->op;
    const int depth = block_inputs(FLOAT32);
    for (int row = task * ROWS_PER_TASK; row < min((task + 1) * ROWS_PER_TASK, product->pass->rows); row++) {
        const float *source = product->pass->buffers[op->source] + (size_t)row * op->inputs;
        if (is_quantized(op->format)) quantize_row(product, source, row);
        else for (int block = 0; block < product->blocks; block++)
            memcpy(input_block(product, FLOAT32, block, row), source + block * depth,
                   min(depth, op->inputs - block * depth) * sizeof(float));
    }
}

INLINE void multiply_strip(int format, const struct product *product, int strip, int first_row, int rows, float *sums) {
    const int quantized = is_quantized(format), width = product->op->inputs;
    const int steps = quantized ? GROUP / 2 : block_inputs(format);
    const size_t block_bytes = steps * step_bytes(format) + (quantized ? 2 * STRIP : 0);
    const size_t strip_bytes = quantized ? product->blocks * block_bytes : (size_t)width * step_bytes(format);
    /* Tiles are of nearly equal height, since a tile of one row wastes most of its time on the weights. */
    const int tiles = divide_up(rows, TILE), height = rows / tiles, taller = rows % tiles;
    const int loops = taller * tiles_per_strip(height + 1) + (tiles - taller) * tiles_per_strip(height);
    struct tile tile = {
        .weights = (const char *)product->op->weights + strip * strip_bytes,
        .ahead_step = divide_up(block_bytes, steps * loops),
    };
    for (int block = 0; block < product->blocks; block++, tile.weights += block_bytes) {
        tile.depth = quantized ? GROUP : min(steps, width - block * steps);
        tile.ahead = tile.weights + (loops == 1 ? LOOKAHEAD : max(block_bytes, 2 * LOOKAHEAD));
        for (int i = 0, row = 0; i < tiles; row += height + (i++ < taller)) {
            tile.sums = sums + row * STRIP;
            tile.inputs = input_block(product, format, block, first_row + row);
            WITH_CONSTANT_ROWS(height + (i < taller), multiply_tiles, format, &tile)
        }
    }
}

/* A gated strip holds HALF gates and then the values that they scale. */
static void finish_row(const struct product *product, int strip, int row, float *sums) {
    const struct op *op = product->op;
    if (is_quantized(op->format)) for (int i = 0; i < STRIP; i++) sums[i] *= product->row_scales[row];
    if (op->bias) for (int i = 0; i < STRIP; i++) sums[i] += op->bias[strip * STRIP + i];
    if (op->gated) for (int i = 0; i < HALF; i += LANES) {
        floats gate = load(sums + i);
        store(sums + i, gate / (1.0f + exponential(-gate)) * load(sums + HALF + i));
    }
    int width = op->gated ? HALF : STRIP, count = min(width, op->outputs - strip * width);
    size_t offset = (size_t)row * op->outputs + strip * width;
    float *result = product->pass->buffers[op->result] + offset;
    if (op->other < 0) for (int i = 0; i < count; i++) result[i] = sums[i];
    else for (int i = 0; i < count; i++) result[i] = sums[i] + product->pass->buffers[op->other][offset + i];
}

static void strip_task(const void *context, int task, int worker) {
    const struct product *product = context;
    int band = task / product->strips, strip = task % product->strips;
    int first_row = product->pass->rows * band / product->bands;
    int rows = product->pass->rows * (band + 1) / product->bands - first_row;
    _Alignas(LINE) float sums[BAND * STRIP];
    memset(sums, 0, rows * STRIP * sizeof(float));
    switch (product->op->format) {
    case FLOAT32: multiply_strip(FLOAT32, product, strip, first_row, rows, sums); break;
    case FLOAT16: multiply_strip(FLOAT16, product, strip, first_row, rows, sums); break;
    case BFLOAT16: multiply_strip(BFLOAT16, product, strip, first_row, rows, sums); break;
    case INT8: multiply_strip(INT8, product, strip, first_row, rows, sums); break;
    case INT4: multiply_strip(INT4, product, strip, first_row, rows, sums); break;
    }
    for (int row = 0; row < rows; row++) finish_row(product, strip, first_row + row, sums + row * STRIP);
}

static int run_linear(const struct op *op, const struct pass *pass) {
    struct product product = {
        .op = op,
        .pass = pass,
        .blocks = divide_up(op->inputs, block_inputs(op->format)),
        .strips = divide_up(op->outputs, op->gated ? HALF : STRIP),
        .bands = divide_up(pass->rows, BAND),
    };
    size_t input_bytes = (size_t)product.blocks * pass->rows * input_block_bytes(op->format);
    if (!(product.inputs = pool_scratch(pass->pool, input_bytes + pass->rows * sizeof(float)))) return -1;
    product.row_scales = (float *)(product.inputs + input_bytes);
    pool_run(pass->pool, divide_up(pass->rows, ROWS_PER_TASK), arrange_task, &product);
    pool_run(pass->pool, product.bands * product.strips, strip_task, &product);
    return 0;
}
