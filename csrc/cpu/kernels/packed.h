/* Vectors from the rows of a packed weight. */
#ifndef FUSEDLM_CPU_PACKED_H
#define FUSEDLM_CPU_PACKED_H

#include "cpu/kernels/rows.h"
#include "ops/packed.h"

typedef uint8_t bvec __attribute__((vector_size(LANES)));
typedef uint8_t half_bvec __attribute__((vector_size(LANES / 2)));
typedef uint64_t pair_vec __attribute__((vector_size(4 * LANES)));

FL_INLINE float block_scale(const fl_packed *w, int64_t block) {
    const uint8_t *bytes = w->scales.data;
    if (w->scale_table)
        return fl_nested_scale(w->scale_table[bytes[block]], w->group_scales[block / FL_SCALE_GROUP],
                               *w->scale_offset);
    if (w->scales.dtype == FL_FLOAT8_E8M0) return ((vec)(uvec){fl_e8m0_bits(bytes[block])})[0];
    if (w->scales.dtype == FL_FLOAT32) return ((const float *)bytes)[block];
    return load(w->scales, block, 1)[0];
}

FL_INLINE vec code_values(const fl_packed *w, uvec codes) {
    if (fl_is_4bit(w)) return look_up_16(fl_code_values(w->format), codes);
    return from_float16(narrow(FL_E4M3_AS_FLOAT16(codes << 8, 1))) * FL_E4M3_GAIN;
}

/* Whether every vector that starts on a multiple of LANES in a row lies in one block, and starts on a byte.
 */
FL_INLINE bool has_whole_vectors(const fl_packed *w) {
    return w->cols % LANES == 0 && (int64_t)1 << w->col_shift >= LANES;
}

/* Less their scale. */
FL_INLINE vec whole_vector(const fl_packed *w, int64_t row, int64_t col) {
    const int64_t index = fl_code_index(w, row, col);
    uvec codes;
    if (fl_is_4bit(w)) {
        half_bvec bytes;
        memcpy(&bytes, w->codes + index / 2, sizeof bytes);
        const pair_vec wide = __builtin_convertvector(bytes, pair_vec);
        codes = (uvec)(fl_first_nibble(w) ? wide >> 4 | (wide & 15) << 32 : (wide & 15) | wide >> 4 << 32);
    } else {
        bvec bytes;
        memcpy(&bytes, w->codes + index, sizeof bytes);
        codes = __builtin_convertvector(bytes, uvec);
    }
    return code_values(w, codes);
}

static inline vec vector_by_lanes(const fl_packed *w, int64_t row, int64_t col, int n) {
    uvec codes = {0};
    vec scales = {0};
    for (int lane = 0; lane < n; lane++) {
        const int64_t index = fl_code_index(w, row, col + lane);
        const int shift = fl_first_nibble(w) ^ (index % 2 ? 4 : 0);
        codes[lane] = fl_is_4bit(w) ? w->codes[index / 2] >> shift & 15 : w->codes[index];
        scales[lane] = block_scale(w, fl_block_index(w, row, col + lane));
    }
    return code_values(w, codes) * scales;
}

/* Elements [col, col + n) of a row, then zeros. `col` is a multiple of LANES. */
FL_INLINE vec load_packed(const fl_packed *w, int64_t row, int64_t col, int n) {
    if (!has_whole_vectors(w)) return vector_by_lanes(w, row, col, n);
    return whole_vector(w, row, col) * block_scale(w, fl_block_index(w, row, col));
}

/* The same for the vectors that cover elements [begin, end), rounded to `dtype`. It finds each scale once. */
FL_INLINE void load_stretch(const fl_packed *w, int64_t row, int64_t begin, int64_t end, vec *to,
                            fl_dtype dtype) {
    if (!has_whole_vectors(w)) {
        for (int64_t i = begin; i < end; i += LANES)
            *to++ = rounded(vector_by_lanes(w, row, i, (int)fl_min(LANES, end - i)), dtype);
        return;
    }
    int64_t known = -1;
    float scale = 0;
    for (int64_t i = begin; i < end; i += LANES) {
        const int64_t block = fl_block_index(w, row, i);
        if (block != known) scale = block_scale(w, known = block);
        *to++ = rounded(whole_vector(w, row, i) * scale, dtype);
    }
}

#endif
