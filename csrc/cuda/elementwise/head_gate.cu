// Two elementwise steps of a half: a clamp, and the gate after attention. A thread takes one pack, since a
// row or a head is a whole number of those.
#include "cuda/vector.cuh"

namespace fl {
namespace {

template <typename T>
FL_DEVICE float bound_of(fl_rows bound, float otherwise) {
    return rounded<T>(bound.data ? load_any<1>(bound, 0, 0) : Vec<1>{otherwise})[0];
}

template <typename T>
__global__ void clamp_kernel(const fl_clamp_problem p) {
    const int64_t index = thread_in_grid() * WIDE, row = index / p.cols, col = index - row * p.cols;
    follow_previous_kernel();
    if (row >= p.rows) return;
    const float min = bound_of<T>(p.bounds.min, -p.limit), max = bound_of<T>(p.bounds.max, p.limit);
    Vec<WIDE> x = load<T, WIDE>(p.x, row, col);
    if (p.dy.data) {
        const Vec<WIDE> dy = load<T, WIDE>(p.dy, row, col);
        Vec<WIDE> dx = p.accumulate ? load<T, WIDE>(p.out, row, col) : Vec<WIDE>{};
        const unsigned moved = p.moved ? p.moved[index / WIDE] : 0;
        const float share = min == max ? fminf(2 * p.share, 1) : p.share;
        UNROLLED (i, WIDE) {
            const bool is_kept = x[i] >= min && x[i] <= max && share != 0 && !(moved >> i & 1);
            dx[i] += x[i] > min && x[i] < max ? dy[i] : is_kept ? share * dy[i] : 0;
        }
        return store<T>(p.out, row, col, dx);
    }
    if (p.moved) {
        static_assert(WIDE == 8, "a pack's bits are one byte");
        unsigned moved = 0;
        UNROLLED (i, WIDE) moved |= unsigned(x[i] < min || x[i] > max) << i;
        p.moved[index / WIDE] = (uint8_t)moved;
    }
    UNROLLED (i, WIDE) { // fminf would drop a NaN
        x[i] = x[i] >= min || isnan(x[i]) ? x[i] : min;
        x[i] = x[i] <= max || isnan(x[i]) ? x[i] : max;
    }
    store<T>(p.out, row, col, x);
}

template <typename T>
__global__ void head_gate_kernel(const fl_head_gate_problem p) {
    const int64_t cols = p.heads * p.dim, index = thread_in_grid() * WIDE;
    const int64_t row = index / cols, col = index - row * cols;
    follow_previous_kernel();
    if (row >= p.rows) return;
    const int64_t gate_col = col / p.dim * p.gate_head_stride + col % p.dim;
    const Vec<WIDE> x = load<T, WIDE>(p.x, row, col), gate = load<T, WIDE>(p.gate, row, gate_col);
    const Vec<WIDE> dy = p.dy.data ? load<T, WIDE>(p.dy, row, col) : Vec<WIDE>{};
    Vec<WIDE> y, dx, dgate;
    UNROLLED (i, WIDE) {
        const float share = sigmoid(gate[i]);
        y[i] = x[i] * share, dx[i] = dy[i] * share, dgate[i] = dx[i] * x[i] * sigmoid(-gate[i]);
    }
    if (p.y.data) store<T>(p.y, row, col, y);
    if (p.dy.data) store<T>(p.dy, row, col, dx);
    if (p.dy.data && p.dgate.data) store<T>(p.dgate, row, gate_col, dgate);
}

Grid grid_of(int64_t elements) { return {fl_ceil_div(elements / WIDE, 256), dim3(256), 0, EARLY}; }

} // namespace

fl_status clamp(const fl_call *call, const fl_clamp_problem *p) {
    return with_type(p->x.dtype, [&](auto type) {
        return launch(call, clamp_kernel<decltype(type)>, grid_of(p->rows * p->cols), *p);
    });
}

fl_status head_gate(const fl_call *call, const fl_head_gate_problem *p) {
    return with_type(p->x.dtype, [&](auto type) {
        return launch(call, head_gate_kernel<decltype(type)>, grid_of(p->rows * p->heads * p->dim), *p);
    });
}

} // namespace fl
