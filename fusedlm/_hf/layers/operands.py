"""Reads a recognised layer's weights as the kernels take them, if that is the same as calling its modules.

Hooks, adapters and shards come and go, so this runs whenever a layer may have changed.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from fusedlm._blocks import packed  # noqa: F401  # for its readers
from fusedlm._blocks.halves import Frozen
from fusedlm._blocks.spec import LAYER_NORM, RMS_NORM, Linear, Norm, Path, Rate, Ref, ScaledNorm
from fusedlm._blocks.weights import HOOKED, REWRITTEN, Read, adapter_of, float_linear, idle_rank_of, reader_of, reads
from fusedlm._compat.peft import innermost
from fusedlm._fallback import refuse, require
from fusedlm._hf.experts.stacks import read_mixture, read_router
from fusedlm._hf.hooks import ALL_HOOKED, GLOBAL_HOOKS, is_watched
from fusedlm._hf.layers.spec import Part
from fusedlm._hf.patch import RECORD, is_fp8_leaf
from fusedlm._hf.recognise.evidence import changed_setting, is_plain

# A Linear for a projection, a Norm, a Mixture for experts, the rate in force for a dropout, or any other module itself.
Operands = dict[Path, Any]

_REPLACED = "a module in it has been replaced"


@reads(Conv1D.__module__, "Conv1D")
def _read_conv1d(module: Conv1D, read: Read) -> Linear:
    return float_linear(module, (module.nx, module.nf), transposed=True)


@reads("peft.tuners.lora.layer", "Linear")
@reads("peft.tuners.lora.bnb", "Linear4bit")
def _read_lora(module: Any, read: Read) -> Linear:
    base, lora = read(module._modules["base_layer"]), adapter_of(module, read)
    require(not (lora and base.lora), "an adapter is not plain LoRA")
    return Linear(base.weight, base.bias, lora) if lora else base._replace(idle_rank=idle_rank_of(module))


def read_unchecked(module: Any, read: Read | None = None) -> Any:
    """A projection as a Linear, or a dropout as its rate."""
    if type(module) is nn.Dropout or type(module) is nn.Identity:
        return module.p if module.training and type(module) is nn.Dropout else 0.0
    return reader_of(module)(module, read or read_unchecked)


def read_checked(module: Any) -> Any:
    """The same, if no other code would notice."""
    require(not is_watched(module), HOOKED)
    operand = read_unchecked(module, read_checked)
    require(RECORD not in module.__dict__ or is_fp8_leaf(module), "it is quantised")
    require(is_plain(type(module)), REWRITTEN)
    return operand


def norm_operand(form: Any, members: Any, module: nn.Module) -> Norm:
    weight, bias, eps = members.of(module)
    return Norm(LAYER_NORM if form.centered else RMS_NORM, weight, bias, eps, form.offset, form.cast_before_weight)


def operands_of(layer: nn.Module, parts: Sequence[Part], unread: str = "", checks: bool = True) -> Operands:
    """`unread` names a setting that this call ignores. A layer that is as it was when accepted needs no `checks`."""
    require(not any(GLOBAL_HOOKS), ALL_HOOKED)
    operands: Operands = {}
    read = read_checked if checks else read_unchecked
    for path, kind, settings, features, norm, _, gate, routes in parts:
        module: Any = operands[path[:-1]]._modules.get(path[-1]) if path else layer
        projects = features is not None
        outer, module = module, innermost(module) if routes else module
        require(module is not None and (projects or gate or not path or type(module) is kind), _REPLACED)
        if routes:
            operands[(*path, "weight")] = read_router(outer, read)
        if gate:  # whose leaf each call asks whether it has changed
            operands[path] = read_mixture(module, gate, read)
            continue
        if projects or kind is nn.Dropout:
            operands[path] = read(module)
            require(not projects or type(operands[path]) is Linear, _REPLACED)
            continue
        require(not (checks and path and is_watched(module)), HOOKED)
        if checks:
            refuse(changed_setting(module, settings, unread))
        operands[path] = norm_operand(norm[0], norm[1], module) if norm else module
    return operands


def resolve(operands: Operands, value: Any) -> Any:
    """What a Ref, a Rate or a ScaledNorm stands for. Anything else stands for itself."""
    if isinstance(value, Rate):
        return resolve(operands, value.p) if operands[value.path].training else 0.0
    if isinstance(value, ScaledNorm):
        return operands[value.norm.path]._replace(
            weight=resolve(operands, value.weight), offset=0.0, cast_before_weight=True
        )
    if isinstance(value, Ref):
        found = operands[value.path] if value.name is None else getattr(operands[value.path], value.name)
        return Frozen(found) if value.is_frozen else found
    return value
