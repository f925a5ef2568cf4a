/* The head and its loss, sequenced once for every back end over blocks of the [rows, vocab] logits.
 * A block is built by a GEMM, turned in place into its gradient by the loss kernel, and multiplied out.
 * fusedlm/loss.h describes the three ways that blocks are cut.
 *
 * The logits are a sum of terms, each an input times a weight: the head's own, and an adapter's. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "ops/loss.h"
#include "ops/weight.h"

#define EXPANSION_BYTES (32 << 20)
#define SLICE_ALIGNMENT 256

enum { BASE, LORA, TERMS };

typedef struct {
    int64_t width; /* 0 if there is no such term */
    fl_rows hidden, weight;
} term;

typedef struct {
    fl_call call;
    fl_loss_problem loss; /* of all rows and columns */
    term terms[TERMS];    /* the base has no `weight` if it must be expanded */
    fl_stored_weight stored;
    int64_t slice;     /* how many of its outputs are expanded at a time, or 0 */
    fl_rows expansion; /* room for those */
    fl_dtype dtype;
    int64_t chunk_bytes;
    bool allow_tf32;
    void *matmul_scratch;
} head;

typedef struct {
    int64_t row, rows, col, cols;
    fl_rows values;
    term terms[TERMS]; /* from that row and that column on */
} block;

typedef struct {
    fl_rows dhidden[TERMS], dweight[TERMS], dbias;
} gradients;

static bool has_any(const gradients *g) {
    return g->dhidden[BASE].data || g->dweight[BASE].data || g->dhidden[LORA].data || g->dweight[LORA].data ||
           g->dbias.data;
}

/* ---- One block ---- */

static block block_of(const head *h, int64_t row, int64_t rows, int64_t col, int64_t cols, fl_rows values) {
    block b = {row, rows, col, cols, .values = values};
    for (int t = 0; t < TERMS; t++) {
        const term whole = h->terms[t];
        b.terms[t] =
            (term){whole.width, fl_rows_from(whole.hidden, row, 0), fl_rows_from(whole.weight, col, 0)};
    }
    return b;
}

static block columns_of(block b, int64_t first, int64_t count) {
    b.col += first, b.cols = count;
    b.values = fl_rows_from(b.values, 0, first);
    for (int t = 0; t < TERMS; t++) b.terms[t].weight = fl_rows_from(b.terms[t].weight, first, 0);
    return b;
}

static size_t expansion_bytes(const head *h) {
    return fl_min(h->slice, h->loss.vocab) * h->terms[BASE].width * fl_float_bytes(h->dtype);
}

/* As many columns from `first` on as GEMMs can read term t's weight for, which is valid until the next call.
 */
static fl_status take_slice(const head *h, const block *whole, int t, int64_t first, block *slice) {
    const bool is_ready = whole->terms[t].weight.data;
    *slice =
        columns_of(*whole, first, is_ready ? whole->cols - first : fl_min(h->slice, whole->cols - first));
    if (is_ready) return FL_OK;
    fl_sequence s = {.call = h->call};
    const fl_stored_weight part = fl_weight_part(h->stored, slice->col, slice->cols);
    slice->terms[t].weight = h->expansion;
    FL_TRY(part.format->expand(&s, &part, h->expansion));
    return fl_run_copies(&s);
}

/* cuBLAS leaves its fast kernels when a size is not a multiple of 16 bytes, so GEMMs take a block with an
 * odd vocabulary as a small remainder and then an aligned part. Returns how many parts there are. */
static int aligned_parts(const head *h, block whole, block parts[2]) {
    const int64_t aligned = whole.cols / 8 * 8;
    parts[0] = whole;
    if (h->call.device.type == FL_CPU || aligned == 0 || aligned == whole.cols) return 1;
    parts[0] = columns_of(whole, aligned, whole.cols - aligned);
    parts[1] = columns_of(whole, 0, aligned);
    return 2;
}

static fl_matmul_problem gemm_of(const head *h, int64_t m, int64_t n, fl_term term, fl_rows c) {
    return (fl_matmul_problem){m, n, {term}, c, .allow_tf32 = h->allow_tf32, .scratch = h->matmul_scratch};
}

static fl_matmul_problem logits_of(const head *h, const block *b) {
    fl_matmul_problem p = gemm_of(h, b->rows, b->cols, (fl_term){0}, b->values);
    for (int t = 0; t < TERMS; t++)
        p.terms[t] =
            (fl_term){b->terms[t].width, b->terms[t].hidden, b->terms[t].weight, .b_transposed = true};
    return p;
}

