// The two ends of a decode step: a token's embedding, and the sampling of the next, with its noise.
//
// Sampling sorts nothing, and takes up to three kernels:
//
//   filter    A block finds a row's least rank that passes. Top-k and top-p gather the few ranks that could,
//             then select by radix. Probabilities are summed as integers, so that list's order never shows.
//   contest   Blocks share a row. Each finds its largest score - log(noise) among the ranks that pass.
//   commit    A warp takes the best of those.
#include "cuda/tile.cuh"
#include "ops/sample.h"

namespace fl {
namespace {

constexpr int THREADS = 1024, BINS = 1 << FL_DIGIT_BITS;
constexpr int MAX_SHARES = 32; // of a row, in the contest
static_assert(BINS == 2 * THREADS, "a thread scans two bins");

__global__ void embed_kernel(const fl_embed_problem p) {
    follow_previous_kernel();
    const int64_t row = thread_in_grid() / p.width, col = thread_in_grid() % p.width;
    if (row >= p.rows) return;
    const int64_t token = fl_max(0, fl_min(p.tokens[row], p.vocab - 1));
    float y = load_any<1>(p.table, token, col)[0] * p.scale;
    if (p.positions.data)
        y += load_any<1>(fl_head_rows(p.positions, row, 0), fl_current_step(p.clock), col)[0];
    store_any(p.y, row, col, Vec<1>{y});
}

constexpr int NOISE_THREADS = 256, NOISE_TOKENS = 16 * NOISE_THREADS; // of a block

// `shares` blocks draw a row.
__global__ void noise_kernel(const fl_noise_problem p, unsigned shares) {
    const int64_t row = blockIdx.x / shares, first = (int64_t)(blockIdx.x % shares) * NOISE_TOKENS;
    const uint64_t stream = fl_noise_stream(&p, row);
    const int count = (int)fl_min(p.vocab - first, NOISE_TOKENS);
    float *noise = p.noise + row * p.vocab + first;
    for (int i = threadIdx.x; i < count; i += NOISE_THREADS) noise[i] = fl_noise_of(stream, first + i);
}

// ---- Across the block ----

struct Shared {
    uint32_t bins[BINS];
    uint64_t of_warp[32];
    uint32_t digit, shortfall, listed;
};

FL_DEVICE uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

struct Larger {
    FL_DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return larger(a, b); }
};

template <typename Combine>
FL_DEVICE uint64_t reduce_warp(uint64_t x, Combine combine) {
    UNROLLED (step, 5) x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1 << step));
    return x;
}

template <typename Combine>
FL_DEVICE uint64_t reduce_block(Shared &shared, uint64_t x, Combine combine) {
    shared.of_warp[threadIdx.x / 32] = reduce_warp(x, combine);
    __syncthreads();
    x = reduce_warp(shared.of_warp[lane_index()], combine);
    __syncthreads();
    return x;
}

// The sum of x over the threads before this one. A barrier is due before the next use of `of_warp`.
FL_DEVICE uint32_t sum_before(Shared &shared, uint32_t x) {
    uint32_t through = x;
    UNROLLED (step, 5) {
        const uint32_t earlier = __shfl_up_sync(ALL_LANES, through, 1 << step);
        if (lane_index() >= 1 << step) through += earlier;
    }
    if (lane_index() == 31) shared.of_warp[threadIdx.x / 32] = through;
    __syncthreads();
    const uint32_t of_warp = lane_index() < threadIdx.x / 32 ? (uint32_t)shared.of_warp[lane_index()] : 0;
    return through - x + __reduce_add_sync(ALL_LANES, of_warp);
}

// Going down the ranks, the first `digits` digits of the one at which their weights reach `target`; 0 if they
// never do. for_each(add) calls add(rank, weight) on this thread's share.
template <typename ForEach>
FL_DEVICE fl_rank select(Shared &shared, int digits, uint32_t target, ForEach for_each) {
    const int high = BINS - 1 - 2 * threadIdx.x;
    fl_rank found = 0;
#pragma unroll 1
    for (int shift = (FL_RANK_DIGITS - 1) * FL_DIGIT_BITS; digits > 0; digits--, shift -= FL_DIGIT_BITS) {
        shared.bins[high] = shared.bins[high - 1] = 0;
        __syncthreads();
        if (threadIdx.x == 0) shared.digit = 0, shared.shortfall = target;
        for_each([&](fl_rank rank, uint32_t weight) {
            if ((rank ^ found) >> shift < BINS) atomicAdd(&shared.bins[(rank >> shift) % BINS], weight);
        });
        __syncthreads();
        const uint32_t weights[] = {shared.bins[high], shared.bins[high - 1]};
        uint32_t before = sum_before(shared, weights[0] + weights[1]);
        UNROLLED (i, 2) {
            if (before < target && target <= before + weights[i])
                shared.digit = high - i, shared.shortfall = target - before;
            before += weights[i];
        }
        __syncthreads();
        found |= (fl_rank)shared.digit << shift, target = shared.shortfall;
    }
    return found;
}

