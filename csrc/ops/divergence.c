/* Distillation, sequenced once for every back end over blocks of the [rows, vocab] logits' gradient.
 * A block is filled a few rows at a time, by a GEMM for each head and the divergence kernel, and then
 * multiplied out. fusedlm/divergence.h describes the two ways that blocks are cut. */
#include <inttypes.h>
#include <math.h>

#include "ops/loss.h"
#include "ops/sequence.h"

typedef struct {
    fl_rows hidden, weight;
    int64_t width;
} head;

typedef struct {
    fl_rows dhidden, dweight, dbias;
} gradients;

typedef struct {
    head student, teacher;
    fl_divergence_problem all; /* of all rows and columns */
    fl_dtype logits_dtype;
    int64_t chunk_bytes, logits_bytes;
    gradients sums, to;
    float *loss;
    const float *dloss;
} job;

typedef struct {
    int64_t row, rows, col, cols;
    fl_rows values;
} block;

/* ---- One block ---- */

static int64_t padded(int64_t cols) { return fl_round_up(cols, FL_LOGITS_ALIGNMENT); }

/* The block's first columns, in multiples of 8, which cuBLAS's fast kernels need; or those that are left. */
static block part_of(const fl_sequence *s, block b, bool aligned) {
    const int64_t cut = s->call.device.type == FL_CPU ? b.cols : b.cols / 8 * 8;
    if (aligned) return (block){b.row, b.rows, b.col, cut, b.values};
    return (block){b.row, b.rows, b.col + cut, b.cols - cut, fl_rows_from(b.values, 0, cut)};
}

static fl_status multiply(fl_sequence *s, int64_t m, int64_t n, fl_term term, fl_rows c, bool accumulate) {
    if (!c.data || m == 0 || n == 0 || term.k == 0) return FL_OK;
    return fl_multiply(s, (fl_matmul_problem){m, n, {term}, c, .addend = accumulate ? c : (fl_rows){0}});
}

/* Builds a head's logits in the block, and points the head's problem at them. */
static fl_status project(fl_sequence *s, const head *h, block b, fl_loss_problem *p) {
    p->first_col = b.col, p->cols = b.cols, p->logits = b.values, p->bias = fl_rows_from(p->bias, 0, b.col);
    for (int aligned = 0; aligned < 2; aligned++) {
        const block part = part_of(s, b, aligned);
        const fl_term term = {h->width, fl_rows_from(h->hidden, b.row, 0),
                              fl_rows_from(h->weight, part.col, 0), .b_transposed = true};
        FL_TRY(multiply(s, b.rows, part.cols, term, part.values, false));
    }
    return FL_OK;
}

/* Runs the kernel on the block, which receives the gradient if it has memory. */
static fl_status evaluate(fl_sequence *s, const job *j, fl_divergence_problem all, block b) {
    const size_t mark = fl_mark(s);
    const bool in_place = b.values.data && b.values.dtype == j->logits_dtype;
    const int64_t stride = padded(b.cols),
                  row_bytes = (2 - in_place) * stride * fl_float_bytes(j->logits_dtype);
    const int64_t piece = fl_piece_size(b.rows, j->logits_bytes / row_bytes, 128);
    const fl_rows of_teacher = fl_push_matrix(s, piece, stride, j->logits_dtype);
    const fl_rows of_student = fl_push_matrix(s, in_place ? 0 : piece, stride, j->logits_dtype);

    for (int64_t done = 0; done < b.rows; done += piece) {
        block some = {b.row + done, fl_min(piece, b.rows - done), b.col, b.cols, of_teacher};
        fl_divergence_problem p = all;
        p.student = fl_loss_of_rows(all.student, some.row, some.rows);
        p.student.dlogits = fl_rows_from(b.values, done, 0);
        p.comparisons += some.row;
        FL_TRY(project(s, &j->teacher, some, &p.teacher));
        some.values = in_place ? p.student.dlogits : of_student;
        FL_TRY(project(s, &j->student, some, &p.student));
        FL_TRY(FL_STEP(s, divergence, &p));
    }
    fl_pop(s, mark);
    return FL_OK;
}

