// FP8 codes, for the cast kernels and for any kernel that casts what it stores. ops/fp8.h has the recipe.
#pragma once

#include "cuda/vector.cuh"
#include "ops/fp8.h"

namespace fl {

FL_DEVICE uint32_t codes_of(float a, float b, float c, float d, int format) {
#if __CUDA_ARCH__ >= 890
#define CONVERT(type)                                                                                        \
    asm("{ .reg .b16 low, high; cvt.rn.satfinite." type ".f32 low, %2, %1;"                                  \
        "cvt.rn.satfinite." type ".f32 high, %4, %3; mov.b32 %0, {low, high}; }"                             \
        : "=r"(word)                                                                                         \
        : "f"(a), "f"(b), "f"(c), "f"(d))
    uint32_t word;
    if (format == FL_E4M3)
        CONVERT("e4m3x2");
    else
        CONVERT("e5m2x2");
    return word;
#undef CONVERT
#else // a newer card is running the code for sm_80
    return fl_fp8_code(a, format) | fl_fp8_code(b, format) << 8 | fl_fp8_code(c, format) << 16 |
           fl_fp8_code(d, format) << 24;
#endif
}

// Turns infinity into NaN, which fmaxf ignores and the conversion keeps.
template <int N>
FL_DEVICE Vec<N> measured(Vec<N> x, float &largest) {
    UNROLLED (i, N) x[i] = fmaf(x[i], 0, x[i]), largest = fmaxf(largest, fabsf(x[i]));
    return x;
}

FL_DEVICE uint8_t encode(Vec<1> x, float inverse, int format) {
    return (uint8_t)codes_of(x[0] * inverse, 0, 0, 0, format);
}

FL_DEVICE uint2 encode(Vec<WIDE> x, float inverse, int format) {
    UNROLLED (i, WIDE) x[i] *= inverse;
    return {codes_of(x[0], x[1], x[2], x[3], format), codes_of(x[4], x[5], x[6], x[7], format)};
}

// A thread's part in a fused cast: store(to, values) is `to = values`, and writes their codes too if there is
// a cast. The largest value is noted at the end of the scope. Make one only after follow_previous_kernel().
template <int FORMAT>
class CastingStore {
    const fl_fused_cast &cast;
    float inverse = 0, largest = 0;

  public:
    FL_DEVICE explicit CastingStore(const fl_fused_cast &cast) : cast(cast) {
        if (cast.codes) inverse = fl_power_of_two(-cast.notes->exponent);
    }

    template <typename T, int N>
    FL_DEVICE void operator()(Pack<T, N> &to, Pack<T, N> values) {
        to = values;
        if (!cast.codes) return;
        auto codes = encode(measured(unpack(values), largest), inverse, FORMAT);
        *(decltype(codes) *)(cast.codes + ((const T *)&to - (const T *)cast.matrix)) = codes;
    }

    // A stale read only costs an atomic that changes nothing.
    FL_DEVICE ~CastingStore() {
        if (!cast.codes) return;
        const unsigned lanes = __activemask(), bits = __reduce_max_sync(lanes, __float_as_uint(largest));
        if (bits > cast.notes->largest && __float_as_uint(largest) == bits)
            atomicMax(&cast.notes->largest, bits);
    }
};

// Calls body(store). In a GEMM's epilogue, a branch for each pack would slow the calls that have no cast.
template <int FORMAT, typename Body>
FL_DEVICE void with_store(const fl_fused_cast &cast, Body body) {
    if (cast.codes)
        body(CastingStore<FORMAT>(cast));
    else
        body(PlainStore{});
}

} // namespace fl
