"""Runs a stand-in for a layer, and records what passes between the leaves inside it.

Each projection, norm, dropout, rotation, cache and attention function answers with fresh random numbers. So a value
tells which of them it came from, and whatever else the layer's code has done to it shows.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from fusedlm._compat import transformers as routes
from fusedlm._fallback import Unsupported, require
from fusedlm._hf.leaves import norms, rope
from fusedlm._hf.leaves.attention import FusedAttention, tensor_obstacle
from fusedlm._hf.rebind import positional_names, rebind
from fusedlm._hf.recognise.evidence import Path as Path
from fusedlm._hf.recognise.evidence import Settings
from fusedlm._hf.recognise.probe import agree, rows, stand_in

# What transformers calls a layer's arguments, and its place in the stack.
MASK, TABLES, NUMBER = "attention_mask", "position_embeddings", "layer_idx"
_CACHES = ("cache", "past_key_values", "past_key_value", "layer_past")
_UNREAD = ("position_ids", "cache_position", "use_cache")

_BATCH = 2, 12  # as `rows` has
_TOLERANCES = {torch.float64: 1e-6, torch.bfloat16: 3e-2}  # the two GELUs differ by about 1e-4


class MismatchError(Unsupported):
    """Why a layer has no layout."""


class NormPart(NamedTuple):
    path: Path
    form: norms.Form
    members: norms.Members


class Part(NamedTuple):
    """A module inside a layer, or the layer itself, as it was when the model was patched."""

    path: Path
    kind: type[nn.Module]
    settings: Settings = ()
    features: tuple[int, int] | None = None  # of a projection: out and in
    norm: NormPart | None = None


@dataclass(frozen=True)
class Subject:
    """A layer to be probed. Two with the same key compute the same, and share a verdict."""

    key: Hashable
    numbered: bool  # its modules may read their place in the stack
    layer: weakref.ref[Any] = field(compare=False)  # stand-ins are cycles, which must not keep the weights
    parts: Mapping[Path, Part] = field(compare=False)
    attention: Path = field(compare=False)
    fusion: FusedAttention = field(compare=False)


class Arguments(NamedTuple):
    """How a layer's forward is called."""

    positional: tuple[str, ...]  # the first is the hidden states
    cache: str | None
    understood: frozenset[str]
    foreign: frozenset[str]  # those that it may act on besides. It passes any other along unread.

    @classmethod
    def of(cls, subject: Subject) -> Arguments:
        forwards = [subject.parts[path].kind.forward for path in ((), subject.attention)]
        own = list(inspect.signature(forwards[0]).parameters.values())[1:]
        names = [parameter.name for parameter in own]
        positional = positional_names(forwards[0])
        require(positional, "its forward does not name its input")
        cache = next((name for name in _CACHES if name in names), None)
        understood = {name for name in names if name in (positional[0], MASK, TABLES, cache, *_UNREAD)}
        if own[-1].kind is own[-1].VAR_KEYWORD:
            understood.update(_UNREAD)

        assert subject.fusion.dispatcher is not None
        mentioned = {*_CACHES, "is_causal", "output_attentions", "softcap", *subject.fusion.dispatcher.foreign_keywords}
        for forward in forwards:
            looked_up = (constant for constant in inspect.unwrap(forward).__code__.co_consts if type(constant) is str)
            mentioned.update(inspect.signature(forward).parameters, looked_up)
        return cls(positional, cache, frozenset(understood), frozenset(mentioned - understood))

    def obstacle(self, given: Mapping[str, Any]) -> str | None:
        """A foreign argument that is neither None nor False."""
        for name, value in given.items():
            if name in self.foreign and value is not None and value is not False:
                return f"it was given `{name}`"
        return None


class Sealed:
    """A value that the layer may pass along, and do nothing else with."""

    def __init__(self, owner: Path = ()) -> None:
        self.owner = owner

    def _refuse(self, *others: object) -> NoReturn:
        raise TypeError("the layer reads this value")

    __bool__ = __eq__ = __ne__ = __hash__ = _refuse


class Call(NamedTuple):
    """One recorded call. `role` is "projection", "norm", "dropout", "rope", "cache" or "attention"."""

    role: str
    subject: Any  # which one: a path, a NormPart, a rope.Layout, the cache's slot, or attention's options
    given: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


class _Stub(nn.Module):
    """A leaf that records its input and answers with random numbers."""

    def __init__(self, forward: Callable[[Tensor], Tensor], **attributes: Any) -> None:
        super().__init__()
        vars(self).update(attributes, forward=forward)


