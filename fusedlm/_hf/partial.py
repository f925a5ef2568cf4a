"""Hidden states of a padded batch, whose padding was skipped and is computed only if someone reads it."""

from typing import Any, Protocol

import torch
from torch import Tensor

from fusedlm._hf.deferred import Deferred, keeps_whole
from fusedlm._ops.autograd import released


class Completion(Protocol):
    """The means to compute the skipped positions."""

    def known(self) -> Tensor:
        """The hidden states, outside autograd, with zeros at the skipped positions."""

    def complete(self) -> Tensor:
        """All of them. It is the same tensor on every call, and must not be written to."""

    def values(self) -> Tensor:
        """The same, for fusedlm's own use: it does not count as the caller's reading."""

    def settle(self) -> bool:
        """The weights are about to change. Whether `complete` will still work."""

    def expect(self, gradient: Tensor) -> None:
        """Says that this gradient is zero at the skipped positions, which saves waiting for the device to look."""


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