/* Builds the block's logits, runs the loss kernel on them, and leaves their gradient in place if asked. */
static fl_status evaluate(const head *h, block b, bool want_gradient) {
    const fl_backend *backend = h->call.backend;
    fl_matmul_loss_problem p = {logits_of(h, &b), fl_loss_of_rows(h->loss, b.row, b.rows)};
    p.loss.first_col = b.col, p.loss.cols = b.cols;
    p.loss.logits = b.values;
    p.loss.bias = fl_rows_from(p.loss.bias, 0, b.col);
    if (want_gradient) p.loss.dlogits = b.values;
    if (b.terms[BASE].weight.data && backend->fuses_loss && backend->fuses_loss(&h->call, &p))
        return backend->matmul_loss(&h->call, &p);

    block slice, parts[2];
    for (int64_t first = 0; first < b.cols; first += slice.cols) {
        FL_TRY(take_slice(h, &b, BASE, first, &slice));
        for (int i = 0, count = aligned_parts(h, slice, parts); i < count; i++) {
            const fl_matmul_problem logits = logits_of(h, &parts[i]);
            FL_TRY(backend->matmul(&h->call, &logits));
        }
    }
    return backend->loss(&h->call, &p.loss);
}

static fl_status add_gemm(const head *h, fl_matmul_problem p, bool overwrite, const float *factor) {
    if (!overwrite) p.addend = p.c;
    p.alpha = factor;
    return p.c.data ? h->call.backend->matmul(&h->call, &p) : FL_OK;
}

/* Multiplies out a block of logit gradients for term t. `dhidden` starts at the block's row. The first block
 * to reach an output overwrites it. */
static fl_status multiply_out(const head *h, block b, int t, fl_rows dhidden, fl_rows dweight,
                              const float *factor) {
    block slice, parts[2];
    for (int64_t first = 0; first < b.cols && (dhidden.data || dweight.data); first += slice.cols) {
        FL_TRY(take_slice(h, &b, t, first, &slice));
        for (int i = 0, count = aligned_parts(h, slice, parts); i < count; i++) {
            const block *part = &parts[i];
            const term x = part->terms[t];
            const fl_term by_weight = {part->cols, part->values, .b = x.weight};
            const fl_term by_hidden = {b.rows, part->values, x.hidden, .a_transposed = true};
            const fl_rows own = fl_rows_from(dweight, part->col, 0);
            FL_TRY(add_gemm(h, gemm_of(h, b.rows, x.width, by_weight, dhidden), slice.col == 0 && i == 0,
                            factor));
            FL_TRY(add_gemm(h, gemm_of(h, part->cols, x.width, by_hidden, own), b.row == 0, factor));
        }
    }
    return FL_OK;
}

/* Whether gradients of logits that were made along with the loss may lack their rows' factors. */
static bool defers_factors(const head *h) {
    return h->call.backend->matmul_loss && h->dtype == FL_BFLOAT16 && !h->loss.bias.data && !h->slice;
}

static size_t spare_bytes(const head *h, int64_t rows) {
    return rows * fl_max(h->terms[BASE].width, h->terms[LORA].width) * sizeof(float);
}

/* multiply_out for such a block. The factors go into the rows of hidden before its GEMM, and into those of
 * dhidden after, one at a time through `spare`. So dhidden is summed in float32, whatever its dtype. */
static fl_status multiply_out_by_rows(const head *h, block b, int t, fl_rows dhidden, fl_rows dweight,
                                      const float *factor, void *spare) {
    const int64_t width = b.terms[t].width;
    const fl_rows narrow = {spare, width, h->dtype}, wide = {spare, width, FL_FLOAT32}, none = {0};
    fl_scale_problem scale = {b.rows, width, .factor = &h->loss.stats[b.row].factor,
                              .factor_stride = sizeof(fl_row_stats) / sizeof(float),
                              .stats = &h->loss.stats[b.row]};
    if (dweight.data) {
        scale.in = b.terms[t].hidden, scale.out = b.terms[t].hidden = narrow;
        FL_TRY(h->call.backend->rescale(&h->call, &scale));
        FL_TRY(multiply_out(h, b, t, none, dweight, factor));
    }
    if (!dhidden.data) return FL_OK;
    FL_TRY(multiply_out(h, b, t, wide, none, factor));
    scale.in = wide, scale.out = dhidden;
    return h->call.backend->rescale(&h->call, &scale);
}

