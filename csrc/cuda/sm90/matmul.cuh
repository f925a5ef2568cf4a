// A persistent GEMM whose epilogue runs beside the next tile's sums, on warps of its own.
//
// A block makes 128 x 256 tiles. The two blocks of a cluster lie one above the other, and each fetches half
// of their common right side for both.
//
//   warp 0            the producer: has TMA fill the stages, of 64 terms each
//   warps 1 to 3      run the epilogue on what is in the epilogue buffer
//   warpgroups 1, 2   sum 64 rows each, and round them to 16 bits into the epilogue buffer
//
// That buffer has room for one warpgroup's rows, which leaves room for a fourth stage. Warpgroup 2 therefore
// holds its rounded rows in registers, and hands them over during the next tile.
//
// A fourth warpgroup would start every thread with 128 registers, and then ptxas refuses a wgmma this wide.
// So each of the epilogue's warps is alone with its scheduler, and is as fast as its code is straight: see
// Line.
//
// Rounding before the epilogue loses nothing beside separate kernels, which would store the sums in 16 bits
// too.
#pragma once

#include <limits.h>

#include "cuda/gemm/matmul.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fl::sm90::gemm {

constexpr int DEPTH = 64, STAGES = 4, THREADS = 3 * WARPGROUP, EPILOGUE_WARPS = 3;
constexpr int HALF = TILE_COLS / 2, PANELS = TILE_COLS / 64;
constexpr int ROW_LANES = 8, TURN_ROWS = EPILOGUE_WARPS * 32 / ROW_LANES;
constexpr int PRODUCER_REGISTERS = 136, CONSUMER_REGISTERS = 160, HOLDER_REGISTERS = 208;

static_assert(TILE_ROWS == 2 * 64 && TILE_COLS <= 256,
              "each consumer's share of a tile is one wgmma's result");
static_assert(DEPTH == 64, "a stage is one panel deep, so that one box of TMA fills each side");
static_assert(PANELS == 4 && ROW_LANES * WIDE == 64,
              "a row's lanes take a pack each from each of four panels");
static_assert(1 + EPILOGUE_WARPS == WARPGROUP / 32, "the producer and the epilogue make up one warpgroup");
static_assert(registers_fit(3, PRODUCER_REGISTERS + CONSUMER_REGISTERS + HOLDER_REGISTERS));

// ---- What an epilogue works with ----
//
// In each turn, a thread has a Part of one row. An epilogue has `fetch(row, col)`, which loads whatever else
// it needs a turn ahead, and `operator()(row, col, sums, fetched)`. Whole warps call them, also outside the
// result.

// Pack i starts 64 i columns after the thread's first.
template <typename T>
struct Part {
    Pack<T, WIDE> packs[PANELS];
    FL_DEVICE Pack<T, WIDE> &operator[](int i) { return packs[i]; }
    FL_DEVICE Pack<T, WIDE> operator[](int i) const { return packs[i]; }
};

// Where a thread's Part lies in a matrix. Accesses outside it, or to an absent one, are predicated off rather
// than branched round, and stay in the order written. Most data is streamed, so that the operands keep L2.
template <typename T>
struct Line {
    Pack<T, WIDE> *first;
    int spare_cols;

    FL_DEVICE Line(fl_rows x, int row, int col, int64_t rows, int64_t cols)
        : first((Pack<T, WIDE> *)((T *)x.data + ((int64_t)row * (int)x.stride + col))),
          spare_cols(x.data && row < (int)rows ? (int)cols - col : 0) {}

    FL_DEVICE Pack<T, WIDE> load(int i) const { return load_streaming(first + 8 * i, 64 * i < spare_cols); }
    FL_DEVICE void store(int i, Pack<T, WIDE> x) const {
        store_streaming(first + 8 * i, x, 64 * i < spare_cols);
    }

    FL_DEVICE Part<T> load() const { return {{load(0), load(1), load(2), load(3)}}; }

