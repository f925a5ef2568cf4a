/* Scaled copies and column sums, between any float dtypes. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

/* Rows are summed in bands, and then the bands, which keeps the rounding error of a tall sum small. */
#define BAND_ROWS 64

static void rescale_elements(const void *job, int64_t begin, int64_t end) {
    const fl_scale_problem p = *(const fl_scale_problem *)job;
    FOR_ROW_PARTS (row, first, last, begin, end, p.cols) {
        const float factor = p.factor ? p.factor[row * p.factor_stride] : 1;
        const fl_rows in = fl_rows_from(p.in, row, 0), out = fl_rows_from(p.out, row, 0);
        const bool ignored = p.stats && p.stats[row].factor == 0;
        FOR_LANES (i, n, first, last) {
            const vec value = ignored ? splat(0) : stream_in(in, i, n) * factor;
            stream_out(out, i, n, p.accumulate ? value + load(out, i, n) : value);
        }
    }
}

fl_status PER_ISA(rescale)(const fl_call *call, const fl_scale_problem *p) {
    fl_parallel_ranges(call, p->rows * p->cols, 1, rescale_elements, p);
    return FL_OK;
}

static void sum_columns(const void *job, int64_t begin, int64_t end) {
    const fl_scale_problem p = *(const fl_scale_problem *)job;
    const float factor = p.factor ? *p.factor : 1;
    for (int64_t col = begin; col < end; col += SPAN) {
        const int64_t cols = fl_min(SPAN, end - col);
        vec total[SPAN / LANES] = {0};
        for (int64_t band = 0; band < p.rows; band += BAND_ROWS) {
            vec sum[SPAN / LANES] = {0};
            for (int64_t row = band; row < fl_min(p.rows, band + BAND_ROWS); row++) {
                const fl_rows in = fl_rows_from(p.in, row, col);
                FOR_LANES (i, n, 0, cols) sum[i / LANES] += stream_in(in, i, n);
            }
            FOR_LANES (i, n, 0, cols) total[i / LANES] += sum[i / LANES];
        }
        FOR_LANES (i, n, 0, cols) {
            const vec value = total[i / LANES] * factor;
            store(p.out, col + i, n, p.accumulate ? value + load(p.out, col + i, n) : value);
        }
    }
}

fl_status PER_ISA(column_sum)(const fl_call *call, const fl_scale_problem *p) {
    fl_parallel_ranges(call, p->cols, p->rows + 1, sum_columns, p);
    return FL_OK;
}
