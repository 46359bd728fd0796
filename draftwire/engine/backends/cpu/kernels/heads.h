/* A product for each head of a row. The heads' inputs are sorted as experts' are, so that each matrix is read once. */
#pragma once

#include "experts.h"

struct head_products {
    const struct op *op;
    const struct pass *pass;
    float *inputs, *outputs; /* [heads, rows, a matrix's] */
};

static void sort_heads_task(const void *context, int row, int worker) {
    const struct head_products *own = context;
    const struct op *op = own->op;
    const size_t size = op->inputs / op->heads, read = size - op->first;
    const float *source = own->pass->buffers[op->source] + (size_t)row * op->inputs;
    for (size_t head = 0; head < (size_t)op->heads; head++)
        memcpy(own->inputs + (head * own->pass->rows + row) * read, source + head * size + op->first, read * sizeof(float));
}

static void join_heads_task(const void *context, int row, int worker) {
    const struct head_products *own = context;
    const struct op *op = own->op;
    const size_t size = op->outputs / op->heads, kept = size - op->inner;
    const float *source = own->pass->buffers[op->source] + (size_t)row * op->inputs;
    float *result = own->pass->buffers[op->result] + (size_t)row * op->outputs;
    for (size_t head = 0; head < (size_t)op->heads; head++, result += size, source += op->inputs / op->heads) {
        memcpy(result, source, kept * sizeof(float));
        memcpy(result + kept, own->outputs + (head * own->pass->rows + row) * op->inner, op->inner * sizeof(float));
    }
}

static int run_each_head(const struct op *op, const struct pass *pass) {
    const struct op one = {LINEAR, .inputs = op->inputs / op->heads - op->first, .outputs = op->inner, .format = op->format};
    const int places = pass->rows * op->heads;
    size_t size = 0;
    extend(&size, product_scratch_bytes(&one, places));
    const size_t inputs_at = extend(&size, (size_t)places * one.inputs * sizeof(float));
    const size_t outputs_at = extend(&size, (size_t)places * one.outputs * sizeof(float));
    char *scratch = pool_scratch(pass->pool, size);
    if (!scratch) return -1;

    const struct head_products own = {op, pass, (float *)(scratch + inputs_at), (float *)(scratch + outputs_at)};
    const struct matrix *matrices = op->weights;
    struct band bands[op->heads + places / BAND];
    int count = 0;
    for (int head = 0; head < op->heads; head++)
        count += cut_bands(bands + count, (struct band){matrices[head].weights, matrices[head].bias, head * pass->rows, pass->rows}, 0);
    pool_run(pass->pool, pass->rows, sort_heads_task, &own);
    multiply(pass->pool, &(struct product){&one, places, count, bands, own.inputs, .result = own.outputs}, scratch);
    pool_run(pass->pool, pass->rows, join_heads_task, &own);
    return 0;
}