/* All the gradients of a block, by rows if there is a `spare`. */
static fl_status propagate(const head *h, block b, const gradients *to, const float *factor, void *spare) {
    for (int t = 0; t < TERMS; t++) {
        const fl_rows dhidden = fl_rows_from(to->dhidden[t], b.row, 0);
        FL_TRY(spare ? multiply_out_by_rows(h, b, t, dhidden, to->dweight[t], factor, spare)
                     : multiply_out(h, b, t, dhidden, to->dweight[t], factor));
    }
    if (!to->dbias.data) return FL_OK;
    const fl_rows dbias = fl_rows_from(to->dbias, 0, b.col);
    const fl_scale_problem sum = {
        b.rows, b.cols, b.values, dbias, factor, .accumulate = b.row > 0, .scratch = h->matmul_scratch};
    return h->call.backend->column_sum(&h->call, &sum);
}

/* ---- The passes ---- */

/* Gradients made in the forward pass know neither the token count nor the loss scale. In float16 they are
 * stored magnified, so that small probabilities keep their bits; the z-loss term needs headroom. */
static float saved_magnification(const head *h) {
    if (h->dtype != FL_FLOAT16) return 1;
    return h->loss.options.z_loss > 0 ? 256 : 32768;
}

static fl_status forward(head *h, fl_rows dlogits, const gradients *sums, float *loss) {
    const int64_t rows = h->loss.rows, vocab = h->loss.vocab;
    const int64_t stride = fl_round_up(vocab, FL_LOGITS_ALIGNMENT);
    const int64_t row_bytes = stride * fl_float_bytes(h->dtype);
    const int64_t chunk = dlogits.data ? rows : fl_piece_size(rows, h->chunk_bytes / row_bytes, 128);
    const bool reduced = h->loss.options.reduction != FL_REDUCE_NONE;
    const bool summing = has_any(sums), by_rows = summing && defers_factors(h);

    const size_t bytes[] = {dlogits.data ? 0 : chunk * row_bytes, reduced ? rows * sizeof(float) : 0,
                            h->call.backend->matmul_scratch_bytes, by_rows ? spare_bytes(h, chunk) : 0,
                            expansion_bytes(h)};
    void *pieces[5];
    FL_TRY(fl_reserve(&h->call, 5, bytes, pieces));
    const fl_rows values = dlogits.data ? dlogits : (fl_rows){pieces[0], stride, h->dtype};
    h->loss.loss = reduced ? pieces[1] : loss;
    h->loss.grad_scale = saved_magnification(h);
    h->matmul_scratch = pieces[2], h->expansion.data = pieces[4];

    for (int64_t row = 0; row < rows; row += chunk) {
        const block b = block_of(h, row, fl_min(chunk, rows - row), 0, vocab, values);
        FL_TRY(evaluate(h, b, dlogits.data || summing));
        FL_TRY(propagate(h, b, sums, NULL, by_rows ? pieces[3] : NULL));
    }
    return reduced ? fl_reduce_loss(&h->call, &h->loss, loss) : FL_OK;
}

static fl_status rescale(const head *h, int64_t rows, int64_t cols, fl_rows in, fl_rows out,
                         const float *factor) {
    if (!out.data) return FL_OK;
    return h->call.backend->rescale(&h->call, &(fl_scale_problem){rows, cols, in, out, .factor = factor});
}

/* The factor may be infinite or NaN, and so the zeros of ignored rows must not meet it. */
static fl_status finish_dhidden(const head *h, const gradients *in, const gradients *out,
                                const float *factor) {
    for (int t = 0; t < TERMS; t++) {
        const fl_scale_problem p = {h->loss.rows, h->terms[t].width,     in->dhidden[t], out->dhidden[t],
                                    factor,       .stats = h->loss.stats};
        if (p.out.data) FL_TRY(h->call.backend->rescale(&h->call, &p));
    }
    return FL_OK;
}

