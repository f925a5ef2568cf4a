"""How a stack of layers asks for its mask.

In the newest releases it calls a creator, such as `create_causal_mask`. That works out a request, which is a dict of
lengths, offsets and a mask function, and gives it to the builder registered for the attention implementation.

4.53 on       the same, but until after 5.3 the queries are described by the tensor `cache_position`
4.45 to 4.52  the model's own `_update_causal_mask` does it all. Some models keep this until 5.0.

Both are presented here as creators of the newest kind. `create(creator, **arguments)` is the caller's stand-in for one.
"""

from __future__ import annotations

import copy
import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from fusedlm._hf.rebind import Argument, Forward, names_used
from fusedlm._hf.recognise.probe import probe, stand_in
from fusedlm._hf.releases.names import since

try:
    from transformers import masking_utils
except ImportError:
    masking_utils = None

Request = dict[str, Any]

COLLECTOR = "fusedlm"  # the implementation for which a creator returns its request, and builds nothing
_METHOD = "_update_causal_mask"

_ABSENT = object()
_FROM_METHOD = "from_method"  # a key of the requests made here
_METHOD_PARAMETERS = {"attention_mask", "input_tensor", "cache_position", "past_key_values"}
_METHOD_OPTIONS = {"output_attentions", "use_cache"}
_HAS_METHODS = _BUILDS_WITH_VMAP = not since("5.0")
_HAS_OFFSETS = masking_utils is not None and "q_offset" in inspect.signature(masking_utils.sdpa_mask).parameters


def stock(name: str) -> Any:
    """A member of transformers' `masking_utils`, or if this release has none, an object that nothing else is."""
    return getattr(masking_utils, name, _ABSENT)


def register_collector() -> None:
    if masking_utils is not None:
        masking_utils.AttentionMaskInterface.register(COLLECTOR, lambda **request: request)


def has_stock_builder(implementation: str) -> bool:
    """One that other code has registered under a stock name may give any pattern."""
    if masking_utils is None:
        return True
    return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[implementation] is stock(f"{implementation}_mask")


def build(implementation: str, request: Request) -> Tensor | None:
    if _FROM_METHOD in request:
        return _build_as_the_method(implementation, request)
    if _BUILDS_WITH_VMAP and not request["allow_is_causal_skip"]:  # vmap fails while a compact mask is being read
        return _allowed(request) if implementation == "sdpa" else additive(_allowed(request), request["dtype"])
    return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[implementation](**request)


def dtype_of(implementation: str, request: Request) -> torch.dtype:
    return torch.bool if implementation == "sdpa" and _FROM_METHOD not in request else request["dtype"]


def knows_documents(request: Request) -> bool:
    """Whether stock code, given neither a mask nor a cache, starts a document wherever positions jump."""
    return _FROM_METHOD not in request


def finds_documents() -> bool:
    """Whether this release's mask creators look at the positions at all."""
    return stock("find_packed_sequence_indices") is not _ABSENT


def _grows(cache: Any) -> bool:
    """Whether the last keys are the queries' own."""
    return isinstance(getattr(cache, "self_attention_cache", cache), transformers.DynamicCache)


def with_newest_names(create: Forward, original: Forward) -> Forward:
    """What takes the place of the creator `original`."""
    return functools.partial(create, original) if _HAS_OFFSETS else functools.partial(_translate, create, original)


def _translate(create: Forward, original: Forward, /, *args: Any, **given: Any) -> Any:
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
    return {
        _FROM_METHOD: True,
        "batch_size": rows,
        "q_length": length,
        "q_offset": past,
        "kv_length": past + length,
        "kv_offset": 0,
        "mask_function": functools.partial(_visible, window),
        "attention_mask": None if padding is None else padding.to(embeds.device, torch.bool),
        "allow_is_causal_skip": may_omit and (past == 0 or length == 1) and (window is None or past + length <= window),
        "dtype": embeds.dtype,
        "device": embeds.device,
    }


