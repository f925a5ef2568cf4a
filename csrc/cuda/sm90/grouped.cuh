// The pipeline of the grouped GEMMs on Hopper: a persistent block on each SM, which makes 128 x 256 tiles.
//
//   warp 0            the scheduler: claims the jobs, and posts a notice of each
//   warp 1            has TMA fill the stages, of 64 terms each
//   warps 2, 3        the copiers: fill the panels that TMA cannot, with cp.async
//   warpgroups 1, 2   the consumers: sum 64 rows each, and store them while they sum the next
//
// TMA can neither gather rows nor stop at an expert's last, which is what the copiers are for. A stage is
// full when TMA's bytes have come, and each copier's. A warp that feeds has about 700 ns for a step, and is
// alone with its chain of instructions: so each has one task, and as little arithmetic as can be.
//
// In half of the experts' last tiles, warpgroup 2 has no rows. It then leaves the tensor cores to the other.
// There are no clusters: what two blocks save by sharing weights, they lose in jobs of 256 rows.
//
// A kind of work has methods for each role: `job` and `post`; `load`; `copy`; and `multiply` and `store`. The
// whole block calls its `prepare` first.
#pragma once

#include <limits.h>

#include "cuda/experts/panel.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fl::sm90::grouped {

constexpr int A_PANELS = 2, B_PANELS = 4, ROWS = A_PANELS * PANEL, COLS = B_PANELS * PANEL;
constexpr int STAGES = 4, NOTICES = 4, THREADS = (1 + A_PANELS) * WARPGROUP, COPIERS = 64;
constexpr int LISTED_ROWS = 4 * PANEL; // in a notice
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;
static_assert(registers_fit(3, PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS));

using Tiles = Tiling<ROWS, COLS>;
using Outbox = fl::Tile<16, PANEL>; // of a consumer's warp
using Sums = Accumulator<16, COLS>;

struct alignas(1024) Stage {
    Panel a[A_PANELS], b[B_PANELS];
};

struct Notice {
    Job job;
    int32_t pairs[LISTED_ROWS]; // of its first rows: a copier's own loads would queue behind its copies
    alignas(8) float bias[COLS];
};

struct Shared {
    Stage stages[STAGES];
    Outbox outboxes[A_PANELS * WARPGROUP / 32];
    Notice notices[NOTICES];
    Ring<STAGES, BY_WARPS> ring;
    Ring<NOTICES, BY_THREADS> board;     // every thread reads each notice
    int32_t offsets[FL_MAX_EXPERTS + 1]; // this and the next are for work that ranks the experts
    int16_t ranked[FL_MAX_EXPERTS];
};

FL_DEVICE Job read_job(Shared &shared, unsigned round) {
    shared.board.wait(round);
    const Job &job = shared.notices[round % NOTICES].job;
    return {uniform(job.expert), uniform(job.first), uniform(job.end), uniform(job.row), uniform(job.col)};
}

// ---- Producers ----

template <typename Work>
FL_DEVICE void schedule(const Work &work, Shared &shared, unsigned *jobs_taken) {
    for (unsigned round = 0;; round++) {
        Notice &notice = shared.notices[round % NOTICES];
        static_assert(Work::JOBS_IN_HAND <= NOTICES);
        if (const int done = round - Work::JOBS_IN_HAND; done >= 0)
            shared.board.empty[done % NOTICES].wait(done / NOTICES);
        const Job job = work.job(shared, Tickets(jobs_taken).current());
        if (lane_index() == 0) notice.job = job;
        const int32_t *pairs = work.p.plan.pairs;
        UNROLLED (i, LISTED_ROWS / 32) {
            const int row = 32 * i + lane_index();
            notice.pairs[row] = pairs && row < job.end - job.first ? pairs[job.first + row] : 0;
        }
        if (job.exists()) work.post(notice, job);
        __syncwarp();
        if (lane_index() == 0) shared.board.full[round % NOTICES].arrive();
        shared.board.release(round);
        if (!job.exists()) return;
    }
}

// A place in the ring, of a thread that fills stages.
class Feeder {
    Shared &shared;
    unsigned item = 0;

    FL_DEVICE unsigned free_stage() {
        shared.ring.empty[item % STAGES].wait(item / STAGES - 1);
        return item++ % STAGES;
    }

  public:
    FL_DEVICE explicit Feeder(Shared &shared) : shared(shared) {}

