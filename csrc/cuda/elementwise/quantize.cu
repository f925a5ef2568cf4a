// Fake quantisation, and the absolute maximum and histogram that calibrate it. Divisions are exactly rounded,
// as on the CPU, and atomics act only on integers, so no result depends on the device or on the order of
// blocks.
#include "cuda/vector.cuh"
#include "ops/quantize.h"

namespace fl {
namespace {

// ---- Fake quantisation ----

FL_DEVICE float fake_quantized(float x, float step) {
    float level = __fdiv_rn(x, step);
    // Not fminf and fmaxf, which drop NaN.
    if (level < FL_LOWEST_LEVEL) level = FL_LOWEST_LEVEL;
    if (level > FL_HIGHEST_LEVEL) level = FL_HIGHEST_LEVEL;
    return __fsub_rn(__fadd_rn(level, FL_ROUNDER), FL_ROUNDER) * step;
}

template <typename T, int N, bool BACKWARD>
__global__ void fake_quantize_kernel(const fl_fake_quantize_problem p) {
    const int64_t index = thread_in_grid() * N;
    const int64_t row = p.rows == 1 ? 0 : index / p.cols, col = index - row * p.cols;
    if (row >= p.rows || col >= p.cols) return;

    const float amax = p.amax[p.per_row ? row : 0];
    Vec<N> x = load<T, N>(p.x, row, col);
    if constexpr (BACKWARD) {
        const Vec<N> dy = load<T, N>(p.dy, row, col);
        UNROLLED (i, N) x[i] = fabsf(x[i]) <= amax ? dy[i] : 0;
    } else {
        const float step = fl_quantization_step(amax);
        UNROLLED (i, N) x[i] = fake_quantized(x[i], step);
    }
    store<T>(p.out, row, col, x);
}

// Runs columns [first, end).
template <int N>
fl_status fake_quantize_columns(const fl_call *call, fl_fake_quantize_problem p, int64_t first, int64_t end) {
    fl_rows *operands[] = {&p.x, &p.dy, &p.out};
    for (fl_rows *operand : operands) *operand = fl_rows_from(*operand, 0, first);
    p.cols = end - first;
    return with_type(p.x.dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel = p.dy.data ? fake_quantize_kernel<T, N, true> : fake_quantize_kernel<T, N, false>;
        return launch(call, kernel, grid_over(p.rows * p.cols / N), p);
    });
}

// ---- Selections. A warp takes a span: up to SPAN columns of one row. ----

constexpr int SPAN = 1024;
constexpr int WARPS = 8; // in a block

FL_INLINE int64_t span_count(const fl_selection &in) { return in.rows * fl_ceil_div(in.cols, SPAN); }

// Calls visit(magnitude) for this lane's share of the span's kept elements, and returns the span's row.
template <typename T, typename Visit>
FL_DEVICE int64_t visit_span(const fl_selection &in, int64_t span, Visit visit) {
    const int64_t spans_in_row = fl_ceil_div(in.cols, SPAN), row = span / spans_in_row;
    if (in.row_mask && !in.row_mask[row]) return row;
    const int64_t first = (span - row * spans_in_row) * SPAN, end = fl_min(in.cols, first + SPAN);
#pragma unroll 4
    for (int64_t col = first + threadIdx.x; col < end; col += 32) {
        const float magnitude = fabsf(load<T, 1>(in.x, row, col)[0]);
        if (!in.element_mask || in.element_mask[row * in.cols + col]) visit(magnitude);
    }
    return row;
}

// ---- Absolute maximum. Read as unsigned integers, magnitudes keep their order, and NaN is the largest. ----

template <typename T>
__global__ void absolute_max_kernel(const fl_absolute_max_problem p) {
    const int64_t span = (int64_t)blockIdx.x * WARPS + threadIdx.y;
    if (span >= span_count(p.in)) return;
    unsigned bits = 0;
    const int64_t row = visit_span<T>(p.in, span, [&](float x) { bits = max(bits, __float_as_uint(x)); });
    bits = __reduce_max_sync(ALL_LANES, bits);

    // The maximum only rises, so a stale read costs at most a needless atomic.
    unsigned *amax = (unsigned *)p.amax + (p.per_row ? row : 0);
    if (threadIdx.x == 0 && bits > *(volatile unsigned *)amax) atomicMax(amax, bits);
}

// ---- Histogram. A block tallies the low bins, where nearly all values fall, in shared memory. ----

constexpr int SHARED_BINS = 8192;
constexpr int64_t MAX_SPANS_IN_BLOCK = 1 << 21; // so that 32 bits hold a block's tally

template <typename T>
__global__ void histogram_kernel(const fl_histogram_problem p) {
    __shared__ unsigned tally[SHARED_BINS];
    const int thread = threadIdx.y * 32 + threadIdx.x, shared_bins = min(p.bins, SHARED_BINS);
    for (int bin = thread; bin < shared_bins; bin += WARPS * 32) tally[bin] = 0;
    __syncthreads();

    unsigned long long *counts = (unsigned long long *)p.counts;
    const int64_t spans = span_count(p.in);
    for (int64_t span = (int64_t)blockIdx.x * WARPS + threadIdx.y; span < spans;
         span += (int64_t)gridDim.x * WARPS)
        visit_span<T>(p.in, span, [&](float x) {
            if (isnan(x)) return;
            const int bin = (int)fminf(__fdiv_rn(x, p.bin_width), p.bins - 1);
            if (bin < SHARED_BINS)
                atomicAdd(&tally[bin], 1u);
            else
                atomicAdd(&counts[bin], 1ull);
        });
    __syncthreads();

    for (int bin = thread; bin < shared_bins; bin += WARPS * 32)
        if (tally[bin]) atomicAdd(&counts[bin], (unsigned long long)tally[bin]);
}

} // namespace

fl_status fake_quantize(const fl_call *call, const fl_fake_quantize_problem *p) {
    const int64_t wide_cols = all_aligned(p->x, p->dy, p->out) ? p->cols / WIDE * WIDE : 0;
    FL_TRY(fake_quantize_columns<WIDE>(call, *p, 0, wide_cols));
    return fake_quantize_columns<1>(call, *p, wide_cols, p->cols);
}

fl_status absolute_max(const fl_call *call, const fl_absolute_max_problem *p) {
    const size_t bytes = (p->per_row ? p->in.rows : 1) * sizeof *p->amax;
    FL_TRY(flush_queue(call));
    FL_TRY(check_cuda(call->context, cudaMemsetAsync(p->amax, 0, bytes, stream_of(call)), "clearing amax"));
    const Grid grid = {fl_ceil_div(span_count(p->in), WARPS), dim3(32, WARPS)};
    return with_type(p->in.x.dtype,
                     [&](auto type) { return launch(call, absolute_max_kernel<decltype(type)>, grid, *p); });
}

fl_status histogram(const fl_call *call, const fl_histogram_problem *p) {
    // Few blocks, since each clears and adds up a tally.
    const int64_t spans = span_count(p->in);
    const int64_t wanted = fl_min(fl_ceil_div(spans, WARPS), 4 * gpu_of(call).sm_count);
    const Grid grid = {fl_max(wanted, fl_ceil_div(spans, MAX_SPANS_IN_BLOCK)), dim3(32, WARPS)};
    return with_type(p->in.x.dtype,
                     [&](auto type) { return launch(call, histogram_kernel<decltype(type)>, grid, *p); });
}

} // namespace fl