def _allowed(request: Request) -> Tensor:
    """[batch, 1, queries, keys]: True where the query sees the key."""
    sizes = [request[name] for name in ("batch_size", "q_length", "kv_length")]
    rows, queries, keys = (torch.arange(size, device=request["device"]) for size in sizes)
    queries, keys = queries + request["q_offset"], keys + request["kv_offset"]
    allowed = request["mask_function"](rows.view(-1, 1, 1, 1), None, queries[:, None], keys)
    if (padding := request["attention_mask"]) is not None:  # keys beyond its end are hidden
        allowed = allowed & F.pad(padding, (0, 1))[:, None, None, keys.clamp(max=padding.size(-1))]
    return allowed.expand(sizes[0], 1, *sizes[1:])


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask in the form that eager attention adds to its scores."""
    return allowed.new_zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)


def _build_as_the_method(implementation: str, request: Request) -> Tensor | None:
    padding, may_omit = request["attention_mask"], implementation == "sdpa" and request["allow_is_causal_skip"]
    if may_omit and (padding is None or (not torch.compiler.is_compiling() and padding.all())):
        return None
    allowed = _allowed(request)
    if implementation == "sdpa" and allowed.is_cuda:  # some of its kernels give NaN to a query with no key
        allowed = allowed | ~allowed.any(-1, keepdim=True)
    return additive(allowed, request["dtype"])


class MaskMethod:
    """A class's `_update_causal_mask`, known to hide just padding, the future and, if `slides`, the distant past."""

    def __init__(self, module_class: type[nn.Module], slides: bool) -> None:
        self.slides, method = slides, getattr(module_class, _METHOD)
        self.arguments = [
            Argument(method, name)
            for name in ("attention_mask", "input_tensor", "past_key_values", "output_attentions")
        ]

    def replacement(self, create: Forward, positions: Tensor | None) -> dict[str, Forward]:
        """For one call of the forward, whose `positions` the method is not told."""
        return {_METHOD: lambda module, *args, **kwargs: self._run(create, positions, module, args, kwargs)}

    def _run(
        self, create: Forward, positions: Tensor | None, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        padding, embeds, cache, weights_wanted = (argument.find(args, kwargs) for argument in self.arguments)
        known = cache is None or _grows(cache)
        past = cache.get_seq_length() if known and cache is not None else 0
        if not known or (padding is not None and padding.shape != (embeds.size(0), past + embeds.size(1))):
            return getattr(module, _METHOD)(*args, **kwargs)

        def creator(config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, **_: Any) -> Any:
            if config._attn_implementation != COLLECTOR:
                return getattr(module, _METHOD)(*args, **kwargs)
            window = config.sliding_window if self.slides else None
            return _request(attention_mask, inputs_embeds, past, window, may_omit=not weights_wanted)

        given = {"inputs_embeds": embeds, "attention_mask": padding, "position_ids": positions}
        return create(creator, config=module.config, **given)


@probe
def _slides(module: nn.Module) -> bool | None:
    """Whether the method applies `config.sliding_window`. None if it makes some other mask."""
    config, past, embeds = copy.copy(module.config), 3, torch.zeros(2, 5, 1, dtype=torch.float32)
    config.sliding_window = 4  # type: ignore[union-attr]
    padding = torch.tensor([[1, 1, 1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 1, 1, 0]])
    method = getattr(stand_in(module, config=config), _METHOD)
    given = {"attention_mask": padding, "input_tensor": embeds, "cache_position": torch.arange(past, 8)}
    actual = method(**{name: given.get(name) for name in inspect.signature(method).parameters})
    for window in (None, 4):
        if actual.equal(additive(_allowed(_request(padding, embeds, past, window, may_omit=False)), embeds.dtype)):
            return window is not None
    return None


def mask_method(module: nn.Module) -> MaskMethod | None:
    """The method that this module's forward makes its mask with, if a request can describe that mask."""
    if not _HAS_METHODS or _METHOD not in names_used(type(module).forward) or _METHOD in vars(module):
        return None
    method = getattr(module, _METHOD, None)
    if method is None or set(inspect.signature(method).parameters) - _METHOD_OPTIONS != _METHOD_PARAMETERS:
        return None
    slides = _slides(module)
    return None if slides is None else MaskMethod(type(module), slides)
