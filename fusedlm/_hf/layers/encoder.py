"""A BERT-family layer. Plain inference has a kernel call of its own, which takes int8. Any other call runs two halves.

h = norm(x + output(attention(query(x), key(x), value(x))))
y = norm(h + down(activation(up(h))))
"""

import contextlib
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm import _C
from fusedlm._blocks.cores.attention import Attention
from fusedlm._blocks.cores.mlp import Mlp
from fusedlm._blocks.spec import FLOAT, HalfSpec
from fusedlm._blocks.trace import read_core
from fusedlm._compat.torch import is_any_autocast_enabled
from fusedlm._fallback import Unsupported, refuse, require
from fusedlm._hf.layers import classifiers, recognition
from fusedlm._hf.layers.decoder import FusedLayer, require_pattern
from fusedlm._hf.layers.operands import operands_of, read_unchecked
from fusedlm._hf.layers.recorder import Recorder, Subject
from fusedlm._hf.layers.spec import MASK, LayerSpec, child
from fusedlm._hf.layers.two_way import TwoWayLayer, real_tokens
from fusedlm._hf.leaves.attention import holds_one_block, require_attention_dtype
from fusedlm._hf.masks.patterns import Pattern, TwoWayPattern
from fusedlm._hf.patch import Plan, has_foreign_forward, patch_of
from fusedlm._hf.recognise.probe import probe_once
from fusedlm._hf.switches import Switches
from fusedlm._hf.vision import language_model_of
from fusedlm._ops.activation import GELU_ERF, GELU_TANH, SILU
from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.torch_library import TORCH, obstacle

OPERATION = "encoder_layer"

_MOST_KEPT = 15 / 16  # of the tokens; beyond this, packing them costs more than it saves
_OPERANDS = "query", "key", "value", "output", "up", "down", "attention_norm", "mlp_norm"

# ---- Recognition ----


def _read(subject: Subject, training: bool, dtype: torch.dtype) -> LayerSpec:
    recorder = Recorder(subject, {}, training, dtype)
    trace, x, halves = recorder.trace, recorder.x, list[HalfSpec]()
    for kind in (Attention, Mlp):
        core, branch = read_core(trace, x, [kind]) or (None, x)
        dropout, branch = trace.reader("dropout", branch)
        norm, x = trace.reader("norm", x + branch)
        form, members = subject.parts[norm.path].norm if norm else (None, ())
        require(core and form and form.centered and not form.offset and None not in members, "")
        halves.append(HalfSpec(None, core, dropout=dropout or 0.0, sum_norm=norm))
    attention, mlp = (half.core for half in halves)
    fields = "inputs", "output", "heads", "kv_heads", "dim", "scale", "dropout", "module"
    plain = Attention(**{name: getattr(attention, name) for name in fields})
    is_plain = attention._replace(cache_slot=None) == plain and len(plain.inputs) == 3 and plain.heads == plain.kv_heads
    require(is_plain and recorder.windows == {None} and not (mlp.gated or mlp.dropout), "")
    require(mlp.function in (SILU, GELU_TANH, GELU_ERF) and not trace.calls and trace.same(recorder.result, x), "")
    return LayerSpec((halves[0]._replace(core=plain), halves[1]), recorder.arguments, in_tuple=False)


@probe_once
def _identify(candidate: recognition.Candidate) -> LayerSpec | None:
    """Only a trace in float64 can tell the two GELUs apart."""
    with contextlib.suppress(Unsupported):
        spec = _read(candidate.subject, True, torch.float64)
        with torch.no_grad():
            first, second = _read(candidate.subject, False, torch.float64).halves
            _read(candidate.subject, False, torch.bfloat16)
        first = first._replace(core=first.core._replace(dropout=spec.halves[0].core.dropout))
        return spec if (first, second) == spec.halves else None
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
    if spec is None or not (switches.swiglu if spec.halves[1].core.function == SILU else switches.geglu):
        return None
    # Quantisers come and go with add_qdq, which the Linears show at each call.
    lasting = tuple(part for part in parts if not getattr(part.kind, "_comes_and_goes", False))
    spec = replace(spec, parts=lasting, fp8=switches.fp8, evidence=recognition.evidence_of(layer, plans, lasting))
    return Plan.fuse(OPERATION, switches.fuse_layers, FusedEncoderLayer(spec=spec, skips_padding=switches.skip_padding))


