/* A K_QUANT matrix times 8-bit inputs that have a scale for each SPAN, as its weights have.
 *
 * The groups' multipliers are applied as integers, and their minimums as one small product with the groups' sums of
 * inputs. So a whole span's sum is exact, and each output adds up its spans in input order. */
#pragma once

#include "grouped_levels.h"

enum { SPAN_BLOCKS = SPAN / BLOCK };

/* A K-quant's type is the width of its levels. Q3_K and Q6_K have a zero, and the others have minimums. */
INLINE int level_zero(int bits) { return bits == 3 || bits == 6 ? 1 << (bits - 1) : 0; }
INLINE int has_minimums(int bits) { return !level_zero(bits); }
INLINE int block_groups(int bits) { return bits == 4 || bits == 5 ? 1 : 2; }
INLINE int span_groups(int bits) { return SPAN_BLOCKS * block_groups(bits); }

/* Where the parts of a strip's span begin. Its scales come first. Q2_K's multipliers are in the bytes of its minimums. */
enum { OFFSETS_AT = 2 * STRIP, MINIMUMS_AT = 4 * STRIP };
INLINE int multipliers_at(int bits) { return has_minimums(bits) ? MINIMUMS_AT + span_groups(bits) * STRIP : OFFSETS_AT; }
INLINE int levels_at(int bits) { return multipliers_at(bits) + (bits == 2 ? 0 : span_groups(bits) * STRIP); }
INLINE int span_bytes(int bits) { return levels_at(bits) + SPAN_BLOCKS * level_bytes(bits); }

/* Of LANES outputs, in one of a block's groups. */
INLINE ints span_multipliers(int bits, const char *span, size_t block, int group, int output) {
    if (bits == 2) return (ints)load_byte_pairs(span + MINIMUMS_AT + 2 * (block * STRIP + output)) >> 16 * group & 15;
    return load_bytes(span + multipliers_at(bits) + (block * block_groups(bits) + group) * STRIP + output);
}

/* Of LANES outputs, in a pair of the span's groups. */
INLINE pairs span_minimums(int bits, const char *span, int pair, int output) {
    const pairs stored = load_byte_pairs(span + MINIMUMS_AT + 2 * (pair * STRIP + output));
    return bits == 2 ? stored >> 4 & 15 : stored;
}

INLINE const char *span_column(int bits, const char *span, size_t block, int output) {
    return column_at(span + levels_at(bits), SPAN_BLOCKS * bits, output) + block * bits * LINE;
}

/* A run is as many quads as add_multiples can take at once. 16 bits hold 16 products with levels of magnitude up to 15,
 * and 8 with levels up to 32. */
INLINE int run_quads(int bits) {
    const int group = QUADS / block_groups(bits);
    if (!SHORT_SUMS) return group;
    return min((bits <= 4 ? 4 : 2) * SHORT_SUMS, group);
}

/* SPAN inputs of one row. */
struct rounded_span {
    _Alignas(LINE) int8_t levels[SPAN];
    float scale;
    int16_t sums[2 * SPAN_BLOCKS]; /* of each group's levels, negated, for the minimums */
    int16_t starts[SPAN / 8][2];   /* of each run's short sums, where levels have a zero */
};

/* x86 multiplies only unsigned levels, so each short sum starts at minus what their zero adds to it. On its way it may
 * wrap around, but it ends within 16 bits. */
INLINE void find_starts(int bits, struct rounded_span *span) {
    const int run = run_quads(bits);
    const words zeros = (words){0} + level_zero(bits) * 0x01010101u;
    int16_t of_quads[SPAN / 4][2];
    for (int i = 0; i < SPAN; i += 4 * LANES)
        store(of_quads[i / 4], (floats)add_quad((ints){0}, zeros, (words)load(span->levels + i)));
    for (int i = 0; i < SPAN / 4 / run; i++) UNROLL for (int half = 0; half < 2; half++) {
        int16_t sum = 0;
        UNROLL for (int q = 0; q < run; q++) sum -= of_quads[i * run + q][half];
        span->starts[i][half] = sum;
    }
}

INLINE void find_sums(int groups, const int32_t levels[SPAN], struct rounded_span *span) {
    for (int group = 0; group < groups; group++) {
        int32_t sum = 0;
        for (int i = 0; i < SPAN / groups; i++) sum -= levels[group * (SPAN / groups) + i];
        span->sums[group] = (int16_t)sum;
    }
}

