/* The float32 GEMM under attention and the delta rule, for operands that are already in cache. */
#ifndef FUSEDLM_CPU_GEMM_H
#define FUSEDLM_CPU_GEMM_H

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

/* The block of c that stays in registers: 24 of AVX-512's 32, and 12 of the others' 16. */
#define BLOCK_ROWS 6
#define BLOCK_VECTORS (LANES == 16 ? 4 : 2)

/* c[rows, vectors] = a[rows, depth] b[depth, vectors]. Elements of a are broadcast, so it may have any
 * layout. */
typedef struct {
    int rows, depth, vectors;
    struct {
        const void *floats;
        int64_t row_stride, depth_stride;
    } a;
    const vec *b;
    vec *c;
    int64_t stride;  /* of b and c, in vectors */
    bool accumulate; /* add to c */
    const vec *keep; /* optional, with accumulate: [vectors], which first multiply every row of c */
} gemm;

void PER_ISA(multiply)(const gemm *p);

#endif