/* out = *factor * in, for rows of the student's width from `row` on. Those that are ignored become zeros. */
static fl_status copy_live_rows(fl_sequence *s, const job *j, int64_t row, int64_t rows, fl_rows in,
                                fl_rows out, const float *factor) {
    const fl_scale_problem p = {rows, j->student.width, in, out, factor, .stats = j->all.student.stats + row};
    return out.data ? FL_STEP(s, rescale, &p) : FL_OK;
}

/* Multiplies out a block of gradients. The first block to reach an output overwrites it. */
static fl_status propagate(fl_sequence *s, const job *j, block b, gradients to) {
    const size_t mark = fl_mark(s);
    const head *h = &j->student;
    /* An ignored row may hold NaN, which its gradient of zero would not clear. */
    const fl_rows hidden = fl_push_matrix(s, to.dweight.data ? b.rows : 0, h->width, s->dtype);
    FL_TRY(copy_live_rows(s, j, b.row, b.rows, fl_rows_from(h->hidden, b.row, 0), hidden, NULL));

    bool has_dhidden = b.col > 0;
    for (int aligned = 0; aligned < 2; aligned++) {
        const block part = part_of(s, b, aligned);
        const fl_term by_weight = {part.cols, part.values, .b = fl_rows_from(h->weight, part.col, 0)};
        const fl_term by_hidden = {b.rows, part.values, hidden, .a_transposed = true};
        FL_TRY(multiply(s, b.rows, h->width, by_weight, fl_rows_from(to.dhidden, b.row, 0), has_dhidden));
        FL_TRY(multiply(s, part.cols, h->width, by_hidden, fl_rows_from(to.dweight, part.col, 0), b.row > 0));
        has_dhidden |= part.cols > 0;
    }
    fl_pop(s, mark);
    const fl_scale_problem sum = {b.rows, b.cols, b.values, fl_rows_from(to.dbias, 0, b.col),
                                  .accumulate = b.row > 0};
    return to.dbias.data ? FL_STEP(s, column_sum, &sum) : FL_OK;
}

/* ---- The passes ---- */

/* Gradients made in the forward pass know neither the token count nor the loss scale. In float16 they are
 * stored magnified, so that small ones keep their bits. Only the reverse KL's can be far above one. */
static float saved_magnification(const job *j) {
    if (j->student.hidden.dtype != FL_FLOAT16) return 1;
    return j->all.beta == 1 ? 64 : 16384;
}

static fl_status forward(fl_sequence *s, const void *given) {
    const job *j = given;
    fl_divergence_problem all = j->all;
    const int64_t stride = padded(all.student.vocab);
    const bool reduced = all.student.options.reduction != FL_REDUCE_NONE;
    const bool summing = j->sums.dhidden.data || j->sums.dweight.data || j->sums.dbias.data;
    const int64_t most = j->chunk_bytes / (stride * fl_float_bytes(s->dtype));
    const int64_t chunk = summing ? fl_piece_size(s->rows, most, 128) : s->rows;
    const fl_rows values = fl_push_matrix(s, summing ? chunk : 0, stride, s->dtype);
    all.student.loss = reduced ? fl_push(&s->arena, s->rows * sizeof(float)) : j->loss;
    all.student.grad_scale = saved_magnification(j);

    for (int64_t row = 0; row < s->rows; row += chunk) {
        const block b = {row, fl_min(chunk, s->rows - row), 0, all.student.vocab, values};
        FL_TRY(evaluate(s, j, all, b));
        FL_TRY(propagate(s, j, b, j->sums));
    }
    return reduced && !s->arena.dry_run ? fl_reduce_loss(&s->call, &all.student, j->loss) : FL_OK;
}

