"""Recognises an encoder whose outputs come from each row's first token alone, so that its padding needs no work."""

from __future__ import annotations

import functools
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from fusedlm.patching.layers.operands import is_watched
from fusedlm.patching.patch import Fusion
from fusedlm.patching.probe import isolated, random, stand_in

_KNOWN_CODE = ("transformers.", "torch.", "fusedlm.")


class _Pass:
    """A forward pass of a classifier that is as it was when it was patched."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @functools.cached_property
    def is_unwatched(self) -> bool:
        """Asked as the first layer runs, because transformers adds its hooks for hidden states on the way there."""
        return not _has_watched_part(self.model)


_current: ContextVar[_Pass | None] = ContextVar("fusedlm_classifier", default=None)


def reads_first_token_only() -> bool:
    """Whether a classifier is running, and no one else can see its hidden states."""
    current = _current.get()
    return current is not None and current.is_unwatched


def _has_watched_part(module: nn.Module) -> bool:
    return any(part and (is_watched(part) or _has_watched_part(part)) for part in module._modules.values())


class Outline(NamedTuple):
    """The classes that a model was made of when it was found to be a classifier."""

    kind: type[nn.Module]
    children: dict[str, Outline]

    @classmethod
    def of(cls, module: nn.Module, layers: Collection[nn.Module]) -> Outline:
        is_opaque = module in layers or hasattr(module, "out_features")
        children = {} if is_opaque else {name: cls.of(child, layers) for name, child in module.named_children()}
        return cls(type(module), children)

    def fits(self, module: Any) -> bool:
        return type(module) is self.kind and all(
            child.fits(module._modules.get(name)) for name, child in self.children.items()
        )


class ClassifierForward(Fusion):
    """The model's own forward, during which its layers know that only first tokens matter."""

    def __init__(self, outline: Outline) -> None:
        super().__init__()
        self.outline = outline

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(model).forward(model, *args, **kwargs)
        shows_states = kwargs.get("output_hidden_states") or model.config.output_hidden_states
        token = _current.set(_Pass(model) if not shows_states and self.outline.fits(model) else None)
        try:
            return type(model).forward(model, *args, **kwargs)
        finally:
            _current.reset(token)


def _stand_in(module: Any, layers: Collection[nn.Module], width: int) -> Any:
    """One in which layers make NaN of every token but the first, and the other weights only pass NaN along."""
    if module in layers:
        return lambda x, *args, **kwargs: F.pad(x[:, :1], (0, 0, 0, x.size(1) - 1), value=torch.nan)
    if hasattr(module, "out_features"):
        return lambda x: x.sum(-1, keepdim=True).expand(*x.shape[:-1], module.out_features)
    if any(isinstance(child, nn.Embedding) for child in module.children()):
        return lambda *args, **kwargs: random(2, 4, width)
    if not type(module).forward.__module__.startswith(_KNOWN_CODE):
        raise NotImplementedError("one call cannot show what other code keeps, or does with other arguments")
    children = {name: _stand_in(child, layers, width) for name, child in module.named_children()}
    twin = stand_in(module, **children, training=False)
    twin._modules.update(children)
    return twin


def is_classifier(model: PreTrainedModel, layers: Collection[nn.Module]) -> bool:
    """Whether its outputs depend on these layers, if at all, through each row's first token alone."""
    with isolated():
        try:
            ids = torch.arange(5, 13).view(2, 4)
            twin = _stand_in(model, layers, model.config.hidden_size)
            outputs = tree_leaves(twin.forward(input_ids=ids, attention_mask=(ids < 11).long()))
            return bool(outputs) and all(x.isfinite().all() for x in outputs)
        except Exception:
            return False
