// RMSNorm of each head, times silu(z), in one pass each way. A few neighbouring lanes hold a head in their
// registers, and as many blocks as run at once take the heads in turn.
//
// The backward pass finds the deviation again; norm.cu has its formula. Each block sums dweight and dbias
// over its heads, and column_sum adds the blocks up, so no order varies.
#include "cuda/elementwise/activation.cuh"

namespace fl {
namespace {

constexpr int THREADS = 128;
constexpr int SHARE = 16; // a thread's channels
static_assert(32 * SHARE >= FL_MAX_DELTA_DIM, "a warp holds the widest head");

constexpr int blocks_on_an_sm(bool backward) { return backward ? 4 : 6; }

// The norm's parameters as floats, with zeros past the head.
struct alignas(16) Affine {
    float gain[32 * SHARE], bias[32 * SHARE];

    FL_DEVICE void read(const fl_gated_norm_problem &p, int lanes) {
        for (int col = threadIdx.x; col < lanes * SHARE; col += THREADS) {
            const bool inside = col < p.dim;
            gain[col] = inside && p.weight.data ? load_any<1>(p.weight, 0, col)[0] + p.weight_offset : inside;
            bias[col] = inside && p.bias.data ? load_any<1>(p.bias, 0, col)[0] : 0;
        }
        __syncthreads();
    }

    template <int N>
    FL_DEVICE Vec<N> gain_at(int col) {
        return load<float, N>({gain, 0, FL_FLOAT32}, 0, col);
    }

    // The norm's result, from the normalised values.
    template <typename T, int N>
    FL_DEVICE Vec<N> apply(const fl_gated_norm_problem &p, int col, Vec<N> n) {
        if (p.cast_before_weight) n = rounded<T>(n);
        const Vec<N> factor = gain_at<N>(col), addend = load<float, N>({bias, 0, FL_FLOAT32}, 0, col);
        UNROLLED (i, N) n[i] = n[i] * factor[i] + addend[i];
        return rounded<T>(n);
    }
};

// The first channel of one of a thread's packs.
template <int N>
FL_DEVICE int pack_col(int pack, int lanes) {
    return (pack * lanes + (threadIdx.x & (lanes - 1))) * N;
}

// A thread's share of one head. Spare threads and channels join the reductions with zeros.
template <typename T, int N>
struct Head {
    static constexpr int PACKS = SHARE / N;
    using Packs = Pack<T, N>[PACKS];
    int64_t row, first_col;
    int dim, lanes;

    FL_DEVICE Head(const fl_gated_norm_problem &p, int64_t index, int lanes)
        : row(index / p.heads), first_col((index - row * p.heads) * p.dim), dim(row < p.rows ? p.dim : 0),
          lanes(lanes) {}

    FL_DEVICE int col(int pack) const { return pack_col<N>(pack, lanes); }

    FL_DEVICE void read(fl_rows from, Packs &packs) const {
        UNROLLED (j, PACKS) {
            packs[j] = {};
            if (col(j) < dim) packs[j] = pack_at<T, N>(from, row, first_col + col(j));
        }
    }

    FL_DEVICE void write(fl_rows to, int pack, Vec<N> values) const {
        if (col(pack) < dim) store<T>(to, row, first_col + col(pack), values);
    }

    FL_DEVICE float mean(const fl_gated_norm_problem &p, float part) const {
        return __fdividef(reduce_lanes(part, lanes, Sum{}), p.dim);
    }

