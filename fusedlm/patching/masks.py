"""Attention masks as the kernels take them: a few numbers a token, never queries x keys.

The model's own forward still asks transformers for its mask, which works out the cache's lengths and offsets. Only the
last step, filling in the matrix, is replaced.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fusedlm.patching.blocks import OVERLAYS, Blocks, blocks_of
from fusedlm.patching.deferred import Deferred
from fusedlm.patching.patch import unpatched_state
from fusedlm.patching.rebind import Argument, Forward, Rebinding, can_rebind, globals_used, names_used, rebind
from fusedlm.patching.releases import masks as requests
from fusedlm.patching.shard import Shard, current_shard
from fusedlm.ulysses._group import UlyssesError

aten = torch.ops.aten

IMPLEMENTATIONS = ("eager", "sdpa")

_CREATORS = {"create_causal_mask": False, "create_sliding_window_causal_mask": True}  # whether each has a window
_BIDIRECTIONAL = "create_bidirectional_mask"
_FOR_GENERATE = "create_masks_for_generate"
# Any other argument changes the pattern.
_UNDERSTOOD = {
    "config",
    "inputs_embeds",
    "attention_mask",
    "cache",
    "past_key_values",
    "position_ids",
    "layer_idx",
    "allow_is_causal_skip",
}
_UNDERSTOOD_CAUSAL = _UNDERSTOOD | set(OVERLAYS)
_UNDERSTOOD_BOTH_WAYS = _UNDERSTOOD | {"encoder_hidden_states", "allow_is_bidirectional_skip"}


class Pattern:
    """Which keys each query sees, both as arguments for `functional.attention` and as the stock mask."""

    def __init__(
        self,
        implementation: str,
        request: dict[str, Any],
        window: int | None,
        starts: Tensor | None,
        shard: Shard | None,
    ) -> None:
        """`request` is what transformers gives a mask builder; `starts` is the start of each token's document."""
        self.implementation, self.request, self.starts = implementation, request, starts
        self.shard = shard  # under sequence parallelism, where the pattern spans every rank's tokens
        self.built: dict[tuple[str, bool], Tensor | None] = {}
        self.filled: Tensor | None = None  # what stock code has been given to read, and perhaps to write
        self.q_len, self.k_len = request["q_length"], request["kv_length"]
        self.key_mask = _key_mask(request["attention_mask"], request["kv_offset"], self.k_len)

        # The first query's own key. In a static cache unwritten slots follow the last query's, and this is a tensor.
        own_key = request["q_offset"] - request["kv_offset"]
        self.causal = not isinstance(own_key, Tensor) and own_key + self.q_len == self.k_len
        self.window = window if self.causal else None
        self.key_range: Tensor | None = None
        if starts is not None or not self.causal:
            end = torch.arange(1, self.q_len + 1, device=request["device"])[None] + own_key
            first = torch.zeros_like(end) if starts is None else starts
            if window is not None:
                first = torch.maximum(first, end - window)
            self.key_range = torch.stack((first, end.expand_as(first)), -1).int()

    def dense(self, implementation: str, may_omit: bool) -> Tensor | None:
        """The mask as stock attention takes it. With `may_omit`, None where sdpa's `is_causal` says it all."""
        if (implementation, may_omit) not in self.built:
            request, starts = dict(self.request), self.starts
            if starts is not None and (torch.compiler.is_compiling() or starts.any()):
                visible, first = request["mask_function"], starts.expand(request["batch_size"], -1)
                request["mask_function"] = lambda row, head, q, k: visible(row, head, q, k) & (k >= first[row, q])
                request["allow_is_causal_skip"] = False
            if not may_omit:
                request["allow_is_causal_skip"] = request["allow_is_bidirectional_skip"] = False
            self.built[implementation, may_omit] = requests.build(implementation, request)
        return self.built[implementation, may_omit]