static void round_span(const struct form *form, const float *source, struct rounded_span *span) {
    const float scale = largest_magnitude(source, SPAN) / 127;
    int32_t levels[SPAN];
    span->scale = scale < 1e-30f ? 0 : scale;
    round_inputs(source, SPAN, span->scale, levels, span->levels);
    switch (form->type) {
    case 2: find_sums(span_groups(2), levels, span); break;
    case 3: if (!SIGNED_LEVELS) find_starts(3, span); break;
    case 6: if (!SIGNED_LEVELS) find_starts(6, span); break;
    default: find_sums(SPAN_BLOCKS, levels, span);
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
    if (SIGNED_LEVELS) levels = (words)((bytes)levels - (int8_t)level_zero(bits));
    if (role == FIRST_TILE) kept[q] = levels;
    return levels;
}

/* Adds a block's products, each times its group's multiplier, to the span's totals. */
INLINE void add_block(int rows, int bits, int role, const struct span_tile *tile, size_t block,
                      ints totals[][SPAN_VECTORS]) {
    const int run = run_quads(bits);
    const size_t stride = sizeof *tile->inputs;
    const char *column = span_column(bits, tile->span, block, tile->first);
    const int8_t *inputs = opaque(tile->inputs->levels + block * BLOCK);
    const char *starts = opaque(tile->inputs->starts[block * (QUADS / run)]);
    UNROLL for (int first = 0; first < QUADS; first += run, starts += sizeof *tile->inputs->starts) {
        ints sums[TILE][SPAN_VECTORS];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < SPAN_VECTORS; v++)
            sums[r][v] = level_zero(bits) && !SIGNED_LEVELS ? (ints)splat_quad(starts + r * stride) : (ints){0};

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
            const ints multiplier = as_multipliers(span_multipliers(bits, tile->span, block, group, tile->first + v * LANES));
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
        pairs minimums[SPAN_BLOCKS];
        UNROLL for (int i = 0; i < span_groups(bits) / 2; i++)
            minimums[i] = span_minimums(bits, tile->span, i, tile->first + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            floats value = __builtin_convertvector(totals[r][v], floats) * scales;
            if (has_minimums(bits)) {
                ints taken = {0};
                UNROLL for (int i = 0; i < span_groups(bits) / 2; i++)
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
#define K_QUANT_VARIANT(bits) \
    static void k_quant_##bits(const struct grouped_strip *strip) { multiply_spans(bits, strip); }
K_QUANT_VARIANT(2) K_QUANT_VARIANT(3) K_QUANT_VARIANT(4) K_QUANT_VARIANT(5) K_QUANT_VARIANT(6)

static void multiply_k_quant(const struct grouped_strip *strip) {
    static void (*const variants[])(const struct grouped_strip *) = {
        [2] = k_quant_2, [3] = k_quant_3, [4] = k_quant_4, [5] = k_quant_5, [6] = k_quant_6,
    };
    variants[strip->form->type](strip);
}

static void expand_k_quant_row(const struct form *form, int row, int width, float *result) {
    const int bits = form->type, output = row % STRIP, lane = output % LANES, first = output - lane;
    const int groups = block_groups(bits), size = BLOCK / groups;
    for (int start = 0; start < width; start += size) {
        const int group = start % SPAN / size, block = group / groups;
        const char *span = strip_weights(form, row / STRIP) + start / SPAN * span_bytes(bits);
        const int multiplier = span_multipliers(bits, span, block, group % groups, first)[lane];
        const float scale = load_halves(span + 2 * first)[lane] * multiplier;
        float offset = 0;
        if (has_minimums(bits)) {
            const int minimum = span_minimums(bits, span, group / 2, first)[2 * lane + group % 2];
            offset = load_halves(span + OFFSETS_AT + 2 * first)[lane] * minimum;
        }
        words quads[QUADS];
        for (int q = 0; q < QUADS; q++) quads[q] = unpack(bits, span_column(bits, span, block, first), q);
        for (int i = start; i < min(start + size, width); i++)
            result[i] = (float)(lane_level(quads, lane, i % BLOCK) - level_zero(bits)) * scale - offset;
    }
}
