/* Linked in place of csrc/cuda when there is no nvcc. */
#include "ops/backend.h"

const fl_backend *fl_cuda_backend(void) { return NULL; }
const char *fl_cuda_architectures(void) { return ""; }
void fl_set_cuda_shared_memory_cap(int bytes) { (void)bytes; }

fl_kernel_family fl_set_cuda_kernel_family(fl_kernel_family family) {
    static fl_kernel_family preferred;
    return __atomic_exchange_n(&preferred, family, __ATOMIC_RELAXED);
}

fl_status fl_cuda_probe(fl_context *context, int device_index) {
    return fl_fail(
        context, FL_ERROR_BACKEND,
        "fusedlm was built without CUDA, so it has no kernels for cuda:%d; reinstall it with nvcc on PATH",
        device_index);
}
