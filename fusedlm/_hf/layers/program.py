"""A layer's halves as steps that are ready to run, kept for as long as nothing in the layer changes.

Training, inference and decoding all get theirs from `Programs.find`, which is the one check for staleness.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlm._blocks.cores.attention import Attention
from fusedlm._blocks.experts import AUTOCAST, Experts, Mixture
from fusedlm._blocks.halves import MOST_HALVES, Frozen, Tensors, bind, describe_halves, detached
from fusedlm._blocks.spec import HalfSpec, Linear, Norm, Opaque
from fusedlm._fallback import refuse, require
from fusedlm._hf.layers.fp8 import with_fp8
from fusedlm._hf.layers.operands import Operands, operands_of, resolve
from fusedlm._hf.layers.recognition import unprobed_code
from fusedlm._hf.layers.snapshots import Description, describe
from fusedlm._hf.layers.spec import NUMBER, LayerSpec
from fusedlm._hf.recognise.evidence import code_of
from fusedlm._ops.torch_library import obstacle

EXCHANGED = "attended", "gate"  # the inputs that an Exchange makes


class Form(NamedTuple):
    """What a call's program depends on, besides the layer."""

    x_dtype: torch.dtype
    autocast: torch.dtype | None
    inputs: tuple[str, ...]  # the names of the cores' tensors. With those of EXCHANGED, ranks share the sequence.
    options: tuple[tuple[str, Any], ...]
    casts_weights: bool = False  # the caller makes copies in x's dtype, for many calls
    records_router: bool = False
    fp8_tokens: float = 0  # with that switch on: as `tokens_of` counts them
    saves_casts: bool = False  # as `saves_casts` says
    keeps_casts: bool = False  # and as the layer's Keeper does


class Fused(NamedTuple):
    run: Any  # a Binding, or under torch.compile what calls its operator
    places: tuple[int, ...]  # of its tensors, among the call's inputs, the layer's weights, and then the seeds


class Exchange(NamedTuple):
    """Attention across ranks, between the two parts of its half."""

    dropout: float


class RouterCall(NamedTuple):
    """For transformers to record the logits of a half that reads the next step's input."""

    half: HalfSpec


class Program(NamedTuple):
    steps: tuple[Any, ...]  # each is one of those, or a HalfSpec with an opaque core, and its rate of dropout
    seeds: int
    drops_outside_adapters: bool
    dtypes: frozenset[torch.dtype]  # of the weights, less any adapters' and any that are packed
    frozen: tuple[int, ...]  # the places, among the weights, of those that are taken as they are stored
    packs_attention: bool
    fp8_verdicts: tuple[str | None, ...]
    is_kept: bool = False  # so its weights are plain tensors, or their description would have changed


def _split(half: HalfSpec, read: Callable[[Any], Any]) -> list[Any]:
    """The part before attention, the exchange, and the part after."""
    core = half.core._replace(sinks=None, dropout=0.0)
    after = core._replace(inputs=(), clamp=0.0, q_norm=None, k_norm=None)
    before = HalfSpec(half.pre_norm, core._replace(output=None))
    return [before, Exchange(read(half.core.dropout)), half._replace(pre_norm=None, core=after)]


def _runs(spec: LayerSpec, form: Form, read: Callable[[Any], Any]) -> list[Any]:
    """The steps, with a list of halves for each call into C."""
    steps: list[Any] = []
    for place, half in enumerate(spec.halves):
        # Halves in parallel read a call's input.
        leads = any(each.parallel for each in spec.halves[place + 1 : place + 2]) and not half.parallel
        is_split = type(half.core) is Attention and EXCHANGED[0] in form.inputs
        if form.records_router and type(half.core) is Experts:
            lora = read(half.core.router).lora
            require(not (lora and lora.dropout), "its router has dropout, and is to be recorded")
            steps.insert(len(steps) - half.parallel, RouterCall(half))
        for step in _split(half, read) if is_split else [half]:
            if type(step) is Exchange:
                steps.append(step)
            elif type(step.core) is Opaque:
                steps.append(step._replace(dropout=read(step.dropout)))
            elif steps and type(steps[-1]) is list and len(steps[-1]) < MOST_HALVES and not (leads or is_split):
                steps[-1].append(step)
            else:
                steps.append([step])
    return steps


