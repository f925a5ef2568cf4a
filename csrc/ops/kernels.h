/* The list of kernels, from which come the members of fl_backend and each back end's declarations and table.
 *
 * X(result, name, parameters...) stands for `result name(const fl_call *, parameters...)`. A new row needs a
 * problem in ops/problems, PER_ISA(name) in a file of cpu/kernels, and fl::name in a file of cuda. */
#ifndef FUSEDLM_KERNELS_H
#define FUSEDLM_KERNELS_H

#define FL_EACH_KERNEL(X)                                                                                    \
    X(fl_status, norm_forward, const fl_norm_forward_problem *)                                              \
    X(fl_status, norm_backward, const fl_norm_backward_problem *)                                            \
    X(fl_status, rope, const fl_rope_problem *)                                                              \
    X(fl_status, rope_tables, const fl_rope_tables_problem *)                                                \
    X(fl_status, qk_norm, const fl_qk_norm_problem *)                                                        \
    X(fl_status, gated_norm, const fl_gated_norm_problem *)                                                  \
    X(fl_status, clamp, const fl_clamp_problem *)                                                            \
    X(fl_status, head_gate, const fl_head_gate_problem *)                                                    \
    X(fl_status, dropout, const fl_dropout_problem *)                                                        \
    X(fl_status, copy, const fl_copy_problem *)                                                              \
    X(fl_status, expand, const fl_expand_problem *)                                                          \
    X(fl_status, gains, const fl_gains_problem *)                                                            \
    X(fl_status, embedding_backward, const fl_embedding_problem *)                                           \
    X(fl_status, activation, const fl_activation_problem *)                                                  \
    X(fl_status, clamped_swiglu, const fl_clamped_swiglu_problem *)                                          \
    X(fl_status, attention_forward, const fl_attention_problem *)                                            \
    X(fl_status, attention_backward, const fl_attention_problem *)                                           \
    X(fl_status, join_keys, const fl_join_keys_problem *)                                                    \
    X(fl_status, conv, const fl_conv_problem *)                                                              \
    X(fl_status, delta_forward, const fl_delta_problem *)                                                    \
    X(fl_status, delta_backward, const fl_delta_problem *)                                                   \
    X(fl_status, loss, const fl_loss_problem *)                                                              \
    X(fl_status, loss_total, const fl_loss_total_problem *)                                                  \
    X(fl_status, divergence, const fl_divergence_problem *)                                                  \
    X(fl_status, rescale, const fl_scale_problem *)                                                          \
    X(fl_status, column_sum, const fl_scale_problem *)                                                       \
    X(fl_status, fake_quantize, const fl_fake_quantize_problem *)                                            \
    X(fl_status, absolute_max, const fl_absolute_max_problem *)                                              \
    X(fl_status, histogram, const fl_histogram_problem *)                                                    \
    X(fl_status, quantize, const fl_quantize_problem *)                                                      \
    X(fl_status, int8_matmul, const fl_int8_matmul_problem *, int count)                                     \
    X(fl_status, add_norm, const fl_add_norm_problem *)                                                      \
    X(fl_status, pack_rows, const fl_pack_rows_problem *)                                                    \
    X(fl_status, scale_routes, const fl_scale_routes_problem *)                                              \
    X(fl_status, route, const fl_route_problem *)                                                            \
    X(fl_status, combine, const fl_combine_problem *)                                                        \
    X(fl_status, weigh, const fl_weigh_problem *)                                                            \
    X(fl_status, grouped_sum, const fl_grouped_sum_problem *)                                                \
    X(fl_status, stage_factor, const fl_stage_factor_problem *)                                              \
    X(fl_status, begin_fp8_cast, const fl_cast_problem *)                                                    \
    X(fl_status, cast_to_fp8, const fl_cast_problem *)                                                       \
    X(fl_status, norm_to_fp8, const fl_cast_norm_problem *)                                                  \
    X(fl_status, activate_to_fp8, const fl_cast_activation_problem *)                                        \
    X(fl_status, fp8_matmul, const fl_matmul_problem *)                                                      \
    /* Decoding. All but the last two run only within a sequence, and matvec on a problem that suits it. */  \
    X(bool, suits_matvec, const fl_matvec_problem *)                                                         \
    X(fl_status, matvec, const fl_matvec_problem *)                                                          \
    X(fl_status, head_matvec, const fl_head_matvec_problem *)                                                \
    X(fl_status, embed, const fl_embed_problem *)                                                            \
    X(fl_status, paged_attention, const fl_paged_attention_problem *)                                        \
    X(fl_status, draw_noise, const fl_noise_problem *)                                                       \
    X(fl_status, sample, const fl_sample_problem *)

/* The CPU makes these of other kernels or of the caller's GEMM, so it compiles them once, as fl_cpu_NAME. */
#define FL_EACH_COMPOSITE_KERNEL(X)                                                                          \
    X(fl_status, matmul, const fl_matmul_problem *)                                                          \
    X(fl_status, plan, const fl_plan *)                                                                      \
    X(fl_status, grouped_matmul, const fl_grouped_matmul_problem *)                                          \
    X(fl_status, grouped_outer, const fl_grouped_outer_problem *)                                            \
    X(fl_status, cached_attention, const fl_cached_attention_problem *)

/* Null on the CPU, where launches cost nothing, and so the separate kernels serve as well. */
#define FL_EACH_GPU_KERNEL(X)                                                                                \
    X(fl_status, delta_step, const fl_delta_step_problem *)                                                  \
    X(fl_status, router_logits, const fl_router_logits_problem *)                                            \
    X(fl_status, gate_backward, const fl_weigh_problem *, const fl_glu *)

/* Null in other back ends. Each `fuses` accepts the problems that the kernel after it serves. is_host_bound
 * says whether launches set the pace of a layer of this size; if so, matmul needs just one. */
#define FL_EACH_HOPPER_KERNEL(X)                                                                             \
    X(bool, fuses_rope, const fl_matmul_rope_problem *)                                                      \
    X(fl_status, matmul_rope, const fl_matmul_rope_problem *)                                                \
    X(bool, fuses_loss, const fl_matmul_loss_problem *)                                                      \
    X(fl_status, matmul_loss, const fl_matmul_loss_problem *)                                                \
    X(bool, is_host_bound, int64_t rows, int64_t width)

#endif
