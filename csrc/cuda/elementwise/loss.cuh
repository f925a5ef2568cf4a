// The arithmetic of cross-entropy, for the row kernel and for a GEMM's epilogue.
//
// The entropy, the argmax and class weights cost registers and work for each element, so kernels are built
// for each set of them that is used: a plain loss pays for none.
#pragma once

#include <float.h>
#include <limits.h>

#include "cuda/vector.cuh"
#include "ops/loss_row.h"

namespace fl {

// Stands for the log of a probability of zero, so that their product is zero.
constexpr float LOG2_FLOOR = -200;

enum Extras { NO_EXTRAS = 0, ENTROPY = 1, ARGMAX = 2, CLASS_WEIGHTS = 4, ALL_EXTRAS = 7 };

FL_DEVICE bool is_live(const fl_loss_problem &p, int64_t label) {
    return label != p.options.ignore_index && label >= 0 && label < p.vocab;
}

// Of a row that is not live. Its gradient is zero even if its label is bad, since the optimizer may take a
// step before the host hears of that.
FL_DEVICE void fill_results(const fl_loss_problem &p, int64_t row, int64_t label, Fault *fault) {
    const float value = label == p.options.ignore_index ? 0 : NAN;
    fl_store_row(&p, row, value, {value, value, value, value, value, 0}, -1);
    if (label != p.options.ignore_index) report_fault(fault, Fault::LABEL, label, p.vocab);
}

// The scale and the softcap, for logits of type T.
template <typename T, int N>
FL_DEVICE Vec<N> transformed(const fl_loss_problem &p, Vec<N> z) {
    const float cap = p.options.softcap, scale = p.options.logit_scale;
    if (cap > 0) {
        const float inner = __fdividef(scale, cap);
        // The short form is off by 1e-7 cap, which only float32 logits would notice.
        UNROLLED (i, N)
            z[i] = cap * (sizeof(T) == 4 ? tanhf(z[i] * inner) : 2 * sigmoid(2 * inner * z[i]) - 1);
    } else if (scale != 1) {
        UNROLLED (i, N) z[i] *= scale;
    }
    return z;
}

// z: the logits with their bias, scale and softcap.
template <typename T, int N>
FL_DEVICE Vec<N> scores(const fl_loss_problem &p, int col, Pack<T, N> logits) {
    Vec<N> z = unpack(logits);
    if (p.bias.data) {
        const Vec<N> bias = load<T, N>(p.bias, 0, col);
        UNROLLED (i, N) z[i] += bias[i];
    }
    return transformed<T>(p, z);
}

// Multiplies a gradient of z by the softcap's slope there.
template <int N>
FL_DEVICE Vec<N> through_softcap(const fl_loss_problem &p, Vec<N> z, Vec<N> d) {
    if (p.options.softcap > 0) {
        const float inverse = __fdividef(1, p.options.softcap);
        UNROLLED (i, N) d[i] *= 1 - (z[i] * inverse) * (z[i] * inverse);
    }
    return d;
}

template <int EXTRAS>
FL_DEVICE float class_weight(const fl_loss_problem &p, int col) {
    return EXTRAS & CLASS_WEIGHTS ? fl_class_weight(&p, p.first_col + col) : 1;
}

// Reductions carry floats, so a column travels as the bits of one.
struct FirstCol {
    FL_DEVICE float operator()(float a, float b) const {
        return __int_as_float(min(__float_as_int(a), __float_as_int(b)));
    }
};

// Running sums over a row, in which e = exp(z - largest). The maximum starts finite, so that logits of -inf
// add zero rather than NaN.
template <int EXTRAS>
struct Tally {
    float largest = -FLT_MAX;
    float exps = 0, moment = 0;    // of e, and of e log2(e)
    float weights = 0, scores = 0; // of the class weights, and of z times them
    int argmax = INT_MAX;

    FL_DEVICE void raise_to(float value) {
        const float gap = (largest - value) * FL_LOG2E, factor = fast_exp2(gap);
        if (EXTRAS & ENTROPY) moment = factor * (moment + fmaxf(gap, LOG2_FLOOR) * exps);
        if (EXTRAS & ARGMAX && value > largest) argmax = INT_MAX;
        exps *= factor, largest = value;
    }

    // Returns e.
    template <int N>
    FL_DEVICE Vec<N> add_below_largest(int col, Vec<N> z) {
        Vec<N> e;
        UNROLLED (i, N) {
            const float log2_e = (z[i] - largest) * FL_LOG2E;
            exps += e[i] = fast_exp2(log2_e);
            if (EXTRAS & ENTROPY) moment += e[i] * fmaxf(log2_e, LOG2_FLOOR);
            if (EXTRAS & ARGMAX && z[i] == largest) argmax = min(argmax, col + i);
        }
        return e;
    }

