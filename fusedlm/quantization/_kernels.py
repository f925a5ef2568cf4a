"""The arithmetic of one site: rounding to a range, and the statistics that choose it. See quantization.h."""

from __future__ import annotations

import math
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm import _C
from fusedlm._fallback import warn_of_fallback
from fusedlm._ops.operation import Operation, Pass
from fusedlm._ops.torch_library import TORCH, float_obstacle

LOWEST, HIGHEST = -128, 127
METHODS = ("histogram", "percentile", "max", "mse")  # the first two are one method
FIRST_BINS, MOST_BINS = 2048, 8192
_MSE_CANDIDATES = 256
_TINY = torch.finfo(torch.float32).tiny
# What stands for level 0 in an ONNX graph: 0 in int8, or 128 in uint8.
exported_zero_point: ContextVar[int] = ContextVar("fusedlm_zero_point", default=0)


_OPERATION = Operation(
    "fake_quantize",
    Pass("fake_quantize_forward", lambda library, _, given: {"y": library.empty_like(given["x"])}),
    Pass("fake_quantize_backward", lambda library, _, given: {"dx": library.empty_like(given["x"])}),
    results={"y": "dy"},
)


def step_of(amax: Tensor) -> Tensor:
    """The distance between levels. The divisor is a tensor because CUDA multiplies by a number's reciprocal."""
    return (amax / torch.full_like(amax, HIGHEST)).clamp_min(_TINY)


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
    return TORCH.run(_OPERATION, {"x": x.contiguous(), "amax": amax})[0]


class Observer:
    """Gathers the largest magnitude, of the whole tensor or of each row, and unless `method` is "max" a histogram.

    That has equal bins of |x| over the first batch's range. Larger values add bins, and too many bins merge in pairs.
    """

    def __init__(self, method: str = "histogram", percentile: float = 99.999, per_row: bool = False) -> None:
        self.method, self.percentile, self.per_row = method, percentile, per_row
        self.largest: Tensor | None = None
        self.counts = torch.zeros(FIRST_BINS, dtype=torch.int64, device="cpu")
        self.width = 0.0  # of a bin. Until something other than zero arrives, any would do.

    def observe(self, x: Tensor, mask: Tensor | None) -> float:
        """Returns the largest magnitude in x. If that is not finite, nothing is recorded.

        The mask is shaped like x, or has one column. False leaves values out.
        """
        x = (x.detach().cpu().float() if float_obstacle(x) else x.detach()).contiguous()
        mask = None if mask is None else mask.to(x.device).contiguous()
        amax = x.new_empty(x.shape[:-1] if self.per_row else (), dtype=torch.float32)
        TORCH.launch(_C.absolute_max, x=x, mask=mask, amax=amax)
        if math.isfinite(peak := float(amax.max())):
            self.largest = amax.cpu() if self.largest is None else torch.maximum(self.largest, amax.cpu())
            if self.method != "max":
                self.counts = self.counts.to(x.device)
                if peak > 0:
                    self._reach(peak)
                TORCH.launch(_C.histogram, x=x, mask=mask, bin_width=self.width or 1.0, counts=self.counts)
        return peak

    def _reach(self, peak: float) -> None:
        self.width = self.width or max(peak / FIRST_BINS, _TINY)
        while peak > self.width * MOST_BINS:
            self.counts = F.pad(self.counts, (0, len(self.counts) % 2)).view(-1, 2).sum(1)
            self.width *= 2
        self.counts = F.pad(self.counts, (0, max(0, math.ceil(peak / self.width) - len(self.counts))))

    def range(self) -> Tensor:
        """Only after something other than zero has been seen."""
        assert self.largest is not None
        if self.method == "max":
            # Any range represents a row of zeros exactly, and one like its neighbours' lets training revive it.
            return self.largest.where(self.largest > 0, self.largest.max())
        counts = self.counts.cpu().double()
        if self.method == "mse":  # judged at the bins' centres, for ranges of at least one bin a level
            centres = torch.arange(len(counts), dtype=torch.float32, device="cpu") + 0.5
            candidates = torch.linspace(HIGHEST + 1, len(counts), _MSE_CANDIDATES, dtype=torch.float32, device="cpu")
            errors = fake_quantize(centres.expand(_MSE_CANDIDATES, -1), candidates) - centres
            bins = float(candidates[(errors.double().square() @ counts).argmin()])
        else:  # the left edge of the first bin that brings the share up to the percentile, but never zero
            bins = max(1, int((counts.cumsum(0) < counts.sum() * self.percentile / 100).sum()))
        return torch.minimum(counts.new_tensor(bins * self.width).float(), self.largest)
