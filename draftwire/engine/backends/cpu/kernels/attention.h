/* Attention over the paged cache, for chains and trees alike.
 *
 * Sums run in slot order, and a slot that a row cannot see has weight exactly 0. Parents come before their children,
 * so the terms that remain are in order of position: a row gets the same bits wherever its ancestors are stored. */
#pragma once

#include "cache.h"

enum {
    SCORE_PADDING = 4 * PAGE, /* a tile may write this far past the last slot */
    PAGES_AHEAD = 4,          /* pages are scattered, so the processor cannot guess the next */
};

struct attention {
    const struct op *op;
    const struct pass *pass;
    float *scores; /* [workers, TILE, stride] */
    int stride, tiles;
};

/* Up to TILE queries of one sequence that share a KV head. */
struct queries {
    const struct attention *attention;
    const int32_t *pages;
    int head;
    int begin, end; /* the slots that any of them sees; `begin` starts a page */
    const float *sources[TILE];
    float *results[TILE];
    float *scores; /* [TILE, stride], by slot */
    float totals[TILE];
};

INLINE floats load_items(int format, const char *items, int index) {
    return format == FLOAT32 ? load(items + 4 * index) : load_halves(items + 2 * index);
}

/* The page to prefetch while reading the keys of page `index`. Past the last keys come the first values. */
INLINE const char *page_ahead(const struct queries *queries, int index) {
    const struct cache *cache = &queries->attention->pass->cache;
    const int layer = queries->attention->op->layer, first = queries->begin / PAGE, last = (queries->end - 1) / PAGE;
    if ((index += PAGES_AHEAD) <= last) return key_page(cache, layer, queries->head, queries->pages[index]);
    return value_page(cache, layer, queries->head, queries->pages[min(first + index - last - 1, last)]);
}

INLINE void score(int count, int format, const struct queries *queries) {
    const struct attention *attention = queries->attention;
    const struct cache *cache = &attention->pass->cache;
    const int vectors = tile_vectors(count), layer = attention->op->layer, last = (queries->end - 1) / PAGE;
    const floats scale = splat(attention->op->scale ? attention->op->scale : 1 / sqrtf(cache->head_size));
    for (int slot = queries->begin; slot < queries->end; slot += vectors * LANES) {
        const char *keys[4], *ahead[4];
        floats sums[TILE][4];
        UNROLL for (int v = 0; v < vectors; v++) {
            int first = slot + v * LANES, page = queries->pages[min(first / PAGE, last)];
            keys[v] = key_page(cache, layer, queries->head, page) + first % PAGE * item_bytes(format);
            ahead[v] = page_ahead(queries, first / PAGE);
            UNROLL for (int q = 0; q < count; q++) sums[q][v] = splat(0);
        }
        for (int i = 0; i < cache->head_size; i++) {
            floats items[4];
            UNROLL for (int v = 0; v < vectors; v++) {
                items[v] = load_items(format, keys[v], i * PAGE);
                if (v * LANES % PAGE == 0) __builtin_prefetch(ahead[v] + i * PAGE * item_bytes(format), 0, 3);
            }
            UNROLL for (int q = 0; q < count; q++) {
                floats query = splat(queries->sources[q][i]);
                UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = fused(query, items[v], sums[q][v]);
            }
        }
        UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < vectors; v++)
            store(queries->scores + q * attention->stride + slot + v * LANES, sums[q][v] * scale);
    }
}

