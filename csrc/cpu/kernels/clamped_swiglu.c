/* SwiGLU with clamped inputs, rounded once. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

#define ALTERNATE(i, odd) (2 * i + odd)
#define ZIPPED(i, upper) (i / 2 + upper * LANES / 2 + i % 2 * LANES)

typedef struct {
    vec gate, up;
} pair;

/* The operands of outputs [i, i + n). */
FL_INLINE pair load_pair(const fl_clamped_swiglu_problem *p, fl_rows x, int64_t i, int n) {
    if (!p->interleaved) return (pair){stream_in(x, i, n), stream_in(x, p->cols + i, n)};
    const vec low = stream_in(x, 2 * i, fl_min(2 * n, LANES));
    const vec high = 2 * n > LANES ? stream_in(x, 2 * i + LANES, 2 * n - LANES) : splat(0);
    return (pair){SHUFFLE(low, high, ALTERNATE, 0), SHUFFLE(low, high, ALTERNATE, 1)};
}

FL_INLINE void store_pair(const fl_clamped_swiglu_problem *p, fl_rows dx, int64_t i, int n, pair d) {
    if (!p->interleaved) {
        stream_out(dx, i, n, d.gate);
        stream_out(dx, p->cols + i, n, d.up);
        return;
    }
    stream_out(dx, 2 * i, fl_min(2 * n, LANES), SHUFFLE(d.gate, d.up, ZIPPED, 0));
    if (2 * n > LANES) stream_out(dx, 2 * i + LANES, 2 * n - LANES, SHUFFLE(d.gate, d.up, ZIPPED, 1));
}

FL_INLINE void apply(const fl_clamped_swiglu_problem p, int64_t row, fl_dtype dtype) {
    const fl_rows x = row_of(p.x, row, dtype), y = row_of(p.y, row, dtype);
    const fl_rows dy = row_of(p.dy, row, dtype), dx = row_of(p.dx, row, dtype);
    const vec limit = splat(p.limit);
    FOR_LANES (i, n, 0, p.cols) {
        const pair in = load_pair(&p, x, i, n);
        const vec gate = -larger(-limit, -in.gate);
        const vec up = p.up_offset - larger(-limit, -larger(-limit, in.up));
        const curve w = logistic(p.sharpness * gate);
        if (!dy.data) {
            stream_out(y, i, n, gate * w.value * up);
            continue;
        }
        const vec upstream = stream_in(dy, i, n);
        const vec dgate = upstream * up * (w.value + p.sharpness * gate * w.slope);
        store_pair(&p, dx, i, n,
                   (pair){choose(in.gate > p.gradient_limit, splat(0), dgate),
                          choose(magnitude(in.up) > p.gradient_limit, splat(0), upstream * gate * w.value)});
    }
}

static void apply_rows(const void *job, int64_t begin, int64_t end) {
    const fl_clamped_swiglu_problem *p = job;
    for (int64_t row = begin; row < end; row++) WITH_DTYPE(p->x.dtype, apply, *p, row);
}

fl_status PER_ISA(clamped_swiglu)(const fl_call *call, const fl_clamped_swiglu_problem *p) {
    fl_parallel_ranges(call, p->rows, p->cols, apply_rows, p);
    return FL_OK;
}
