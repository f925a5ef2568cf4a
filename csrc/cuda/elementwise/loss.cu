// Cross-entropy, a block for each row. One pass finds the row's logsumexp and a second writes its gradient,
// which may replace the logits. When both run, the first keeps as much of the row as fits in shared memory.
#include "cuda/elementwise/loss.cuh"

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

template <typename T, int EXTRAS>
__global__ void __launch_bounds__(MAX_THREADS)
    loss_kernel(const __grid_constant__ fl_loss_problem p, const int kept_packs, Fault *fault) {
    extern __shared__ uint4 shared[];
    Pack<T, WIDE> *kept = reinterpret_cast<Pack<T, WIDE> *>(shared);
    const Row<T> row(p, blockIdx.x);
    const int64_t label = fl_index_at(p.target, row.index);

    if (!is_live(p, label)) {
        if (p.loss && threadIdx.x == 0) fill_results(p, row.index, label, fault);
        if (p.dlogits.data)
            row.for_each(
                [](int, int) { return Pack<T, WIDE>{}; },
                [&](int, int col, auto like) { store<T>(p.dlogits, row.index, col, zeros_like(like)); });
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
        stats = tally.finish(p, row.index, label, target, 1);
    } else {
        stats = p.stats[row.index];
    }
    if (!p.dlogits.data) return;

    const Gradient<EXTRAS> gradient(p, row.index, label, stats);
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
    Vec<3> sums{}; // of the values, of live labels, and of bad ones
    for (int64_t i = threadIdx.x; i < p.count; i += MAX_THREADS) sums[0] += p.values[i];
    for (int64_t i = threadIdx.x; (mean || p.gradient) && i < p.rows; i += MAX_THREADS)
        if (const int64_t label = fl_index_at(p.target, i); label != p.options.ignore_index)
            sums[1] += 1, sums[2] += label < 0 || label >= p.vocab;
    sums = reduce_row(sums);
    if (threadIdx.x > 0) return;
    float total = p.scale * (p.gradient && !p.values ? 1 : sums[0]);
    if (mean) total = sums[1] > 0 ? total / sums[1] : NAN;
    *p.total = p.gradient && (sums[1] == 0 || sums[2] > 0) ? 0 : total;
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
