/* FP8, emulated: a GPU's scales and codes, which are then multiplied as float32. It is for testing the
 * recipe, and gains no speed. */
#include "ops/fp8.h"

#include "cpu/cpu.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

enum { PACK = 8, MOST_BANDS = 64 };

/* ---- Casts ---- */

/* What is not finite comes as NaN. */
static void load_pack(const fl_cast_problem *p, fl_place at, float *values) {
    const fl_rows in = fl_cast_input_at(p, at);
    FOR_LANES (i, n, 0, PACK) {
        const vec x = load(in, i, n);
        store((fl_rows){values, 0, FL_FLOAT32}, i, n, x + x * 0);
    }
}

static float raised_by_pack(float largest, const fl_cast_problem *p, fl_place at) {
    float values[PACK];
    load_pack(p, at, values);
    for (int i = 0; i < PACK; i++) largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    return largest;
}

static float typical_size(const fl_cast_problem *p) {
    float typical = INFINITY;
    for (int group = 0; group < FL_SAMPLE_GROUPS; group++) {
        float largest = 0;
        for (int member = 0; member < FL_SAMPLE_PACKS / FL_SAMPLE_GROUPS; member++)
            largest = raised_by_pack(largest, p, fl_sample_place(group, member, p->rows, p->cols));
        typical = largest < typical ? largest : typical;
    }
    return typical;
}

typedef struct {
    const fl_cast_problem *p;
    float *largest; /* of each band of rows */
} measuring;

static void measure_bands(const void *job, int64_t begin, int64_t end) {
    const measuring *m = job;
    const int64_t rows = m->p->rows;
    for (int64_t band = begin; band < end; band++)
        for (int64_t row = band * rows / MOST_BANDS; row < (band + 1) * rows / MOST_BANDS; row++)
            for (int64_t col = 0; col < m->p->cols; col += PACK)
                m->largest[band] = raised_by_pack(m->largest[band], m->p, (fl_place){row, col});
}

static void encode_rows(const void *job, int64_t begin, int64_t end) {
    const fl_cast_problem *p = job;
    const fl_fp8 out = p->out;
    const float inverse = 1 / *out.scale;
    uint8_t *const rows = out.rows.data, *const transposed = out.transposed.data;
    for (int64_t row = begin; row < end; row++)
        for (int64_t col = 0; col < p->cols; col += PACK) {
            float values[PACK] = {0};
            uint8_t codes[PACK];
            if (row < p->rows) load_pack(p, (fl_place){row, col}, values);
            for (int i = 0; i < PACK; i++) codes[i] = (uint8_t)fl_fp8_code(values[i] * inverse, out.format);
            if (rows && row < p->rows) memcpy(rows + row * out.rows.stride + col, codes, PACK);
            for (int i = 0; transposed && i < PACK; i++)
                transposed[(col + i) * out.transposed.stride + row] = codes[i];
        }
}

static void cast(const fl_call *call, const fl_cast_problem *p) {
    float largest[MOST_BANDS] = {0};
    fl_parallel_ranges(call, MOST_BANDS, p->rows * p->cols / MOST_BANDS + 1, measure_bands,
                       &(measuring){p, largest});
    for (int band = 1; band < MOST_BANDS; band++) largest[0] = fmaxf(largest[0], largest[band]);
    const int guessed = fl_guessed_exponent(typical_size(p)),
              needed = fl_needed_exponent(*largest, p->out.format);
    *p->out.scale =
        fl_power_of_two(fl_settled_exponent(p->notes ? p->notes->exponent : guessed, guessed, needed));
    fl_parallel_ranges(call, fl_round_up(p->rows, FL_FP8_TILE), 4 * p->cols, encode_rows, p);
}

typedef struct {
    const fl_cast_problem *p;
    uint64_t *sum;
} fingerprinting;

static void fingerprint_rows(const void *job, int64_t begin, int64_t end) {
    const fingerprinting *f = job;
    const int words = PACK * fl_float_bytes(f->p->parts[0].in.dtype) / sizeof(uint64_t);
    uint64_t sum = 0;
    for (int64_t row = begin; row < end; row++)
        for (int64_t col = 0; col < f->p->cols; col += PACK) {
            const char *pack = fl_cast_input_at(f->p, (fl_place){row, col}).data;
            for (int i = 0; i < words; i++) {
                uint64_t word;
                memcpy(&word, pack + i * sizeof word, sizeof word);
                sum += fl_fingerprint_term(word, (row * f->p->cols + col) / PACK * words + i);
            }
        }
    __atomic_add_fetch(f->sum, sum, __ATOMIC_RELAXED);
}

fl_status PER_ISA(begin_fp8_cast)(const fl_call *call, const fl_cast_problem *p) {
    (void)call;
    p->notes->exponent = fl_guided_exponent(fl_guessed_exponent(typical_size(p)), p->out.format);
    return FL_OK;
}

