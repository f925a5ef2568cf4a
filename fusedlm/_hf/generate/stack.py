"""Recognises a language model that is a plain stack: embedding, layers that have a layout, norm and head.

The model's own forward runs on a stand-in whose parts answer in random numbers. That shows what it does between them:
how it scales the embeddings and the logits, whether it adds learned positions, and which window and RoPE tables each
layer gets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlm._hf.head.logits import lazy_linear, loss_options
from fusedlm._hf.layers.layouts import layout_of
from fusedlm._hf.layers.transcript import MASK, TABLES
from fusedlm._hf.leaves.norms import FusedNorm
from fusedlm._hf.masks.patterns import CompactMask
from fusedlm._hf.patch import patch_of
from fusedlm._hf.recognise.code import SCALARS
from fusedlm._hf.recognise.evidence import code_of, is_plain
from fusedlm._hf.recognise.probe import agree, fingerprint, isolated, random, stand_in


class DeclinedError(Exception):
    """Why transformers' own loop must run."""


def require(condition: object, reason: str = "") -> None:
    if not condition:
        raise DeclinedError(reason)


def require_kind(is_plain: bool, role: str, module: object) -> None:
    """Other packages name their classes as torch does, so a bare name says nothing."""
    if not is_plain:
        kind = type(module)
        if kind.__module__.startswith("peft."):
            raise DeclinedError(f"the {role} has a PEFT adapter")
        raise DeclinedError(f"the {role} is a {kind.__module__}.{kind.__name__}")


class Rotary(NamedTuple):
    """A call that makes RoPE's tables."""

    child: str  # of the backbone
    extras: tuple[Any, ...]  # after the hidden states and the positions


class Stack(NamedTuple):
    """True while `grounds_of` stays the same. It holds no module, so that it keeps none alive."""

    embedding_scale: float
    learned_positions: str | None  # the child of the backbone that embeds them
    windows: list[int | None]  # of each layer
    rotaries: list[Rotary | None]
    logit_scale: float
    softcap: float = 0.0


class Parts(NamedTuple):
    backbone: Any
    embedding: Any
    layers: Any
    norm: Any
    head: Any
    layouts: list[Any]  # of the layers

    @classmethod
    def of(cls, model: Any) -> Parts:
        backbone, embedding = model.base_model, model.get_input_embeddings()
        lists = [child for child in backbone.children() if isinstance(child, nn.ModuleList)]
        patches = filter(None, map(patch_of, backbone.children()))
        norms = [patch.__self__ for patch in patches if isinstance(patch.plan.fusion, FusedNorm)]
        require(len(lists) == len(norms) == 1, "the model is not one stack of layers and one fused norm")
        layouts = list(map(layout_of, lists[0]))
        require(all(layouts), "a layer is not recognised")
        require_kind(isinstance(embedding, nn.Embedding), "embedding", embedding)
        return cls(backbone, embedding, lists[0], norms[0], model.get_output_embeddings(), layouts)


def _scalar_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Such as Gemma's embedding scale, which a cast of the model rounds."""
    return {name: b for name, b in module._buffers.items() if b is not None and b.numel() == 1 and not b.is_meta}


def _outer_kinds(model: Any, parts: Parts) -> list[type]:
    """The classes of the modules round the layers, but for the norm, which has been probed."""
    others = [child for child in parts.backbone.children() if child is not parts.layers and child is not parts.norm]
    return [type(module) for module in (model, parts.backbone, *others)]


def grounds_of(model: Any, parts: Parts) -> tuple[Any, ...]:
    """What `recognise` depends on. Every call compares it."""
    config, outer = model.config, (model, parts.backbone, *parts.backbone._modules.values())
    return (
        fingerprint(config),
        tuple(vars(config).get("layer_types") or ()),
        parts.layouts,
        code_of(*_outer_kinds(model, parts)),
        parts.embedding.weight.dtype,
        [buffer.item() for buffer in _scalar_buffers(parts.embedding).values()],
        [(type(m), [value for value in vars(m).values() if type(value) in SCALARS]) for m in outer if m is not None],
    )


