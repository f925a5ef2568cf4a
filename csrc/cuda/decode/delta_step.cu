// A delta net's decode step between its GEMMs. A block takes one value head of one row.
//
// The state is read once: with r = S^T k and s = S^T q before the token, and a = exp(g),
//
//     u = beta (v - a r)          out = a s + <q, k> u          S' = a S + k u^T
//
// Earlier steps have ended, so all that does not depend on the token is read before waiting for the previous
// kernel: the filters, their past inputs, and 128 x 128 of the state, which waits in registers.
#include "cuda/tile.cuh"
#include "ops/delta.h"

namespace fl {
namespace {

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int HELD = 16;                           // rows of the state that a thread keeps
constexpr int OWN = FL_MAX_DELTA_DIM / THREADS;    // a thread's value channels
constexpr int MAX_CHANNELS = 3 * FL_MAX_DELTA_DIM; // of q, k and v

struct alignas(16) Shared {
    float partials[WARPS][2][FL_MAX_DELTA_DIM]; // of r and s
    float written[FL_MAX_DELTA_DIM], gain[FL_MAX_DELTA_DIM], norm_bias[FL_MAX_DELTA_DIM];
    float mixed[MAX_CHANNELS]; // q, k and v; at first, the sums over their past inputs
    float newest_taps[MAX_CHANNELS];
};

// The block's channels of the convolution. Of the blocks that share a key head, the first moves its state on.
struct Convolution {
    const fl_conv_problem &p;
    const fl_delta_problem &rule;
    int row, head;
    fl_rows before, after;

    // Calls visit(index in the block, channel, whether this block writes its state).
    template <typename Visit>
    FL_DEVICE void for_each_channel(Visit visit) const {
        const int keys = rule.key_dim, all_keys = rule.key_heads * keys;
        for (int i = threadIdx.x; i < 2 * keys + rule.value_dim; i += THREADS)
            if (i < 2 * keys)
                visit(i, i / keys * all_keys + head / rule.group * keys + i % keys, head % rule.group == 0);
            else
                visit(i, 2 * all_keys + head * rule.value_dim + i - 2 * keys, true);
    }

    // No other kernel of the step touches `after`, so it may be written early.
    FL_DEVICE void begin(Shared &shared) const {
        for_each_channel([&](int i, int channel, bool writes) {
            const int64_t first = (int64_t)channel * p.taps;
            float sum = 0;
            UNROLLED (tap, FL_MAX_TAPS - 1) {
                if (tap + 1 >= p.taps) break;
                const Vec<1> past = load_any<1>(before, 0, first + tap + 1);
                sum += load_any<1>(p.weight, 0, first + tap)[0] * past[0];
                if (writes) store_any(after, 0, first + tap, past);
            }
            shared.mixed[i] = sum, shared.newest_taps[i] = load_any<1>(p.weight, 0, first + p.taps - 1)[0];
        });
    }

    template <typename T>
    FL_DEVICE void finish(Shared &shared) const {
        for_each_channel([&](int i, int channel, bool writes) {
            const Vec<1> x = load<T, 1>(fl_head_rows(p.x, row, 0), 0, channel);
            const float sum = shared.mixed[i] + shared.newest_taps[i] * x[0];
            shared.mixed[i] = rounded<T>(Vec<1>{sum * sigmoid(sum)})[0];
            if (writes) store_any(after, 0, (int64_t)(channel + 1) * p.taps - 1, x);
        });
    }
};

// A thread has N adjacent columns of every WARPSth row.
template <int N>
struct State {
    const fl_delta_problem &p;
    fl_rows before;
    Vec<N> held[HELD];

    FL_DEVICE State(const fl_delta_problem &p, fl_rows before) : p(p), before(before) {
        UNROLLED (i, HELD) {
            const int row = warp_index() + i * WARPS, col = lane_index() * N;
            held[i] = row < p.key_dim && col < p.value_dim ? load<float, N>(before, row, col) : Vec<N>{};
        }
    }

