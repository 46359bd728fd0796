/* What Python hands to the kernels: a list of operations, and the rows of one pass. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "pool.h"

enum {
    STRIP = 64, /* outputs of a matrix that are stored together */
    GROUP = 64, /* inputs that share a scale in an INT8 or INT4 matrix */
    BLOCK = 32, /* 8-bit inputs that share a scale, for a GROUPED matrix */
    SPAN = 256, /* the same for a K_QUANT matrix */
    GRID = 512, /* rows in IQ3_S's grid */
    PAGE = 16,  /* slots in a page of the KV cache */
    TILE = 6,   /* rows whose sums stay in registers */
};

enum format { FLOAT32, FLOAT16, BFLOAT16, INT8, INT4, FLOAT8, GROUPED, K_QUANT };

/* The types of a GROUPED matrix whose levels index a table. Any other's type is the width of its levels, up to 8. */
enum table_type { MXFP4 = 9, NVFP4, IQ4_NL, IQ4_XS, IQ3_S };

/* The first line of a GROUPED or K_QUANT matrix. `Form` and `Blocks` in quantized.py say what these mean. */
struct form {
    const int32_t *order; /* or NULL */
    const uint16_t *grid; /* IQ3_S's */
    size_t strip_bytes;
    int32_t type, zero, span_blocks, scale_format;
    int32_t offsets, minimums; /* whether it has them */
};

enum mask {
    CAUSAL,       /* a row sees its ancestors; the window ends at the row */
    BLOCK_CAUSAL, /* the same, but the window ends where the trunk does */
    BLOCK_FULL,   /* as BLOCK_CAUSAL, and a row sees the whole branch */
    IMAGE_FULL,   /* as CAUSAL, and the rows of an image see the whole trunk */
};

/* What a gated matrix does to its gates; GATE, to its `other`; or ACTIVATE, to its source. */
enum activation { UNGATED, SILU, GELU_TANH, CLAMPED_SILU, SIGMOID, IDENTITY, RELU, SIGMOID_OF_ROOT, GELU };

/* `source`, `result` and `other` index the pass's buffers, each float32 [rows, width]. ops.py describes each kind. */
struct op {
    enum { LINEAR, NORM, CONCAT, STORE, ATTEND, COLUMNS, ADD, SCALE, GATE, EXPERTS, DELTA_RULE, EMBED,
           MEAN, CONVOLVE, HIDE_BLOCKS, EACH_HEAD, ACTIVATE, CLAMP } kind;
    int source, result;
    int other; /* the second operand, or -1. LINEAR: the residual to add. EXPERTS: the router's logits. */
    int inputs, outputs;
    const void *weights; /* EXPERTS: a `struct expert` for each. DELTA_RULE: the convolution's, [taps, channels]. */
    const float *bias;   /* ATTEND: the sinks. EXPERTS: for choosing. DELTA_RULE: each head's rate, then its offset. */
    int format, gated;   /* `gated` is an activation */
    float eps;
    const float *query_norm, *key_norm;
    const float *expert_scales; /* or NULL */
    int cache; /* among the pass's `caches` */
    int heads, window, mask;
    float scale, cap;                        /* 0 is attention's usual scale, and no cap */
    float alpha, limit;                      /* of CLAMPED_SILU, and the bounds of CLAMP */
    int first, width;                        /* COLUMNS: where they start. NORM: of each group. Else of `other`. */
    int query_rotary, key_rotary, unrotated; /* two columns of `rotations`, and how much of a head they leave alone */
    int experts, chosen, inner, groups, kept_groups, sigmoid, normalize, up_format, down_format;
    int first_item, first_column, history; /* of a recurrent entry: its `StatePlace`, and the earlier rows that it reads */
    int key_heads, key_size, value_size;
    const float *channel_bias, *skips; /* with which DELTA_RULE is Mamba-2 */
    int dilation, block; /* `block` is an indexer's; ATTEND's `other` then has a bit for each that is hidden */
    int strips, strip_bytes; /* LINEAR: for prefetching */
};

struct matrix {
    const void *weights;
    const float *bias;
};

/* Where a gate and its other half differ in format, GATE_UP is the gate alone. Otherwise UP's weights are NULL. */
enum expert_part { GATE_UP, UP, DOWN, EXPERT_PARTS };
struct expert {
    struct matrix parts[EXPERT_PARTS];
};

/* `RecurrentState` in layout.py. */
struct state {
    float *items, *recent;
};

/* `Recurrence` in layout.py. `known` counts the recent rows of `before`. */
struct recurrence {
    struct state before, after, stored;
    intptr_t known, stored_at;
};

/* One sequence's rows. A slot below `trunk` is at the position of the same number; the others form a tree. */
struct segment {
    int32_t first_row, rows, first_slot, trunk;
    int32_t pages, parents; /* offsets into the pass's `tables`; at `pages` is the offset of each page table's frames */
    int32_t is_image;       /* in a tower, its trunk then goes on past its rows */
};

/* A paged entry, as cpu_cache.py lays it out. An item is a float32, a float16 or an int8. */
struct cache {
    char *keys, *values; /* of the first head in the first frame; `values` may be NULL */
    size_t head_stride, frame_stride;
    int item_bytes, heads, head_size;
    int table, group, groups; /* each page of that table has so many frames, of which this entry is in one */
};

struct pass {
    struct pool *pool;
    int rows;
    float *const *buffers;
    const struct cache *caches;
    const struct segment *segments;
    int segment_count;
    const int32_t *tables;
    const int32_t *positions; /* [rows] */
    const float *rotations;   /* [rows, rotation_width]: for each RoPE, the cosines and then the sines */
    int rotation_width;
    const struct recurrence *recurrences; /* one for each segment, if the model has recurrent entries */
    int history, columns;                 /* of its `StatePlan` */
};

/* Older compilers come with assemblers that lack these instructions. */
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14)
#define HAS_AVXVNNI
#elif defined(__aarch64__) && defined(__linux__) && (__GNUC__ >= 10 || __clang_major__ >= 16)
#define HAS_I8MM
#endif

/* Each returns 0, or -1 when memory ran out. All give the same bits. */
int run_portable(const struct op *ops, size_t count, const struct pass *pass);
int run_dotprod(const struct op *ops, size_t count, const struct pass *pass);
int run_i8mm(const struct op *ops, size_t count, const struct pass *pass);
int run_avx2(const struct op *ops, size_t count, const struct pass *pass);
int run_avxvnni(const struct op *ops, size_t count, const struct pass *pass);
int run_avx512(const struct op *ops, size_t count, const struct pass *pass);
