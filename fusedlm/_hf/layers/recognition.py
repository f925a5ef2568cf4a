"""Recognises a layer as a sequence of halves, whatever its class and its children's names.

The norms, the rotation and the attention function have been recognised as leaves, so what is left to learn is the code
between them. A child that no core explains is made opaque: it will be called as it is.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fusedlm._blocks.cores import CORES
from fusedlm._blocks.cores.attention import SIDE_BY_SIDE, V_FROM_K, Attention
from fusedlm._blocks.cores.delta_net import DeltaNet
from fusedlm._blocks.cores.mlp import Mlp
from fusedlm._blocks.cores.per_layer_input import PerLayerInput
from fusedlm._blocks.mlp_and_experts import MlpAndExperts, with_experts_beside
from fusedlm._blocks.spec import Given, HalfSpec, Opaque, Path, Ref, X
from fusedlm._blocks.trace import NOT_BRANCHES, read_halves
from fusedlm._compat import transformers as routes
from fusedlm._compat.peft import innermost
from fusedlm._compat.reflection import names_used
from fusedlm._fallback import Unsupported, require
from fusedlm._hf.experts.block import read_block
from fusedlm._hf.experts.leaf import EXPERTS
from fusedlm._hf.layers.recorder import Subject
from fusedlm._hf.layers.spec import ATTENTIONS, MASK, NUMBER, LayerSpec, Part, bare_child, child
from fusedlm._hf.layers.tower_recorder import recorder_for
from fusedlm._hf.leaves.attention import FusedAttention
from fusedlm._hf.leaves.delta_net import FusedDeltaNet
from fusedlm._hf.leaves.norms import FusedGatedNorm, FusedNorm
from fusedlm._hf.patch import SWITCHED_OFF, Plan, has_foreign_forward
from fusedlm._hf.recognise.code import Code
from fusedlm._hf.recognise.evidence import Evidence, code_of, require_probeable, roots_of, settings_of
from fusedlm._hf.recognise.probe import fingerprint, has_weights, linear_features, probe_once, settings
from fusedlm._hf.switches import Switches
from fusedlm._ops.activation import GELU_ERF, GELU_TANH

ACTIVATIONS = ("swiglu", "gelu")  # findings of leaves, which a half in C may improve on
_MOST_CORES = 3
_MIXTURE = "it is a mixture of experts"


@dataclass(frozen=True)
class Candidate:
    """Two layers with the same key compute the same, and share a verdict."""

    key: Hashable
    subject: Subject = field(compare=False)
    refusals: Mapping[Path, str] = field(compare=False, default_factory=dict)  # of the children that must be opaque


# ---- Parts ----


def _part_of(module: nn.Module, plan: Plan, path: Path) -> Part:
    if EXPERTS in plan.findings:
        require(plan.fuses(EXPERTS), "its experts are not fused")
        return Part(path, type(module), gate=plan.fusion.gate)  # type: ignore[union-attr]
    if features := linear_features(module._modules.get("base_layer", module)):  # less PEFT's wrapper
        require(all(features), "a projection in it is empty")
        return Part(path, type(module), features=features)
    if type(module) is nn.Dropout:  # whose rate is read at each call
        return Part(path, nn.Dropout)
    for operation, reason in plan.findings.items():
        require(not reason or (operation in ACTIVATIONS and reason != SWITCHED_OFF), f"its {operation} is not fused")
    require(not has_foreign_forward(module), "other code has replaced a forward in it")
    require_probeable(module)
    require(not path or type(module).__call__ is nn.Module.__call__, "a module in it has a `__call__` of its own")
    # What it does with the numbers may show only after thousands of them.
    require("arange" not in names_used(type(module).forward), "it numbers the tokens itself")
    fusion = plan.fusion
    functions = fusion.skipped_functions() if isinstance(fusion, FusedAttention) else ()
    is_reachable = not functions or routes.uses_table(type(module).forward)
    require(is_reachable, "this release of transformers has an attention class for each back end")
    gates = isinstance(fusion, FusedGatedNorm) and not fusion.gates_input
    norm = (fusion.form, fusion.members) if isinstance(fusion, FusedNorm) or gates else None  # type: ignore[union-attr]
    return Part(path, type(module), settings_of(module, code_of(*roots_of(module), *functions)), norm=norm, gates=gates)


def parts_of(module: nn.Module, plans: Mapping[nn.Module, Plan], path: Path = (), bare: bool = False) -> Iterator[Part]:
    """The module and those in it, parents first. If `bare`, less PEFT's wrappers of parameters."""
    module = innermost(module) if bare else module
    yield (part := _part_of(module, plans[module], path))
    for name, inner in () if part.features or part.gate else module.named_children():
        yield from parts_of(inner, plans, (*path, name), bare)


