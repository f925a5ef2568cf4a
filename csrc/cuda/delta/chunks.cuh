// How the convolution and the delta rule cut sequences into chunks, with no help from the host.
//
// Each sequence starts a new chunk, and a document may start anywhere in one. A chunk has a *slot*, which is
// its place in a grid and in the workspace. Packed sequence i takes the slots from first token / CHUNK + i
// on, so the host can count the slots without reading cu_seqlens. Up to one for each sequence stays empty.
#pragma once

#include "cuda/tile.cuh"
#include "ops/delta.h"

namespace fl::delta {

constexpr int CHUNK = 64; // tokens

FL_INLINE int chunks_in(int tokens) { return (tokens + CHUNK - 1) / CHUNK; }

inline int64_t slot_count(const fl_sequences &s) {
    if (!s.cu_seqlens.data) return (int64_t)s.batch * chunks_in(s.seq);
    return s.count ? s.seq / CHUNK + s.count : 0;
}

// Whatever cu_seqlens holds, the spans lie within the tokens, and cover them.
FL_DEVICE fl_span span_of(const fl_sequences &s, int sequence) {
    if (!s.cu_seqlens.data) return {sequence, 0, s.seq};
    const auto boundary = [&](int i) {
        return i == 0         ? 0
               : i == s.count ? s.seq
                              : (int)fl_max(0, fl_min(fl_index_at(s.cu_seqlens, i), s.seq));
    };
    const int first = boundary(sequence);
    return {0, first, max(first, boundary(sequence + 1))};
}

struct Chunk {
    int sequence, slot;
    fl_span span;    // of the sequence
    int first, rows; // an empty slot has no rows

    // The chunk's rows of one head of a tensor, from channel `col` on.
    FL_DEVICE fl_rows of(fl_heads x, int head, int col = 0) const {
        return fl_rows_from(fl_head_rows(x, span.batch, head), first, col);
    }

    // Another chunk of the same sequence.
    FL_DEVICE Chunk plus(int chunks) const {
        const int token = first + chunks * CHUNK;
        return {sequence, slot + chunks, span, token, max(0, min(CHUNK, span.end - token))};
    }
};

FL_DEVICE Chunk first_chunk(const fl_sequences &s, int sequence) {
    const fl_span span = span_of(s, sequence);
    const int slot = s.cu_seqlens.data ? span.first / CHUNK + sequence : sequence * chunks_in(s.seq);
    return {sequence, slot, span, span.first, min(CHUNK, span.end - span.first)};
}

FL_DEVICE Chunk chunk_in(const fl_sequences &s, int slot) {
    int sequence = s.cu_seqlens.data ? 0 : slot / chunks_in(s.seq);
    for (int end = s.cu_seqlens.data ? s.count : 0; sequence + 1 < end;) {
        const int middle = sequence + (end - sequence) / 2;
        (first_chunk(s, middle).slot <= slot ? sequence : end) = middle;
    }
    const Chunk first = first_chunk(s, sequence);
    return first.plus(slot - first.slot);
}

// One of a call's results, which may be absent.
struct Result {
    fl_heads x;
    Extent extent;
};

inline Result matrix_result(fl_rows x, int64_t rows, int cols) {
    return {{x.data, 0, x.stride, 0, x.dtype}, {1, (int)rows, 1, cols}};
}

struct Results {
    Result of[8];
};

// Ends a call. If an untrusted cu_seqlens does not rise from 0 to the length, a kernel reports that, and
// zeroes the results: the host hears of it only after an optimizer may have used them.
fl_status check_boundaries(const fl_call *call, const fl_sequences &s, const Results &results);

} // namespace fl::delta