// ---- One row ----

// As one of `shares` neighbouring blocks sees it.
template <typename T>
struct Row {
    const fl_sample_problem &p;
    int wide_cols; // how many can be read WIDE at a time
    int64_t index, count;
    int thread, threads;

    FL_DEVICE Row(const fl_sample_problem &p, int wide_cols, int shares)
        : p(p), wide_cols(wide_cols), index(blockIdx.x / shares), count(p.counts[index]),
          thread(blockIdx.x % shares * THREADS + threadIdx.x), threads(shares * THREADS) {}

    template <int N, typename Visit>
    FL_DEVICE void visit_at(int first, Visit visit) const {
        const uint8_t *at = p.marks + index * p.vocab + first;
        const uint64_t marks = N == 1 ? *at : *(const uint64_t *)at;
        Vec<N> logits = load<T, N>(p.raw_logits, index, first);
        if (p.options.softcap > 0 || p.options.logit_scale != 1)
            UNROLLED (i, N) logits[i] = fl_logit_of(&p.options, logits[i]);
        Vec<N> scores = logits;
        if (marks)
            UNROLLED (i, N) scores[i] = fl_penalised(&p.options, logits[i], marks >> 8 * i & 255, count);
        UNROLLED (i, N) scores[i] *= p.inverse_temperature;
        visit(first, logits, scores);
    }

    // Calls visit(first token, logits, scores) on this thread's share.
    template <typename Visit>
    FL_DEVICE void for_each_pack(Visit visit) const {
        for (int first = thread * WIDE; first < wide_cols; first += threads * WIDE) {
            // Asked for early, the next pack is in L1 when its turn comes.
            const int next = min(first + threads * WIDE, wide_cols - WIDE);
            prefetch(&pack_at<T, WIDE>(p.raw_logits, index, next));
            prefetch(p.marks + index * p.vocab + next);
            visit_at<WIDE>(first, visit);
        }
        for (int token = wide_cols + thread; token < p.vocab; token += threads) visit_at<1>(token, visit);
    }

    template <typename Visit>
    FL_DEVICE void for_each_rank(Visit visit) const {
        for_each_pack([&](int first, auto, auto scores) {
            UNROLLED (i, decltype(scores)::SIZE) visit(fl_rank_of(scores[i], first + i));
        });
    }

    static FL_DEVICE void prefetch(const void *address) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
    }
};

// The least rank that passes top-k and then top-p. `own` and `best` are the thread's highest and the row's.
template <typename T>
FL_DEVICE fl_rank least_on_top(Shared &shared, const Row<T> &row, fl_rank own, fl_rank best, fl_rank *list) {
    const uint32_t top_k = (uint32_t)row.p.options.top_k;
    const float top_p = row.p.options.top_p, largest = fl_score_in(best);
    const auto odds = [&](fl_rank rank) { return fast_exp2((fl_score_in(rank) - largest) * FL_LOG2E); };
    constexpr float UNIT = 0x1p40f;

    // At least k tokens reach the k-th of the threads' highest. Those below the other bound cannot make up
    // 1 - top_p between them.
    if (threadIdx.x == 0) shared.listed = 0;
    __syncthreads();
    fl_rank least = top_k ? select(shared, FL_SCORE_DIGITS, top_k, [&](auto add) { add(own, 1); })
                          : fl_rank_of_share(best, (1 - top_p) / row.p.vocab);
    uint64_t total = 0;
    row.for_each_rank([&](fl_rank rank) {
        if (rank >= least)
            list[atomicAdd(&shared.listed, 1)] = rank;
        else if (!top_k)
            total += (uint64_t)(odds(rank) * UNIT);
    });
    __syncthreads();
    const auto for_each_listed = [&](auto visit) {
        for (unsigned i = threadIdx.x; i < shared.listed; i += THREADS)
            if (const fl_rank rank = list[i]; rank >= least) visit(rank);
    };

    if (top_k)
        least = select(shared, FL_SCORE_DIGITS, top_k,
                       [&](auto add) { for_each_listed([&](fl_rank rank) { add(rank, 1); }); });
    if (top_p >= 1) return least;
    for_each_listed([&](fl_rank rank) { total += (uint64_t)(odds(rank) * UNIT); });
    total = reduce_block(shared, total, [](uint64_t a, uint64_t b) { return a + b; });
    const float to_weight = 0x1p31f * UNIT / total;
    const fl_rank cut =
        select(shared, FL_RANK_DIGITS, max(1u, __float2uint_ru(top_p * 0x1p31f)), [&](auto add) {
            for_each_listed([&](fl_rank rank) { add(rank, __float2uint_rn(odds(rank) * to_weight)); });
        });
    return larger(least, cut);
}

