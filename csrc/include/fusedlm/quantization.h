/* Simulated and real int8, and the encoder layer. A part of fusedlm.h. */
#ifndef FUSEDLM_API_QUANTIZATION_H
#define FUSEDLM_API_QUANTIZATION_H

#include "fusedlm/layer.h"

/* ---- Symmetric int8 quantisation, simulated ----
 * y = step * clamp(round(x / step), -128, 127), where step = max(amax / 127, the least normal float32).
 * Ties round to even. This is ONNX's QuantizeLinear then DequantizeLinear, bit for bit, but NaN stays NaN.
 * The gradient passes where |x| <= amax, and is zero elsewhere. */

typedef struct {
    const fl_tensor *x;    /* float [..., width] */
    const fl_tensor *amax; /* float32: a scalar, or [...] for a range a row */
    const fl_tensor *y;    /* out: like x */
} fl_fake_quantize_forward_args;

typedef struct {
    const fl_tensor *dy, *x, *amax;
    const fl_tensor *dx; /* out */
} fl_fake_quantize_backward_args;

FL_API fl_status fl_fake_quantize_forward(fl_context *context, const fl_fake_quantize_forward_args *args);
FL_API fl_status fl_fake_quantize_backward(fl_context *context, const fl_fake_quantize_backward_args *args);

/* ---- Calibration: statistics of |x| over the elements that the mask keeps ---- */

typedef struct {
    const fl_tensor *x;    /* float [..., width] */
    const fl_tensor *mask; /* optional, bool [..., 1] or [..., width]: false leaves a row or an element out */
    const fl_tensor *amax; /* out: float32, a scalar or [...]; NaN if any element is; 0 of none */
} fl_absolute_max_args;

/* An element adds one to counts[floor(|x| / bin_width)], or to the last bin if it lies beyond. NaN adds
 * nothing. */
typedef struct {
    const fl_tensor *x, *mask;
    float bin_width;
    const fl_tensor *counts; /* in and out: int64 [bins] */
} fl_histogram_args;

FL_API fl_status fl_absolute_max(fl_context *context, const fl_absolute_max_args *args);
FL_API fl_status fl_histogram(fl_context *context, const fl_histogram_args *args);

/* ---- A Linear for inference, in int8 or in float ----
 * In int8, x is rounded to levels as above, with input_step as the step. Then
 * y = (x's levels weight^T) * input_step * weight_step + bias, where the sums are exact. A row of x that
 * holds NaN gives a row of NaN.
 *
 * An int8 weight is [out, chunks, FL_LEVELS_ALIGNMENT], and its scales are weight_step. Zeros must fill each
 * row's last chunk: that is not checked, and they multiply whatever the workspace held. */

#define FL_LEVELS_ALIGNMENT 16
#define FL_MAX_INT8_INPUTS 65536

typedef struct {
    const fl_tensor *x;          /* float [..., in] */
    fl_linear_parameters linear; /* in int8 */
    const fl_tensor *y;          /* out: [..., out], x's dtype */
} fl_int8_linear_args;

FL_API fl_status fl_int8_linear(fl_context *context, const fl_int8_linear_args *args);

/* ---- An encoder layer, for inference ----
 * h = LayerNorm(x + output(attention(query(x), key(x), value(x))));  y = LayerNorm(h + down(f(up(h))))
 * Each Linear is in int8 or in float by itself. Every float tensor but the steps has x's dtype.
 *
 * With `slots`, padding is skipped: each token that has a slot takes that row among `tokens` packed ones,
 * which cu_seqlens divides into sequences. A token whose slot is not in [0, tokens) gets zeros. A row that
 * is not taken by exactly one token is FL_ERROR_INDEX. A token that is not finite gives NaN in every
 * token with a slot in its row of the batch, and in no other. */

#define FL_MAX_ENCODER_WIDTH 16384

typedef struct {
    const fl_tensor *x; /* float [batch, seq, width]; on CUDA, 16-bit */
    fl_linear_parameters query, key, value, output, up, down;
    fl_norm_parameters attention_norm, mlp_norm; /* LayerNorms with a weight and a bias */
    int64_t heads;                               /* each of width / heads channels, as attention takes them */
    float scale;
    int64_t function;
    const fl_tensor *key_mask, *key_range; /* optional, as for attention; not with slots */
    const fl_tensor *slots;                /* optional, int32 [batch, seq] */
    const fl_tensor *cu_seqlens;           /* with slots */
    int64_t tokens;                        /* with slots */
    const fl_tensor *y;                    /* out: like x */
} fl_encoder_layer_args;

FL_API fl_status fl_encoder_layer(fl_context *context, const fl_encoder_layer_args *args);

#endif
