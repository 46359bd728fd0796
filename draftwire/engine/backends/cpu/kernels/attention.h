/* Attention over the paged cache, for chains and trees alike: how it is cut into tasks.
 *
 * A task is a block of the queries that share a KV head, over a run of chunks. A sequence with many queries has many
 * blocks. One with few has several runs instead, whose chunks a second loop adds up. */
#pragma once

#include "attention_softmax.h"
#include "attention_tile.h"

enum {
    MOST_QUERIES = 24 * TILE, /* in a block */
    WIDENING_TILES = 3,       /* from so many on, it pays to convert a chunk to floats once */
    TILE_PADDING = 64,        /* a tile may write this many floats past the last slot, or past a head's last value */
};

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
    const struct sharing *sharings;
    int group, size;   /* the heads that share a KV head, and a head's padded size */
    int tasks_a_head;
    int most_queries, score_stride;
    size_t partial_bytes;
    char *scratch;  /* for each worker */
    char *partials; /* of the segments that have several runs */
};

struct attention_task {
    const struct attention *attention;
    const struct sharing *sharing;
    int head;
    int first_query, queries;
    int begin, end; /* the slots that its rows may see */
    int first_chunk, end_chunk;
};

/* A worker's own memory. */
struct workspace {
    float *queries; /* [tiles, size, TILE] */
    float *scores;  /* [queries, score_stride] */
    float *widened; /* a chunk's keys or values */
    char *partials, *totals;
};

INLINE struct partial *partial_at(const struct attention *attention, char *partials, size_t index) {
    return (struct partial *)(partials + index * attention->partial_bytes);
}

/* Where a query is in the operation's source, and in its result. */
static size_t query_offset(const struct attention *attention, const struct segment *segment, int kv_head, int query) {
    const int row = segment->first_row + query / attention->group, head = kv_head * attention->group + query % attention->group;
    return (size_t)row * attention->op->outputs + head * attention->pass->cache.head_size;
}

static int first_slot_seen(const struct op *op, const struct pass *pass, const struct segment *segment, int first, int last) {
    int slot = segment->trunk;
    for (int row = first; row <= last && slot; row++) slot = min(slot, earliest_position(op, pass, segment, row));
    return slot / PAGE * PAGE;
}

static struct attention_task find_task(const struct attention *attention, int number) {
    const struct sharing *sharing = attention->sharings;
    int index = number % attention->tasks_a_head;
    for (; index >= sharing->blocks * sharing->runs; sharing++) index -= sharing->blocks * sharing->runs;
    const int64_t block = index % sharing->blocks, run = index / sharing->blocks;
    const struct segment *segment = sharing->segment;

