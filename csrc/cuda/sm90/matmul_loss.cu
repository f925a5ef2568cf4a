// Cross-entropy as an epilogue of Hopper's GEMM, so that logits never reach memory.
//
// Going forward, the epilogue tallies each row's part of a tile, and a small kernel merges the parts. If the
// gradient is wanted too, the epilogue stores exp(z - base): the softmax times a factor that is not yet
// known. bfloat16 has the range for that. The small kernel mends the target's entry, and leaves the factor in
// `stats` for the GEMMs that follow to apply to their far smaller operands.
#include "cuda/elementwise/loss.cuh"
#include "cuda/sm90/matmul.cuh"

namespace fl::sm90 {
namespace gemm {

constexpr int OWN = PANELS * WIDE, MERGE_THREADS = 128;

FL_DEVICE Vec<WIDE> *packs_of(Vec<OWN> &x) { return reinterpret_cast<Vec<WIDE> *>(x.v); }

FL_DEVICE int64_t label_of(const fl_loss_problem &p, int row) {
    return row < (int)p.rows ? fl_index_at(p.target, row) : p.options.ignore_index;
}

// Zero for the usual logits, so that a row's tiles agree without knowing of each other. exp(44) is 2^63.
FL_DEVICE float base_of(float largest) { return fabsf(largest) < 44 ? 0 : largest; }

// What the two kernels pass through the scratch.
struct Tallies {
    struct alignas(16) Tile {
        float largest, exps, moment;
        int argmax;
    } *parts;       // [rows, tiles]
    float *targets; // [rows]: z
    int tiles;
};

template <typename T, bool GRADIENT, int EXTRAS = ENTROPY | ARGMAX>
struct Count {
    fl_loss_problem p;
    Tallies out;

    FL_DEVICE int64_t fetch(int row, int) const { return label_of(p, row); }

    FL_DEVICE void operator()(int row, int col, Part<T> sums, int64_t label) const {
        const auto col_of = [&](int j) { return col + j / WIDE * 64 + j % WIDE; };
        const bool live = is_live(p, label);
        Vec<OWN> z = transformed<T>(p, unpack(reinterpret_cast<const Pack<T, OWN> &>(sums)));
        if (col_of(OWN - 1) >= (int)p.cols)
            UNROLLED (j, OWN) z[j] = col_of(j) < (int)p.cols ? z[j] : -INFINITY;
        if (live && (((int)label - col) & ~(TILE_COLS - 64 + WIDE - 1)) == 0) {
            float target = 0;
            UNROLLED (j, OWN) target = col_of(j) == (int)label ? z[j] : target;
            out.targets[row] = target;
        }

        float largest[4] = {-FLT_MAX, z[0], z[0], z[0]}; // four chains are shorter than one
        UNROLLED (j, OWN) largest[j % 4] = fmaxf(largest[j % 4], z[j]);
        Tally<EXTRAS> tally;
        tally.largest = reduce_lanes(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])),
                                     ROW_LANES, Max{});
        Vec<OWN> e;
        UNROLLED (i, PANELS) packs_of(e)[i] = tally.add_below_largest(col + 64 * i, packs_of(z)[i]);

        if constexpr (GRADIENT) {
            const float gain = fast_exp2((tally.largest - base_of(tally.largest)) * FL_LOG2E);
            UNROLLED (j, OWN) e[j] *= gain;
            e = through_softcap(p, z, e);
            const Line<T> dlogits(p.dlogits, row, col, p.rows, p.cols);
            UNROLLED (i, PANELS) dlogits.store(i, live ? pack<T>(packs_of(e)[i]) : Pack<T, WIDE>{});
        }

        Tallies::Tile part = {tally.largest, reduce_lanes(tally.exps, ROW_LANES, Sum{}), 0, 0};
        if (EXTRAS) {
            part.moment = reduce_lanes(tally.moment, ROW_LANES, Sum{});
            part.argmax = __float_as_int(reduce_lanes(__int_as_float(tally.argmax), ROW_LANES, FirstCol{}));
        }
        if (live && col % TILE_COLS == 0) out.parts[row * out.tiles + col / TILE_COLS] = part;
    }
};