    // Calls visit(job, notice) for each of the block's jobs.
    template <typename Visit>
    FL_DEVICE void for_each_job(Visit visit) {
        for (unsigned round = 0;; round++) {
            const Job job = read_job(shared, round);
            if (!job.exists()) return;
            visit(job, shared.notices[round % NOTICES]);
            shared.board.release(round);
        }
    }

    // For a whole warp. One lane calls fill(stage, barrier), which has TMA bring that many panels.
    template <typename Fill>
    FL_DEVICE void load(int panels, Fill fill) {
        const unsigned stage = free_stage();
        if (!elect_one()) return;
        shared.ring.full[stage].arrive_expecting(panels * sizeof(Panel));
        fill(shared.stages[stage], shared.ring.full[stage]);
    }

    // For every copier. fill(stage) may start copies into the next stage.
    template <typename Fill>
    FL_DEVICE void copy(Fill fill) {
        const unsigned stage = free_stage();
        fill(shared.stages[stage]);
        shared.ring.full[stage].arrive_after_own_copies();
    }
};

// Where a copier's packs of a panel come from: the plan's rows from `first` on, or their tokens. Those from
// `end` on are zeros, whatever lies there: another expert's NaN must not reach this one.
class Sources {
    static constexpr int TURN_ROWS = COPIERS / Panel::CHUNKS, TURNS = PANEL / TURN_ROWS;
    unsigned rows[TURNS];
    int spare_rows; // from the thread's first on

    static FL_DEVICE int own_row() { return threadIdx.x % COPIERS / Panel::CHUNKS; }

  public:
    FL_DEVICE Sources(int first, int end) : spare_rows(end - first - own_row()) {
        UNROLLED (i, TURNS) rows[i] = first + own_row() + TURN_ROWS * i;
    }

    // The lanes that share some rows each find the token of one: this row of the panel.
    static FL_DEVICE int row_to_find() { return own_row() + TURN_ROWS * (threadIdx.x % TURNS); }

    FL_DEVICE Sources(int first, int end, unsigned found_token) : spare_rows(end - first - own_row()) {
        static_assert(TURNS == Panel::CHUNKS, "as many lanes share a row as each has rows");
        UNROLLED (i, TURNS) rows[i] = __shfl_sync(ALL_LANES, found_token, i, TURNS);
    }

    // Starts filling COUNT panels with the columns from `col` on. Those from `cols` on are zeros.
    template <int COUNT>
    FL_DEVICE void copy(Panel *panels, const fl_rows &x, int col, int cols, bool has_all_rows) const {
        const uint16_t *top = (const uint16_t *)x.data + col + own_panel_col();
        const auto to = panels->at(own_row(), own_panel_col());
        const int spare_cols = cols - col - own_panel_col();
        const auto copy_rows = [&](auto has_row) {
            UNROLLED (i, TURNS) {
                // As one instruction, or the products would be hoisted out of a loop and spilled.
                const uint16_t *from;
                asm("mad.wide.u32 %0, %1, %2, %3;"
                    : "=l"(from)
                    : "r"(rows[i]), "r"(unsigned(2 * x.stride)), "l"(top));
                UNROLLED (j, COUNT)
                    copy_async(to.plus(TURN_ROWS * i, 0) + j * sizeof(Panel), from + j * PANEL,
                               has_row(i) && j * PANEL < spare_cols);
            }
        };
        if (has_all_rows)
            copy_rows([](int) { return true; });
        else
            copy_rows([&](int i) { return TURN_ROWS * i < spare_rows; });
    }
};

// ---- Consumers ----

FL_DEVICE int own_consumer() { return warpgroup_index() - 1; }

// Where a warp's 16 rows of a tile go. Those from `end` on are dropped.
struct Target {
    int row, end, col;
};

// A quarter of those, in shared memory: 8 rows of a panel, and of the panel that lies half a tile further on.
// A warp reads 4 rows of one at a time.
template <typename T>
struct Piece {
    static constexpr int TURNS = 2;
    Outbox &outbox;
    Target target; // from the piece's first row
    int panel;

    static FL_DEVICE int own_chunk() { return threadIdx.x % Panel::CHUNKS; }
    static FL_DEVICE int row_in(int turn) { return 4 * turn + threadIdx.x % 32 / Panel::CHUNKS; }