INLINE void mix(int count, int format, const struct queries *queries) {
    const struct attention *attention = queries->attention;
    const struct cache *cache = &attention->pass->cache;
    const int vectors = tile_vectors(count), size = value_size(cache), layer = attention->op->layer;
    const size_t stride = attention->stride;
    for (int first = 0; first < cache->head_size; first += vectors * LANES) {
        floats sums[TILE][4];
        int columns[4];
        UNROLL for (int v = 0; v < vectors; v++) {
            columns[v] = min(first + v * LANES, size - LANES);
            UNROLL for (int q = 0; q < count; q++) sums[q][v] = splat(0);
        }
        for (int slot = queries->begin; slot < queries->end;) {
            const char *values = value_page(cache, layer, queries->head, queries->pages[slot / PAGE]);
            const int later = queries->pages[min(slot / PAGE + PAGES_AHEAD, (queries->end - 1) / PAGE)];
            const ptrdiff_t ahead = value_page(cache, layer, queries->head, later) - values;
            for (int end = min(slot + PAGE, queries->end); slot < end; slot++, values += size * item_bytes(format)) {
                floats items[4];
                UNROLL for (int v = 0; v < vectors; v++) {
                    items[v] = load_items(format, values, columns[v]);
                    if (v * LANES * item_bytes(format) % LINE == 0)
                        __builtin_prefetch(values + ahead + columns[v] * item_bytes(format), 0, 3);
                }
                UNROLL for (int q = 0; q < count; q++) {
                    floats weight = splat(queries->scores[q * stride + slot]);
                    UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = fused(weight, items[v], sums[q][v]);
                }
            }
        }
        UNROLL for (int q = 0; q < count; q++) {
            float mixed[4 * LANES];
            UNROLL for (int v = 0; v < vectors; v++) store(mixed + v * LANES, sums[q][v] / queries->totals[q]);
            memcpy(queries->results[q] + first, mixed, min(vectors * LANES, cache->head_size - first) * sizeof(float));
        }
    }
}

static int earliest_position(const struct op *op, const struct pass *pass, const struct segment *segment, int row) {
    if (!op->window) return 0;
    return max(0, (op->mask == CAUSAL ? pass->positions[segment->first_row + row] + 1 : segment->trunk) - op->window);
}

static int last_slot(const struct op *op, const struct segment *segment, int row) {
    return segment->first_slot + (op->mask == BLOCK_FULL ? segment->rows - 1 : row);
}

static float largest_score(const float *scores, int begin, int end) {
    floats lanes[4]; /* one would wait for each comparison */
    UNROLL for (int v = 0; v < 4; v++) lanes[v] = splat(-INFINITY);
    for (int slot = begin; slot < end; slot += 4 * LANES)
        UNROLL for (int v = 0; v < 4; v++) lanes[v] = larger(load(scores + min(slot + v * LANES, end - LANES)), lanes[v]);
    return largest_lane(larger(larger(lanes[0], lanes[1]), larger(lanes[2], lanes[3])));
}

/* The sum of the weights up to slot `last`. It has PAGE parts, which take turns by position and never by slot. */
static float total(const struct queries *queries, const struct segment *segment, const float *weights, int last) {
    const int trunk = min(segment->trunk, last + 1), nodes = last + 1 - trunk;
    const int32_t *parents = queries->attention->pass->tables + segment->parents;
    floats vectors[PAGE / LANES] = {0};
    int slot = queries->begin, positions[nodes + 1];
    for (; slot + PAGE <= trunk; slot += PAGE)
        UNROLL for (int v = 0; v < PAGE / LANES; v++) vectors[v] += load(weights + slot + v * LANES);
    float parts[PAGE], sum = 0;
    memcpy(parts, vectors, sizeof parts);
    for (; slot < trunk; slot++) parts[slot % PAGE] += weights[slot];
    for (int node = 0; node < nodes; node++) {
        positions[node] = parents[node] < 0 ? trunk : positions[parents[node]] + 1;
        parts[positions[node] % PAGE] += weights[trunk + node];
    }
    for (int i = 0; i < PAGE; i++) sum += parts[i];
    return sum;
}

