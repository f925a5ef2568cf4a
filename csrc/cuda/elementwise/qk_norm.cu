// RMSNorm of each head of q and k, with RoPE in the same pass. threadIdx.x runs along a head, and a thread
// owns two packs that RoPE pairs up. A row of threads takes a few heads of one token at a time, which share
// one read of the tables. A block stays with q or with k, so the weight and its gradient stay in registers.
//
// The backward pass finds the deviation again; norm.cu has its formula. Interleaved or oddly sized rotations
// are left to rope.cu, in a pass of their own.
#include "cuda/elementwise/rope.cuh"
#include "cuda/fp8.cuh"

namespace fl {
namespace {

constexpr int THREADS = 128, BLOCKS = 3; // on an SM

constexpr int heads_in_flight(bool adjoint) { return adjoint ? 2 : 4; }

// q or k.
struct Side {
    fl_heads in, out;
    fl_rows weight;
    float *partials; // [blocks, dim], if the weight's gradient is wanted
    int heads, blocks;
};

struct Sides {
    Side of[2];
};

using Pair = Vec<WIDE>[2];

FL_DEVICE float head_mean(const Pair &a, const Pair &b, float share) {
    float sum = 0;
    UNROLLED (j, 2)
        UNROLLED (i, WIDE) sum += a[j][i] * b[j][i];
    return reduce_lanes(sum, blockDim.x, Sum{}) * share;
}

// Adds up the sums of the block's rows of threads.
FL_DEVICE void store_partial(float *partial, int dim, const int (&cols)[2], const Pair &sums) {
    alignas(16) __shared__ float shared[THREADS * 2 * WIDE];
    const fl_rows of_row = {shared, dim, FL_FLOAT32};
    UNROLLED (j, 2)
        if (cols[j] < dim) store<float>(of_row, threadIdx.y, cols[j], sums[j]);
    __syncthreads();
    for (int col = threadIdx.y * blockDim.x + threadIdx.x; col < dim; col += THREADS) {
        float sum = 0;
        for (int row = 0; row < blockDim.y; row++) sum += shared[row * dim + col];
        partial[col] = sum;
    }
}

template <typename T, typename Table, bool ADJOINT, int HEADS = heads_in_flight(ADJOINT)>
__global__ void __launch_bounds__(THREADS, BLOCKS)
    qk_norm_kernel(const __grid_constant__ fl_qk_norm_problem p, const __grid_constant__ Sides sides) {
    const bool is_key = blockIdx.x >= sides.of[0].blocks;
    const Side &side = sides.of[is_key];
    const int block = blockIdx.x - (is_key ? sides.of[0].blocks : 0), dim = (int)p.rope.dim;
    const uint32_t seq = (uint32_t)p.rope.seq, groups = (side.heads + HEADS - 1) / HEADS;
    const uint32_t jobs = (uint32_t)p.rope.batch * seq * groups;
    const float share = __frcp_rn(dim);
    Rotation<WIDE, false> rotation(p.rope, threadIdx.x, p.rope.axial);
    const int (&cols)[2] = rotation.cols;
    follow_previous_kernel();

    CastingStore<FL_E5M2> store_gradient(p.rope.cast);
    Pair gain = {}, dweight = {};
    UNROLLED (j, 2)
        if (cols[j] < dim)
            UNROLLED (i, WIDE)
                gain[j][i] =
                    side.weight.data ? load_any<1>(side.weight, 0, cols[j] + i)[0] + p.weight_offset : 1;

    // Spare threads still join the reductions, with zeros.
    for (uint32_t first = block * blockDim.y; first < jobs; first += side.blocks * blockDim.y) {
        const uint32_t job = min(first + threadIdx.y, jobs - 1), token = job / groups;
        const int head = job % groups * HEADS, heads = first + threadIdx.y < jobs ? side.heads - head : 0;
        const uint32_t batch = token / seq, position = token % seq;
        const fl_rows in = token_heads<T>(side.in, batch, position),
                      out = token_heads<T>(side.out, batch, position);

        Pack<T, WIDE> x[HEADS][2] = {}, dy[HEADS][2] = {};
        UNROLLED (h, HEADS)
            UNROLLED (j, 2)
                if (h < heads && cols[j] < dim) {
                    x[h][j] = pack_at<T, WIDE>(in, head + h, cols[j]);
                    if (ADJOINT) dy[h][j] = pack_at<T, WIDE>(out, head + h, cols[j]);
                }
        rotation.template load_angles<Table>(p.rope, batch, position, ADJOINT);

        UNROLLED (h, HEADS) {
            Pair n = {unpack(x[h][0]), unpack(x[h][1])};
            const float rstd = rsqrtf(head_mean(n, n, share) + p.eps), scale = h < heads ? rstd : 0;
            UNROLLED (j, 2)
                UNROLLED (i, WIDE) n[j][i] *= scale;
            if constexpr (ADJOINT) {
                Pair g = {unpack(dy[h][0]), unpack(dy[h][1])};
                if (rotation.rotates && h < heads) rotation.rotate(g);
                UNROLLED (j, 2)
                    UNROLLED (i, WIDE) dweight[j][i] += g[j][i] * n[j][i], g[j][i] *= gain[j][i];
                const float mean = head_mean(g, n, share);
                UNROLLED (j, 2)
                    UNROLLED (i, WIDE) n[j][i] = scale * (g[j][i] - n[j][i] * mean);
            } else {
                UNROLLED (j, 2) {
                    if (p.cast_before_weight) n[j] = rounded<T>(n[j]);
                    UNROLLED (i, WIDE) n[j][i] *= gain[j][i];
                }
                if (rotation.rotates) rotation.rotate(n);
            }
            UNROLLED (j, 2) {
                if (h >= heads || cols[j] >= dim) continue;
                if (ADJOINT)
                    store_gradient(pack_at<T, WIDE>(out, head + h, cols[j]), pack<T>(n[j]));
                else
                    store<T>(out, head + h, cols[j], n[j]);
            }
        }
    }
    if (ADJOINT && side.partials) store_partial(side.partials + block * dim, dim, cols, dweight);
}

template <typename T, typename Table>
auto kernel_for(bool adjoint) {
    return adjoint ? qk_norm_kernel<T, Table, true> : qk_norm_kernel<T, Table, false>;
}

} // namespace

fl_status qk_norm(const fl_call *call, const fl_qk_norm_problem *problem) {
    fl_qk_norm_problem p = *problem;
    const fl_rope_problem &r = problem->rope;
    fl_rope_problem apart = fl_rope_in_place(r);
    apart.cast = {};
    const bool rotates_apart = r.rotary > 0 && !pairs_packs(r);
    if (rotates_apart) p.rope.rotary = 0;

    dim3 threads(1, THREADS); // a head of 256 takes half a warp
    while (2 * WIDE * threads.x < r.dim) threads.x *= 2, threads.y /= 2;
    Sides sides = {{{r.q, r.q_out, p.weight[0], nullptr, (int)r.q_heads, 0},
                    {r.k, r.k_out, p.weight[1], nullptr, (int)r.k_heads, 0}}};
    const auto groups = [&](int64_t heads) { return fl_ceil_div(heads, heads_in_flight(r.adjoint)); };
    size_t bytes[2];
    for (int i = 0; i < 2; i++) { // as many blocks as run at once, shared in proportion to the work
        Side &side = sides.of[i];
        const int64_t share =
            gpu_of(call).sm_count * BLOCKS * groups(side.heads) / (groups(r.q_heads) + groups(r.k_heads));
        side.blocks =
            (int)fl_min(fl_max(share, 1), fl_ceil_div(r.batch * r.seq * groups(side.heads), threads.y));
        bytes[i] = p.dweight[i].data ? side.blocks * r.dim * sizeof(float) : 0;
    }
    void *pieces[2];
    FL_TRY(fl_reserve(call, 2, bytes, pieces));
    for (int i = 0; i < 2; i++) sides.of[i].partials = (float *)pieces[i];

    if (rotates_apart && r.adjoint) FL_TRY(rope(call, &apart));
    FL_TRY(with_half_type(r.q.dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel =
            r.cos.dtype == FL_FLOAT32 ? kernel_for<T, float>(r.adjoint) : kernel_for<T, T>(r.adjoint);
        return launch(call, kernel, {sides.of[0].blocks + sides.of[1].blocks, threads, 0, EARLY}, p, sides);
    }));
    if (rotates_apart && !r.adjoint) FL_TRY(rope(call, &apart));
    for (int i = 0; i < 2; i++)
        FL_TRY(sum_partials(call, sides.of[i].partials, sides.of[i].blocks, r.dim, p.dweight[i]));
    return FL_OK;
}

} // namespace fl
