"""PEFT's `target_parameters` on packed stacks.

Its wrapper takes a parameter's shape for the weight's, and adds the adapter's product to the parameter. Here it sees
the shape that the floats would have, and hands the factors to the module. Other modules are left to PEFT.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._blocks.packed import has_packed_stacks
from fusedlm._blocks.packed_stacks import ADAPTERS, is_fp8_experts, stack_names, stack_shape
from fusedlm._compat import peft as compat
from fusedlm._compat.loading import after_import
from fusedlm._hf.keeping import expand_kept
from fusedlm._hf.patch import patch_of


def runs_packed(module: Any) -> bool:
    """Whether its forward reads ADAPTERS."""
    if not is_fp8_experts(module) or module.down_proj.itemsize > 1:
        return has_packed_stacks(module)
    patch = patch_of(module)
    return bool(patch and patch.plan.fusion and patch.in_call_path)


def _wraps_packed(wrapper: Any) -> bool:
    name = vars(wrapper).get("parameter_name")
    return name is not None and runs_packed(base := wrapper.get_base_layer()) and name in stack_names(base)


def _stand_in(wrapper: Any) -> Tensor:
    """It takes no memory, and spoils any result that reads its values."""
    module = wrapper.get_base_layer()
    experts, outputs, inputs = stack_shape(codes := getattr(module, wrapper.parameter_name))
    value = codes.new_full((), torch.nan, dtype=module.config.dtype or torch.float32)
    return value.expand(experts, *((inputs, outputs) if module.is_transposed else (outputs, inputs)))


@contextlib.contextmanager
def _passing_factors(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    factors = [compat.stacked_factors(wrapper, name) for name in adapters if name in wrapper.lora_A]
    state = vars(wrapper.get_base_layer())
    outer = state.get(ADAPTERS, {})
    state[ADAPTERS] = outer | {wrapper.parameter_name: factors}
    try:
        yield
    finally:
        state[ADAPTERS] = outer
        if not outer:
            del state[ADAPTERS]


def _before_adapting(model: nn.Module, config: Any) -> None:
    def trained() -> bool:
        return compat.saves_any(config, (path for path, module in model.named_modules() if runs_packed(module)))

    if trained():
        expand_kept(model)
    if trained():
        raise ValueError("packed experts are frozen, so modules_to_save cannot hold them: use target_parameters")


def _before_merging(model: nn.Module) -> None:
    if any(map(_wraps_packed, model.modules())):
        expand_kept(model)
    if any(map(_wraps_packed, model.modules())):
        advice = "Save the adapter, and merge it into the model as it loads unquantised"
        raise ValueError(f"an adapter cannot be merged into packed experts. {advice}")


@functools.cache
def watch_peft() -> None:
    def watch(peft: Any) -> None:
        compat.announce(peft, _before_adapting, _before_merging)
        compat.divert_parameters(peft, _wraps_packed, _stand_in, _passing_factors)

    after_import("peft", watch)
