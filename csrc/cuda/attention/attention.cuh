// What all attention kernels share: the order of jobs, scores, and intervals of keys.
#pragma once

#include <limits.h>

#include "cuda/fp8.cuh"
#include "cuda/tile.cuh"
#include "ops/dropout.h"
#include "ops/mask.h"

namespace fl {

// The families. attention.cu chooses between them.
namespace portable {
fl_status attention_forward(const fl_call *, const fl_attention_problem &);
fl_status attention_backward(const fl_call *, const fl_attention_problem &);
} // namespace portable

namespace sm90 {
fl_status attention_forward(const fl_call *, const fl_attention_problem &);
fl_status attention_backward(const fl_call *, const fl_attention_problem &);
} // namespace sm90

namespace decode {
fl_status attention_forward(const fl_call *,
                            const fl_attention_problem &); // without dropout, cu_seqlens or a cast
} // namespace decode

// Orders the jobs, each a head and one of its tiles, where tile 0 is the most work under a causal mask. Heads
// are taken a section at a time, and within a section the longest tiles go first. Large sections even out the
// SMs; in small ones, the jobs that run together share more of their operands in L2.
struct Schedule {
    int heads, tiles; // `heads` counts over the batch
    int section_heads;
    int single_heads; // they come first, and each is a section of its own

    // Sections of about `section_jobs`. Each `together` heads read the same data.
    static Schedule in_sections(int heads, int tiles, int section_jobs, int together = 1) {
        const int64_t sections = fl_max(1, ((int64_t)heads * tiles + section_jobs / 2) / section_jobs);
        return {heads, tiles, (int)fl_round_up(fl_ceil_div(heads, sections), together), 0};
    }

    // One head after another, but for a last section of about `section_jobs`.
    static Schedule head_by_head(int heads, int tiles, int section_jobs) {
        const int section_heads = (int)fl_min(heads, fl_ceil_div(section_jobs, fl_max(tiles, 1)));
        return {heads, tiles, section_heads, heads - section_heads};
    }

    __host__ __device__ int64_t jobs() const { return (int64_t)heads * tiles; }

    struct Job {
        int head, tile;
        int rank; // within its section
    };

