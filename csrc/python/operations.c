/* The Python signature of each operation: the fields of its argument struct, inputs first. */
#include "python/operations.h"

#define KIND_OF(value)                                                                                       \
    _Generic((value),                                                                                        \
        const fl_tensor *: PARAMETER_TENSOR,                                                                 \
        fl_decoder *: PARAMETER_DECODER,                                                                     \
        float: PARAMETER_FLOAT,                                                                              \
        int64_t: PARAMETER_INT,                                                                              \
        bool: PARAMETER_BOOL)
#define NAMED(name, field) {#name, KIND_OF(((ARGS *)0)->field), offsetof(ARGS, field)}
#define FIELD(name) NAMED(name, name)
#define NESTED(group, name) NAMED(name, group.name)

#define CLAMPED_SWIGLU_INPUTS                                                                                \
    NESTED(in, x), NESTED(in, limit), NESTED(in, sharpness), NESTED(in, up_offset), NESTED(in, interleaved), \
        NESTED(in, inclusive)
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

#define NORM_TENSORS(of) NAMED(of.weight, in.of.weight), NAMED(of.bias, in.of.bias)
#define NORM_OPTIONS(of)                                                                                     \
    NAMED(of.eps, in.of.eps), NAMED(of.offset, in.of.weight_offset), NAMED(of.centered, in.of.centered),     \
        NAMED(of.cast_before_weight, in.of.cast_before_weight)
#define LINEARS(name)                                                                                        \
    NESTED(in.linears[0], name), NESTED(in.linears[1], name), NESTED(in.linears[2], name),                   \
        NESTED(in.linears[3], name)
#define EACH_OF_FOUR(name)                                                                                   \
    NESTED(out, name[0]), NESTED(out, name[1]), NESTED(out, name[2]), NESTED(out, name[3])
#define HALF_TENSORS                                                                                         \
    NESTED(in, x), NORM_TENSORS(norm), NORM_TENSORS(post_norm), LINEARS(lora_a), LINEARS(lora_b),            \
        LINEARS(weight), LINEARS(bias), NESTED(in, seed)
#define HALF_OPTIONS                                                                                         \
    NESTED(in, dtype), NESTED(in, allow_tf32), NORM_OPTIONS(norm), NORM_OPTIONS(post_norm),                  \
        LINEARS(lora_scale), LINEARS(lora_dropout), NESTED(in, residual_dropout), NESTED(in, transposed)
#define HALF_SAVED                                                                                           \
    NESTED(saved, projected), NESTED(saved, stats), NESTED(saved, branch), NESTED(saved, lowered),           \
        NESTED(saved, weights)
#define HALF_GRADIENTS                                                                                       \
    EACH_OF_FOUR(wants_dweight), EACH_OF_FOUR(wants_dbias), NESTED(out, dx), NESTED(out, dnorm_weight),      \
        NESTED(out, dnorm_bias), NESTED(out, dpost_weight), NESTED(out, dpost_bias), EACH_OF_FOUR(dlora_a),  \
        EACH_OF_FOUR(dlora_b), NESTED(out, dinput_weights), NESTED(out, doutput_weight),                     \
        NESTED(out, dinput_biases), NESTED(out, doutput_bias)
#define MLP_OPTIONS NESTED(core, function), NESTED(core, gated)
#define ATTENTION_TENSORS                                                                                    \
    NESTED(core, q_weight), NESTED(core, k_weight), NESTED(core.options, sinks), NESTED(core, cos),          \
        NESTED(core, sin), NESTED(core.options, key_mask), NESTED(core.options, key_range),                  \
        NESTED(core.options, cu_seqlens), NESTED(core.options, cu_seqlens_k)
#define ATTENTION_OPTIONS                                                                                    \
    NESTED(core, heads), NESTED(core, kv_heads), NESTED(core, eps), NESTED(core, weight_offset),             \
        NESTED(core, cast_before_weight), NESTED(core, interleaved), NESTED(core.options, causal),           \
        NESTED(core.options, window), NESTED(core.options, scale), NESTED(core.options, softcap),            \
        NESTED(core.options, dropout)

#define OF(group, name) NAMED(group.name, group.name)
#define INFERENCE_LINEAR(of) OF(of, weight), OF(of, bias), OF(of, weight_step), OF(of, input_step)
#define LAYER_NORM(of) OF(of, weight), OF(of, bias), OF(of, eps)

