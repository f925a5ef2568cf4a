// What the matvec kernels that keep all of x in shared memory share: preparing x, and finishing the result.
//
// Every block prepares x for itself, since a kernel between two of these would leave memory idle. EXTENDED
// code has the rarer steps, the previous half's tail and LayerNorm.
//
// Weights come in tiles. A tile is two strips of 8 rows: neighbours, or the same rows of gate and up.
#pragma once

#include "cuda/decode/matvec.cuh"
#include "cuda/tile.cuh"

namespace fl::resident {

constexpr int STRIP = 8, WARP_COLS = 64;

// ---- x. After its rows come those that there are of the norm's weight, its bias and the tail's weight. ----

template <int WARPS>
using Partials = float[3][WARPS];

// Zeros fill the last warp's columns, and one more pack keeps eight rows in different banks.
__host__ FL_DEVICE int x_stride(const fl_matvec_problem &p) {
    return (int)fl_round_up(p.width, WARP_COLS) + WIDE;
}

__host__ FL_DEVICE int tail_gain_row(const fl_matvec_problem &p) {
    return (int)p.rows + !!p.gain.data + !!p.norm_bias.data;
}

inline int64_t x_bytes(const fl_matvec_problem &p) {
    return (tail_gain_row(p) + !!p.tail.gain.data) * x_stride(p) * 2;
}

// By the threads from FIRST on.
template <int WARPS, int FIRST>
FL_DEVICE void fetch_row(const fl_matvec_problem &p, fl_rows from, int row, uint16_t *to) {
    if ((int)threadIdx.x < FIRST) return;
    const uint16_t *global = (const uint16_t *)from.data + row * from.stride;
    for (int col = (threadIdx.x - FIRST) * WIDE; col < x_stride(p); col += (32 * WARPS - FIRST) * WIDE)
        copy_async(shared_address(to + col), global + col, col < p.width);
}

// A thread's packs of x, which it alone changes. The warps are shared out among the rows, of which
// there are no more.
template <int WARPS>
struct RowShare {
    static_assert((WARPS & (WARPS - 1)) == 0, "shifts stand in for divisions");
    int warps, row, first, end;

    FL_DEVICE explicit RowShare(const fl_matvec_problem &p) {
        warps = WARPS >> (32 - __clz((int)p.rows - 1)), row = warp_index() >> (31 - __clz(warps));
        first = (threadIdx.x & (32 * warps - 1)) * WIDE, end = row < (int)p.rows ? (int)p.width : 0;
    }

    FL_DEVICE int step() const { return 32 * warps * WIDE; }

    // Of term(element) over the row. The whole block calls it, each time with other `partials`.
    template <typename T, typename Term>
    FL_DEVICE float mean(const fl_matvec_problem &p, fl_rows x, float *partials, Term term) const {
        float sum = 0;
        for (int col = first; col < end; col += step()) {
            const Vec<WIDE> values = load<T, WIDE>(x, row, col);
            UNROLLED (i, WIDE) sum += term(values[i]);
        }
        partials[warp_index()] = reduce_lanes(sum, 32, Sum{});
        __syncthreads();
        sum = partials[row * warps + (lane_index() & (warps - 1))];
        return __fdividef(reduce_lanes(sum, warps, Sum{}), (int)p.width);
    }
};

// The norm, in place.
template <typename T, bool EXTENDED, int WARPS>
FL_DEVICE void normalise(const fl_matvec_problem &p, fl_rows x, Partials<WARPS> &partials) {
    const RowShare<WARPS> own(p);
    const int rows = (int)p.rows;
    const float mean =
        EXTENDED && p.centered ? own.template mean<T>(p, x, partials[0], [](float a) { return a; }) : 0;
    const float rstd = rsqrtf(
        own.template mean<T>(p, x, partials[1], [&](float a) { return (a - mean) * (a - mean); }) + p.eps);
    for (int col = own.first; col < own.end; col += own.step()) {
        Vec<WIDE> values = load<T, WIDE>(x, own.row, col);
        const Vec<WIDE> gain = load<T, WIDE>(x, rows, col);
        UNROLLED (i, WIDE) values[i] = (values[i] - mean) * (rstd * (gain[i] + p.gain_offset));
        if (EXTENDED && p.norm_bias.data) {
            const Vec<WIDE> bias = load<T, WIDE>(x, rows + 1, col);
            UNROLLED (i, WIDE) values[i] += bias[i];
        }
        store<T>(x, own.row, col, values);
    }
}

// The tail, in place; the first block also stores its sum. The residual comes through registers: one more row
// of shared memory would, at a width of 2048, keep a third block off the SM and so from its prefetch.
template <typename T, int WARPS>
struct Tail {
    RowShare<WARPS> own;
    Pack<T, WIDE> ahead[2]; // all that a thread has of one row of up to 4096

    FL_DEVICE explicit Tail(const fl_matvec_problem &p) : own(p) {
        UNROLLED (i, 2) ahead[i] = residual(p, own.first + i * own.step());
    }

    FL_DEVICE Pack<T, WIDE> residual(const fl_matvec_problem &p, int col) const {
        return col < own.end ? pack_at<T, WIDE>(p.tail.residual, own.row, col) : Pack<T, WIDE>{};
    }

