// The gate between an expert's two GEMMs, as the first one's epilogue and in the backward pass. It rounds as
// activation.cu and clamped_swiglu.cu do.
#pragma once

#include "cuda/elementwise/activation.cuh"
#include "cuda/elementwise/clamped_swiglu.cuh"

namespace fl {

// What makes N results: gate and up. If they are interleaved, these are 2 N adjacent columns instead.
template <int N>
struct GateInputs {
    Vec<N> sides[2];

    FL_DEVICE float &at(int column) { return sides[column / N][column % N]; }
};

// Where a side starts among 2 * `results` columns, given the first of its results.
template <int N, typename Formula>
FL_DEVICE int side_col(Formula, int side, int result, int results) {
    return Formula::INTERLEAVED ? 2 * result + side * N : result + side * results;
}

// Each formula returns the results, and replaces x with its gradient.

template <typename T, int FUNCTION>
struct PlainFormula {
    static constexpr bool INTERLEAVED = false;

    template <int N>
    FL_DEVICE Vec<N> operator()(GateInputs<N> &x, Vec<N> dy = {}) const {
        auto &[gate, up] = x.sides;
        const GatedActivation<N> own = gated_activation<T, FUNCTION>(gate, up, dy, true);
        gate = own.dgate, up = own.dup;
        return own.y;
    }
};

template <bool INTERLEAVED_>
struct ClampedFormula {
    static constexpr bool INTERLEAVED = INTERLEAVED_;
    const fl_glu &clamps;

    template <int N>
    FL_DEVICE Vec<N> operator()(GateInputs<N> &x, Vec<N> dy = {}) const {
        Vec<N> y;
        UNROLLED (i, N) {
            float &gate = x.at(INTERLEAVED ? 2 * i : i), &up = x.at(INTERLEAVED ? 2 * i + 1 : N + i);
            const Gated own = clamped_swiglu_of(clamps, gate, up, dy[i]);
            y[i] = own.y, gate = own.dgate, up = own.dup;
        }
        return y;
    }
};

// Calls `body` with the gate's formula. So one kernel serves every gate, for a single uniform branch.
template <typename T, typename Body>
FL_DEVICE void with_formula(const fl_glu &g, Body body) {
    if (g.clamps) return g.interleaved ? body(ClampedFormula<true>{g}) : body(ClampedFormula<false>{g});
    if (g.function == FL_SILU) return body(PlainFormula<T, FL_SILU>{});
    if (g.function == FL_GELU_TANH) return body(PlainFormula<T, FL_GELU_TANH>{});
    if (g.function == FL_GELU_ERF) return body(PlainFormula<T, FL_GELU_ERF>{});
    g.function == FL_RELU ? body(PlainFormula<T, FL_RELU>{}) : body(PlainFormula<T, FL_RELU_SQUARED>{});
}

} // namespace fl
