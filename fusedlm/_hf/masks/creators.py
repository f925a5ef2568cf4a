"""What takes the place of transformers' mask creators, such as `create_causal_mask`.

The stock creator still runs, and works out the cache's lengths and offsets. Only its last step, filling in the matrix,
is replaced. A call with an argument that is not understood gets the stock mask.

A mask that is made in a compiled graph keeps its pattern only within that graph. So no creator is a graph of its own.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fusedlm._compat import transformers as compat
from fusedlm._compat.reflection import Forward, globals_used
from fusedlm._compat.torch import compiled_only_inline, jit_tracing_state, version_of
from fusedlm._compat.transformers4.masks import FROM_METHOD
from fusedlm._hf import context
from fusedlm._hf.documents import boundaries
from fusedlm._hf.hooks import masks_are_watched
from fusedlm._hf.live_tokens import current_live_tokens
from fusedlm._hf.masks.blocks import OVERLAYS, blocks_of
from fusedlm._hf.masks.patterns import Pattern, TwoWayPattern, mask_of, may_be_packed
from fusedlm._hf.parallel.shard import Shard, current_shard
from fusedlm._hf.rebind import can_rebind, rebind
from fusedlm._ops.torch_library import is_capturing

IMPLEMENTATIONS = ("eager", "sdpa")

# Any other argument changes the pattern.
_UNDERSTOOD = {"config", "inputs_embeds", "attention_mask", "cache", "past_key_values", "position_ids", "layer_idx"}
_UNDERSTOOD_CAUSAL = _UNDERSTOOD | {"allow_is_causal_skip", *OVERLAYS}
_UNDERSTOOD_LOCAL = {"config", "inputs_embeds", "attention_mask", "allow_is_bidirectional_skip"}
_UNDERSTOOD_BOTH_WAYS = _UNDERSTOOD | {"allow_is_causal_skip", "encoder_hidden_states", "allow_is_bidirectional_skip"}


def _is_understood(given: dict[str, Any], understood: set[str]) -> bool:
    """Whether a Pattern can describe the mask that a creator makes of these arguments."""
    name = compat.implementation_of(given.get("config"))
    is_stock = name in IMPLEMENTATIONS and compat.has_stock_builder(name)
    return is_stock and all(value is None or argument in understood for argument, value in given.items())


def _whole_sequence(given: dict[str, Any], shard: Shard | None) -> dict[str, Any]:
    """A mask creator's arguments as one process would have given them. It reads only the embeddings' shape."""
    if shard is None:
        return given
    embeds = given["inputs_embeds"]
    whole = {"inputs_embeds": embeds[:, :1].expand(-1, shard.length, -1)}
    if given.get("attention_mask") is not None:  # some models make one of ones
        ones = torch.ones(1, 1, dtype=torch.bool, device=embeds.device).expand(len(embeds), shard.length)
        whole["attention_mask"] = ones if shard.padding is None else shard.padding
    if given.get("position_ids") is not None:
        whole["position_ids"] = shard.positions
    return given | whole


@compiled_only_inline
def create_causal_mask(
    sliding: bool, packed: bool, weights_wanted: bool, stock: Forward, /, *args: Any, **given: Any
) -> Any:
    """Takes the place of the creator `stock`.

    `sliding`: it applies the config's window. `packed`: the caller gave positions, which may restart.
    `weights_wanted`: the caller asked for `output_attentions`.
    """
    if args or not getattr(given.get("config"), "is_causal", True):
        return stock(*args, **given)
    shard, is_understood = current_shard(), _is_understood(given, _UNDERSTOOD_CAUSAL)
    blocks = blocks_of(given, sliding) if is_understood and shard is None else None
    if not is_understood or (blocks is None and any(given.get(name) is not None for name in OVERLAYS)):
        return _dense_mask(stock, given, packed)
    given, name = _whole_sequence(given, shard), compat.implementation_of(given["config"])
    request = _request(stock, given | {"position_ids": None})  # transformers would wait for the device to look at them
    if not isinstance(request, dict):  # the caller supplied a finished mask
        return request
    if (padding := request["attention_mask"]) is not None and padding.shape[:-1] != (request["batch_size"],):
        return _dense_mask(stock, given, packed)

    starts = _document_starts(request, given, shard) if packed else None
    window = given["config"].sliding_window if sliding else None
    pattern = Pattern(name, request, window, starts, shard) if blocks is None else blocks.pattern(name, request, starts)
    if pattern is None:
        return _dense_mask(stock, given, packed)
    if (
        pattern.may_pad
        and isinstance(mask := given.get("attention_mask"), Tensor)
        and not torch.compiler.is_compiling()
    ):
        pattern.padding, live = (mask, version_of(mask)), current_live_tokens()
        pattern.may_pad = live is None or live.may_pad(mask)
    is_omitted = blocks is None and not torch.compiler.is_compiling() and _must_be_omitted(pattern)
    return None if is_omitted else mask_of(pattern, weights_wanted)


def _must_be_omitted(pattern: Pattern) -> bool:
    """Stock gives None if nothing is hidden. Learning that may wait for the device, so first ask if it matters."""
    stack = context.current().stack
    if stack is None or pattern.implementation != "sdpa" or pattern.shard is not None or not masks_are_watched(stack):
        return False
    # These spare building a mask only to learn that there is one.
    if pattern.window is not None and pattern.k_len > pattern.window:
        return False
    if pattern.starts is not None and may_be_packed(pattern.starts):
        return False
    is_traced = is_capturing() or get_proxy_mode() is not None  # and must serve other masks too
    if pattern.key_mask is not None and (is_traced or not pattern.key_mask[:, : pattern.q_len].all()):
        return False
    return pattern.build("sdpa", may_omit=True) is None


def _request(stock: Forward, given: dict[str, Any]) -> Any:
    """What the creator would ask a builder for, sharing no tensor that may change before the mask is last read."""
    request = stock(**{**given, "config": compat.collecting(given["config"])})
    if isinstance(request, dict):
        request["config"] = given["config"]
        padding = given.get("attention_mask")
        if padding is not None and padding is request["attention_mask"]:
            request["attention_mask"] = padding.clone()  # the caller's own, if it is boolean
        if isinstance(request["q_offset"], Tensor):
            request["q_offset"] = request["q_offset"].clone()  # the cache advances it in place
    return request


def _document_starts(request: dict[str, Any], given: dict[str, Any], shard: Shard | None) -> Tensor | None:
    """The index of the first token of each token's document. Tokens that follow cached ones all go on from those."""
    positions, padding, cached_tokens = given.get("position_ids"), request["attention_mask"], request["q_offset"]
    rows, length, device = request["batch_size"], request["q_length"], request["device"]
    if positions is None or length == 1 or positions.shape not in ((rows, length), (1, length)):
        return None
    if not isinstance(cached_tokens, Tensor) and cached_tokens != 0:
        return None
    positions = positions.to(device)
    cached = _has_cache(given) if shard is None else shard.cached
    if padding is None and not cached and FROM_METHOD not in request:
        return boundaries.starts_of(boundaries.jumps(positions))
    real = boundaries.real_tokens(padding, rows, length, device) if shard is None else shard.real()
    starts = boundaries.starts_of(boundaries.restarts(positions, real))
    return starts * (cached_tokens == 0) if isinstance(cached_tokens, Tensor) else starts


