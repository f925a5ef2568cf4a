// Entering and leaving a GPU, launching, and the table of operations.
#include "cuda/runtime/runtime.cuh"

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>

namespace fl {
namespace {

constexpr int DEFAULT_SHARED_BYTES = 48 << 10;
constexpr int KNOWN_KERNELS = 251;

struct Device {
    Gpu gpu;
    bool starts_early; // whether the code that it runs was compiled with follow_previous_kernel's wait
    void *context;     // the primary one; set last, once the device is ready
    // Kernels whose attributes are set, without and with the carve-out. A collision only sets them again.
    const void *allowed[2][KNOWN_KERNELS];
};

Device devices[MAX_GPUS];
Fault *fault;
int shared_bytes_cap, kernel_family = FL_FASTEST_KERNELS;
pthread_mutex_t setup_mutex = PTHREAD_MUTEX_INITIALIZER;

// Devices are switched through the driver: cudaSetDevice could not restore "no device", and would create a
// context on GPU 0 in a process that never uses it.
int (*get_context)(void **);
int (*set_context)(void *);
int (*get_context_device)(int *);
int (*get_stream_context)(cudaStream_t, void **);
int driver_version;

// Loading it shows whether this build has code that the GPU can run.
__global__ void probe_kernel() {}

fl_status load_driver(fl_context *context) {
    const auto is_loaded = [] {
        return get_context && set_context && get_context_device && get_stream_context;
    };
    if (is_loaded()) return FL_OK;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return fl_fail(context, FL_ERROR_BACKEND, "no NVIDIA driver could be loaded: %s", dlerror());
    get_context = (decltype(get_context))dlsym(driver, "cuCtxGetCurrent");
    set_context = (decltype(set_context))dlsym(driver, "cuCtxSetCurrent");
    get_context_device = (decltype(get_context_device))dlsym(driver, "cuCtxGetDevice");
    get_stream_context = (decltype(get_stream_context))dlsym(driver, "cuStreamGetCtx");
    if (is_loaded()) return FL_OK;
    return fl_fail(context, FL_ERROR_BACKEND,
                   "libcuda.so.1 is not an NVIDIA driver: it lacks cuCtxGetCurrent or the like");
}

// The device must be current.
fl_status describe(fl_context *context, int index, Device &device) {
    SetupGuard guard;
    int major, minor;
    const auto query = [&](int *value, cudaDeviceAttr attribute) {
        return check_cuda(context, cudaDeviceGetAttribute(value, attribute, index), "querying the GPU");
    };
    FL_TRY(query(&major, cudaDevAttrComputeCapabilityMajor));
    FL_TRY(query(&minor, cudaDevAttrComputeCapabilityMinor));
    FL_TRY(query(&device.gpu.sm_count, cudaDevAttrMultiProcessorCount));
    FL_TRY(query(&device.gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin));

    cudaFuncAttributes attributes;
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, probe_kernel))
        return fl_fail(context, FL_ERROR_BACKEND, "cuda:%d is sm_%d%d, but fusedlm was built for %s (%s)",
                       index, major, minor, FL_CUDA_ARCHITECTURES, cudaGetErrorString(error));
    if (!fault) {
        FL_TRY(check_cuda(context,
                          cudaHostAlloc(&fault, sizeof *fault, cudaHostAllocMapped | cudaHostAllocPortable),
                          "allocating pinned memory"));
        *fault = {};
    }
    FL_TRY(check_cuda(context, cudaDriverGetVersion(&driver_version), "querying the driver"));
    device.gpu.architecture = 10 * major + minor;
    device.gpu.fault = fault;
    device.starts_early = attributes.ptxVersion >= 90;
    return FL_OK;
}

fl_status prepare(fl_context *context, int index) {
    if (index < 0 || index >= MAX_GPUS)
        return fl_fail(context, FL_ERROR_VALUE, "the GPU index is %d, but must be 0 to %d", index,
                       MAX_GPUS - 1);
    Device &device = devices[index];
    if (__atomic_load_n(&device.context, __ATOMIC_ACQUIRE)) return FL_OK;

    FL_TRY(load_driver(context));
    void *previous = nullptr, *primary = nullptr;
    get_context(&previous);
    fl_status status = check_cuda(context, cudaSetDevice(index), "selecting the GPU");
    if (status == FL_OK) status = describe(context, index, device);
    get_context(&primary);
    set_context(previous);
    if (status == FL_OK) __atomic_store_n(&device.context, primary, __ATOMIC_RELEASE);
    return status;
}

