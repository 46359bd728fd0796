/* Runs every kernel in every format on fixed numbers, and writes the results to stdout. It needs no Python, so it can
 * be built for another processor. RUN names the instruction set. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

enum { HEADS = 4, KV_HEADS = 2, SIZE = 20, WIDTH = HEADS * SIZE, QKV = WIDTH + 2 * KV_HEADS * SIZE, INNER = 50 };
enum { TRUNK = 37, NODES = 4, ROWS = TRUNK + NODES, PAGES = 3, PAGE_BYTES = 2048, BUFFERS = 16, ITEMS = 1 << 16 };

static uint32_t random_bits(void) {
    static uint64_t state = 1;
    return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32;
}

static float *random_floats(float scale) {
    float *values = malloc(ITEMS * sizeof *values);
    for (int i = 0; i < ITEMS; i++) values[i] = (int32_t)random_bits() * 0x1p-31f * scale;
    return values;
}

/* Each strip begins with so many bytes of scales, of `item` bytes each. */
static void *random_strips(struct form form, size_t scales, size_t item, int top_byte) {
    uint8_t *bytes = malloc(ITEMS);
    for (size_t i = 0; i < ITEMS - 64; i++)
        bytes[64 + i] = i % form.strip_bytes < scales && i % item == item - 1 ? top_byte : random_bits();
    return memcpy(bytes, &form, sizeof form);
}

/* A form for each row count, so that every width of level runs. One span holds all the inputs. */
static void *random_grouped(int rows) {
    static const struct form forms[] = {
        {.type = 4, .zero = 8, .scale_format = FLOAT16},
        {.type = 4, .scale_format = BFLOAT16, .offsets = 1},
        {.type = 5, .scale_format = FLOAT16, .offsets = 1, .minimums = 1},
        {.type = 6, .zero = 32, .scale_format = FLOAT16},
        {.type = 8, .zero = 128, .scale_format = FLOAT32},
        {.type = 8, .scale_format = FLOAT16, .offsets = 1, .minimums = 1},
    };
    struct form form = forms[rows % 6];
    form.span_blocks = 3;
    const int item = form.scale_format == FLOAT32 ? 4 : 2;
    const size_t scales = STRIP * item * (1 + form.offsets);
    form.strip_bytes = scales + 3 * STRIP * (form.minimums + form.type * BLOCK / 8);
    const int top_byte = form.scale_format == FLOAT16 ? (form.type > 4 ? 0x10 : 0x24) : item == 2 ? 0x3c : 0x3a;
    return random_strips(form, scales, item, top_byte);
}

/* Likewise for each type whose levels index a table. */
static void *random_table_type(int rows) {
    static const struct { int type, block_bytes, top_byte; } types[] = {
        {MXFP4, 16, 0x24}, {NVFP4, 18, 0x24}, {IQ4_NL, 16, 0x14}, {IQ4_XS, 17, 0x01}, {IQ3_S, 15, 0x10},
    };
    uint16_t *grid = malloc(GRID * sizeof *grid);
    for (int i = 0; i < GRID; i++) grid[i] = random_bits() & 0x7777;
    const struct form form = {.grid = grid, .strip_bytes = STRIP * (2 + 3 * types[rows % 5].block_bytes),
                              .type = types[rows % 5].type, .span_blocks = 3, .scale_format = FLOAT16};
    return random_strips(form, 2 * STRIP, 2, types[rows % 5].top_byte);
}

/* Q2_K to Q6_K, with one span. Scales are small, since levels and multipliers are as large as they can be. */
static void *random_k_quant(int bits) {
    const size_t scales = 2 * STRIP * (bits % 3 ? 2 : 1);
    const struct form form = {.strip_bytes = scales + STRIP * (16 + bits * SPAN / 8), .type = bits};
    return random_strips(form, scales, 2, bits == 2 ? 0x18 : 0x02);
}

static void *random_float8s(void) {
    const int levels = 128 * STRIP, block = levels + 4 * STRIP;
    uint8_t *bytes = malloc(ITEMS);
    for (int i = 0; i < ITEMS; i++) bytes[i] = i % block >= levels && i % 4 == 3 ? 0x3e : random_bits();
    return bytes;
}

/* The kinds of weights are the formats, with K_QUANT in each of its five widths, and then the types with tables. */
enum { TABLES = K_QUANT + 5 };

/* Small and finite numbers are valid weights in any order. Some of the float16 ones are subnormal. */
static void *random_weights(int format, int rows) {
    if (format == GROUPED) return random_grouped(rows);
    if (format == TABLES) return random_table_type(rows);
    if (format >= K_QUANT) return random_k_quant(2 + format - K_QUANT);
    if (format == FLOAT8) return random_float8s();
    if (format == FLOAT32) return random_floats(0.2f);
    const int levels = GROUP * STRIP / (format == INT8 ? 2 : 4), block = levels + STRIP; /* in 16-bit words */
    uint16_t *words = malloc(ITEMS * sizeof *words);
    for (int i = 0; i < ITEMS; i++) {
        uint32_t bits = random_bits();
        if (format == BFLOAT16) words[i] = (bits & 0x81ff) + 0x3c80;
        else if (format == FLOAT16) words[i] = (bits & 0x83ff) | (bits >> 16) % 13 << 10;
        else words[i] = i % block < levels ? bits : (bits & 0x83ff) | (format == INT8 ? 0x1400 : 0x2400);
    }
    return words;
}

enum { EXPERTS_COUNT = 6, KEY = 10, TAPS = 4, MIXED = 2 * KV_HEADS * KEY + WIDTH + 2 * HEADS };

