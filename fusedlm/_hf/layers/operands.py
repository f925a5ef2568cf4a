"""Reads a recognised layer's weights as the kernels take them, if that is the same as calling its modules.

Hooks, adapters and shards come and go, so this runs whenever a layer may have changed.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fusedlm._blocks import packed  # noqa: F401  # for its readers
from fusedlm._blocks.spec import LAYER_NORM, RMS_NORM, Linear, Lora, Norm, Path, Rate, Ref
from fusedlm._blocks.weights import Read, float_linear, reader_of, reads
from fusedlm._fallback import refuse, require
from fusedlm._hf.hooks import ALL_HOOKED, GLOBAL_HOOKS, is_watched
from fusedlm._hf.layers.spec import Part
from fusedlm._hf.patch import RECORD, is_fp8_leaf
from fusedlm._hf.recognise.evidence import changed_setting, is_plain

# A Linear for a projection, a Norm for a norm, the rate in force for a dropout, and any other module itself.
Operands = dict[Path, Any]

_HOOKED = "a module in it has hooks"
_REPLACED = "a module in it has been replaced"
_REWRITTEN = "other code has changed the class of a projection or a dropout, or a function that it calls"


@reads(Conv1D.__module__, "Conv1D")
def _read_conv1d(module: Conv1D, read: Read) -> Linear:
    return float_linear(module, (module.nx, module.nf), transposed=True)


@reads("peft.tuners.lora.layer", "Linear")
@reads("peft.tuners.lora.bnb", "Linear4bit")
def _read_lora(module: Any, read: Read) -> Linear:
    children = module._modules
    base = read(children["base_layer"])
    require(not (module.disable_adapters and module.merged), "an adapter is disabled, but still merged")
    names = [name for name in module.active_adapters if name in children["lora_A"]._modules]
    if module.merged or not names:
        return base
    require(len(names) == 1, "several adapters are active")
    name = names[0]
    a, b, dropout = [children[part]._modules[name] for part in ("lora_A", "lora_B", "lora_dropout")]
    scale = module.scaling[name]
    is_variant = isinstance(scale, Tensor) or name in getattr(module, "lora_variant", ()) or module.use_dora.get(name)
    is_linear = type(a) is nn.Linear and type(b) is nn.Linear and a.bias is None and b.bias is None
    require(is_linear and not is_variant and not base.lora, "an adapter is not plain LoRA")
    require(type(dropout) in (nn.Dropout, nn.Identity), _HOOKED)
    if module.disable_adapters:  # only now: as a trainer's reference it must round as the policy does, fused or not
        return base
    return Linear(base.weight, base.bias, Lora(read(a).weight.data, read(b).weight.data, scale, read(dropout)))


def read_unchecked(module: Any, read: Read | None = None) -> Any:
    """A projection as a Linear, or a dropout as its rate."""
    if type(module) is nn.Dropout or type(module) is nn.Identity:
        return module.p if module.training and type(module) is nn.Dropout else 0.0
    return reader_of(module)(module, read or read_unchecked)


def read_checked(module: Any) -> Any:
    """The same, if no other code would notice."""
    require(not is_watched(module), _HOOKED)
    operand = read_unchecked(module, read_checked)
    require(RECORD not in module.__dict__ or is_fp8_leaf(module), "it is quantised")
    require(is_plain(type(module)), _REWRITTEN)
    return operand


def norm_operand(form: Any, members: Any, module: nn.Module) -> Norm:
    weight, bias, eps = members.of(module)
    return Norm(LAYER_NORM if form.centered else RMS_NORM, weight, bias, eps, form.offset, form.cast_before_weight)


def operands_of(layer: nn.Module, parts: Sequence[Part], unread: str = "", checks: bool = True) -> Operands:
    """`unread` names a setting that this call ignores. A layer that is as it was when accepted needs no `checks`."""
    require(not any(GLOBAL_HOOKS), ALL_HOOKED)
    operands: Operands = {}
    for path, kind, settings, features, norm, _ in parts:
        module: Any = operands[path[:-1]]._modules.get(path[-1]) if path else layer
        require(module is not None and (features or not path or type(module) is kind), _REPLACED)
        if features or kind is nn.Dropout:
            operands[path] = read_checked(module) if checks else read_unchecked(module)
            require(not features or type(operands[path]) is Linear, _REPLACED)
            continue
        require(not (checks and path and is_watched(module)), _HOOKED)
        if checks:
            refuse(changed_setting(module, settings, unread))
        operands[path] = norm_operand(norm[0], norm[1], module) if norm else module
    return operands


def resolve(operands: Operands, value: Any) -> Any:
    """What a Ref or a Rate stands for. Anything else stands for itself."""
    if isinstance(value, Rate):
        return resolve(operands, value.p) if operands[value.path].training else 0.0
    if isinstance(value, Ref):
        return operands[value.path] if value.name is None else getattr(operands[value.path], value.name)
    return value
