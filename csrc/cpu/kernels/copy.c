/* Copies that change something on the way: the dtype, scale and margins of a matrix, or its dropout. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"
#include "ops/dropout.h"
#include "ops/gains.h"

static void copy_rows(const void *job, int64_t begin, int64_t end) {
    const fl_copy c = *(const fl_copy *)job;
    for (int64_t row = begin; row < end; row++) {
        const fl_rows out = fl_rows_from(c.out, row, 0);
        if (row >= c.in_rows || c.in_cols < c.cols)
            memset(out.data, 0, (size_t)c.cols * fl_float_bytes(out.dtype));
        if (row >= c.in_rows) continue;
        const fl_rows in = fl_rows_from(c.in, row, 0);
        const fl_rows gains = {(void *)c.gains, 0, FL_FLOAT32};
        FOR_LANES (i, n, 0, c.in_cols) {
            vec x = stream_in(in, i, n) * c.scale;
            if (c.gains) x *= c.gains_by_col ? load(gains, i, n) : splat(c.gains[row]);
            stream_out(out, c.first_col + i, n, x);
        }
    }
}

fl_status PER_ISA(copy)(const fl_call *call, const fl_copy_problem *p) {
    for (const fl_copy *c = p->copies; c < p->copies + p->count; c++)
        fl_parallel_ranges(call, c->rows, c->cols, copy_rows, c);
    return FL_OK;
}

static void gains_of_rows(const fl_gains *g) {
    for (int row = 0; row < g->count; row++) {
        vec squares = {0};
        FOR_LANES (i, n, 0, g->elements) {
            const vec x = first_lanes(load(fl_rows_from(g->in, row, 0), i, n), n, 0);
            squares += x * x;
        }
        fl_store_gain(g, row, sum_of_lanes(squares));
    }
}

static void gains_of_columns(const fl_gains *g) {
    FOR_LANES (col, n, 0, g->count) {
        vec squares = {0};
        for (int row = 0; row < g->elements; row++) {
            const vec x = load(fl_rows_from(g->in, row, 0), col, n);
            squares += x * x;
        }
        for (int lane = 0; lane < n; lane++) fl_store_gain(g, (int)col + lane, squares[lane]);
    }
}

fl_status PER_ISA(gains)(const fl_call *call, const fl_gains_problem *p) {
    (void)call;
    for (const fl_gains *g = p->of; g < p->of + p->count; g++)
        (g->by_col ? gains_of_columns : gains_of_rows)(g);
    return FL_OK;
}

static void drop_rows(const void *job, int64_t begin, int64_t end) {
    const fl_dropout_problem p = *(const fl_dropout_problem *)job;
    for (int64_t row = begin; row < end; row++) {
        const fl_rows in = fl_rows_from(p.in, row, 0), addend = fl_rows_from(p.addend, row, 0);
        const fl_rows out = fl_rows_from(p.out, row, 0);
        const uint32_t word = fl_site_word(&p, row);
        FOR_LANES (i, n, 0, p.cols) {
            uvec bits = (uvec)lane_numbers() + (uint32_t)i;
            FL_RANDOM_BITS(bits, word);
            const vec x = choose(bits < p.dropout.threshold, splat(0), stream_in(in, i, n) * p.dropout.gain);
            stream_out(out, i, n, addend.data ? x + stream_in(addend, i, n) : x);
        }
    }
}

fl_status PER_ISA(dropout)(const fl_call *call, const fl_dropout_problem *p) {
    fl_parallel_ranges(call, p->rows, p->cols, drop_rows, p);
    return FL_OK;
}
