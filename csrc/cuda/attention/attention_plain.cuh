// Attention for one row at a time, by one warp, in float32 and without tensor cores. It is tens of times as
// slow as the tiled kernels, and recomputes the rare rows that they leave non-finite.
//
// A tile multiplies what is masked by a weight of zero, which NaN and infinity survive, so they spread to the
// other documents in the tile. Here nothing masked is read. A walk gives up once its own sum is not finite,
// and the row stays as it was.
#pragma once

#include "cuda/attention/attention.cuh"

namespace fl {

// Whether the mask can describe several documents in a row.
FL_DEVICE bool has_documents(const fl_mask &mask) { return mask.cu_seqlens_q.data || mask.key_range; }

// Whether a thread's part of a GEMM holds NaN or infinity. One in an operand spoils a whole row or a whole
// column of the GEMM, so it is enough to look at one of each.
template <int ROWS, int COLS>
FL_DEVICE bool is_spoiled(const Accumulator<ROWS, COLS> &x) {
    float zeros[2] = {};
    UNROLLED (c, x.OWN_COLS) zeros[c % 2] = fmaf(x(0, c), 0, zeros[c % 2]);
    UNROLLED (r, x.OWN_ROWS - 1) zeros[r % 2] = fmaf(x(r + 1, 0), 0, zeros[r % 2]);
    return zeros[0] != zeros[1];
}

// P = exp2(score - reference) / sum. Apart, the two lose nothing to rounding however large the scores are.
struct Normaliser {
    float reference, sum;
};

// A warp divides into teams. Each takes a pair of a query and a key, and each of its lanes OWN columns.
// Whole warps call all of these.
template <typename T, int DIM>
struct Plain {
    static constexpr int OWN = DIM > 256 ? 2 * WIDE : WIDE, LANES = DIM > 128 ? 32 : DIM / OWN,
                         TEAMS = 32 / LANES;
    static_assert(LANES * OWN >= DIM, "a team holds a head");
    using Row = Pack<T, OWN>;

    const fl_attention_problem &p;
    const ScoreScale &scale;
    int batch;

    static FL_DEVICE int team() { return lane_index() / LANES; }
    static FL_DEVICE int col() { return lane_index() % LANES * OWN; }

    template <typename Combine>
    static FL_DEVICE float across_teams(float x, Combine combine) {
        UNROLLED (step, 5)
            if (1 << step >= LANES) x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1 << step));
        return x;
    }

    template <int N>
    static FL_DEVICE bool is_finite(Vec<N> x) {
        float zero = 0;
        UNROLLED (i, N) zero = fmaf(x[i], 0, zero);
        return __all_sync(ALL_LANES, zero == 0);
    }

    // Every walk must get the same bits for a pair, so no rounding from here to score() is left to the
    // compiler.
    static FL_DEVICE float dot(Row a, Row b) {
        float sum = 0;
        UNROLLED (i, OWN) sum = __fmaf_rn(unpack(a)[i], unpack(b)[i], sum);
        return reduce_lanes(sum, LANES, Sum{});
    }

    FL_DEVICE float capped(float product) const { return scale.capped() ? scale.cap(product) : product; }
    FL_DEVICE float score(float capped) const { return __fmul_rn(capped, scale.to_log2); }

    // What dropout multiplies a weight by.
    FL_DEVICE float gain(int head, int query, int key) const {
        if (!p.dropout.seed) return 1;
        return fl_is_dropped(&p.dropout, dropout_word(p, batch * p.heads + head, query), key)
                   ? 0
                   : p.dropout.gain;
    }

    FL_DEVICE int kv_head_of(int head) const { return head / (p.heads / p.kv_heads); }

    // The channels of q and k, and of v.
    FL_DEVICE fl_interval key_cols() const { return {0, p.dim}; }
    FL_DEVICE fl_interval value_cols() const { return {0, p.v_dim}; }

    // The rest of the row is zero.
    FL_DEVICE Row read(const fl_heads &x, fl_interval cols, int head, int row, bool wanted = true) const {
        Row own = {};
        UNROLLED (j, OWN / WIDE)
            if (wanted && contains(cols, col() + j * WIDE)) {
                const auto part = pack_at<T, WIDE>(fl_head_rows(x, batch, head), row, col() + j * WIDE);
                UNROLLED (i, WIDE / 2) own.words[j * WIDE / 2 + i] = part.words[i];
            }
        return own;
    }

    template <typename Store>
    FL_DEVICE void write(const fl_heads &x, fl_interval cols, int head, int row, Vec<OWN> values,
                         Store &&store) const {
        UNROLLED (j, OWN / WIDE) {
            Vec<WIDE> part;
            UNROLLED (i, WIDE) part[i] = values[j * WIDE + i];
            if (team() == 0 && contains(cols, col() + j * WIDE))
                store(pack_at<T, WIDE>(fl_head_rows(x, batch, head), row, col() + j * WIDE), pack<T>(part));
        }
    }

    // The mean, under a query's softmax, of term(head, `cols` of a key's value, its gain). False if that is
    // not finite.
    template <int N, typename Term>
    FL_DEVICE bool average(int head, int query, fl_interval cols, Normaliser &normaliser, Vec<N> &mean,
                           Term term) const {
        const fl_interval keys = fl_visible_keys(&p.mask, batch, query, {0, p.mask.k_len});
        const float sink = p.sinks.data ? __fmul_rn(load_any<1>(p.sinks, 0, head)[0], FL_LOG2E) : -INFINITY;
        float reference = fmaxf(sink, -3e38f), sum = team() == 0 ? fast_exp2(sink - reference) : 0;
        mean = {};
#pragma unroll 1
        for (int first = keys.first; first < keys.end; first += TEAMS) {
            asm volatile("" : "+r"(head)); // or addresses are hoisted, into registers that the callers lack
            const int key = first + team(), kv_head = kv_head_of(head);
            const bool seen = key < keys.end && !is_hidden(p.mask, batch, key);
            const float product =
                dot(read(p.q, key_cols(), head, query), read(p.k, key_cols(), kv_head, key, seen));
            const float own = seen ? score(capped(product)) : -INFINITY;
            const float next = fmaxf(reference, across_teams(own, Max{}));
            const float keep = fast_exp2(reference - next), weight = fast_exp2(own - next);
            const Vec<N> added = term(head, read(p.v, cols, kv_head, key, seen), gain(head, query, key));
            reference = next, sum = sum * keep + weight;
            UNROLLED (i, N) mean[i] = mean[i] * keep + weight * added[i];
            if (!is_finite(mean)) return false;
        }
        normaliser = {reference, across_teams(sum, Sum{})};
        const float share = normaliser.sum == 0 ? 0 : __fdividef(1, normaliser.sum);
        UNROLLED (i, N) mean[i] = across_teams(mean[i], Sum{}) * share;
        return true;
    }

    // Recomputes `cols` of the output's rows among `count` from `first`, where they are not finite. Their lse
    // is right as it is.
    FL_DEVICE void mend_output(int head, int first, int count, fl_interval cols) const {
#pragma unroll 1
        for (int query = max(first, 0); query < min(first + count, p.mask.q_len); query++) {
            if (is_finite(unpack(read(p.out, cols, head, query)))) continue;
            const auto term = [](int, Row v, float gain) {
                Vec<OWN> x = unpack(v);
                UNROLLED (i, OWN) x[i] *= gain;
                return x;
            };
            Normaliser normaliser;
            Vec<OWN> out;
            if (average(head, query, cols, normaliser, out, term))
                write(p.out, cols, head, query, out, CastingStore<FL_E4M3>(p.cast));
        }
    }
};

} // namespace fl