def _is_probed(part: Part) -> bool:
    return not (part.features or part.gate) and part.kind is not nn.Dropout


def unprobed_code(layer: nn.Module, parts: Iterable[Part]) -> Code:
    """That of its projections and dropouts as they are now, with any adapters in them."""
    unprobed = (child(layer, part.path) for part in parts if part.routes or not _is_probed(part))
    return code_of(*dict.fromkeys(type(module) for part in unprobed for module in part.modules()))


def evidence_of(layer: nn.Module, plans: Mapping[nn.Module, Plan], parts: Iterable[Part]) -> Evidence:
    """Projections and dropouts come and go, so `operands_of` looks at those, and at each module's own settings."""
    probed = {part.path: bare_child(layer, part.path) for part in parts if _is_probed(part)}
    attentions = [fusion for module in probed.values() if isinstance(fusion := plans[module].fusion, FusedAttention)]
    return Evidence.of_tree(probed, [function for fusion in attentions for function in fusion.skipped_functions()])


def candidate_of(
    layer: nn.Module, plans: Mapping[nn.Module, Plan], parts: Iterable[Part], numbered: bool, /, **refusals: str
) -> Candidate:
    by_path, key = {part.path: part for part in parts}, list[Any](refusals.items())
    for path, part in by_path.items():
        own = {} if part.features or part.gate else settings(child(layer, path))
        key += part._replace(settings=()), *((n, fingerprint(v)) for n, v in own.items() if numbered or n != NUMBER)
    fusions = {path: plans[child(layer, path)].fusion for path in by_path}
    attentions = {path: fusion for path, fusion in fusions.items() if isinstance(fusion, FusedAttention)}
    nets = [path for path, fusion in fusions.items() if isinstance(fusion, FusedDeltaNet) and len(path) == 1]
    subject = Subject(layer, by_path, attentions, numbered, [], nets)
    return Candidate((numbered, *key), subject, {(name,): reason for name, reason in refusals.items()})


# ---- Halves ----


def _read(
    subject: Subject, opaque: Mapping[Path, int], training: bool, dtype: torch.dtype, has_tables: bool = True
) -> LayerSpec:
    recorder = recorder_for(subject)(subject, opaque, training, dtype, has_tables)
    in_tuple = type(recorder.result) is tuple and len(recorder.result) == 1
    result = recorder.result[0] if in_tuple else recorder.result
    halves = read_halves(recorder.trace, recorder.x, result, CORES, with_experts_beside)
    require(halves, "it has no branch")
    require(sum(type(half.core) in ATTENTIONS for half in halves) < 2, "it attends twice")
    if any(type(half.core) is DeltaNet for half in halves):
        is_usual = len(halves) == 2 and type(halves[1].core) in (Mlp, Opaque) and not halves[1].parallel
        require(is_usual, "its delta net is not followed by just one MLP")
    spec = LayerSpec(halves, recorder.arguments, in_tuple)
    if isinstance(spec.attention, Attention):
        _require_head_norms(subject, spec.attention)
    if isinstance(spec.experts, MlpAndExperts):
        router = subject.parts[spec.experts.norms[-1].norm.path]
        require(_is_bare_rms(router), "its router's norm is not an RMSNorm with no weight")
    return spec


def _is_bare_rms(part: Part) -> bool:
    form, members = part.norm
    return not (form.centered or members.weight or members.bias)


