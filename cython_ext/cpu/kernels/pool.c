/* The threads that run programs.
 *
 * Each thread starts on its own range of an operation's tasks, which keeps its reads sequential, and then steals tasks
 * from the ranges after it. Whoever finishes the last task opens the next operation. No thread waits for another to
 * arrive or to leave, so one that the system is slow to wake delays nobody.
 *
 * Every task that the process runs has a ticket, a 64-bit number that only grows. So no counter is ever reset, and a
 * thread that comes late to an operation finds its tickets taken. A thread reads the run's memory only while it holds
 * a ticket, which keeps the run from ending. */
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "pool.h"

#define MOST_THREADS 1024
/* A thread that is out of tasks stops stealing after this many empty ranges in a row. While it then waits, it tries one
 * more range every SPINS_PER_RANGE spins, so that an absent thread's tasks are still found. */
#define EMPTY_RANGES 2
#define SPINS_PER_RANGE 64
#define SPINS_BEFORE_YIELD 1024
/* How long a helper spins after a run before it sleeps. This spans the sampling and drafting between two passes. */
#define AWAKE_NS 2000000
#define APART _Alignas(128) /* Apple's cache lines have 128 bytes, and Intel's are fetched in pairs */

typedef uint64_t ticket;

struct dm_pool {
    int most_threads, threads, capacity; /* `threads` are those of the current run */
    void *scratch; /* the caller's */
    const dm_isa *isa;
    const dm_op *ops;
    const dm_step *step;
    int op_count;
    int *task_counts; /* [operation] */
};

/* A thread's copy of the open operation. */
typedef struct {
    ticket first, end;
    int threads;
} operation;

/* The open operation has the tickets from `first` up to `end`. Between runs the two are equal. */
static APART struct {
    _Atomic ticket first, end;
    atomic_int threads;
    const dm_pool *pool;
    int index;
} current;

static struct {
    APART _Atomic ticket value;
} finished, next_in_range[MOST_THREADS];

static pthread_mutex_t run_lock = PTHREAD_MUTEX_INITIALIZER; /* held for a run, and to start helpers */
static atomic_int thread_limit = MOST_THREADS;
static int helper_count;
static void *helper_scratch[MOST_THREADS];

static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static atomic_int first_sleeper = INT_MAX; /* the lowest number of a sleeping helper */

