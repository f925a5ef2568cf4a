/* The GEMMs of a decode step, which have a few rows.
 *
 * Each is first offered to the back end's matvec with its norm and activation attached, and the previous
 * half's tail. What that turns down is peeled off into kernels of its own, and a bare GEMM that it turns down
 * goes to matmul. A packed weight is expanded only if the matvec turns it down without its LoRA too. */
#ifndef FUSEDLM_PROJECTION_H
#define FUSEDLM_PROJECTION_H

#include "ops/blocks/half.h"

/* f(gate) * up of a result's two halves, or f of all of it. */
typedef struct {
    int function;
    bool gated;
} fl_nonlinearity;

/* y = f(group(norm(x))) + addend, where norm, f and addend are optional. x is yet to be made if there is
 * an `unfinished` half, by that half's tail. */
typedef struct {
    const fl_norm *norm;
    const fl_group *group;
    const fl_nonlinearity *f;
    fl_rows x, addend, y;
    const fl_pass *unfinished;
    bool has_pages; /* the decoder does */
} fl_projection_step;

/* What the kernels of a step can absorb: an RMSNorm with a weight of this dtype, and no bias. */
static inline bool fl_is_plain_rms_norm(const fl_norm *norm, fl_dtype dtype) {
    return norm->kind == FL_RMS_NORM && norm->weight.data && norm->weight.dtype == dtype && !norm->bias.data;
}

fl_status fl_project_step(fl_sequence *s, fl_projection_step p);

/* A half's start and its end, for a core's `decode`. Its x exists only after the first. If it has a tail, the
 * second stops at `branch`, and the decoder sees to the rest. */
fl_status fl_project_inputs(fl_sequence *s, const fl_pass *h, const fl_nonlinearity *f, fl_rows out);
fl_status fl_project_output(fl_sequence *s, const fl_pass *h, fl_rows core);

#endif
