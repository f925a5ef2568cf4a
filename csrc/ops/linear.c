#include "ops/linear.h"

#include <inttypes.h>

/* Copies count in 32 bits, and a group's sizes add up. */
#define MAX_SIZE (1 << 28)

#define EACH_LINEAR(l, g) for (fl_linear *l = (g)->linears; l < (g)->linears + (g)->count; l++)

_Static_assert(4 * FL_HALF_LINEARS <= FL_MAX_COPIES, "a half layer's parameters are staged by one kernel");
_Static_assert(2 * FL_HALF_LINEARS <= FL_MAX_GAINS, "and their gains are found by one");
_Static_assert(FL_HALF_INPUTS < FL_MAX_TERMS, "the input's gradient has a term for each Linear, and LoRA's");

/* The part of a weight that makes the output columns from `first` on. */
static fl_rows weight_from(const fl_group *g, fl_rows weight, int64_t first) {
    return g->transposed ? fl_rows_from(weight, 0, first) : fl_rows_from(weight, first, 0);
}

static int64_t stored_rows(const fl_group *g, int64_t cols) { return g->transposed ? g->width : cols; }
static int64_t stored_cols(const fl_group *g, int64_t cols) { return g->transposed ? cols : g->width; }

/* ---- Arguments ---- */

#define NAMES(of)                                                                                            \
    {of ".weight", of ".bias", of ".lora.a", of ".lora.b", of ".lora.dropout", of ".lora.da", of ".lora.db"}
static const struct {
    const char *weight, *bias, *a, *b, *dropout, *da, *db;
} names[FL_HALF_LINEARS] = {NAMES("inputs[0]"), NAMES("inputs[1]"), NAMES("inputs[2]"), NAMES("output")};

static fl_status check_size(const fl_call *call, const char *name, int64_t size) {
    FL_REQUIRE(call, size > 0 && size <= MAX_SIZE, "%s has a size of %" PRId64 ", but each must be 1 to 2^28",
               name, size);
    return FL_OK;
}

static fl_status check_linear(const fl_call *call, const fl_half_inputs *in, int index, fl_group *g,
                              fl_linear *l) {
    const fl_linear_parameters *from = &in->linears[index];
    const fl_rule dtypes =
        index ? FL_DTYPE(in->linears[0].weight->dtype) : fl_sum_dtypes((fl_dtype)in->dtype);
    FL_TRY(fl_check_rows(call, names[index].weight, from->weight, dtypes,
                         FL_SHAPE(stored_rows(g, FL_ANY), stored_cols(g, FL_ANY)), &l->weight));
    l->cols = from->weight->shape[g->transposed], g->width = from->weight->shape[!g->transposed];
    FL_TRY(check_size(call, names[index].weight, l->cols));
    FL_TRY(check_size(call, names[index].weight, g->width));
    FL_TRY(fl_check_rows(call, names[index].bias, from->bias, FL_FLOATS | FL_OPTIONAL, FL_SHAPE(l->cols),
                         &l->bias));
    if (!from->lora_a && !from->lora_b) return FL_OK;

    FL_TRY(fl_check_rows(call, names[index].a, from->lora_a, FL_FLOATS, FL_SHAPE(FL_ANY, g->width), &l->a));
    l->rank = from->lora_a->shape[0], l->scale = from->lora_scale;
    FL_TRY(check_size(call, names[index].a, l->rank));
    l->padded_rank = fl_round_up(l->rank, FL_RANK_ALIGNMENT);
    FL_TRY(fl_check_rows(call, names[index].b, from->lora_b, FL_FLOATS, FL_SHAPE(l->cols, l->rank), &l->b));
    return fl_check_dropout(call, names[index].dropout, from->lora_dropout, in->seed, &l->dropout);
}

fl_status fl_check_group(const fl_call *call, const fl_half_inputs *in, int first, int count, int64_t width,
                         fl_group *g) {
    *g = (fl_group){.count = count, .first_site = first + 1, .width = width, .transposed = in->transposed};
    EACH_LINEAR (l, g) {
        FL_TRY(check_linear(call, in, first++, g, l));
        l->first = g->whole.cols, l->first_rank = g->whole.padded_rank;
        g->whole.cols += l->cols, g->whole.padded_rank += l->padded_rank;
        g->has_dropout |= l->dropout.seed != NULL;
    }
    return FL_OK;
}

