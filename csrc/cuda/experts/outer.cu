// grouped_outer for every GPU from sm_80 on. One block sums all of an expert's rows for its tile, so nothing
// is added across blocks.
#include "cuda/experts/block.cuh"

namespace fl {
namespace grouped {
namespace {

template <typename T>
__global__ void __launch_bounds__(THREADS, BLOCKS_ON_SM)
    outer_kernel(const __grid_constant__ fl_grouped_outer_problem p, const Tokens tokens) {
    auto &buffers = shared_memory<Buffers>();
    follow_previous_kernel();
    const int each = Tiles::jobs_of_expert(p);
    const Job job = Tiles::job(p, p.plan.offsets, blockIdx.x / each, blockIdx.x % each);
    const int rows = (int)p.m - job.row, cols = (int)p.n - job.col, own = warpgroup_index();
    const auto rows_of_step = [&](int step) {
        return PanelRows(p.plan, job.first + step * PANEL, job.end, gathers(p));
    };

    // Each turn of the loop fetches step `next` while it multiplies the step before.
    const int steps = steps_over(job.end - job.first);
    PanelRows depth = rows_of_step(0);
    Share share(rows, cols);
#pragma unroll 1
    for (int next = 0; next <= steps; next++) {
        Stage &coming = buffers.stages[next % 2], &ready = buffers.stages[1 - next % 2];
        wait_for_copies();
        if (next < steps) {
            depth.fetch(&coming.a[own], p.a, tokens, job.row + own * PANEL, (int)p.m);
            depth.fetch(&coming.b[own], p.b, tokens, job.col + own * PANEL, (int)p.n);
            depth = rows_of_step(next + 1);
        }
        if (next > 0) share.add<T, DOWN_COLUMNS, DOWN_COLUMNS>(ready);
    }

    const fl_rows c = fl_rows_from(p.c, job.expert * p.m + job.row, job.col);
    if (c.dtype == FL_FLOAT32)
        store_floats(share.sums, c, share.row, share.col, rows, cols);
    else
        share.result<T>(buffers).template flush<THREADS>(c, 0, rows, cols);
}

fl_status multiply(const fl_call *call, const fl_grouped_outer_problem &p) {
    const Grid grid = {Tiles::most_jobs(p), dim3(THREADS), sizeof(Buffers), EARLY};
    return with_half_type(p.a.matrix.dtype, [&](auto type) {
        return launch(call, outer_kernel<decltype(type)>, grid, p, Tokens(p.plan));
    });
}

} // namespace
} // namespace grouped

fl_status grouped_outer(const fl_call *call, const fl_grouped_outer_problem *p) {
    unsigned *counter;
    FL_TRY(reserve_counter(call, &counter));
#ifdef FL_HOPPER
    // Most of Hopper's tile would be idle in the gradient of one of LoRA's factors.
    if (sm90::can_run(*p) && prefers_hopper(call, p->m > PANEL && p->n > grouped::SIDE))
        return sm90::grouped_outer(call, *p, counter);
#endif
    return grouped::multiply(call, *p);
}

} // namespace fl
