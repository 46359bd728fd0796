/* What Python hands to the kernels: a list of operations, and the rows of one pass. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "pool.h"

enum {
    STRIP = 64, /* outputs of a matrix that are stored together */
    GROUP = 64, /* inputs that share a scale in a quantized matrix */
    PAGE = 16,  /* slots in a page of the KV cache */
    TILE = 6,   /* rows whose sums stay in registers */
};

enum format { FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 };

enum mask {
    CAUSAL,       /* a row sees its ancestors; the window ends at the row */
    BLOCK_CAUSAL, /* the same, but the window ends where the trunk does */
    BLOCK_FULL,   /* as BLOCK_CAUSAL, and a row sees the whole branch */
};

/* `source`, `result` and `other` index the pass's buffers, each float32 [rows, width]. */
struct op {
    enum { LINEAR, NORM, CONCAT, STORE, ATTEND } kind;
    int source, result;
    int other; /* LINEAR: the residual to add, or -1. CONCAT: the right half. */
    int inputs, outputs;
    const void *weights;
    const float *bias;
    int format, gated;
    float eps;
    const float *query_norm, *key_norm;
    int layer, heads, window, mask;
};

/* One sequence's rows. A slot below `trunk` is at the position of the same number; the others form a tree. */
struct segment {
    int32_t first_row, rows, first_slot, trunk;
    int32_t pages, parents; /* offsets into the pass's `tables` */
};

/* Keys are [layers, heads, pages, head_size, PAGE], and values [layers, heads, pages, PAGE, padded head_size]. */
struct cache {
    char *keys, *values;
    int format, heads, pages, head_size;
};

struct pass {
    struct pool *pool;
    int rows;
    float *const *buffers;
    struct cache cache;
    const struct segment *segments;
    int segment_count;
    const int32_t *tables;
    const int32_t *positions; /* [rows] */
    const float *rotations;   /* [rows, head_size]: the cosines, then the sines */
};

/* Each returns 0, or -1 when memory ran out. All three give the same bits. */
int run_portable(const struct op *ops, size_t count, const struct pass *pass);
int run_avx2(const struct op *ops, size_t count, const struct pass *pass);
int run_avx512(const struct op *ops, size_t count, const struct pass *pass);
