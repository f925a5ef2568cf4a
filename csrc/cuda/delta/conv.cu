// The causal convolution, in float32 and rounded once. A thread takes a pack of channels down one chunk, with
// the last inputs in registers. The backward pass keeps a gradient beside each of them, which is complete
// when the input leaves, and so walks HALO tokens past its chunk.
//
// A second kernel sees to the states, which only the ends of a sequence touch.
#include "cuda/delta/chunks.cuh"

namespace fl::delta {
namespace {

constexpr int THREADS = 128;
constexpr int TAPS = FL_MAX_TAPS, HALO = TAPS - 1;
constexpr int BATCH = TAPS; // rows, after which a window's registers are back in their places
constexpr int STAGES = 3;
constexpr int SUMS = TAPS + 1; // of a channel: its taps' gradients, and its bias's

FL_DEVICE bool restarts_at(const fl_conv_problem &p, const Chunk &chunk, int row) {
    return fl_restarts_at(&p.sequences, chunk.span.batch, chunk.first + row);
}

// N channels' filters, and their inputs at the newest token and the HALO before it. Whole packs have all
// TAPS.
template <typename T, int N>
struct Window {
    Vec<N> weights[TAPS], bias{}, x[TAPS]; // by age, so [0] is the newest token's
    int reach;                             // the greatest age that the newest token sees

    // Just before the chunk.
    FL_DEVICE Window(const fl_conv_problem &p, const Chunk &chunk, int channel) : reach(p.taps - 1) {
        const bool is_first = chunk.first == chunk.span.first;
        Pack<T, N> earlier[HALO] = {};
        bool restarts[HALO] = {};
        if (!is_first)
            UNROLLED (age, HALO) {
                earlier[age] = pack_at<T, N>(chunk.of(p.x, 0), -1 - age, channel);
                restarts[age] = restarts_at(p, chunk, -1 - age);
            }
        read_any_taps(p.weight, p.taps, channel, weights);
        if (p.bias.data)
            UNROLLED (i, N) bias[i] = load_any<1>(p.bias, 0, channel + i)[0];
        UNROLLED (age, HALO) x[age] = unpack(earlier[age]), reach = restarts[age] ? min(reach, age) : reach;
        if (is_first && p.initial.data)
            read_any_taps(fl_rows_from(p.initial, chunk.sequence, 0), p.taps, channel, x);
    }

    template <typename Stored>
    static FL_DEVICE void read_taps(fl_rows from, int taps, int64_t channel, Vec<N> (&to)[TAPS]) {
        if constexpr (N == WIDE) {
            UNROLLED (pair, N / 2) {
                const Vec<WIDE> both = load<Stored, WIDE>(from, 0, (channel + 2 * pair) * TAPS);
                UNROLLED (i, WIDE) to[HALO - i % TAPS][2 * pair + i / TAPS] = both[i];
            }
        } else {
            UNROLLED (age, TAPS)
                to[age] = age < taps ? load<Stored, 1>(from, 0, (channel + 1) * taps - 1 - age) : Vec<1>{};
        }
    }

    // From [channels, taps], with one branch on the dtype, so that the loads are in flight together.
    static FL_DEVICE void read_any_taps(fl_rows from, int taps, int64_t channel, Vec<N> (&to)[TAPS]) {
        if (from.dtype == FL_BFLOAT16) return read_taps<nv_bfloat16>(from, taps, channel, to);
        if (from.dtype == FL_FLOAT16) return read_taps<half>(from, taps, channel, to);
        read_taps<float>(from, taps, channel, to);
    }

    // Takes in a token, and returns its sums before the activation. If it is known to be `usual`, it sees all
    // TAPS.
    FL_DEVICE Vec<N> step(const fl_conv_problem &p, Vec<N> newest, bool restarts, bool usual = false) {
        UNROLLED (i, HALO) x[HALO - i] = x[HALO - i - 1];
        x[0] = newest, reach = usual ? HALO : restarts ? 0 : min(reach + 1, p.taps - 1);
        Vec<N> sums = bias;
        UNROLLED (age, TAPS)
            if (age <= reach)
                UNROLLED (i, N) sums[i] += weights[age][i] * x[age][i];
        return sums;
    }

