"""Which tokens of a labelled batch need work.

That decides the shapes of tensors, so the host must know. The labels and the mask are sent to it before the forward
pass queues anything, and are awaited when first needed: the wait never outlasts what was queued before this step.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusedlm._hf import context
from fusedlm._hf.partial import known_part, readable
from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.torch_library import is_capturing, obstacle

_LEAST_SAVING = 1 / 32  # of the tokens: less would not pay for the copies
# Rows times weights. An H100 trains a smaller head in 1.5 ms, and a survey takes its host 0.4 ms.
_LEAST_GPU_HEAD = 1.6e11


class Selection:
    """The flat indices of the wanted tokens, in order, then of enough others to make a round number."""

    def __init__(self, wanted: NDArray[np.bool_], length: int) -> None:
        index = np.flatnonzero(wanted)
        self.count, self.total = len(index), wanted.size
        self._index = torch.from_numpy(np.concatenate((index, np.flatnonzero(~wanted)[: length - self.count])))

    @classmethod
    def of(cls, wanted: NDArray[np.bool_]) -> Selection | None:
        """None if it would save too little. Round lengths keep products aligned, and their plans few."""
        multiple = 128 if wanted.size >= 8192 else 8
        length = -(-max(int(np.count_nonzero(wanted)), 1) // multiple) * multiple
        return cls(wanted, length) if length <= (1 - _LEAST_SAVING) * wanted.size else None

    @classmethod
    def of_all(cls, count: int) -> Selection:
        return cls(np.ones(count, dtype=np.bool_), count)

    def digest(self) -> int:
        return hash((self.count, self._index.numpy().tobytes()))

    def on(self, device: torch.device) -> Tensor:
        return self._index.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else self._index


class _Rows(torch.autograd.Function):
    """Takes distinct rows, or puts them among zeros. Torch's own gradient would add them up atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, count: int | None) -> Tensor:
        ctx.index, ctx.count = index, len(x) if count is None else None
        if count is None:
            return x.index_select(0, index)
        return x.new_zeros(count, *x.shape[1:]).index_copy_(0, index, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Rows.apply(gradient, ctx.index, ctx.count), None, None


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    return _Rows.apply(x, index, None) if x.requires_grad else x.index_select(0, index)


def put_rows(x: Tensor, index: Tensor, count: int) -> Tensor:
    return _Rows.apply(x, index, count)


class LiveTokens:
    """One call's targets, and its mask if the layers may skip what that hides."""

    def __init__(self, labels: Tensor, are_shifted: bool, ignore_index: int, mask: Tensor | None) -> None:
        self.labels, self.are_shifted, self.ignore_index, self._mask = labels, are_shifted, ignore_index, mask
        self._versions = _version(labels), _version(mask)
        sent = [labels] if mask is None else [labels, mask.bool()]
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in sent]
        self._arrivals = [torch.cuda.current_stream(d).record_event() for d in {x.device for x in sent if x.is_cuda}]

    @functools.cached_property
    def _live(self) -> NDArray[np.bool_]:
        """The positions that feed a label."""
        for arrival in self._arrivals:
            arrival.synchronize()
        live = self._copies[0].numpy() != self.ignore_index
        return live if self.are_shifted else np.concatenate((live[..., 1:], np.zeros_like(live[..., :1])), -1)

    def is_of(self, labels: Any, shift_labels: Any, ignore_index: int) -> bool:
        """Whether a loss has been given the surveyed targets, flattened or not, and unchanged."""
        given, ours = labels if shift_labels is None else shift_labels, self.labels
        if (shift_labels is not None, ignore_index) != (self.are_shifted, self.ignore_index):
            return False
        if given is not ours and not (self.are_shifted and _is_flattened(given, ours)):
            return False
        return _version(ours) == self._versions[0]

    def is_of_mask(self, mask: Any) -> bool:
        return mask is not None and mask is self._mask and _version(mask) == self._versions[1]

    def for_head(self) -> Selection | None:
        """The positions that feed a label."""
        return Selection.of(self._live)

    @functools.cached_property
    def for_layers(self) -> Selection | None:
        """Those, and the tokens that the mask lets them attend to."""
        return Selection.of(self._live | self._copies[1].numpy())

    @property
    def holds_masked(self) -> bool:
        """Whether a masked position is wanted, as the last of a row's left padding often is."""
        return bool((self._live & ~self._copies[1].numpy()).any())


def _version(tensor: Tensor | None) -> int | None:
    return None if tensor is None or tensor.is_inference() else tensor._version


def _is_flattened(view: Any, base: Tensor) -> bool:
    if type(view) is not Tensor or not (view.is_contiguous() and base.is_contiguous()):
        return False
    return (view.data_ptr(), view.dtype, view.numel()) == (base.data_ptr(), base.dtype, base.numel())


def current_live_tokens() -> LiveTokens | None:
    return None if torch.compiler.is_compiling() else context.current().live_tokens


def _is_readable(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.dim() > 0 and can_call_directly((tensor,)) and obstacle(tensor) is None


def _survey(targets: Any, are_shifted: bool, ignore_index: int, mask: Any, head_size: int) -> LiveTokens | None:
    if type(targets) is not Tensor or targets.is_floating_point():
        return None
    fits = _is_readable(mask) and mask.dim() == 2 and mask.shape == targets.shape
    if not fits and targets.is_cuda and targets.numel() * head_size < _LEAST_GPU_HEAD:
        return None
    if not _is_readable(targets) or is_capturing():
        return None
    return LiveTokens(targets, are_shifted, ignore_index, mask if fits else None)


@contextlib.contextmanager
def indexing(labels: Any, shift_labels: Any, ignore_index: int, mask: Any, head_size: int) -> Iterator[None]:
    """Surveys nothing in a CUDA graph or a trace, which must serve other batches too."""
    are_shifted = shift_labels is not None
    survey = _survey(shift_labels if are_shifted else labels, are_shifted, ignore_index, mask, head_size)
    with context.scope(live_tokens=survey):
        yield


def live_rows(
    hidden: Tensor, target: Tensor, labels: Any, shift_labels: Any, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """`hidden` as rows, and `target`, without the ignored ones if the arguments that gave `target` were surveyed."""
    survey, count = current_live_tokens(), hidden.shape[:-1].numel()
    is_surveyed = survey is not None and survey.is_of(labels, shift_labels, ignore_index) and count == len(target)
    hidden = (known_part if is_surveyed else readable)(hidden).reshape(-1, hidden.size(-1))
    selection = survey.for_head() if survey and is_surveyed else None
    if selection is None:
        return hidden, target
    index = selection.on(hidden.device)
    return take_rows(hidden, index), target.index_select(0, index)
