CPU_ONLY = "causal_conv1d", "chunk_gated_delta_rule"  # of fusedlm.functional
