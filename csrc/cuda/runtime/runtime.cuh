// The host side of the CUDA back end: what is known of each GPU, and how kernels are launched.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "ops/backend.h"

namespace fl {

// Where kernels report an index that the host could not check. It lives in mapped host memory, so the next
// call reads it without synchronising.
struct Fault {
    enum Kind { NONE, LABEL, BOUNDARY, SEQUENCE_BOUNDARY, SLOT, UNSORTED_ID, EXPERT };
    int64_t value, limit; // the index, and what it was compared with
    int kind;
};

struct Gpu {
    int architecture; // such as 90
    int sm_count;
    int shared_bytes; // the most that one block can have
    Fault *fault;
};

constexpr int MAX_GPUS = 64;
constexpr int STATIC_SHARED_BYTES = 1024; // the most that a kernel has beside dynamic shared memory
constexpr int HOPPER_SHARED_BYTES = 227 << 10;
constexpr size_t MATMUL_SCRATCH_BYTES = 32 << 20;

Gpu gpu_of(const fl_call *call);
fl_kernel_family chosen_family();
// Whether to run a kernel of sm90/ that could serve the call, given whether it is the faster.
bool prefers_hopper(const fl_call *call, bool is_faster);
fl_status check_cuda(fl_context *context, cudaError_t error, const char *action);

inline cudaStream_t stream_of(const fl_call *call) { return (cudaStream_t)call->context->stream; }

// A call runs in the caller's context, as torch's kernels do, if that is on its GPU: a green context has a
// default stream of its own. This is null if that is the primary context.
void *foreign_context(const fl_call *call);
// Whether the call may launch graphs, whose kernels would run outside a green context's SMs.
bool allows_graphs(const fl_call *call);
// Whether the caller is capturing the call's stream.
bool is_captured(const fl_call *call);
// Whether the driver's graphs can hold programmatic dependent launches.
bool graphs_start_early();

// Guards one-time setup: other threads wait, and a graph capture in progress is not invalidated by it.
class SetupGuard {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;

  public:
    SetupGuard();
    ~SetupGuard();
};

// ---- Launching ----

// EARLY is programmatic dependent launch (PDL): from sm_90 on, the kernel's blocks may take their places
// while the previous kernel drains, which hides the gap between short kernels.
enum Start { IN_TURN, EARLY };

struct Grid {
    int64_t blocks;
    dim3 threads;
    int shared_bytes = 0;
    Start start = IN_TURN;
    int static_shared_bytes = STATIC_SHARED_BYTES; // at most
    bool needs_l1 = false; // the SM keeps as L1 what the kernel does not use as shared memory
};

// One thread an item.
inline Grid grid_over(int64_t items, int threads = 256) {
    return {fl_ceil_div(items, threads), dim3(threads)};
}

struct Launch {
    const void *kernel;
    Grid grid;
    int count; // of the arguments
    void **arguments;
    const size_t *sizes;
};

// Checks the launch, and passes it to one of the next three.
fl_status launch_kernel(const fl_call *call, Launch launch);
fl_status launch_at_once(const fl_call *call, const Launch &launch);
fl_status add_to_queue(const fl_call *call, Launch launch);
fl_status add_to_recording(const fl_call *call, Launch launch);
// Launches what the call's queue holds, if it has one. This must precede any other use of its stream.
fl_status flush_queue(const fl_call *call);

template <typename T>
struct Exactly {
    using Type = T;
};

// An empty grid launches nothing.
template <typename... Params>
fl_status launch(const fl_call *call, void (*kernel)(Params...), Grid grid,
                 typename Exactly<Params>::Type... args) {
    void *pointers[] = {&args...};
    static constexpr size_t sizes[] = {sizeof(Params)...};
    static_assert((sizeof(Params) + ...) <= 4096, "a queue makes room for no more");
    return launch_kernel(call, {(const void *)kernel, grid, sizeof...(Params), pointers, sizes});
}

// These call `body` with a value of the C++ type of `dtype`.
template <typename Body>
fl_status with_half_type(fl_dtype dtype, Body body) {
    return dtype == FL_BFLOAT16 ? body(nv_bfloat16{}) : body(half{});
}

template <typename Body>
fl_status with_type(fl_dtype dtype, Body body) {
    return dtype == FL_FLOAT32 ? body(float{}) : with_half_type(dtype, body);
}

template <typename Body>
fl_status with_types(fl_dtype first, fl_dtype second, Body body) {
    return with_type(first, [&](auto a) { return with_type(second, [&](auto b) { return body(a, b); }); });
}

inline bool is_aligned(fl_rows x) { return fl_is_aligned(x); }

inline bool is_aligned(fl_heads x) {
    return is_aligned(fl_rows{x.data, x.batch_stride | x.seq_stride | x.head_stride, x.dtype});
}

template <typename... Operands>
bool all_aligned(Operands... operands) {
    return (is_aligned(operands) && ...);
}

// Adds up the [blocks, width] sums that a kernel's blocks left, unless `out` is absent.
fl_status sum_partials(const fl_call *call, float *partials, int64_t blocks, int64_t width, fl_rows out);

// ---- The operations; backend.h has their contracts ----

#define FL_DECLARE(result, name, ...) result name(const fl_call *, __VA_ARGS__);
FL_EACH_KERNEL(FL_DECLARE)
FL_EACH_COMPOSITE_KERNEL(FL_DECLARE)
FL_EACH_GPU_KERNEL(FL_DECLARE)
FL_EACH_HOPPER_KERNEL(FL_DECLARE)
#undef FL_DECLARE
fl_status activated_matmul(const fl_call *, const fl_activated_matmul_problem *);
fl_status run_as_graph(fl_call *, fl_work_fn *, const void *job);
fl_status record(const fl_call *, fl_work_fn *, const void *job, void **recording);
fl_status replay(const fl_call *, void *recording);
fl_status discard(const fl_call *, void *recording);

} // namespace fl
