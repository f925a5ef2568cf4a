/* The GEMMs of a decode step: a few rows of x against weights that come from memory once. A thread takes
 * OUTPUTS rows of the weights at a time, and asks for the next ones as it goes. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/packed.h"

#define OUTPUTS 4
#define ROWS (LANES == 16 ? 4 : 2) /* of x, whose sums fit the registers */
#define MAX_ROWS 16
#define STRETCH 256 /* columns of a packed weight that are expanded at a time */

/* One row of y, at up to OUTPUTS columns from `col`. */
FL_INLINE void store_sums(const fl_matvec_problem *p, const fl_weights *part, int64_t output, int64_t col,
                          int count, int64_t row, const vec sums[OUTPUTS], fl_dtype dtype) {
    vec y = {0};
    UNROLLED (j, OUTPUTS) y[j] = sum_of_lanes(sums[j]);
    if (part->bias.data) y += load(row_of(part->bias, 0, dtype), output, count);
    if (p->addend.data) y += load(row_of(p->addend, row, dtype), col, count);
    store(row_of(p->y, row, dtype), col, count, y);
}

/* Rows [row, row + rows) of y, at the OUTPUTS columns from `col`. Past the edges it repeats the last ones. */
FL_INLINE void multiply_block(const fl_matvec_problem *p, const fl_weights *part, int64_t output, int64_t col,
                              int64_t row, int rows, fl_dtype dtype) {
    const int count = (int)fl_max(1, fl_min(OUTPUTS, part->outputs - output));
    const int64_t ahead_bytes = OUTPUTS * part->weight.stride * fl_float_bytes(dtype);
    fl_rows weights[OUTPUTS], x[ROWS];
    UNROLLED (j, OUTPUTS) weights[j] = row_of(part->weight, output + fl_min(j, count - 1), dtype);
    UNROLLED (r, rows) x[r] = row_of(p->x, fl_min(row + r, p->rows - 1), dtype);

    vec sums[ROWS][OUTPUTS] = {0};
    FOR_LANES (i, n, 0, p->width)
        UNROLLED (j, OUTPUTS) {
            if (row == 0) prefetch(weights[j], i, ahead_bytes);
            const vec weight = load(weights[j], i, n);
            UNROLLED (r, rows) sums[r][j] += weight * load(x[r], i, n);
        }

    UNROLLED (r, rows) {
        if (row + r >= p->rows) break;
        store_sums(p, part, output, col, count, row + r, sums[r], dtype);
    }
}

/* The same for every row of y, from packed weights. Each is expanded once, and its rows share it. */
FL_INLINE void multiply_packed_block(const fl_matvec_problem *p, const fl_weights *part, int64_t output,
                                     int64_t col, fl_dtype dtype) {
    const int count = (int)fl_max(1, fl_min(OUTPUTS, part->outputs - output));
    const fl_packed w = part->packed;
    vec sums[MAX_ROWS][OUTPUTS], weights[OUTPUTS][STRETCH / LANES];
    memset(sums, 0, p->rows * sizeof *sums);
    for (int64_t begin = 0; begin < p->width; begin += STRETCH) {
        const int64_t end = fl_min(begin + STRETCH, p->width);
        for (int j = 0; j < OUTPUTS; j++)
            load_stretch(&w, output + fl_min(j, count - 1), begin, end, weights[j], dtype);
        for (int64_t row = 0; row < p->rows; row++) {
            const fl_rows x = row_of(p->x, row, dtype);
            vec own[OUTPUTS];
            UNROLLED (j, OUTPUTS) own[j] = sums[row][j];
            FOR_LANES (i, n, begin, end)
                UNROLLED (j, OUTPUTS) own[j] += weights[j][(uint64_t)(i - begin) / LANES] * load(x, i, n);
            UNROLLED (j, OUTPUTS) sums[row][j] = own[j];
        }
    }
    for (int64_t row = 0; row < p->rows; row++)
        store_sums(p, part, output, col, count, row, sums[row], dtype);
}

