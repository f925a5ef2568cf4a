"""A BERT-family layer in inference, as one kernel call. Any other call runs the layer's own forward, on fused leaves.

h = norm(x + output(attention(query(x), key(x), value(x))))
y = norm(h + down(activation(up(h))))
"""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm import _C
from fusedlm._blocks.cores.attention import Attention
from fusedlm._blocks.cores.mlp import Mlp
from fusedlm._blocks.spec import Path
from fusedlm._blocks.trace import read_core
from fusedlm._compat.torch import is_any_autocast_enabled
from fusedlm._fallback import Unsupported, refuse, require
from fusedlm._hf.layers import classifiers, recognition
from fusedlm._hf.layers.decoder import require_pattern
from fusedlm._hf.layers.operands import Operands, operands_of
from fusedlm._hf.layers.recorder import Recorder, Subject
from fusedlm._hf.layers.snapshots import Description, describe
from fusedlm._hf.layers.spec import MASK, Arguments, Part
from fusedlm._hf.leaves.attention import holds_one_block
from fusedlm._hf.masks.patterns import Pattern, TwoWayPattern
from fusedlm._hf.patch import Plan, has_foreign_forward, patch_of
from fusedlm._hf.recognise.code import Code
from fusedlm._hf.recognise.evidence import Evidence
from fusedlm._hf.recognise.probe import probe_once
from fusedlm._hf.switches import Switches
from fusedlm._ops.activation import GELU_ERF, GELU_TANH, SILU
from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.torch_library import TORCH, is_capturing, obstacle

OPERATION = "encoder_layer"

_MOST_KEPT = 15 / 16  # of the tokens; beyond this, packing them costs more than it saves


_OPERANDS = "query", "key", "value", "output", "up", "down", "attention_norm", "mlp_norm"


class EncoderSpec(NamedTuple):
    operands: tuple[Path, ...]  # of _OPERANDS
    attention: Path
    heads: int
    scale: float
    function: int
    arguments: Arguments
    parts: tuple[Part, ...] = ()
    evidence: Evidence | None = None


# ---- Recognition ----


def _read(subject: Subject, training: bool, dtype: torch.dtype) -> EncoderSpec:
    recorder = Recorder(subject, {}, training, dtype)
    trace, x, cores, norms = recorder.trace, recorder.x, list[Any](), list[Any]()
    for kind in (Attention, Mlp):
        core, branch = read_core(trace, x, [kind]) or (None, x)
        norm, x = trace.reader("norm", x + trace.reader("dropout", branch)[1])
        form, members = subject.parts[norm.path].norm if norm else (None, ())
        require(core and form and form.centered and not form.offset and None not in members, "")
        cores, norms = [*cores, core], [*norms, norm]
    attention, mlp = cores
    fields = "inputs", "output", "heads", "kv_heads", "dim", "scale", "dropout", "module", "cache_slot"
    plain = Attention(**{name: getattr(attention, name) for name in fields})
    is_plain = attention == plain and len(plain.inputs) == 3 and plain.heads == plain.kv_heads
    require(is_plain and recorder.windows == {None} and not (mlp.gated or mlp.dropout), "")
    require(mlp.function in (SILU, GELU_TANH, GELU_ERF) and not trace.calls and trace.same(recorder.result, x), "")
    paths = tuple(ref.path for ref in (*plain.inputs, plain.output, *mlp.inputs, mlp.output, *norms))
    return EncoderSpec(paths, plain.module, plain.heads, plain.scale, mlp.function, recorder.arguments)


@probe_once
def _identify(candidate: recognition.Candidate) -> EncoderSpec | None:
    """Only a trace in float64 can tell the two GELUs apart."""
    with contextlib.suppress(Unsupported), torch.no_grad():
        spec = _read(candidate.subject, False, torch.float64)
        return spec if _read(candidate.subject, False, torch.bfloat16)[:3] == spec[:3] else None
    return None


def plan_encoder_layer(layer: nn.Module, plans: Mapping[nn.Module, Plan], switches: Switches) -> Plan | None:
    """`plans` has the verdicts on the leaves. Attention is a child, or a grandchild as in BERT."""
    near = [part for inner in layer.children() for part in (inner, *inner.children())]
    if len(layer._modules) < 3 or sum(plans[part].fuses("attention") for part in near) != 1:
        return None
    try:
        parts = list(recognition.parts_of(layer, plans))
    except Unsupported:
        return None
    candidate = recognition.candidate_of(layer, plans, parts, False)
    spec = _identify(candidate) if sum(part.features is not None for part in parts) == 6 else None
    if spec is None or not (switches.swiglu if spec.function == SILU else switches.geglu):
        return None
    # Quantisers come and go with add_qdq, which the Linears show at each call.
    lasting = tuple(part for part in parts if not getattr(part.kind, "_comes_and_goes", False))
    spec = spec._replace(parts=lasting, evidence=recognition.evidence_of(layer, plans, lasting))
    return Plan.fuse(OPERATION, switches.fuse_layers, FusedEncoderLayer(spec, switches.skip_padding))


def plan_classifiers(plans: Mapping[nn.Module, Plan]) -> None:
    """Has each model whose padding no one can see tell its layers so."""
    layers = {
        layer
        for layer, plan in plans.items()
        if isinstance(plan.fusion, FusedEncoderLayer) and plan.fusion.skips_padding
    }
    for model, plan in plans.items():
        is_free = isinstance(model, PreTrainedModel) and not plan.fusion and not has_foreign_forward(model)
        if is_free and not layers.isdisjoint(model.modules()) and classifiers.is_classifier(model, layers):
            plan.fusion = classifiers.ClassifierForward(model, layers)


