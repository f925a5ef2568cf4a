// Graphs are built node by node. Capturing a stream would make a device-wide wait fail in every other thread.
#pragma once

#include <string.h>

#include "cuda/runtime/runtime.cuh"

namespace fl {

// What a launch needs in order to outlive its caller: pointers to its arguments, then their values.
inline size_t argument_bytes(const Launch &launch) {
    size_t bytes = launch.count * sizeof(void *);
    for (int i = 0; i < launch.count; i++) bytes += launch.sizes[i];
    return bytes;
}

inline Launch with_arguments_in(void *memory, Launch launch) {
    void **arguments = (void **)memory;
    char *value = (char *)(arguments + launch.count);
    for (int i = 0; i < launch.count; value += launch.sizes[i++])
        arguments[i] = memcpy(value, launch.arguments[i], launch.sizes[i]);
    launch.arguments = arguments;
    return launch;
}

inline cudaKernelNodeParams parameters_of(const Launch &l) {
    return {(void *)l.kernel, dim3((unsigned)l.grid.blocks),
            l.grid.threads,   (unsigned)l.grid.shared_bytes,
            l.arguments,      nullptr};
}

// Adds a node that follows `previous`, which is null for the first, as it would in a stream.
cudaError_t append_node(cudaGraph_t graph, cudaGraphNode_t previous, const Launch &launch,
                        cudaGraphNode_t *node);

// A cuBLASLt call with its descriptors made. Its kernels cannot be nodes, so it runs between graphs.
// The recording takes it over even on failure.
fl_status add_gemm_to_recording(const fl_call *call, void *gemm);
fl_status run_gemm(const fl_call *call, void *gemm);
void free_gemm(void *gemm);

} // namespace fl
