/* Quantisation, real and fake, and the absolute maximum and histogram that calibrate it. They divide, because
 * the faster product with a reciprocal would move values near a tie to the other level or bin. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/levels.h"

/* ---- Fake quantisation ---- */

FL_INLINE void fake_quantize_part(const fl_fake_quantize_problem *p, int64_t row, int64_t first, int64_t last,
                                  fl_dtype dtype) {
    const fl_rows x = row_of(p->x, row, dtype), dy = row_of(p->dy, row, dtype),
                  out = row_of(p->out, row, dtype);
    const float amax = p->amax[p->per_row ? row : 0], step = fl_quantization_step(amax);
    if (dy.data) {
        FOR_LANES (i, n, first, last)
            stream_out(out, i, n,
                       choose(magnitude(stream_in(x, i, n)) <= amax, stream_in(dy, i, n), splat(0)));
        return;
    }
    FOR_LANES (i, n, first, last) stream_out(out, i, n, nearest_level(stream_in(x, i, n) / step) * step);
}

static void fake_quantize_range(const void *job, int64_t begin, int64_t end) {
    const fl_fake_quantize_problem *p = job;
    FOR_ROW_PARTS (row, first, last, begin, end, p->cols)
        WITH_DTYPE(p->x.dtype, fake_quantize_part, p, row, first, last);
}

fl_status PER_ISA(fake_quantize)(const fl_call *call, const fl_fake_quantize_problem *p) {
    fl_parallel_ranges(call, p->rows * p->cols, 1, fake_quantize_range, p);
    return FL_OK;
}

/* ---- Quantisation ---- */

FL_INLINE void quantize_row(const fl_quantize_problem p, int64_t row, fl_dtype dtype) {
    const fl_rows x = row_of(p.x, row, dtype);
    p.out.has_nan[row] = 0;
    FOR_LANES (i, n, 0, p.cols) store_levels(p.out, row, i, stream_in(x, i, n) / p.out.step);
}

static void quantize_rows(const void *job, int64_t begin, int64_t end) {
    const fl_quantize_problem *p = job;
    for (int64_t row = begin; row < end; row++) WITH_DTYPE(p->x.dtype, quantize_row, *p, row);
}

fl_status PER_ISA(quantize)(const fl_call *call, const fl_quantize_problem *p) {
    fl_parallel_ranges(call, p->rows, p->cols, quantize_rows, p);
    return FL_OK;
}

/* ---- Selections ---- */

FL_INLINE bool keeps_row(const fl_selection *in, int64_t row) { return !in->row_mask || in->row_mask[row]; }

/* The magnitudes of elements [i, i + n) of a row, with `rest` for those that the mask leaves out. */
FL_INLINE vec magnitudes(const fl_selection *in, int64_t row, int64_t i, int n, float rest, fl_dtype dtype) {
    const vec x = magnitude(stream_in(row_of(in->x, row, dtype), i, n));
    if (!in->element_mask) return x;
    bvec kept = {0};
    memcpy(&kept, in->element_mask + row * in->cols + i, n);
    return choose(__builtin_convertvector(kept, ivec) != 0, x, splat(rest));
}

/* ---- Absolute maximum. Read as integers, magnitudes keep their order, and NaN is the largest. ---- */

FL_INLINE int32_t largest_bits(const fl_selection *in, int64_t row, int64_t first, int64_t last,
                               fl_dtype dtype) {
    vec largest = {0};
    FOR_LANES (i, n, first, last) {
        const vec x = magnitudes(in, row, i, n, 0, dtype);
        largest = choose((ivec)x > (ivec)largest, x, largest);
    }
    int32_t bits = 0;
    UNROLLED (lane, LANES) bits = (int32_t)fl_max(bits, ((ivec)largest)[lane]);
    return bits;
}

static void raise_to(float *amax, int32_t bits) {
    int32_t *target = (int32_t *)amax, seen = __atomic_load_n(target, __ATOMIC_RELAXED);
    while (seen < bits &&
           !__atomic_compare_exchange_n(target, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

static void absolute_max_range(const void *job, int64_t begin, int64_t end) {
    const fl_absolute_max_problem *p = job;
    FOR_ROW_PARTS (row, first, last, begin, end, p->in.cols)
        if (keeps_row(&p->in, row))
            raise_to(&p->amax[p->per_row ? row : 0],
                     WITH_DTYPE(p->in.x.dtype, largest_bits, &p->in, row, first, last));
}

fl_status PER_ISA(absolute_max)(const fl_call *call, const fl_absolute_max_problem *p) {
    memset(p->amax, 0, (p->per_row ? p->in.rows : 1) * sizeof *p->amax);
    fl_parallel_ranges(call, p->in.rows * p->in.cols, 1, absolute_max_range, p);
    return FL_OK;
}

/* ---- Histogram. Each thread fills a tally of its own, with one more bin for what is not counted. ---- */

typedef struct {
    fl_histogram_problem p;
    int64_t share;    /* elements in a task */
    int64_t *tallies; /* [tasks, bins + 1] */
} histogram_job;

FL_INLINE void tally_part(const fl_histogram_problem p, int64_t *tally, int64_t row, int64_t first,
                          int64_t last, fl_dtype dtype) {
    FOR_LANES (i, n, first, last) {
        const vec place = at_most(magnitudes(&p.in, row, i, n, NAN, dtype) / p.bin_width, p.bins - 1);
        const ivec bin = __builtin_convertvector(choose(place == place, place, splat(p.bins)), ivec);
        for (int lane = 0; lane < n; lane++) tally[bin[lane]]++;
    }
}

static void tally_share(const void *data, int64_t task, int worker) {
    (void)worker;
    const histogram_job *job = data;
    const fl_selection *in = &job->p.in;
    int64_t *tally = job->tallies + task * (job->p.bins + 1);
    memset(tally, 0, (job->p.bins + 1) * sizeof *tally);
    const int64_t begin = task * job->share, end = fl_min(in->rows * in->cols, begin + job->share);
    FOR_ROW_PARTS (row, first, last, begin, end, in->cols)
        if (keeps_row(in, row)) WITH_DTYPE(in->x.dtype, tally_part, job->p, tally, row, first, last);
}

fl_status PER_ISA(histogram)(const fl_call *call, const fl_histogram_problem *p) {
    const int64_t elements = p->in.rows * p->in.cols, stride = p->bins + 1;
    /* A tally is worth clearing and adding up only for as many elements as it has bins. */
    const int tasks = fl_worker_count(call, elements / stride, (double)elements);
    void *tallies;
    FL_TRY(fl_reserve(call, 1, (size_t[]){tasks * stride * sizeof(int64_t)}, &tallies));

    const histogram_job job = {*p, fl_ceil_div(elements, tasks), tallies};
    fl_parallel_tasks(call, tasks, tasks, tally_share, &job);
    uint64_t *counts = (uint64_t *)p->counts; /* which may hold anything, and so may wrap */
    for (int task = 0; task < tasks; task++)
        for (int bin = 0; bin < p->bins; bin++) counts[bin] += job.tallies[task * stride + bin];
    return FL_OK;
}
