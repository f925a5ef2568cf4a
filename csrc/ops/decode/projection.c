#include "ops/decode/projection.h"

/* These are false if a matvec problem cannot express it. */
static bool as_matvec_tail(const fl_sequence *s, const fl_pass *h, fl_matvec_problem *m) {
    const fl_norm *norm = &h->post_norm;
    m->x = h->branch;
    m->tail = (fl_matvec_tail){h->residual, h->y, norm->weight, norm->eps, norm->offset, h->dropout.gain};
    return !norm->kind || fl_is_plain_rms_norm(norm, s->dtype);
}

static bool as_matvec(const fl_sequence *s, const fl_projection_step *p, fl_matvec_problem *m) {
    const fl_group *g = p->group;
    *m = (fl_matvec_problem){
        s->rows, g->width, p->x, p->y, p->addend, .part_count = g->count, .has_pages = p->has_pages};
    if (g->count * sizeof *m->parts > sizeof m->parts) return false;
    if (p->unfinished && !as_matvec_tail(s, p->unfinished, m)) return false;
    if (p->norm) {
        m->gain = p->norm->weight, m->norm_bias = p->norm->bias, m->centered = p->norm->kind == FL_LAYER_NORM;
        m->eps = p->norm->eps, m->gain_offset = p->norm->offset;
        if (!m->gain.data || m->gain.dtype != s->dtype ||
            (m->norm_bias.data && m->norm_bias.dtype != s->dtype))
            return false;
    }
    if (p->f) m->activates = true, m->gated = p->f->gated, m->function = p->f->function;
    const bool halved = m->gated && g->count == 1;
    m->part_count += halved;
    for (int i = 0; i < m->part_count; i++) {
        const int64_t half = g->whole.cols / 2;
        const fl_linear l = halved ? fl_linear_part(g, g->linears[0], i * half, half) : g->linears[i];
        m->parts[i] = (fl_weights){l.cols, l.weight, l.bias, l.stored.packed, l.rank, l.a, l.b, l.scale};
        const bool has_usual_weight = g->is_packed ? l.stored.format == g->linears[0].stored.format
                                                   : l.weight.dtype == s->dtype && !l.rank;
        if (!has_usual_weight || (l.bias.data && l.bias.dtype != s->dtype)) return false;
    }
    if (halved) m->parts[1].b = fl_rows_from(m->parts[1].b, m->parts[0].outputs, 0);
    return !g->transposed && !g->has_dropout;
}

/* A Linear of a staged group as a matvec with no LoRA, if it is packed and the back end takes that. */
static bool as_bare_matvec(const fl_sequence *s, const fl_linear *l, const fl_matmul_problem *gemm,
                           fl_matvec_problem *m) {
    *m = (fl_matvec_problem){s->rows, l->stored.in, gemm->terms[0].a, gemm->c, gemm->addend, .part_count = 1};
    m->parts[0] = (fl_weights){l->cols, .bias = l->bias, l->stored.packed};
    return l->stored.packed.codes && s->call.backend->suits_matvec(&s->call, m);
}

static fl_status multiply_linear(fl_sequence *s, const fl_projection_step *p, const fl_group *g,
                                 fl_linear l) {
    fl_matmul_problem gemm = fl_forward_gemm(s, g, &l, p->x, p->y);
    gemm.addend = p->addend; /* only a lone Linear has one */
    fl_matvec_problem base;
    if (as_bare_matvec(s, &l, &gemm, &base)) {
        FL_TRY(FL_RESERVING_STEP(s, matvec, &base));
        const fl_matmul_problem lora = {gemm.m, gemm.n, {gemm.terms[1]}, gemm.c, .addend = gemm.c};
        return l.rank ? fl_multiply(s, lora) : FL_OK;
    }
    const size_t mark = fl_mark(s);
    if (!l.weight.data || l.weight.dtype != s->dtype) {
        gemm.terms[0].b = fl_push_matrix(s, l.cols, g->width, s->dtype);
        FL_TRY(l.stored.format->expand(s, &l.stored, gemm.terms[0].b));
        FL_TRY(fl_run_copies(s));
    }
    FL_TRY(fl_multiply(s, gemm));
    fl_pop(s, mark);
    return FL_OK;
}

static fl_status multiply(fl_sequence *s, const fl_projection_step *p) {
    fl_group g = *p->group;
    FL_TRY(fl_stage_forward(s, &g, false, s->dtype));
    FL_TRY(fl_run_copies(s));
    FL_TRY(fl_lora_down(s, &g, p->x));
    for (int i = 0; i < g.count; i++) FL_TRY(multiply_linear(s, p, &g, g.linears[i]));
    return FL_OK;
}

fl_status fl_project_step(fl_sequence *s, fl_projection_step p) {
    fl_matvec_problem fused;
    if (as_matvec(s, &p, &fused) && s->call.backend->suits_matvec(&s->call, &fused))
        return FL_RESERVING_STEP(s, matvec, &fused);
    if (p.unfinished) {
        FL_TRY(fl_run_tail(s, p.unfinished, p.unfinished->branch));
        p.unfinished = NULL;
        return fl_project_step(s, p);
    }
    if (p.norm) {
        const fl_rows normed = fl_push_activation(s, p.group->width);
        FL_TRY(fl_normalise(s, p.group->width, *p.norm, p.x, (fl_rows){0}, normed));
        p.norm = NULL, p.x = normed;
        return fl_project_step(s, p);
    }
    if (!p.f) return multiply(s, &p);

    const int64_t cols = p.group->whole.cols;
    fl_activation_problem activation = {s->rows, p.f->gated ? cols / 2 : cols, fl_push_activation(s, cols),
                                        .y = p.y, .function = p.f->function};
    if (p.f->gated) activation.up = fl_rows_from(activation.gate, 0, activation.cols);
    p.f = NULL, p.y = activation.gate;
    FL_TRY(fl_project_step(s, p));
    return FL_STEP(s, activation, &activation);
}

fl_status fl_project_inputs(fl_sequence *s, const fl_pass *h, const fl_nonlinearity *f, fl_rows out) {
    const fl_norm *norm = h->pre_norm.kind ? &h->pre_norm : NULL;
    return fl_project_step(s, (fl_projection_step){norm, &h->inputs, f, .x = h->x, .y = out, h->unfinished,
                                                   .has_pages = h->pages.of});
}

fl_status fl_project_output(fl_sequence *s, const fl_pass *h, fl_rows core) {
    fl_projection_step p = {
        .group = &h->output, .x = core, .addend = h->residual, .y = h->y, .has_pages = h->pages.of};
    if (fl_has_tail(h)) p.addend = (fl_rows){0}, p.y = h->branch;
    return fl_project_step(s, p);
}