static fl_status backward_from_sums(fl_sequence *s, const void *given) {
    const job *j = given;
    const fl_loss_problem *p = &j->all.student;
    float *factor = fl_push(&s->arena, sizeof(float));
    if (s->arena.dry_run) return FL_OK;
    FL_TRY(fl_spread_dloss(&s->call, p, j->dloss, p->options.logit_scale / saved_magnification(j), factor));
    const fl_scale_problem dweight = {p->vocab, j->student.width, j->sums.dweight, j->to.dweight,
                                      .factor = factor};
    const fl_scale_problem dbias = {1, p->vocab, j->sums.dbias, j->to.dbias, .factor = factor};
    if (dweight.out.data) FL_TRY(FL_STEP(s, rescale, &dweight));
    if (dbias.out.data) FL_TRY(FL_STEP(s, rescale, &dbias));
    return copy_live_rows(s, j, 0, s->rows, j->sums.dhidden, j->to.dhidden, factor);
}

/* Each slice of dweight is written once, so only dhidden, the small gradient, needs a float32 sum. */
static fl_status backward_by_slices(fl_sequence *s, const void *given) {
    const job *j = given;
    fl_divergence_problem all = j->all;
    const int64_t vocab = all.student.vocab, most = j->chunk_bytes / (s->rows * fl_float_bytes(s->dtype));
    const int64_t slice = fl_round_up(fl_piece_size(vocab, most, FL_LOGITS_ALIGNMENT), 8);
    const fl_rows values = fl_push_matrix(s, s->rows, slice, s->dtype);
    float *factor = fl_push(&s->arena, sizeof(float));
    if (!s->arena.dry_run) FL_TRY(fl_set_upstream(&s->call, &all.student, j->dloss, factor));
    gradients sums = j->to;
    if (sums.dhidden.data && sums.dhidden.dtype != FL_FLOAT32)
        sums.dhidden = fl_push_matrix(s, s->rows, j->student.width, FL_FLOAT32);

    for (int64_t col = 0; col < vocab; col += slice) {
        const block b = {0, s->rows, col, fl_min(slice, vocab - col), values};
        FL_TRY(evaluate(s, j, all, b));
        FL_TRY(propagate(s, j, b, sums));
    }
    return copy_live_rows(s, j, 0, s->rows, sums.dhidden, j->to.dhidden, NULL);
}

/* A sum over no rows is zero. */
static fl_status backward_of_nothing(fl_sequence *s, const void *given) {
    const job *j = given;
    const int64_t vocab = j->all.student.vocab;
    const fl_scale_problem dweight = {.cols = vocab * j->student.width, .out = j->to.dweight};
    const fl_scale_problem dbias = {.cols = vocab, .out = j->to.dbias};
    if (dweight.out.data) FL_TRY(FL_STEP(s, column_sum, &dweight));
    return dbias.out.data ? FL_STEP(s, column_sum, &dbias) : FL_OK;
}

/* ---- Arguments ---- */

static fl_status check_teacher(const fl_call *call, const fl_divergence_inputs *in, job *j) {
    const fl_divergence_head *given = &in->teacher;
    const int64_t vocab = j->all.student.vocab;
    fl_tensor like = *in->student.hidden;
    like.shape[like.ndim - 1] = FL_ANY;
    FL_TRY(fl_check_rows(call, "teacher_hidden", given->hidden, FL_FLOATS, fl_shape_of(&like),
                         &j->teacher.hidden));
    const fl_rule rule = FL_DTYPE(given->hidden->dtype);
    const int64_t width = j->teacher.width = fl_last_size(given->hidden);
    FL_REQUIRE(call, width > 0, "teacher_hidden has width 0, but must have at least 1");
    FL_REQUIRE(call, isfinite(given->softcap) && given->softcap >= 0,
               "teacher_softcap is %g, but must be positive and finite", given->softcap);
    FL_REQUIRE(call, isfinite(given->logit_scale) && given->logit_scale > 0,
               "teacher_logit_scale is %g, but must be positive and finite", given->logit_scale);
    j->all.teacher.options = (fl_loss_options){.softcap = given->softcap, .logit_scale = given->logit_scale};
    FL_TRY(fl_check_rows(call, "teacher_weight", given->weight, rule, FL_SHAPE(vocab, width),
                         &j->teacher.weight));
    return fl_check_rows(call, "teacher_bias", given->bias, rule | FL_OPTIONAL, FL_SHAPE(vocab),
                         &j->all.teacher.bias);
}

