// Sorts the pairs by expert: a counting sort, which is stable because each warp has a span of adjacent pairs,
// and places them in order after those of all earlier warps.
//
// One block needs one launch. With more, a first kernel leaves each block's counts in the workspace.
#include "cuda/tile.cuh"

namespace fl {
namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int TURNS = 8, BATCH = 32 * TURNS; // a warp asks for this many indices before it uses any
constexpr int MAX_BLOCKS = 128;              // every block reads the counts of all

struct Sort {
    fl_plan plan;
    int span;      // of a warp: a multiple of 32
    int *of_block; // [blocks, experts], or null for one block
    Fault *fault;
};

// Calls visit(pair, expert) in all lanes for each 32 pairs of the warp's span. The expert is -1 if there is
// no such pair, or it has no row.
template <typename Visit>
FL_DEVICE void for_each_pair(const Sort &sort, Visit visit) {
    const fl_plan &plan = sort.plan;
    const int begin = (blockIdx.x * WARPS + warp_index()) * sort.span;
    const int end = min(begin + sort.span, fl_pair_count(&plan));
#pragma unroll 1
    for (int first = begin; first < end; first += BATCH) {
        const auto pair = [&](int turn) { return first + 32 * turn + lane_index(); };
        int64_t indices[TURNS];
        UNROLLED (i, TURNS) indices[i] = pair(i) < end ? fl_index_at(plan.indices, pair(i)) : plan.experts;
        UNROLLED (i, TURNS) {
            if (first + 32 * i >= end) break;
            if (indices[i] < 0) report_fault(sort.fault, Fault::EXPERT, indices[i], plan.experts);
            visit(pair(i), (uint64_t)indices[i] < plan.experts ? (int)indices[i] : -1);
        }
    }
}

FL_DEVICE void count_pairs(const Sort &sort, int *counts) {
    for_each_pair(sort, [&](int, int expert) {
        if (expert >= 0) atomicAdd(&counts[expert], 1);
    });
}

__global__ void __launch_bounds__(THREADS) count_kernel(const __grid_constant__ Sort sort) {
    __shared__ int counts[FL_MAX_EXPERTS];
    const int experts = sort.plan.experts;
    for (int e = threadIdx.x; e < experts; e += THREADS) counts[e] = 0;
    __syncthreads();
    follow_previous_kernel();
    count_pairs(sort, counts);
    __syncthreads();
    for (int e = threadIdx.x; e < experts; e += THREADS) sort.of_block[blockIdx.x * experts + e] = counts[e];
}

// A warp replaces counts[0] to counts[size] with the sums of those before them.
FL_DEVICE void accumulate(int *counts, int size) {
    for (int first = 0, total = 0; first <= size; first += 32) {
        const int i = first + lane_index(), own = i < size ? counts[i] : 0,
                  through = total + running_sum(own);
        if (i <= size) counts[i] = through - own;
        total = __shfl_sync(ALL_LANES, through, 31);
    }
}

__global__ void __launch_bounds__(THREADS) place_kernel(const __grid_constant__ Sort sort) {
    // First the warp's count of each expert's pairs, and then how many come before its next.
    __shared__ int of_warp[WARPS][FL_MAX_EXPERTS];
    __shared__ int offsets[FL_MAX_EXPERTS + 1];
    const fl_plan &plan = sort.plan;
    int *own = of_warp[warp_index()];
    for (int e = lane_index(); e < plan.experts; e += 32) own[e] = 0;
    __syncwarp();
    follow_previous_kernel();
    count_pairs(sort, own);
    __syncthreads();

    for (int e = threadIdx.x; e < plan.experts; e += THREADS) {
        int before = 0, after = 0;
#pragma unroll 8
        for (int block = 0; block < (sort.of_block ? gridDim.x : 0); block++) {
            const int count = sort.of_block[block * plan.experts + e];
            before += block < blockIdx.x ? count : 0, after += block > blockIdx.x ? count : 0;
        }
        UNROLLED (warp, WARPS) {
            const int count = of_warp[warp][e];
            of_warp[warp][e] = before, before += count;
        }
        offsets[e] = before + after;
    }
    __syncthreads();
    if (warp_index() == 0) accumulate(offsets, plan.experts);
    __syncthreads();
    if (blockIdx.x == 0)
        for (int e = threadIdx.x; e <= plan.experts; e += THREADS) plan.offsets[e] = offsets[e];

    for_each_pair(sort, [&](int pair, int expert) {
        const unsigned peers = __match_any_sync(ALL_LANES, expert);
        const int rank = __popc(peers & ((1u << lane_index()) - 1));
        const int row = expert >= 0 ? offsets[expert] + own[expert] + rank : -1;
        __syncwarp();
        if (expert >= 0 && rank == 0) own[expert] += __popc(peers);
        __syncwarp();
        if (expert >= 0) plan.pairs[row] = pair;
        if (pair < fl_pair_count(&plan)) plan.rows[pair] = row;
    });
}

} // namespace

fl_status plan(const fl_call *call, const fl_plan *p) {
    const int64_t pairs = fl_max(fl_pair_count(p), 1); // with none, there are still offsets to write
    const int64_t blocks = fl_min(fl_ceil_div(pairs, WARPS * BATCH), MAX_BLOCKS);
    const size_t bytes = blocks > 1 ? blocks * p->experts * sizeof(int) : 0;
    void *counts;
    FL_TRY(fl_reserve(call, 1, &bytes, &counts));
    const int span = (int)fl_round_up(fl_ceil_div(pairs, blocks * WARPS), 32);
    const Sort sort = {*p, span, (int *)counts, gpu_of(call).fault};
    const Grid grid = {blocks, dim3(THREADS), 0, EARLY};
    if (blocks > 1) FL_TRY(launch(call, count_kernel, grid, sort));
    return launch(call, place_kernel, grid, sort);
}

} // namespace fl
