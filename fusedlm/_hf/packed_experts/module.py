"""What a module of experts becomes when fusedlm loads its stacks packed: a subclass, which computes patched or not.

The codes take the stack's name, by which PEFT finds them, and the scales add an ending to it. All are frozen
parameters, since DDP would send buffers at every step.
"""

import copyreg
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._blocks.packed import has_packed_stacks
from fusedlm._blocks.packed_stacks import Layout, packed_weight, stack_names
from fusedlm._hf.leaves.fp8 import moving_only
from fusedlm._hf.packed_experts import plain
from fusedlm._hf.packed_experts.adapters import watch_peft
from fusedlm._hf.packed_experts.expansion import expander

_SETTINGS = "quant_type", "block_size"  # the attributes that a format may need


def packed_tensors(module: Any) -> dict[str, nn.Parameter]:
    stacks, own = stack_names(module), module.named_parameters(recurse=False)
    return {name: tensor for name, tensor in own if name.startswith(stacks) and not name.endswith("_bias")}


def apply_sparing_codes(module: Any, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """`Module._apply`, which moves codes and scales but does not cast them."""
    kind = getattr(module, "float_class", type(module))
    return kind._apply(module, moving_only(packed_tensors(module).values(), fn), *args, **kwargs)


class PackedExperts(nn.Module):
    float_class: type[nn.Module]
    _apply = apply_sparing_codes

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return plain.forward(self, hidden_states, top_k_index, top_k_weights)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in stack_names(self):
            if (given := state_dict.get(prefix + name)) is not None and given.dtype != getattr(self, name).dtype:
                raise ValueError(f"{prefix}{name} is packed, so it cannot load {given.dtype}: call model.dequantize()")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _Made(type):
    """Of the subclasses, which pickle could not find by their names."""


@functools.cache
def _subclass(kind: Any) -> Any:
    watch_peft()
    return _Made(f"Packed{kind.__name__}", (PackedExperts, kind), {"float_class": kind})


copyreg.pickle(_Made, lambda made: (_subclass, (vars(made)["float_class"],)))


def float_shape(module: Any, name: str) -> tuple[int, int, int]:
    """Experts, outputs and inputs."""
    experts, *sides = getattr(module, name).shape
    return experts, *(sides[::-1] if module.is_transposed else sides)


def float_experts(model: nn.Module) -> dict[str, Any]:
    """By path, the modules that keep transformers' interface for experts."""
    found = {path: module for path, module in model.named_modules() if hasattr(module, "is_concatenated")}
    return {
        path: module
        for path, module in found.items()
        if packed_tensors(module).keys() == set(stack_names(module)) and module.down_proj.dim() == 3
    }


def placeholders(name: str, layout: Layout) -> dict[str, Tensor]:
    return {name + ending: torch.empty(shape, dtype=dtype, device="meta") for ending, (shape, dtype) in layout.items()}


def pack(module: Any, tensors: Mapping[str, Tensor], **settings: Any) -> None:
    """In place, before the weights are loaded."""
    module.__class__ = _subclass(module.__class__)
    vars(module).update(settings)
    for name, tensor in tensors.items():
        setattr(module, name, nn.Parameter(tensor, requires_grad=False))
        getattr(module, name)._is_hf_initialized = True  # or one that is offloaded would be drawn at random


def freeze(model: nn.Module) -> None:
    """The loader lets all floats train."""
    for module in filter(has_packed_stacks, model.modules()):
        for tensor in packed_tensors(module).values():
            tensor.requires_grad_(False)


def unpack(model: nn.Module, dtype: torch.dtype) -> bool:
    """In place, back to the classes that they had, with float stacks. Says whether there were any."""
    modules: list[Any] = [*filter(has_packed_stacks, model.modules())]
    if any(module.down_proj.is_meta for module in modules):
        raise ValueError("packed experts that have been offloaded cannot be expanded")
    for module in modules:
        with torch.inference_mode(False), torch.no_grad():
            stacks = {name: _floats(module, name, dtype) for name in stack_names(module)}
        for name in packed_tensors(module).keys() - stacks.keys() | vars(module).keys() & _SETTINGS:
            delattr(module, name)
        module.__class__ = module.float_class
        for name, stack in stacks.items():  # a model that has adapters is frozen
            setattr(module, name, nn.Parameter(stack, next(model.parameters()).requires_grad))
        if getattr(vars(module).get("_old_forward"), "__func__", None) is PackedExperts.forward:  # accelerate's
            module._old_forward = type(module).forward.__get__(module)
    return bool(modules)


def _floats(module: Any, name: str, dtype: torch.dtype) -> Tensor:
    weight: Any = packed_weight(module, name)
    expert, (count, outputs), inputs = expander(weight, dtype), weight.data.shape[:2], weight.packing.inputs
    stack = weight.data.new_empty(
        count, *((inputs, outputs) if module.is_transposed else (outputs, inputs)), dtype=dtype
    )
    for i, matrix in enumerate(stack.mT if module.is_transposed else stack):
        matrix.copy_(expert(i))
    return stack
