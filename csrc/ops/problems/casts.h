/* Matrices in FP8, and the casts that make them. ops/fp8.h has the recipe. */
#ifndef FUSEDLM_PROBLEMS_CASTS_H
#define FUSEDLM_PROBLEMS_CASTS_H

#include "ops/views.h"

enum { FL_E4M3, FL_E5M2 };

#define FL_FP8_TILE 128

/* A matrix as FP8 codes times *scale. Tensor cores sum FP8 only along rows, so it may be stored both ways,
 * each optional. Strides are multiples of 16. The transpose's rows end with zeros, up to a multiple of
 * FL_FP8_TILE. */
typedef struct {
    fl_rows rows, transposed;
    float *scale;
    int format;
} fl_fp8;

/* Of a cast that outlasts its call. It starts as zeros. */
typedef struct {
    uint64_t casts;       /* that have been made */
    uint64_t fingerprint; /* of the matrix that the last was made from */
    uint64_t sum;         /* on a GPU: of the blocks that have arrived. Both are zero between kernels. */
    uint32_t arrived;
    bool is_current; /* the last fingerprint was found unchanged */
    float scale;
} fl_cast_record;

/* Of a fused cast, from its first kernel to its last. */
typedef struct {
    int32_t exponent; /* of the scale that the codes are written in */
    uint32_t largest; /* the bits of the largest finite magnitude so far */
} fl_cast_notes;

/* A cast in the epilogue of the kernels that make a matrix. begin_fp8_cast chooses a scale, each kernel that
 * is given this stores a code for every value that it stores, and cast_to_fp8 finishes. On the CPU, that last
 * step does all the work. */
typedef struct {
    const void *matrix; /* dense, and aligned to 16 bytes */
    uint8_t *codes;     /* laid out like it; NULL if there is no cast */
    fl_cast_notes *notes;
} fl_fused_cast;

#define FL_MAX_CAST_PARTS 6

/* Fills `out` from float matrices of one dtype, which lie one above the other or side by side. cols, and
 * where each part starts, are multiples of 8. For begin_fp8_cast they are the guide, and only `notes` is
 * written. */
typedef struct {
    int64_t rows, cols;
    fl_fp8 out;
    int count;
    bool side_by_side;
    struct {
        fl_rows in;
        int64_t first; /* row, or column */
    } parts[FL_MAX_CAST_PARTS];
    fl_cast_record *record; /* optional, in-out: then `out` is left as it is unless the matrix has changed */
    fl_cast_notes *notes;   /* or optional: of a fused cast, whose codes are `out.rows` */
} fl_cast_problem;

#endif
