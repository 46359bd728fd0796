/* A K_QUANT matrix times 8-bit inputs that have a scale for each SPAN, as its weights have.
 *
 * The groups' multipliers are applied as integers, and their minimums as one small product with the groups' sums of
 * inputs. So a whole span's sum is exact, and each output adds up its spans in input order. */
#pragma once

#include "grouped_levels.h"

enum { SPAN_BLOCKS = SPAN / BLOCK, Q6_ZERO = 32 };

/* Q6_K has groups of 16 and a zero. Q4_K and Q5_K have groups of 32, and minimums. */
INLINE int has_minimums(int bits) { return bits < 6; }
INLINE int block_groups(int bits) { return bits == 6 ? 2 : 1; }

/* Where the parts of a strip's span begin. Its scales come first. */
enum { OFFSETS_AT = 2 * STRIP, MINIMUMS_AT = 4 * STRIP };
INLINE int multipliers_at(int bits) { return has_minimums(bits) ? MINIMUMS_AT + SPAN_BLOCKS * STRIP : OFFSETS_AT; }
INLINE int levels_at(int bits) { return multipliers_at(bits) + SPAN_BLOCKS * block_groups(bits) * STRIP; }
INLINE int span_bytes(int bits) { return levels_at(bits) + SPAN_BLOCKS * level_bytes(bits); }

INLINE const char *span_multipliers(int bits, const char *span, size_t block) {
    return span + multipliers_at(bits) + block * block_groups(bits) * STRIP;
}

INLINE const char *span_column(int bits, const char *span, size_t block, int output) {
    return column_at(span + levels_at(bits), SPAN_BLOCKS * bits, output) + block * bits * LINE;
}

/* A run is as many quads as add_multiples can take at once. 16 bits hold 16 products with levels of magnitude up to 15,
 * and 8 with levels up to 32. */
INLINE int run_quads(int bits) {
    if (!SHORT_SUMS) return QUADS / block_groups(bits);
    return (bits == 4 ? 4 : 2) * SHORT_SUMS;
}

/* SPAN inputs of one row. */
struct rounded_span {
    _Alignas(LINE) int8_t levels[SPAN];
    float scale;
    int16_t sums[SPAN_BLOCKS];   /* of each block's levels, negated, for the minimums */
    int16_t starts[SPAN / 8][2]; /* of each run's short sums, in Q6_K */
};

/* x86 multiplies only unsigned levels, so each short sum starts at minus what Q6_ZERO adds to it. On its way it may
 * wrap around, but it ends within 16 bits. */
INLINE void find_starts(struct rounded_span *span) {
    const int run = run_quads(6);
    const words zeros = (words){0} + Q6_ZERO * 0x01010101u;
    int16_t of_quads[SPAN / 4][2];
    for (int i = 0; i < SPAN; i += 4 * LANES)
        store(of_quads[i / 4], (floats)add_quad((ints){0}, zeros, (words)load(span->levels + i)));
    for (int i = 0; i < SPAN / 4 / run; i++) UNROLL for (int half = 0; half < 2; half++) {
        int16_t sum = 0;
        UNROLL for (int q = 0; q < run; q++) sum -= of_quads[i * run + q][half];
        span->starts[i][half] = sum;
    }
}

static void round_span(const struct form *form, const float *source, struct rounded_span *span) {
    const float scale = largest_magnitude(source, SPAN) / 127;
    int32_t levels[SPAN];
    span->scale = scale < 1e-30f ? 0 : scale;
    round_inputs(source, SPAN, span->scale, levels, span->levels);
    if (!has_minimums(form->bits)) {
        if (!SIGNED_LEVELS) find_starts(span);
        return;
    }
    for (int block = 0; block < SPAN_BLOCKS; block++) {
        int32_t sum = 0;
        for (int i = 0; i < BLOCK; i++) sum -= levels[block * BLOCK + i];
        span->sums[block] = (int16_t)sum;
    }
}

/* A tile is up to TILE rows by two vectors of outputs, over one span, and its sums stay in registers. Where there are
 * several tiles of rows, the first keeps the levels that it unpacks, and the later ones read those. */
enum { SPAN_VECTORS = 2, SPAN_WIDTH = SPAN_VECTORS * LANES, FIRST_TILE_ROWS = 4 };
enum role { ONLY_TILE, FIRST_TILE, LATER_TILE };

