// Cross-entropy, a block for each row. One pass finds the row's logsumexp and a second writes its gradient,
// which may replace the logits. When both run, the first keeps as much of the row as fits in shared memory.
//
// d loss / d z[j] = softmax(z)[j] (1 + 2 z_loss L) - label_smoothing / vocab - (1 - label_smoothing) [j =
// target]
#include <float.h>

#include "cuda/vector.cuh"

namespace fl {
namespace {

constexpr int MAX_THREADS = 1024;
constexpr int IN_FLIGHT_BYTES = 64; // that a thread loads before it uses any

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

// A running logsumexp. The maximum starts finite, so that logits of -inf add zero rather than NaN.
struct Tally {
    float largest = -FLT_MAX, exp_sum = 0, sum = 0;

    FL_DEVICE void raise_to(float value) {
        exp_sum *= fast_exp2((largest - value) * FL_LOG2E), largest = value;
    }

    template <int N>
    FL_DEVICE void add(Vec<N> z, bool with_sum) {
        float value = largest;
        UNROLLED (i, N) value = fmaxf(value, z[i]);
        raise_to(value);
        UNROLLED (i, N) exp_sum += fast_exp2((z[i] - largest) * FL_LOG2E);
        if (with_sum)
            UNROLLED (i, N) sum += z[i];
    }
};

// The gradient of one row, with every factor folded in.
struct Slope {
    float largest, log2_sum, of_softmax, of_all, of_target;
    int target_col; // may lie outside these columns

    template <int N>
    FL_DEVICE Vec<N> at(int col, Vec<N> z, float cap) const {
        Vec<N> d;
        UNROLLED (i, N) d[i] = of_softmax * fast_exp2((z[i] - largest) * FL_LOG2E - log2_sum) - of_all;
        if ((unsigned)(target_col - col) < N)
            UNROLLED (i, N) d[i] -= col + i == target_col ? of_target : 0;
        if (cap > 0) {
            const float inverse = __fdividef(1, cap);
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

template <typename T>
__global__ void __launch_bounds__(MAX_THREADS)
    loss_kernel(const __grid_constant__ fl_loss_problem p, const int kept_packs, Fault *fault) {
    extern __shared__ uint4 shared[];
    Pack<T, WIDE> *kept = reinterpret_cast<Pack<T, WIDE> *>(shared);
    const Row<T> row(p, blockIdx.x);
    const fl_loss_options &o = p.options;
    const int64_t label = fl_index_at(p.target, row.index);
    float *stats = p.stats + 2 * row.index;

    if (label == o.ignore_index || label < 0 || label >= p.vocab) {
        const float value = label == o.ignore_index ? 0 : NAN;
        if (p.loss && threadIdx.x == 0) {
            p.loss[row.index] = stats[0] = stats[1] = value;
            if (label != o.ignore_index) report_fault(fault, Fault::LABEL, label, p.vocab);
        }
        if (p.dlogits.data)
            row.for_each(
                [](int, int) { return Pack<T, WIDE>{}; },
                [&](int, int col, auto like) { store<T>(p.dlogits, row.index, col, filled(like, value)); });
        return;
    }

    const auto from_memory = [&](int, int col) { return pack_at<T, WIDE>(p.logits, row.index, col); };
    float largest, log_sum;
    if (p.loss) {
        // Read before the reductions below, after which other threads overwrite it.
        const float target = scores(p, (int)label, pack_at<T, 1>(p.logits, row.index, label))[0];
        Tally tally;
        row.for_each(from_memory, [&](int i, int col, auto logits) {
            if constexpr (sizeof logits > sizeof(T))
                if (i < kept_packs) kept[i] = logits;
            tally.add(scores(p, col, logits), o.label_smoothing > 0);
        });
        tally.raise_to(reduce_row(Vec<1>{tally.largest}, Max{})[0]);
        const Vec<2> sums = reduce_row(Vec<2>{tally.exp_sum, tally.sum});
        largest = tally.largest, log_sum = logf(sums[0]);

        if (threadIdx.x == 0) {
            float loss = (1 - o.label_smoothing) * (largest - target) + log_sum;
            if (o.label_smoothing > 0) loss += o.label_smoothing * (largest - sums[1] / p.vocab);
            if (o.z_loss > 0) loss += o.z_loss * (largest + log_sum) * (largest + log_sum);
            p.loss[row.index] = loss, stats[0] = largest, stats[1] = log_sum;
        }
    } else {
        largest = stats[0], log_sum = stats[1];
    }
    if (!p.dlogits.data) return;

    const float scale = p.grad_scale * (p.upstream ? p.upstream[row.index * p.upstream_stride] : 1);
    const Slope slope = {
        .largest = largest,
        .log2_sum = log_sum * FL_LOG2E,
        .of_softmax = scale * (1 + 2 * o.z_loss * (largest + log_sum)),
        .of_all = scale * o.label_smoothing / p.vocab,
        .of_target = scale * (1 - o.label_smoothing),
        .target_col = (int)(label - p.first_col),
    };
    row.for_each([&](int i, int col) { return i < kept_packs ? kept[i] : from_memory(i, col); },
                 [&](int, int col, auto logits) {
                     store<T>(p.dlogits, row.index, col, slope.at(col, scores(p, col, logits), o.softcap));
                 });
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
        return launch(call, loss_kernel<T>, {p->rows, dim3(threads), kept_packs * PACK_BYTES}, *p, kept_packs,
                      gpu.fault);
    });
}

fl_status loss_total(const fl_call *call, const fl_loss_total_problem *p) {
    return launch(call, loss_total_kernel, {1, dim3(MAX_THREADS)}, *p);
}

} // namespace fl
