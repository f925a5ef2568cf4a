// The gated delta rule token by token, in float32, for what the tensor cores' kernels do not take: float32
// inputs, keys of over 128 channels, and heads that are not whole, aligned packs.
//
// A block takes one value head of one sequence, and keeps its states in the workspace. A thread always has
// the same elements of each, so only sums need barriers. The backward pass saves every `window`th state, and
// then makes one window's states again at a time.
#include "cuda/delta/rule.cuh"

namespace fl::delta {
namespace {

constexpr int WARPS = 16, THREADS = 32 * WARPS;
constexpr int64_t STATES_BYTES = 1 << 30; // fewer blocks run if theirs would take more
static_assert(THREADS >= FL_MAX_DELTA_DIM, "a thread has at most one channel of a token");

struct Recurrence {
    fl_delta_problem p;
    int heads, window;
    int64_t block_floats;
    float *states;
    float *dq, *dk;      // [batch, seq, heads, key_dim], before the l2 norm
    float *gate_sums[2]; // [sequences, heads]
};

struct Shared {
    float q[FL_MAX_DELTA_DIM], k[FL_MAX_DELTA_DIM], dout[FL_MAX_DELTA_DIM];
    float written[FL_MAX_DELTA_DIM], dv[FL_MAX_DELTA_DIM];
    float partials[WARPS][FL_MAX_DELTA_DIM];
};

FL_DEVICE float element(fl_heads x, int batch, int token, int head, int channel) {
    return load_any<1>(fl_head_rows(x, batch, head), token, channel)[0];
}

FL_DEVICE void set_element(fl_heads x, int batch, int token, int head, int channel, float value) {
    store_any(fl_head_rows(x, batch, head), token, channel, Vec<1>{value});
}

FL_DEVICE float l2_factor(const fl_delta_problem &p, float squares) {
    return p.l2_norm ? 1 / sqrtf(squares + FL_L2_EPS) : 1;
}

// One token of one value head. The whole block calls each method.
struct Token {
    const fl_delta_problem &p;
    Shared &shared;
    const int batch, token, head, channel = threadIdx.x;
    fl_gate g, beta;
    float decay;
    bool restarts;

    FL_DEVICE Token(const fl_delta_problem &p, Shared &shared, int batch, int token, int head)
        : p(p), shared(shared), batch(batch), token(token), head(head) {
        const auto of_key_head = [&](fl_heads x) {
            return channel < p.key_dim ? element(x, batch, token, head / p.group, channel) : 0;
        };
        const float q = of_key_head(p.q), k = of_key_head(p.k), given = element(p.g, batch, token, head, 0);
        g = decay_gate(p, head, given);
        beta = fl_beta_gate(element(p.beta, batch, token, head, 0), p.beta_limit);
        decay = expf(g.value), restarts = fl_restarts_at(&p.sequences, batch, token);

        const Vec<2> squares = reduce_row(Vec<2>{q * q, k * k}); // whose barrier ends the last token's reads
        shared.q[channel] = q * l2_factor(p, squares[0]) * p.scale,
        shared.k[channel] = k * l2_factor(p, squares[1]);
        __syncthreads();
    }

    FL_DEVICE float decayed(float x) const { return restarts ? 0 : decay * x; }

    // Gives the thread of each value channel the sum of term(row, index in the state) down that column.
    template <typename Term>
    FL_DEVICE float column_sum(Term term) const {
        for (int col = lane_index(); col < p.value_dim; col += 32) {
            float sum = 0;
#pragma unroll 4
            for (int row = threadIdx.x / 32; row < p.key_dim; row += WARPS)
                sum += term(row, col, row * p.value_dim + col);
            shared.partials[threadIdx.x / 32][col] = sum;
        }
        __syncthreads();
        float sum = 0;
        if (channel < p.value_dim)
            UNROLLED (warp, WARPS) sum += shared.partials[warp][channel];
        __syncthreads();
        return sum;
    }

    // Leaves beta times it in `written`.
    FL_DEVICE float residual(const float *state) const {
        const float recalled =
            column_sum([&](int row, int, int at) { return shared.k[row] * decayed(state[at]); });
        const float residual =
            channel < p.value_dim ? element(p.v, batch, token, head, channel) - recalled : 0;
        shared.written[channel] = beta.value * residual;
        __syncthreads();
        return residual;
    }

