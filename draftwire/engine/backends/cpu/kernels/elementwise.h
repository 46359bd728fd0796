/* Operations in which an output depends on one column of each operand. */
#pragma once

#include "linear.h"

static void copy_columns(float *result, const float *source, int first, int end) {
    if (first < end) memcpy(result + first, source + first, (end - first) * sizeof(float));
}

static floats signed_roots(floats values) {
    for (int i = 0; i < LANES; i++)
        if (values[i]) values[i] = copysignf(sqrtf(fmaxf(fabsf(values[i]), 1e-6f)), values[i]);
    return values;
}

INLINE floats gated_values(const struct op *op, floats gates, floats values) {
    switch (op->gated) {
    case IDENTITY: return values * gates;
    case RELU: return values * larger(splat(0), gates);
    case SIGMOID: return values * sigmoid(gates);
    case SIGMOID_OF_ROOT: return values * sigmoid(signed_roots(gates));
    default: return activate(op, gates, values);
    }
}

/* Where several columns share each gate. */
static void gate_parts(const struct op *op, float *result, const float *source, const float *gates, int first, int end) {
    const int width = op->outputs / op->width;
    for (int part = first / width; part * width < end; part++) {
        const float factor = gated_values(op, splat(gates[part]), splat(1))[0];
        for (int i = max(first, part * width); i < min(end, (part + 1) * width); i++) result[i] = source[i] * factor;
    }
}

/* x times the normal distribution's function, whose tail is Abramowitz and Stegun's 7.1.26, good to 1e-7. */
INLINE floats gelu(floats x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    const floats z = larger(x, -x) * 0.70710678f, t = 1.0f / fused(z, splat(0.3275911f), splat(1.0f));
    floats series = splat(1.061405429f);
    UNROLL for (int i = 0; i < 4; i++) series = fused(series, t, splat(terms[i]));
    const floats tail = 0.5f * series * t * exponential(-z * z);
    return x * choose(x < 0.0f, tail, 1.0f - tail);
}

static void compute_columns(const struct op *op, float *result, const float *source, const float *other, int first,
                            int end) {
    for (int i = first; i < end; i += LANES) {
        const int left = end - i;
        floats values = load_some(source + i, left);
        if (op->kind == ADD) {
            values += load_some(other + i, left) * op->scale;
        } else if (op->kind == SCALE) {
            values = op->cap ? soft_cap(values * op->scale, op->cap) : values * op->scale;
        } else if (op->kind == MEAN) {
            for (int part = op->outputs; part < op->inputs; part += op->outputs) values += load_some(source + part + i, left);
            values /= (float)(op->inputs / op->outputs);
        } else if (op->kind == ACTIVATE) {
            values = op->gated == GELU ? gelu(values) : activate(op, values, splat(1.0f));
        } else if (op->kind == CLAMP) {
            values = smaller(splat(op->limit), larger(splat(op->alpha), values));
        } else {
            values = gated_values(op, load_some(other + i, left), values);
        }
        store_some(result + i, values, left);
    }
}

/* The columns from `first` to `end` of one row of the result. */
static void fill_columns(const struct op *op, float *const *buffers, size_t row, int first, int end) {
    float *result = buffers[op->result] + row * op->outputs;
    const float *source = buffers[op->source] + row * op->inputs;
    if (op->kind == COLUMNS) {
        copy_columns(result, source + op->first, first, end);
    } else if (op->kind == CONCAT) {
        const float *right = buffers[op->other] + row * (op->outputs - op->inputs);
        copy_columns(result, source, first, min(end, op->inputs));
        copy_columns(result + op->inputs, right, max(first - op->inputs, 0), end - op->inputs);
    } else if (op->kind == GATE && op->width < op->outputs) {
        gate_parts(op, result, source, buffers[op->other] + row * op->width, first, end);
    } else {
        compute_columns(op, result, source, op->other < 0 ? NULL : buffers[op->other] + row * op->width, first, end);
    }
}

/* A task's items are several narrow rows, or a part of a wide one, such as a row of logits. */
static void elementwise_task(const void *context, int task, int worker) {
    const struct step *step = context;
    const size_t width = step->op->outputs, item = (size_t)task * ITEMS_PER_TASK;
    int first = item % width;
    for (int row = item / width, left = ITEMS_PER_TASK; left && row < step->pass->rows; row++, first = 0) {
        const int count = min(left, width - first);
        fill_columns(step->op, step->pass->buffers, row, first, first + count);
        left -= count;
    }
}

static int run_elementwise(const struct op *op, const struct pass *pass) {
    const size_t items = (size_t)pass->rows * op->outputs;
    pool_run(pass->pool, (items + ITEMS_PER_TASK - 1) / ITEMS_PER_TASK, elementwise_task, &(struct step){op, pass});
    return 0;
}