class _Rehearsal:
    """Each part checks that it is given the latest result, and replaces it."""

    def __init__(self, embedding: nn.Embedding) -> None:
        self.ids = torch.randperm(24).view(2, 12)
        self.positions = torch.arange(100, 112).repeat(2, 1)
        self.weight = random(24, embedding.embedding_dim).to(embedding.weight.dtype)
        self.latest = self.weight[self.ids]
        self.scale = 0.0  # of the embeddings
        self.learned: str | None = None
        self.windows: list[int | None] = []
        self.rotaries: list[Rotary | None] = []
        self.normed = False

    def advance(self, x: Tensor) -> Tensor:
        if not self.scale:
            self.scale = float((x.double() * self.latest).sum() / self.latest.double().square().sum())
            require(agree(x.float(), self.scale * self.latest.float(), 2 * torch.finfo(x.dtype).eps))
        else:
            require(torch.equal(x, self.latest))
        require(x.dtype == self.latest.dtype)
        self.latest = torch.randn_like(x)
        return self.latest.clone()

    def layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        layout: Any = layout_of(layer)
        require(layout.cache_slot == len(self.windows) and not self.normed)
        given = dict(zip(layout.arguments.positional, args, strict=False), **kwargs)
        require(all(given.get(name) in (None, False) for name in layout.arguments.foreign))
        require(isinstance(given[MASK], CompactMask) and given[MASK].pattern.causal)
        require(not layout.core.rope or isinstance(given[TABLES], Rotary))
        self.windows.append(given[MASK].pattern.window)
        self.rotaries.append(given[TABLES] if layout.core.rope else None)
        y = self.advance(given[layout.arguments.positional[0]])
        return (y,) if layout.in_tuple else y

    def rotary(self, name: str, x: Tensor, position_ids: Tensor, *extras: Any) -> Rotary:
        require(torch.equal(position_ids, self.positions))
        return Rotary(name, extras)

    def learned_positions(self, name: str, position_ids: Tensor) -> Tensor:
        require(torch.equal(position_ids, self.positions) and not self.learned and not self.scale)
        addend = torch.randn_like(self.latest)
        self.latest, self.learned, self.scale = self.latest + addend, name, 1.0
        return addend

    def norm(self, x: Tensor) -> Tensor:
        self.normed = True
        return self.advance(x)

    def head(self, x: Tensor) -> Tensor:
        require(self.normed)
        return lazy_linear(self.advance(x), self.weight, None, x.dtype)


def _twin(module: nn.Module, forward: Callable[..., Any] | None = None, **members: Any) -> nn.Module:
    twin = stand_in(module, **members, training=module.training, gradient_checkpointing=False)
    if forward:
        vars(twin)["forward"] = forward
    return twin


def _rehearse(model: Any, parts: Parts) -> Stack:
    require(parts.embedding.max_norm is None)  # the rehearsal's rows might all be within it
    rehearsal = _Rehearsal(parts.embedding)
    buffers = {name: buffer.cpu() for name, buffer in _scalar_buffers(parts.embedding).items()}
    twins = {
        parts.embedding: _twin(parts.embedding, None, **buffers, weight=rehearsal.weight, padding_idx=None),
        parts.layers: nn.ModuleList(_twin(layer, functools.partial(rehearsal.layer, layer)) for layer in parts.layers),
        parts.norm: _twin(parts.norm, rehearsal.norm),
        parts.head: _twin(parts.head, rehearsal.head),
    }
    for name, child in parts.backbone.named_children():
        role = rehearsal.learned_positions if type(child) is nn.Embedding else rehearsal.rotary
        twins.setdefault(child, child if type(child) is nn.Dropout else _twin(child, functools.partial(role, name)))

    def with_twins(module: nn.Module) -> nn.Module:
        return _twin(module, **{name: twins[child] for name, child in module.named_children() if child in twins})

    backbone = twins[parts.backbone] = with_twins(parts.backbone)
    vars(backbone)["forward"] = functools.partial(patch_of(parts.backbone).plan.run, backbone)  # type: ignore[union-attr]
    padding = torch.ones_like(rehearsal.ids).triu()  # without any, the layers might be given no mask
    inputs = {"input_ids": rehearsal.ids, "position_ids": rehearsal.positions, MASK: padding}
    logits = type(model).forward(with_twins(model), **inputs, use_cache=False, return_dict=True).logits
    transform: Any = loss_options(logits.recipe.steps)
    require(transform and logits.recipe.value is None and logits.shape == (2, 12, 24))
    require(len(rehearsal.windows) == len(parts.layers))
    return Stack(rehearsal.scale, rehearsal.learned, rehearsal.windows, rehearsal.rotaries, **transform)


def recognise(model: Any, parts: Parts) -> Stack | str:
    for kind in _outer_kinds(model, parts):  # one rehearsal cannot try every id, position and length
        if not is_plain(kind):
            return f"{kind.__name__} runs code from outside transformers"
    with isolated():
        try:
            stack = _rehearse(model, parts)
        except Exception:
            return "the model does more than embed, run its layers, normalise and project"
    kinds = {
        str(getattr(getattr(parts.backbone, rotary.child), "rope_type", "")) for rotary in stack.rotaries if rotary
    }
    if any("dynamic" in kind or "longrope" in kind for kind in kinds):
        return "RoPE's frequencies change with the length"
    return stack
