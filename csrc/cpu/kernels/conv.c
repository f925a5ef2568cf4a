/* The causal convolution, in float32 and rounded once. A task takes a block of channels down the tokens.
 *
 * The last `taps` inputs sit in a ring of slots. The backward pass walks the same way, and keeps a gradient
 * beside each input, which is complete when the input leaves the ring. */
#include <limits.h>

#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"
#include "ops/delta.h"

#define BLOCK 256         /* channels: all that a task holds of them is 23 KiB, which fits L1 */
#define TOKENS_AHEAD 4    /* rows lie pages apart, which the hardware does not prefetch across */
#define TOKENS_PER_SUM 64 /* the weights' gradients are summed in two levels */
#define NOWHERE INT_MIN

typedef vec channels[BLOCK / LANES];

typedef struct {
    const fl_conv_problem *p;
    int first, width; /* of the block */
    int oldest;       /* slot */
    /* Each slot's input: a token, or -taps to -1 for the initial state's, or NOWHERE for a zero. */
    int source[FL_MAX_TAPS];
    channels weight[FL_MAX_TAPS], bias, x[FL_MAX_TAPS];
    channels dx[FL_MAX_TAPS], dinitial[FL_MAX_TAPS];
    channels recent[FL_MAX_TAPS + 1], total[FL_MAX_TAPS + 1]; /* dweight, then dbias */
} ring;

static fl_rows floats(void *data) { return (fl_rows){data, 0, FL_FLOAT32}; }

static void convert(fl_rows from, fl_rows to, int count) {
    FOR_LANES (i, n, 0, count) store(to, i, n, load(from, i, n));
}

/* Reads the block's part of a row of [channels, taps], with tap j going to slot (first_slot + j) % taps. */
static void read_taps(const ring *r, fl_rows from, int64_t row, int first_slot, channels *slots) {
    const int taps = r->p->taps;
    memset(slots, 0, taps * sizeof *slots);
    if (!from.data) return;
    float flat[BLOCK * FL_MAX_TAPS];
    convert(fl_rows_from(from, row, (int64_t)r->first * taps), floats(flat), r->width * taps);
    for (int j = 0; j < taps; j++) {
        float *slot = (float *)slots[(first_slot + j) % taps];
        for (int c = 0; c < r->width; c++) slot[c] = flat[c * taps + j];
    }
}

static void write_taps(const ring *r, fl_rows to, int64_t row, int first_slot, channels *slots) {
    const int taps = r->p->taps;
    if (!to.data) return;
    float flat[BLOCK * FL_MAX_TAPS];
    for (int j = 0; j < taps; j++) {
        const float *slot = (const float *)slots[(first_slot + j) % taps];
        for (int c = 0; c < r->width; c++) flat[c * taps + j] = slot[c];
    }
    convert(floats(flat), fl_rows_from(to, row, (int64_t)r->first * taps), r->width * taps);
}

static fl_rows token_of(const ring *r, fl_heads x, int batch, int token) {
    return fl_rows_from(fl_head_rows(x, batch, 0), token, r->first);
}

static void begin_block(ring *r, const fl_conv_problem *p, int64_t block) {
    r->p = p, r->first = (int)(block * BLOCK), r->width = (int)fl_min(BLOCK, p->channels - r->first);
    read_taps(r, p->weight, 0, 0, r->weight);
    memset(r->bias, 0, sizeof r->bias);
    if (p->bias.data) convert(fl_rows_from(p->bias, 0, r->first), floats(r->bias), r->width);
}

/* Empties a slot. In the backward pass, its gradient goes to where its input came from. */
static void retire(ring *r, int batch, int slot) {
    const fl_conv_problem *p = r->p;
    const int source = r->source[slot];
    r->source[slot] = NOWHERE;
    if (!p->backward) return;
    if (source >= 0)
        convert(floats(r->dx[slot]), token_of(r, p->dx, batch, source), r->width);
    else if (source != NOWHERE)
        memcpy(r->dinitial[source + p->taps], r->dx[slot], sizeof(channels));
    memset(r->dx[slot], 0, sizeof(channels));
}

