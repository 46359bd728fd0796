/* Rotating queries and keys, and writing keys and values to the paged cache. */
#pragma once

#include "norm.h"

INLINE int item_bytes(int format) { return format == FLOAT32 ? 4 : 2; }
INLINE int value_size(const struct cache *cache) { return round_up(cache->head_size, PAGE); }

INLINE size_t page_index(const struct cache *cache, int layer, int head, int page) {
    return ((size_t)layer * cache->heads + head) * cache->pages + page;
}

INLINE char *key_page(const struct cache *cache, int layer, int head, int page) {
    return cache->keys + page_index(cache, layer, head, page) * cache->head_size * PAGE * item_bytes(cache->format);
}

INLINE char *value_page(const struct cache *cache, int layer, int head, int page) {
    return cache->values + page_index(cache, layer, head, page) * value_size(cache) * PAGE * item_bytes(cache->format);
}

static void rotate(float *result, const float *source, const float *norm, const float *cosines, const struct step *step) {
    const int size = step->pass->cache.head_size, half = (size - step->op->unrotated) / 2;
    const float *sines = cosines + half;
    float normalized[size];
    if (norm) {
        normalize(normalized, source, norm, size, step->op->eps);
        source = normalized;
    }
    for (int i = 0; i < half; i++) result[i] = source[i] * cosines[i] - source[half + i] * sines[i];
    for (int i = 0; i < half; i++) result[half + i] = source[half + i] * cosines[i] + source[i] * sines[i];
    for (int i = 2 * half; i < size; i++) result[i] = source[i];
}

/* `items` is padded to a whole vector. Halves saturate, because attention needs every stored value to be finite. */
INLINE void write_items(const struct cache *cache, char *destination, int stride, const float *items) {
    if (cache->format == FLOAT32) {
        for (int i = 0; i < cache->head_size; i++) ((float *)destination)[i * stride] = items[i];
        return;
    }
    uint16_t halves[value_size(cache)];
    for (int i = 0; i < cache->head_size; i += LANES) store_halves(halves + i, clamp(load(items + i), 65504.0f));
    for (int i = 0; i < cache->head_size; i++) ((uint16_t *)destination)[i * stride] = halves[i];
}

/* A row of the source is its queries, keys and values; the rotated queries are the result. */
static void store_task(const void *context, int head, int worker) {
    const struct step *step = context;
    const struct op *op = step->op;
    const struct pass *pass = step->pass;
    const struct cache *cache = &pass->cache;
    const int size = cache->head_size, group = op->heads / cache->heads, bytes = item_bytes(cache->format);
    float items[value_size(cache)];
    memset(items, 0, sizeof items);
    for (const struct segment *segment = pass->segments; segment < pass->segments + pass->segment_count; segment++)
        for (int i = 0; i < segment->rows; i++) {
            int row = segment->first_row + i, slot = segment->first_slot + i;
            int page = pass->tables[segment->pages + slot / PAGE];
            const float *source = pass->buffers[op->source] + (size_t)row * op->inputs;
            float *queries = pass->buffers[op->result] + (size_t)row * op->outputs;
            const float *rotations = pass->rotations + (size_t)row * pass->rotation_width;
            for (int query = head * group; query < (head + 1) * group; query++)
                rotate(queries + query * size, source + query * size, op->query_norm, rotations + op->query_rotary, step);
            rotate(items, source + (op->heads + head) * size, op->key_norm, rotations + op->key_rotary, step);
            write_items(cache, key_page(cache, op->layer, head, page) + slot % PAGE * bytes, PAGE, items);
            memcpy(items, source + (op->heads + cache->heads + head) * size, size * sizeof(float));
            write_items(cache, value_page(cache, op->layer, head, page) + slot % PAGE * value_size(cache) * bytes, 1, items);
        }
}

static int run_store(const struct op *op, const struct pass *pass) {
    pool_run(pass->pool, pass->cache.heads, store_task, &(struct step){op, pass});
    return 0;
}
