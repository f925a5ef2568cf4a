"""The quantisation kernels on torch tensors. quantization.h has their contracts."""

from __future__ import annotations

from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from fusedlm import _C
from fusedlm._fallback import warn_of_fallback
from fusedlm._ops.library import Library
from fusedlm._ops.operation import Array, Needs, Operation, keep_inputs
from fusedlm._ops.torch_library import TORCH, float_obstacle, register

LOWEST, HIGHEST = -128, 127
# What stands for level 0 in an ONNX graph: 0 in int8, or 128 in uint8.
exported_zero_point: ContextVar[int] = ContextVar("fusedlm_zero_point", default=0)


# ---- Fake quantisation ----


class _NoOptions(NamedTuple):
    pass


def _forward(library: Library, options: _NoOptions, needs: Needs, x: Array, amax: Array) -> tuple[Array]:
    y = library.empty_like(x)
    library.launch(_C.fake_quantize_forward, x, amax, y)
    return (y,)


def _backward(library: Library, options: _NoOptions, needs: Needs, dy: Array, x: Array, amax: Array) -> tuple[Array]:
    dx = library.empty_like(x)
    library.launch(_C.fake_quantize_backward, dy, x, amax, dx)
    return (dx,)


_OPERATION = Operation(
    "fake_quantize", _NoOptions, _forward, results=1, keep=keep_inputs, backward=_backward, gradients=(0,)
)
register(_OPERATION)


def step_of(amax: Tensor) -> Tensor:
    """The distance between levels. The divisor is a tensor because CUDA multiplies by a number's reciprocal."""
    return (amax / torch.full_like(amax, HIGHEST)).clamp_min(torch.finfo(torch.float32).tiny)


def _stock_fake_quantize(x: Tensor, amax: Tensor) -> Tensor:
    amax = amax[..., None]
    wide, step = x.to(torch.promote_types(x.dtype, torch.float32)), step_of(amax)
    y = (wide.detach() / step).round().clamp(LOWEST, HIGHEST) * step
    return (y + torch.where(wide.abs() <= amax, wide - wide.detach(), 0)).to(x.dtype)


def _exported_fake_quantize(x: Tensor, amax: Tensor) -> Tensor:
    """The operators that torch writes as QuantizeLinear and DequantizeLinear."""
    steps = step_of(amax).tolist()  # numbers, so that the graph holds the scales and not their derivation
    zero = exported_zero_point.get()
    if not isinstance(steps, list):
        return torch.fake_quantize_per_tensor_affine(x, steps, zero, zero + LOWEST, zero + HIGHEST)
    scales = torch.tensor(steps, dtype=torch.float32, device=x.device)
    zero_points = torch.tensor([zero] * len(steps), dtype=torch.int32, device=x.device)
    return torch.fake_quantize_per_channel_affine(x, scales, zero_points, 0, zero + LOWEST, zero + HIGHEST)


def fake_quantize(x: Tensor, amax: Tensor) -> Tensor:
    """x after a trip through int8. `amax` is a float32 scalar, or has a range for each row of a matrix."""
    if reason := float_obstacle(x):
        if torch.onnx.is_in_onnx_export():
            return _exported_fake_quantize(x, amax)
        warn_of_fallback(reason)
        return _stock_fake_quantize(x, amax)
    return TORCH.run(_OPERATION, _NoOptions(), x.contiguous(), amax)[0]


# ---- Calibration. A mask is shaped like x, or has one column; false leaves values out. ----


def readable(x: Tensor) -> Tensor:
    """x where the two functions below can take it: itself, or a float32 copy on the CPU."""
    x = x.detach()
    return (x.cpu().float() if float_obstacle(x) else x).contiguous()


def absolute_max(x: Tensor, mask: Tensor | None, per_row: bool) -> Tensor:
    amax = x.new_empty(x.shape[:-1] if per_row else (), dtype=torch.float32)
    TORCH.launch(_C.absolute_max, x, mask, amax)
    return amax


def add_to_histogram(x: Tensor, mask: Tensor | None, bin_width: float, counts: Tensor) -> None:
    TORCH.launch(_C.histogram, x, mask, bin_width, counts)
