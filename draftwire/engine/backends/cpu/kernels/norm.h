/* The RMS norm or the layer norm of each row, or of each group of its columns. */
#pragma once

#include "vector.h"

enum { ITEMS_PER_TASK = 4096 }; /* of a simple operation: fewer are not worth a thread */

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

static float mean_of(const float *source, int width) {
    enum { PARTS = 16 }; /* the same for every LANES */
    floats sums[PARTS / LANES] = {0};
    int whole = width - width % PARTS;
    for (int i = 0; i < whole; i += PARTS)
        UNROLL for (int v = 0; v < PARTS / LANES; v++) sums[v] += load(source + i + v * LANES);
    float sum = 0;
    for (int i = 0; i < PARTS; i++) sum += sums[i / LANES][i % LANES];
    for (int i = whole; i < width; i++) sum += source[i];
    return sum / width;
}

static void normalize_layer(float *result, const float *source, const struct op *op, int width) {
    const float mean = mean_of(source, width);
    for (int i = 0; i < width; i++) result[i] = source[i] - mean;
    normalize(result, result, op->weights, width, op->eps);
    for (int i = 0; i < width; i++) result[i] += op->bias[i];
}

/* A task takes as many groups as make it worth a thread. A whole row is one group. */
INLINE int norm_width(const struct op *op) { return op->width ? op->width : op->inputs; }
INLINE size_t norm_task_items(const struct op *op) { return round_up(ITEMS_PER_TASK, norm_width(op)); }

static void norm_task(const void *context, int task, int worker) {
    const struct step *step = context;
    const struct op *op = step->op;
    float *const *buffers = step->pass->buffers;
    const size_t items = (size_t)step->pass->rows * op->inputs, end = (task + 1) * norm_task_items(op);
    for (size_t first = task * norm_task_items(op); first < end && first < items; first += norm_width(op)) {
        const float *weights = (const float *)op->weights + first % (max(op->groups, 1) * norm_width(op));
        float *result = buffers[op->result] + first;
        if (op->bias) normalize_layer(result, buffers[op->source] + first, op, norm_width(op));
        else normalize(result, buffers[op->source] + first, weights, norm_width(op), op->eps);
    }
}

static int run_norm(const struct op *op, const struct pass *pass) {
    const size_t items = (size_t)pass->rows * op->inputs;
    pool_run(pass->pool, (items + norm_task_items(op) - 1) / norm_task_items(op), norm_task, &(struct step){op, pass});
    return 0;
}
