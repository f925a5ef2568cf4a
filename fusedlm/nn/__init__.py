"""Modules with the arguments of apex's norms and of Liger's losses, on fusedlm's kernels."""

from fusedlm.nn._distillation import (
    FusedLinearJSD,
    FusedLinearJSDLoss,
    LigerFusedLinearJSD,
    LigerFusedLinearJSDLoss,
    liger_fused_linear_jsd,
)
from fusedlm.nn._loss import (
    CrossEntropyOutput,
    FusedCrossEntropyLoss,
    FusedLinearCrossEntropyLoss,
    LigerCrossEntropyLoss,
    LigerFusedLinearCrossEntropyLoss,
)
from fusedlm.nn._norm import (
    FastLayerNorm,
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
    fused_layer_norm,
    fused_layer_norm_affine,
    fused_rms_norm,
    fused_rms_norm_affine,
    mixed_dtype_fused_layer_norm_affine,
    mixed_dtype_fused_rms_norm_affine,
)
from fusedlm.nn._sequence_parallel import sum_sequence_parallel_gradients

__all__ = [
    "CrossEntropyOutput",
    "FastLayerNorm",
    "FusedCrossEntropyLoss",
    "FusedLayerNorm",
    "FusedLinearCrossEntropyLoss",
    "FusedLinearJSD",
    "FusedLinearJSDLoss",
    "FusedRMSNorm",
    "LigerCrossEntropyLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "LigerFusedLinearJSDLoss",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "liger_fused_linear_jsd",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
    "sum_sequence_parallel_gradients",
]
