/* Tensor views, statuses, and the context of a call. A part of fusedlm.h. */
#ifndef FUSEDLM_API_TENSOR_H
#define FUSEDLM_API_TENSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FL_API __attribute__((visibility("default")))
#define FL_MAX_DIMS 8

typedef enum {
    FL_OK,
    FL_NEEDS_WORKSPACE, /* nothing ran; call again with fl_context.workspace_bytes of workspace */
    FL_ERROR_VALUE,     /* a shape, device or option is wrong */
    FL_ERROR_TYPE,      /* a dtype is wrong, or a required tensor is missing */
    FL_ERROR_LAYOUT,    /* strides or alignment; a contiguous copy of fl_context.culprit would do */
    FL_ERROR_INDEX,     /* indices are wrong; on CUDA, those of an earlier call, whose kernel found it */
    FL_ERROR_BACKEND,   /* the device, its libraries or the matmul callback failed */
} fl_status;

typedef enum {
    FL_FLOAT32,
    FL_BFLOAT16,
    FL_FLOAT16,
    FL_INT32,
    FL_INT64,
    FL_BOOL,
    FL_UINT8,
    FL_INT8,
    FL_FLOAT8_E4M3,
    FL_FLOAT8_E8M0
} fl_dtype;

typedef struct {
    enum { FL_CPU, FL_CUDA } type;
    int index;
} fl_device;

/* Strides count elements. Those of dimensions of size one are ignored. */
typedef struct {
    void *data;
    fl_dtype dtype;
    fl_device device;
    bool read_only;
    int ndim;
    int64_t shape[FL_MAX_DIMS];
    int64_t stride[FL_MAX_DIMS];
} fl_tensor;

/* c = alpha a b, added to c if `accumulate`, on the CPU. c has a's dtype or float32. True on success. */
typedef bool fl_matmul_fn(void *user, const fl_tensor *a, const fl_tensor *b, const fl_tensor *c, float alpha,
                          bool accumulate);

typedef struct {
    /* Set by the caller. */
    const fl_tensor *workspace; /* optional: contiguous uint8 scratch on the operation's device */
    void *stream;               /* CUDA: the cudaStream_t to launch on */
    unsigned no_split_k;        /* CUDA: cuBLASLt may not split K for operands of dtype d if bit d is set */
    int threads;                /* CPU: the most threads to use */
    fl_matmul_fn *matmul;       /* CPU: needed by whatever multiplies matrices */
    void *matmul_user;
    /* Set by the operation. */
    size_t workspace_bytes;   /* with FL_NEEDS_WORKSPACE */
    const fl_tensor *culprit; /* with FL_ERROR_LAYOUT */
    char error[384];          /* with any error */
} fl_context;

#endif
