"""Megatron's sequence parallelism: ranks share a norm's parameters but not its tokens, so gradients are partial."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fusedlm._compat.torch import version_of
from fusedlm._ops.torch_library import require_module

_MARKERS = ("sequence_parallel_enabled", "sequence_parallel")  # apex's name, and Megatron-Core's
_summed = WeakTensorKeyDictionary()  # by gradient: the group, the version and the values that its last sum left


class MarkedModule(nn.Module):
    """Keeps the markers on its parameters, though torch drops a parameter's attributes whenever it replaces one."""

    def __init__(self, sequence_parallel_enabled: bool) -> None:
        super().__init__()
        self.sequence_parallel_enabled = sequence_parallel_enabled

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _MARKERS:
            return super().__setattr__(name, value)
        for holder in (self, *self.parameters(recurse=False)):
            vars(holder).update(dict.fromkeys(_MARKERS, value))

    def _restore_markers(self) -> None:
        """A marker that other code has put on a parameter stays."""
        for parameter in self.parameters(recurse=False):
            for name in _MARKERS:
                setattr(parameter, name, self.sequence_parallel_enabled or getattr(parameter, name, False))

    def _mark_before_use(self) -> None:
        """Loaders such as accelerate's write to `_parameters`, which nothing reports."""
        if self.sequence_parallel_enabled and not torch.compiler.is_compiling():
            self._restore_markers()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._restore_markers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restore_markers()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._restore_markers()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._restore_markers()


def _marked_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """A module's marker counts too, since a parameter may have lost its own in a compiled model.

    Only on our own modules: Megatron's parallel Linear layers have the attribute, but whole gradients.
    """
    for module in model.modules():
        whole = isinstance(module, MarkedModule) and module.sequence_parallel_enabled
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad and (whole or any(getattr(parameter, name, False) for name in _MARKERS)):
                yield parameter


def _gradient_of(parameter: nn.Parameter) -> Tensor | None:
    main_grad = getattr(parameter, "main_grad", None)
    return parameter.grad if main_grad is None else main_grad


def _local(gradient: Any) -> Tensor:
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient  # FSDP2's are DTensors


def _is_summed(gradient: Tensor, group: object) -> bool:
    """The values must match too, since a CUDA graph's replay leaves the version alone. Only they cost a wait."""
    *mark, total = _summed.get(gradient, [None])
    return mark == [id(group), version_of(gradient)] and torch.equal(_local(gradient), total)


@torch.no_grad()
def sum_sequence_parallel_gradients(model: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Sums the gradients of the model's marked parameters over the group, in place and in one exchange.

    Every rank of the group calls this once between the last backward pass and the optimizer's step. Megatron's
    `main_grad` is summed where a parameter has one. A gradient stays None only if it is None on every rank.
    With no `group`, the sum is over all ranks.
    """
    require_module(model)
    if not (parameters := list(dict.fromkeys(_marked_parameters(model)))):
        return
    own = [_gradient_of(parameter) for parameter in parameters]
    if {_is_summed(gradient, group) for gradient in own if gradient is not None} == {True}:
        raise RuntimeError("these gradients have been summed over this group already: call this once for each step")
    gradients = [torch.zeros_like(p) if g is None else g for p, g in zip(parameters, own, strict=True)]
    pieces = [_local(gradient) for gradient in gradients]

    device = pieces[0].device
    dtype = torch.float64 if any(parameter.dtype == torch.float64 for parameter in parameters) else torch.float32
    present = torch.ones(len(own), dtype=dtype, device=device)
    absent = [index for index, gradient in enumerate(own) if gradient is None]
    if absent:
        present[absent] = 0
    flat = torch.cat([*(piece.flatten().to(device, dtype) for piece in pieces), present])
    dist.all_reduce(flat, group=group)

    *sums, present = flat.split([*(piece.numel() for piece in pieces), len(own)])
    for piece, total in zip(pieces, sums, strict=True):
        piece.copy_(total.view(piece.shape))
    for gradient, piece, total in zip(gradients, pieces, sums, strict=True):  # they may share one version
        _summed[gradient] = id(group), version_of(gradient), total.view(piece.shape).to(piece)
    for index in absent:  # only this waits for the device
        if present[index]:
            parameters[index].grad = gradients[index]
