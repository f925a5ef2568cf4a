#include "ops/weight.h"

#include <inttypes.h>

/* Copies count in 32 bits, and the sizes of neighbouring Linears add up. */
#define MAX_SIZE (1 << 28)

static fl_status check_float(const fl_call *call, const fl_weight *given, fl_rule floats,
                             fl_stored_weight *w) {
    const bool t = w->transposed = given->transposed;
    FL_TRY(fl_check_rows(call, "weight", given->data, floats,
                         FL_SHAPE(t ? w->in : w->out, t ? w->out : w->in), &w->data));
    FL_REQUIRE(call, !given->scales, "weight is in float, but was given scales");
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

static const fl_weight_format formats[] = {
    [FL_FLOAT_WEIGHT] = {"float", true, check_float, expand_float},
    [FL_INT8_WEIGHT] = {"int8", false, check_int8, NULL},
};

fl_status fl_check_weight(const fl_call *call, const fl_weight *given, int64_t in, int64_t out,
                          fl_rule floats, fl_stored_weight *w) {
    FL_REQUIRE(call, (uint64_t)given->format < sizeof formats / sizeof *formats,
               "weight has format %" PRId64 ", but there is none such", given->format);
    *w = (fl_stored_weight){&formats[given->format], .in = in, .out = out};
    FL_TRY(w->format->check(call, given, floats, w));
    FL_REQUIRE(call, w->in >= 1 && w->in <= MAX_SIZE && w->out >= 1 && w->out <= MAX_SIZE,
               "weight has %" PRId64 " inputs and %" PRId64 " outputs, but must have 1 to 2^28 of each",
               w->in, w->out);
    return FL_OK;
}

/* ---- Names ---- */

#define FL_ARGS fl_weight
static const fl_parameter weight_table[] =
    FL_TABLE(FL_IN(data), FL_IN(format), FL_IN(scales), FL_IN(transposed));
#undef FL_ARGS

#define FL_ARGS fl_lora
static const fl_parameter lora_table[] = FL_TABLE(FL_IN(a), FL_IN(b), FL_IN(scale), FL_IN(dropout));
#undef FL_ARGS

#define FL_ARGS fl_linear_parameters
const fl_parameter fl_linear_table[] =
    FL_TABLE(FL_STRUCT(weight, weight_table), FL_IN(bias), FL_STRUCT(lora, lora_table), FL_IN(input_step));
#undef FL_ARGS

#define FL_ARGS fl_norm_parameters
const fl_parameter fl_norm_table[] =
    FL_TABLE(FL_IN(kind), FL_IN(weight), FL_IN(bias), FL_IN(eps), FL_IN(offset), FL_IN(cast_before_weight));
