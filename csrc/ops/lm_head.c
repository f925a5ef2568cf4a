/* The head and its loss, sequenced once for every back end over blocks of the [rows, vocab] logits.
 * A block is built by a GEMM, turned in place into its gradient by the loss kernel, and multiplied out.
 * fusedlm/loss.h describes the three ways that blocks are cut. */
#include <inttypes.h>

#include "ops/loss.h"

typedef struct {
    fl_call call;
    fl_loss_problem loss; /* of all rows and columns */
    fl_rows hidden, weight;
    int64_t width, chunk_bytes;
    bool allow_tf32;
    void *matmul_scratch;
} head;

typedef struct {
    int64_t row, rows, col, cols;
    fl_rows values;
} block;

typedef struct {
    fl_rows dhidden, dweight, dbias;
} gradients;

/* ---- One block ---- */

/* cuBLAS leaves its fast kernels when a size is not a multiple of 16 bytes, so GEMMs take a block with an
 * odd vocabulary as a small remainder and then an aligned part. Returns how many parts there are. */
static int aligned_parts(const head *h, block whole, block parts[2]) {
    const int64_t aligned = whole.cols / 8 * 8;
    parts[0] = parts[1] = whole;
    if (h->call.device.type == FL_CPU || aligned == 0 || aligned == whole.cols) return 1;
    parts[0].col += aligned;
    parts[0].cols -= aligned;
    parts[0].values = fl_rows_from(whole.values, 0, aligned);
    parts[1].cols = aligned;
    return 2;
}

static fl_matmul_problem gemm_of(const head *h, int64_t m, int64_t n, fl_term term, fl_rows c) {
    return (fl_matmul_problem){m, n, {term}, c, .allow_tf32 = h->allow_tf32, .scratch = h->matmul_scratch};
}

static fl_matmul_problem logits_of(const head *h, block b) {
    const fl_term term = {h->width, fl_rows_from(h->hidden, b.row, 0), fl_rows_from(h->weight, b.col, 0),
                          .b_transposed = true};
    return gemm_of(h, b.rows, b.cols, term, b.values);
}

/* Builds the block's logits, runs the loss kernel on them, and leaves their gradient in place if asked. */
static fl_status evaluate(const head *h, block b, bool want_gradient) {
    const fl_backend *backend = h->call.backend;
    fl_matmul_loss_problem p = {logits_of(h, b), fl_loss_of_rows(h->loss, b.row, b.rows)};
    p.loss.first_col = b.col, p.loss.cols = b.cols;
    p.loss.logits = b.values;
    p.loss.bias = fl_rows_from(p.loss.bias, 0, b.col);
    if (want_gradient) p.loss.dlogits = b.values;
    if (backend->fuses_loss && backend->fuses_loss(&h->call, &p)) return backend->matmul_loss(&h->call, &p);

    block parts[2];
    for (int i = 0, count = aligned_parts(h, b, parts); i < count; i++) {
        const fl_matmul_problem logits = logits_of(h, parts[i]);
        FL_TRY(backend->matmul(&h->call, &logits));
    }
    return backend->loss(&h->call, &p.loss);
}

static fl_status add_gemm(const head *h, fl_matmul_problem p, bool overwrite, const float *factor) {
    if (!overwrite) p.addend = p.c;
    p.alpha = factor;
    return p.c.data ? h->call.backend->matmul(&h->call, &p) : FL_OK;
}

/* Multiplies out a block of logit gradients, with `hidden` for its rows. The first block to reach an output
 * overwrites it. */
