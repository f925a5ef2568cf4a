/* The int8 GEMM. A lane holds four levels of one row of a, as a "word", and b's words are broadcast, so
 * the weights are read as they are stored. A task transposes a panel of a's rows into L2, then takes b in
 * strips of LANES rows, and transposes each square of sums back to scale, activate and store it.
 *
 * x86 multiplies unsigned bytes by signed ones, so a is raised by 128, and 128 sum(b) is taken off the
 * result. Without VNNI the products first add in pairs, in 16 bits, which two weights could overflow if their
 * sum passes 128 in magnitude. The second of such a pair is set aside as a "remainder" and multiplied alone.
 * That is 3 pairs in 1000 for normally distributed weights, and the result is exact for any. */
#include "cpu/cpu.h"
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/levels.h"

/* The sums that stay in registers: 24 of AVX-512's 32, and 8 of the others' 16. */
#define BLOCK_WEIGHTS (LANES == 16 ? 8 : 4)
#define BLOCK_VECTORS (LANES == 16 ? 3 : 2)
#define TILE_ROWS (BLOCK_VECTORS * LANES)
#define PANEL_BYTES (320 << 10)

typedef struct {
    fl_int8_matmul_problem p;
    int64_t words, padded_words; /* in a row; and rounded up to whole vectors */
    int64_t panel_rows, shares, share_cols;
    char *scratch;
    size_t panel_bytes, worker_bytes;
} plan;

typedef struct {
    uint32_t weights;
    uint16_t row, word;
} remainder_word;

/* LANES rows of b, ready to multiply. */
typedef struct {
    int64_t col;
    int cols;
    uint32_t *words; /* [LANES, padded_words] */
    remainder_word *remainders;
    int64_t remainder_count;
    uvec excess; /* what raising a adds to each column's sum */
    vec scale, bias;
} strip;

/* Words [i, i + n) of a row, then zeros. */
FL_INLINE uvec load_words(fl_levels x, int64_t row, int64_t i, int n) {
    return (uvec)load((fl_rows){x.data + row * x.stride, 0, FL_FLOAT32}, i, n);
}

/* A panel is [tiles, padded_words, BLOCK_VECTORS]. Spare lanes repeat the last row. */
static void pack_panel(const plan *job, int64_t first, int64_t rows, uvec *panel) {
    for (int64_t v = 0; v * LANES < rows; v++) {
        uvec *to = panel + v / BLOCK_VECTORS * job->padded_words * BLOCK_VECTORS + v % BLOCK_VECTORS;
        FOR_LANES (i, n, 0, job->words) {
            vec square[LANES];
            for (int r = 0; r < LANES; r++)
                square[r] =
                    (vec)(load_words(job->p.a, first + fl_min(v * LANES + r, rows - 1), i, n) ^ 0x80808080);
            transpose_square(square, 1, (vec *)to + i * BLOCK_VECTORS, BLOCK_VECTORS);
        }
    }
}

/* Returns the weights that can be multiplied in pairs, and lists the others. */
FL_INLINE uvec set_aside(strip *s, uvec weights, int row, int64_t word) {
    const pair_vec sums = pair_products((uvec){0} + 0x01010101, weights);
    const uvec aside = weights & (uvec)((sums > 128) | (sums < -128)) & 0xff00ff00;
    for (unsigned lanes = nonzero_lanes(aside); lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        s->remainders[s->remainder_count++] = (remainder_word){aside[lane], row, word + lane};
    }
    return weights ^ aside;
}

FL_INLINE void prepare_strip(const plan *job, strip *s, bool vnni) {
    const fl_int8_matmul_problem *p = &job->p;
    s->remainder_count = 0;
    for (int row = 0; row < LANES; row++) {
        const int64_t source = s->col + fl_min(row, s->cols - 1);
        uvec *copy = (uvec *)(s->words + row * job->padded_words), sums = {0};
        FOR_LANES (i, n, 0, job->words) {
            prefetch((fl_rows){p->b.data + source * p->b.stride, 0, FL_FLOAT32}, i, LANES * p->b.stride);
            const uvec weights = load_words(p->b, source, i, n);
            sums = add_products(sums, (uvec){0} + 0x01010101, weights, vnni);
            copy[i / LANES] = vnni ? weights : set_aside(s, weights, row, i);
        }
        uint32_t total = 0;
        UNROLLED (lane, LANES) total += sums[lane];
        s->excess[row] = 128 * total;
    }
    s->scale = load((fl_rows){(void *)p->b_steps, 0, FL_FLOAT32}, s->col, s->cols) * p->a.step;
    s->bias = p->bias.data ? load(p->bias, s->col, s->cols) : splat(0);
}

/* `vectors` is a constant, which lets the sums live in registers. */
FL_INLINE void multiply_block(const plan *job, const uvec *a, const uint32_t *b, uvec out[][BLOCK_VECTORS],
                              int vectors, bool vnni) {
    const int64_t stride = job->padded_words;
    uvec sums[BLOCK_WEIGHTS][BLOCK_VECTORS];
    UNROLLED (i, BLOCK_WEIGHTS)
        UNROLLED (j, vectors) sums[i][j] = (uvec){0};
    for (int64_t k = job->words; k > 0; k--, a += BLOCK_VECTORS, b++) {
        UNROLLED (i, BLOCK_WEIGHTS) {
            const uvec weights = (uvec){0} + b[i * stride];
            UNROLLED (j, vectors) sums[i][j] = add_products(sums[i][j], a[j], weights, vnni);
        }
    }
    UNROLLED (i, BLOCK_WEIGHTS)
        UNROLLED (j, vectors) out[i][j] = sums[i][j];
}

