/* A matrix product, with its bias, gate and residual.
 *
 * A task streams one strip of weights once, block by block. While the tiles work on a block in the first-level cache
 * they prefetch a later one at an even pace, so a pass costs the larger of its memory time and its arithmetic. */
#pragma once

#include "grouped_k_quants.h"
#include "grouped_tile.h"
#include "linear_tile.h"
#include "norm.h"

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
    char *inputs;      /* [blocks, rows, block_inputs]: float32, int16 for INT8 and INT4, or rounded to 8 bits */
    float *row_scales; /* what one int16 step is worth in each row */
    int blocks, strips;
};

INLINE size_t input_block_bytes(int format) {
    if (format == K_QUANT) return sizeof(struct rounded_span);
    if (format == GROUPED) return sizeof(struct rounded);
    return block_inputs(format) * (is_quantized(format) ? 2u : 4u);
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

/* Copies or rounds some blocks of a row to where the tiles read them. */
INLINE void arrange_blocks(int format, const struct product *product, const float *source, int row, int block, int end) {
    const struct form *form = rounds_inputs(format) ? form_of(product, row) : NULL;
    const int depth = block_inputs(format);
    for (; block < end; block++) {
        const int first = block * depth, count = min(depth, product->op->inputs - first);
        const float *values = source + first;
        void *result = input_block(product, format, block, row);
        if (!rounds_inputs(format)) {
            memcpy(result, values, count * sizeof(float));
            continue;
        }
        float gathered[SPAN];
        if (form->order || count < depth) {
            for (int i = 0; i < count; i++) gathered[i] = source[form->order ? form->order[first + i] : first + i];
            for (int i = count; i < depth; i++) gathered[i] = 0;
            values = gathered;
        }
        if (format == K_QUANT) round_span(form, values, result);
        else round_block(form, values, result);
    }
}

/* A task has some whole rows, or a piece of one. A row of 16-bit inputs has one scale, so it is never cut. */
INLINE int rows_together(const struct op *op) { return max(ITEMS_PER_TASK / op->inputs, 1); }
INLINE int row_pieces(const struct op *op) { return is_quantized(op->format) ? 1 : max(op->inputs / ITEMS_PER_TASK, 1); }

static void arrange_task(const void *context, int task, int worker) {
    const struct product *product = context;
    const struct op *op = product->op;
    const int pieces = row_pieces(op), piece = task % pieces, top = task / pieces * rows_together(op);
    const int block = product->blocks * piece / pieces, end = product->blocks * (piece + 1) / pieces;
    for (int row = top; row < min(top + rows_together(op), product->rows); row++) {
        const float *source = product->source + (size_t)(product->source_rows ? product->source_rows[row] : row) * op->inputs;
        if (is_quantized(op->format)) quantize_row(product, source, row);
        else if (op->format == K_QUANT) arrange_blocks(K_QUANT, product, source, row, block, end);
        else if (op->format == GROUPED) arrange_blocks(GROUPED, product, source, row, block, end);
        else arrange_blocks(FLOAT32, product, source, row, block, end);
    }
}

static void multiply_rounded(const struct product *product, const struct band *band, int strip, float *sums) {
    const struct form *form = (const struct form *)band->weights;
    const struct grouped_strip share = {
        .form = form,
        .weights = strip_weights(form, strip),
        .blocks = product->blocks,
        .rows = band->rows,
        .inputs = input_block(product, product->op->format, 0, band->first_row),
        .stride = product->rows,
        .sums = sums,
    };
    if (product->op->format == K_QUANT) multiply_k_quant(&share);
    else multiply_grouped(&share);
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
    /* A thread has consecutive tasks. If all the inputs fit its cache, it keeps to its own strips, and else to a band. */
    const int by_strip = product->op->kind == LINEAR && product->rows <= BAND;
    const struct band *band = product->bands + (by_strip ? task % product->band_count : task / product->strips);
    const int strip = by_strip ? task / product->band_count : task % product->strips;
    _Alignas(LINE) float sums[BAND * STRIP];
    memset(sums, 0, band->rows * STRIP * sizeof(float));
    switch (product->op->format) {
    case FLOAT32: multiply_strip(FLOAT32, product, band, strip, sums); break;
    case FLOAT16: multiply_strip(FLOAT16, product, band, strip, sums); break;
    case BFLOAT16: multiply_strip(BFLOAT16, product, band, strip, sums); break;
    case INT8: multiply_strip(INT8, product, band, strip, sums); break;
    case INT4: multiply_strip(INT4, product, band, strip, sums); break;
    case FLOAT8: multiply_strip(FLOAT8, product, band, strip, sums); break;
    default: multiply_rounded(product, band, strip, sums);
    }
    for (int row = 0; row < band->rows; row++)
        finish_row(product, band->bias, strip, band->first_row + row, sums + row * STRIP);
}

/* Cuts some rows into at least `fewest` bands of nearly equal height, and returns how many. */
static int cut_bands(struct band *bands, struct band whole, int fewest) {
    const int count = max(divide_up(whole.rows, BAND), fewest);
    for (int i = 0; i < count; i++) {
        int first = (int64_t)whole.rows * i / count, end = (int64_t)whole.rows * (i + 1) / count;
        bands[i] = (struct band){whole.weights, whole.bias, whole.first_row + first, end - first};
    }
    return count;
}

INLINE int count_strips(const struct op *op) { return divide_up(op->outputs, op->gated ? HALF : STRIP); }

static size_t product_scratch_bytes(const struct op *op, int rows) {
    return rows * (divide_up(op->inputs, block_inputs(op->format)) * input_block_bytes(op->format) + sizeof(float));
}

static void multiply(struct pool *pool, struct product *product, char *scratch) {
    const struct op *op = product->op;
    product->blocks = divide_up(op->inputs, block_inputs(op->format));
    product->strips = count_strips(op);
    product->inputs = scratch;
    product->row_scales = (float *)input_block(product, op->format, product->blocks, 0);
    pool_run(pool, divide_up(product->rows, rows_together(op)) * row_pieces(op), arrange_task, product);
    pool_run(pool, product->band_count * product->strips, strip_task, product);
}

static int run_linear(const struct op *op, const struct pass *pass) {
    char *scratch = pool_scratch(pass->pool, product_scratch_bytes(op, pass->rows));
    if (!scratch) return -1;
    /* Where strips are few, more bands give each thread two tasks, as long as there is a tile of rows for each. */
    const int fewest = min(divide_up(2 * pool_size(pass->pool), count_strips(op)), divide_up(pass->rows, TILE));
    struct band bands[fewest + pass->rows / BAND + 1];
    struct product product = {
        .op = op,
        .rows = pass->rows,
        .band_count = cut_bands(bands, (struct band){op->weights, op->bias, 0, pass->rows}, fewest),
        .bands = bands,
        .source = pass->buffers[op->source],
        .residual = op->other < 0 ? NULL : pass->buffers[op->other],
        .result = pass->buffers[op->result],
    };
    multiply(pass->pool, &product, scratch);
    return 0;
}

static void embed_task(const void *context, int row, int worker) {
    const struct step *step = context;
    const struct op *op = step->op;
    const int id = (int)step->pass->buffers[op->source][row];
    float *result = step->pass->buffers[op->result] + (size_t)row * op->outputs;
    if (op->format == K_QUANT) expand_k_quant_row(op->weights, id, op->outputs, result);
    else expand_grouped_row(op->weights, id, op->outputs, result);
}

/* Looks up rows of a matrix that stays quantized. */
static int run_embed(const struct op *op, const struct pass *pass) {
    pool_run(pass->pool, pass->rows, embed_task, &(struct step){op, pass});
    return 0;
}
