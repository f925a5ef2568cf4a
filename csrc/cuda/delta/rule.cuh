// The gated delta rule on tensor cores: the formulas, and what its kernels pass to each other.
//
// Take one chunk and one value head. The state S, of [key channels, value channels], enters and S' leaves. Q
// and K are after any l2 norm, and Q has the scale. A vector before a matrix scales its rows, and * is
// elementwise. With a_t = exp(g_t), which is zero where a document starts:
//
//     decay[i][j] = a_(j+1) ... a_i for j <= i       kept[i] = a_0 ... a_i       lasting[j] = decay[last][j]
//     P = Q K^T * decay                              H = -G (I + beta G)^-1
//     G = the strict lower triangle of K K^T * decay
//
//     U = (I + H beta) (V - kept K S)                     Z = (I + H^T beta) (P^T dO + lasting K dS')
//     O = kept Q S + P beta U                             dV = beta Z
//     S' = kept[last] S + K^T (lasting beta U)            dS = kept[last] dS' + Q^T (kept dO) - K^T (kept dV)
//
// So one triangle, H, solves both directions' systems, and beta never divides.
//
//     prepare.cu      makes P, H and the gates of all chunks at once.
//     chain.cuh       carries S or dS from chunk to chunk, in float32.
//     gradients.cuh   finds the other gradients of all chunks at once, from the chains' U, Z, S and dS'.
//
// The last two are templates on an engine, which runs their GEMMs: mma.sync in engine.cuh, or Hopper's wgmma.
// q and k reach the chains' GEMMs unrounded, and the factors of their norms go into the gates.
#pragma once

#include "cuda/delta/chunks.cuh"
#include "cuda/tile.cuh"

namespace fl::delta {

constexpr int KEYS = FL_CHUNKED_KEY_DIM; // channels: a narrower key head is padded with zeros
constexpr int SLICE = 64;                // value channels: the columns of S are independent

// Wider matrices are arrays of these. It is also the layout that wgmma reads.
using Panel = Tile<CHUNK, 64>;
constexpr int KEY_PANELS = KEYS / 64;

// ---- Addresses of 16-bit elements ----

// Below this, a row's address takes one instruction, where a 64-bit stride would take five.
constexpr int64_t MAX_STRIDE = 1 << 30;

FL_DEVICE char *strided(const void *from, int count, int64_t stride) {
    char *to;
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(to) : "r"(count), "r"(2 * (int)stride), "l"(from));
    return to;
}

FL_DEVICE char *address_of(fl_rows x, int row, int col) {
    return strided((uint16_t *)x.data + col, row, x.stride);
}

// For the workspace, where constants make most addresses an instruction's offset.
template <int COLS>
struct Dense {
    uint16_t *data;
};

template <int COLS>
FL_DEVICE char *address_of(Dense<COLS> x, int row, int col) {
    return (char *)(x.data + row * COLS + col);
}

// Chunk::of, for such strides.
FL_DEVICE fl_rows part_of(fl_heads x, const Chunk &chunk, int head, int col = 0) {
    const uint16_t *entry = (uint16_t *)x.data + chunk.span.batch * x.batch_stride + col;
    return {strided(strided(entry, head, x.head_stride), chunk.first, x.seq_stride), x.seq_stride, x.dtype};
}

// ---- A warp's blocks ----

using Square = Accumulator<16, CHUNK>; // a warp's rows of a panel
using Block = Accumulator<16, 16>;

// Of the lane in each four that has the element on a block's diagonal.
FL_DEVICE float on_diagonal(const Block &x, int r) {
    return lane_index() / 4 % 2 ? x(r, 2 * r + 1) : x(r, 2 * r);
}
FL_DEVICE bool has_diagonal() { return lane_index() % 4 == lane_index() / 8; }

// The right side that is the transpose of this left side.
FL_DEVICE Fragment as_transposed(Fragment x) { return {x.r[0], x.r[2], x.r[1], x.r[3]}; }

// ---- What the kernels pass on ----

FL_DEVICE fl_gate decay_gate(const fl_delta_problem &p, int head, float given) {
    if (!p.a_log.data) return {given, 1};
    const float bias = p.dt_bias.data ? load_any<1>(p.dt_bias, 0, head)[0] : 0;
    return fl_decay_gate(given + bias, expf(load_any<1>(p.a_log, 0, head)[0]));
}

