/* Large matrix products go to the caller's BLAS, through the callback in the context. */
#include "cpu/cpu.h"

static fl_tensor view(fl_rows matrix, int64_t rows, int64_t cols, bool transposed) {
    /* A lone row may arrive with any stride, but BLAS wants one that spans the row. */
    const int64_t stored_rows = transposed ? cols : rows, stored_cols = transposed ? rows : cols;
    const int64_t stride = stored_rows > 1 ? matrix.stride : stored_cols;
    return (fl_tensor){
        .data = matrix.data,
        .dtype = matrix.dtype,
        .device = {FL_CPU, 0},
        .ndim = 2,
        .shape = {rows, cols},
        .stride = {transposed ? 1 : stride, transposed ? stride : 1},
    };
}

fl_status fl_cpu_matmul(const fl_call *call, const fl_matmul_problem *p) {
    if (p->m == 0 || p->n == 0) return FL_OK;
    const fl_tensor a = view(p->a, p->m, p->k, p->a_transposed), b = view(p->b, p->k, p->n, p->b_transposed);
    const fl_tensor c = view(p->c, p->m, p->n, false);
    fl_context *context = call->context;
    if (context->matmul(context->matmul_user, &a, &b, &c, p->alpha ? *p->alpha : 1, p->accumulate))
        return FL_OK;
    return fl_fail(context, FL_ERROR_BACKEND, "the matmul callback failed");
}
