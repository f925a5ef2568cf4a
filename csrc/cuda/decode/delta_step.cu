// A delta net's decode step between its GEMMs. A block takes one value head of one row.
//
// The state is read once: with r = S^T k and s = S^T q before the token, and a = exp(g),
//
//     u = beta (v - a r)          out = a s + <q, k> u          S' = a S + k u^T
//
// The kernel is all latency, and runs while the GEMMs round it saturate memory. Earlier steps have ended, so
// it reads all that does not depend on the token before it waits for the previous kernel, with every load in
// flight at once.
#include "cuda/tile.cuh"
#include "ops/delta.h"

namespace fl {
namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int MAX_CHANNELS = 3 * FL_MAX_DELTA_DIM; // of q, k and v

struct alignas(16) Shared {
    float partials[WARPS][2][FL_MAX_DELTA_DIM]; // of r and s
    float written[FL_MAX_DELTA_DIM];
    float mixed[MAX_CHANNELS]; // q, k and v; at first, the sums over their past inputs
    float newest_taps[MAX_CHANNELS];
    float squares[WARPS];
};

// With over 48 KB it gets the matvec's carve-out, without which the two could not share an SM.
constexpr int SHARED_BYTES = 49 << 10;
static_assert(sizeof(Shared) <= SHARED_BYTES, "it holds the largest heads");

// TUNED is for heads of 128 and four taps, with the filters, their state and the norm's weight in the
// activations' dtype. Its code is a third as long, which matters since each launch finds the instruction
// cache cold; and its state waits in registers.
template <typename T, bool TUNED>
struct Step {
    static constexpr int DIM = 128, N = TUNED ? 4 : 1; // a thread has N adjacent columns of every WARPSth row
    static constexpr int OWN_VALUES = TUNED ? 1 : FL_MAX_DELTA_DIM / THREADS;
    static constexpr int OWN_CHANNELS = TUNED ? 2 : MAX_CHANNELS / THREADS;

    const fl_delta_step_problem &p;
    Shared &shared;
    const int key_dim = TUNED ? DIM : p.rule.key_dim, value_dim = TUNED ? DIM : p.rule.value_dim;
    const int taps = TUNED ? FL_MAX_TAPS : p.conv.taps;
    const unsigned heads = p.rule.key_heads * p.rule.group, row = blockIdx.x / heads,
                   head = blockIdx.x % heads;
    const unsigned key_head = head / p.rule.group, warp = threadIdx.x / 32;
    const int parity = fl_current_step(p.clock) % 2;
    Vec<N> held[TUNED ? DIM / WARPS : 1];

    static FL_DEVICE float element(fl_rows x, int64_t index) {
        return (TUNED ? load<T, 1>(x, 0, index) : load_any<1>(x, 0, index))[0];
    }

    static FL_DEVICE void set_element(fl_rows x, int64_t index, float value) {
        if (TUNED) return store<T>(x, 0, index, Vec<1>{value});
        store_any(x, 0, index, Vec<1>{value});
    }

    // ---- The convolution ----

    // The thread's ith channel of q, k and v. One that it lacks reads as the block's last.
    FL_DEVICE int own_channel(int i) const {
        return min((int)threadIdx.x + i * THREADS, 2 * key_dim + value_dim - 1);
    }
    FL_DEVICE bool has_channel(int i) const {
        return (TUNED && i == 0) || threadIdx.x + i * THREADS < 2 * key_dim + value_dim;
    }

    FL_DEVICE int in_row(int channel) const {
        const int part = (channel >= key_dim) + (channel >= 2 * key_dim);
        return part * (p.rule.key_heads - 1) * key_dim + channel +
               (part < 2 ? key_head * key_dim : head * value_dim);
    }

    // Of the blocks that share a key head, the first moves its state on.
    FL_DEVICE bool moves(int channel) const {
        return channel >= 2 * key_dim || head == key_head * p.rule.group;
    }

    FL_DEVICE int64_t history_at(int entry, int channel) const {
        return (((int64_t)entry * p.rule.sequences.count + row) * p.conv.channels + in_row(channel)) * taps;
    }

