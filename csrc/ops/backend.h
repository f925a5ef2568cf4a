/* What a back end implements. */
#ifndef FUSEDLM_BACKEND_H
#define FUSEDLM_BACKEND_H

#include "ops/problems.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fl_backend fl_backend;

/* The workspace of a sequence of kernels, as a stack. sequence.h has the protocol. */
typedef struct {
    uintptr_t base;
    size_t used, peak;
    bool rehearsal;
} fl_arena;

typedef struct {
    fl_context *context;
    const fl_backend *backend;
    fl_device device;
    const char *device_source; /* the argument that chose the device */
    void *previous_context;    /* CUDA: what to make current again on leaving */
    fl_arena *arena;           /* within a sequence */
    void *batch;               /* the back end's, within run_in_batch */
    void *recording;           /* likewise, within record */
} fl_call;

typedef fl_status fl_work_fn(const fl_call *call, const void *job);

struct fl_backend {
    /* Optional. They bracket every use of the functions below. */
    fl_status (*enter)(fl_call *);
    fl_status (*leave)(fl_call *, fl_status);

    fl_status (*norm_forward)(const fl_call *, const fl_norm_forward_problem *);
    fl_status (*norm_backward)(const fl_call *, const fl_norm_backward_problem *);
    fl_status (*rope)(const fl_call *, const fl_rope_problem *);
    fl_status (*rope_tables)(const fl_call *, const fl_rope_tables_problem *);
    fl_status (*head_norm)(const fl_call *, const fl_head_norm_problem *);
    fl_status (*dropout)(const fl_call *, const fl_dropout_problem *);
    fl_status (*copy)(const fl_call *, const fl_copy_problem *);
    fl_status (*gains)(const fl_call *, const fl_gains_problem *);
    fl_status (*embedding_backward)(const fl_call *, const fl_embedding_problem *);
    fl_status (*activation)(const fl_call *, const fl_activation_problem *);
    fl_status (*clamped_swiglu)(const fl_call *, const fl_clamped_swiglu_problem *);
    fl_status (*attention_forward)(const fl_call *, const fl_attention_problem *);
    fl_status (*attention_backward)(const fl_call *, const fl_attention_problem *);
    fl_status (*loss)(const fl_call *, const fl_loss_problem *);
    fl_status (*loss_total)(const fl_call *, const fl_loss_total_problem *);
    fl_status (*rescale)(const fl_call *, const fl_scale_problem *);
    fl_status (*column_sum)(const fl_call *, const fl_scale_problem *);
    fl_status (*fake_quantize)(const fl_call *, const fl_fake_quantize_problem *);
    fl_status (*absolute_max)(const fl_call *, const fl_absolute_max_problem *);
    fl_status (*histogram)(const fl_call *, const fl_histogram_problem *);
    fl_status (*quantize)(const fl_call *, const fl_quantize_problem *);
    fl_status (*int8_matmul)(const fl_call *, const fl_int8_matmul_problem *, int count);
    fl_status (*add_norm)(const fl_call *, const fl_add_norm_problem *);
    fl_status (*pack_rows)(const fl_call *, const fl_pack_rows_problem *);
    fl_status (*matmul)(const fl_call *, const fl_matmul_problem *);
    fl_status (*activated_matmul)(const fl_call *, const fl_activated_matmul_problem *);
    /* Optional. Each second function serves the problems that the first accepts. */
    bool (*fuses_rope)(const fl_call *, const fl_matmul_rope_problem *);
    fl_status (*matmul_rope)(const fl_call *, const fl_matmul_rope_problem *);
    bool (*fuses_loss)(const fl_call *, const fl_matmul_loss_problem *);
    fl_status (*matmul_loss)(const fl_call *, const fl_matmul_loss_problem *);
    /* Optional. Whether launches set the pace of a layer of this size. If so, matmul needs just one, and
     * run_in_batch holds back the kernels of `work` to launch them together. */
    bool (*is_host_bound)(const fl_call *, int64_t rows, int64_t width);
    fl_status (*run_in_batch)(fl_call *, fl_work_fn *work, const void *job);
    size_t matmul_scratch_bytes;

    /* Decoding. These run within a sequence, and matvec only on a problem that suits it. */
    bool (*suits_matvec)(const fl_call *, const fl_matvec_problem *);
    fl_status (*matvec)(const fl_call *, const fl_matvec_problem *);
    fl_status (*cached_attention)(const fl_call *, const fl_cached_attention_problem *);
    fl_status (*embed)(const fl_call *, const fl_embed_problem *);
    fl_status (*draw)(const fl_call *, const fl_draw_problem *);

    /* Optional. `record` notes the kernels that `work` launches, and runs none. */
    fl_status (*record)(const fl_call *, fl_work_fn *work, const void *job, void **recording);
    fl_status (*replay)(const fl_call *, void *recording);
    fl_status (*discard)(const fl_call *, void *recording);
};

const fl_backend *fl_cpu_backend(void);
const fl_backend *fl_cuda_backend(void); /* NULL in a build without CUDA */

/* activated_matmul as separate kernels, for a back end or a shape with nothing better. */
fl_status fl_matmul_then_activation(const fl_call *call, const fl_activated_matmul_problem *p);

/* Writes the message into the context and returns `status`. */
fl_status fl_fail(fl_context *context, fl_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Cuts `count` pieces, each aligned to 256 bytes, from the caller's workspace. An operation calls this once,
 * before it writes anything, so that FL_NEEDS_WORKSPACE leaves no trace. One that ever needs a piece calls it
 * always, if only for none: that is where the rehearsal of a sequence stops it. */
fl_status fl_reserve(const fl_call *call, int count, const size_t *bytes, void **pieces);

#ifdef __cplusplus
}
#endif
#endif
