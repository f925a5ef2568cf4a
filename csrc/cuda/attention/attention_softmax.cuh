// The forward pass's softmax and dropout, on a warp's scores as the tensor cores leave them.
#pragma once

#include "cuda/attention/attention.cuh"

namespace fl {

// The running softmax of a thread's rows: P = exp2(score - reference). A row's reference is a recent maximum.
// It moves only when P would pass 2^SLACK, which spares most steps the rescaling of O and keeps P inside
// float16.
template <int ROWS>
struct Softmax {
    static constexpr int SLACK = 12;
    static constexpr float UNSET = -3e38f;    // finite, so that a row of -inf gives zeros rather than NaN
    float reference[ROWS / 8], sum[ROWS / 8]; // a sum is this thread's share until finish()
    // step_hopefully's, on a tile's sum. It is negative while a row is huge, so that every sum exceeds it.
    float limit = 0;

    // Unless `valid`, every result is NaN.
    FL_DEVICE explicit Softmax(bool valid) {
        UNROLLED (r, ROWS / 8) reference[r] = UNSET, sum[r] = valid ? 0 : NAN;
    }

    template <int KEYS>
    static FL_DEVICE float own_largest(const Accumulator<ROWS, KEYS> &s, int r) {
        float even = s(r, 0), odd = s(r, 1); // two chains hide the latency
        UNROLLED (c, s.OWN_COLS / 2 - 1)
            even = fmaxf(even, s(r, 2 * c + 2)), odd = fmaxf(odd, s(r, 2 * c + 3));
        return fmaxf(even, odd);
    }

    // A reference is a rounded product, but an FMA subtracts it from one that is not. From 2^24 on, that
    // rounding alone could take the largest P out of range, so such a row rounds each product first, on a
    // slower path.
    FL_DEVICE bool is_huge(int r) const { return fabsf(reference[r]) > 0x1p24f && reference[r] != UNSET; }

    // A row that is not huge gets the same either way.
    template <bool MAY_BE_HUGE>
    FL_DEVICE float weight_of(int r, float score, float to_log2) const {
        if (!MAY_BE_HUGE) return fast_exp2(score * to_log2 - reference[r]);
        const float after = is_huge(r) ? reference[r] : 0, within = is_huge(r) ? 0 : reference[r];
        return fast_exp2(__fmaf_rn(score, to_log2, -within) - after);
    }

    // Returns the factor for the row's O. Rows decide alone whether to move, so that none affects another's
    // rounding.
    FL_DEVICE float move(int r, float next) {
        const float factor = fast_exp2(reference[r] - next);
        reference[r] = next, sum[r] *= factor;
        return factor;
    }

    // Turns scores into P, in place.
    template <int KEYS, int DIM>
    FL_DEVICE void step(Accumulator<ROWS, KEYS> &s, Accumulator<ROWS, DIM> &o, float to_log2) {
        float largest[ROWS / 8];
        bool moves = false;
        UNROLLED (r, s.OWN_ROWS) {
            largest[r] = own_largest(s, r) * to_log2;
            moves |= largest[r] > reference[r] + SLACK || is_huge(r);
        }
        float subtracted[ROWS / 8];
        UNROLLED (r, s.OWN_ROWS) subtracted[r] = reference[r];
        if (__any_sync(ALL_LANES, moves))
            UNROLLED (r, s.OWN_ROWS) {
                const float of_row = reduce_lanes(largest[r], 4, Max{}), slack = is_huge(r) ? 0 : SLACK;
                o.scale_row(r, move(r, of_row > reference[r] + slack ? of_row : reference[r]));
                subtracted[r] = is_huge(r) ? 0 : reference[r];
                if (is_huge(r)) // so that one loop, which overlaps the next product, serves all rows
                    UNROLLED (c, s.OWN_COLS)
                        s(r, c) = __fdividef(__fmul_rn(s(r, c), to_log2) - reference[r], to_log2);
            }
        UNROLLED (c, s.OWN_COLS)
            UNROLLED (r, s.OWN_ROWS) sum[r] += s(r, c) = fast_exp2(s(r, c) * to_log2 - subtracted[r]);
    }

