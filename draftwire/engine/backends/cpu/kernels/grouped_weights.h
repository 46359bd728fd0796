/* Reading a GROUPED matrix, whose layout is described in cpu_grouped.py, and rounding the inputs that it multiplies. */
#pragma once

#include "linear_tile.h"
#include "norm.h"

enum {
    QUADS = BLOCK / 4, /* a lane holds the levels of four inputs */
    COLUMN = LINE / 4, /* outputs whose levels are stored together */
    FP4 = 0,           /* stands for a form's `bits` where its levels index a table */
    FP4_ZERO = 12,
};

INLINE int level_kind(const struct form *form) { return form->fp4 ? FP4 : form->bits; }
INLINE int stored_bits(int bits) { return bits == FP4 ? 4 : bits; }
INLINE int unpacked_bits(int bits) { return bits == FP4 ? 5 : bits; }
INLINE int block_groups(int bits) { return bits == 6 ? 2 : 1; }

/* What to take from an unpacked level to get its value. */
INLINE int unpacked_zero(const struct form *form) {
    return form->fp4 ? FP4_ZERO : form->zero - (SIGNED_LEVELS && form->bits == 8 ? 128 : 0);
}

/* One block's levels for LANES outputs, a byte each. */
INLINE void unpack(int bits, const char *block, int output, words levels[QUADS]) {
    static const uint8_t fp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const char *lines = block + output / COLUMN * stored_bits(bits) * LINE + output % COLUMN * 4;
    UNROLL for (int q = 0; q < QUADS; q++) {
        if (bits == 8) {
            levels[q] = (words)load(lines + q * LINE) ^ (SIGNED_LEVELS ? 0x80808080u : 0);
            continue;
        }
        levels[q] = (words)load(lines + q % 4 * LINE) >> q / 4 * 4 & 0x0f0f0f0fu;
        if (bits == FP4) levels[q] = look_up(fp4, levels[q]);
        if (bits < 5) continue;
        const int extra = bits - 4, first_bit = q * extra % 8;
        words high = (words)load(lines + (4 + q * extra / 8) * LINE);
        high = first_bit < 4 ? high << (4 - first_bit) : high >> (first_bit - 4);
        levels[q] |= high & (bits == 5 ? 0x10101010u : 0x30303030u);
    }
}

/* Walks along a strip, block by block. */
struct cursor {
    _Alignas(LINE) float of_span[2][STRIP], of_group[2][2][STRIP]; /* the scales, then the offsets */
    const float *scales[2], *offsets[2];                           /* for each group of this block */
    struct form form;
    const char *next;
    int blocks_left; /* in this span */
};

INLINE void open_strip(struct cursor *cursor, const char *matrix, int strip) {
    const struct form form = cursor->form = *(const struct form *)matrix;
    cursor->next = matrix + LINE + strip * form.strip_bytes;
    cursor->blocks_left = 0;
    for (int group = 0; group < 2; group++) {
        cursor->scales[group] = form.multipliers ? cursor->of_group[0][group] : cursor->of_span[0];
        cursor->offsets[group] = form.minimums ? cursor->of_group[1][group] : cursor->of_span[1];
    }
}

INLINE const char *read_floats(int format, const char *source, float *result) {
    UNROLL for (int first = 0; first < HALF; first += LANES) UNROLL for (int v = 0; v < 2; v++)
        store(result + column(first, v), load_weights(format, source, first, v));
    return source + step_bytes(format);
}

/* A lane holds a byte for each of the strip's columns. */
INLINE const char *read_factors(int is_signed, const char *source, const float *of_span, float *result) {
    UNROLL for (int output = 0; output < STRIP; output += LANES) {
        words top = (words)load(source + output % COLUMN * 4) << (24 - output / COLUMN * 8);
        ints factors = is_signed ? (ints)top >> 24 : (ints)(top >> 24);
        store(result + output, load(of_span + output) * __builtin_convertvector(factors, floats));
    }
    return source + STRIP;
}