static fl_status backward_from_saved(head *h, const float *dloss, fl_rows dlogits, const gradients *sums,
                                     const gradients *to) {
    const int64_t rows = h->loss.rows, vocab = h->loss.vocab;
    const bool by_rows = dlogits.data && (defers_factors(h) || h->slice);
    const size_t bytes[] = {sizeof(float), dlogits.data ? h->call.backend->matmul_scratch_bytes : 0,
                            by_rows ? spare_bytes(h, rows) : 0, dlogits.data ? expansion_bytes(h) : 0};
    void *pieces[4];
    FL_TRY(fl_reserve(&h->call, 4, bytes, pieces));
    float *factor = pieces[0];
    h->matmul_scratch = pieces[1], h->expansion.data = pieces[3];

    FL_TRY(fl_spread_dloss(&h->call, &h->loss, dloss, h->loss.options.logit_scale / saved_magnification(h),
                           factor));
    if (dlogits.data) {
        FL_TRY(propagate(h, block_of(h, 0, rows, 0, vocab, dlogits), to, factor, by_rows ? pieces[2] : NULL));
        return by_rows ? FL_OK : finish_dhidden(h, to, to, NULL);
    }
    FL_TRY(finish_dhidden(h, sums, to, factor));
    for (int t = 0; t < TERMS; t++)
        FL_TRY(rescale(h, vocab, h->terms[t].width, sums->dweight[t], to->dweight[t], factor));
    return rescale(h, 1, vocab, sums->dbias, to->dbias, factor);
}

/* Each slice of dweight is written once, so only dhidden, the small gradient, needs a float32 sum. */
static fl_status backward_by_slices(head *h, const float *dloss, const gradients *to) {
    const int64_t rows = h->loss.rows, vocab = h->loss.vocab;
    const int64_t col_bytes = rows * fl_float_bytes(h->dtype);
    int64_t cols = fl_round_up(fl_piece_size(vocab, h->chunk_bytes / col_bytes, FL_LOGITS_ALIGNMENT), 8);
    if (h->slice) cols = fl_min(cols, h->slice); /* so that one expansion serves both of its GEMMs */

    size_t bytes[4 + TERMS] = {cols * col_bytes, sizeof(float), h->call.backend->matmul_scratch_bytes,
                               expansion_bytes(h)};
    for (int t = 0; t < TERMS; t++)
        if (to->dhidden[t].data && to->dhidden[t].dtype != FL_FLOAT32)
            bytes[4 + t] = rows * h->terms[t].width * sizeof(float);
    void *pieces[4 + TERMS];
    FL_TRY(fl_reserve(&h->call, 4 + TERMS, bytes, pieces));
    gradients sums = *to;
    for (int t = 0; t < TERMS; t++)
        if (bytes[4 + t]) sums.dhidden[t] = (fl_rows){pieces[4 + t], h->terms[t].width, FL_FLOAT32};
    FL_TRY(fl_set_upstream(&h->call, &h->loss, dloss, pieces[1]));
    h->matmul_scratch = pieces[2], h->expansion.data = pieces[3];

    const fl_rows values = {pieces[0], cols, h->dtype};
    for (int64_t col = 0; col < vocab; col += cols) {
        block b = block_of(h, 0, rows, col, fl_min(cols, vocab - col), values), slice;
        FL_TRY(take_slice(h, &b, BASE, 0, &slice));
        FL_TRY(evaluate(h, slice, true));
        FL_TRY(propagate(h, slice, &sums, NULL, NULL));
    }
    for (int t = 0; t < TERMS; t++)
        if (bytes[4 + t]) FL_TRY(rescale(h, rows, h->terms[t].width, sums.dhidden[t], to->dhidden[t], NULL));
    return FL_OK;
}

static fl_status fill_with_zeros(const head *h, int64_t count, fl_rows out) {
    const fl_scale_problem sum_of_no_rows = {.cols = count, .out = out};
    return out.data ? h->call.backend->column_sum(&h->call, &sum_of_no_rows) : FL_OK;
}

static fl_status backward_of_nothing(const head *h, const gradients *to) {
    for (int t = 0; t < TERMS; t++)
        FL_TRY(fill_with_zeros(h, h->loss.vocab * h->terms[t].width, to->dweight[t]));
    return fill_with_zeros(h, h->loss.vocab, to->dbias);
}

/* ---- Arguments ---- */

static fl_status check_weight(head *h, const fl_head_inputs *in) {
    const fl_call *call = &h->call;
    const fl_stored_weight *w = &h->stored;
    const int64_t width = h->terms[BASE].width;
    FL_REQUIRE(call, !in->weight.transposed, "the head's weight cannot be transposed");
    FL_TRY(fl_check_weight(call, &in->weight, width, FL_ANY, in->cast_weight ? FL_FLOATS : FL_DTYPE(h->dtype),
                           &h->stored));
    FL_REQUIRE(call, w->format->expand, "weight is in %s, which cannot be expanded", w->format->name);
    if (w->format->is_float && w->data.dtype == h->dtype) {
        h->terms[BASE].weight = w->data;
    } else {
        const int64_t most = fl_min(EXPANSION_BYTES, h->chunk_bytes) / (width * fl_float_bytes(h->dtype));
        h->slice = fl_max(most / SLICE_ALIGNMENT, 1) * SLICE_ALIGNMENT;
        h->expansion = (fl_rows){NULL, width, h->dtype};
    }
    return FL_OK;
}

