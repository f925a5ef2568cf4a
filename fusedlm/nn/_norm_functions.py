"""apex's norms as functions: its shapes and dtype rules over the kernels, which take one dimension."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from fusedlm import functional
from fusedlm._fallback import warn_of_fallback
from fusedlm._ops import stock as _stock
from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.lean_norm import lean_norm
from fusedlm._ops.norm import NormOptions
from fusedlm._ops.torch_library import TORCH, is_capturing

Shape: TypeAlias = int | Sequence[int]


def as_sizes(normalized_shape: Shape) -> tuple[int, ...]:
    if isinstance(normalized_shape, Iterable):
        sizes = tuple(normalized_shape)
    elif isinstance(normalized_shape, (numbers.Integral, torch.SymInt)):
        sizes = (operator.index(normalized_shape),)
    else:
        raise TypeError(f"normalized_shape is {normalized_shape!r}, but must be an int or a sequence of ints")
    if not sizes:
        raise ValueError("normalized_shape is empty, but must have at least one dimension")
    return sizes


def _obstacle(*tensors: Tensor | None) -> str | None:
    """What apex serves, and fusedlm.functional would refuse."""
    if any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors):
        return "there are no kernels for torch.float64"
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        return "ONNX cannot record the kernels"
    return None


def _is_invertible(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether `(y - bias) / weight` is good to a few roundings. Read anew: `.data` writes leave no version behind."""
    if not can_call_directly((weight, bias)) or weight.is_meta or is_capturing() or not dtype.is_floating_point:
        return False
    least = torch.finfo(dtype).tiny ** 0.5
    return bool((weight.abs() > (least if bias is None else least + bias.to(weight.device).abs() / 4)).all())


def normalise(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float,
    memory_efficient: bool,
    *,
    centered: bool,
    mixed: bool = False,
) -> Tensor:
    """LayerNorm if `centered`, else RMSNorm. The result has the weight's dtype if `mixed`, else the input's."""
    sizes = as_sizes(normalized_shape)
    if not isinstance(input, Tensor):
        raise TypeError(f"input is of type {type(input).__name__}, but must be a torch.Tensor")
    if input.shape[-len(sizes) :] != sizes:
        raise ValueError(f"input has shape {list(input.shape)}, but must end in normalized_shape {list(sizes)}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and getattr(parameter, "shape", None) != sizes:
            TORCH.require(name, parameter)
            raise ValueError(f"{name} has shape {list(parameter.shape)}, but normalized_shape is {list(sizes)}")

    x, weight, bias = TORCH.autocast(input, weight, bias)
    if len(sizes) > 1:
        x, weight, bias = (None if tensor is None else tensor.flatten(-len(sizes)) for tensor in (x, weight, bias))
    dtype = weight.dtype if mixed and weight is not None else x.dtype

    if reason := _obstacle(x, weight, bias):
        options = NormOptions(eps, 0.0, centered, False, dtype)
        _stock.check_ranges(options)
        warn_of_fallback(reason)
        y = _stock.norm(options, x, None, weight, bias)[0]
    elif memory_efficient and torch.is_grad_enabled() and (weight is None or _is_invertible(weight, bias, dtype)):
        y = lean_norm(x, weight, bias, eps, centered, dtype)
    elif centered:
        y = functional.layer_norm(x, weight, bias, eps, out_dtype=dtype)
    else:  # with no out_dtype, rms_norm can take its short cut
        y = functional.rms_norm(x, weight, eps, cast_before_weight=False, out_dtype=None if dtype == x.dtype else dtype)
    return y.view(input.shape) if len(sizes) > 1 else y


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`FusedLayerNorm` with no parameters."""
    return normalise(input, None, None, normalized_shape, eps, memory_efficient, centered=True)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """`FusedLayerNorm` with these parameters."""
    return normalise(input, weight, bias, normalized_shape, eps, memory_efficient, centered=True)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """`MixedFusedLayerNorm` with these parameters."""
    return normalise(input, weight, bias, normalized_shape, eps, memory_efficient, centered=True, mixed=True)


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    """`FusedRMSNorm` with no weight."""
    return normalise(input, None, None, normalized_shape, eps, memory_efficient, centered=False)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`FusedRMSNorm` with this weight."""
    return normalise(input, weight, None, normalized_shape, eps, memory_efficient, centered=False)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`MixedFusedRMSNorm` with this weight."""
    return normalise(input, weight, None, normalized_shape, eps, memory_efficient, centered=False, mixed=True)
