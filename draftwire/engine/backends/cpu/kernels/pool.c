/* Each thread takes tasks from the front of its own range, so that it reads weights as one stream, and then steals
 * from the back of the others'. The caller waits for tasks and never for threads: where services share cores, a
 * worker that is not running delays nobody. OpenMP's barriers would wait for it. */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum {
    LINE = 64,
    TASKS_PER_THREAD = 4,
    SPINS_PER_YIELD = 128,
    LINES_PER_SPIN = 8,
    MOST_PREFETCHED = 256 << 10, /* bytes, which a core's second-level cache can hold */
    LINGER_NS = 4000000, /* bridges a step's gap and the RPCs after it: a core that has halted is slow to wake */
};

struct reading {
    const char *memory;
    int tasks, task_bytes;
};

/* How far one thread has prefetched. */
struct prefetching {
    const char *memory, *next, *end;
};

struct worker {
    _Alignas(LINE) _Atomic uint64_t range; /* next task in the low half, end in the high half */
    _Alignas(LINE) struct prefetching prefetching;
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    _Alignas(LINE) atomic_uint generation;
    task_fn *task;
    const void *context;
    struct reading expected;
    _Alignas(LINE) struct reading announced; /* becomes `expected` when the next loop begins */
    _Alignas(LINE) atomic_int unfinished;
    _Alignas(LINE) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
    void *scratch;
    size_t scratch_bytes;
    int size;
    struct worker workers[];
};

static void *allocate_lines(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, LINE, bytes) ? NULL : memory;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void plan_prefetching(const struct pool *pool, struct worker *self) {
    const struct reading reading = pool->expected;
    if (reading.memory == self->prefetching.memory) return;
    const size_t index = self - pool->workers;
    const size_t first = reading.tasks * index / pool->size, end = reading.tasks * (index + 1) / pool->size;
    size_t bytes = (end - first) * reading.task_bytes;
    if (bytes > MOST_PREFETCHED) bytes = MOST_PREFETCHED;
    const char *start = reading.memory + first * reading.task_bytes;
    self->prefetching = (struct prefetching){reading.memory, start, start + bytes};
}

/* One turn of a waiting loop. */
static void relax(struct worker *self, unsigned spins) {
    struct prefetching *own = &self->prefetching;
    if (own->next < own->end) {
        for (int i = 0; i < LINES_PER_SPIN; i++, own->next += LINE) __builtin_prefetch(own->next, 0, 2);
        return;
    }
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int claim(struct worker *owner, bool front) {
    uint64_t range = atomic_load(&owner->range);
    for (;;) {
        uint32_t next = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (next >= end) return -1;
        if (atomic_compare_exchange_weak(&owner->range, &range, front ? range + 1 : range - (1ull << 32)))
            return (int)(front ? next : end - 1);
    }
}

/* Runs what is left of one range, and returns how many tasks that was. */
static int run_range(struct pool *pool, int self, int owner) {
    int finished = 0;
    /* `task` and `context` are read after a claim: until it is reported, no other loop can begin. */
    for (int task; (task = claim(&pool->workers[owner], owner == self)) >= 0; finished++)
        pool->task(pool->context, task, self);
    return finished;
}

/* A worker steals from those 1, 2, 4 ... places on, since a scan of all by all would be quadratic. The nearest are
 * likely to be on its own NUMA node. The caller does scan all, so no task is left behind. */
static void drain(struct pool *pool, int self) {
    int finished = run_range(pool, self, self);
    for (int distance = 1; distance < pool->size; distance += self ? distance : 1)
        finished += run_range(pool, self, (self + distance) % pool->size);
    if (!finished) return;
    plan_prefetching(pool, &pool->workers[self]); /* before the report, after which `expected` may change */
    atomic_fetch_sub(&pool->unfinished, finished);
}

static void await_generation(struct worker *self, unsigned seen) {
    struct pool *pool = self->pool;
    int64_t deadline = now_ns() + LINGER_NS;
    for (unsigned spins = 1; spins % SPINS_PER_YIELD || now_ns() < deadline; spins++) {
        if (atomic_load(&pool->generation) != seen) return;
        relax(self, spins);
    }
    pthread_mutex_lock(&pool->sleep);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->generation) == seen) pthread_cond_wait(&pool->wake, &pool->sleep);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->sleep);
}

static void next_generation(struct pool *pool) {
    atomic_fetch_add(&pool->generation, 1);
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->sleep);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->sleep);
    }
}

static void *work(void *argument) {
    struct worker *self = argument;
    struct pool *pool = self->pool;
    for (unsigned seen = 0;;) {
        await_generation(self, seen);
        seen = atomic_load(&pool->generation);
        if (atomic_load(&pool->closing)) return NULL;
        drain(pool, (int)(self - pool->workers));
    }
}

struct pool *pool_create(int threads) {
    struct pool *pool = allocate_lines(sizeof *pool + threads * sizeof(struct worker));
    if (!pool) return NULL;
    *pool = (struct pool){.size = 1};
    pthread_mutex_init(&pool->caller, NULL);
    pthread_mutex_init(&pool->sleep, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (int i = 0; i < threads; i++) pool->workers[i] = (struct worker){.pool = pool};
    /* Fewer threads than asked for give the same results. */
    while (pool->size < threads && !pthread_create(&pool->workers[pool->size].thread, NULL, work, &pool->workers[pool->size]))
        pool->size++;
    return pool;
}

void pool_destroy(struct pool *pool) {
    atomic_store(&pool->closing, true);
    next_generation(pool);
    for (int i = 1; i < pool->size; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_mutex_destroy(&pool->caller);
    pthread_mutex_destroy(&pool->sleep);
    pthread_cond_destroy(&pool->wake);
    free(pool->scratch);
    free(pool);
}

int pool_size(const struct pool *pool) { return pool->size; }
int pool_tasks_wanted(const struct pool *pool) { return pool->size > 1 ? TASKS_PER_THREAD * pool->size : 1; }

bool pool_bind(struct pool *pool, int worker, const void *mask, size_t mask_bytes) {
#if defined(__linux__)
    return 0 < worker && worker < pool->size && !pthread_setaffinity_np(pool->workers[worker].thread, mask_bytes, mask);
#else
    return false;
#endif
}

void pool_lock(struct pool *pool) { pthread_mutex_lock(&pool->caller); }
void pool_unlock(struct pool *pool) { pthread_mutex_unlock(&pool->caller); }

void pool_run(struct pool *pool, int count, task_fn *task, const void *context) {
    if (count <= 1 || pool->size == 1) {
        for (int i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->expected = pool->announced;
    atomic_store(&pool->unfinished, count);
    for (uint64_t i = 0; i < (uint64_t)pool->size; i++) {
        const uint64_t range = count * i / pool->size | count * (i + 1) / pool->size << 32;
        /* A stricter order would wait for each worker's line in turn. */
        atomic_store_explicit(&pool->workers[i].range, range, memory_order_release);
    }
    next_generation(pool);
    drain(pool, 0);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++) relax(pool->workers, spins);
}

void pool_expect(struct pool *pool, const void *memory, int tasks, int task_bytes) {
    pool->announced = (struct reading){memory, tasks, task_bytes};
}

void *pool_scratch(struct pool *pool, size_t bytes) {
    if (bytes > pool->scratch_bytes) {
        free(pool->scratch);
        pool->scratch = allocate_lines(2 * bytes);
        pool->scratch_bytes = pool->scratch ? 2 * bytes : 0;
    }
    return pool->scratch;
}
