// The gated delta rule on tensor cores: the formulas, and what its kernels pass to each other.
//
// Take one chunk and one value head. The state S, of [key channels, value channels], enters and S' leaves. Q
// and K are after any l2 norm, and Q has the scale. A vector before a matrix scales its rows, and * is
// elementwise. With a_t = exp(g_t), which is zero where a document starts:
//
//     decay[i][j] = a_(j+1) ... a_i for j <= i       kept[i] = a_0 ... a_i       lasting[j] = decay[last][j]
//     P = Q K^T * decay          G = the strict lower triangle of K K^T * decay          H = -G (I + beta
//     G)^-1
//
//     U = (I + H beta) (V - kept K S)                     Z = (I + H^T beta) (P^T dO + lasting K dS')
//     O = kept Q S + P beta U                             dV = beta Z
//     S' = kept[last] S + K^T (lasting beta U)            dS = kept[last] dS' + Q^T (kept dO) - K^T (kept dV)
//
// So one triangle, H, solves both directions' systems, and beta never divides.
//
//     prepare.cu      makes P, H and the gates of all chunks at once.
//     chain.cuh       carries S or dS from chunk to chunk, in float32.
//     gradients.cuh   finds the other gradients of all chunks at once, from the U, Z, S and dS' of the
//     chains.
//
// The last two are templates on an engine, which runs their GEMMs: mma.sync in engine.cuh, or Hopper's wgmma.
// q and k reach the chains' GEMMs as they are, and the factors of their norms go into the gates.
#pragma once

#include "cuda/delta/chunks.cuh"
#include "cuda/tile.cuh"

namespace fl::delta {

constexpr int KEYS = 128; // channels: a narrower key head is padded with zeros
constexpr int SLICE =
    64; // value channels. The columns of S are independent, and are taken so many at a time.

// Wider matrices are arrays of these. It is also the layout that wgmma reads.
using Panel = Tile<CHUNK, 64>;
constexpr int KEY_PANELS = KEYS / 64;

// Factors of each token, for the chains. n and m stand for those by which k and q are multiplied.
struct alignas(16) ChainGates {
    float beta[CHUNK];
    float read[CHUNK];            // kept m
    float recall[CHUNK];          // -kept n
    float write[CHUNK];           // lasting n beta
    float recall_gradient[CHUNK]; // -kept n beta
    float write_gradient[CHUNK];  // lasting n
    float carry;                  // kept[last]
};

// What the triangles are made of.
struct alignas(16) Decays {
    float beta[CHUNK];
    float log2_decay[CHUNK]; // the running sum, which takes no notice of documents
    int start[CHUNK];        // of the token's document, or -1 if that is before the chunk
};

// One row of the decays, at a thread's columns of a warp's accumulator. Its methods take a column less the
// thread's first, which is a constant.
struct DecayRow {
    const float *others;
    float log2_decay;
    unsigned row, first, count; // `first` and `count` are of the tokens before it in its document

    FL_DEVICE DecayRow(const Decays &decays, int token) : log2_decay(decays.log2_decay[token]) {
        const int first_col = fresh_thread_index() % 4 * 2, start = max(decays.start[token], 0);
        others = decays.log2_decay + first_col;
        row = token - first_col, first = start - first_col, count = token - start;
    }

    static FL_DEVICE int offset_of(int c) { return c / 2 * 8 + c % 2; }
    FL_DEVICE bool is_diagonal(int offset) const { return offset == row; }

    // Zero on the diagonal too. Above it the power could overflow.
    FL_DEVICE float below(int offset) const {
        const float exponent = log2_decay - others[offset];
        return fast_exp2(offset - first < count ? exponent : -INFINITY);
    }
};

struct alignas(16) GradientGates {
    Decays decays;
    float kept[CHUNK], lasting[CHUNK];
    float g[CHUNK], g_slope[CHUNK], beta_slope[CHUNK];
};

struct alignas(16) Norms {
    float q[CHUNK], k[CHUNK]; // the l2 norm's factors, or ones
};

struct Job {
    fl_delta_problem p;
    int heads, slices;
    int pieces; // into which each sequence is cut

