/* The threads that run a program.
 *
 * Each thread starts on its own range of an operation's tasks, which keeps its reads sequential, and then steals the
 * tasks that are left in the other threads' ranges. An operation ends when its tasks are done, not when all threads
 * have arrived, so a thread that the system is slow to wake delays nobody. Between runs the threads sleep and leave
 * their cores to the gateway. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "pool.h"

#define SPINS_BEFORE_YIELD 2000

typedef struct {
    _Alignas(64) atomic_int value;
} counter;

typedef struct {
    dm_pool *pool;
    pthread_t id;
    int index;
} helper;

struct dm_pool {
    int threads, started, capacity;
    helper *helpers;
    char *scratch; /* DM_SCRATCH_BYTES for each thread */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    unsigned run_number;
    int open, closing;
    atomic_int inside;

    const dm_isa *isa;
    const dm_op *ops;
    const dm_step *step;
    int op_count;
    int *task_counts;
    counter *counters; /* for each operation: tasks done, then the next task of each thread's range */
};

static void wait_until(atomic_int *value, int wanted) {
    for (int spins = 0; atomic_load_explicit(value, memory_order_acquire) != wanted; spins++) {
        if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
}

/* Returns the first panel that `thread` will read after operation `index`, so that it can be prefetched. */
static dm_streams next_weights(const dm_pool *pool, int index, int thread) {
    for (index++; index < pool->op_count; index++) {
        const dm_op *op = &pool->ops[index];
        if (!op->weight.panels) continue;
        int panel = dm_share(pool->task_counts[index], pool->threads, thread) % op->weight.count;
        return dm_panel_start(&op->weight, pool->isa->lanes, panel);
    }
    return (dm_streams){0};
}

static void work(dm_pool *pool, int thread) {
    int threads = pool->threads;
    void *scratch = pool->scratch + (size_t)thread * DM_SCRATCH_BYTES;
    for (int index = 0; index < pool->op_count; index++) {
        int tasks = pool->task_counts[index], finished = 0;
        counter *done = &pool->counters[index * (threads + 1)], *next = done + 1;
        for (int turn = 0; turn < threads; turn++) {
            int owner = (thread + turn) % threads, end = dm_share(tasks, threads, owner + 1), task;
            while (atomic_load_explicit(&next[owner].value, memory_order_relaxed) < end &&
                   (task = atomic_fetch_add_explicit(&next[owner].value, 1, memory_order_relaxed)) < end) {
                dm_streams upcoming = turn || task == end - 1 ? next_weights(pool, index, thread) : (dm_streams){0};
                pool->isa->run_task(&pool->ops[index], pool->step, task, upcoming.at ? &upcoming : NULL, scratch);
                finished++;
            }
        }
        if (finished) atomic_fetch_add_explicit(&done->value, finished, memory_order_release);
        wait_until(&done->value, tasks);
    }
}

static void *help(void *argument) {
    helper *self = argument;
    dm_pool *pool = self->pool;
    unsigned last_run = 0;
    pthread_mutex_lock(&pool->lock);
    while (!pool->closing) {
        if (!pool->open || pool->run_number == last_run) {
            pthread_cond_wait(&pool->wake, &pool->lock);
            continue;
        }
        last_run = pool->run_number;
        atomic_fetch_add(&pool->inside, 1);
        pthread_mutex_unlock(&pool->lock);
        work(pool, self->index);
        atomic_fetch_sub(&pool->inside, 1);
        pthread_mutex_lock(&pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static int reserve(dm_pool *pool, int op_count) {
    if (op_count <= pool->capacity) return 0;
    free(pool->task_counts);
    free(pool->counters);
    pool->task_counts = malloc(op_count * sizeof(int));
    pool->counters = aligned_alloc(64, (size_t)op_count * (pool->threads + 1) * sizeof(counter));
    pool->capacity = pool->task_counts && pool->counters ? op_count : 0;
    return pool->capacity ? 0 : -1;
}

int dm_run(dm_pool *pool, const dm_isa *isa, const dm_op *ops, int op_count, const dm_step *step) {
    if (reserve(pool, op_count)) return -1;
    pool->isa = isa;
    pool->ops = ops;
    pool->op_count = op_count;
    pool->step = step;
    for (int index = 0; index < op_count; index++) {
        int tasks = pool->task_counts[index] = isa->count_tasks(&ops[index], step);
        counter *done = &pool->counters[index * (pool->threads + 1)];
        atomic_init(&done->value, 0);
        for (int thread = 0; thread < pool->threads; thread++)
            atomic_init(&done[1 + thread].value, dm_share(tasks, pool->threads, thread));
    }
    pthread_mutex_lock(&pool->lock);
    pool->run_number++;
    pool->open = 1;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);

    work(pool, 0);

    pthread_mutex_lock(&pool->lock);
    pool->open = 0;
    pthread_mutex_unlock(&pool->lock);
    wait_until(&pool->inside, 0);
    return 0;
}

dm_pool *dm_new_pool(int threads) {
    dm_pool *pool = calloc(1, sizeof(dm_pool));
    if (!pool) return NULL;
    pool->threads = threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->helpers = calloc(threads, sizeof(helper));
    pool->scratch = aligned_alloc(64, (size_t)threads * DM_SCRATCH_BYTES);
    while (pool->helpers && pool->started < threads - 1) {
        helper *next = &pool->helpers[pool->started];
        next->pool = pool;
        next->index = pool->started + 1;
        if (pthread_create(&next->id, NULL, help, next)) break;
        pool->started++;
    }
    if (pool->scratch && pool->started == threads - 1) return pool;
    dm_free_pool(pool);
    return NULL;
}

void dm_free_pool(dm_pool *pool) {
    if (!pool) return;
    pthread_mutex_lock(&pool->lock);
    pool->closing = 1;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    for (int index = 0; index < pool->started; index++) pthread_join(pool->helpers[index].id, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool->helpers);
    free(pool->scratch);
    free(pool->task_counts);
    free(pool->counters);
    free(pool);
}
