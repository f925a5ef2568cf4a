// Rotary embedding of q and k in one launch. A thread owns two packs whose channels pair up among themselves,
// and applies one read of the tables to several heads. threadIdx.x runs along a head, threadIdx.y across
// heads, and threadIdx.z across tokens.
#include "cuda/vector.cuh"

namespace fl {
namespace {

constexpr int THREADS = 128;
constexpr int HEADS_IN_FLIGHT = 4;

// What one thread does to each head of a token.
template <typename T, int N, bool INTERLEAVED>
struct Rotation {
    int64_t batch, position;
    int cols[2];
    bool rotates; // past the rotary channels a thread copies two adjacent packs, of which the second may not
                  // exist
    Vec<N> cos[2], sin[2];

    // One side of a pair of channels, among two packs.
    template <typename Packs>
    static FL_DEVICE auto &at(Packs &packs, int pair, int side) {
        const int i = INTERLEAVED ? 2 * pair + side : pair + side * N;
        return packs[i / N].v[i % N];
    }

    template <typename Table>
    FL_DEVICE void prepare(const fl_rope_problem &p, int lane) {
        rotates = 2 * N * lane < p.rotary;
        const bool halves = rotates && !INTERLEAVED;
        cols[0] = halves ? N * lane : 2 * N * lane, cols[1] = cols[0] + (halves ? (int)p.rotary / 2 : N);
        if (!rotates) return;
        UNROLLED (j, 2) {
            cos[j] = load<Table, N>(fl_head_rows(p.cos, batch, 0), position, cols[j]);
            sin[j] = load<Table, N>(fl_head_rows(p.sin, batch, 0), position, cols[j]);
        }
        // The map's matrix is [[cos_a, -sin_a], [sin_b, cos_b]]; the adjoint swaps its corners.
        UNROLLED (pair, N) {
            const float upper = -at(sin, pair, 0), lower = at(sin, pair, 1);
            at(sin, pair, 0) = p.adjoint ? lower : upper, at(sin, pair, 1) = p.adjoint ? upper : lower;
        }
    }

    FL_DEVICE void rotate(Pack<T, N> (&packs)[2]) const {
        Vec<N> x[2] = {unpack(packs[0]), unpack(packs[1])}, y[2];
        UNROLLED (i, N)
            UNROLLED (side, 2)
                at(y, i, side) = at(x, i, side) * at(cos, i, side) + at(x, i, 1 - side) * at(sin, i, side);
        UNROLLED (j, 2) packs[j] = pack<T>(y[j]);
    }

    FL_DEVICE void apply(fl_heads in, fl_heads out, int heads, int dim) const {
        const T *from = (const T *)in.data + batch * in.batch_stride + position * in.seq_stride;
        T *to = (T *)out.data + batch * out.batch_stride + position * out.seq_stride;
#pragma unroll 1
        for (int first = threadIdx.y; first < heads; first += HEADS_IN_FLIGHT * blockDim.y) {
            Pack<T, N> packs[HEADS_IN_FLIGHT][2];
            UNROLLED (h, HEADS_IN_FLIGHT)
                UNROLLED (j, 2)
                    if (const int head = first + h * blockDim.y; head < heads && cols[j] < dim)
                        packs[h][j] = *(const Pack<T, N> *)(from + head * in.head_stride + cols[j]);
            UNROLLED (h, HEADS_IN_FLIGHT) {
                const int head = first + h * blockDim.y;
                if (head >= heads) break;
                if (rotates) rotate(packs[h]);
                UNROLLED (j, 2)
                    if (cols[j] < dim) *(Pack<T, N> *)(to + head * out.head_stride + cols[j]) = packs[h][j];
            }
        }
    }
};

template <typename T, typename Table, int N, bool INTERLEAVED>
__global__ void __launch_bounds__(THREADS) rope_kernel(const fl_rope_problem p) {
    const int64_t token = (int64_t)blockIdx.x * blockDim.z + threadIdx.z;
    Rotation<T, N, INTERLEAVED> rotation;
    rotation.batch = token / p.seq, rotation.position = token % p.seq;
    if (rotation.batch >= p.batch) return;
#pragma unroll 1
    for (int lane = threadIdx.x; 2 * N * lane < p.dim; lane += blockDim.x) {
        rotation.template prepare<Table>(p, lane);
        rotation.apply(p.q, p.q_out, (int)p.q_heads, (int)p.dim);
        rotation.apply(p.k, p.k_out, (int)p.k_heads, (int)p.dim);
    }
}

template <typename T, typename Table, int N>
fl_status run(const fl_call *call, const fl_rope_problem &p) {
    dim3 block((unsigned)fl_min(fl_ceil_div(p.dim, 2 * N), THREADS));
    block.y = (unsigned)fl_min(fl_ceil_div(fl_max(p.q_heads, p.k_heads), HEADS_IN_FLIGHT), THREADS / block.x);
    block.z = (unsigned)fl_min(THREADS / (block.x * block.y), 64);
    return launch(call, p.interleaved ? rope_kernel<T, Table, N, true> : rope_kernel<T, Table, N, false>,
                  {fl_ceil_div(p.batch * p.seq, block.z), block}, p);
}

} // namespace

fl_status rope(const fl_call *call, const fl_rope_problem *p) {
    const bool wide = p->dim % WIDE == 0 && p->rotary % (2 * WIDE) == 0 &&
                      all_aligned(p->q, p->k, p->cos, p->sin, p->q_out, p->k_out);
    return with_types(p->q.dtype, p->cos.dtype, [&](auto type, auto table_type) {
        using T = decltype(type);
        using Table = decltype(table_type);
        return wide ? run<T, Table, WIDE>(call, *p) : run<T, Table, 1>(call, *p);
    });
}

} // namespace fl