def _dense_mask(stock: Forward, given: dict[str, Any], packed: bool) -> Any:
    """The stock creator's mask, in which a query sees its own document only."""
    mask, is_known = stock(**given), compat.implementation_of(given.get("config")) in IMPLEMENTATIONS
    if not (packed and is_known) or given.get("position_ids") is None or current_shard() is not None:
        return mask
    request = _request(stock, given | {"position_ids": None})
    if not isinstance(request, dict) or (request["attention_mask"] is None and not _has_cache(given)):
        return mask  # it is the caller's, or transformers has applied its own rule
    starts = _document_starts(request, given, None)
    if starts is None or not may_be_packed(starts):
        return mask
    keys = torch.arange(request["kv_length"], device=starts.device)
    if mask is None:  # sdpa's `is_causal` would have said it all
        mask = keys <= keys[: request["q_length"], None]
    together = (starts[:, :, None] == starts[:, None, keys.clamp(max=starts.size(1) - 1)])[:, None]
    return mask & together if mask.dtype == torch.bool else mask.where(together, torch.finfo(mask.dtype).min)


def _has_cache(given: dict[str, Any]) -> bool:
    return given.get("cache", given.get("past_key_values")) is not None


@compiled_only_inline
def _create_bidirectional_mask(packed: bool, weights_wanted: bool, stock: Forward, /, *args: Any, **given: Any) -> Any:
    traced = not torch.compiler.is_compiling() and jit_tracing_state()
    if args or traced or not _is_understood(given, _UNDERSTOOD_BOTH_WAYS):
        return stock(*args, **given)
    shard, has_nothing = current_shard(), given.get("attention_mask") is None and given.get("position_ids") is None
    is_compiled = torch.compiler.is_compiling()
    if (has_nothing and not is_compiled) if shard is None else given.get("encoder_hidden_states") is not None:
        return stock(**given)
    given = _whole_sequence(given, shard)
    request = _request(stock, given)
    if not isinstance(request, dict):  # the caller supplied a finished mask
        return request
    if (padding := request["attention_mask"]) is not None and padding.shape[:-1] != (request["batch_size"],):
        return stock(**given)
    if shard is not None and shard.pads:  # a causal mask hides them by itself
        real = torch.arange(shard.length, device=request["device"]) < shard.length - shard.pads
        request["attention_mask"] = real.repeat(request["batch_size"], 1) if padding is None else padding & real

    pattern = TwoWayPattern(compat.implementation_of(given["config"]), request, given.get("position_ids"), shard)
    if shard is None and pattern.key_mask is None and pattern.key_range is None:
        if is_compiled and pattern.implementation == "sdpa" and request.get("allow_is_bidirectional_skip"):
            return None  # as without the compiler, under which some releases fill in a mask that hides nothing
        return pattern.dense(pattern.implementation, may_omit=True)  # models take None to mean that nothing is hidden
    return mask_of(pattern, weights_wanted)


