/* What every half shares, which is all of this but the core:
 *
 *     y = residual + scale dropout(post_norm(core(pre_norm(x))))
 *
 * Any sum_norm and gain follow in halves.c, unseen by the core.
 * A core drives its passes itself, with the steps below, so that it can fuse its own work into their GEMMs.
 * It usually starts with a group of input Linears, and ends with an output Linear. */
#ifndef FUSEDLM_HALF_H
#define FUSEDLM_HALF_H

#include "ops/blocks/linear.h"
#include "ops/decode/paging.h"

#define FL_MAX_CORE_BYTES 8704

/* Cuts up the buffer that the forward pass leaves for the backward pass, and counts what that takes. */
typedef struct {
    char *base; /* NULL if nothing is kept */
    int64_t rows;
    size_t used;
    fl_half_sizes sizes;
    char *casts; /* optional: the buffer of kept casts, which is cut up likewise */
    bool trusts_casts;
} fl_saved;

/* Empty if nothing is kept. */
fl_rows fl_save_rows(fl_saved *saved, int64_t cols, fl_dtype dtype);
uint8_t *fl_save_bits(fl_saved *saved, int64_t cols);
/* For a matrix's transpose in FP8, and its scale. */
void *fl_save_transposed_cast(fl_saved *saved, int64_t cols);
/* For a group of the core's own, beside the inputs and the output. */
void fl_save_group(const fl_sequence *s, fl_saved *saved, fl_group *g);

typedef struct {
    int kind;
    fl_rows weight, bias, dweight, dbias;
    float *stats;
    float eps, offset;
    bool cast_before_weight;
} fl_norm;

/* One half in one call. */
typedef struct fl_pass {
    const fl_core *core;
    int64_t batch, seq, width;
    fl_rows x, residual, y;
    fl_rows dy, dresidual, dx; /* dx, if wanted, is x's gradient plus the optional dresidual */
    fl_fused_cast dx_cast; /* optional: for the pre-norm's backward kernel, which is the last to write dx */
    fl_norm pre_norm, post_norm, sum_norm;
    fl_rows sum; /* what a sum_norm reads */
    fl_rows gain;
    fl_group inputs, output; /* either may be empty */
    bool reads_x, makes_y;   /* through those, or in the core's own way */
    fl_dropout dropout;      /* whose gain includes the scale */
    const fl_tensor *seed;   /* while the arguments are checked */
    bool parallel, deterministic;
    bool only_saves;           /* y may be left unwritten */
    bool spends;               /* the backward pass may overwrite what was saved */
    bool gathers;              /* the core's choice: whether the inputs' weights are worth copying together */
    fl_rows projected, branch; /* what the two groups make; the latter only before a tail */
    void *expanded;            /* in the forward pass: room for one group of packed weights at a time */
    int64_t state_cols;        /* the core's choice. If any, `projected` is the state's first columns. */
    fl_rows dstate;
    fl_rows spare;                    /* optional: `stride` columns that a later half saved, and has spent */
    const struct fl_pass *unfinished; /* in a decoder: the previous half, if its tail has yet to make x */
    fl_pages pages;                   /* in a decoder */
    bool may_clip;                    /* the core's choice. If so, it leaves `projected` as it was made. */
    bool is_clipped;
    fl_clip clips[FL_MAX_CLIPS];                              /* as in fl_half */
    max_align_t own[FL_MAX_CORE_BYTES / sizeof(max_align_t)]; /* the core's, zero at first */
} fl_pass;

/* `given` and `gradients` are the core's parameters. The latter is all zeros outside the backward pass. */
struct fl_core {
    const char *name;
    const fl_parameter *parameters;

    /* Checks what no call changes, and asks for what the backward pass will need. */
    fl_status (*bind)(const fl_sequence *, fl_pass *, const void *given, const void *gradients, fl_saved *);
    /* Optional: checks the rest. */
    fl_status (*check)(const fl_sequence *, fl_pass *, const void *given, const void *gradients);
    fl_status (*forward)(fl_sequence *, fl_pass *);
    fl_status (*backward)(fl_sequence *, fl_pass *);

    /* In place of `check` for a decoder, and optional too. */
    fl_status (*check_decode)(const fl_sequence *, fl_pass *, const void *given, fl_clock);
    fl_status (*decode)(fl_sequence *, fl_pass *);

    long long passes[2]; /* that have run: forward, and backward */
    fl_core *next;
};

/* The first of all cores. Each adds itself as the library loads. */
extern fl_core *fl_cores;

/* FL_ARGS is the core's parameters, and `own` the type that it keeps in a pass. */
#define FL_CORE(own, ...)                                                                                    \
    _Static_assert(sizeof(FL_ARGS) <= FL_MAX_CORE_PARAMETER_BYTES && sizeof(own) <= FL_MAX_CORE_BYTES,       \
                   "raise the limit on a core's size");                                                      \
    __attribute__((constructor)) static void add_core(void) {                                                \
        static fl_core core = {__VA_ARGS__};                                                                 \
        core.next = fl_cores, fl_cores = &core;                                                              \
    }

/* Each dropout of a half is a site of its seed. Attention's is 0, and the inputs take the numbers that are
 * free. To renumber one is to change the masks of every seeded run. */
enum { FL_OUTPUT_SITE = 5, FL_RESIDUAL_SITE, FL_CORE_SITE };

/* ---- Arguments ---- */

extern const fl_parameter fl_half_table[];

/* All of a half that no call changes. `gradients` may be NULL. */
fl_status fl_bind(const fl_sequence *s, const fl_half *given, const fl_half *gradients, fl_saved *saved,
                  fl_pass *h);

