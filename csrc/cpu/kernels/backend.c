/* One build of the kernels, as a back end. */
#include "cpu/cpu.h"
#include "cpu/kernels/kernels.h"

const fl_backend PER_ISA(backend) = {
    .norm_forward = PER_ISA(norm_forward),
    .norm_backward = PER_ISA(norm_backward),
    .rope = PER_ISA(rope),
    .head_norm = PER_ISA(head_norm),
    .dropout = PER_ISA(dropout),
    .copy = PER_ISA(copy),
    .activation = PER_ISA(activation),
    .clamped_swiglu = PER_ISA(clamped_swiglu),
    .attention_forward = PER_ISA(attention_forward),
    .attention_backward = PER_ISA(attention_backward),
    .loss = PER_ISA(loss),
    .loss_total = PER_ISA(loss_total),
    .rescale = PER_ISA(rescale),
    .column_sum = PER_ISA(column_sum),
    .fake_quantize = PER_ISA(fake_quantize),
    .absolute_max = PER_ISA(absolute_max),
    .histogram = PER_ISA(histogram),
    .quantize = PER_ISA(quantize),
    .int8_matmul = PER_ISA(int8_matmul),
    .add_norm = PER_ISA(add_norm),
    .pack_rows = PER_ISA(pack_rows),
    .matmul = fl_cpu_matmul,
    .activated_matmul = fl_matmul_then_activation,
    .suits_matvec = PER_ISA(suits_matvec),
    .matvec = PER_ISA(matvec),
    .cached_attention = fl_cpu_cached_attention,
    .embed = PER_ISA(embed),
    .draw = PER_ISA(draw),
};
