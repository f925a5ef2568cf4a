#include "ops/blocks/linear.h"

#include <inttypes.h>

#define MAX_RANK (1 << 20)
#define RANK_ALIGNMENT 8

#define EACH_LINEAR(l, g) for (fl_linear *l = (g)->linears; l < (g)->linears + (g)->count; l++)

/* Of a weight, a bias, A and B. */
#define COPIES_OF_A_LINEAR 4
_Static_assert(2 * (FL_HALF_INPUTS + 1) <= FL_MAX_COPIES,
               "the queue holds a half's weights and biases, or its adapters' gradients");

/* The part of a weight that makes the output columns from `first` on. */
static fl_rows weight_from(const fl_group *g, fl_rows weight, int64_t first) {
    return g->transposed ? fl_rows_from(weight, 0, first) : fl_rows_from(weight, first, 0);
}

static int64_t stored_rows(const fl_group *g, int64_t cols) { return g->transposed ? g->width : cols; }
static int64_t stored_cols(const fl_group *g, int64_t cols) { return g->transposed ? cols : g->width; }

/* ---- Arguments ---- */

static fl_status check_lora(const fl_call *call, const fl_lora *given, const fl_lora *gradients,
                            const fl_tensor *seed, int64_t width, fl_linear *l) {
    if (!given->a && !given->b) return FL_OK;
    FL_TRY(fl_check_rows(call, "lora.a", given->a, FL_FLOATS, FL_SHAPE(FL_ANY, width), &l->a));
    l->rank = given->a->shape[0], l->padded_rank = fl_round_up(l->rank, RANK_ALIGNMENT),
    l->scale = given->scale;
    FL_REQUIRE(call, l->rank > 0 && l->rank <= MAX_RANK,
               "lora.a has rank %" PRId64 ", but must have 1 to 2^20", l->rank);
    FL_TRY(fl_check_rows(call, "lora.b", given->b, FL_FLOATS, FL_SHAPE(l->cols, l->rank), &l->b));
    const fl_rule gradient = FL_FLOATS | FL_OPTIONAL | FL_OUTPUT;
    FL_TRY(fl_check_rows(call, "lora.da", gradients->a, gradient, fl_shape_of(given->a), &l->da));
    FL_TRY(fl_check_rows(call, "lora.db", gradients->b, gradient, fl_shape_of(given->b), &l->db));
    return fl_check_dropout(call, "lora.dropout", given->dropout, seed, &l->dropout);
}

static fl_status check_linear(const fl_sequence *s, const fl_linear_parameters *given,
                              const fl_linear_parameters *gradients, const fl_tensor *seed, const fl_group *g,
                              fl_linear *l) {
    const fl_call *call = &s->call;
    const fl_stored_weight *first = &g->linears[0].stored, *w = &l->stored;
    const fl_rule floats = g->float_dtypes ? g->float_dtypes : fl_sum_dtypes(s->dtype);
    FL_TRY(fl_check_weight(call, &given->weight, l == g->linears ? FL_ANY : g->width, FL_ANY, floats,
                           &l->stored));
    FL_REQUIRE(call, w->format->expand, "weight is in %s, which a half cannot use", w->format->name);
    FL_REQUIRE(call, w->transposed == first->transposed, "weight is not stored like the first input's");
    FL_REQUIRE(call, w->format->is_float || !gradients->weight.data,
               "weight is packed, and so cannot be trained");
    FL_REQUIRE(call, given->idle_rank >= 0 && given->idle_rank <= MAX_RANK,
               "idle_rank is %" PRId64 ", but must be 0 to 2^20", given->idle_rank);
    l->cols = w->out, l->idle_rank = fl_round_up(given->idle_rank, RANK_ALIGNMENT);
    if (w->format->is_float) l->weight = w->data;

    const fl_rule gradient = FL_OPTIONAL | FL_OUTPUT;
    FL_TRY(fl_check_rows(call, "dweight", gradients->weight.data, FL_DTYPE(w->data.dtype) | gradient,
                         fl_shape_of(given->weight.data), &l->dweight));
    if (given->fp8) FL_TRY(fl_check_fp8_result(call, "dweight", gradients->weight.data, l->dweight));
    FL_TRY(fl_check_rows(call, "bias", given->bias, FL_FLOATS | FL_OPTIONAL, FL_SHAPE(l->cols), &l->bias));
    FL_TRY(fl_check_rows(call, "dbias", gradients->bias, FL_FLOATS | gradient, FL_SHAPE(l->cols), &l->dbias));
    return check_lora(call, &given->lora, &gradients->lora, seed, w->in, l);
}

