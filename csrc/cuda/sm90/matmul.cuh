// A persistent matrix product whose epilogue runs beside the next tile's sums, on warps of its own.
//
// A block makes 128 x 256 tiles. The two blocks of a cluster lie one above the other, and each fetches half
// of their common right side for both.
//
//   warp 0            feeds four stages of 64 terms                                      184 registers
//   warps 1 to 3      take what is on the tray into registers, and run the epilogue      184
//   warpgroups 1, 2   sum 64 rows each, round them to 16 bits and put them on the tray   160
//
// The stages leave room for one warpgroup's rows only, so the two use the tray in turn. A fourth warpgroup
// would start every thread with 128 registers, and then ptxas refuses a wgmma this wide.
//
// Rounding before the epilogue loses nothing beside separate kernels, which would store the sums in 16 bits
// too.
#pragma once

#include "cuda/matmul.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fl::sm90::product {

constexpr int DEPTH = 64, STAGES = 4, THREADS = 3 * WARPGROUP, EPILOGUE_WARPS = 3;
constexpr int HALF = TILE_COLS / 2, PANELS = TILE_COLS / 64;
constexpr int ROW_LANES = 8, ROWS_AT_ONCE = 32 / ROW_LANES;

// What a thread of the epilogue has of a row of the tile: pack i starts 64 i columns after the thread's
// first. An epilogue has `prefetch(row, col)`, a hint, and `operator()(row, col, sums)`. Whole warps call
// them, also for rows and columns that lie outside the result.
template <typename T>
struct Sums {
    Pack<T, WIDE> packs[PANELS];
};

struct Problem {
    struct {
        TensorMap a, b[2];
    } terms[FL_MAX_TERMS];
    int steps[FL_MAX_TERMS], total_steps;
    // A job is a cluster's two tiles. Jobs run down a band of rows, whose left side stays in L2, then across.
    int jobs_down, jobs_across, band;
    int job_cols; // HALF if the tile's halves are the same columns of two products

    FL_DEVICE int jobs() const { return jobs_down * jobs_across; }

    FL_DEVICE int2 corner(int job) const {
        const int first = job / (band * jobs_across) * band, rank = job - first * jobs_across;
        const int height = min(band, jobs_down - first);
        return {(2 * (first + rank % height) + (int)blockIdx.x % 2) * TILE_ROWS, rank / height * job_cols};
    }
};

template <bool B_TRANSPOSED>
struct Shared {
    struct {
        Tile<TILE_ROWS, DEPTH> a;
        std::conditional_t<B_TRANSPOSED, Tile<TILE_COLS, DEPTH>, Tile<DEPTH, TILE_COLS>> b;
    } stages[STAGES];
    Tile<64, TILE_COLS> tray;
    Ring<STAGES, BY_WARPS> ring;  // a stage is free when the warps of both blocks have read it
    Barrier laden[2], cleared[2]; // the tray, by whose turn it is
};

#define FL_FOR_EACH_JOB(job, p) for (int job = blockIdx.x / 2; job < (p).jobs(); job += gridDim.x / 2)

template <bool B_TRANSPOSED>
FL_DEVICE void feed(const Problem &p, Shared<B_TRANSPOSED> &shared) {
    const int half = blockIdx.x % 2;
    unsigned item = 0;
    FL_FOR_EACH_JOB(job, p) {
        const int2 corner = p.corner(job);
        const int col = corner.y + half * (p.job_cols - HALF);
        for (int term = 0; term < FL_MAX_TERMS; term++) {
            const TensorMap &a = p.terms[term].a, &b = p.terms[term].b[half];
            for (int k = 0; k < p.steps[term] * DEPTH; k += DEPTH, item++) {
                auto &stage = shared.stages[item % STAGES];
                Barrier &landed = shared.ring.full[item % STAGES];
                shared.ring.empty[item % STAGES].wait(item / STAGES - 1);
                landed.arrive_expecting(sizeof stage);
                load_box(&stage.a, a, {0, 0, corner.x}, k, landed);
                if constexpr (B_TRANSPOSED)
                    load_box_for_pair(stage.b.chunks[0][half * HALF], b, {0, 0, col}, k, landed);
                else
                    UNROLLED (i, 2)
                        load_box_for_pair(stage.b.chunks[2 * half + i], b, {0, 0, k}, col + 64 * i, landed);
            }
        }
    }
    // The block must outlive the other's last signals to it.
    for (const unsigned end = item + STAGES; item < end; item++)
        shared.ring.empty[item % STAGES].wait(item / STAGES - 1);
}

