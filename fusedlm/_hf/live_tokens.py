"""The live-token index: which tokens of a labelled batch need work.

That decides the shapes of tensors, so the host must know. The labels and the mask are sent to it before the forward
pass queues anything, and are awaited when first needed: the wait never outlasts what was queued before this step.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusedlm._compat.torch import version_of
from fusedlm._hf import context
from fusedlm._hf.partial import known_part, readable
from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.torch_library import is_capturing, obstacle

_LEAST_SAVING = 1 / 32  # of the tokens: less would not pay for the copies
_LEAST_GPU_HEAD = 1.6e11  # rows x weights. An H100 trains a smaller head in 1.5 ms, and an index takes its host 0.4 ms.


def from_host(x: Tensor, device: torch.device) -> Tensor:
    """From the host, without waiting for a GPU."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x


class Selection:
    """The flat indices of the wanted tokens, in order, then of enough others to make a round number."""

    def __init__(self, wanted: NDArray[np.bool_], length: int) -> None:
        index = np.flatnonzero(wanted)
        self.count, self.total = len(index), wanted.size
        self.skipped = self.total - length
        self._index = torch.from_numpy(np.concatenate((index, np.flatnonzero(~wanted)[: length - self.count])))

    @property
    def length(self) -> int:
        return len(self._index)

    @classmethod
    def of(cls, wanted: NDArray[np.bool_]) -> "Selection | None":
        """None if it would save too little. Round lengths keep GEMMs aligned, and their plans few."""
        multiple = 128 if wanted.size >= 8192 else 8
        length = -(-max(int(np.count_nonzero(wanted)), 1) // multiple) * multiple
        return cls(wanted, length) if length <= (1 - _LEAST_SAVING) * wanted.size else None

    @classmethod
    def of_all(cls, count: int) -> "Selection":
        return cls(np.ones(count, dtype=np.bool_), count)

    def rows(self, row_length: int) -> tuple[Tensor, Tensor] | None:
        """Where each row starts, and the rounding: as a mask, and as cu_seqlens. None if a row has a hole."""
        index = self._index.numpy()
        starts = np.diff(index // row_length, prepend=-1) != 0
        starts[self.count :] = True
        bounds = torch.from_numpy(np.append(np.flatnonzero(starts[: self.count + 1]), len(index)))
        return (torch.from_numpy(starts)[None], bounds) if (starts[1:] | (np.diff(index) == 1)).all() else None

    def digest(self) -> int:
        return hash((self.count, self._index.numpy().tobytes()))

    def on(self, device: torch.device) -> Tensor:
        return from_host(self._index, device)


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


def pack_tokens(shape: torch.Size, index: Tensor, x: Tensor) -> Tensor:
    """From [batch, seq, ...], or what expands to that `shape`, to [1, tokens, ...]."""
    return take_rows(x.expand(*shape, *x.shape[2:]).flatten(0, 1), index)[None]


def unpack_tokens(shape: torch.Size, index: Tensor, x: Tensor) -> Tensor:
    """The way back, with zeros at the other positions."""
    return put_rows(x.squeeze(0), index, shape.numel()).unflatten(0, shape)


class LiveTokens:
    """One call's targets, and its mask if the layers may skip what that hides."""

    is_all_that_is_read = False  # the caller is known to ignore the other positions, so zeros may stand there

    def __init__(self, labels: Tensor, are_shifted: bool, ignore_index: int, mask: Tensor | None) -> None:
        self.labels, self.are_shifted, self.ignore_index, self._mask = labels, are_shifted, ignore_index, mask
        self._versions = version_of(labels), None if mask is None else version_of(mask)
        sent = [labels] if mask is None else [labels, mask.bool()]
        self.real = sent[-1]  # the mask as booleans, if there is one
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in sent]
        self._arrivals = [torch.cuda.current_stream(d).record_event() for d in {x.device for x in sent if x.is_cuda}]

    @functools.cached_property
    def live(self) -> NDArray[np.bool_]:
        """The positions that feed a label."""
        for arrival in self._arrivals:
            arrival.synchronize()
        live = self._copies[0].numpy() != self.ignore_index
        return live if self.are_shifted else np.concatenate((live[..., 1:], np.zeros_like(live[..., :1])), -1)

    @functools.cached_property
    def for_layers(self) -> Selection | None:
        """Those, and the tokens that the mask lets them attend to."""
        return Selection.of(self.live | self._copies[1].numpy())

    @functools.cached_property
    def for_causal_mixers(self) -> Selection | None:
        """Every token before one of those."""
        wanted = self.live | self._copies[1].numpy()
        return Selection.of(np.logical_or.accumulate(wanted[:, ::-1], 1)[:, ::-1])

    @property
    def holds_masked(self) -> bool:
        """Whether a masked position is wanted, as the last of a row's left padding often is."""
        return bool((self.live & ~self._copies[1].numpy()).any())

    @property
    def has_mask(self) -> bool:
        return self._mask is not None

    def may_pad(self, mask: Any) -> bool:
        """False only if it is known, without waiting, to hide nothing."""
        is_known = self.is_of_mask(mask) and all(arrival.query() for arrival in self._arrivals)
        return not (is_known and self._copies[1].numpy().all())

    def is_of(self, labels: Any, are_shifted: bool, ignore_index: int) -> bool:
        """Whether a loss has been given the indexed targets, flattened or not, and unchanged."""
        is_same = labels is self.labels or (are_shifted and is_flattened(labels, self.labels))
        is_alike = (are_shifted, ignore_index) == (self.are_shifted, self.ignore_index)
        return is_same and is_alike and version_of(self.labels) == self._versions[0]

    def is_of_mask(self, mask: Any) -> bool:
        return mask is self._mask and mask is not None and version_of(mask) == self._versions[1]


def is_flattened(view: Any, base: Tensor) -> bool:
    if type(view) is not Tensor or not (view.is_contiguous() and base.is_contiguous()):
        return False
    return (view.data_ptr(), view.dtype, view.numel()) == (base.data_ptr(), base.dtype, base.numel())


def _is_readable(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.dim() > 0 and can_call_directly((tensor,)) and obstacle(tensor) is None


def mask_obstacle(labels: Any, mask: Any) -> str | None:
    """Why the index could not tell which tokens this mask hides."""
    if not (isinstance(mask, Tensor) and mask.dim() == 2):
        return "its mask is not a 2-D tensor"
    if mask.shape != getattr(labels, "shape", None):
        return "its mask does not have the shape of its labels"
    is_readable = _is_readable(mask) and _is_readable(labels) and not (labels.is_floating_point() or is_capturing())
    return None if is_readable else "its mask and its labels cannot be read on the host, as in a trace or a CUDA graph"


def index_tokens(labels: Any, are_shifted: bool, ignore_index: int, mask: Any, head_size: int) -> LiveTokens | None:
    """None where it would not pay, and in a CUDA graph or a trace, which must serve other batches too."""
    if type(labels) is not Tensor or labels.is_floating_point():
        return None
    fits = mask_obstacle(labels, mask) is None
    pays = fits or not labels.is_cuda or labels.numel() * head_size >= _LEAST_GPU_HEAD
    if not pays or not _is_readable(labels) or is_capturing():
        return None
    return LiveTokens(labels, are_shifted, ignore_index, mask if fits else None)


def current_live_tokens() -> LiveTokens | None:
    return None if torch.compiler.is_compiling() else context.current().live_tokens


def live_rows(hidden: Tensor, target: Tensor, *source: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """`hidden` as rows, and `target`. If the index `is_of(*source)`, which gave `target`, ignored rows are left out.

    The last result then has the places of the others.
    """
    tokens = current_live_tokens()
    if tokens is None or not tokens.is_of(*source) or hidden.shape[:-1].numel() != len(target):
        return readable(hidden).reshape(-1, hidden.size(-1)), target, None
    rows, selection = known_part(hidden).reshape(-1, hidden.size(-1)), Selection.of(tokens.live)
    if selection is None:
        return rows, target, None
    index = selection.on(rows.device)
    return take_rows(rows, index), target.index_select(0, index), index
