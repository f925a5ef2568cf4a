"""The fused operations, on torch tensors with autograd or on NumPy arrays (forward only, NumPy out)."""

from fusedlm._ops.activation import geglu, gelu, swiglu
from fusedlm._ops.attention import attention
from fusedlm._ops.conv import causal_conv1d
from fusedlm._ops.cross_entropy import cross_entropy
from fusedlm._ops.delta_rule import chunk_gated_delta_rule
from fusedlm._ops.divergence import linear_divergence
from fusedlm._ops.experts import experts
from fusedlm._ops.lm_head import linear_cross_entropy
from fusedlm._ops.logprobs import linear_logprobs
from fusedlm._ops.norm import layer_norm, rms_norm
from fusedlm._ops.rope import rope

__all__ = [
    "attention",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "cross_entropy",
    "experts",
    "geglu",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_logprobs",
    "rms_norm",
    "rope",
    "swiglu",
]