    FL_DEVICE Pack<T, WIDE> pack(int half, int turn, int chunk) const {
        return *(Pack<T, WIDE> *)outbox.pointer_to(8 * half + row_in(turn), chunk * WIDE);
    }

    // col_of(column of the tile) is one of c's `cols`, or lies past them.
    template <typename ColOf>
    FL_DEVICE void store(const fl_rows &c, int cols, ColOf col_of) const {
        const int row = target.row + row_in(0);
        UNROLLED (half, 2) {
            const int col = col_of(half * COLS / 2 + panel * PANEL + own_chunk() * WIDE);
            T *to = (T *)&pack_at<T, WIDE>(c, row, col);
            UNROLLED (turn, TURNS)
                store_if(row + 4 * turn < target.end && col < cols,
                         (Pack<T, WIDE> *)(to + 4 * turn * c.stride), pack(half, turn, own_chunk()));
        }
    }
};

// Writes four 8 x 8 matrices. A branch round it would be turned into an index, which registers cannot take.
template <typename T>
FL_DEVICE void store_matrices_if(bool wanted, uint32_t address, Pack<T, WIDE> x) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0;"
                 "@p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3}; }" ::"r"(x.words[0]),
                 "r"(x.words[1]), "r"(x.words[2]), "r"(x.words[3]), "r"(address), "r"((int)wanted)
                 : "memory");
}

// A warp's last results. An expert's GEMMs are shallow, so stores would take up to a fifth of their time.
// Instead the results wait in registers, and a part goes out in each step of the next tile. A part must be
// short: beside wgmma, each instruction takes about four cycles.
template <typename T, typename Work>
class Backlog {
    static constexpr int PIECES = 4;
    const Work &work;
    Outbox &outbox;
    Pack<T, WIDE> packs[PIECES][4] = {};
    Target target = {};
    unsigned piece = PIECES, part = 0;

    FL_DEVICE void stage_piece() {
        const unsigned lane = threadIdx.x % 32;
        const auto cursor = outbox.at(lane % 8, lane / 8 * WIDE);
        __syncwarp();
        UNROLLED (i, PIECES)
            UNROLLED (j, 4) store_matrices_if(i == piece, cursor.plus(j / 2 * 8, j % 2 * 32), packs[i][j]);
        __syncwarp();
    }

  public:
    FL_DEVICE Backlog(const Work &work, Outbox &outbox) : work(work), outbox(outbox) {}

    FL_DEVICE void take(const Sums &sums, Target to) {
        UNROLLED (i, PIECES)
            UNROLLED (j, 4) packs[i][j] = own_words<T>(sums, i / 2, j / 2 * 4 + i % 2 * 2 + j % 2);
        target = to, piece = 0;
    }

    FL_DEVICE void store_part() {
        if (piece == PIECES) return;
        if (part == 0) stage_piece();
        work.store(
            Piece<T>{outbox, {target.row + int(piece / 2 * 8), target.end, target.col}, int(piece % 2)},
            part);
        if (++part == work.parts()) piece++, part = 0;
    }

    FL_DEVICE void store_all() {
#pragma unroll 1
        while (piece < PIECES) store_part();
    }
};

// A side that starts at `first`. Its next panels lie below that in a tile that is summed along its rows, and
// beside it otherwise: in shared memory, the two are the same.
template <Reduction REDUCTION>
FL_DEVICE SharedOperand<REDUCTION, sizeof(Panel)> side_from(const Panel &first) {
    static_assert(PANEL == 64, "at this width alone, a portable tile has the layout of TMA and wgmma");
    return {shared_address(&first)};
}

// A thread's place in the ring, and its sums.
template <typename T, typename Work>
class Consumer {
    Shared &shared;
    unsigned item = 0;

    template <Reduction OF_A, Reduction OF_B, int WIDTH>
    FL_DEVICE void sum(Accumulator<16, WIDTH> &c, int steps, bool has_copies, bool adds) {
        const int own = own_consumer();
        __builtin_assume(steps > 0); // a path round the loop would make ptxas serialise the wgmmas
#pragma unroll 1
        for (int step = 0; step < steps; step++, item++) {
            const Stage &stage = shared.stages[item % STAGES];
            shared.ring.wait(item);
            if (has_copies) publish_shared_stores();
            backlog.store_part(); // after the fence, which would wait for its stores
            start_wgmma<T, PANEL>(c, side_from<OF_A>(stage.a[own]), side_from<OF_B>(stage.b[0]),
                                  adds || step > 0);
            wait_for_wgmma<1>();
            if (step > 0) shared.ring.release(item - 1);
        }
        wait_for_wgmma<0>(c);
        shared.ring.release(item - 1);
    }

