"""Keeps a stack's checkpoints, the inputs of its layers, in the host's memory until the backward pass.

The copies run on a stream of their own, beside the layers. The GPU holds the newest two checkpoints in the forward
pass, and in the backward pass the one in use and the next.
"""

import contextlib
import functools
import os
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._blocks.packed import has_packed_weights
from fusedlm._compat.torch import is_transformed, saved_tensors_hooks, version_of
from fusedlm._hf.patch import Fusion
from fusedlm._ops.torch_library import is_capturing

OFFLOAD = "offload_checkpoints"

_PAGE_BYTES = 16 << 20  # all of one size, so that batches of any length reuse them
_LEAST_BYTES = 4 << 20  # a smaller checkpoint is not worth the host's time
_RESIDENT = 2
_MODIFIED = "one of the variables needed for gradient computation has been modified by an inplace operation"


class _Host:
    """One GPU's pinned pages. Only its stream touches them, so a page can be reused as soon as it is returned."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.free = torch.cuda.Stream(device), list[Tensor]()
        # Pinned memory cannot be swapped out, and the other GPUs' processes want their share.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.unmade = memory // (2 * torch.cuda.device_count() * _PAGE_BYTES)

    def take(self, size: int) -> list[Tensor]:
        """Pages for this many bytes, or none if there are too few."""
        count = -(-size // _PAGE_BYTES)
        if count > len(self.free) + self.unmade:
            return []
        return [self.free.pop() if self.free else self._make() for _ in range(count)]

    def _make(self) -> Tensor:
        self.unmade -= 1
        return torch.empty(_PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)


_host_of = functools.cache(_Host)


class _Saved:
    """A tensor that stays where it is. Under hooks, autograd leaves the check of its version to them."""

    def __init__(self, x: Tensor) -> None:
        self.value: Any = x.detach()
        self.version = version_of(x)

    def is_modified(self) -> bool:
        return version_of(self.value) != self.version

    def take(self) -> Tensor:
        if self.is_modified():
            raise RuntimeError(f"{_MODIFIED}: a tensor of shape {list(self.value.shape)}")
        return self.value


class _Checkpoint(_Saved):
    """One that is copied to the host. `value` is None while it is only there."""

    def __init__(self, x: Tensor, pages: list[Tensor], earlier: "_Checkpoint | None") -> None:
        super().__init__(x)
        self.host, self.pages, self.earlier = _host_of(x.device), pages, earlier
        self.shape, self.dtype, self.stream = x.shape, x.dtype, torch.cuda.current_stream(x.device)
        self.copied: Any = None  # an event, until the layers' stream has waited for it
        self._copy(to_host=True)

    def _copy(self, to_host: bool) -> None:
        pieces = self.value.view(-1).view(torch.uint8).split(_PAGE_BYTES)
        self.host.stream.wait_stream(self.stream)
        with torch.cuda.stream(self.host.stream):
            for piece, page in zip(pieces, self.pages, strict=True):
                target, source = (page[: len(piece)], piece) if to_host else (piece, page[: len(piece)])
                target.copy_(source, non_blocking=True)
            self.copied = self.host.stream.record_event()
        self.version = version_of(self.value)

    def _wait(self) -> None:
        """The allocator may hand the memory to the layers' stream as soon as it is freed."""
        if self.copied is not None:
            self.stream.wait_event(self.copied)
            self.copied = None

    def release(self) -> None:
        self._wait()
        if self.value is not None and not self.is_modified():
            self.value = None

    def fetch(self) -> None:
        if self.value is None:
            with torch.cuda.stream(self.stream):
                self.value = torch.empty(self.shape, dtype=self.dtype, device=self.stream.device)
            self._copy(to_host=False)

    def take(self) -> Tensor:
        self.fetch()
        value = super().take()
        self.release()
        if self.earlier:
            self.earlier.fetch()
        return value

    def __del__(self) -> None:
        self._wait()
        self.host.free += self.pages


class _Offloading(torch.autograd.graph.saved_tensors_hooks):
    """A checkpointed layer hides what it saves behind hooks of its own, so these see little but its input."""

    def __init__(self, owner: Fusion) -> None:
        super().__init__(self._pack, lambda saved: saved.take())
        self.owner, self.newest = owner, deque[_Checkpoint]()

    def _pack(self, x: Tensor) -> _Saved:
        # Whoever made a leaf, such as the embeddings under PEFT, still holds it.
        is_stream = type(x) is Tensor and x.is_cuda and x.dim() == 3 and not x.is_leaf and x.is_contiguous()
        latest = self.newest[-1] if self.newest else None
        if not is_stream or x.nbytes < _LEAST_BYTES or (latest and latest.shape != x.shape):
            return _Saved(x)
        if latest and latest.value is not None and latest.value.is_set_to(x) and not latest.is_modified():
            return latest
        if not (pages := _host_of(x.device).take(x.nbytes)):
            self.owner.count_fallback(OFFLOAD, "the host has too little memory")
            return _Saved(x)
        self.owner.count_served(OFFLOAD)
        self.newest.append(checkpoint := _Checkpoint(x, pages, latest))
        if len(self.newest) > _RESIDENT:
            self.newest.popleft().release()
        return checkpoint

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        self.newest.clear()
        del self.pack_hook  # a cycle


def offloading(owner: Fusion, stack: Any, wanted: bool | None) -> contextlib.AbstractContextManager[Any]:
    """For a stack's forward. `wanted` is the switch: None stands for whether the layers have packed weights."""
    checkpoints = getattr(stack, "gradient_checkpointing", False) and stack.training and torch.is_grad_enabled()
    if wanted is False or not checkpoints or not torch.cuda.is_initialized():
        return contextlib.nullcontext()
    lists = (layers for layers in stack.children() if isinstance(layers, nn.ModuleList) and layers)
    wanted = wanted or any(has_packed_weights(layers[len(layers) // 2]) for layers in lists)
    # The caller's own hooks have the first say.
    is_free = saved_tensors_hooks(False) is None and not is_capturing() and not is_transformed()
    return _Offloading(owner) if wanted and is_free else contextlib.nullcontext()
