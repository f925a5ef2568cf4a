// Describes tensors to TMA, through the driver. That needs a current context, which a new thread, such as
// autograd's, has only once the back end's `enter` has run.
#include <cuda.h>
#include <dlfcn.h>

#include "cuda/sm90/ptx.cuh"

namespace fl::sm90 {

fl_status map_heads(const fl_call *call, fl_heads x, Extent extent, int box_rows, TensorMap *map) {
    static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && alignof(TensorMap) >= alignof(CUtensorMap));
    static void *found;
    void *encode = __atomic_load_n(&found, __ATOMIC_RELAXED);
    if (!encode) {
        encode = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled");
        if (!encode)
            return fl_fail(call->context, FL_ERROR_BACKEND, "the driver lacks cuTensorMapEncodeTiled");
        __atomic_store_n(&found, encode, __ATOMIC_RELAXED);
    }

    // A dimension of size one arrives with a stride of zero.
    const auto bytes = [](int64_t stride) { return (cuuint64_t)fl_max(2 * stride, 16); };
    const cuuint64_t sizes[] = {(cuuint64_t)extent.dim, (cuuint64_t)extent.rows, (cuuint64_t)extent.heads,
                                (cuuint64_t)extent.batch};
    const cuuint64_t strides[] = {bytes(x.seq_stride), bytes(x.head_stride), bytes(x.batch_stride)};
    const cuuint32_t box[] = {64, (cuuint32_t)box_rows, 1, 1}, steps[] = {1, 1, 1, 1};
    const CUresult result = ((decltype(&cuTensorMapEncodeTiled))encode)(
        (CUtensorMap *)map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, x.data, sizes, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result == CUDA_SUCCESS) return FL_OK;
    return fl_fail(call->context, FL_ERROR_BACKEND, "CUDA failed while describing a tensor: driver error %d",
                   result);
}

} // namespace fl::sm90
