// Cross-entropy, a block for each row. One pass finds the row's logsumexp and a second writes its gradient,
// which may replace the logits. When both run, the first keeps as much of the row as fits in shared memory.
//
// The entropy, the argmax and class weights cost registers and work for each element, so the kernel is built
// for each set of them that is used: a plain loss pays for none.
#include <float.h>
#include <limits.h>

#include "cuda/vector.cuh"
#include "ops/loss_row.h"

namespace fl {
namespace {

constexpr int MAX_THREADS = 1024;
constexpr int IN_FLIGHT_BYTES = 64; // that a thread loads before it uses any
// Stands for the log of a probability of zero, so that their product is zero.
constexpr float LOG2_FLOOR = -200;

enum Extras { NO_EXTRAS = 0, ENTROPY = 1, ARGMAX = 2, CLASS_WEIGHTS = 4, ALL_EXTRAS = 7 };

// A row as whole aligned packs, and the loose elements before and after them.
template <typename T>
struct Row {
    const fl_loss_problem &p;
    int64_t index;
    int lead, packs;

    FL_DEVICE Row(const fl_loss_problem &p, int64_t index) : p(p), index(index) {
        lead = (int)fl_min(-(uintptr_t)&pack_at<T, 1>(p.logits, index, 0) % 16 / sizeof(T), p.cols);
        const auto agrees = [&](fl_rows x, int64_t row) {
            return !x.data || (uintptr_t)&pack_at<T, 1>(x, row, lead) % 16 == 0;
        };
        packs = agrees(p.dlogits, index) && agrees(p.bias, 0) ? ((int)p.cols - lead) / WIDE : 0;
    }

