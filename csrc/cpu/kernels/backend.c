/* One build of the kernels, as a back end. */
#include "cpu/cpu.h"
#include "cpu/kernels/kernels.h"

#define OF_THIS_BUILD(result, name, ...) .name = PER_ISA(name),
#define OF_ALL_BUILDS(result, name, ...) .name = fl_cpu_##name,

const fl_backend PER_ISA(backend) = {.activated_matmul = fl_matmul_then_activation,
                                     FL_EACH_KERNEL(OF_THIS_BUILD) FL_EACH_COMPOSITE_KERNEL(OF_ALL_BUILDS)};
