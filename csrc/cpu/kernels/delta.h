/* A chunk of the gated delta rule, in float32: what the forward and the backward pass share.
 *
 * A task is one key head of one sequence, with its group of value heads. A document starts a new chunk, so
 * nothing passes between two, not even a NaN. With the state S entering a chunk, and a_t = exp(g_t):
 *
 *     decay[i][j] = a_(j+1) ... a_i for j <= i        kept[i] = a_0 ... a_i        lasting[j] =
 * decay[last][j] recalled = kept (K S)                           L = the strict lower triangle of beta (K K^T
 * * decay) U = (I + L)^-1 beta (V - recalled)              out = kept (Q S) + (Q K^T * decay) U S' =
 * kept[last] S + K^T (lasting U)
 *
 * A vector before a matrix scales its rows, and * is elementwise. Decays are products, where differences of
 * running sums of g would lose digits. U is found by substitution, which is stable even for equal keys. */
#ifndef FUSEDLM_CPU_DELTA_H
#define FUSEDLM_CPU_DELTA_H

#include "cpu/kernels/gemm.h"
#include "cpu/kernels/rows.h"
#include "ops/delta.h"

/* Tokens. The triangles' work grows with it, and the states that the backward pass holds shrink. */
#define CHUNK 32
/* A smaller decay is zero. Times a small gradient it would be subnormal, which costs some CPUs dearly. */
#define SMALLEST_DECAY 0x1p-58f

/* Rows of whole vectors, with zeros in the lanes past the last column. */
typedef struct {
    vec *data;
    int vectors;
} matrix;

/* The left operand of a GEMM. */
typedef struct {
    const float *floats;
    int64_t row_stride, col_stride;
} operand;

/* Cuts matrices from a worker's scratch memory or, with none, only adds up their sizes. */
typedef struct {
    vec *memory;
    int64_t used;
} scratch;

typedef struct {
    const fl_delta_problem *p;
    int sequence, key_head;
    int batch, first, rows;
    /* Of the key head. */
    matrix q, k, k_transposed, qk, kk;
    float q_factor[CHUNK], k_factor[CHUNK]; /* by which the l2 norm multiplied */
    /* Of the value head at hand. */
    int head;
    fl_gate g[CHUNK], beta[CHUNK];
    float kept[CHUNK], decay[CHUNK][CHUNK];
    float minus_l[CHUNK][CHUNK], scores[CHUNK][CHUNK];
    matrix v, recalled, u, lasting_u;
} chunk;

/* ---- Matrices ---- */

FL_INLINE int vectors_in(int cols) { return (int)fl_ceil_div(cols, LANES); }

FL_INLINE matrix cut(scratch *s, int64_t rows, int cols) {
    const matrix m = {s->memory ? s->memory + s->used : NULL, vectors_in(cols)};
    s->used += rows * m.vectors;
    return m;
}

FL_INLINE vec *row_at(matrix m, int64_t row) { return m.data + row * m.vectors; }
FL_INLINE float *floats_at(matrix m, int row) { return (float *)row_at(m, row); }
FL_INLINE void clear(matrix m, int64_t first, int64_t end) {
    memset(row_at(m, first), 0, (end - first) * m.vectors * sizeof(vec));
}

FL_INLINE operand plain(matrix m) { return (operand){floats_at(m, 0), m.vectors * LANES, 1}; }
FL_INLINE operand square(float (*m)[CHUNK]) { return (operand){(const float *)m, CHUNK, 1}; }
FL_INLINE operand flipped(operand a) { return (operand){a.floats, a.col_stride, a.row_stride}; }

FL_INLINE gemm product(matrix c, int rows, operand a, int depth, matrix b) {
    return (gemm){rows,   depth,  c.vectors,          {a.floats, a.row_stride, a.col_stride},
                  b.data, c.data, .stride = c.vectors};
}

/* c[rows, :] = a[rows, depth] b[depth, :] */
FL_INLINE void set_product(matrix c, int rows, operand a, int depth, matrix b) {
    const gemm p = product(c, rows, a, depth, b);
    PER_ISA(multiply)(&p);
}

FL_INLINE void add_product(matrix c, int rows, operand a, int depth, matrix b) {
    gemm p = product(c, rows, a, depth, b);
    p.accumulate = true;
    PER_ISA(multiply)(&p);
}

/* c = factor c + a b */
FL_INLINE void decay_and_add_product(matrix c, float factor, int rows, operand a, int depth, matrix b) {
    vec keep[FL_MAX_DELTA_DIM / LANES];
    for (int j = 0; j < c.vectors; j++) keep[j] = splat(factor);
    gemm p = product(c, rows, a, depth, b);
    p.accumulate = true, p.keep = keep;
    PER_ISA(multiply)(&p);
}

FL_INLINE void scale_rows(matrix to, const float *factors, matrix from, int rows) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < to.vectors; j++) row_at(to, i)[j] = factors[i] * row_at(from, i)[j];
}

