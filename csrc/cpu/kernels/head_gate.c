/* Two elementwise steps of a half: a clamp, and the gate after attention. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

static vec bound_of(fl_rows bound, float otherwise, fl_dtype dtype) {
    return rounded(splat(bound.data ? load(bound, 0, 1)[0] : otherwise), dtype);
}

static void clamp_elements(const void *job, int64_t begin, int64_t end) {
    const fl_clamp_problem p = *(const fl_clamp_problem *)job;
    const vec min = bound_of(p.bounds.min, -p.limit, p.x.dtype),
              max = bound_of(p.bounds.max, p.limit, p.x.dtype);
    FOR_ROW_PARTS (row, first, last, begin, end, p.cols) {
        const fl_rows x = fl_rows_from(p.x, row, 0), dy = fl_rows_from(p.dy, row, 0);
        const fl_rows out = fl_rows_from(p.out, row, 0);
        FOR_LANES (i, n, first, last) {
            vec value = load(x, i, n);
            if (dy.data) {
                value = choose((value > min) & (value < max), load(dy, i, n), splat(0));
                if (p.accumulate) value += load(out, i, n);
            } else { /* NaN comes through, from x or from a bound */
                value = choose((value >= min) | (value != value), value, min);
                value = choose((value <= max) | (value != value), value, max);
            }
            store(out, i, n, value);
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
