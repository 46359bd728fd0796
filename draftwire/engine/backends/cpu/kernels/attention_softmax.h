/* Attention's masks and softmax.
 *
 * A query's positions are cut into chunks at fixed places. Each chunk is summed by itself, and the chunks are then
 * added up in order. So threads can share a long context, and how they share it changes no bit. Within a chunk, sums
 * run in slot order, and a slot that the row cannot see has weight exactly 0. Parents come before their children, so
 * the terms that remain are in order of position: a row gets the same bits wherever its ancestors are stored. */
#pragma once

#include <float.h>

#include "cache.h"

enum { CHUNK = 128 }; /* positions */

/* One query's sums over some positions, whose weights are exp(score - largest). */
struct partial {
    float largest;
    _Alignas(LINE) float sums[]; /* the weights' total in PAGE parts, which take turns by position; then the values */
};

/* A chunk of one sequence. One that reaches past the trunk has the slots of the whole branch. */
struct chunk {
    const struct op *op;
    const struct pass *pass;
    const struct segment *segment;
    const int *node_positions;
    int first_position;
    int begin, end; /* slots; `begin` starts a page */
};

/* exp(x) for x <= 0, in two thirds of `exponential`'s instructions. Exactly 1 at 0, and exactly 0 from -88 down. */
INLINE floats softmax_weight(floats x) {
    /* The minimax polynomial for 2^x within [-0.5, 0.5], whose relative error is 1e-7. */
    static const float terms[] = {0.00132647273f, 0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f};
    const floats log2_e = splat(1.44269504f), rounder = splat(ROUNDER + 127), bounded = larger(splat(-88.0f), x);
    const floats exponent = fused(bounded, log2_e, rounder), rest = fused(bounded, log2_e, rounder - exponent);
    floats series = splat(terms[0]);
    UNROLL for (int i = 1; i < 6; i++) series = fused(series, rest, splat(terms[i]));
    return series * (floats)((words)exponent << 23);
}

static int earliest_position(const struct op *op, const struct pass *pass, const struct segment *segment, int row) {
    if (!op->window) return 0;
    const int ends_at_row = op->mask == CAUSAL || op->mask == IMAGE_FULL;
    return max(0, (ends_at_row ? pass->positions[segment->first_row + row] + 1 : segment->trunk) - op->window);
}

static int last_slot(const struct op *op, const struct segment *segment, int row) {
    if (op->mask == IMAGE_FULL && segment->is_image) return segment->trunk - 1;
    return segment->first_slot + (op->mask == BLOCK_FULL ? segment->rows - 1 : row);
}

/* Here and below, `scores` starts at the chunk's first slot, and has whole vectors up to slot `end`. */
static void hide_unseen(const struct chunk *chunk, int row, float *scores, int end) {
    const struct segment *segment = chunk->segment;
    const int earliest = max(earliest_position(chunk->op, chunk->pass, segment, row), chunk->first_position);
    const int begin = chunk->begin, trunk = segment->trunk, last = last_slot(chunk->op, segment, row);
    for (int slot = begin; slot < min(min(earliest, trunk), end); slot++) scores[slot - begin] = -INFINITY;
    for (int slot = max(last + 1, begin); slot < end; slot++) scores[slot - begin] = -INFINITY;
    if (chunk->end <= trunk) return;
    for (int node = last - trunk, ancestor = node; node >= 0; node--) {
        const int position = chunk->node_positions[node], related = node == ancestor || chunk->op->mask == BLOCK_FULL;
        if (node == ancestor) ancestor = chunk->pass->tables[segment->parents + node];
        if (!related || position < earliest || position >= chunk->first_position + CHUNK)
            scores[trunk + node - begin] = -INFINITY;
    }
}

