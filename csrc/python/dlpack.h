/* The parts of the DLPack 1.x ABI that fusedlm reads, declared from the specification. */
#ifndef FUSEDLM_DLPACK_H
#define FUSEDLM_DLPACK_H

#include <stdint.h>

enum { DL_MAJOR_VERSION = 1, DL_MINOR_VERSION = 3 };
enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_COMPLEX = 5, DL_BOOL = 6 };
enum { DL_FLOAT8_E4M3FN = 10, DL_FLOAT8_E8M0FNU = 14 };
enum { DL_FLAG_READ_ONLY = 1, DL_FLAG_IS_COPIED = 2 };

typedef struct {
    uint32_t major, minor;
} dl_version;

typedef struct {
    void *data;
    struct {
        int32_t device_type, device_id;
    } device;
    int32_t ndim;
    struct {
        uint8_t code, bits;
        uint16_t lanes;
    } dtype;
    int64_t *shape;
    int64_t *strides; /* NULL means contiguous */
    uint64_t byte_offset;
} dl_tensor;

/* In a capsule named "dltensor". */
typedef struct dl_managed {
    dl_tensor dl_tensor;
    void *manager_ctx;
    void (*deleter)(struct dl_managed *);
} dl_managed;

/* In a capsule named "dltensor_versioned". */
typedef struct dl_managed_versioned {
    dl_version version;
    void *manager_ctx;
    void (*deleter)(struct dl_managed_versioned *);
    uint64_t flags;
    dl_tensor dl_tensor;
} dl_managed_versioned;

/* In a capsule named "dlpack_exchange_api", the class attribute __dlpack_c_exchange_api__. The functions
 * return zero, or set a Python exception. */
typedef struct dl_exchange_api {
    struct {
        dl_version version;
        struct dl_exchange_api *prev_api;
    } header;
    void (*managed_tensor_allocator)(void);
    void (*managed_tensor_from_py_object_no_sync)(void);
    void (*managed_tensor_to_py_object_no_sync)(void);
    int (*dltensor_from_py_object_no_sync)(void *object, dl_tensor *out); /* may be NULL */
    int (*current_work_stream)(int32_t device_type, int32_t device_id, void **stream);
} dl_exchange_api;

#endif