    FL_DEVICE float inverse_deviation(const fl_gated_norm_problem &p, const Packs &x) const {
        float squares = 0;
        UNROLLED (j, PACKS)
            UNROLLED (i, N) squares += unpack(x[j])[i] * unpack(x[j])[i];
        const float rstd = rsqrtf(mean(p, squares) + p.eps);
        return dim ? rstd : 0; // eps may be zero
    }
};

template <typename T, int N>
FL_DEVICE Vec<N> normalised(Pack<T, N> x, float rstd) {
    Vec<N> n = unpack(x);
    UNROLLED (i, N) n[i] *= rstd;
    return n;
}

// Calls visit(head) in every thread, as often in each.
template <typename T, int N, typename Visit>
FL_DEVICE void for_each_head(const fl_gated_norm_problem &p, int lanes, Visit visit) {
    const int together = THREADS / lanes, own = threadIdx.x / lanes;
    for (int64_t first = blockIdx.x * together; first < p.rows * p.heads; first += gridDim.x * together)
        visit(Head<T, N>(p, first + own, lanes));
}

template <typename T, int N>
__global__ void __launch_bounds__(THREADS, N == WIDE && sizeof(T) == 2 ? blocks_on_an_sm(false) : 1)
    gated_norm_forward_kernel(const __grid_constant__ fl_gated_norm_problem p, const int lanes) {
    __shared__ Affine affine;
    follow_previous_kernel();
    affine.read(p, lanes);
    for_each_head<T, N>(p, lanes, [&](const Head<T, N> &head) {
        typename Head<T, N>::Packs x, z;
        head.read(p.x, x), head.read(p.z, z);
        const float rstd = head.inverse_deviation(p, x);
        UNROLLED (j, SHARE / N) {
            const Vec<N> normed = affine.apply<T>(p, head.col(j), normalised(x[j], rstd));
            Vec<N> y = unpack(z[j]);
            UNROLLED (i, N) y[i] = activate<FL_SILU>(y[i]).value;
            y = rounded<T>(y);
            UNROLLED (i, N) y[i] *= normed[i];
            head.write(p.y, j, y);
        }
    });
}

// Adds up the sums of the block's heads into its row of `partials`, unless that is null.
template <int N>
FL_DEVICE void store_partial(float *partials, int dim, int lanes, const Vec<N> (&sums)[SHARE / N]) {
    alignas(16) __shared__ float shared[THREADS * SHARE];
    if (!partials) return;
    const fl_rows of_head = {shared, lanes * SHARE, FL_FLOAT32};
    __syncthreads();
    UNROLLED (j, SHARE / N) store<float>(of_head, threadIdx.x / lanes, pack_col<N>(j, lanes), sums[j]);
    __syncthreads();
    for (int col = threadIdx.x; col < dim; col += THREADS) {
        float sum = 0;
        for (int head = 0; head < THREADS / lanes; head++) sum += load<float, 1>(of_head, head, col)[0];
        partials[blockIdx.x * dim + col] = sum;
    }
}

template <typename T, int N>
__global__ void __launch_bounds__(THREADS, N == WIDE && sizeof(T) == 2 ? blocks_on_an_sm(true) : 1)
    gated_norm_backward_kernel(const __grid_constant__ fl_gated_norm_problem p, const int lanes,
                               float *dweights, float *dbiases) {
    constexpr int PACKS = SHARE / N;
    __shared__ Affine affine;
    follow_previous_kernel();
    affine.read(p, lanes);
    Vec<N> dweight[PACKS] = {}, dbias[PACKS] = {};
    for_each_head<T, N>(p, lanes, [&](const Head<T, N> &head) {
        typename Head<T, N>::Packs x, z, dy, dnormed;
        head.read(p.x, x), head.read(p.z, z), head.read(p.dy, dy);
        const float rstd = head.inverse_deviation(p, x);
        float projection = 0;
        UNROLLED (j, PACKS) {
            const Vec<N> n = normalised(x[j], rstd), normed = affine.apply<T>(p, head.col(j), n);
            const Vec<N> upstream = unpack(dy[j]), gain = affine.gain_at<N>(head.col(j));
            Vec<N> g = unpack(z[j]), dz;
            UNROLLED (i, N) {
                const Activated f = activate<FL_SILU>(g[i]);
                g[i] = f.value, dz[i] = upstream[i] * f.slope * normed[i];
            }
            head.write(p.dz, j, dz);
            g = rounded<T>(g);
            UNROLLED (i, N) g[i] *= upstream[i];
            g = unpack(dnormed[j] = pack<T>(g));
            UNROLLED (i, N)
                dweight[j][i] += g[i] * n[i], dbias[j][i] += g[i], projection += g[i] * gain[i] * n[i];
        }
        const float mean = head.mean(p, projection);
        UNROLLED (j, PACKS) {
            const Vec<N> n = normalised(x[j], rstd), gain = affine.gain_at<N>(head.col(j));
            Vec<N> dx = unpack(dnormed[j]);
            UNROLLED (i, N) dx[i] = rstd * (dx[i] * gain[i] - n[i] * mean);
            head.write(p.dy, j, dx);
        }
    });
    store_partial(dweights, p.dim, lanes, dweight);
    store_partial(dbiases, p.dim, lanes, dbias);
}

template <typename T, int N>
fl_status run(const fl_call *call, const fl_gated_norm_problem &p, int lanes, int64_t blocks,
              float *const (&partials)[2]) {
    const Grid grid = {blocks, dim3(THREADS), 0, EARLY};
    if (!p.dy.data) return launch(call, gated_norm_forward_kernel<T, N>, grid, p, lanes);
    FL_TRY(launch(call, gated_norm_backward_kernel<T, N>, grid, p, lanes, partials[0], partials[1]));
    FL_TRY(sum_partials(call, partials[0], blocks, p.dim, p.dweight));
    return sum_partials(call, partials[1], blocks, p.dim, p.dbias);
}

} // namespace

fl_status gated_norm(const fl_call *call, const fl_gated_norm_problem *p) {
    int lanes = 1;
    while (lanes * SHARE < p->dim) lanes *= 2;
    const int64_t blocks = fl_min(fl_ceil_div(p->rows * p->heads, THREADS / lanes),
                                  gpu_of(call).sm_count * blocks_on_an_sm(p->dy.data));
    const size_t each = blocks * p->dim * sizeof(float);
    const size_t bytes[] = {p->dweight.data ? each : 0, p->dbias.data ? each : 0};
    float *partials[2];
    FL_TRY(fl_reserve(call, 2, bytes, (void **)partials));

    const bool is_wide = p->dim % WIDE == 0 && all_aligned(p->x, p->z, p->y, p->dy, p->dz);
    return with_type(p->x.dtype, [&](auto type) {
        using T = decltype(type);
        return (is_wide ? run<T, WIDE> : run<T, 1>)(call, *p, lanes, blocks, partials);
    });
}

} // namespace fl
