#include "ops/check.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Far beyond any real tensor, and low enough that offsets and workspace sizes cannot overflow. */
#define MAX_ELEMENTS ((int64_t)1 << 46)

static const struct {
    const char *name;
    size_t bytes;
} dtypes[] = {
    [FL_FLOAT32] = {"float32", 4},
    [FL_BFLOAT16] = {"bfloat16", 2},
    [FL_FLOAT16] = {"float16", 2},
    [FL_INT32] = {"int32", 4},
    [FL_INT64] = {"int64", 8},
    [FL_BOOL] = {"bool", 1},
    [FL_UINT8] = {"uint8", 1},
    [FL_INT8] = {"int8", 1},
    [FL_FLOAT8_E4M3] = {"float8_e4m3fn", 1},
    [FL_FLOAT8_E8M0] = {"float8_e8m0fnu", 1},
};
#define DTYPE_COUNT (sizeof dtypes / sizeof *dtypes)

const char *fl_dtype_name(fl_dtype dtype) { return dtype < DTYPE_COUNT ? dtypes[dtype].name : "unknown"; }
size_t fl_dtype_bytes(fl_dtype dtype) { return dtype < DTYPE_COUNT ? dtypes[dtype].bytes : 0; }

/* ---- Messages ---- */

typedef struct {
    char s[128];
} text;

__attribute__((format(printf, 2, 3))) static void append(text *to, const char *format, ...) {
    size_t used = strlen(to->s);
    va_list args;
    va_start(args, format);
    vsnprintf(to->s + used, sizeof to->s - used, format, args);
    va_end(args);
}

static text list_text(int count, const int64_t *values, bool wildcards) {
    text out = {"["};
    for (int i = 0; i < count; i++) {
        if (i) append(&out, ", ");
        if (wildcards && values[i] == FL_ANY)
            append(&out, "any");
        else
            append(&out, "%" PRId64, values[i]);
    }
    append(&out, "]");
    return out;
}

static text dtypes_text(fl_rule rule) {
    text out = {""};
    for (unsigned i = 0; i < DTYPE_COUNT; i++)
        if (rule & FL_DTYPE(i)) append(&out, "%s%s", out.s[0] ? " or " : "", dtypes[i].name);
    return out;
}

static text device_text(fl_device device) {
    text out = {""};
    if (device.type == FL_CPU)
        append(&out, "cpu");
    else
        append(&out, "cuda:%d", device.index);
    return out;
}

fl_status fl_fail(fl_context *context, fl_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(context->error, sizeof context->error, format, args);
    va_end(args);
    return status;
}

fl_status fl_fail_layout(const fl_call *call, const char *name, const fl_tensor *t, const char *need) {
    call->context->culprit = t;
    return fl_fail(call->context, FL_ERROR_LAYOUT, "%s has shape %s, strides %s and address %p, but must %s",
                   name, list_text(t->ndim, t->shape, false).s, list_text(t->ndim, t->stride, false).s,
                   t->data, need);
}

/* ---- Layouts ---- */

int64_t fl_row_count(const fl_tensor *t) {
    int64_t rows = 1;
    for (int i = 0; i < t->ndim - 1; i++) rows *= t->shape[i];
    return rows;
}

static bool is_empty(const fl_tensor *t) { return fl_row_count(t) == 0 || fl_last_size(t) == 0; }

static bool is_addressable(const fl_tensor *t) {
    if (t->ndim < 0 || t->ndim > FL_MAX_DIMS) return false;
    int64_t elements = 1, reach;
    for (int i = 0; i < t->ndim; i++) {
        if (t->shape[i] < 0) return false;
        if (t->shape[i] <= 1) continue;
        if (__builtin_mul_overflow(elements, t->shape[i], &elements) || elements > MAX_ELEMENTS) return false;
        if (__builtin_mul_overflow(t->stride[i], t->shape[i], &reach)) return false;
        if (reach > MAX_ELEMENTS || reach < -MAX_ELEMENTS) return false;
    }
    return true;
}

static bool has_adjacent_columns(const fl_tensor *t) {
    return fl_last_size(t) == 1 || t->stride[t->ndim - 1] == 1;
}

/* Whether t is evenly spaced rows of adjacent elements, and at what stride. */
static bool merge_rows(const fl_tensor *t, int64_t *row_stride) {
    *row_stride = fl_last_size(t);
    if (is_empty(t)) return true;
    int64_t rows = 1;
    for (int i = t->ndim - 2; i >= 0; rows *= t->shape[i--]) {
        if (t->shape[i] == 1) continue;
        if (rows == 1)
            *row_stride = t->stride[i];
        else if (t->stride[i] % rows != 0 || t->stride[i] / rows != *row_stride)
            return false;
    }
    return has_adjacent_columns(t);
}

/* True unless each dimension steps over all that the dimensions with smaller strides reach. */
static bool may_overlap_itself(const fl_tensor *t) {
    for (int i = 0; i < t->ndim; i++) {
        if (t->shape[i] == 1) continue;
        int64_t reach = 0;
        for (int j = 0; j < t->ndim; j++)
            if (j != i && t->shape[j] > 1 && llabs(t->stride[j]) <= llabs(t->stride[i]))
                reach += llabs(t->stride[j]) * (t->shape[j] - 1);
        if (llabs(t->stride[i]) <= reach) return true;
    }
    return false;
}

/* ---- Arguments ---- */