def _require_head_norms(subject: Subject, core: Attention) -> None:
    refs = core.q_norm, core.q_norm if core.borrows else core.k_norm
    norms: list[Any] = [subject.parts[norm.path].norm if norm else None for norm in refs]
    is_rms = all(norm and not norm[0].centered and norm[1].weight for norm in norms) and norms[0][0] == norms[1][0]
    require(is_rms or not any(norms), "its q and k have norms that are not like RMSNorms with a weight")
    if core.v_norm or core.loan:
        weight: Any = is_rms and getattr(child(subject.layer, core.q_norm.path), norms[0][1].weight)
        is_by_head = is_rms and tuple(getattr(weight, "ds_shape", weight.shape)) == (core.dim,) and core.heads > 1
        require(
            is_by_head and not (core.gated or core.clamp),
            "it shares or normalises v, but has no norm of each head, or a gate or a clamp",
        )
    if core.v_norm:
        is_usual = _is_bare_rms(subject.parts[core.v_norm.path]) and core.order in (SIDE_BY_SIDE, V_FROM_K)
        require(is_usual, "its v has a norm that is not an RMSNorm with no weight")


def _without_training(half: HalfSpec, spec: LayerSpec) -> HalfSpec:
    """As a trace in evaluation, with no mask and no cache, would show it."""
    core, absent = half.core, (Given(MASK), Given(spec.arguments.cache or MASK))
    if type(core) in ATTENTIONS:
        return half._replace(core=core._replace(dropout=0.0, cache_slot=None, causal=False))
    if type(core) is Opaque:
        args = tuple(None if value in absent else value for value in core.args)
        kwargs = tuple((name, None if value in absent else value) for name, value in core.kwargs)
        return half._replace(core=core._replace(args=args, kwargs=kwargs))
    return half


def _confirm(subject: Subject, opaque: Mapping[Path, int]) -> LayerSpec:
    """It must compute the same in evaluation and without gradients, and keep a 16-bit dtype."""
    spec = _read(subject, opaque, True, torch.float64)
    for differentiable in (True, False):
        with torch.set_grad_enabled(differentiable):
            evaluated = _read(subject, opaque, False, torch.float64)
        pairs = itertools.zip_longest(spec.halves, evaluated.halves)
        is_alike = all(a and b and _without_training(a, spec) == _without_training(b, spec) for a, b in pairs)
        drops = evaluated.attention and evaluated.attention.dropout
        require(
            is_alike and evaluated.in_tuple == spec.in_tuple and not drops, "it computes something else in evaluation"
        )
    with torch.no_grad():
        _read(subject, opaque, False, torch.bfloat16)
        if not (core := evaluated.attention):
            return spec
        unrotated = _with_attention(evaluated, rope=None, rotary=0, interleaved=False)
        with contextlib.suppress(Unsupported):
            if core.rope and _read(subject, opaque, False, torch.float64, has_tables=False) == unrotated:
                spec = _with_attention(spec, needs_tables=False)
    return _with_attention(spec, causal=core.causal)


def _with_attention(spec: LayerSpec, **fields: Any) -> LayerSpec:
    halves = (h._replace(core=h.core._replace(**fields)) if type(h.core) in ATTENTIONS else h for h in spec.halves)
    return replace(spec, halves=tuple(halves))


def _all_opaque(subject: Subject, cores: list[Path]) -> dict[Path, int]:
    """What each child must return for the layer's own code to run. Attention usually adds its weights."""
    require(len(cores) <= _MOST_CORES, NOT_BRANCHES)
    for lengths in itertools.product((0, 2, 3), repeat=len(cores)):
        with contextlib.suppress(Unsupported):
            _read(subject, opaque := dict(zip(cores, lengths, strict=True)), True, torch.float64)
            return opaque
    raise Unsupported(NOT_BRANCHES)


