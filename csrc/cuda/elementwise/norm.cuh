// A norm's weight and bias, for any kernel that makes its output.
#pragma once

#include "cuda/vector.cuh"

namespace fl {

// What the normalised row is multiplied by.
template <int N>
FL_DEVICE Vec<N> gain_of(fl_rows weight, Vec<N> values, float offset) {
    UNROLLED (i, N) values[i] += weight.data ? offset : 1;
    return values;
}

template <int N>
FL_DEVICE Vec<N> load_gain(fl_rows weight, float offset, int64_t col) {
    return gain_of(weight, weight.data ? load_any<N>(weight, 0, col) : Vec<N>{}, offset);
}

// The output before any bias, from the normalised row of a T.
template <typename T, int N>
FL_DEVICE Vec<N> times_gain(Vec<N> n, Vec<N> gain, bool cast_before_weight) {
    if (cast_before_weight) n = rounded<T>(n);
    UNROLLED (i, N) n[i] *= gain[i];
    return n;
}

// The output. `p` is the problem of either pass.
template <typename T, int N, typename Problem>
FL_DEVICE Vec<N> affine(const Problem &p, int64_t col, Vec<N> n, Vec<N> gain) {
    n = times_gain<T>(n, gain, p.cast_before_weight);
    if (p.bias.data) {
        const Vec<N> bias = load_any<N>(p.bias, 0, col);
        UNROLLED (i, N) n[i] += bias[i];
    }
    return n;
}

} // namespace fl