fl_status fl_check_group_gradients(const fl_call *call, const fl_half_gradients *out, int first,
                                   const fl_tensor *dweight, const fl_tensor *dbias, fl_group *g) {
    int64_t weight_cols = 0, bias_cols = 0;
    for (int i = 0; i < g->count; i++) {
        weight_cols += out->wants_dweight[first + i] * g->linears[i].cols;
        bias_cols += out->wants_dbias[first + i] * g->linears[i].cols;
    }
    FL_REQUIRE(call, (weight_cols || !dweight) && (bias_cols || !dbias),
               "room was given for a gradient of the %s that is not wanted", first ? "output" : "inputs");
    fl_rows weights = {0}, biases = {0};
    const fl_rule product = FL_DTYPE(g->linears[0].weight.dtype) | FL_OUTPUT;
    if (weight_cols)
        FL_TRY(fl_check_rows(call, first ? "doutput_weight" : "dinput_weights", dweight, product,
                             FL_SHAPE(stored_rows(g, weight_cols), stored_cols(g, weight_cols)), &weights));
    if (bias_cols)
        FL_TRY(fl_check_rows(call, first ? "doutput_bias" : "dinput_biases", dbias, FL_FLOATS | FL_OUTPUT,
                             FL_SHAPE(bias_cols), &biases));

    const fl_rule lora = FL_FLOATS | FL_OPTIONAL | FL_OUTPUT;
    EACH_LINEAR (l, g) {
        const int i = first++;
        if (out->wants_dweight[i]) l->dweight = weights, weights = weight_from(g, weights, l->cols);
        if (out->wants_dbias[i]) l->dbias = biases, biases = fl_rows_from(biases, 0, l->cols);
        if (!l->rank) continue;
        FL_TRY(fl_check_rows(call, names[i].da, out->dlora_a[i], lora, FL_SHAPE(l->rank, g->width), &l->da));
        FL_TRY(fl_check_rows(call, names[i].db, out->dlora_b[i], lora, FL_SHAPE(l->cols, l->rank), &l->db));
    }
    return FL_OK;
}

/* ---- Staging ---- */

static void stage_weights(fl_sequence *s, fl_group *g, bool gather, bool already_copied) {
    fl_linear *whole = &g->whole;
    if (g->kept_weights.data) {
        whole->weight = (fl_rows){g->kept_weights.data, stored_cols(g, whole->cols), s->dtype};
    } else if (g->linears[0].weight.dtype != s->dtype || (gather && g->count > 1)) {
        whole->weight = fl_push_matrix(s, stored_rows(g, whole->cols), stored_cols(g, whole->cols), s->dtype);
    } else {
        if (g->count == 1) whole->weight = g->linears[0].weight;
        return;
    }
    EACH_LINEAR (l, g) {
        const fl_rows staged = weight_from(g, whole->weight, l->first);
        if (!already_copied)
            fl_queue_copy(s,
                          fl_whole_copy(l->weight, staged, stored_rows(g, l->cols), stored_cols(g, l->cols)));
        l->weight = staged;
    }
}

