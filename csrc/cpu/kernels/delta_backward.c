/* The gated delta rule's backward pass. A document's states are run forward again and held, and its chunks
 * are then taken in reverse. With the names of delta.h, P = Q K^T * decay, and dS' the gradient of S':
 *
 *     Z = (I + L)^-T (P^T dO + lasting (K dS'))       dV = beta Z
 *     N = dO U^T * decay                              M = -beta (Z U^T * decay), below the diagonal
 *     dQ = kept dO S^T + N K                          dK = N^T Q + (M + M^T) K + lasting U dS'^T - kept dV
 * S^T dS = kept[last] dS' + Q^T (kept dO) - K^T (kept dV)
 *
 * dg_t is the sum over the decays that have a_t as a factor, of each times its gradient. The usual running
 * sum of differences cancels, and leaves only noise where g is far below zero. */
#include "cpu/kernels/delta.h"

/* A value head's share of the gates' parameters' gradients, from one sequence. */
typedef struct {
    double da_log, ddt_bias;
} gate_sums;

typedef struct {
    const fl_delta_problem *p;
    int64_t chunks; /* in the longest sequence */
    vec *memory;
    int64_t vectors; /* for each worker */
    gate_sums *sums; /* [sequences, value heads] */
} backward_job;

typedef struct {
    chunk chunk;
    matrix states, dstates; /* each chunk's group of them, and one group */
    matrix dout, z, dq, dk, dq_of_state, u_transposed, state_transposed, dscores, dl;
    float n[CHUNK][CHUNK], m[CHUNK][CHUNK];
    float dg[CHUNK], dbeta[CHUNK];
    gate_sums *sums; /* the sequence's */
} backward;

static int64_t cut_backward(backward *b, const backward_job *job, vec *memory) {
    const fl_delta_problem *p = job->p;
    const int64_t value_rows = fl_round_up(p->value_dim, LANES);
    scratch s = {memory, 0};
    cut_chunk(&b->chunk, p, &s);
    b->dout = cut(&s, CHUNK, p->value_dim), b->z = cut(&s, CHUNK, p->value_dim);
    b->dq = cut(&s, CHUNK, p->key_dim), b->dk = cut(&s, CHUNK, p->key_dim);
    b->dq_of_state = cut(&s, CHUNK, p->key_dim);
    b->u_transposed = cut(&s, value_rows, CHUNK), b->state_transposed = cut(&s, value_rows, p->key_dim);
    b->dscores = cut(&s, CHUNK, CHUNK), b->dl = cut(&s, CHUNK, CHUNK);
    b->dstates = cut(&s, p->group * state_rows(p), p->value_dim);
    b->states = cut(&s, job->chunks * p->group * state_rows(p), p->value_dim);
    return s.used;
}

/* ---- One value head of a chunk ---- */

/* Adds a decay's term to the dg of the tokens [first, end) that are its factors. */
FL_INLINE void add_to_dg(backward *b, int first, int end, float term) {
    for (int t = first; t < end; t++) b->dg[t] += term;
}

/* Finds Z, and what the gates get through S'. */
static void through_written_values(backward *b, matrix state, matrix dstate) {
    chunk *c = &b->chunk;
    const int rows = c->rows, last = rows - 1, key_dim = c->p->key_dim;
    float carried = 0;
    for (int i = 0; i < key_dim; i++) carried += row_dot(state, dstate, i);
    for (int t = 0; t < rows; t++) b->dg[t] = kept_to_the_end(c) * carried;

    set_product(b->z, rows, plain(c->k), key_dim, dstate);
    scale_rows(b->z, lasting(c), b->z, rows);
    for (int j = 0; j < last; j++) add_to_dg(b, j + 1, rows, row_dot(c->u, b->z, j));
    add_product(b->z, rows, flipped(square(c->scores)), rows, b->dout);
    /* The transposed system is a lower triangle too, when it is read from its far corner. */
    const operand reversed = {(const float *)c->minus_l + last * (CHUNK + 1), -1, -CHUNK};
    substitute(reversed, row_at(b->z, last), -b->z.vectors, rows, b->z.vectors);
}