  public:
    Sums sums = {};
    Backlog<T, Work> backlog;

    FL_DEVICE Consumer(Shared &shared, const Work &work)
        : shared(shared), backlog(work, shared.outboxes[warp_index() - WARPGROUP / 32]) {}

    // Sums the next `steps` stages. The copiers do not wait for their copies, so the fence that those need is
    // here. A narrow tile lacks its right half.
    template <Reduction OF_A, Reduction OF_B>
    FL_DEVICE void multiply(int steps, bool has_copies, bool adds, bool is_narrow) {
        if (is_narrow)
            sum<OF_A, OF_B>(reinterpret_cast<Accumulator<16, COLS / 2> &>(sums), steps, has_copies, adds);
        else
            sum<OF_A, OF_B>(sums, steps, has_copies, adds);
    }

    FL_DEVICE void skip(int steps) {
#pragma unroll 1
        for (int step = 0; step < steps; step++, item++)
            shared.ring.wait(item), shared.ring.release(item), backlog.store_part();
    }
};

// `multiply` returns where the sums go, or no rows.
template <typename T, typename Work>
FL_DEVICE void consume(const Work &work, Shared &shared) {
    Consumer<T, Work> consumer(shared, work);
    for (unsigned round = 0;; round++) {
        const Job job = read_job(shared, round);
        const Target target =
            job.exists() ? work.multiply(consumer, job, shared.notices[round % NOTICES]) : Target{};
        shared.board.release(round);
        consumer.backlog.store_all();
        if (!job.exists()) return;
        if (target.row < target.end) consumer.backlog.take(consumer.sums, target);
    }
}

// ---- The kernel ----

template <typename T, typename Work>
__global__ void __launch_bounds__(THREADS, 1)
    grouped_kernel(const __grid_constant__ Work work, unsigned *jobs_taken) {
    auto &shared = shared_memory<Shared>();
    if (threadIdx.x == 0) shared.ring.init(A_PANELS, 1 + COPIERS), shared.board.init(1 + A_PANELS);
    begin_pipeline();
    work.prepare(shared);
    if (warpgroup_index() > 0) {
        grow_registers<CONSUMER_REGISTERS>();
        consume<T>(work, shared);
    } else {
        shrink_registers<PRODUCER_REGISTERS>();
        Feeder feeder(shared);
        if (warp_index() == 0) return schedule(work, shared, jobs_taken);
        if (warp_index() == 1)
            return feeder.for_each_job([&](const Job &job, const Notice &) { work.load(feeder, job); });
        feeder.for_each_job([&](const Job &job, const Notice &notice) { work.copy(feeder, job, notice); });
        wait_for_own_copies();
    }
}

template <typename Work>
fl_status run(const fl_call *call, const Work &work, fl_dtype dtype, unsigned *jobs_taken) {
    FL_TRY(reset_counter(call, jobs_taken));
    const Grid grid = persistent_grid<Shared>(gpu_of(call), Tiles::most_jobs(work.p), THREADS);
    return with_half_type(dtype, [&](auto type) {
        return launch(call, grouped_kernel<decltype(type), Work>, grid, work, jobs_taken);
    });
}

// TMA cannot describe an empty matrix, and the count of jobs taken must not overflow.
template <typename Problem>
bool has_jobs(const Problem &p) {
    return fl_pair_count(&p.plan) > 0 && Tiles::most_jobs(p) > 0 && Tiles::most_jobs(p) <= INT_MAX / 2;
}

inline bool can_read(const fl_routed &x) {
    return x.matrix.stride >= !x.by_token && x.matrix.stride <= INT_MAX;
}

// A matrix that is gathered needs no map.
inline fl_status map_routed(const fl_call *call, const fl_plan &plan, const fl_routed &x, int64_t cols,
                            TensorMap *map) {
    return x.by_token ? FL_OK : map_matrix(call, x.matrix, fl_pair_count(&plan), cols, PANEL, map);
}

} // namespace fl::sm90::grouped
