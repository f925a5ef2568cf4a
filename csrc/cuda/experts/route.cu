// A router's choice of experts, and the gradient of its logits. A warp takes a token: lane k ends up with
// slot k, and each lane looks after every 32nd expert.
#include "cuda/tile.cuh"

namespace fl {
namespace {

constexpr int WARPS = 4;
static_assert(FL_MAX_TOP_K <= 32, "a slot has a lane");

// Keys are integers in the order of the scores, so that one instruction finds a warp's best. These two lie
// below the key of any float.
constexpr unsigned TAKEN = 0, IN_DROPPED_GROUP = 1;

FL_DEVICE unsigned key_of(float score) {
    const unsigned bits = score == 0 ? 0 : __float_as_uint(score); // -0 ties with 0
    return score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

FL_DEVICE float score_of(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// A token's scores, in its warp's shared memory.
FL_DEVICE void find_scores(const fl_route_problem &p, int64_t token, float *scores) {
    const float *logits = (const float *)p.logits.data + token * p.logits.stride;
    float most = -INFINITY, sum = 0;
#pragma unroll 4
    for (int e = lane_index(); e < p.experts; e += 32) {
        const Vec<1> x = {logits[e]};
        scores[e] = (p.rounding == FL_BFLOAT16  ? rounded<nv_bfloat16>(x)
                     : p.rounding == FL_FLOAT16 ? rounded<half>(x)
                                                : x)[0];
        most = fmaxf(most, scores[e]);
    }
    most = reduce_lanes(most, 32, Max{});
    for (int e = lane_index(); e < p.experts; e += 32)
        sum += scores[e] = p.is_sigmoid ? 1 / (1 + expf(-scores[e])) : expf(scores[e] - most);
    sum = reduce_lanes(sum, 32, Sum{});
    if (!p.is_sigmoid)
        for (int e = lane_index(); e < p.experts; e += 32) scores[e] /= sum;
    __syncwarp();
}

// Lane g scores group g. Each starts at a different member, and so in a different bank.
FL_DEVICE void drop_groups(const fl_route_problem &p, unsigned *keys) {
    const int lane = lane_index(), size = p.experts / p.groups;
    unsigned best = TAKEN, second = TAKEN, own = TAKEN;
    __syncwarp();
    if (lane < p.groups) {
        for (int i = 0, member = lane % size; i < size; i++, member = member + 1 < size ? member + 1 : 0) {
            const unsigned key = keys[lane * size + member];
            second = max(second, min(best, key)), best = max(best, key);
        }
        own = p.group_best == 2 && size > 1 ? key_of(score_of(best) + score_of(second)) : best;
    }
    int better = 0;
    for (int group = 0; group < p.groups; group++) {
        const unsigned other = __shfl_sync(ALL_LANES, own, group);
        better += other > own || (other == own && group < lane);
    }
    const unsigned kept = __ballot_sync(ALL_LANES, better < p.kept_groups);
    __syncwarp();
    for (int e = lane; e < p.experts; e += 32)
        if (!(kept >> e / size & 1)) keys[e] = IN_DROPPED_GROUP;
}

// Returns the expert of the lane's slot.
FL_DEVICE int choose(const fl_route_problem &p, unsigned *keys) {
    int chosen = 0;
    for (int slot = 0; slot < p.top_k; slot++) {
        unsigned best = TAKEN, own = ~0u;
        for (int e = lane_index(); e < p.experts; e += 32)
            if (keys[e] > best) best = keys[e], own = e;
        const bool ties = best == __reduce_max_sync(ALL_LANES, best);
        const unsigned winner = __reduce_min_sync(ALL_LANES, ties ? own : ~0u);
        if (own == winner) keys[winner] = TAKEN;
        if (lane_index() == slot) chosen = winner;
    }
    return chosen;
}

__global__ void __launch_bounds__(32 * WARPS)
    route_forward_kernel(const __grid_constant__ fl_route_problem p) {
    extern __shared__ float of_warps[]; // each has its scores, and then its keys
    float *scores = of_warps + 2 * p.experts * warp_index();
    unsigned *keys = (unsigned *)scores + p.experts;
    const int64_t token = (int64_t)blockIdx.x * WARPS + warp_index(), pair = token * p.top_k + lane_index();
    follow_previous_kernel();
    if (token >= p.tokens) return;

    find_scores(p, token, scores);
    for (int e = lane_index(); e < p.experts; e += 32)
        keys[e] = key_of(scores[e] + (p.choice_bias.data ? load_any<1>(p.choice_bias, 0, e)[0] : 0));
    if (p.groups > 1) drop_groups(p, keys);
    const int expert = choose(p, keys);

    const bool has_slot = lane_index() < p.top_k;
    const float score = has_slot ? scores[expert] : 0;
    const float total = p.normalises ? reduce_lanes(score, 32, Sum{}) + p.eps : 1;
    if (has_slot) p.indices[pair] = expert, p.weights[pair] = score / total * p.scale;
}

// With s a chosen score and ds its gradient, a sigmoid's logit gets ds s (1 - s). A softmax's gets ds s, and
// every logit loses its score times the sum of those.
__global__ void __launch_bounds__(32 * WARPS)
    route_backward_kernel(const __grid_constant__ fl_route_problem p) {
    extern __shared__ float of_warps[];
    float *row = of_warps + p.experts * warp_index(); // the scores, and then the logits' gradients
    const int64_t token = (int64_t)blockIdx.x * WARPS + warp_index(), pair = token * p.top_k + lane_index();
    follow_previous_kernel();
    if (token >= p.tokens) return;

    const int expert = lane_index() < p.top_k ? p.indices[pair] : -1;
    const bool has_slot = expert >= 0 && expert < p.experts;
    const float dweight = has_slot ? p.dweights[pair] * p.scale : 0;
    find_scores(p, token, row);
    const float score = has_slot ? row[expert] : 0;
    float dscore = dweight, sum = reduce_lanes(dweight * score, 32, Sum{});
    if (p.normalises) {
        // All of the sum cancels but eps's part, and adding it up again would leave only rounding errors.
        const float total = reduce_lanes(score, 32, Sum{}) + p.eps, mean = sum / total;
        dscore = (dweight - mean) / total, sum = mean * p.eps / total;
    }

    __syncwarp();
    for (int e = lane_index(); e < p.experts; e += 32) row[e] = p.is_sigmoid ? 0 : -row[e] * sum;
    __syncwarp();
    if (has_slot) row[expert] = score * (p.is_sigmoid ? dscore * (1 - score) : dscore - sum);
    __syncwarp();
    for (int e = lane_index(); e < p.experts; e += 32) store_any(p.dlogits, token, e, Vec<1>{row[e]});
}

} // namespace

fl_status route(const fl_call *call, const fl_route_problem *p) {
    const int shared_bytes = WARPS * (p->dweights ? 1 : 2) * p->experts * sizeof(float);
    const Grid grid = {fl_ceil_div(p->tokens, WARPS), dim3(32 * WARPS), shared_bytes, EARLY};
    return launch(call, p->dweights ? route_backward_kernel : route_forward_kernel, grid, *p);
}

} // namespace fl
