// Cross-entropy as an epilogue of Hopper's product, so that logits never reach memory.
//
// Going forward, the epilogue tallies each row's part of a tile, and a small kernel merges the parts. If the
// gradient is wanted too, the epilogue stores exp(z - base): the softmax times a factor that is not yet
// known. bfloat16 has the range for that. The small kernel mends the target's entry, and leaves the factor in
// `stats` for the products that follow to apply to their far smaller operands.
#include "cuda/loss.cuh"
#include "cuda/sm90/matmul.cuh"

namespace fl::sm90 {
namespace product {

constexpr int MERGE_THREADS = 128;

// Zero for the usual logits, so that a row's tiles agree without knowing of each other. exp(44) is 2^63.
FL_DEVICE float base_of(float largest) { return fabsf(largest) < 44 ? 0 : largest; }

// What the two kernels pass through the scratch.
struct Parts {
    struct alignas(16) Part {
        float largest, exps, moment;
        int argmax;
    } *parts;       // [rows, tiles]
    float *targets; // [rows]: z
    int tiles;
};

template <typename T, bool GRADIENT>
struct Count {
    static constexpr int EXTRAS = GRADIENT ? NO_EXTRAS : ENTROPY | ARGMAX;
    fl_loss_problem p;
    Parts out;

    FL_DEVICE void prefetch(int, int) const {}

    FL_DEVICE void operator()(int row, int col, const Sums<T> &sums) const {
        const int64_t label = row < p.rows ? fl_index_at(p.target, row) : p.options.ignore_index;
        Vec<WIDE> z[PANELS];
        Tally<EXTRAS> tally;
        UNROLLED (i, PANELS) {
            z[i] = scores(p, 0, sums.packs[i]);
            if (const int left = (int)p.cols - col - 64 * i; left < WIDE)
                UNROLLED (j, WIDE) z[i][j] = j < left ? z[i][j] : -INFINITY;
            UNROLLED (j, WIDE) tally.largest = fmaxf(tally.largest, z[i][j]);
        }
        tally.largest = reduce_lanes(tally.largest, ROW_LANES, Max{});

        const bool live = is_live(p, label);
        const float gain = fast_exp2((tally.largest - base_of(tally.largest)) * FL_LOG2E);
        UNROLLED (i, PANELS) {
            const int at = col + 64 * i;
            Vec<WIDE> e = tally.add_below_largest(at, z[i]);
            if (live && (unsigned)((int)label - at) < WIDE)
                UNROLLED (j, WIDE)
                    if (at + j == (int)label) out.targets[row] = z[i][j];
            UNROLLED (j, WIDE) e[j] *= gain;
            if (GRADIENT && row < p.rows && at < p.cols)
                store_streaming(p.dlogits, row, at,
                                live ? pack<T>(through_softcap(p, z[i], e)) : Pack<T, WIDE>{});
        }

        Parts::Part part = {tally.largest, reduce_lanes(tally.exps, ROW_LANES, Sum{}), 0, 0};
        if (EXTRAS) {
            part.moment = reduce_lanes(tally.moment, ROW_LANES, Sum{});
            part.argmax = __float_as_int(reduce_lanes(__int_as_float(tally.argmax), ROW_LANES, FirstCol{}));
        }
        if (live && col % TILE_COLS == 0) out.parts[row * out.tiles + col / TILE_COLS] = part;
    }
};

// A block for each row.
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_kernel(const __grid_constant__ fl_loss_problem p, const Parts in, Fault *fault) {
    using T = nv_bfloat16;
    follow_previous_kernel();
    const int row = blockIdx.x;
    const int64_t label = fl_index_at(p.target, row);
    if (!is_live(p, label)) {
        if (threadIdx.x == 0) fill_results(p, row, label, fault);
        return;
    }

    const Parts::Part *parts = in.parts + row * in.tiles;
    Tally<ENTROPY | ARGMAX> tally;
    bool unusual = false;
    for (int tile = threadIdx.x; tile < in.tiles; tile += MERGE_THREADS) {
        const Parts::Part part = parts[tile];
        tally.merge(
            {.largest = part.largest, .exps = part.exps, .moment = part.moment, .argmax = part.argmax});
        unusual |= base_of(part.largest) != 0;
    }
    tally.combine(p);
    const float target = in.targets[row], base = base_of(tally.largest);
    const float gain = p.dlogits.data ? fast_exp2((tally.largest - base) * FL_LOG2E) : 1;
    tally.finish(p, row, label, target, p.dlogits.data ? p.grad_scale / (gain * tally.exps) : 1);
    if (!p.dlogits.data) return;

    if (__syncthreads_or(unusual)) {
#pragma unroll 4
        for (int col = threadIdx.x * WIDE; col < p.cols; col += MERGE_THREADS * WIDE) {
            const float factor = fast_exp2((base_of(parts[col / TILE_COLS].largest) - base) * FL_LOG2E);
            Vec<WIDE> e = load<T, WIDE>(p.dlogits, row, col);
            UNROLLED (j, WIDE) e[j] *= factor;
            store<T>(p.dlogits, row, col, e);
        }
        __syncthreads();
    }
    const float excess = gain * (fast_exp2((target - tally.largest) * FL_LOG2E) - tally.exps);
    if (threadIdx.x == 0) store<T>(p.dlogits, row, label, through_softcap(p, Vec<1>{target}, Vec<1>{excess}));
}

// The gradient, from the statistics of an earlier pass.
template <typename T>
struct LossGradient {
    fl_loss_problem p;