    // Calls visit(pack index, col, logits) on the packs that fetch(pack index, col) returns, then on the
    // loose elements, with an index of -1. Every call gives a thread the same share of the row.
    template <typename Fetch, typename Visit>
    FL_DEVICE void for_each(Fetch fetch, Visit visit) const {
        constexpr int BATCH = IN_FLIGHT_BYTES / sizeof(Pack<T, WIDE>);
        for (int first = threadIdx.x; first < packs; first += BATCH * blockDim.x) {
            Pack<T, WIDE> batch[BATCH] = {};
            UNROLLED (j, BATCH)
                if (const int i = first + j * blockDim.x; i < packs) batch[j] = fetch(i, lead + i * WIDE);
            UNROLLED (j, BATCH)
                if (const int i = first + j * blockDim.x; i < packs) visit(i, lead + i * WIDE, batch[j]);
        }
        for (int i = threadIdx.x; i < p.cols - packs * WIDE; i += blockDim.x) {
            const int col = i < lead ? i : i + packs * WIDE;
            visit(-1, col, pack_at<T, 1>(p.logits, index, col));
        }
    }
};

// z: the logits with their bias, scale and softcap.
template <typename T, int N>
FL_DEVICE Vec<N> scores(const fl_loss_problem &p, int col, Pack<T, N> logits) {
    Vec<N> z = unpack(logits);
    if (p.bias.data) {
        const Vec<N> bias = load<T, N>(p.bias, 0, col);
        UNROLLED (i, N) z[i] += bias[i];
    }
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

    template <int N>
    FL_DEVICE void add(const fl_loss_problem &p, int col, Vec<N> z) {
        float value = largest;
        UNROLLED (i, N) value = fmaxf(value, z[i]);
        raise_to(value);
        UNROLLED (i, N) {
            const float log2_e = (z[i] - largest) * FL_LOG2E, e = fast_exp2(log2_e);
            exps += e;
            if (EXTRAS & ENTROPY) moment += e * fmaxf(log2_e, LOG2_FLOOR);
            if (EXTRAS & ARGMAX && z[i] == largest) argmax = min(argmax, col + i);
        }
        if (p.options.label_smoothing > 0)
            UNROLLED (i, N) {
                const float weight = class_weight<EXTRAS>(p, col + i);
                weights += weight, scores += weight * z[i];
            }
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
    FL_DEVICE fl_row_stats finish(const fl_loss_problem &p, int64_t row, int64_t label, float target) const {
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
        if (p.options.softcap > 0) {
            const float inverse = __fdividef(1, p.options.softcap);
            UNROLLED (i, N) d[i] *= 1 - (z[i] * inverse) * (z[i] * inverse);
        }
        return d;
    }
};

template <typename T, int N>
FL_DEVICE Vec<N> filled(Pack<T, N>, float value) {
    Vec<N> x;
    UNROLLED (i, N) x[i] = value;
    return x;
}

template <typename T, int EXTRAS>
__global__ void __launch_bounds__(MAX_THREADS)
    loss_kernel(const __grid_constant__ fl_loss_problem p, const int kept_packs, Fault *fault) {
    extern __shared__ uint4 shared[];
    Pack<T, WIDE> *kept = reinterpret_cast<Pack<T, WIDE> *>(shared);
    const Row<T> row(p, blockIdx.x);
    const int64_t label = fl_index_at(p.target, row.index);

    if (const bool ignored = label == p.options.ignore_index; ignored || label < 0 || label >= p.vocab) {
        const float value = ignored ? 0 : NAN;
        if (p.loss && threadIdx.x == 0) {
            fl_store_row(&p, row.index, value, {value, value, value, value, value}, -1);
            if (!ignored) report_fault(fault, Fault::LABEL, label, p.vocab);
        }
        if (p.dlogits.data)
            row.for_each(
                [](int, int) { return Pack<T, WIDE>{}; },
                [&](int, int col, auto like) { store<T>(p.dlogits, row.index, col, filled(like, value)); });
        return;
    }

    const auto from_memory = [&](int, int col) { return pack_at<T, WIDE>(p.logits, row.index, col); };
    fl_row_stats stats;
    if (p.loss) {
        // Read before the reductions below, after which other threads overwrite it.
        const float target = scores(p, (int)label, pack_at<T, 1>(p.logits, row.index, label))[0];
        Tally<EXTRAS> tally;
        row.for_each(from_memory, [&](int i, int col, auto logits) {
            if constexpr (sizeof logits > sizeof(T))
                if (i < kept_packs) kept[i] = logits;
            tally.add(p, col, scores(p, col, logits));
        });
        tally.combine(p);
        stats = tally.finish(p, row.index, label, target);
    } else {
        stats = p.stats[row.index];
    }
    if (!p.dlogits.data) return;

    const Gradient<EXTRAS> gradient = {fl_slope_of(&p, row.index, label, stats), stats.largest,
                                       stats.log_sum * FL_LOG2E, (int)(label - p.first_col)};
    row.for_each([&](int i, int col) { return i < kept_packs ? kept[i] : from_memory(i, col); },
                 [&](int, int col, auto logits) {
                     store<T>(p.dlogits, row.index, col, gradient.at(p, col, scores(p, col, logits)));
                 });
}

template <typename T>
auto loss_kernel_for(const fl_loss_problem &p) {
    if (p.class_weight.data) return loss_kernel<T, ALL_EXTRAS>;
    if (p.argmax) return loss_kernel<T, ENTROPY | ARGMAX>;
    return p.entropy || p.dentropy ? loss_kernel<T, ENTROPY> : loss_kernel<T, NO_EXTRAS>;
}

__global__ void __launch_bounds__(MAX_THREADS) loss_total_kernel(const fl_loss_total_problem p) {
    const bool mean = p.options.reduction == FL_REDUCE_MEAN;
    Vec<2> sums{};
    for (int64_t i = threadIdx.x; i < p.count; i += MAX_THREADS) sums[0] += p.values[i];
    for (int64_t i = threadIdx.x; mean && i < p.rows; i += MAX_THREADS)
        sums[1] += fl_index_at(p.target, i) != p.options.ignore_index;
    sums = reduce_row(sums);
    if (threadIdx.x > 0) return;
    if (mean)
        *p.total = sums[1] > 0 ? p.scale * sums[0] / sums[1] : p.mean_of_none;
    else
        *p.total = p.scale * sums[0];
}

} // namespace

fl_status loss(const fl_call *call, const fl_loss_problem *p) {
    const Gpu gpu = gpu_of(call);
    return with_type(p->logits.dtype, [&](auto type) {
        using T = decltype(type);
        constexpr int PACK_BYTES = sizeof(Pack<T, WIDE>);
        const int64_t packs = p->cols / WIDE, room = (gpu.shared_bytes - STATIC_SHARED_BYTES) / PACK_BYTES;
        const int kept_packs = p->loss && p->dlogits.data ? (int)fl_max(0, fl_min(packs, room)) : 0;
        // A block that takes over half of the shared memory runs alone, so it needs every thread it can have.
        const int threads = kept_packs > room / 2 ? MAX_THREADS : packs >= 2048 ? 512 : 128;
        return launch(call, loss_kernel_for<T>(*p), {p->rows, dim3(threads), kept_packs * PACK_BYTES}, *p,
                      kept_packs, gpu.fault);
    });
}

fl_status loss_total(const fl_call *call, const fl_loss_total_problem *p) {
    return launch(call, loss_total_kernel, {1, dim3(MAX_THREADS)}, *p);
}

} // namespace fl
