/* Parallel loops on the OpenMP runtime that the process has already loaded, if it has one.
 *
 * Torch's OpenMP threads spin between its operations, so a second pool would fight them for the cores.
 * Without such a runtime, and after a fork, which its pool does not survive, each loop starts its own
 * threads. */
#define _GNU_SOURCE /* RTLD_DEFAULT */
#include "cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

/* About 10 us of streaming: several times what it costs to reach a spinning thread. */
#define ELEMENTS_PER_WORKER 16384

typedef void openmp_parallel_fn(void (*body)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
    fl_task_fn *run;
    const void *job;
    int64_t count;
    int workers;
    atomic_int next_worker;
    _Atomic int64_t next_task;
} task_queue;

typedef struct {
    fl_range_fn *run;
    const void *job;
    int64_t count, length;
} range_job;

static bool forked;

static void note_fork(void) { forked = true; }

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

/* A miss is not remembered: torch may be imported later. */
static openmp_parallel_fn *find_openmp(void) {
    static _Atomic(openmp_parallel_fn *) found;
    if (forked) return NULL;
    if (!found) found = (openmp_parallel_fn *)dlsym(RTLD_DEFAULT, "GOMP_parallel");
    return found;
}

static void drain(task_queue *queue, int worker) {
    for (int64_t task; (task = queue->next_task++) < queue->count;) queue->run(queue->job, task, worker);
}

static void drain_in_team(void *data) {
    task_queue *queue = data;
    const int worker = queue->next_worker++;
    if (worker < queue->workers) drain(queue, worker);
}

/* Each thread starts the next. If one cannot, those already running do all of the work. */
static void *drain_on_new_threads(void *data) {
    task_queue *queue = data;
    const int worker = queue->next_worker++;
    pthread_t next;
    const bool started = worker + 1 < queue->workers && queue->next_task < queue->count &&
                         pthread_create(&next, NULL, drain_on_new_threads, queue) == 0;
    drain(queue, worker);
    if (started) pthread_join(next, NULL);
    return NULL;
}

int fl_worker_count(const fl_call *call, int64_t items, double elements) {
    const int64_t most = fl_min(call->context->threads, items);
    const double worthwhile = elements / ELEMENTS_PER_WORKER;
    return (int)fl_max(1, worthwhile < most ? (int64_t)worthwhile : most);
}

void fl_parallel_tasks(const fl_call *call, int workers, int64_t count, fl_task_fn *run, const void *job) {
    task_queue queue = {.run = run, .job = job, .count = count, .workers = (int)fl_min(workers, count)};
    if (queue.workers <= 1) {
        drain(&queue, 0);
        return;
    }
    /* The team is always the full one, because libgomp ends the threads that a smaller team leaves out. */
    openmp_parallel_fn *parallel = find_openmp();
    if (parallel)
        parallel(drain_in_team, &queue, call->context->threads, 0);
    else
        drain_on_new_threads(&queue);
}

static void run_range(const void *job, int64_t task, int worker) {
    (void)worker;
    const range_job *ranges = job;
    ranges->run(ranges->job, task * ranges->length, fl_min(ranges->count, (task + 1) * ranges->length));
}

void fl_parallel_ranges(const fl_call *call, int64_t count, int64_t item_elements, fl_range_fn *run,
                        const void *job) {
    if (count == 0) return;
    const int workers = fl_worker_count(call, count, (double)count * item_elements);
    const range_job ranges = {run, job, count, fl_ceil_div(count, workers)};
    fl_parallel_tasks(call, workers, fl_ceil_div(count, ranges.length), run_range, &ranges);
}
