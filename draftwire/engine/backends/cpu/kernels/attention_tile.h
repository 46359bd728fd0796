/* The innermost loops of attention: up to TILE queries against the keys, or the values, of a few pages.
 *
 * Every score and every output is one chain of fused multiply-adds, whatever the tile's shape. */
#pragma once

#include "cache.h"

enum { ATTENTION_STEPS = LANES > 4 ? 4 : 1 }; /* how far these loops are unrolled */

/* Consecutive pages of a sequence, of one head's keys or values. */
struct pages {
    const char *base;
    const int32_t *frames; /* every `step`th is theirs; NULL where they lie end to end */
    int step, count;
    size_t stride; /* from one frame to the next */
};

/* Past the end it repeats the last page, so a tile may be wider than what is left. */
INLINE const char *page_at(const struct pages *pages, int index) {
    index = min(index, pages->count - 1);
    return pages->base + (pages->frames ? pages->frames[index * pages->step] : index) * pages->stride;
}

struct attention_tile {
    struct pages pages;
    int slots, size;      /* `size` is a head's, padded */
    const float *queries; /* [size, TILE] */
    float scale;
    float *scores; /* [queries, score_stride]: `score` writes them, and `mix` reads them as weights */
    float *mixed;  /* [queries, mixed_stride] */
    size_t score_stride, mixed_stride;
    /* Pages are scattered, so the processor cannot guess the next. The tiles that read the same pages each prefetch
     * a share of those that are read next, which keeps memory busy at an even pace. */
    struct pages ahead;
    int share_start, share_bytes;
};

INLINE floats load_items(int item_bytes, const char *items) {
    if (item_bytes == 4) return load(items);
    if (item_bytes == 2) return load_halves(items);
    ints levels;
    for (int i = 0; i < LANES; i++) levels[i] = (int8_t)items[i];
    return __builtin_convertvector(levels, floats);
}

/* So many bytes, in `lines` lines at most. */
INLINE void prefetch_span(int lines, const char *ahead, int bytes) {
    __builtin_prefetch(ahead, 0, 2);
    if (bytes > LINE) UNROLL for (int line = 1; line < lines; line++) __builtin_prefetch(ahead + line * LINE, 0, 2);
}

/* As `fused`, but in place. With the intrinsic, GCC 12 shuffles an unrolled tile's sums, and spills some. */
INLINE floats accumulate(floats a, floats b, floats sum) {
#if defined(__x86_64__) && LANES > 4
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return fused(a, b, sum);
#endif
}

INLINE void score(int count, int item_bytes, const struct attention_tile *tile) {
    const int vectors = tile_vectors(count), pages = vectors * LANES / PAGE, size = tile->size;
    const int lines = divide_up(ATTENTION_STEPS * PAGE * item_bytes, LINE);
    const int step = min(divide_up(tile->share_bytes, size / ATTENTION_STEPS), lines * LINE);
    for (int slot = 0; slot < tile->slots; slot += vectors * LANES) {
        const char *keys[4], *ahead[4];
        floats sums[TILE][4];
        UNROLL for (int p = 0; p < pages; p++) {
            keys[p] = page_at(&tile->pages, slot / PAGE + p);
            ahead[p] = page_at(&tile->ahead, slot / PAGE + p) + tile->share_start;
            if (item_bytes == 1) prefetch_span(1, ahead[p] + tile->share_bytes - 1, 1);
        }
        UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = splat(0);
        for (size_t first = 0, fetched = 0; first < (size_t)size; first += ATTENTION_STEPS, fetched += step) {
            UNROLL for (int p = 0; p < pages; p++) prefetch_span(lines, ahead[p] + fetched, step);
            UNROLL for (int i = 0; i < ATTENTION_STEPS; i++) {
                floats items[4];
                UNROLL for (int v = 0; v < vectors; v++) {
                    const size_t item = (first + i) * PAGE + v * LANES % PAGE;
                    items[v] = load_items(item_bytes, keys[v * LANES / PAGE] + item * item_bytes);
                }
                UNROLL for (int q = 0; q < count; q++) {
                    const floats query = splat(tile->queries[(first + i) * TILE + q]);
                    UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = accumulate(query, items[v], sums[q][v]);
                }
            }
        }
        float *scores = tile->scores + slot;
        const size_t stride = tile->score_stride;
        const floats scale = splat(tile->scale);
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int v = 0; v < vectors; v++) store(scores + q * stride + v * LANES, sums[q][v] * scale);
    }
}

INLINE void mix_slot(int count, int item_bytes, floats sums[][4], const char *values, const float *weights,
                     size_t stride) {
    const int vectors = tile_vectors(count);
    floats items[4];
    UNROLL for (int v = 0; v < vectors; v++) items[v] = load_items(item_bytes, values + v * LANES * item_bytes);
    UNROLL for (int q = 0; q < count; q++) {
        const floats weight = splat(weights[q * stride]);
        UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = accumulate(weight, items[v], sums[q][v]);
    }
}

