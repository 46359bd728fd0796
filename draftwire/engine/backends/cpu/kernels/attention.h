/* Attention over the paged cache, for chains and trees alike. A task takes its chunks one by one: all its tiles score
 * the chunk's keys, and then all mix its values. */
#pragma once

#include "attention_tasks.h"
#include "attention_tile.h"

enum {
    WIDENING_TILES = 3, /* from so many on, it pays to convert a chunk to floats once */
    TILE_PADDING = 64,  /* a tile may reach this many floats past the last slot, or past a head's last value */
};

/* A worker's own memory. */
struct workspace {
    char *partials, *totals; /* each query's sums over this chunk, and over all so far */
    float *queries;          /* [tiles, size, TILE] */
    float *scores;           /* [queries, score_stride] */
    float *widened;          /* a chunk's keys or values */
};

static size_t workspace_bytes(const struct attention *attention) {
    const size_t queries = attention->most_queries, size = attention->size, stride = attention->score_stride;
    const size_t numbers = queries * size + queries * stride + stride * size + TILE_PADDING;
    return 2 * queries * attention->partial_bytes + numbers * sizeof(float);
}

static struct workspace workspace_of(const struct attention *attention, int worker) {
    const size_t queries = attention->most_queries;
    struct workspace workspace = {.partials = attention->workspaces + worker * workspace_bytes(attention)};
    workspace.totals = workspace.partials + queries * attention->partial_bytes;
    workspace.queries = (float *)(workspace.totals + queries * attention->partial_bytes);
    workspace.scores = workspace.queries + queries * attention->size;
    workspace.widened = workspace.scores + queries * attention->score_stride;
    return workspace;
}

static void gather_queries(const struct attention_task *task, float *result) {
    const struct attention *attention = task->attention;
    for (int tile = 0; tile < count_tiles(task); tile++, result += TILE * attention->size) {
        const int first = tile_start(task, tile), count = tile_start(task, tile + 1) - first;
        memset(result, 0, TILE * attention->size * sizeof(float));
        for (int q = 0; q < count; q++) {
            const float *query = query_in(task, attention->op->source, first + q);
            for (int i = 0; i < attention->cache->head_size; i++) result[i * TILE + q] = query[i];
        }
    }
}

/* `items` is the cache's keys or its values. */
static struct pages chunk_pages(const struct attention_task *task, int index, const char *items) {
    const struct chunk chunk = find_chunk(task, index);
    const struct cache *cache = task->attention->cache;
    return (struct pages){
        .base = items + task->kv_head * cache->head_stride,
        .frames = frame_of(cache, chunk.pass, chunk.segment, chunk.begin / PAGE),
        .step = cache->groups,
        .count = divide_up(chunk.end - chunk.begin, PAGE),
        .stride = cache->frame_stride,
    };
}

enum sweep { OVER_KEYS, OVER_VALUES };

/* All the task's tiles read the `stored` pages of a chunk, and prefetch those `ahead`. */
static void sweep(enum sweep kind, const struct attention_task *task, const struct chunk *chunk,
                  const struct workspace *workspace, struct pages stored, struct pages ahead) {
    const struct attention *attention = task->attention;
    const struct cache *cache = attention->cache;
    const int tiles = count_tiles(task), widens = tiles >= WIDENING_TILES && cache->item_bytes < 4;
    const int transposes = kind == OVER_VALUES && !cache->values, item_bytes = widens || transposes ? 4 : cache->item_bytes;
    struct pages pages = stored;
    if (transposes) pages = keys_as_values(cache, &stored, workspace->widened);
    else if (widens) pages = widen(cache, &stored, workspace->widened);
    struct attention_tile tile = {
        .pages = pages,
        .size = attention->size,
        .scale = chunk->op->scale ? chunk->op->scale : 1 / sqrtf(cache->head_size),
        .score_stride = attention->score_stride,
        .mixed_stride = attention->partial_bytes / sizeof(float),
        .ahead = ahead,
        .share_bytes = page_bytes(cache) / tiles,
    };
    for (int i = 0; i < tiles; i++, tile.share_start += tile.share_bytes) {
        const int first = tile_start(task, i), count = tile_start(task, i + 1) - first;
        const int end = min(chunk->end, last_slot(chunk->op, chunk->segment, row_of(task, first + count - 1)) + 1);
        tile.slots = max(end - chunk->begin, 0);
        tile.queries = workspace->queries + i * TILE * tile.size;
        tile.scores = workspace->scores + first * tile.score_stride;
        tile.mixed = partial_at(task, workspace->partials, first)->sums + PAGE;
        if (kind == OVER_KEYS) {
            score_tile(count, item_bytes, &tile);
            if (cache->item_bytes == 1) apply_scales(count, cache, &stored, &tile);
            for (int q = 0; q < count; q++)
                mask_scores(chunk, row_of(task, first + q), tile.scores + q * tile.score_stride, tile.slots,
                            partial_at(task, workspace->partials, first + q));
        } else {
            for (int q = 0; q < count; q++)
                weigh(chunk, tile.scores + q * tile.score_stride, tile.slots,
                      partial_at(task, workspace->partials, first + q));
            if (cache->item_bytes == 1) apply_scales(count, cache, &stored, &tile);
            mix_tile(count, item_bytes, &tile);
        }
    }
}

