/* The C API of fusedlm: tensor views and options in, a status out.
 *
 * Every operation checks all of its arguments before it touches memory, runs on the device that holds them,
 * and never allocates, synchronises or writes to an input. A tensor marked "optional" may be NULL.
 * "Float" means float32, bfloat16 or float16; sums are always taken in float32. */
#ifndef FUSEDLM_H
#define FUSEDLM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "fusedlm/delta.h"
#include "fusedlm/divergence.h"
#include "fusedlm/experts.h"
#include "fusedlm/generation.h"
#include "fusedlm/layer.h"
#include "fusedlm/loss.h"
#include "fusedlm/operations.h"
#include "fusedlm/quantization.h"
#include "fusedlm/tensor.h"

/* ---- What this build and machine offer. The setters act on the whole process. ---- */

FL_API const char *fl_dtype_name(fl_dtype dtype);
FL_API size_t fl_dtype_bytes(fl_dtype dtype);

/* The instruction sets that this CPU runs, best first; NULL past the last. */
FL_API const char *fl_cpu_isa_available(int index);
FL_API const char *fl_cpu_isa(void);
FL_API bool fl_set_cpu_isa(const char *name);

/* The architectures compiled in, such as "sm_80 sm_90 compute_80"; empty without CUDA. */
FL_API const char *fl_cuda_architectures(void);
/* FL_OK if the kernels can run on this GPU; otherwise the context says why not. */
FL_API fl_status fl_cuda_probe(fl_context *context, int device_index);
/* Makes kernels choose tiles as if a block had at most this much shared memory; 0 lifts the cap. */
FL_API void fl_set_cuda_shared_memory_cap(int bytes);

/* By default attention and GEMMs get the fastest kernels that can serve them; the other settings force a
 * choice where there is one. */
typedef enum {
    FL_FASTEST_KERNELS,
    FL_PORTABLE_KERNELS,
    FL_HOPPER_KERNELS,
    FL_DECODE_KERNELS
} fl_kernel_family;
/* Returns the previous setting. */
FL_API fl_kernel_family fl_set_cuda_kernel_family(fl_kernel_family family);

#ifdef __cplusplus
}
#endif
#endif
