// What both families' backward kernels work from and add to. begin_backward writes notes on the queries and
// zeroes the sums, the family's kernel adds to them, and end_backward rounds them into the gradients.
#pragma once

#include "cuda/attention/attention_plain.cuh"
#include "cuda/elementwise/rope.cuh"

namespace fl {

constexpr int STRIP = 32; // queries

// What a strip's queries need besides their rows of Q and dO. All zeros describes those that see nothing.
struct alignas(16) Notes {
    float log2_sum[STRIP], delta[STRIP]; // delta = sum(dO O)
    fl_interval keys[STRIP];             // ignoring key_mask, which the owner of each key applies
};

// Of a query: P = share exp2(score - reference).
struct Statistics {
    float reference, share, delta;
};

// What holds for a strip in every head.
struct alignas(16) Span {
    fl_interval keys; // that any of its queries sees
    bool blind;       // whether one of them sees none
};

// Float32 gradients that several jobs add to. They are kept as the 16 x 8 pieces of accumulators, so that
// each atomic of a warp covers adjacent addresses.
struct GradientSums {
    static constexpr int PIECE = 16 * 8;
    float *data; // [batch x heads, padded_rows / 16, DIM / 8, PIECE]
    int padded_rows;

    // `head` counts over the batch.
    template <int DIM>
    FL_DEVICE float *piece_at(int head, int row, int col) const {
        return data + ((int64_t)head * padded_rows + row) * DIM + col / 8 * PIECE;
    }

    // A piece is four floats from each lane. From sm_90 on, one atomic adds all four. Hopper's kernels count
    // on that layout, and are built only beside sm_90 code for the rest.
    static FL_DEVICE int slot(int lane, int i) {
#if __CUDA_ARCH__ >= 900
        return 4 * lane + i;
#else
        return lane + 32 * i;
#endif
    }

    // The element in column col + i, where `col` is a multiple of 8 and i is less.
    template <int DIM>
    FL_DEVICE float &at(int head, int row, int col, int i) const {
        return piece_at<DIM>(head, row / 16 * 16, col)[slot(row % 8 * 4 + i / 2, row % 16 / 8 * 2 + i % 2)];
    }

    template <int DIM, int COLS>
    FL_DEVICE Accumulator<16, COLS> read(int head, int row, int col) const {
        const float *first = piece_at<DIM>(head, row, col) + slot(lane_index(), 0);
        Accumulator<16, COLS> x;
        UNROLLED (j, COLS / 8) {
#if __CUDA_ARCH__ >= 900
            const Vec<4> v = unpack(*(const Pack<float, 4> *)(first + j * PIECE));
            UNROLLED (e, 4) x.pieces[0][j][e] = v[e];
#else
            UNROLLED (e, 4) x.pieces[0][j][e] = first[j * PIECE + slot(0, e)];
#endif
        }
        return x;
    }

    template <int DIM, int ROWS, int COLS>
    FL_DEVICE void add(const Accumulator<ROWS, COLS> &x, int head, int row, int col) const {
        static_assert(STRIP % ROWS == 0, "a warp's rows lie wholly inside or outside");
        if (row >= padded_rows) return;
        float *first = piece_at<DIM>(head, row, col) + slot(lane_index(), 0);
        UNROLLED (i, ROWS / 16)
            UNROLLED (j, COLS / 8) {
                float *to = first + 16 * i * DIM + j * PIECE;
                const float *v = x.pieces[i][j];
#if __CUDA_ARCH__ >= 900
                asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(v[0]), "f"(v[1]),
                             "f"(v[2]), "f"(v[3]));
#else
                UNROLLED (e, 4)
                    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to + slot(0, e)), "f"(v[e]));
#endif
            }
    }
};

