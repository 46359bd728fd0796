/* The RMS norm of each row, or of each group of its columns. */
#pragma once

#include "vector.h"

enum { ROWS_PER_TASK = 8 }; /* fewer are not worth waking a thread for */

struct step {
    const struct op *op;
    const struct pass *pass;
};

static float sum_of_squares(const float *source, int width) {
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
    return sum;
}

static void normalize(float *result, const float *source, const float *weights, int width, float eps) {
    float scale = 1 / sqrtf(sum_of_squares(source, width) / width + eps);
    for (int i = 0; i < width; i++) result[i] = source[i] * scale * weights[i];
}

static void norm_task(const void *context, int task, int worker) {
    const struct step *step = context;
    const struct op *op = step->op;
    float *const *buffers = step->pass->buffers;
    size_t end = min((task + 1) * ROWS_PER_TASK, step->pass->rows);
    const int width = op->width ? op->width : op->inputs;
    for (size_t first = (size_t)task * ROWS_PER_TASK * op->inputs; first < end * op->inputs; first += width)
        normalize(buffers[op->result] + first, buffers[op->source] + first, op->weights, width, op->eps);
}

static int run_norm(const struct op *op, const struct pass *pass) {
    pool_run(pass->pool, divide_up(pass->rows, ROWS_PER_TASK), norm_task, &(struct step){op, pass});
    return 0;
}
