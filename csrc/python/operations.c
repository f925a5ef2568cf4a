/* The Python signature of each operation: the fields of its argument struct, inputs first. */
#include "ops/parameters.h"
#include "ops/sample.h"

#define NAMED(name, field) FL_NAMED(name, field, FL_READ)
#define FIELD(name) NAMED(name, name)
#define NESTED(group, name) NAMED(name, group.name)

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

#define FL_ARGS fl_mlp_half_forward_args
FL_OPERATION(mlp_half_forward, HALF_TENSORS, HALF_OPTIONS, MLP_OPTIONS, FIELD(y), HALF_SAVED)
#undef FL_ARGS
#define FL_ARGS fl_mlp_half_backward_args
FL_OPERATION(mlp_half_backward, FIELD(dy), HALF_TENSORS, HALF_SAVED, HALF_OPTIONS, MLP_OPTIONS,
             HALF_GRADIENTS)
#undef FL_ARGS
#define FL_ARGS fl_attention_half_forward_args
FL_OPERATION(attention_half_forward, HALF_TENSORS, ATTENTION_TENSORS, HALF_OPTIONS, ATTENTION_OPTIONS,
             FIELD(y), FIELD(keys), HALF_SAVED, FIELD(attended), FIELD(lse))
#undef FL_ARGS
#define FL_ARGS fl_attention_half_backward_args
FL_OPERATION(attention_half_backward, FIELD(dy), FIELD(dkeys), FIELD(dprojected), HALF_TENSORS,
             ATTENTION_TENSORS, HALF_SAVED, FIELD(attended), FIELD(lse), HALF_OPTIONS, ATTENTION_OPTIONS,
             FIELD(deterministic), HALF_GRADIENTS, FIELD(dq_weight), FIELD(dk_weight), FIELD(dsinks))
#undef FL_ARGS
#define FL_ARGS fl_decoder_begin_args
FL_OPERATION(decoder_begin, FIELD(x), FIELD(steps), FIELD(embedding), FIELD(embedding_scale),
             FIELD(positions), FIELD(norm.weight), FIELD(norm.bias), FIELD(norm.eps),
             FIELD(norm.weight_offset), FIELD(norm.centered), FIELD(norm.cast_before_weight), FIELD(weight),
             FIELD(bias), FL_SAMPLER, FIELD(decoder))
#undef FL_ARGS
#define FL_ARGS fl_decoder_add_attention_args
FL_OPERATION(decoder_add_attention, HALF_TENSORS, HALF_OPTIONS, FIELD(q_weight), FIELD(k_weight), FIELD(eps),
             FIELD(weight_offset), FIELD(cos), FIELD(sin), FIELD(interleaved), FIELD(k), FIELD(v),
             FIELD(key_mask), FIELD(window), FIELD(scale), FIELD(softcap), FIELD(decoder))
#undef FL_ARGS
#define FL_ARGS fl_decoder_add_mlp_args
FL_OPERATION(decoder_add_mlp, HALF_TENSORS, HALF_OPTIONS, MLP_OPTIONS, FIELD(decoder))
#undef FL_ARGS
#define FL_ARGS fl_decoder_step_args
FL_OPERATION(decoder_step, FIELD(decoder))
#undef FL_ARGS
#define FL_ARGS fl_int8_linear_args
FL_OPERATION(int8_linear, FIELD(x), INFERENCE_LINEAR(linear), FIELD(y))
#undef FL_ARGS
#define FL_ARGS fl_encoder_layer_args
FL_OPERATION(encoder_layer, FIELD(x), INFERENCE_LINEAR(query), INFERENCE_LINEAR(key), INFERENCE_LINEAR(value),
             INFERENCE_LINEAR(output), INFERENCE_LINEAR(up), INFERENCE_LINEAR(down),
             LAYER_NORM(attention_norm), LAYER_NORM(mlp_norm), FIELD(heads), FIELD(scale), FIELD(function),
             FIELD(key_mask), FIELD(key_range), FIELD(slots), FIELD(cu_seqlens), FIELD(tokens), FIELD(y))
#undef FL_ARGS
