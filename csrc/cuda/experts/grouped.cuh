// What the grouped GEMMs share: the ways to run them, and how a block finds its tile of the result.
#pragma once

#include "cuda/experts/gate.cuh"
#include "cuda/packed.cuh"
#include "cuda/tile.cuh"

namespace fl {

bool suits_grouped_matvec(const fl_grouped_matmul_problem &);
fl_status grouped_matvec(const fl_call *, const fl_grouped_matmul_problem &);

namespace sm90 {

bool can_run(const fl_grouped_matmul_problem &);
bool can_run(const fl_grouped_outer_problem &);
fl_status grouped_matmul(const fl_call *, const fl_grouped_matmul_problem &, unsigned *jobs_taken);
fl_status grouped_outer(const fl_call *, const fl_grouped_outer_problem &, unsigned *jobs_taken);

} // namespace sm90

// Whichever kernel runs, the workspace has room for the count of jobs that Hopper's blocks have taken.
inline fl_status reserve_counter(const fl_call *call, unsigned **counter) {
    const size_t bytes = sizeof **counter;
    void *piece = nullptr;
    const fl_status status = fl_reserve(call, 1, &bytes, &piece);
    *counter = (unsigned *)piece;
    return status;
}

// A tile that starts at (row, col) of an expert's result. It stands for rows [first, end) of the plan: they
// are its own rows in grouped_matmul, and its depth in grouped_outer.
struct Job {
    int expert, first, end;
    int row, col;

    static FL_DEVICE Job none() { return {-1}; }
    FL_DEVICE bool exists() const { return expert >= 0; }
};

// The lanes hold `count` items each, in turn. Returns the lane that has item `index`, or 32 if none has, and
// makes `index` count from that lane's first.
FL_DEVICE int lane_holding(int &index, int count) {
    const int through = running_sum(count), lane = __popc(__ballot_sync(ALL_LANES, through <= index));
    index -= __shfl_sync(ALL_LANES, through - count, lane);
    return lane;
}

// Cuts the experts' results into ROWS x COLS tiles, and numbers them expert by expert, without gaps. No tile
// spans two experts, so only the device knows how many a grouped_matmul has.
template <int ROWS, int COLS>
struct Tiling {
    static int64_t most_jobs(const fl_grouped_matmul_problem &p) {
        const int64_t pairs = fl_pair_count(&p.plan), used = fl_min(pairs, p.plan.experts);
        return (used + (pairs - used) / ROWS) * fl_ceil_div(p.n, COLS);
    }

    static int64_t most_jobs(const fl_grouped_outer_problem &p) {
        return p.plan.experts * fl_ceil_div(p.m, ROWS) * fl_ceil_div(p.n, COLS);
    }

    // Jobs run down a band of rows, then across, so that those which run together share both sides in L2.
    static FL_DEVICE int2 corner(int index, int down, int across) {
        constexpr int BAND = 8;
        const int top = index / across / BAND * BAND, rank = index - top * across;
        const int height = min(BAND, down - top);
        return {(top + rank % height) * ROWS, rank / height * COLS};
    }

    // A whole warp calls it. It searches among 32 runs of experts, and then within one.
    static FL_DEVICE Job job(const fl_grouped_matmul_problem &p, int index) {
        static_assert(FL_MAX_EXPERTS <= 32 * 32, "a run has a lane for each expert");
        const int32_t *offsets = p.plan.offsets;
        const int experts = p.plan.experts, run = (experts + 31) / 32, lane = lane_index();
        const int across = ((int)p.n + COLS - 1) / COLS;
        if (!offsets) {
            const int slot = index / across;
            if (slot >= p.plan.top_k) return Job::none();
            return {(int)fl_index_at(p.plan.indices, slot), slot, slot + 1, 0, index % across * COLS};
        }
        const auto down = [&](int e) {
            return (offsets[min(e + 1, experts)] - offsets[min(e, experts)] + ROWS - 1) / ROWS;
        };
        int down_run = 0;
#pragma unroll 4
        for (int i = 0; i < run; i++) down_run += down(lane * run + i);
        int expert = lane_holding(index, down_run * across) * run;
        if (expert >= experts) return Job::none();
        expert += lane_holding(index, down(expert + lane) * across);

        const int2 at = corner(index, down(expert), across);
        const int first = offsets[expert] + at.x;
        return {expert, first, min(first + ROWS, offsets[expert + 1]), at.x, at.y};
    }