    // Calls visit(row, elements).
    template <typename Visit>
    FL_DEVICE void for_each_row(int col, Visit visit) const {
        int row = threadIdx.x / 32;
        if (col < 32 * N)
            UNROLLED (i, HELD) {
                if (row < p.key_dim) visit(row, held[i]);
                row += WARPS;
            }
#pragma unroll 2
        for (; row < p.key_dim; row += WARPS) visit(row, load<float, N>(before, row, col));
    }
};

FL_DEVICE fl_rows floats(float *data) { return {data, 0, FL_FLOAT32}; }

FL_DEVICE float optional(fl_rows vector, int index, float otherwise) {
    return vector.data ? load_any<1>(vector, 0, index)[0] : otherwise;
}

template <typename T, int N>
__global__ void __launch_bounds__(THREADS, 2)
    delta_step_kernel(const __grid_constant__ fl_delta_step_problem step) {
    extern __shared__ __align__(128) char shared_bytes[];
    Shared &shared = *reinterpret_cast<Shared *>(shared_bytes);
    const fl_delta_problem &p = step.rule;
    const int heads = p.key_heads * p.group, row = blockIdx.x / heads, head = blockIdx.x % heads;
    const int parity = fl_current_step(step.clock) % 2;
    const auto conv_state = [&](int entry) {
        return fl_rows_from(step.conv.initial, (int64_t)entry * p.sequences.count + row, 0);
    };
    const auto rule_state = [&](int entry) {
        return fl_rows_from(p.initial, ((int64_t)entry * gridDim.x + blockIdx.x) * p.key_dim, 0);
    };

    admit_next_kernel();
    const State<N> state(p, rule_state(parity));
    const Convolution conv = {step.conv, p, row, head, conv_state(parity), conv_state(!parity)};
    conv.begin(shared);
    const float rate = expf(load_any<1>(p.a_log, 0, head)[0]), dt_bias = optional(p.dt_bias, head, 0);
    for (int channel = threadIdx.x; channel < p.value_dim; channel += THREADS) {
        shared.gain[channel] = optional(step.gain, channel, 1 - step.gain_offset) + step.gain_offset;
        shared.norm_bias[channel] = optional(step.norm_bias, channel, 0);
    }

    wait_for_previous_kernel();
    const float a = load<T, 1>(fl_head_rows(p.g, row, head), 0, 0)[0];
    const float b = load<T, 1>(fl_head_rows(p.beta, row, head), 0, 0)[0];
    T z[OWN];
    UNROLLED (i, OWN)
        z[i] = pack_at<T, 1>(step.z, row,
                             head * p.value_dim + min((int)threadIdx.x + i * THREADS, p.value_dim - 1))
                   .element;
    conv.finish<T>(shared);
    __syncthreads();

    const float *q = shared.mixed, *k = q + p.key_dim, *v = k + p.key_dim;
    for (int col = lane_index() * N; col < p.value_dim; col += 32 * N) {
        Vec<N> recalled{}, read{};
        state.for_each_row(col, [&](int i, Vec<N> x) {
            UNROLLED (c, N) recalled[c] += k[i] * x[c], read[c] += q[i] * x[c];
        });
        store<float>(floats(shared.partials[threadIdx.x / 32][0]), 0, col, recalled);
        store<float>(floats(shared.partials[threadIdx.x / 32][1]), 0, col, read);
    }
    float qq = 0, kk = 0, qk = 0;
    for (int i = lane_index(); i < p.key_dim; i += 32)
        qq += q[i] * q[i], kk += k[i] * k[i], qk += q[i] * k[i];
    const float q_factor = p.scale * rsqrtf(reduce_lanes(qq, 32, Sum{}) + FL_L2_EPS);
    const float k_factor = rsqrtf(reduce_lanes(kk, 32, Sum{}) + FL_L2_EPS);
    qk = reduce_lanes(qk, 32, Sum{});
    const float decay = expf(fl_decay_gate(a + dt_bias, rate).value),
                beta = fl_beta_gate(b, p.beta_limit).value;
    __syncthreads();

    Vec<OWN> out{};
    Vec<1> squares{};
    UNROLLED (i, OWN) {
        const int channel = threadIdx.x + i * THREADS;
        if (channel >= p.value_dim) break;
        float recalled = 0, read = 0;
        UNROLLED (warp, WARPS)
            recalled += shared.partials[warp][0][channel], read += shared.partials[warp][1][channel];
        const float written = shared.written[channel] =
            k_factor * beta * (v[channel] - decay * k_factor * recalled);
        out[i] = rounded<T>(Vec<1>{q_factor * (decay * read + qk * written)})[0],
        squares[0] += out[i] * out[i];
    }
    const float rstd = rsqrtf(reduce_row(squares)[0] / p.value_dim + step.eps);
    UNROLLED (i, OWN) {
        const int channel = threadIdx.x + i * THREADS;
        if (channel >= p.value_dim) break;
        Vec<1> normed = {out[i] * rstd};
        if (step.cast_before_weight) normed = rounded<T>(normed);
        normed = rounded<T>(Vec<1>{normed[0] * shared.gain[channel] + shared.norm_bias[channel]});
        store<T>(step.y, row, head * p.value_dim + channel, Vec<1>{normed[0] * float(z[i]) * sigmoid(z[i])});
    }

    const fl_rows after = rule_state(!parity);
    for (int col = lane_index() * N; col < p.value_dim; col += 32 * N) {
        const Vec<N> written = load<float, N>(floats(shared.written), 0, col);
        state.for_each_row(col, [&](int i, Vec<N> x) {
            UNROLLED (c, N) x[c] = decay * x[c] + k[i] * written[c];
            store<float>(after, i, col, x);
        });
    }
}

} // namespace

static_assert(sizeof(Shared) > 48 << 10, "so it asks for the matvec's carve-out, and can share its SMs");

fl_status delta_step(const fl_call *call, const fl_delta_step_problem *p) {
    const fl_delta_problem &rule = p->rule;
    const Grid grid = {(int64_t)rule.sequences.count * rule.key_heads * rule.group, dim3(THREADS),
                       sizeof(Shared), EARLY};
    const bool is_wide = rule.value_dim % 4 == 0 && is_aligned(rule.initial);
    return with_type(p->y.dtype, [&](auto type) {
        using T = decltype(type);
        return launch(call, is_wide ? delta_step_kernel<T, 4> : delta_step_kernel<T, 1>, grid, *p);
    });
}

} // namespace fl