static fl_status check_lora(head *h, const fl_head_inputs *in) {
    const fl_call *call = &h->call;
    term *lora = &h->terms[LORA];
    if (!in->lora_hidden && !in->lora_weight) return FL_OK;
    FL_TRY(fl_check_rows(call, "lora_weight", in->lora_weight, FL_DTYPE(h->dtype),
                         FL_SHAPE(h->loss.vocab, FL_ANY), &lora->weight));
    lora->width = fl_last_size(in->lora_weight);
    FL_REQUIRE(call, lora->width > 0, "lora_weight has rank 0, but must have at least 1");
    int64_t sizes[FL_MAX_DIMS];
    const fl_shape shape = {in->hidden->ndim, memcpy(sizes, in->hidden->shape, sizeof sizes)};
    sizes[shape.ndim - 1] = lora->width;
    return fl_check_rows(call, "lora_hidden", in->lora_hidden, FL_DTYPE(h->dtype), shape, &lora->hidden);
}

static fl_status check_inputs(head *h, fl_context *context, const fl_head_inputs *in) {
    *h = (head){.chunk_bytes = in->chunk_bytes, .allow_tf32 = in->allow_tf32};
    fl_call *call = &h->call;
    term *base = &h->terms[BASE];
    FL_TRY(fl_begin(call, context, "hidden", in->hidden, 1));
    const fl_rule like_hidden = FL_DTYPE(in->hidden->dtype);
    h->dtype = in->hidden->dtype, base->width = fl_last_size(in->hidden);

    FL_REQUIRE(call, base->width > 0, "hidden has width 0, but must have at least 1");
    FL_REQUIRE(call, in->chunk_bytes > 0, "chunk_bytes is %" PRId64 ", but must be positive",
               in->chunk_bytes);
    FL_REQUIRE(call, call->device.type != FL_CPU || context->matmul,
               "the head needs a matmul callback on the CPU");
    FL_TRY(fl_check_rows(call, "hidden", in->hidden, like_hidden, fl_shape_of(in->hidden), &base->hidden));
    FL_TRY(check_weight(h, in));
    const int64_t vocab = h->stored.out;
    FL_TRY(fl_check_loss(call, in->hidden, vocab, &in->loss, &h->loss));
    FL_TRY(check_lora(h, in));
    return fl_check_rows(call, "bias", in->bias, like_hidden | FL_OPTIONAL, FL_SHAPE(vocab), &h->loss.bias);
}

/* `suffix` ends their names. The weight's may also have the dtypes in `narrow`. */
static fl_status check_gradients(const head *h, const fl_head_inputs *in, const fl_head_gradients *given,
                                 const char *suffix, fl_rule rule, fl_rule narrow, gradients *g) {
    const fl_call *call = &h->call;
    const struct {
        const char *name;
        const fl_tensor *gradient, *of;
        fl_rows *rows;
    } all[] = {
        {"hidden", given->dhidden, in->hidden, &g->dhidden[BASE]},
        {"weight", given->dweight, in->weight.data, &g->dweight[BASE]},
        {"bias", given->dbias, in->bias, &g->dbias},
        {"lora_hidden", given->dlora_hidden, in->lora_hidden, &g->dhidden[LORA]},
        {"lora_weight", given->dlora_weight, in->lora_weight, &g->dweight[LORA]},
    };
    *g = (gradients){0};
    FL_REQUIRE(call, !h->slice || !given->dweight,
               "dweight%s was given, but a weight that is expanded is frozen", suffix);
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
        if (!all[i].gradient) continue;
        char name[32];
        snprintf(name, sizeof name, "d%s%s", all[i].name, suffix);
        FL_REQUIRE(call, all[i].of, "%s was given without %s", name, all[i].name);
        const fl_rule own = rule | FL_CONTIGUOUS | (all[i].rows == &g->dweight[BASE] ? narrow : 0);
        FL_TRY(fl_check_rows(call, name, all[i].gradient, own, fl_shape_of(all[i].of), all[i].rows));
    }
    return FL_OK;
}

