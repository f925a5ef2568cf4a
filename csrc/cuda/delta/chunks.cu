#include "cuda/delta/chunks.cuh"

#include "ops/mask.h"

namespace fl::delta {
namespace {

__global__ void boundaries_kernel(const fl_sequences s, Fault *fault) {
    const int64_t i = thread_in_grid();
    if (i > s.count) return;
    const int64_t value = fl_index_at(s.cu_seqlens, i);
    if (!fl_boundary_is_valid(s.cu_seqlens, (int)i, s.seq) || (i == s.count && value != s.seq))
        report_fault(fault, Fault::SEQUENCE_BOUNDARY, value, s.seq);
}

} // namespace

fl_status check_boundaries(const fl_call *call, const fl_sequences &s) {
    return launch(call, boundaries_kernel, grid_over(s.cu_seqlens.data ? s.count + 1 : 0), s,
                  gpu_of(call).fault);
}

} // namespace fl::delta
