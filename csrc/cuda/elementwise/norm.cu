// RMSNorm and LayerNorm. The "resident" kernels read a row once and hold it in registers: threadIdx.x runs
// along the row, threadIdx.y across the rows that share a block. The "general" ones take any width and
// alignment, and read the row again from cache.
//
// Backward, with n the normalised row and g = dy * weight:
//
//     dx = rstd (g - n mean(g n) - mean(g)),   without mean(g) for RMSNorm.
//
// Each block sums dweight and dbias over its rows, and column_sum adds the blocks up, so no order varies.
#include "cuda/elementwise/norm.cuh"

#include "cuda/fp8.cuh"

namespace fl {
namespace {

constexpr int MAX_THREADS = 512, GENERAL_THREADS = 256;
constexpr int FORWARD_PACKS = 4, BACKWARD_PACKS = 2; // of a row, in each thread

// A block of about `threads` threads in which a row's threads hold `packs` packs each.
dim3 resident_block(int64_t width, int packs, int threads) {
    const int needed = (int)fl_ceil_div(width, WIDE * packs);
    int lanes = 1;
    while (lanes < needed) lanes += lanes < 32 ? lanes : 32;
    return dim3(lanes, lanes < threads ? threads / lanes : 1);
}

FL_DEVICE int pack_col(int pack) { return (pack * blockDim.x + threadIdx.x) * WIDE; }

// ---- Forward ----

// Stores x + residual, and returns it as stored.
template <typename T, int N>
FL_DEVICE Pack<T, N> add_residual(const fl_norm_forward_problem &p, int64_t row, int64_t col, Pack<T, N> x,
                                  Pack<T, N> residual) {
    Vec<N> sum = unpack(x);
    UNROLLED (i, N) sum[i] += unpack(residual)[i];
    return pack_at<T, N>(p.sum, row, col) = pack<T>(sum);
}

template <typename T, int N>
FL_DEVICE void store_normalised(const fl_norm_forward_problem &p, int64_t row, int64_t col, Vec<N> x,
                                Vec<N> gain, float mean, float rstd) {
    if (!p.y.data) return; // norm_to_fp8 wants only the stats
    UNROLLED (i, N) x[i] = (x[i] - mean) * rstd;
    x = affine<T>(p, col, x, gain);
    if (p.addend.data) {
        const Vec<N> addend = load_any<N>(p.addend, row, col);
        UNROLLED (i, N) x[i] += addend[i];
    }
    store_any(p.y, row, col, x);
}

FL_DEVICE float row_mean(float part, float width) { return reduce_row(Vec<1>{part})[0] / width; }

FL_DEVICE void store_stats(const fl_norm_forward_problem &p, int64_t row, float mean, float rstd) {
    if (p.stats && threadIdx.x == 0) p.stats[2 * row] = mean, p.stats[2 * row + 1] = rstd;
}

template <typename T, typename W>
__global__ void __launch_bounds__(MAX_THREADS, sizeof(T) + sizeof(W) == 4 ? 2 : 1)
    resident_forward_kernel(const fl_norm_forward_problem p) {
    const int64_t row = (int64_t)blockIdx.x * blockDim.y + threadIdx.y;
    const int width = row < p.rows ? (int)p.width : 0; // spare threads still join the reductions
    follow_previous_kernel();

    Pack<T, WIDE> x[FORWARD_PACKS] = {};
    UNROLLED (j, FORWARD_PACKS)
        if (pack_col(j) < width) x[j] = pack_at<T, WIDE>(p.x, row, pack_col(j));
    // Asked for now, the weights arrive with the row rather than after its reduction.
    Pack<W, WIDE> weight[FORWARD_PACKS] = {};
    UNROLLED (j, FORWARD_PACKS)
        if (p.weight.data && pack_col(j) < width) weight[j] = pack_at<W, WIDE>(p.weight, 0, pack_col(j));
    if (p.residual.data) {
        Pack<T, WIDE> residual[FORWARD_PACKS] = {};
        UNROLLED (j, FORWARD_PACKS)
            if (pack_col(j) < width) residual[j] = pack_at<T, WIDE>(p.residual, row, pack_col(j));
        UNROLLED (j, FORWARD_PACKS)
            if (pack_col(j) < width) x[j] = add_residual(p, row, pack_col(j), x[j], residual[j]);
    }

    float mean = 0, squares = 0;
    if (p.centered) {
        UNROLLED (j, FORWARD_PACKS)
            UNROLLED (i, WIDE) mean += unpack(x[j])[i];
        mean = row_mean(mean, p.width);
    }
    UNROLLED (j, FORWARD_PACKS) {
        const Vec<WIDE> values = unpack(x[j]);
        if (pack_col(j) < width)
            UNROLLED (i, WIDE) squares += (values[i] - mean) * (values[i] - mean);
    }
    const float rstd = rsqrtf(row_mean(squares, p.width) + p.eps);

    UNROLLED (j, FORWARD_PACKS)
        if (pack_col(j) < width)
            store_normalised<T>(p, row, pack_col(j), unpack(x[j]),
                                gain_of(p.weight, unpack(weight[j]), p.weight_offset), mean, rstd);
    if (row < p.rows) store_stats(p, row, mean, rstd);
}

template <typename T>
__global__ void __launch_bounds__(GENERAL_THREADS) general_forward_kernel(const fl_norm_forward_problem p) {
    const int64_t row = blockIdx.x;
    float mean = 0, squares = 0;
    for (int64_t col = threadIdx.x; col < p.width; col += GENERAL_THREADS) {
        Pack<T, 1> x = pack_at<T, 1>(p.x, row, col);
        if (p.residual.data) x = add_residual(p, row, col, x, pack_at<T, 1>(p.residual, row, col));
        mean += unpack(x)[0];
    }
    mean = p.centered ? row_mean(mean, p.width) : 0;

    const fl_rows x = p.residual.data ? p.sum : p.x; // a thread reads back only what it wrote
    for (int64_t col = threadIdx.x; col < p.width; col += GENERAL_THREADS) {
        const float deviation = load<T, 1>(x, row, col)[0] - mean;
        squares += deviation * deviation;
    }
    const float rstd = rsqrtf(row_mean(squares, p.width) + p.eps);

    for (int64_t col = threadIdx.x; col < p.width; col += GENERAL_THREADS)
        store_normalised<T>(p, row, col, load<T, 1>(x, row, col),
                            load_gain<1>(p.weight, p.weight_offset, col), mean, rstd);
    store_stats(p, row, mean, rstd);
}

// ---- Backward ----

// [blocks, width] each; null when that gradient is not wanted.
struct Partials {
    float *dweight, *dbias;
};

// The normalised value behind what the forward pass kept: its input, or with FROM_OUTPUT its output.
template <bool FROM_OUTPUT, int N>
FL_DEVICE Vec<N> normalised(const fl_norm_backward_problem &p, int64_t col, Vec<N> kept, Vec<N> gain,
                            float mean, float rstd) {
    if constexpr (FROM_OUTPUT) {
        const Vec<N> bias = p.bias.data && col < p.width ? load_any<N>(p.bias, 0, col) : Vec<N>{};
        UNROLLED (i, N) kept[i] = fabsf(gain[i]) < FL_LEAST_GAIN ? 0 : __fdividef(kept[i] - bias[i], gain[i]);
    } else {
        UNROLLED (i, N) kept[i] = (kept[i] - mean) * rstd;
    }
    return kept;
}

// `means` holds mean(g n) and mean(g).
template <typename T, int N>
FL_DEVICE void store_results(const fl_norm_backward_problem &p, int64_t row, int64_t col, Vec<N> n, Vec<N> g,
                             Vec<N> gain, Vec<N> dsum, Vec<2> means, float rstd,
                             CastingStore<FL_E5M2> &store_dx) {
    UNROLLED (i, N) dsum[i] += rstd * (g[i] - n[i] * means[0] - means[1]);
    store_dx(pack_at<T, N>(p.dx, row, col), pack<T>(dsum));
    if (p.y.data) store_any(p.y, row, col, affine<T>(p, col, n, gain));
}

FL_DEVICE Vec<2> gradient_means(const fl_norm_backward_problem &p, Vec<2> sums) {
    sums = reduce_row(sums);
    const float share = __frcp_rn(p.width);
    return {sums[0] * share, p.centered ? sums[1] * share : 0};
}

// A thread's share of a matrix's next row, on its way into slots of shared memory that are the thread's own.
template <typename T>
struct NextRow {
    static constexpr int CHUNKS = sizeof(T) / 2, SLOTS = BACKWARD_PACKS * CHUNKS; // of 16 bytes
    uint4 *slots;