    // No other kernel of the step touches the entry that this one writes, so it may do so early.
    FL_DEVICE void convolve_the_past() const {
        float weights[OWN_CHANNELS][FL_MAX_TAPS] = {}, past[OWN_CHANNELS][FL_MAX_TAPS] = {}; // by age
        UNROLLED (i, OWN_CHANNELS)
            UNROLLED (age, FL_MAX_TAPS) {
                if (age >= taps || !(TUNED || has_channel(i))) continue;
                weights[i][age] =
                    element(p.conv.weight, (int64_t)in_row(own_channel(i)) * taps + taps - 1 - age);
                if (age > 0)
                    past[i][age] = element(p.conv.initial, history_at(parity, own_channel(i)) + taps - age);
            }
        UNROLLED (i, OWN_CHANNELS) {
            if (!has_channel(i)) break;
            const int channel = own_channel(i);
            float sum = 0;
            UNROLLED (age, FL_MAX_TAPS) {
                if (age == 0 || age >= taps) continue;
                sum += weights[i][age] * past[i][age];
                if (moves(channel))
                    set_element(p.conv.initial, history_at(!parity, channel) + taps - 1 - age, past[i][age]);
            }
            shared.mixed[channel] = sum, shared.newest_taps[channel] = weights[i][0];
        }
    }

    FL_DEVICE void convolve_the_token() const {
        float x[OWN_CHANNELS];
        UNROLLED (i, OWN_CHANNELS) x[i] = of_row(p.conv.x, in_row(own_channel(i)));
        UNROLLED (i, OWN_CHANNELS)
            asm volatile("" : "+f"(x[i])); // or the loads would sink into the branches below
        UNROLLED (i, OWN_CHANNELS) {
            if (!has_channel(i)) break;
            const int channel = own_channel(i);
            const float sum = shared.mixed[channel] + shared.newest_taps[channel] * x[i];
            shared.mixed[channel] = rounded<T>(Vec<1>{sum * sigmoid(sum)})[0];
            if (moves(channel)) set_element(p.conv.initial, history_at(!parity, channel) + taps - 1, x[i]);
        }
    }

    FL_DEVICE float of_row(fl_heads x, int col) const {
        return ((const T *)x.data)[row * x.batch_stride + col];
    }

    // ---- The state ----

    FL_DEVICE fl_rows state(int entry) const {
        const int64_t index = (int64_t)entry * gridDim.x + blockIdx.x;
        return {(float *)p.rule.initial.data + index * key_dim * value_dim, value_dim, FL_FLOAT32};
    }

    // Calls visit(col, for_each_row) on the thread's columns, where for_each_row takes a function of (row,
    // elements).
    template <typename Visit>
    FL_DEVICE void for_each_column(Visit visit) const {
        if constexpr (TUNED)
            visit(lane_index() * N, [&](auto take) {
                UNROLLED (i, DIM / WARPS) take(warp + i * WARPS, held[i]);
            });
        else
            for (int col = lane_index(); col < value_dim; col += 32)
                visit(col, [&](auto take) {
#pragma unroll 8
                    for (int i = warp; i < key_dim; i += WARPS)
                        take(i, load<float, 1>(state(parity), i, col));
                });
    }

    FL_DEVICE int own_value(int i) const { return min((int)threadIdx.x + i * THREADS, value_dim - 1); }
    static FL_DEVICE fl_rows floats(float *data) { return {data, 0, FL_FLOAT32}; }