    // Calls take(usual) for some tokens, with a constant, so that the usual case has no branch.
    template <typename Take>
    FL_DEVICE void with_case(const fl_conv_problem &p, const bool (&restarts)[BATCH], bool all_exist,
                             Take take) const {
        bool usual = N == WIDE && all_exist && p.activates && reach == HALO;
        UNROLLED (i, BATCH) usual &= !restarts[i];
        if (usual)
            take(true);
        else
            take(false);
    }
};

template <int N>
FL_DEVICE Vec<N> through_silu(Vec<N> sums, Vec<N> dy) {
    UNROLLED (i, N) {
        const float share = sigmoid(sums[i]);
        dy[i] *= share + sums[i] * share * (1 - share);
    }
    return dy;
}

FL_INLINE int blocks_across(const fl_conv_problem &p, int pack) {
    return (int)fl_ceil_div(p.channels, pack * THREADS);
}

// A thread's packs of a chunk's rows, BATCH at a time. Registers allow too few warps to cover memory's
// latency, so whole packs come through the thread's own part of a ring in shared memory. Rows past the end
// repeat the last.
template <typename T, int N>
struct Reader {
    using Ring = Pack<T, N>[N == WIDE ? STAGES : 1][BATCH][THREADS];
    Ring &ring;
    const fl_rows x;
    const int rows;

    // The caller commits the copies.
    FL_DEVICE void fetch(int first) const {
        if constexpr (N == WIDE) {
            if (first >= rows) return;
            UNROLLED (i, BATCH)
                copy_async(shared_address(&ring[first / BATCH % STAGES][i][threadIdx.x]),
                           &pack_at<T, N>(x, min(first + i, rows - 1), 0), true);
        }
    }

