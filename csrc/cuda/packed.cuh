// A packed weight's codes and scales, as floats. Loading is apart from decoding, so that a kernel can ask for
// the bits well before it needs them.
#pragma once

#include "cuda/vector.cuh"
#include "ops/packed.h"

namespace fl {

// A scale from the low bits of `stored`. `group_scale` counts only if scales are quantised.
FL_DEVICE float decode_scale(const fl_packed &w, uint32_t stored, float group_scale) {
    if (w.scale_table)
        return fl_nested_scale(__ldg(w.scale_table + (stored & 255)), group_scale, __ldg(w.scale_offset));
    if (w.scales.dtype == FL_FLOAT32) return __uint_as_float(stored);
    if (w.scales.dtype == FL_FLOAT8_E8M0) return __uint_as_float(fl_e8m0_bits(stored & 255));
    return w.scales.dtype == FL_BFLOAT16 ? unpack_pair<nv_bfloat16>(stored).x : unpack_pair<half>(stored).x;
}

struct StoredScale {
    uint32_t bits;
    float group_scale;

    static FL_DEVICE StoredScale of(const fl_packed &w, int64_t block) {
        const void *scales = w.scales.data;
        if (w.scale_table)
            return {((const uint8_t *)scales)[block], w.group_scales[(uint64_t)block / FL_SCALE_GROUP]};
        if (w.scales.dtype == FL_FLOAT32) return {((const uint32_t *)scales)[block], 0};
        if (w.scales.dtype == FL_FLOAT8_E8M0) return {((const uint8_t *)scales)[block], 0};
        return {((const uint16_t *)scales)[block], 0};
    }
};

// A format has the codes of WIDE weights in WORDS words, and a Table for a block to keep in shared memory.
// Its `fill` is followed by a barrier.

struct FourBits {
    static constexpr int BITS = 4, WORDS = 1;

    struct Table {
        float values[16]; // each in a bank of its own, so no lookups conflict

        FL_DEVICE void fill(const fl_packed &w) {
            if (threadIdx.x < 16) values[threadIdx.x] = fl_code_values(&w)[threadIdx.x];
        }
    };

    // The earlier weight of a byte is its high nibble.
    static FL_DEVICE Vec<WIDE> decode(const Table &table, const uint32_t *words, float scale) {
        Vec<WIDE> x;
        UNROLLED (i, WIDE) x[i] = table.values[words[0] >> 4 * (i ^ 1) & 15] * scale;
        return x;
    }
};

struct EightBits {
    static constexpr int BITS = 8, WORDS = 2;

    struct Table {
        FL_DEVICE void fill(const fl_packed &) {}
    };

    static FL_DEVICE Vec<WIDE> decode(const Table &, const uint32_t *words, float scale) {
        Vec<WIDE> x;
        UNROLLED (i, WIDE / 2) {
            const uint32_t spread = __byte_perm(words[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
            const float2 pair = unpack_pair<half>(FL_E4M3_AS_FLOAT16(spread, 0x10001u));
            x[2 * i] = pair.x * FL_E4M3_GAIN * scale, x[2 * i + 1] = pair.y * FL_E4M3_GAIN * scale;
        }
        return x;
    }
};

// Calls `body` with a value of the weight's format.
template <typename Body>
fl_status with_format(const fl_packed &w, Body body) {
    return fl_is_4bit(&w) ? body(FourBits{}) : body(EightBits{});
}

// Whether each run of `count` weights along a row has one scale, and all can be read in aligned words and
// packs.
inline bool has_whole_runs(const fl_packed &w, int count) {
    return w.cols % count == 0 && (int64_t)1 << w.col_shift >= count && (uintptr_t)w.codes % 16 == 0 &&
           (uintptr_t)w.scales.data % 4 == 0;
}

} // namespace fl