/* Turns one query's scores into weights that are not yet normalized, and returns their sum with any sink's. */
static float weigh(const struct queries *queries, const struct segment *segment, int row, int head, float *scores) {
    const struct op *op = queries->attention->op;
    const struct pass *pass = queries->attention->pass;
    const int earliest = earliest_position(op, pass, segment, row), last = last_slot(op, segment, row);
    const int end = round_up(queries->end, LANES), trunk = segment->trunk;
    if (op->cap)
        for (int slot = queries->begin; slot < end; slot += LANES) store(scores + slot, soft_cap(load(scores + slot), op->cap));
    for (int slot = queries->begin; slot < min(earliest, trunk); slot++) scores[slot] = -INFINITY;
    for (int slot = last + 1; slot < end; slot++) scores[slot] = -INFINITY;
    if (op->mask != BLOCK_FULL) {
        int ancestor = last - trunk, position = pass->positions[segment->first_row + row];
        for (int node = ancestor; node >= 0; node--)
            if (node == ancestor && position-- >= earliest) ancestor = pass->tables[segment->parents + node];
            else scores[trunk + node] = -INFINITY;
    }
    float largest = largest_score(scores, queries->begin, end);
    if (op->bias && op->bias[head] > largest) largest = op->bias[head];
    for (int slot = queries->begin; slot < end; slot += LANES)
        store(scores + slot, exponential(load(scores + slot) - largest));
    const float sum = total(queries, segment, scores, last);
    return op->bias ? sum + exponential(splat(op->bias[head] - largest))[0] : sum;
}

INLINE int segment_tiles(const struct op *op, const struct pass *pass, const struct segment *segment) {
    return divide_up(segment->rows * (op->heads / pass->cache.heads), TILE);
}

static void attention_task(const void *context, int task, int worker) {
    const struct attention *attention = context;
    const struct op *op = attention->op;
    const struct pass *pass = attention->pass;
    const struct segment *segment = pass->segments;
    int tile = task % attention->tiles, tiles;
    while (tile >= (tiles = segment_tiles(op, pass, segment))) tile -= tiles, segment++;

    const int group = op->heads / pass->cache.heads;
    const int first = (int64_t)segment->rows * group * tile / tiles;
    const int count = (int64_t)segment->rows * group * (tile + 1) / tiles - first;
    struct queries queries = {
        .attention = attention,
        .pages = pass->tables + segment->pages,
        .head = task / attention->tiles,
        .begin = segment->trunk,
        .end = last_slot(op, segment, (first + count - 1) / group) + 1,
        .scores = attention->scores + (size_t)worker * TILE * attention->stride,
    };
    for (int q = 0; q < count; q++) {
        int row = (first + q) / group, head = queries.head * group + (first + q) % group;
        size_t offset = (size_t)(segment->first_row + row) * op->outputs + head * pass->cache.head_size;
        queries.sources[q] = pass->buffers[op->source] + offset;
        queries.results[q] = pass->buffers[op->result] + offset;
        queries.begin = min(queries.begin, earliest_position(op, pass, segment, row)) / PAGE * PAGE;
    }
    if (pass->cache.format == FLOAT32) WITH_CONSTANT_ROWS(count, score, FLOAT32, &queries)
    else WITH_CONSTANT_ROWS(count, score, FLOAT16, &queries)
    for (int q = 0; q < count; q++) {
        int row = (first + q) / group, head = queries.head * group + (first + q) % group;
        queries.totals[q] = weigh(&queries, segment, row, head, queries.scores + q * attention->stride);
    }
    if (pass->cache.format == FLOAT32) WITH_CONSTANT_ROWS(count, mix, FLOAT32, &queries)
    else WITH_CONSTANT_ROWS(count, mix, FLOAT16, &queries)
}

static int run_attend(const struct op *op, const struct pass *pass) {
    struct attention attention = {.op = op, .pass = pass};
    for (const struct segment *segment = pass->segments; segment < pass->segments + pass->segment_count; segment++) {
        attention.tiles += segment_tiles(op, pass, segment);
        attention.stride = max(attention.stride, round_up(segment->first_slot + segment->rows, PAGE) + SCORE_PADDING);
    }
    attention.scores = pool_scratch(pass->pool, (size_t)pool_size(pass->pool) * TILE * attention.stride * sizeof(float));
    if (!attention.scores) return -1;
    pool_run(pass->pool, pass->cache.heads * attention.tiles, attention_task, &attention);
    return 0;
}
