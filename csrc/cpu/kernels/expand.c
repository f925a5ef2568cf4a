/* Writes a packed weight as floats. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/packed.h"

FL_INLINE void expand_rows(const fl_expand_problem *p, int64_t begin, int64_t end, fl_dtype dtype) {
    const fl_packed w = p->weight;
    for (int64_t row = begin; row < end; row++) {
        const fl_rows out = row_of(p->out, row, dtype);
        FOR_LANES (i, n, 0, w.cols) stream_out(out, i, n, load_packed(&w, row, i, n));
    }
}

static void expand_range(const void *job, int64_t begin, int64_t end) {
    const fl_expand_problem *p = job;
    WITH_DTYPE(p->out.dtype, expand_rows, p, begin, end);
}

fl_status PER_ISA(expand)(const fl_call *call, const fl_expand_problem *p) {
    fl_parallel_ranges(call, p->rows, p->weight.cols, expand_range, p);
    return FL_OK;
}
