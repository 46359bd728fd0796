/* Operations in which an output depends on one column of each operand. */
#pragma once

#include "norm.h"

static void elementwise_row(const struct op *op, float *result, const float *source, const float *other) {
    for (int i = 0; i < op->outputs; i += LANES) {
        const int left = op->outputs - i;
        floats values = load_some(source + i, left);
        if (op->kind == ADD) {
            values += load_some(other + i, left) * op->scale;
        } else if (op->kind == SCALE) {
            values = op->cap ? soft_cap(values * op->scale, op->cap) : values * op->scale;
        } else {
            floats gates = op->width == 1 ? splat(*other) : load_some(other + i, left);
            values *= op->gated == SILU ? silu(gates) : sigmoid(gates);
        }
        store_some(result + i, values, left);
    }
}

static void elementwise_task(const void *context, int task, int worker) {
    const struct step *step = context;
    const struct op *op = step->op;
    float *const *buffers = step->pass->buffers;
    const size_t end = min((task + 1) * ROWS_PER_TASK, step->pass->rows);
    for (size_t row = task * ROWS_PER_TASK; row < end; row++)
        elementwise_row(op, buffers[op->result] + row * op->outputs, buffers[op->source] + row * op->inputs,
                        op->other < 0 ? NULL : buffers[op->other] + row * op->width);
}

static int run_elementwise(const struct op *op, const struct pass *pass) {
    pool_run(pass->pool, divide_up(pass->rows, ROWS_PER_TASK), elementwise_task, &(struct step){op, pass});
    return 0;
}

static int run_columns(const struct op *op, const struct pass *pass) {
    for (size_t row = 0; row < (size_t)pass->rows; row++)
        memcpy(pass->buffers[op->result] + row * op->outputs, pass->buffers[op->source] + row * op->inputs + op->first,
               op->outputs * sizeof(float));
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
