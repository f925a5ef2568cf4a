/* What one build of the kernels defines. Every external name ends in the build's FL_ISA, so that the builds
 * can be linked together. */
#ifndef FUSEDLM_CPU_KERNELS_H
#define FUSEDLM_CPU_KERNELS_H

#include "cpu/threads.h"

#define JOIN_(name, isa) fl_##name##_##isa
#define JOIN(name, isa) JOIN_(name, isa)
#define PER_ISA(name) JOIN(name, FL_ISA)

fl_status PER_ISA(norm_forward)(const fl_call *, const fl_norm_forward_problem *);
fl_status PER_ISA(norm_backward)(const fl_call *, const fl_norm_backward_problem *);
fl_status PER_ISA(rope)(const fl_call *, const fl_rope_problem *);
fl_status PER_ISA(rope_tables)(const fl_call *, const fl_rope_tables_problem *);
fl_status PER_ISA(head_norm)(const fl_call *, const fl_head_norm_problem *);
fl_status PER_ISA(dropout)(const fl_call *, const fl_dropout_problem *);
fl_status PER_ISA(copy)(const fl_call *, const fl_copy_problem *);
fl_status PER_ISA(gains)(const fl_call *, const fl_gains_problem *);
fl_status PER_ISA(embedding_backward)(const fl_call *, const fl_embedding_problem *);
fl_status PER_ISA(activation)(const fl_call *, const fl_activation_problem *);
fl_status PER_ISA(clamped_swiglu)(const fl_call *, const fl_clamped_swiglu_problem *);
fl_status PER_ISA(attention_forward)(const fl_call *, const fl_attention_problem *);
fl_status PER_ISA(attention_backward)(const fl_call *, const fl_attention_problem *);
fl_status PER_ISA(loss)(const fl_call *, const fl_loss_problem *);
fl_status PER_ISA(loss_total)(const fl_call *, const fl_loss_total_problem *);
fl_status PER_ISA(rescale)(const fl_call *, const fl_scale_problem *);
fl_status PER_ISA(column_sum)(const fl_call *, const fl_scale_problem *);
fl_status PER_ISA(fake_quantize)(const fl_call *, const fl_fake_quantize_problem *);
fl_status PER_ISA(absolute_max)(const fl_call *, const fl_absolute_max_problem *);
fl_status PER_ISA(histogram)(const fl_call *, const fl_histogram_problem *);
bool PER_ISA(suits_matvec)(const fl_call *, const fl_matvec_problem *);
fl_status PER_ISA(matvec)(const fl_call *, const fl_matvec_problem *);
fl_status PER_ISA(embed)(const fl_call *, const fl_embed_problem *);
fl_status PER_ISA(draw)(const fl_call *, const fl_draw_problem *);
fl_status PER_ISA(quantize)(const fl_call *, const fl_quantize_problem *);
fl_status PER_ISA(int8_matmul)(const fl_call *, const fl_int8_matmul_problem *, int count);
fl_status PER_ISA(add_norm)(const fl_call *, const fl_add_norm_problem *);
fl_status PER_ISA(pack_rows)(const fl_call *, const fl_pack_rows_problem *);

#endif
