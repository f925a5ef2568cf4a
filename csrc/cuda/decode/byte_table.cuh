// Decodes packed weights into the tensor cores' left side. Decoding is the limit, so a byte takes only two
// instructions: one for its address in a table, and one to load what it stands for. Scales multiply the sums.
#pragma once

#include "cuda/packed.cuh"
#include "cuda/tile.cuh"

namespace fl {

constexpr int SCALE_RUN = 64; // weights along a row that must share a scale
static_assert(SCALE_RUN > FL_MX_BLOCK, "this is what keeps MXFP4 from the kernels that use a ByteTable");

template <typename T, typename Format>
struct ByteTable {
    // A pair of 4-bit weights, or an 8-bit one in the low half. Each lane has a copy in its own bank.
    uint32_t entries[256][32];

    // A barrier must follow.
    FL_DEVICE void fill(const fl_packed &w) {
        if (threadIdx.x >= 256) return;
        const uint32_t byte = threadIdx.x;
        uint32_t entry;
        if constexpr (Format::BITS == 4) {
            const float low = FourBits::value_of(w, byte % 16);
            entry = pack_pair<T>(__shfl_sync(ALL_LANES, low, byte / 16), low);
        } else {
            entry = pack_pair<T>(EightBits::decode_pair(byte << 8).x, 0);
        }
        UNROLLED (i, 8) ((uint4 *)entries[byte])[(byte + i) % 8] = {entry, entry, entry, entry};
    }

    // dp4a picks the byte, multiplies it by an entry's size and adds the base, all in one.
    FL_DEVICE uint32_t entry(const uint32_t *codes, int byte) const {
        const uint32_t own = shared_address(&entries[0][lane_index()]);
        return *(const uint32_t *)__cvta_shared_to_generic(
            __dp4a(codes[byte / 4], 128u << byte % 4 * 8, own));
    }

    // Weights [4 step, 4 step + 4) of those that a lane has of its two rows. A sum's order is free, so the
    // right side is whatever four elements of x they meet.
    FL_DEVICE Fragment fragment(const uint32_t *upper, const uint32_t *lower, int step) const {
        Fragment f;
        UNROLLED (i, 4) {
            const uint32_t *codes = i % 2 ? lower : upper;
            const int pair = 2 * step + i / 2;
            f.r[i] = Format::BITS == 4
                         ? entry(codes, pair)
                         : __byte_perm(entry(codes, 2 * pair), entry(codes, 2 * pair + 1), 0x5410);
        }
        return f;
    }
};

} // namespace fl
