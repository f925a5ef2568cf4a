// Carries the state S through a sequence's chunks, or its gradient back through them. rule.cuh has the
// formulas.
//
// Everything is transposed, so that value channels are rows. A warpgroup then holds a slice of S^T in its
// accumulators, each result is the left side of the next GEMM, and the chain never leaves the registers. The
// first warpgroup fetches; it takes a slice too if there are more slices than SMs.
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
    return (job.slices + (launch.summarises ? IDENTITY_SLICES : 0) + launch.width - 1) / launch.width;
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

    FL_DEVICE fl_rows transition(const Job &job, int of_piece) const {
        return {job.transitions + summary_index(job, of_piece) * KEYS * KEYS, KEYS, job.p.q.dtype};
    }

    FL_DEVICE fl_rows own_state(const Job &job, fl_rows all) const {
        return fl_rows_from(all, ((int64_t)first.sequence * job.heads + head) * job.p.key_dim, 0);
    }
};

// ---- One chunk ----

template <typename T>
FL_DEVICE Rounded<CHUNK> scaled(const Square &x, const float *factors) {
    Rounded<CHUNK> y;
    UNROLLED (j, 8) {
        const float2 factor = pair_at(factors, j);
        UNROLLED (r, 2) y.pair(r, j) = pack_pair<T>(x(r, 2 * j) * factor.x, x(r, 2 * j + 1) * factor.y);
    }
    return y;
}

// x = x factors + addend(r, c), with a factor for each column.
template <typename Addend>
FL_DEVICE void scale_and_add(Square &x, const float *factors, Addend addend) {
    UNROLLED (j, 8) {
        const float2 factor = pair_at(factors, j);
        UNROLLED (r, 2) {
            x(r, 2 * j) = x(r, 2 * j) * factor.x + addend(r, 2 * j);
            x(r, 2 * j + 1) = x(r, 2 * j + 1) * factor.y + addend(r, 2 * j + 1);
        }
    }
}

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

// Where a warpgroup's results of one chunk go. While summarising, they go nowhere.
struct Sink {
    bool is_open;
    fl_rows state, tokens;
    int rows, cols; // of `tokens`

    template <typename T>
    FL_DEVICE void keep(const State &x) const {
        if (is_open) store_rows<T>(x, state, first_row(), 0, SLICE, KEYS);
    }

    // The warp's columns of the panel are its own. Two lanes take a token's 32 bytes.
    template <typename T, typename Engine>
    FL_DEVICE void emit(const Square &x, Panel &panel) const {
        if (!is_open) return;
        Rounded<CHUNK> rounded;
        rounded.assign<T>(x);
        Engine::store_transposed(panel, rounded);
        __syncwarp();
        UNROLLED (i, CHUNK / 16) {
            const int row = 16 * i + lane_index() / 2, col = first_row() + lane_index() % 2 * WIDE;
            const uint4 words = *(const uint4 *)panel.pointer_to(row, col);
            if (row < rows && col < cols) (uint4 &)pack_at<T, WIDE>(tokens, row, col) = words;
        }
    }
};

template <typename T, typename Engine, bool WITH_OUTPUTS>
FL_DEVICE void step_forward(State &state, const Stage &stage, Panel &values, const Sink &sink) {
    const ChainGates &gates = stage.gates;
    Rounded<KEYS> entering;
    entering.assign<T>(state);
    Square u, out;
    Engine::template start<T, KEYS>(u, entering, rows_of(stage.k), false);
    if constexpr (WITH_OUTPUTS)
        Engine::template start<T, KEYS>(out, entering, rows_of(stage.q), false);
    else
        sink.keep<T>(state);
    state.scale(gates.carry);
    Rounded<CHUNK> v = own_part(columns_of(&values));

    Engine::template wait<WITH_OUTPUTS>(u);
    scale_and_add(u, gates.recall, widened<T>(v));
    Rounded<CHUNK> residual = scaled<T>(u, gates.beta);
    Engine::template start<T, CHUNK>(u, residual, rows_of(&stage.solver[0]), rows_of(&stage.solver[1]));
    if constexpr (WITH_OUTPUTS) {
        Engine::template wait<1>(out);
        scale_and_add(out, gates.read, [](int, int) { return -0.f; });
    }

    Engine::template wait<0>(u);
    Rounded<CHUNK> written = scaled<T>(u, gates.beta);
    if constexpr (WITH_OUTPUTS) Engine::template start<T, CHUNK>(out, written, rows_of(&stage.scores), true);
    Rounded<CHUNK> lasting = scaled<T>(u, gates.write);
    Engine::template start<T, CHUNK>(state, lasting, columns_of(stage.k), true);
    if constexpr (WITH_OUTPUTS) Engine::template wait<1>(out);
    sink.emit<T, Engine>(WITH_OUTPUTS ? out : u, values);
    Engine::template wait<0>(state);
}