def plan_encoders(plans: Mapping[nn.Module, Plan], switches: Switches) -> None:
    """Lets whole layers that attend both ways skip padding, and has each classifier tell its layers when to."""
    for plan in plans.values():
        spec = plan.fusion.spec if type(plan.fusion) is FusedLayer else None
        core = spec and not (spec.opaque or spec.experts or spec.in_tuple) and spec.attention
        if core and not (core.causal or core.query_scale or core.cache_slot is not None):
            plan.fusion = TwoWayLayer(spec=spec, skips_padding=switches.skip_padding)
    layers = {layer for layer, plan in plans.items() if isinstance(plan.fusion, TwoWayLayer) and switches.skip_padding}
    for model, plan in plans.items():
        if not isinstance(model, PreTrainedModel) or layers.isdisjoint(model.modules()):
            continue
        if not (plan.fusion or has_foreign_forward(model)) and classifiers.is_classifier(model, layers):
            plan.fusion = classifiers.ClassifierForward(model, layers)
        elif (
            model.base_model is not model
            and model.main_input_name == "input_ids"
            and language_model_of(model.base_model) is model.base_model
        ):
            plan.findings.setdefault(classifiers.PADDING, classifiers.SHOWS_PADDING)


# ---- Skipping padding in inference ----


class Packing(NamedTuple):
    """As fl_encoder_layer takes it."""

    slots: Tensor
    cu_seqlens: Tensor
    tokens: int


_packings: weakref.WeakKeyDictionary[Pattern, Packing | None] = weakref.WeakKeyDictionary()


def _pack(real: NDArray[np.bool_], device: torch.device) -> Packing | None:
    """On the host, where these few numbers cost less than launching the kernels that would count them."""
    tokens = int(np.count_nonzero(real))
    if tokens > _MOST_KEPT * real.size:
        return None
    counts = real.cumsum(dtype=np.int32).reshape(real.shape)
    both = np.concatenate(((counts * real - 1).ravel(), [0], counts[:, -1]), dtype=np.int32)
    slots, cu_seqlens = torch.from_numpy(both).to(device).split((real.size, len(real) + 1))
    return Packing(slots.view(real.shape), cu_seqlens, tokens)


def packing_of(pattern: Pattern, counter: TwoWayLayer) -> Packing | None:
    """None unless it pays, and keeps each row's first token. Waits for the device, once for all layers."""
    with contextlib.suppress(KeyError):
        return _packings[pattern]
    real = real_tokens(pattern, counter) if pattern.key_range is None else None
    return _packings.setdefault(pattern, None if real is None else _pack(real, pattern.request["device"]))


# ---- Calls ----


