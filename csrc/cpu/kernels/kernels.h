/* What one build of the kernels defines. Every external name ends in the build's FL_ISA, so that the builds
 * can be linked together. */
#ifndef FUSEDLM_CPU_KERNELS_H
#define FUSEDLM_CPU_KERNELS_H

#include "cpu/threads.h"

#define JOIN_(name, isa) fl_##name##_##isa
#define JOIN(name, isa) JOIN_(name, isa)
#define PER_ISA(name) JOIN(name, FL_ISA)

#define FL_DECLARE(result, name, ...) result PER_ISA(name)(const fl_call *, __VA_ARGS__);
FL_EACH_KERNEL(FL_DECLARE)
#undef FL_DECLARE

#endif
