/* A matrix product, with its bias, gate and residual.
 *
 * A task streams one strip of weights once, block by block. While the tiles work on a block in the first-level cache
 * they prefetch a later one at an even pace, so a pass costs the larger of its memory time and its arithmetic. */
#pragma once

#include "grouped_tile.h"
#include "linear_tile.h"
#include "norm.h"

enum { BAND = 15 * TILE }; /* the most rows in a task */

/* Rows that are multiplied by the same weights, in one task for each strip. */
struct band {
    const char *weights;
    const float *bias;
    int first_row, rows;
};

struct product {
    const struct op *op; /* for the widths, the format and the activation */
    int rows, band_count;
    const struct band *bands;
    const float *source;
    const int *source_rows; /* where each row is in `source`; NULL if they are in order */
    const float *residual;
    float *result;
    char *inputs;      /* [blocks, rows, block_inputs]: float32, int16 for INT8 and INT4, or a `struct rounded` */
    float *row_scales; /* what one int16 step is worth in each row */
    int blocks, strips;
};

INLINE size_t input_block_bytes(int format) {
    return format == GROUPED ? sizeof(struct rounded) : block_inputs(format) * (is_quantized(format) ? 2u : 4u);
}

INLINE char *input_block(const struct product *product, int format, int block, int row) {
    return product->inputs + ((size_t)block * product->rows + row) * input_block_bytes(format);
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

/* Each expert may have its own order of inputs. */
static const struct form *form_of(const struct product *product, int row) {
    const struct band *band = product->bands;
    while (row >= band->first_row + band->rows) band++;
    return (const struct form *)band->weights;
}

/* Rounding to blocks is slow enough that even a small tree's rows are worth sharing out. */
INLINE int arranged_together(int format) { return format == GROUPED ? 2 : ROWS_PER_TASK; }

static void arrange_task(const void *context, int task, int worker) {
    const struct product *product = context;
    const struct op *op = product->op;
    const int depth = block_inputs(FLOAT32);
    const int height = arranged_together(op->format);
    for (int row = task * height; row < min((task + 1) * height, product->rows); row++) {
        const float *source = product->source + (size_t)(product->source_rows ? product->source_rows[row] : row) * op->inputs;
        if (op->format == GROUPED)
            round_row(form_of(product, row), source, op->inputs, (struct rounded *)product->inputs + row, product->rows);
        else if (is_quantized(op->format)) quantize_row(product, source, row);
        else for (int block = 0; block < product->blocks; block++)
            memcpy(input_block(product, FLOAT32, block, row), source + block * depth,
                   min(depth, op->inputs - block * depth) * sizeof(float));
    }
}

INLINE void multiply_strip(int format, const struct product *product, const struct band *band, int strip, float *sums) {
    const int quantized = is_quantized(format), width = product->op->inputs, first_row = band->first_row, rows = band->rows;
    const int steps = quantized ? GROUP / 2 : block_inputs(format);
    const size_t block_bytes = steps * step_bytes(format) + scale_bytes(format);
    const size_t strip_bytes = scale_bytes(format) ? product->blocks * block_bytes : (size_t)width * step_bytes(format);
    /* Tiles are of nearly equal height, since a tile of one row wastes most of its time on the weights. */
    const int tiles = divide_up(rows, TILE), height = rows / tiles, taller = rows % tiles;
    const int loops = taller * tiles_per_strip(height + 1) + (tiles - taller) * tiles_per_strip(height);
    struct tile tile = {
        .weights = band->weights + strip * strip_bytes,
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

INLINE floats activate(const struct op *op, floats gates, floats values) {
    if (op->gated == SILU) return silu(gates) * values;
    if (op->gated == GELU_TANH) /* (1 + tanh(y)) / 2 is sigmoid(2y) */
        return gates * sigmoid((gates + gates * gates * gates * 0.044715f) * 1.59576912f) * values;
    gates = smaller(splat(op->limit), gates);
    return gates * sigmoid(gates * op->alpha) * (clamp(values, op->limit) + 1.0f);
}

/* A gated strip holds HALF gates and then the values that they scale. */
static void finish_row(const struct product *product, const float *bias, int strip, int row, float *sums) {
    const struct op *op = product->op;
    if (is_quantized(op->format)) for (int i = 0; i < STRIP; i++) sums[i] *= product->row_scales[row];
    if (bias) for (int i = 0; i < STRIP; i++) sums[i] += bias[strip * STRIP + i];
    if (op->gated) for (int i = 0; i < HALF; i += LANES) store(sums + i, activate(op, load(sums + i), load(sums + HALF + i)));
    int width = op->gated ? HALF : STRIP, count = min(width, op->outputs - strip * width);
    size_t offset = (size_t)row * op->outputs + strip * width;
    float *result = product->result + offset;
    if (product->residual) for (int i = 0; i < count; i++) result[i] = sums[i] + product->residual[offset + i];
    else for (int i = 0; i < count; i++) result[i] = sums[i];
}

static void strip_task(const void *context, int task, int worker) {
    const struct product *product = context;
    const struct band *band = product->bands + task / product->strips;
    const int strip = task % product->strips;
    _Alignas(LINE) float sums[BAND * STRIP];
    memset(sums, 0, band->rows * STRIP * sizeof(float));
    switch (product->op->format) {
    case FLOAT32: multiply_strip(FLOAT32, product, band, strip, sums); break;
    case FLOAT16: multiply_strip(FLOAT16, product, band, strip, sums); break;
    case BFLOAT16: multiply_strip(BFLOAT16, product, band, strip, sums); break;
    case INT8: multiply_strip(INT8, product, band, strip, sums); break;
    case INT4: multiply_strip(INT4, product, band, strip, sums); break;
    case FLOAT8: multiply_strip(FLOAT8, product, band, strip, sums); break;
    case GROUPED:
        multiply_grouped(&(struct grouped_strip){band->weights, strip, product->blocks, band->rows,
                                                 (struct rounded *)product->inputs + band->first_row, product->rows, sums});
    }
    for (int row = 0; row < band->rows; row++)
        finish_row(product, band->bias, strip, band->first_row + row, sums + row * STRIP);
}

/* Cuts some rows into bands of nearly equal height, and returns how many. */
static int cut_bands(struct band *bands, struct band whole) {
    const int count = divide_up(whole.rows, BAND);
    for (int i = 0; i < count; i++) {
        int first = (int64_t)whole.rows * i / count, end = (int64_t)whole.rows * (i + 1) / count;
        bands[i] = (struct band){whole.weights, whole.bias, whole.first_row + first, end - first};
    }
    return count;
}

static size_t product_scratch_bytes(const struct op *op, int rows) {
    return rows * (divide_up(op->inputs, block_inputs(op->format)) * input_block_bytes(op->format) + sizeof(float));
}

static void multiply(struct pool *pool, struct product *product, char *scratch) {
    const struct op *op = product->op;
    product->blocks = divide_up(op->inputs, block_inputs(op->format));
    product->strips = divide_up(op->outputs, op->gated ? HALF : STRIP);
    product->inputs = scratch;
    product->row_scales = (float *)input_block(product, op->format, product->blocks, 0);
    pool_run(pool, divide_up(product->rows, arranged_together(op->format)), arrange_task, product);
    pool_run(pool, product->band_count * product->strips, strip_task, product);
}

static int run_linear(const struct op *op, const struct pass *pass) {
    char *scratch = pool_scratch(pass->pool, product_scratch_bytes(op, pass->rows));
    if (!scratch) return -1;
    struct band bands[divide_up(pass->rows, BAND)];
    struct product product = {
        .op = op,
        .rows = pass->rows,
        .band_count = cut_bands(bands, (struct band){op->weights, op->bias, 0, pass->rows}),
        .bands = bands,
        .source = pass->buffers[op->source],
        .residual = op->other < 0 ? NULL : pass->buffers[op->other],
        .result = pass->buffers[op->result],
    };
    multiply(pass->pool, &product, scratch);
    return 0;
}
