"""`quantize_experts`: gives stacks of experts a 4-bit BitsAndBytesConfig's format, one at a time as they load.

transformers saves the stacks as they are in memory. Only this quantizer loads them again, which needs no switch.
"""

import functools
import importlib
import math
from typing import Any

import torch
from torch import Tensor

from fusedlm._blocks.packed import SCALE_GROUP, has_packed_stacks
from fusedlm._blocks.packed_stacks import BNB_BLOCK, bnb_layout, stack_names
from fusedlm._compat import quantizers as compat
from fusedlm._hf.keeping import is_loading, switches_for
from fusedlm._hf.packed_experts.module import float_experts, float_shape, freeze, pack, placeholders, unpack
from fusedlm._hf.packed_experts.stored import pack_as_stored


def _quantised(stack: Tensor, quant_type: str, is_nested: bool) -> dict[str, Tensor]:
    """As `bnb_layout` has it. An expert at a time needs little scratch, and keeps bitsandbytes' counts in 32 bits."""
    bnb = importlib.import_module("bitsandbytes.functional")
    codes = stack.new_empty(*stack.shape[:2], stack.size(2) // 2, dtype=torch.uint8)
    scales = stack.new_empty(len(stack), stack[0].numel() // BNB_BLOCK, dtype=torch.float32)
    for i, matrix in enumerate(stack):
        own, state = bnb.quantize_4bit(matrix.contiguous(), blocksize=BNB_BLOCK, quant_type=quant_type)
        codes[i], scales[i] = own.view_as(codes[i]), state.absmax
    scales = scales.flatten()
    if not is_nested:
        return {"": codes, "_absmax": scales}
    offset = scales.mean()
    levels, state = bnb.quantize_blockwise(scales - offset, blocksize=SCALE_GROUP)
    nested = {"_nested_quant_map": state.code.clone(), "_nested_absmax": state.absmax, "_nested_offset": offset.view(1)}
    return {"": codes, "_absmax": levels} | nested


class _Quantise:
    """The loader's last step for a parameter, after any that joins the experts."""

    def __init__(self, quantizer: "Quantizer", stock: Any) -> None:
        self.config, self.stacks, self.stock = quantizer.quantization_config, quantizer.stacks, stock

    def convert(self, tensors: dict[str, Any], model: Any, **options: Any) -> dict[str, Tensor]:
        if not tensors.keys() & self.stacks:
            return self.stock.convert(tensors, model=model, **options)
        result = {}
        for name, value in tensors.items():
            stack = value[0] if isinstance(value, list) else value
            if name not in self.stacks:
                result[name] = stack
                continue
            if stack.shape != (shape := model.get_parameter(name).shape):
                raise ValueError(f"the checkpoint's {name} has shape {list(stack.shape)}, but needs {list(shape)}")
            stack = stack.mT if model.get_submodule(name.rpartition(".")[0]).is_transposed else stack
            parts = _quantised(stack, self.config.bnb_4bit_quant_type, self.config.bnb_4bit_use_double_quant)
            result |= {name + ending: part for ending, part in parts.items()}
        return result


class Quantizer(compat.Bnb4BitQuantizer):
    stacks: frozenset[str] = frozenset()  # the parameters that are quantised as they load
    reloads = False  # the checkpoint has packed stacks

    def preprocess_model(self, model: Any, **options: Any) -> None:
        super().preprocess_model(model, **options)
        config, files = self.quantization_config, options.get("checkpoint_files")
        layout = functools.partial(bnb_layout, is_nested=config.bnb_4bit_use_double_quant)
        if self.pre_quantized and is_loading() and compat.are_safetensors(files):
            self.reloads = pack_as_stored(model, files, layout, quant_type=config.bnb_4bit_quant_type)
        if self.reloads or not ((switches := switches_for(model)) and switches.quantize_experts):
            return
        for path, module in float_experts(model).items():
            if not compat.should_convert_module(path, self.modules_to_not_convert):
                continue
            if self.pre_quantized:
                raise ValueError("quantize_experts needs a checkpoint in floats, but this one's Linears are in 4 bits")
            scales = {}
            for name in stack_names(module):
                _, *sides = shape = float_shape(module, name)
                if sides[1] % 2 or math.prod(sides) % BNB_BLOCK:
                    raise ValueError(f"{path}.{name} is {list(shape)}, but needs an even width and whole blocks of 64")
                scales |= placeholders(name, layout(*shape))
                del scales[name]  # the loader goes by the floats' shape and dtype
                self.stacks |= {f"{path}.{name}"}
            pack(module, scales, quant_type=config.bnb_4bit_quant_type)

    def param_needs_quantization(self, model: Any, name: str, **options: Any) -> bool:
        return name in self.stacks or super().param_needs_quantization(model, name, **options)

    def get_quantize_ops(self) -> Any:
        return _Quantise(self, super().get_quantize_ops()) if self.stacks else super().get_quantize_ops()

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> Any:
        return super().update_weight_conversions(_sparing_stacks(conversions) if self.reloads else conversions, *args)

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        if self.stacks:
            for path, module in model.named_modules():
                names = stack_names(module) if has_packed_stacks(module) else ()
                if missing := [name for name in names if getattr(module, name).dtype != torch.uint8]:
                    raise ValueError(f"the checkpoint lacks {path}.{missing[0]}")
            compat.filter_conversions(model, _sparing_stacks)
        freeze(model)
        return super().postprocess_model(model, **options)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        unpack(model, dtype or model.config.dtype)
        return super().dequantize(model, dtype)


def _sparing_stacks(conversions: list[Any]) -> list[Any]:
    """Less those that split, join or transpose stacks of experts, which cannot be done to codes."""
    return [each for each in conversions if not compat.converts_to(each, r"experts\\?\.(gate_up|up|down)_proj\$?$")]
