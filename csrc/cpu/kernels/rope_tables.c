/* RoPE's tables. Angles reach millions of radians, so the C library reduces them, a lane at a time. */
#include <math.h>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

/* A sine and a cosine take as long as streaming this many elements. */
#define ANGLE_COST 32

static void fill_tokens(const void *job, int64_t begin, int64_t end) {
    const fl_rope_tables_problem *p = job;
    for (int64_t token = begin; token < end; token++) {
        const float position = (float)fl_index_at(p->positions, token);
        FOR_LANES (i, n, 0, p->pairs) {
            const vec angles = load(p->frequencies, i, n) * position;
            vec cos = {0}, sin = {0};
            for (int lane = 0; lane < LANES; lane++)
                cos[lane] = cosf(angles[lane]), sin[lane] = sinf(angles[lane]);
            for (int half = 0; half < 2; half++) {
                store(fl_rows_from(p->cos, token, half * p->pairs), i, n, cos * p->scale);
                store(fl_rows_from(p->sin, token, half * p->pairs), i, n, sin * p->scale);
            }
        }
    }
}

fl_status PER_ISA(rope_tables)(const fl_call *call, const fl_rope_tables_problem *p) {
    fl_parallel_ranges(call, p->tokens, ANGLE_COST * p->pairs, fill_tokens, p);
    return FL_OK;
}