def _wide_router(spec: LayerSpec, operands: Operands, form: Form) -> Any:
    """The path of one whose weight is float32 in a 16-bit model, and is multiplied so."""
    core: Any = spec.experts
    if type(core) is not Experts or not (core.routing and core.routing.is_wide) or dict(form.options)[AUTOCAST]:
        return None
    return core.router.path if operands[core.router.path].weight.data.dtype == torch.float32 != form.x_dtype else None


def _require_dtypes(spec: LayerSpec, operands: Operands, form: Form) -> frozenset[torch.dtype]:
    linears = [operand for operand in operands.values() if type(operand) is Linear]
    linears += [stack for each in operands.values() if type(each) is Mixture for stack in (each.up, each.down)]
    is_cast = form.autocast is not None and form.x_dtype in (form.autocast, torch.float32)
    wide = _wide_router(spec, operands, form)
    floats = [
        linear.weight.data for linear in linears if not linear.weight.packing and linear is not operands.get(wide)
    ]
    is_alike = form.autocast is None and all(weight.dtype == form.x_dtype for weight in floats)
    require(is_cast or is_alike, f"there are no kernels for these weights and an input of {form.x_dtype}")
    for half in spec.halves:
        is_widened = half.sum_norm and form.autocast and form.x_dtype != torch.float32  # by CUDA's autocast
        require(not is_widened, "a norm would widen the residual stream")
        # The result of experts, or of a packed Linear, has its input's dtype even under autocast.
        is_last = half.post_norm or type(half.core) is Opaque
        is_last = is_last or not (half.core is spec.experts or operands[half.core.output.path].weight.packing)
        norm = half.post_norm if is_last else half.pre_norm
        form_of_norm = norm and next(part.norm[0] for part in spec.parts if part.path == norm.path)
        if form_of_norm and form_of_norm.promotes and form.x_dtype != torch.float32 and type(half.core) is not Opaque:
            keeps_dtype = form.casts_weights or operands[norm.path].weight.dtype == form.x_dtype
            require(keeps_dtype, "a norm would widen the residual stream")
    # A packed Linear casts its own bias.
    tensors = floats + [linear.bias for linear in linears if not linear.weight.packing]
    tensors += [tensor for norm in operands.values() if type(norm) is Norm for tensor in (norm.weight, norm.bias)]
    return frozenset([tensor.dtype for tensor in tensors if tensor is not None])


def _saves_casts(operands: Operands, form: Form) -> bool:
    """A weight of another dtype than the GEMMs' saves its cast in place of the larger one that 16 bits would save."""
    dtypes = [each.weight.data.dtype for each in operands.values() if type(each) is Linear and each.fp8]
    is_wide = any(dtype != (form.autocast or form.x_dtype) for dtype in dtypes)
    return len(dtypes) > 0 and not form.keeps_casts and (form.saves_casts or is_wide)