/* For the Linear that was added last. */
static fl_status check_fp8(const fl_call *call, bool is_fp8, fl_group *g) {
    const fl_linear *l = &g->linears[g->count - 1];
    if (is_fp8) {
        FL_REQUIRE(call, g->fp8.count == g->count - 1, "it is in FP8, but an earlier input is not");
        FL_REQUIRE(call, (l->cols | g->width) % 16 == 0,
                   "weight has %" PRId64 " inputs and %" PRId64 " outputs, but FP8 needs multiples of 16",
                   g->width, l->cols);
        g->fp8.count++, g->fp8.cols += l->cols;
    }
    FL_REQUIRE(call, !g->fp8.count || (!g->is_packed && g->count - g->fp8.count < FL_MAX_TERMS),
               "with FP8 no input may be packed, and at most %d may be left out", FL_MAX_TERMS - 1);
    return FL_OK;
}

fl_status fl_add_linear(const fl_sequence *s, const char *name, int site, const fl_linear_parameters *given,
                        const fl_linear_parameters *gradients, const fl_tensor *seed, fl_group *g) {
    fl_linear *l = &g->linears[g->count++];
    FL_TRY(fl_within(&s->call, name, check_linear(s, given, gradients, seed, g, l)));
    l->site = site, l->first = g->whole.cols, l->first_rank = g->whole.padded_rank;
    g->whole.cols += l->cols, g->whole.padded_rank += l->padded_rank;
    g->whole.idle_rank += l->idle_rank;
    g->width = l->stored.in, g->transposed = l->stored.transposed;
    g->has_dropout |= l->dropout.seed != NULL, g->is_packed |= !l->weight.data;
    if (l->weight.data) g->float_dtypes = FL_DTYPE(l->weight.dtype);
    return fl_within(&s->call, name, check_fp8(&s->call, given->fp8, g));
}

bool fl_is_cast(const fl_sequence *s, const fl_group *g) {
    return !g->is_packed && g->count && !g->fp8.count && g->linears[0].weight.dtype != s->dtype;
}

/* ---- Staging ---- */

/* Empties the queues, unless they have room for these copies and for the gains of this many adapters. */
static fl_status make_room(fl_sequence *s, int copies, int adapters) {
    const bool fits =
        s->copies.count + copies <= FL_MAX_COPIES && s->gains.count + 2 * adapters <= FL_MAX_GAINS;
    return fits ? FL_OK : fl_run_copies(s);
}

/* Makes `room` the place of all the weights, and queues their copies unless they are there already. */
static fl_status move_weights(fl_sequence *s, fl_group *g, void *room, bool are_there) {
    g->whole.weight = (fl_rows){room, stored_cols(g, g->whole.cols), s->dtype};
    EACH_LINEAR (l, g) {
        l->weight = weight_from(g, g->whole.weight, l->first);
        if (!are_there) FL_TRY(l->stored.format->expand(s, &l->stored, l->weight));
    }
    return FL_OK;
}

static bool is_fp8(const fl_group *g, const fl_linear *l) { return l->first < g->fp8.cols; }

