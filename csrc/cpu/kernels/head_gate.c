/* Two elementwise steps of a half: a clamp, and the gate after attention. */
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

static vec bound_of(fl_rows bound, float otherwise, fl_dtype dtype) {
    return rounded(splat(bound.data ? load(bound, 0, 1)[0] : otherwise), dtype);
}

/* Bits [at, at + n) of `bytes`, which are whole bytes or half of one. */
FL_INLINE ivec load_bits(const uint8_t *bytes, int64_t at, int n) {
    const int32_t bits = bytes[at / 8] >> at % 8 | (n > 8 ? bytes[at / 8 + 1] << 8 : 0);
    return (bits & 1 << lane_numbers()) != 0;
}

/* A byte's lower half must be stored first. */
FL_INLINE void store_bits(uint8_t *bytes, int64_t at, int n, ivec are_set) {
    const int bits = (int)sum_of_lanes(__builtin_convertvector(are_set & 1 << lane_numbers(), vec));
    bytes[at / 8] = (uint8_t)(at % 8 ? bytes[at / 8] | bits << at % 8 : bits);
    if (n > 8) bytes[at / 8 + 1] = (uint8_t)(bits >> 8);
}

/* A thread takes whole packs, and so whole bytes of `moved`. */
static void clamp_packs(const void *job, int64_t begin, int64_t end) {
    const fl_clamp_problem p = *(const fl_clamp_problem *)job;
    const vec min = bound_of(p.bounds.min, -p.limit, p.x.dtype),
              max = bound_of(p.bounds.max, p.limit, p.x.dtype);
    const vec share = splat(min[0] == max[0] ? fminf(2 * p.share, 1) : p.share);
    FOR_ROW_PARTS (row, first, last, 8 * begin, 8 * end, p.cols) {
        const fl_rows x = fl_rows_from(p.x, row, 0), dy = fl_rows_from(p.dy, row, 0);
        const fl_rows out = fl_rows_from(p.out, row, 0);
        FOR_LANES (i, n, first, last) {
            vec value = load(x, i, n);
            if (dy.data) {
                const vec upstream = load(dy, i, n);
                ivec is_kept = (value >= min) & (value <= max) & (share != 0);
                if (p.moved) is_kept &= ~load_bits(p.moved, row * p.cols + i, n);
                value = choose((value > min) & (value < max), upstream,
                               choose(is_kept, share * upstream, splat(0)));
                if (p.accumulate) value += load(out, i, n);
            } else { /* NaN comes through, from x or from a bound */
                if (p.moved) store_bits(p.moved, row * p.cols + i, n, (value < min) | (value > max));
                value = choose((value >= min) | (value != value), value, min);
                value = choose((value <= max) | (value != value), value, max);
            }
            store(out, i, n, value);
        }
    }
}

fl_status PER_ISA(clamp)(const fl_call *call, const fl_clamp_problem *p) {
    fl_parallel_ranges(call, p->rows * p->cols / 8, 8, clamp_packs, p);
    return FL_OK;
}

static void gate_heads(const void *job, int64_t begin, int64_t end) {
    const fl_head_gate_problem p = *(const fl_head_gate_problem *)job;
    for (int64_t index = begin; index < end; index++) {
        const int64_t row = index / p.heads, col = index % p.heads * p.dim;
        const int64_t gate_col = index % p.heads * p.gate_head_stride;
        const fl_rows x = fl_rows_from(p.x, row, col), y = fl_rows_from(p.y, row, col);
        const fl_rows dy = fl_rows_from(p.dy, row, col), dgate = fl_rows_from(p.dgate, row, gate_col);
        FOR_LANES (i, n, 0, p.dim) {
            const curve share = logistic(load(fl_rows_from(p.gate, row, gate_col), i, n));
            const vec value = load(x, i, n);
            if (y.data) store(y, i, n, value * share.value);
            if (!dy.data) continue;
            const vec upstream = load(dy, i, n);
            store(dy, i, n, upstream * share.value);
            if (dgate.data) store(dgate, i, n, upstream * value * share.slope);
        }
    }
}

fl_status PER_ISA(head_gate)(const fl_call *call, const fl_head_gate_problem *p) {
    fl_parallel_ranges(call, p->rows * p->heads, p->dim, gate_heads, p);
    return FL_OK;
}