fl_status take_fault(fl_context *context) {
    if (__atomic_load_n(&fault->kind, __ATOMIC_ACQUIRE) == Fault::NONE) return FL_OK;
    const int kind = __atomic_exchange_n(&fault->kind, Fault::NONE, __ATOMIC_ACQ_REL);
#define EARLIER(message)                                                                                     \
    fl_fail(context, FL_ERROR_INDEX, "in an earlier call on a GPU, " message, fault->value, fault->limit)
    switch (kind) {
    case Fault::LABEL:
        return EARLIER("target %" PRId64 " was outside the vocabulary of %" PRId64
                       " and was not ignore_index; that loss is NaN, and its gradient zero");
    case Fault::BOUNDARY:
        return EARLIER("cu_seqlens held %" PRId64
                       ", but boundaries must start at 0, never fall, and not pass the length %" PRId64
                       "; that attention is NaN, or zero if it has a gradient");
    case Fault::SEQUENCE_BOUNDARY:
        return EARLIER("cu_seqlens held %" PRId64 ", but must rise from 0 to the length %" PRId64
                       "; that convolution or delta rule gave zeros");
    case Fault::SLOT:
        return EARLIER("slots held %" PRId64
                       " for no token or for several, but must hold each number below %" PRId64
                       " once; that layer's result is wrong");
    case Fault::UNSORTED_ID:
        return EARLIER("ids held %" PRId64 " after %" PRId64 ", but must be sorted; that gradient is wrong");
    case Fault::EXPERT:
        return EARLIER("indices held %" PRId64 ", but the %" PRId64
                       " experts are numbered from 0; that slot added nothing");
    default: return FL_OK; // another thread took it
    }
#undef EARLIER
}

fl_status enter(fl_call *call) {
    FL_TRY(prepare(call->context, call->device.index));
    FL_TRY(take_fault(call->context));
    void *primary = devices[call->device.index].context;
    if (get_context(&call->previous_context) == 0) {
        if (call->previous_context == primary) return FL_OK;
        int index;
        if (call->previous_context && get_context_device(&index) == 0 && index == call->device.index)
            return FL_OK;
        if (set_context(primary) == 0) return FL_OK;
    }
    return fl_fail(call->context, FL_ERROR_BACKEND, "cuda:%d could not be made current", call->device.index);
}

fl_status leave(fl_call *call, fl_status status) {
    void *current = nullptr;
    get_context(&current);
    if (current != call->previous_context) set_context(call->previous_context);
    return status;
}

} // namespace

SetupGuard::SetupGuard() {
    pthread_mutex_lock(&setup_mutex);
    cudaThreadExchangeStreamCaptureMode(&mode);
}

SetupGuard::~SetupGuard() {
    cudaThreadExchangeStreamCaptureMode(&mode);
    pthread_mutex_unlock(&setup_mutex);
}

void *foreign_context(const fl_call *call) {
    void *current = nullptr;
    get_context(&current);
    return current == devices[call->device.index].context ? nullptr : current;
}

bool allows_graphs(const fl_call *call) {
    void *owner = nullptr;
    return !foreign_context(call) && get_stream_context(stream_of(call), &owner) == 0 &&
           owner == devices[call->device.index].context;
}

bool graphs_start_early() { return driver_version >= 12030; }

Gpu gpu_of(const fl_call *call) {
    Gpu gpu = devices[call->device.index].gpu;
    if (shared_bytes_cap > 0 && shared_bytes_cap < gpu.shared_bytes) gpu.shared_bytes = shared_bytes_cap;
    return gpu;
}

fl_kernel_family chosen_family() {
    return (fl_kernel_family)__atomic_load_n(&kernel_family, __ATOMIC_RELAXED);
}

bool prefers_hopper(const fl_call *call, bool is_faster) {
    const Gpu gpu = gpu_of(call);
    if (gpu.architecture != 90 || gpu.shared_bytes < HOPPER_SHARED_BYTES) return false;
    return chosen_family() == FL_HOPPER_KERNELS || (chosen_family() != FL_PORTABLE_KERNELS && is_faster);
}

fl_status check_cuda(fl_context *context, cudaError_t error, const char *action) {
    if (error == cudaSuccess) return FL_OK;
    return fl_fail(context, FL_ERROR_BACKEND, "CUDA failed while %s: %s", action, cudaGetErrorString(error));
}