class TwoWayPattern(Pattern):
    """An encoder's. Some releases of transformers separate documents in it, after any step other than +1."""

    def __init__(
        self, implementation: str, request: dict[str, Any], positions: Tensor | None, shard: Shard | None
    ) -> None:
        super().__init__(implementation, request, None, None, shard)
        self.causal, self.key_range = False, None
        if positions is not None and request["mask_function"] is not requests.stock("bidirectional_mask_function"):
            starts = _document_starts(positions.to(request["device"]), None, any_jump=True)
            self.key_range = torch.stack((starts, torch.searchsorted(starts, starts, right=True)), -1).int()


class CompactMask(Deferred):
    """The [batch, 1, queries, keys] mask that stock code expects, filled in only if stock code reads it."""

    pattern: Pattern
    weights_wanted: bool  # the caller asked for output_attentions

    @classmethod
    def of(cls, pattern: Pattern, weights_wanted: bool) -> CompactMask:
        request = pattern.request
        dtype = requests.dtype_of(pattern.implementation, request)
        mask = cls.shell((request["batch_size"], 1, pattern.q_len, pattern.k_len), dtype, request["device"])
        mask.pattern, mask.weights_wanted = pattern, weights_wanted
        return mask

    def compute(self) -> Tensor:
        if self.pattern.filled is None:
            dense = self.pattern.dense(self.pattern.implementation, may_omit=False)
            assert dense is not None
            self.pattern.filled = dense.contiguous()
        return self.pattern.filled

    def postpone(self, operation: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        if self.pattern.filled is None and self._is_kept_whole(operation, *operands):
            return CompactMask.of(self.pattern, self.weights_wanted)
        return None

    def _is_kept_whole(self, operation: Any, *operands: Any) -> bool:
        """Reentrant checkpointing detaches a mask, and attention may cut it to the number of keys."""
        if operation is not aten.slice.Tensor:
            return operation in (aten.detach.default, aten.alias.default)
        dim, start, stop, step = operands + (0, None, None, 1)[len(operands) :]
        if dim == 3 and self.pattern.shard:  # it has counted one rank's keys
            stop = None
        return slice(start, stop, step).indices(self.size(dim)) == (0, self.size(dim), 1)

    def may_have_changed(self) -> bool:
        return self.pattern.filled is not None and (self.is_inference() or self._version > 0)


# torch.compile cannot trace the making of a tensor without storage. Its graph gets the stock mask, labelled with the
# pattern, and the compiler drops that mask again if only the label is read.


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _seal(mask: Tensor) -> Tensor:
    """Runs on the compiler's stand-in for the mask, which no later graph will see."""
    mask = mask.view(mask.shape)
    vars(mask)["sealed_at"] = None if mask.is_inference() else mask._version
    return mask


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _damage(mask: Tensor) -> Tensor:
    """Empty if this graph sealed the mask and has not written to it. Traced code can branch on a size."""
    return mask.new_empty(int(mask.is_inference() or vars(mask).get("sealed_at") != mask._version))


def _mask_of(pattern: Pattern, weights_wanted: bool) -> Tensor | None:
    if not torch.compiler.is_compiling():
        return CompactMask.of(pattern, weights_wanted)
    mask = pattern.dense(pattern.implementation, may_omit=True)
    if mask is not None:
        mask = _seal(mask)
        mask.pattern, mask.weights_wanted = pattern, weights_wanted
    return mask


def pattern_of(mask: Any) -> Pattern | None:
    """What the kernels can take in place of this mask, if it is still as it was made."""
    if isinstance(mask, CompactMask):
        return None if mask.may_have_changed() else mask.pattern
    if torch.compiler.is_compiling() and hasattr(mask, "pattern") and not _damage(mask).numel():
        return mask.pattern
    return None


def shard_of(mask: Tensor | None) -> Shard | None:
    return mask.pattern.shard if isinstance(mask, CompactMask) else None


def require_shard(mask: Tensor | None, module: nn.Module) -> Shard:
    """Any other mask would keep attention within this rank's block."""
    shard = shard_of(mask)
    if shard is None or not isinstance(mask, CompactMask) or mask.may_have_changed():
        raise UlyssesError(
            f"{type(module).__name__} would see one rank's tokens only. It needs a causal, sliding-window or "
            "bidirectional mask that the model has made for self-attention, and cannot be called on its own."
        )
    return shard


def _key_mask(padding: Tensor | None, offset: int, length: int) -> Tensor | None:
    if padding is None or (offset == 0 and padding.size(-1) == length):
        return padding
    return F.pad(padding, (-offset, offset + length - padding.size(-1)))


def _document_starts(positions: Tensor, padding: Tensor | None, any_jump: bool) -> Tensor:
    """For each token, the index of its document's first token. Reads nothing back from the device.

    A document starts where positions return to the row's lowest, on a token that is not padding. With `any_jump`, it
    starts after any step other than +1: that is transformers' rule when it has neither a mask nor a cache.
    """
    is_start = positions != positions.roll(1, -1) + 1 if any_jump else positions == positions.amin(-1, keepdim=True)
    if (real := _key_mask(padding, 0, positions.size(-1))) is not None:
        is_start = is_start & real
    return (is_start * torch.arange(positions.size(-1), device=positions.device)).cummax(-1).values


class _Redirect:
    """A view of a config that names our mask builder, which collects the request and builds nothing."""

    _attn_implementation = requests.COLLECTOR

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _is_understood(given: dict[str, Any], understood: set[str]) -> bool:
    config = given.get("config")
    return (
        config is not None
        and config._attn_implementation in IMPLEMENTATIONS
        and requests.has_stock_builder(config._attn_implementation)
        and all(value is None or name in understood for name, value in given.items())
    )


def _whole_sequence(given: dict[str, Any], shard: Shard) -> dict[str, Any]:
    """A mask creator's arguments as one process would have given them. It reads only the embeddings' shape."""
    embeds = given["inputs_embeds"]
    whole = {"inputs_embeds": embeds[:, :1].expand(-1, shard.length, -1)}
    if given.get("attention_mask") is not None:  # some models make one of ones
        ones = torch.ones(1, 1, dtype=torch.bool, device=embeds.device).expand(len(embeds), shard.length)
        whole["attention_mask"] = ones if shard.padding is None else shard.padding
    if given.get("position_ids") is not None:
        whole["position_ids"] = shard.positions
    return given | whole


def _create_mask(sliding: bool, packed: bool, weights_wanted: bool, stock: Forward, /, *args: Any, **given: Any) -> Any:
    """Takes the place of one of transformers' mask creators."""
    if args or not _is_understood(given, _UNDERSTOOD_CAUSAL) or not getattr(given["config"], "is_causal", True):
        return stock(*args, **given)
    config, shard, blocks = given["config"], current_shard(), blocks_of(given, sliding)
    if (blocks is None or shard is not None) and any(given.get(name) is not None for name in OVERLAYS):
        return stock(**given)
    if shard is not None:
        given = _whole_sequence(given, shard)

    # Positions are withheld because transformers would wait for the device to look at them.
    request = stock(**{**given, "config": _Redirect(config), "position_ids": None})
    if not isinstance(request, dict):  # the caller supplied a finished mask
        return request
    padding, q_offset = request["attention_mask"], request["q_offset"]
    if padding is not None and padding.shape[:-1] != (request["batch_size"],):
        return stock(**given)
    request["config"] = config
    if isinstance(q_offset, Tensor):
        request["q_offset"] = q_offset.clone()  # the cache advances it in place

    starts = None
    positions = given.get("position_ids") if packed else None
    nothing_cached = not isinstance(q_offset, Tensor) and q_offset == 0
    if positions is not None and nothing_cached and positions.shape[1:] == (request["q_length"],):
        cached = given.get("cache", given.get("past_key_values")) is not None if shard is None else shard.cached
        any_jump = padding is None and not cached and requests.knows_documents(request)
        starts = _document_starts(positions.to(request["device"]), padding, any_jump)

    if blocks is None:
        window = config.sliding_window if sliding else None
        return _mask_of(Pattern(config._attn_implementation, request, window, starts, shard), weights_wanted)
    pattern = _with_blocks(config._attn_implementation, request, blocks, starts)
    return stock(**given) if pattern is None else _mask_of(pattern, weights_wanted)


def _with_blocks(implementation: str, request: dict[str, Any], blocks: Blocks, starts: Tensor | None) -> Pattern | None:
    """None if ranges cannot describe the blocks, or a row has several documents as well."""
    pattern = Pattern(implementation, request | {"use_vmap": False}, None, None, None)  # vmap fails in a compact mask
    if starts is not None:
        elsewhere = starts != starts[:, -1:]
        if (elsewhere if pattern.key_mask is None else elsewhere & pattern.key_mask[:, : pattern.q_len]).any():
            return None
    pattern.causal, pattern.key_range = False, blocks.key_range(request, pattern.key_mask)
    return None if pattern.key_range is None else pattern


def _create_bidirectional_mask(weights_wanted: bool, stock: Forward, /, *args: Any, **given: Any) -> Any:
    traced = not torch.compiler.is_compiling() and torch._C._get_tracing_state()
    if args or traced or not _is_understood(given, _UNDERSTOOD_BOTH_WAYS):
        return stock(*args, **given)
    config, shard = given["config"], current_shard()
    if shard is None and given.get("attention_mask") is None and given.get("position_ids") is None:
        return stock(**given)
    if shard is not None:
        if given.get("encoder_hidden_states") is not None:
            return stock(**given)
        given = _whole_sequence(given, shard)

    request = stock(**{**given, "config": _Redirect(config)})
    if not isinstance(request, dict):  # the caller supplied a finished mask
        return request
    request["config"], padding = config, request["attention_mask"]
    if padding is not None and padding.shape[:-1] != (request["batch_size"],):
        return stock(**given)
    if shard is not None and shard.pads:  # a causal mask hides them by itself
        real = torch.arange(shard.length, device=request["device"]) < shard.length - shard.pads
        request["attention_mask"] = real.repeat(request["batch_size"], 1) if padding is None else padding & real

    pattern = TwoWayPattern(config._attn_implementation, request, given.get("position_ids"), shard)
    if shard is None and pattern.key_mask is None and pattern.key_range is None:
        return pattern.dense(pattern.implementation, may_omit=True)  # models take None to mean that nothing is hidden
    return _mask_of(pattern, weights_wanted)


def _compact(value: Any, packed: bool, weights_wanted: bool, callers: tuple[Any, ...] = ()) -> Any:
    """A version of a mask creator, or of a function or table that leads to one, whose masks are compact.

    None for anything else.
    """
    for name, sliding in _CREATORS.items():
        if value is requests.stock(name):
            return requests.with_newest_names(functools.partial(_create_mask, sliding, packed, weights_wanted), value)
    if value is requests.stock(_BIDIRECTIONAL):
        return requests.with_newest_names(functools.partial(_create_bidirectional_mask, weights_wanted), value)

    if any(value is caller for caller in callers):
        return None
    if type(value) is dict:
        members = value
    elif can_rebind(value):
        members = {name: member for name, member in globals_used(value).items() if "mask" in name.lower()}
    else:
        return None
    versions = {name: _compact(member, packed, weights_wanted, (*callers, value)) for name, member in members.items()}
    overrides = {name: version for name, version in versions.items() if version is not None}
    if not overrides:
        return None
    return value | overrides if members is value else rebind(value, overrides)


def _compact_methods(module_class: type[nn.Module], packed: bool, weights_wanted: bool) -> dict[str, Forward]:
    """The forward if it makes masks, and the methods that it leaves them to, as BERT's does."""
    names = {"forward", *(name for name in names_used(module_class.forward) if "mask" in name)}
    methods = {name: inspect.getattr_static(module_class, name, None) for name in names}
    versions = {name: _compact(method, packed, weights_wanted) for name, method in methods.items() if callable(method)}
    return {name: version for name, version in versions.items() if version is not None}


class _WithMethods:
    """A module but for some of its methods, in a form that torch.compile can trace."""

    def __init__(self, module: nn.Module, methods: dict[str, Forward]) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_methods", methods)

    def __getattr__(self, name: str) -> Any:
        if name in self._methods and name not in vars(self._module):
            return functools.partial(self._methods[name], self._module)
        return getattr(self._module, name)


class _Disguised(_WithMethods):
    """One that also passes for the module with `super()` and with code that writes to it."""

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)


