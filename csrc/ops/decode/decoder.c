/* A decode step, for every back end: embed, each half, the head, and the sample. */
#include <inttypes.h>
#include <stdlib.h>

#include "ops/decode/projection.h"
#include "ops/sample.h"

struct fl_decoder {
    fl_call call;           /* without its context; it has no back end until fl_decoder_begin */
    fl_embed_problem embed; /* whose y is the residual stream */
    fl_pass *halves;
    int half_count;
    fl_norm norm;
    fl_group head;
    fl_sample_problem sample;
    fl_paging paging;
    void *recording;
    fl_tensor workspace; /* that the recording uses */
};

/* ---- The step ---- */

/* A half's tail is left to the next GEMM that reads its result, unless that is not the very next, or the half
 * has a gain.
 *
 * The residual stream lives in two buffers. A half works in place, unless its successor has yet to read its
 * x, or it has a tail: the blocks of that GEMM still read the residual when one of them stores the sum. */
static fl_status step(fl_sequence *s, const void *job) {
    const fl_decoder *d = job;
    FL_TRY(FL_STEP(s, embed, &d->embed));
    const fl_rows buffers[] = {d->embed.y, fl_push_activation(s, d->embed.width)};
    const fl_rows branch = fl_push_activation(s, d->embed.width);
    int input = 0, stream = 0; /* among the buffers */
    fl_pass passes[2];         /* this half's, and the previous one's */
    const fl_pass *unfinished = NULL;
    for (int i = 0; i < d->half_count; i++) {
        const size_t mark = fl_mark(s);
        fl_pass *h = &passes[i % 2];
        *h = d->halves[i];
        const bool shares_x = i + 1 < d->half_count && d->halves[i + 1].parallel;
        if (!h->parallel) input = stream;
        h->x = buffers[input], h->residual = buffers[stream], h->branch = branch, h->unfinished = unfinished;
        stream = shares_x ? !input : fl_has_tail(h) ? !stream : stream;
        h->y = buffers[stream];
        FL_TRY(h->core->decode(s, h));
        unfinished = fl_has_tail(h) && !shares_x && !h->gain.data ? h : NULL;
        if (fl_has_tail(h) && !unfinished) FL_TRY(fl_run_tail(s, h, branch));
        if (h->gain.data) FL_TRY(fl_apply_gain(s, h, h->y, h->y));
        fl_pop(s, mark);
    }
    fl_sample_problem sample = d->sample;
    sample.raw_logits = fl_push_activation(s, fl_round_up(sample.vocab, FL_LOGITS_ALIGNMENT));
    FL_TRY(fl_project_step(s, (fl_projection_step){&d->norm, &d->head, .x = buffers[stream],
                                                   .y = sample.raw_logits, unfinished,
                                                   .has_pages = d->paging.rows.groups}));
    return FL_RESERVING_STEP(s, sample, &sample);
}

static fl_status launch_step(const fl_call *call, const void *job) {
    const fl_decoder *d = job;
    fl_sequence s = {.call = *call, .rows = d->embed.rows, .dtype = d->embed.y.dtype};
    return fl_run_sequence(&s, step, d);
}

static fl_status discard_recording(const fl_call *call, fl_decoder *d) {
    void *recording = d->recording;
    d->recording = NULL;
    return recording ? call->backend->discard(call, recording) : FL_OK;
}

/* The first two steps load the kernels, and keep the device busy while the host records the others. */
static fl_status run_step(const fl_call *call, fl_decoder *d) {
    const fl_tensor *workspace = call->context->workspace;
    if (d->recording && workspace && workspace->data == d->workspace.data) {
        FL_TRY(fl_check(call, "workspace", workspace, FL_DTYPE(FL_UINT8) | FL_OUTPUT | FL_CONTIGUOUS,
                        fl_shape_of(&d->workspace)));
        return call->backend->replay(call, d->recording);
    }
    FL_TRY(launch_step(call, d));
    FL_TRY(discard_recording(call, d));
    const bool records = call->backend->record && d->workspace.data && d->embed.clock.steps > 2;
    d->workspace = *workspace;
    return records ? call->backend->record(call, launch_step, d, &d->recording) : FL_OK;
}

static fl_status resume(fl_call *call, fl_context *context, const fl_decoder *d) {
    if (!d || !d->call.backend) return fl_fail(context, FL_ERROR_VALUE, "the decoder has not been begun");
    *call = d->call, call->context = context;
    return FL_OK;
}

fl_status fl_decoder_step(fl_context *context, const fl_decoder_step_args *a) {
    fl_call call;
    FL_TRY(resume(&call, context, a->decoder));
    FL_REQUIRE(&call, call.device.type != FL_CPU || context->matmul,
               "a decoder needs a matmul callback on the CPU");
    FL_RETURN_ON_DEVICE(&call, run_step(&call, a->decoder));
}

/* ---- Making one ---- */

fl_decoder *fl_new_decoder(void) { return calloc(1, sizeof(fl_decoder)); }

void fl_free_decoder(fl_decoder *d) {
    if (!d) return;
    fl_context context = {0};
    d->call.context = &context;
    if (d->recording && fl_enter(&d->call) == FL_OK) fl_leave(&d->call, discard_recording(&d->call, d));
    free(d->halves);
    free(d);
}