FL_INLINE float dot(const vec *a, const vec *b, int64_t vectors) {
    vec sum = splat(0);
    for (int64_t j = 0; j < vectors; j++) sum += a[j] * b[j];
    return sum_of_lanes(sum);
}

FL_INLINE float row_dot(matrix a, matrix b, int row) {
    return dot(row_at(a, row), row_at(b, row), a.vectors);
}

/* `from` has as many rows as `to` has lanes in one, and the other way round. */
static inline void transpose(matrix to, matrix from) {
    for (int i = 0; i < to.vectors; i++)
        for (int j = 0; j < from.vectors; j++)
            transpose_square(row_at(from, i * LANES) + j, from.vectors, row_at(to, j * LANES) + i,
                             to.vectors);
}

static inline void load_matrix(matrix to, fl_rows from, int rows, int cols) {
    for (int i = 0; i < rows; i++)
        FOR_LANES (j, n, 0, cols) row_at(to, i)[j / LANES] = load(fl_rows_from(from, i, 0), j, n);
}

static inline void store_matrix(fl_rows to, float factor, matrix from, int rows, int cols) {
    for (int i = 0; i < rows; i++)
        FOR_LANES (j, n, 0, cols) store(fl_rows_from(to, i, 0), j, n, factor * row_at(from, i)[j / LANES]);
}

/* x_i += sum over j < i of m[i][j] x_j, for each row in turn. The rows of x are `stride` vectors apart. */
static inline void substitute(operand m, vec *x, int64_t stride, int rows, int vectors) {
    for (int first = 0; first < rows; first += BLOCK_ROWS) {
        const int end = (int)fl_min(first + BLOCK_ROWS, rows);
        const gemm earlier = {end - first, first,
                              vectors,     {m.floats + first * m.row_stride, m.row_stride, m.col_stride},
                              x,           x + first * stride,
                              stride,      .accumulate = true};
        PER_ISA(multiply)(&earlier);
        for (int i = first; i < end; i++)
            for (int j = first; j < i; j++) {
                const float factor = m.floats[i * m.row_stride + j * m.col_stride];
                for (int v = 0; v < vectors; v++) x[i * stride + v] += factor * x[j * stride + v];
            }
    }
}

/* ---- States ---- */

/* A state has whole squares of lanes, so that it can be transposed. */
FL_INLINE int64_t state_rows(const fl_delta_problem *p) { return fl_round_up(p->key_dim, LANES); }

FL_INLINE matrix nth_state(const fl_delta_problem *p, matrix states, int64_t index) {
    return (matrix){row_at(states, index * state_rows(p)), states.vectors};
}

FL_INLINE fl_rows stored_state(const chunk *c, fl_rows all, int member) {
    const int64_t key_heads_before = (int64_t)c->sequence * c->p->key_heads + c->key_head;
    return fl_rows_from(all, (key_heads_before * c->p->group + member) * c->p->key_dim, 0);
}

FL_INLINE void clear_states(const chunk *c, matrix states) {
    clear(states, 0, c->p->group * state_rows(c->p));
}

/* The group's states, from a tensor that may be absent. */
static inline void load_states(const chunk *c, matrix states, fl_rows from) {
    const fl_delta_problem *p = c->p;
    for (int i = 0; i < p->group; i++) {
        const matrix state = nth_state(p, states, i);
        if (from.data) load_matrix(state, stored_state(c, from, i), p->key_dim, p->value_dim);
        clear(state, from.data ? p->key_dim : 0, state_rows(p));
    }
}

static inline void store_states(const chunk *c, fl_rows to, matrix states) {
    const fl_delta_problem *p = c->p;
    for (int i = 0; to.data && i < p->group; i++)
        store_matrix(stored_state(c, to, i), 1, nth_state(p, states, i), p->key_dim, p->value_dim);
}

/* ---- Chunks ---- */

static inline void cut_chunk(chunk *c, const fl_delta_problem *p, scratch *s) {
    c->p = p;
    c->q = cut(s, CHUNK, p->key_dim), c->k = cut(s, CHUNK, p->key_dim);
    c->k_transposed = cut(s, state_rows(p), CHUNK);
    c->qk = cut(s, CHUNK, CHUNK), c->kk = cut(s, CHUNK, CHUNK);
    c->v = cut(s, CHUNK, p->value_dim), c->recalled = cut(s, CHUNK, p->value_dim);
    c->u = cut(s, CHUNK, p->value_dim), c->lasting_u = cut(s, CHUNK, p->value_dim);
}

/* The chunk's rows of one head of a tensor. */
FL_INLINE fl_rows rows_of(const chunk *c, fl_heads x, int head) {
    return fl_rows_from(fl_head_rows(x, c->batch, head), c->first, 0);
}

FL_INLINE float number_at(fl_rows x, int row, int col) { return load(fl_rows_from(x, row, col), 0, 1)[0]; }
FL_INLINE void set_number(fl_rows x, int row, int col, float value) {
    store(fl_rows_from(x, row, col), 0, 1, splat(value));
}

