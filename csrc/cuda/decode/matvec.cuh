// What the kernels behind `matvec` share. matvec.cu chooses between them.
#pragma once

#include "cuda/elementwise/activation.cuh"

namespace fl {

FL_DEVICE float activated(int function, float x) {
    if (function == FL_SILU) return activate<FL_SILU>(x).value;
    if (function >= FL_RELU)
        return function == FL_RELU ? activate<FL_RELU>(x).value : activate<FL_RELU_SQUARED>(x).value;
    return function == FL_GELU_TANH ? activate<FL_GELU_TANH>(x).value : activate<FL_GELU_ERF>(x).value;
}

inline bool is_packed(const fl_matvec_problem &p) { return p.parts[0].packed.codes; }

// LoRA's down projections, times their scales: t is [rows, ranks], with each part's from its `first`.
struct Adapters {
    float *t;
    int ranks, first[4];

    FL_DEVICE float term(const fl_matvec_problem &p, int part, int row, int output) const {
        const fl_weights &own = p.parts[part];
        float sum = 0;
#pragma unroll 2
        for (int i = 0; i < (int)own.rank; i += WIDE) {
            const Vec<WIDE> b = load_any<WIDE>(own.b, output, i);
            const Vec<WIDE> down = load<float, WIDE>({t, ranks, FL_FLOAT32}, row, first[part] + i);
            UNROLLED (j, WIDE) sum += b[j] * down[j];
        }
        return sum;
    }
};

inline Adapters adapters_of(const fl_matvec_problem &p) {
    Adapters a = {};
    for (int i = 0; i < p.part_count; i++) a.first[i] = a.ranks, a.ranks += (int)p.parts[i].rank;
    return a;
}

// The caller has checked that the rows of x and of float weights are whole, aligned packs of 16-bit elements.
bool suits_lora_down(const fl_matvec_problem &);
bool suits_four_bit_matvec(const fl_call *, const fl_matvec_problem &);
bool suits_skinny_gemm(const fl_call *, const fl_matvec_problem &);
fl_status lora_down(const fl_call *, const fl_matvec_problem &, const Adapters &);
fl_status four_bit_matvec(const fl_call *, const fl_matvec_problem &, const Adapters &);
fl_status skinny_gemm(const fl_call *, const fl_matvec_problem &, const Adapters &);

} // namespace fl