static fl_status propagate(const head *h, block b, fl_rows hidden, gradients to, const float *factor) {
    block parts[2];
    for (int i = 0, count = aligned_parts(h, b, parts); i < count; i++) {
        const block part = parts[i];
        const fl_term by_weight = {part.cols, part.values, .b = fl_rows_from(h->weight, part.col, 0)};
        const fl_term by_hidden = {b.rows, part.values, hidden, .a_transposed = true};
        const fl_rows dhidden = fl_rows_from(to.dhidden, b.row, 0),
                      dweight = fl_rows_from(to.dweight, part.col, 0);
        FL_TRY(add_gemm(h, gemm_of(h, b.rows, h->width, by_weight, dhidden), b.col == 0 && i == 0, factor));
        FL_TRY(add_gemm(h, gemm_of(h, part.cols, h->width, by_hidden, dweight), b.row == 0, factor));
    }
    if (!to.dbias.data) return FL_OK;
    const fl_rows dbias = fl_rows_from(to.dbias, 0, b.col);
    const fl_scale_problem sum = {
        b.rows, b.cols, b.values, dbias, factor, .accumulate = b.row > 0, .scratch = h->matmul_scratch};
    return h->call.backend->column_sum(&h->call, &sum);
}

/* Whether gradients of logits that were made along with the loss may lack their rows' factors. */
static bool defers_factors(const head *h) {
    return h->call.backend->matmul_loss && h->hidden.dtype == FL_BFLOAT16 && !h->loss.bias.data;
}

static size_t spare_bytes(const head *h, int64_t rows) {
    return defers_factors(h) ? rows * h->width * sizeof(float) : 0;
}

/* propagate for such a block. The factors go into the rows of hidden before its GEMM, and into those of
 * dhidden after, one at a time through `spare`. */
static fl_status propagate_rows(const head *h, block b, gradients to, const float *factor, void *spare) {
    const fl_rows hidden = fl_rows_from(h->hidden, b.row, 0), dhidden = fl_rows_from(to.dhidden, b.row, 0);
    if (!defers_factors(h)) return propagate(h, b, hidden, to, factor);

    const fl_rows narrow = {spare, h->width, hidden.dtype}, wide = {spare, h->width, FL_FLOAT32};
    fl_scale_problem scale = {b.rows, h->width, .factor = &h->loss.stats[b.row].factor,
                              .factor_stride = sizeof(fl_row_stats) / sizeof(float),
                              .stats = &h->loss.stats[b.row]};
    if (to.dweight.data) {
        scale.in = hidden, scale.out = narrow;
        FL_TRY(h->call.backend->rescale(&h->call, &scale));
        FL_TRY(propagate(h, b, narrow, (gradients){.dweight = to.dweight}, factor));
    }
    if (!dhidden.data) return FL_OK;
    b.row = 0;
    FL_TRY(propagate(h, b, hidden, (gradients){.dhidden = wide}, factor));
    scale.in = wide, scale.out = dhidden;
    return h->call.backend->rescale(&h->call, &scale);
}

/* ---- The passes ---- */

/* Gradients made in the forward pass know neither the token count nor the loss scale. In float16 they are
 * stored magnified, so that small probabilities keep their bits; the z-loss term needs headroom. */
static float saved_magnification(const head *h) {
    if (h->hidden.dtype != FL_FLOAT16) return 1;
    return h->loss.options.z_loss > 0 ? 256 : 32768;
}

static fl_status forward(head *h, fl_rows dlogits, gradients sums, float *loss) {
    const int64_t rows = h->loss.rows, vocab = h->loss.vocab;
    const int64_t stride = fl_round_up(vocab, FL_LOGITS_ALIGNMENT);
    const int64_t row_bytes = stride * fl_float_bytes(h->hidden.dtype);
    const int64_t chunk = dlogits.data ? rows : fl_piece_size(rows, h->chunk_bytes / row_bytes, 128);
    const bool reduced = h->loss.options.reduction != FL_REDUCE_NONE;
    const bool summing = sums.dhidden.data || sums.dweight.data || sums.dbias.data;

    const size_t bytes[] = {dlogits.data ? 0 : chunk * row_bytes, reduced ? rows * sizeof(float) : 0,
                            h->call.backend->matmul_scratch_bytes, summing ? spare_bytes(h, chunk) : 0};
    void *pieces[4];
    FL_TRY(fl_reserve(&h->call, 4, bytes, pieces));
    const fl_rows values = dlogits.data ? dlogits : (fl_rows){pieces[0], stride, h->hidden.dtype};
    h->loss.loss = reduced ? pieces[1] : loss;
    h->loss.grad_scale = saved_magnification(h);
    h->matmul_scratch = pieces[2];

    for (int64_t row = 0; row < rows; row += chunk) {
        const block b = {row, fl_min(chunk, rows - row), 0, vocab, values};
        FL_TRY(evaluate(h, b, dlogits.data || summing));
        FL_TRY(propagate_rows(h, b, sums, NULL, pieces[3]));
    }
    return reduced ? fl_reduce_loss(&h->call, &h->loss, loss) : FL_OK;
}

