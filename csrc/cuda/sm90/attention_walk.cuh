// The order of the jobs of Hopper's backward pass of attention, and of each job's steps.
//
// L2's throughput bounds that kernel, and it holds Q, dO and dQ for only a few steps, so jobs must pass the
// same queries at the same time.
#pragma once

#include "cuda/attention/attention_workspace.cuh"

namespace fl::sm90 {

// Short jobs end so often that a head's, claimed one after another, start together. Long ones go in sections
// of two rounds, which pair the longest with the shortest. On an H100 the two tie at about 2048 keys.
inline Schedule schedule_for(const fl_attention_problem &p, int heads, int tiles, int sm_count) {
    const fl_mask &mask = p.mask;
    const bool are_short = mask.k_len < 2048 || mask.cu_seqlens_q.data || mask.key_range ||
                           (mask.window > 0 && mask.window < mask.k_len / 2);
    return are_short && (int64_t)heads * tiles > 2 * sm_count
               ? Schedule::head_by_head(heads, tiles, sm_count)
               : Schedule::in_sections(heads, tiles, 2 * sm_count);
}

// The order in which a job visits its tiles of queries.
struct Walk {
    fl_interval tiles;
    int tile, direction;

    // A section's first round starts together, so it walks down from the last query; its second ends
    // together, so it walks up to it. Sliding windows share no end: they start at a multiple of their length,
    // and wrap round.
    FL_DEVICE Walk(fl_interval tiles, bool second_round, bool slides)
        : tiles(tiles), direction(second_round ? 1 : -1) {
        const int length = tiles.end - tiles.first;
        tile = slides ? (tiles.end - 1) / length * length : second_round ? tiles.first : tiles.end - 1;
    }

    FL_DEVICE void advance() {
        tile += direction;
        tile = tile < tiles.first ? tiles.end - 1 : tile == tiles.end ? tiles.first : tile;
    }
};

// Of one tile of queries, counting only the strips that see some of a tile of keys.
template <typename S>
FL_DEVICE Span span_of(const Span *spans, int query_tile, int first_key) {
    Span all = {nothing(), false};
    UNROLLED (i, S::STRIPS) {
        const Span strip = spans[query_tile * S::STRIPS + i];
        if (touches(strip.keys, first_key, S::KEYS)) all.keys = hull(all.keys, strip.keys);
        all.blind |= strip.blind;
    }
    return all;
}

// The tiles of queries that see a tile of keys: their hull, their number, and the hull of all that they see.
struct Audience {
    fl_interval tiles, keys;
    int count;
};

// A job waits for this search, so in a long row it looks only as far as a window reaches.
template <typename S>
FL_DEVICE Audience audience_of(const fl_mask &mask, const Span *spans, int strips, int first_key) {
    fl_interval near = {0, strips / S::STRIPS};
    if (mask.window > 0 && !mask.cu_seqlens_q.data) {
        const int64_t own_query = (int64_t)first_key + mask.q_len - mask.k_len;
        near = {(int)(fl_max(own_query - mask.window, 0) / S::QUERIES),
                (int)fl_min((own_query + S::KEYS + mask.window) / S::QUERIES + 1, near.end)};
    }
    Audience own = {nothing(), nothing(), 0};
    for (int tile = near.first + lane_index(); tile < near.end; tile += 32)
        if (const Span span = span_of<S>(spans, tile, first_key); !is_empty(span.keys))
            own = {hull(own.tiles, {tile, tile + 1}), hull(own.keys, span.keys), own.count + 1};
    return {warp_hull(own.tiles), warp_hull(own.keys), __reduce_add_sync(ALL_LANES, own.count)};
}

} // namespace fl::sm90
