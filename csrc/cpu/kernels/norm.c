/* RMSNorm and LayerNorm. A thread takes whole rows, so each comes from memory once and from cache afterwards.
 *
 * The variance is summed about the mean, in a pass of its own. With n the normalised row and g = dy * weight,
 * dx = (g - mean(g) - n mean(g n)) / deviation, without mean(g) for RMSNorm. The weight and bias gradients
 * are summed over bands of rows that do not depend on the thread count, and then over the bands. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

#define MIN_BAND_ROWS 32
#define MAX_BANDS 256

FL_INLINE vec load_weight(fl_rows weight, float offset, int64_t i, int n) {
    return weight.data ? load(weight, i, n) + offset : splat(1);
}

/* The output, from the normalised value and the dtype that it is cast to before the weight. */
FL_INLINE vec affine(vec normal, fl_dtype cast, vec gain, fl_rows bias, int64_t i, int n) {
    const vec value = rounded(normal, cast) * gain;
    return bias.data ? value + load(bias, i, n) : value;
}

/* ---- Forward ---- */

/* The mean of x - center, or of its square. */
FL_INLINE float moment(fl_rows x, int64_t width, float center, bool squared) {
    double total = 0;
    for (int64_t span = 0; span < width; span += SPAN) {
        vec sum = {0};
        FOR_LANES (i, n, span, fl_min(width, span + SPAN)) {
            const vec offset = first_lanes(stream_in(x, i, n) - center, n, 0);
            sum += squared ? offset * offset : offset;
        }
        total += sum_of_lanes(sum);
    }
    return (float)(total / width);
}

FL_INLINE float inverse_deviation(fl_rows x, int64_t width, float mean, float eps) {
    return (float)(1 / sqrt((double)moment(x, width, mean, true) + eps));
}

FL_INLINE void forward_rows(const fl_norm_forward_problem p, int64_t begin, int64_t end, fl_dtype dtype) {
    for (int64_t row = begin; row < end; row++) {
        fl_rows x = row_of(p.x, row, dtype);
        if (p.residual.data) {
            const fl_rows residual = row_of(p.residual, row, dtype), sum = row_of(p.sum, row, dtype);
            FOR_LANES (i, n, 0, p.width)
                stream_out(sum, i, n, stream_in(x, i, n) + stream_in(residual, i, n));
            x = sum;
        }
        const float mean = p.centered ? moment(x, p.width, 0, false) : 0;
        const float scale = inverse_deviation(x, p.width, mean, p.eps);
        if (p.stats) p.stats[2 * row] = mean, p.stats[2 * row + 1] = scale;

        const fl_rows y = fl_rows_from(p.y, row, 0), addend = fl_rows_from(p.addend, row, 0);
        FOR_LANES (i, n, 0, p.width) {
            const vec value =
                affine((load(x, i, n) - mean) * scale, p.cast_before_weight ? dtype : FL_FLOAT32,
                       load_weight(p.weight, p.weight_offset, i, n), p.bias, i, n);
            stream_out(y, i, n, addend.data ? value + stream_in(addend, i, n) : value);
        }
    }
}

static void forward_range(const void *job, int64_t begin, int64_t end) {
    const fl_norm_forward_problem *p = job;
    WITH_DTYPE(p->x.dtype, forward_rows, *p, begin, end);
}

fl_status PER_ISA(norm_forward)(const fl_call *call, const fl_norm_forward_problem *p) {
    fl_parallel_ranges(call, p->rows, p->width, forward_range, p);
    return FL_OK;
}

/* ---- Backward ---- */

typedef struct {
    fl_norm_backward_problem p;
    int64_t band_rows;
    fl_rows dweight_bands, dbias_bands; /* float32 [bands, width], rows padded to whole vectors */
} backward_job;

/* The normalised value behind elements [i, i + n) of an output. */
FL_INLINE vec rebuilt(const fl_norm_backward_problem *p, vec y, vec gain, int64_t i, int n) {
    if (p->bias.data) y -= load(p->bias, i, n);
    return if_below(magnitude(gain), FL_LEAST_GAIN, splat(0), y / gain);
}

