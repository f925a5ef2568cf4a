/* The experts' LoRA factors, between PEFT's layout and the GEMMs'. For one rank, both are plain matrices. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

/* Zeros if `from` is absent. */
static void copy_matrix(fl_rows from, fl_rows to, int64_t rows, int64_t cols, float scale) {
    for (int64_t row = 0; row < rows; row++) {
        const fl_rows in = fl_rows_from(from, row, 0), out = fl_rows_from(to, row, 0);
        FOR_LANES (i, n, 0, cols) store(out, i, n, in.data ? scale * load(in, i, n) : splat(0));
    }
}

/* `from` is [rows, cols]. */
static void transpose_matrix(fl_rows from, fl_rows to, int64_t rows, int64_t cols, float scale) {
    for (int64_t row = 0; row < rows; row += LANES)
        for (int64_t col = 0; col < cols; col += LANES) {
            const int height = (int)fl_min(LANES, rows - row), width = (int)fl_min(LANES, cols - col);
            vec tile[LANES] = {0};
            for (int i = 0; i < height; i++)
                tile[i] = scale * load(fl_rows_from(from, row + i, 0), col, width);
            transpose_square(tile, 1, tile, 1);
            for (int i = 0; i < width; i++) store(fl_rows_from(to, col + i, 0), row, height, tile[i]);
        }
}

static fl_rows every(int step, fl_rows matrix, int64_t first) {
    matrix = fl_rows_from(matrix, first, 0), matrix.stride *= step;
    return matrix;
}

static void move_ranks(const void *job, int64_t begin, int64_t end) {
    const fl_stage_factor_problem *p = job;
    for (int64_t j = begin; j < end; j++) {
        const fl_rows staged = every(p->padded_rank, p->staged, j);
        if (j >= p->rank) {
            copy_matrix((fl_rows){0}, staged, p->experts, p->cols, 0);
            continue;
        }
        const fl_rows stored =
            p->is_b ? fl_rows_from(p->stored, 0, j * p->experts) : every(p->rank, p->stored, j);
        const fl_rows from = p->unstages ? staged : stored, to = p->unstages ? stored : staged;
        if (!p->is_b)
            copy_matrix(from, to, p->experts, p->cols, p->scale);
        else if (p->unstages)
            transpose_matrix(from, to, p->experts, p->cols, p->scale);
        else
            transpose_matrix(from, to, p->cols, p->experts, p->scale);
    }
}

fl_status PER_ISA(stage_factor)(const fl_call *call, const fl_stage_factor_problem *p) {
    fl_parallel_ranges(call, p->unstages ? p->rank : p->padded_rank, p->experts * p->cols, move_ranks, p);
    return FL_OK;
}