static fl_status check_inputs(fl_sequence *s, fl_context *context, const fl_divergence_inputs *in, job *j) {
    const fl_divergence_head *given = &in->student;
    fl_call *call = &s->call;
    FL_TRY(fl_begin(call, context, "hidden", given->hidden, 1));
    s->rows = fl_row_count(given->hidden), s->dtype = given->hidden->dtype, s->allow_tf32 = in->allow_tf32;
    const fl_rule rule = FL_DTYPE(s->dtype);
    const int64_t width = j->student.width = fl_last_size(given->hidden);

    FL_REQUIRE(call, width > 0, "hidden has width 0, but must have at least 1");
    FL_REQUIRE(call, in->beta >= 0 && in->beta <= 1, "beta is %g, but must be between 0 and 1", in->beta);
    FL_REQUIRE(call, in->chunk_bytes > 0, "chunk_bytes is %" PRId64 ", but must be positive",
               in->chunk_bytes);
    FL_REQUIRE(call, in->logits_bytes > 0, "logits_bytes is %" PRId64 ", but must be positive",
               in->logits_bytes);
    FL_REQUIRE(call, call->device.type != FL_CPU || context->matmul,
               "the divergence needs a matmul callback on the CPU");
    FL_TRY(
        fl_check_rows(call, "hidden", given->hidden, rule, fl_shape_of(given->hidden), &j->student.hidden));
    FL_TRY(fl_check_rows(call, "weight", given->weight, rule, FL_SHAPE(FL_ANY, width), &j->student.weight));
    FL_TRY(fl_check(call, "ignored", in->ignored, FL_INTEGERS | FL_CONTIGUOUS,
                    (fl_shape){given->hidden->ndim - 1, given->hidden->shape}));

    /* To the code of the other losses, a live row has the label 0. */
    const int64_t vocab = given->weight->shape[0];
    const fl_loss_inputs loss = {in->ignored, .options = {1, in->reduction, .softcap = given->softcap,
                                                          .logit_scale = given->logit_scale}};
    FL_TRY(fl_check_loss(call, given->hidden, vocab, &loss, &j->all.student));
    FL_TRY(
        fl_check_rows(call, "bias", given->bias, rule | FL_OPTIONAL, FL_SHAPE(vocab), &j->all.student.bias));
    FL_TRY(check_teacher(call, in, j));
    j->all.beta = in->beta, j->chunk_bytes = in->chunk_bytes, j->logits_bytes = in->logits_bytes;
    j->logits_dtype = in->float32_logits || j->teacher.hidden.dtype != s->dtype ? FL_FLOAT32 : s->dtype;
    return FL_OK;
}

static fl_status check_saved(const fl_sequence *s, const fl_divergence_inputs *in,
                             const fl_divergence_saved *saved, fl_rule flags, job *j) {
    const fl_call *call = &s->call;
    const fl_divergence_head *h = &in->student;
    flags |= FL_DTYPE(FL_FLOAT32) | FL_CONTIGUOUS;
    FL_TRY(fl_check(call, "comparison", saved->comparison, flags,
                    FL_SHAPE(s->rows, sizeof(fl_comparison) / sizeof(float))));
    j->all.comparisons = saved->comparison->data;

    const fl_rule sum = flags | FL_OPTIONAL | (FL_DTYPE(s->dtype) & FL_DTYPE(FL_BFLOAT16));
    FL_REQUIRE(call, h->bias || !saved->dbias_sum, "dbias_sum was given without bias");
    FL_REQUIRE(call,
               in->reduction != FL_REDUCE_NONE ||
                   !(saved->dhidden_sum || saved->dweight_sum || saved->dbias_sum),
               "gradients can be saved only for a reduced loss, but reduction is 0 (none)");
    FL_TRY(fl_check_rows(call, "dhidden_sum", saved->dhidden_sum, sum, fl_shape_of(h->hidden),
                         &j->sums.dhidden));
    FL_TRY(fl_check_rows(call, "dweight_sum", saved->dweight_sum, sum, fl_shape_of(h->weight),
                         &j->sums.dweight));
    return fl_check_rows(call, "dbias_sum", saved->dbias_sum, sum, FL_SHAPE(j->all.student.vocab),
                         &j->sums.dbias);
}