static fl_status rescale(const head *h, int64_t rows, int64_t cols, fl_rows in, fl_rows out,
                         const float *factor) {
    if (!out.data) return FL_OK;
    return h->call.backend->rescale(&h->call, &(fl_scale_problem){rows, cols, in, out, .factor = factor});
}

/* The factor may be infinite or NaN, and so the zeros of ignored rows must not meet it. */
static fl_status finish_dhidden(const head *h, fl_rows in, fl_rows out, const float *factor) {
    const fl_scale_problem p = {h->loss.rows, h->width, in, out, factor, .stats = h->loss.stats};
    return out.data ? h->call.backend->rescale(&h->call, &p) : FL_OK;
}

static fl_status backward_from_saved(head *h, const float *dloss, fl_rows dlogits, gradients sums,
                                     gradients to) {
    void *pieces[3];
    const size_t bytes[] = {sizeof(float), dlogits.data ? h->call.backend->matmul_scratch_bytes : 0,
                            dlogits.data ? spare_bytes(h, h->loss.rows) : 0};
    FL_TRY(fl_reserve(&h->call, 3, bytes, pieces));
    float *factor = pieces[0];
    h->matmul_scratch = pieces[1];

    const int64_t rows = h->loss.rows, vocab = h->loss.vocab;
    FL_TRY(fl_spread_dloss(&h->call, &h->loss, dloss, h->loss.options.logit_scale / saved_magnification(h),
                           factor));
    if (dlogits.data) {
        FL_TRY(propagate_rows(h, (block){0, rows, 0, vocab, dlogits}, to, factor, pieces[2]));
        return defers_factors(h) ? FL_OK : finish_dhidden(h, to.dhidden, to.dhidden, NULL);
    }
    FL_TRY(finish_dhidden(h, sums.dhidden, to.dhidden, factor));
    FL_TRY(rescale(h, vocab, h->width, sums.dweight, to.dweight, factor));
    return rescale(h, 1, vocab, sums.dbias, to.dbias, factor);
}

/* Each slice of dweight is written once, so only dhidden, the small gradient, needs a float32 sum. */
static fl_status backward_by_slices(head *h, const float *dloss, gradients to) {
    const int64_t rows = h->loss.rows, vocab = h->loss.vocab;
    const int64_t col_bytes = rows * fl_float_bytes(h->hidden.dtype);
    const int64_t slice =
        fl_round_up(fl_piece_size(vocab, h->chunk_bytes / col_bytes, FL_LOGITS_ALIGNMENT), 8);
    const bool widen = to.dhidden.data && to.dhidden.dtype != FL_FLOAT32;

    const size_t bytes[] = {slice * col_bytes, widen ? rows * h->width * sizeof(float) : 0, sizeof(float),
                            h->call.backend->matmul_scratch_bytes};
    void *pieces[4];
    FL_TRY(fl_reserve(&h->call, 4, bytes, pieces));
    gradients sums = to;
    if (widen) sums.dhidden = (fl_rows){pieces[1], h->width, FL_FLOAT32};
    FL_TRY(fl_set_upstream(&h->call, &h->loss, dloss, pieces[2]));
    h->matmul_scratch = pieces[3];

    for (int64_t col = 0; col < vocab; col += slice) {
        const block b = {0, rows, col, fl_min(slice, vocab - col), {pieces[0], slice, h->hidden.dtype}};
        FL_TRY(evaluate(h, b, true));
        FL_TRY(propagate(h, b, h->hidden, sums, NULL));
    }
    return widen ? rescale(h, rows, h->width, sums.dhidden, to.dhidden, NULL) : FL_OK;
}