    // By slot and value head. A triangle is [CHUNK, CHUNK], less its blocks of 16 x 16 above the diagonal.
    ChainGates *chain_gates;
    uint16_t *scores;
    // H, and what its rounding lost. When keys repeat, all of its rows have the same rounding errors, which
    // with
    // beta above 1 would add up to a state that grows from chunk to chunk.
    uint16_t *solvers[2];
    // The pieces' summaries, which chain.cuh describes.
    float *offsets;
    uint16_t *transitions;

    // Backward only. Z goes to p.dv, where it is later multiplied by beta.
    GradientGates *gradient_gates;
    Norms *norms;        // by slot and key head
    uint16_t *states[2]; // S^T and dS'^T, by slot and value head: [slices * SLICE, KEYS]
    fl_heads written;    // U
    float *gate_sums[2]; // by slot and value head: the shares of dA_log and of ddt_bias

    FL_DEVICE int64_t index_of(const Chunk &chunk, int head) const {
        return (int64_t)chunk.slot * heads + head;
    }

    FL_DEVICE fl_rows triangle(uint16_t *all, const Chunk &chunk, int head) const {
        return {all + index_of(chunk, head) * CHUNK * CHUNK, CHUNK, p.q.dtype};
    }

    FL_DEVICE fl_rows state(bool reversed, const Chunk &chunk, int head, int slice) const {
        return {states[reversed] + (index_of(chunk, head) * slices + slice) * SLICE * KEYS, KEYS, p.q.dtype};
    }
};

// ---- Copies to shared memory, by a block's first THREADS threads ----

// What lies outside a [rows, cols] matrix becomes zero.
template <int THREADS, int PANELS, int ROWS>
FL_DEVICE void fetch(Tile<ROWS, 64> *panels, fl_rows matrix, int rows, int cols) {
    UNROLLED (i, PANELS)
        panels[i].template fetch<THREADS>({(uint16_t *)matrix.data + 64 * i, matrix.stride, matrix.dtype}, 0,
                                          cols - 64 * i, [&](int row) { return row < rows; });
}

template <int THREADS, typename Record>
FL_DEVICE void fetch_record(Record &to, const Record &from) {
    UNROLLED (i, (int)fl_ceil_div(sizeof(Record), 16 * THREADS)) {
        const unsigned offset = 16 * (i * THREADS + threadIdx.x);
        if (offset < sizeof(Record))
            copy_async(shared_address(&to) + offset, (const char *)&from + offset, true);
    }
}

// ---- A warp's vectors ----

// The inclusive scan of a chunk's tokens, of which each lane has two neighbours.
template <typename Value, typename Combine>
FL_DEVICE void scan_pairs(Value (&x)[2], Combine combine) {
    Value total = combine(x[0], x[1]);
    UNROLLED (step, 5) {
        const Value earlier = __shfl_up_sync(ALL_LANES, total, 1 << step);
        if (lane_index() >= 1 << step) total = combine(earlier, total);
    }
    const Value before = __shfl_up_sync(ALL_LANES, total, 1);
    if (lane_index() > 0) x[0] = combine(before, x[0]);
    x[1] = combine(x[0], x[1]);
}

// The entries for an accumulator's columns 2 j and 2 j + 1.
FL_DEVICE float2 pair_at(const float *vector, int j) {
    return *reinterpret_cast<const float2 *>(vector + Accumulator<16, CHUNK>::col_of(2 * j));
}

using Square = Accumulator<16, CHUNK>; // a warp's rows of a panel

// ---- Launching ----

fl_status prepare(const fl_call *call, const Job &job);
// What follows `prepare`, with wgmma.
fl_status run_on_hopper(const fl_call *call, const Job &job, bool backward);

// In float32 arithmetic, token by token, for any dtype, size and alignment.
fl_status run_recurrence(const fl_call *call, const fl_delta_problem &p, bool backward);

} // namespace fl::delta
