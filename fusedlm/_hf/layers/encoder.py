"""A BERT-family layer in inference, as one kernel call. Any other call runs the layer's own forward, on fused leaves.

h = norm(x + output(attention(query(x), key(x), value(x))))
y = norm(h + down(activation(up(h))))
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm import _C
from fusedlm._hf.layers import layouts
from fusedlm._hf.layers.classifiers import (
    ClassifierForward,
    LayerFusion,
    is_classifier,
    is_classifying,
    is_padding_hidden,
)
from fusedlm._hf.layers.decoder import mask_obstacle
from fusedlm._hf.layers.operands import Int8Operands, Operands, operands_of, unchecked_operands
from fusedlm._hf.layers.snapshots import Description, describe
from fusedlm._hf.layers.transcript import MASK, Arguments, Call, MismatchError, Part, Path, Subject, Transcript
from fusedlm._hf.leaves.activations import KERNEL_CODES, switch_of
from fusedlm._hf.leaves.attention import FusedAttention, holds_one_block
from fusedlm._hf.masks.patterns import Pattern, TwoWayPattern
from fusedlm._hf.patch import REFUSALS, Plan, has_foreign_forward, patch_of
from fusedlm._hf.recognise.code import Code
from fusedlm._hf.recognise.evidence import Evidence
from fusedlm._hf.recognise.probe import probe
from fusedlm._hf.switches import Switches
from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.torch_library import TORCH, obstacle

OPERATION = "encoder_layer"

_MOST_KEPT = 15 / 16  # of the tokens; beyond this, packing them costs more than it saves


class EncoderLayout(NamedTuple):
    projections: tuple[Path, ...]  # query, key, value, output, up and down
    norms: tuple[Path, ...]
    attention: Path
    heads: int
    scale: float
    approximate: str | None  # the activation, as a key of ACTIVATIONS
    arguments: Arguments
    parts: tuple[Part, ...] = ()
    transposed: bool = False  # as operands_of asks
    evidence: Evidence | None = None


# ---- Recognition ----


def _read_sum(transcript: Transcript, x: Tensor, output: Call) -> Call:
    """The norm of the residual plus a branch's output."""
    branch = transcript.reader("dropout", output.results[0]) or output
    norm = transcript.reader("norm", x + branch.results[0])
    if norm is None or not norm.subject.form.centered or norm.subject.form.offset or None in norm.subject.members:
        raise MismatchError("a sum is not followed by a LayerNorm with a weight and a bias")
    return norm


def _read(transcript: Transcript) -> EncoderLayout | None:
    def readers(x: Tensor) -> list[Call]:
        return list(iter(lambda: transcript.reader("projection", x), None))

    qkv, (core, _), output = layouts.read_attention(transcript, readers(transcript.x))
    first = _read_sum(transcript, transcript.x, output)
    (up,), (gated, approximate), down = layouts.read_mlp(transcript, readers(first.results[0]))
    second = _read_sum(transcript, first.results[0], down)
    extras = core.causal, core.rope, core.q_norm, core.k_norm, core.softcap, core.window, gated, transcript.calls
    if any(extras) or len(qkv) != 3 or not transcript.same(transcript.result, second.results[0]):
        return None
    projections, norms = (
        tuple(call.subject for call in (*qkv, output, up, down)),
        (first.subject.path, second.subject.path),
    )
    return EncoderLayout(projections, norms, core.path, core.heads, core.scale, approximate, transcript.arguments)


@probe
def _identify(subject: Subject) -> EncoderLayout | None:
    """Only the transcript in training is precise enough to tell the two GELUs apart."""
    trained, evaluated = (_read(Transcript(subject, training)) for training in (True, False))
    return trained if trained and evaluated and evaluated._replace(approximate=trained.approximate) == trained else None


def _is_quantizer(part: Part) -> bool:
    """These come and go with add_qdq, which the Linears show at each call."""
    return part.kind.__module__ == "fusedlm.quantization._quantizer"


def plan_encoder_layer(layer: nn.Module, plans: Mapping[nn.Module, Plan], switches: Switches) -> Plan | None:
    """`plans` has the verdicts on the leaves. Attention is a child, or a grandchild as in BERT."""
    children = {(name,): inner for name, inner in layer.named_children()}
    near = children | {(*path, name): part for path, inner in children.items() for name, part in inner.named_children()}
    found = [(path, plans[part].fusion) for path, part in near.items() if "attention" in plans[part].findings]
    if len(found) != 1 or len(children) < 3 or not isinstance(fusion := found[0][1], FusedAttention):
        return None
    try:
        parts = {part.path: part for part in layouts.parts_of(layer, plans)}
    except MismatchError:
        return None
    if sum(part.features is not None for part in parts.values()) != 6 or fusion.recipe["has_sinks"]:
        return None
    key = tuple(layouts.key_of(layer, parts, False))
    layout = _identify(Subject(key, False, weakref.ref(layer), parts, found[0][0], fusion))
    if layout is None or not getattr(switches, switch_of(layout.approximate)):
        return None
    lasting = tuple(part for part in parts.values() if not _is_quantizer(part))
    layout = layout._replace(parts=lasting, evidence=layouts.evidence_of(layer, lasting, fusion))
    fused = FusedEncoderLayer(layout, switches.skip_padding)
    return Plan.fuse(OPERATION, switches.fuse_layers, fused)


