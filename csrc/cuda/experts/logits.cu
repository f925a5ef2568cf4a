// A router's logits in a decode step, with the norm before them.
//
// There are too few weights to keep memory busy, so this is all latency. A block takes one token and a few
// experts, and a thread one pack of each, which it has loaded by the time that the token exists.
#include "cuda/elementwise/norm.cuh"

namespace fl {
namespace {

constexpr int OUTPUTS = 4, MOST_THREADS = FL_MAX_ROUTER_WIDTH / WIDE;

template <typename T, typename Weight>
__global__ void __launch_bounds__(MOST_THREADS)
    logits_kernel(const __grid_constant__ fl_router_logits_problem p, int outputs, int across) {
    const int token = blockIdx.x / across, first = blockIdx.x % across * OUTPUTS, col = threadIdx.x * WIDE;
    const bool is_inside = col < p.width;
    const auto row_of = [&](int i, const fl_weights *&part) {
        const int output = min(first + i, outputs - 1), second = output >= p.parts[0].outputs;
        part = &p.parts[second];
        return output - second * (int)p.parts[0].outputs;
    };
    const fl_weights *part;
    Pack<Weight, WIDE> weights[OUTPUTS] = {};
    Pack<T, WIDE> gains = {};
    if (is_inside) {
        UNROLLED (i, OUTPUTS) {
            const int row = row_of(i, part);
            weights[i] = pack_at<Weight, WIDE>(part->weight, row, col);
        }
        gains = pack_at<T, WIDE>(p.gain, 0, col);
    }
    const int own_row = row_of(threadIdx.x % OUTPUTS, part);
    float logit = part->bias.data ? load_any<1>(part->bias, 0, own_row)[0] : 0;
    follow_previous_kernel();

    Vec<WIDE> x = is_inside ? load<T, WIDE>(p.x, token, col) : Vec<WIDE>{};
    Vec<1> squares = {};
    UNROLLED (j, WIDE) squares[0] += x[j] * x[j];
    const float rstd = rsqrtf(reduce_row(squares)[0] / p.width + p.eps);
    UNROLLED (j, WIDE) x[j] = is_inside ? x[j] * rstd : 0;
    x = rounded<T>(times_gain<T>(x, gain_of(p.gain, unpack(gains), p.gain_offset), p.cast_before_weight));
    if (is_inside && first == 0) store<T>(p.normed, token, col, x);

    Vec<OUTPUTS> sums = {};
    UNROLLED (i, OUTPUTS)
        UNROLLED (j, WIDE) sums[i] += x[j] * unpack(weights[i])[j];
    sums = reduce_row(sums);
    UNROLLED (i, OUTPUTS)
        if (threadIdx.x == i && first + i < outputs)
            store<float>(p.logits, token, first + i, Vec<1>{logit + sums[i]});
}

} // namespace

fl_status router_logits(const fl_call *call, const fl_router_logits_problem *p) {
    const int64_t outputs = p->parts[0].outputs + p->parts[1].outputs, across = fl_ceil_div(outputs, OUTPUTS);
    const Grid grid = {p->rows * across, dim3((int)fl_round_up(p->width / WIDE, 32)), 0, EARLY};
    return with_half_type(p->x.dtype, [&](auto type) {
        using T = decltype(type);
        const auto kernel =
            p->parts[0].weight.dtype == FL_FLOAT32 ? logits_kernel<T, float> : logits_kernel<T, T>;
        return launch(call, kernel, grid, *p, (int)outputs, (int)across);
    });
}

} // namespace fl
