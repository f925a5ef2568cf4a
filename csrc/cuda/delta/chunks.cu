#include "cuda/delta/chunks.cuh"

#include "ops/mask.h"

namespace fl::delta {
namespace {

__global__ void boundaries_kernel(const fl_sequences s, const __grid_constant__ Results results,
                                  Fault *fault) {
    bool is_wrong = false;
    for (int i = threadIdx.x; i <= s.count; i += blockDim.x) {
        const int64_t value = fl_index_at(s.cu_seqlens, i);
        if (fl_boundary_is_valid(s.cu_seqlens, i, s.seq) && (i < s.count || value == s.seq)) continue;
        if (blockIdx.x == 0) report_fault(fault, Fault::SEQUENCE_BOUNDARY, value, s.seq);
        is_wrong = true;
    }
    if (!__syncthreads_or(is_wrong)) return;
    for (const auto &[x, extent] : results.of) {
        const int64_t vectors = x.data ? (int64_t)extent.batch * extent.rows * extent.heads : 0;
        for (int64_t i = blockIdx.x; i < vectors; i += gridDim.x) {
            const int64_t token = i / extent.heads;
            for (int col = threadIdx.x; col < extent.dim; col += blockDim.x)
                store_any(fl_head_rows(x, token / extent.rows, i % extent.heads), token % extent.rows, col,
                          Vec<1>{});
        }
    }
}

} // namespace

fl_status check_boundaries(const fl_call *call, const fl_sequences &s, const Results &results) {
    if (!s.cu_seqlens.data || s.is_trusted) return FL_OK;
    const Gpu gpu = gpu_of(call);
    return launch(call, boundaries_kernel, {gpu.sm_count, dim3(128)}, s, results, gpu.fault);
}

} // namespace fl::delta
