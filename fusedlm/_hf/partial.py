"""Hidden states of a padded batch, whose padding was skipped and is computed only if someone reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedlm._hf.deferred import Deferred, aten, keeps_whole
from fusedlm._ops.autograd import released


class Completion(Protocol):
    """The means to compute the skipped positions."""

    def known(self) -> Tensor:
        """The hidden states, outside autograd, with zeros at the skipped positions."""

    def complete(self) -> Tensor:
        """All of them. They are the same on every call, and must not be written to."""

    def values(self) -> Tensor:
        """The same, for fusedlm's own use: it does not count as the caller's reading."""

    def settle(self) -> bool:
        """The weights are about to change. Whether `complete` will still work."""

    def expect(self, gradient: Tensor) -> None:
        """Says that this gradient is zero at the skipped positions, which saves waiting for the device to look."""


@dataclass(frozen=True)
class _Scaled:
    """The Completion of hidden states times a number, as MiniCPM3's head is given them."""

    base: Completion
    scale: Callable[[Tensor], Tensor]

    def known(self) -> Tensor:
        return self.scale(self.base.known())

    def complete(self) -> Tensor:
        return self.scale(self.base.complete())

    def values(self) -> Tensor:
        return self.scale(self.base.values())

    def settle(self) -> bool:
        return self.base.settle()

    def expect(self, gradient: Tensor) -> None:
        """The base is given another tensor, at which it has to look."""


def _scales(operation: Any, operands: tuple[Any, ...]) -> bool:
    """Whether it multiplies by a number, and so keeps zeros."""
    is_product = operation in (aten.mul.Tensor, aten.div.Tensor)
    return is_product and type(operands[0]) in (int, float) and 1e-4 < abs(operands[0]) < 1e4


class PartialHidden(Deferred):
    """[batch, seq, width]. A reader sees every position; a loss that needs no skipped one takes `known_part`."""

    completion: Completion
    shared: list[Tensor]  # the values that it and its aliases may write to, once they are read

    @classmethod
    def of(cls, completion: Completion, shape: tuple[int, ...], like: Tensor, shared: list[Tensor]) -> "PartialHidden":
        return cls.shell(shape, like.dtype, like.device, completion=completion, shared=shared)

    def compute(self) -> Tensor:
        if not self.shared:
            with torch.inference_mode(False):
                self.shared.append(self.completion.complete().clone())
        return self.shared[0]

    def postpone(self, operation: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        if _scales(operation, operands) and not self.shared:
            scaled = _Scaled(self.completion, lambda x: operation(x, *operands))
            return PartialHidden.of(scaled, self.shape, self, [])
        if not keeps_whole(self, operation, operands):
            return None
        with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
            return PartialHidden.of(self.completion, self.shape, self, self.shared)


def is_unread(hidden: Tensor) -> bool:
    return isinstance(hidden, PartialHidden) and not hidden.shared


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: PartialHidden) -> Tensor:
        ctx.completion = hidden.completion
        return hidden.completion.known()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        released(ctx, "completion").expect(gradient)
        return gradient


def known_part(hidden: Tensor) -> Tensor:
    """For a loss that ignores every skipped position."""
    return _Known.apply(hidden) if is_unread(hidden) else readable(hidden)


def readable(tensor: Tensor) -> Tensor:
    """The same values and history, in a tensor that has memory."""
    return tensor.clone() if isinstance(tensor, PartialHidden) else tensor