@probe_once
def _identify(candidate: Candidate) -> tuple[LayerSpec | str, bool]:
    """The spec or the reason why there is none, and whether a module tried to read its place in the stack."""
    subject, refusals = candidate.subject, dict(candidate.refusals)
    if not refusals:
        with contextlib.suppress(Unsupported):
            return _confirm(subject, {}), False
    leaves = {path for path, part in subject.parts.items() if part.features or part.norm}
    cores = [(name,) for name, inner in subject.layer.named_children() if has_weights(inner) and (name,) not in leaves]
    try:
        opaque = _all_opaque(subject, list(dict.fromkeys((*cores, *refusals))))
        for path in [path for path in opaque if path not in refusals]:
            try:
                _confirm(subject, rest := {other: length for other, length in opaque.items() if other != path})
                opaque = rest
            except Unsupported as refusal:
                refusals[path] = refusal.args[0]
        spec = _confirm(subject, opaque)
    except Unsupported as refusal:
        known = (reason for reason in candidate.refusals.values() if reason != _MIXTURE)
        return next(known, refusal.args[0]), bool(subject.numbers_read)
    reasons = tuple((core.path, refusals[core.path]) for core in spec.opaque)
    return replace(spec, reasons=reasons), bool(subject.numbers_read)


def recognise(layer: nn.Module, plans: Mapping[nn.Module, Plan], switches: Switches, /, **refusals: str) -> LayerSpec:
    """`plans` has the verdicts on the leaves. The children in `refusals` are made opaque, for those reasons."""
    parts = [_part_of(layer, plans[layer], ())]
    for name, inner in layer.named_children():
        try:
            is_experts = plans[innermost(inner)].fuses(EXPERTS)  # and not a block round them
            require(is_experts or not any(plans[each].fuses(EXPERTS) for each in inner.modules()), _MIXTURE)
            parts += list(parts_of(inner, plans, (name,), bare=is_experts))
        except Unsupported as refusal:
            require(inner._modules or has_weights(inner), refusal.args[0])
            require(not {"rms_norm", "layer_norm"} & plans[inner].findings.keys(), refusal.args[0])
            refusals[name] = refusal.args[0]

    for numbered in (False, True):  # layers that never read their place in the stack share a verdict
        candidate = candidate_of(layer, plans, parts, numbered, **refusals)
        spec, reads_number = _identify(candidate)
        if not reads_number:
            break
    if isinstance(spec, str):
        raise Unsupported(spec)
    cores = [half.core.shared if type(half.core) is MlpAndExperts else half.core for half in spec.halves]
    for core in (core for core in cores if isinstance(core, (Mlp, PerLayerInput))):
        switch = "geglu" if core.function in (GELU_ERF, GELU_TANH) else "swiglu"
        require(getattr(switches, switch), f"its {switch} is not fused")
    if spec.attention and isinstance(slot := spec.attention.cache_slot, Ref):
        spec = _with_attention(spec, cache_slot=getattr(child(layer, slot.path), NUMBER))
    opaque = {core.path for core in spec.opaque}
    own = tuple(part for part in parts if part.path[:1] not in opaque)
    return replace(spec, parts=own, numbered=numbered, fp8=switches.fp8, evidence=evidence_of(layer, plans, own))


def with_experts(layer: nn.Module, plans: Mapping[nn.Module, Plan], spec: LayerSpec) -> LayerSpec:
    """With its block of experts as a core. If that cannot be, the refusal gives the reason."""
    reasons = dict(spec.reasons)
    for place, half in enumerate(spec.halves):
        if type(half.core) is not Opaque or reasons[half.core.path] != _MIXTURE:
            continue
        try:
            parts = list(parts_of(child(layer, half.core.path), plans, half.core.path, bare=True))
            require(half.core == Opaque(half.core.path, (X,), (), False), "it is given more than its input")
            core = read_block(layer, plans, parts)
        except Unsupported as refusal:
            return replace(spec, reasons=tuple((reasons | {half.core.path: refusal.args[0]}).items()))
        halves = *spec.halves[:place], half._replace(core=core), *spec.halves[place + 1 :]
        parts = [*spec.parts, *(part._replace(routes=core.router == Ref((*part.path, "weight"))) for part in parts)]
        del reasons[half.core.path]
        evidence = evidence_of(layer, plans, parts)
        return replace(spec, halves=halves, reasons=tuple(reasons.items()), parts=tuple(parts), evidence=evidence)
    return spec