/* What q, k and the gates get through P and L. */
static void through_triangles(backward *b) {
    chunk *c = &b->chunk;
    const int rows = c->rows;
    b->u_transposed.vectors = b->dscores.vectors = b->dl.vectors = vectors_in(rows);
    clear(c->u, rows, fl_round_up(rows, LANES));
    transpose(b->u_transposed, c->u);
    set_product(b->dscores, rows, plain(b->dout), c->p->value_dim, b->u_transposed);
    set_product(b->dl, rows, plain(b->z), c->p->value_dim, b->u_transposed);

    for (int i = 0; i < rows; i++) {
        const float *dscores = floats_at(b->dscores, i), *minus_dl = floats_at(b->dl, i);
        const float *qk = floats_at(c->qk, i), *kk = floats_at(c->kk, i);
        float dbeta = 0, spanning = 0;
        memset(b->n[i], 0, sizeof b->n[i]);
        for (int j = 0; j < i; j++) {
            const float dl = -minus_dl[j] * c->decay[i][j];
            b->n[i][j] = dscores[j] * c->decay[i][j];
            b->m[i][j] = b->m[j][i] = c->beta[i].value * dl;
            dbeta += dl * kk[j];
            spanning += b->n[i][j] * qk[j] + b->m[i][j] * kk[j];
            b->dg[j + 1] += spanning;
        }
        b->n[i][i] = dscores[i], b->m[i][i] = 0, b->dbeta[i] = dbeta;
    }
    add_product(b->dq, rows, square(b->n), rows, c->k);
    add_product(b->dk, rows, flipped(square(b->n)), rows, c->q);
    add_product(b->dk, rows, square(b->m), rows, c->k);
}

/* Writes dV, adds what q, k and the gates get through the states, and turns dS' into dS. */
static void through_states(backward *b, matrix state, matrix dstate) {
    chunk *c = &b->chunk;
    const fl_delta_problem *p = c->p;
    const int rows = c->rows;
    const matrix dv = b->z, residual = c->v;
    float beta[CHUNK], minus_kept[CHUNK];
    for (int i = 0; i < rows; i++) {
        for (int j = 0; j < dv.vectors; j++) row_at(residual, i)[j] -= row_at(c->recalled, i)[j];
        b->dbeta[i] += row_dot(b->z, residual, i);
        beta[i] = c->beta[i].value, minus_kept[i] = -c->kept[i];
    }
    scale_rows(dv, beta, b->z, rows);
    store_matrix(rows_of(c, p->dv, c->head), 1, dv, rows, p->value_dim);

    transpose(b->state_transposed, dstate);
    add_product(b->dk, rows, plain(c->lasting_u), p->value_dim, b->state_transposed);

    transpose(b->state_transposed, state);
    scale_rows(b->dout, c->kept, b->dout, rows);
    set_product(b->dq_of_state, rows, plain(b->dout), p->value_dim, b->state_transposed);
    for (int i = 0; i < rows; i++) {
        add_to_dg(b, 0, i + 1, row_dot(c->q, b->dq_of_state, i) - row_dot(dv, c->recalled, i));
        for (int j = 0; j < b->dq.vectors; j++) row_at(b->dq, i)[j] += row_at(b->dq_of_state, i)[j];
    }
    scale_rows(dv, minus_kept, dv, rows);
    add_product(b->dk, rows, plain(dv), p->value_dim, b->state_transposed);

    decay_and_add_product(dstate, kept_to_the_end(c), p->key_dim, flipped(plain(c->q)), rows, b->dout);
    add_product(dstate, p->key_dim, flipped(plain(c->k)), rows, dv);
}

static void store_gates(const backward *b) {
    const chunk *c = &b->chunk;
    const fl_rows dg = rows_of(c, c->p->dg, c->head), dbeta = rows_of(c, c->p->dbeta, c->head);
    for (int i = 0; i < c->rows; i++) {
        set_number(dg, i, 0, b->dg[i] * c->g[i].slope);
        set_number(dbeta, i, 0, b->dbeta[i] * c->beta[i].slope);
        b->sums[c->head].da_log += b->dg[i] * c->g[i].value;
        b->sums[c->head].ddt_bias += b->dg[i] * c->g[i].slope;
    }
}

static void reverse_head(backward *b, int member, matrix state, matrix dstate) {
    chunk *c = &b->chunk;
    begin_head(c, member, state);
    find_scores(c);
    load_matrix(b->dout, rows_of(c, c->p->dout, c->head), c->rows, c->p->value_dim);
    for (int j = 0; j < c->rows * b->dout.vectors; j++) b->dout.data[j] *= c->p->scale;
    through_written_values(b, state, dstate);
    through_triangles(b);
    through_states(b, state, dstate);
    store_gates(b);
}

/* ---- Documents ---- */

/* Takes the gradient of y = factor x back through the l2 norm, if there is one. */
static void store_through_norm(const chunk *c, fl_heads to, matrix dy, matrix y, const float *factors) {
    for (int i = 0; c->p->l2_norm && i < c->rows; i++) {
        const float along = row_dot(y, dy, i);
        for (int j = 0; j < dy.vectors; j++)
            row_at(dy, i)[j] = factors[i] * (row_at(dy, i)[j] - along * row_at(y, i)[j]);
    }
    store_matrix(rows_of(c, to, c->key_head), 1, dy, c->rows, c->p->key_dim);
}

