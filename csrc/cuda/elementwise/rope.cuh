// What one thread of a rotary embedding does to each head of a token. It owns two packs whose channels pair
// up among themselves.
#pragma once

#include "cuda/vector.cuh"

namespace fl {

// fl_token_heads, for a dtype that is known.
template <typename T>
FL_DEVICE fl_rows token_heads(fl_heads x, int64_t batch, int64_t position) {
    return {(T *)x.data + batch * x.batch_stride + position * x.seq_stride, x.head_stride, x.dtype};
}

// Whether whole packs pair up, so that a kernel which takes its columns from a Rotation can apply it in
// passing.
inline bool pairs_packs(const fl_rope_problem &p) {
    return !p.interleaved && fl_rope_reach(&p) % WIDE == 0 && all_aligned(p.cos, p.sin) &&
           (p.cos.dtype == p.q.dtype || p.cos.dtype == FL_FLOAT32);
}

// Whether the rotation is of the usual kind, which any kernel that holds both halves of a head can apply.
inline bool can_ride_along(const fl_rope_problem &p) { return !p.axial && pairs_packs(p); }

template <int N, bool INTERLEAVED>
struct Rotation {
    int cols[2];
    bool rotates; // if not, its packs are adjacent, and the second may lie past the head's end
    Vec<N> cos[2], sin[2];

    // A caller that is never given an axial problem leaves that out.
    FL_DEVICE Rotation(const fl_rope_problem &p, int lane, bool axial = false) {
        rotates = 2 * N * lane < p.rotary;
        const bool halves = rotates && !INTERLEAVED;
        const int reach = axial ? (int)p.rotary / 4 : (int)p.rotary / 2;
        const int first = N * lane + (axial && N * lane >= reach ? reach : 0);
        cols[0] = halves ? first : 2 * N * lane, cols[1] = cols[0] + (halves ? reach : N);
    }

    // Of two packs that are known to pair up.
    FL_DEVICE Rotation(int first_col, int second_col) : cols{first_col, second_col}, rotates(true) {}

    // One side of a pair of channels, among two packs.
    template <typename Packs>
    static FL_DEVICE auto &at(Packs &packs, int pair, int side) {
        const int i = INTERLEAVED ? 2 * pair + side : pair + side * N;
        return packs[i / N].v[i % N];
    }

    template <typename Table>
    FL_DEVICE void load_angles(const fl_rope_problem &p, int64_t batch, int64_t position, bool adjoint) {
        if (!rotates) return;
        UNROLLED (j, 2) {
            cos[j] = load<Table, N>(fl_head_rows(p.cos, batch, 0), position, cols[j]);
            sin[j] = load<Table, N>(fl_head_rows(p.sin, batch, 0), position, cols[j]);
        }
        // The map's matrix is [[cos_a, -sin_a], [sin_b, cos_b]]; the adjoint swaps its corners.
        UNROLLED (pair, N) {
            const float upper = -at(sin, pair, 0), lower = at(sin, pair, 1);
            at(sin, pair, 0) = adjoint ? lower : upper, at(sin, pair, 1) = adjoint ? upper : lower;
        }
    }

    FL_DEVICE void rotate(Vec<N> (&y)[2]) const {
        const Vec<N> x[2] = {y[0], y[1]};
        UNROLLED (i, N)
            UNROLLED (side, 2)
                at(y, i, side) = at(x, i, side) * at(cos, i, side) + at(x, i, 1 - side) * at(sin, i, side);
    }
};

} // namespace fl
