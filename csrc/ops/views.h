/* Checked tensors as kernels see them, and the arithmetic of sizes. For C and CUDA C alike. */
#ifndef FUSEDLM_VIEWS_H
#define FUSEDLM_VIEWS_H

#include "fusedlm.h"

#ifdef __CUDACC__
#define FL_INLINE static __host__ __device__ __forceinline__
#else
#define FL_INLINE static inline __attribute__((always_inline))
#endif

#define FL_TRY(expression)                                                                                   \
    do {                                                                                                     \
        fl_status status_ = (expression);                                                                    \
        if (status_ != FL_OK) return status_;                                                                \
    } while (0)

#define FL_LOG2E 1.4426950408889634f
#define FL_LN2 0.6931471805599453f

FL_INLINE int64_t fl_min(int64_t a, int64_t b) { return a < b ? a : b; }
FL_INLINE int64_t fl_max(int64_t a, int64_t b) { return a > b ? a : b; }
FL_INLINE int64_t fl_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FL_INLINE int64_t fl_round_up(int64_t a, int64_t b) { return fl_ceil_div(a, b) * b; }

/* fl_dtype_bytes for kernels, which mostly ask about floats. It is right for every dtype. */
FL_INLINE int fl_float_bytes(fl_dtype dtype) {
    if (dtype == FL_BFLOAT16 || dtype == FL_FLOAT16) return 2;
    return dtype == FL_FLOAT32 || dtype == FL_INT32 ? 4 : dtype == FL_INT64 ? 8 : 1;
}

/* Cuts `total` into the fewest equal pieces of at most `most`, each a multiple of `multiple` if one fits. */
FL_INLINE int64_t fl_piece_size(int64_t total, int64_t most, int64_t multiple) {
    if (most >= total) return total;
    if (most < multiple) return fl_max(most, 1);
    return fl_round_up(fl_ceil_div(total, fl_ceil_div(total, most / multiple * multiple)), multiple);
}

/* A float matrix with adjacent columns, or a vector. `data` is NULL when the argument is absent. */
typedef struct {
    void *data;
    int64_t stride;
    fl_dtype dtype;
} fl_rows;

/* Whether every row can be moved in 16-byte pieces. An absent matrix can. */
FL_INLINE bool fl_is_aligned(fl_rows x) {
    return ((uintptr_t)x.data | (uintptr_t)x.stride * fl_float_bytes(x.dtype)) % 16 == 0;
}

/* The part of a matrix that starts at (row, col). */
FL_INLINE fl_rows fl_rows_from(fl_rows matrix, int64_t row, int64_t col) {
    if (matrix.data)
        matrix.data = (char *)matrix.data + (row * matrix.stride + col) * fl_float_bytes(matrix.dtype);
    return matrix;
}

/* [batch, seq, heads, dim] with adjacent channels. */
typedef struct {
    void *data;
    int64_t batch_stride, seq_stride, head_stride;
    fl_dtype dtype;
} fl_heads;

/* The columns from `first` on of a [batch * seq, cols] matrix, as heads of `dim` channels. */
FL_INLINE fl_heads fl_heads_from(fl_rows x, int64_t first, int64_t seq, int64_t dim) {
    fl_heads heads = {fl_rows_from(x, 0, first).data, seq * x.stride, x.stride, dim, x.dtype};
    return heads;
}

/* One head of one batch entry, as a [seq, dim] matrix. */
FL_INLINE fl_rows fl_head_rows(fl_heads x, int64_t batch, int64_t head) {
    int64_t offset = batch * x.batch_stride + head * x.head_stride;
    fl_rows rows = {(char *)x.data + offset * fl_float_bytes(x.dtype), x.seq_stride, x.dtype};
    return rows;
}

/* One token's [heads, dim] matrix. */
FL_INLINE fl_rows fl_token_heads(fl_heads x, int64_t batch, int64_t position) {
    fl_rows heads = fl_rows_from(fl_head_rows(x, batch, 0), position, 0);
    heads.stride = x.head_stride;
    return heads;
}

/* A contiguous int32 or int64 vector. */
typedef struct {
    const void *data;
    bool wide;
} fl_indices;

FL_INLINE int64_t fl_index_at(fl_indices indices, int64_t i) {
    return indices.wide ? ((const int64_t *)indices.data)[i] : ((const int32_t *)indices.data)[i];
}

#endif