struct span_tile {
    const char *span;
    int first; /* output */
    const struct rounded_span *inputs;
    float *sums;
    words (*kept)[SPAN_VECTORS][QUADS]; /* for each block */
    const char *place;                  /* how far the weights would be read by now, at an even pace */
    size_t share;                       /* bytes of that for each block of each tile */
};

INLINE words tile_levels(int bits, int role, const char *column, words *kept, int q) {
    if (role == LATER_TILE) return kept[q];
    words levels = unpack(bits, column, q);
    if (bits == 6 && SIGNED_LEVELS) levels = (words)((bytes)levels - Q6_ZERO);
    if (role == FIRST_TILE) kept[q] = levels;
    return levels;
}

/* Adds a block's products, each times its group's multiplier, to the span's totals. */
INLINE void add_block(int rows, int bits, int role, const struct span_tile *tile, size_t block,
                      ints totals[][SPAN_VECTORS]) {
    const int run = run_quads(bits);
    const size_t stride = sizeof *tile->inputs;
    const char *column = span_column(bits, tile->span, block, tile->first);
    const char *multipliers = span_multipliers(bits, tile->span, block) + tile->first;
    const int8_t *inputs = opaque(tile->inputs->levels + block * BLOCK);
    const char *starts = opaque(tile->inputs->starts[block * (QUADS / run)]);
    UNROLL for (int first = 0; first < QUADS; first += run, starts += sizeof *tile->inputs->starts) {
        ints sums[TILE][SPAN_VECTORS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < SPAN_VECTORS; v++)
            sums[r][v] = bits == 6 && !SIGNED_LEVELS ? (ints)splat_quad(starts + r * stride) : (ints){0};

        words levels[SPAN_VECTORS][QUADS];
        UNROLL for (int q = first; q < first + run; q += QUADS_AT_ONCE) {
            UNROLL for (int v = 0; v < SPAN_VECTORS; v++) {
                const char *own = column_at(column, SPAN_BLOCKS * bits, v * LANES);
                UNROLL for (int i = q; i < q + QUADS_AT_ONCE; i++)
                    levels[v][i] = tile_levels(bits, role, own, tile->kept[block][v], i);
            }
            add_quads(rows, SPAN_VECTORS, sums, levels, q, QUADS_AT_ONCE, inputs, stride);
        }
        transpose_pairs(rows, SPAN_VECTORS, sums);

        const int group = first * block_groups(bits) / QUADS;
        UNROLL for (int v = 0; v < SPAN_VECTORS; v++) {
            const ints multiplier = as_multipliers(load_bytes(multipliers + group * STRIP + v * LANES));
            UNROLL for (int r = 0; r < rows; r++) totals[r][v] = add_multiples(totals[r][v], sums[r][v], multiplier);
        }
    }
}

/* Takes the minimums from a span's totals, scales them, and adds them to the strip's sums. */
INLINE void finish_span(int rows, int bits, const struct span_tile *tile, ints totals[][SPAN_VECTORS]) {
    UNROLL for (int v = 0; v < SPAN_VECTORS; v++) {
        const char *own = tile->span + 2 * (tile->first + v * LANES);
        const floats scales = load_halves(own), offsets = load_halves(own + OFFSETS_AT);
        const struct rounded_span *inputs = opaque(tile->inputs);
        pairs minimums[SPAN_BLOCKS / 2];
        UNROLL for (int i = 0; i < SPAN_BLOCKS / 2; i++)
            minimums[i] = load_byte_pairs(own + MINIMUMS_AT + 2 * i * STRIP);
        UNROLL for (int r = 0; r < rows; r++) {
            floats value = __builtin_convertvector(totals[r][v], floats) * scales;
            if (has_minimums(bits)) {
                ints taken = {0};
                UNROLL for (int i = 0; i < SPAN_BLOCKS / 2; i++)
                    taken = add_products(taken, minimums[i], (pairs)splat_quad(inputs[r].sums + 2 * i));
                value = fused(__builtin_convertvector(taken, floats), offsets, value);
            }
            float *sum = tile->sums + r * STRIP + v * LANES;
            store(sum, fused(value, splat(inputs[r].scale), load(sum)));
        }
    }
}

INLINE int tile_block_bytes(int bits) { return span_bytes(bits) / SPAN_BLOCKS * SPAN_WIDTH / STRIP; }

