// y = f(gate) * up, and its gradients. f(gate) is rounded to the dtype before the product, as it is in a
// model that runs the two as separate operations.
#include "cuda/vector.cuh"

namespace fl {
namespace {

struct Activated {
    float value, slope;
};

// Each function is x times a factor that rises from 0 to 1.
template <int FUNCTION>
FL_DEVICE Activated activate(float x) {
    float factor, factor_slope;
    if constexpr (FUNCTION == FL_SILU) {
        factor = sigmoid(x);
        factor_slope = factor * (1 - factor);
    } else if constexpr (FUNCTION == FL_GELU_TANH) {
        // (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3).
        constexpr float LINEAR = 1.5957691216057308f, CUBIC = LINEAR * 0.044715f;
        factor = sigmoid(x * (LINEAR + CUBIC * (x * x)));
        factor_slope = factor * (1 - factor) * (LINEAR + 3 * CUBIC * (x * x));
    } else {
        constexpr float SQRT_HALF = 0.7071067811865476f, PEAK_DENSITY = 0.3989422804014327f;
        factor = 0.5f + 0.5f * erff(x * SQRT_HALF);
        factor_slope = PEAK_DENSITY * fast_exp2(-0.5f * FL_LOG2E * (x * x));
    }
    return {x * factor, factor + x * factor_slope};
}

template <typename T, int N, int FUNCTION, bool BACKWARD>
__global__ void activation_kernel(const fl_activation_problem p) {
    const int64_t index = thread_in_grid() * N;
    const int64_t row = p.rows == 1 ? 0 : index / p.cols, col = index - row * p.cols;
    if (row >= p.rows || col >= p.cols) return;

    // Every load is issued before the first is used.
    const Pack<T, N> stored_gate = pack_at<T, N>(p.gate, row, col);
    Pack<T, N> stored_up{}, stored_dy{};
    if (p.up.data) stored_up = pack_at<T, N>(p.up, row, col);
    if (BACKWARD) stored_dy = pack_at<T, N>(p.dy, row, col);
    const Vec<N> gate = unpack(stored_gate), up = unpack(stored_up), dy = unpack(stored_dy);

    Vec<N> value, dgate;
    UNROLLED (i, N) {
        const Activated f = activate<FUNCTION>(gate[i]);
        value[i] = f.value, dgate[i] = dy[i] * f.slope;
    }
    if (p.up.data) {
        value = rounded<T>(value);
        UNROLLED (i, N) value[i] *= BACKWARD ? dy[i] : up[i], dgate[i] *= up[i];
        if (BACKWARD) store<T>(p.dup, row, col, value);
    }
    if (BACKWARD)
        store<T>(p.dgate, row, col, dgate);
    else
        store<T>(p.y, row, col, value);
}

template <typename T, int N, bool BACKWARD>
auto kernel_for(int function) {
    if (function == FL_SILU) return activation_kernel<T, N, FL_SILU, BACKWARD>;
    if (function == FL_GELU_TANH) return activation_kernel<T, N, FL_GELU_TANH, BACKWARD>;
    return activation_kernel<T, N, FL_GELU_ERF, BACKWARD>;
}

// Runs columns [first, end).
template <int N>
fl_status run(const fl_call *call, fl_activation_problem p, int64_t first, int64_t end) {
    fl_rows *operands[] = {&p.gate, &p.up, &p.y, &p.dy, &p.dgate, &p.dup};
    for (fl_rows *operand : operands) *operand = fl_rows_from(*operand, 0, first);
    p.cols = end - first;
    return with_type(p.gate.dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel =
            p.dy.data ? kernel_for<T, N, true>(p.function) : kernel_for<T, N, false>(p.function);
        return launch(call, kernel, grid_over(p.rows * p.cols / N), p);
    });
}

} // namespace

fl_status activation(const fl_call *call, const fl_activation_problem *p) {
    const int64_t wide_cols =
        all_aligned(p->gate, p->up, p->y, p->dy, p->dgate, p->dup) ? p->cols / WIDE * WIDE : 0;
    FL_TRY(run<WIDE>(call, *p, 0, wide_cols));
    return run<1>(call, *p, wide_cols, p->cols);
}

} // namespace fl
