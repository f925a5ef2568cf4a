// The gradients of q, k, v, g and beta, from what the chains have left. With the names of rule.cuh:
//
//     N = (dO U^T * decay) beta                  M = -beta (Z U^T * decay) beta, below the diagonal
//     dQ = kept dO S^T + N K                     dbeta = the diagonal of Z U^T
//     dK = N^T Q + (M + M^T) K + lasting beta U dS'^T - kept beta Z S^T
//
// dg_t is the sum over the decays that have a_t as a factor, of each times its gradient. That is a running
// sum of differences. Terms with no decay in them are left out of both sides, so that dg keeps its digits
// where g is far below zero.
//
// A block takes one chunk of one key head. A step of its ring is one slice of one value head. Each warpgroup
// has 64 columns of dQ and of dK; besides, the first makes N, and the second M.
#pragma once

#include "cuda/delta/engine.cuh"

namespace fl::delta::gradients {

constexpr int WARPS = THREADS / 32;
static_assert(KEY_PANELS == THREADS / WARPGROUP, "a warpgroup takes one panel of key channels");

struct alignas(1024) Stage {
    Panel dout, z, u; // at a value head's end, N and M take the places of the first two
    Panel state[KEY_PANELS], dstate[KEY_PANELS];
    GradientGates gates;
};

// Terms of dg, from each warpgroup or warp: of the decays that end at a token, that begin after one, that
// last from one to the chunk's end, and that span the chunk.
struct GateTerms {
    float ending[2][CHUNK], beginning[WARPS][CHUNK], lasting[2][CHUNK], spanning[WARPS];
    float dbeta[CHUNK];
};

struct Shared {
    Panel q[KEY_PANELS], k[KEY_PANELS]; // after the l2 norm, but without the scale
    Chunk chunk;                        // the block's. There is no room for these in registers.
    int key_head;
    Norms norms;
    GateTerms terms;
    float radial[2][KEY_PANELS][CHUNK]; // each token's <q, dq>, and its <k, dk>
    Stage ring[MAX_STAGES];
};

// Calls visit(row, col) on this thread's packs of a matrix that is PANELS wide.
template <int PANELS, typename Visit>
FL_DEVICE void for_each_pack(Visit visit) {
    constexpr int ACROSS = PANELS * 64 / WIDE;
    const unsigned thread = fresh_thread_index();
    UNROLLED (i, CHUNK * ACROSS / THREADS)
        visit(thread / ACROSS + i * THREADS / ACROSS, thread % ACROSS * WIDE);
}

template <typename T>
FL_DEVICE Pack<T, WIDE> &pack_in(Panel *panels, int row, int col) {
    return *static_cast<Pack<T, WIDE> *>(panels[col / 64].pointer_to(row, col % 64));
}

template <typename T>
FL_DEVICE Pack<T, WIDE> times(Pack<T, WIDE> x, float factor) {
    Vec<WIDE> values = unpack(x);
    UNROLLED (i, WIDE) values[i] *= factor;
    return pack<T>(values);
}

// Of one of the warp's rows, within the thread.
template <typename T>
FL_DEVICE float row_dot(Rounded<64> &a, const Square &b, int r) {
    float sum = 0;
    UNROLLED (j, 8) {
        const float2 pair = unpack_pair<T>(a.pair(r, j));
        sum += pair.x * b(r, 2 * j) + pair.y * b(r, 2 * j + 1);
    }
    return sum;
}

FL_DEVICE float sum_along_row(float x) { return reduce_lanes(x, 4, Sum{}); }

// Adds up the eight lanes that share columns. Each round, a lane gives half of its sums to its partner.
FL_DEVICE void store_column_sums(float (&sums)[Square::OWN_COLS], float *to) {
    UNROLLED (round, 3) {
        const int bit = 16 >> round, half = 8 >> round;
        const bool is_upper = lane_index() & bit;
        UNROLLED (c, 8)
            if (c < half)
                sums[c] = (is_upper ? sums[c + half] : sums[c]) +
                          __shfl_xor_sync(ALL_LANES, is_upper ? sums[c] : sums[c + half], bit);
    }
    reinterpret_cast<float2 *>(to)[lane_index()] = {sums[0], sums[1]};
}

// By the first warp, whose lanes take the tokens from the last to the first.
FL_DEVICE void store_gate_gradients(const Job &job, const Chunk &chunk, int head, const GradientGates &gates,
                                    const GateTerms &terms) {
    const auto row_of = [](int i) { return CHUNK - 1 - 2 * (int)fresh_thread_index() - i; };
    float dg[2], everywhere = lane_index() < WARPS ? gates.kept[CHUNK - 1] * terms.spanning[lane_index()] : 0;
    UNROLLED (i, 2) {
        const int row = row_of(i);
        const float lasting = row < chunk.rows - 1 ? terms.lasting[0][row] + terms.lasting[1][row] : 0;
        dg[i] = terms.ending[0][row] + terms.ending[1][row] - lasting, everywhere += lasting;
        UNROLLED (warp, WARPS) dg[i] -= terms.beginning[warp][row];
    }
    everywhere = reduce_lanes(everywhere, 32, Sum{});
    scan_pairs(dg, Sum{});

    float da_log = 0, ddt_bias = 0;
    UNROLLED (i, 2) {
        const int row = row_of(i);
        if (row >= chunk.rows) continue;
        dg[i] += everywhere, da_log += dg[i] * gates.g[row], ddt_bias += dg[i] * gates.g_slope[row];
        store_any(chunk.of(job.p.dg, head), row, 0, Vec<1>{dg[i] * gates.g_slope[row]});
        store_any(chunk.of(job.p.dbeta, head), row, 0, Vec<1>{terms.dbeta[row] * gates.beta_slope[row]});
    }
    const float sums[] = {reduce_lanes(da_log, 32, Sum{}), reduce_lanes(ddt_bias, 32, Sum{})};
    UNROLLED (i, 2)
        if (lane_index() == 0) job.gate_sums[i][job.index_of(chunk, head)] = sums[i];
}

// A value head's sums over its slices.
struct Products {
    Square dout_state, z_state, u_dstate; // the warpgroup's key channels
    Square triangle;                      // dO U^T or Z U^T
    float state_dstate;                   // this thread's share of <S, dS'>
};

template <typename T, typename Engine>
FL_DEVICE void add_slice(Products &sums, Stage &stage, fl_rows dv, int rows, int cols) {
    const int own = warpgroup_index();
    Engine::template start<T, SLICE>(sums.dout_state, rows_of(&stage.dout), columns_of(&stage.state[own]),
                                     true);
    Engine::template start<T, SLICE>(sums.z_state, rows_of(&stage.z), columns_of(&stage.state[own]), true);
    Engine::template start<T, SLICE>(sums.u_dstate, rows_of(&stage.u), columns_of(&stage.dstate[own]), true);
    Engine::template start<T, SLICE>(sums.triangle, rows_of(own ? &stage.z : &stage.dout), rows_of(&stage.u),
                                     true);
    for_each_pack<1>([&](int row, int col) {
        const Pack<T, WIDE> scaled = times(pack_in<T>(&stage.z, row, col), stage.gates.decays.beta[row]);
        if (row < rows && col < cols) pack_at<T, WIDE>(dv, row, col) = scaled;
    });
    for_each_pack<KEY_PANELS>([&](int row, int col) {
        const Vec<WIDE> a = unpack(pack_in<T>(stage.state, row, col)),
                        b = unpack(pack_in<T>(stage.dstate, row, col));
        UNROLLED (i, WIDE) sums.state_dstate += a[i] * b[i];
    });
    Engine::template wait<0>(sums.dout_state, sums.z_state, sums.u_dstate, sums.triangle);
}

// Adds what q and k get through the states. Returns each row's term of dg for its `kept`.
template <typename T>
FL_DEVICE Vec<2> through_states(const Products &sums, Square &dq, Square &dk, float scale,
                                const GradientGates &gates, Shared &shared) {
    const int own = warpgroup_index();
    Vec<2> ending;
    Rounded<64> x = own_part(rows_of(&shared.q[own]));
    UNROLLED (r, 2) {
        const float read = scale * gates.kept[first_row() + Square::row_of(r)];
        ending[r] = read * row_dot<T>(x, sums.dout_state, r);
        UNROLLED (c, Square::OWN_COLS) dq(r, c) += read * sums.dout_state(r, c);
    }
    x = own_part(rows_of(&shared.k[own]));
    UNROLLED (r, 2) {
        const int row = first_row() + Square::row_of(r);
        const float recall = -gates.kept[row] * gates.decays.beta[row];
        const float write = gates.lasting[row] * gates.decays.beta[row];
        ending[r] += recall * row_dot<T>(x, sums.z_state, r);
        const float lasting = sum_along_row(write * row_dot<T>(x, sums.u_dstate, r));
        if (lane_index() % 4 == 0) shared.terms.lasting[own][row] = lasting;
        UNROLLED (c, Square::OWN_COLS) dk(r, c) += recall * sums.z_state(r, c) + write * sums.u_dstate(r, c);
    }
    const float spanning = reduce_lanes(sums.state_dstate, 32, Sum{});
    if (lane_index() == 0) shared.terms.spanning[threadIdx.x / 32] = spanning;
    return ending;
}

// Turns the triangle into N times the scale, or into M, and leaves the rest of dg's terms. `gram` is Q K^T or
// K K^T.
FL_DEVICE void decay_triangle(Square &triangle, const Square &gram, Vec<2> ending, float scale,
                              const Decays &decays, GateTerms &terms) {
    const int own = warpgroup_index();
    const int rows[] = {first_row() + Square::row_of(0), first_row() + Square::row_of(1)};
    float beginning[Square::OWN_COLS] = {}, diagonal[2] = {};
    UNROLLED (r, 2) {
        const DecayRow decay(decays, rows[r]);
        const float factor = own ? -decays.beta[rows[r]] : scale;
        UNROLLED (c, Square::OWN_COLS) {
            const int offset = DecayRow::offset_of(c);
            const bool is_diagonal = c / 2 % 2 == r && decay.is_diagonal(offset);
            const float given = triangle(r, c) * factor * (decays.beta + Square::col_of(0))[offset],
                        decayed = given * decay.below(offset);
            ending[r] += decayed * gram(r, c), beginning[c] += decayed * gram(r, c);
            if (is_diagonal) diagonal[r] = triangle(r, c);
            triangle(r, c) = is_diagonal && !own ? given : decayed;
        }
    }
    UNROLLED (r, 2) {
        const float sum = sum_along_row(ending[r]);
        if (lane_index() % 4 != rows[r] % 8 / 2) continue; // the lane that has the diagonal
        terms.ending[own][rows[r]] = sum;
        if (own) terms.dbeta[rows[r]] = diagonal[r];
    }
    store_column_sums(beginning, terms.beginning[threadIdx.x / 32]);
}

// Takes the gradients of q and k back through the l2 norm, and stores them.
template <typename T>
FL_DEVICE void store_key_gradients(Square (&gradients)[2], const Job &job, const Chunk &chunk, int key_head,
                                   Shared &shared) {
    const fl_delta_problem &p = job.p;
    const int own = warpgroup_index();
    Rounded<64> normed[] = {own_part(rows_of(&shared.q[own])), own_part(rows_of(&shared.k[own]))};
    UNROLLED (i, 2)
        UNROLLED (r, 2) {
            const float radial = sum_along_row(row_dot<T>(normed[i], gradients[i], r));
            const int row = first_row() + Square::row_of(r);
            if (lane_index() % 4 == 0) shared.radial[i][own][row] = radial;
        }
    __syncthreads();
    UNROLLED (i, 2) {
        UNROLLED (r, 2) {
            const int row = first_row() + Square::row_of(r);
            const float radial = p.l2_norm ? shared.radial[i][0][row] + shared.radial[i][1][row] : 0;
            UNROLLED (j, 8) {
                const float2 x = unpack_pair<T>(normed[i].pair(r, j));
                gradients[i](r, 2 * j) -= radial * x.x, gradients[i](r, 2 * j + 1) -= radial * x.y;
            }
            gradients[i].scale_row(r, (i ? shared.norms.k : shared.norms.q)[row]);
        }
        store_rows<T>(gradients[i], chunk.of<T>(i ? p.dk : p.dq, key_head), first_row(), 64 * own, chunk.rows,
                      p.key_dim);
    }
}

template <typename T, typename Engine>
__global__ void __launch_bounds__(THREADS, 1)
    gradients_kernel(const __grid_constant__ Job job, const int stages) {
    const fl_delta_problem &p = job.p;
    Shared &shared = dynamic_shared<Shared>();
    if (threadIdx.x == 0)
        shared.chunk = chunk_in(p.sequences, blockIdx.x / p.key_heads),
        shared.key_head = blockIdx.x % p.key_heads;
    __syncthreads();
    const Chunk &chunk = shared.chunk;
    const int &key_head = shared.key_head, first_head = uniform(key_head * p.group), own = warpgroup_index();
    if (chunk.rows == 0) {
        for (int head = first_head + threadIdx.x; head < first_head + p.group; head += THREADS)
            UNROLLED (i, 2) job.gate_sums[i][job.index_of(chunk, head)] = 0;
        return;
    }
    fetch<THREADS, KEY_PANELS>(shared.q, chunk.of<T>(p.q, key_head), chunk.rows, p.key_dim);
    fetch<THREADS, KEY_PANELS>(shared.k, chunk.of<T>(p.k, key_head), chunk.rows, p.key_dim);
    fetch_record<THREADS>(shared.norms, job.norms[blockIdx.x]);
    Ring ring(Engine{}, shared.ring, stages, p.group * job.slices, true, [&](Stage &stage, int step) {
        const int head = first_head + step / job.slices, slice = step % job.slices, col = slice * SLICE;
        fetch<THREADS, 1>(&stage.dout, chunk.of<T>(p.dout, head, col), chunk.rows, p.value_dim - col);
        fetch<THREADS, 1>(&stage.z, chunk.of<T>(p.dv, head, col), chunk.rows, p.value_dim - col);
        fetch<THREADS, 1>(&stage.u, chunk.of<T>(job.written, head, col), chunk.rows, p.value_dim - col);
        fetch<THREADS, KEY_PANELS>(stage.state, job.state(false, chunk, head, slice), SLICE, KEYS);
        fetch<THREADS, KEY_PANELS>(stage.dstate, job.state(true, chunk, head, slice), SLICE, KEYS);
        fetch_record<THREADS>(stage.gates, job.gradient_gates[job.index_of(chunk, head)]);
    });

    Square gradients[2] = {}, &dq = gradients[0], &dk = gradients[1];
    for (int head = first_head; head < first_head + p.group; head++) {
        Products sums{};
        Stage *stage = nullptr;
        for (int slice = 0; slice < job.slices; slice++) {
            stage = &ring.next();
            add_slice<T, Engine>(sums, *stage, chunk.of<T>(p.dv, head, slice * SLICE), chunk.rows,
                                 p.value_dim - slice * SLICE);
        }
        if (head == first_head && p.l2_norm) {
            for_each_pack<KEY_PANELS>([&](int row, int col) {
                Pack<T, WIDE> &q = pack_in<T>(shared.q, row, col), &k = pack_in<T>(shared.k, row, col);
                q = times(q, shared.norms.q[row]), k = times(k, shared.norms.k[row]);
            });
            Engine::publish();
        }
        __syncthreads(); // after which the stage's panels are free

        const Vec<2> ending = through_states<T>(sums, dq, dk, p.scale, stage->gates, shared);
        Square &gram = sums.dout_state; // wgmma would set other registers aside for good
        Engine::template start<T, KEYS>(gram, rows_of(own ? shared.k : shared.q), rows_of(shared.k), false);
        Engine::template wait<0>(gram);
        decay_triangle(sums.triangle, gram, ending, p.scale, stage->gates.decays, shared.terms);
        Panel *n = &stage->dout, *m = &stage->z;
        sums.triangle.store<T>(own ? *m : *n, first_row(), 0);
        Engine::publish(), __syncthreads();

        Engine::template start<T, CHUNK>(dq, rows_of(n), columns_of(&shared.k[own]), true);
        Engine::template start<T, CHUNK>(dk, columns_of(n), columns_of(&shared.q[own]), true);
        Engine::template start<T, CHUNK>(dk, rows_of(m), columns_of(&shared.k[own]), true);
        Engine::template start<T, CHUNK>(dk, columns_of(m), columns_of(&shared.k[own]), true);
        if (warp_index() == 0) store_gate_gradients(job, chunk, head, stage->gates, shared.terms);
        Engine::template wait<0>(dq, dk);
    }
    store_key_gradients<T>(gradients, job, chunk, key_head, shared);
}

template <typename T, typename Engine>
fl_status run(const fl_call *call, const Job &job) {
    int stages;
    const Grid grid = ring_grid<Shared>(call, slot_count(job.p.sequences) * job.p.key_heads, stages);
    return launch(call, gradients_kernel<T, Engine>, grid, job, stages);
}

} // namespace fl::delta::gradients
