// Rotary embedding of q and k in one launch. A thread owns 2N channels that pair up among themselves, and applies
// one read of the tables to several heads of one token.
#include "cuda/vector.cuh"

namespace fl {
namespace {

constexpr int HEADS_PER_THREAD = 4;

template <int N>
__host__ __device__ int64_t lanes_per_head(const fl_rope_problem &p) {
    return fl_ceil_div(p.dim, 2 * N);
}

__host__ __device__ int64_t head_groups(const fl_rope_problem &p) {
    return fl_ceil_div(p.q_heads + p.k_heads, HEADS_PER_THREAD);
}

template <typename T, int N, bool INTERLEAVED>
__global__ void __launch_bounds__(128) rope_kernel(const fl_rope_problem p) {
    const int64_t lanes = lanes_per_head<N>(p), groups = head_groups(p), index = thread_in_grid();
    const int64_t lane = index % lanes, group = index / lanes % groups, token = index / lanes / groups;
    const int64_t batch = token / p.seq, position = token % p.seq;
    if (batch >= p.batch) return;

    // Lanes past the rotary channels copy two adjacent packs, of which the second may not exist.
    const bool rotates = 2 * N * lane < p.rotary, split = rotates && !INTERLEAVED;
    const int64_t cols[2] = {split ? N * lane : 2 * N * lane, split ? N * lane + p.rotary / 2 : 2 * N * lane + N};
    const auto head_of = [&](fl_heads q, fl_heads k, int64_t head) {
        return head < p.q_heads ? fl_head_rows(q, batch, head) : fl_head_rows(k, batch, head - p.q_heads);
    };
    const int64_t first_head = group * HEADS_PER_THREAD, heads = p.q_heads + p.k_heads - first_head;

    Pack<T, N> packs[HEADS_PER_THREAD][2] = {};
    UNROLLED (h, HEADS_PER_THREAD)
        UNROLLED (j, 2)
            if (h < heads && cols[j] < p.dim)
                packs[h][j] = pack_at<T, N>(head_of(p.q, p.k, first_head + h), position, cols[j]);

    if (rotates) {
        Vec<N> cos[2], sin[2];
        UNROLLED (j, 2) {
            cos[j] = load_any<N>(fl_head_rows(p.cos, batch, 0), position, cols[j]);
            sin[j] = load_any<N>(fl_head_rows(p.sin, batch, 0), position, cols[j]);
        }
        // Element `side` of pair `pair`, among two packs.
        const auto at = [](Vec<N>(&x)[2], int pair, int side) -> float & {
            const int i = INTERLEAVED ? 2 * pair + side : pair + side * N;
            return x[i / N][i % N];
        };
        // The map's matrix is [[cos_a, -sin_a], [sin_b, cos_b]]; the adjoint swaps its corners.
        UNROLLED (i, N) {
            const float upper = -at(sin, i, 0), lower = at(sin, i, 1);
            at(sin, i, 0) = p.adjoint ? lower : upper, at(sin, i, 1) = p.adjoint ? upper : lower;
        }
        UNROLLED (h, HEADS_PER_THREAD) {
            Vec<N> x[2] = {unpack(packs[h][0]), unpack(packs[h][1])}, y[2];
            UNROLLED (i, N)
                UNROLLED (side, 2)
                    at(y, i, side) = at(x, i, side) * at(cos, i, side) + at(x, i, 1 - side) * at(sin, i, side);
            UNROLLED (j, 2) packs[h][j] = pack<T>(y[j]);
        }
    }

    UNROLLED (h, HEADS_PER_THREAD)
        UNROLLED (j, 2)
            if (h < heads && cols[j] < p.dim)
                pack_at<T, N>(head_of(p.q_out, p.k_out, first_head + h), position, cols[j]) = packs[h][j];
}

template <int N>
fl_status run(const fl_call *call, const fl_rope_problem &p) {
    return with_type(p.q.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(call, p.interleaved ? rope_kernel<T, N, true> : rope_kernel<T, N, false>,
                      grid_over(p.batch * p.seq * head_groups(p) * lanes_per_head<N>(p), 128), p);
    });
}

} // namespace

fl_status rope(const fl_call *call, const fl_rope_problem *p) {
    const bool wide = p->dim % WIDE == 0 && p->rotary % (2 * WIDE) == 0 &&
                      all_aligned(p->q, p->k, p->cos, p->sin, p->q_out, p->k_out);
    return wide ? run<WIDE>(call, *p) : run<1>(call, *p);
}

} // namespace fl
