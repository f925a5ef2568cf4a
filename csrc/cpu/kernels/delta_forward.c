/* The gated delta rule's forward pass. delta.h has the formulas. */
#include "cpu/kernels/delta.h"

typedef struct {
    const fl_delta_problem *p;
    vec *memory;
    int64_t vectors; /* for each worker */
} forward_job;

typedef struct {
    chunk chunk;
    matrix states, out;
} forward;

static int64_t cut_forward(forward *f, const fl_delta_problem *p, vec *memory) {
    scratch s = {memory, 0};
    cut_chunk(&f->chunk, p, &s);
    f->states = cut(&s, p->group * state_rows(p), p->value_dim);
    f->out = cut(&s, CHUNK, p->value_dim);
    return s.used;
}

static void run_head(chunk *c, int member, matrix state, matrix out) {
    const fl_delta_problem *p = c->p;
    begin_head(c, member, state);
    find_scores(c);
    set_product(out, c->rows, plain(c->q), p->key_dim, state);
    scale_rows(out, c->kept, out, c->rows);
    add_product(out, c->rows, square(c->scores), c->rows, c->u);
    store_matrix(rows_of(c, p->out, c->head), p->scale, out, c->rows, p->value_dim);
    advance(c, state);
}

static void run_task(const void *data, int64_t task, int worker) {
    const forward_job *job = data;
    const fl_delta_problem *p = job->p;
    forward f;
    chunk *c = &f.chunk;
    cut_forward(&f, p, job->memory + worker * job->vectors);

    fl_span rest = begin_task(c, task);
    load_states(c, f.states, p->initial);
    while (rest.first < rest.end) {
        const fl_span document = fl_first_document(&p->sequences, rest);
        if (fl_restarts_at(&p->sequences, document.batch, document.first)) clear_states(c, f.states);
        for (int first = document.first; first < document.end; first += CHUNK) {
            begin_chunk(c, document, first, true);
            for (int i = 0; i < p->group; i++) run_head(c, i, nth_state(p, f.states, i), f.out);
        }
        rest.first = document.end;
    }
    store_states(c, p->final, f.states);
}

fl_status PER_ISA(delta_forward)(const fl_call *call, const fl_delta_problem *p) {
    const int workers = worker_count(call, p);
    forward sizes;
    const int64_t vectors = cut_forward(&sizes, p, NULL);
    void *memory;
    FL_TRY(fl_reserve(call, 1, (size_t[]){workers * vectors * sizeof(vec)}, &memory));
    fl_parallel_tasks(call, workers, task_count(p), run_task, &(forward_job){p, memory, vectors});
    return FL_OK;
}