/* Reads the next block's scales and offsets, and returns its levels. */
INLINE const char *next_block(int bits, struct cursor *cursor) {
    const struct form *form = &cursor->form;
    const char *next = cursor->next;
    if (!cursor->blocks_left--) {
        cursor->blocks_left = form->span_blocks - 1;
        for (int i = 0; i <= form->offsets; i++)
            next = form->scale_format == FLOAT16    ? read_floats(FLOAT16, next, cursor->of_span[i])
                   : form->scale_format == BFLOAT16 ? read_floats(BFLOAT16, next, cursor->of_span[i])
                                                    : read_floats(FLOAT32, next, cursor->of_span[i]);
    }
    if (form->multipliers) for (int group = 0; group < block_groups(bits); group++)
        next = read_factors(1, next, cursor->of_span[0], cursor->of_group[0][group]);
    if (form->minimums) for (int group = 0; group < block_groups(bits); group++)
        next = read_factors(0, next, cursor->of_span[1], cursor->of_group[1][group]);
    cursor->next = next + stored_bits(bits) * STRIP * BLOCK / 8;
    return next;
}

/* BLOCK inputs of one row in eight bits. A group's sum starts at ROUNDER's bits, so that it can be read as a float
 * without a conversion: that float * scale + shift is the product, rounded once. */
struct rounded {
    _Alignas(LINE) int8_t levels[BLOCK];
    float scale, shift;
    int32_t starts[2]; /* of each group's sum, less what the levels' zero adds to it */
    float sums[2];     /* of each group's inputs, negated, for the offsets */
};

INLINE void round_block(const struct form *form, const float *source, struct rounded *result) {
    union { float value; int32_t bits; } scale = {largest_magnitude(source, BLOCK) / 127}, start = {ROUNDER};
    scale.bits = scale.value < 1e-30f ? 0 : scale.bits & ~3; /* with two bits spare, `shift` is exact */
    const float inverse = scale.bits ? 1 / scale.value : 0;
    int32_t levels[BLOCK], sums[2] = {0};
    for (int i = 0; i < BLOCK; i += LANES) store(levels + i, (floats)((ints)(load(source + i) * inverse + ROUNDER) << 24 >> 24));
    for (int i = 0; i < BLOCK; i++) result->levels[i] = (int8_t)levels[i];
    if (block_groups(form->bits) == 1) for (int i = 0; i < BLOCK; i++) sums[0] += levels[i];
    else for (int group = 0; group < 2; group++) for (int i = 0; i < BLOCK / 2; i++) sums[group] += levels[group * BLOCK / 2 + i];
    result->scale = scale.value;
    result->shift = scale.value * -ROUNDER;
    for (int group = 0; group < 2; group++) {
        result->starts[group] = start.bits - unpacked_zero(form) * sums[group];
        result->sums[group] = scale.value * (float)-sums[group];
    }
}

/* `result` is the row's first block, and the next is `stride` further on. */
static void round_row(const struct form *form, const float *source, int width, struct rounded *result, int stride) {
    for (int first = 0; first < width; first += BLOCK, result += stride) {
        if (!form->order && first + BLOCK <= width) {
            round_block(form, source + first, result);
            continue;
        }
        float gathered[BLOCK] = {0};
        for (int i = first; i < min(first + BLOCK, width); i++) gathered[i - first] = source[form->order ? form->order[i] : i];
        round_block(form, gathered, result);
    }
}

static void expand_row(const struct op *op, int row, float *result) {
    const int bits = level_kind(op->weights), output = row % STRIP, lane = output % LANES;
    struct cursor cursor;
    open_strip(&cursor, op->weights, row / STRIP);
    for (int first = 0; first < op->outputs; first += BLOCK) {
        words levels[QUADS];
        unpack(bits, next_block(bits, &cursor), output - lane, levels);
        for (int i = 0; i < min(BLOCK, op->outputs - first); i++) {
            const int group = i * block_groups(bits) / BLOCK;
            const uint8_t level = (uint8_t)(levels[i / 4][lane] >> i % 4 * 8);
            float weight = (float)((SIGNED_LEVELS ? (int8_t)level : level) - unpacked_zero(&cursor.form));
            weight *= cursor.scales[group][output];
            if (cursor.form.offsets) weight -= cursor.offsets[group][output];
            result[cursor.form.order ? cursor.form.order[first + i] : first + i] = weight;
        }
    }
}

static void embed_task(const void *context, int row, int worker) {
    const struct step *step = context;
    const struct op *op = step->op;
    float *const *buffers = step->pass->buffers;
    expand_row(op, (int)buffers[op->source][row], buffers[op->result] + (size_t)row * op->outputs);
}

static int run_embed(const struct op *op, const struct pass *pass) {
    pool_run(pass->pool, pass->rows, embed_task, &(struct step){op, pass});
    return 0;
}
