#include "ops/weight.h"

#include <inttypes.h>

#include "ops/packed.h"

/* Copies count in 32 bits, and the sizes of neighbouring Linears add up. */
#define MAX_SIZE (1 << 28)

static fl_status check_sizes(const fl_call *call, const fl_stored_weight *w) {
    FL_REQUIRE(call, w->in >= 1 && w->in <= MAX_SIZE && w->out >= 1 && w->out <= MAX_SIZE,
               "weight has %" PRId64 " inputs and %" PRId64 " outputs, but must have 1 to 2^28 of each",
               w->in, w->out);
    return FL_OK;
}

static bool has_nested_scales(const fl_packing *p) {
    return p->scale_table || p->group_scales || p->scale_offset;
}

static fl_status check_float(const fl_call *call, const fl_weight *given, fl_rule floats,
                             fl_stored_weight *w) {
    const bool t = w->transposed = given->transposed;
    FL_TRY(fl_check_rows(call, "weight", given->data, floats,
                         FL_SHAPE(t ? w->in : w->out, t ? w->out : w->in), &w->data));
    FL_REQUIRE(call, !given->scales && !has_nested_scales(&given->packing),
               "weight is in float, but was given scales");
    w->out = given->data->shape[t], w->in = given->data->shape[!t];
    return FL_OK;
}

static fl_status expand_float(fl_sequence *s, const fl_stored_weight *w, fl_rows out) {
    fl_queue_copy(
        s, fl_whole_copy(w->data, out, w->transposed ? w->in : w->out, w->transposed ? w->out : w->in));
    return FL_OK;
}

static fl_status check_int8(const fl_call *call, const fl_weight *given, fl_rule floats,
                            fl_stored_weight *w) {
    (void)floats;
    FL_REQUIRE(call, w->in != FL_ANY && !given->transposed,
               "weight is in int8, which only an encoder can have");
    FL_REQUIRE(call, w->in <= FL_MAX_INT8_INPUTS,
               "weight has %" PRId64 " inputs, but in int8 may have at most %d", w->in, FL_MAX_INT8_INPUTS);
    const int64_t chunks = fl_ceil_div(w->in, FL_LEVELS_ALIGNMENT);
    FL_TRY(fl_check(call, "weight", given->data, FL_DTYPE(FL_INT8) | FL_CONTIGUOUS,
                    FL_SHAPE(w->out, chunks, FL_LEVELS_ALIGNMENT)));
    FL_TRY(fl_check_aligned(call, "weight", given->data));
    w->out = given->data->shape[0], w->scales = fl_data(given->scales);
    w->data = (fl_rows){given->data->data, chunks * FL_LEVELS_ALIGNMENT, FL_INT8};
    return fl_check(call, "weight_step", given->scales, FL_DTYPE(FL_FLOAT32) | FL_CONTIGUOUS,
                    FL_SHAPE(w->out));
}

/* ---- Packed formats ---- */

/* Contiguous and of any shape, with `count` elements. */
static fl_status check_count(const fl_call *call, const char *name, const fl_tensor *t, fl_rule rule,
                             int64_t count) {
    FL_TRY(fl_check(call, name, t, rule | FL_CONTIGUOUS, t ? fl_shape_of(t) : FL_SHAPE(count)));
    const int64_t found = fl_row_count(t) * fl_last_size(t);
    FL_REQUIRE(call, found == count, "%s has %" PRId64 " elements, but must have %" PRId64, name, found,
               count);
    return FL_OK;
}

static bool is_power_of_two(int64_t x) { return x > 0 && x <= FL_MAX_COUNT && !(x & (x - 1)); }

static fl_status check_packing(const fl_call *call, const fl_weight *given, fl_stored_weight *w) {
    const fl_packing *p = &given->packing;
    FL_REQUIRE(call, !given->transposed, "weight is in %s, and so cannot be transposed", w->format->name);
    FL_REQUIRE(call, (w->in == FL_ANY || w->in == p->inputs) && (w->out == FL_ANY || w->out == p->outputs),
               "weight has %" PRId64 " inputs and %" PRId64 " outputs, which do not fit the other tensors",
               p->inputs, p->outputs);
    w->in = p->inputs, w->out = p->outputs;
    FL_TRY(check_sizes(call, w));
    FL_REQUIRE(call, is_power_of_two(p->block_rows) && is_power_of_two(p->block_cols),
               "weight has blocks of %" PRId64 " x %" PRId64 ", but each side must be a power of two",
               p->block_rows, p->block_cols);
    w->packed = (fl_packed){
        .codes = fl_data(given->data),
        .cols = w->in,
        .scales = {fl_data(given->scales), fl_ceil_div(w->in, p->block_cols),
                   given->scales ? given->scales->dtype : 0},
        .scale_table = fl_data(p->scale_table),
        .group_scales = fl_data(p->group_scales),
        .scale_offset = fl_data(p->scale_offset),
        .format = (int)given->format,
        .row_shift = __builtin_ctzll(p->block_rows),
        .col_shift = __builtin_ctzll(p->block_cols),
    };
    return FL_OK;
}