static fl_status stage_weights_in_fp8(fl_sequence *s, fl_group *g, bool backward) {
    EACH_LINEAR (l, g) {
        if (is_fp8(g, l) || l->weight.dtype == s->dtype) continue;
        l->weight = fl_push_matrix(s, stored_rows(g, l->cols), stored_cols(g, l->cols), s->dtype);
        FL_TRY(l->stored.format->expand(s, &l->stored, l->weight));
    }
    if (backward) return FL_OK; /* as packed weights do, the cast takes room only from its GEMM on */
    FL_TRY(fl_cast_weights(s, g, false));
    if (g->fp8.count == g->count) g->whole.weight = g->fp8.weight.rows;
    return FL_OK;
}

static fl_status stage_weights(fl_sequence *s, fl_group *g, bool gather, bool backward) {
    if (g->is_packed) return FL_OK;
    if (g->fp8.count) return stage_weights_in_fp8(s, g, backward);
    if (g->saved_weights) return move_weights(s, g, g->saved_weights, backward);
    if (fl_is_cast(s, g) || (gather && g->count > 1))
        return move_weights(s, g, fl_push_matrix(s, g->whole.cols, g->width, s->dtype).data, false);
    if (g->count == 1) g->whole.weight = g->linears[0].weight;
    return FL_OK;
}

size_t fl_expanded_bytes(const fl_sequence *s, const fl_group *g) {
    return g->is_packed ? g->whole.cols * g->width * fl_float_bytes(s->dtype) : 0;
}

fl_status fl_expand_group(fl_sequence *s, fl_group *g, void *room) {
    if (!g->is_packed) return FL_OK;
    FL_TRY(make_room(s, g->count, 0));
    FL_TRY(move_weights(s, g, room, false));
    return fl_run_copies(s);
}

static void stage_biases(fl_sequence *s, fl_group *g, fl_dtype dtype) {
    const bool gathered = (g->whole.weight.data || g->is_packed) && g->count > 1;
    bool moves = false;
    EACH_LINEAR (l, g) moves |= l->bias.data && (gathered || l->bias.dtype != dtype);
    if (!moves) {
        if (g->count == 1) g->whole.bias = g->linears[0].bias;
        return;
    }
    g->whole.bias = fl_push_matrix(s, 1, g->whole.cols, dtype);
    EACH_LINEAR (l, g) {
        const fl_rows staged = fl_rows_from(g->whole.bias, 0, l->first);
        fl_queue_copy(s, fl_whole_copy(l->bias, staged, 1, l->cols));
        l->bias = staged;
    }
}

static const float *inverses(const fl_linear *l, const float *gains) {
    return gains ? gains + l->rank : NULL;
}

static void find_gains(fl_sequence *s, const fl_group *g, fl_linear *l, bool backward) {
    const int32_t rank = (int32_t)l->rank;
    if (!backward || l->db.data)
        l->a_gains = fl_queue_gains(s, (fl_gains){l->a, rank, (int32_t)g->width, .scale = 1});
    if (backward)
        l->b_gains = fl_queue_gains(s, (fl_gains){l->b, rank, (int32_t)l->cols, true, .scale = l->scale});
}

static fl_status stage_lora(fl_sequence *s, fl_group *g, bool backward) {
    const int64_t ranks = g->whole.padded_rank;
    if (!ranks) return FL_OK;
    g->whole.a = fl_push_matrix(s, ranks, g->width, s->dtype);
    g->whole.b = fl_push_matrix(s, g->whole.cols, ranks, s->dtype);
    EACH_LINEAR (l, g) {
        FL_TRY(make_room(s, 2, 1)); /* only a group of more than four can need it */
        fl_copy a = fl_whole_copy(l->a, fl_rows_from(g->whole.a, l->first_rank, 0), l->padded_rank, g->width);
        fl_copy b = fl_whole_copy(l->b, fl_rows_from(g->whole.b, l->first, 0), l->cols, ranks);
        a.in_rows = b.in_cols = (int32_t)l->rank;
        b.first_col = (int32_t)l->first_rank, b.scale = l->scale;
        if (l->rank && s->dtype == FL_FLOAT16) find_gains(s, g, l, backward);
        a.gains = backward ? inverses(l, l->b_gains) : l->a_gains;
        b.gains = backward ? l->b_gains : inverses(l, l->a_gains), b.gains_by_col = true;
        if (l->rank) fl_queue_copy(s, a);
        fl_queue_copy(s, b);
        l->a = a.out;
    }
    return FL_OK;
}