@compiled_only_inline
def _create_local_mask(packed: bool, weights_wanted: bool, stock: Forward, /, *args: Any, **given: Any) -> Any:
    """A sliding window in both directions, over one sequence's own tokens."""
    traced = not torch.compiler.is_compiling() and jit_tracing_state()
    if args or traced or current_shard() is not None or not _is_understood(given, _UNDERSTOOD_LOCAL):
        return stock(*args, **given)
    is_near = compat.masking_member("sliding_window_bidirectional_overlay")(1)
    if [is_near(0, 0, 2, key) for key in range(5)] != [False, True, True, True, False]:  # as `window` takes it
        return stock(**given)
    request = _request(stock, given)
    if not isinstance(request, dict):  # the caller supplied a finished mask
        return request
    if (padding := request["attention_mask"]) is not None and padding.shape[:-1] != (request["batch_size"],):
        return stock(**given)
    pattern = TwoWayPattern(compat.implementation_of(given["config"]), request, None, None)
    if pattern.q_len != pattern.k_len:
        return stock(**given)
    window = request["local_size"]
    if pattern.key_mask is None and pattern.k_len <= window + 1 and pattern.dense(pattern.implementation, True) is None:
        return None
    pattern.window = window + 1  # which counts the query's own key
    return mask_of(pattern, weights_wanted)


_CREATORS: dict[str, Forward] = {
    "create_causal_mask": functools.partial(create_causal_mask, False),
    "create_sliding_window_causal_mask": functools.partial(create_causal_mask, True),
    "create_bidirectional_mask": _create_bidirectional_mask,
    "create_bidirectional_sliding_window_mask": _create_local_mask,
}


def mask_globals(function: Any) -> dict[str, Any]:
    return {name: member for name, member in globals_used(function).items() if "mask" in name.lower()}


def compact_version(value: Any, packed: bool, weights_wanted: bool, callers: tuple[Any, ...] = ()) -> Any:
    """A version of a mask creator, or of a function or table that leads to one, whose masks are compact; or None."""
    for name, create in _CREATORS.items():
        if value is compat.masking_member(name):
            return compat.replace_creator(value, functools.partial(create, packed, weights_wanted))
    if any(value is caller for caller in callers):
        return None
    if type(value) is dict:
        members = value
    elif can_rebind(value):
        members = mask_globals(value)
    else:
        return None
    if not (overrides := compact_versions(members, packed, weights_wanted, (*callers, value))):
        return None
    return value | overrides if members is value else rebind(value, overrides)


def compact_versions(members: dict[str, Any], *options: Any) -> dict[str, Any]:
    return {name: version for name, member in members.items() if (version := compact_version(member, *options))}
