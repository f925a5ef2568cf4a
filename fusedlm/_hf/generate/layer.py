"""A layer's parameters as the C decoder's arguments. Their order is worked out once for each kind of layer."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlm._hf.generate.stack import require
from fusedlm._hf.layers.operands import half_operands, operands_of
from fusedlm._hf.leaves.activations import KERNEL_CODES
from fusedlm._hf.patch import patch_of
from fusedlm._ops.layer import DTYPE_CODES, Linear, Norm, flatten_half
from fusedlm._ops.torch_library import TORCH

MIXED = "it mixes dtypes or devices"


class Layer(NamedTuple):
    """The arguments that follow x. They are aliases, which keep their memory if a parameter is given other data."""

    core: Any  # of the layout
    attention: list[Any]  # as far as RoPE's tables
    mlp: list[Any]


class _Template(NamedTuple):
    """Arguments without their tensors, so that it can outlive a call."""

    constants: list[Any]
    places: list[tuple[int, int]]  # of each tensor: among the arguments, and among those of the layer

    @classmethod
    def of(cls, arguments: list[Any], tensors: Any) -> _Template:
        known = {id(tensor): place for place, tensor in enumerate(tensors)}
        places = [(i, known[id(each)]) for i, each in enumerate(arguments) if isinstance(each, Tensor)]
        return cls([None if isinstance(each, Tensor) else each for each in arguments], places)

    def fill(self, tensors: Any, device: torch.device) -> list[Any]:
        arguments = self.constants.copy()
        for i, place in self.places:
            require(tensors[place].device == device, MIXED)
            arguments[i] = tensors[place].detach()
        return arguments


def _arguments(layer: nn.Module, layout: Any, like: Tensor) -> tuple[list[Any], list[Any]]:
    operands: Any = operands_of(layer, layout)
    require(not isinstance(operands, str), operands)
    core = layout.core
    require(core.causal, "its attention is not causal")
    rates = [o.lora.dropout if isinstance(o, Linear) and o.lora else o for o in operands.values()]
    rates.append(core.dropout if operands[core.path].training else 0.0)
    require(not any(isinstance(rate, (int, float)) and rate for rate in rates), "dropout is on")
    weights = [tensor for o in operands.values() if isinstance(o, (Linear, Norm)) for tensor in o[:2]]
    require(all(tensor is None or tensor.dtype == like.dtype for tensor in weights), MIXED)

    def flatten(half: Any) -> tuple[Any, ...]:
        norm, inputs, output, post_norm, _ = half_operands(half, operands)
        tensors, dtype, options = flatten_half(TORCH, like, norm, inputs, output, post_norm, layout.transposed, 0.0)
        return *tensors[1:], DTYPE_CODES[dtype], False, *options

    q_norm, k_norm = (operands[n.path] if n else Norm(None, None, 0.0) for n in (core.q_norm, core.k_norm))
    return (
        [*flatten(layout.attention), q_norm.weight, k_norm.weight, q_norm.eps, q_norm.offset],
        [*flatten(layout.mlp), KERNEL_CODES[layout.approximate], layout.gated],
    )


def read_layer(layer: Any, like: Tensor) -> Layer:
    """Raises DeclinedError unless it is plain, and has the dtype and device of `like`."""
    fusion: Any = patch_of(layer).plan.fusion  # type: ignore[union-attr]
    require(not (reason := fusion.change(layer)), reason)
    layout, key = fusion.layout, (Layer, like.dtype)
    scripts, tensors = fusion.watch.look(layer)  # a layer that has changed gets other scripts, or none
    templates = None if scripts is None else scripts.get(key)
    if templates is None:
        halves = _arguments(layer, layout, like)
        used = [each for half in halves for each in half if isinstance(each, Tensor)]
        if not set(map(id, used)) <= set(map(id, tensors)):
            scripts, tensors = None, used
        templates = [_Template.of(half, tensors) for half in halves]
        if scripts is not None:
            scripts.add(key, templates)

    implementation = layer._modules[layout.core.path[0]].config._attn_implementation
    reason = fusion.dispatcher.implementation_obstacle(implementation)
    require(not reason, reason)
    return Layer(layout.core, *(template.fill(tensors, like.device) for template in templates))