/* The last vectors may reach past a slot's values, into the next slot or page. Nothing uses their sums. */
INLINE void mix(int count, int item_bytes, const struct attention_tile *tile) {
    const int vectors = tile_vectors(count), width = vectors * LANES, slots = tile->slots;
    const int lines = divide_up(ATTENTION_STEPS * width * item_bytes, LINE), steps = PAGE / ATTENTION_STEPS;
    const int step = min(divide_up(tile->share_bytes, divide_up(tile->size, width) * steps), lines * LINE);
    const size_t slot_bytes = tile->size * item_bytes, stride = tile->score_stride;
    for (int first = 0; first < tile->size; first += width) {
        floats sums[TILE][4];
        UNROLL for (int q = 0; q < count; q++) UNROLL for (int v = 0; v < vectors; v++) sums[q][v] = splat(0);
        for (int slot = 0; slot < slots; slot += PAGE) {
            const char *values = page_at(&tile->pages, slot / PAGE) + first * item_bytes;
            const char *ahead = page_at(&tile->ahead, slot / PAGE) + tile->share_start;
            const float *weights = tile->scores + slot, *end = weights + min(PAGE, slots - slot);
            if (item_bytes == 1) prefetch_span(1, ahead + tile->share_bytes - 1, 1);
            for (ahead += first / width * steps * step; end - weights >= ATTENTION_STEPS; ahead += step) {
                prefetch_span(lines, ahead, step);
                UNROLL for (int i = 0; i < ATTENTION_STEPS; i++, values += slot_bytes)
                    mix_slot(count, item_bytes, sums, values, weights++, stride);
            }
            for (; ATTENTION_STEPS > 1 && weights < end; values += slot_bytes)
                mix_slot(count, item_bytes, sums, values, weights++, stride);
        }
        float *mixed = tile->mixed + first;
        const size_t mixed_stride = tile->mixed_stride;
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int v = 0; v < vectors; v++) store(mixed + q * mixed_stride + v * LANES, sums[q][v]);
    }
}

/* Not inlined, so that their loops have the registers to themselves. */
static __attribute__((noinline)) void score_tile(int count, int item_bytes, const struct attention_tile *tile) {
    if (item_bytes == 4) WITH_CONSTANT_ROWS(count, score, 4, tile)
    else if (item_bytes == 2) WITH_CONSTANT_ROWS(count, score, 2, tile)
    else WITH_CONSTANT_ROWS(count, score, 1, tile)
}

static __attribute__((noinline)) void mix_tile(int count, int item_bytes, const struct attention_tile *tile) {
    if (item_bytes == 4) WITH_CONSTANT_ROWS(count, mix, 4, tile)
    else if (item_bytes == 2) WITH_CONSTANT_ROWS(count, mix, 2, tile)
    else WITH_CONSTANT_ROWS(count, mix, 1, tile)
}

/* The same items as floats, so that many tiles need not each convert them. */
static struct pages widen(const struct cache *cache, const struct pages *pages, float *result) {
    const int items = PAGE * padded_size(cache);
    for (int index = 0; index < pages->count; index++) {
        const char *page = page_at(pages, index);
        float *wide = result + (size_t)index * items;
        if (cache->item_bytes == 4) memcpy(wide, page, items * sizeof(float));
        else if (cache->item_bytes == 2) for (int i = 0; i < items; i += LANES) store(wide + i, load_items(2, page + 2 * i));
        else for (int i = 0; i < items; i += LANES) store(wide + i, load_items(1, page + i));
    }
    return (struct pages){(const char *)result, NULL, 0, pages->count, items * sizeof(float)};
}

/* Keys as floats and in the order of values, for a cache whose keys serve as both. */
static struct pages keys_as_values(const struct cache *cache, const struct pages *keys, float *result) {
    const struct pages values = widen(cache, keys, result);
    const int size = padded_size(cache);
    float transposed[size * PAGE];
    for (int index = 0; index < keys->count; index++, result += size * PAGE) {
        memcpy(transposed, result, sizeof transposed);
        for (int slot = 0; slot < PAGE; slot++)
            for (int i = 0; i < size; i++) result[slot * size + i] = transposed[i * PAGE + slot];
    }
    return values;
}

/* Multiplies scores or weights by the scales of an 8-bit cache's slots. */
static void apply_scales(int count, const struct cache *cache, const struct pages *pages,
                         const struct attention_tile *tile) {
    for (int slot = 0; slot < tile->slots; slot += LANES) {
        const floats scales = load(page_at(pages, slot / PAGE) + items_bytes(cache) + slot % PAGE * sizeof(float));
        float *scores = tile->scores + slot;
        for (int q = 0; q < count; q++, scores += tile->score_stride) store(scores, load(scores) * scales);
    }
}
