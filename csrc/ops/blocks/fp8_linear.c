/* A group's Linears in FP8. Weights and inputs are E4M3, and the output's gradient is E5M2:
 *
 *     y = x W^T          reads the rows of x and of W
 *     dx = dy W          reads the rows of dy, and W's transpose
 *     dW = dy^T x        reads the transposes of dy and of x
 *
 * The caller chooses how long the weights' cast lasts: for one pass, in the workspace; until the backward
 * pass, in what is saved; or from call to call. Then a pass reads the weights for their fingerprint, and
 * casts them only if that has changed. */
#include "ops/blocks/linear.h"

_Static_assert(FL_HALF_INPUTS <= FL_MAX_CAST_PARTS, "one cast takes all of a group's weights");
_Static_assert(sizeof(fl_cast_record) <= FL_WORKSPACE_ALIGNMENT, "the kept codes start after the record");

fl_status fl_check_fp8_result(const fl_call *call, const char *name, const fl_tensor *t, fl_rows rows) {
    if (!t || fl_is_aligned(rows)) return FL_OK;
    return fl_fail_layout(call, name, t, "have rows that start on multiples of 16 bytes, in FP8");
}

/* ---- Room ---- */

static int64_t stride_for(int64_t cols) { return fl_round_up(cols, FL_FP8_TILE); }

static fl_rows push_codes(fl_sequence *s, int64_t rows, int64_t cols) {
    return fl_push_matrix(s, rows, stride_for(cols), FL_UINT8);
}

static fl_fp8 push_fp8(fl_sequence *s, int64_t rows, int64_t cols, int format, bool as_rows,
                       bool as_transpose) {
    fl_fp8 x = {.format = format};
    if (as_rows || as_transpose) x.scale = fl_push(&s->arena, sizeof *x.scale);
    if (as_rows) x.rows = push_codes(s, rows, cols);
    if (as_transpose) x.transposed = push_codes(s, cols, rows);
    return x;
}

static bool trains_weights(const fl_group *g) {
    bool any = false;
    for (int i = 0; i < g->fp8.count; i++) any |= g->linears[i].dweight.data != NULL;
    return any;
}

fl_fp8 fl_push_fp8_input(fl_sequence *s, const fl_group *g, bool backward) {
    return push_fp8(s, s->rows, g->width, FL_E4M3, !backward, backward && trains_weights(g));
}

fl_fp8 fl_push_fp8_gradient(fl_sequence *s, const fl_group *g, bool wants_dx) {
    return push_fp8(s, s->rows, g->fp8.cols, FL_E5M2, wants_dx, trains_weights(g));
}

fl_fused_cast fl_push_fused_cast(fl_sequence *s, fl_rows matrix) {
    uint8_t *const codes = fl_push_matrix(s, s->rows, matrix.stride, FL_UINT8).data;
    return (fl_fused_cast){matrix.data, codes, fl_push(&s->arena, sizeof(fl_cast_notes))};
}

bool fl_reads_float_input(const fl_group *g) { return g->fp8.count < g->count || g->whole.da.data; }

bool fl_reads_float_gradient(const fl_group *g) {
    bool any = !fl_is_only_fp8(g);
    for (int i = 0; i < g->count; i++) any |= g->linears[i].dbias.data != NULL;
    return any;
}

/* The transpose, then the scale. */
static fl_fp8 saved_transpose(void *room, int64_t rows, int64_t cols) {
    const fl_rows transposed = {room, stride_for(rows), FL_UINT8};
    return (fl_fp8){.transposed = transposed, fl_rows_from(transposed, cols, 0).data, FL_E4M3};
}

size_t fl_saved_fp8_bytes(const fl_group *g) { return g->width * stride_for(g->fp8.cols) + sizeof(float); }

/* The record, the rows, then the transpose. */
size_t fl_kept_fp8_bytes(const fl_group *g) {
    return FL_WORKSPACE_ALIGNMENT + g->fp8.cols * stride_for(g->width) + g->width * stride_for(g->fp8.cols);
}

static fl_fp8 kept_weight(const fl_group *g) {
    const fl_rows rows = {(char *)g->fp8.kept + FL_WORKSPACE_ALIGNMENT, stride_for(g->width), FL_UINT8};
    const fl_rows transposed = {fl_rows_from(rows, g->fp8.cols, 0).data, stride_for(g->fp8.cols), FL_UINT8};
    return (fl_fp8){rows, transposed, &g->fp8.kept->scale, FL_E4M3};
}

/* ---- Casts ---- */

