"""A padded batch's wanted tokens as one row, and the stand-in for a layer that runs it on that row.

Each layer but the last returns hidden states that are unpacked only if the stack reads them, so that as a rule the
batch is packed once and unpacked once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from fusedlm.functional._torch import float_obstacle
from fusedlm.patching.deferred import Deferred
from fusedlm.patching.layers import caches
from fusedlm.patching.layers.layouts import Layout, layout_of
from fusedlm.patching.layers.transcript import MASK, TABLES
from fusedlm.patching.leaves.attention import tensor_obstacle
from fusedlm.patching.masks.patterns import CompactMask, Pattern, pattern_of
from fusedlm.patching.survey import Selection, put_rows, take_rows

_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")  # the children of wrappers that pass a call on


class Packing:
    """One call's correspondence between [batch, seq, ...] and [1, tokens, ...]."""

    def __init__(self, selection: Selection, shape: torch.Size, holds_masked: bool) -> None:
        self.selection, self.shape, self.holds_masked = selection, shape, holds_masked
        self.index = functools.cache(selection.on)  # by device
        self.shared: dict[int, tuple[Any, Any]] = {}  # by the id of what the layers share: itself, and its packed form
        self.reasons: set[str] = set()  # why layers ran on the padded batch

    def pack(self, x: Tensor) -> Tensor:
        return take_rows(x.expand(*self.shape, *x.shape[2:]).flatten(0, 1), self.index(x.device))[None]

    def unpack(self, x: Tensor) -> Tensor:
        return put_rows(x.squeeze(0), self.index(x.device), self.shape.numel()).unflatten(0, self.shape)

    def once(self, pack: Callable[[Any], Any], value: Any) -> Any:
        """`pack(value)`, computed for the first layer and reused by the rest."""
        if id(value) not in self.shared:
            self.shared[id(value)] = value, pack(value)
        return self.shared[id(value)][1]

    def pack_mask(self, pattern: Pattern) -> CompactMask:
        """Each query's first key is found in the padded batch, where holes count towards a window."""
        index, count = self.index(pattern.request["device"]), self.selection.count
        first = index - index % pattern.q_len
        if pattern.starts is not None:
            first = first + self.pack(pattern.starts)[0]
        if pattern.window is not None:
            first = torch.maximum(first, index + 1 - pattern.window)
        starts = torch.searchsorted(index[:count], first)
        starts[count:].fill_(count)  # the tokens that round the length up see only each other

        key_mask = self.pack(pattern.key_mask) if self.holds_masked and pattern.key_mask is not None else None
        sizes = {"batch_size": 1, "q_length": len(index), "kv_length": len(index), "attention_mask": key_mask}
        if "cache_position" in pattern.request:
            sizes["cache_position"] = torch.arange(len(index), device=index.device)
        packed = Pattern(pattern.implementation, pattern.request | sizes, pattern.window, starts[None], None)
        return CompactMask.of(packed, weights_wanted=False)


class _Padded(Deferred):
    """Hidden states between two layers: packed, but passing for the padded batch."""

    packing: Packing
    packed: Tensor
    value: Tensor | None = None

    def compute(self) -> Tensor:
        if self.value is None:
            self.value = self.packing.unpack(self.packed.detach())
        return self.value


class _Unpack(torch.autograd.Function):
    """Gives a _Padded its place in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, packing: Packing) -> Tensor:
        padded = _Padded.shell((*packing.shape, packed.size(2)), packed.dtype, packed.device)
        padded.packed, padded.packing, ctx.packing = packed, packing, packing
        return padded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.packing.pack(gradient), None


class PackedLayer:
    """Takes and returns a padded batch. The layer, with its checkpointing and sharding, is given a packed one."""

    def __init__(self, layer: nn.Module, packing: Packing, scratch: DynamicCache, is_last: bool) -> None:
        self._layer, self._packing, self._scratch, self._is_last = layer, packing, scratch, is_last

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layout, packing = layout_of(without_wrappers(self._layer)), self._packing
        assert layout is not None
        names = layout.arguments.positional[: len(args)]
        given = dict(zip(names, args, strict=True), **kwargs)
        hidden, cache = layout.arguments.positional[0], given.get(layout.arguments.cache or "")
        x = given[hidden]

        reason = _call_obstacle(layout, given, packing.shape)
        if reason:
            packing.reasons.add(reason)
            given[hidden] = x.view(x.shape) if isinstance(x, _Padded) else x  # this unpacks it
        else:
            given[hidden] = x.packed if isinstance(x, _Padded) and x.value is None else packing.pack(x)
            given[MASK] = packing.once(packing.pack_mask, given[MASK].pattern)
            if layout.core.rope:
                given[TABLES] = tuple(packing.once(packing.pack, table) for table in given[TABLES])
            if cache is not None:
                given[layout.arguments.cache or ""] = self._scratch
        output = self._layer(*(given[name] for name in names), **{name: given[name] for name in kwargs})
        if reason:
            return output

        if cache is not None and layout.cache_slot is not None and self._scratch.get_seq_length(layout.cache_slot):
            k_and_v = list(self._scratch)[layout.cache_slot][:2]
            caches.store(cache, layout.cache_slot, *(packing.unpack(x.transpose(1, 2)) for x in k_and_v))
        y = output[0] if layout.in_tuple else output
        y = packing.unpack(y) if self._is_last else _Unpack.apply(y, packing)
        return (y,) if layout.in_tuple else y


def _call_obstacle(layout: Layout, given: dict[str, Any], shape: torch.Size) -> str | None:
    arguments, mask, (batch, length) = layout.arguments, given.get(MASK), shape
    x, cache, pattern = given[arguments.positional[0]], given.get(arguments.cache or ""), pattern_of(mask)
    if cache is not None and type(cache) is not DynamicCache:
        return f"its cache is a {type(cache).__name__}"
    if pattern is None or not pattern.causal or pattern.key_mask is None:
        return "its mask is not a causal one that fusedlm has made"
    if x.shape[:2] != shape or given[MASK].shape != (batch, 1, length, length):
        return "the layers are given other tokens than the labels are for"
    if given[MASK].weights_wanted:
        return "it was given `output_attentions`"
    if reason := arguments.obstacle(given):
        return reason
    if layout.core.rope and not all(t.shape[:-1] in (shape, (1, length)) for t in given[TABLES]):
        return "RoPE's tables do not have the usual shape"
    if isinstance(x, _Padded):
        return None
    # Stock attention would compare every token of the batch with every other.
    heads = torch.empty(0, 0, 0, layout.core.head_dim, dtype=x.dtype, device=x.device)
    return float_obstacle(x) or tensor_obstacle(heads, heads, heads)


def without_wrappers(layer: Any) -> Any:
    inner = next((layer._modules[name] for name in _WRAPPED if name in layer._modules), None)
    return layer if inner is None else without_wrappers(inner)
