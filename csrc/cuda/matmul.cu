// Matrix products through cuBLASLt. It is found at run time, so that the extension links to no CUDA library
// and shares the copy that torch has loaded.
#include <cublasLt.h>
#include <dlfcn.h>

#include "cuda/runtime.cuh"

#define CUBLAS_FUNCTIONS(X)                                                                                  \
    X(Create);                                                                                               \
    X(GetStatusString);                                                                                      \
    X(Matmul);                                                                                               \
    X(MatmulAlgoGetHeuristic);                                                                               \
    X(MatmulDescCreate);                                                                                     \
    X(MatmulDescSetAttribute);                                                                               \
    X(MatmulDescDestroy);                                                                                    \
    X(MatmulPreferenceCreate);                                                                               \
    X(MatmulPreferenceSetAttribute);                                                                         \
    X(MatmulPreferenceDestroy);                                                                              \
    X(MatrixLayoutCreate);                                                                                   \
    X(MatrixLayoutDestroy)

namespace fl {
namespace {

struct {
#define DECLARE(name) decltype(&cublasLt##name) name
    CUBLAS_FUNCTIONS(DECLARE);
} lt;

// When alpha lives on the device, beta must too.
__device__ float zero_and_one[2] = {0, 1};

struct Handle {
    float *betas;
    cublasLtHandle_t handle; // set last
} handles[MAX_GPUS];

fl_status check(const fl_call *call, cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return FL_OK;
    return fl_fail(call->context, FL_ERROR_BACKEND, "cuBLASLt failed: %s", lt.GetStatusString(status));
}

void *open_library() {
    const int modes[] = {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW};
    const char *names[] = {"libcublasLt.so.13", "libcublasLt.so.12"};
    for (int mode : modes)
        for (const char *name : names)
            if (void *library = dlopen(name, mode)) return library;
    return nullptr;
}

// Once for the process: a handle must not meet another version's functions.
fl_status load_functions(const fl_call *call) {
    static bool loaded;
    if (loaded) return FL_OK;
    void *library = open_library();
    if (!library)
        return fl_fail(call->context, FL_ERROR_BACKEND,
                       "the head needs cuBLASLt 12 or 13; import torch first, or "
                       "put libcublasLt on LD_LIBRARY_PATH");
#define RESOLVE(name)                                                                                        \
    if (!(lt.name = (decltype(lt.name))dlsym(library, "cublasLt" #name)))                                    \
    return fl_fail(call->context, FL_ERROR_BACKEND, "cuBLASLt lacks cublasLt" #name)
    CUBLAS_FUNCTIONS(RESOLVE);
    loaded = true;
    return FL_OK;
}

fl_status prepare(const fl_call *call, Handle &own) {
    if (__atomic_load_n(&own.handle, __ATOMIC_ACQUIRE)) return FL_OK;
    SetupGuard guard;
    if (own.handle) return FL_OK;
    FL_TRY(load_functions(call));
    cublasLtHandle_t handle;
    FL_TRY(check_cuda(call->context, cudaGetSymbolAddress((void **)&own.betas, zero_and_one),
                      "loading constants"));
    FL_TRY(check(call, lt.Create(&handle)));
    __atomic_store_n(&own.handle, handle, __ATOMIC_RELEASE);
    return FL_OK;
}

// cuBLAS is column-major, so it is asked for c^T = b^T a^T: its A is our b, and its B our a.
struct Product {
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatmulPreference_t preference = nullptr;
    cublasLtMatrixLayout_t a = nullptr, b = nullptr, c = nullptr;

    ~Product() {
        if (operation) lt.MatmulDescDestroy(operation);
        if (preference) lt.MatmulPreferenceDestroy(preference);
        if (a) lt.MatrixLayoutDestroy(a);
        if (b) lt.MatrixLayoutDestroy(b);
        if (c) lt.MatrixLayoutDestroy(c);
    }
};

fl_status describe_matrix(const fl_call *call, fl_rows x, int64_t rows, int64_t cols, bool transposed,
                          cublasLtMatrixLayout_t *layout) {
    const cudaDataType type = x.dtype == FL_FLOAT32   ? CUDA_R_32F
                              : x.dtype == FL_FLOAT16 ? CUDA_R_16F
                                                      : CUDA_R_16BF;
    return check(call, lt.MatrixLayoutCreate(layout, type, transposed ? rows : cols, transposed ? cols : rows,
                                             x.stride));
}

uint32_t alignment_of(fl_rows x) {
    const uintptr_t bits = (uintptr_t)x.data | x.stride * fl_float_bytes(x.dtype) | 256;
    return (uint32_t)(bits & -bits);
}

fl_status describe(const fl_call *call, const fl_matmul_problem &p, Product &product) {
    FL_TRY(describe_matrix(call, p.a, p.m, p.k, p.a_transposed, &product.a));
    FL_TRY(describe_matrix(call, p.b, p.k, p.n, p.b_transposed, &product.b));
    FL_TRY(describe_matrix(call, p.c, p.m, p.n, false, &product.c));

    const bool tf32 = p.allow_tf32 && p.a.dtype == FL_FLOAT32;
    FL_TRY(check(call,
                 lt.MatmulDescCreate(&product.operation,
                                     tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F)));
    const auto set = [&](cublasLtMatmulDescAttributes_t name, int32_t value) {
        return check(call, lt.MatmulDescSetAttribute(product.operation, name, &value, sizeof value));
    };
    FL_TRY(set(CUBLASLT_MATMUL_DESC_TRANSA, p.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    FL_TRY(set(CUBLASLT_MATMUL_DESC_TRANSB, p.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
    FL_TRY(set(CUBLASLT_MATMUL_DESC_POINTER_MODE,
               p.alpha ? CUBLASLT_POINTER_MODE_DEVICE : CUBLASLT_POINTER_MODE_HOST));

    FL_TRY(check(call, lt.MatmulPreferenceCreate(&product.preference)));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
        return check(call, lt.MatmulPreferenceSetAttribute(product.preference, name, &value, sizeof value));
    };
    FL_TRY(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{MATMUL_SCRATCH_BYTES}));
    // A product split along k must add its parts in float32.
    FL_TRY(
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
    FL_TRY(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(p.b)));
    FL_TRY(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(p.a)));
    FL_TRY(prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(p.c)));
    return prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(p.c));
}

} // namespace

fl_status matmul(const fl_call *call, const fl_matmul_problem *p) {
    Handle &own = handles[call->device.index];
    FL_TRY(prepare(call, own));
    Product product;
    FL_TRY(describe(call, *p, product));

    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    FL_TRY(
        check(call, lt.MatmulAlgoGetHeuristic(own.handle, product.operation, product.b, product.a, product.c,
                                              product.c, product.preference, 1, &best, &found)));
    if (!found) return check(call, CUBLAS_STATUS_NOT_SUPPORTED);

    static const float host_betas[] = {0, 1};
    const float *alpha = p->alpha ? p->alpha : &host_betas[1];
    const float *beta = (p->alpha ? own.betas : host_betas) + p->accumulate;
    return check(call, lt.Matmul(own.handle, product.operation, alpha, p->b.data, product.b, p->a.data,
                                 product.a, beta, p->c.data, product.c, p->c.data, product.c, &best.algo,
                                 p->scratch, MATMUL_SCRATCH_BYTES, stream_of(call)));
}

} // namespace fl