fl_status fl_stage_forward(fl_sequence *s, fl_group *g, bool gather, fl_dtype output_dtype) {
    if (!g->count) return FL_OK;
    FL_TRY(make_room(s, COPIES_OF_A_LINEAR * g->count, g->count));
    FL_TRY(stage_weights(s, g, gather, false));
    stage_biases(s, g, output_dtype);
    FL_TRY(stage_lora(s, g, false));
    g->t = fl_given_or_pushed(s, g->t, g->whole.padded_rank);
    return FL_OK;
}

fl_status fl_stage_backward(fl_sequence *s, fl_group *g, bool gather) {
    if (!g->count) return FL_OK;
    FL_TRY(make_room(s, COPIES_OF_A_LINEAR * g->count, g->count));
    FL_TRY(stage_weights(s, g, gather, true));
    FL_TRY(stage_lora(s, g, true));
    fl_linear *whole = &g->whole;
    EACH_LINEAR (l, g) {
        if (l->da.data && !whole->da.data)
            whole->da = fl_push_matrix(s, whole->padded_rank, g->width, FL_FLOAT32);
        if (l->db.data && !whole->db.data)
            whole->db = fl_push_matrix(s, whole->cols, whole->padded_rank, FL_FLOAT32);
    }
    return FL_OK;
}

/* ---- LoRA's view of the input ---- */

static fl_status drop(fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows in, fl_rows addend,
                      fl_rows out) {
    return FL_STEP(s, dropout,
                   &(fl_dropout_problem){s->rows, g->width, in, addend, out, l->dropout, l->site});
}

typedef fl_matmul_problem input_gemm(const fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows x);

/* Runs a GEMM of the input: once for the whole group, or for each Linear after its own dropout. */
static fl_status multiply_input(fl_sequence *s, fl_group *g, fl_rows x, input_gemm *gemm) {
    if (!g->has_dropout) return fl_multiply(s, gemm(s, g, &g->whole, x));
    const size_t mark = fl_mark(s);
    const fl_rows dropped = fl_push_activation(s, g->width);
    EACH_LINEAR (l, g) {
        if (l->dropout.seed) FL_TRY(drop(s, g, l, x, (fl_rows){0}, dropped));
        if (l->rank) FL_TRY(fl_multiply(s, gemm(s, g, l, l->dropout.seed ? dropped : x)));
    }
    fl_pop(s, mark);
    return FL_OK;
}

/* ---- Forward ---- */

fl_linear fl_linear_part(const fl_group *g, fl_linear l, int64_t first, int64_t cols) {
    l.weight = weight_from(g, l.weight, first), l.bias = fl_rows_from(l.bias, 0, first);
    l.stored = fl_weight_part(l.stored, first, cols), l.first += first, l.cols = cols;
    return l;
}

static fl_matmul_problem t_gemm(const fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows x) {
    const fl_term term = {g->width, x, l->a, .b_transposed = true};
    return (fl_matmul_problem){s->rows, l->padded_rank, {term}, .c = fl_rows_from(g->t, 0, l->first_rank)};
}

fl_status fl_lora_down(fl_sequence *s, fl_group *g, fl_rows x) {
    FL_TRY(fl_cast_input(s, g, x, false));
    return g->whole.padded_rank ? multiply_input(s, g, x, t_gemm) : FL_OK;
}

