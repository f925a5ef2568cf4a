/* Elementary functions of vectors, good to a few units in the last place. NaN gives NaN.
 * The polynomials are minimax fits for relative error. */
#ifndef FUSEDLM_CPU_ELEMENTARY_H
#define FUSEDLM_CPU_ELEMENTARY_H

#include "cpu/kernels/vector.h"

/* exp is taken as 0 below this, about 2^-100. That leaves room to multiply a result by a small factor without
 * making a subnormal number, which costs some CPUs a hundred cycles. */
#define EXP_FLOOR -69.0f

typedef struct {
    vec value, slope;
} curve;

/* Splits exp(x) into *power (1 + result), where *power is a power of two. For |x| <= 87. */
FL_INLINE vec split_exponential(vec x, vec *power) {
    /* Adding 1.5 * 2^23 rounds to an integer, and leaves that, with the exponent's bias, in the low bits. */
    const float shifter = 0x1.8p23f + 127;
    const vec shifted = x * FL_LOG2E + shifter, f = x * FL_LOG2E - (shifted - shifter);
    *power = (vec)((uvec)shifted << 23);
    /* (2^f - 1) / f on [-1/2, 1/2], to 1.1e-8 */
    vec y = 0.00015403521f * f + 0.00133907411f;
    y = y * f + 0.00961823761f;
    y = y * f + 0.0555035733f;
    y = y * f + 0.240226492f;
    y = y * f + 0.693147182f;
    return y * f;
}

/* For x <= 87. */
FL_INLINE vec exponential(vec x) {
    vec power;
    const vec value = split_exponential(x, &power) + 1;
    return if_below(x, EXP_FLOOR, splat(0), value * power);
}

/* log(x), for a normal x > 0. Near one it reads `less_one`, which is x - 1 without the rounding of x. */
FL_INLINE vec logarithm(vec x, vec less_one) {
    /* x = 2^exponent (1 + f), where 1 + f is between sqrt(1/2) and sqrt(2). */
    const ivec exponent = ((ivec)x - 0x3f3504f3) >> 23;
    const vec f = choose(exponent == 0, less_one, (vec)((uvec)x - ((uvec)exponent << 23)) - 1);
    /* log(1 + f) = 2 atanh(s), by its series, to 2e-9 */
    const vec s = f / (2 + f), square = s * s;
    vec y = (2.0f / 9) * square + 2.0f / 7;
    y = y * square + 2.0f / 5;
    y = y * square + 2.0f / 3;
    return (y * square + 2) * s + FL_LN2 * __builtin_convertvector(exponent, vec);
}

/* What a softmax subtracts from its scores: the largest, unless they are all -inf, which would give NaN. */
FL_INLINE vec softmax_shift(vec largest) { return choose(largest == -INFINITY, splat(0), largest); }

/* Built on exp(-2|x|) - 1, which stays accurate near zero. */
FL_INLINE vec hyperbolic_tangent(vec x) {
    vec power;
    const vec fraction = split_exponential(larger(splat(-40), -2 * magnitude(x)), &power);
    const vec m = power * fraction + (power - 1);
    return (vec)((uvec)magnitude(m / (m + 2)) | ((uvec)x & 0x80000000));
}

/* The slope of cap tanh(x / cap), from its value; 0 where a mask has made that -inf. */
FL_INLINE vec softcap_slope(vec capped, float cap) {
    const vec ratio = capped * (1 / cap);
    return larger(splat(0), 1 - ratio * ratio);
}

/* 1 / (1 + exp(-x)) */
FL_INLINE curve logistic(vec x) {
    const vec e = exponential(-magnitude(x)), upper = 1 / (1 + e), lower = e * upper;
    return (curve){if_below(x, 0, lower, upper), lower * upper};
}

/* (1 + erf(x / sqrt(2))) / 2 */
FL_INLINE curve normal_distribution(vec x) {
    const vec e = exponential(-0.5f * x * x), t = 1 / (1 + 0.3f * magnitude(x));
    /* The tail beyond |x|, over e t, for |x| <= 12, to 8.3e-8 */
    vec y = 0.0367413573f * t - 0.161678478f;
    y = y * t + 0.214131549f;
    y = y * t - 0.0609187372f;
    y = y * t + 0.132439524f;
    y = y * t + 0.098719433f;
    y = y * t + 0.120949037f;
    y = y * t + 0.119616278f;
    const vec tail = y * t * e;
    return (curve){if_below(x, 0, tail, 1 - tail), e * 0.3989422804014327f /* 1 / sqrt(2 pi) */};
}

/* An activation function is x times this. */
FL_INLINE curve weight_of(vec x, int function) {
    if (function == FL_SILU) return logistic(x);
    if (function == FL_GELU_ERF) return normal_distribution(x);
    if (function == FL_RELU) return (curve){choose(x > 0, splat(1), splat(0)), splat(0)};
    if (function == FL_RELU_SQUARED)
        return (curve){choose(x > 0, x, splat(0)), choose(x > 0, splat(1), splat(0))};
    /* (1 + tanh(u)) / 2 is the logistic function of 2u. */
    const float linear = 1.5957691216057308f /* 2 sqrt(2 / pi) */, cubic = linear * 0.044715f;
    const curve w = logistic(x * (linear + cubic * x * x));
    return (curve){w.value, w.slope * (linear + 3 * cubic * x * x)};
}

#endif
