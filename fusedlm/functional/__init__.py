"""The fused operations, on torch tensors with autograd or on NumPy arrays (forward only, NumPy out)."""

from fusedlm.functional._activation import geglu, gelu, swiglu
from fusedlm.functional._attention import attention
from fusedlm.functional._cross_entropy import cross_entropy
from fusedlm.functional._head import linear_cross_entropy
from fusedlm.functional._logprobs import linear_logprobs
from fusedlm.functional._norm import layer_norm, rms_norm
from fusedlm.functional._rope import rope

__all__ = [
    "attention",
    "cross_entropy",
    "geglu",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "linear_logprobs",
    "rms_norm",
    "rope",
    "swiglu",
]