    // Four of a row's lanes ask for a line each.
    FL_DEVICE void prefetch() const {
        if (const int i = lane_index() % ROW_LANES; i < PANELS && 64 * i < spare_cols)
            prefetch_to_l2(first + 8 * i);
    }
};

// The sums and a bias, which stays in L1.
template <typename T>
FL_DEVICE Pack<T, WIDE> biased(Pack<T, WIDE> sums, fl_rows bias, int col, int64_t cols) {
    return sums + pack_at<T, WIDE>(bias, 0, col < (int)cols ? col : 0);
}

struct Nothing {};

// One turn does not cover the latency of a busy memory. An epilogue that reads much overloads this, to ask L2
// for it PREFETCH_TURNS turns ahead.
constexpr int PREFETCH_TURNS = 3;
static_assert(PREFETCH_TURNS * TURN_ROWS <= TILE_ROWS, "the epilogue knows only the next tile");

template <typename Epilogue>
FL_DEVICE void prefetch_inputs(const Epilogue &, int, int) {}

// ---- The kernel ----

struct Problem {
    struct {
        TensorMap a, b[2];
    } terms[FL_MAX_TERMS];
    int steps[FL_MAX_TERMS], total_steps;
    // A job is a cluster's two tiles. Jobs run down a band of rows, whose left side stays in L2, then across.
    int jobs_down, jobs_across, band;
    int job_cols;    // HALF if the tile's halves are the same columns of two GEMMs
    int *jobs_taken; // after each cluster's first; null if they are too few to repay its reset

    FL_DEVICE int jobs() const { return jobs_down * jobs_across; }

    FL_DEVICE int2 corner(int job) const {
        const int first = job / (band * jobs_across) * band, rank = job - first * jobs_across;
        const int height = min(band, jobs_down - first);
        return {(2 * (first + rank % height) + (int)blockIdx.x % 2) * TILE_ROWS, rank / height * job_cols};
    }
};

// Clusters claim their jobs, so one that another kernel, such as NCCL's, keeps off the GPU holds up only its
// first.
struct TileScheduler {
    static constexpr int SLOTS = 16; // more jobs than lie between the producer and the epilogue
    int jobs[SLOTS];
    Barrier posted[SLOTS];

    FL_DEVICE void claim(const Problem &p, unsigned round) {
        const int clusters = gridDim.x / 2, own_share = round * clusters + blockIdx.x / 2;
        const int job = clusters + (p.jobs_taken ? atomicAdd(p.jobs_taken, 1) : own_share);
        UNROLLED (block, 2) posted[round % SLOTS].deliver_in(block, jobs[round % SLOTS], job);
    }

    FL_DEVICE int job_after(unsigned round) {
        posted[round % SLOTS].wait(round / SLOTS);
        return jobs[round % SLOTS];
    }
};

template <bool B_TRANSPOSED>
struct Shared {
    struct {
        Tile<TILE_ROWS, DEPTH> a;
        std::conditional_t<B_TRANSPOSED, Tile<TILE_COLS, DEPTH>, Tile<DEPTH, TILE_COLS>> b;
    } stages[STAGES];
    Tile<64, TILE_COLS> epilogue_buffer;
    Ring<STAGES, BY_WARPS> ring;                 // a stage is free when the warps of both blocks have read it
    Barrier epilogue_full[2], epilogue_empty[2]; // by whose turn it is
    TileScheduler scheduler;
};

