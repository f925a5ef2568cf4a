"""Puts a fused layer's keys and values into an empty DynamicCache.

A training step fills one by default, and hardly anyone reads it. So an entry is only told where the keys and values
are, among what the backward pass keeps anyway, and copies them with its own `update` when it is first used.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils

from fusedlm._compat.torch import without_subclass_overrides
from fusedlm._fallback import require
from fusedlm._hf.hooks import watched_by
from fusedlm._hf.recognise.evidence import is_plain

KeysAndValues = Callable[[], tuple[Tensor, Tensor]]  # each [batch, heads, seq, dim]

_ENTRIES = tuple(filter(None, (getattr(cache_utils, f"Dynamic{kind}Layer", None) for kind in ("", "SlidingWindow"))))
_BYPASSED = (
    "the returned KV cache is a copy, which the gradient of the layer's output does not pass through, so its own "
    "gradient would lack that part. Patch the model with fuse_layers=False, and call it with skip_logits=False."
)


def _entry(cache: Any, slot: int) -> Any:
    entries = getattr(cache, "layers", ())
    return entries[slot] if slot < len(entries) else None


def require_empty(cache: Any, slot: int) -> None:
    """Any other cache may return something else than it is given."""
    require(type(cache) is DynamicCache, f"its cache is a {type(cache).__name__}")
    entry = _entry(cache, slot)
    require(entry is None or type(entry) in _ENTRIES, f"its cache has a {type(entry).__name__}")
    require(not cache.get_seq_length(slot), "the cache holds earlier tokens")
    for owner in (cache,) if entry is None else (cache, entry):
        is_stock = "update" not in owner.__dict__ and is_plain(type(owner), "update")
        require(is_stock, "other code has replaced its cache's `update`")


def scratch(slots: int) -> DynamicCache:
    """An empty one that keeps every token."""
    cache = DynamicCache()
    if _ENTRIES and hasattr(cache, "layers"):
        cache.layers = [_ENTRIES[0]() for _ in range(slots)]
    return cache


def _get_of_pending(entry: Any, name: str) -> Any:
    kind = type(entry).__base__
    if name == "__class__":
        return kind
    if name == "get_seq_length":
        return lambda *_: object.__getattribute__(entry, "_pending")[0]
    return getattr(kind if isinstance(getattr(kind, name, None), bool) else _fill(entry), name)


def _set_of_pending(entry: Any, name: str, value: Any) -> None:
    setattr(_fill(entry), name, value)


@functools.cache
def _pending_class(kind: type) -> type:
    """What an entry is an instance of until it is used. Its length and its class's flags are known meanwhile."""
    unregistered = {"_layer_type": None, "layer_type": None}
    methods = {"__getattribute__": _get_of_pending, "__setattr__": _set_of_pending}
    return type(kind)(kind.__name__, (kind,), unregistered | methods)


def _fill(entry: Any) -> Any:
    object.__setattr__(entry, "__class__", type(entry).__base__)
    _, make = vars(entry).pop("_pending")
    with torch.inference_mode(False), torch.enable_grad():
        entry.update(*make())
    _mark(entry)
    return entry


class _Bypassed(Tensor):
    """A plain tensor that refuses to show its gradient, which would lack the part that attention gives it in stock."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with without_subclass_overrides():
            watched = watched_by(function, args, kwargs)
            if any(isinstance(tensor, _Bypassed) and tensor.grad_fn is not None for tensor in watched):
                raise RuntimeError(_BYPASSED)
            if function in (Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__repr__):
                args[0].__class__ = Tensor  # for as long as it takes to name its class
                try:
                    return function(*args, **kwargs or {})
                finally:
                    args[0].__class__ = _Bypassed
            return function(*args, **kwargs or {})


def _mark(entry: Any) -> None:
    for tensor in (getattr(entry, "keys", None), getattr(entry, "values", None)):
        if type(tensor) is Tensor and tensor.requires_grad:
            tensor.__class__ = _Bypassed


def store(cache: Any, slot: int, make: KeysAndValues, length: int, is_saved: bool) -> None:
    """`is_saved`: the backward pass keeps the buffers. Otherwise nothing does, and a copy is smaller."""
    entry = _entry(cache, slot) if is_saved and not getattr(cache, "offloading", False) else None
    if entry is not None:
        vars(entry)["_pending"] = length, make
        entry.__class__ = _pending_class(entry.__class__)
        return
    cache.update(*make(), slot)
    if is_saved:
        _mark(_entry(cache, slot))
