/* The CPU back end. Files here are compiled once; those in kernels/, once for each instruction set. */
#ifndef FUSEDLM_CPU_H
#define FUSEDLM_CPU_H

#include "ops/backend.h"

extern const fl_backend fl_backend_portable, fl_backend_avx2, fl_backend_avx512;

/* Whether this CPU has vpdpbusd for registers of this many bits. */
bool fl_cpu_has_vnni(int bits);

/* Norms, rotates and scales the new q and k of a decode step, where they lie. */
fl_status fl_cpu_prepare_token(const fl_call *call, const fl_cached_attention_problem *p);

#define FL_DECLARE(result, name, ...) result fl_cpu_##name(const fl_call *, __VA_ARGS__);
FL_EACH_COMPOSITE_KERNEL(FL_DECLARE)
#undef FL_DECLARE

#endif
