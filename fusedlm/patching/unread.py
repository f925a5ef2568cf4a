"""Padding that an encoder may skip in inference: a classifier's, whose logits come from each row's first token."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from fusedlm.patching.masks import Pattern
from fusedlm.patching.operands import _is_watched
from fusedlm.patching.patch import Fusion
from fusedlm.patching.probe import isolated, random, stand_in

_MOST_KEPT = 15 / 16  # of the tokens; beyond this, packing them costs more than it saves
_KNOWN_CODE = ("transformers.", "torch.", "fusedlm.")


class Packing(NamedTuple):
    """As fl_encoder_layer takes it."""

    slots: Tensor
    cu_seqlens: Tensor
    tokens: int


_packings: weakref.WeakKeyDictionary[Pattern, Packing | None] = weakref.WeakKeyDictionary()


def _pack(key_mask: Tensor) -> Packing | None:
    """On the host, where these few numbers cost less than launching the kernels that would count them."""
    real = key_mask.cpu().numpy()
    tokens = int(np.count_nonzero(real))
    if tokens > _MOST_KEPT * real.size or not tokens or not real[:, 0].all():
        return None
    counts = real.cumsum(dtype=np.int32).reshape(real.shape)
    both = np.concatenate(((counts * real - 1).ravel(), [0], counts[:, -1]), dtype=np.int32)
    slots, cu_seqlens = torch.from_numpy(both).to(key_mask.device).split((real.size, len(real) + 1))
    return Packing(slots.view(real.shape), cu_seqlens, tokens)


def packing_of(pattern: Pattern) -> Packing | None:
    """None unless it pays, and keeps each row's first token. Waits for the device, once for all layers."""
    with contextlib.suppress(KeyError):
        return _packings[pattern]
    real = pattern.key_mask
    if real is None or pattern.key_range is not None or (real.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return _packings.setdefault(pattern, _pack(real))


# ---- Classifiers ----

# The one whose forward is under way, and then whether its hidden states stay inside it.
_classifier: ContextVar[list[Any]] = ContextVar("fusedlm_classifier")


def reads_first_token_only() -> bool:
    """Hooks are looked for as the first layer runs, because transformers adds those for hidden states on the way."""
    call = _classifier.get([False])
    if isinstance(call[0], nn.Module):
        call[0] = not _has_watched_part(call[0])
    return call[0]


def _has_watched_part(module: nn.Module) -> bool:
    return any(part and (_is_watched(part) or _has_watched_part(part)) for part in module._modules.values())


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


class Classifying(Fusion):
    def __init__(self, outline: Outline) -> None:
        super().__init__()
        self.outline = outline

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(model).forward(model, *args, **kwargs)
        shows_states = kwargs.get("output_hidden_states") or model.config.output_hidden_states
        token = _classifier.set([model if not shows_states and self.outline.fits(model) else False])
        try:
            return type(model).forward(model, *args, **kwargs)
        finally:
            _classifier.reset(token)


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
