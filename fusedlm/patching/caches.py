"""Puts a fused layer's keys and values into an empty DynamicCache.

A training step fills one by default, and hardly anyone reads it. `update` would copy tensors that are being kept for
the backward pass anyway, so the cache gets those themselves, wherever that leaves it in the state that `update` does.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from fusedlm.patching.probe import isolated, random


def obstacle(cache: Any, slot: int) -> str | None:
    """Any other cache may return something else than it is given."""
    if type(cache) is not DynamicCache:
        return f"its cache is a {type(cache).__name__}"
    return "the cache holds earlier tokens" if cache.get_seq_length(slot) else None


def _share(entry: Any, k: Tensor, v: Tensor) -> None:
    if not entry.is_sliding:  # without the two empty tensors that `lazy_initialization` makes
        entry.dtype, entry.device, entry.is_initialized = k.dtype, k.device, True
    else:
        entry.lazy_initialization(k, v)
        entry.cumulative_length = k.size(2)
        k, v = k[:, :, 1 - entry.sliding_window :], v[:, :, 1 - entry.sliding_window :]
    entry.keys, entry.values = k, v


@functools.cache
def _can_share(kind: type) -> bool:
    """Whether `_share` does what `update` does to this class of a cache's entry for a layer."""
    if kind.__module__ != DynamicCache.__module__ or kind.__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer"):
        return False
    if len(inspect.signature(kind.lazy_initialization).parameters) != 3:  # type: ignore[attr-defined]
        return False
    with isolated():
        k, v = random(2, 2, 3, 5, 4)
        ours, stock = (kind(3) if kind.is_sliding else kind() for _ in range(2))  # type: ignore[attr-defined]
        _share(ours, k, v)
        stock.update(k, v)
    states = [{name: x.tolist() if isinstance(x, Tensor) else x for name, x in vars(e).items()} for e in (ours, stock)]
    return states[0] == states[1]


def store(cache: Any, slot: int, k: Tensor, v: Tensor) -> None:
    """k and v are [batch, seq, heads, dim]. If no backward pass keeps the buffer round them, a copy is smaller."""
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if k.requires_grad and not torch.compiler.is_compiling() and slot < len(getattr(cache, "layers", ())):
        entry = cache.layers[slot]
        kind: type = type(entry)
        if _can_share(kind) and not cache.offloading and not getattr(entry, "record_past", False):
            _share(entry, k, v)
            return
    cache.update(k, v, slot)