// A block for each row.
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_kernel(const __grid_constant__ fl_loss_problem p, const Tallies in, Fault *fault) {
    using T = nv_bfloat16;
    follow_previous_kernel();
    const int row = blockIdx.x;
    const int64_t label = fl_index_at(p.target, row);
    if (!is_live(p, label)) {
        if (threadIdx.x == 0) fill_results(p, row, label, fault);
        return;
    }

    const Tallies::Tile *parts = in.parts + row * in.tiles;
    Tally<ENTROPY | ARGMAX> tally;
    bool unusual = false;
    for (int tile = threadIdx.x; tile < in.tiles; tile += MERGE_THREADS) {
        const Tallies::Tile part = parts[tile];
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

    struct Row {
        int64_t label;
        Gradient<ENTROPY> gradient;
    };

    FL_DEVICE Row fetch(int row, int) const {
        row = min(row, (int)p.rows - 1);
        const int64_t label = fl_index_at(p.target, row);
        return {label, {p, row, label, p.stats[row]}};
    }

    FL_DEVICE void operator()(int row, int col, Part<T> sums, Row own) const {
        Vec<OWN> z = transformed<T>(p, unpack(reinterpret_cast<const Pack<T, OWN> &>(sums)));
        const Line<T> dlogits(p.dlogits, row, col, p.rows, p.cols);
        UNROLLED (i, PANELS) {
            const Pack<T, WIDE> d = pack<T>(own.gradient.at(p, col + 64 * i, packs_of(z)[i]));
            dlogits.store(i, is_live(p, own.label) ? d : Pack<T, WIDE>{});
        }
    }
};

template <typename T>
fl_status forward(const fl_call *call, const fl_matmul_problem &gemm, const fl_loss_problem &p) {
    const int tiles = (int)fl_ceil_div(p.cols, TILE_COLS);
    auto *scratch = (Tallies::Tile *)gemm.scratch;
    const Tallies parts = {scratch, (float *)(scratch + p.rows * tiles), tiles};
    if (p.dlogits.data && (p.entropy || p.argmax))
        FL_TRY((run<nv_bfloat16, true>(call, Count<nv_bfloat16, true>{p, parts}, gemm)));
    else if (p.dlogits.data)
        FL_TRY((run<nv_bfloat16, true>(call, Count<nv_bfloat16, true, NO_EXTRAS>{p, parts}, gemm)));
    else
        FL_TRY((run<T, true>(call, Count<T, false>{p, parts}, gemm)));
    return launch(call, merge_kernel, {p.rows, dim3(MERGE_THREADS), 0, EARLY}, p, parts, gpu_of(call).fault);
}

} // namespace gemm

fl_status matmul_loss(const fl_call *call, const fl_matmul_loss_problem &p) {
    return with_half_type(p.gemm.c.dtype, [&](auto type) {
        using T = decltype(type);
        if (!p.loss.loss) return gemm::run<T, true>(call, gemm::LossGradient<T>{p.loss}, p.gemm);

        // As many rows at a time as the scratch has room for.
        const int64_t most = EPILOGUE_SCRATCH_BYTES / loss_scratch_bytes(p.loss.cols);
        const int64_t chunk = fl_piece_size(p.loss.rows, most, 2 * TILE_ROWS);
        for (int64_t row = 0; row < p.loss.rows; row += chunk) {
            fl_matmul_problem rows = p.gemm;
            rows.m = fl_min(chunk, p.loss.rows - row);
            for (fl_term &term : rows.terms) term.a = fl_rows_from(term.a, row, 0);
            FL_TRY(gemm::forward<T>(call, rows, fl_loss_of_rows(p.loss, row, rows.m)));
        }
        return FL_OK;
    });
}

} // namespace fl::sm90