static fl_fp8 transpose(fl_fp8 x) { return (fl_fp8){x.transposed, x.rows, x.scale, x.format}; }

fl_status fl_cast_weights(fl_sequence *s, fl_group *g, bool backward) {
    fl_fp8_linears *own = &g->fp8;
    own->weight = own->kept ? kept_weight(g)
                            : push_fp8(s, own->cols, g->width, FL_E4M3, !backward, backward && !own->saved);
    if (own->kept && own->is_trusted) return FL_OK;
    if (own->saved) {
        const fl_fp8 saved = saved_transpose(own->saved, own->cols, g->width);
        own->weight.transposed = saved.transposed, own->weight.scale = saved.scale;
        if (backward) return FL_OK;
    }
    fl_cast_problem p = {own->cols, g->width, own->weight, own->count, .side_by_side = g->transposed};
    p.record = own->kept;
    if (g->transposed) p.rows = g->width, p.cols = own->cols, p.out = transpose(own->weight);
    for (int i = 0; i < own->count; i++)
        p.parts[i].in = g->linears[i].weight, p.parts[i].first = g->linears[i].first;
    return FL_RESERVING_STEP(s, cast_to_fp8, &p);
}

fl_status fl_begin_fused_cast(fl_sequence *s, fl_fused_cast cast, int format, fl_rows guide, int64_t cols) {
    const fl_cast_problem p = {
        s->rows, cols, {.format = format}, 1, .parts[0].in = guide, .notes = cast.notes};
    return cast.codes ? FL_STEP(s, begin_fp8_cast, &p) : FL_OK;
}

/* `out` brings room for any transpose. Its rows are those of any fused cast of `in`. */
static fl_status cast(fl_sequence *s, fl_rows in, int64_t cols, fl_fused_cast fused, bool as_rows,
                      fl_fp8 *out) {
    if (!as_rows && !out->transposed.data) return FL_OK;
    if (fused.matrix != in.data) fused = (fl_fused_cast){0}; /* a core may have made another of it since */
    if (fused.codes)
        out->rows = (fl_rows){fused.codes, in.stride, FL_UINT8};
    else if (as_rows)
        out->rows = push_codes(s, s->rows, cols);
    if (!out->scale) out->scale = fl_push(&s->arena, sizeof *out->scale);
    const fl_cast_problem p = {s->rows, cols, *out, 1, .parts[0].in = in, .notes = fused.notes};
    return FL_RESERVING_STEP(s, cast_to_fp8, &p);
}

fl_status fl_cast_input(fl_sequence *s, fl_group *g, fl_rows x, bool backward) {
    fl_fp8_linears *own = &g->fp8;
    if (!own->count || own->x.scale) return FL_OK;
    own->x = own->saved_x ? saved_transpose(own->saved_x, s->rows, g->width)
                          : push_fp8(s, s->rows, g->width, FL_E4M3, false, backward && trains_weights(g));
    return backward && own->saved_x ? FL_OK : cast(s, x, g->width, own->fused_x, !backward, &own->x);
}

fl_status fl_cast_gradient(fl_sequence *s, fl_group *g, fl_rows dy, bool wants_dx) {
    if (!g->fp8.count || g->fp8.dy.scale) return FL_OK;
    g->fp8.dy = fl_push_fp8_gradient(s, g, false);
    return cast(s, dy, g->fp8.cols, g->fp8.fused_dy, wants_dx, &g->fp8.dy);
}

/* ---- Terms ---- */

static fl_fp8 from_row(fl_fp8 x, int64_t first) {
    return (fl_fp8){fl_rows_from(x.rows, first, 0), .scale = x.scale, x.format};
}

fl_fp8_term fl_fp8_forward_term(const fl_group *g, int64_t first) {
    return (fl_fp8_term){g->width, g->fp8.x, from_row(g->fp8.weight, first), .is_long = false};
}

fl_fp8_term fl_fp8_dx_term(const fl_group *g) {
    return (fl_fp8_term){g->fp8.cols, g->fp8.dy, transpose(g->fp8.weight), .is_long = false};
}

/* Hopper's own sums keep about 14 bits, and fall short. This one has a term for each token, and they
 * may mostly agree in sign: on an H100, 8,192 products of normal values with mean 1 came out 6% short. */
fl_fp8_term fl_fp8_dweight_term(const fl_sequence *s, const fl_group *g, int64_t first) {
    const fl_fp8 dy = from_row(transpose(g->fp8.dy), first), x = transpose(g->fp8.x);
    return (fl_fp8_term){stride_for(s->rows), g->transposed ? x : dy, g->transposed ? dy : x,
                         .is_long = true};
}
