/* The meaning of an attention mask, for every back end: each query sees one interval of keys, less the holes
 * in key_mask. Intervals are clamped, so no value in a mask tensor can lead a kernel out of bounds. */
#ifndef FUSEDLM_MASK_H
#define FUSEDLM_MASK_H

#include "ops/problems.h"

/* Keys [first, end); {0, 0} when empty. */
typedef struct {
    int first, end;
} fl_interval;

FL_INLINE bool fl_boundary_is_valid(fl_indices boundaries, int i, int length) {
    int64_t value = fl_index_at(boundaries, i);
    return value <= length && (i == 0 ? value == 0 : value >= fl_index_at(boundaries, i - 1));
}

/* The sequence that holds `query`, or mask->sequences if it lies past the last boundary. */
FL_INLINE int fl_sequence_of(const fl_mask *mask, int query) {
    int low = 0, high = mask->sequences;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (fl_index_at(mask->cu_seqlens_q, middle + 1) <= query)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* `unpadded` runs from this batch entry's first key that key_mask keeps to its last. */
FL_INLINE fl_interval fl_visible_keys(const fl_mask *mask, int batch, int query, fl_interval unpadded) {
    const fl_interval none = {0, 0};
    int64_t first = unpadded.first, end = unpadded.end;
    int64_t own_key = (int64_t)query + mask->k_len - mask->q_len;

    if (mask->cu_seqlens_q.data) {
        int sequence = fl_sequence_of(mask, query);
        if (sequence == mask->sequences) return none;
        int64_t keys_end = fl_index_at(mask->cu_seqlens_k, sequence + 1);
        own_key = query + keys_end - fl_index_at(mask->cu_seqlens_q, sequence + 1);
        first = fl_max(first, fl_index_at(mask->cu_seqlens_k, sequence));
        end = fl_min(end, keys_end);
    }
    if (mask->key_range) {
        const int32_t *range = mask->key_range + batch * mask->key_range_stride + 2 * (int64_t)query;
        first = fl_max(first, range[0]);
        end = fl_min(end, range[1]);
    }
    if (mask->causal) end = fl_min(end, own_key + 1);
    if (mask->window > 0) {
        first = fl_max(first, own_key - mask->window + 1);
        end = fl_min(end, own_key + mask->window);
    }
    if (first >= end) return none;
    fl_interval visible = {(int)first, (int)end};
    return visible;
}

#endif