class Transcript:
    """One call of the layer: in training with a mask and a cache, or else with neither and in 16 bits."""

    def __init__(self, subject: Subject, training: bool) -> None:
        self.subject, self.training = subject, training
        self.dtype = torch.float64 if training else torch.bfloat16
        self.calls: list[Call] = []
        self.mask, self.tables = Sealed() if training else None, (Sealed(), Sealed())

        self.arguments = Arguments.of(subject)
        known = {MASK: self.mask, TABLES: self.tables, self.arguments.cache: self if training else None}
        keywords = {name: known.get(name, Sealed()) for name in self.arguments.understood}
        del keywords[self.arguments.positional[0]]
        sizes = Counter(size for part in subject.parts.values() for size in part.features or ())
        require(sizes, "it has no projections")
        self.x = self._random(*_BATCH, sizes.most_common(1)[0][0])
        layer = subject.layer()
        assert layer is not None
        self.result = self._stand_in(layer, ()).forward(self.x.clone(), **keywords)

    def same(self, actual: Any, expected: Tensor) -> bool:
        return agree(actual, expected, _TOLERANCES[self.dtype]) and actual.dtype == self.dtype

    def take(self, role: str, matches: Callable[[Call], bool] = lambda call: True) -> Call | None:
        """Removes and returns the first such call. A layout must account for them all."""
        index = next((index for index, call in enumerate(self.calls) if call.role == role and matches(call)), None)
        return None if index is None else self.calls.pop(index)

    def reader(self, role: str, x: Tensor) -> Call | None:
        """Takes the call whose input was x."""
        return self.take(role, lambda call: self.same(call.given[0], x))

    def source(self, role: str, *values: Tensor) -> Call | None:
        """Takes the call whose results were these."""
        return self.take(role, lambda call: all(map(self.same, values, call.results)))

    def _random(self, *shape: int) -> Tensor:
        return rows(torch.Size(shape).numel() // torch.Size(_BATCH).numel(), 1e-2).to(self.dtype).view(shape)

    def _answer(self, role: str, subject: Any, given: tuple[Tensor, ...], *shape: int) -> list[Tensor]:
        """Records a call. Its results have `shape`, or else the shapes of its inputs."""
        results = (self._random(*shape),) if shape else tuple(self._random(*x.shape) for x in given)
        self.calls.append(Call(role, subject, tuple(x.clone() for x in given), results))
        return [x.clone() for x in results]

    def _stand_in(self, module: nn.Module, path: Path) -> nn.Module:
        subject, part = self.subject, self.subject.parts[path]
        if features := part.features:
            return _Stub(lambda x: self._answer("projection", path, (x,), *x.shape[:-1], features[0])[0])
        if part.norm:
            return _Stub(lambda x: self._answer("norm", part.norm, (x,))[0])
        if part.kind is nn.Dropout:
            return _Stub(lambda x: self._answer("dropout", path, (x,))[0], p=Sealed(path))

        children = {name: self._stand_in(inner, (*path, name)) for name, inner in module.named_children()}
        twin = stand_in(module, **children, training=self.training, gradient_checkpointing=False)
        twin._modules.update(children)
        if not subject.numbered and NUMBER in vars(twin):
            vars(twin)[NUMBER] = Sealed(path)
        if path == subject.attention:
            rotations = subject.fusion.recipe["rotations"]
            overrides = {name: functools.partial(self._rotate, layouts) for name, layouts in rotations.items()}
            forward = rebind(part.kind.forward, overrides | routes.redirections(part.kind, self._attend))
            vars(twin).update(forward=functools.partial(forward, twin), _kernel_funcs=vars(module).get("_kernel_funcs"))
        return twin

    def _rotate(self, layouts: Mapping[rope.Call, rope.Layout], q: Tensor, k: Tensor, cos: Any, sin: Any) -> Any:
        layout = layouts.get((2, 3, None))
        usual = layout and layout.heads_axis == 1 and not layout.regroups
        if not usual or cos is not self.tables[0] or sin is not self.tables[1]:
            raise MismatchError("it rotates q and k in a way of its own")
        return self._answer("rope", layout, (q, k))

    def update(self, k: Tensor, v: Tensor, slot: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
        """As the layer's cache."""
        return self._answer("cache", slot, (k, v))

    def _attend(
        self, _: Any, /, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        dispatcher = self.subject.fusion.dispatcher
        assert dispatcher is not None
        foreign = [options[name] for name in dispatcher.foreign_keywords & options.keys()]
        if attention_mask is not self.mask or any(option is not None and option is not False for option in foreign):
            raise MismatchError("it gives attention a mask or an option of its own")
        if reason := tensor_obstacle(query, key, value):
            raise MismatchError(reason)
        if options.get("is_causal") is None:
            options["is_causal"] = getattr(module, "is_causal", True)
        if not dispatcher.softcaps:
            options["softcap"] = None
        return self._answer("attention", options, (query, key, value), *query.transpose(1, 2).shape)[0], None