class FusedEncoderLayer(TwoWayLayer):
    operation = OPERATION

    def bind(self, spec: LayerSpec, skips_padding: bool) -> None:  # type: ignore[override]
        super().bind(spec, skips_padding)
        (attention, mlp), norms = (half.core for half in spec.halves), (half.sum_norm for half in spec.halves)
        refs = *attention.inputs, attention.output, *mlp.inputs, mlp.output, *norms
        self.name, self.paths = OPERATION, dict(zip(_OPERANDS, (ref.path for ref in refs), strict=True))
        self.options = {"heads": attention.heads, "scale": attention.scale, "function": mlp.function}
        self.dropouts = [part.path for part in spec.parts if part.kind is nn.Dropout]

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.spec.arguments
        given = dict(zip(arguments.positional, args, strict=False), **kwargs)
        if given.get(arguments.cache or "") is not None:
            self.count_without_fp8()
            raise Unsupported(f"it was given `{arguments.cache}`")
        if not (layer.training or torch.compiler.is_compiling()):
            tensors = (*given.values(), *layer.parameters()) if torch.is_grad_enabled() else ()
            if not any(getattr(x, "requires_grad", False) for x in tensors):
                with contextlib.suppress(Unsupported):  # the halves serve more calls, or say why not
                    return self._infer(layer, given.get(arguments.positional[0]), given)
        return super().__call__(layer, *args, **kwargs)

    def _infer(self, layer: Any, x: Any, given: dict[str, Any]) -> Tensor:
        pattern = self._pattern_of(given, x)
        is_hidden = pattern and self.skips_padding and self.is_padding_hidden(layer, pattern)
        if not is_hidden:  # otherwise the pass has just asked
            self.require_readable(layer)
        if packing := packing_of(pattern, self) if is_hidden else None:
            masks = packing._asdict()
        else:
            masks = {"key_mask": pattern.key_mask, "key_range": pattern.key_range} if pattern else {}
        named, y = self._operands_of(layer), TORCH.empty_like(x)
        self._require_stock_attention(child(layer, self.spec.halves[0].core.module), pattern)
        TORCH.launch(_C.encoder_layer, x=x, **named, **self.options, **masks, y=y)
        tokens = x.size(0) * x.size(1)
        self.count_tokens(OPERATION, tokens, tokens - masks.get("tokens", tokens))
        self.count_without_fp8("an encoder's inference has no FP8 kernels")
        return self.counted(OPERATION, pattern.checked(y, x, self) if pattern else y)

    def _pattern_of(self, given: dict[str, Any], x: Any) -> Any:
        self.spec.arguments.require_plain(given)
        require(isinstance(x, Tensor) and x.dim() == 3, "its input is not [batch, seq, width]")
        require(can_call_directly((x,)) and not is_any_autocast_enabled(), "it is being traced, or runs under autocast")
        require(not holds_one_block(given.get(MASK)), "the sequence is shared among ranks")
        require_attention_dtype(x)
        refuse(obstacle(x))
        pattern = require_pattern(given.get(MASK), x)
        require(
            pattern is None or (isinstance(pattern, TwoWayPattern) and not pattern.window),
            "its mask is causal, or has a window",
        )
        return pattern

    def _operands_of(self, layer: nn.Module) -> dict[str, Any]:
        """Of a layer that has just been found readable. They are read again once it has changed."""
        if kept := self.accepted[layer].operands:
            # int8's steps are values, which may change in a layer that is otherwise as it was.
            quantised = (name for name in _OPERANDS[:6] if kept[name].weight.format != FLOAT)
            return kept | {name: read_unchecked(child(layer, self.paths[name])) for name in quantised}
        operands = operands_of(layer, self.spec.parts, checks=False)
        drops = operands[self.spec.halves[0].core.module].training or any(map(operands.get, self.dropouts))
        require(not drops, "a module in it is in training mode")
        named = {name: operands[path] for name, path in self.paths.items()}
        linears = [named[name] for name in _OPERANDS[:6]]
        require(not any(linear.lora for linear in linears), "it has adapters")
        refuse(obstacle(*(each for linear in linears for each in (linear.weight.data, linear.bias))))
        kept.update(named)
        return named

    def _require_stock_attention(self, attention: Any, pattern: Any) -> None:
        dispatcher: Any = (patch := patch_of(attention)) and getattr(patch.plan.fusion, "dispatcher", None)
        require(dispatcher, "its attention is no longer fused")
        name = pattern.implementation if pattern else attention.config._attn_implementation
        require(pattern or name == "sdpa", "it has no mask, and its attention is not sdpa")
        dispatcher.require_implementation(name)