/* A sum over no rows is zero. */
static fl_status backward_of_nothing(const head *h, gradients to) {
    const fl_scale_problem dweight = {.cols = h->loss.vocab * h->width, .out = to.dweight};
    const fl_scale_problem dbias = {.cols = h->loss.vocab, .out = to.dbias};
    if (to.dweight.data) FL_TRY(h->call.backend->column_sum(&h->call, &dweight));
    return to.dbias.data ? h->call.backend->column_sum(&h->call, &dbias) : FL_OK;
}

/* ---- Arguments ---- */

static fl_status check_inputs(head *h, fl_context *context, const fl_head_inputs *in) {
    *h = (head){.chunk_bytes = in->chunk_bytes, .allow_tf32 = in->allow_tf32};
    fl_call *call = &h->call;
    FL_TRY(fl_begin(call, context, "hidden", in->hidden, 1));
    const fl_rule like_hidden = FL_DTYPE(in->hidden->dtype);
    h->width = fl_last_size(in->hidden);

    FL_REQUIRE(call, h->width > 0, "hidden has width 0, but must have at least 1");
    FL_REQUIRE(call, in->chunk_bytes > 0, "chunk_bytes is %" PRId64 ", but must be positive",
               in->chunk_bytes);
    FL_REQUIRE(call, call->device.type != FL_CPU || context->matmul,
               "the head needs a matmul callback on the CPU");
    FL_TRY(fl_check_rows(call, "hidden", in->hidden, like_hidden, fl_shape_of(in->hidden), &h->hidden));
    FL_TRY(fl_check_rows(call, "weight", in->weight, like_hidden, FL_SHAPE(FL_ANY, h->width), &h->weight));
    const int64_t vocab = in->weight->shape[0];
    FL_TRY(fl_check_loss(call, in->hidden, vocab, &in->loss, &h->loss));
    return fl_check_rows(call, "bias", in->bias, like_hidden | FL_OPTIONAL, FL_SHAPE(vocab), &h->loss.bias);
}

static fl_status check_saved(const head *h, const fl_head_inputs *in, const fl_head_saved *saved,
                             fl_rule flags, fl_rows *dlogits, gradients *sums) {
    const fl_call *call = &h->call;
    flags |= FL_OPTIONAL | FL_CONTIGUOUS;
    const fl_rule sum = FL_DTYPE(FL_FLOAT32) | flags;
    FL_TRY(fl_check_rows(call, "dlogits", saved->dlogits, FL_DTYPE(h->hidden.dtype) | flags,
                         FL_SHAPE(h->loss.rows, fl_round_up(h->loss.vocab, FL_LOGITS_ALIGNMENT)), dlogits));
    FL_TRY(
        fl_check_rows(call, "dhidden_sum", saved->dhidden_sum, sum, fl_shape_of(in->hidden), &sums->dhidden));
    FL_TRY(fl_check_rows(call, "dweight_sum", saved->dweight_sum,
                         sum | (FL_DTYPE(h->hidden.dtype) & FL_DTYPE(FL_BFLOAT16)), fl_shape_of(in->weight),
                         &sums->dweight));
    FL_REQUIRE(call, in->bias || !saved->dbias_sum, "dbias_sum was given without bias");
    FL_TRY(fl_check_rows(call, "dbias_sum", saved->dbias_sum, sum, FL_SHAPE(h->loss.vocab), &sums->dbias));
    const bool any = saved->dlogits || saved->dhidden_sum || saved->dweight_sum || saved->dbias_sum;
    FL_REQUIRE(call, !any || flags & FL_OUTPUT || h->loss.options.reduction != FL_REDUCE_NONE,
               "saved gradients serve only a reduced loss, but reduction is 0 (none)");
    /* A weight of any size could overflow a saved float16 gradient. */
    FL_REQUIRE(call, !any || !in->loss.class_weight, "gradients cannot be saved when class_weight is given");
    return FL_OK;
}

