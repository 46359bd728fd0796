/* What a block of a GROUPED matrix holds, by its type. Plain integers need only `unpack`. The other types look their
 * levels up in a table, and some have multipliers. cpu_grouped.py describes the layouts. */
#pragma once

#include "grouped_levels.h"

INLINE int is_integer(int type) { return type <= 8; }
INLINE int has_multipliers(int type) { return type == NVFP4 || type == IQ4_XS || type == IQ3_S; }
INLINE int multiplier_groups(int type) { return type == NVFP4 ? 2 : 1; } /* in a block */

INLINE int column_lines(int type) {
    if (is_integer(type)) return type;
    return type == IQ3_S ? 3 : 4;
}

/* Where the parts of a block begin. Its levels come first. */
INLINE int multipliers_in_block(int type) { return level_bytes(column_lines(type)); }
INLINE int signs_in_block(int type) { return multipliers_in_block(type) + has_multipliers(type) * multiplier_groups(type) * STRIP; }
INLINE int grouped_block_bytes(int type) { return signs_in_block(type) + (type == IQ3_S ? 2 * STRIP : 0); }

/* Each table is raised by this much, since x86 multiplies only unsigned levels. */
INLINE int table_zero(int type) {
    if (type == IQ3_S) return 15;
    return type == MXFP4 || type == NVFP4 ? 12 : 128;
}

/* The width of an unpacked level. */
INLINE int unpacked_bits(int type) {
    if (is_integer(type)) return type;
    return table_zero(type) == 128 ? 8 : 5;
}

/* What to take from an unpacked level to get its value. */
INLINE int unpacked_zero(const struct form *form) {
    const int zero = is_integer(form->type) ? form->zero : table_zero(form->type);
    return zero - (SIGNED_LEVELS && unpacked_bits(form->type) == 8 ? 128 : 0);
}

INLINE words from_table(int type, words levels) {
    static const uint8_t fp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    static const uint8_t iq3[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};
    static const uint8_t iq4[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
    if (type == MXFP4 || type == NVFP4) return look_up(fp4, levels);
    if (type == IQ3_S) return look_up(iq3, levels);
    return look_up(iq4, levels) ^ (SIGNED_LEVELS ? 0x80808080u : 0);
}

/* One of the two lines of 4-bit levels that IQ3_S keeps as rows of its grid. Each half of a lane has a quad's row. */
INLINE words line_from_grid(const uint16_t *grid, const char *block, int output, int line) {
    const char *row_numbers = column_at(block, column_lines(IQ3_S), output) + 2 * LINE;
    const words lowest_bits = (words)load_bytes(block + multipliers_in_block(IQ3_S) + output) & 0xf0;
    const words odd = (lowest_bits >> 4 | lowest_bits << 10) >> line & 0x00010001u;
    const words halves = (words)look_up_grid(grid, (const uint8_t *)row_numbers, line, (pairs)odd);
    /* A line has its two quads in the low and the high halves of its bytes, so two pairs of levels change places. */
    const words changes = (halves >> 12 ^ halves) & 0xf0f0;
    const words magnitudes = halves ^ changes ^ changes << 12;

    const words sign_bytes = (words)load_byte_pairs(block + signs_in_block(IQ3_S) + 2 * output) & 0x00ff00ffu;
    const words signs = sign_bytes | sign_bytes << 9;
    return magnitudes | (signs << 2 * line & 0x88888888u);
}

/* A block's levels for LANES outputs, a byte each. */
INLINE void unpack_block(int type, const uint16_t *grid, const char *block, int output, words quads[QUADS]) {
    const char *column = column_at(block, column_lines(type), output);
    if (is_integer(type)) {
        UNROLL for (int q = 0; q < QUADS; q++) quads[q] = unpack(type, column, q);
        return;
    }
    UNROLL for (int i = 0; i < QUADS / 2; i++) {
        const words line = type == IQ3_S && i >= 2 ? line_from_grid(grid, block, output, i - 2) : line_of(column, i);
        quads[2 * i] = from_table(type, line & 0x0f0f0f0fu);
        quads[2 * i + 1] = from_table(type, line >> 4 & 0x0f0f0f0fu);
    }
}

/* The scales of LANES outputs, times their multipliers in one of a block's groups. */
INLINE floats group_scales(int type, const float *span_scales, const char *block, int group, int output) {
    const floats scales = load(span_scales + output);
    if (!has_multipliers(type)) return scales;
    const char *stored = block + multipliers_in_block(type) + group * STRIP + output;
    if (type == NVFP4) return scales * load_float8s(stored);
    const ints multipliers = type == IQ3_S ? (load_bytes(stored) & 15) * 2 + 1 : load_bytes(stored);
    return scales * __builtin_convertvector(multipliers, floats);
}
