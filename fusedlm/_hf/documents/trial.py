"""Learns, on a stand-in with random weights, what keeps a stack's documents apart.

The stand-in gets two rows that hold the same two documents in either order, and must give each document the same
result in both. Its attention mixes no tokens, and instead checks that it is handed the documents' mask untouched.
A recurrence, a token shift, an n-gram or a position taken from the tensor's length all fail that test.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from fusedlm._compat import transformers as routes
from fusedlm._hf.documents.roster import Roster
from fusedlm._hf.masks.creators import IMPLEMENTATIONS
from fusedlm._hf.masks.patterns import pattern_of
from fusedlm._hf.masks.stack import masking_of
from fusedlm._hf.parallel.twins import mixes_in_training, tokenwise_attention, twin_of, without_wrappers
from fusedlm._hf.patch import Plan
from fusedlm._hf.rebind import names_used, positional_names, rebind
from fusedlm._hf.recognise.probe import agree, isolated, linear_features

DOCUMENTS = "fusedlm_documents"  # the keyword that carries them from a stack to its mixers

_FIRST, _SECOND = 5, 7  # the documents' lengths
_TOLERANCE = 1e-3
_LARGEST_WEIGHT = 1 << 26  # that a stand-in may multiply by, which expands it


@dataclass(frozen=True)
class Verdict:
    """What is known of a stack whose masks keep documents apart, if each of its mixers runs a document at a time."""

    roster: Roster
    mixers: bool  # it has some
    attends: bool  # it has layers that take a mask
    text_axis: tuple[int, ...]  # positions with these numbers of dimensions reach the masks only as M-RoPE's four axes
    tells_attention: bool  # its attention functions are given the positions, as FlashAttention needs them
    tells_masks: bool  # unpatched, it leaves its masks to creators that look at the positions


class _Failed(Exception):
    """The stand-in has shown that masks are not enough."""


def is_mixer(module: nn.Module, plans: Mapping[nn.Module, Plan]) -> bool:
    """Whether it is built round a convolution over tokens, as Mamba and gated delta nets are, and has no attention."""
    convolves = any(
        isinstance(child, nn.Conv1d) and child.kernel_size != (1,) for child in map(without_wrappers, module.children())
    )
    if not convolves or any(routes.stock_functions(type(part).forward) for part in module.modules()):
        return False
    return bool(positional_names(type(module).forward)) and plans[module].fusion is None


class _Trial:
    def __init__(self, stack: nn.Module, plans: Mapping[nn.Module, Plan], mixers: list[nn.Module]) -> None:
        self.plans, self.mixers, self.configs = plans, mixers, dict[int, PretrainedConfig]()
        self.kinds: set[type[nn.Module]] = set()
        self.told: list[bool] = []  # for each call of an attention function, whether it was given the positions
        self.twin = twin_of(stack, plans.__getitem__, self._equip)
        self.masking = masking_of(stack)
        self.kinds |= {type(part) for mixer in mixers for part in mixer.modules()}
        self.has_mixers = bool(mixers)
        del self.plans, self.mixers  # the stand-in's cycles must not keep the model in memory

    def _equip(self, module: nn.Module, twin: nn.Module) -> None:
        self.kinds.add(type(module))
        state, forward = vars(twin), type(module).forward
        if isinstance(config := state.get("config"), PretrainedConfig):
            state["config"] = self._with_stock_attention(config)
        if module in self.mixers:
            state["forward"] = functools.partial(_mix, positional_names(forward)[0])
        elif not _is_cheap(twin) or ("attention" in self.plans[module].findings and _may_change_with_length(module)):
            state["forward"] = _fail
        elif routes.stock_functions(forward):
            state["forward"] = functools.partial(rebind(forward, routes.redirections(type(module), self._attend)), twin)

    def _with_stock_attention(self, config: PretrainedConfig) -> PretrainedConfig:
        if id(config) not in self.configs:
            self.configs[id(config)] = twin = copy.copy(config)
            if twin._attn_implementation not in IMPLEMENTATIONS:
                vars(twin)["_attn_implementation_internal"] = "sdpa"
        return self.configs[id(config)]

    def _attend(
        self,
        _: Any,
        /,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        pattern = pattern_of(attention_mask)
        self.told.append(options.pop("position_ids", None) is not None)
        biased = any(isinstance(option, Tensor) and option.dim() > 1 for option in options.values())
        if pattern is None or not pattern.knows_documents or key.size(2) != query.size(2) or biased:
            raise _Failed
        return tokenwise_attention(query, key, value), None

    def passes(self, axes: int | None) -> bool:
        """With [rows, tokens] positions, or with M-RoPE's along this many axes."""
        tokens = torch.arange(_FIRST + _SECOND) + 8  # the lowest ids are often special
        positions = torch.cat((torch.arange(_FIRST), torch.arange(_SECOND)))
        tokens, positions = (torch.stack((x, x.roll(-_FIRST))) for x in (tokens, positions))
        inputs: dict[str, Any] = {
            "input_ids": tokens % getattr(self.twin.config, "vocab_size", tokens.max() + 1),
            "attention_mask": torch.ones_like(tokens),  # which turns transformers' own rule off
            "position_ids": positions if axes is None else positions.expand(axes, -1, -1),
            "use_cache": False,
            "return_dict": True,
        }
        if self.has_mixers:
            inputs[DOCUMENTS] = True

        def run(tokens: Tensor) -> Any:
            return (self.masking or type(self.twin).forward)(self.twin, **inputs | {"input_ids": tokens})[0]

        try:
            hidden = run(inputs["input_ids"])
            if not (hidden.any() and agree(hidden[1].roll(_FIRST, 0), hidden[0], _TOLERANCE)):
                return False
            is_stock = all(kind.forward.__module__.startswith(("transformers.", "torch.")) for kind in self.kinds)
            return is_stock or not mixes_in_training(self.twin, run, inputs["input_ids"])
        except Exception:  # whatever stops the stand-in, nothing has been shown
            return False