#define ADAPTER(name)                                                                                        \
    _Static_assert(sizeof(fl_##name##_args) <= MAX_ARGS_BYTES, "raise MAX_ARGS_BYTES");                      \
    static fl_status name(fl_context *context, const void *args) { return fl_##name(context, args); }

ADAPTER(norm_forward)
ADAPTER(norm_backward)
ADAPTER(rope)
ADAPTER(rope_tables)
ADAPTER(activation_forward)
ADAPTER(activation_backward)
ADAPTER(clamped_swiglu_forward)
ADAPTER(clamped_swiglu_backward)
ADAPTER(embedding_backward)
ADAPTER(attention_forward)
ADAPTER(attention_backward)
ADAPTER(mlp_half_forward)
ADAPTER(mlp_half_backward)
ADAPTER(attention_half_forward)
ADAPTER(attention_half_backward)
ADAPTER(cross_entropy_forward)
ADAPTER(cross_entropy_backward)
ADAPTER(head_forward)
ADAPTER(head_backward)
ADAPTER(draw)
ADAPTER(decoder_begin)
ADAPTER(decoder_add_attention)
ADAPTER(decoder_add_mlp)
ADAPTER(decoder_step)
ADAPTER(fake_quantize_forward)
ADAPTER(fake_quantize_backward)
ADAPTER(absolute_max)
ADAPTER(histogram)
ADAPTER(int8_linear)
ADAPTER(encoder_layer)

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
#define ARGS fl_rope_tables_args
    OPERATION(rope_tables, FIELD(frequencies), FIELD(positions), FIELD(scale), FIELD(cos), FIELD(sin)),
#undef ARGS
#define ARGS fl_activation_forward_args
    OPERATION(activation_forward, FIELD(gate), FIELD(up), FIELD(function), FIELD(y)),
#undef ARGS
#define ARGS fl_activation_backward_args
    OPERATION(activation_backward, FIELD(dy), FIELD(gate), FIELD(up), FIELD(function), FIELD(dgate),
              FIELD(dup)),
#undef ARGS
#define ARGS fl_clamped_swiglu_forward_args
    OPERATION(clamped_swiglu_forward, CLAMPED_SWIGLU_INPUTS, FIELD(y)),
#undef ARGS
#define ARGS fl_clamped_swiglu_backward_args
    OPERATION(clamped_swiglu_backward, FIELD(dy), CLAMPED_SWIGLU_INPUTS, FIELD(dx)),
#undef ARGS
#define ARGS fl_embedding_backward_args
    OPERATION(embedding_backward, FIELD(dy), FIELD(ids), FIELD(order), FIELD(padding_id), FIELD(dweight)),
#undef ARGS
#define ARGS fl_attention_forward_args
    OPERATION(attention_forward, ATTENTION_INPUTS, FIELD(out), FIELD(lse)),
#undef ARGS
#define ARGS fl_attention_backward_args
    OPERATION(attention_backward, FIELD(dout), FIELD(out), FIELD(lse), ATTENTION_INPUTS, FIELD(deterministic),
              FIELD(dq), FIELD(dk), FIELD(dv), FIELD(dsinks)),
#undef ARGS
#define ARGS fl_mlp_half_forward_args
    OPERATION(mlp_half_forward, HALF_TENSORS, HALF_OPTIONS, MLP_OPTIONS, FIELD(y), HALF_SAVED),
#undef ARGS
#define ARGS fl_mlp_half_backward_args
    OPERATION(mlp_half_backward, FIELD(dy), HALF_TENSORS, HALF_SAVED, HALF_OPTIONS, MLP_OPTIONS,
              HALF_GRADIENTS),
#undef ARGS
#define ARGS fl_attention_half_forward_args
    OPERATION(attention_half_forward, HALF_TENSORS, ATTENTION_TENSORS, HALF_OPTIONS, ATTENTION_OPTIONS,
              FIELD(y), FIELD(keys), HALF_SAVED, FIELD(attended), FIELD(lse)),
#undef ARGS
#define ARGS fl_attention_half_backward_args
    OPERATION(attention_half_backward, FIELD(dy), FIELD(dkeys), FIELD(dprojected), HALF_TENSORS,
              ATTENTION_TENSORS, HALF_SAVED, FIELD(attended), FIELD(lse), HALF_OPTIONS, ATTENTION_OPTIONS,
              FIELD(deterministic), HALF_GRADIENTS, FIELD(dq_weight), FIELD(dk_weight), FIELD(dsinks)),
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
#define ARGS fl_decoder_begin_args
    OPERATION(decoder_begin, FIELD(x), FIELD(steps), FIELD(embedding), FIELD(embedding_scale),
              FIELD(positions), FIELD(norm.weight), FIELD(norm.bias), FIELD(norm.eps),
              FIELD(norm.weight_offset), FIELD(norm.centered), FIELD(norm.cast_before_weight), FIELD(weight),
              FIELD(bias), SAMPLER, FIELD(decoder)),
#undef ARGS
#define ARGS fl_decoder_add_attention_args
    OPERATION(decoder_add_attention, HALF_TENSORS, HALF_OPTIONS, FIELD(q_weight), FIELD(k_weight), FIELD(eps),
              FIELD(weight_offset), FIELD(cos), FIELD(sin), FIELD(interleaved), FIELD(k), FIELD(v),
              FIELD(key_mask), FIELD(window), FIELD(scale), FIELD(softcap), FIELD(decoder)),
#undef ARGS
#define ARGS fl_decoder_add_mlp_args
    OPERATION(decoder_add_mlp, HALF_TENSORS, HALF_OPTIONS, MLP_OPTIONS, FIELD(decoder)),
#undef ARGS
#define ARGS fl_decoder_step_args
    OPERATION(decoder_step, FIELD(decoder)),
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
#define ARGS fl_int8_linear_args
    OPERATION(int8_linear, FIELD(x), INFERENCE_LINEAR(linear), FIELD(y)),
#undef ARGS
#define ARGS fl_encoder_layer_args
    OPERATION(encoder_layer, FIELD(x), INFERENCE_LINEAR(query), INFERENCE_LINEAR(key),
              INFERENCE_LINEAR(value), INFERENCE_LINEAR(output), INFERENCE_LINEAR(up), INFERENCE_LINEAR(down),
              LAYER_NORM(attention_norm), LAYER_NORM(mlp_norm), FIELD(heads), FIELD(scale), FIELD(function),
              FIELD(key_mask), FIELD(key_range), FIELD(slots), FIELD(cu_seqlens), FIELD(tokens), FIELD(y)),
#undef ARGS
};

const int operation_count = sizeof operations / sizeof *operations;
