/* The CPU back end. Files here are compiled once; those in kernels/, once for each instruction set. */
#ifndef FUSEDLM_CPU_H
#define FUSEDLM_CPU_H

#include "ops/backend.h"

extern const fl_backend fl_backend_portable, fl_backend_avx2, fl_backend_avx512;

/* Whether this CPU has vpdpbusd for registers of this many bits. */
bool fl_cpu_has_vnni(int bits);

fl_status fl_cpu_matmul(const fl_call *call, const fl_matmul_problem *p);
fl_status fl_cpu_cached_attention(const fl_call *call, const fl_cached_attention_problem *p);

#endif