    FL_DEVICE void run() {
        if constexpr (TUNED)
            UNROLLED (i, DIM / WARPS)
                held[i] = load<float, N>(state(parity), warp + i * WARPS, lane_index() * N);
        float gains[OWN_VALUES];
        UNROLLED (i, OWN_VALUES) gains[i] = p.gain.data ? element(p.gain, own_value(i)) : 1 - p.gain_offset;
        convolve_the_past();
        const float gate = load_any<1>(threadIdx.x % 2 ? p.rule.dt_bias : p.rule.a_log, 0, head)[0];
        const float rate = expf(__shfl_sync(ALL_LANES, gate, 0)), dt_bias = __shfl_sync(ALL_LANES, gate, 1);

        wait_for_previous_kernel();
        const float a = of_row(p.rule.g, head), b = of_row(p.rule.beta, head);
        float z[OWN_VALUES];
        UNROLLED (i, OWN_VALUES) z[i] = load<T, 1>(p.z, row, head * value_dim + own_value(i))[0];
        convolve_the_token();
        __syncthreads();

        const float *q = shared.mixed, *k = q + key_dim, *v = k + key_dim;
        for_each_column([&](int col, auto for_each_row) {
            Vec<N> recalled{}, read{};
            for_each_row([&](int i, Vec<N> x) {
                UNROLLED (c, N) recalled[c] += k[i] * x[c], read[c] += q[i] * x[c];
            });
            store<float>(floats(shared.partials[warp][0]), 0, col, recalled);
            store<float>(floats(shared.partials[warp][1]), 0, col, read);
        });
        float qq = 0, kk = 0, qk = 0;
        for (int first = 0; first < key_dim; first += 32)
            if (const int i = first + lane_index(); TUNED || i < key_dim)
                qq += q[i] * q[i], kk += k[i] * k[i], qk += q[i] * k[i];
        const float q_factor = p.rule.scale * rsqrtf(reduce_lanes(qq, 32, Sum{}) + FL_L2_EPS);
        const float k_factor = rsqrtf(reduce_lanes(kk, 32, Sum{}) + FL_L2_EPS);
        qk = reduce_lanes(qk, 32, Sum{});
        const float decay = expf(fl_decay_gate(a + dt_bias, rate).value),
                    beta = p.rule.beta_limit * sigmoid(b);
        __syncthreads();

        float out[OWN_VALUES] = {}, squares = 0;
        UNROLLED (i, OWN_VALUES) {
            const int col = threadIdx.x + i * THREADS;
            if (col >= value_dim) break;
            float recalled = 0, read = 0;
            UNROLLED (from, WARPS)
                recalled += shared.partials[from][0][col], read += shared.partials[from][1][col];
            const float written = shared.written[col] =
                k_factor * beta * (v[col] - decay * k_factor * recalled);
            out[i] = rounded<T>(Vec<1>{q_factor * (decay * read + qk * written)})[0],
            squares += out[i] * out[i];
        }
        squares = reduce_lanes(squares, 32, Sum{});
        if (lane_index() == 0) shared.squares[warp] = squares;
        __syncthreads();

        for_each_column([&](int col, auto for_each_row) {
            const Vec<N> written = load<float, N>(floats(shared.written), 0, col);
            for_each_row([&](int i, Vec<N> x) {
                UNROLLED (c, N) x[c] = decay * x[c] + k[i] * written[c];
                store<float>(state(!parity), i, col, x);
            });
        });
        squares = 0;
        UNROLLED (from, WARPS) squares += shared.squares[from];
        UNROLLED (i, OWN_VALUES) {
            const int col = threadIdx.x + i * THREADS;
            if (col >= value_dim) break;
            Vec<1> normed = {out[i] * rsqrtf(squares / value_dim + p.eps)};
            if (p.cast_before_weight) normed = rounded<T>(normed);
            const float bias = !TUNED && p.norm_bias.data ? element(p.norm_bias, col) : 0;
            normed = rounded<T>(Vec<1>{normed[0] * (gains[i] + p.gain_offset) + bias});
            store<T>(p.y, row, head * value_dim + col, Vec<1>{normed[0] * z[i] * sigmoid(z[i])});
        }
    }
};

template <typename T, bool TUNED>
__global__ void __launch_bounds__(THREADS, 2)
    delta_step_kernel(const __grid_constant__ fl_delta_step_problem p) {
    extern __shared__ __align__(128) char shared_bytes[];
    admit_next_kernel();
    Step<T, TUNED>{p, *reinterpret_cast<Shared *>(shared_bytes)}.run();
}

bool is_tuned(const fl_delta_step_problem &p) {
    const fl_dtype dtype = p.y.dtype;
    const bool is_alike = p.conv.weight.dtype == dtype && p.conv.initial.dtype == dtype &&
                          (!p.gain.data || p.gain.dtype == dtype);
    const bool is_usual = p.rule.key_dim == 128 && p.rule.value_dim == 128 && p.conv.taps == FL_MAX_TAPS;
    return is_alike && is_usual && !p.norm_bias.data && is_aligned(p.rule.initial);
}

} // namespace

fl_status delta_step(const fl_call *call, const fl_delta_step_problem *p) {
    const int64_t blocks = (int64_t)p->rule.sequences.count * p->rule.key_heads * p->rule.group;
    return with_type(p->y.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(call, is_tuned(*p) ? delta_step_kernel<T, true> : delta_step_kernel<T, false>,
                      {blocks, dim3(THREADS), SHARED_BYTES, EARLY}, *p);
    });
}

} // namespace fl
