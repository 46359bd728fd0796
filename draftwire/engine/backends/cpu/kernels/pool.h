/* Threads that share a loop's iterations. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct pool;

/* `worker` is below pool_size(), and no two tasks with the same one run at once. */
typedef void task_fn(const void *context, int task, int worker);

/* The caller counts as one of `threads`. Returns NULL when memory ran out. */
struct pool *pool_create(int threads);
void pool_destroy(struct pool *pool);
int pool_size(const struct pool *pool);

/* How many tasks keep every thread busy to the end of a loop, where its work can be cut at will. */
int pool_tasks_wanted(const struct pool *pool);

/* Keeps a worker other than the caller on the processors in a bit mask. Only Linux can. */
bool pool_bind(struct pool *pool, int worker, const void *mask, size_t mask_bytes);

/* One caller at a time may use the functions below. */
void pool_lock(struct pool *pool);
void pool_unlock(struct pool *pool);

/* Runs tasks 0 to count - 1, and returns when all have finished. Worker i starts on the i-th share of them. */
void pool_run(struct pool *pool, int count, task_fn *task, const void *context);

/* Says what a later loop will read: so many bytes for each of its tasks, end to end. From the next loop that threads
 * share, one that has to wait prefetches the start of its own part. */
void pool_expect(struct pool *pool, const void *memory, int tasks, int task_bytes);

/* Memory aligned to a cache line, valid until the next call; NULL when there is none. */
void *pool_scratch(struct pool *pool, size_t bytes);