template <bool B_TRANSPOSED>
FL_DEVICE void feed(const Problem &p, Shared<B_TRANSPOSED> &shared) {
    const int half = blockIdx.x % 2;
    unsigned item = 0, round = 0;
    for (int job = blockIdx.x / 2; job < p.jobs(); job = shared.scheduler.job_after(round++)) {
        const int2 corner = p.corner(job);
        const int col = corner.y + half * (p.job_cols - HALF);
#pragma unroll 1
        for (int term = 0; term < FL_MAX_TERMS; term++) {
            const TensorMap &a = p.terms[term].a, &b = p.terms[term].b[half];
            for (int k = 0; k < p.steps[term] * DEPTH; k += DEPTH, item++) {
                auto &stage = shared.stages[item % STAGES];
                Barrier &landed = shared.ring.full[item % STAGES];
                shared.ring.empty[item % STAGES].wait(item / STAGES - 1);
                static_assert(sizeof stage == (TILE_ROWS + TILE_COLS) * DEPTH * 2, "TMA brings every byte");
                landed.arrive_expecting(sizeof stage);
                load_box(&stage.a, a, {0, 0, corner.x}, k, landed);
                if constexpr (B_TRANSPOSED)
                    load_box_for_pair(stage.b.chunks[0][half * HALF], b, {0, 0, col}, k, landed);
                else
                    UNROLLED (i, 2)
                        load_box_for_pair(stage.b.chunks[2 * half + i], b, {0, 0, k}, col + 64 * i, landed);
                if (half == 0 && term == 0 && k == 0) shared.scheduler.claim(p, round);
            }
        }
    }
    // The block must outlive the other's last signals to it.
    for (const unsigned end = item + STAGES; item < end; item++)
        shared.ring.empty[item % STAGES].wait(item / STAGES - 1);
}

template <typename T, bool HOLDS, bool B_TRANSPOSED>
FL_DEVICE void multiply(const Problem &p, Shared<B_TRANSPOSED> &shared) {
    const int row = 16 * (warp_index() % 4);
    const auto release = [&](unsigned item) {
        if (lane_index() < 2) shared.ring.empty[item % STAGES].arrive_in(lane_index());
    };
    Accumulator<16, TILE_COLS> sums = {};
    Rounded<TILE_COLS> held = {};
    bool holding = false;
    unsigned item = 0, round = 0;
    const auto hand_over = [&] {
        shared.epilogue_empty[1].wait(round - 1);
        shared.epilogue_buffer.store(held, row, 0);
        shared.epilogue_full[1].arrive();
        holding = false;
    };
    do {
#pragma unroll 1
        for (int step = 0; step < p.total_steps; step++, item++) {
            const auto &stage = shared.stages[item % STAGES];
            const auto a = stage.a.rows(HOLDS ? 64 : 0);
            shared.ring.wait(item);
            if constexpr (B_TRANSPOSED)
                start_wgmma<T, DEPTH>(sums, a, stage.b.rows(), step > 0);
            else
                start_wgmma<T, DEPTH>(sums, a, stage.b.columns().within_block(), step > 0);
            wait_for_wgmma<1>();
            if (step > 0) release(item - 1);
            if (HOLDS && holding && __all_sync(ALL_LANES, shared.epilogue_empty[1].has_ended(round - 1)))
                hand_over();
        }
        wait_for_wgmma<0>(sums);
        release(item - 1);

        if constexpr (HOLDS) {
            if (holding) hand_over();
            held.assign<T>(sums), holding = true;
        } else {
            shared.epilogue_empty[0].wait(round - 1);
            shared.epilogue_buffer.template store<T>(sums, row);
            shared.epilogue_full[0].arrive();
        }
    } while (uniform(shared.scheduler.job_after(round++)) < p.jobs());
    if (HOLDS && holding) hand_over();
}

