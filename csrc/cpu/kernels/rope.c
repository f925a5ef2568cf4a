/* Rotary position embedding, rounded once. A thread takes whole tokens, so a token's angles stay in L1 for
 * all of its heads. The adjoint is the same map with each pair's sines exchanged and negated. */
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

/* The section of 2 * half channels from `first` on. */
FL_INLINE void rotate_halves(fl_rows x, fl_rows y, fl_rows cos, fl_rows sin, int64_t first, int64_t half,
                             bool adjoint) {
    FOR_LANES (i, n, first, first + half) {
        const vec a = stream_in(x, i, n), b = stream_in(x, half + i, n);
        const vec sin_a = load(sin, i, n), sin_b = load(sin, half + i, n);
        stream_out(y, i, n, a * load(cos, i, n) - b * (adjoint ? -sin_b : sin_a));
        stream_out(y, half + i, n, b * load(cos, half + i, n) + a * (adjoint ? -sin_a : sin_b));
    }
}

FL_INLINE void rotate_neighbours(fl_rows x, fl_rows y, fl_rows cos, fl_rows sin, int64_t rotary,
                                 bool adjoint) {
    const vec signs = choose((lane_numbers() & 1) == 0, splat(-1), splat(1));
    FOR_LANES (i, n, 0, rotary) {
        const vec pairs = stream_in(x, i, n), sines = load(sin, i, n) * signs;
        stream_out(y, i, n,
                   pairs * load(cos, i, n) + swap_pairs(pairs) * (adjoint ? swap_pairs(sines) : sines));
    }
}

FL_INLINE void rotate_tokens(const fl_rope_problem p, int64_t begin, int64_t end, fl_dtype dtype) {
    const size_t unrotated_bytes = (p.dim - p.rotary) * fl_float_bytes(dtype);
    const int64_t reach = fl_rope_reach(&p);
    for (int64_t token = begin; token < end; token++) {
        const int64_t batch = token / p.seq, position = token % p.seq;
        const fl_rows cos = fl_token_heads(p.cos, batch, position),
                      sin = fl_token_heads(p.sin, batch, position);
        for (int is_key = 0; is_key < 2; is_key++) {
            const fl_rows in = fl_token_heads(is_key ? p.k : p.q, batch, position);
            const fl_rows out = fl_token_heads(is_key ? p.k_out : p.q_out, batch, position);
            for (int64_t head = 0; head < (is_key ? p.k_heads : p.q_heads); head++) {
                const fl_rows x = row_of(in, head, dtype), y = row_of(out, head, dtype);
                if (p.interleaved)
                    rotate_neighbours(x, y, cos, sin, p.rotary, p.adjoint);
                else
                    for (int64_t first = 0; first < p.rotary; first += 2 * reach)
                        rotate_halves(x, y, cos, sin, first, reach, p.adjoint);
                if (unrotated_bytes)
                    memmove(fl_rows_from(y, 0, p.rotary).data, fl_rows_from(x, 0, p.rotary).data,
                            unrotated_bytes);
            }
        }
    }
}

static void rotate_range(const void *job, int64_t begin, int64_t end) {
    const fl_rope_problem *p = job;
    WITH_DTYPE(p->q.dtype, rotate_tokens, *p, begin, end);
}

fl_status PER_ISA(rope)(const fl_call *call, const fl_rope_problem *p) {
    fl_parallel_ranges(call, p->batch * p->seq, (p->q_heads + p->k_heads) * p->dim, rotate_range, p);
    return FL_OK;
}
