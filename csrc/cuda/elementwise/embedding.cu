// Adds each run of equal ids to its row of the weight's gradient, summed in float32 in a fixed order.
//
// A block takes 32 N columns of the runs that start at WARPS neighbouring places. A warp sums a short run
// alone. A run of more than WARPS rows, such as padding makes, is the last to start in its block, and all
// warps share it.
#include "cuda/vector.cuh"

namespace fl {
namespace {

constexpr int WARPS = 16;

FL_DEVICE bool holds(const fl_embedding_problem &p, int64_t place, int64_t id) {
    return place >= 0 && place < p.rows && fl_index_at(p.ids, place) == id;
}

FL_DEVICE int64_t end_of_run(const fl_embedding_problem &p, int64_t inside, int64_t id) {
    int64_t end = p.rows;
    while (inside + 1 < end) {
        const int64_t middle = (inside + end) / 2;
        (holds(p, middle, id) ? inside : end) = middle;
    }
    return end;
}

template <typename T, int N>
FL_DEVICE Vec<N> sum_rows(const fl_embedding_problem &p, int64_t first, int64_t end, int step, int64_t col) {
    Vec<N> sum{};
#pragma unroll 4
    for (int64_t place = first; place < end; place += step) {
        const int64_t row = fl_index_at(p.order, place);
        const bool exists = row >= 0 && row < p.rows;
        const Vec<N> dy = load<T, N>(p.dy, exists ? row : 0, col);
        UNROLLED (i, N) sum[i] += exists ? dy[i] : 0;
    }
    return sum;
}

template <int N>
FL_DEVICE void add_to_row(const fl_embedding_problem &p, int64_t id, int64_t col, Vec<N> sum) {
    const Vec<N> old = load_any<N>(p.dweight, id, col);
    UNROLLED (i, N) sum[i] += old[i];
    store_any(p.dweight, id, col, sum);
}

template <typename T, int N>
__global__ void __launch_bounds__(32 * WARPS)
    embedding_backward_kernel(const fl_embedding_problem p, const int across, Fault *fault) {
    __shared__ float of_warp[WARPS][N][32];
    const int lane = threadIdx.x, warp = threadIdx.y;
    const int64_t base = (int64_t)(blockIdx.x / across) * WARPS,
                  col = (blockIdx.x % across * 32ll + lane) * N;
    const bool has_columns = col < p.width;

    if (const int64_t first = base + warp; first < p.rows) {
        const int64_t id = fl_index_at(p.ids, first), before = fl_index_at(p.ids, fl_max(first - 1, 0));
        if (id < before && col == 0) report_fault(fault, Fault::UNSORTED_ID, id, before);
        const int length = __ffs(__ballot_sync(ALL_LANES, lane > WARPS || !holds(p, first + lane, id))) - 1;
        if (has_columns && length <= WARPS && !holds(p, first - 1, id) && fl_gets_gradient(&p, id))
            add_to_row(p, id, col, sum_rows<T, N>(p, first, first + length, 1, col));
    }

    // Every thread of the block finds the same run, and so all or none reach the barrier.
    const int64_t id = fl_index_at(p.ids, fl_min(base + WARPS, p.rows) - 1);
    const int64_t first = base + __ffs(__ballot_sync(ALL_LANES, holds(p, base + lane, id))) - 1;
    if (holds(p, first - 1, id) || !holds(p, first + WARPS, id) || !fl_gets_gradient(&p, id)) return;

    Vec<N> sum = sum_rows<T, N>(p, first + warp, has_columns ? end_of_run(p, first, id) : 0, WARPS, col);
    UNROLLED (i, N) of_warp[warp][i][lane] = sum[i];
    __syncthreads();
    if (warp > 0 || !has_columns) return;
    for (int other = 1; other < WARPS; other++)
        UNROLLED (i, N) sum[i] += of_warp[other][i][lane];
    add_to_row(p, id, col, sum);
}

template <int N>
fl_status run(const fl_call *call, const fl_embedding_problem &p) {
    const int64_t across = fl_ceil_div(p.width, 32 * N);
    return with_type(p.dy.dtype, [&](auto type) {
        return launch(call, embedding_backward_kernel<decltype(type), N>,
                      {fl_ceil_div(p.rows, WARPS) * across, dim3(32, WARPS)}, p, (int)across,
                      gpu_of(call).fault);
    });
}

} // namespace

fl_status embedding_backward(const fl_call *call, const fl_embedding_problem *p) {
    return p->width % WIDE == 0 && all_aligned(p->dy, p->dweight) ? run<WIDE>(call, *p) : run<1>(call, *p);
}

} // namespace fl