class _Undecorated:
    """A forward's body, given `_WithMethods`. Its decorators, which go by the module's class, are given the module."""

    def __init__(self, methods: dict[str, Forward], body: Forward) -> None:
        self.methods, self.body = methods, body
        self.__code__, self.__name__ = body.__code__, body.__name__

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.body(_WithMethods(module, self.methods), *args, **kwargs)


class CompactMasking(Rebinding):
    """The forward of a stack of layers, making compact masks."""

    def bind(self, module_class: type[nn.Module], own_method: requests.MaskMethod | None) -> None:
        requests.register_collector()
        forward, self.own_method = module_class.forward, own_method
        self.position_ids = Argument(forward, "position_ids")
        self.output_attentions = Argument(forward, "output_attentions")
        self.methods = {
            options: _compact_methods(module_class, *options) for options in itertools.product((False, True), repeat=2)
        }
        self.forwards = {options: methods.pop("forward", forward) for options, methods in self.methods.items()}
        self.traceable = {
            options: rebind(forward, {}, functools.partial(_Undecorated, methods))
            for options, methods in self.methods.items()
            if methods and self.forwards[options] is forward and can_rebind(forward)
            if "super" not in names_used(forward)
        }

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        positions = self.position_ids.find(args, kwargs)
        packed = positions is not None  # positions that the model makes never restart
        weights_wanted = self.output_attentions.find(args, kwargs)
        if weights_wanted is None:
            weights_wanted = getattr(getattr(module, "config", None), "output_attentions", False)
        options = packed, bool(weights_wanted)
        if weights_wanted and "attention_mask" in kwargs:  # generate made these without knowing
            kwargs["attention_mask"] = tree_map_only(CompactMask, CompactMask.compute, kwargs["attention_mask"])
        if self.own_method:
            create = functools.partial(_create_mask, self.own_method.slides, *options)
            view = _WithMethods if torch.compiler.is_compiling() else _Disguised
            module = view(module, self.own_method.replacement(create, positions))
        elif torch.compiler.is_compiling():
            return self.traceable.get(options, self.forwards[options])(module, *args, **kwargs)
        elif self.methods[options]:
            module = _Disguised(module, self.methods[options])
        return self.forwards[options](module, *args, **kwargs)


def masking_of(module: nn.Module) -> CompactMasking | None:
    own_method = requests.mask_method(module)
    if own_method or _compact_methods(type(module), packed=False, weights_wanted=False):
        return CompactMasking(module_class=type(module), own_method=own_method)
    return None


class _GenerationMasks(Rebinding):
    def bind(self, model_class: type[nn.Module]) -> None:
        creator = inspect.getattr_static(model_class, _FOR_GENERATE, staticmethod(requests.stock(_FOR_GENERATE)))
        self.creator: Any = isinstance(creator, staticmethod) and _compact(creator.__func__, False, False)

    def create(self, /, *args: Any, **given: Any) -> Any:
        return self.creator(*args, **given)


def generation_attributes(model: nn.Module) -> dict[str, Any]:
    """With a static cache `generate` makes the masks, outside any compiled step. These have it make compact ones."""
    if not hasattr(model, "generate") or _FOR_GENERATE in unpatched_state(model):
        return {}
    masks = _GenerationMasks(model_class=type(model))
    return {_FOR_GENERATE: masks.create} if masks.creator else {}