    // The column of c for one of a tile's, which is n or more if it has none. A gate needs its two inputs in
    // one tile. So unless they are interleaved, the tile's halves are the same columns of gate and of up.
    static FL_DEVICE int col_of(const fl_grouped_matmul_problem &p, int tile_col, int col) {
        if (!p.activated.data || p.gate.interleaved) return tile_col + col;
        const int results = (int)p.n / 2, result = tile_col / 2 + col % (COLS / 2);
        return result < results ? result + col / (COLS / 2) * results : (int)p.n;
    }

    static FL_DEVICE int2 grid_of(const fl_grouped_outer_problem &p) {
        return {((int)p.m + ROWS - 1) / ROWS, ((int)p.n + COLS - 1) / COLS};
    }

    static FL_DEVICE int jobs_of_expert(const fl_grouped_outer_problem &p) {
        return grid_of(p).x * grid_of(p).y;
    }

    static FL_DEVICE Job job(const fl_grouped_outer_problem &p, const int32_t *offsets, int expert,
                             int index) {
        const int2 at = corner(index, grid_of(p).x, grid_of(p).y);
        return {expert, offsets[expert], offsets[expert + 1], at.x, at.y};
    }
};

template <typename T, int N>
FL_DEVICE void store_if(bool wanted, Pack<T, N> *to, Pack<T, N> x) {
    if constexpr (N == WIDE)
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%4], {%0, %1, %2, %3}; }" ::"r"(
                x.words[0]),
            "r"(x.words[1]), "r"(x.words[2]), "r"(x.words[3]), "l"(to), "r"((int)wanted));
    else if (wanted)
        *to = x;
}

// The epilogue with a gate, for N results of a row from `result` on, if they exist. sums(side) gives what the
// GEMM made of their inputs. Only the stores are conditional, so that several calls can be interleaved.
template <typename T, int N, typename Formula, typename Sums>
FL_DEVICE void store_gated(const fl_grouped_matmul_problem &p, const Job &job, Formula formula, int row,
                           int result, Sums sums) {
    const int results = (int)p.n / 2;
    const bool exists = row < job.end && result < results;
    GateInputs<N> x;
    UNROLLED (side, 2) {
        const Pack<T, N> own = sums(side);
        store_if(exists && p.c.data, &pack_at<T, N>(p.c, row, side_col<N>(formula, side, result, results)),
                 own);
        x.sides[side] = unpack(own);
    }
    store_if(exists, &pack_at<T, N>(p.activated, row, result), pack<T>(formula(x)));
}

// An expert's b as it is stored: `rows` rows from `first_row` on, of `cols` columns.
struct StoredWeights {
    int64_t first_row;
    int rows, cols;

    __host__ FL_DEVICE StoredWeights(const fl_grouped_term &term, int64_t n, int expert)
        : rows(int(term.b_transposed ? n : term.k)), cols(int(term.b_transposed ? term.k : n)) {
        first_row = (int64_t)expert * rows;
    }
};

// Where b's element (k, col) lies among them: its row and its column.
FL_DEVICE int2 stored_place(const fl_grouped_term &term, int k, int col) {
    return term.b_transposed ? int2{col, k} : int2{k, col};
}

// Stands in for a format of packed.cuh, where b is not packed.
struct Unpacked {
    struct Table {
        FL_DEVICE void fill(const fl_packed &) {}
    };
};

template <typename Format>
constexpr bool IS_PACKED = !std::is_same_v<Format, Unpacked>;

// Calls `body` with values of the operands' type and of the first term's format.
template <typename Body>
fl_status with_operands(const fl_grouped_matmul_problem &p, Body body) {
    return with_half_type(p.c.dtype, [&](auto type) {
        const fl_packed &w = p.terms[0].packed;
        return w.codes ? with_format(w, [&](auto format) { return body(type, format); })
                       : body(type, Unpacked{});
    });
}

} // namespace fl