    // `after` may be `before`. Returns the output.
    FL_DEVICE float advance(const float *before, float *after) const {
        residual(before);
        return column_sum([&](int row, int col, int at) {
            return shared.q[row] * (after[at] = decayed(before[at]) + shared.k[row] * shared.written[col]);
        });
    }

    // Takes dstate from after the token to before it, and stores the token's gradients. Returns that of g's
    // value.
    FL_DEVICE float retreat(const float *before, float *dstate, float *dq, float *dk) const {
        shared.dout[channel] = channel < p.value_dim ? element(p.dout, batch, token, head, channel) : 0;
        const float r = residual(before);
        const float z = column_sum([&](int row, int col, int at) {
            return shared.k[row] * (dstate[at] += shared.q[row] * shared.dout[col]);
        });
        shared.dv[channel] = beta.value * z;
        if (channel < p.value_dim) set_element(p.dv, batch, token, head, channel, beta.value * z);
        __syncthreads();

        float dg = 0;
        for (int row = threadIdx.x / 32; row < p.key_dim; row += WARPS) {
            float of_q = 0, of_k = 0;
            for (int col = lane_index(), at = row * p.value_dim + col; col < p.value_dim;
                 col += 32, at += 32) {
                const float state = decayed(before[at]),
                            gradient = dstate[at] - shared.k[row] * shared.dv[col];
                of_q += (state + shared.k[row] * shared.written[col]) * shared.dout[col];
                of_k += dstate[at] * shared.written[col] - state * shared.dv[col];
                dg += gradient * state, dstate[at] = decayed(gradient);
            }
            of_q = reduce_lanes(of_q, 32, Sum{}), of_k = reduce_lanes(of_k, 32, Sum{});
            if (lane_index() == 0) dq[row] = p.scale * of_q, dk[row] = of_k;
        }
        const Vec<2> gates = reduce_row(Vec<2>{dg, z * r});
        if (channel == 0) set_element(p.dg, batch, token, head, 0, gates[0] * g.slope);
        if (channel == 0) set_element(p.dbeta, batch, token, head, 0, gates[1] * beta.slope);
        return gates[0];
    }
};

// Each thread moves its own elements. An absent source stands for zeros.
FL_DEVICE void copy_state(const fl_delta_problem &p, fl_rows from, fl_rows to) {
    for (int row = threadIdx.x / 32; to.data && row < p.key_dim; row += WARPS)
        for (int col = lane_index(); col < p.value_dim; col += 32)
            store<float>(to, row, col, from.data ? load<float, 1>(from, row, col) : Vec<1>{});
}

template <bool BACKWARD>
__global__ void __launch_bounds__(THREADS, 1) recurrence_kernel(const __grid_constant__ Recurrence job) {
    __shared__ Shared shared;
    const fl_delta_problem &p = job.p;
    const auto state = [&](int index) {
        return job.states + blockIdx.x * job.block_floats + (int64_t)index * p.key_dim * p.value_dim;
    };
    const auto matrix = [&](int index) { return fl_rows{state(index), p.value_dim, FL_FLOAT32}; };
    for (int64_t task = blockIdx.x; task < (int64_t)p.sequences.count * job.heads; task += gridDim.x) {
        const int head = (int)(task % job.heads);
        const fl_span span = span_of(p.sequences, (int)(task / job.heads));
        const auto own = [&](fl_rows all) { return fl_rows_from(all, task * p.key_dim, 0); };
        const auto token_at = [&](int token) { return Token(p, shared, span.batch, token, head); };
        if constexpr (!BACKWARD) {
            copy_state(p, own(p.initial), matrix(0));
            for (int token = span.first; token < span.end; token++) {
                const float out = token_at(token).advance(state(0), state(0));
                if (threadIdx.x < p.value_dim) set_element(p.out, span.batch, token, head, threadIdx.x, out);
            }
            copy_state(p, matrix(0), own(p.final));
            continue;
        }

        // The block's states are dstate, those within a window after its first, and each window's first.
        const int window = job.window, windows = (span.end - span.first + window - 1) / window;
        copy_state(p, own(p.initial), matrix(window));
        for (int i = 0; i < (windows - 1) * window; i++) {
            float *next = state(window + i / window + 1);
            token_at(span.first + i).advance(i % window ? next : state(window + i / window), next);
        }
        copy_state(p, own(p.dfinal), matrix(0));
        double da_log = 0, ddt_bias = 0;
        for (int index = windows - 1; index >= 0; index--) {
            const int first = span.first + index * window, rows = min(window, span.end - first);
            const auto before = [&](int row) { return state(row ? row : window + index); };
            for (int row = 0; row + 1 < rows; row++)
                token_at(first + row).advance(before(row), before(row + 1));
            for (int row = rows - 1; row >= 0; row--) {
                const int64_t at =
                    (((int64_t)span.batch * p.sequences.seq + first + row) * job.heads + head) * p.key_dim;
                const Token token = token_at(first + row);
                const float dg = token.retreat(before(row), state(0), job.dq + at, job.dk + at);
                da_log += dg * token.g.value, ddt_bias += dg * token.g.slope;
            }
        }
        copy_state(p, matrix(0), own(p.dinitial));
        if (threadIdx.x == 0)
            job.gate_sums[0][task] = (float)da_log, job.gate_sums[1][task] = (float)ddt_bias;
    }
}

// A warp adds up the value heads' shares of one token's dq or dk, and takes that back through the l2 norm.
__global__ void key_gradients_kernel(const __grid_constant__ Recurrence job) {
    const fl_delta_problem &p = job.p;
    const int64_t index = thread_in_grid() / 64, row = index / p.key_heads;
    if (row >= (int64_t)p.sequences.batch * p.sequences.seq) return;
    const bool is_k = warp_index() % 2;
    const int batch = (int)(row / p.sequences.seq), token = (int)(row % p.sequences.seq),
              head = (int)(index % p.key_heads);
    const float *shares = (is_k ? job.dk : job.dq) + index * p.group * p.key_dim;
    const auto input = [&](int channel) { return element(is_k ? p.k : p.q, batch, token, head, channel); };
    const auto gradient = [&](int channel) {
        float sum = 0;
        for (int member = 0; member < p.group; member++) sum += shares[(int64_t)member * p.key_dim + channel];
        return sum;
    };

    float squares = 0, radial = 0;
    for (int c = lane_index(); c < p.key_dim; c += 32)
        squares += input(c) * input(c), radial += input(c) * gradient(c);
    const float factor = l2_factor(p, reduce_lanes(squares, 32, Sum{}));
    radial = p.l2_norm ? reduce_lanes(radial, 32, Sum{}) * factor : 0;
    for (int c = lane_index(); c < p.key_dim; c += 32)
        set_element(is_k ? p.dk : p.dq, batch, token, head, c,
                    factor * (gradient(c) - radial * factor * input(c)));
}

} // namespace

fl_status run_recurrence(const fl_call *call, const fl_delta_problem &p, bool backward) {
    const fl_sequences &s = p.sequences;
    Recurrence job = {};
    job.p = p, job.heads = p.key_heads * p.group, job.window = (int)sqrtf((float)s.seq) + 1;
    job.block_floats = (backward ? job.window + s.seq / job.window + 1 : 1ll) * p.key_dim * p.value_dim;
    const int64_t tasks = (int64_t)s.count * job.heads, tokens = (int64_t)s.batch * s.seq;
    const int64_t room = fl_max(1, STATES_BYTES / (job.block_floats * sizeof(float)));
    const int64_t blocks = fl_min(tasks, fl_min(room, gpu_of(call).sm_count));

    const size_t shares = backward ? tokens * job.heads * p.key_dim * sizeof(float) : 0;
    const size_t sums = backward ? tasks * sizeof(float) : 0;
    const size_t bytes[] = {blocks * job.block_floats * sizeof(float), shares, shares, sums, sums};
    float *pieces[5];
    FL_TRY(fl_reserve(call, 5, bytes, (void **)pieces));
    job.states = pieces[0], job.dq = pieces[1], job.dk = pieces[2];
    job.gate_sums[0] = pieces[3], job.gate_sums[1] = pieces[4];

    FL_TRY(launch(call, backward ? recurrence_kernel<true> : recurrence_kernel<false>,
                  {blocks, dim3(THREADS)}, job));
    if (!backward) return FL_OK;
    FL_TRY(launch(call, key_gradients_kernel, grid_over(tokens * p.key_heads * 64), job));
    FL_TRY(sum_partials(call, job.gate_sums[0], s.count, job.heads, p.da_log));
    return sum_partials(call, job.gate_sums[1], s.count, job.heads, p.ddt_bias);
}

} // namespace fl::delta
