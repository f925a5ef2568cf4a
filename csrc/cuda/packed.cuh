// A packed weight's codes and scales, as floats.
#pragma once

#include "cuda/vector.cuh"
#include "ops/packed.h"

namespace fl {

// A format has the codes of WIDE weights in WORDS words, and a Table for a block to keep in shared memory.
// Its `fill` is followed by a barrier. `scales` gives those at column `col` of rows row(0), row(1) and so on,
// and asks for all before it waits for any.

template <int COUNT, typename Function>
FL_DEVICE Vec<COUNT> tabulate(Function f) {
    Vec<COUNT> x;
    UNROLLED (i, COUNT) x[i] = f(i);
    return x;
}

struct FourBits {
    static constexpr int BITS = 4, WORDS = 1;

    // Selects among constants, since a table in memory would start a kernel with two misses in a row.
    static FL_DEVICE float value_of(const fl_packed &w, int code) {
        float nf4 = 0, fp4 = 0;
        UNROLLED (i, 16)
            if (code == i) nf4 = fl_code_values(FL_NF4_WEIGHT)[i], fp4 = fl_code_values(FL_FP4_WEIGHT)[i];
        return w.format == FL_NF4_WEIGHT ? nf4 : fp4;
    }

    struct Table {
        float values[16]; // each in a bank of its own, so no lookups conflict

        FL_DEVICE void fill(const fl_packed &w) {
            if (threadIdx.x < 16) values[threadIdx.x] = value_of(w, threadIdx.x);
        }
    };

    template <int COUNT, typename Row>
    static FL_DEVICE Vec<COUNT> scales(const fl_packed w, Row row, int col) {
        const auto block = [&](int i) { return fl_4bit_block_index(&w, row(i), col); };
        if (!w.scale_table)
            return tabulate<COUNT>([&](int i) { return __ldg((float *)w.scales.data + block(i)); });
        return tabulate<COUNT>([&](int i) {
            return fl_nested_scale(__ldg(w.scale_table + __ldg((uint8_t *)w.scales.data + block(i))),
                                   __ldg(w.group_scales + (uint64_t)block(i) / FL_SCALE_GROUP),
                                   __ldg(w.scale_offset));
        });
    }

    // The earlier weight of a byte is its high nibble.
    static FL_DEVICE Vec<WIDE> decode(const Table &table, const uint32_t *words, float scale) {
        Vec<WIDE> x;
        UNROLLED (i, WIDE) x[i] = table.values[words[0] >> 4 * (i ^ 1) & 15] * scale;
        return x;
    }
};

struct MxFourBits {
    static constexpr int BITS = 4, WORDS = 1;

    struct Table {
        float values[16];

        FL_DEVICE void fill(const fl_packed &) {
            UNROLLED (i, 16)
                if (threadIdx.x == i) values[i] = fl_code_values(FL_MXFP4_WEIGHT)[i];
        }
    };

    template <int COUNT, typename Row>
    static FL_DEVICE Vec<COUNT> scales(const fl_packed w, Row row, int col) {
        return tabulate<COUNT>([&](int i) {
            const uint8_t *exponent = (uint8_t *)w.scales.data + fl_4bit_block_index(&w, row(i), col);
            return __uint_as_float(fl_e8m0_bits(__ldg(exponent)));
        });
    }

    // The earlier weight of a byte is its low nibble.
    static FL_DEVICE Vec<WIDE> decode(const Table &table, const uint32_t *words, float scale) {
        return tabulate<WIDE>([&](int i) { return table.values[words[0] >> 4 * i & 15] * scale; });
    }
};

struct EightBits {
    static constexpr int BITS = 8, WORDS = 2;

    struct Table {
        FL_DEVICE void fill(const fl_packed &) {}
    };

    template <int COUNT, typename Row>
    static FL_DEVICE Vec<COUNT> scales(const fl_packed w, Row row, int col) {
        const auto stored = [&](auto type, int i) {
            return __ldg((decltype(type) *)w.scales.data + fl_8bit_block_index(&w, row(i), col));
        };
        if (w.scales.dtype == FL_FLOAT32) return tabulate<COUNT>([&](int i) { return stored(float{}, i); });
        if (w.scales.dtype == FL_FLOAT8_E8M0)
            return tabulate<COUNT>(
                [&](int i) { return __uint_as_float(fl_e8m0_bits(stored(uint8_t{}, i))); });
        return tabulate<COUNT>([&](int i) {
            const uint32_t bits = stored(uint16_t{}, i);
            return w.scales.dtype == FL_BFLOAT16 ? unpack_pair<nv_bfloat16>(bits).x
                                                 : unpack_pair<half>(bits).x;
        });
    }

    // The codes in the high byte of each half of a word.
    static FL_DEVICE float2 decode_pair(uint32_t spread) {
        const float2 pair = unpack_pair<half>(FL_E4M3_AS_FLOAT16(spread, 0x10001u));
        return {pair.x * FL_E4M3_GAIN, pair.y * FL_E4M3_GAIN};
    }

    static FL_DEVICE Vec<WIDE> decode(const Table &, const uint32_t *words, float scale) {
        Vec<WIDE> x;
        UNROLLED (i, WIDE / 2) {
            const float2 pair = decode_pair(__byte_perm(words[i / 2], 0, i % 2 ? 0x3424 : 0x1404));
            x[2 * i] = pair.x * scale, x[2 * i + 1] = pair.y * scale;
        }
        return x;
    }
};

// Calls `body` with a value of the weight's format.
template <typename Body>
auto with_format(const fl_packed &w, Body body) {
    if (w.format == FL_MXFP4_WEIGHT) return body(MxFourBits{});
    return fl_is_4bit(&w) ? body(FourBits{}) : body(EightBits{});
}

// Whether each run of `count` weights along a row has one scale, and all can be read in aligned words and
// packs.
inline bool has_whole_runs(const fl_packed &w, int count) {
    return w.cols % count == 0 && (int64_t)1 << w.col_shift >= count && (uintptr_t)w.codes % 16 == 0 &&
           (uintptr_t)w.scales.data % 4 == 0;
}

} // namespace fl