# ---- Skipping padding ----


class Packing(NamedTuple):
    """As fl_encoder_layer takes it."""

    slots: Tensor
    cu_seqlens: Tensor
    tokens: int


_packings: weakref.WeakKeyDictionary[Pattern, Packing | None] = weakref.WeakKeyDictionary()


def _pack(real: NDArray[np.bool_], device: torch.device) -> Packing | None:
    """On the host, where these few numbers cost less than launching the kernels that would count them."""
    tokens = int(np.count_nonzero(real))
    if tokens > _MOST_KEPT * real.size or not tokens or not real[:, 0].all():
        return None
    counts = real.cumsum(dtype=np.int32).reshape(real.shape)
    both = np.concatenate(((counts * real - 1).ravel(), [0], counts[:, -1]), dtype=np.int32)
    slots, cu_seqlens = torch.from_numpy(both).to(device).split((real.size, len(real) + 1))
    return Packing(slots.view(real.shape), cu_seqlens, tokens)


def packing_of(pattern: Pattern) -> Packing | None:
    """None unless it pays, and keeps each row's first token. Waits for the device, once for all layers."""
    with contextlib.suppress(KeyError):
        return _packings[pattern]
    real = pattern.key_mask
    if real is None or pattern.key_range is not None or is_capturing():
        return None
    pattern.may_pad &= not (on_host := real.cpu().numpy()).all()
    return _packings.setdefault(pattern, _pack(on_host, real.device))


# ---- Calls ----


class FusedEncoderLayer(classifiers.LayerFusion):
    """An encoder layer's forward. Training is not counted as a fallback: it is always left to the leaves."""

    operation = OPERATION

    def __init__(self, spec: EncoderSpec, skips_padding: bool) -> None:
        super().__init__()
        self.spec, self.skips_padding = spec, skips_padding
        self.accepted: tuple[Description, Code] | None = None  # the layer when its modules were last read
        self.dropouts = [part.path for part in spec.parts if part.kind is nn.Dropout]

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = (*args, *kwargs.values(), *layer.parameters()) if torch.is_grad_enabled() else ()
        if layer.training or torch.compiler.is_compiling() or any(getattr(x, "requires_grad", False) for x in tensors):
            return type(layer).forward(layer, *args, **kwargs)
        spec = self.spec
        given = dict(zip(spec.arguments.positional, args, strict=False), **kwargs)
        x: Any = given.get(spec.arguments.positional[0])
        pattern = self._pattern_of(given, x)
        packing = packing_of(pattern) if pattern and self.skips_padding and classifiers.is_classifying() else None
        if packing is not None and classifiers.is_padding_hidden(layer):
            masks = packing._asdict()
        else:
            self.require_readable(layer)
            masks = {"key_mask": pattern.key_mask, "key_range": pattern.key_range} if pattern else {}
        operands = operands_of(layer, spec.parts, checks=False)
        self._require_inference(operands, pattern)
        y, named = TORCH.empty_like(x), dict(zip(_OPERANDS, map(operands.get, spec.operands), strict=True))
        TORCH.launch(
            _C.encoder_layer, x=x, **named, heads=spec.heads, scale=spec.scale, function=spec.function, **masks, y=y
        )
        tokens = x.size(0) * x.size(1)
        self.count_tokens(OPERATION, tokens, tokens - masks.get("tokens", tokens))
        return self.counted(OPERATION, pattern.checked(y, x, self) if pattern else y)

    def witness(self, module: nn.Module) -> None:
        self.evidence = self.spec.evidence

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "accepted": None}

    def require_readable(self, layer: nn.Module) -> None:
        seen, accepted = describe(layer, by_form=False), self.accepted
        if not (seen and accepted and accepted[0].is_of(seen) and accepted[1].holds()):
            operands = operands_of(layer, self.spec.parts)
            self.accepted = None
            for linear in map(operands.__getitem__, self.spec.operands[:6]):
                require(not linear.lora, "it has adapters")
                refuse(obstacle(linear.weight.data, linear.bias))
            self.accepted = Description(layer, by_form=False), recognition.unprobed_code(layer, self.spec.parts)

    def _pattern_of(self, given: dict[str, Any], x: Any) -> Any:
        arguments = self.spec.arguments
        arguments.require_plain(given)
        require(given.get(arguments.cache or "") is None, f"it was given `{arguments.cache}`")
        require(isinstance(x, Tensor) and x.dim() == 3, "its input is not [batch, seq, width]")
        require(can_call_directly((x,)) and not is_any_autocast_enabled(), "it is being traced, or runs under autocast")
        require(not holds_one_block(given.get(MASK)), "the sequence is shared among ranks")
        require(not (x.is_cuda and x.dtype == torch.float32), "float32 attention has no CUDA kernel")
        refuse(obstacle(x))
        pattern = require_pattern(given.get(MASK), x)
        require(pattern is None or isinstance(pattern, TwoWayPattern), "its mask is causal")
        return pattern

    def _require_inference(self, operands: Operands, pattern: Any) -> None:
        attention = operands[self.spec.attention]
        require(
            not attention.training and not any(map(operands.get, self.dropouts)), "a module in it is in training mode"
        )
        dispatcher: Any = (patch := patch_of(attention)) and getattr(patch.plan.fusion, "dispatcher", None)
        require(dispatcher, "its attention is no longer fused")
        name = pattern.implementation if pattern else attention.config._attn_implementation
        require(pattern or name == "sdpa", "it has no mask, and its attention is not sdpa")
        dispatcher.require_implementation(name)