def plan_classifiers(plans: Mapping[nn.Module, Plan]) -> None:
    """Has each model whose padding no one can see tell its layers so."""
    layers = {
        layer
        for layer, plan in plans.items()
        if isinstance(plan.fusion, FusedEncoderLayer) and plan.fusion.skips_padding
    }
    for model, plan in plans.items():
        is_free = isinstance(model, PreTrainedModel) and not plan.fusion and not has_foreign_forward(model)
        if is_free and not layers.isdisjoint(model.modules()) and is_classifier(model, layers):
            plan.fusion = ClassifierForward(model, layers)


# ---- Skipping padding ----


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


# ---- Calls ----


class FusedEncoderLayer(LayerFusion):
    """An encoder layer's forward. Training is not counted as a fallback: it is always left to the leaves."""

    def __init__(self, layout: EncoderLayout, skips_padding: bool) -> None:
        super().__init__()
        self.layout, self.skips_padding = layout, skips_padding
        self.accepted: tuple[Description, Code] | None = None  # the layer when its modules were last read
        self.dropouts = [part.path for part in layout.parts if part.kind is nn.Dropout]

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (layer.training or torch.compiler.is_compiling() or self._wants_gradient(layer, args, kwargs)):
            given = dict(zip(self.layout.arguments.positional, args, strict=False), **kwargs)
            x, mask = given.get(self.layout.arguments.positional[0]), given.get(MASK)
            reason = self._call_obstacle(given, x, mask)
            may_skip = not reason and mask is not None and self.skips_padding and is_classifying()
            packing = packing_of(mask.pattern) if may_skip else None  # type: ignore[union-attr]
            is_hidden = packing is not None and is_padding_hidden(layer)
            operands = reason or (None if is_hidden else self.obstacle(layer)) or unchecked_operands(layer, self.layout)
            if reason := operands if isinstance(operands, str) else self._operand_obstacle(operands, mask):
                self.count_fallback(OPERATION, reason)
            else:
                try:
                    return self._launch(operands, x, mask, packing if is_hidden else None)  # type: ignore[arg-type]
                except REFUSALS as error:
                    self.count_refusal(OPERATION, error)
        return type(layer).forward(layer, *args, **kwargs)

    def witness(self, module: nn.Module) -> None:
        self.evidence = self.layout.evidence

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "accepted": None}

    def obstacle(self, layer: nn.Module) -> str | None:
        seen, accepted = describe(layer, by_form=False), self.accepted
        if seen and accepted and accepted[0].is_of(seen) and accepted[1].holds():
            return None
        if isinstance(found := operands_of(layer, self.layout), str):
            return found
        self.accepted = Description(layer, by_form=False), layouts.unprobed_code(layer, self.layout.parts)
        return None

    @staticmethod
    def _wants_gradient(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return torch.is_grad_enabled() and any(
            getattr(x, "requires_grad", False) for x in (*args, *kwargs.values(), *layer.parameters())
        )

    def _call_obstacle(self, given: dict[str, Any], x: Any, mask: Any) -> str | None:
        arguments = self.layout.arguments
        if reason := arguments.obstacle(given):
            return reason
        if given.get(arguments.cache or "") is not None:
            return f"it was given `{arguments.cache}`"
        if not isinstance(x, Tensor) or x.dim() != 3:
            return "its input is not [batch, seq, width]"
        if not can_call_directly((x,)) or torch._C._is_any_autocast_enabled():
            return "it is being traced, or runs under autocast"
        if holds_one_block(mask):
            return "the sequence is shared among ranks"
        if x.is_cuda and x.dtype == torch.float32:
            return "float32 attention has no CUDA kernel"
        if reason := obstacle(x) or mask_obstacle(mask, x):
            return reason
        return None if mask is None or isinstance(mask.pattern, TwoWayPattern) else "its mask is causal"

    def _operand_obstacle(self, operands: Operands, mask: Any) -> str | None:
        attention = operands[self.layout.attention]
        if attention.training or any(map(operands.get, self.dropouts)):
            return "a module in it is in training mode"
        for path in self.layout.projections:
            if type(linear := operands[path]) is not Int8Operands and linear.lora:
                return "it has adapters"
        patch = patch_of(attention)
        fusion = patch and patch.plan.fusion
        if not isinstance(fusion, FusedAttention) or fusion.dispatcher is None:
            return "its attention is no longer fused"
        name = attention.config._attn_implementation if mask is None else mask.pattern.implementation
        if mask is None and name != "sdpa":
            return "it has no mask, and its attention is not sdpa"
        return fusion.dispatcher.implementation_obstacle(name)

    def _launch(self, operands: Operands, x: Tensor, mask: Any, packing: Packing | None) -> Tensor:
        layout = self.layout
        weights: list[Any] = []
        for path in layout.projections:
            linear = operands[path]
            weights += linear if type(linear) is Int8Operands else (linear.weight, linear.bias, None, 0.0)
        for path in layout.norms:
            weights += operands[path][:3]

        masks: tuple[Any, ...] = None, None, None, None, 0
        if mask is not None:
            masks = (
                (None, None, *packing) if packing else (mask.pattern.key_mask, mask.pattern.key_range, None, None, 0)
            )
        y = TORCH.empty_like(x)
        TORCH.launch(
            _C.encoder_layer, x, *weights, layout.heads, layout.scale, KERNEL_CODES[layout.approximate], *masks, y
        )
        return y
