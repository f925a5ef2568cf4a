"""Recognises a layer that is two residual halves, whatever its class and its children's names.

    y = x + dropout(post_norm(output(core(inputs(norm(x))))))

The first half's core is attention, after any q/k norms and RoPE; the second's is an activation. The norms, the rotation
and the attention function have been recognised as leaves, so what is left to learn is the code between them. A layout
is accepted if it explains every value in a transcript of the layer, and its result.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fusedlm._fallback import require
from fusedlm._hf.layers.transcript import (
    NUMBER,
    Arguments,
    Call,
    MismatchError,
    NormPart,
    Part,
    Path,
    Sealed,
    Subject,
    Transcript,
)
from fusedlm._hf.leaves import rope
from fusedlm._hf.leaves.activations import ACTIVATIONS, switch_of
from fusedlm._hf.leaves.attention import FusedAttention
from fusedlm._hf.leaves.norms import FusedNorm
from fusedlm._hf.patch import Plan, has_foreign_forward, patch_of
from fusedlm._hf.rebind import names_used
from fusedlm._hf.recognise.code import Code
from fusedlm._hf.recognise.evidence import Evidence, code_of, roots_of, settings_of, why_unmatched
from fusedlm._hf.recognise.probe import fingerprint, linear_features, probe, settings
from fusedlm._hf.switches import Switches

_MOST_PROJECTIONS = 7


class Half(NamedTuple):
    norm: NormPart
    inputs: tuple[Path, ...]  # q, k and v, or gate and up. A single one computes them side by side, in that order.
    output: Path
    post_norm: NormPart | None
    dropout: Path | None


class Core(NamedTuple):
    """Attention, from the projected q, k and v."""

    path: Path  # of the attention module
    heads: int
    kv_heads: int
    head_dim: int
    q_norm: NormPart | None
    k_norm: NormPart | None
    rope: rope.Layout | None
    scale: float
    softcap: float | None
    window: int | None  # what the attention function is told. The mask decides, and may differ.
    dropout: float | Path  # in training: a rate, or the nn.Dropout that holds it
    causal: bool  # when there is no mask


@dataclass(frozen=True)
class Layout:
    """Such a layer mixes tokens in its attention function alone, and reads neither the mask nor the positions."""

    attention: Half
    core: Core
    mlp: Half
    gated: bool
    approximate: str | None  # the activation, as a key of ACTIVATIONS
    cache_slot: Any  # where it stores its keys and values: a number, or None
    arguments: Arguments
    in_tuple: bool  # it returns (y,)
    parts: tuple[Part, ...] = ()  # each after its parent
    transposed: bool = False  # its projections are Conv1D's, whose weights are [in, out]
    numbered: bool = False  # it may read its place in the stack, other than as its cache's slot
    evidence: Evidence | None = field(default=None, compare=False)


def layout_of(layer: nn.Module) -> Layout | None:
    patch = patch_of(layer)
    return patch.plan.layout if patch else None


def child(layer: nn.Module, path: Path) -> Any:
    return functools.reduce(lambda module, name: module._modules[name], path, layer)  # type: ignore[arg-type,return-value]


def _read_half(transcript: Transcript, x: Tensor, read_core: Callable[..., Any], name: str) -> tuple[Half, Any, Tensor]:
    """The half that starts from x, what `read_core` has learnt of its core, and its result."""
    norm = transcript.reader("norm", x)
    if norm is None:
        raise MismatchError(f"its {name} does not start with a norm of the plain residual stream")
    inputs = list(iter(lambda: transcript.reader("projection", norm.results[0]), None))
    inputs, core, output = read_core(transcript, inputs)
    post_norm = transcript.reader("norm", output.results[0])
    dropout = transcript.reader("dropout", (post_norm or output).results[0])
    paths = tuple(call.subject for call in inputs)
    half = Half(norm.subject, paths, output.subject, _subject(post_norm), _subject(dropout))
    return half, core, x + (dropout or post_norm or output).results[0]


def _subject(call: Call | None) -> Any:
    return None if call is None else call.subject


def _read_head_norm(transcript: Transcript, heads: Tensor) -> tuple[NormPart | None, Tensor]:
    """The norm that gave these heads, if one did, and the heads before it as [batch, seq, heads * dim]."""
    if call := transcript.source("norm", heads):
        return call.subject, call.given[0].transpose(1, 2).flatten(2)
    call = transcript.source("norm", heads.transpose(1, 2))
    return _subject(call), (call.given[0] if call else heads.transpose(1, 2)).flatten(2)


def read_attention(transcript: Transcript, inputs: list[Call]) -> tuple[tuple[Call, ...], tuple[Core, Any], Call]:
    """Works back from what the attention function was given."""
    attention = transcript.take("attention")
    if attention is None:
        raise MismatchError("it does not call the attention function")
    q, k, v = attention.given
    sizes = q.size(1), k.size(1), q.size(3)
    if cache := transcript.source("cache", k, v):
        k, v = cache.given
    if rotation := transcript.source("rope", q, k):
        q, k = rotation.given
    (q_norm, q), (k_norm, k) = _read_head_norm(transcript, q), _read_head_norm(transcript, k)
    v = v.transpose(1, 2).flatten(2)

    projected = [q, k, v] if len(inputs) == 3 else [torch.cat((q, k, v), -1)]
    orders = itertools.permutations(inputs) if len(inputs) == len(projected) else ()
    order = next((order for order in orders if all(map(transcript.same, projected, _results(order)))), None)
    output = transcript.reader("projection", attention.results[0].flatten(2))
    if order is None or output is None:
        raise MismatchError("its attention does more than project, normalise, rotate and attend")

    options = attention.subject
    scale, rate = options.get("scaling"), options.get("dropout", 0.0)
    require(isinstance(scale or 0, (int, float)) and isinstance(rate, (int, float, Sealed)), "its scale is no number")
    core = Core(
        *(transcript.subject.attention, *sizes, q_norm, k_norm, _subject(rotation)),
        scale=sizes[2] ** -0.5 if scale is None else float(scale),
        softcap=options.get("softcap"),
        window=options.get("sliding_window"),
        dropout=rate.owner if isinstance(rate, Sealed) else float(rate),
        causal=bool(options["is_causal"]),
    )
    return order, (core, _subject(cache)), output


def _results(calls: tuple[Call, ...]) -> list[Tensor]:
    return [call.results[0] for call in calls]


def read_mlp(transcript: Transcript, inputs: list[Call]) -> tuple[tuple[Call, ...], tuple[bool, str | None], Call]:
    """Its projections in order, whether it is gated and by what, and the projection that follows."""
    for order in itertools.permutations(inputs) if len(inputs) in (1, 2) else ():
        values = _results(order)
        readings = [values, values[0].chunk(2, -1)] if len(values) == 1 and values[0].size(-1) % 2 == 0 else [values]
        for (gate, *up), (approximate, activate) in itertools.product(readings, ACTIVATIONS.items()):
            if output := transcript.reader("projection", activate(gate) * up[0] if up else activate(gate)):
                return order, (bool(up), approximate), output
    raise MismatchError("its MLP is more than projections with SiLU or GELU between them")


def _read(transcript: Transcript) -> Layout:
    attention, (core, slot), x = _read_half(transcript, transcript.x, read_attention, "attention")
    mlp, (gated, approximate), x = _read_half(transcript, x, read_mlp, "MLP")
    result = transcript.result
    in_tuple = type(result) is tuple and len(result) == 1
    if transcript.calls or not transcript.same(result[0] if in_tuple else result, x):
        raise MismatchError("its result is not the residual stream plus the result of its MLP")
    return Layout(attention, core, mlp, gated, approximate, slot, transcript.arguments, in_tuple)


@probe
def _identify(subject: Subject) -> Layout | str:
    """Training and evaluation must give the same layout."""
    try:
        trained, evaluated = (_read(Transcript(subject, training)) for training in (True, False))
    except MismatchError as mismatch:
        return str(mismatch)
    core = trained.core._replace(causal=evaluated.core.causal)
    expected = trained.attention, core._replace(dropout=0.0), trained.mlp, trained.in_tuple
    if (evaluated.attention, evaluated.core, evaluated.mlp, evaluated.in_tuple) != expected:
        return "it computes something else in evaluation"
    slot = trained.cache_slot  # a verdict must bear comparing, so a layer's own number becomes the path to it
    return replace(trained, core=core, cache_slot=slot.owner if isinstance(slot, Sealed) else slot)


def _unwrapped(module: nn.Module) -> Any:
    """Less PEFT's wrapper."""
    return module._modules.get("base_layer", module)


