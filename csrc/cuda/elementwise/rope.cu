// Rotary embedding of q and k in one launch. A thread applies one read of the tables to several heads.
// threadIdx.x runs along a head, threadIdx.y across heads, and threadIdx.z across tokens.
#include "cuda/elementwise/rope.cuh"

#include "cuda/fp8.cuh"

namespace fl {
namespace {

constexpr int THREADS = 128;
constexpr int HEADS_IN_FLIGHT = 4;

// `in` and `out` are the [heads, dim] matrices of one token.
template <typename T, int N, bool INTERLEAVED>
FL_DEVICE void rotate_heads(const Rotation<N, INTERLEAVED> &rotation, fl_rows in, fl_rows out, int heads,
                            int dim, CastingStore<FL_E5M2> &store) {
    const int (&cols)[2] = rotation.cols;
#pragma unroll 1
    for (int first = threadIdx.y; first < heads; first += HEADS_IN_FLIGHT * blockDim.y) {
        Pack<T, N> packs[HEADS_IN_FLIGHT][2];
        UNROLLED (h, HEADS_IN_FLIGHT)
            UNROLLED (j, 2)
                if (const int head = first + h * blockDim.y; head < heads && cols[j] < dim)
                    packs[h][j] = pack_at<T, N>(in, head, cols[j]);
        UNROLLED (h, HEADS_IN_FLIGHT) {
            const int head = first + h * blockDim.y;
            if (head >= heads) break;
            if (rotation.rotates) {
                Vec<N> x[2] = {unpack(packs[h][0]), unpack(packs[h][1])};
                rotation.rotate(x);
                UNROLLED (j, 2) packs[h][j] = pack<T>(x[j]);
            }
            UNROLLED (j, 2)
                if (cols[j] < dim) store(pack_at<T, N>(out, head, cols[j]), packs[h][j]);
        }
    }
}

template <typename T, typename Table, int N, bool INTERLEAVED>
__global__ void __launch_bounds__(THREADS) rope_kernel(const __grid_constant__ fl_rope_problem p) {
    const int64_t token = (int64_t)blockIdx.x * blockDim.z + threadIdx.z;
    const int64_t batch = token / p.seq, position = token % p.seq;
    follow_previous_kernel();
    if (batch >= p.batch) return;
    const auto of = [&](fl_heads x) { return token_heads<T>(x, batch, position); };
    CastingStore<FL_E5M2> store(p.cast);
#pragma unroll 1
    for (int lane = threadIdx.x; 2 * N * lane < p.dim; lane += blockDim.x) {
        Rotation<N, INTERLEAVED> rotation(p, lane, p.axial);
        rotation.template load_angles<Table>(p, batch, position, p.adjoint);
        rotate_heads<T>(rotation, of(p.q), of(p.q_out), (int)p.q_heads, (int)p.dim, store);
        rotate_heads<T>(rotation, of(p.k), of(p.k_out), (int)p.k_heads, (int)p.dim, store);
    }
}

template <typename T, typename Table, int N>
fl_status run(const fl_call *call, const fl_rope_problem &p) {
    dim3 block((unsigned)fl_min(fl_ceil_div(p.dim, 2 * N), THREADS));
    block.y = (unsigned)fl_min(fl_ceil_div(fl_max(p.q_heads, p.k_heads), HEADS_IN_FLIGHT), THREADS / block.x);
    block.z = (unsigned)fl_min(THREADS / (block.x * block.y), 64);
    return launch(call, p.interleaved ? rope_kernel<T, Table, N, true> : rope_kernel<T, Table, N, false>,
                  {fl_ceil_div(p.batch * p.seq, block.z), block, 0, EARLY}, p);
}

} // namespace

fl_status rope(const fl_call *call, const fl_rope_problem *p) {
    const bool wide = p->dim % WIDE == 0 && fl_rope_reach(p) % WIDE == 0 &&
                      all_aligned(p->q, p->k, p->cos, p->sin, p->q_out, p->k_out);
    return with_types(p->q.dtype, p->cos.dtype, [&](auto type, auto table_type) {
        using T = decltype(type);
        using Table = decltype(table_type);
        return wide ? run<T, Table, WIDE>(call, *p) : run<T, Table, 1>(call, *p);
    });
}

} // namespace fl