static void relax(unsigned spins) {
    if (spins >= SPINS_BEFORE_YIELD && spins % SPINS_PER_RANGE == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` does nothing on a core without SMT */
#endif
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Reads the fields in the reverse of the order in which `open_next` writes them. So if they belong to different
 * operations, the copy has no tickets. */
static operation read_current(void) {
    operation open;
    open.end = atomic_load(&current.end);
    open.threads = atomic_load(&current.threads);
    open.first = atomic_load(&current.first);
    return open;
}

static int has_place(operation open, int thread) { return open.first < open.end && thread < open.threads; }

/* Opens the first operation from `index` on that has tasks, or ends the run. */
static void open_next(const dm_pool *pool, int index, ticket first) {
    while (index < pool->op_count && !pool->task_counts[index]) index++;
    int tasks = index < pool->op_count ? pool->task_counts[index] : 0;
    atomic_store_explicit(&current.first, first, memory_order_release);
    if (!tasks) return;
    current.pool = pool;
    current.index = index;
    atomic_store_explicit(&current.threads, pool->threads, memory_order_release);
    atomic_store_explicit(&current.end, first + tasks, memory_order_release);
}

/* Runs a task. Unless the thread goes on to the following task, it prefetches its first panel of the next matrix. */
static void run_task(const dm_pool *pool, int index, int task, int goes_on, int thread, void *scratch) {
    dm_streams upcoming = {0};
    for (int later = index + 1; !goes_on && !upcoming.at && later < pool->op_count; later++) {
        const dm_weight *weight = &pool->ops[later].weight;
        if (!weight->panels) continue;
        int panel = dm_range_start(pool->task_counts[later], pool->threads, thread) % weight->count;
        upcoming = dm_panel_start(weight, pool->isa->lanes, panel);
    }
    pool->isa->run_task(&pool->ops[index], pool->step, task, upcoming.at ? &upcoming : NULL, scratch);
}

/* Runs the tasks that are left in `owner`'s range, and returns their number. */
static int drain(operation open, int owner, int thread, void *scratch) {
    int tasks = (int)(open.end - open.first), count = 0;
    ticket first = open.first + dm_range_start(tasks, open.threads, owner);
    ticket end = open.first + dm_range_start(tasks, open.threads, owner + 1);
    if (first == end) return 0;
    _Atomic ticket *next = &next_in_range[owner].value;
    for (ticket seen = atomic_load_explicit(next, memory_order_relaxed); seen < end;) {
        ticket own = seen < first ? first : seen;
        if (!atomic_compare_exchange_weak_explicit(next, &seen, own + 1, memory_order_relaxed, memory_order_relaxed)) continue;
        seen = own + 1;
        run_task(current.pool, current.index, (int)(own - open.first), owner == thread && seen < end, thread, scratch);
        count++;
    }
    if (count && atomic_fetch_add(&finished.value, count) + count == open.end)
        open_next(current.pool, current.index + 1, open.end);
    return count;
}

static int is_open(operation open) { return atomic_load_explicit(&current.first, memory_order_relaxed) == open.first; }

/* Works on an operation, and returns when it has ended. */
static void take_part(operation open, int thread, void *scratch) {
    drain(open, thread, thread, scratch);
    int turn = 1, empty = 0;
    for (unsigned spins = 0; is_open(open);) {
        if (turn < open.threads && (empty < EMPTY_RANGES || spins % SPINS_PER_RANGE == SPINS_PER_RANGE - 1))
            empty = drain(open, (thread + turn++) % open.threads, thread, scratch) ? 0 : empty + 1;
        if (empty >= EMPTY_RANGES || turn == open.threads) relax(spins++);
    }
}

static void sleep_until_needed(int thread) {
    pthread_mutex_lock(&sleep_lock);
    if (thread < atomic_load(&first_sleeper)) atomic_store(&first_sleeper, thread);
    /* Either this sees a run that has just begun, or that run's `wake_helpers` sees `first_sleeper`. */
    if (!has_place(read_current(), thread)) pthread_cond_wait(&wake, &sleep_lock);
    pthread_mutex_unlock(&sleep_lock);
}

static void wake_helpers(int threads) {
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load(&first_sleeper) >= threads) return;
    pthread_mutex_lock(&sleep_lock);
    atomic_store(&first_sleeper, INT_MAX);
    pthread_mutex_unlock(&sleep_lock);
    pthread_cond_broadcast(&wake);
}

/* Returns the next operation that has a place for this helper. */
static operation await_operation(int thread) {
    int64_t sleep_at_ns = 0;
    for (unsigned spins = 1;; spins++) {
        operation open = read_current();
        if (has_place(open, thread)) return open;
        relax(spins);
        if (spins % SPINS_PER_RANGE) continue;
        if (!sleep_at_ns) sleep_at_ns = now_ns() + AWAKE_NS;
        /* The core of a helper beyond the limit belongs to another process. */
        if (thread < atomic_load_explicit(&thread_limit, memory_order_relaxed) && now_ns() < sleep_at_ns) continue;
        sleep_until_needed(thread);
        sleep_at_ns = 0;
    }
}

static void *help(void *number) {
    int thread = (int)(intptr_t)number;
    for (;;) take_part(await_operation(thread), thread, helper_scratch[thread]);
    return NULL;
}

int dm_run(dm_pool *pool, const dm_isa *isa, const dm_op *ops, int op_count, const dm_step *step) {
    if (op_count > pool->capacity) {
        int *counts = realloc(pool->task_counts, op_count * sizeof(int));
        if (!counts) return -1;
        pool->task_counts = counts;
        pool->capacity = op_count;
    }
    pool->threads = dm_min(pool->most_threads, atomic_load_explicit(&thread_limit, memory_order_relaxed));
    pool->isa = isa;
    pool->ops = ops;
    pool->op_count = op_count;
    pool->step = step;
    ticket total = 0;
    for (int index = 0; index < op_count; index++) total += pool->task_counts[index] = isa->count_tasks(&ops[index], step);

    if (pool->threads == 1) {
        for (int index = 0; index < op_count; index++)
            for (int task = 0, tasks = pool->task_counts[index]; task < tasks; task++)
                run_task(pool, index, task, task + 1 < tasks, 0, pool->scratch);
        return 0;
    }
    pthread_mutex_lock(&run_lock);
    ticket first = atomic_load(&current.end);
    open_next(pool, 0, first);
    wake_helpers(pool->threads);
    operation open;
    for (unsigned spins = 0; (open = read_current()).first < first + total;) {
        if (has_place(open, 0)) take_part(open, 0, pool->scratch);
        else relax(spins++);
    }
    pthread_mutex_unlock(&run_lock);
    return 0;
}

void dm_limit_threads(int threads) { atomic_store(&thread_limit, dm_max(1, threads)); }

/* The child of a fork has no helpers, and no other thread that could finish a run or release a lock. */
static void reset_after_fork(void) {
    pthread_mutex_init(&run_lock, NULL);
    pthread_mutex_init(&sleep_lock, NULL);
    pthread_cond_init(&wake, NULL);
    helper_count = 0;
    first_sleeper = INT_MAX;
    current.first = finished.value = current.end;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, reset_after_fork); }

/* Returns whether the process now has this many helpers. They last as long as the process. */
static int start_helpers(int wanted) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&run_lock);
    for (pthread_t id; helper_count < wanted; helper_count++) {
        int thread = helper_count + 1;
        if (!helper_scratch[thread]) helper_scratch[thread] = aligned_alloc(64, DM_SCRATCH_BYTES);
        if (!helper_scratch[thread] || pthread_create(&id, NULL, help, (void *)(intptr_t)thread)) break;
        pthread_detach(id);
    }
    int enough = helper_count >= wanted;
    pthread_mutex_unlock(&run_lock);
    return enough;
}

dm_pool *dm_new_pool(int threads) {
    dm_pool *pool = calloc(1, sizeof(dm_pool));
    if (!pool) return NULL;
    pool->most_threads = dm_max(1, dm_min(threads, MOST_THREADS));
    pool->scratch = aligned_alloc(64, DM_SCRATCH_BYTES);
    if (pool->scratch && (pool->most_threads == 1 || start_helpers(pool->most_threads - 1))) return pool;
    dm_free_pool(pool);
    return NULL;
}

void dm_free_pool(dm_pool *pool) {
    if (!pool) return;
    free(pool->scratch);
    free(pool->task_counts);
    free(pool);
}