/* Adds one chunk's sums to the totals of a task's queries. After the last chunk, it writes their results. */
static void add_to_totals(const struct attention_task *task, int chunk, char *partials, char *totals) {
    const struct op *op = task->attention->op;
    const struct cache *cache = task->attention->cache;
    const int size = task->attention->size;
    for (int q = 0; q < task->queries; q++) {
        struct partial *total = partial_at(task, totals, q);
        if (chunk == task->first_chunk) start_sums(op, head_of(task, q), size, total);
        add_chunk(partial_at(task, partials, q), size, total);
        if (chunk < task->end_chunk - 1) continue;
        float *result = query_in(task, op->result, q);
        finish_sums(total, cache->head_size, result);
        if (!cache->values && cache->item_bytes == 1) spread_outliers(result, cache->head_size); /* its own inverse */
    }
}

static void attention_task(const void *context, int number, int worker) {
    const struct attention *attention = context;
    const struct cache *cache = attention->cache;
    const struct attention_task task = find_task(attention, number);
    const struct attention_task next = find_task(attention, (number + 1) % (cache->heads * attention->tasks_a_head));
    const struct segment *segment = task.sharing->segment;
    struct workspace workspace = workspace_of(attention, worker);
    gather_queries(&task, workspace.queries);

    const int nodes = max(task.end - segment->trunk, 0);
    int node_positions[nodes + 1];
    for (int node = 0; node < nodes; node++) {
        const int parent = attention->pass->tables[segment->parents + node];
        node_positions[node] = parent < 0 ? segment->trunk : node_positions[parent] + 1;
    }

    for (int index = task.first_chunk; index < task.end_chunk; index++) {
        struct chunk chunk = find_chunk(&task, index);
        chunk.node_positions = node_positions;
        const struct pages keys = chunk_pages(&task, index, cache->keys);
        const struct pages values = cache->values ? chunk_pages(&task, index, cache->values) : keys;
        const struct pages later_keys = index + 1 < task.end_chunk ? chunk_pages(&task, index + 1, cache->keys)
                                                                   : chunk_pages(&next, next.first_chunk, cache->keys);
        if (task.sharing->runs > 1) workspace.partials = stored_partials(&task, index);
        sweep(OVER_KEYS, &task, &chunk, &workspace, keys, values);
        sweep(OVER_VALUES, &task, &chunk, &workspace, values, later_keys);
        if (task.sharing->runs == 1) add_to_totals(&task, index, workspace.partials, workspace.totals);
    }
}

static void add_up_task(const void *context, int number, int worker) {
    const struct attention_task task = find_query_to_add_up(context, number);
    char *totals = workspace_of(context, worker).totals;
    for (int chunk = task.first_chunk; chunk < task.end_chunk; chunk++)
        add_to_totals(&task, chunk, stored_partials(&task, chunk), totals);
}

static int run_attend(const struct op *op, const struct pass *pass) {
    const struct cache *cache = cache_of(op, pass);
    struct sharing sharings[pass->segment_count];
    struct attention attention = {op, pass, cache, sharings, .group = op->heads / cache->heads, .size = padded_size(cache)};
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
        attention.most_queries = max(attention.most_queries, divide_up(sharing->queries, sharing->blocks));
        nodes = max(nodes, segment->first_slot + segment->rows - segment->trunk);
    }
    attention.most_queries = round_up(attention.most_queries, TILE);
    /* With one line more, the rows of a tile fall into different sets of the processor's cache. */
    attention.score_stride = round_up(CHUNK + nodes, TILE_PADDING) + LINE / sizeof(float);
    attention.partial_bytes = sizeof(struct partial) + (PAGE + round_up(attention.size, TILE_PADDING)) * sizeof(float);

    const size_t workspaces = pool_size(pass->pool) * workspace_bytes(&attention);
    attention.workspaces = pool_scratch(pass->pool, workspaces + partials * attention.partial_bytes);
    if (!attention.workspaces) return -1;
    attention.partials = attention.workspaces + workspaces;
    pool_run(pass->pool, cache->heads * attention.tasks_a_head, attention_task, &attention);
    pool_run(pass->pool, to_add_up, add_up_task, &attention);
    return 0;
}