def _mix(name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    """For a mixer, which must be told the documents."""
    if DOCUMENTS not in kwargs:
        raise _Failed
    return (args[0] if args else kwargs[name]).tanh()


def _fail(*args: Any, **kwargs: Any) -> None:
    raise _Failed


def _is_cheap(twin: nn.Module) -> bool:
    sizes = (weight.numel() for weight in twin.parameters(recurse=False))
    return isinstance(twin, nn.Embedding) or max(sizes, default=0) <= _LARGEST_WEIGHT


def _may_change_with_length(attention: nn.Module) -> bool:
    """What it does with its own count of tokens, or with an indexer or a compressor, may show only in long rows."""
    parts = [part for part in map(without_wrappers, attention.children()) if not linear_features(part)]
    projects = any(linear_features(inner) for part in parts for inner in part.modules())
    return projects or "arange" in names_used(type(attention).forward)


def _has_mrope(stack: nn.Module) -> bool:
    return "mrope" in str([getattr(stack.config, name, None) for name in ("rope_parameters", "rope_scaling")]) or any(
        hasattr(child, "mrope_section") for child in stack.children()
    )


def judge(stack: nn.Module, plans: Mapping[nn.Module, Plan], mixers: list[nn.Module]) -> Verdict | None:
    """None unless the trial shows that the masks, and running `mixers` on each document, are enough."""
    if "input_ids" not in inspect.signature(type(stack).forward).parameters:
        return None
    with isolated():
        try:
            trial = _Trial(stack, plans, mixers)
        except Exception:  # as when FSDP has flattened the weights
            return None
        text_axis: tuple[int, ...] = ()
        if not _has_mrope(stack):
            if not trial.passes(None):
                return None
        else:
            text_axis = (3,) if trial.passes(None) else (2, 3)
            trial.told.clear()
            if not trial.passes(4):
                return None
    attends = not mixers or any("attention" in plans[part].findings for part in stack.modules())
    tells_attention = bool(trial.told) and all(trial.told)
    tells_masks = trial.masking is not None and trial.masking.own_method is None
    return Verdict(Roster(stack, trial.kinds), bool(mixers), attends, text_axis, tells_attention, tells_masks)