FL_INLINE void backward_row(const fl_norm_backward_problem p, int64_t row, vec *dweight, vec *dbias,
                            bool from_output, fl_dtype dtype) {
    const fl_rows x = row_of(p.x, row, from_output ? p.x.dtype : dtype), dy = fl_rows_from(p.dy, row, 0);
    const float mean = p.centered ? p.stats[2 * row] : 0, scale = p.stats[2 * row + 1];

    double total = 0, projection = 0;
    for (int64_t span = 0; span < p.width; span += SPAN) {
        vec sum = {0}, dot = {0};
        FOR_LANES (i, n, span, fl_min(p.width, span + SPAN)) {
            const vec kept = stream_in(x, i, n), upstream = stream_in(dy, i, n);
            const vec gain = load_weight(p.weight, p.weight_offset, i, n), g = upstream * gain;
            const vec normal =
                first_lanes(from_output ? rebuilt(&p, kept, gain, i, n) : (kept - mean) * scale, n, 0);
            sum += g;
            dot += g * normal;
            if (dweight) dweight[i / LANES] += upstream * normal;
            if (dbias) dbias[i / LANES] += upstream;
        }
        total += sum_of_lanes(sum);
        projection += sum_of_lanes(dot);
    }

    const float mean_g = p.centered ? (float)(total / p.width) : 0, mean_gn = (float)(projection / p.width);
    const fl_rows dsum = row_of(p.dsum, row, dtype), dx = row_of(p.dx, row, dtype);
    const fl_rows y = fl_rows_from(p.y, row, 0);
    FOR_LANES (i, n, 0, p.width) {
        const vec kept = load(x, i, n), gain = load_weight(p.weight, p.weight_offset, i, n);
        const vec normal = from_output ? rebuilt(&p, kept, gain, i, n) : (kept - mean) * scale;
        const vec value = (load(dy, i, n) * gain - mean_g - normal * mean_gn) * scale;
        stream_out(dx, i, n, dsum.data ? value + stream_in(dsum, i, n) : value);
        if (y.data)
            stream_out(y, i, n,
                       affine(normal, p.cast_before_weight ? dtype : FL_FLOAT32, gain, p.bias, i, n));
    }
}

static vec *cleared_band(fl_rows bands, int64_t band) {
    return bands.data ? memset(fl_rows_from(bands, band, 0).data, 0, bands.stride * sizeof(float)) : NULL;
}

static void backward_bands(const void *data, int64_t begin, int64_t end) {
    const backward_job *job = data;
    for (int64_t band = begin; band < end; band++) {
        vec *dweight = cleared_band(job->dweight_bands, band), *dbias = cleared_band(job->dbias_bands, band);
        for (int64_t row = band * job->band_rows; row < fl_min(job->p.rows, (band + 1) * job->band_rows);
             row++)
            if (job->p.from_output)
                backward_row(job->p, row, dweight, dbias, true, job->p.dx.dtype);
            else
                WITH_DTYPE(job->p.dx.dtype, backward_row, job->p, row, dweight, dbias, false);
    }
}

static fl_status sum_bands(const fl_call *call, int64_t count, int64_t width, fl_rows bands, fl_rows total) {
    if (!total.data) return FL_OK;
    return PER_ISA(column_sum)(call,
                               &(fl_scale_problem){.rows = count, .cols = width, .in = bands, .out = total});
}

fl_status PER_ISA(norm_backward)(const fl_call *call, const fl_norm_backward_problem *p) {
    const int64_t band_rows = fl_max(MIN_BAND_ROWS, fl_ceil_div(p->rows, MAX_BANDS));
    const int64_t bands = fl_ceil_div(p->rows, band_rows), stride = fl_round_up(p->width, LANES);
    const size_t bytes = bands * stride * sizeof(float);
    void *pieces[2];
    FL_TRY(fl_reserve(call, 2, (size_t[]){p->dweight.data ? bytes : 0, p->dbias.data ? bytes : 0}, pieces));

    const backward_job job = {
        *p, band_rows, {pieces[0], stride, FL_FLOAT32}, {pieces[1], stride, FL_FLOAT32}};
    fl_parallel_ranges(call, bands, band_rows * p->width, backward_bands, &job);
    FL_TRY(sum_bands(call, bands, p->width, job.dweight_bands, p->dweight));
    return sum_bands(call, bands, p->width, job.dbias_bands, p->dbias);
}