fl_status fl_divergence_forward(fl_context *context, const fl_divergence_forward_args *a) {
    fl_sequence s = {0};
    job j = {0};
    FL_TRY(check_inputs(&s, context, &a->in, &j));
    const fl_loss_outputs out = {a->loss, .stats = a->saved.stats};
    FL_TRY(fl_check_loss_outputs(&s.call, a->in.ignored, &out, &j.all.student));
    FL_TRY(fl_check(&s.call, "entropy", a->entropy,
                    FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL | FL_OUTPUT | FL_CONTIGUOUS,
                    fl_shape_of(a->in.ignored)));
    FL_TRY(check_saved(&s, &a->in, &a->saved, FL_OUTPUT, &j));
    j.loss = a->loss->data, j.all.student.entropy = fl_data(a->entropy);
    return fl_run_sequence(&s, forward, &j);
}

fl_status fl_divergence_backward(fl_context *context, const fl_divergence_backward_args *a) {
    fl_sequence s = {0};
    job j = {0};
    const fl_divergence_head *h = &a->in.student;
    FL_TRY(check_inputs(&s, context, &a->in, &j));
    const fl_loss_upstream upstream = {a->dloss, .stats = a->saved.stats};
    FL_TRY(fl_check_loss_upstream(&s.call, a->in.ignored, &upstream, &j.all.student));
    FL_TRY(check_saved(&s, &a->in, &a->saved, 0, &j));
    j.dloss = a->dloss->data;

    const fl_rule out = FL_DTYPE(s.dtype) | FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL | FL_OUTPUT | FL_CONTIGUOUS;
    FL_TRY(fl_check_rows(&s.call, "dhidden", a->dhidden, out, fl_shape_of(h->hidden), &j.to.dhidden));
    FL_TRY(fl_check_rows(&s.call, "dweight", a->dweight, out, fl_shape_of(h->weight), &j.to.dweight));
    FL_REQUIRE(&s.call, h->bias || !a->dbias, "dbias was given without bias");
    FL_TRY(fl_check_rows(&s.call, "dbias", a->dbias, out, FL_SHAPE(j.all.student.vocab), &j.to.dbias));

    if (s.rows == 0) return fl_run_sequence(&s, backward_of_nothing, &j);
    const bool all_summed = (!a->dhidden || a->saved.dhidden_sum) && (!a->dweight || a->saved.dweight_sum) &&
                            (!a->dbias || a->saved.dbias_sum);
    return fl_run_sequence(&s, all_summed ? backward_from_sums : backward_by_slices, &j);
}

#define TEACHER(name) FL_NAMED(teacher_##name, in.teacher.name, FL_READ)
#define STUDENT(name) FL_IN_AT(in.student, name)
#define HEAD(OF) OF(hidden), OF(weight), OF(bias), OF(softcap), OF(logit_scale)
#define INPUTS                                                                                               \
    HEAD(STUDENT), HEAD(TEACHER), FL_IN_AT(in, ignored), FL_IN_AT(in, beta), FL_IN_AT(in, reduction),        \
        FL_IN_AT(in, float32_logits), FL_IN_AT(in, chunk_bytes), FL_IN_AT(in, logits_bytes),                 \
        FL_IN_AT(in, allow_tf32)
#define SAVED(AT)                                                                                            \
    AT(saved, stats), AT(saved, comparison), AT(saved, dhidden_sum), AT(saved, dweight_sum),                 \
        AT(saved, dbias_sum)

#define FL_ARGS fl_divergence_forward_args
FL_OPERATION(divergence_forward, INPUTS, FL_OUT(loss), FL_OUT(entropy), SAVED(FL_OUT_AT))
#undef FL_ARGS

#define FL_ARGS fl_divergence_backward_args
FL_OPERATION(divergence_backward, FL_IN(dloss), SAVED(FL_IN_AT), INPUTS, FL_OUT(dhidden), FL_OUT(dweight),
             FL_OUT(dbias))
#undef FL_ARGS
