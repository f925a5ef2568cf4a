/* The plan of a mixture of experts, and its GEMMs: one expert after another, on the other kernels. */
#include <inttypes.h>
#include <string.h>

#include "cpu/cpu.h"

fl_status fl_cpu_plan(const fl_call *call, const fl_plan *plan) {
    FL_TRY(fl_reserve(call, 0, NULL, NULL));
    int32_t next[FL_MAX_EXPERTS] = {0}; /* each expert's count, and then its next free row */
    for (int pair = 0; pair < fl_pair_count(plan); pair++) {
        const int64_t expert = fl_index_at(plan->indices, pair);
        if (expert < 0)
            return fl_fail(call->context, FL_ERROR_INDEX,
                           "indices[%d, %d] is %" PRId64 ", but must not be negative", pair / plan->top_k,
                           pair % plan->top_k, expert);
        if (expert < plan->experts) next[expert]++;
    }
    plan->offsets[0] = 0;
    for (int e = 0; e < plan->experts; e++)
        plan->offsets[e + 1] = plan->offsets[e] + next[e], next[e] = plan->offsets[e];
    for (int pair = 0; pair < fl_pair_count(plan); pair++) {
        const int64_t expert = fl_index_at(plan->indices, pair);
        plan->rows[pair] = expert < plan->experts ? next[expert]++ : -1;
        if (expert < plan->experts) plan->pairs[plan->rows[pair]] = pair;
    }
    return FL_OK;
}

static int rows_of(const fl_plan *plan, int expert) {
    return plan->offsets[expert + 1] - plan->offsets[expert];
}

/* A token may name one expert in all its slots. */
static size_t gathered_bytes(const fl_plan *plan, fl_routed x, int64_t cols) {
    return x.by_token ? fl_pair_count(plan) * cols * fl_float_bytes(x.matrix.dtype) : 0;
}

/* An expert's rows of x, where they lie or else in `room`. */
static fl_rows gather(const fl_plan *plan, int expert, fl_routed x, int64_t cols, void *room) {
    const int first = plan->offsets[expert];
    if (!x.by_token) return fl_rows_from(x.matrix, first, 0);
    const fl_rows gathered = {room, cols, x.matrix.dtype};
    for (int i = 0; i < rows_of(plan, expert); i++)
        memcpy(fl_rows_from(gathered, i, 0).data,
               fl_rows_from(x.matrix, fl_source_row(plan, x, first + i), 0).data,
               cols * fl_float_bytes(gathered.dtype));
    return gathered;
}

/* c (+)= one term. `room` has a place for the gathered rows, and one for an expanded weight. */
static fl_status multiply_term(const fl_call *call, const fl_grouped_matmul_problem *p,
                               const fl_grouped_term *t, int expert, fl_rows c, bool accumulates,
                               void *const room[2]) {
    const fl_backend *backend = call->backend;
    const int64_t rows = rows_of(&p->plan, expert), b_rows = t->b_transposed ? p->n : t->k;
    const fl_rows a = gather(&p->plan, expert, t->a, t->k, room[0]), addend = accumulates ? c : (fl_rows){0};
    fl_weights b = {p->n, fl_rows_from(t->b, expert * b_rows, 0), .packed = t->packed};
    b.packed.first_row += expert * b_rows;

    const fl_matvec_problem few = {rows, t->k, a, c, addend, .part_count = 1, .parts = {b}};
    if (t->b_transposed && backend->suits_matvec(call, &few)) return backend->matvec(call, &few);
    if (b.packed.codes) {
        b.weight = (fl_rows){room[1], b.packed.cols, c.dtype};
        FL_TRY(backend->expand(call, &(fl_expand_problem){b_rows, b.packed, b.weight}));
    }
    const fl_term term = {t->k, a, b.weight, .b_transposed = t->b_transposed};
    return backend->matmul(call, &(fl_matmul_problem){rows, p->n, {term}, c, .addend = addend});
}

fl_status fl_cpu_grouped_matmul(const fl_call *call, const fl_grouped_matmul_problem *p) {
    const fl_plan *plan = &p->plan;
    const fl_grouped_term *terms = p->terms;
    const size_t bytes[] = {
        fl_max(gathered_bytes(plan, terms[0].a, terms[0].k), gathered_bytes(plan, terms[1].a, terms[1].k)),
        terms[0].packed.codes ? p->n * terms[0].k * fl_float_bytes(p->c.dtype) : 0};
    void *room[2];
    FL_TRY(fl_reserve(call, 2, bytes, room));
    for (int e = 0; e < plan->experts; e++) {
        if (!rows_of(plan, e)) continue;
        const fl_rows c = fl_rows_from(p->c, plan->offsets[e], 0);
        const fl_rows biases = {fl_rows_from(p->bias, e, 0).data, 0, p->bias.dtype};
        if (biases.data)
            FL_TRY(
                call->backend->rescale(call, &(fl_scale_problem){rows_of(plan, e), p->n, biases, .out = c}));
        for (int i = 0; i < 2 && terms[i].k; i++)
            FL_TRY(multiply_term(call, p, &terms[i], e, c, i > 0 || biases.data, room));
    }
    return FL_OK;
}

fl_status fl_cpu_grouped_outer(const fl_call *call, const fl_grouped_outer_problem *p) {
    const fl_plan *plan = &p->plan;
    const size_t bytes[] = {gathered_bytes(plan, p->a, p->m), gathered_bytes(plan, p->b, p->n)};
    void *room[2];
    FL_TRY(fl_reserve(call, 2, bytes, room));
    for (int e = 0; e < plan->experts; e++) {
        const fl_rows c = fl_rows_from(p->c, e * p->m, 0);
        const fl_term term = {rows_of(plan, e), gather(plan, e, p->a, p->m, room[0]),
                              gather(plan, e, p->b, p->n, room[1]), .a_transposed = true};
        if (term.k) FL_TRY(call->backend->matmul(call, &(fl_matmul_problem){p->m, p->n, {term}, .c = c}));
        for (int64_t row = 0; !term.k && row < p->m; row++)
            memset(fl_rows_from(c, row, 0).data, 0, p->n * fl_float_bytes(c.dtype));
    }
    return FL_OK;
}
