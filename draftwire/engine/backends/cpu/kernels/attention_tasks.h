/* How attention is cut into tasks.
 *
 * A task is a block of the queries that share a KV head, over a run of chunks. A sequence with many queries has many
 * blocks. One with few has several runs instead, whose chunks a second loop adds up. */
#pragma once

#include "attention_softmax.h"

enum { MOST_QUERIES = 24 * TILE }; /* in a block */

/* How each KV head of one segment is shared out. Its queries are numbered by row, and within a row by head. */
struct sharing {
    const struct segment *segment;
    int queries, blocks, runs;
    int first_chunk, chunks;
    size_t first_partial; /* of its [KV heads, chunks, queries], if it has several runs */
};

struct attention {
    const struct op *op;
    const struct pass *pass;
    const struct cache *cache;
    const struct sharing *sharings; /* one for each segment */
    int group, size;                /* the heads that share a KV head, and a head's padded size */
    int tasks_a_head;
    int most_queries, score_stride;
    size_t partial_bytes;
    char *workspaces;
    char *partials; /* of the segments that have several runs */
};

struct attention_task {
    const struct attention *attention;
    const struct sharing *sharing;
    int kv_head;
    int first_query, queries;
    int begin, end; /* the slots that its rows may see */
    int first_chunk, end_chunk;
};

/* The start of the first page that any of these rows sees. */
static int first_slot_seen(const struct attention *attention, const struct segment *segment, int first, int last) {
    int slot = segment->trunk;
    for (int row = first; row <= last && slot; row++)
        slot = min(slot, earliest_position(attention->op, attention->pass, segment, row));
    return slot / PAGE * PAGE;
}

INLINE double work_of(const struct segment *segment) {
    return (double)segment->rows * (segment->first_slot + segment->rows);
}

/* `share` is the segment's part of the pass's work. Runs come before blocks, since they read the cache only once. But
 * they store every chunk's sums, which would take too much memory for many queries. */
static struct sharing share_out(const struct attention *attention, const struct segment *segment, double share) {
    const struct pass *pass = attention->pass;
    const int wanted = (int)ceil(share * pool_tasks_wanted(pass->pool) / attention->cache->heads);
    struct sharing sharing = {segment, .queries = segment->rows * attention->group, .runs = 1};
    sharing.first_chunk = first_slot_seen(attention, segment, 0, segment->rows - 1) / CHUNK;
    sharing.chunks = divide_up(last_slot(attention->op, segment, segment->rows - 1) + 1, CHUNK) - sharing.first_chunk;
    if (sharing.queries <= MOST_QUERIES) sharing.runs = min(wanted, sharing.chunks);
    sharing.blocks = min(divide_up(wanted, sharing.runs), divide_up(sharing.queries, TILE));
    sharing.blocks = max(sharing.blocks, divide_up(sharing.queries, MOST_QUERIES));
    return sharing;
}

static struct attention_task find_task(const struct attention *attention, int number) {
    const struct sharing *sharing = attention->sharings;
    int index = number % attention->tasks_a_head;
    for (; index >= sharing->blocks * sharing->runs; sharing++) index -= sharing->blocks * sharing->runs;
    const int64_t block = index % sharing->blocks, run = index / sharing->blocks;
    const struct segment *segment = sharing->segment;

    struct attention_task task = {attention, sharing, .kv_head = number / attention->tasks_a_head};
    task.first_query = sharing->queries * block / sharing->blocks;
    task.queries = sharing->queries * (block + 1) / sharing->blocks - task.first_query;
    /* With several runs, every query needs sums for all the segment's chunks, also for those that it cannot see. */
    int first_row = 0, last_row = segment->rows - 1;
    if (sharing->runs == 1) {
        first_row = task.first_query / attention->group;
        last_row = (task.first_query + task.queries - 1) / attention->group;
    }
    task.begin = first_slot_seen(attention, segment, first_row, last_row);
    task.end = last_slot(attention->op, segment, last_row) + 1;
    const int chunks = divide_up(task.end, CHUNK) - task.begin / CHUNK;
    task.first_chunk = task.begin / CHUNK + chunks * run / sharing->runs;
    task.end_chunk = task.begin / CHUNK + chunks * (run + 1) / sharing->runs;
    return task;
}

/* The second loop has a task for each query of the segments that have several runs. */
INLINE int queries_to_add_up(const struct attention *attention, const struct sharing *sharing) {
    return sharing->runs > 1 ? attention->cache->heads * sharing->queries : 0;
}

static struct attention_task find_query_to_add_up(const struct attention *attention, int number) {
    const struct sharing *sharing = attention->sharings;
    for (; number >= queries_to_add_up(attention, sharing); sharing++) number -= queries_to_add_up(attention, sharing);
    return (struct attention_task){
        attention,
        sharing,
        .kv_head = number / sharing->queries,
        .first_query = number % sharing->queries,
        .queries = 1,
        .first_chunk = sharing->first_chunk,
        .end_chunk = sharing->first_chunk + sharing->chunks,
    };
}

static struct chunk find_chunk(const struct attention_task *task, int index) {
    const struct segment *segment = task->sharing->segment;
    const int first = index * CHUNK;
    return (struct chunk){
        .op = task->attention->op,
        .pass = task->attention->pass,
        .segment = segment,
        .first_position = first,
        .begin = max(min(first, segment->trunk / PAGE * PAGE), task->begin),
        .end = first + CHUNK <= segment->trunk ? min(first + CHUNK, task->end) : task->end,
    };
}

/* Here and below, `query` is counted within the task, and a row within the segment. */
INLINE int row_of(const struct attention_task *task, int query) {
    return (task->first_query + query) / task->attention->group;
}

INLINE int head_of(const struct attention_task *task, int query) {
    return task->kv_head * task->attention->group + (task->first_query + query) % task->attention->group;
}

/* Where a query is in the operation's source, or in its result. */
static float *query_in(const struct attention_task *task, int buffer, int query) {
    const struct attention *attention = task->attention;
    const size_t row = task->sharing->segment->first_row + row_of(task, query);
    return attention->pass->buffers[buffer] + row * attention->op->outputs + head_of(task, query) * attention->cache->head_size;
}

/* A task's tiles are of nearly equal height. */
INLINE int count_tiles(const struct attention_task *task) { return divide_up(task->queries, TILE); }
INLINE int tile_start(const struct attention_task *task, int tile) { return task->queries * tile / count_tiles(task); }

INLINE struct partial *partial_at(const struct attention_task *task, char *partials, int query) {
    return (struct partial *)(partials + query * task->attention->partial_bytes);
}

/* Where the first loop leaves the sums of a task's queries over one chunk, for the second. */
static char *stored_partials(const struct attention_task *task, int chunk) {
    const struct sharing *sharing = task->sharing;
    const size_t chunks_before = (size_t)task->kv_head * sharing->chunks + chunk - sharing->first_chunk;
    const size_t index = sharing->first_partial + chunks_before * sharing->queries + task->first_query;
    return task->attention->partials + index * task->attention->partial_bytes;
}
