/* A register-blocked GEMM. Each block is summed from zero and added to c once, so a long sum that is made
 * of many GEMMs is rounded in two levels. */
#include "cpu/kernels/gemm.h"

/* `rows` and `vectors` are constants, which lets the sums live in registers. */
FL_INLINE void multiply_block(const gemm *p, int row, int rows, int col, int vectors) {
    const int64_t a_row_stride = p->a.row_stride, a_depth_stride = p->a.depth_stride, stride = p->stride;
    const float *a = (const float *)p->a.floats + row * a_row_stride;
    const vec *b = p->b + col, *keep = p->keep;
    vec *c = p->c + row * stride + col;

    vec sums[BLOCK_ROWS][BLOCK_VECTORS];
    UNROLLED (i, rows)
        UNROLLED (j, vectors) sums[i][j] = splat(0);
    for (int k = p->depth; k > 0; k--, a += a_depth_stride, b += stride) {
        UNROLLED (i, rows) {
            const vec factor = splat(a[i * a_row_stride]);
            UNROLLED (j, vectors) sums[i][j] += factor * b[j];
        }
    }
    if (p->accumulate) {
        UNROLLED (j, vectors) {
            const vec kept = keep ? keep[col + j] : splat(1);
            UNROLLED (i, rows) sums[i][j] += kept * c[i * stride + j];
        }
    }
    UNROLLED (i, rows)
        UNROLLED (j, vectors) c[i * stride + j] = sums[i][j];
}

FL_INLINE void multiply_columns(const gemm *p, int col, int vectors) {
    int row = 0;
    for (; row + BLOCK_ROWS <= p->rows; row += BLOCK_ROWS) multiply_block(p, row, BLOCK_ROWS, col, vectors);
    if (row + 4 <= p->rows) multiply_block(p, row, 4, col, vectors), row += 4;
    if (row + 2 <= p->rows) multiply_block(p, row, 2, col, vectors), row += 2;
    if (row < p->rows) multiply_block(p, row, 1, col, vectors);
}

void PER_ISA(multiply)(const gemm *p) {
    int col = 0;
    for (; col + BLOCK_VECTORS <= p->vectors; col += BLOCK_VECTORS) multiply_columns(p, col, BLOCK_VECTORS);
    if (BLOCK_VECTORS > 2 && col + 2 <= p->vectors) multiply_columns(p, col, 2), col += 2;
    if (col < p->vectors) multiply_columns(p, col, 1);
}
