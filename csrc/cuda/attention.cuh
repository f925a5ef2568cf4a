// What the two directions of attention share: the order of blocks, scores, and intervals of keys.
#pragma once

#include <limits.h>

#include "cuda/tile.cuh"
#include "ops/mask.h"

namespace fl {

// Maps blockIdx to a head and one of its tiles, where tile 0 is the most work under a causal mask. Heads are
// taken a section at a time, and within a section the longest tiles go first. A section is large enough to
// even out the multiprocessors, and no larger, so that the blocks running together share their operands in
// L2.
struct Schedule {
    int heads, tiles, section_heads;

    // `heads` counts over the batch. Each `together` of them read the same data.
    Schedule(const Gpu &gpu, int heads, int tiles, int together) : heads(heads), tiles(tiles) {
        const int64_t sections = fl_max(1, blocks() / (4 * gpu.multiprocessors));
        section_heads = (int)fl_round_up(fl_ceil_div(heads, sections), together);
    }

    int64_t blocks() const { return (int64_t)heads * tiles; }

    struct Job {
        int head, tile;
    };

    FL_DEVICE Job job() const {
        const unsigned first = blockIdx.x / (section_heads * tiles) * section_heads;
        const unsigned index = blockIdx.x - first * tiles, count = min(section_heads, heads - (int)first);
        return {uniform(first + index % count), uniform(index / count)};
    }
};

// A score, in powers of two, is `to_log2` times the product q k, or with a softcap times tanh(`to_tanh` q k).
struct ScoreScale {
    float to_tanh, to_log2;

    explicit ScoreScale(const fl_attention_problem &p)
        : to_tanh(p.softcap > 0 ? p.scale / p.softcap : 0),
          to_log2((p.softcap > 0 ? p.softcap : p.scale) * FL_LOG2E) {}

    FL_DEVICE bool capped() const { return to_tanh > 0; }

    FL_DEVICE float cap(float product) const {
        float x = product * to_tanh;
        asm("tanh.approx.f32 %0, %0;" : "+f"(x));
        return x;
    }
};

// Calls `body` with the tile width that holds `dim` channels, as a type.
template <typename Body>
fl_status with_tile_dim(int dim, Body body) {
    if (dim <= 64) return body(std::integral_constant<int, 64>{});
    if (dim <= 128) return body(std::integral_constant<int, 128>{});
    return body(std::integral_constant<int, 256>{});
}

// ---- Intervals ----

// The empty interval that leaves a hull unchanged.
FL_DEVICE fl_interval nothing() { return {INT_MAX, 0}; }
FL_DEVICE bool is_empty(fl_interval x) { return x.first >= x.end; }
FL_DEVICE bool contains(fl_interval x, int i) { return x.first <= i && i < x.end; }
FL_DEVICE bool covers(fl_interval x, int first, int count) {
    return x.first <= first && first + count <= x.end;
}
FL_DEVICE bool touches(fl_interval x, int first, int count) {
    return x.first < first + count && first < x.end;
}
FL_DEVICE fl_interval hull(fl_interval a, fl_interval b) {
    return {min(a.first, b.first), max(a.end, b.end)};
}

// Bit i tells whether x contains first + i.
FL_DEVICE unsigned bits_of(fl_interval x, int first) {
    const auto below = [](int count) { return __funnelshift_lc(ALL_LANES, 0, max(count, 0)); };
    return below(x.end - first) & ~below(x.first - first);
}

FL_DEVICE fl_interval warp_hull(fl_interval x) {
    if (is_empty(x)) x = nothing();
    return {__reduce_min_sync(ALL_LANES, x.first), __reduce_max_sync(ALL_LANES, x.end)};
}

template <int WARPS>
FL_DEVICE fl_interval block_hull(fl_interval x) {
    __shared__ fl_interval of_warp[WARPS];
    x = warp_hull(x);
    if (lane_index() == 0) of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    UNROLLED (warp, WARPS) x = hull(x, of_warp[warp]);
    __syncthreads();
    return {uniform(x.first), uniform(x.end)};
}

// One batch entry's row of key_mask, or null.
FL_DEVICE const uint8_t *key_mask_of(const fl_mask &mask, int batch) {
    return mask.key_mask ? mask.key_mask + batch * mask.key_mask_stride : nullptr;
}

} // namespace fl