    struct attention_task task = {attention, sharing, .head = number / attention->tasks_a_head};
    task.first_query = sharing->queries * block / sharing->blocks;
    task.queries = sharing->queries * (block + 1) / sharing->blocks - task.first_query;
    int first_row = 0, last_row = segment->rows - 1;
    if (sharing->runs == 1) {
        first_row = task.first_query / attention->group;
        last_row = (task.first_query + task.queries - 1) / attention->group;
    }
    task.begin = first_slot_seen(attention->op, attention->pass, segment, first_row, last_row);
    task.end = last_slot(attention->op, segment, last_row) + 1;
    const int chunks = divide_up(task.end, CHUNK) - task.begin / CHUNK;
    task.first_chunk = task.begin / CHUNK + chunks * run / sharing->runs;
    task.end_chunk = task.begin / CHUNK + chunks * (run + 1) / sharing->runs;
    return task;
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

/* `items` is the cache's keys or its values. */
static struct pages chunk_pages(const struct attention_task *task, int index, const char *items) {
    const struct chunk chunk = find_chunk(task, index);
    const struct cache *cache = &chunk.pass->cache;
    return (struct pages){
        .base = items + head_offset(cache, chunk.op->layer, task->head),
        .numbers = chunk.pass->tables + chunk.segment->pages + chunk.begin / PAGE,
        .count = divide_up(chunk.end - chunk.begin, PAGE),
        .bytes = page_bytes(cache),
    };
}

/* A task's tiles are of nearly equal height. Returns the first query of one, counted within the task. */
INLINE int tile_start(const struct attention_task *task, int tile) {
    return task->queries * tile / divide_up(task->queries, TILE);
}

/* One of the two sweeps over a chunk: all the task's tiles take its keys, and later all take its values. */
static void sweep(const struct attention_task *task, const struct chunk *chunk, const struct workspace *workspace,
                  int of_values, struct pages stored, struct pages ahead, char *partials) {
    const struct attention *attention = task->attention;
    const struct cache *cache = &chunk->pass->cache;
    const int tiles = divide_up(task->queries, TILE), widens = tiles >= WIDENING_TILES && cache->item_bytes < 4;
    const int item_bytes = widens ? 4 : cache->item_bytes;
    struct attention_tile tile = {
        .pages = widens ? widen(cache, &stored, workspace->widened) : stored,
        .size = attention->size,
        .scale = chunk->op->scale ? chunk->op->scale : 1 / sqrtf(cache->head_size),
        .score_stride = attention->score_stride,
        .mixed_stride = attention->partial_bytes / sizeof(float),
        .ahead = ahead,
        .share_bytes = ahead.bytes / tiles,
    };
    for (int i = 0; i < tiles; i++, tile.share_start += tile.share_bytes) {
        const int first = tile_start(task, i), count = tile_start(task, i + 1) - first;
        const int last_row = (task->first_query + first + count - 1) / attention->group;
        tile.slots = max(min(chunk->end, last_slot(chunk->op, chunk->segment, last_row) + 1) - chunk->begin, 0);
        tile.queries = workspace->queries + i * TILE * tile.size;
        tile.scores = workspace->scores + first * tile.score_stride;
        tile.mixed = partial_at(attention, partials, first)->sums + PAGE;
        if (of_values) {
            for (int q = 0; q < count; q++)
                weigh(chunk, tile.scores + q * tile.score_stride, tile.slots, partial_at(attention, partials, first + q));
            if (cache->item_bytes == 1) apply_scales(count, cache, &stored, &tile);
            mix_tile(count, item_bytes, &tile);
        } else {
            score_tile(count, item_bytes, &tile);
            if (cache->item_bytes == 1) apply_scales(count, cache, &stored, &tile);
            for (int q = 0; q < count; q++)
                mask_scores(chunk, (task->first_query + first + q) / attention->group, tile.scores + q * tile.score_stride,
                            tile.slots, partial_at(attention, partials, first + q));
        }
    }
}

static size_t workspace_bytes(const struct attention *attention) {
    const size_t queries = attention->most_queries, size = attention->size, stride = attention->score_stride;
    return (queries * size + queries * stride + stride * size + TILE_PADDING) * sizeof(float) +
           2 * queries * attention->partial_bytes;
}

static struct workspace workspace_of(const struct attention *attention, int worker) {
    const size_t queries = attention->most_queries;
    struct workspace workspace = {.partials = attention->scratch + worker * workspace_bytes(attention)};
    workspace.totals = workspace.partials + queries * attention->partial_bytes;
    workspace.queries = (float *)(workspace.totals + queries * attention->partial_bytes);
    workspace.scores = workspace.queries + queries * attention->size;
    workspace.widened = workspace.scores + queries * attention->score_stride;
    return workspace;
}

static void gather_queries(const struct attention_task *task, float *result) {
    const struct attention *attention = task->attention;
    const float *source = attention->pass->buffers[attention->op->source];
    for (int tile = 0; tile * TILE < task->queries; tile++, result += TILE * attention->size) {
        const int first = tile_start(task, tile), count = tile_start(task, tile + 1) - first;
        memset(result, 0, TILE * attention->size * sizeof(float));
        for (int q = 0; q < count; q++) {
            const float *query = source + query_offset(attention, task->sharing->segment, task->head, task->first_query + first + q);
            for (int i = 0; i < attention->pass->cache.head_size; i++) result[i * TILE + q] = query[i];
        }
    }
}

/* Of the first query of a KV head, in a segment that has several runs. */
static size_t chunk_partials(const struct sharing *sharing, int kv_head, int chunk) {
    return sharing->first_partial + ((size_t)kv_head * sharing->chunks + chunk - sharing->first_chunk) * sharing->queries;
}

static void attention_task(const void *context, int number, int worker) {
    const struct attention *attention = context;
    const struct op *op = attention->op;
    const struct pass *pass = attention->pass;
    const struct attention_task task = find_task(attention, number);
    const struct attention_task next = find_task(attention, (number + 1) % (pass->cache.heads * attention->tasks_a_head));
    const struct segment *segment = task.sharing->segment;
    const struct workspace workspace = workspace_of(attention, worker);
    const int nodes = max(task.end - segment->trunk, 0), adds_up = task.sharing->runs == 1;

    int node_positions[nodes + 1];
    for (int node = 0; node < nodes; node++) {
        const int parent = pass->tables[segment->parents + node];
        node_positions[node] = parent < 0 ? segment->trunk : node_positions[parent] + 1;
    }
    gather_queries(&task, workspace.queries);
    for (int q = 0; adds_up && q < task.queries; q++)
        start_sums(op, task.head * attention->group + (task.first_query + q) % attention->group, attention->size,
                   partial_at(attention, workspace.totals, q));

    for (int index = task.first_chunk; index < task.end_chunk; index++) {
        struct chunk chunk = find_chunk(&task, index);
        chunk.node_positions = node_positions;
        const struct pages keys = chunk_pages(&task, index, pass->cache.keys);
        const struct pages values = chunk_pages(&task, index, pass->cache.values);
        const struct pages later = index + 1 < task.end_chunk ? chunk_pages(&task, index + 1, pass->cache.keys)
                                                              : chunk_pages(&next, next.first_chunk, pass->cache.keys);
        char *partials = workspace.partials;
        if (!adds_up)
            partials = (char *)partial_at(attention, attention->partials, chunk_partials(task.sharing, task.head, index) + task.first_query);
        sweep(&task, &chunk, &workspace, 0, keys, values, partials);
        sweep(&task, &chunk, &workspace, 1, values, later, partials);
        for (int q = 0; adds_up && q < task.queries; q++)
            add_chunk(partial_at(attention, partials, q), attention->size, partial_at(attention, workspace.totals, q));
    }
    for (int q = 0; adds_up && q < task.queries; q++)
        finish_sums(partial_at(attention, workspace.totals, q), pass->cache.head_size,
                    pass->buffers[op->result] + query_offset(attention, segment, task.head, task.first_query + q));
}

INLINE int queries_to_add_up(const struct attention *attention, const struct sharing *sharing) {
    return sharing->runs > 1 ? attention->pass->cache.heads * sharing->queries : 0;
}

static void add_up_task(const void *context, int number, int worker) {
    const struct attention *attention = context;
    const struct sharing *sharing = attention->sharings;
    for (; number >= queries_to_add_up(attention, sharing); sharing++) number -= queries_to_add_up(attention, sharing);
    const int kv_head = number / sharing->queries, query = number % sharing->queries;
    struct partial *total = (struct partial *)workspace_of(attention, worker).totals;
    start_sums(attention->op, kv_head * attention->group + query % attention->group, attention->size, total);
    for (int chunk = sharing->first_chunk; chunk < sharing->first_chunk + sharing->chunks; chunk++)
        add_chunk(partial_at(attention, attention->partials, chunk_partials(sharing, kv_head, chunk) + query), attention->size, total);
    finish_sums(total, attention->pass->cache.head_size,
                attention->pass->buffers[attention->op->result] + query_offset(attention, sharing->segment, kv_head, query));
}

INLINE double work_of(const struct segment *segment) { return (double)segment->rows * (segment->first_slot + segment->rows); }

/* `share` is the segment's part of the pass's work. Runs come before blocks, since they read the cache only once. But
 * they store every chunk's sums, which would take too much memory for many queries. */
static struct sharing share_out(const struct attention *attention, const struct segment *segment, double share) {
    const struct pass *pass = attention->pass;
    const int wanted = (int)ceil(share * pool_tasks_wanted(pass->pool) / pass->cache.heads);
    struct sharing sharing = {segment, .queries = segment->rows * attention->group, .runs = 1};
    sharing.first_chunk = first_slot_seen(attention->op, pass, segment, 0, segment->rows - 1) / CHUNK;
    sharing.chunks = divide_up(segment->first_slot + segment->rows, CHUNK) - sharing.first_chunk;
    if (sharing.queries <= MOST_QUERIES) sharing.runs = min(wanted, sharing.chunks);
    sharing.blocks = min(divide_up(wanted, sharing.runs), divide_up(sharing.queries, TILE));
    sharing.blocks = max(sharing.blocks, divide_up(sharing.queries, MOST_QUERIES));
    return sharing;
}

static int run_attend(const struct op *op, const struct pass *pass) {
    struct sharing sharings[pass->segment_count];
    struct attention attention = {op, pass, sharings, .group = op->heads / pass->cache.heads, .size = padded_size(&pass->cache)};
    double work = 0;
    for (int i = 0; i < pass->segment_count; i++) work += work_of(pass->segments + i);
    size_t partials = 0;
    int to_add_up = 0, nodes = 0;
    for (int i = 0; i < pass->segment_count; i++) {
        const struct segment *segment = pass->segments + i;
        struct sharing *sharing = sharings + i;
        *sharing = share_out(&attention, segment, work_of(segment) / work);
        sharing->first_partial = partials;
        partials += (size_t)queries_to_add_up(&attention, sharing) * sharing->chunks;
        to_add_up += queries_to_add_up(&attention, sharing);
        attention.tasks_a_head += sharing->blocks * sharing->runs;
        attention.most_queries = max(attention.most_queries, round_up(divide_up(sharing->queries, sharing->blocks), TILE));
        nodes = max(nodes, segment->first_slot + segment->rows - segment->trunk);
    }
    attention.score_stride = round_up(CHUNK + nodes, TILE_PADDING) + PAGE; /* the rows then differ in their cache sets */
    attention.partial_bytes = sizeof(struct partial) + (PAGE + round_up(attention.size, TILE_PADDING)) * sizeof(float);

    const size_t workspaces = pool_size(pass->pool) * workspace_bytes(&attention);
    attention.scratch = pool_scratch(pass->pool, workspaces + partials * attention.partial_bytes);
    if (!attention.scratch) return -1;
    attention.partials = attention.scratch + workspaces;
    pool_run(pass->pool, pass->cache.heads * attention.tasks_a_head, attention_task, &attention);
    pool_run(pass->pool, to_add_up, add_up_task, &attention);
    return 0;
}