    // The same where there are registers to keep the scores, which are handed to keep(P). It does not look
    // for the maximum, but tries the references as they are, and goes back if the sum shows that they were
    // too low. `first` means that there are no references yet, and no O.
    template <int KEYS, int DIM, typename Keep>
    FL_DEVICE void step_hopefully(const Accumulator<ROWS, KEYS> &s, Accumulator<ROWS, DIM> &o, float to_log2,
                                  bool first, Keep keep) {
        float part[ROWS / 8];
        const auto exponentiate = [&](auto may_be_huge) {
            Accumulator<ROWS, KEYS> weights;
            UNROLLED (c, s.OWN_COLS)
                UNROLLED (r, s.OWN_ROWS) {
                    weights(r, c) = weight_of<decltype(may_be_huge)::value>(r, s(r, c), to_log2);
                    part[r] = c > 0 ? part[r] + weights(r, c) : weights(r, c);
                }
            keep(weights);
        };
        const auto largest = [&](int r) {
            return fmaxf(reference[r], reduce_lanes(own_largest(s, r), 4, Max{}) * to_log2);
        };

        const auto set_limit = [&] {
            limit = 1 << SLACK;
            UNROLLED (r, s.OWN_ROWS)
                if (is_huge(r)) limit = -1;
        };

        if (first) {
            UNROLLED (r, s.OWN_ROWS) reference[r] = largest(r);
            set_limit();
        }
        exponentiate(std::false_type{});
        bool overflows = false;
        UNROLLED (r, s.OWN_ROWS) overflows |= part[r] > limit;
        if (__any_sync(ALL_LANES, overflows)) {
            UNROLLED (r, s.OWN_ROWS) {
                const float next = largest(r);
                const bool moves = reduce_lanes(part[r], 4, Max{}) > 1 << SLACK || is_huge(r);
                o.scale_row(r, move(r, moves ? next : reference[r]));
            }
            exponentiate(std::true_type{});
            set_limit();
        }
        UNROLLED (r, s.OWN_ROWS) sum[r] += part[r];
    }

    // Writes a row's logsumexp, and returns the factor that normalises its O.
    FL_DEVICE float finish(const fl_attention_problem &p, int r, int batch, int head, int query) const {
        const float total = reduce_lanes(sum[r], 4, Sum{});
        float log2_sum = reference[r] + __log2f(total), factor = __fdividef(p.dropout.gain, total);
        if (total == 0) {
            factor = 0;
        } else if (p.sinks.data) {
            // From the reference, since a huge log2_sum has rounded the total away.
            const float sink = __fmul_rn(load_any<1>(p.sinks, 0, head)[0], FL_LOG2E);
            const float larger = fmaxf(sink, reference[r]),
                        of_keys = total * fast_exp2(reference[r] - larger);
            const float both = of_keys + fast_exp2(sink - larger);
            log2_sum = larger + __log2f(both), factor *= __fdividef(of_keys, both);
        }
        if (p.lse && lane_index() % 4 == 0 && (unsigned)query < p.mask.q_len)
            p.lse[(batch * p.heads + head) * p.mask.q_len + query] = log2_sum * FL_LN2;
        return factor;
    }
};

// Calls drop(r, c) on each weight that dropout removes; finish() applies the gain. `head` counts over the
// batch. The draws cost as much as the softmax, so none is made far from `seen`, the hull of the warp's keys.
template <int ROWS, int KEYS, typename Drop>
FL_DEVICE void for_each_dropped(const fl_attention_problem &p, const Accumulator<ROWS, KEYS> &s, int head,
                                int first_query, int first_key, fl_interval seen, Drop drop) {
    uint32_t words[ROWS / 8];
    UNROLLED (r, s.OWN_ROWS) words[r] = dropout_word(p, head, first_query + s.row_of(r));
    constexpr int RUN = KEYS % 32 ? 16 : 32; // shorter ones leave too few draws to overlap
    UNROLLED (run, KEYS / RUN) {
        if (!touches(seen, first_key + RUN * run, RUN)) continue;
        UNROLLED (r, s.OWN_ROWS)
            UNROLLED (i, RUN / 4)
                if (const int c = RUN / 4 * run + i;
                    fl_is_dropped(&p.dropout, words[r], first_key + s.col_of(c)))
                    drop(r, c);
    }
}

} // namespace fl
