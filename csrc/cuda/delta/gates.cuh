// From g and beta to the factors that the kernels use, and back. One warp takes a chunk of a value head, with
// two tokens in each lane.
#pragma once

#include "cuda/delta/rule.cuh"

namespace fl::delta {

// A smaller g counts as this. Its decay is 4e-18, and the running sums keep the digits of the others.
constexpr float LEAST_G = -40;

// The inclusive scan over the lanes' pairs.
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

// A row past the chunk's end neither decays nor writes.
struct TokenGates {
    fl_gate g, beta;
    bool restarts;

    FL_DEVICE TokenGates(const fl_delta_problem &p, const Chunk &chunk, int head, int row) {
        const int read = min(row, chunk.rows - 1);
        const float given_g = load_any<1>(chunk.of(p.g, head), read, 0)[0];
        const float given_beta = load_any<1>(chunk.of(p.beta, head), read, 0)[0];
        restarts = fl_restarts_at(&p.sequences, chunk.span.batch, chunk.first + read) && row == read;
        g = decay_gate(p, head, given_g), beta = fl_beta_gate(given_beta, p.beta_limit);
        if (row != read) beta = {};
        if (row != read || restarts) g = {};
        if (g.value < LEAST_G) g = {LEAST_G, 0};
    }
};

FL_DEVICE void find_decays(const Job &job, const Chunk &chunk, int head, Decays &decays) {
    const int first = 2 * lane_index();
    float log2_decay[2];
    int start[2];
    UNROLLED (i, 2) {
        const TokenGates token(job.p, chunk, head, first + i);
        decays.beta[first + i] = token.beta.value;
        log2_decay[i] = token.g.value * FL_LOG2E, start[i] = token.restarts ? first + i : -1;
    }
    scan_pairs(log2_decay, Sum{});
    scan_pairs(start, [](int a, int b) { return max(a, b); });
    UNROLLED (i, 2) decays.log2_decay[first + i] = log2_decay[i], decays.start[first + i] = start[i];
}

template <typename T>
FL_DEVICE void store_gates(const Job &job, int64_t record, const Decays &decays, const Norms &norms) {
    ChainGates &chain = job.chain_gates[record];
    UNROLLED (i, 2) {
        const int row = 32 * i + lane_index();
        const float beta = decays.beta[row], kept = decays.kept(row), lasting = decays.lasting(row);
        float factors[] = {norms.q[row], norms.k[row]};
        if constexpr (std::is_same_v<T, half>)
            UNROLLED (which, 2) {
                const float power = __uint_as_float(__float_as_uint(factors[which]) & 0x7f800000);
                chain.powers[which][row] = power, factors[which] = __fdividef(factors[which], power);
            }
        const float m = job.p.scale * factors[0], n = factors[1];
        chain.beta[row] = beta, chain.read[row] = kept * m;
        chain.recall[row] = -kept * n, chain.recall_gradient[row] = -kept * n * beta;
        chain.write[row] = lasting * n * beta, chain.write_gradient[row] = lasting * n;
        if (row == CHUNK - 1) chain.carry = kept;
        if (!job.gradient_gates) continue;
        GradientGates &rest = job.gradient_gates[record];
        rest.decays.beta[row] = beta, rest.decays.log2_decay[row] = decays.log2_decay[row];
        rest.decays.start[row] = decays.start[row], rest.norms.q[row] = norms.q[row],
        rest.norms.k[row] = norms.k[row];
    }
}

// dg_t is the sum over the decays that have a_t as a factor, of each times its gradient. That is a running
// sum of differences, from the last token back. Terms with no decay in them are left out of both sides, so
// that dg keeps its digits where g is far below zero.
FL_DEVICE void store_gate_gradients(const Job &job, const Chunk &chunk, int head) {
    const fl_delta_problem &p = job.p;
    const int64_t record = job.index_of(chunk, head);
    const GateTerms &terms = job.gate_terms[record];
    const int last = CHUNK - 1 - 2 * lane_index();
    float sums[2] = {}; // for dA_log and ddt_bias
    if (chunk.rows > 0) {
        const TokenGates tokens[] = {{p, chunk, head, last}, {p, chunk, head, last - 1}};
        float dg[2], everywhere = lane_index() < GateTerms::WARPS ? terms.spanning[lane_index()] : 0;
        UNROLLED (i, 2) {
            const int row = last - i;
            const float lasting = row < chunk.rows - 1 ? terms.lasting[0][row] + terms.lasting[1][row] : 0;
            dg[i] = terms.ending[0][row] + terms.ending[1][row] - lasting, everywhere += lasting;
            UNROLLED (warp, GateTerms::WARPS) dg[i] -= terms.beginning[warp][row];
        }
        everywhere = reduce_lanes(everywhere, 32, Sum{});
        scan_pairs(dg, Sum{});
        UNROLLED (i, 2) {
            const int row = last - i;
            if (row >= chunk.rows) continue;
            dg[i] += everywhere, sums[0] += dg[i] * tokens[i].g.value, sums[1] += dg[i] * tokens[i].g.slope;
            store_any(chunk.of(p.dg, head), row, 0, Vec<1>{dg[i] * tokens[i].g.slope});
            store_any(chunk.of(p.dbeta, head), row, 0, Vec<1>{terms.dbeta[row] * tokens[i].beta.slope});
        }
    }
    UNROLLED (i, 2) {
        const float sum = reduce_lanes(sums[i], 32, Sum{});
        if (lane_index() == 0) job.gate_sums[i][record] = sum;
    }
}

} // namespace fl::delta
