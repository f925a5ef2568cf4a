/* Parallel loops. The calling thread takes part, and a loop returns when all of its work is done. */
#ifndef FUSEDLM_CPU_THREADS_H
#define FUSEDLM_CPU_THREADS_H

#include "ops/backend.h"

/* No two tasks run at once with the same `worker`, so it can index scratch memory. */
typedef void fl_task_fn(const void *job, int64_t task, int worker);
typedef void fl_range_fn(const void *job, int64_t begin, int64_t end);

/* How many threads are worth waking for `items` items that take as long as streaming `elements` floats. */
int fl_worker_count(const fl_call *call, int64_t items, double elements);

/* Hands out tasks [0, count), in order, to whichever of `workers` threads is free. */
void fl_parallel_tasks(const fl_call *call, int workers, int64_t count, fl_task_fn *run, const void *job);

/* Cuts items [0, count), which all cost the same, into one range for each thread worth waking. */
void fl_parallel_ranges(const fl_call *call, int64_t count, int64_t item_elements, fl_range_fn *run,
                        const void *job);

#endif
