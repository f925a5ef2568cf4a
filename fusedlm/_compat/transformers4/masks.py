"""Older ways to make a mask, presented as the newest kind of creator. `create(creator, **given)` stands in for one.

4.53 to 5.3   a creator, whose queries are described by the tensor `cache_position`
4.45 to 4.52  the model's own `_update_causal_mask` does it all. Some models keep this until 5.0.
"""

import copy
import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from fusedlm._compat.reflection import Forward, names_used

Request = dict[str, Any]

COLLECTOR = "fusedlm"  # the implementation for which a creator returns its request, and builds nothing
FROM_METHOD = "from_method"  # marks the request of a method, whose mask is always additive and ignores positions
_METHOD = "_update_causal_mask"
_PARAMETERS = {"attention_mask", "input_tensor", "cache_position", "past_key_values"}


def _grows(cache: Any) -> bool:
    """Whether the last keys are the queries' own."""
    return isinstance(getattr(cache, "self_attention_cache", cache), transformers.DynamicCache)


def create_with_offsets(create: Forward, original: Forward, /, *args: Any, **given: Any) -> Any:
    """Takes the place of the creator `original`, which goes by `cache_position`."""
    if args:
        return original(*args, **given)
    spelling = "input_embeds" if "input_embeds" in given else "inputs_embeds"
    given["inputs_embeds"], slots = given.pop(spelling), given.pop("cache_position", None)

    def creator(inputs_embeds: Tensor, **others: Any) -> Any:
        others[spelling] = inputs_embeds
        if slots is not None:  # sequence parallelism asks for the mask of a longer sequence than the model has
            whole = inputs_embeds is not given["inputs_embeds"]
            others["cache_position"] = torch.arange(inputs_embeds.size(1), device=slots.device) if whole else slots
        result = original(**others)
        return _with_offsets(result, others.get("past_key_values")) if isinstance(result, dict) else result

    return create(creator, **given)


def _with_offsets(request: Request, cache: Any) -> Request:
    slots = request["cache_position"]
    length, device = slots.size(0), slots.device
    if cache is None:
        offset = 0
    elif _grows(cache):
        if isinstance(request["kv_offset"], Tensor):  # as a sliding window's is in 4.56
            request = {**request, "kv_offset": cache.get_seq_length() + length - request["kv_length"]}
        offset = request["kv_offset"] + request["kv_length"] - length
    else:  # one for each query, so that nothing is read back from the device
        offset = slots - torch.arange(length, device=device)
    return {**request, "q_length": length, "q_offset": offset, "device": device}


def _visible(window: int | None, batch: Tensor, head: Any, query: Tensor, key: Tensor) -> Tensor:
    return key <= query if window is None else (key <= query) & (key > query - window)


def _request(padding: Tensor | None, embeds: Tensor, past: int, window: int | None, may_omit: bool) -> Request:
    rows, length = embeds.shape[:2]
    sizes = {"batch_size": rows, "q_length": length, "q_offset": past, "kv_length": past + length, "kv_offset": 0}
    return {FROM_METHOD: True, "dtype": embeds.dtype, "device": embeds.device, **sizes} | {
        "mask_function": functools.partial(_visible, window),
        "attention_mask": None if padding is None else padding.to(embeds.device, torch.bool),
        "allow_is_causal_skip": may_omit and (past == 0 or length == 1) and (window is None or past + length <= window),
    }


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask in the form that eager attention adds to its scores."""
    return allowed.new_zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)


def build(implementation: str, request: Request) -> Tensor | None:
    """The mask as the method makes it, or as a builder does that may not omit it, but without vmap."""
    padding, is_sdpa = request["attention_mask"], implementation == "sdpa"
    may_omit = is_sdpa and request["allow_is_causal_skip"]
    if may_omit and (padding is None or (not torch.compiler.is_compiling() and padding.all())):
        return None
    sizes = [request[name] for name in ("batch_size", "q_length", "kv_length")]
    rows, queries, keys = (torch.arange(size, device=request["device"]) for size in sizes)
    queries, keys = queries + request["q_offset"], keys + request["kv_offset"]
    allowed = request["mask_function"](rows.view(-1, 1, 1, 1), None, queries[:, None], keys)
    if padding is not None:  # keys beyond its end are hidden
        allowed = allowed & F.pad(padding, (0, 1))[:, None, None, keys.clamp(max=padding.size(-1))]
    allowed = allowed.expand(sizes[0], 1, *sizes[1:])
    if is_sdpa and FROM_METHOD not in request:
        return allowed
    if is_sdpa and allowed.is_cuda:  # some of its kernels give NaN to a query with no key
        allowed = allowed | ~allowed.any(-1, keepdim=True)
    return additive(allowed, request["dtype"])


class MaskMethod:
    """A class's `_update_causal_mask`, known to hide just padding, the future and, if `slides`, the distant past."""

    def __init__(self, parameters: list[str], slides: bool) -> None:
        self.parameters, self.slides = parameters, slides

    def replacement(self, create: Forward, positions: Tensor | None) -> dict[str, Forward]:
        """For one call of the forward, whose `positions` the method is not told."""
        return {_METHOD: lambda module, *args, **kwargs: self._run(create, positions, module, args, kwargs)}

    def _run(self, create: Forward, positions: Tensor | None, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        named = dict(zip(self.parameters, args, strict=False)) | kwargs
        padding, embeds, cache = named["attention_mask"], named["input_tensor"], named.get("past_key_values")
        known = cache is None or _grows(cache)
        past = cache.get_seq_length() if known and cache is not None else 0
        if not known or (padding is not None and padding.shape != (embeds.size(0), past + embeds.size(1))):
            return getattr(module, _METHOD)(*args, **kwargs)

        def creator(config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, **_: Any) -> Any:
            if config._attn_implementation != COLLECTOR:
                return getattr(module, _METHOD)(*args, **kwargs)
            window = config.sliding_window if self.slides else None
            return _request(attention_mask, inputs_embeds, past, window, may_omit=not named.get("output_attentions"))

        given = {"inputs_embeds": embeds, "attention_mask": padding, "position_ids": positions}
        return create(creator, config=module.config, **given)


def has_mask_method(module: nn.Module) -> bool:
    return _METHOD in names_used(type(module).forward) and _METHOD not in vars(module)


def probe_mask_method(module: Any, stand_in: Forward) -> tuple[list[str], bool] | None:
    """The arguments for a MaskMethod, or None if the method makes a mask that a request cannot describe."""
    config, past, embeds = copy.copy(module.config), 3, torch.zeros(2, 5, 1, dtype=torch.float32)
    config.sliding_window = 4
    method = getattr(stand_in(module, config=config), _METHOD)
    parameters = list(inspect.signature(method).parameters)
    if set(parameters) - {"output_attentions", "use_cache"} != _PARAMETERS:
        return None
    padding = torch.tensor([[1, 1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 1, 1, 0]])
    given = {"attention_mask": padding, "input_tensor": embeds, "cache_position": torch.arange(past, 8)}
    actual = method(**{name: given.get(name) for name in parameters})
    for window in (None, 4):
        expected: Any = build("eager", _request(padding, embeds, past, window, may_omit=False))
        if isinstance(actual, Tensor) and actual.equal(expected):
            return parameters, window is not None
    return None
