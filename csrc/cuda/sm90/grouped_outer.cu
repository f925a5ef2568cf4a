// grouped_outer on Hopper.
#include "cuda/sm90/grouped.cuh"

namespace fl::sm90 {
namespace grouped {
namespace {

// The steps through an expert's rows. The first takes the odd ones, or is all zeros if there are no rows.
struct Depth {
    int steps, second; // where the second step starts
    // If the first panel is all the expert's own, TMA can bring it. The gathered side's zeros cancel the
    // rest.
    bool starts_by_tma;

    FL_DEVICE Depth(const fl_grouped_outer_problem &p, const Job &job)
        : steps(max(1, steps_over(job.end - job.first))), second(job.end - (steps - 1) * PANEL),
          starts_by_tma(gathers(p) && job.first + PANEL <= job.end) {}
};

struct Outer {
    static constexpr int JOBS_IN_HAND = NOTICES; // the ring can hold several
    fl_grouped_outer_problem p;
    Tokens tokens;
    TensorMap a_map, b_map;

    // Ranks the experts by their rows, the deepest first.
    FL_DEVICE void prepare(Shared &shared) const {
        const int experts = p.plan.experts;
        const auto depth = [&](int e) { return shared.offsets[e + 1] - shared.offsets[e]; };
        for (int e = threadIdx.x; e <= experts; e += THREADS) shared.offsets[e] = p.plan.offsets[e];
        __syncthreads();
        for (int e = threadIdx.x; e < experts; e += THREADS) {
            int rank = 0;
#pragma unroll 8
            for (int other = 0; other < experts; other++) rank += depth(other) + (other < e) > depth(e);
            shared.ranked[rank] = (int16_t)e;
        }
        __syncthreads();
    }

    // Jobs come from both ends of that order in turn. So no deep one is left for the end, and the shallow
    // ones, which memory bounds, run beside those that the tensor cores bound.
    FL_DEVICE Job job(const Shared &shared, int index) const {
        const int each = Tiles::jobs_of_expert(p), all = each * p.plan.experts;
        if (index >= all) return Job::none();
        const unsigned place = index % 2 ? all - 1 - index / 2 : index / 2;
        return Tiles::job(p, shared.offsets, shared.ranked[place / each], place % each);
    }

    FL_DEVICE void post(Notice &, const Job &) const {}

    // A panel that is left out makes sums that are dropped.
    FL_DEVICE void load(Feeder &feeder, const Job &job) const {
        const int a_panels = p.a.by_token ? 0 : min(A_PANELS, steps_over(p.m - job.row));
        const int b_panels = p.b.by_token ? 0 : min(B_PANELS, steps_over(p.n - job.col));
        const auto load_rows = [&](int first) {
            feeder.load(a_panels + b_panels, [&](Stage &stage, Barrier &landed) {
                UNROLLED (i, A_PANELS)
                    if (i < a_panels)
                        load_box(&stage.a[i], a_map, {0, 0, first}, job.row + i * PANEL, landed);
                UNROLLED (i, B_PANELS)
                    if (i < b_panels)
                        load_box(&stage.b[i], b_map, {0, 0, first}, job.col + i * PANEL, landed);
            });
        };
        const Depth depth(p, job);
        depth.starts_by_tma ? load_rows(job.first) : feeder.load(0, [](Stage &, Barrier &) {});
#pragma unroll 1
        for (int first = depth.second; first < job.end; first += PANEL) load_rows(first);
    }

    FL_DEVICE void copy_step(Stage &stage, const Job &job, const Depth &depth, int step,
                             unsigned token) const {
        const auto fill = [&](auto &panels, const fl_routed &x, int col, int cols) {
            constexpr int COUNT = sizeof panels / sizeof(Panel);
            if (x.by_token)
                Sources(job.first, depth.second, token).copy<COUNT>(panels, x.matrix, col, cols, step > 0);
            else if (step == 0 && !depth.starts_by_tma)
                Sources(job.first, depth.second).copy<COUNT>(panels, x.matrix, col, cols, false);
        };
        fill(stage.a, p.a, job.row, (int)p.m), fill(stage.b, p.b, job.col, (int)p.n);
    }

    // Loads return in order, behind the copies. So the pairs are asked for a batch of steps ahead.
    FL_DEVICE void copy(Feeder &feeder, const Job &job, const Notice &notice) const {
        constexpr int BATCH = LISTED_ROWS / PANEL;
        const Depth depth(p, job);
        const auto row_of = [&](int step) {
            return (step ? depth.second + (step - 1) * PANEL : job.first) + Sources::row_to_find();
        };
        unsigned pairs[BATCH], found[BATCH];
        UNROLLED (i, BATCH) pairs[i] = notice.pairs[row_of(i) - job.first];
#pragma unroll 1
        for (int first = 0; first < depth.steps; first += BATCH) {
            UNROLLED (i, BATCH) found[i] = tokens.of(pairs[i]);
            UNROLLED (i, BATCH)
                if (const int step = first + BATCH + i; step < depth.steps)
                    pairs[i] = p.plan.pairs[row_of(step)];
#pragma unroll 1
            for (int step = first; step < min(depth.steps, first + BATCH); step++) {
                feeder.copy([&](Stage &stage) { copy_step(stage, job, depth, step, found[0]); });
                UNROLLED (i, BATCH - 1) found[i] = found[i + 1];
            }
        }
    }

    template <typename T>
    FL_DEVICE Target multiply(Consumer<T, Outer> &consumer, const Job &job, const Notice &) const {
        const int top = job.row + own_consumer() * PANEL, row = top + 16 * (warp_index() % 4), m = (int)p.m;
        const int steps = Depth(p, job).steps;
        if (top >= m) return consumer.skip(steps), Target{};

        const bool is_narrow = job.col + COLS / 2 >= p.n;
        consumer.template multiply<DOWN_COLUMNS, DOWN_COLUMNS>(steps, true, false, is_narrow);
        if (p.c.dtype != FL_FLOAT32) return {job.expert * m + row, (job.expert + 1) * m, job.col};
        store_floats(consumer.sums, fl_rows_from(p.c, job.expert * p.m, 0), row, job.col, m, (int)p.n);
        return {};
    }

    static FL_DEVICE unsigned parts() { return 1; }

    template <typename T>
    FL_DEVICE void store(const Piece<T> &piece, int) const {
        piece.store(p.c, (int)p.n, [&](int col) { return piece.target.col + col; });
    }
};

} // namespace
} // namespace grouped

bool can_run(const fl_grouped_outer_problem &p) {
    using namespace grouped;
    return can_read(p.a) && can_read(p.b) && p.plan.experts * p.m <= INT_MAX / 2 && has_jobs(p);
}

fl_status grouped_outer(const fl_call *call, const fl_grouped_outer_problem &p, unsigned *jobs_taken) {
    using namespace grouped;
    Outer work = {p, Tokens(p.plan), {}, {}};
    FL_TRY(map_routed(call, p.plan, p.a, p.m, &work.a_map));
    FL_TRY(map_routed(call, p.plan, p.b, p.n, &work.b_map));
    return run(call, work, p.a.matrix.dtype, jobs_taken);
}

} // namespace fl::sm90