/* A core's Linears, of which the unused have no weight. FL_LINEARS lists a member `linears` in its table. */
typedef struct {
    fl_linear_parameters inputs[FL_HALF_INPUTS], output;
    bool saves_casts; /* in FP8: the forward pass casts the weights for the backward pass too */
} fl_linears;

#define FL_LINEARS                                                                                           \
    {"inputs",        FL_STRUCT_PARAMETER, offsetof(FL_ARGS, linears.inputs), FL_READ,                       \
     fl_linear_table, FL_HALF_INPUTS,      sizeof(fl_linear_parameters)},                                    \
        {"output", FL_STRUCT_PARAMETER, offsetof(FL_ARGS, linears.output), FL_READ, fl_linear_table, 0, 0},  \
        FL_IN_AT(linears, saves_casts)

fl_status fl_bind_linears(const fl_sequence *s, fl_pass *h, const fl_linears *given,
                          const fl_linears *gradients);

/* `gradients` and `saved` may be NULL. */
fl_status fl_bind_norm(const fl_call *call, const char *name, const fl_norm_parameters *given,
                       const fl_norm_parameters *gradients, int64_t width, fl_saved *saved, fl_norm *norm);

/* That the core's result, of `cols` columns, is what the output Linear reads. */
fl_status fl_check_core_width(const fl_sequence *s, const fl_pass *h, int64_t cols);

/* That attention takes the GEMMs' dtype, and that its optional tables have `positions` rows. Enters the
 * angles and the pass's shape in `rope`. */
fl_status fl_check_attention_tables(const fl_sequence *s, const fl_pass *h, const fl_tensor *cos,
                                    const fl_tensor *sin, const fl_tensor *query_scales, int64_t positions,
                                    fl_rope_problem *rope);

/* [batch, seq, cols] in the GEMMs' dtype. */
fl_status fl_check_activation(const fl_sequence *s, const fl_pass *h, const char *name, const fl_tensor *t,
                              fl_rule flags, int64_t cols, fl_rows *view);

/* ---- Steps ---- */

/* y = norm(x) + addend, which is optional. */
fl_status fl_normalise(fl_sequence *s, int64_t width, fl_norm norm, fl_rows x, fl_rows addend, fl_rows y);
/* `p` brings the activations. */
fl_status fl_normalise_backward(fl_sequence *s, int64_t width, fl_norm norm, fl_norm_backward_problem p);
/* out = in, or with `accumulate` out += in, between any float dtypes. Nothing if `in` is absent. */
fl_status fl_copy_rows(fl_sequence *s, int64_t cols, fl_rows in, fl_rows out, bool accumulate);

/* out = the half's gain times `in`. */
fl_status fl_apply_gain(fl_sequence *s, const fl_pass *h, fl_rows in, fl_rows out);

/* For `gathers`. One GEMM in place of several pays if the copy is little beside a pass over the activations;
 * and on CUDA also if it takes less time than a launch. */
static inline bool fl_is_worth_gathering(const fl_sequence *s, const fl_group *g) {
    enum { ROWS_FOR_EACH_COLUMN = 2, ALWAYS_ELEMENTS = 2 << 20 };
    return g->whole.cols * ROWS_FOR_EACH_COLUMN <= s->rows ||
           (s->call.device.type == FL_CUDA && g->whole.cols * g->width <= ALWAYS_ELEMENTS);
}

/* Up to the inputs' GEMMs, which are to fill `projected`. `normed` may live in y, until fl_finish_half.
 * It is absent if they read only its cast to FP8. If they are clipped, this runs them too. */
fl_status fl_begin_half(fl_sequence *s, fl_pass *h, fl_rows *normed);
fl_status fl_finish_half(fl_sequence *s, fl_pass *h, fl_rows core);

/* For a half whose output GEMM cannot add the residual: all that follows that GEMM. */
bool fl_has_tail(const fl_pass *h);
fl_status fl_run_tail(fl_sequence *s, const fl_pass *h, fl_rows branch);

fl_status fl_begin_half_backward(fl_sequence *s, fl_pass *h);
/* The gradient of the output Linear's result: dy itself, or a matrix that this pushes. */
fl_status fl_branch_gradient(fl_sequence *s, const fl_pass *h, fl_rows *dbranch);
/* The same where only that Linear reads it. In FP8 its cast may then be fused, and it may stay in float32. */
fl_status fl_output_gradient(fl_sequence *s, fl_pass *h, fl_rows *dbranch);
/* Whether that is dy itself. */
bool fl_output_reads_dy(const fl_sequence *s, const fl_pass *h);
/* In a half that is clipped: from `dbranch` to any `dcore`, and to the output's gradients. */
fl_status fl_clipped_output_backward(fl_sequence *s, fl_pass *h, fl_rows core, fl_rows dbranch,
                                     fl_rows dcore);
/* Whether anything before the core wants a gradient. If not, fl_finish_half_backward ignores `dprojected`. */
bool fl_wants_dprojected(const fl_pass *h);
fl_status fl_finish_half_backward(fl_sequence *s, fl_pass *h, fl_rows dprojected);

/* In place of fl_begin_half and fl_finish_half_backward, for a core that reads the normed input in its own
 * way, in rows that start on multiples of 16 bytes. The second is for the backward pass. The third gives room
 * for that input's gradient, if it is wanted, and the last takes it from there to dx. */
fl_status fl_push_normed(fl_sequence *s, const fl_pass *h, fl_rows *normed);
fl_status fl_push_normed_again(fl_sequence *s, fl_pass *h, fl_rows *normed);
fl_rows fl_push_dnormed(fl_sequence *s, const fl_pass *h);
fl_status fl_finish_dnormed(fl_sequence *s, const fl_pass *h, fl_rows dnormed);

#endif
