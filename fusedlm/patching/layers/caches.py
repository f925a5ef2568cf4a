"""Puts a fused layer's keys and values into an empty DynamicCache.

A training step fills one by default, and hardly anyone reads it. `update` would copy tensors that are being kept for
the backward pass anyway, so the cache gets those themselves, wherever that leaves it in the state that `update` does.
"""

from __future__ import annotations

import functools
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


def _share(entry: Any, k: Tensor, v: Tensor, noted: tuple[str, ...]) -> None:
    """Does what `entry.update(k, v)` would, without its copies. `noted` names what the entry records of k."""
    if entry.is_sliding:
        entry.lazy_initialization(k, v)
        entry.cumulative_length = k.size(2)
        k, v = k[:, :, 1 - entry.sliding_window :], v[:, :, 1 - entry.sliding_window :]
    else:  # without the two empty tensors that `lazy_initialization` makes
        vars(entry).update({name: getattr(k, name) for name in noted}, is_initialized=True)
    entry.keys, entry.values = k, v


@functools.cache
def _noted_by(kind: type) -> tuple[str, ...] | None:
    """The attributes of k that this class of entry records, or None if `_share` and its `update` differ."""
    if kind.__module__ != DynamicCache.__module__ or kind.__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer"):
        return None
    options = {"sliding_window": 3} if kind.is_sliding else {}  # type: ignore[attr-defined]
    try:
        with isolated():
            k, v = random(2, 2, 3, 5, 4)
            ours, stock = kind(**options), kind(**options)
            stock.update(k, v)
            noted = tuple(name for name in ("dtype", "device") if name in vars(stock))
            _share(ours, k, v, noted)
    except (AttributeError, TypeError):  # these methods and their parameters vary by release
        return None
    states = [{name: x.tolist() if isinstance(x, Tensor) else x for name, x in vars(e).items()} for e in (ours, stock)]
    return noted if states[0] == states[1] else None


def store(cache: Any, slot: int, k: Tensor, v: Tensor) -> None:
    """k and v are [batch, seq, heads, dim]. If no backward pass keeps the buffer round them, a copy is smaller."""
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if not torch.compiler.is_compiling() and slot < len(getattr(cache, "layers", ())):
        entry = cache.layers[slot]
        kind: type = type(entry)
        noted = _noted_by(kind)
        if noted is not None and not cache.offloading and not getattr(entry, "record_past", False):
            if not k.requires_grad:
                k, v = (x.clone(memory_format=torch.contiguous_format) for x in (k, v))
            _share(entry, k, v, noted)
            return
    cache.update(k, v, slot)