static int run_layer(int kind, int rows) {
    const int format = kind == TABLES ? GROUPED : kind < K_QUANT ? kind : K_QUANT;
    float *buffers[BUFFERS];
    for (int i = 0; i < BUFFERS; i++) buffers[i] = random_floats(1);
    const float *norm = random_floats(2), *bias = random_floats(0.1f);
    const void *weights = random_weights(kind, rows);
    struct expert experts[EXPERTS_COUNT];
    for (int i = 0; i < EXPERTS_COUNT; i++) /* in one pass of three, with the halves apart */
        experts[i] = (struct expert){{{weights, bias + i}, {rows % 3 ? NULL : weights, bias}, {weights, bias + 2 * i}}};
    const struct matrix heads = {weights};
    const float rates[2 * HEADS] = {0.1f, 0.5f, 1, 3, -1, 0, 1, 2};
    const struct op ops[] = {
        {NORM, 0, 1, -1, WIDTH, WIDTH, norm, .eps = 1e-5f},
        {LINEAR, 1, 2, -1, WIDTH, QKV, weights, bias, format},
        {STORE, 2, 3, -1, QKV, WIDTH, .eps = 1e-5f, .query_norm = norm, .key_norm = norm, .heads = HEADS, .unrotated = 8},
        {ATTEND, 3, 4, -1, WIDTH, WIDTH, .bias = bias, .heads = HEADS, .window = 30, .cap = 5},
        {LINEAR, 4, 5, -1, WIDTH, INNER, weights, NULL, format, .gated = rows % 2 ? SILU : GELU_TANH},
        {LINEAR, 5, 6, 0, INNER, WIDTH, weights, NULL, format},
        {COLUMNS, 6, 7, -1, WIDTH, EXPERTS_COUNT, .first = 3},
        {EXPERTS, 1, 8, 7, WIDTH, WIDTH, experts, bias, format, CLAMPED_SILU, .scale = 1, .alpha = 1.7f, .limit = 2,
         .experts = EXPERTS_COUNT, .chosen = 2, .inner = INNER, .groups = 3, .kept_groups = 2, .sigmoid = rows % 2,
         .up_format = format, .down_format = format},
        {LINEAR, 8, 9, -1, WIDTH, MIXED, weights, NULL, format},
        {DELTA_RULE, 9, 10, -1, MIXED, WIDTH, norm, rates, .heads = HEADS, .key_heads = KV_HEADS,
         .key_size = KEY, .value_size = SIZE, .history = TAPS - 1, .channel_bias = rows % 2 ? bias : NULL, .skips = rows % 2 ? norm : NULL},
        {GATE, 10, 11, 6, WIDTH, WIDTH, .gated = SILU, .width = WIDTH},
        {ADD, 11, 12, 8, WIDTH, WIDTH, .scale = 0.3f, .width = WIDTH},
        {SCALE, 12, 13, -1, WIDTH, WIDTH, .scale = 0.5f, .cap = 9},
        {CONCAT, 13, 14, 4, WIDTH, 2 * WIDTH},
        {MEAN, 14, 13, -1, 2 * WIDTH, WIDTH},
        {EACH_HEAD, 13, 12, -1, WIDTH, WIDTH, &heads, .format = format, .heads = 1, .inner = WIDTH},
        {ADD, 12, 13, 11, WIDTH, WIDTH, .scale = 1, .width = WIDTH},
        {HIDE_BLOCKS, 3, 15, -1, WIDTH, 1, .heads = HEADS, .block = 3, .chosen = 4},
        {ATTEND, 3, 4, 15, WIDTH, WIDTH, .heads = HEADS, .width = 1, .block = 3},
        {GATE, 13, 12, 2, WIDTH, WIDTH, .gated = SIGMOID_OF_ROOT, .width = HEADS},
        {CONVOLVE, 12, 13, -1, WIDTH, WIDTH, norm, .history = TAPS - 1, .dilation = TAPS - 1},
        {CONCAT, 13, 14, 4, WIDTH, 2 * WIDTH},
    };
    const int32_t tables[] = {2, 0, 1, /* where those start */ 0, /* parents */ -1, -1, 0, 2}, depths[NODES] = {0, 0, 1, 2};
    int32_t positions[ROWS];
    for (int row = 0; row < ROWS; row++) positions[row] = row < TRUNK ? row : TRUNK + depths[row - TRUNK];
    const struct segment segment = {0, rows, 0, rows < TRUNK ? rows : TRUNK, PAGES, PAGES + 1};
    const struct cache cache = {calloc(ITEMS, 4), calloc(ITEMS, 4), PAGES * PAGE_BYTES, PAGE_BYTES,
                                4 >> format % 3, KV_HEADS, SIZE, .groups = 1};
    const struct recurrence state = {{random_floats(1), random_floats(1)}, {random_floats(1), random_floats(1)}, .known = TAPS};
    const struct pass pass = {pool_create(2), rows, buffers, &cache, &segment, 1, tables, positions,
                              random_floats(1), SIZE, &state, TAPS - 1, MIXED};
    int failed = RUN(ops, sizeof ops / sizeof *ops, &pass);
    pool_destroy(pass.pool);
    return failed || !fwrite(buffers[14], rows * 2 * WIDTH * sizeof(float), 1, stdout);
}

int main(void) {
    for (int kind = FLOAT32; kind <= TABLES; kind++)
        for (int rows = 1; rows <= TILE + 1; rows++)
            if (run_layer(kind, rows > TILE ? ROWS : rows)) return 1;
    return 0;
}