    template <int N>
    FL_DEVICE void add(const fl_loss_problem &p, int col, Vec<N> z) {
        float value = largest;
        UNROLLED (i, N) value = fmaxf(value, z[i]);
        raise_to(value);
        add_below_largest(col, z);
        if (p.options.label_smoothing > 0)
            UNROLLED (i, N) {
                const float weight = class_weight<EXTRAS>(p, col + i);
                weights += weight, scores += weight * z[i];
            }
    }

    // Adds the tally of other columns, made without label smoothing.
    FL_DEVICE void merge(Tally other) {
        const float value = fmaxf(largest, other.largest);
        raise_to(value), other.raise_to(value);
        exps += other.exps, moment += other.moment, argmax = min(argmax, other.argmax);
    }

    // Gives every thread the tally of the whole row.
    FL_DEVICE void combine(const fl_loss_problem &p) {
        raise_to(reduce_row(Vec<1>{largest}, Max{})[0]);
        const Vec<2> sums = reduce_row(Vec<2>{exps, scores});
        exps = sums[0], scores = sums[1];
        if (EXTRAS & ENTROPY) moment = reduce_row(Vec<1>{moment})[0];
        if (EXTRAS & ARGMAX)
            argmax = __float_as_int(reduce_row(Vec<1>{__int_as_float(argmax)}, FirstCol{})[0]);
        weights = EXTRAS & CLASS_WEIGHTS ? reduce_row(Vec<1>{weights})[0] : p.vocab;
    }

    // Stores the results of a combined tally, given the target's z.
    FL_DEVICE fl_row_stats finish(const fl_loss_problem &p, int64_t row, int64_t label, float target,
                                  float factor) const {
        const fl_loss_options &o = p.options;
        const float log_sum = logf(exps), logsumexp = largest + log_sum;
        const float surprise = largest - target + log_sum;
        const float of_label = (1 - o.label_smoothing) * class_weight<EXTRAS>(p, (int)label);
        const float mean_weight = weights / p.vocab;
        const fl_row_stats stats = {
            .largest = largest,
            .log_sum = log_sum,
            .log_prob = -surprise,
            .entropy = EXTRAS & ENTROPY ? log_sum - FL_LN2 * moment / exps : 0,
            .mass = of_label + o.label_smoothing * mean_weight,
            .factor = factor,
        };
        if (threadIdx.x > 0) return stats;

        float loss = of_label * surprise;
        if (o.label_smoothing > 0) loss += o.label_smoothing * (logsumexp * mean_weight - scores / p.vocab);
        if (o.z_loss > 0) loss += o.z_loss * logsumexp * logsumexp;
        if (o.token_scaling) loss *= expf(-surprise);
        fl_store_row(&p, row, loss, stats, argmax < p.vocab ? argmax : 0); // a row of NaN has no largest
        return stats;
    }
};

// The gradient of one row.
template <int EXTRAS>
struct Gradient {
    fl_slope slope;
    float largest, log2_sum;
    int target_col; // may lie outside these columns

    FL_DEVICE Gradient(const fl_loss_problem &p, int64_t row, int64_t label, fl_row_stats stats)
        : slope(fl_slope_of(&p, row, label, stats)), largest(stats.largest),
          log2_sum(stats.log_sum * FL_LOG2E), target_col((int)(label - p.first_col)) {}

    template <int N>
    FL_DEVICE Vec<N> at(const fl_loss_problem &p, int col, Vec<N> z) const {
        Vec<N> d;
        UNROLLED (i, N) {
            const float log2_s = (z[i] - largest) * FL_LOG2E - log2_sum;
            float factor = slope.of_softmax;
            if (EXTRAS & ENTROPY) factor += slope.of_log * FL_LN2 * fmaxf(log2_s, LOG2_FLOOR);
            d[i] = factor * fast_exp2(log2_s) - slope.of_all * class_weight<EXTRAS>(p, col + i);
        }
        if ((unsigned)(target_col - col) < N)
            UNROLLED (i, N) d[i] -= col + i == target_col ? slope.of_target : 0;
        return through_softcap(p, z, d);
    }
};

template <typename T, int N>
FL_DEVICE Vec<N> zeros_like(Pack<T, N>) {
    return {};
}

} // namespace fl