/* ---- Heads, whose statistics are cheaper to find again than to keep ---- */

typedef struct {
    fl_qk_norm_problem p;
    int64_t band_tokens;
    fl_rows dweight_bands[2];
} head_job;

/* `in` and `out` are the [heads, dim] matrices of one token. */
FL_INLINE void normalise_heads(const fl_qk_norm_problem *p, fl_rows in, fl_rows out, int64_t heads,
                               fl_rows weight, vec *dweight, fl_dtype dtype) {
    const int64_t dim = p->rope.dim;
    if (!p->rope.adjoint) {
        const fl_norm_forward_problem norm = {heads,
                                              dim,
                                              .x = in,
                                              .weight = weight,
                                              .y = out,
                                              .eps = p->eps,
                                              .weight_offset = p->weight_offset,
                                              .cast_before_weight = p->cast_before_weight};
        forward_range(&norm, 0, heads);
        return;
    }
    for (int64_t head = 0; head < heads; head++) {
        const fl_rows x = row_of(in, head, dtype), gradient = row_of(out, head, dtype);
        const float stats[] = {0, inverse_deviation(x, dim, 0, p->eps)};
        const fl_norm_backward_problem norm = {1,
                                               dim,
                                               .dy = gradient,
                                               .x = x,
                                               .weight = weight,
                                               .dx = gradient,
                                               .stats = stats,
                                               .weight_offset = p->weight_offset};
        backward_row(norm, 0, dweight, NULL, false, dtype);
    }
}

static void head_bands(const void *data, int64_t begin, int64_t end) {
    const head_job *job = data;
    const fl_rope_problem *r = &job->p.rope;
    for (int64_t band = begin; band < end; band++)
        for (int is_key = 0; is_key < 2; is_key++) {
            vec *dweight = cleared_band(job->dweight_bands[is_key], band);
            const int64_t last = fl_min(r->batch * r->seq, (band + 1) * job->band_tokens);
            for (int64_t token = band * job->band_tokens; token < last; token++) {
                const int64_t batch = token / r->seq, position = token % r->seq;
                WITH_DTYPE(r->q.dtype, normalise_heads, &job->p,
                           fl_token_heads(is_key ? r->k : r->q, batch, position),
                           fl_token_heads(is_key ? r->k_out : r->q_out, batch, position),
                           is_key ? r->k_heads : r->q_heads, job->p.weight[is_key], dweight);
            }
        }
}

fl_status PER_ISA(qk_norm)(const fl_call *call, const fl_qk_norm_problem *p) {
    const fl_rope_problem rope = fl_rope_in_place(p->rope);
    const int64_t tokens = rope.batch * rope.seq, band_tokens = fl_ceil_div(tokens, MAX_BANDS);
    const int64_t bands = fl_ceil_div(tokens, band_tokens), dim = p->rope.dim,
                  stride = fl_round_up(dim, LANES);
    const size_t bytes = bands * stride * sizeof(float);
    void *pieces[2];
    FL_TRY(fl_reserve(call, 2, (size_t[]){p->dweight[0].data ? bytes : 0, p->dweight[1].data ? bytes : 0},
                      pieces));

    const head_job job = {
        *p, band_tokens, {{pieces[0], stride, FL_FLOAT32}, {pieces[1], stride, FL_FLOAT32}}};
    if (rope.rotary && rope.adjoint) FL_TRY(PER_ISA(rope)(call, &rope));
    fl_parallel_ranges(call, bands, band_tokens * (rope.q_heads + rope.k_heads) * dim, head_bands, &job);
    if (rope.rotary && !rope.adjoint) FL_TRY(PER_ISA(rope)(call, &rope));
    FL_TRY(sum_bands(call, bands, dim, job.dweight_bands[0], p->dweight[0]));
    return sum_bands(call, bands, dim, job.dweight_bands[1], p->dweight[1]);
}