static fl_status check_4bit(const fl_call *call, const fl_weight *given, fl_rule floats,
                            fl_stored_weight *w) {
    (void)floats;
    const fl_packing *p = &given->packing;
    FL_TRY(check_packing(call, given, w));
    FL_REQUIRE(call, p->block_rows == 1 && p->block_cols > 1,
               "weight is in 4 bits, so a block must be whole bytes of one row");
    const fl_tensor *data = given->data;
    FL_TRY(fl_check(call, "weight", data, FL_FLOATS | FL_DTYPE(FL_UINT8) | FL_DTYPE(FL_INT8) | FL_CONTIGUOUS,
                    data ? fl_shape_of(data) : FL_SHAPE(FL_ANY)));
    const int64_t bytes = fl_row_count(data) * fl_last_size(data) * fl_float_bytes(data->dtype),
                  count = w->in * w->out;
    FL_REQUIRE(call, bytes == fl_ceil_div(count, 2),
               "weight has %" PRId64 " bytes, but must have two of its %" PRId64 " codes in each", bytes,
               count);

    const int64_t blocks = fl_ceil_div(count, p->block_cols);
    const fl_rule float32 = FL_DTYPE(FL_FLOAT32);
    if (!has_nested_scales(p)) return check_count(call, "weight.scales", given->scales, float32, blocks);
    FL_TRY(check_count(call, "weight.scales", given->scales, FL_DTYPE(FL_UINT8), blocks));
    FL_TRY(check_count(call, "weight.scale_table", p->scale_table, float32, 256));
    FL_TRY(check_count(call, "weight.group_scales", p->group_scales, float32,
                       fl_ceil_div(blocks, FL_SCALE_GROUP)));
    return check_count(call, "weight.scale_offset", p->scale_offset, float32, 1);
}

static fl_status check_fp8(const fl_call *call, const fl_weight *given, fl_rule floats, fl_stored_weight *w) {
    (void)floats;
    FL_TRY(check_packing(call, given, w));
    FL_REQUIRE(call, !has_nested_scales(&given->packing),
               "weight is in FP8, so its scales cannot be quantised");
    const fl_tensor *data = given->data;
    const int64_t stacked = data && data->ndim == 3 ? data->shape[0] : 0;
    FL_REQUIRE(call, !stacked || w->out % stacked == 0,
               "weight's matrices cannot share its %" PRId64 " outputs", w->out);
    FL_TRY(fl_check(call, "weight", data, FL_DTYPE(FL_FLOAT8_E4M3) | FL_CONTIGUOUS,
                    stacked ? FL_SHAPE(stacked, w->out / stacked, w->in) : FL_SHAPE(w->out, w->in)));
    return check_count(call, "weight.scales", given->scales, FL_FLOATS | FL_DTYPE(FL_FLOAT8_E8M0),
                       fl_ceil_div(w->out, given->packing.block_rows) * w->packed.scales.stride);
}

static fl_status check_mxfp4(const fl_call *call, const fl_weight *given, fl_rule floats,
                             fl_stored_weight *w) {
    (void)floats;
    const fl_packing *p = &given->packing;
    FL_TRY(check_packing(call, given, w));
    FL_REQUIRE(call, p->block_rows == 1 && p->block_cols == FL_MX_BLOCK && w->in % FL_MX_BLOCK == 0,
               "weight is in MXFP4, so each row must be whole blocks of 1 x %d", FL_MX_BLOCK);
    FL_REQUIRE(call, !has_nested_scales(p), "weight is in MXFP4, so its scales cannot be quantised");
    FL_TRY(
        check_count(call, "weight", given->data, FL_DTYPE(FL_UINT8) | FL_DTYPE(FL_INT8), w->in * w->out / 2));
    w->packed.scales.dtype = FL_FLOAT8_E8M0;
    return check_count(call, "weight.scales", given->scales, FL_DTYPE(FL_UINT8) | FL_DTYPE(FL_FLOAT8_E8M0),
                       w->in * w->out / FL_MX_BLOCK);
}

