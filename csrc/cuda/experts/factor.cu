// Moves one of LoRA's factors between PEFT's layout and the GEMMs'.
//
// A line is one rank of one expert. It is a row of the staged factor and of A, but a column of B. So a square
// of lines and columns passes through shared memory, and both sides are moved along their rows.
#include "cuda/vector.cuh"

namespace fl {
namespace {

constexpr int SIDE = 64, THREADS = 256;

// Where a thread's N elements lie, in the square and in one of the two matrices.
struct Spot {
    int line, col;
    bool runs_along_lines;
    int64_t matrix_row, matrix_col;
    bool exists;
};

// Lines are numbered in their stored order, with the padding where more ranks would be.
template <int N>
FL_DEVICE Spot spot_of(const fl_stage_factor_problem &p, int2 corner, int index, bool is_stored) {
    const bool turns = is_stored && p.is_b;
    const int slow = index / (SIDE / N), fast = index % (SIDE / N) * N;
    Spot spot = {turns ? fast : slow, turns ? slow : fast, turns};

    const int line = corner.x + spot.line, col = corner.y + spot.col;
    const int expert = p.is_b ? line % p.experts : line / p.padded_rank;
    const int j = p.is_b ? line / p.experts : line % p.padded_rank,
              ranks = is_stored ? p.rank : p.padded_rank;
    spot.matrix_row = turns ? col : expert * ranks + j, spot.matrix_col = turns ? line : col;
    spot.exists = expert < p.experts && j < ranks && col < p.cols;
    return spot;
}

template <int N>
__global__ void __launch_bounds__(THREADS)
    factor_kernel(const __grid_constant__ fl_stage_factor_problem p, int across) {
    __shared__ float square[SIDE][SIDE + 1];
    const auto element = [&](const Spot &s, int i) -> float & {
        return s.runs_along_lines ? square[s.line + i][s.col] : square[s.line][s.col + i];
    };
    const int2 corner = {(int)blockIdx.x / across * SIDE, (int)blockIdx.x % across * SIDE};
    const fl_rows &from = p.unstages ? p.staged : p.stored, &to = p.unstages ? p.stored : p.staged;
    follow_previous_kernel();

#pragma unroll 2
    for (int index = threadIdx.x; index < SIDE * SIDE / N; index += THREADS) {
        const Spot s = spot_of<N>(p, corner, index, !p.unstages);
        const Vec<N> x = s.exists ? load_any<N>(from, s.matrix_row, s.matrix_col) : Vec<N>{};
        UNROLLED (i, N) element(s, i) = s.exists ? x[i] * p.scale : 0;
    }
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < SIDE * SIDE / N; index += THREADS) {
        const Spot s = spot_of<N>(p, corner, index, p.unstages);
        Vec<N> x;
        UNROLLED (i, N) x[i] = element(s, i);
        if (s.exists) store_any(to, s.matrix_row, s.matrix_col, x);
    }
}

} // namespace

fl_status stage_factor(const fl_call *call, const fl_stage_factor_problem *p) {
    const bool wide = p->cols % WIDE == 0 && (!p->is_b || p->experts * p->rank % WIDE == 0) &&
                      all_aligned(p->stored, p->staged);
    const int64_t across = fl_ceil_div(p->cols, SIDE);
    const Grid grid = {fl_ceil_div(p->experts * p->padded_rank, SIDE) * across, dim3(THREADS), 0, EARLY};
    return launch(call, wide ? factor_kernel<WIDE> : factor_kernel<1>, grid, *p, (int)across);
}

} // namespace fl
