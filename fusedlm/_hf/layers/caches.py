"""Puts a fused layer's keys and values into an empty DynamicCache, and a delta net's states into any.

A training step fills one by default, and hardly anyone reads it. So an entry is only told where the keys and values
are, among what the backward pass keeps anyway, and copies them with its own `update` when it is first used.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, cache_utils

from fusedlm._compat.torch import without_subclass_overrides
from fusedlm._fallback import require
from fusedlm._hf.hooks import watched_by
from fusedlm._hf.layers.spec import NUMBER, child
from fusedlm._hf.recognise.evidence import is_plain
from fusedlm._ops.autograd import can_call_directly

KeysAndValues = Callable[[], tuple[Tensor, Tensor]]  # each [batch, heads, seq, dim]

_ENTRIES = tuple(filter(None, (getattr(cache_utils, f"Dynamic{kind}Layer", None) for kind in ("", "SlidingWindow"))))
_STATE_METHODS = [f"{verb}_{kind}_state" for verb in ("get", "update") for kind in ("conv", "recurrent")]
_STATE_METHODS += "has_previous_state", "increase_count"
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
        _require_stock(owner, "update")


def _require_stock(owner: Any, *methods: str) -> None:
    if not methods or (all(name not in owner.__dict__ for name in methods) and is_plain(type(owner), *methods)):
        return
    for name in methods:  # to tell which
        is_stock = name not in owner.__dict__ and is_plain(type(owner), name)
        require(is_stock, f"other code has replaced its cache's `{name}`")


def usual_conv_state(layer: nn.Module, core: Any) -> tuple[int, int]:
    """Its channels and taps. No probe shows what a delta net keeps in a cache, so only transformers' own will do."""
    net, conv = child(layer, core.module), child(layer, core.conv_weight.path)
    require(is_plain(type(net)), "a delta net runs code from outside transformers")
    channels, _, taps = conv.weight.shape
    is_usual = conv.kernel_size == (taps,) == (getattr(net, "conv_kernel_size", None),)
    require(is_usual, "a delta net's state has another length than its convolution")
    return channels, taps


def states_of(cache: Any, layer: nn.Module, core: Any, x: Tensor, dtype: torch.dtype) -> tuple[Any, dict[str, Tensor]]:
    """A delta net's entry, and its half's inputs: any states that the entry holds, and room for the next."""
    require(can_call_directly((x,)), "its delta net fills a cache while it is traced")  # an operator writes no input
    require(type(cache) is DynamicCache, f"its cache is a {type(cache).__name__}")
    entry = _entry(cache, getattr(child(layer, core.module), NUMBER))
    require(type(entry) is cache_utils.LinearAttentionLayer, f"its cache has a {type(entry).__name__}")
    is_usual = entry.number_of_states == 1 and not (entry.record_past or cache.offloading)
    require(is_usual, "its cache does more than hold the last states")
    for owner in (cache, entry):
        _require_stock(owner, *[name for name in _STATE_METHODS if callable(getattr(owner, name, None))])
    conv = x.new_empty(len(x), *usual_conv_state(layer, core), dtype=dtype)
    state = x.new_empty(len(x), core.heads, core.key_dim, core.value_dim, dtype=torch.float32)
    inputs = {"final_conv": conv, "final_state": state}
    if entry.has_previous_state[0]:
        inputs |= {"initial_conv": entry.conv_states[0], "initial_state": entry.recurrent_states[0]}
        forms = [(t.shape, t.dtype, t.device) for t in inputs.values() if type(t) is Tensor]
        require(forms[:2] == forms[2:], "its cache's states have another shape, dtype or device")
    return entry, inputs


def store_states(entry: Any, inputs: dict[str, Tensor], length: int) -> None:
    """After a call on `length` tokens. Newer releases count the convolution's inputs that an entry is given."""
    conv = inputs["final_conv"]
    if (count := getattr(entry, "cumulative_length_linear", None)) is not None:  # its own copy would wait for a GPU
        entry.cumulative_length_linear = count.to(conv.device, non_blocking=conv.is_cuda).add_(length - conv.size(2))
    entry.update_conv_state(conv)
    entry.update_recurrent_state(inputs["final_state"])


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