template <typename T, bool B_TRANSPOSED>
FL_DEVICE void multiply(const Problem &p, Shared<B_TRANSPOSED> &shared, int group) {
    const int warp = warp_index() % 4;
    const auto release = [&](unsigned item) {
        if (lane_index() < 2) shared.ring.empty[item % STAGES].arrive_in(lane_index());
    };
    Accumulator<16, TILE_COLS> sums = {};
    unsigned item = 0, round = 0;
    FL_FOR_EACH_JOB(job, p) {
#pragma unroll 1
        for (int step = 0; step < p.total_steps; step++, item++) {
            const auto &stage = shared.stages[item % STAGES];
            shared.ring.wait(item);
            if constexpr (B_TRANSPOSED)
                start_product<T, DEPTH>(sums, stage.a.rows(64 * group), stage.b.rows(), step > 0);
            else
                start_product<T, DEPTH>(sums, stage.a.rows(64 * group), stage.b.columns(), step > 0);
            wait_for_products<1>();
            if (step > 0) release(item - 1);
        }
        wait_for_products<0>(sums);
        release(item - 1);

        shared.cleared[group].wait(round++ + group - 1);
        shared.tray.template store<T>(sums, 16 * warp);
        shared.laden[group].arrive();
    }
}

template <typename T, bool B_TRANSPOSED, typename Epilogue>
FL_DEVICE void finish(const Problem &p, Shared<B_TRANSPOSED> &shared, const Epilogue &epilogue) {
    constexpr int STRIDE = EPILOGUE_WARPS * ROWS_AT_ONCE, MOST_TURNS = (64 + STRIDE - 1) / STRIDE;
    const int own_row = lane_index() / ROW_LANES, chunk = lane_index() % ROW_LANES;
    unsigned round = 0;
    FL_FOR_EACH_JOB(job, p) {
        const int2 corner = p.corner(job);
#pragma unroll 1
        for (int group = 0; group < 2; group++) {
            // The warp that starts at the top has one turn more, so that falls to each group's own.
            const int first = (warp_index() + group) % EPILOGUE_WARPS * ROWS_AT_ONCE;
            const int top = corner.x + 64 * group + own_row, col = corner.y + chunk * WIDE;
            epilogue.prefetch(top + first, col);
            shared.laden[group].wait(round);
            Sums<T> sums[MOST_TURNS];
            UNROLLED (turn, MOST_TURNS)
                UNROLLED (i, PANELS)
                    sums[turn].packs[i] =
                        shared.tray.template pack<T>((first + turn * STRIDE) % 64 + own_row, i, chunk);
            shared.cleared[1 - group].arrive();

            // Shifting the registers down costs less than six copies of the epilogue's code would.
#pragma unroll 1
            for (int row = first; row < 64; row += STRIDE) {
                if (row + STRIDE < 64) epilogue.prefetch(top + row + STRIDE, col);
                epilogue(top + row, col, sums[0]);
                UNROLLED (turn, MOST_TURNS - 1) sums[turn] = sums[turn + 1];
            }
        }
        round++;
    }
}

template <typename T, bool B_TRANSPOSED, typename Epilogue>
__global__ void __cluster_dims__(2) __launch_bounds__(THREADS, 1)
    matmul_kernel(const __grid_constant__ Problem p, const __grid_constant__ Epilogue epilogue) {
    auto &shared = shared_memory<Shared<B_TRANSPOSED>>();
    if (threadIdx.x == 0) {
        shared.ring.init(4);
        UNROLLED (i, 2) shared.laden[i].init(WARPGROUP), shared.cleared[i].init(32 * EPILOGUE_WARPS);
    }
    sync_cluster();
    begin_pipeline();

    if (const int warpgroup = warpgroup_index(); warpgroup > 0) {
        shrink_registers<160>();
        multiply<T>(p, shared, warpgroup - 1);
    } else {
        grow_registers<184>();
        if (warp_index() > 0)
            finish<T>(p, shared, epilogue);
        else if (elect_one())
            feed(p, shared);
    }
}

// The tile's halves are adjacent columns of `left`, or, given `right`, the same columns of each.
fl_status describe(const fl_call *call, const fl_matmul_problem &left, const fl_matmul_problem *right,
                   Problem *p);

template <typename T, bool B_TRANSPOSED, typename Epilogue>
fl_status run(const fl_call *call, const Epilogue &epilogue, const fl_matmul_problem &left,
              const fl_matmul_problem *right = nullptr) {
    Problem p;
    FL_TRY(describe(call, left, right, &p));
    Grid grid =
        persistent_grid<Shared<B_TRANSPOSED>>(gpu_of(call), 2ll * p.jobs_down * p.jobs_across, THREADS);
    grid.blocks -= grid.blocks % 2;
    return launch(call, matmul_kernel<T, B_TRANSPOSED, Epilogue>, grid, p, epilogue);
}

// Calls `body` with a value of the product's type, and with whether its right side is transposed as a
// constant.
template <typename Body>
fl_status with_form(const fl_matmul_problem &p, Body body) {
    return with_half_type(p.c.dtype, [&](auto type) {
        return p.terms[0].b_transposed ? body(type, std::true_type{}) : body(type, std::false_type{});
    });
}

// A row's pack, with its bias.
template <typename T>
FL_DEVICE Pack<T, WIDE> biased(Pack<T, WIDE> sums, fl_rows bias, int col) {
    return bias.data ? sums + pack_at<T, WIDE>(bias, 0, col) : sums;
}

} // namespace fl::sm90::product
