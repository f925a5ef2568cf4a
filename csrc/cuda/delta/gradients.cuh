// The gradients of q, k, v, g and beta, from what the chains have left. With the names of rule.cuh:
//
//     N = (dO U^T * decay) beta                  M = -beta (Z U^T * decay) beta, below the diagonal
//     dQ = kept dO S^T + N K                     dbeta = the diagonal of Z U^T
//     dK = N^T Q + (M + M^T) K + lasting beta U dS'^T - kept beta Z S^T
//
// A block takes one chunk of one key head. A step of its ring is one slice of one value head. Each warpgroup
// has 64 columns of dQ and of dK; besides, the first makes N, and the second M.
//
// The states come with their key channels interleaved. So q and k are put in that order too, and storing dQ
// and dK undoes it.
#pragma once

#include "cuda/delta/engine.cuh"

namespace fl::delta::gradients {

static_assert(THREADS == 32 * GateTerms::WARPS, "each warp has its terms");
static_assert(KEY_PANELS == THREADS / WARPGROUP, "a warpgroup takes one panel of key channels");

struct alignas(1024) Stage {
    Panel dout, z, u; // at a value head's end, N and M take the places of the first two
    Panel state[KEY_PANELS], dstate[KEY_PANELS];
    GradientGates gates;
};

struct Shared {
    Panel q[KEY_PANELS], k[KEY_PANELS]; // after the l2 norm, but without the scale
    Chunk chunk;                        // the block's. There is no room for these in registers.
    int key_head;
    float radial[2][KEY_PANELS][CHUNK]; // each token's <q, dq>, and its <k, dk>
    Stage ring[MAX_STAGES];
};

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
    const Copier<THREADS> copier;
    UNROLLED (i, copier.PACKS) {
        const int row = copier.row(i);
        const Pack<T, WIDE> scaled = times(copier.pack<T>(stage.z, i), stage.gates.decays.beta[row]);
        store_if(address_of(dv, row, copier.col), scaled.words, row < rows && copier.col < cols);
    }
    Block rows_by_rows{}; // whose trace is this warp's share
    multiply_add<T, 64>(rows_by_rows, operand<LEFT, ALONG_ROWS>(stage.state[own], first_row()),
                        operand<RIGHT, ALONG_ROWS>(stage.dstate[own], first_row()));
    if (has_diagonal()) sums.state_dstate += on_diagonal(rows_by_rows, 0) + on_diagonal(rows_by_rows, 1);
    Engine::template wait<0>(sums.dout_state, sums.z_state, sums.u_dstate, sums.triangle);
}

