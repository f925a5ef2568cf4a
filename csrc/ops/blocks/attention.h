/* The core output(attention(q, k, v) * sigmoid(gate)), where the gate is optional.
 *
 * Before attention come, each optionally: a clamp of q, k and v; a norm of q and of k, over each head or over
 * all of them; RoPE; and a factor for each token's q. `projected` holds q, k, v and the gate, and these steps
 * work on it in place. But the backward pass of a norm or a clamp needs q and k from before RoPE. With
 * either, q and k are *staged*: both passes make them anew, elsewhere.
 *
 * Gemma 4 has three more forms, each with a norm of every head of q. v may have such a norm too, and is then
 * staged. v may be k's projection under that norm. Or a call brings another layer's k and v, ready for use.
 *
 * The state is [projected | staged k | staged v | staged q], the last only if there is no output. Only the
 * columns that attention reads may be given a gradient.
 *
 * Sequence parallelism runs attention itself, between two parts: a half with no output, which stops at the
 * state, and one with no inputs, which starts from `attended` and `gate`.
 *
 * attention_arguments.c checks a call and fills `attention`, from which attention.c runs the passes. No
 * other file includes this one. */
#ifndef FUSEDLM_BLOCKS_ATTENTION_H
#define FUSEDLM_BLOCKS_ATTENTION_H

#include "ops/blocks/half.h"

enum { Q, K, V, GATE };

/* The order of the inputs' columns. */
enum {
    SIDE_BY_SIDE, /* q, k, v, gate */
    QKV_BY_HEAD,  /* each head's q, k and v, as in GPT-NeoX */
    GATE_BY_HEAD, /* each head's q and gate, then k and v, as in Qwen3.5 */
    V_FROM_K,     /* q, k */
    BORROWED,     /* q */
};

typedef struct {
    int64_t q_cols, k_cols;
    int order;
    bool gated, is_staged, norms_each_head;
    float clamp, clamp_share;
    uint8_t *moved;   /* by the clamp */
    fl_norm norms[3]; /* q's, k's and v's */
    const float *query_scales;
    fl_rope_problem rope;             /* but for its heads */
    fl_paged_attention_problem paged; /* likewise. Without pages only its step is used, and outside a decoder
                                         only that step's `attention`. */
    fl_rows staged[3], attended;
    fl_rows gate, dattended, dgate; /* with no inputs */
} attention;

static inline bool stages(const attention *a, int part) {
    return part == V ? a->norms[V].kind : a->is_staged && (part == Q || a->order != BORROWED);
}

static inline bool norms_whole_rows(const attention *a) { return a->norms[Q].kind && !a->norms_each_head; }

fl_status fl_attention_core_forward(fl_sequence *s, fl_pass *h);
fl_status fl_attention_core_backward(fl_sequence *s, fl_pass *h);
fl_status fl_attention_core_decode(fl_sequence *s, fl_pass *h);

#endif
