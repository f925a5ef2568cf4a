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

from fusedlm.patching.partial import Completion

Inputs = tuple[Tensor, Tensor, Tensor | None]  # the head's input, weight and bias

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
    in_words = weight.is_contiguous() and not (weight.size(1) | weight.storage_offset()) % 2
    bits = weight.view(torch.int32 if in_words or weight.element_size() > 2 else torch.int16)
    # The sums miss a permutation of the columns.
    return [bits.sum(1, dtype=bits.dtype), *(part.clone() for part in (bits[0], bias) if part is not None)]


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
        self.computed = self.is_kept = self.is_watched = self.is_late = False
        self.recipes: weakref.WeakSet[Any] = weakref.WeakSet()  # of the logits that come from it
        self.losses: weakref.WeakSet[Any] = weakref.WeakSet()  # autograd's contexts of those that bypass the logits

        self._captured = _is_capturing(weight)
        self._built: Tensor | None = None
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
        logits = self._linear() if self._built is None else self._built.clone()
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
        capturing = _is_capturing(self.weight)
        if self._captured and not capturing:
            raise RuntimeError(_NOT_CAPTURED)
        self._require_unwritten()
        if self._checksums and not capturing:  # comparing waits for the device, which a capture forbids
            pairs = zip(_checksums(self.weight, self.bias), self._checksums, strict=True)
            if not all(now.allclose(then, rtol=0, atol=0, equal_nan=True) for now, then in pairs):
                raise RuntimeError(_CHANGED)
        hidden = self.hidden if isinstance(self.hidden, Tensor) else self.hidden.complete()
        return F.linear(*(tensor.to(self.dtype) for tensor in (hidden, *self._weights())))

    def outlive_step(self) -> None:
        """Keeps the head's weights or the logits, whichever is smaller, from an optimizer that is about to step."""
        self.is_late = True
        if not (isinstance(self.hidden, Tensor) or self.hidden.settle(self.is_kept)) or not self._is_trained:
            return
        self._require_unwritten()
        if torch.Size(self.shape[:-1]).numel() < self.weight.size(1):
            self._built = self._linear()
        else:
            self.weight, self.bias = self.weight.clone(), None if self.bias is None else self.bias.clone()
            self._versions = self._versions_now()


@functools.cache
def _alive() -> weakref.WeakSet[Projection]:
    """Those whose logits someone still holds, and that have seen no optimizer's step."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    return weakref.WeakSet()


def _before_step(*_: Any) -> None:
    while True:
        try:
            projection = _alive().pop()
        except KeyError:
            return
        if projection.has_unbuilt_logits() and not _is_capturing(projection.weight):
            # One that cannot be kept raises again, if it is ever read.
            with contextlib.suppress(RuntimeError), torch.autocast(projection.device.type, enabled=False):
                projection.outlive_step()