// `lists` is [rows, vocab], and null without top-k and top-p.
template <typename T>
__global__ void __launch_bounds__(THREADS, 1) filter_kernel(const __grid_constant__ fl_sample_problem p,
                                                            int wide_cols, fl_rank *lists, fl_rank *leasts) {
    __shared__ Shared shared;
    follow_previous_kernel();
    const Row<T> row(p, wide_cols, 1);
    fl_rank own = 0;
    row.for_each_rank([&](fl_rank rank) { own = larger(own, rank); });
    const fl_rank best = reduce_block(shared, own, Larger{});
    fl_rank least = lists ? least_on_top(shared, row, own, best, lists + row.index * p.vocab) : 0;
    if (p.options.min_p > 0) least = larger(least, fl_rank_of_share(best, p.options.min_p));
    if (threadIdx.x == 0) leasts[row.index] = least;
}

// `leasts` is null without a filter, and `winners` is [rows, shares].
template <typename T>
__global__ void __launch_bounds__(THREADS, 1)
    contest_kernel(const __grid_constant__ fl_sample_problem p, int wide_cols, int shares,
                   const fl_rank *leasts, fl_rank *winners) {
    __shared__ Shared shared;
    follow_previous_kernel();
    const Row<T> row(p, wide_cols, shares);
    const fl_rank least = leasts ? leasts[row.index] : 0;
    fl_rank winner = 0;
    row.for_each_pack([&](int first, auto logits, auto scores) {
        constexpr int N = decltype(scores)::SIZE;
        bool passes = least == 0;
        if (least > 0)
            UNROLLED (i, N) {
                const bool kept = fl_rank_of(scores[i], first + i) >= least;
                scores[i] = kept ? scores[i] : -INFINITY, passes |= kept;
            }
        if (p.logits) store<float>({p.logits, p.vocab, FL_FLOAT32}, row.index, first, logits);
        if (p.scores) store<float>({p.scores, p.vocab, FL_FLOAT32}, row.index, first, scores);
        if (!passes) return;
        if (p.noise) {
            const Vec<N> noise = load<float, N>({(void *)p.noise, p.vocab, FL_FLOAT32}, row.index, first);
            UNROLLED (i, N) scores[i] -= __logf(noise[i]);
        }
        UNROLLED (i, N) winner = larger(winner, fl_bid(scores[i], first + i));
    });
    winner = reduce_block(shared, winner, Larger{});
    if (threadIdx.x == 0) winners[blockIdx.x] = winner;
}

__global__ void commit_kernel(const __grid_constant__ fl_sample_problem p, int shares,
                              const fl_rank *winners) {
    follow_previous_kernel();
    const fl_rank own = lane_index() < shares ? winners[(int64_t)blockIdx.x * shares + lane_index()] : 0;
    const fl_rank winner = reduce_warp(own, Larger{});
    if (threadIdx.x == 0) fl_commit_token(&p, blockIdx.x, winner);
}

} // namespace

// It starts in its turn, so the kernels of a step may read early whatever earlier steps wrote.
fl_status embed(const fl_call *call, const fl_embed_problem *p) {
    return launch(call, embed_kernel, grid_over(p->rows * p->width), *p);
}

fl_status draw_noise(const fl_call *call, const fl_noise_problem *p) {
    const int64_t shares = fl_ceil_div(p->vocab, NOISE_TOKENS);
    return launch(call, noise_kernel, {p->rows * shares, dim3(NOISE_THREADS)}, *p, (unsigned)shares);
}

fl_status sample(const fl_call *call, const fl_sample_problem *p) {
    const bool lists = p->options.top_k || p->options.top_p < 1, filters = lists || p->options.min_p > 0;
    const int shares = (int)fl_min(fl_min(MAX_SHARES, fl_ceil_div(p->vocab, THREADS * WIDE)),
                                   fl_max(1, gpu_of(call).sm_count / p->rows));
    const size_t column = p->rows * sizeof(fl_rank);
    const size_t bytes[] = {lists ? column * p->vocab : 0, filters ? column : 0, column * shares};
    void *pieces[3];
    FL_TRY(fl_reserve(call, 3, bytes, pieces));
    fl_rank *leasts = (fl_rank *)pieces[1], *winners = (fl_rank *)pieces[2];

    const uintptr_t addresses =
        (uintptr_t)p->marks | (uintptr_t)p->noise | (uintptr_t)p->logits | (uintptr_t)p->scores;
    const bool wide =
        addresses % 16 == 0 && is_aligned(p->raw_logits) && (p->rows == 1 || p->vocab % WIDE == 0);
    const int wide_cols = wide ? (int)(p->vocab / WIDE * WIDE) : 0;
    return with_type(p->raw_logits.dtype, [&](auto type) {
        using T = decltype(type);
        if (filters)
            FL_TRY(launch(call, filter_kernel<T>, {p->rows, dim3(THREADS), 0, EARLY}, *p, wide_cols,
                          (fl_rank *)pieces[0], leasts));
        FL_TRY(launch(call, contest_kernel<T>, {p->rows * shares, dim3(THREADS), 0, EARLY}, *p, wide_cols,
                      shares, leasts, winners));
        return launch(call, commit_kernel, {p->rows, dim3(32), 0, EARLY}, *p, shares, winners);
    });
}

} // namespace fl
