// Carries the state S through a sequence's chunks, or its gradient back through them. rule.cuh has the
// formulas.
//
// Everything is transposed, so that value channels are rows. A warpgroup then holds a slice of S^T in its
// accumulators, each result is the left side of the next GEMM, and the chain never leaves the registers. One
// warpgroup only fetches, unless there are more slices than SMs: then each takes a slice, and half of the
// copies.
//
// If there are far fewer, each sequence is cut into pieces. A piece turns S^T into S^T transition + offset.
// So a first launch *summarises* the pieces side by side: it finds the offset by starting from zero, and the
// transition as two more slices that start as the identity and have no values. The second launch joins the
// summaries before its own piece, and so starts from the right state.
#pragma once

#include "cuda/delta/engine.cuh"

namespace fl::delta::chain {

constexpr int IDENTITY_SLICES = KEYS / SLICE;

enum Mode {
    OUTPUTS,  // writes O
    STATES,   // writes S and U
    REVERSED, // writes dS' and Z
};

using State = Accumulator<16, KEYS>;

struct alignas(1024) Stage {
    Panel k[KEY_PANELS], q[KEY_PANELS], solver[2], scores;
    Panel values[2]; // a slice of V or dO for each warpgroup, which then passes its result out through it
    ChainGates gates;
};

struct Shared {
    Stage ring[MAX_STAGES];
};

struct Launch {
    int directions; // with two, half of the blocks go in reverse
    bool summarises;
    int width = 1; // the slices that a block takes
    int stages = 0;
};

FL_INLINE int slice_groups(const Job &job, Launch launch) {
    return (job.slices + (launch.summarises && job.pieces > 2 ? IDENTITY_SLICES : 0) + launch.width - 1) /
           launch.width;
}

// The last piece has no successor to need its summary.
FL_INLINE int pieces_run(const Job &job, Launch launch) { return job.pieces - launch.summarises; }

// A block's share. Neighbours read the same keys at about the same time.
struct Task {
    int first_slice, head, piece;
    bool reversed;
    Chunk first; // in the order of the steps
    int steps;

    FL_DEVICE Task(const Job &job, Launch launch) {
        unsigned index = blockIdx.x;
        const auto take = [&](unsigned count) {
            const unsigned digit = index % count;
            return index /= count, (int)digit;
        };
        first_slice = take(slice_groups(job, launch)) * launch.width, head = take(job.heads);
        reversed = take(launch.directions), piece = take(pieces_run(job, launch));
        first = first_chunk(job.p.sequences, index);
        const int chunks = chunks_in(first.span.end - first.span.first);
        const int each = (chunks + job.pieces - 1) / job.pieces, skipped = min(piece * each, chunks);
        steps = min(each, chunks - skipped), first = first.plus(reversed ? chunks - 1 - skipped : skipped);
    }

    FL_DEVICE int64_t summary_index(const Job &job, int of_piece) const {
        const int64_t row = (int64_t)reversed * job.p.sequences.count + first.sequence;
        return (row * (job.pieces - 1) + of_piece) * job.heads + head;
    }

    // Transposed, as a tensor's states are.
    FL_DEVICE fl_rows offset(const Job &job, int of_piece) const {
        const int cols = job.slices * SLICE;
        return {job.offsets + summary_index(job, of_piece) * KEYS * cols, cols, FL_FLOAT32};
    }

    FL_DEVICE fl_rows transition(const Job &job, int of_piece, int part) const {
        return {job.transitions + (2 * summary_index(job, of_piece) + part) * KEYS * KEYS, KEYS,
                job.p.q.dtype};
    }

    FL_DEVICE fl_rows own_state(const Job &job, fl_rows all) const {
        return fl_rows_from(all, ((int64_t)first.sequence * job.heads + head) * job.p.key_dim, 0);
    }
};

// ---- One chunk ----

// A gate at this thread's columns. Each is read before the wait that precedes its use, which hides the
// latency.
struct Factors {
    float of[Square::OWN_COLS];