fl_status PER_ISA(cast_to_fp8)(const fl_call *call, const fl_cast_problem *p) {
    FL_TRY(fl_reserve(call, 0, NULL, NULL));
    if (p->record) {
        uint64_t sum = 0;
        fl_parallel_ranges(call, p->rows, p->cols, fingerprint_rows, &(fingerprinting){p, &sum});
        fl_enter_fingerprint(p->record, sum);
        if (p->record->is_current) return FL_OK;
    }
    cast(call, p);
    return FL_OK;
}

fl_status PER_ISA(norm_to_fp8)(const fl_call *call, const fl_cast_norm_problem *p) {
    fl_norm_forward_problem norm = p->norm;
    const size_t bytes = norm.rows * norm.width * fl_float_bytes(norm.y.dtype);
    FL_TRY(fl_reserve(call, 1, &bytes, &norm.y.data));
    norm.y.stride = norm.width;
    if (p->has_stats) norm.stats = NULL;
    FL_TRY(call->backend->norm_forward(call, &norm));
    cast(call, &(fl_cast_problem){norm.rows, norm.width, p->y, 1, .parts[0].in = norm.y});
    return FL_OK;
}

fl_status PER_ISA(activate_to_fp8)(const fl_call *call, const fl_cast_activation_problem *p) {
    fl_activation_problem a = p->activation;
    const fl_dtype dtype = a.gate.dtype;
    const int64_t both_cols = a.up.data ? 2 * a.cols : a.cols, col_bytes = a.rows * fl_float_bytes(dtype);
    const size_t bytes[] = {a.y.data ? 0 : a.cols * col_bytes,
                            a.dy.data && !a.dgate.data ? both_cols * col_bytes : 0};
    void *room[2];
    FL_TRY(fl_reserve(call, 2, bytes, room));
    if (room[0]) a.y = (fl_rows){room[0], a.cols, dtype};
    if (room[1]) a.dgate = (fl_rows){room[1], both_cols, dtype};
    if (a.up.data) a.dup = fl_rows_from(a.dgate, 0, a.cols);
    FL_TRY(call->backend->activation(call, &a));
    if (p->y.scale) cast(call, &(fl_cast_problem){a.rows, a.cols, p->y, 1, .parts[0].in = a.y});
    if (a.dy.data)
        cast(call, &(fl_cast_problem){a.rows, both_cols, p->dprojected, 1, .parts[0].in = a.dgate});
    return FL_OK;
}

/* ---- The GEMM ---- */

static float value_of(int code, int format) {
    const int bits = fl_mantissa_bits(format), exponent = (code & 0x7f) >> bits;
    const int significand = (code & ((1 << bits) - 1)) | (exponent > 0) << bits;
    const float step = fl_power_of_two((int)fl_max(exponent, 1) - fl_exponent_bias(format) - bits);
    return code == FL_FP8_NAN ? NAN : (code & 0x80 ? -step : step) * significand;
}

typedef struct {
    fl_rows codes, out;
    float values[256];
} decoding;

static void decode_rows(const void *job, int64_t begin, int64_t end) {
    const decoding *d = job;
    for (int64_t row = begin; row < end; row++) {
        const uint8_t *codes = fl_rows_from(d->codes, row, 0).data;
        float *out = fl_rows_from(d->out, row, 0).data;
        for (int64_t i = 0; i < d->out.stride; i++) out[i] = d->values[codes[i]];
    }
}

static fl_rows decoded(const fl_call *call, fl_fp8 x, int64_t rows, int64_t cols, void *room) {
    decoding d = {x.rows, .out = {room, cols, FL_FLOAT32}};
    for (int code = 0; code < 256; code++) d.values[code] = value_of(code, x.format) * *x.scale;
    fl_parallel_ranges(call, rows, cols, decode_rows, &d);
    return d.out;
}

fl_status PER_ISA(fp8_matmul)(const fl_call *call, const fl_matmul_problem *p) {
    const fl_fp8_term t = p->fp8;
    const size_t bytes[] = {sizeof(float) * p->m * t.k, sizeof(float) * p->n * t.k,
                            sizeof(float) * p->m * p->n};
    void *room[3];
    FL_TRY(fl_reserve(call, 3, bytes, room));
    const fl_term term = {t.k, decoded(call, t.a, p->m, t.k, room[0]), decoded(call, t.b, p->n, t.k, room[1]),
                          .b_transposed = true};
    const fl_rows sum = {room[2], p->n, FL_FLOAT32};
    FL_TRY(fl_cpu_matmul(call, &(fl_matmul_problem){p->m, p->n, {term}, sum, p->bias, .addend = p->addend}));
    return call->backend->rescale(call, &(fl_scale_problem){p->m, p->n, sum, .out = p->c});
}
