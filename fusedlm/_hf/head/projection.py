"""One call of the head, put off. It gives what the call would have given, or raises."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fusedlm._hf.partial import Completion

Inputs = tuple[Tensor, Tensor, Tensor | None]  # the head's input, weight and bias

_FEW_ROWS = 8  # times fewer than the head has columns: their GEMM then takes about as long as copying the weights
_NOT_CAPTURED = (
    "these logits are not part of the CUDA graph, so its replays would not update them. "
    "Capture the model with skip_logits=False."
)
_CHANGED = (
    "these logits were not built during the forward pass, and the head's weights have since been changed or freed. "
    "Read them before that, or call the model with skip_logits=False."
)


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _checksums(weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Fused optimizers and writes through `.data` leave version counters alone. Integer sums lose no bit."""
    weight = weight.contiguous()
    if (weight.size(1) | weight.storage_offset()) % 4:
        sums = weight.view(torch.int16).sum(1)
    else:
        sums = weight.view(torch.int64).sum(1)
    # The sums miss a permutation of the columns, and may miss a row's change of sign.
    return [sums, *(part.clone() for part in (weight[0], weight[:, 0], bias) if part is not None)]


class Projection:
    """The head's operands. Its input is a private copy; its weights are too large for that, and are checked."""

    def __init__(self, hidden: Tensor | Completion, inputs: Inputs, dtype: torch.dtype) -> None:
        given, weight, bias = inputs
        self.hidden, self.dtype, self.device = hidden, dtype, weight.device
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.shape = (*given.shape[:-1], weight.size(0))
        self.inputs: Inputs | None = inputs  # with their autograd history, until the forward pass ends
        self.differentiable = True  # gradients were enabled
        self.cross_entropy: Callable[..., Tensor | None] | None = None  # see LazyRows
        self.on_reading: Callable[[bool], None] = lambda is_late: None  # told whether an optimizer has stepped since
        self.computed = self.is_watched = self.is_late = False
        self.recipes: weakref.WeakSet[Any] = weakref.WeakSet()  # of the logits that come from it
        self.losses: weakref.WeakSet[Any] = weakref.WeakSet()  # autograd's contexts of those that bypass the logits

        self._captured = _is_capturing(weight)
        self._built: tuple[Tensor, list[Tensor]] | None = None  # with the checksums of the weights that gave it
        self._versions = self._versions_now()
        self._checksums = None if self._captured else _checksums(self.weight, self.bias)
        self._is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        if not self._captured:
            _alive().add(self)

    def watch(self) -> None:
        """Says that someone wants to see the gradient of the logits."""
        self.is_watched = True
        for loss in self.losses:
            loss.projection = self

    def has_unbuilt_logits(self) -> bool:
        return any(recipe.value is None for recipe in self.recipes)

    def compute(self) -> Tensor:
        self.on_reading(self.is_late)
        if not isinstance(self.hidden, Tensor):
            self.hidden.complete()
        capturing = _is_capturing(self.weight)
        if self._captured and not capturing:
            raise RuntimeError(_NOT_CAPTURED)
        if self._built is None:
            self._require_unwritten()
        if self._checksums and not capturing:  # comparing waits for the device, which a capture forbids
            found = self._built[1] if self._built else _checksums(self.weight, self.bias)
            pairs = zip(found, self._checksums, strict=True)
            if not all(now.allclose(then, rtol=0, atol=0, equal_nan=True) for now, then in pairs):
                raise RuntimeError(_CHANGED)
        logits = self._built[0].clone() if self._built else self._linear()
        self.computed = True
        return logits

    def _weights(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def _versions_now(self) -> list[int]:
        return [tensor._version for tensor in self._weights() if not tensor.is_inference()]

    def _require_unwritten(self) -> None:
        is_freed = any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in self._weights())
        if is_freed or self._versions_now() != self._versions:
            raise RuntimeError(_CHANGED)

    def _linear(self) -> Tensor:
        hidden = self.hidden if isinstance(self.hidden, Tensor) else self.hidden.values()
        return F.linear(*(tensor.to(self.dtype) for tensor in (hidden, *self._weights())))

    def outlive_step(self) -> None:
        """Keeps the head's weights from an optimizer that is about to step, or the logits if those are far smaller."""
        self.is_late = True
        if not (isinstance(self.hidden, Tensor) or self.hidden.settle()) or not self._is_trained:
            return
        self._require_unwritten()
        if _FEW_ROWS * torch.Size(self.shape[:-1]).numel() <= self.weight.size(1):
            self._built = self._linear(), _checksums(self.weight, self.bias)
        else:
            self.weight, self.bias = self.weight.clone(), None if self.bias is None else self.bias.clone()
            self._versions = self._versions_now()


@functools.cache
def _alive() -> weakref.WeakSet[Projection]:
    """Those whose logits someone still holds, and that have seen no optimizer's step."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    return weakref.WeakSet()


_stepped: weakref.WeakSet[Projection] = weakref.WeakSet()  # those that the last step found


def _drained(projections: weakref.WeakSet[Projection]) -> list[Projection]:
    """Another thread may add to them meanwhile, which iterating would not survive."""
    found = []
    with contextlib.suppress(KeyError):
        while True:
            found.append(projections.pop())
    return found


def _before_step(*_: Any) -> None:
    projections = _drained(_alive())
    for earlier in _drained(_stepped) if projections else ():  # the caller collects logits, and will read them late
        earlier.on_reading(True)
    for projection in projections:
        # One that cannot be kept raises again, if it is ever read.
        with contextlib.suppress(RuntimeError), torch.autocast(projection.device.type, enabled=False):
            if projection.has_unbuilt_logits() and not _is_capturing(projection.weight):
                _stepped.add(projection)
                projection.outlive_step()