def _build(layer: nn.Module, spec: LayerSpec, form: Form, unread: str) -> tuple[Program, list[Tensor]]:
    """A program, and its weights: one for each use."""
    operands = operands_of(layer, spec.parts, unread)
    operands, verdicts = with_fp8(spec.halves, operands, form.fp8_tokens) if form.fp8_tokens else (operands, ())
    read, dtypes = functools.partial(resolve, operands), _require_dtypes(spec, operands, form)
    for bound in [read(ref).tensor for half in spec.halves for clip in half.clips or () for ref in clip.bounds]:
        require(isinstance(bound, Tensor) and not bound.requires_grad, "a clamp's bound is not a frozen tensor")
    if form.casts_weights and (wide := _wide_router(spec, operands, form)):
        weight = operands[wide].weight
        operands[wide] = operands[wide]._replace(weight=weight._replace(data=Frozen(weight.data)))
    call = {name: name for name in form.inputs} | dict(form.options)
    weights: list[Tensor] = []
    steps, seeds, frozen, saves_casts = [], 0, [], _saves_casts(operands, form)
    for step in _runs(spec, form, read):
        if type(step) is list:
            dtype = form.autocast or form.x_dtype
            key, sources = describe_halves(step, read, _call_of(step[0], call), dtype, form.casts_weights, saves_casts)
            places = []
            for source in sources:
                if isinstance(source, str):
                    places.append(form.inputs.index(source))
                elif source is None:
                    places.append(-(seeds := seeds + 1))
                else:
                    places.append(len(form.inputs) + len(weights))
                    frozen += [len(weights)] * isinstance(source, Frozen)
                    weights.append(source.tensor if isinstance(source, Frozen) else source)
            refuse(obstacle(*detached(weights, frozen)))
            step = Fused(bind(key), tuple(places))
        steps.append(step)
    rates = [rate for half in spec.halves for rate in (half.dropout, getattr(half.core, "dropout", 0.0))]
    is_packed = any(read(linear).weight.packing for linear in spec.attention.inputs) if spec.attention else False
    return Program(tuple(steps), seeds, any(map(read, rates)), dtypes, tuple(frozen), is_packed, verdicts), weights


def _call_of(first: HalfSpec, call: Mapping[str, Any]) -> dict[str, Any]:
    """Only the part after an exchange reads what that makes, and it reads nothing else."""
    is_after = type(first.core) is Attention and not first.core.inputs
    return {name: value for name, value in call.items() if (name in EXCHANGED) == is_after}


class Programs:
    """One layer's. It holds neither modules nor weights."""

    def __init__(self, spec: LayerSpec) -> None:
        self.spec, self.opaque = spec, {core.path[0] for core in spec.opaque}
        self.state: tuple[Description, Any, dict[Hashable, Program]] = Description(), code_of(), {}

    def find(self, layer: nn.Module, form: Form) -> tuple[Program, Tensors]:
        """The program for such a call, and the weights that its places count. Raises Unsupported if there is none."""
        if torch.compiler.is_compiling():
            # Layers that are compiled one by one share a graph, unless it depends on their numbers.
            is_numbered = self.spec.numbered or dict(form.options).get("returns_state")
            program, used = _build(layer, self.spec, form, "" if is_numbered else NUMBER)
            return program, detached(used, program.frozen)

        watched = self._without_opaque(layer) if self.opaque else layer
        seen, (description, code, programs) = describe(watched), self.state
        is_same = seen is not None and description.is_of(seen) and code.holds()
        if is_same and (program := programs.get(form)):  # type: ignore[assignment]
            return program, detached(seen[1], program.frozen)  # type: ignore[index]

        program, used = _build(layer, self.spec, form, "")
        places = {id(tensor): place for place, tensor in enumerate(seen[1] if seen else ())}
        if not seen or not all(id(tensor) in places and not tensor.is_neg() for tensor in used):
            return program, detached(used, program.frozen)
        if not is_same:
            self.state = _, _, programs = Description(watched), unprobed_code(layer, self.spec.parts), {}
        first = len(form.inputs)
        moved = {first + use: first + places[id(tensor)] for use, tensor in enumerate(used)}
        steps = (
            Fused(s.run, tuple(moved.get(p, p) for p in s.places)) if type(s) is Fused else s for s in program.steps
        )
        frozen = tuple(places[id(used[use])] for use in program.frozen)
        programs[form] = program._replace(steps=tuple(steps), frozen=frozen, is_kept=True)
        return programs[form], detached(seen[1], frozen)

    def _without_opaque(self, layer: nn.Module) -> Any:
        """An opaque module is called whatever has become of it, and may be large."""
        children = {name: module for name, module in layer._modules.items() if name not in self.opaque}
        return layer.__dict__ | {"_modules": children}
