/* Two elementwise steps round attention: the clamp before it, and the gate after it. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

static void clamp_elements(const void *job, int64_t begin, int64_t end) {
    const fl_clamp_problem p = *(const fl_clamp_problem *)job;
    const vec limit = rounded(splat(p.limit), p.x.dtype);
    FOR_ROW_PARTS (row, first, last, begin, end, p.cols) {
        const fl_rows x = fl_rows_from(p.x, row, 0), dx = fl_rows_from(p.dx, row, 0);
        FOR_LANES (i, n, first, last) {
            const vec value = load(x, i, n);
            if (dx.data)
                store(dx, i, n, choose(magnitude(value) < limit, load(dx, i, n), splat(0)));
            else
                store(x, i, n, choose(value > limit, limit, choose(value < -limit, -limit, value)));
        }
    }
}

fl_status PER_ISA(clamp)(const fl_call *call, const fl_clamp_problem *p) {
    fl_parallel_ranges(call, p->rows * p->cols, 1, clamp_elements, p);
    return FL_OK;
}

static void gate_heads(const void *job, int64_t begin, int64_t end) {
    const fl_head_gate_problem p = *(const fl_head_gate_problem *)job;
    for (int64_t index = begin; index < end; index++) {
        const int64_t row = index / p.heads, col = index % p.heads * p.dim;
        const int64_t gate_col = index % p.heads * p.gate_head_stride;
        const fl_rows x = fl_rows_from(p.x, row, col), y = fl_rows_from(p.y, row, col);
        const fl_rows dy = fl_rows_from(p.dy, row, col), dgate = fl_rows_from(p.dgate, row, gate_col);
        FOR_LANES (i, n, 0, p.dim) {
            const curve share = logistic(load(fl_rows_from(p.gate, row, gate_col), i, n));
            const vec value = load(x, i, n);
            if (y.data) store(y, i, n, value * share.value);
            if (!dy.data) continue;
            const vec upstream = load(dy, i, n);
            store(dy, i, n, upstream * share.value);
            if (dgate.data) store(dgate, i, n, upstream * value * share.slope);
        }
    }
}

fl_status PER_ISA(head_gate)(const fl_call *call, const fl_head_gate_problem *p) {
    fl_parallel_ranges(call, p->rows * p->heads, p->dim, gate_heads, p);
    return FL_OK;
}