template <typename T, bool B_TRANSPOSED, typename Epilogue>
FL_DEVICE void finish(const Problem &p, Shared<B_TRANSPOSED> &shared, const Epilogue &epilogue) {
    constexpr int NOWHERE = INT_MAX / 4 * 3; // a row past every tile
    const int own_row = lane_index() / ROW_LANES, chunk = lane_index() % ROW_LANES;
    const auto origin = [&](int job) {
        const int2 corner = job < p.jobs() ? p.corner(job) : int2{NOWHERE, 0};
        return int2{corner.x + own_row, corner.y + chunk * WIDE};
    };
    // Turns run on from one tile into the next.
    int row = (warp_index() - 1) * (32 / ROW_LANES);
    int2 here = origin(blockIdx.x / 2);
    auto next = epilogue.fetch(here.x + row, here.y);
    for (unsigned round = 0; here.x < NOWHERE; round++) {
        const int2 following = origin(uniform(shared.scheduler.job_after(round)));
        const auto ahead = [&](int turns) {
            const int later = row + turns * TURN_ROWS;
            return later < TILE_ROWS ? int2{here.x + later, here.y}
                                     : int2{following.x + later - TILE_ROWS, following.y};
        };
#pragma unroll 1
        for (int group = 0; group < 2; group++) {
            shared.epilogue_full[group].wait(round);
#pragma unroll 1
            for (; row < 64 * (group + 1); row += TURN_ROWS) {
                const auto fetched = next;
                next = epilogue.fetch(ahead(1).x, ahead(1).y);
                prefetch_inputs(epilogue, ahead(PREFETCH_TURNS).x, ahead(PREFETCH_TURNS).y);
                Part<T> sums;
                UNROLLED (i, PANELS)
                    sums[i] = shared.epilogue_buffer.template pack<T>(row % 64 + own_row, i, chunk);
                epilogue(here.x + row, here.y, sums, fetched);
            }
            shared.epilogue_empty[1 - group].arrive();
        }
        row -= TILE_ROWS, here = following;
    }
}

template <typename T, bool B_TRANSPOSED, typename Epilogue>
__global__ void __cluster_dims__(2) __launch_bounds__(THREADS, 1)
    matmul_kernel(const __grid_constant__ Problem p, const __grid_constant__ Epilogue epilogue) {
    auto &shared = shared_memory<Shared<B_TRANSPOSED>>();
    if (threadIdx.x == 0) {
        shared.ring.init(4);
        for (Barrier &posted : shared.scheduler.posted) posted.init(1);
        UNROLLED (i, 2)
            shared.epilogue_full[i].init(WARPGROUP), shared.epilogue_empty[i].init(32 * EPILOGUE_WARPS);
    }
    sync_cluster();
    begin_pipeline();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 2) {
        grow_registers<HOLDER_REGISTERS>();
        multiply<T, true>(p, shared);
    } else if (warpgroup == 1) {
        shrink_registers<CONSUMER_REGISTERS>();
        multiply<T, false>(p, shared);
    } else {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp_index() > 0)
            finish<T>(p, shared, epilogue);
        else if (elect_one())
            feed(p, shared);
    }
}

// The tile's halves are adjacent columns of `left`, or, given `right`, the same columns of each.
fl_status prepare(const fl_call *call, const fl_matmul_problem &left, const fl_matmul_problem *right,
                  Problem *p);

template <typename T, bool B_TRANSPOSED, typename Epilogue>
fl_status run(const fl_call *call, const Epilogue &epilogue, const fl_matmul_problem &left,
              const fl_matmul_problem *right = nullptr) {
    Problem p;
    FL_TRY(prepare(call, left, right, &p));
    Grid grid =
        persistent_grid<Shared<B_TRANSPOSED>>(gpu_of(call), 2ll * p.jobs_down * p.jobs_across, THREADS);
    grid.blocks -= grid.blocks % 2;
    return launch(call, matmul_kernel<T, B_TRANSPOSED, Epilogue>, grid, p, epilogue);
}

// Calls `body` with a value of the GEMM's type, and with whether its right side is transposed as a
// constant.
template <typename Body>
fl_status with_form(const fl_matmul_problem &p, Body body) {
    return with_half_type(p.c.dtype, [&](auto type) {
        return p.terms[0].b_transposed ? body(type, std::true_type{}) : body(type, std::false_type{});
    });
}

} // namespace fl::sm90::gemm
