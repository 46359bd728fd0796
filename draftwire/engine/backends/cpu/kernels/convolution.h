/* A causal convolution of each column by itself. */
#pragma once

#include "norm.h"
#include "recurrence.h"

static void convolve_row(const struct rows *rows, int row) {
    const struct op *op = rows->op;
    const float *inputs[op->history + 1], *weights = op->weights;
    float *result = output_row(rows, row);
    for (int back = op->history; back >= 0; back--, row = parent_row(rows, row)) inputs[back] = input_row(rows, row);
    for (int i = 0; i < op->inputs; i += LANES) {
        const int left = op->inputs - i;
        floats sums = splat(0);
        for (int back = 0, tap = 0; back <= op->history; back += op->dilation, tap++)
            sums = fused(load_some(inputs[back] + i, left), load_some(weights + tap * op->inputs + i, left), sums);
        store_some(result + i, sums, left);
    }
}

/* The threads take turns with each sequence's rows. */
static void convolution_task(const void *context, int task, int worker) {
    const struct step *step = context;
    const int threads = pool_size(step->pass->pool), turn = task % threads;
    const struct rows rows = rows_of(step->op, step->pass, task / threads);
    for (int row = rows.recurrence->known + turn; row < rows.end; row += threads) convolve_row(&rows, row);
    if (!turn) keep_recent(&rows);
}

static int run_convolve(const struct op *op, const struct pass *pass) {
    pool_run(pass->pool, pass->segment_count * pool_size(pass->pool), convolution_task, &(struct step){op, pass});
    return 0;
}