// Factors of each token, for the chains. n and m stand for those by which k and q are multiplied.
struct alignas(16) ChainGates {
    float beta[CHUNK];
    float read[CHUNK];            // kept m
    float recall[CHUNK];          // -kept n
    float write[CHUNK];           // lasting n beta
    float recall_gradient[CHUNK]; // -kept n beta
    float write_gradient[CHUNK];  // lasting n
    float carry;                  // kept[last]
    // Float16 lacks the range for any n and m. So there the chains first multiply each row of q, and of k, by
    // this power of two, and the rest of the factor is near one.
    alignas(16) half powers[2][CHUNK];
};

// What the triangles are made of.
struct alignas(16) Decays {
    float beta[CHUNK];
    float log2_decay[CHUNK]; // the running sum, which takes no notice of documents
    int start[CHUNK];        // of the token's document, or -1 if that is before the chunk

    FL_DEVICE float kept(int row) const { return start[row] < 0 ? fast_exp2(log2_decay[row]) : 0; }
    FL_DEVICE float lasting(int row) const {
        return row >= start[CHUNK - 1] ? fast_exp2(log2_decay[CHUNK - 1] - log2_decay[row]) : 0;
    }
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

struct alignas(16) Norms {
    float q[CHUNK], k[CHUNK]; // the l2 norm's factors, or ones
};

struct alignas(16) GradientGates {
    Decays decays;
    Norms norms;
};

// Terms of dg, from each warpgroup or warp of gradients.cuh: of the decays that end at a token, that begin
// after one, that last from one to the chunk's end, and that span the chunk.
struct alignas(16) GateTerms {
    static constexpr int WARPS = 8;
    float ending[2][CHUNK], beginning[WARPS][CHUNK], lasting[2][CHUNK], spanning[WARPS];
    float dbeta[CHUNK];
};

struct Job {
    fl_delta_problem p;
    int heads, slices;
    int pieces; // into which each sequence is cut

    // By slot and value head. A triangle is [CHUNK, CHUNK], less its blocks of 16 x 16 that are zero.
    ChainGates *chain_gates;
    uint16_t *scores;
    // H^T, and what its rounding lost. When keys repeat, all of its rows have the same rounding errors, which
    // with beta above 1 would add up to a state that grows from chunk to chunk.
    uint16_t *solvers[2];
    // The pieces' summaries, which chain.cuh describes. A transition has two parts too, or a slow decay would
    // round to none in every piece.
    float *offsets;
    uint16_t *transitions;
    GradientGates *gradient_gates; // null unless a backward pass reads them

    // Backward only. Z goes to p.dv, where it is later multiplied by beta.
    GateTerms *gate_terms;
    uint16_t *states[2]; // S^T and dS'^T: [slices * SLICE, KEYS], as store_interleaved leaves them
    fl_heads written;    // U
    float *gate_sums[2]; // the shares of dA_log and of ddt_bias

    FL_DEVICE int64_t index_of(const Chunk &chunk, int head) const {
        return (int64_t)chunk.slot * heads + head;
    }

    FL_DEVICE Dense<CHUNK> triangle(uint16_t *all, const Chunk &chunk, int head) const {
        return {all + index_of(chunk, head) * CHUNK * CHUNK};
    }

    FL_DEVICE Dense<KEYS> state(bool reversed, const Chunk &chunk, int head, int slice) const {
        return {states[reversed] + (index_of(chunk, head) * slices + slice) * SLICE * KEYS};
    }
};

// ---- Launching ----

fl_status prepare(const fl_call *call, const Job &job);
// Turns the GateTerms into the gradients of g, beta, A_log and dt_bias.
fl_status finish_gates(const fl_call *call, const Job &job);
// What comes between those, with wgmma.
fl_status run_on_hopper(const fl_call *call, const Job &job, bool backward);

// In float32 arithmetic, token by token, for any dtype, size and alignment.
fl_status run_recurrence(const fl_call *call, const fl_delta_problem &p, bool backward);

} // namespace fl::delta