struct Workspace {
    Notes *notes; // [batch x heads, strips]
    Span *spans;  // [batch, strips]
    int strips;
    int dim; // the width of all the sums
    GradientSums dq, dk, dv;
    int splits;           // of a GQA group; dk and dv exist if there are several
    unsigned *jobs_taken; // starts at zero
    int *turns;           // if deterministic: how many tiles of keys have added to each 16 x 32 of dq
    Statistics *measured; // [batch x heads, dq.padded_rows]: only of the queries whose log2_sum is NaN
    bool *keys_spoiled;   // starts false
    fl_rope_problem rope; // the problem's `then_rope` if rounding can apply it, and otherwise zeros
    bool jobs_rotate;     // they round dK themselves, and apply that

    // `head` counts over the batch.
    FL_DEVICE Notes &notes_of(int head, int query) const {
        return notes[(int64_t)head * strips + query / STRIP];
    }
    FL_DEVICE Statistics &measured_of(int head, int query) const {
        return measured[(int64_t)head * dq.padded_rows + query];
    }

    FL_DEVICE Statistics statistics_of(int head, int query) const {
        const Notes &strip = notes_of(head, query);
        const float log2_sum = strip.log2_sum[query % STRIP];
        if (isnan(log2_sum)) return measured_of(head, query);
        return {log2_sum, 1, strip.delta[query % STRIP]};
    }

    // Applies `rope` to the packs at `col` of each half of a head.
    template <typename T, int N>
    FL_DEVICE void rotate(Pack<T, N> (&packs)[2], int batch, int position, int col) const {
        Rotation<N, false> rotation(col, col + (int)rope.rotary / 2);
        if (rope.cos.dtype == FL_FLOAT32)
            rotation.template load_angles<float>(rope, batch, position, rope.adjoint);
        else
            rotation.template load_angles<T>(rope, batch, position, rope.adjoint);
        Vec<N> x[2] = {unpack(packs[0]), unpack(packs[1])};
        rotation.rotate(x);
        UNROLLED (j, 2) packs[j] = pack<T>(x[j]);
    }

    // A job that rounds dK and dV itself shows dK here. Whatever spoils dV spoils dK too.
    template <int ROWS, int COLS>
    FL_DEVICE void inspect(const Accumulator<ROWS, COLS> &dk) const {
        if (is_spoiled(dk)) *keys_spoiled = true;
    }
};

// Makes the tiles of keys add to dQ in their order. A job waits only for earlier tiles of its own head, which
// the schedule has started before it. Whole warps call these.
class Turn {
    int held = -1; // an index of Workspace::turns

  public:
    // Waits until `tile` may add to the part of dQ at (row, col). False if it has nothing to add there.
    template <int DIM, int KEYS>
    FL_DEVICE bool take(const Workspace &w, int batch, int head, int row, int col, int tile) {
        pass(w);
        if (row >= w.dq.padded_rows) return false;
        const fl_interval keys = w.spans[batch * w.strips + row / STRIP].keys;
        if (!touches(keys, tile * KEYS, KEYS)) return false;
        held = (head * (w.dq.padded_rows / 16) + row / 16) * (DIM / 32) + col / 32;
        for (int added = -1; added != tile - keys.first / KEYS;)
            asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                         : "=r"(added)
                         : "l"(w.turns + held)
                         : "memory");
#if __CUDA_ARCH__ >= 900
        asm volatile("fence.proxy.async.global;" ::: "memory"); // TMA must wait for the turn too
#endif
        return true;
    }

    // Put off until the next take() or the end of the job. Before either, the caller must wait for additions
    // that it has left to TMA.
    FL_DEVICE void pass(const Workspace &w) {
        if (held < 0) return;
        __syncwarp();
        if (lane_index() == 0)
            asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(w.turns + held) : "memory");
        held = -1;
    }
};

// A family's tile, and how many of its jobs the GPU runs at once.
struct BackwardTiling {
    int dim, queries, keys, places;
    bool can_rotate = false; // dK, which takes heads of 64
};

fl_status begin_backward(const fl_call *call, const fl_attention_problem &p, BackwardTiling tiling,
                         Workspace *w);
fl_status end_backward(const fl_call *call, const fl_attention_problem &p, const Workspace &w);

} // namespace fl
