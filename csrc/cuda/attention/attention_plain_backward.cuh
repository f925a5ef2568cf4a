// The backward pass for one row at a time; see attention_plain.cuh.
//
// It also serves the queries whose scores are so large that a float32 logsumexp cannot give their weights.
// Their notes say NaN, so the tiled kernels spoil every gradient that they bear on, and it is recomputed
// here.
#pragma once

#include "cuda/attention/attention_plain.cuh"
#include "cuda/attention/attention_workspace.cuh"

namespace fl {

// Up to here, rounding moves a weight by less than bfloat16's epsilon. Scores in float16 end here too.
constexpr float MAX_FINE_LSE = 0x1p16f;

enum Gradient { DQ, DK, DV };

template <typename T, int DIM>
struct PlainBackward : Plain<T, DIM> {
    using Base = Plain<T, DIM>;
    using Base::batch, Base::p, Base::read, Base::dot, Base::team, Base::key_cols, Base::value_cols;
    using Base::OWN, Base::TEAMS, typename Base::Row;

    const Workspace &w;

    // D is the mean of dP, so the two cancel exactly when one key has all the weight.
    FL_DEVICE Statistics measure(int head, int query) const {
        const auto term = [&](int of_head, Row v, float gain) {
            return Vec<1>{__fmul_rn(dot(read(p.dout, value_cols(), of_head, query), v), gain)};
        };
        Normaliser normaliser;
        Vec<1> delta;
        if (!this->average(head, query, value_cols(), normaliser, delta, term)) return {NAN, NAN, NAN};
        return {normaliser.reference, __fdividef(1, normaliser.sum), delta[0]};
    }

    // Adds each team's pair to its sum, if the query sees the key.
    FL_DEVICE void add_pair(Gradient gradient, int head, int query, int key, Vec<OWN> &sum) const {
        const int flat_head = batch * p.heads + head, kv_head = this->kv_head_of(head);
        const bool seen =
            contains(w.notes_of(flat_head, query).keys[query % STRIP], key) && !is_hidden(p.mask, batch, key);
        const auto q = read(p.q, key_cols(), head, query, seen),
                   dout = read(p.dout, value_cols(), head, query, seen);
        const auto k = read(p.k, key_cols(), kv_head, key, seen),
                   v = read(p.v, value_cols(), kv_head, key, seen);
        const Statistics row = w.statistics_of(flat_head, query);

        const float capped = this->capped(dot(q, k)), gain = this->gain(head, query, key);
        const float weight = fast_exp2(this->score(capped) - row.reference) * row.share;
        const float slope = this->scale.capped() ? 1 - capped * capped : 1;
        const float ds = weight * slope * (__fmul_rn(dot(dout, v), gain) - row.delta);
        const float factor = !seen ? 0 : gradient == DV ? weight * gain : ds;
        Row other;
        UNROLLED (i, OWN / 2)
            other.words[i] = gradient == DQ ? k.words[i] : gradient == DK ? q.words[i] : dout.words[i];
        UNROLLED (i, OWN) sum[i] += factor * unpack(other)[i];
    }

    // A row of a gradient, as GradientSums would hold it: dQ lacks the scale. False if it is not finite.
    FL_DEVICE bool recompute(Gradient gradient, int head, int row, Vec<OWN> &sum) const {
        sum = {};
        if (gradient == DQ) {
            const fl_interval keys = w.notes_of(batch * p.heads + head, row).keys[row % STRIP];
#pragma unroll 1
            for (int key = keys.first; key < keys.end; key += TEAMS) {
                add_pair(DQ, head, row, key + team(), sum);
                if (!Base::is_finite(sum)) return false;
            }
        } else {
            const int group = p.heads / p.kv_heads;
#pragma unroll 1
            for (int strip = 0; strip < w.strips; strip++) {
                if (!contains(w.spans[batch * w.strips + strip].keys, row)) continue;
#pragma unroll 1
                for (int i = team(); i < group * STRIP; i += TEAMS) {
                    add_pair(gradient, head * group + i / STRIP, strip * STRIP + i % STRIP, row, sum);
                    if (!Base::is_finite(sum)) return false;
                }
            }
        }
        UNROLLED (i, OWN) sum[i] = Base::across_teams(sum[i], Sum{}) * (gradient == DK ? p.scale : 1);
        return true;
    }

    // Recomputes a row of sums if it is not finite. `flat_head` is `head`, counted over the batch.
    FL_DEVICE void mend_sums(Gradient gradient, const GradientSums &sums, int flat_head, int head,
                             int row) const {
        const auto at = [&](int i) -> float & {
            return sums.at<DIM>(flat_head, row, Base::col() + i / 8 * 8, i % 8);
        };
        const bool inside = Base::col() < DIM;
        Vec<OWN> x;
        UNROLLED (i, OWN) x[i] = inside ? at(i) : 0;
        if (Base::is_finite(x) || !recompute(gradient, head, row, x) || team() > 0 || !inside) return;
        UNROLLED (i, OWN) at(i) = x[i];
    }

    // The same for a row of dK or dV that has been rounded.
    FL_DEVICE void mend_rounded(Gradient gradient, int kv_head, int key) const {
        const fl_heads &out = gradient == DK ? p.dk : p.dv;
        const fl_interval cols = gradient == DK ? key_cols() : value_cols();
        Vec<OWN> x = unpack(read(out, cols, kv_head, key));
        if (Base::is_finite(x) || !recompute(gradient, kv_head, key, x)) return;
        CastingStore<FL_E5M2> store(gradient == DK ? p.qk_cast : p.cast);
        this->write(out, cols, kv_head, key, x, store);
        if (DIM != 64 || gradient != DK || !w.jobs_rotate) return;
        __syncwarp(); // a lane to each pair of channels, which takes few registers
        Pack<T, 1> *const row = &pack_at<T, 1>(fl_head_rows(out, batch, kv_head), key, lane_index());
        Pack<T, 1> pair[] = {row[0], row[32]};
        w.template rotate<T>(pair, batch, key, lane_index());
        store(row[0], pair[0]), store(row[32], pair[1]);
    }
};

} // namespace fl