static fl_status check_saved(const head *h, const fl_head_inputs *in, const fl_head_saved *saved,
                             fl_rule flags, fl_rows *dlogits, gradients *sums) {
    const fl_call *call = &h->call;
    FL_TRY(fl_check_rows(call, "dlogits", saved->dlogits,
                         FL_DTYPE(h->dtype) | flags | FL_OPTIONAL | FL_CONTIGUOUS,
                         FL_SHAPE(h->loss.rows, fl_round_up(h->loss.vocab, FL_LOGITS_ALIGNMENT)), dlogits));
    FL_TRY(check_gradients(h, in, &saved->sums, "_sum", FL_DTYPE(FL_FLOAT32) | flags,
                           FL_DTYPE(h->dtype) & FL_DTYPE(FL_BFLOAT16), sums));
    const bool any = saved->dlogits || has_any(sums);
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
    FL_RETURN_ON_DEVICE(&h.call, forward(&h, dlogits, &sums, a->out.loss->data));
}

static bool are_all_summed(const gradients *to, const gradients *sums) {
    for (int t = 0; t < TERMS; t++)
        if ((to->dhidden[t].data && !sums->dhidden[t].data) ||
            (to->dweight[t].data && !sums->dweight[t].data))
            return false;
    return !to->dbias.data || sums->dbias.data;
}

fl_status fl_head_backward(fl_context *context, const fl_head_backward_args *a) {
    head h;
    fl_rows dlogits;
    gradients sums, to;
    FL_TRY(check_inputs(&h, context, &a->in));
    FL_TRY(fl_check_loss_upstream(&h.call, a->in.loss.target, &a->upstream, &h.loss));
    FL_TRY(check_saved(&h, &a->in, &a->saved, 0, &dlogits, &sums));
    FL_TRY(check_gradients(&h, &a->in, &a->out, "", FL_DTYPE(h.dtype) | FL_DTYPE(FL_FLOAT32) | FL_OUTPUT, 0,
                           &to));

    if (h.loss.rows == 0) FL_RETURN_ON_DEVICE(&h.call, backward_of_nothing(&h, &to));
    if (!has_any(&to)) return FL_OK;
    const float *dloss = a->upstream.dloss->data;
    if (dlogits.data || are_all_summed(&to, &sums))
        FL_RETURN_ON_DEVICE(&h.call, backward_from_saved(&h, dloss, dlogits, &sums, &to));
    FL_RETURN_ON_DEVICE(&h.call, backward_by_slices(&h, dloss, &to));
}

/* The weight's members go by their own names, since a torch.library operator takes no structs. */
#define WEIGHT                                                                                               \
    FL_NAMED(weight, in.weight.data, FL_READ), FL_IN_AT(in.weight, format), FL_IN_AT(in.weight, scales),     \
        FL_IN_AT(in.weight.packing, outputs), FL_IN_AT(in.weight.packing, inputs),                           \
        FL_IN_AT(in.weight.packing, block_rows), FL_IN_AT(in.weight.packing, block_cols),                    \
        FL_IN_AT(in.weight.packing, scale_table), FL_IN_AT(in.weight.packing, group_scales),                 \
        FL_IN_AT(in.weight.packing, scale_offset), FL_IN_AT(in, cast_weight)
#define INPUTS                                                                                               \
    FL_IN_AT(in, hidden), WEIGHT, FL_IN_AT(in, bias), FL_IN_AT(in, lora_hidden), FL_IN_AT(in, lora_weight),  \
        FL_LOSS_INPUTS(in.loss), FL_IN_AT(in, chunk_bytes), FL_IN_AT(in, allow_tf32)
#define SUM(name, access) FL_NAMED(name##_sum, saved.sums.name, access)
#define SAVED(access)                                                                                        \
    FL_NAMED(dlogits, saved.dlogits, access), SUM(dhidden, access), SUM(dweight, access),                    \
        SUM(dbias, access), SUM(dlora_hidden, access), SUM(dlora_weight, access)

#define FL_ARGS fl_head_forward_args
FL_OPERATION(head_forward, INPUTS, FL_LOSS_OUTPUTS, SAVED(FL_WRITTEN))
#undef FL_ARGS

#define FL_ARGS fl_head_backward_args
FL_OPERATION(head_backward, FL_LOSS_UPSTREAM, SAVED(FL_READ), INPUTS, FL_OUT_AT(out, dhidden),
             FL_OUT_AT(out, dweight), FL_OUT_AT(out, dbias), FL_OUT_AT(out, dlora_hidden),
             FL_OUT_AT(out, dlora_weight))
#undef FL_ARGS
