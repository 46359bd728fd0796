/* Linear attention by the gated delta rule or as Mamba-2, after a short convolution. */
#pragma once

#include "norm.h"
#include "recurrence.h"

/* Some columns of one value head of one sequence. A column of the state depends on no other. */
struct delta_head {
    struct rows rows;
    int head, first_column, end_column;
};

struct delta_rule {
    const struct op *op;
    const struct pass *pass;
    float *scratch; /* a matrix for each worker */
    int columns;    /* in a task */
};

INLINE int padded_values(const struct op *op) { return round_up(op->value_size, PAGE); }
INLINE size_t matrix_items(const struct op *op) { return (size_t)op->key_size * padded_values(op); }
INLINE int count_channels(const struct op *op) { return 2 * op->key_heads * op->key_size + op->heads * op->value_size; }

/* `count` channels from `first`, written up to a whole vector. */
static void convolve(const struct delta_head *own, int row, int first, int count, float *result) {
    const struct op *op = own->rows.op;
    const int channels = count_channels(op), taps = op->history + 1;
    const float *inputs[taps], *weights = (const float *)op->weights + first;
    for (int tap = taps - 1; tap >= 0; tap--, row = parent_row(&own->rows, row)) inputs[tap] = input_row(&own->rows, row) + first;
    for (int i = 0; i < count; i += LANES) {
        floats sums = op->channel_bias ? load_some(op->channel_bias + first + i, count - i) : splat(0);
        for (int tap = 0; tap < taps; tap++)
            sums = fused(load_some(inputs[tap] + i, count - i), load_some(weights + tap * channels + i, count - i), sums);
        store(result + i, silu(sums));
    }
}

static void scale_to_length(float *values, int count, float length) {
    const float scale = length / sqrtf(sum_of_squares(values, count) + 1e-6f);
    for (int i = 0; i < count; i++) values[i] *= scale;
}

/* log(1 + exp(x)), with log(1 + y) as the series of 2 atanh(y / (2 + y)): a library's log differs in the last bit. */
static float softplus(float x) {
    const float y = exponential(splat(-fabsf(x)))[0], z = y / (2 + y);
    float series = 0;
    for (int power = 15; power > 0; power -= 2) series = series * z * z + 1.0f / power;
    return (x > 0 ? x : 0) + 2 * z * series;
}

struct delta_step {
    const float *query, *key, *from;
    float *to;
    float *values; /* in, and then the outputs */
    float decay, strength;
    const float *skip; /* Mamba's */
};

INLINE void step_columns(int vectors, const struct op *op, const struct delta_step *step, int first) {
    const int stride = padded_values(op);
    const float *from = step->from + first, decay = step->decay;
    float *to = step->to + first;
    floats changes[4], outputs[4];
    UNROLL for (int v = 0; v < vectors; v++) changes[v] = outputs[v] = splat(0);
    for (int i = 0; !step->skip && i < op->key_size; i++)
        UNROLL for (int v = 0; v < vectors; v++)
            changes[v] = fused(splat(step->key[i]), load(from + i * stride + v * LANES), changes[v]);
    UNROLL for (int v = 0; v < vectors; v++)
        changes[v] = (load(step->values + first + v * LANES) - changes[v] * decay) * step->strength;
    for (int i = 0, count = op->key_size; i < count; i++) {
        const floats key = splat(step->key[i]), query = splat(step->query[i]);
        UNROLL for (int v = 0; v < vectors; v++) {
            floats items = fused(key, changes[v], load(from + i * stride + v * LANES) * decay);
            store(to + i * stride + v * LANES, items);
            outputs[v] = fused(query, items, outputs[v]);
        }
    }
    if (step->skip) UNROLL for (int v = 0; v < vectors; v++) outputs[v] += load(step->values + first + v * LANES) * *step->skip;
    UNROLL for (int v = 0; v < vectors; v++) store(step->values + first + v * LANES, outputs[v]);
}

static void step_row(const void *task, int row, const float *from, float *to) {
    const struct delta_head *own = task;
    const struct op *op = own->rows.op;
    const int keys = op->key_heads * op->key_size, key_head = own->head / (op->heads / op->key_heads);
    float query[round_up(op->key_size, LANES)], key[round_up(op->key_size, LANES)], values[padded_values(op)];
    memset(values, 0, sizeof values);
    convolve(own, row, key_head * op->key_size, op->key_size, query);
    convolve(own, row, keys + key_head * op->key_size, op->key_size, key);
    const int output = own->head * op->value_size + own->first_column;
    const int outputs = min(own->end_column, op->value_size) - own->first_column;
    convolve(own, row, 2 * keys + output, outputs, values + own->first_column);

    const float *gates = input_row(&own->rows, row) + own->head;
    const float length = softplus(gates[op->inputs - op->heads] + op->bias[op->heads + own->head]);
    struct delta_step step = {query, key, from, to, values, exponential(splat(-op->bias[own->head] * length))[0]};
    if (op->skips) {
        step.strength = length;
        step.skip = op->skips + own->head;
    } else {
        step.strength = sigmoid(splat(gates[count_channels(op)]))[0];
        scale_to_length(query, op->key_size, 1 / sqrtf(op->key_size));
        scale_to_length(key, op->key_size, 1);
    }
    int first = own->first_column;
    for (; first + 4 * LANES <= own->end_column; first += 4 * LANES) step_columns(4, op, &step, first);
    for (; first < own->end_column; first += LANES) step_columns(1, op, &step, first);
    float *result = output_row(&own->rows, row);
    if (result) memcpy(result + output, values + own->first_column, outputs * sizeof(float));
}

static void copy_state(const void *task, const float *from, float *to) {
    const struct delta_head *own = task;
    for (size_t first = own->first_column; first < matrix_items(own->rows.op); first += padded_values(own->rows.op))
        memcpy(to + first, from + first, (own->end_column - own->first_column) * sizeof(float));
}

static void delta_task(const void *context, int task, int worker) {
    const struct delta_rule *rule = context;
    const struct op *op = rule->op;
    const int parts = divide_up(padded_values(op), rule->columns);
    const struct delta_head own = {
        rows_of(op, rule->pass, task / parts / op->heads),
        .head = task / parts % op->heads,
        .first_column = task % parts * rule->columns,
        .end_column = min((task % parts + 1) * rule->columns, padded_values(op)),
    };
    float *scratch = rule->scratch + worker * matrix_items(op);
    step_through(&own.rows, &(struct stepping){&own, step_row, copy_state, own.head * matrix_items(op), scratch});
    if (own.head == 0 && own.first_column == 0) keep_recent(&own.rows);
}

static int run_delta_rule(const struct op *op, const struct pass *pass) {
    struct delta_rule rule = {op, pass, pool_scratch(pass->pool, pool_size(pass->pool) * matrix_items(op) * sizeof(float))};
    if (!rule.scratch) return -1;
    /* Each part of a head convolves its queries and keys again, so heads are cut only for threads that would be idle. */
    const int heads = pass->segment_count * op->heads;
    rule.columns = round_up(divide_up(padded_values(op), divide_up(pool_size(pass->pool), heads)), 4 * LANES);
    pool_run(pass->pool, heads * divide_up(padded_values(op), rule.columns), delta_task, &rule);
    return 0;
}