/* Given the first chunk's states, and in `dstates` the gradient of the last one's results. */
static void reverse_document(backward *b, fl_span document) {
    chunk *c = &b->chunk;
    const fl_delta_problem *p = c->p;
    const int last = (document.end - document.first - 1) / CHUNK;
    const int64_t group = p->group;
    for (int index = 0; index < last; index++) {
        begin_chunk(c, document, document.first + index * CHUNK, false);
        for (int i = 0; i < group; i++) {
            const matrix state = nth_state(p, b->states, index * group + i);
            const matrix next = nth_state(p, state, group);
            begin_head(c, i, state);
            memcpy(next.data, state.data, state_rows(p) * state.vectors * sizeof(vec));
            advance(c, next);
        }
    }
    for (int index = last; index >= 0; index--) {
        begin_chunk(c, document, document.first + index * CHUNK, true);
        clear(b->dq, 0, c->rows), clear(b->dk, 0, c->rows);
        for (int i = 0; i < group; i++)
            reverse_head(b, i, nth_state(p, b->states, index * group + i), nth_state(p, b->dstates, i));
        store_through_norm(c, p->dq, b->dq, c->q, c->q_factor);
        store_through_norm(c, p->dk, b->dk, c->k, c->k_factor);
    }
}

static void run_task(const void *data, int64_t task, int worker) {
    const backward_job *job = data;
    const fl_delta_problem *p = job->p;
    const fl_rows zeros = {0};
    backward b;
    chunk *c = &b.chunk;
    cut_backward(&b, job, job->memory + worker * job->vectors);
    const fl_span span = begin_task(c, task);
    b.sums = job->sums + (int64_t)c->sequence * p->key_heads * p->group;

    /* Only the first document reaches the initial state, and only the last the final one. */
    const bool is_empty = span.first == span.end;
    if (is_empty || fl_restarts_at(&p->sequences, span.batch, span.first)) {
        load_states(c, b.dstates, is_empty ? p->dfinal : zeros);
        store_states(c, p->dinitial, b.dstates);
    }
    for (fl_span rest = span; rest.first < rest.end;) {
        const fl_span document = fl_first_document(&p->sequences, rest);
        const bool continues = !fl_restarts_at(&p->sequences, document.batch, document.first);
        load_states(c, b.states, continues ? p->initial : zeros);
        load_states(c, b.dstates, document.end == span.end ? p->dfinal : zeros);
        reverse_document(&b, document);
        if (continues) store_states(c, p->dinitial, b.dstates);
        rest.first = document.end;
    }
}

/* Not the longest document: a half's workspace may not depend on what `restarts` holds. */
static int longest_sequence(const fl_sequences *s) {
    int64_t longest = 0;
    for (int i = 0; i < s->count; i++) {
        const fl_span span = fl_sequence_span(s, i);
        longest = fl_max(longest, span.end - span.first);
    }
    return (int)longest;
}

fl_status PER_ISA(delta_backward)(const fl_call *call, const fl_delta_problem *p) {
    const int workers = worker_count(call, p), sequences = p->sequences.count;
    const int64_t heads = (int64_t)p->key_heads * p->group;
    backward_job job = {p, .chunks = fl_ceil_div(longest_sequence(&p->sequences), CHUNK)};
    backward sizes;
    job.vectors = cut_backward(&sizes, &job, NULL);
    const size_t bytes[] = {workers * job.vectors * sizeof(vec), sequences * heads * sizeof(gate_sums)};
    void *pieces[2];
    FL_TRY(fl_reserve(call, 2, bytes, pieces));
    job.memory = pieces[0], job.sums = pieces[1];
    for (int64_t i = 0; i < sequences * heads; i++) job.sums[i] = (gate_sums){0};
    fl_parallel_tasks(call, workers, task_count(p), run_task, &job);

    for (int head = 0; p->a_log.data && head < heads; head++) {
        gate_sums total = {0};
        for (int i = 0; i < sequences; i++) {
            total.da_log += job.sums[i * heads + head].da_log;
            total.ddt_bias += job.sums[i * heads + head].ddt_bias;
        }
        if (p->da_log.data) set_number(p->da_log, 0, head, (float)total.da_log);
        if (p->ddt_bias.data) set_number(p->ddt_bias, 0, head, (float)total.ddt_bias);
    }
    return FL_OK;
}