/* Takes in one token, and writes its output or adds its share to the gradients. */
FL_INLINE void step(ring *r, int batch, int token, bool backward, fl_dtype dtype) {
    const fl_conv_problem *p = r->p;
    const int taps = p->taps, newest = r->oldest;
    const fl_heads other = backward ? p->dy : p->y;
    const fl_rows x = row_of(token_of(r, p->x, batch, token), 0, dtype);
    const fl_rows y = row_of(token_of(r, other, batch, token), 0, dtype);
    const int64_t x_ahead = TOKENS_AHEAD * x.stride * fl_float_bytes(dtype);
    const int64_t y_ahead = TOKENS_AHEAD * y.stride * fl_float_bytes(dtype);

    r->source[newest] = token, r->oldest = (newest + 1) % taps;
    int slot[FL_MAX_TAPS] = {0};
    for (int j = 0; j < taps; j++) slot[j] = (r->oldest + j) % taps;

    FOR_LANES (i, n, 0, r->width) {
        const int64_t v = i / LANES;
        prefetch(x, i, x_ahead), prefetch(y, i, y_ahead);
        r->x[newest][v] = load(x, i, n);
        vec sum = r->bias[v];
        UNROLLED (j, FL_MAX_TAPS)
            if (j < taps) sum += r->weight[j][v] * r->x[slot[j]][v];
        const curve gate = p->activates ? logistic(sum) : (curve){splat(1), splat(0)};
        if (!backward) {
            store(y, i, n, sum * gate.value);
            continue;
        }
        const vec dsum = load(y, i, n) * (p->activates ? gate.value + sum * gate.slope : splat(1));
        UNROLLED (j, FL_MAX_TAPS) {
            if (j >= taps) continue;
            r->recent[j][v] += dsum * r->x[slot[j]][v];
            r->dx[slot[j]][v] += dsum * r->weight[j][v];
        }
        r->recent[FL_MAX_TAPS][v] += dsum;
    }
}

static void add_recent(ring *r) {
    for (int j = 0; j <= FL_MAX_TAPS; j++)
        for (int v = 0; v < BLOCK / LANES; v++) r->total[j][v] += r->recent[j][v];
    memset(r->recent, 0, sizeof r->recent);
}

/* Takes the ring from a sequence's initial state to its final one. */
static void walk(ring *r, int sequence) {
    const fl_conv_problem *p = r->p;
    const fl_span span = fl_sequence_span(&p->sequences, sequence);
    r->oldest = 0;
    read_taps(r, p->initial, sequence, 0, r->x);
    for (int j = 0; j < p->taps; j++) r->source[j] = j - p->taps;

    for (int token = span.first; token < span.end; token++) {
        if (fl_restarts_at(&p->sequences, span.batch, token)) {
            for (int j = 0; j < p->taps; j++) retire(r, span.batch, j);
            memset(r->x, 0, sizeof r->x);
        }
        retire(r, span.batch, r->oldest);
        if (p->backward) {
            WITH_DTYPE(p->x.dtype, step, r, span.batch, token, true);
            if (token % TOKENS_PER_SUM == 0) add_recent(r);
        } else {
            WITH_DTYPE(p->x.dtype, step, r, span.batch, token, false);
        }
    }
}

static void forward_task(const void *job, int64_t task, int worker) {
    (void)worker;
    const fl_conv_problem *p = job;
    const int64_t blocks = fl_ceil_div(p->channels, BLOCK);
    const int sequence = (int)(task / blocks);
    ring r;
    begin_block(&r, p, task % blocks);
    walk(&r, sequence);
    write_taps(&r, p->final, sequence, r.oldest, r.x);
}

/* One task has all of the sequences, so that the weights' gradients are summed in a fixed order. */
static void backward_task(const void *job, int64_t block, int worker) {
    (void)worker;
    const fl_conv_problem *p = job;
    ring r = {0};
    begin_block(&r, p, block);
    for (int sequence = 0; sequence < p->sequences.count; sequence++) {
        walk(&r, sequence);
        channels dfinal[FL_MAX_TAPS];
        read_taps(&r, p->dfinal, sequence, r.oldest, dfinal);
        for (int j = 0; j < p->taps; j++) {
            for (int v = 0; v < BLOCK / LANES; v++) r.dx[j][v] += dfinal[j][v];
            retire(&r, fl_sequence_span(&p->sequences, sequence).batch, j);
        }
        write_taps(&r, p->dinitial, sequence, 0, r.dinitial);
        add_recent(&r);
    }
    write_taps(&r, p->dweight, 0, 0, r.total);
    if (p->dbias.data) convert(floats(r.total[FL_MAX_TAPS]), fl_rows_from(p->dbias, 0, r.first), r.width);
}

fl_status PER_ISA(conv)(const fl_call *call, const fl_conv_problem *p) {
    FL_TRY(fl_reserve(call, 0, NULL, NULL));
    const fl_sequences *s = &p->sequences;
    const int64_t tasks = fl_ceil_div(p->channels, BLOCK) * (p->backward ? 1 : s->count);
    const double elements = ((double)s->batch * s->seq + (double)s->count * p->taps) * p->channels;
    fl_parallel_tasks(call, fl_worker_count(call, tasks, elements), tasks,
                      p->backward ? backward_task : forward_task, p);
    return FL_OK;
}