    FL_DEVICE Pack<T, N> at(int first, int i) const {
        if (N == WIDE) return ring[first / BATCH % STAGES][i][threadIdx.x];
        return pack_at<T, N>(x, min(first + i, rows - 1), 0);
    }
};

template <typename... Readers>
FL_DEVICE void fetch_batch(int first, const Readers &...readers) {
    (readers.fetch(first), ...);
    commit_copies();
}

FL_DEVICE Chunk own_chunk(const fl_conv_problem &p, int pack) {
    return chunk_in(p.sequences, blockIdx.x / blocks_across(p, pack));
}
FL_DEVICE int own_channel(const fl_conv_problem &p, int pack) {
    return (blockIdx.x % blocks_across(p, pack) * THREADS + threadIdx.x) * pack;
}

template <typename T, int N>
__global__ void __launch_bounds__(THREADS, 4) conv_forward_kernel(const __grid_constant__ fl_conv_problem p) {
    __shared__ typename Reader<T, N>::Ring ring;
    const Chunk chunk = own_chunk(p, N);
    const int channel = own_channel(p, N);
    if (channel >= p.channels || chunk.rows == 0) return;
    const Reader<T, N> x = {ring, chunk.of(p.x, 0, channel), chunk.rows};
    const fl_rows y = chunk.of(p.y, 0, channel);
    UNROLLED (stage, STAGES) fetch_batch(stage * BATCH, x);
    Window<T, N> window(p, chunk, channel);
    for (int first = 0; first < chunk.rows; first += BATCH) {
        Pack<T, N> inputs[BATCH];
        bool restarts[BATCH];
        wait_for_older_copies<STAGES - 1>();
        UNROLLED (i, BATCH)
            inputs[i] = x.at(first, i), restarts[i] = restarts_at(p, chunk, min(first + i, x.rows - 1));
        fetch_batch(first + STAGES * BATCH, x);
        const auto take = [&](bool usual) {
            UNROLLED (i, BATCH) {
                Vec<N> sums = window.step(p, unpack(inputs[i]), restarts[i], usual);
                if (usual || p.activates)
                    UNROLLED (c, N) sums[c] *= sigmoid(sums[c]);
                if (usual || first + i < chunk.rows) store<T>(y, first + i, 0, sums);
            }
        };
        window.with_case(p, restarts, first + BATCH <= chunk.rows, take);
    }
}

// Each slot leaves its sums in `dweights`, which is [slots, channels, taps], and in `dbiases`.
template <typename T, int N>
__global__ void __launch_bounds__(THREADS)
    conv_backward_kernel(const __grid_constant__ fl_conv_problem p, float *dweights, float *dbiases) {
    __shared__ typename Reader<T, N>::Ring rings[2];
    const Chunk chunk = own_chunk(p, N);
    const int channel = own_channel(p, N);
    if (channel >= p.channels) return;
    Vec<N> totals[SUMS] = {};
    if (chunk.rows > 0) {
        const int rest = min(chunk.span.end - chunk.first, CHUNK + HALO); // the rows that it reads
        const Reader<T, N> x = {rings[0], chunk.of(p.x, 0, channel), rest},
                           dy = {rings[1], chunk.of(p.dy, 0, channel), rest};
        const fl_rows dx = chunk.of(p.dx, 0, channel);
        UNROLLED (stage, STAGES) fetch_batch(stage * BATCH, x, dy);
        Window<T, N> window(p, chunk, channel);
        Vec<N> pending[TAPS] = {}; // the gradients of the window's inputs
        for (int first = 0; first < chunk.rows + HALO; first += BATCH) {
            Pack<T, N> inputs[BATCH], gradients[BATCH];
            bool restarts[BATCH];
            wait_for_older_copies<STAGES - 1>();
            UNROLLED (i, BATCH) {
                inputs[i] = x.at(first, i), gradients[i] = dy.at(first, i);
                restarts[i] = restarts_at(p, chunk, min(first + i, rest - 1));
            }
            fetch_batch(first + STAGES * BATCH, x, dy);
            const auto take = [&](bool usual) {
                UNROLLED (i, BATCH) {
                    const int row = first + i;
                    const bool exists = usual || row < rest, is_own = usual || row < chunk.rows;
                    const Vec<N> sums = window.step(p, unpack(inputs[i]), restarts[i], usual);
                    Vec<N> dsums = unpack(gradients[i]);
                    if (usual || p.activates) dsums = through_silu(sums, dsums);
                    UNROLLED (age, HALO) pending[HALO - age] = pending[HALO - age - 1];
                    pending[0] = {};
                    UNROLLED (age, TAPS) {
                        if (age <= window.reach && exists)
                            UNROLLED (c, N) pending[age][c] += dsums[c] * window.weights[age][c];
                        if (age <= window.reach && is_own)
                            UNROLLED (c, N) totals[age][c] += dsums[c] * window.x[age][c];
                    }
                    if (is_own)
                        UNROLLED (c, N) totals[TAPS][c] += dsums[c];
                    if (usual || (row >= HALO && row - HALO < chunk.rows))
                        store<T>(dx, row - HALO, 0, pending[HALO]);
                }
            };
            window.with_case(p, restarts, first > 0 && first + BATCH <= chunk.rows, take);
        }
    }
    const int64_t index = (int64_t)chunk.slot * p.channels + channel;
    UNROLLED (c, N) {
        if (dbiases) dbiases[index + c] = totals[TAPS][c];
        if (dweights && (N == WIDE || p.taps == TAPS))
            ((float4 *)dweights)[index + c] = {totals[3][c], totals[2][c], totals[1][c], totals[0][c]};
        else if (dweights)
            UNROLLED (age, TAPS)
                if (age < p.taps) dweights[(index + c + 1) * p.taps - 1 - age] = totals[age][c];
    }
}

// The input at a token of the sequence, or at one of the `taps` before it, which the initial state has.
FL_DEVICE Vec<1> input_at(const fl_conv_problem &p, const Chunk &chunk, int token, int channel) {
    if (token >= chunk.span.first) return load_any<1>(fl_head_rows(p.x, chunk.span.batch, 0), token, channel);
    const int tap = p.taps + token - chunk.span.first;
    return p.initial.data && tap >= 0
               ? load_any<1>(p.initial, chunk.sequence, (int64_t)channel * p.taps + tap)
               : Vec<1>{};
}

// A thread takes one channel of one sequence. Going backward, it adds the final state's share to dx.
__global__ void conv_states_kernel(const __grid_constant__ fl_conv_problem p) {
    const int sequence = (int)(thread_in_grid() / p.channels), channel = (int)(thread_in_grid() % p.channels);
    if (sequence >= p.sequences.count) return;
    const Chunk chunk = first_chunk(p.sequences, sequence);
    const fl_span span = chunk.span;
    const int64_t first_tap = (int64_t)channel * p.taps;
    const auto restarts = [&](int token) {
        return token >= span.first && fl_restarts_at(&p.sequences, span.batch, token);
    };

    float dinitial[TAPS] = {}; // by age at the token before the sequence
    bool is_kept = true;
    for (int age = 0; age < p.taps; is_kept &= !restarts(span.end - 1 - age), age++) {
        const int token = span.end - 1 - age;
        const int64_t tap = first_tap + p.taps - 1 - age;
        if (!p.backward)
            store_any(p.final, sequence, tap, is_kept ? input_at(p, chunk, token, channel) : Vec<1>{});
        if (!p.backward || !p.dfinal.data || !is_kept) continue;
        const float share = load_any<1>(p.dfinal, sequence, tap)[0];
        const fl_rows dx = fl_head_rows(p.dx, span.batch, 0);
        if (token >= span.first)
            store_any(dx, token, channel, Vec<1>{load_any<1>(dx, token, channel)[0] + share});
        UNROLLED (before, TAPS)
            if (token == span.first - 1 - before) dinitial[before] = share;
    }
    if (!p.backward || !p.dinitial.data) return;

    Window<float, 1> window(p, chunk, channel); // which reads no token before a first chunk
    UNROLLED (row, HALO) {
        if (row >= chunk.rows) break;
        const Vec<1> sums =
            window.step(p, load_any<1>(chunk.of(p.x, 0), row, channel), restarts(span.first + row));
        const Vec<1> dy = load_any<1>(chunk.of(p.dy, 0), row, channel);
        const float dsum = (p.activates ? through_silu(sums, dy) : dy)[0];
        UNROLLED (age, TAPS)
            if (age > row && age <= window.reach) dinitial[age - row - 1] += dsum * window.weights[age][0];
    }
    UNROLLED (age, TAPS)
        if (age < p.taps)
            store_any(p.dinitial, sequence, first_tap + p.taps - 1 - age, Vec<1>{dinitial[age]});
}

template <typename T, int N>
fl_status walk(const fl_call *call, const fl_conv_problem &p, float *dweights, float *dbiases) {
    const Grid grid = {slot_count(p.sequences) * blocks_across(p, N), dim3(THREADS)};
    if (p.backward) return launch(call, conv_backward_kernel<T, N>, grid, p, dweights, dbiases);
    return launch(call, conv_forward_kernel<T, N>, grid, p);
}

} // namespace
} // namespace fl::delta

