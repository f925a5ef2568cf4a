"""Fused C and CUDA kernels for HuggingFace models."""

from fusedlm._warnings import FallbackWarning

__version__ = "0.1.0"
__all__ = ["FallbackWarning"]
