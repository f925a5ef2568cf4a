"""The packing probe, which learns on a light stand-in what keeps a stack's documents apart.

The stand-in gets two rows that hold the same two documents in either order, and must give each document the same
result in both. Its attention mixes no tokens, and instead checks that it is handed the documents' mask untouched.
A recurrence, a token shift, an n-gram or a position taken from the tensor's length all fail that test.
"""

import contextlib
import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.utils import ModelOutput

from fusedlm._compat import transformers as routes
from fusedlm._compat.reflection import names_used
from fusedlm._fallback import Unsupported, require
from fusedlm._hf.leaves.delta_net import DOCUMENTS, FusedDeltaNet
from fusedlm._hf.masks.creators import IMPLEMENTATIONS
from fusedlm._hf.masks.patterns import pattern_of
from fusedlm._hf.masks.stack import masking_of
from fusedlm._hf.patch import Plan
from fusedlm._hf.rebind import positional_names
from fusedlm._hf.recognise import mixing
from fusedlm._hf.recognise.probe import agree, isolated, linear_features, their_errors_refused

_FIRST, _SECOND = 5, 7  # the documents' lengths
_MIXES = "something other than its masks and its mixers may join documents"


class Verdict(NamedTuple):
    """What is known of a stack whose masks keep documents apart, if each of its mixers runs a document at a time."""

    allowed: mixing.AllowList
    mixers: bool  # it has some
    attends: bool  # it has layers that take a mask
    text_axis: tuple[int, ...]  # positions with these numbers of dimensions reach the masks only as M-RoPE's four axes
    tells_attention: bool  # its attention functions are given the positions, as FlashAttention needs them
    tells_masks: bool  # unpatched, it leaves its masks to creators that look at the positions


def is_mixer(module: nn.Module, plan: Plan) -> bool:
    """Whether it is built round a convolution over tokens, as Mamba and gated delta nets are, and has no attention."""
    if not mixing.convolves(module) or any(routes.stock_functions(type(part).forward) for part in module.modules()):
        return False
    return bool(positional_names(type(module).forward)) and (plan.fusion is None or type(plan.fusion) is FusedDeltaNet)


@isolated()
def probe_packing(stack: Any, plans: Mapping[nn.Module, Plan], mixers: list[nn.Module]) -> Verdict:
    """Raises unless the masks, and running `mixers` on each document, are enough."""
    told: list[bool] = []  # for each call of an attention function, whether it was given the positions
    with_stock_attention = functools.partial(_with_stock_attention, {})

    def check(module: nn.Module, query: Tensor, key: Tensor, mask: Any, options: dict[str, Any]) -> None:
        pattern = pattern_of(mask)
        told.append(options.pop("position_ids", None) is not None)
        biased = any(isinstance(option, Tensor) and option.dim() > 1 for option in options.values())
        require(pattern is not None and pattern.knows_documents and key.size(2) == query.size(2) and not biased, _MIXES)

    def equip(module: nn.Module, twin: nn.Module) -> None:
        state = vars(twin)
        if isinstance(config := state.get("config"), PretrainedConfig):
            state["config"] = with_stock_attention(config)
        if module in mixers:
            state["forward"] = functools.partial(_mix, positional_names(type(module).forward)[0])
        elif mixing.is_heavy(twin) or ("attention" in plans[module].findings and _may_change_with_length(module)):
            mixing.forbid(twin, _MIXES)
        elif routes.stock_functions(type(module).forward):
            mixing.attend_tokenwise(twin, check)

    twin, masking = mixing.light_stand_in(stack, equip), masking_of(stack)
    forward = functools.partial(masking or type(twin).forward, twin, **({DOCUMENTS: True} if mixers else {}))
    text_axis: tuple[int, ...] = ()
    if _has_mrope(stack):
        text_axis = (2, 3)
        with contextlib.suppress(Unsupported):
            _require_apart(twin, forward, ())
            text_axis = (3,)
        told.clear()
    _require_apart(twin, forward, (4,) if text_axis else ())

    allowed = mixing.AllowList(stack, [*twin.modules(), *(part for mixer in mixers for part in mixer.modules())])
    attends = not mixers or any("attention" in plans[part].findings for part in stack.modules())
    tells_masks = masking is not None and masking.own_method is None
    return Verdict(allowed, bool(mixers), attends, text_axis, bool(told) and all(told), tells_masks)


def _require_apart(twin: Any, forward: functools.partial[Any], axes: tuple[int, ...]) -> None:
    """With positions of shape [*axes, rows, tokens]."""
    tokens = torch.arange(_FIRST + _SECOND) + 8  # the lowest ids are often special
    positions = torch.cat((torch.arange(_FIRST), torch.arange(_SECOND)))
    tokens, positions = (torch.stack((x, x.roll(-_FIRST))) for x in (tokens, positions))
    tokens %= getattr(twin.config, "vocab_size", None) or tokens.max() + 1
    # The mask turns transformers' own rule off.
    inputs = {"attention_mask": torch.ones_like(tokens), "position_ids": positions.expand(*axes, -1, -1)}

    def run(ids: Tensor) -> Tensor:
        with their_errors_refused(_MIXES, twin):
            output = forward(input_ids=ids, **inputs, use_cache=False, return_dict=True)
        hidden: Any = output[0] if isinstance(output, (ModelOutput, tuple)) and output else None
        require(isinstance(hidden, Tensor) and hidden.shape[:2] == ids.shape, _MIXES)
        return hidden

    hidden = run(tokens)
    require(hidden.any() and agree(hidden[1].roll(_FIRST, 0), hidden[0], mixing.TOLERANCE), _MIXES)
    require(mixing.is_all_stock(twin) or not mixing.mixes_in_training(twin, run, tokens), _MIXES)


def _with_stock_attention(copies: dict[int, PretrainedConfig], config: PretrainedConfig) -> PretrainedConfig:
    if id(config) not in copies:
        copies[id(config)] = copy.copy(config)
        if routes.implementation_of(config) not in IMPLEMENTATIONS:
            routes.set_implementation(copies[id(config)], "sdpa")
    return copies[id(config)]


def _mix(name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """For a mixer, which must be told the documents."""
    require(DOCUMENTS in kwargs, _MIXES)
    return (args[0] if args else kwargs[name]).tanh()


def _may_change_with_length(attention: nn.Module) -> bool:
    """What it does with its own count of tokens, or with an indexer or a compressor, may show only in long rows."""
    parts = [part for part in map(mixing.without_wrappers, attention.children()) if not linear_features(part)]
    projects = any(linear_features(inner) for part in parts for inner in part.modules())
    return projects or "arange" in names_used(type(attention).forward)


def _has_mrope(stack: nn.Module) -> bool:
    settings = [getattr(stack.config, name, None) for name in ("rope_parameters", "rope_scaling")]
    return "mrope" in str(settings) or any(hasattr(child, "mrope_section") for child in stack.children())