/* ---- Heads with a gate ---- */

typedef struct {
    fl_gated_norm_problem p;
    int64_t band_heads;
    fl_rows dweight_bands, dbias_bands;
} gated_job;

FL_INLINE void gated_head(const fl_gated_norm_problem *p, int64_t index, vec *dweight, vec *dbias,
                          fl_dtype dtype) {
    const int64_t row = index / p->heads, col = index % p->heads * p->dim;
    const fl_rows x = fl_rows_from(row_of(p->x, row, dtype), 0, col),
                  z = fl_rows_from(row_of(p->z, row, dtype), 0, col);
    const fl_rows y = fl_rows_from(row_of(p->y, row, dtype), 0, col),
                  dy = fl_rows_from(row_of(p->dy, row, dtype), 0, col);
    const fl_rows dz = fl_rows_from(row_of(p->dz, row, dtype), 0, col);
    const float stats[] = {0, inverse_deviation(x, p->dim, 0, p->eps)};
    FOR_LANES (i, n, 0, p->dim) {
        const vec gain = load_weight(p->weight, p->weight_offset, i, n), gate = stream_in(z, i, n);
        const vec normed = rounded(
            affine(load(x, i, n) * stats[1], p->cast_before_weight ? dtype : FL_FLOAT32, gain, p->bias, i, n),
            dtype);
        const curve share = logistic(gate);
        const vec f = rounded(gate * share.value, dtype);
        if (dy.data) {
            const vec upstream = stream_in(dy, i, n);
            stream_out(dz, i, n, upstream * normed * (share.value + gate * share.slope));
            store(dy, i, n, upstream * f);
        } else {
            stream_out(y, i, n, f * normed);
        }
    }
    if (!dy.data) return;
    const fl_norm_backward_problem norm = {1,
                                           p->dim,
                                           .dy = dy,
                                           .x = x,
                                           .weight = p->weight,
                                           .dx = dy,
                                           .stats = stats,
                                           .weight_offset = p->weight_offset};
    backward_row(norm, 0, dweight, dbias, false, dtype);
}

static void gated_bands(const void *data, int64_t begin, int64_t end) {
    const gated_job *job = data;
    const fl_gated_norm_problem p = job->p;
    for (int64_t band = begin; band < end; band++) {
        vec *dweight = cleared_band(job->dweight_bands, band), *dbias = cleared_band(job->dbias_bands, band);
        const int64_t last = fl_min(p.rows * p.heads, (band + 1) * job->band_heads);
        for (int64_t index = band * job->band_heads; index < last; index++)
            WITH_DTYPE(p.x.dtype, gated_head, &p, index, dweight, dbias);
    }
}

fl_status PER_ISA(gated_norm)(const fl_call *call, const fl_gated_norm_problem *p) {
    const int64_t heads = p->rows * p->heads,
                  band_heads = fl_max(MIN_BAND_ROWS, fl_ceil_div(heads, MAX_BANDS));
    const int64_t bands = fl_ceil_div(heads, band_heads), stride = fl_round_up(p->dim, LANES);
    const size_t bytes = bands * stride * sizeof(float);
    void *pieces[2];
    FL_TRY(fl_reserve(call, 2, (size_t[]){p->dweight.data ? bytes : 0, p->dbias.data ? bytes : 0}, pieces));

    const gated_job job = {*p, band_heads, {pieces[0], stride, FL_FLOAT32}, {pieces[1], stride, FL_FLOAT32}};
    fl_parallel_ranges(call, bands, band_heads * p->dim, gated_bands, &job);
    FL_TRY(sum_bands(call, bands, p->dim, job.dweight_bands, p->dweight));
    return sum_bands(call, bands, p->dim, job.dbias_bands, p->dbias);
}
