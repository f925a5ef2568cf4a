/* Many kernels in one call, on one workspace.
 *
 * A sequence is a function that takes matrices from a stack and runs steps on them. It is called twice: first
 * as a dry run, in which addresses are made up and no step runs, to learn how high the stack grows; then
 * for real. So it must decide nothing from memory's contents, and leave its argument as it was. */
#ifndef FUSEDLM_SEQUENCE_H
#define FUSEDLM_SEQUENCE_H

#include "ops/check.h"

typedef struct {
    fl_call call;
    fl_arena arena;
    int64_t rows;    /* of every activation */
    fl_dtype dtype;  /* of the GEMMs' operands */
    bool allow_tf32; /* for each GEMM */
    bool host_bound; /* likewise; and if the dry run leaves it set, the kernels are launched together */
    fl_copy_problem copies; /* queued */
    fl_gains_problem gains; /* likewise */
} fl_sequence;

typedef fl_status fl_steps(fl_sequence *s, const void *job);

fl_status fl_run_sequence(fl_sequence *s, fl_steps *steps, const void *job);

/* ---- The stack ---- */

static inline fl_rows fl_push_matrix(fl_sequence *s, int64_t rows, int64_t cols, fl_dtype dtype) {
    return (fl_rows){fl_push(&s->arena, rows * cols * fl_float_bytes(dtype)), cols, dtype};
}

static inline fl_rows fl_push_activation(fl_sequence *s, int64_t cols) {
    return fl_push_matrix(s, s->rows, cols, s->dtype);
}

/* The caller's matrix if there is one, else one from the stack. */
static inline fl_rows fl_given_or_pushed(fl_sequence *s, fl_rows given, int64_t cols) {
    return given.data ? given : fl_push_activation(s, cols);
}

/* fl_pop frees all that was pushed since fl_mark. */
static inline size_t fl_mark(const fl_sequence *s) { return s->arena.used; }
static inline void fl_pop(fl_sequence *s, size_t mark) { s->arena.used = mark; }

/* ---- Steps ---- */

#define FL_STEP(s, kernel, ...)                                                                              \
    ((s)->arena.dry_run ? FL_OK : (s)->call.backend->kernel(&(s)->call, __VA_ARGS__))

/* For a kernel that calls fl_reserve, and so has a part in the dry run. */
#define FL_RESERVING_STEP(s, kernel, ...)                                                                    \
    fl_after_reserving((s)->call.backend->kernel(&(s)->call, __VA_ARGS__))

static inline fl_status fl_after_reserving(fl_status status) {
    return status == FL_NEEDS_WORKSPACE ? FL_OK : status;
}

/* These supply the scratch memory, and the GEMMs' options. */
fl_status fl_multiply(fl_sequence *s, fl_matmul_problem p);
fl_status fl_multiply_and_activate(fl_sequence *s, fl_activated_matmul_problem *p);
fl_status fl_multiply_and_rotate(fl_sequence *s, fl_matmul_rope_problem p);
fl_status fl_sum_columns(fl_sequence *s, fl_rows in, int64_t cols, fl_rows out);

/* Copies wait, at most FL_MAX_COPIES of them, to run as one kernel. */
void fl_queue_copy(fl_sequence *s, fl_copy copy);
/* Gains, at most FL_MAX_GAINS, are found just before those copies. This pushes room for them. */
const float *fl_queue_gains(fl_sequence *s, fl_gains gains);
fl_status fl_run_copies(fl_sequence *s);

/* All of `in`, or zeros if it is absent. */
static inline fl_copy fl_whole_copy(fl_rows in, fl_rows out, int64_t rows, int64_t cols) {
    return (fl_copy){in,        out, (int32_t)rows, (int32_t)cols, in.data ? (int32_t)rows : 0, (int32_t)cols,
                     .scale = 1};
}

#endif
