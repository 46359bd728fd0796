/* What the operations on a recurrent entry share. `Recurrence` in layout.py says how a sequence's rows are numbered.
 *
 * Every row is one and the same step from its parent's state, so a prefill gives the bits of decoding. Only the chain's
 * rows step the sequence's own state. A tree's nodes step a scratch copy, so a rejected one leaves no trace. */
#pragma once

#include <string.h>

#include "program.h"
#include "vector.h"

/* One sequence's. */
struct rows {
    const struct op *op;
    const struct pass *pass;
    const struct segment *segment;
    const struct recurrence *recurrence;
    int chain_end, end; /* the rows between these are the tree's */
};

static struct rows rows_of(const struct op *op, const struct pass *pass, int sequence) {
    const struct segment *segment = pass->segments + sequence;
    const struct recurrence *recurrence = pass->recurrences + sequence;
    const int end = recurrence->known + segment->rows, nodes = segment->first_slot + segment->rows - segment->trunk;
    return (struct rows){op, pass, segment, recurrence, end - nodes, end};
}

static float *recent_row(const struct rows *rows, const struct state *state, int row) {
    return state->recent + (size_t)row * rows->pass->columns + rows->op->first_column;
}

static const float *input_row(const struct rows *rows, int row) {
    if (row < rows->recurrence->known) return recent_row(rows, &rows->recurrence->before, row);
    return rows->pass->buffers[rows->op->source] + (size_t)(rows->segment->first_row + row - rows->recurrence->known) * rows->op->inputs;
}

/* NULL for a row of an earlier pass. */
static float *output_row(const struct rows *rows, int row) {
    if (row < rows->recurrence->known) return NULL;
    return rows->pass->buffers[rows->op->result] + (size_t)(rows->segment->first_row + row - rows->recurrence->known) * rows->op->outputs;
}

static int parent_row(const struct rows *rows, int row) {
    if (row < rows->chain_end) return row - 1;
    return rows->chain_end + rows->pass->tables[rows->segment->parents + row - rows->chain_end];
}

static void remember(const struct rows *rows, const struct state *state, int chain_end, int end) {
    for (int row = chain_end - rows->op->history; row < end; row++) {
        float *recent = recent_row(rows, state, rows->pass->history + row - chain_end);
        memcpy(recent, input_row(rows, row), rows->op->inputs * sizeof(float));
    }
}

/* Keeps the inputs that later passes need. One task of each sequence must call this. */
static void keep_recent(const struct rows *rows) {
    const struct recurrence *recurrence = rows->recurrence;
    remember(rows, &recurrence->after, rows->chain_end, rows->end);
    if (recurrence->stored_at) remember(rows, &recurrence->stored, recurrence->stored_at, recurrence->stored_at);
}

/* An operation's own part, for a task whose share of the state depends on no other task's. */
struct stepping {
    const void *task;
    /* From the state of the row's parent to its own, which may be in the same place. It writes the row's output. */
    void (*step)(const void *task, int row, const float *from, float *to);
    void (*copy)(const void *task, const float *from, float *to);
    size_t first_item; /* where `from` and `to` point, within the entry's state */
    float *scratch;
};

/* Leaves a node's state in `scratch`, which so far holds that of row `held`. Its ancestors are stepped again if need be. */
static void step_node(const struct rows *rows, const struct stepping *own, int row, int held, const float *chain) {
    const int parent = parent_row(rows, row);
    if (parent >= rows->chain_end && parent != held) step_node(rows, own, parent, held, chain);
    own->step(own->task, row, parent < rows->chain_end ? chain : own->scratch, own->scratch);
}

static void step_through(const struct rows *rows, const struct stepping *own) {
    const struct recurrence *recurrence = rows->recurrence;
    const size_t offset = rows->op->first_item + own->first_item;
    const float *from = recurrence->before.items + offset;
    float *chain = recurrence->after.items + offset;
    for (int row = rows->pass->history; row < rows->chain_end; row++, from = chain) {
        own->step(own->task, row, from, chain);
        if (row + 1 == recurrence->stored_at) own->copy(own->task, chain, recurrence->stored.items + offset);
    }
    if (from != chain) own->copy(own->task, from, chain);
    for (int row = max(rows->chain_end, recurrence->known), held = -1; row < rows->end; held = row++)
        step_node(rows, own, row, held, chain);
}
