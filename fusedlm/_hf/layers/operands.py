"""Reads a recognised layer's weights as the kernels take them, if that is the same as calling its modules.

Hooks, adapters and shards come and go, so this runs whenever a layer may have changed. `scripts` relies on its reading
nothing but the modules' attributes, and the dicts and lists among them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fusedlm._hf.hooks import ALL_HOOKED, GLOBAL_HOOKS, is_watched
from fusedlm._hf.layers.layouts import Half, Layout
from fusedlm._hf.layers.transcript import Part
from fusedlm._hf.leaves.norms import Form, Members
from fusedlm._hf.patch import RECORD
from fusedlm._hf.recognise.evidence import Path, changed_setting, is_plain
from fusedlm._ops.autograd import PLAIN_TYPES
from fusedlm._ops.layer import Linear, Lora, Norm
from fusedlm._ops.torch_library import obstacle

if TYPE_CHECKING:
    from fusedlm._hf.layers.encoder import EncoderLayout

# A Linear for a projection, a Norm for a norm, the rate in force for a dropout, and any other module itself.
Operands = dict[Path, Any]

_HOOKED = "a module in it has hooks"
_REWRITTEN = "other code has changed the class of a projection or a dropout, or a function that it calls"
_LORA = "peft.tuners.lora.layer", "Linear"
_ABSENT = object()


class Int8Operands(NamedTuple):
    """As fl_inference_linear."""

    weight: Tensor
    bias: Tensor | None
    weight_step: Tensor
    input_step: float


class QuantizedProjection(nn.Module):
    """What convert_to_int8 makes of a Linear. Only an encoder's layer can have one."""

    def operands(self) -> Int8Operands:
        raise NotImplementedError


def _weights_obstacle(weight: Tensor | None, bias: Tensor | None) -> str | None:
    plain = type(weight) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
    return None if plain else obstacle(weight, bias)


def _read_linear(module: nn.Module, features: tuple[int, int], transposed: bool) -> Linear | str:
    kind = type(module)
    if kind is not (Conv1D if transposed else nn.Linear):
        if isinstance(module, QuantizedProjection):
            return module.operands()  # type: ignore[return-value]
        return f"a projection is a {kind.__module__}.{kind.__name__}"
    if not is_plain(kind):
        return _REWRITTEN
    state, parameters = module.__dict__, module._parameters
    if RECORD in state:
        return "it is quantised"
    # FSDP1 and nn.DataParallel give a module its weights as plain attributes.
    weight, bias = state.get("weight", parameters.get("weight")), state.get("bias", parameters.get("bias", _ABSENT))
    if weight is None or bias is _ABSENT or weight.shape != (features[::-1] if transposed else features):
        return "a weight is sharded, or has been resized"
    return _weights_obstacle(weight, bias) or Linear(weight, bias)


def _read_lora(module: Any, features: tuple[int, int], transposed: bool) -> Linear | str:
    """PEFT's wrapper round a projection."""
    children = module._modules
    if not is_plain(type(module)):
        return _REWRITTEN
    if is_watched(children["base_layer"]):
        return _HOOKED
    base = _read_linear(children["base_layer"], features, transposed)
    if module.disable_adapters and module.merged:
        return "an adapter is disabled, but still merged"
    if isinstance(base, str) or module.disable_adapters or module.merged:
        return base
    names = [name for name in module.active_adapters if name in children["lora_A"]._modules]
    if not names:
        return base
    name = names[0]
    if len(names) > 1:
        return "several adapters are active"
    a, b, dropout = (children[part]._modules[name] for part in ("lora_A", "lora_B", "lora_dropout"))
    is_variant = (
        isinstance(module.scaling[name], Tensor)
        or name in getattr(module, "lora_variant", ())
        or module.use_dora.get(name)
    )
    if is_variant or type(a) is not nn.Linear or type(b) is not nn.Linear or a.bias is not None or b.bias is not None:
        return "an adapter is not plain LoRA"
    if is_watched(a) or is_watched(b) or is_watched(dropout) or type(dropout) not in (nn.Dropout, nn.Identity):
        return _HOOKED
    if not (is_plain(nn.Linear) and is_plain(type(dropout))):
        return _REWRITTEN
    rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    lora = Lora(a.weight, b.weight, module.scaling[name], rate)
    return _weights_obstacle(lora.a, lora.b) or Linear(base.weight, base.bias, lora)


def _read(module: Any, part: Part, transposed: bool, unread: str) -> Any:
    """The module's operand, or a string that says why it has none."""
    _, kind, settings, features, norm = part
    if features:
        is_lora = (type(module).__module__, type(module).__name__) == _LORA  # a subclass may do anything
        return (_read_lora if is_lora else _read_linear)(module, features, transposed)
    if type(module) is not kind:
        return "a module in it has been replaced"
    if kind is nn.Dropout:
        return (module.p if module.training else 0.0) if is_plain(kind) else _REWRITTEN
    if reason := changed_setting(module, settings, unread):
        return reason
    if norm is None:
        return module
    operand = norm_operand(norm.form, norm.members, module)
    return _weights_obstacle(operand.weight, operand.bias) or operand


def norm_operand(form: Form, members: Members, module: nn.Module) -> Norm:
    return Norm(*members.of(module), form.offset, form.centered, form.cast_before_weight)


def operands_of(layer: nn.Module, layout: Layout | EncoderLayout, unread: str = "") -> Operands | str:
    """By path, or else why the layer's modules must be called. `unread` names a setting that this call ignores."""
    if any(GLOBAL_HOOKS):
        return ALL_HOOKED
    if reason := changed_setting(layer, layout.parts[0].settings, unread):
        return reason
    operands: Operands = {(): layer}
    for part in layout.parts[1:]:
        path = part.path
        module = operands[path[:-1]]._modules.get(path[-1])
        if module is None:
            return "a module in it has been replaced"
        if is_watched(module):
            return _HOOKED
        operand = operands[path] = _read(module, part, layout.transposed, unread)
        if type(operand) is str:
            return operand
    return operands


def unchecked_operands(layer: nn.Module, layout: EncoderLayout) -> Operands:
    """As `operands_of`, for a layer that is just as it was when that accepted it."""
    operands: Operands = {(): layer}
    for part in layout.parts[1:]:
        module = operands[part.path] = operands[part.path[:-1]]._modules[part.path[-1]]
        if isinstance(module, QuantizedProjection):
            operands[part.path] = module.operands()
        elif part.features and type(module) is nn.Linear:
            operands[part.path] = Linear(module.weight, module.bias)
        elif part.norm:
            operands[part.path] = norm_operand(part.norm.form, part.norm.members, module)
        elif part.features or part.kind is nn.Dropout:
            operands[part.path] = _read(module, part, layout.transposed, "")
    return operands


def half_operands(half: Half, operands: Operands) -> tuple[Any, ...]:
    """The half's norm, inputs, output, post-norm and rate of dropout."""
    norm, inputs, output, post_norm, dropout = half
    return (
        operands[norm.path],
        [operands[path] for path in inputs],
        operands[output],
        operands[post_norm.path] if post_norm else None,
        operands[dropout] if dropout else 0.0,
    )