    FL_DEVICE void run(const fl_matvec_problem &p, fl_rows x, Partials<WARPS> &partials) {
        const fl_matvec_tail &tail = p.tail;
        float factor = tail.scale;
        if (tail.gain.data)
            factor *=
                rsqrtf(own.template mean<T>(p, x, partials[2], [](float a) { return a * a; }) + tail.eps);
#pragma unroll 1
        for (int col = own.first; col < own.end; col += own.step()) {
            Vec<WIDE> sum = unpack(ahead[0]), branch = load<T, WIDE>(x, own.row, col);
            ahead[0] = ahead[1], ahead[1] = residual(p, col + 2 * own.step());
            if (tail.gain.data) {
                const Vec<WIDE> gain = load<T, WIDE>(x, tail_gain_row(p), col);
                UNROLLED (i, WIDE) branch[i] *= gain[i] + tail.gain_offset;
            }
            UNROLLED (i, WIDE) sum[i] += factor * branch[i];
            store<T>(x, own.row, col, sum);
            if (blockIdx.x == 0) store<T>(tail.sum, own.row, col, sum);
        }
    }
};

// This may precede the wait for the previous kernel.
template <int WARPS, bool EXTENDED, int FIRST>
FL_DEVICE void fetch_gains(const fl_matvec_problem &p, uint16_t *x) {
    const int stride = x_stride(p), rows = (int)p.rows;
    if (p.gain.data) fetch_row<WARPS, FIRST>(p, p.gain, 0, x + rows * stride);
    if (EXTENDED && p.norm_bias.data) fetch_row<WARPS, FIRST>(p, p.norm_bias, 0, x + (rows + 1) * stride);
    if (EXTENDED && p.tail.gain.data)
        fetch_row<WARPS, FIRST>(p, p.tail.gain, 0, x + tail_gain_row(p) * stride);
}

template <int WARPS, int FIRST>
FL_DEVICE void fetch_x(const fl_matvec_problem &p, uint16_t *x) {
    for (int row = 0; row < (int)p.rows; row++) fetch_row<WARPS, FIRST>(p, p.x, row, x + row * x_stride(p));
}

// After both fetches. x is ready after one more barrier.
template <typename T, bool EXTENDED, int FIRST, int WARPS>
FL_DEVICE void prepare_x(const fl_matvec_problem &p, uint16_t *x, Partials<WARPS> &partials) {
    const fl_rows kept = {x, x_stride(p), p.x.dtype};
    const auto wait_for_x = [&] {
        if ((int)threadIdx.x >= FIRST) wait_for_own_copies();
        if (EXTENDED || p.gain.data) __syncthreads();
    };
    if (EXTENDED && p.tail.residual.data) {
        Tail<T, WARPS> tail(p);
        wait_for_x();
        tail.run(p, kept, partials);
    } else {
        wait_for_x();
    }
    if (p.gain.data) normalise<T, EXTENDED>(p, kept, partials);
}

// ---- The result ----

inline int64_t tile_count(const fl_matvec_problem &p) {
    return fl_ceil_div(fl_matvec_outputs(&p), p.gated ? STRIP : 2 * STRIP);
}

struct Strip {
    int part, first; // the weights, and their first row
    int col;         // of y
};

FL_DEVICE Strip strip_of(const fl_matvec_problem &p, int tile, int half) {
    if (p.gated) return {half, tile * STRIP, tile * STRIP};
    Strip strip = {0, (2 * tile + half) * STRIP, (2 * tile + half) * STRIP};
    while (strip.part + 1 < p.part_count && strip.first >= p.parts[strip.part].outputs)
        strip.first -= (int)p.parts[strip.part++].outputs;
    return strip;
}

// One column of a tile's result, for each of 16 threads. Its bias and addend are asked for before the tile's
// GEMMs, and so have arrived by their end.
struct Output {
    int index, col; // within the tile, and of y
    int part, row_of_part;
    bool exists;

    FL_DEVICE Output(const fl_matvec_problem &p, int tile, int index) : index(index) {
        const Strip strip = strip_of(p, tile, index / STRIP);
        part = strip.part, row_of_part = strip.first + index % STRIP, col = strip.col + index % STRIP;
        exists = row_of_part < p.parts[part].outputs;
    }

    template <typename T>
    FL_DEVICE T bias(const fl_matvec_problem &p) const {
        const fl_rows &bias = p.parts[part].bias;
        return exists && bias.data ? pack_at<T, 1>(bias, 0, row_of_part).element : T{};
    }

    template <typename T>
    FL_DEVICE T addend(const fl_matvec_problem &p, int row) const {
        return exists && row < p.rows && p.addend.data ? pack_at<T, 1>(p.addend, row, col).element : T{};
    }

    // Whole warps call it. `y` is the sum, with the bias.
    template <typename T>
    FL_DEVICE void finish(const fl_matvec_problem &p, int row, float y, T addend) const {
        const float up = __shfl_down_sync(ALL_LANES, y, STRIP);
        if (p.activates) y = activated(p.function, y) * (p.gated ? up : 1);
        if (exists && row < p.rows && !(p.gated && index >= STRIP))
            store<T>(p.y, row, col, Vec<1>{y + float(addend)});
    }
};

} // namespace fl::resident