/* The range counts blocks of OUTPUTS, through one part after another. */
FL_INLINE void multiply_blocks(const fl_matvec_problem *p, int64_t begin, int64_t end, bool is_packed,
                               fl_dtype dtype) {
    int64_t first_block = 0, first_col = 0;
    for (const fl_weights *part = p->parts; part < p->parts + p->part_count; part++) {
        const int64_t blocks = fl_ceil_div(part->outputs, OUTPUTS);
        for (int64_t i = fl_max(begin - first_block, 0); i < fl_min(end - first_block, blocks); i++) {
            const int64_t output = i * OUTPUTS;
            if (is_packed)
                multiply_packed_block(p, part, output, first_col + output, dtype);
            else if (p->rows == 1)
                multiply_block(p, part, output, first_col + output, 0, 1, dtype);
            else
                for (int64_t row = 0; row < p->rows; row += ROWS)
                    multiply_block(p, part, output, first_col + output, row, ROWS, dtype);
        }
        first_block += blocks, first_col += part->outputs;
    }
}

static void multiply_range(const void *job, int64_t begin, int64_t end) {
    const fl_matvec_problem *p = job;
    if (p->parts[0].packed.codes)
        WITH_DTYPE(p->x.dtype, multiply_blocks, p, begin, end, true);
    else
        WITH_DTYPE(p->x.dtype, multiply_blocks, p, begin, end, false);
}

static void multiply(const fl_call *call, const fl_matvec_problem *p) {
    int64_t blocks = 0;
    for (int i = 0; i < p->part_count; i++) blocks += fl_ceil_div(p->parts[i].outputs, OUTPUTS);
    fl_parallel_ranges(call, blocks, OUTPUTS * p->width, multiply_range, p);
}

/* ---- The steps round it. With no launches to save, they are left to their own kernels. ---- */

static fl_status run_tail(const fl_call *call, const fl_matvec_problem *p) {
    const fl_matvec_tail *tail = &p->tail;
    const fl_norm_forward_problem norm = {p->rows,
                                          p->width,
                                          p->x,
                                          .weight = tail->gain,
                                          .y = tail->sum,
                                          .eps = tail->eps,
                                          .weight_offset = tail->gain_offset};
    if (tail->gain.data) FL_TRY(PER_ISA(norm_forward)(call, &norm));
    const fl_rows branch = tail->gain.data ? tail->sum : p->x;
    return PER_ISA(dropout)(call, &(fl_dropout_problem){p->rows, p->width, branch, tail->residual, tail->sum,
                                                        .dropout.gain = tail->scale});
}

static fl_status normalise(const fl_call *call, const fl_matvec_problem *p, fl_rows x, fl_rows y) {
    const fl_norm_forward_problem norm = {p->rows,
                                          p->width,
                                          x,
                                          .weight = p->gain,
                                          p->norm_bias,
                                          y,
                                          .eps = p->eps,
                                          .weight_offset = p->gain_offset,
                                          .centered = p->centered};
    return PER_ISA(norm_forward)(call, &norm);
}

bool PER_ISA(suits_matvec)(const fl_call *call, const fl_matvec_problem *p) {
    (void)call;
    for (int i = 0; i < p->part_count; i++)
        if (p->parts[i].rank) return false;
    return p->rows <= MAX_ROWS && !(p->activates && p->addend.data);
}

fl_status PER_ISA(matvec)(const fl_call *call, const fl_matvec_problem *p) {
    const fl_dtype dtype = p->x.dtype;
    const int64_t outputs = fl_matvec_outputs(p), cols = (1 + p->gated) * outputs;
    const size_t col_bytes = p->rows * fl_float_bytes(dtype);
    const size_t bytes[] = {p->gain.data ? p->width * col_bytes : 0, p->activates ? cols * col_bytes : 0};
    void *pieces[2];
    FL_TRY(fl_reserve(call, 2, bytes, pieces));
    const fl_rows normed = {pieces[0], p->width, dtype}, gate = {pieces[1], cols, dtype};

    fl_matvec_problem bare = *p;
    if (p->tail.residual.data) {
        FL_TRY(run_tail(call, p));
        bare.x = p->tail.sum;
    }
    if (p->gain.data) {
        FL_TRY(normalise(call, p, bare.x, normed));
        bare.x = normed;
    }
    if (p->activates) bare.y = gate;
    multiply(call, &bare);
    if (!p->activates) return FL_OK;

    fl_activation_problem activation = {p->rows, outputs, gate, .y = p->y, .function = p->function};
    if (p->gated) activation.up = fl_rows_from(gate, 0, outputs);
    return PER_ISA(activation)(call, &activation);
}
