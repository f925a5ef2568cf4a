// Scaling by a factor that lives on the device: of a whole matrix, or of the sum of its rows.
#include "cuda/vector.cuh"

namespace fl {
namespace {

template <int N>
__global__ void rescale_kernel(const fl_scale_problem p) {
    const int64_t index = thread_in_grid() * N, row = index / p.cols, col = index % p.cols;
    if (row >= p.rows) return;
    Vec<N> x = load_any<N>(p.in, row, col);
    const float factor = p.factor ? p.factor[row * p.factor_stride] : 1;
    const Vec<N> old = p.accumulate ? load_any<N>(p.out, row, col) : Vec<N>{};
    const bool ignored = p.stats && p.stats[row].factor == 0;
    UNROLLED (i, N) x[i] = ignored ? old[i] : x[i] * factor + old[i];
    store_any(p.out, row, col, x);
}

// A block takes 32 columns, with a warp for every 32nd row. The order of the sum is fixed.
template <typename T>
__global__ void __launch_bounds__(1024) column_sum_kernel(const fl_scale_problem p) {
    __shared__ float of_warp[32][32];
    const int64_t col = (int64_t)blockIdx.x * 32 + threadIdx.x;
    follow_previous_kernel();
    float sum = 0;
    if (col < p.cols) {
#pragma unroll 8
        for (int64_t row = threadIdx.y; row < p.rows; row += 32) sum += load<T, 1>(p.in, row, col)[0];
    }
    of_warp[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0 || col >= p.cols) return;

    UNROLLED (warp, 31) sum += of_warp[warp + 1][threadIdx.x];
    if (p.factor) sum *= *p.factor;
    if (p.accumulate) sum += load_any<1>(p.out, 0, col)[0];
    store_any(p.out, 0, col, Vec<1>{sum});
}

// The first step of a tall sum. A block takes 256 columns of a band of rows, with a warp for every eighth
// row.
template <typename T>
__global__ void __launch_bounds__(256)
    band_sum_kernel(const fl_scale_problem p, const int band_rows, const fl_rows bands) {
    __shared__ float of_warp[8][32 * WIDE];
    const int across = (int)fl_ceil_div(p.cols, 32 * WIDE), band = blockIdx.x / across;
    const int64_t first_col = blockIdx.x % across * 32ll * WIDE, col = first_col + threadIdx.x * WIDE;
    const int64_t end = col < p.cols ? fl_min(p.rows, (band + 1ll) * band_rows) : 0;
    follow_previous_kernel();
    Vec<WIDE> sums{};
#pragma unroll 8
    for (int64_t row = (int64_t)band * band_rows + threadIdx.y; row < end; row += 8) {
        const Vec<WIDE> x = load<T, WIDE>(p.in, row, col);
        UNROLLED (i, WIDE) sums[i] += x[i];
    }
    UNROLLED (i, WIDE) of_warp[threadIdx.y][threadIdx.x * WIDE + i] = sums[i];
    __syncthreads();

    const int own = threadIdx.y * 32 + threadIdx.x;
    Vec<1> sum{};
    UNROLLED (warp, 8) sum[0] += of_warp[warp][own];
    if (first_col + own < p.cols) store<float>(bands, band, first_col + own, sum);
}

// Replaces the input with its sums over bands, if it is tall and can be read in packs.
fl_status sum_bands(const fl_call *call, fl_scale_problem &p) {
    if (!p.scratch || p.rows < 1024 || p.cols == 0 || p.cols % WIDE || !is_aligned(p.in)) return FL_OK;
    const int64_t across = fl_ceil_div(p.cols, 32 * WIDE);
    const int band_rows =
        (int)fl_round_up(fl_ceil_div(p.rows, fl_ceil_div(6 * gpu_of(call).sm_count, across)), 64);
    const int64_t count = fl_ceil_div(p.rows, band_rows);
    if (count * p.cols * sizeof(float) > MATMUL_SCRATCH_BYTES) return FL_OK;
    const fl_rows bands = {p.scratch, p.cols, FL_FLOAT32};
    FL_TRY(with_type(p.in.dtype, [&](auto type) {
        return launch(call, band_sum_kernel<decltype(type)>, {count * across, dim3(32, 8), 0, EARLY}, p,
                      band_rows, bands);
    }));
    p.in = bands, p.rows = count;
    return FL_OK;
}

} // namespace

fl_status rescale(const fl_call *call, const fl_scale_problem *p) {
    if (p->cols % WIDE == 0 && all_aligned(p->in, p->out))
        return launch(call, rescale_kernel<WIDE>, grid_over(p->rows * p->cols / WIDE), *p);
    return launch(call, rescale_kernel<1>, grid_over(p->rows * p->cols), *p);
}

fl_status column_sum(const fl_call *call, const fl_scale_problem *problem) {
    fl_scale_problem p = *problem;
    FL_TRY(sum_bands(call, p));
    return with_type(p.in.dtype, [&](auto type) {
        return launch(call, column_sum_kernel<decltype(type)>,
                      {fl_ceil_div(p.cols, 32), dim3(32, 32), 0, EARLY}, p);
    });
}

fl_status sum_partials(const fl_call *call, float *partials, int64_t blocks, int64_t width, fl_rows out) {
    fl_scale_problem sum = {};
    sum.rows = blocks, sum.cols = width, sum.in = {partials, width, FL_FLOAT32}, sum.out = out;
    return out.data ? column_sum(call, &sum) : FL_OK;
}

} // namespace fl
