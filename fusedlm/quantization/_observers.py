"""The statistics that a site gathers during calibration, and the range that each method draws from them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm.quantization._kernels import HIGHEST, absolute_max, add_to_histogram, fake_quantize

METHODS = ("histogram", "percentile", "max", "mse")  # the first two are one method
FIRST_BINS = 2048
MOST_BINS = 8192
_MSE_CANDIDATES = 256
_LEAST_WIDTH = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Recipe:
    """How ranges are chosen."""

    method: str = "histogram"
    percentile: float = 99.999
    per_channel: bool = True

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method is {self.method!r}, but must be {' or '.join(map(repr, METHODS))}")
        if not isinstance(self.percentile, int | float) or not 0 < self.percentile <= 100:
            raise ValueError(f"percentile is {self.percentile!r}, but must be a number above 0 and at most 100")
        if not isinstance(self.per_channel, bool):
            raise TypeError(f"per_channel must be True or False, not {self.per_channel!r}")

    def observer(self, is_weight: bool) -> Maximum:
        if is_weight or self.method == "max":
            return Maximum(per_row=is_weight and self.per_channel)
        return Histogram(None if self.method == "mse" else self.percentile)


class Maximum:
    """The largest magnitude so far, of the whole tensor or of each row."""

    def __init__(self, per_row: bool = False) -> None:
        self.per_row = per_row
        self.largest: Tensor | None = None

    def observe(self, x: Tensor, mask: Tensor | None) -> float:
        """Returns the largest magnitude in x. If that is not finite, nothing is recorded."""
        amax = absolute_max(x, mask, self.per_row).cpu()
        peak = float(amax.max())
        if math.isfinite(peak):
            self.largest = amax if self.largest is None else torch.maximum(self.largest, amax)
        return peak

    def range(self) -> Tensor:
        """Only after something other than zero has been seen."""
        assert self.largest is not None
        # Any range represents a row of zeros exactly, and one like its neighbours' lets training revive it.
        return self.largest.where(self.largest > 0, self.largest.max())


class Histogram(Maximum):
    """Equal bins of |x| over the first batch's range. Larger values add bins, and too many bins merge in pairs."""

    def __init__(self, percentile: float | None) -> None:
        """With no percentile, the range is the one of least squared error."""
        super().__init__()
        self.percentile = percentile
        self.counts = torch.zeros(FIRST_BINS, dtype=torch.int64, device="cpu")
        self.width = 0.0  # until something other than zero arrives

    def observe(self, x: Tensor, mask: Tensor | None) -> float:
        peak = super().observe(x, mask)
        if math.isfinite(peak):
            self.counts = self.counts.to(x.device)
            if peak > 0:
                self._reach(peak)
            add_to_histogram(x, mask, self.width or 1.0, self.counts)  # zeros fall in the first bin of any width
        return peak

    def _reach(self, peak: float) -> None:
        self.width = self.width or max(peak / FIRST_BINS, _LEAST_WIDTH)
        while peak > self.width * MOST_BINS:
            self.counts = F.pad(self.counts, (0, len(self.counts) % 2)).view(-1, 2).sum(1)
            self.width *= 2
        self.counts = F.pad(self.counts, (0, max(0, math.ceil(peak / self.width) - len(self.counts))))

    def range(self) -> Tensor:
        counts = self.counts.cpu().double()
        bins = self._least_error(counts) if self.percentile is None else self._percentile(counts, self.percentile)
        return torch.minimum(counts.new_tensor(bins * self.width).float(), super().range())

    @staticmethod
    def _percentile(counts: Tensor, percentile: float) -> float:
        """The left edge of the first bin that brings the share up to it, but never zero."""
        return max(1, int((counts.cumsum(0) < counts.sum() * percentile / 100).sum()))

    @staticmethod
    def _least_error(counts: Tensor) -> float:
        """Judged at the bins' centres. A range of fewer bins than levels would be finer than the histogram."""
        centres = torch.arange(len(counts), dtype=torch.float32, device="cpu") + 0.5
        candidates = torch.linspace(HIGHEST + 1, len(counts), _MSE_CANDIDATES, dtype=torch.float32, device="cpu")
        errors = fake_quantize(centres.expand(_MSE_CANDIDATES, -1), candidates) - centres
        return float(candidates[(errors.double().square() @ counts).argmin()])