/* `sums` has a vector for each of the strip's columns, BLOCK_VECTORS apart. */
static void finish_square(const fl_int8_matmul_problem *p, const strip *s, const uvec *sums, int64_t row,
                          int64_t rows) {
    vec square[LANES];
    transpose_square((const vec *)sums, BLOCK_VECTORS, square, 1);
    const float per_step = p->c_levels.data ? 1 / p->c_levels.step : 0;
    for (int r = 0; r < rows; r++) {
        vec x = __builtin_convertvector((ivec)((uvec)square[r] - s->excess), vec) * s->scale + s->bias;
        if (p->activated) x *= weight_of(x, p->function).value;
        if (p->c_levels.data)
            store_levels(p->c_levels, row + r, s->col, x * per_step);
        else
            store(fl_rows_from(p->c, row + r, 0), s->col, s->cols, p->a.has_nan[row + r] ? splat(NAN) : x);
    }
}

FL_INLINE void multiply_tile(const plan *job, const strip *s, const uvec *tile, int64_t row, int64_t rows,
                             bool vnni) {
    const int vectors = (int)fl_ceil_div(rows, LANES);
    uvec sums[LANES][BLOCK_VECTORS];
    for (int i = 0; i < LANES; i += BLOCK_WEIGHTS) {
        const uint32_t *weights = s->words + i * job->padded_words;
        UNROLLED (count, BLOCK_VECTORS)
            if (vectors == count + 1) multiply_block(job, tile, weights, sums + i, count + 1, vnni);
    }
    for (int64_t i = 0; i < s->remainder_count; i++) {
        const remainder_word r = s->remainders[i];
        for (int j = 0; j < vectors; j++)
            sums[r.row][j] =
                add_products(sums[r.row][j], tile[r.word * BLOCK_VECTORS + j], (uvec){0} + r.weights, false);
    }
    for (int j = 0; j < vectors; j++)
        finish_square(&job->p, s, &sums[0][j], row + j * LANES, fl_min(LANES, rows - j * LANES));
}

FL_INLINE void multiply_panel(const plan *job, int64_t task, int worker, bool vnni) {
    const int64_t first = task / job->shares * job->panel_rows,
                  rows = fl_min(job->panel_rows, job->p.m - first);
    const int64_t begin = task % job->shares * job->share_cols,
                  end = fl_min(job->p.n, begin + job->share_cols);
    char *const scratch = job->scratch + worker * job->worker_bytes;
    uvec *const panel = (uvec *)scratch;
    strip s = {.words = (uint32_t *)(scratch + job->panel_bytes)};
    s.remainders = (remainder_word *)(s.words + LANES * job->padded_words);

    pack_panel(job, first, rows, panel);
    for (s.col = begin; s.col < end; s.col += LANES) {
        s.cols = (int)fl_min(LANES, end - s.col);
        prepare_strip(job, &s, vnni);
        for (int64_t row = 0; row < rows; row += TILE_ROWS)
            multiply_tile(job, &s, panel + row / LANES * job->padded_words, first + row,
                          fl_min(TILE_ROWS, rows - row), vnni);
    }
}

static void run_task(const void *job, int64_t task, int worker) {
#ifdef VPDPBUSD
    if (fl_cpu_has_vnni(32 * LANES)) {
        multiply_panel(job, task, worker, true);
        return;
    }
#endif
    multiply_panel(job, task, worker, false);
}

static fl_status multiply(const fl_call *call, const fl_int8_matmul_problem *p) {
    plan job = {*p, .words = p->k / 4, .padded_words = fl_round_up(p->k / 4, LANES)};
    const int64_t tiles = fl_ceil_div(p->m, TILE_ROWS), tile_bytes = job.padded_words * 4 * TILE_ROWS;
    const int64_t panel_tiles = fl_ceil_div(tiles, fl_ceil_div(tiles, fl_max(1, PANEL_BYTES / tile_bytes)));
    const int64_t panels = fl_ceil_div(tiles, panel_tiles), lines = fl_ceil_div(p->n, 64);
    const int workers = fl_worker_count(call, panels * lines, (double)p->m * p->n * p->k / 64);

    /* Panels are shared out by columns until each worker has a few tasks to balance its load with. */
    job.share_cols = 64 * fl_ceil_div(lines, workers > 1 ? fl_ceil_div(4 * workers, panels) : 1);
    job.shares = fl_ceil_div(p->n, job.share_cols);
    job.panel_rows = panel_tiles * TILE_ROWS;
    job.panel_bytes = panel_tiles * tile_bytes;
    job.worker_bytes =
        job.panel_bytes + LANES * job.padded_words * (sizeof(uint32_t) + sizeof(remainder_word));

    void *scratch;
    FL_TRY(fl_reserve(call, 1, (size_t[]){workers * job.worker_bytes}, &scratch));
    job.scratch = scratch;
    fl_parallel_tasks(call, workers, panels * job.shares, run_task, &job);
    return FL_OK;
}

fl_status PER_ISA(int8_matmul)(const fl_call *call, const fl_int8_matmul_problem *gemms, int count) {
    for (int i = 0; i < count; i++) FL_TRY(multiply(call, gemms + i));
    return FL_OK;
}