fl_status fl_head_forward(fl_context *context, const fl_head_forward_args *a) {
    head h;
    fl_rows dlogits;
    gradients sums;
    FL_TRY(check_inputs(&h, context, &a->in));
    FL_TRY(fl_check_loss_outputs(&h.call, a->in.loss.target, &a->out, &h.loss));
    FL_TRY(check_saved(&h, &a->in, &a->saved, FL_OUTPUT, &dlogits, &sums));
    FL_RETURN_ON_DEVICE(&h.call, forward(&h, dlogits, sums, a->out.loss->data));
}

fl_status fl_head_backward(fl_context *context, const fl_head_backward_args *a) {
    head h;
    fl_rows dlogits;
    gradients sums, to;
    FL_TRY(check_inputs(&h, context, &a->in));
    FL_TRY(fl_check_loss_upstream(&h.call, a->in.loss.target, &a->upstream, &h.loss));
    FL_TRY(check_saved(&h, &a->in, &a->saved, 0, &dlogits, &sums));

    const fl_rule out =
        FL_DTYPE(h.hidden.dtype) | FL_DTYPE(FL_FLOAT32) | FL_OPTIONAL | FL_OUTPUT | FL_CONTIGUOUS;
    FL_TRY(fl_check_rows(&h.call, "dhidden", a->dhidden, out, fl_shape_of(a->in.hidden), &to.dhidden));
    FL_TRY(fl_check_rows(&h.call, "dweight", a->dweight, out, fl_shape_of(a->in.weight), &to.dweight));
    FL_REQUIRE(&h.call, a->in.bias || !a->dbias, "dbias was given without bias");
    FL_TRY(fl_check_rows(&h.call, "dbias", a->dbias, out, FL_SHAPE(h.loss.vocab), &to.dbias));

    if (h.loss.rows == 0) FL_RETURN_ON_DEVICE(&h.call, backward_of_nothing(&h, to));
    if (!a->dhidden && !a->dweight && !a->dbias) return FL_OK;
    const bool all_summed = (!a->dhidden || sums.dhidden.data) && (!a->dweight || sums.dweight.data) &&
                            (!a->dbias || sums.dbias.data);
    const float *dloss = a->upstream.dloss->data;
    if (dlogits.data || all_summed)
        FL_RETURN_ON_DEVICE(&h.call, backward_from_saved(&h, dloss, dlogits, sums, to));
    FL_RETURN_ON_DEVICE(&h.call, backward_by_slices(&h, dloss, to));
}

#define INPUTS                                                                                               \
    FL_IN_AT(in, hidden), FL_IN_AT(in, weight), FL_IN_AT(in, bias), FL_LOSS_INPUTS(in.loss),                 \
        FL_IN_AT(in, chunk_bytes), FL_IN_AT(in, allow_tf32)
#define SAVED(AT) AT(saved, dlogits), AT(saved, dhidden_sum), AT(saved, dweight_sum), AT(saved, dbias_sum)

#define FL_ARGS fl_head_forward_args
FL_OPERATION(head_forward, INPUTS, FL_LOSS_OUTPUTS, SAVED(FL_OUT_AT))
#undef FL_ARGS

#define FL_ARGS fl_head_backward_args
FL_OPERATION(head_backward, FL_LOSS_UPSTREAM, SAVED(FL_IN_AT), INPUTS, FL_OUT(dhidden), FL_OUT(dweight),
             FL_OUT(dbias))
#undef FL_ARGS
