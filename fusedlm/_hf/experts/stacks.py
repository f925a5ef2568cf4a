"""Reads experts and routers as the kernels take them, with the LoRA that PEFT's wrappers would merge into them."""

from typing import Any

from fusedlm._blocks.experts import Mixture
from fusedlm._blocks.packed_stacks import read_packed_stack, stack_names
from fusedlm._blocks.spec import Linear, Lora, Weight
from fusedlm._blocks.weights import HOOKED, REWRITTEN, SHARDED, Read, adapter_of, own_tensor
from fusedlm._compat.peft import innermost, is_parameter_wrapper, knows_inputs
from fusedlm._fallback import require
from fusedlm._hf.hooks import is_watched
from fusedlm._hf.recognise.evidence import is_plain
from fusedlm._ops.experts import Gate


def _adapters(wrapper: Any, read: Read) -> dict[str, Lora | None]:
    """By the name of the parameter. Each has a wrapper of its own, round the last."""
    adapters: dict[str, Lora | None] = {}
    while is_parameter_wrapper(wrapper):
        require(not is_watched(wrapper), HOOKED)
        require(is_plain(type(wrapper)), REWRITTEN)
        require(knows_inputs(wrapper), "this release of PEFT takes the experts' inputs for their outputs")
        require(wrapper.parameter_name not in adapters, "several adapters are active")
        adapters[wrapper.parameter_name] = adapter_of(wrapper, read)
        wrapper = wrapper._modules["base_layer"]
    return adapters


def _stack(module: Any, name: str, lora: Lora | None) -> Linear:
    weight = read_packed_stack(module, name) or Weight(getattr(module, name), transposed=module.is_transposed)
    require(weight.data.dim() >= 3 and len(weight.data) == module.num_experts, SHARDED)
    return Linear(weight, getattr(module, f"{name}_bias") if module.has_bias else None, lora)


def read_mixture(outer: Any, gate: Gate, read: Read) -> Mixture:
    """`outer` is the module, or the outermost of its wrappers."""
    module, adapters = innermost(outer), _adapters(outer, read)
    up, down = (_stack(module, name, adapters.pop(name, None)) for name in stack_names(module))
    require(not adapters, "an adapter is not plain LoRA")
    return Mixture(module.num_experts, up, down, gate)


def read_router(outer: Any, read: Read) -> Linear:
    """Of a module that has a `weight` and perhaps a `bias` of its own, and is no Linear."""
    module, adapters = innermost(outer), _adapters(outer, read)
    require(adapters.keys() <= {"weight"}, "an adapter is not plain LoRA")
    return Linear(Weight(own_tensor(module, "weight")), getattr(module, "bias", None), adapters.get("weight"))
