/* Rotating queries and keys, and writing keys and values to the paged cache, whose layout is in cpu_cache.py. */
#pragma once

#include "norm.h"

INLINE int padded_size(const struct cache *cache) { return round_up(cache->head_size, PAGE); }

/* Of a page's items. In an 8-bit cache, each slot's scale follows them. */
INLINE size_t items_bytes(const struct cache *cache) { return PAGE * padded_size(cache) * cache->item_bytes; }

INLINE size_t page_bytes(const struct cache *cache) {
    return items_bytes(cache) + (cache->item_bytes == 1 ? PAGE * sizeof(float) : 0);
}

INLINE const struct cache *cache_of(const struct op *op, const struct pass *pass) { return pass->caches + op->cache; }

/* The number of the frame that has a page of a sequence. That of its next page is `groups` further on. */
INLINE const int32_t *frame_of(const struct cache *cache, const struct pass *pass, const struct segment *segment, int page) {
    return pass->tables + (pass->tables[segment->pages + cache->table] + page * cache->groups + cache->group);
}

/* The Hadamard transform, in the largest groups that it can take. It keeps the product of a query and a key, and
 * spreads a key's few large items over all, so that the others lose less when they are rounded to eight bits. */
static void spread_outliers(float *items, int size) {
    const int group = size & -size;
    for (int distance = 1; distance < group; distance *= 2)
        for (float *low = items; low < items + size; low += 2 * distance)
            for (int i = 0; i < distance; i++) {
                const float sum = low[i] + low[distance + i];
                low[distance + i] = low[i] - low[distance + i];
                low[i] = sum;
            }
    const float scale = 1 / sqrtf(group);
    for (int i = 0; i < size; i++) items[i] *= scale;
}

static void rotate(float *result, const float *source, const float *norm, const float *cosines, const struct step *step) {
    const struct cache *cache = cache_of(step->op, step->pass);
    const int size = cache->head_size, half = (size - step->op->unrotated) / 2;
    const float *sines = cosines + half;
    float normalized[size];
    if (norm) {
        normalize(normalized, source, norm, size, step->op->eps);
        source = normalized;
    }
    for (int i = 0; i < half; i++) result[i] = source[i] * cosines[i] - source[half + i] * sines[i];
    for (int i = 0; i < half; i++) result[half + i] = source[half + i] * cosines[i] + source[i] * sines[i];
    for (int i = 2 * half; i < size; i++) result[i] = source[i];
    if (cache->item_bytes == 1) spread_outliers(result, size);
}

/* Writes one slot's keys or values, from item `first` of the page and `stride` items apart. `items` is padded with
 * zeros. Narrow types saturate, because attention needs every stored value to be finite. */
INLINE void write_items(const struct cache *cache, char *page, int slot, int first, int stride, float *items) {
    const int size = padded_size(cache);
    if (cache->item_bytes == 4) {
        for (int i = 0; i < size; i++) ((float *)page)[first + i * stride] = items[i];
        return;
    }
    for (int i = 0; i < size; i += LANES) store(items + i, clamp(load(items + i), 65504.0f));
    if (cache->item_bytes == 2) {
        uint16_t halves[size];
        for (int i = 0; i < size; i += LANES) store_halves(halves + i, load(items + i));
        for (int i = 0; i < size; i++) ((uint16_t *)page)[first + i * stride] = halves[i];
        return;
    }
    const float largest = largest_magnitude(items, size), inverse = largest > 1e-30f ? INT8_MAX / largest : 0;
    int32_t levels[size];
    for (int i = 0; i < size; i += LANES) store(levels + i, load(items + i) * inverse + ROUNDER);
    for (int i = 0; i < size; i++) ((int8_t *)page)[first + i * stride] = (int8_t)levels[i];
    ((float *)(page + items_bytes(cache)))[slot] = largest / INT8_MAX;
}

/* A row of the source is its queries, then any keys, then any values; the rotated queries are the result. */
static void store_row(const struct step *step, int head, int row, int frame, int slot) {
    const struct op *op = step->op;
    const struct pass *pass = step->pass;
    const struct cache *cache = cache_of(op, pass);
    const int size = cache->head_size, group = op->heads / cache->heads;
    const size_t offset = head * cache->head_stride + frame * cache->frame_stride;
    const float *source = pass->buffers[op->source] + (size_t)row * op->inputs;
    const float *rotations = pass->rotations + (size_t)row * pass->rotation_width;
    float *queries = pass->buffers[op->result] + (size_t)row * op->outputs;
    for (int query = head * group; query < (head + 1) * group; query++)
        rotate(queries + query * size, source + query * size, op->query_norm, rotations + op->query_rotary, step);
    if (op->inputs == op->outputs) return;

    float items[padded_size(cache)];
    memset(items, 0, sizeof items);
    rotate(items, source + (op->heads + head) * size, op->key_norm, rotations + op->key_rotary, step);
    write_items(cache, cache->keys + offset, slot, slot, PAGE, items);
    if (!cache->values) return;
    memcpy(items, source + (op->heads + cache->heads + head) * size, size * sizeof(float));
    write_items(cache, cache->values + offset, slot, slot * padded_size(cache), 1, items);
}

/* A task writes one page of one head, so no two threads write to the same line of transposed keys. */
INLINE int pages_written(const struct segment *segment) {
    return divide_up(segment->first_slot % PAGE + segment->rows, PAGE);
}

struct storing {
    struct step step;
    int pages; /* that are written, in all the segments */
};

static void store_task(const void *context, int task, int worker) {
    const struct storing *storing = context;
    const struct pass *pass = storing->step.pass;
    const struct segment *segment = pass->segments;
    int page = task % storing->pages;
    for (; page >= pages_written(segment); segment++) page -= pages_written(segment);
    page += segment->first_slot / PAGE;
    const int frame = *frame_of(cache_of(storing->step.op, pass), pass, segment, page);
    const int end = min((page + 1) * PAGE, segment->first_slot + segment->rows);
    for (int slot = max(page * PAGE, segment->first_slot); slot < end; slot++)
        store_row(&storing->step, task / storing->pages, segment->first_row + slot - segment->first_slot, frame, slot % PAGE);
}

static int run_store(const struct op *op, const struct pass *pass) {
    struct storing storing = {{op, pass}};
    for (int i = 0; i < pass->segment_count; i++) storing.pages += pages_written(pass->segments + i);
    pool_run(pass->pool, cache_of(op, pass)->heads * storing.pages, store_task, &storing);
    return 0;
}
