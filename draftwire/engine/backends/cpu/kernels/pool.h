/* Threads that share a loop's iterations. */
#pragma once

#include <stddef.h>

struct pool;

/* `worker` is below pool_size(), and no two tasks with the same one run at once. */
typedef void task_fn(const void *context, int task, int worker);

/* The caller counts as one of `threads`. Returns NULL when memory ran out. */
struct pool *pool_create(int threads);
void pool_destroy(struct pool *pool);
int pool_size(const struct pool *pool);

/* One caller at a time may use the two functions below. */
void pool_lock(struct pool *pool);
void pool_unlock(struct pool *pool);

/* Runs tasks 0 to count - 1, and returns when all have finished. */
void pool_run(struct pool *pool, int count, task_fn *task, const void *context);

/* Memory aligned to a cache line, valid until the next call; NULL when there is none. */
void *pool_scratch(struct pool *pool, size_t bytes);