    FL_DEVICE void prefetch(int, int) const {}

    FL_DEVICE void operator()(int row, int col, const Sums<T> &sums) const {
        if (row >= p.rows) return;
        const int64_t label = fl_index_at(p.target, row);
        const Gradient<ENTROPY> gradient(p, row, label, p.stats[row]);
        UNROLLED (i, PANELS) {
            const int at = col + 64 * i;
            if (at >= p.cols) return;
            const Vec<WIDE> d = gradient.at(p, at, scores(p, 0, sums.packs[i]));
            store_streaming(p.dlogits, row, at,
                            pack<T>(is_live(p, label) ? d : filled(sums.packs[i], filler(p, label))));
        }
    }
};

template <typename T>
fl_status forward(const fl_call *call, const fl_matmul_problem &product, const fl_loss_problem &p) {
    const int tiles = (int)fl_ceil_div(p.cols, TILE_COLS);
    auto *scratch = (Parts::Part *)product.scratch;
    const Parts parts = {scratch, (float *)(scratch + p.rows * tiles), tiles};
    if (p.dlogits.data)
        FL_TRY((run<nv_bfloat16, true>(call, Count<nv_bfloat16, true>{p, parts}, product)));
    else
        FL_TRY((run<T, true>(call, Count<T, false>{p, parts}, product)));
    return launch(call, merge_kernel, {p.rows, dim3(MERGE_THREADS), 0, EARLY}, p, parts, gpu_of(call).fault);
}

} // namespace product

fl_status matmul_loss(const fl_call *call, const fl_matmul_loss_problem &p) {
    return with_half_type(p.product.c.dtype, [&](auto type) {
        using T = decltype(type);
        if (!p.loss.loss) return product::run<T, true>(call, product::LossGradient<T>{p.loss}, p.product);

        // As many rows at a time as the scratch has room for.
        const int64_t most = MATMUL_SCRATCH_BYTES / loss_scratch_bytes(p.loss.cols);
        const int64_t chunk = fl_piece_size(p.loss.rows, most, 2 * TILE_ROWS);
        for (int64_t row = 0; row < p.loss.rows; row += chunk) {
            fl_matmul_problem rows = p.product;
            rows.m = fl_min(chunk, p.loss.rows - row);
            for (fl_term &term : rows.terms) term.a = fl_rows_from(term.a, row, 0);
            FL_TRY(product::forward<T>(call, rows, fl_loss_of_rows(p.loss, row, rows.m)));
        }
        return FL_OK;
    });
}

} // namespace fl::sm90