    FL_DEVICE explicit Factors(const float (&gate)[CHUNK]) {
        UNROLLED (j, 8) {
            const float2 pair = *reinterpret_cast<const float2 *>(gate + Square::col_of(2 * j));
            of[2 * j] = pair.x, of[2 * j + 1] = pair.y;
        }
    }

    template <typename T>
    FL_DEVICE Rounded<CHUNK> times(const Square &x) const {
        Rounded<CHUNK> y;
        UNROLLED (j, 8)
            UNROLLED (r, 2)
                y.pair(r, j) = pack_pair<T>(x(r, 2 * j) * of[2 * j], x(r, 2 * j + 1) * of[2 * j + 1]);
        return y;
    }

    template <typename Addend>
    FL_DEVICE void scale_and_add(Square &x, const Addend &addend) const {
        UNROLLED (c, Square::OWN_COLS)
            UNROLLED (r, 2) x(r, c) = x(r, c) * of[c] + addend(r, c);
    }
};

template <typename T>
FL_DEVICE Square widened(Rounded<CHUNK> &x) {
    Square y;
    UNROLLED (r, 2)
        UNROLLED (j, 8) {
            const float2 pair = unpack_pair<T>(x.pair(r, j));
            y(r, 2 * j) = pair.x, y(r, 2 * j + 1) = pair.y;
        }
    return y;
}

FL_DEVICE void rescale(Panel (&panels)[KEY_PANELS], const half *powers) {
    const Copier<THREADS> copier;
    UNROLLED (i, copier.PACKS) {
        const uint32_t pair = __half_as_ushort(powers[copier.row(i)]) * 0x10001u;
        UNROLLED (j, KEY_PANELS)
            copier.pack<half>(panels[j], i) =
                copier.pack<half>(panels[j], i) * Pack<half, WIDE>{{pair, pair, pair, pair}};
    }
}

// The warp's columns of the panel are its own, and it has read them.
template <typename T, typename Engine>
FL_DEVICE void emit(const Square &x, Panel &panel) {
    Rounded<CHUNK> rounded;
    rounded.assign<T>(x);
    Engine::store_transposed(panel, rounded);
}

// Leaves O or U in `values`. `kept`, if present, gets the entering state.
template <typename T, typename Engine, bool WITH_OUTPUTS>
FL_DEVICE void step_forward(State &state, const Stage &stage, Panel &values, Dense<KEYS> kept) {
    const ChainGates &gates = stage.gates;
    const float carry = gates.carry;
    Rounded<KEYS> entering;
    entering.assign<T>(state);
    Square u, out;
    Engine::template start<T, KEYS>(u, entering, rows_of(stage.k), false);
    Rounded<CHUNK> v = own_part(columns_of(&values));
    if constexpr (WITH_OUTPUTS)
        Engine::template start<T, KEYS>(out, entering, rows_of(stage.q), false);
    else if (kept.data)
        store_interleaved(entering, kept, Everything{});
    const Factors recall(gates.recall);
    state.scale(carry);

    Engine::template wait<WITH_OUTPUTS>(u);
    const Factors beta(gates.beta);
    recall.scale_and_add(u, widened<T>(v));
    Rounded<CHUNK> residual = beta.times<T>(u);
    Engine::template start<T, CHUNK>(u, residual, columns_of(&stage.solver[0]), columns_of(&stage.solver[1]));
    if constexpr (WITH_OUTPUTS) {
        const Factors read(gates.read);
        Engine::template wait<1>(out);
        read.scale_and_add(out, [](int, int) { return -0.f; });
    }

    const Factors write(gates.write);
    Engine::template wait<0>(u);
    Rounded<CHUNK> written = beta.times<T>(u);
    if constexpr (WITH_OUTPUTS) Engine::template start<T, CHUNK>(out, written, rows_of(&stage.scores), true);
    Rounded<CHUNK> lasting = write.times<T>(u);
    Engine::template start<T, CHUNK>(state, lasting, columns_of(stage.k), true);
    if constexpr (WITH_OUTPUTS) Engine::template wait<1>(out);
    emit<T, Engine>(WITH_OUTPUTS ? out : u, values);
    Engine::template wait<0>(state);
}

// Leaves Z in `values`. `kept`, if present, gets dS'.
template <typename T, typename Engine>
FL_DEVICE void step_back(State &dstate, const Stage &stage, Panel &values, Dense<KEYS> kept) {
    const ChainGates &gates = stage.gates;
    const float carry = gates.carry;
    Rounded<CHUNK> dout = own_part(columns_of(&values));
    Square z, through_scores;
    Engine::template start<T, CHUNK>(through_scores, dout, columns_of(&stage.scores), false);
    Rounded<KEYS> leaving;
    leaving.assign<T>(dstate);
    Engine::template start<T, KEYS>(z, leaving, rows_of(stage.k), false);
    if (kept.data) store_interleaved(leaving, kept, Everything{});
    const Factors write(gates.write_gradient);
    dstate.scale(carry);

    Engine::template wait<0>(z, through_scores, dout);
    const Factors beta(gates.beta), read(gates.read);
    write.scale_and_add(z, through_scores);
    Rounded<CHUNK> dwritten = beta.times<T>(z);
    Engine::template start<T, CHUNK>(z, dwritten, rows_of(&stage.solver[0]), rows_of(&stage.solver[1]));
    Rounded<CHUNK> dread = read.times<T>(widened<T>(dout));
    Engine::template start<T, CHUNK>(dstate, dread, columns_of(stage.q), true);

    const Factors recall(gates.recall_gradient);
    Engine::template wait<1>(z);
    Rounded<CHUNK> drecalled = recall.times<T>(z);
    Engine::template start<T, CHUNK>(dstate, drecalled, columns_of(stage.k), true);
    emit<T, Engine>(z, values);
    Engine::template wait<0>(dstate);
}

// ---- A piece's two ends ----

// Calls visit(element, its place) on what a slice has of a [keys, values] matrix.
template <typename Visit>
FL_DEVICE void for_each_element(State &state, fl_rows matrix, int slice, const fl_delta_problem &p,
                                Visit visit) {
    UNROLLED (r, State::OWN_ROWS) {
        const int channel = slice * SLICE + first_row() + State::row_of(r);
        float *column = (float *)matrix.data + State::col_of(0) * matrix.stride + channel;
        const int keys = matrix.data && channel < p.value_dim ? p.key_dim : 0;
        UNROLLED (j, KEYS / 8) {
            if (8 * j < keys)
                visit(state(r, 2 * j), column[0]), visit(state(r, 2 * j + 1), column[matrix.stride]);
            column += 8 * matrix.stride;
        }
    }
}

// Leaves what rounding would lose.
template <typename T>
FL_DEVICE void drop_rounded(State &state) {
    UNROLLED (r, State::OWN_ROWS)
        UNROLLED (c, State::OWN_COLS) state(r, c) -= rounded<T>(Vec<1>{state(r, c)})[0];
}

template <typename T, typename Engine>
FL_DEVICE void begin(State &state, const Job &job, Launch launch, const Task &task, int slice,
                     Shared &shared) {
    const fl_delta_problem &p = job.p;
    const auto read = [&](fl_rows from) {
        state = {};
        for_each_element(state, from, slice, p, [](float &element, float &stored) { element = stored; });
    };
    const bool joins = task.piece > 0 && !launch.summarises;
    const fl_rows given = task.piece ? fl_rows{} : task.own_state(job, task.reversed ? p.dfinal : p.initial);
    read(joins ? task.offset(job, 0) : given);
    if (launch.summarises && slice >= job.slices)
        UNROLLED (r, State::OWN_ROWS)
            UNROLLED (c, State::OWN_COLS)
                state(r, c) =
                    (slice - job.slices) * SLICE + first_row() + State::row_of(r) == State::col_of(c);

    static_assert(2 * KEYS * KEYS * sizeof(T) <= sizeof(Stage), "a transition fits one stage");
    auto *transition = reinterpret_cast<Tile<KEYS, 64> *>(&shared);
    for (int piece = 1; joins && piece < task.piece; piece++) {
        UNROLLED (part, 2)
            UNROLLED (i, KEY_PANELS)
                transition[part * KEY_PANELS + i].fetch<THREADS>(
                    fl_rows_from(task.transition(job, piece, part), 0, 64 * i), 0, 64,
                    [](int) { return true; });
        Rounded<KEYS> entering, lost;
        entering.assign<T>(state), drop_rounded<T>(state), lost.assign<T>(state);
        read(task.offset(job, piece));
        wait_for_own_copies(), Engine::publish(), __syncthreads();
        Engine::template start<T, KEYS>(state, lost, columns_of(transition), true);
        Engine::template start<T, KEYS>(state, entering, columns_of(transition),
                                        columns_of(transition + KEY_PANELS));
        Engine::template wait<0>(state);
        __syncthreads();
    }
}

template <typename T>
FL_DEVICE void finish(State &state, const Job &job, Launch launch, const Task &task, int slice) {
    const fl_delta_problem &p = job.p;
    if (slice >= job.slices) {
        UNROLLED (part, 2) {
            store_rows<T>(state, task.transition(job, task.piece, part),
                          (slice - job.slices) * SLICE + first_row(), 0, KEYS, KEYS);
            drop_rounded<T>(state);
        }
        return;
    }
    const bool is_last = task.piece == job.pieces - 1;
    const fl_rows wanted = is_last ? task.own_state(job, task.reversed ? p.dinitial : p.final) : fl_rows{};
    for_each_element(state, launch.summarises ? task.offset(job, task.piece) : wanted, slice, p,
                     [](float &element, float &stored) { stored = element; });
}

// ---- Kernels ----

template <typename T, typename Engine, Mode MODE>
FL_DEVICE void run(const Job &job, Launch launch, const Task &task) {
    const fl_delta_problem &p = job.p;
    // The first piece starts from the true state, and so needs no transition.
    const int slices = job.slices + (launch.summarises && task.piece > 0 ? IDENTITY_SLICES : 0);
    if (task.first_slice >= slices) return;
    Shared &shared = shared_memory<Shared>();
    const int own = 1 - warpgroup_index(), slice = task.first_slice + own, key_head = task.head / p.group;
    const bool works = own < launch.width && slice < slices;
    const auto chunk_at = [&](int step) { return task.first.plus(MODE == REVERSED ? -step : step); };
    State state;
    begin<T, Engine>(state, job, launch, task, slice, shared);

    // A slice's results leave by the threads that fetch its next values.
    const auto flush = [&](const Copier<WARPGROUP> &copier, Panel &panel, int step, int col) {
        if (step < 0 || (MODE != OUTPUTS && launch.summarises)) return;
        const Chunk chunk = chunk_at(step);
        const fl_rows to = part_of(MODE == OUTPUTS  ? p.out
                                   : MODE == STATES ? job.written
                                                    : p.dv,
                                   chunk, task.head, col);
        Pack<T, WIDE> packs[copier.PACKS];
        UNROLLED (i, copier.PACKS) packs[i] = copier.pack<T>(panel, i);
        UNROLLED (i, copier.PACKS)
            store_if(address_of(to, copier.row(i), copier.col), packs[i].words,
                     copier.row(i) < chunk.rows && col + copier.col < p.value_dim);
    };
    const bool fetches = launch.width == 2 || own == 1, has_both_shares = launch.width == 1;
    const int share = has_both_shares ? 0 : own, col = (task.first_slice + share) * SLICE;
    Ring ring(Engine{}, shared.ring, launch.stages, fetches, [&](Stage &stage, int step) {
        const Copier<WARPGROUP> copier;
        flush(copier, stage.values[share], step - launch.stages, col);
        if (step >= task.steps) return;
        const Chunk chunk = chunk_at(step);
        const Within keys = {chunk.rows, p.key_dim};
        const auto upper = [](int i, int j) { return j / 16 >= i / 16; };
        copier.fetch(&stage.values[share], part_of(MODE == REVERSED ? p.dout : p.v, chunk, task.head, col),
                     Within{chunk.rows, p.value_dim - col});
        if (share == 0) {
            copier.fetch<KEY_PANELS>(stage.k, part_of(p.k, chunk, key_head), keys);
            copier.fetch(stage.gates, job.chain_gates[job.index_of(chunk, task.head)]);
            if constexpr (MODE != STATES)
                copier.fetch(&stage.scores, job.triangle(job.scores, chunk, task.head),
                             [](int i, int j) { return j / 16 <= i / 16; });
        }
        if (share == 1 || has_both_shares) {
            UNROLLED (i, 2)
                copier.fetch(&stage.solver[i], job.triangle(job.solvers[i], chunk, task.head), upper);
            if constexpr (MODE != STATES)
                copier.fetch<KEY_PANELS>(stage.q, part_of(p.q, chunk, key_head), keys);
        }
    });
    for (int step = 0;; step++) {
        Stage &stage = ring.next(); // which flushes the step before
        if (step == task.steps) break;
        if (std::is_same_v<T, half> && p.l2_norm) {
            if constexpr (MODE != STATES) rescale(stage.q, stage.gates.powers[0]);
            rescale(stage.k, stage.gates.powers[1]);
            Engine::publish(), __syncthreads();
        }
        if (!works) continue;
        const Dense<KEYS> kept =
            launch.summarises ? Dense<KEYS>{} : job.state(MODE == REVERSED, chunk_at(step), task.head, slice);
        if constexpr (MODE == REVERSED)
            step_back<T, Engine>(state, stage, stage.values[own], kept);
        else
            step_forward<T, Engine, MODE == OUTPUTS>(state, stage, stage.values[own], kept);
    }
    if (works) finish<T>(state, job, launch, task, slice);
}

template <typename T, typename Engine>
__global__ void __launch_bounds__(THREADS, 1)
    outputs_kernel(const __grid_constant__ Job job, const Launch launch) {
    run<T, Engine, OUTPUTS>(job, launch, Task(job, launch));
}

template <typename T, typename Engine>
__global__ void __launch_bounds__(THREADS, 1)
    states_kernel(const __grid_constant__ Job job, const Launch launch) {
    const Task task(job, launch);
    task.reversed ? run<T, Engine, REVERSED>(job, launch, task) : run<T, Engine, STATES>(job, launch, task);
}

inline fl_status launch_chains(const fl_call *call, void (*kernel)(Job, Launch), const Job &job, Launch how) {
    const int64_t chains = (int64_t)job.p.sequences.count * pieces_run(job, how) * how.directions * job.heads;
    if (chains * slice_groups(job, how) > gpu_of(call).sm_count) how.width = 2;
    const Grid grid = ring_grid<Shared>(call, chains * slice_groups(job, how), how.stages);
    return launch(call, kernel, grid, job, how);
}

template <typename T, typename Engine>
fl_status run_chains(const fl_call *call, const Job &job, bool backward) {
    const int directions = 1 + backward;
    FL_TRY(launch_chains(call, states_kernel<T, Engine>, job, {directions, true}));
    return launch_chains(call, backward ? states_kernel<T, Engine> : outputs_kernel<T, Engine>, job,
                         {directions, false});
}

} // namespace fl::delta::chain
