/* Adds each run of equal ids to its row of the weight's gradient. A thread takes a range of columns. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

/* Rows are summed in bands, and then the bands, which keeps the rounding error of a long run small. */
#define BAND_ROWS 64

static void add_run(const fl_embedding_problem *p, int64_t first, int64_t end, int64_t col, int64_t cols) {
    const fl_rows out = fl_rows_from(p->dweight, fl_index_at(p->ids, first), col);
    vec total[SPAN / LANES], sum[SPAN / LANES];
    FOR_LANES (i, n, 0, cols) total[i / LANES] = load(out, i, n);
    for (int64_t band = first; band < end; band += BAND_ROWS) {
        FOR_LANES (i, n, 0, cols) sum[i / LANES] = splat(0);
        for (int64_t place = band; place < fl_min(end, band + BAND_ROWS); place++) {
            const int64_t row = fl_index_at(p->order, place);
            if (row < 0 || row >= p->rows) continue;
            const fl_rows dy = fl_rows_from(p->dy, row, col);
            FOR_LANES (i, n, 0, cols) sum[i / LANES] += load(dy, i, n);
        }
        FOR_LANES (i, n, 0, cols) total[i / LANES] += sum[i / LANES];
    }
    FOR_LANES (i, n, 0, cols) store(out, i, n, total[i / LANES]);
}

static void add_columns(const void *job, int64_t begin, int64_t end) {
    const fl_embedding_problem *p = job;
    for (int64_t first = 0, next = 0; first < p->rows; first = next) {
        const int64_t id = fl_index_at(p->ids, first);
        while (next < p->rows && fl_index_at(p->ids, next) == id) next++;
        if (!fl_gets_gradient(p, id)) continue;
        for (int64_t col = begin; col < end; col += SPAN)
            add_run(p, first, next, col, fl_min(SPAN, end - col));
    }
}

fl_status PER_ISA(embedding_backward)(const fl_call *call, const fl_embedding_problem *p) {
    fl_parallel_ranges(call, p->width, p->rows, add_columns, p);
    return FL_OK;
}