fl_status fl_decoder_begin(fl_context *context, const fl_decoder_begin_args *a) {
    fl_decoder d = {.embed.scale = a->embedding_scale};
    const fl_call *call = &d.call;
    FL_TRY(fl_begin(&d.call, context, "x", a->x, 2));
    FL_REQUIRE(call, a->decoder && !a->decoder->call.backend,
               "the decoder is missing, or has been begun already");
    FL_REQUIRE(call, a->steps > 0 && a->steps <= INT32_MAX, "steps is %" PRId64 ", but must be 1 to 2^31 - 1",
               a->steps);
    const fl_rule like_x = FL_DTYPE(a->x->dtype);
    FL_TRY(fl_check_rows(call, "x", a->x, like_x | FL_OUTPUT | FL_CONTIGUOUS, FL_SHAPE(FL_ANY, FL_ANY),
                         &d.embed.y));
    const int64_t rows = a->x->shape[0], width = a->x->shape[1];
    FL_TRY(fl_check_rows(call, "embedding", a->embedding, like_x, FL_SHAPE(FL_ANY, width), &d.embed.table));
    FL_REQUIRE(call, rows > 0 && width > 0 && a->embedding->shape[0] > 0, "x or the embedding is empty");
    if (a->positions)
        FL_TRY(fl_check_heads(call, "positions", a->positions, like_x, FL_SHAPE(rows, a->steps, 1, width), 1,
                              &d.embed.positions));

    static const fl_linear_parameters no_gradients;
    const fl_sequence s = {d.call, .dtype = a->x->dtype};
    FL_TRY(fl_bind_norm(call, "norm", &a->norm, NULL, width, NULL, &d.norm));
    FL_TRY(fl_add_linear(&s, "head", FL_OUTPUT_SITE, &a->head, &no_gradients, NULL, &d.head));
    FL_REQUIRE(call, d.norm.kind && d.head.width == width, "there is no norm, or the head does not read x");
    FL_TRY(fl_check_sampler(call, &a->sampler, rows, d.head.whole.cols, &d.sample));
    if (a->cache.groups)
        FL_TRY(fl_within(call, "cache", fl_check_paging(call, &a->cache, &d.sample, s.dtype, &d.paging)));

    FL_TRY(fl_check(call, "tokens", a->tokens, FL_DTYPE(FL_INT64) | FL_OPTIONAL | FL_CONTIGUOUS,
                    FL_SHAPE(rows)));
    d.embed.rows = rows, d.embed.width = width, d.embed.vocab = a->embedding->shape[0];
    d.embed.tokens = a->tokens ? a->tokens->data : d.sample.tokens;
    d.embed.clock = (fl_clock){d.sample.counts, (int)a->steps};
    *a->decoder = d;
    return FL_OK;
}

static fl_status check_half(const fl_sequence *s, const fl_decoder *d, const fl_half *given, fl_pages pages,
                            fl_pass *h) {
    FL_REQUIRE(&s->call, !given->dropout, "dropout is on");
    FL_REQUIRE(&s->call, !given->sum_norm.kind, "a decoder has no step for a sum_norm");
    FL_TRY(fl_bind(s, given, NULL, &(fl_saved){0}, h));
    FL_REQUIRE(&s->call, h->core->decode, "a decoder has no step for the core %s", h->core->name);
    FL_REQUIRE(&s->call, !h->inputs.fp8.count && !h->output.fp8.count, "a decoder has no GEMMs in FP8");
    FL_REQUIRE(&s->call, !h->is_clipped, "a decoder has no step for clipped Linears");
    FL_REQUIRE(&s->call, h->reads_x && h->makes_y && h->width == d->embed.width,
               "the half does not both read and make the %" PRId64 " features of x", d->embed.width);
    h->batch = s->rows, h->seq = 1, h->pages = pages;
    return h->core->check_decode ? h->core->check_decode(s, h, given->core.parameters, d->embed.clock)
                                 : FL_OK;
}

fl_status fl_decoder_add(fl_context *context, const fl_decoder_add_args *a) {
    fl_decoder *d = a->decoder;
    fl_sequence s;
    FL_TRY(resume(&s.call, context, d));
    FL_REQUIRE(&s.call, !d->workspace.data, "the decoder has run, and so can take no more halves");
    s.rows = d->embed.rows, s.dtype = d->embed.y.dtype;

    fl_pass *halves = realloc(d->halves, (d->half_count + FL_MAX_HALVES) * sizeof *halves);
    if (!halves) return fl_fail(context, FL_ERROR_BACKEND, "there is no memory for more halves");
    d->halves = halves;
    const fl_pages pages = {d->paging.rows.groups ? &d->paging : NULL, a->pool, a->page_offset};
    for (int i = 0; i < a->halves.count; i++)
        FL_TRY(check_half(&s, d, &a->halves.of[i], pages, &halves[d->half_count + i]));
    d->half_count += a->halves.count;
    return FL_OK;
}

#define FL_ARGS fl_decoder_begin_args
FL_OPERATION(decoder_begin, FL_OUT(x), FL_IN(steps), FL_IN(embedding), FL_IN(embedding_scale), FL_IN(tokens),
             FL_IN(positions), FL_STRUCT(norm, fl_norm_table), FL_STRUCT(head, fl_linear_table), FL_SAMPLER,
             FL_STRUCT(cache, fl_paged_cache_table), FL_IN(decoder))
#undef FL_ARGS

#define FL_ARGS fl_decoder_add_args
FL_OPERATION(decoder_add, FL_IN(halves), FL_IN(pool), FL_IN(page_offset), FL_IN(decoder))
#undef FL_ARGS

#define FL_ARGS fl_decoder_step_args
FL_OPERATION(decoder_step, FL_IN(decoder))