fl_matmul_problem fl_forward_gemm(const fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows x,
                                  fl_rows y) {
    const fl_term base = {g->width, x, l->weight, .b_transposed = !g->transposed};
    /* All of t, and not just l's part: gate and up can share a kernel if their terms read the same. */
    const fl_term lora = {g->whole.padded_rank, g->t, fl_rows_from(g->whole.b, l->first, 0),
                          .b_transposed = true};
    fl_matmul_problem p = {s->rows, l->cols, {base, lora}, fl_rows_from(y, 0, l->first), .bias = l->bias};
    if (!is_fp8(g, l)) p.idle_depth = g->whole.idle_rank;
    if (is_fp8(g, l)) p.fp8 = fl_fp8_forward_term(g, l->first), p.terms[0] = lora, p.terms[1] = (fl_term){0};
    return p;
}

/* ---- Backward ---- */

bool fl_reads_input(const fl_group *g) {
    bool any = false;
    for (int i = 0; i < g->count; i++) any |= g->linears[i].dweight.data || g->linears[i].da.data;
    return any;
}

bool fl_is_trained(const fl_group *g) {
    bool any = fl_reads_input(g);
    for (int i = 0; i < g->count; i++) any |= g->linears[i].dbias.data || g->linears[i].db.data;
    return any;
}

static fl_status make_dt(fl_sequence *s, fl_group *g, fl_rows dy) {
    if (g->dt.data || !g->whole.padded_rank) return FL_OK;
    g->dt = fl_push_activation(s, g->whole.padded_rank);
    const fl_term term = {g->whole.cols, dy, .b = g->whole.b};
    return fl_multiply(s, (fl_matmul_problem){s->rows, g->whole.padded_rank, {term}, .c = g->dt});
}

static fl_term dx_term(const fl_group *g, const fl_linear *l, fl_rows dy) {
    return (fl_term){l->cols, fl_rows_from(dy, 0, l->first), l->weight, .b_transposed = g->transposed};
}

static fl_term lora_dx_term(const fl_group *g, const fl_linear *l) {
    return (fl_term){l->padded_rank, fl_rows_from(g->dt, 0, l->first_rank), .b = l->a};
}

/* Dropout stands between each Linear's share of dx and the sum, so the shares cannot be terms. */
static fl_status sum_dropped_shares(fl_sequence *s, fl_group *g, fl_rows sum, fl_rows dx) {
    const size_t mark = fl_mark(s);
    fl_rows spare = {0};
    EACH_LINEAR (l, g) {
        if (!l->rank) continue;
        fl_matmul_problem p = {s->rows, g->width, {lora_dx_term(g, l)}, dx, .addend = sum};
        if (l->dropout.seed && sum.data)
            p.c = spare = fl_given_or_pushed(s, spare, g->width), p.addend = (fl_rows){0};
        FL_TRY(fl_multiply(s, p));
        if (l->dropout.seed) FL_TRY(drop(s, g, l, p.c, sum, dx));
        sum = dx;
    }
    fl_pop(s, mark);
    return FL_OK;
}

fl_status fl_prepare_input_gradient(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows addend, fl_rows dx,
                                    fl_matmul_problem *p) {
    FL_TRY(make_dt(s, g, dy));
    FL_TRY(fl_expand_group(s, g, fl_push(&s->arena, fl_expanded_bytes(s, g))));
    if (g->fp8.count) FL_TRY(fl_cast_weights(s, g, true));
    FL_TRY(fl_cast_gradient(s, g, dy, true));
    *p = (fl_matmul_problem){s->rows, g->width, .c = dx, .addend = addend, .fp8 = fl_fp8_dx_term(g)};
    fl_term *term = p->terms;
    if (g->whole.weight.data && !g->fp8.count)
        *term++ = dx_term(g, &g->whole, dy);
    else
        for (int i = g->fp8.count; i < g->count; i++) *term++ = dx_term(g, &g->linears[i], dy);
    if (!g->has_dropout) {
        *term = lora_dx_term(g, &g->whole);
        return FL_OK;
    }
    p->addend = dx;
    return sum_dropped_shares(s, g, addend, dx);
}