template <typename T, typename Engine>
FL_DEVICE void step_back(State &dstate, const Stage &stage, Panel &values, const Sink &sink) {
    const ChainGates &gates = stage.gates;
    Rounded<KEYS> leaving;
    leaving.assign<T>(dstate);
    Square z, through_scores;
    Engine::template start<T, KEYS>(z, leaving, rows_of(stage.k), false);
    Rounded<CHUNK> dout = own_part(columns_of(&values));
    Engine::template start<T, CHUNK>(through_scores, dout, columns_of(&stage.scores), false);
    sink.keep<T>(dstate);
    dstate.scale(gates.carry);

    Engine::template wait<0>(z, through_scores, dout);
    scale_and_add(z, gates.write_gradient, through_scores);
    Rounded<CHUNK> dwritten = scaled<T>(z, gates.beta);
    Engine::template start<T, CHUNK>(z, dwritten, columns_of(&stage.solver[0]), columns_of(&stage.solver[1]));
    Rounded<CHUNK> read = scaled<T>(widened<T>(dout), gates.read);
    Engine::template start<T, CHUNK>(dstate, read, columns_of(stage.q), true);

    Engine::template wait<1>(z);
    Rounded<CHUNK> recalled = scaled<T>(z, gates.recall_gradient);
    Engine::template start<T, CHUNK>(dstate, recalled, columns_of(stage.k), true);
    sink.emit<T, Engine>(z, values);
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

    auto *transition = reinterpret_cast<Tile<KEYS, 64> *>(&shared);
    for (int piece = 1; joins && piece < task.piece; piece++) {
        fetch<THREADS, KEY_PANELS>(transition, task.transition(job, piece), KEYS, KEYS);
        Rounded<KEYS> entering;
        entering.assign<T>(state);
        read(task.offset(job, piece));
        wait_for_own_copies(), Engine::publish(), __syncthreads();
        Engine::template start<T, KEYS>(state, entering, columns_of(transition), true);
        Engine::template wait<0>(state);
        __syncthreads();
    }
}

template <typename T>
FL_DEVICE void finish(State &state, const Job &job, Launch launch, const Task &task, int slice) {
    const fl_delta_problem &p = job.p;
    if (slice >= job.slices)
        return store_rows<T>(state, task.transition(job, task.piece),
                             (slice - job.slices) * SLICE + first_row(), 0, KEYS, KEYS);
    const bool is_last = task.piece == job.pieces - 1;
    const fl_rows wanted = is_last ? task.own_state(job, task.reversed ? p.dinitial : p.final) : fl_rows{};
    for_each_element(state, launch.summarises ? task.offset(job, task.piece) : wanted, slice, p,
                     [](float &element, float &stored) { stored = element; });
}

// ---- Kernels ----

FL_DEVICE void fetch_triangle(Panel &panel, fl_rows triangle) {
    panel.for_each_chunk<WARPGROUP>(triangle, 0, [](int row, int col, uint32_t to, const uint16_t *from) {
        copy_async(to, from, col / 16 <= row / 16);
    });
}

template <typename T, typename Engine, Mode MODE>
FL_DEVICE void run(const Job &job, Launch launch, const Task &task) {
    const fl_delta_problem &p = job.p;
    // The first piece starts from the true state, and so needs no transition.
    const int slices = job.slices + (launch.summarises && task.piece > 0 ? IDENTITY_SLICES : 0);
    if (task.first_slice >= slices) return;
    Shared &shared = dynamic_shared<Shared>();
    const int own = 1 - warpgroup_index(), slice = task.first_slice + own, key_head = task.head / p.group;
    const bool works = own < launch.width && slice < slices;
    const auto chunk_at = [&](int step) { return task.first.plus(MODE == REVERSED ? -step : step); };
    State state;
    begin<T, Engine>(state, job, launch, task, slice, shared);

    Ring ring(Engine{}, shared.ring, launch.stages, task.steps, own == 1, [&](Stage &stage, int step) {
        const Chunk chunk = chunk_at(step);
        fetch<WARPGROUP, KEY_PANELS>(stage.k, chunk.of<T>(p.k, key_head), chunk.rows, p.key_dim);
        UNROLLED (i, 2) fetch_triangle(stage.solver[i], job.triangle(job.solvers[i], chunk, task.head));
        fetch_record<WARPGROUP>(stage.gates, job.chain_gates[job.index_of(chunk, task.head)]);
        if constexpr (MODE != STATES) {
            fetch<WARPGROUP, KEY_PANELS>(stage.q, chunk.of<T>(p.q, key_head), chunk.rows, p.key_dim);
            fetch_triangle(stage.scores, job.triangle(job.scores, chunk, task.head));
        }
#pragma unroll 1
        for (int i = 0, col = task.first_slice * SLICE; i < launch.width; i++, col += SLICE)
            fetch<WARPGROUP, 1>(&stage.values[i],
                                chunk.of<T>(MODE == REVERSED ? p.dout : p.v, task.head, col), chunk.rows,
                                p.value_dim - col);
    });
    for (int step = 0; step < task.steps; step++) {
        Stage &stage = ring.next();
        if (!works) continue;
        const Chunk chunk = chunk_at(step);
        const fl_heads &tokens = MODE == OUTPUTS ? p.out : MODE == STATES ? job.written : p.dv;
        const Sink sink = {
            MODE == OUTPUTS || !launch.summarises, job.state(MODE == REVERSED, chunk, task.head, slice),
            chunk.of<T>(tokens, task.head, slice * SLICE), chunk.rows, p.value_dim - slice * SLICE};
        if constexpr (MODE == REVERSED)
            step_back<T, Engine>(state, stage, stage.values[own], sink);
        else
            step_forward<T, Engine, MODE == OUTPUTS>(state, stage, stage.values[own], sink);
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