INLINE void span_tile(int rows, int bits, int role, struct span_tile *tile) {
    ints totals[TILE][SPAN_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < SPAN_VECTORS; v++) totals[r][v] = (ints){0};
    NO_UNROLL for (size_t block = 0; block < SPAN_BLOCKS; block++, tile->place += tile->share) {
        prefetch_ahead(tile->place, tile_block_bytes(bits) / (role == ONLY_TILE ? 1 : 2));
        add_block(rows, bits, role, tile, block, totals);
    }
    finish_span(rows, bits, tile, totals);
    tile->inputs += rows;
    tile->sums += rows * STRIP;
}

INLINE void several_tiles(int rows, int bits, struct span_tile *tile) {
    span_tile(FIRST_TILE_ROWS, bits, FIRST_TILE, tile);
    for (rows -= FIRST_TILE_ROWS; rows > 0;) {
        /* The last two share their rows, so that none has fewer than three. */
        const int height = rows > TILE && rows < TILE + 3 ? 4 : min(rows, TILE);
        if (height == 3) span_tile(3, bits, LATER_TILE, tile);
        else if (height == 4) span_tile(4, bits, LATER_TILE, tile);
        else if (height == 5) span_tile(5, bits, LATER_TILE, tile);
        else span_tile(TILE, bits, LATER_TILE, tile);
        rows -= height;
    }
}

INLINE void multiply_spans(int bits, const struct grouped_strip *strip) {
    enum { ACROSS = STRIP / SPAN_WIDTH };
    const int rows = strip->rows, tiles = rows <= TILE ? 1 : 1 + divide_up(rows - FIRST_TILE_ROWS, TILE);
    const size_t share = tile_block_bytes(bits) / tiles;
    words kept[SPAN_BLOCKS][SPAN_VECTORS][QUADS];
    for (size_t i = 0; i < (size_t)strip->blocks * ACROSS; i++) {
        const size_t span = i / ACROSS, first = i % ACROSS * SPAN_WIDTH;
        struct span_tile tile = {
            .span = strip->weights + span * span_bytes(bits),
            .first = first,
            .inputs = (const struct rounded_span *)strip->inputs + span * strip->stride,
            .sums = strip->sums + first,
            .kept = kept,
            .place = strip->weights + i * (span_bytes(bits) / ACROSS),
            .share = share,
        };
        if (tiles > 1) several_tiles(rows, bits, &tile);
        else WITH_CONSTANT_ROWS(rows, span_tile, bits, ONLY_TILE, &tile)
    }
}

/* Each in a function of its own: inlined together, they get a far worse allocation of registers. */
NOINLINE void k_quant_4(const struct grouped_strip *strip) { multiply_spans(4, strip); }
NOINLINE void k_quant_5(const struct grouped_strip *strip) { multiply_spans(5, strip); }
NOINLINE void k_quant_6(const struct grouped_strip *strip) { multiply_spans(6, strip); }

static void multiply_k_quant(const struct grouped_strip *strip) {
    if (strip->form->bits == 4) k_quant_4(strip);
    else if (strip->form->bits == 5) k_quant_5(strip);
    else k_quant_6(strip);
}

static void expand_k_quant_row(const struct form *form, int row, int width, float *result) {
    const int bits = form->bits, output = row % STRIP, lane = output % LANES, first = output - lane;
    for (int start = 0; start < width; start += BLOCK) {
        const int block = start % SPAN / BLOCK;
        const char *span = strip_weights(form, row / STRIP) + start / SPAN * span_bytes(bits);
        const float scale = load_halves(span + 2 * first)[lane];
        float offset = 0;
        if (has_minimums(bits)) {
            const int8_t minimum = span[MINIMUMS_AT + 2 * (block / 2 * STRIP + output) + block % 2];
            offset = load_halves(span + OFFSETS_AT + 2 * first)[lane] * minimum;
        }
        int levels[BLOCK];
        unpack_lane(bits, span_column(bits, span, block, first), lane, levels);
        for (int i = 0; i < min(BLOCK, width - start); i++) {
            const int group = i * block_groups(bits) / BLOCK;
            const int8_t multiplier = span_multipliers(bits, span, block)[group * STRIP + output];
            result[start + i] = (float)(levels[i] - form->zero) * (scale * multiplier) - offset;
        }
    }
}
