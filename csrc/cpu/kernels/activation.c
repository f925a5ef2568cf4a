/* SiLU, the GELUs and the ReLUs, gated or plain. Each is f(x) = x w(x) for some weight w, so
 * f'(x) = w + x w'. As in unfused code, f(gate) is rounded to the dtype before it multiplies anything. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

FL_INLINE void apply(const fl_activation_problem *p, int64_t row, int64_t begin, int64_t end, int function,
                     fl_dtype dtype) {
    const fl_rows gate = row_of(p->gate, row, dtype), up = row_of(p->up, row, dtype);
    const fl_rows y = row_of(p->y, row, dtype);
    if (!p->dy.data) {
        FOR_LANES (i, n, begin, end) {
            const vec x = stream_in(gate, i, n), f = x * weight_of(x, function).value;
            stream_out(y, i, n, up.data ? rounded(f, dtype) * stream_in(up, i, n) : f);
        }
        return;
    }
    const fl_rows dy = row_of(p->dy, row, dtype);
    const fl_rows dgate = row_of(p->dgate, row, dtype), dup = row_of(p->dup, row, dtype);
    FOR_LANES (i, n, begin, end) {
        const vec x = stream_in(gate, i, n), upstream = stream_in(dy, i, n);
        const vec factor = up.data ? stream_in(up, i, n) : splat(1);
        const curve w = weight_of(x, function);
        const vec f = rounded(x * w.value, dtype);
        stream_out(dgate, i, n, upstream * factor * (w.value + x * w.slope));
        if (up.data) stream_out(dup, i, n, upstream * f);
        if (y.data) stream_out(y, i, n, f * factor);
    }
}

static void apply_range(const void *job, int64_t begin, int64_t end) {
    const fl_activation_problem *p = job;
    FOR_ROW_PARTS (row, first, last, begin, end, p->cols) {
        switch (p->function) {
        case FL_SILU: WITH_DTYPE(p->gate.dtype, apply, p, row, first, last, FL_SILU); break;
        case FL_GELU_TANH: WITH_DTYPE(p->gate.dtype, apply, p, row, first, last, FL_GELU_TANH); break;
        case FL_GELU_ERF: WITH_DTYPE(p->gate.dtype, apply, p, row, first, last, FL_GELU_ERF); break;
        default: WITH_DTYPE(p->gate.dtype, apply, p, row, first, last, p->function);
        }
    }
}

fl_status PER_ISA(activation)(const fl_call *call, const fl_activation_problem *p) {
    fl_parallel_ranges(call, p->rows * p->cols, 1, apply_range, p);
    return FL_OK;
}
