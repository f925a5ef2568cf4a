/* What each kernel is asked to do. Problems arrive checked, as plain pointers, sizes and element strides. */
#ifndef FUSEDLM_PROBLEMS_H
#define FUSEDLM_PROBLEMS_H

#include "ops/views.h"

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
} fl_norm_backward_problem;

typedef struct {
    int64_t batch, seq, q_heads, k_heads, dim, rotary;
    fl_heads q, k, q_out, k_out;
    fl_heads cos, sin; /* one head */
    bool interleaved, adjoint;
} fl_rope_problem;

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
 * out is dy where x is strictly between them, and 0 elsewhere; so x may have been clamped already. out may be
 * x or dy. Here and below, a row or a head is whole packs of 16 bytes. */
typedef struct {
    int64_t rows, cols;
    fl_rows x, dy, out;
    float limit;
    fl_bounds bounds;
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

/* Which keys each query sees; mask.h evaluates it. */
typedef struct {
    int q_len, k_len, window;
    bool causal;
    const uint8_t *key_mask;
    int64_t key_mask_stride;
    const int32_t *key_range;
    int64_t key_range_stride;
    fl_indices cu_seqlens_q, cu_seqlens_k; /* varlen */
    int sequences;
} fl_mask;

/* dropout.h evaluates it. */
typedef struct {
    const uint64_t *seed; /* NULL for no dropout */
    uint32_t threshold;   /* a weight whose random bits are less is dropped */
    float gain;           /* of the others */
} fl_dropout;

/* out = dropout(in) + addend, where the addend is optional and either may be `out` itself. With no seed, `in`
 * is only multiplied by the gain. */
typedef struct {
    int64_t rows, cols;
    fl_rows in, addend, out;
    fl_dropout dropout;
    int site; /* each gets another mask from one seed */
} fl_dropout_problem;

typedef struct {
    int batch, heads, kv_heads;
    int dim, v_dim; /* of a head of q and of k; and of v and of out */
    fl_mask mask;
    float scale, softcap;
    fl_rows sinks;
    fl_dropout dropout;
    fl_heads q, k, v, out;
    float *lse; /* counts the sink; but -inf for a query that sees no key */
    /* Backward only. */
    fl_heads dout, dq, dk, dv;
    fl_rows dsinks;
    bool deterministic;
    const fl_rope_problem *then_rope; /* optional: what to do last, to dq and dk where they lie */
} fl_attention_problem;

/* How a convolution or a recurrence cuts up [batch, seq] tokens. fusedlm/delta.h defines sequences and
 * documents, and ops/delta.h finds them. */
typedef struct {
    int batch, seq, count;
    fl_indices cu_seqlens;   /* optional, [count + 1] */
    const uint8_t *restarts; /* optional, contiguous [batch, seq] */
    /* No kernel checks cu_seqlens. A wrong one still touches no memory outside the tensors. */
    bool is_trusted;
} fl_sequences;

/* The causal convolution of fusedlm/delta.h. x, y, dy and dx are one head each, and have one dtype. */
typedef struct {
    fl_sequences sequences;
    int channels, taps;
    bool activates, backward;
    fl_heads x, y;
    fl_rows weight, bias;   /* contiguous [channels, taps], and optionally [channels] */
    fl_rows initial, final; /* each optional, [sequences, channels * taps] */
    /* Backward only, which writes neither y nor `final`. */
    fl_heads dy, dx;
    fl_rows dweight, dbias, dinitial, dfinal; /* each optional */
} fl_conv_problem;

/* The gated delta rule of fusedlm/delta.h. Each key head serves `group` value heads. q, k, v, out and their
 * gradients have one dtype. */
typedef struct {
    fl_sequences sequences;
    int key_heads, group, key_dim, value_dim;
    float scale, beta_limit;
    bool l2_norm;
    fl_heads q, k, v, out;
    fl_heads g, beta;       /* one channel for each value head */
    fl_rows a_log, dt_bias; /* each optional, [value heads] */
    fl_rows initial, final; /* each optional: float32 [sequences * value heads * key_dim, value_dim] */
    /* Optional, on a multiple of 16 bytes, and alike in both passes. The forward pass may leave here what the
     * backward pass would otherwise compute again. */
    void *saved;
    size_t saved_bytes;
    /* Backward only, which writes neither `out` nor `final`. */
    fl_heads dout, dq, dk, dv, dg, dbeta;
    fl_rows da_log, ddt_bias, dinitial, dfinal; /* each optional */
} fl_delta_problem;

/* Columns [first_col, first_col + cols) of some rows of logits.
 * With `loss` (whole rows only), fills it, `stats`, and `entropy` and `argmax` if given; without, reads
 * `stats`. With `dlogits`, which may be `logits` itself, then writes grad_scale times the gradient of
 * upstream[row] * loss + dentropy[row] * entropy, where NULL stands for one and for zero. */
typedef struct {
    int64_t rows, cols, first_col, vocab;
    fl_rows logits, bias, dlogits;
    fl_rows class_weight; /* float32, of the whole vocabulary */
    fl_indices target;
    fl_loss_options options;
    float *loss, *entropy;
    void *argmax; /* as wide as target */
    fl_row_stats *stats;
    const float *upstream, *dentropy;
    int64_t upstream_stride;
    const float *gate; /* optional: if it holds zero, so does the whole gradient */
    float grad_scale;
} fl_loss_problem;

/* The problem of some of the rows. */
FL_INLINE fl_loss_problem fl_loss_of_rows(fl_loss_problem p, int64_t first, int64_t rows) {
    const int64_t index_bytes = first * (p.target.wide ? 8 : 4);
    p.rows = rows;
    p.logits = fl_rows_from(p.logits, first, 0), p.dlogits = fl_rows_from(p.dlogits, first, 0);
    p.target.data = (const char *)p.target.data + index_bytes;
    p.stats += first;
    if (p.loss) p.loss += first;
    if (p.entropy) p.entropy += first;
    if (p.argmax) p.argmax = (char *)p.argmax + index_bytes;
    if (p.upstream) p.upstream += first * p.upstream_stride;
    if (p.dentropy) p.dentropy += first;
    return p;
}

/* The same for the divergence between two heads' logits, which have one dtype. `student` says what is read
 * and written, with `comparisons` in the role of `stats`. Its dlogits may be narrower than float32 logits. Of
 * `teacher`, only the logits, the bias, the columns, the scale and the softcap count. */
typedef struct {
    fl_loss_problem student, teacher;
    float beta;
    fl_comparison *comparisons;
} fl_divergence_problem;

/* *total = scale * sum(values), divided under FL_REDUCE_MEAN by the number of live labels. A `gradient` is
 * zero instead, whatever the values, if no label is live or one is outside the vocabulary; and without values
 * its sum is one. */
typedef struct {
    const float *values;
    int64_t count, rows, vocab;
    fl_indices target;
    fl_loss_options options;
    float scale;
    bool gradient;
    float *total;
} fl_loss_total_problem;

/* a[m, k] b[k, n], of one dtype. A transposed operand is stored with its dimensions swapped. */
typedef struct {
    int64_t k; /* 0 ends a list of terms */
    fl_rows a, b;
    bool a_transposed, b_transposed;
} fl_term;

#define FL_MAX_TERMS 4

enum { FL_E4M3, FL_E5M2 };

#define FL_FP8_TILE 128

/* A matrix as FP8 codes times *scale; fp8.h has the recipe. Tensor cores sum FP8 only along rows, so it may
 * be stored both ways, each optional. Strides are multiples of FL_FP8_TILE, and the transpose's rows end with
 * zeros. */
typedef struct {
    fl_rows rows, transposed;
    float *scale;
    int format;
} fl_fp8;

/* a[m, k] b[n, k]^T, from the `rows` of each. k is a multiple of 16, or 0 if there is no such term. */
typedef struct {
    int64_t k;
    fl_fp8 a, b;
    bool is_long; /* Hopper must then move its partial sums to float32 as it goes, which is slower */
} fl_fp8_term;

/* c[m, n] = *alpha * (the sum of at least one term) + bias + addend. c has the terms' dtype or float32, and
 * may be rounded to it after each term. Here and below, a factor lives on the device and NULL means one. */
typedef struct {
    int64_t m, n;
    fl_term terms[FL_MAX_TERMS];
    fl_rows c;
    fl_rows bias, addend; /* optional, of c's dtype; the addend may be c itself */
    const float *alpha;
    bool allow_tf32;
    bool host_bound; /* so a quick launch is worth a slower kernel */
    void *scratch;   /* matmul_scratch_bytes */
    bool may_narrow; /* the sum of the terms may be rounded to their dtype, though c is float32 */
    /* For fl_multiply, one more term. For fp8_matmul, the only one: every operand is then aligned to 16
     * bytes, and a bias is 16-bit. No other kernel takes it. */
    fl_fp8_term fp8;
} fl_matmul_problem;

FL_INLINE int fl_term_count(const fl_matmul_problem *p) {
    int count = 0;
    while (count < FL_MAX_TERMS && p->terms[count].k > 0) count++;
    return count;
}

/* An activation, after the GEMMs that make its input: `gate` and, if there is one, `up` in the forward
 * pass; `dy` in the backward pass, which may leave it unwritten. Each GEMM's c is that operand.
 * Where only y is wanted, it may overwrite gate. */
typedef struct {
    fl_matmul_problem gemms[2];
    fl_activation_problem activation;
} fl_activated_matmul_problem;

#define FL_MAX_CAST_PARTS 6

/* Fills `out` from float matrices of one dtype, which lie one above the other or side by side. cols, and
 * where each part starts, are multiples of 8. */
typedef struct {
    int64_t rows, cols;
    fl_fp8 out;
    int count;
    bool side_by_side;
    struct {
        fl_rows in;
        int64_t first; /* row, or column */
    } parts[FL_MAX_CAST_PARTS];
} fl_cast_problem;

/* An activation up to FL_GELU_ERF, and casts of its results. As floats those are optional, and overlap no
 * input. Operands are aligned to 16 bytes, and on a GPU 16-bit. */
typedef struct {
    fl_activation_problem activation; /* any dup follows dgate in its rows */
    fl_fp8 y;                         /* in E4M3; optional in the backward pass */
    fl_fp8 dprojected;                /* dgate and any dup, in E5M2 */
} fl_cast_activation_problem;

/* A cast of a norm's output, which is rounded to y's dtype but never stored. There is no residual or addend.
 * Operands are aligned to 16 bytes, and on a GPU y is 16-bit. x has its dtype, or float32. */
typedef struct {
    fl_norm_forward_problem norm;
    bool has_stats; /* otherwise this fills them */
    fl_fp8 y;
} fl_cast_norm_problem;

/* A GEMM, then RoPE in place. q's heads are c's first columns, and k's come next. */
typedef struct {
    fl_matmul_problem gemm;
    fl_rope_problem rope;
} fl_matmul_rope_problem;

/* The loss kernel on a GEMM, whose c is `logits` and, if there are any, `dlogits`. The logits themselves
 * are never written. In bfloat16 without a bias, dlogits made along with the loss may lack their
 * stats.factor. */
typedef struct {
    fl_matmul_problem gemm;
    fl_loss_problem loss;
} fl_matmul_loss_problem;

/* out = *factor * in, either whole (rescale) or summed over its rows (column_sum). */
typedef struct {
    int64_t rows, cols;
    fl_rows in, out;
    const float *factor;
    bool accumulate;       /* add to out */
    int64_t factor_stride; /* rescale only: from one row's factor to the next */
    void *scratch; /* column_sum only, and optional: matmul_scratch_bytes, which speed up a tall sum */
    /* rescale only, and optional: a row whose factor here is zero counts as zeros, whatever else it meets. */
    const fl_row_stats *stats;
} fl_scale_problem;

/* out[rows, cols] = scale * in[in_rows, in_cols] from column `first_col` on, and zero elsewhere. */
typedef struct {
    fl_rows in, out;
    int32_t rows, cols, in_rows, in_cols, first_col;
    float scale;
    const float *gains; /* optional: one more factor for each row of `in` */
    bool gains_by_col;  /* or for each of its columns */
} fl_copy;

#define FL_MAX_COPIES 16

/* Independent copies, between any float dtypes. */
typedef struct {
    int count;
    fl_copy copies[FL_MAX_COPIES];
} fl_copy_problem;

/* The rows from `first_row` on of a packed weight. packed.h reads it. */
typedef struct {
    const uint8_t *codes; /* NULL if the weight is not packed */
    int64_t first_row, cols;
    fl_rows scales;
    const float *scale_table, *group_scales, *scale_offset; /* as in fl_packing */
    int format, row_shift, col_shift;                       /* a block's sides are 1 << shift */
} fl_packed;

typedef struct {
    int64_t rows;
    fl_packed weight;
    fl_rows out;
} fl_expand_problem;

/* For each of `count` rows of scale * in, or columns if `by_col`: out[i] is the power of two that brings its
 * length to between 2 and 4, and out[count + i] is the inverse. gains.h has the arithmetic. */
typedef struct {
    fl_rows in;
    int32_t count, elements;
    bool by_col;
    float scale;
    float *out;
} fl_gains;

#define FL_MAX_GAINS 8

typedef struct {
    int count;
    fl_gains of[FL_MAX_GAINS];
} fl_gains_problem;

/* `out` is y, or dx when dy is present. quantize.h has the arithmetic. */
typedef struct {
    int64_t rows, cols;
    fl_rows x, dy, out;
    const float *amax;
    bool per_row;
} fl_fake_quantize_problem;

/* The elements of x that calibration looks at. */
typedef struct {
    int64_t rows, cols;
    fl_rows x;
    const uint8_t *row_mask;     /* optional, [rows] */
    const uint8_t *element_mask; /* optional, [rows, cols] */
} fl_selection;

/* The selection may be empty. */
typedef struct {
    fl_selection in;
    float *amax;
    bool per_row;
} fl_absolute_max_problem;

typedef struct {
    fl_selection in;
    float bin_width;
    int bins;
    int64_t *counts;
} fl_histogram_problem;

/* A matrix of int8 levels, each of which stands for a multiple of `step`. Rows start on multiples of
 * FL_LEVELS_ALIGNMENT bytes, and a kernel may write anything between the end of one and that boundary.
 * No level stands for NaN, so an activation has a flag for each row, which is set if the row held one. */
typedef struct {
    int8_t *data;
    int64_t stride;
    float step;
    uint8_t *has_nan; /* [rows]; NULL in a weight */
} fl_levels;

typedef struct {
    int64_t rows, cols;
    fl_rows x;
    fl_levels out;
} fl_quantize_problem;

/* f(a[m, k] b[n, k]^T + bias), summed exactly, into either c or c_levels. k is a multiple of
 * FL_LEVELS_ALIGNMENT, and b has zeros wherever a has padding. A flagged row of a gives a row of NaN in c.
 * c_levels shares a's flags, and sets more of them if it meets NaN. */
typedef struct {
    int64_t m, n, k;
    fl_levels a, b;
    const float *b_steps; /* one for each row, in place of b.step */
    fl_rows bias;         /* optional */
    bool activated;
    int function;
    fl_rows c;
    fl_levels c_levels;
} fl_int8_matmul_problem;

/* In one call. They differ only in b, b_steps, bias and the address of c. */
#define FL_MAX_INT8_GEMMS 3

/* y = LayerNorm(x + residual), and y's levels if they are wanted. x may be overwritten. All operands have one
 * dtype, rows that start on multiples of 16 bytes, and a width that is a multiple of 8. */
typedef struct {
    int64_t rows, width;
    fl_rows x, residual, weight, bias, y;
    float eps;
    fl_levels y_levels;
} fl_add_norm_problem;

/* Copies each row of `padded` to the row of `packed` that its slot names, or back if `unpack`. A row whose
 * slot is not in [0, packed_rows) is left out, or comes back as zeros. Packing also checks that each packed
 * row is named once; on CUDA, one that is not becomes NaN. Operands are aligned as for add_norm. */
typedef struct {
    int64_t rows, packed_rows, width;
    const int32_t *slots;
    fl_rows padded, packed;
    bool unpack;
} fl_pack_rows_problem;

typedef struct {
    int64_t outputs;
    fl_rows weight, bias; /* [outputs, width], and optionally [outputs] */
    fl_packed packed;     /* in place of `weight`, in every part or in none, and in one format */
    int64_t rank;         /* of LoRA, which only a packed weight may have: it adds scale (x a^T) b^T */
    fl_rows a, b;         /* of any float dtype */
    float scale;
} fl_weights;

/* The end of the previous half, whose output Linear made x: sum = residual + scale * norm(x). */
typedef struct {
    fl_rows residual;
    fl_rows sum;  /* overlaps no other operand */
    fl_rows gain; /* optional: the weight of an RMSNorm */
    float eps, gain_offset, scale;
} fl_matvec_tail;

/* y = f(norm(x) W^T + bias) + addend for a few rows, all in one dtype. The parts of W fill adjacent columns
 * of y, or if `gated` they are gate and up. */
typedef struct {
    int64_t rows, width;
    fl_rows x, y;
    fl_rows addend; /* optional, and may be y itself */
    fl_rows gain;   /* optional: the weight of an RMSNorm */
    float eps, gain_offset;
    int part_count;
    fl_weights parts[4];
    bool activates, gated;
    int function;
    bool centered;       /* the norm is a LayerNorm */
    bool has_pages;      /* the decoder does. Only then may a GPU choose sm90/decode_gemm.cu. */
    fl_rows norm_bias;   /* optional, given a gain */
    fl_matvec_tail tail; /* optional. If it has a residual, its sum takes the place of x above. */
} fl_matvec_problem;

FL_INLINE int64_t fl_matvec_outputs(const fl_matvec_problem *p) {
    int64_t outputs = 0;
    for (int i = 0; i < (p->gated ? 1 : p->part_count); i++) outputs += p->parts[i].outputs;
    return outputs;
}

/* Which of a decoder's steps is running. */
typedef struct {
    const int64_t *step; /* on the device */
    int steps;
} fl_clock;

FL_INLINE int fl_current_step(fl_clock clock) { return (int)fl_max(0, fl_min(*clock.step, clock.steps - 1)); }

/* Causal attention for one new token of each batch entry. Its q and k are normed and rotated, and its k and v
 * join the KV cache, which is attention.k and attention.v. Its last keys are for the steps
 * to fill. */
typedef struct {
    fl_attention_problem attention;
    /* Without v, the values are the first channels of the keys, so attention.v is attention.k. Without
     * either, an earlier layer has appended them in this step, and only q is normed and rotated. */
    fl_heads k, v;
    fl_clock clock;
    fl_rows gains[2]; /* optional, of q's dtype: the weights of an RMSNorm of each head of q, and of k */
    float eps, gain_offset;
    fl_heads cos, sin;         /* float32, with a row for each step */
    int rotary, first_rotated; /* RoPE turns `rotary` channels from this one, a multiple of 8 */
    bool interleaved;
    const float *query_scales; /* optional, [batch, steps]: a factor for q */
    bool norms_whole_rows;     /* each norm spans all heads, which then lie side by side */
} fl_cached_attention_problem;

/* All of a delta net between its GEMMs, for one new token of each sequence: the convolution, the rule on its
 * results, and y = norm(out) silu(z), with an RMSNorm of each head. Each `initial` holds two entries of all
 * the sequences' states. Step i reads entry i % 2, and writes the other. */
typedef struct {
    fl_conv_problem conv;
    fl_delta_problem rule; /* with its l2 norm and both gates. q, k, v and out are unused. */
    fl_clock clock;
    fl_rows z, y;
    fl_rows gain, norm_bias; /* each optional */
    float eps, gain_offset;
    bool cast_before_weight;
} fl_delta_step_problem;

/* y = scale * table[tokens] + positions. A token outside the table, like padding, reads the nearest row. */
typedef struct {
    int64_t rows, width, vocab;
    fl_rows table, y;
    const int64_t *tokens;
    float scale;
    fl_heads positions; /* optional: one head, with a row for each step */
    fl_clock clock;
} fl_embed_problem;

/* fl_draw_noise has the meaning, and sample.h the arithmetic. */
typedef struct {
    int64_t rows, vocab, offset;
    const int64_t *keys;
    float *noise;
} fl_noise_problem;

/* fl_sampler has the meaning, and sample.h the arithmetic. All but `raw_logits` are contiguous. */
typedef struct {
    int64_t rows, vocab;
    fl_rows raw_logits;
    fl_sample_options options; /* top_k is below vocab */
    float inverse_temperature;
    const float *noise;
    uint8_t *marks;
    int64_t *tokens, *statuses, *counts;
    float *logits, *scores;
} fl_sample_problem;

#endif
