/* An indexer's choice of blocks. `Indexer` in ops.py says what it computes; a row's result is a bit for each block. */
#pragma once

#include "attention_tile.h"

enum { SCORED_PAGES = 4 }; /* at a time, which is as wide as a tile can be */

struct indexing {
    const struct op *op;
    const struct pass *pass;
    float *scratch; /* for each worker, a score for each slot */
    int most_slots;
};

/* For every slot up to `end`, though only those that end a block count: a vector's lanes are a page's slots. */
static void score_slots(const struct indexing *own, const struct segment *segment, int row, int end, float *totals) {
    const struct cache *cache = cache_of(own->op, own->pass);
    const int size = padded_size(cache), width = SCORED_PAGES * PAGE;
    memset(totals, 0, round_up(end, width) * sizeof(float));
    for (int first_head = 0; first_head < own->op->heads; first_head += TILE) {
        const int heads = min(own->op->heads - first_head, TILE);
        const float *source = own->pass->buffers[own->op->source] + (size_t)row * own->op->inputs + first_head * cache->head_size;
        float queries[size * TILE], scores[TILE * width];
        memset(queries, 0, sizeof queries);
        for (int head = 0; head < heads; head++)
            for (int i = 0; i < cache->head_size; i++) queries[i * TILE + head] = source[head * cache->head_size + i];

        for (int first = 0; first < end; first += width) {
            const int slots = min(end - first, width);
            const int32_t *frames = frame_of(cache, own->pass, segment, first / PAGE);
            const struct pages pages = {cache->keys, frames, cache->groups, divide_up(slots, PAGE), cache->frame_stride};
            const struct attention_tile tile = {pages, slots, size, queries, 1, scores, .score_stride = width, .ahead = pages};
            score_tile(heads, cache->item_bytes, &tile);
            if (cache->item_bytes == 1) apply_scales(heads, cache, &pages, &tile);
            for (int head = 0; head < heads; head++)
                for (int i = 0; i < slots; i += LANES)
                    store(totals + first + i, load(totals + first + i) + larger(load(scores + head * width + i), splat(0)));
        }
    }
}

/* Such scores order as their bits do. */
INLINE int32_t rank_of(float score) {
    int32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits & INT32_MAX;
}

static int count_from(const float *scores, int blocks, int64_t least) {
    int count = 0;
    for (int block = 0; block < blocks; block++) count += rank_of(scores[block]) >= least;
    return count;
}

static void hide_all_but_best(const float *scores, int blocks, int chosen, uint32_t *hidden) {
    int32_t last = 0; /* the rank of the worst that is chosen */
    for (int32_t bit = 1 << 30; bit; bit >>= 1)
        if (count_from(scores, blocks, last | bit) >= chosen) last |= bit;
    int ties = chosen - count_from(scores, blocks, (int64_t)last + 1);
    for (int block = 0; block < blocks; block++) {
        const int32_t rank = rank_of(scores[block]);
        if (rank < last || (rank == last && ties-- <= 0)) hidden[block / 32] |= 1u << block % 32;
    }
}

static void index_task(const void *context, int row, int worker) {
    const struct indexing *own = context;
    const struct op *op = own->op;
    const struct pass *pass = own->pass;
    const struct segment *segment = pass->segments;
    while (row >= segment->first_row + segment->rows) segment++;
    const int slot = segment->first_slot + row - segment->first_row, trunk = segment->trunk;
    uint32_t *hidden = (uint32_t *)pass->buffers[op->result] + (size_t)row * op->outputs;
    memset(hidden, 0, op->outputs * sizeof *hidden);

    int path[max(slot - trunk, 0) + 1], depth = 0; /* the slots of the row and of its ancestors in the branch */
    for (int node = slot - trunk; node >= 0; node = pass->tables[segment->parents + node]) path[depth++] = trunk + node;
    const int length = depth ? trunk + depth : slot + 1, blocks = min(length / op->block, 32 * op->outputs);
    if (blocks <= op->chosen) return;

    float *scores = own->scratch + (size_t)worker * own->most_slots;
    score_slots(own, segment, row, slot + 1, scores);
    for (int block = 0; block < blocks; block++) {
        const int position = (block + 1) * op->block - 1;
        scores[block] = scores[position < trunk ? position : path[length - 1 - position]];
    }
    hide_all_but_best(scores, blocks, op->chosen, hidden);
}

static int run_hide_blocks(const struct op *op, const struct pass *pass) {
    struct indexing indexing = {op, pass};
    for (int i = 0; i < pass->segment_count; i++)
        indexing.most_slots = max(indexing.most_slots, pass->segments[i].first_slot + pass->segments[i].rows);
    indexing.most_slots = round_up(indexing.most_slots, SCORED_PAGES * PAGE);
    indexing.scratch = pool_scratch(pass->pool, (size_t)pool_size(pass->pool) * indexing.most_slots * sizeof(float));
    if (!indexing.scratch) return -1;
    pool_run(pass->pool, pass->rows, index_task, &indexing);
    return 0;
}