    static FL_DEVICE int pitch() { return blockDim.x * blockDim.y; }
    FL_DEVICE uint4 *end() const { return slots + SLOTS * pitch(); }

    // What is absent, or lies outside the matrix, arrives as zeros.
    FL_DEVICE void fetch(const fl_norm_backward_problem &p, const fl_rows &x, int64_t row) const {
        UNROLLED (j, BACKWARD_PACKS) {
            const bool exists = x.data && row < p.rows && pack_col(j) < (int)p.width;
            const uint4 *chunks = (const uint4 *)&pack_at<T, WIDE>(x, row, pack_col(j));
            UNROLLED (c, CHUNKS)
                copy_async(shared_address(slots + (j * CHUNKS + c) * pitch()), chunks + c, exists);
        }
    }

    FL_DEVICE Vec<WIDE> read(int pack) const {
        Pack<T, WIDE> values;
        UNROLLED (c, CHUNKS) ((uint4 *)&values)[c] = slots[(pack * CHUNKS + c) * pitch()];
        return unpack(values);
    }
};

// Adds up the sums of the rows that share the block.
FL_DEVICE void store_partial(float *partials, int width, const Vec<WIDE> (&sums)[BACKWARD_PACKS],
                             void *shared) {
    if (!partials) return;
    const fl_rows of_row = {shared, width, FL_FLOAT32};
    __syncthreads();
    UNROLLED (j, BACKWARD_PACKS)
        if (pack_col(j) < width) store<float>(of_row, threadIdx.y, pack_col(j), sums[j]);
    __syncthreads();
    for (int col = threadIdx.y * blockDim.x + threadIdx.x; col < width; col += blockDim.x * blockDim.y) {
        float sum = 0;
#pragma unroll 4
        for (int row = 0; row < blockDim.y; row++) sum += load<float, 1>(of_row, row, col)[0];
        partials[(int64_t)blockIdx.x * width + col] = sum;
    }
}

// T is the type of dx, and X that of what was kept.
template <typename T, typename X, typename DY, bool FROM_OUTPUT>
__global__ void __launch_bounds__(MAX_THREADS)
    resident_backward_kernel(const __grid_constant__ fl_norm_backward_problem p, const Partials partials) {
    extern __shared__ uint4 shared[];
    const int width = (int)p.width, step = gridDim.x * blockDim.y;
    int64_t row = (int64_t)blockIdx.x * blockDim.y + threadIdx.y;
    const NextRow<X> x = {shared + threadIdx.y * blockDim.x + threadIdx.x};
    const NextRow<DY> dy = {x.end()};
    const NextRow<T> dsum = {dy.end()};
    static_assert(16 * (x.SLOTS + dy.SLOTS) >= sizeof(Vec<WIDE>[BACKWARD_PACKS]),
                  "store_partial reuses the slots");
    // Each is asked for once its slots have been read, so two groups of copies are under way in turn.
    const auto fetch_inputs = [&](int64_t row) {
        x.fetch(p, p.x, row), dy.fetch(p, p.dy, row), commit_copies();
    };
    const auto fetch_dsum = [&](int64_t row) { dsum.fetch(p, p.dsum, row), commit_copies(); };
    follow_previous_kernel();
    fetch_inputs(row), fetch_dsum(row);

    const auto stats_of = [&](int64_t row) {
        return row < p.rows ? float2{p.stats[2 * row], p.stats[2 * row + 1]} : float2{};
    };
    float2 next_stats = stats_of(row);
    CastingStore<FL_E5M2> store_dx(p.cast);
    Vec<WIDE> gain[BACKWARD_PACKS] = {}, dweight[BACKWARD_PACKS] = {}, dbias[BACKWARD_PACKS] = {};
    UNROLLED (j, BACKWARD_PACKS)
        if (pack_col(j) < width) gain[j] = load_gain<WIDE>(p.weight, p.weight_offset, pack_col(j));

    for (; row - threadIdx.y < p.rows; row += step) {
        const auto [mean, rstd] = next_stats;
        Vec<WIDE> n[BACKWARD_PACKS], g[BACKWARD_PACKS];
        wait_for_older_copies<1>();
        UNROLLED (j, BACKWARD_PACKS) n[j] = x.read(j), g[j] = dy.read(j);
        Vec<2> sums{};
        UNROLLED (j, BACKWARD_PACKS) {
            n[j] = normalised<FROM_OUTPUT>(p, pack_col(j), n[j], gain[j], mean, rstd);
            UNROLLED (i, WIDE) {
                dweight[j][i] += g[j][i] * n[j][i], dbias[j][i] += g[j][i];
                g[j][i] *= gain[j][i];
                sums[0] += g[j][i] * n[j][i], sums[1] += g[j][i];
            }
        }
        next_stats = stats_of(row + step);
        fetch_inputs(row + step);

        const Vec<2> means = gradient_means(p, sums);
        wait_for_older_copies<1>();
        UNROLLED (j, BACKWARD_PACKS)
            if (row < p.rows && pack_col(j) < width)
                store_results<T>(p, row, pack_col(j), n[j], g[j], gain[j], dsum.read(j), means, rstd,
                                 store_dx);
        fetch_dsum(row + step);
    }
    wait_for_own_copies();
    store_partial(partials.dweight, width, dweight, shared);
    store_partial(partials.dbias, width, dbias, shared);
}

template <typename T, typename X, typename DY, bool FROM_OUTPUT>
__global__ void __launch_bounds__(GENERAL_THREADS)
    general_backward_kernel(const __grid_constant__ fl_norm_backward_problem p, const Partials partials) {
    CastingStore<FL_E5M2> store_dx(p.cast);
    for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
        const float mean = p.stats[2 * row], rstd = p.stats[2 * row + 1];
        const auto gain = [&](int64_t col) { return load_gain<1>(p.weight, p.weight_offset, col); };
        const auto normal = [&](int64_t col) {
            return normalised<FROM_OUTPUT>(p, col, load<X, 1>(p.x, row, col), gain(col), mean, rstd);
        };
        const auto add_to = [&](float *partial, int64_t col, float x) {
            const int64_t i = blockIdx.x * p.width + col;
            if (partial) partial[i] = row == blockIdx.x ? x : partial[i] + x;
        };

        Vec<2> sums{};
        for (int64_t col = threadIdx.x; col < p.width; col += GENERAL_THREADS) {
            const float dy = load<DY, 1>(p.dy, row, col)[0], n = normal(col)[0], g = dy * gain(col)[0];
            add_to(partials.dweight, col, dy * n);
            add_to(partials.dbias, col, dy);
            sums[0] += g * n, sums[1] += g;
        }
        const Vec<2> means = gradient_means(p, sums);
        for (int64_t col = threadIdx.x; col < p.width; col += GENERAL_THREADS) {
            const Vec<1> g = {load<DY, 1>(p.dy, row, col)[0] * gain(col)[0]};
            const Vec<1> dsum = p.dsum.data ? load<T, 1>(p.dsum, row, col) : Vec<1>{};
            store_results<T>(p, row, col, normal(col), g, gain(col), dsum, means, rstd, store_dx);
        }
    }
}

bool fits_registers(int64_t width, int packs) {
    return width % WIDE == 0 && width <= MAX_THREADS * packs * WIDE;
}

template <typename T, typename DY, bool FROM_OUTPUT>
fl_status launch_backward(const fl_call *call, const fl_norm_backward_problem &p, bool resident,
                          int64_t blocks, dim3 block, Partials partials) {
    using X = std::conditional_t<FROM_OUTPUT, DY, T>;
    if (!resident)
        return launch(call, general_backward_kernel<T, X, DY, FROM_OUTPUT>, {blocks, block}, p, partials);
    const int shared_bytes =
        block.x * block.y * 16 * (NextRow<X>::SLOTS + NextRow<DY>::SLOTS + NextRow<T>::SLOTS);
    return launch(call, resident_backward_kernel<T, X, DY, FROM_OUTPUT>, {blocks, block, shared_bytes, EARLY},
                  p, partials);
}

} // namespace

