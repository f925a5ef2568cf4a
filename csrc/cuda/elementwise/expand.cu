// Writes a packed weight as floats. A thread takes several packs, since each reads only 4 or 8 bytes, and
// asks for all their codes and scales before it decodes any.
#include "cuda/packed.cuh"

namespace fl {
namespace {

constexpr int THREADS = 256, TURNS = 4;

// A block takes TURNS rows, and as many packs of each as it has threads.
template <typename T, typename Format>
__global__ void __launch_bounds__(THREADS)
    expand_kernel(const __grid_constant__ fl_expand_problem p, int across) {
    __shared__ typename Format::Table table;
    const fl_packed &w = p.weight;
    const int first = blockIdx.x / across * TURNS,
              col = (blockIdx.x % across * blockDim.x + threadIdx.x) * WIDE;
    table.fill(w);
    __syncthreads();
    follow_previous_kernel();
    if (col >= w.cols) return;

    struct alignas(4 * Format::WORDS) {
        uint32_t words[Format::WORDS];
    } codes[TURNS];
    const auto row = [&](int i) { return min(first + i, (int)p.rows - 1); };
    UNROLLED (i, TURNS)
        codes[i] = ((decltype(+codes))w.codes)[(uint64_t)fl_code_index(&w, row(i), col) / WIDE];
    const Vec<TURNS> scales = Format::template scales<TURNS>(w, row, col);
    UNROLLED (i, TURNS)
        if (first + i < p.rows)
            store<T>(p.out, first + i, col, Format::decode(table, codes[i].words, scales[i]));
}

// For any shape and alignment: a thread takes one weight.
template <typename Format>
__global__ void __launch_bounds__(THREADS) expand_singly_kernel(const __grid_constant__ fl_expand_problem p) {
    __shared__ typename Format::Table table;
    const fl_packed &w = p.weight;
    const int64_t row = thread_in_grid() / w.cols, col = thread_in_grid() % w.cols;
    table.fill(w);
    __syncthreads();
    if (row >= p.rows) return;

    const int64_t index = fl_code_index(&w, row, col);
    const uint32_t words[Format::WORDS] = {w.codes[index * Format::BITS / 8]};
    const float scale = Format::template scales<1>(w, [&](int) { return row; }, (int)col)[0];
    const Vec<WIDE> x = Format::decode(table, words, scale);
    store_any(p.out, row, col, Vec<1>{Format::BITS == 4 && index % 2 ? x[1] : x[0]});
}

} // namespace

fl_status expand(const fl_call *call, const fl_expand_problem *p) {
    const int64_t packs = p->weight.cols / WIDE;
    return with_format(p->weight, [&](auto format) {
        using Format = decltype(format);
        if (!has_whole_runs(p->weight, WIDE) || !is_aligned(p->out))
            return launch(call, expand_singly_kernel<Format>, grid_over(p->rows * p->weight.cols, THREADS),
                          *p);
        const int threads = (int)fl_round_up(fl_piece_size(packs, THREADS, 32), 32);
        const int across = (int)fl_ceil_div(packs, threads);
        const Grid grid = {fl_ceil_div(p->rows, TURNS) * across, dim3(threads), 0, EARLY};
        return with_type(p->out.dtype, [&](auto type) {
            return launch(call, expand_kernel<decltype(type), Format>, grid, *p, across);
        });
    });
}

} // namespace fl