static fl_status check_kind(fl_context *context, const char *name, const fl_tensor *t, fl_rule rule) {
    if (!t) return fl_fail(context, FL_ERROR_TYPE, "%s must be a tensor, but none was given", name);
    if (t->dtype >= DTYPE_COUNT || !(rule & FL_DTYPE(t->dtype)))
        return fl_fail(context, FL_ERROR_TYPE, "%s has dtype %s, but must be %s", name,
                       fl_dtype_name(t->dtype), dtypes_text(rule).s);
    if (!is_addressable(t))
        return fl_fail(context, FL_ERROR_VALUE, "%s has sizes or strides that no memory could hold", name);
    return FL_OK;
}

fl_status fl_begin(fl_call *call, fl_context *context, const char *name, const fl_tensor *t, int min_ndim) {
    FL_TRY(check_kind(context, name, t, FL_FLOATS));
    *call = (fl_call){.context = context, .device = t->device, .device_source = name};
    FL_REQUIRE(call, t->ndim >= min_ndim, "%s has shape %s, but must have at least %d dimension%s", name,
               list_text(t->ndim, t->shape, false).s, min_ndim, min_ndim == 1 ? "" : "s");
    call->backend = t->device.type == FL_CPU ? fl_cpu_backend() : fl_cuda_backend();
    return call->backend ? FL_OK : fl_cuda_probe(context, t->device.index);
}

fl_status fl_check(const fl_call *call, const char *name, const fl_tensor *t, fl_rule rule, fl_shape shape) {
    if (!t && (rule & FL_OPTIONAL)) return FL_OK;
    FL_TRY(check_kind(call->context, name, t, rule));

    bool same_device = t->device.type == call->device.type &&
                       (t->device.type == FL_CPU || t->device.index == call->device.index);
    FL_REQUIRE(call, same_device, "%s is on %s, but %s is on %s", name, device_text(t->device).s,
               call->device_source, device_text(call->device).s);

    bool fits = t->ndim == shape.ndim;
    for (int i = 0; fits && i < shape.ndim; i++)
        fits = shape.sizes[i] == FL_ANY || shape.sizes[i] == t->shape[i];
    FL_REQUIRE(call, fits, "%s has shape %s, but must have shape %s", name,
               list_text(t->ndim, t->shape, false).s, list_text(shape.ndim, shape.sizes, true).s);
    if (is_empty(t)) return FL_OK;

    FL_REQUIRE(call, t->data, "%s has no data: its storage is freed, or it is a fake or wrapper tensor",
               name);
    if ((uintptr_t)t->data % fl_dtype_bytes(t->dtype))
        return fl_fail_layout(call, name, t, "be aligned to its element size");
    int64_t row_stride;
    if ((rule & FL_CONTIGUOUS) && !(merge_rows(t, &row_stride) && row_stride == fl_last_size(t)))
        return fl_fail_layout(call, name, t, "be contiguous");
    if (rule & FL_OUTPUT) {
        FL_REQUIRE(call, !t->read_only, "%s is read-only or overlaps another argument, but is an output",
                   name);
        if (may_overlap_itself(t))
            return fl_fail_layout(call, name, t, "not overlap itself, being an output");
    }
    return FL_OK;
}

fl_status fl_check_rows(const fl_call *call, const char *name, const fl_tensor *t, fl_rule rule,
                        fl_shape shape, fl_rows *view) {
    FL_TRY(fl_check(call, name, t, rule, shape));
    *view = (fl_rows){0};
    if (!t) return FL_OK;
    *view = (fl_rows){.data = t->data, .dtype = t->dtype};
    if (!merge_rows(t, &view->stride) || view->stride < fl_last_size(t))
        return fl_fail_layout(call, name, t, "be evenly spaced rows of adjacent elements");
    /* GEMMs, cuBLASLt's and ours, have 32 bits for a stride. So few rows are cheap to copy. */
    if (view->stride > fl_max(INT32_MAX, fl_last_size(t)))
        return fl_fail_layout(call, name, t, "have rows less than 2^31 elements apart");
    return FL_OK;
}

fl_status fl_check_heads(const fl_call *call, const char *name, const fl_tensor *t, fl_rule rule,
                         fl_shape shape, int alignment, fl_heads *view) {
    FL_TRY(fl_check(call, name, t, rule, shape));
    *view = (fl_heads){.data = t->data, .dtype = t->dtype};
    if (is_empty(t)) return FL_OK;
    if (!has_adjacent_columns(t)) return fl_fail_layout(call, name, t, "have adjacent elements in each head");

    int64_t *strides[] = {&view->batch_stride, &view->seq_stride, &view->head_stride};
    uintptr_t low_bits = (uintptr_t)t->data;
    for (int i = 0; i < 3; i++) {
        *strides[i] = t->shape[i] == 1 ? 0 : t->stride[i];
        low_bits |= (uintptr_t)*strides[i] * fl_dtype_bytes(t->dtype);
    }
    if (low_bits % alignment == 0) return FL_OK;
    text need = {""};
    append(&need, "start each head on a multiple of %d bytes", alignment);
    return fl_fail_layout(call, name, t, need.s);
}

fl_status fl_check_aligned(const fl_call *call, const char *name, const fl_tensor *t) {
    if (call->device.type == FL_CPU || (uintptr_t)t->data % 16 == 0) return FL_OK;
    return fl_fail_layout(call, name, t, "start on a multiple of 16 bytes");
}

fl_status fl_within(const fl_call *call, const char *name, fl_status status) {
    if (status == FL_OK) return status;
    const fl_context failed = *call->context;
    return fl_fail(call->context, status, "%s.%s", name, failed.error);
}
