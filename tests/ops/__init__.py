CPU_ONLY = "causal_conv1d", "chunk_gated_delta_rule", "delta_net_half"  # as tests name the operations