static fl_status allow_shared_memory(const fl_call *call, const void *kernel, const Grid &grid) {
    Device &device = devices[call->device.index];
    // Two kernels share an SM only if they agree on how much of its L1 is shared memory.
    const bool carves = grid.start == EARLY && grid.shared_bytes > DEFAULT_SHARED_BYTES;
    const void **known = &device.allowed[carves][(uintptr_t)kernel / 16 % KNOWN_KERNELS];
    const bool is_primary = !foreign_context(call); // attributes belong to a context
    if (is_primary && __atomic_load_n(known, __ATOMIC_ACQUIRE) == kernel) return FL_OK;

    // Always the same limit, so that threads launching one kernel with different sizes do not race.
    cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             device.gpu.shared_bytes - grid.static_shared_bytes);
    if (error == cudaSuccess && carves)
        error =
            cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 grid.needs_l1 ? cudaSharedmemCarveoutMaxL1 : cudaSharedmemCarveoutMaxShared);
    if (error == cudaSuccess && is_primary) __atomic_store_n(known, kernel, __ATOMIC_RELEASE);
    return check_cuda(call->context, error, "reserving shared memory");
}

fl_status launch_kernel(const fl_call *call, Launch launch) {
    Grid &grid = launch.grid;
    if (grid.blocks == 0) return FL_OK;
    if (grid.blocks > INT_MAX)
        return fl_fail(call->context, FL_ERROR_VALUE,
                       "the tensors need %" PRId64 " blocks, but a GPU launches "
                       "fewer than 2^31",
                       grid.blocks);
    const int available = gpu_of(call).shared_bytes;
    if (grid.shared_bytes > 0 && grid.shared_bytes + grid.static_shared_bytes > available)
        return fl_fail(call->context, FL_ERROR_BACKEND,
                       "a kernel needs %d bytes of shared memory, but cuda:%d has %d",
                       grid.shared_bytes + grid.static_shared_bytes, call->device.index, available);
    if (grid.shared_bytes + grid.static_shared_bytes > DEFAULT_SHARED_BYTES)
        FL_TRY(allow_shared_memory(call, launch.kernel, grid));
    if (!devices[call->device.index].starts_early) grid.start = IN_TURN;
    if (call->recording) return add_to_recording(call, launch);
    return call->queue ? add_to_queue(call, launch) : launch_at_once(call, launch);
}

bool is_captured(const fl_call *call) {
    cudaStreamCaptureStatus capture;
    return cudaStreamIsCapturing(stream_of(call), &capture) || capture != cudaStreamCaptureStatusNone;
}

fl_status launch_at_once(const fl_call *call, const Launch &launch) {
    const Grid &grid = launch.grid;
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {
        .gridDim = dim3((unsigned)grid.blocks),
        .blockDim = grid.threads,
        .dynamicSmemBytes = (size_t)grid.shared_bytes,
        .stream = stream_of(call),
        .attrs = &early,
        .numAttrs = grid.start == EARLY && (graphs_start_early() || !is_captured(call)),
    };
    return check_cuda(call->context, cudaLaunchKernelExC(&config, launch.kernel, launch.arguments),
                      "launching a kernel");
}

static fl_backend make_backend() {
    fl_backend table = {};
    table.enter = enter, table.leave = leave;
    table.run_as_graph = run_as_graph, table.record = record, table.replay = replay, table.discard = discard;
    table.matmul_scratch_bytes = MATMUL_SCRATCH_BYTES;
    table.activated_matmul = fl_matmul_then_activation;
#define SET(result, name, ...) table.name = name;
    FL_EACH_KERNEL(SET)
    FL_EACH_COMPOSITE_KERNEL(SET)
    FL_EACH_GPU_KERNEL(SET)
#ifdef FL_HOPPER
    FL_EACH_HOPPER_KERNEL(SET)
    table.activated_matmul = activated_matmul;
#endif
#undef SET
    return table;
}

} // namespace fl

const fl_backend *fl_cuda_backend(void) {
    static const fl_backend backend = fl::make_backend();
    return &backend;
}

const char *fl_cuda_architectures(void) { return FL_CUDA_ARCHITECTURES; }
fl_status fl_cuda_probe(fl_context *context, int device_index) { return fl::prepare(context, device_index); }
void fl_set_cuda_shared_memory_cap(int bytes) { fl::shared_bytes_cap = bytes; }
fl_kernel_family fl_set_cuda_kernel_family(fl_kernel_family family) {
    return (fl_kernel_family)__atomic_exchange_n(&fl::kernel_family, family, __ATOMIC_RELAXED);
}
