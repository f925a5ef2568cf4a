// RoPE's tables, with a thread for each angle. Angles reach millions of radians, so the fast intrinsics would
// not do.
#include "cuda/vector.cuh"

namespace fl {
namespace {

__global__ void rope_tables_kernel(const fl_rope_tables_problem p) {
    const int64_t token = thread_in_grid() / p.pairs, pair = thread_in_grid() % p.pairs;
    if (token >= p.tokens) return;
    const float angle = (float)fl_index_at(p.positions, token) * load_any<1>(p.frequencies, 0, pair)[0];
    const Vec<1> cos = {cosf(angle) * p.scale}, sin = {sinf(angle) * p.scale};
    UNROLLED (half, 2) {
        store_any(p.cos, token, half * p.pairs + pair, cos);
        store_any(p.sin, token, half * p.pairs + pair, sin);
    }
}

} // namespace

fl_status rope_tables(const fl_call *call, const fl_rope_tables_problem *p) {
    return launch(call, rope_tables_kernel, grid_over(p->tokens * p->pairs), *p);
}

} // namespace fl
