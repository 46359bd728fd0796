/* Runs a program's operations in order. Each isa_*.c file includes this once, naming the function RUN. */
#include "attention.h"
#include "convolution.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "experts.h"
#include "heads.h"
#include "indexer.h"

/* A pass of few rows is bound by memory, which threads that wait for each other can go on reading. */
static void expect_next_product(const struct op *op, const struct op *end, struct pool *pool) {
    while (op < end && op->kind != LINEAR) op++;
    if (op < end) pool_expect(pool, op->weights, op->strips, op->strip_bytes);
}

int RUN(const struct op *ops, size_t count, const struct pass *pass) {
    static int (*const kernels[])(const struct op *, const struct pass *) = {
        [LINEAR] = run_linear, [NORM] = run_norm, [STORE] = run_store, [ATTEND] = run_attend, [EMBED] = run_embed,
        [EXPERTS] = run_experts, [DELTA_RULE] = run_delta_rule, [CONCAT] = run_elementwise, [COLUMNS] = run_elementwise,
        [ADD] = run_elementwise, [SCALE] = run_elementwise, [GATE] = run_elementwise, [MEAN] = run_elementwise,
        [CONVOLVE] = run_convolve, [HIDE_BLOCKS] = run_hide_blocks, [EACH_HEAD] = run_each_head,
        [ACTIVATE] = run_elementwise, [CLAMP] = run_elementwise,
    };
    for (size_t i = 0; i < count; i++) {
        expect_next_product(ops + i + 1, ops + count, pass->pool);
        if (kernels[ops[i].kind](&ops[i], pass)) return -1;
    }
    return 0;
}