static void hide_blocks(const struct chunk *chunk, int row, float *scores, int end) {
    const struct op *op = chunk->op;
    const int trunk = chunk->segment->trunk;
    const uint32_t *hidden = (uint32_t *)chunk->pass->buffers[op->other] + (size_t)(chunk->segment->first_row + row) * op->width;
    for (int slot = chunk->begin; slot < end; slot++) {
        const int block = (slot < trunk ? slot : chunk->node_positions[slot - trunk]) / op->block;
        if (block / 32 < op->width && hidden[block / 32] >> block % 32 & 1) scores[slot - chunk->begin] = -INFINITY;
    }
}

/* Finite even where every score is hidden, so that their weights are 0. */
static float largest_score(const float *scores, int count) {
    floats lanes[2] = {splat(-FLT_MAX), splat(-FLT_MAX)}; /* one would wait for each comparison */
    for (int i = 0; i < count; i += 2 * LANES)
        UNROLL for (int v = 0; v < 2; v++)
            lanes[v] = larger(load(scores + min(i + v * LANES, count - LANES)), lanes[v]);
    floats largest = larger(lanes[0], lanes[1]);
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) {
        floats swapped;
        UNROLL for (int i = 0; i < LANES; i++) swapped[i] = largest[i ^ distance];
        largest = larger(swapped, largest);
    }
    return largest[0];
}

static void add_up_weights(const struct chunk *chunk, const float *weights, int end, float *parts) {
    const int begin = chunk->begin, trunk = min(chunk->segment->trunk, end);
    floats vectors[PAGE / LANES] = {0};
    int slot = begin;
    for (; slot + PAGE <= trunk; slot += PAGE)
        UNROLL for (int v = 0; v < PAGE / LANES; v++) vectors[v] += load(weights + slot - begin + v * LANES);
    memcpy(parts, vectors, sizeof vectors);
    for (; slot < trunk; slot++) parts[slot % PAGE] += weights[slot - begin];
    for (; slot < end; slot++) parts[chunk->node_positions[slot - trunk] % PAGE] += weights[slot - begin];
}

/* The first half of a softmax over so many slots: it caps and masks one query's scores, and finds the largest. */
static void mask_scores(const struct chunk *chunk, int row, float *scores, int slots, struct partial *partial) {
    const int count = round_up(slots, LANES);
    const float cap = chunk->op->cap;
    if (cap) for (int i = 0; i < count; i += LANES) store(scores + i, soft_cap(load(scores + i), cap));
    hide_unseen(chunk, row, scores, chunk->begin + count);
    if (chunk->op->block) hide_blocks(chunk, row, scores, chunk->begin + slots);
    partial->largest = largest_score(scores, count);
}

/* The second half turns the scores into weights, and adds those up. */
static void weigh(const struct chunk *chunk, float *scores, int slots, struct partial *partial) {
    const float largest = partial->largest;
    for (int i = 0; i < slots; i += LANES) store(scores + i, softmax_weight(load(scores + i) - largest));
    add_up_weights(chunk, scores, chunk->begin + slots, partial->sums);
}

/* The sums before the first chunk. A sink has a weight and no value. */
static void start_sums(const struct op *op, int head, int size, struct partial *total) {
    memset(total->sums, 0, (PAGE + size) * sizeof(float));
    total->largest = op->bias ? op->bias[head] : -FLT_MAX;
    total->sums[0] = op->bias ? 1 : 0;
}

static void add_chunk(const struct partial *chunk, int size, struct partial *total) {
    const struct partial *both[] = {total, chunk};
    const int rises = chunk->largest > total->largest;
    const struct partial *higher = both[rises], *lower = both[!rises];
    const floats factor = softmax_weight(splat(lower->largest - higher->largest));
    for (int i = 0; i < PAGE + size; i += LANES)
        store(total->sums + i, fused(load(lower->sums + i), factor, load(higher->sums + i)));
    total->largest = higher->largest;
}

static void finish_sums(const struct partial *total, int head_size, float *result) {
    float weight = 0;
    for (int i = 0; i < PAGE; i++) weight += total->sums[i];
    for (int i = 0; i < head_size; i += LANES)
        store_some(result + i, load(total->sums + PAGE + i) / weight, head_size - i);
}