static fl_status expand_packed(fl_sequence *s, const fl_stored_weight *w, fl_rows out) {
    return FL_STEP(s, expand, &(fl_expand_problem){w->out, w->packed, out});
}

/* ---- Every format ---- */

static const fl_weight_format formats[] = {
    [FL_FLOAT_WEIGHT] = {"float", true, check_float, expand_float},
    [FL_INT8_WEIGHT] = {"int8", false, check_int8, NULL},
    [FL_NF4_WEIGHT] = {"NF4", false, check_4bit, expand_packed},
    [FL_FP4_WEIGHT] = {"FP4", false, check_4bit, expand_packed},
    [FL_FP8_WEIGHT] = {"FP8", false, check_fp8, expand_packed},
    [FL_MXFP4_WEIGHT] = {"MXFP4", false, check_mxfp4, expand_packed},
};

fl_status fl_check_weight(const fl_call *call, const fl_weight *given, int64_t in, int64_t out,
                          fl_rule floats, fl_stored_weight *w) {
    FL_REQUIRE(call, (uint64_t)given->format < sizeof formats / sizeof *formats,
               "weight has format %" PRId64 ", but there is none such", given->format);
    *w = (fl_stored_weight){&formats[given->format], .in = in, .out = out};
    FL_TRY(w->format->check(call, given, floats, w));
    return check_sizes(call, w);
}

fl_stored_weight fl_weight_part(fl_stored_weight w, int64_t first, int64_t count) {
    w.data = w.transposed ? fl_rows_from(w.data, 0, first) : fl_rows_from(w.data, first, 0);
    w.packed.first_row += first, w.out = count;
    return w;
}

typedef struct {
    fl_stored_weight weight;
    fl_rows out;
} expansion;

static fl_status expand(fl_sequence *s, const void *job) {
    const expansion *e = job;
    FL_TRY(e->weight.format->expand(s, &e->weight, e->out));
    return fl_run_copies(s);
}

fl_status fl_expand_weight(fl_context *context, const fl_expand_weight_args *a) {
    fl_sequence s = {0};
    expansion e;
    FL_TRY(fl_begin(&s.call, context, "out", a->out, 2));
    FL_TRY(fl_check_rows(&s.call, "out", a->out, FL_FLOATS | FL_OUTPUT, FL_SHAPE(FL_ANY, FL_ANY), &e.out));
    const bool t = a->weight.transposed;
    FL_TRY(fl_check_weight(&s.call, &a->weight, a->out->shape[!t], a->out->shape[t], FL_FLOATS, &e.weight));
    FL_REQUIRE(&s.call, e.weight.format->expand, "weight is in %s, which cannot be expanded",
               e.weight.format->name);
    return fl_run_sequence(&s, expand, &e);
}

/* ---- Names ---- */

#define FL_ARGS fl_packing
static const fl_parameter packing_table[] =
    FL_TABLE(FL_IN(outputs), FL_IN(inputs), FL_IN(block_rows), FL_IN(block_cols), FL_IN(scale_table),
             FL_IN(group_scales), FL_IN(scale_offset));
#undef FL_ARGS

#define FL_ARGS fl_weight
const fl_parameter fl_weight_table[] =
    FL_TABLE(FL_IN(data), FL_IN(format), FL_IN(scales), FL_IN(transposed), FL_STRUCT(packing, packing_table));
#undef FL_ARGS

#define FL_ARGS fl_expand_weight_args
FL_OPERATION(expand_weight, FL_OUT(out), FL_STRUCT(weight, fl_weight_table))
#undef FL_ARGS

#define FL_ARGS fl_lora
static const fl_parameter lora_table[] = FL_TABLE(FL_IN(a), FL_IN(b), FL_IN(scale), FL_IN(dropout));
#undef FL_ARGS

#define FL_ARGS fl_linear_parameters
const fl_parameter fl_linear_table[] =
    FL_TABLE(FL_STRUCT(weight, fl_weight_table), FL_IN(bias), FL_STRUCT(lora, lora_table), FL_IN(input_step),
             FL_IN(fp8), FL_IN(idle_rank));
#undef FL_ARGS

#define FL_ARGS fl_norm_parameters
const fl_parameter fl_norm_table[] =
    FL_TABLE(FL_IN(kind), FL_IN(weight), FL_IN(bias), FL_IN(eps), FL_IN(offset), FL_IN(cast_before_weight));