// Adds what q and k get through the states. Returns each row's term of dg for its `kept`.
template <typename T>
FL_DEVICE Vec<2> through_states(const Products &sums, Square &dq, Square &dk, float scale,
                                const Decays &decays, const Shared &shared, GateTerms &terms) {
    const int own = warpgroup_index();
    Vec<2> ending;
    Rounded<64> x = own_part(rows_of(&shared.q[own]));
    UNROLLED (r, 2) {
        const float read = scale * decays.kept(first_row() + Square::row_of(r));
        ending[r] = read * row_dot<T>(x, sums.dout_state, r);
        UNROLLED (c, Square::OWN_COLS) dq(r, c) += read * sums.dout_state(r, c);
    }
    x = own_part(rows_of(&shared.k[own]));
    UNROLLED (r, 2) {
        const int row = first_row() + Square::row_of(r);
        const float recall = -decays.kept(row) * decays.beta[row];
        const float write = decays.lasting(row) * decays.beta[row];
        ending[r] += recall * row_dot<T>(x, sums.z_state, r);
        const float lasting = sum_along_row(write * row_dot<T>(x, sums.u_dstate, r));
        if (lane_index() % 4 == 0) terms.lasting[own][row] = lasting;
        UNROLLED (c, Square::OWN_COLS) dk(r, c) += recall * sums.z_state(r, c) + write * sums.u_dstate(r, c);
    }
    const float spanning = decays.kept(CHUNK - 1) * reduce_lanes(sums.state_dstate, 32, Sum{});
    if (lane_index() == 0) terms.spanning[threadIdx.x / 32] = spanning;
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

// Applies any l2 norm, and interleaves the channels.
template <typename T>
FL_DEVICE void arrange(Panel (&panels)[KEY_PANELS], const float *factors, bool l2_norm) {
    const Copier<THREADS> copier;
    UNROLLED (i, copier.PACKS)
        UNROLLED (j, KEY_PANELS) {
            Pack<T, WIDE> x = copier.pack<T>(panels[j], i);
            if (l2_norm) x = times(x, factors[copier.row(i)]);
            trade_words(x.words, lane_index());
            copier.pack<T>(panels[j], i) = x;
        }
}

// Takes the gradients of q and k back through the l2 norm, and stores them.
template <typename T>
FL_DEVICE void store_key_gradients(Square (&gradients)[2], const Job &job, const Norms &norms,
                                   Shared &shared) {
    const fl_delta_problem &p = job.p;
    const int own = warpgroup_index();
    if (p.l2_norm) {
        Rounded<64> normed[] = {own_part(rows_of(&shared.q[own])), own_part(rows_of(&shared.k[own]))};
        const int rows[] = {first_row() + Square::row_of(0), first_row() + Square::row_of(1)};
        UNROLLED (i, 2)
            UNROLLED (r, 2) {
                const float radial = sum_along_row(row_dot<T>(normed[i], gradients[i], r));
                if (lane_index() % 4 == 0) shared.radial[i][own][rows[r]] = radial;
            }
        __syncthreads();
        UNROLLED (i, 2)
            UNROLLED (r, 2) {
                const float radial = shared.radial[i][0][rows[r]] + shared.radial[i][1][rows[r]];
                UNROLLED (j, 8) {
                    const float2 x = unpack_pair<T>(normed[i].pair(r, j));
                    gradients[i](r, 2 * j) -= radial * x.x, gradients[i](r, 2 * j + 1) -= radial * x.y;
                }
                gradients[i].scale_row(r, (i ? norms.k : norms.q)[rows[r]]);
            }
    }
    UNROLLED (i, 2) {
        Rounded<64> rounded;
        rounded.assign<T>(gradients[i]);
        store_interleaved(rounded, part_of(i ? p.dk : p.dq, shared.chunk, shared.key_head, 64 * own),
                          Within{shared.chunk.rows, p.key_dim - 64 * own});
    }
}

template <typename T, typename Engine>
__global__ void __launch_bounds__(THREADS, 1)
    gradients_kernel(const __grid_constant__ Job job, const int stages) {
    const fl_delta_problem &p = job.p;
    Shared &shared = shared_memory<Shared>();
    if (threadIdx.x == 0)
        shared.chunk = chunk_in(p.sequences, blockIdx.x / p.key_heads),
        shared.key_head = blockIdx.x % p.key_heads;
    __syncthreads();
    const Chunk &chunk = shared.chunk;
    const int &key_head = shared.key_head, first_head = uniform(key_head * p.group), own = warpgroup_index();
    if (chunk.rows == 0) return;
    const Copier<THREADS> copier;
    copier.fetch<KEY_PANELS>(shared.q, part_of(p.q, chunk, key_head), Within{chunk.rows, p.key_dim});
    copier.fetch<KEY_PANELS>(shared.k, part_of(p.k, chunk, key_head), Within{chunk.rows, p.key_dim});
    Ring ring(Engine{}, shared.ring, stages, true,
              [&, head = first_head, slice = 0](Stage &stage, int) mutable {
                  if (head == first_head + p.group) return;
                  const Copier<THREADS> copier;
                  const int col = slice * SLICE;
                  const Within values = {chunk.rows, p.value_dim - col};
                  copier.fetch<KEY_PANELS>(stage.state, job.state(false, chunk, head, slice), Everything{});
                  copier.fetch<KEY_PANELS>(stage.dstate, job.state(true, chunk, head, slice), Everything{});
                  copier.fetch(&stage.dout, part_of(p.dout, chunk, head, col), values);
                  copier.fetch(&stage.z, part_of(p.dv, chunk, head, col), values);
                  copier.fetch(&stage.u, part_of(job.written, chunk, head, col), values);
                  copier.fetch(stage.gates, job.gradient_gates[job.index_of(chunk, head)]);
                  if (++slice == job.slices) slice = 0, head++;
              });

    Stage *stage = nullptr;
    Square gradients[2] = {}, &dq = gradients[0], &dk = gradients[1];
    for (int head = first_head; head < first_head + p.group; head++) {
        Products sums{};
        for (int slice = 0; slice < job.slices; slice++) {
            stage = &ring.next();
            add_slice<T, Engine>(sums, *stage, part_of(p.dv, chunk, head, slice * SLICE), chunk.rows,
                                 p.value_dim - slice * SLICE);
        }
        if (head == first_head) {
            arrange<T>(shared.q, stage->gates.norms.q, p.l2_norm),
                arrange<T>(shared.k, stage->gates.norms.k, p.l2_norm);
            Engine::publish();
        }
        __syncthreads(); // after which the stage's panels are free

        GateTerms &terms = job.gate_terms[job.index_of(chunk, head)];
        const Vec<2> ending = through_states<T>(sums, dq, dk, p.scale, stage->gates.decays, shared, terms);
        Square &gram = sums.dout_state; // wgmma would set other registers aside for good
        Engine::template start<T, KEYS>(gram, rows_of(own ? shared.k : shared.q), rows_of(shared.k), false);
        Engine::template wait<0>(gram);
        decay_triangle(sums.triangle, gram, ending, p.scale, stage->gates.decays, terms);
        Panel *n = &stage->dout, *m = &stage->z;
        sums.triangle.store<T>(own ? *m : *n, first_row(), 0);
        Engine::publish(), __syncthreads();

        Engine::template start<T, CHUNK>(dq, rows_of(n), columns_of(&shared.k[own]), true);
        Engine::template start<T, CHUNK>(dk, columns_of(n), columns_of(&shared.q[own]), true);
        Engine::template start<T, CHUNK>(dk, rows_of(m), columns_of(&shared.k[own]), true);
        Engine::template start<T, CHUNK>(dk, columns_of(m), columns_of(&shared.k[own]), true);
        Engine::template wait<0>(dq, dk);
    }
    store_key_gradients<T>(gradients, job, stage->gates.norms, shared);
}

template <typename T, typename Engine>
fl_status run(const fl_call *call, const Job &job) {
    int stages;
    const Grid grid = ring_grid<Shared>(call, slot_count(job.p.sequences) * job.p.key_heads, stages);
    return launch(call, gradients_kernel<T, Engine>, grid, job, stages);
}

} // namespace fl::delta::gradients
