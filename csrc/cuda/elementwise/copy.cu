// Copies that change something on the way: the dtype, scale and margins of a matrix, or its dropout.
#include "cuda/vector.cuh"
#include "ops/dropout.h"
#include "ops/gains.h"

namespace fl {
namespace {

constexpr int THREADS = 256, GAIN_THREADS = 1024;

// Where a thread's N elements lie in a matrix. Past the end, the row is `rows` or more.
struct Place {
    int64_t row;
    int col;
};

template <int N>
FL_DEVICE Place place_of(int64_t block, int cols) {
    const uint64_t index = block * THREADS + threadIdx.x;
    const uint32_t across = cols / N;
    const int64_t row = index >> 32 ? index / across : (uint32_t)index / across; // the wide division is slow
    return {row, (int)(index - row * across) * N};
}

// Each copy has a run of blocks.
struct Runs {
    uint32_t end[FL_MAX_COPIES];
    bool wide[FL_MAX_COPIES];
};

template <int N>
FL_DEVICE void copy_part(const fl_copy &c, int64_t block) {
    const auto [row, col] = place_of<N>(block, c.cols);
    if (row >= c.rows) return;
    Vec<N> x{};
    if (row < c.in_rows && col >= c.first_col && col - c.first_col < c.in_cols) {
        x = load_any<N>(c.in, row, col - c.first_col);
        UNROLLED (i, N) x[i] *= c.scale;
        if (c.gains)
            UNROLLED (i, N) x[i] *= c.gains[c.gains_by_col ? col - c.first_col + i : row];
    }
    store_any(c.out, row, col, x);
}

__global__ void __launch_bounds__(THREADS)
    copy_kernel(const __grid_constant__ fl_copy_problem p, const __grid_constant__ Runs runs) {
    int index = 0;
    while (blockIdx.x >= runs.end[index]) index++;
    const int64_t block = blockIdx.x - (index ? runs.end[index - 1] : 0);
    follow_previous_kernel();
    if (runs.wide[index])
        copy_part<WIDE>(p.copies[index], block);
    else
        copy_part<1>(p.copies[index], block);
}

// A block for each gain. The order of the sum is fixed, so both passes of a layer find the same.
__global__ void __launch_bounds__(GAIN_THREADS) gains_kernel(const __grid_constant__ fl_gains_problem p) {
    int index = blockIdx.x, matrix = 0;
    while (index >= p.of[matrix].count) index -= p.of[matrix++].count;
    const fl_gains &g = p.of[matrix];
    follow_previous_kernel();
    Vec<1> squares{};
    for (int i = threadIdx.x; i < g.elements; i += GAIN_THREADS) {
        const float x = load_any<1>(g.in, g.by_col ? i : index, g.by_col ? index : i)[0];
        squares[0] += x * x;
    }
    squares = reduce_row(squares);
    if (threadIdx.x == 0) fl_store_gain(&g, index, squares[0]);
}

template <int N>
__global__ void __launch_bounds__(THREADS) dropout_kernel(const __grid_constant__ fl_dropout_problem p) {
    const auto [row, col] = place_of<N>(blockIdx.x, (int)p.cols);
    follow_previous_kernel();
    if (row >= p.rows) return;
    const Vec<N> x = load_any<N>(p.in, row, col);
    Vec<N> y = p.addend.data ? load_any<N>(p.addend, row, col) : Vec<N>{};
    const uint32_t word = fl_site_word(&p, row);
    UNROLLED (i, N)
        if (!fl_is_dropped(&p.dropout, word, col + i)) y[i] += x[i] * p.dropout.gain;
    store_any(p.out, row, col, y);
}

} // namespace

fl_status copy(const fl_call *call, const fl_copy_problem *p) {
    Runs runs = {};
    int64_t blocks = 0;
    for (int i = 0; i < p->count; i++) {
        const fl_copy &c = p->copies[i];
        runs.wide[i] = (c.cols | c.in_cols | c.first_col) % WIDE == 0 && all_aligned(c.in, c.out);
        blocks += fl_ceil_div((int64_t)c.rows * c.cols, runs.wide[i] ? THREADS * WIDE : THREADS);
        runs.end[i] = (uint32_t)blocks;
    }
    return launch(call, copy_kernel, {blocks, dim3(THREADS), 0, EARLY}, *p, runs);
}

fl_status gains(const fl_call *call, const fl_gains_problem *p) {
    int64_t blocks = 0;
    for (int i = 0; i < p->count; i++) blocks += p->of[i].count;
    return launch(call, gains_kernel, {blocks, dim3(GAIN_THREADS), 0, EARLY}, *p);
}

fl_status dropout(const fl_call *call, const fl_dropout_problem *p) {
    const bool wide = p->cols % WIDE == 0 && all_aligned(p->in, p->addend, p->out);
    const int64_t blocks = fl_ceil_div(p->rows * p->cols, wide ? THREADS * WIDE : THREADS);
    return launch(call, wide ? dropout_kernel<WIDE> : dropout_kernel<1>, {blocks, dim3(THREADS), 0, EARLY},
                  *p);
}

} // namespace fl