static inline void load_normed(const chunk *c, matrix to, fl_heads from, float *factors) {
    load_matrix(to, rows_of(c, from, c->key_head), c->rows, c->p->key_dim);
    if (!c->p->l2_norm) return;
    for (int i = 0; i < c->rows; i++) factors[i] = 1 / sqrtf(row_dot(to, to, i) + FL_L2_EPS);
    scale_rows(to, factors, to, c->rows);
}

/* Moves to the chunk that starts at token `first` of a document. The state alone needs no queries. */
static inline void begin_chunk(chunk *c, fl_span document, int first, bool with_queries) {
    const fl_delta_problem *p = c->p;
    c->batch = document.batch, c->first = first, c->rows = (int)fl_min(CHUNK, document.end - first);
    c->k_transposed.vectors = c->qk.vectors = c->kk.vectors = vectors_in(c->rows);

    load_normed(c, c->k, p->k, c->k_factor);
    clear(c->k, c->rows, fl_round_up(c->rows, LANES));
    transpose(c->k_transposed, c->k);
    set_product(c->kk, c->rows, plain(c->k), p->key_dim, c->k_transposed);
    if (!with_queries) return;
    load_normed(c, c->q, p->q, c->q_factor);
    set_product(c->qk, c->rows, plain(c->q), p->key_dim, c->k_transposed);
}

FL_INLINE float floored(float decay) { return decay < SMALLEST_DECAY ? 0 : decay; }

static inline void find_decays(chunk *c) {
    const fl_delta_problem *p = c->p;
    const fl_rows g = rows_of(c, p->g, c->head), beta = rows_of(c, p->beta, c->head);
    const float rate = p->a_log.data ? expf(number_at(p->a_log, 0, c->head)) : 0;
    const float bias = p->dt_bias.data ? number_at(p->dt_bias, 0, c->head) : 0;
    for (int i = 0; i < c->rows; i++) {
        const float given = number_at(g, i, 0);
        c->g[i] = p->a_log.data ? fl_decay_gate(given + bias, rate) : (fl_gate){given, 1};
        c->beta[i] = fl_beta_gate(number_at(beta, i, 0), p->beta_limit);
        const float a = floored(expf(c->g[i].value));
        c->kept[i] = i ? floored(a * c->kept[i - 1]) : a;
        for (int j = 0; j < i; j++) c->decay[i][j] = floored(a * c->decay[i - 1][j]);
        c->decay[i][i] = 1;
    }
}

FL_INLINE const float *lasting(const chunk *c) { return c->decay[c->rows - 1]; }
FL_INLINE float kept_to_the_end(const chunk *c) { return c->kept[c->rows - 1]; }

/* Moves to one of the group's value heads, and finds the values U that the chunk writes to its state. */
static inline void begin_head(chunk *c, int member, matrix state) {
    const fl_delta_problem *p = c->p;
    const int rows = c->rows;
    c->head = c->key_head * p->group + member;
    find_decays(c);
    load_matrix(c->v, rows_of(c, p->v, c->head), rows, p->value_dim);
    set_product(c->recalled, rows, plain(c->k), p->key_dim, state);
    scale_rows(c->recalled, c->kept, c->recalled, rows);
    for (int i = 0; i < rows; i++) {
        const float beta = c->beta[i].value, *kk = floats_at(c->kk, i);
        for (int j = 0; j < i; j++) c->minus_l[i][j] = -beta * kk[j] * c->decay[i][j];
        for (int j = 0; j < c->u.vectors; j++)
            row_at(c->u, i)[j] = beta * (row_at(c->v, i)[j] - row_at(c->recalled, i)[j]);
    }
    substitute(square(c->minus_l), c->u.data, c->u.vectors, rows, c->u.vectors);
    scale_rows(c->lasting_u, lasting(c), c->u, rows);
}

static inline void find_scores(chunk *c) {
    for (int i = 0; i < c->rows; i++) {
        memset(c->scores[i], 0, sizeof c->scores[i]);
        for (int j = 0; j <= i; j++) c->scores[i][j] = floats_at(c->qk, i)[j] * c->decay[i][j];
    }
}

FL_INLINE void advance(const chunk *c, matrix state) {
    decay_and_add_product(state, kept_to_the_end(c), c->p->key_dim, flipped(plain(c->k)), c->rows,
                          c->lasting_u);
}

/* ---- Tasks ---- */

FL_INLINE int64_t task_count(const fl_delta_problem *p) { return (int64_t)p->sequences.count * p->key_heads; }

/* A token's three products with a state take about as long as streaming an eighth of it. */
FL_INLINE int worker_count(const fl_call *call, const fl_delta_problem *p) {
    const fl_sequences *s = &p->sequences;
    const double passes = (double)s->batch * s->seq / 8 + s->count;
    return fl_worker_count(call, task_count(p), passes * p->key_heads * p->group * p->key_dim * p->value_dim);
}

/* Returns the task's tokens. */
FL_INLINE fl_span begin_task(chunk *c, int64_t task) {
    c->sequence = (int)(task / c->p->key_heads), c->key_head = (int)(task % c->p->key_heads);
    return fl_sequence_span(&c->p->sequences, c->sequence);
}

#endif