    FL_DEVICE Job job(unsigned index) const {
        const unsigned head = index / tiles;
        const bool single = head < single_heads;
        const unsigned first = single ? head : head - (head - single_heads) % section_heads;
        const unsigned rank = index - first * tiles,
                       count = single ? 1 : min(section_heads, heads - (int)first);
        return {uniform(first + rank % count), uniform(rank / count), (int)rank};
    }
};

inline Extent query_extent(const fl_attention_problem &p) { return {p.batch, p.mask.q_len, p.heads, p.dim}; }
inline Extent key_extent(const fl_attention_problem &p) { return {p.batch, p.mask.k_len, p.kv_heads, p.dim}; }
inline Extent value_extent(const fl_attention_problem &p) {
    return {p.batch, p.mask.k_len, p.kv_heads, p.v_dim};
}
inline Extent out_extent(const fl_attention_problem &p) { return {p.batch, p.mask.q_len, p.heads, p.v_dim}; }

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

// A query's word for fl_is_dropped. `head` counts over the batch.
FL_DEVICE uint32_t dropout_word(const fl_attention_problem &p, int head, int query) {
    return fl_dropout_word(__ldg(p.dropout.seed), (unsigned)head * p.mask.q_len + query);
}

// ---- Tile widths ----

constexpr int MAX_TILE_WIDTH = 512; // wider keys have only the decode kernels

// The width of the tiles that hold a head of q or k, if there is a choice of all.
inline int tile_width(const fl_attention_problem &p) {
    const int larger = (int)fl_max(p.dim, p.v_dim);
    if (larger > 128 && larger <= 192 && p.v_dim <= 128) return 192;
    return larger <= 64 ? 64 : larger <= 128 ? 128 : larger <= 256 ? 256 : 512;
}

// And of those that then hold a head of v.
constexpr int value_width(int width) { return width == 192 ? 128 : width; }

// The parts of those channels that go to different blocks, since registers hold only 256.
constexpr int slices_of(int width) { return width > 256 ? 2 : 1; }

// Calls `body` with a value of the dtype, and with the first of the widths that is at least `width` as a
// type.
template <int WIDTH, int... WIDER, typename Body>
fl_status with_type_and_width(fl_dtype dtype, int width, Body body) {
    if constexpr (sizeof...(WIDER) > 0)
        if (width > WIDTH) return with_type_and_width<WIDER...>(dtype, width, body);
    return with_half_type(dtype, [&](auto type) { return body(type, std::integral_constant<int, WIDTH>{}); });
}

template <typename Body>
fl_status with_type_and_any_width(fl_dtype dtype, int width, Body body) {
    return with_type_and_width<64, 128, 192, 256, 512>(dtype, width, body);
}

// For kernels that hold all heads in tiles of one width, up to 256.
template <typename Body>
fl_status with_type_and_dim(const fl_attention_problem &p, Body body) {
    return with_type_and_width<64, 128, 256>(p.q.dtype, tile_width(p), body);
}

// ---- Intervals ----

// The empty interval that leaves a hull unchanged.
FL_DEVICE fl_interval nothing() { return {INT_MAX, 0}; }
FL_DEVICE bool is_empty(fl_interval x) { return x.first >= x.end; }
FL_DEVICE fl_interval or_nothing(fl_interval x) { return is_empty(x) ? nothing() : x; }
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
    x = or_nothing(x);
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

// ---- Masks ----

// How many keys a query may see, to choose tiles by. Beside ranges, a window gives the longest document.
inline int64_t likely_keys(const fl_mask &mask) {
    if (mask.window <= 0) return mask.k_len;
    return fl_min(mask.k_len, mask.causal || mask.key_range ? mask.window : 2ll * mask.window - 1);
}

// One batch entry's row of key_mask, or null.
FL_DEVICE const uint8_t *key_mask_of(const fl_mask &mask, int batch) {
    return mask.key_mask ? mask.key_mask + batch * mask.key_mask_stride : nullptr;
}

// By key_mask. A key outside the tensor is not.
FL_DEVICE bool is_hidden(const fl_mask &mask, int batch, int key) {
    return mask.key_mask && (unsigned)key < mask.k_len && !key_mask_of(mask, batch)[key];
}

struct Padding {
    fl_interval unpadded; // from the first key that key_mask keeps to its last
    bool holes;           // whether it hides any between them
};

template <int WARPS>
FL_DEVICE Padding padding_of(const fl_mask &mask, int batch) {
    const uint8_t *kept = key_mask_of(mask, batch);
    if (!kept) return {{0, mask.k_len}, false};
    fl_interval unpadded = nothing();
    for (int key = threadIdx.x; key < mask.k_len; key += 32 * WARPS)
        if (kept[key]) unpadded = hull(unpadded, {key, key + 1});
    unpadded = block_hull<WARPS>(unpadded);
    bool hole = false;
    for (int key = threadIdx.x; key < mask.k_len; key += 32 * WARPS)
        hole |= contains(unpadded, key) && !kept[key];
    return {unpadded, __syncthreads_or(hole) != 0};
}

// With bad boundaries no query sees a key. The result is NaN, unless a backward pass is to follow: then it is
// zero, since NaN would reach the weights before the host hears of the fault.
FL_DEVICE bool hides_bad_boundaries(const fl_attention_problem &p) { return p.lse != nullptr; }

// The host cannot read boundaries that live on the GPU, so each block checks them all.
template <int WARPS>
FL_DEVICE bool boundaries_are_valid(const fl_mask &mask, Fault *fault) {
    if (!mask.cu_seqlens_q.data) return true;
    bool valid = true;
    const auto check = [&](fl_indices boundaries, int i, int length) {
        if (fl_boundary_is_valid(boundaries, i, length)) return;
        if (blockIdx.x == 0) report_fault(fault, Fault::BOUNDARY, fl_index_at(boundaries, i), length);
        valid = false;
    };
    for (int i = threadIdx.x; i <= mask.sequences; i += 32 * WARPS)
        check(mask.cu_seqlens_q, i, mask.q_len), check(mask.cu_seqlens_k, i, mask.k_len);
    return __syncthreads_and(valid);
}

} // namespace fl