def parts_of(module: nn.Module, plans: Mapping[nn.Module, Plan], path: Path = ()) -> Iterator[Part]:
    """The module and those in it, parents first. Raises MismatchError if a leaf is not fused."""
    plan = plans[module]
    if features := linear_features(_unwrapped(module)):
        yield Part(path, type(module), features=features)
        return
    if type(module) is nn.Dropout:  # whose rate is read at each call
        yield Part(path, nn.Dropout)
        return
    for operation, reason in plan.findings.items():
        if reason:
            raise MismatchError(f"its {operation} is not fused")
    if has_foreign_forward(module):
        raise MismatchError("other code has replaced a forward in it")

    if reason := why_unmatched(module, ""):
        raise MismatchError(reason)
    if path and type(module).__call__ is not nn.Module.__call__:
        raise MismatchError("a module in it has a `__call__` of its own")

    functions = plan.fusion.skipped_functions() if isinstance(plan.fusion, FusedAttention) else ()
    norm = NormPart(path, plan.fusion.form, plan.fusion.members) if isinstance(plan.fusion, FusedNorm) else None
    yield Part(path, type(module), settings_of(module, code_of(*roots_of(module), *functions)), norm=norm)
    for name, inner in module.named_children():
        yield from parts_of(inner, plans, (*path, name))