fl_status norm_forward(const fl_call *call, const fl_norm_forward_problem *p) {
    const bool resident = fits_registers(p->width, FORWARD_PACKS) &&
                          all_aligned(p->x, p->residual, p->weight, p->bias, p->y, p->sum, p->addend);
    const dim3 block = resident ? resident_block(p->width, FORWARD_PACKS, 128) : dim3(GENERAL_THREADS);
    return with_types(
        p->x.dtype, p->weight.data ? p->weight.dtype : p->x.dtype, [&](auto type, auto weight_type) {
            using T = decltype(type);
            return launch(call,
                          resident ? resident_forward_kernel<T, decltype(weight_type)>
                                   : general_forward_kernel<T>,
                          {fl_ceil_div(p->rows, block.y), block, 0, resident ? EARLY : IN_TURN}, *p);
        });
}

fl_status norm_backward(const fl_call *call, const fl_norm_backward_problem *p) {
    const bool resident = fits_registers(p->width, BACKWARD_PACKS) &&
                          all_aligned(p->dy, p->dsum, p->x, p->weight, p->bias, p->dx, p->y);
    const dim3 block = resident ? resident_block(p->width, BACKWARD_PACKS, 256) : dim3(GENERAL_THREADS);
    // As many blocks as run at once: the resident kernel's registers allow MAX_THREADS on an SM.
    const int per_sm = resident ? MAX_THREADS / (block.x * block.y) : 4;
    const int64_t blocks = fl_min(fl_ceil_div(p->rows, block.y), gpu_of(call).sm_count * per_sm);

    const size_t each = blocks * p->width * sizeof(float);
    const size_t bytes[] = {p->dweight.data ? each : 0, p->dbias.data ? each : 0};
    void *pieces[2];
    FL_TRY(fl_reserve(call, 2, bytes, pieces));
    const Partials partials = {(float *)pieces[0], (float *)pieces[1]};

    FL_TRY(with_types(p->dx.dtype, p->dy.dtype, [&](auto dx_type, auto dy_type) {
        using T = decltype(dx_type);
        using DY = decltype(dy_type);
        const auto run = p->from_output ? launch_backward<T, DY, true> : launch_backward<T, DY, false>;
        return run(call, *p, resident, blocks, block, partials);
    }));
    FL_TRY(sum_partials(call, partials.dweight, blocks, p->width, p->dweight));
    return sum_partials(call, partials.dbias, blocks, p->width, p->dbias);
}

} // namespace fl