fl_status fl::conv(const fl_call *call, const fl_conv_problem *problem) {
    using namespace delta;
    const fl_conv_problem &p = *problem;
    const int64_t slots = slot_count(p.sequences), channels = p.channels;
    const size_t sums_bytes = p.backward ? slots * channels * sizeof(float) : 0;
    const size_t bytes[] = {p.dweight.data ? sums_bytes * p.taps : 0, p.dbias.data ? sums_bytes : 0};
    float *sums[2];
    FL_TRY(fl_reserve(call, 2, bytes, (void **)sums));

    const bool is_wide =
        p.taps == TAPS && channels % WIDE == 0 &&
        all_aligned(fl_rows{p.weight.data, 0, p.weight.dtype}, p.initial, p.x, p.y, p.dy, p.dx);
    FL_TRY(with_type(p.x.dtype, [&](auto type) {
        using T = decltype(type);
        if constexpr (sizeof(T) == 2)
            if (is_wide) return walk<T, WIDE>(call, p, sums[0], sums[1]);
        return walk<T, 1>(call, p, sums[0], sums[1]);
    }));
    if (p.backward ? p.dinitial.data || p.dfinal.data : !!p.final.data)
        FL_TRY(launch(call, conv_states_kernel, grid_over(p.sequences.count * channels), p));
    const fl_rows dweight = p.backward ? p.dweight : fl_rows{}, dbias = p.backward ? p.dbias : fl_rows{};
    FL_TRY(sum_partials(call, sums[0], slots, channels * p.taps, dweight));
    FL_TRY(sum_partials(call, sums[1], slots, channels, dbias));
    const fl_sequences &s = p.sequences;
    return check_boundaries(call, s,
                            {{{p.backward ? p.dx : p.y, {s.batch, s.seq, 1, p.channels}},
                              matrix_result(p.backward ? p.dinitial : p.final, s.count, p.channels * p.taps),
                              matrix_result(dweight, 1, p.channels * p.taps),
                              matrix_result(dbias, 1, p.channels)}});
}
