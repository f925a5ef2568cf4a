// Records a sequence of launches as a CUDA graph, which the host can then repeat for the price of one.
#include "cuda/runtime.cuh"

namespace fl {

// On a stream of its own, since the caller's may be the legacy one, which cannot be captured.
fl_status record(const fl_call *call, fl_work_fn *work, const void *job, void **recording) {
    fl_context context = *call->context;
    fl_call captured = *call;
    captured.context = &context;
    FL_TRY(check_cuda(call->context,
                      cudaStreamCreateWithFlags((cudaStream_t *)&context.stream, cudaStreamNonBlocking),
                      "creating a stream"));

    cudaGraph_t graph = nullptr;
    fl_status status = FL_OK;
    cudaError_t error = cudaStreamBeginCapture(stream_of(&captured), cudaStreamCaptureModeRelaxed);
    if (error == cudaSuccess) {
        status = work(&captured, job);
        error = cudaStreamEndCapture(stream_of(&captured), &graph);
    }
    if (error == cudaSuccess && status == FL_OK)
        error = cudaGraphInstantiate((cudaGraphExec_t *)recording, graph, 0);
    if (graph) cudaGraphDestroy(graph);
    cudaStreamDestroy(stream_of(&captured));

    // Another thread spoils a capture by synchronising the device.
    if (error == cudaErrorStreamCaptureInvalidated) return FL_OK;
    if (status != FL_OK) return fl_fail(call->context, status, "%s", context.error);
    return check_cuda(call->context, error, "recording a graph");
}

fl_status replay(const fl_call *call, void *recording) {
    return check_cuda(call->context, cudaGraphLaunch((cudaGraphExec_t)recording, stream_of(call)),
                      "replaying a graph");
}

// Replays that have been launched still finish.
fl_status discard(const fl_call *call, void *recording) {
    return check_cuda(call->context, cudaGraphExecDestroy((cudaGraphExec_t)recording), "destroying a graph");
}

} // namespace fl