static void stage_biases(fl_sequence *s, fl_group *g, fl_dtype dtype) {
    const bool gathered = g->whole.weight.data && g->count > 1;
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

static void stage_lora(fl_sequence *s, fl_group *g, bool backward) {
    const int64_t ranks = g->whole.padded_rank;
    if (!ranks) return;
    g->whole.a = fl_push_matrix(s, ranks, g->width, s->dtype);
    g->whole.b = fl_push_matrix(s, g->whole.cols, ranks, s->dtype);
    EACH_LINEAR (l, g) {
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
}

void fl_stage_forward(fl_sequence *s, fl_group *g, bool gather, fl_dtype output_dtype) {
    stage_weights(s, g, gather, false);
    stage_biases(s, g, output_dtype);
    stage_lora(s, g, false);
    g->t = fl_given_or_pushed(s, g->t, g->whole.padded_rank);
}

void fl_stage_backward(fl_sequence *s, fl_group *g, bool gather) {
    stage_weights(s, g, gather, g->kept_weights.data != NULL);
    stage_lora(s, g, true);
    fl_linear *whole = &g->whole;
    EACH_LINEAR (l, g) {
        if (l->da.data && !whole->da.data)
            whole->da = fl_push_matrix(s, whole->padded_rank, g->width, FL_FLOAT32);
        if (l->db.data && !whole->db.data)
            whole->db = fl_push_matrix(s, whole->cols, whole->padded_rank, FL_FLOAT32);
    }
}

/* ---- LoRA's view of the input ---- */

static fl_status drop(fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows in, fl_rows addend,
                      fl_rows out) {
    const int site = g->first_site + (int)(l - g->linears);
    return FL_STEP(s, dropout, &(fl_dropout_problem){s->rows, g->width, in, addend, out, l->dropout, site});
}

typedef fl_matmul_problem input_product(const fl_sequence *s, const fl_group *g, const fl_linear *l,
                                        fl_rows x);

/* Runs a product of the input: once for the whole group, or for each Linear after its own dropout. */
static fl_status multiply_input(fl_sequence *s, fl_group *g, fl_rows x, input_product *product) {
    if (!g->has_dropout) return fl_multiply(s, product(s, g, &g->whole, x));
    const size_t mark = fl_mark(s);
    const fl_rows dropped = fl_push_activation(s, g->width);
    EACH_LINEAR (l, g) {
        if (l->dropout.seed) FL_TRY(drop(s, g, l, x, (fl_rows){0}, dropped));
        if (l->rank) FL_TRY(fl_multiply(s, product(s, g, l, l->dropout.seed ? dropped : x)));
    }
    fl_pop(s, mark);
    return FL_OK;
}

/* ---- Forward ---- */

fl_linear fl_linear_part(const fl_group *g, fl_linear l, int64_t first, int64_t cols) {
    l.weight = weight_from(g, l.weight, first), l.bias = fl_rows_from(l.bias, 0, first);
    l.first += first, l.cols = cols;
    return l;
}

static fl_matmul_problem t_product(const fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows x) {
    const fl_term term = {g->width, x, l->a, .b_transposed = true};
    return (fl_matmul_problem){s->rows, l->padded_rank, {term}, .c = fl_rows_from(g->t, 0, l->first_rank)};
}

fl_status fl_lower(fl_sequence *s, fl_group *g, fl_rows x) {
    return g->whole.padded_rank ? multiply_input(s, g, x, t_product) : FL_OK;
}

fl_matmul_problem fl_forward_product(const fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows x,
                                     fl_rows y) {
    const fl_term base = {g->width, x, l->weight, .b_transposed = !g->transposed};
    /* All of t, and not just l's part: gate and up can share a kernel if their terms read the same. */
    const fl_term lora = {g->whole.padded_rank, g->t, fl_rows_from(g->whole.b, l->first, 0),
                          .b_transposed = true};
    return (fl_matmul_problem){s->rows, l->cols, {base, lora}, fl_rows_from(y, 0, l->first), .bias = l->bias};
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
static fl_status sum_dropped_shares(fl_sequence *s, fl_group *g, fl_rows dx) {
    const size_t mark = fl_mark(s);
    fl_rows sum = {0}, spare = {0};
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

fl_status fl_prepare_input_gradient(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows dx,
                                    fl_matmul_problem *p) {
    FL_TRY(make_dt(s, g, dy));
    *p = (fl_matmul_problem){s->rows, g->width, .c = dx};
    fl_term *term = p->terms;
    if (g->whole.weight.data)
        *term++ = dx_term(g, &g->whole, dy);
    else
        EACH_LINEAR (l, g) *term++ = dx_term(g, l, dy);
    if (!g->has_dropout) {
        *term = lora_dx_term(g, &g->whole);
        return FL_OK;
    }
    p->addend = dx;
    return sum_dropped_shares(s, g, dx);
}

static fl_matmul_problem da_product(const fl_sequence *s, const fl_group *g, const fl_linear *l, fl_rows x) {
    const fl_term term = {s->rows, fl_rows_from(g->dt, 0, l->first_rank), x, .a_transposed = true};
    return (fl_matmul_problem){
        l->padded_rank, g->width, {term}, .c = fl_rows_from(g->whole.da, l->first_rank, 0)};
}

static fl_status lora_gradients(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows x) {
    const fl_linear *whole = &g->whole;
    if (whole->da.data) {
        FL_TRY(make_dt(s, g, dy));
        FL_TRY(multiply_input(s, g, x, da_product));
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

static bool wants(const fl_linear *l, bool bias) { return (bias ? l->dbias : l->dweight).data != NULL; }

/* Neighbours that all want a gradient get it from one kernel. Returns their columns if l is the first of such
 * a run, and otherwise 0. */
static int64_t run_cols(const fl_group *g, const fl_linear *l, bool bias) {
    if (l > g->linears && wants(l - 1, bias)) return 0;
    int64_t cols = 0;
    for (; l < g->linears + g->count && wants(l, bias); l++) cols += l->cols;
    return cols;
}

fl_status fl_parameter_gradients(fl_sequence *s, fl_group *g, fl_rows dy, fl_rows x) {
    EACH_LINEAR (l, g) {
        const fl_rows own = fl_rows_from(dy, 0, l->first);
        const int64_t cols = run_cols(g, l, false), bias_cols = run_cols(g, l, true);
        const fl_term term = {s->rows, g->transposed ? x : own, g->transposed ? own : x,
                              .a_transposed = true};
        if (bias_cols) FL_TRY(fl_sum_columns(s, own, bias_cols, l->dbias));
        if (cols)
            FL_TRY(fl_multiply(
                s, (fl_matmul_problem){stored_rows(g, cols), stored_cols(g, cols), {term}, .c = l->dweight}));
    }
    return lora_gradients(s, g, dy, x);
}
