/* The Python signature of each operation: the fields of its argument struct, inputs first. */
#include "python/operations.h"

#define KIND_OF(value)                                                                                       \
    _Generic((value),                                                                                        \
        const fl_tensor *: PARAMETER_TENSOR,                                                                 \
        float: PARAMETER_FLOAT,                                                                              \
        int64_t: PARAMETER_INT,                                                                              \
        bool: PARAMETER_BOOL)
#define NAMED(name, field) {#name, KIND_OF(((ARGS *)0)->field), offsetof(ARGS, field)}
#define FIELD(name) NAMED(name, name)
#define NESTED(group, name) NAMED(name, group.name)

#define ATTENTION_INPUTS                                                                                     \
    NESTED(in, q), NESTED(in, k), NESTED(in, v), NESTED(in, sinks), NESTED(in, key_mask),                    \
        NESTED(in, key_range), NESTED(in, cu_seqlens), NESTED(in, cu_seqlens_k), NESTED(in, seed),           \
        NESTED(in, causal), NESTED(in, window), NESTED(in, scale), NESTED(in, softcap), NESTED(in, dropout)
#define LOSS_INPUTS(group)                                                                                   \
    NESTED(group, target), NESTED(group, class_weight), NESTED(group.options, ignore_index),                 \
        NESTED(group.options, reduction), NESTED(group.options, label_smoothing),                            \
        NESTED(group.options, z_loss), NESTED(group.options, softcap), NESTED(group.options, logit_scale),   \
        NESTED(group.options, token_scaling)
#define LOSS_OUTPUTS NESTED(out, loss), NESTED(out, entropy), NESTED(out, argmax), NESTED(out, stats)
#define LOSS_UPSTREAM NESTED(upstream, dloss), NESTED(upstream, dentropy), NESTED(upstream, stats)
#define HEAD_INPUTS                                                                                          \
    NESTED(in, hidden), NESTED(in, weight), NESTED(in, bias), LOSS_INPUTS(in.loss), NESTED(in, chunk_bytes), \
        NESTED(in, allow_tf32)
#define HEAD_SAVED                                                                                           \
    NESTED(saved, dlogits), NESTED(saved, dhidden_sum), NESTED(saved, dweight_sum), NESTED(saved, dbias_sum)
#define SAMPLER                                                                                              \
    NESTED(sampler.options, logit_scale), NESTED(sampler.options, softcap),                                  \
        NESTED(sampler.options, repetition_penalty), NESTED(sampler.options, min_tokens),                    \
        NESTED(sampler.options, temperature), NESTED(sampler.options, top_k),                                \
        NESTED(sampler.options, top_p), NESTED(sampler.options, min_p), NESTED(sampler.options, pad_token),  \
        NESTED(sampler, noise), NESTED(sampler, marks), NESTED(sampler, state), NESTED(sampler, logits),     \
        NESTED(sampler, scores)

#define ADAPTER(name)                                                                                        \
    _Static_assert(sizeof(fl_##name##_args) <= MAX_ARGS_BYTES, "raise MAX_ARGS_BYTES");                      \
    static fl_status name(fl_context *context, const void *args) { return fl_##name(context, args); }

ADAPTER(norm_forward)
ADAPTER(norm_backward)
ADAPTER(rope)
ADAPTER(activation_forward)
ADAPTER(activation_backward)
ADAPTER(attention_forward)
ADAPTER(attention_backward)
ADAPTER(cross_entropy_forward)
ADAPTER(cross_entropy_backward)
ADAPTER(head_forward)
ADAPTER(head_backward)
ADAPTER(draw)
ADAPTER(fake_quantize_forward)
ADAPTER(fake_quantize_backward)
ADAPTER(absolute_max)
ADAPTER(histogram)

#define OPERATION(name, ...)                                                                                 \
    {                                                                                                        \
        #name, name, { __VA_ARGS__ }                                                                         \
    }

const operation operations[] = {
#define ARGS fl_norm_forward_args
    OPERATION(norm_forward, FIELD(x), FIELD(residual), FIELD(weight), FIELD(bias), FIELD(eps),
              FIELD(weight_offset), FIELD(centered), FIELD(cast_before_weight), FIELD(y), FIELD(sum),
              FIELD(stats)),
#undef ARGS
#define ARGS fl_norm_backward_args
    OPERATION(norm_backward, FIELD(dy), FIELD(dsum), FIELD(x), FIELD(y), FIELD(weight), FIELD(bias),
              FIELD(stats), FIELD(weight_offset), FIELD(centered), FIELD(dx), FIELD(dweight), FIELD(dbias)),
#undef ARGS
#define ARGS fl_rope_args
    OPERATION(rope, FIELD(q), FIELD(k), FIELD(cos), FIELD(sin), FIELD(interleaved), FIELD(adjoint),
              FIELD(q_out), FIELD(k_out)),
#undef ARGS
#define ARGS fl_activation_forward_args
    OPERATION(activation_forward, FIELD(gate), FIELD(up), FIELD(function), FIELD(y)),
#undef ARGS
#define ARGS fl_activation_backward_args
    OPERATION(activation_backward, FIELD(dy), FIELD(gate), FIELD(up), FIELD(function), FIELD(dgate),
              FIELD(dup)),
#undef ARGS
#define ARGS fl_attention_forward_args
    OPERATION(attention_forward, ATTENTION_INPUTS, FIELD(out), FIELD(lse)),
#undef ARGS
#define ARGS fl_attention_backward_args
    OPERATION(attention_backward, FIELD(dout), FIELD(out), FIELD(lse), ATTENTION_INPUTS, FIELD(deterministic),
              FIELD(dq), FIELD(dk), FIELD(dv), FIELD(dsinks)),
#undef ARGS
#define ARGS fl_cross_entropy_forward_args
    OPERATION(cross_entropy_forward, FIELD(logits), LOSS_INPUTS(in), LOSS_OUTPUTS),
#undef ARGS
#define ARGS fl_cross_entropy_backward_args
    OPERATION(cross_entropy_backward, LOSS_UPSTREAM, FIELD(logits), LOSS_INPUTS(in), FIELD(dlogits)),
#undef ARGS
#define ARGS fl_head_forward_args
    OPERATION(head_forward, HEAD_INPUTS, LOSS_OUTPUTS, HEAD_SAVED),
#undef ARGS
#define ARGS fl_head_backward_args
    OPERATION(head_backward, LOSS_UPSTREAM, HEAD_SAVED, HEAD_INPUTS, FIELD(dhidden), FIELD(dweight),
              FIELD(dbias)),
#undef ARGS
#define ARGS fl_draw_args
    OPERATION(draw, FIELD(products), SAMPLER),
#undef ARGS
#define ARGS fl_fake_quantize_forward_args
    OPERATION(fake_quantize_forward, FIELD(x), FIELD(amax), FIELD(y)),
#undef ARGS
#define ARGS fl_fake_quantize_backward_args
    OPERATION(fake_quantize_backward, FIELD(dy), FIELD(x), FIELD(amax), FIELD(dx)),
#undef ARGS
#define ARGS fl_absolute_max_args
    OPERATION(absolute_max, FIELD(x), FIELD(mask), FIELD(amax)),
#undef ARGS
#define ARGS fl_histogram_args
    OPERATION(histogram, FIELD(x), FIELD(mask), FIELD(bin_width), FIELD(counts)),
#undef ARGS
};

const int operation_count = sizeof operations / sizeof *operations;
