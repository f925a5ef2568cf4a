// What the two kernels behind `matvec` share. matvec.cu chooses between them.
#pragma once

#include "cuda/elementwise/activation.cuh"

namespace fl {

FL_DEVICE float activated(int function, float x) {
    if (function == FL_SILU) return activate<FL_SILU>(x).value;
    if (function >= FL_RELU)
        return function == FL_RELU ? activate<FL_RELU>(x).value : activate<FL_RELU_SQUARED>(x).value;
    return function == FL_GELU_TANH ? activate<FL_GELU_TANH>(x).value : activate<FL_GELU_ERF>(x).value;
}

// The caller has checked that the rows of x and of the weights are whole, aligned packs of 16-bit elements.
bool suits_skinny_gemm(const fl_call *, const fl_matvec_problem &);
fl_status skinny_gemm(const fl_call *, const fl_matvec_problem &);

} // namespace fl
