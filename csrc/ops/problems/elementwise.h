/* Norms, RoPE, activations and the embedding. */
#ifndef FUSEDLM_PROBLEMS_ELEMENTWISE_H
#define FUSEDLM_PROBLEMS_ELEMENTWISE_H

#include "ops/problems/casts.h"

typedef struct {
    int64_t rows, width;
    fl_rows x, residual, weight, bias, y, sum;
    fl_rows addend; /* optional: added to y */
    float *stats;
    float eps, weight_offset;
    bool centered, cast_before_weight;
} fl_norm_forward_problem;

/* A norm's output is not divided by a weight smaller than this, so that quotients stay finite. */
#define FL_LEAST_GAIN 0x1p-64f

typedef struct {
    int64_t rows, width;
    fl_rows dy, dsum, x, weight, bias, dx, dweight, dbias;
    const float *stats;
    float weight_offset;
    bool centered;
    bool from_output; /* x holds y, and so has dy's dtype */
    fl_rows y;        /* optional, and may be dy itself: receives the forward pass's output again */
    bool cast_before_weight;
    fl_fused_cast cast; /* optional: of dx, to E5M2 */
} fl_norm_backward_problem;

typedef struct {
    int64_t batch, seq, q_heads, k_heads, dim, rotary;
    fl_heads q, k, q_out, k_out;
    fl_heads cos, sin; /* one head */
    bool interleaved, adjoint;
    bool axial; /* each half of the rotated channels is a section with pairs of its own. Never interleaved. */
    fl_fused_cast cast; /* optional, with `adjoint`: of q_out and k_out, to E5M2 */
} fl_rope_problem;

/* Unless they are interleaved: the distance between the channels of a pair, which is half a section. */
FL_INLINE int64_t fl_rope_reach(const fl_rope_problem *p) { return p->rotary >> (1 + p->axial); }

/* Rotates the outputs of `p` where they lie. */
FL_INLINE fl_rope_problem fl_rope_in_place(fl_rope_problem p) {
    p.q = p.q_out, p.k = p.k_out, p.dim = p.rotary;
    return p;
}

typedef struct {
    int64_t tokens, pairs;
    fl_rows frequencies, cos, sin;
    fl_indices positions;
    float scale;
} fl_rope_tables_problem;

/* RMSNorm of each head of q and k, then RoPE unless `rope.rotary` is 0. The heads are fit for attention.
 * With `rope.adjoint`, q_out and k_out hold the results' gradients, and are replaced by those of q and k. */
typedef struct {
    fl_rope_problem rope;
    fl_rows weight[2], dweight[2]; /* q's and k's, each optional */
    float eps, weight_offset;
    bool cast_before_weight;
} fl_qk_norm_problem;

/* y = norm(x) silu(z), with an RMSNorm of each head of at most FL_MAX_DELTA_DIM channels. The activations are
 * [rows, heads * dim] in one dtype, to which both factors are rounded, and so is the norm's gradient. Given
 * dy, writes no y, but replaces dy with dx, and fills dz. */
typedef struct {
    int64_t rows;
    int heads, dim;
    fl_rows x, z, y, dy, dz;
    fl_rows weight, bias, dweight, dbias; /* each optional, [dim] */
    float eps, weight_offset;
    bool cast_before_weight;
} fl_gated_norm_problem;

/* One element each, in any float dtype. */
typedef struct {
    fl_rows min, max;
} fl_bounds;

/* out = x, clamped to the bounds or else to [-limit, limit], which are first rounded to x's dtype. Given dy,
 * out is dy where x is strictly between them, `share` of dy for each bound that x lies on but no more than
 * dy, and 0 elsewhere. out may be x or dy. Here and below, a row or a head is whole packs of 8 elements. */
typedef struct {
    int64_t rows, cols;
    fl_rows x, dy, out;
    float limit, share;
    fl_bounds bounds;
    /* Optional: a bit for each element in turn, lowest first, set where the clamp moved it. Given dy they are
     * read, and x may then be the clamp's result. So may it without them, if `share` is 0. */
    uint8_t *moved;
    bool accumulate; /* with dy: add to out */
} fl_clamp_problem;

/* y = x sigmoid(gate), where y is optional and may be x. Given dy, replaces it with dx, and fills any dgate.
 */
typedef struct {
    int64_t rows, heads, dim;
    fl_rows x, gate, y, dy, dgate;
    int64_t gate_head_stride; /* and dgate's */
} fl_head_gate_problem;

/* The backward pass when dy is present. That rebuilds y too if given room for it, which may be dy's own.
 * dgate and dup may be gate and up. */
typedef struct {
    int64_t rows, cols;
    fl_rows gate, up, y, dy, dgate, dup;
    int function;
} fl_activation_problem;

/* The backward pass when dy is present. Rows of x and dx have 2 * cols elements, and dx may be x. */
typedef struct {
    int64_t rows, cols;
    fl_rows x, y, dy, dx;
    float limit, sharpness, up_offset;
    float gradient_limit; /* inputs beyond it get no gradient */
    bool interleaved;
} fl_clamped_swiglu_problem;

/* dweight[ids[i]] += dy[order[i]], with the ids sorted. On CUDA, the kernel checks that. */
typedef struct {
    int64_t rows, width, vocab, padding_id;
    fl_rows dy, dweight;
    fl_indices ids, order;
} fl_embedding_problem;

FL_INLINE bool fl_gets_gradient(const fl_embedding_problem *p, int64_t id) {
    return id >= 0 && id < p->vocab && id != p->padding_id;
}

#endif
