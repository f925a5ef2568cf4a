// Scaling by a factor that lives on the device: of a whole matrix, or of the sum of its rows.
#include "cuda/vector.cuh"

namespace fl {
namespace {

template <int N>
__global__ void rescale_kernel(const fl_scale_problem p) {
    const int64_t index = thread_in_grid() * N, row = index / p.cols, col = index % p.cols;
    if (row >= p.rows) return;
    Vec<N> x = load_any<N>(p.in, row, col);
    const float factor = p.factor ? *p.factor : 1;
    const Vec<N> old = p.accumulate ? load_any<N>(p.out, row, col) : Vec<N>{};
    UNROLLED (i, N) x[i] = x[i] * factor + old[i];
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

} // namespace

fl_status rescale(const fl_call *call, const fl_scale_problem *p) {
    if (p->cols % WIDE == 0 && all_aligned(p->in, p->out))
        return launch(call, rescale_kernel<WIDE>, grid_over(p->rows * p->cols / WIDE), *p);
    return launch(call, rescale_kernel<1>, grid_over(p->rows * p->cols), *p);
}

fl_status column_sum(const fl_call *call, const fl_scale_problem *p) {
    return with_type(p->in.dtype, [&](auto type) {
        return launch(call, column_sum_kernel<decltype(type)>,
                      {fl_ceil_div(p->cols, 32), dim3(32, 32), 0, EARLY}, *p);
    });
}

} // namespace fl