fl_status fl_input_gradient(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows addend, fl_rows dx) {
    fl_matmul_problem gemm;
    FL_TRY(fl_prepare_input_gradient(s, g, dy, addend, dx, &gemm));
    return fl_multiply(s, gemm);
}

static fl_matmul_problem da_gemm(const fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows x) {
    const fl_term term = {s->rows, fl_rows_from(g->dt, 0, l->first_rank), x, .a_transposed = true};
    return (fl_matmul_problem){
        l->padded_rank, g->width, {term}, .c = fl_rows_from(g->whole.da, l->first_rank, 0)};
}

static fl_status lora_gradients(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows x) {
    const fl_linear *whole = &g->whole;
    if (whole->da.data) {
        FL_TRY(make_dt(s, g, dy));
        FL_TRY(multiply_input(s, g, x, da_gemm));
    }
    const fl_term term = {s->rows, dy, g->t, .a_transposed = true};
    if (whole->db.data)
        FL_TRY(fl_multiply(s, (fl_matmul_problem){whole->cols, whole->padded_rank, {term}, .c = whole->db}));

    EACH_LINEAR (l, g) {
        fl_copy da = fl_whole_copy(fl_rows_from(whole->da, l->first_rank, 0), l->da, l->rank, g->width);
        fl_copy db = fl_whole_copy(fl_rows_from(whole->db, l->first, l->first_rank), l->db, l->cols, l->rank);
        da.gains = inverses(l, l->b_gains);
        db.scale = l->scale, db.gains = inverses(l, l->a_gains), db.gains_by_col = true;
        if (l->da.data) fl_queue_copy(s, da);
        if (l->db.data) fl_queue_copy(s, db);
    }
    return FL_OK;
}

/* Whether the gradient of l's weight, or bias, starts where that of the Linear before it ends. */
static bool follows(const fl_group *g, const fl_linear *l, bool bias) {
    if (l == g->linears || is_fp8(g, l) != is_fp8(g, l - 1)) return false;
    const fl_rows own = bias ? l->dbias : l->dweight, previous = bias ? l[-1].dbias : l[-1].dweight;
    const fl_rows end = bias ? fl_rows_from(previous, 0, l[-1].cols) : weight_from(g, previous, l[-1].cols);
    return own.data && own.data == end.data && own.dtype == end.dtype && (bias || own.stride == end.stride);
}

/* Gradients that lie end to end come from one kernel. Returns their columns if l's is the first, or else 0.
 */
static int64_t run_cols(const fl_group *g, const fl_linear *l, bool bias) {
    if (!(bias ? l->dbias : l->dweight).data || follows(g, l, bias)) return 0;
    int64_t cols = l->cols;
    while (++l < g->linears + g->count && follows(g, l, bias)) cols += l->cols;
    return cols;
}

fl_status fl_parameter_gradients(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows x) {
    FL_TRY(fl_cast_gradient(s, g, dy, false));
    FL_TRY(fl_cast_input(s, g, x, true));
    EACH_LINEAR (l, g) {
        const fl_rows own = fl_rows_from(dy, 0, l->first);
        const int64_t cols = run_cols(g, l, false), bias_cols = run_cols(g, l, true);
        const fl_term term = {s->rows, g->transposed ? x : own, g->transposed ? own : x,
                              .a_transposed = true};
        fl_matmul_problem p = {stored_rows(g, cols), stored_cols(g, cols), {term}, .c = l->dweight};
        if (is_fp8(g, l)) p.fp8 = fl_fp8_dweight_term(s, g, l->first), p.terms[0] = (fl_term){0};
        if (bias_cols) FL_TRY(fl_sum_columns(s, own, bias_cols, l->dbias));
        if (cols) FL_TRY(fl_multiply(s, p));
    }
    return lora_gradients(s, g, dy, x);
}
