"""The reader of a packed stack of experts, as one Weight in which their [out, in] matrices lie one under another.

The codes have the stack's name, and the shape [experts, out, ...] whatever `is_transposed` says. As in packed.py,
scales that do not fit raise ValueError.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._blocks.packed import FORMATS, FP8_HOME, SCALE_GROUP, has_packed_stacks
from fusedlm._blocks.spec import FP8, MXFP4, Packing, Weight
from fusedlm._blocks.weights import SHARDED, own_tensor
from fusedlm._fallback import Unsupported, require

MX_BLOCK, BNB_BLOCK = 32, 64  # weights along a row that share a scale
ADAPTERS = "_fusedlm_adapters"  # the attribute in which PEFT's wrappers leave their factors while they call the module
_FLOATS = torch.float32, torch.bfloat16, torch.float16

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # the shape and dtype of each tensor, by its name's ending


def mxfp4_layout(experts: int, outputs: int, inputs: int) -> Layout:
    """As gpt-oss's checkpoints have it."""
    blocks = experts, outputs, inputs // MX_BLOCK
    return {"": ((*blocks, MX_BLOCK // 2), torch.uint8), "_scales": (blocks, torch.uint8)}


def bnb_layout(experts: int, outputs: int, inputs: int, is_nested: bool) -> Layout:
    """What bitsandbytes makes of one matrix that has all the experts' rows."""
    blocks = -(-experts * outputs * inputs // BNB_BLOCK)
    codes: Layout = {"": ((experts, outputs, inputs // 2), torch.uint8)}
    if not is_nested:
        return codes | {"_absmax": ((blocks,), torch.float32)}
    return codes | {
        "_absmax": ((blocks,), torch.uint8),
        "_nested_quant_map": ((256,), torch.float32),
        "_nested_absmax": ((-(-blocks // SCALE_GROUP),), torch.float32),
        "_nested_offset": ((1,), torch.float32),
    }


def is_fp8_experts(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == (FP8_HOME, "FP8Experts")


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def stack_shape(codes: Tensor) -> tuple[int, int, int]:
    """Experts, outputs and inputs. Integers hold two codes each."""
    return codes.size(0), codes.size(1), math.prod(codes.shape[2:]) * (1 if codes.is_floating_point() else 2)


def read_packed_stack(module: nn.Module, name: str) -> Weight | None:
    """None if the stack is in floats."""
    weight = packed_weight(module, name)
    require(weight is None or not vars(module).get(ADAPTERS), "PEFT's wrapper has passed it an adapter")
    return weight


def packed_weight(module: Any, name: str) -> Weight | None:
    """The same, less any adapter."""
    if not (has_packed_stacks(module) or is_fp8_experts(module)):
        stack = getattr(module, name, None)
        is_float = isinstance(stack, Tensor) and stack.is_floating_point() and stack.itemsize > 1
        require(is_float, "its experts are in a format that has no kernels")
        return None
    codes = _whole(module, name)
    if codes.itemsize > 1 and is_fp8_experts(module):
        return None
    if codes.itemsize > 1 or codes.dim() < 3:
        raise ValueError(f"{name} was packed, but has become {codes.dtype} of shape {list(codes.shape)}")
    if hasattr(module, f"{name}_scale_inv"):
        return _read_fp8(module, name, codes)
    experts, outputs, inputs = shape = stack_shape(codes)
    if hasattr(module, f"{name}_scales"):
        _, scales = _fitting(module, name, mxfp4_layout(*shape))
        return Weight(codes, MXFP4, scales, packing=Packing(experts * outputs, inputs, 1, MX_BLOCK))
    _, scales, *nested = _fitting(module, name, bnb_layout(*shape, hasattr(module, f"{name}_nested_absmax")))
    packing = Packing(experts * outputs, inputs, 1, BNB_BLOCK, *nested)
    return Weight(codes, FORMATS[module.quant_type], scales, packing=packing)


def _whole(module: nn.Module, name: str) -> Tensor:
    tensor = own_tensor(module, name)
    require(tensor is not None and not hasattr(tensor, "placements"), SHARDED)
    return tensor


def _fitting(module: nn.Module, name: str, layout: Layout) -> list[Tensor]:
    tensors = [_whole(module, name + ending) for ending in layout]
    for tensor, (ending, (shape, dtype)) in zip(tensors, layout.items(), strict=True):
        if (tensor.shape, tensor.dtype) != (shape, dtype):
            found = f"{tensor.dtype} of shape {list(tensor.shape)}"
            raise ValueError(f"{name}{ending} is {found}, but must be {dtype} of shape {list(shape)}")
    return tensors


def _read_fp8(module: Any, name: str, codes: Tensor) -> Weight:
    """An FP8 checkpoint may also have its experts in MXFP4, as DeepSeek-V4's does."""
    scales, (experts, outputs, inputs) = _whole(module, f"{name}_scale_inv"), stack_shape(codes)
    parts = 2 if name == "gate_up_proj" else 1  # each was quantised by itself
    if codes.dtype == torch.int8 and scales.dtype == torch.float8_e8m0fnu and inputs % MX_BLOCK == 0:
        kind, rows, cols = MXFP4, 1, MX_BLOCK
    elif codes.dtype == torch.float8_e4m3fn and scales.dtype in (*_FLOATS, torch.float8_e8m0fnu):
        kind, (rows, cols) = FP8, module.block_size or (outputs // parts, 1 << 30)
    else:
        raise Unsupported(f"there are no kernels for experts in {codes.dtype} with scales in {scales.dtype}")
    require(rows & (rows - 1) == 0 and cols & (cols - 1) == 0, "a side of its blocks is not a power of two")
    require(outputs // parts % rows == 0, "its experts' rows are not whole blocks")
    _fitting(module, name, {"_scale_inv": ((experts, outputs // rows, -(-inputs // cols)), scales.dtype)})
    return Weight(codes, kind, scales, packing=Packing(experts * outputs, inputs, rows, cols))
