/* Operations on one row at a time: RMS norm and concatenation. */
#pragma once

#include "vector.h"

enum { ROWS_PER_TASK = 8 }; /* fewer are not worth waking a thread for */

struct step {
    const struct op *op;
    const struct pass *pass;
};

static void normalize(float *result, const float *source, const float *weights, int width, float eps) {
    enum { PARTS = 16 }; /* the same for every LANES */
    floats squares[PARTS / LANES] = {0};
    int whole = width - width % PARTS;
    for (int i = 0; i < whole; i += PARTS) UNROLL for (int v = 0; v < PARTS / LANES; v++) {
        floats values = load(source + i + v * LANES);
        squares[v] = fused(values, values, squares[v]);
    }
    float sum = 0;
    for (int i = 0; i < PARTS; i++) sum += squares[i / LANES][i % LANES];
    for (int i = whole; i < width; i++) sum += source[i] * source[i];
    float scale = 1 / sqrtf(sum / width + eps);
    for (int i = 0; i < width; i++) result[i] = source[i] * scale * weights[i];
}

static void norm_task(const void *context, int task, int worker) {
    const struct step *step = context;
    const struct op *op = step->op;
    float *const *buffers = step->pass->buffers;
    size_t end = min((task + 1) * ROWS_PER_TASK, step->pass->rows);
    for (size_t row = task * ROWS_PER_TASK; row < end; row++)
        normalize(buffers[op->result] + row * op->inputs, buffers[op->source] + row * op->inputs, op->weights,
                  op->inputs, op->eps);
}

static int run_norm(const struct op *op, const struct pass *pass) {
    pool_run(pass->pool, divide_up(pass->rows, ROWS_PER_TASK), norm_task, &(struct step){op, pass});
    return 0;
}

static int run_concat(const struct op *op, const struct pass *pass) {
    size_t left = op->inputs, right = op->outputs - op->inputs;
    for (size_t row = 0; row < (size_t)pass->rows; row++) {
        float *result = pass->buffers[op->result] + row * op->outputs;
        memcpy(result, pass->buffers[op->source] + row * left, left * sizeof(float));
        memcpy(result + left, pass->buffers[op->other] + row * right, right * sizeof(float));
    }
    return 0;
}