def _is_probed(part: Part) -> bool:
    return not part.features and part.kind is not nn.Dropout


def unprobed_code(layer: nn.Module, parts: Iterable[Part]) -> Code:
    """That of its projections and dropouts as they are now, with any adapters in them."""
    unprobed = (child(layer, part.path) for part in parts if not _is_probed(part))
    return code_of(*dict.fromkeys(type(module) for part in unprobed for module in part.modules()))


def evidence_of(layer: nn.Module, parts: Iterable[Part], attention: FusedAttention) -> Evidence:
    """Projections and dropouts come and go, so `operands_of` looks at those, and at each module's own settings."""
    probed = {part.path: child(layer, part.path) for part in parts if _is_probed(part)}
    return Evidence.of_tree(probed, attention.skipped_functions())


def key_of(layer: nn.Module, parts: Mapping[Path, Part], numbered: bool) -> Iterator[Any]:
    """What a verdict on the layer depends on."""
    for path, part in parts.items():
        yield part._replace(settings=())
        if not part.features:
            own = settings(child(layer, path))
            yield from ((name, fingerprint(value)) for name, value in own.items() if numbered or name != NUMBER)


def _obstacle(layout: Layout, switches: Switches) -> str | None:
    """What is a layout, but not one that the kernels have."""
    q_norm, k_norm = layout.core.q_norm, layout.core.k_norm
    inner = [norm for norm in (q_norm, k_norm, layout.attention.post_norm, layout.mlp.post_norm) if norm]
    if (q_norm and q_norm.form) != (k_norm and k_norm.form):
        return "its q and k are normalised in different ways"
    if any(norm.form.centered or norm.members.weight is None for norm in inner):
        return "a norm after a projection is not an RMSNorm with a weight"
    switch = switch_of(layout.approximate)
    return None if getattr(switches, switch) else f"its {switch} is not fused"


def recognise(layer: nn.Module, plans: Mapping[nn.Module, Plan], switches: Switches) -> Layout | str | None:
    """The layout, or why there is none. None for a module that is no layer: one has attention among other children."""
    found = [name for name, inner in layer.named_children() if "attention" in plans[inner].findings]
    if not found or len(layer._modules) < 3:
        return None
    try:
        parts = {part.path: part for part in parts_of(layer, plans)}
    except MismatchError as mismatch:
        return str(mismatch)
    attention = child(layer, (found[0],))
    fusion = plans[attention].fusion
    assert isinstance(fusion, FusedAttention)
    if len(found) > 1 or sum(part.features is not None for part in parts.values()) > _MOST_PROJECTIONS:
        return "it holds more than one attention and one MLP"
    if fusion.recipe["has_sinks"]:
        return "its attention has sinks"
    if any("arange" in names_used(type(module).forward) for module in (layer, attention)):
        return "it numbers the tokens itself"  # what it does with the numbers may show only after thousands of them

    # Layers that never read their place in the stack share a verdict.
    for numbered in (False, True):
        key = tuple(key_of(layer, parts, numbered))
        if layout := _identify(Subject(key, numbered, weakref.ref(layer), parts, (found[0],), fusion)):
            break
    if not isinstance(layout, Layout):
        return layout or "it reads the positions, the mask, or weights outside its projections and norms"
    slot = layout.cache_slot
    slot = getattr(child(layer, slot), NUMBER) if isinstance(slot, tuple) else slot
    transposed = isinstance(_unwrapped(child(layer, layout.mlp.output)), Conv1D)
    # Made anew: torch.compile would give the probed layer a graph of its own if the verdict shared its parts.
    own = tuple(parts_of(layer, plans))
    layout = replace(layout, cache_slot=slot, parts=own, transposed=transposed, numbered=numbered)
    layout = replace(layout, evidence=evidence_of(layer, own, fusion))
    return _obstacle(layout, switches) or layout
