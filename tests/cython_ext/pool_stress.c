/* Runs random programs of counting tasks from several callers at once, and aborts if the pool breaks a promise. */
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "pool.h"

enum { RUNS = 120, MOST_OPS = 12, MOST_TASKS = 150 };

typedef struct {
    dm_step step; /* first, so that a task finds the rest */
    dm_op ops[MOST_OPS];
    int runs[MOST_OPS][MOST_TASKS]; /* not atomic, so that ThreadSanitizer checks the order between operations */
    pthread_t caller;
} program;

static atomic_int helped;

static int count_tasks(const dm_op *op, const dm_step *step) { return op->group; }

static void assert_ran_once(const program *own, int index) {
    for (int task = 0; task < own->ops[index].group; task++) assert(own->runs[index][task] == 1);
}

static void run_task(const dm_op *op, const dm_step *step, int task, const dm_streams *upcoming, void *scratch) {
    program *own = (program *)step;
    int index = (int)(op - own->ops);
    if (index) assert_ran_once(own, index - 1);
    *(volatile int *)scratch = task;
    if (task % 64 == 63) nanosleep(&(struct timespec){0, 1000}, NULL); /* lets other threads in, even on one core */
    assert(*(volatile int *)scratch == task);
    own->runs[index][task]++;
    if (!pthread_equal(pthread_self(), own->caller)) atomic_fetch_add_explicit(&helped, 1, memory_order_relaxed);
}

static void *call(void *argument) {
    static const dm_isa isa = {.name = "counting", .lanes = 4, .count_tasks = count_tasks, .run_task = run_task};
    unsigned threads = (unsigned)(intptr_t)argument, seed = threads;
    dm_pool *pool = dm_new_pool(threads);
    for (int run = 0; run < RUNS; run++) {
        program *own = calloc(1, sizeof(program));
        own->caller = pthread_self();
        int count = rand_r(&seed) % (MOST_OPS + 1);
        for (int index = 0; index < count; index++) own->ops[index].group = rand_r(&seed) % (index % 2 ? 4 : MOST_TASKS);
        if (run >= RUNS / 2) dm_limit_threads(1 + rand_r(&seed) % 8); /* also while other callers run */
        assert(dm_run(pool, &isa, own->ops, count, &own->step) == 0);
        for (int index = 0; index < count; index++) assert_ran_once(own, index);
        free(own);
        if (run % 30 == 0) nanosleep(&(struct timespec){0, 5000000}, NULL); /* long enough for helpers to sleep */
    }
    dm_free_pool(pool);
    return NULL;
}

int main(int count, char **thread_counts) {
    pthread_t callers[count];
    for (int k = 1; k < count; k++) pthread_create(&callers[k], NULL, call, (void *)(intptr_t)atoi(thread_counts[k]));
    for (int k = 1; k < count; k++) pthread_join(callers[k], NULL);
    printf("%d\n", helped);
    return 0;
}
