"""The readers of packed weights: bitsandbytes' 4-bit Linear, and transformers' FP8 one.

Scales that do not fit their weight raise ValueError. A refusal would pass them to kernels that do not check.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._blocks.spec import FP4, FP8, NF4, Linear, Packing, Weight
from fusedlm._blocks.weights import SHARDED, Read, float_linear, own_tensor, reads
from fusedlm._compat import bitsandbytes
from fusedlm._fallback import require

FP8_HOME = "transformers.integrations.finegrained_fp8"
DEQUANTIZE = "load the model with quantization_config=FineGrainedFP8Config(dequantize=True)"
FORMATS = {"nf4": NF4, "fp4": FP4}
SCALE_GROUP = 256  # blocks
_WHOLE = 1 << 30  # a block's side, when one scale serves all
_COMPUTE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)


def has_packed_weights(module: nn.Module) -> bool:
    homes = bitsandbytes.MODULES, FP8_HOME
    return any(type(part).__module__ in homes or is_kept(part) or has_packed_stacks(part) for part in module.modules())


def has_packed_stacks(module: nn.Module) -> bool:
    """Whether it is a module of experts that fusedlm has loaded packed."""
    return hasattr(type(module), "float_class")


def is_kept(module: nn.Module) -> bool:
    """Whether it is an FP8 Linear in whose place transformers would have put floats."""
    return getattr(type(module), "stands_for_floats", False)


def _check_count(name: str, value: Any, count: int, dtype: torch.dtype, owner: str) -> None:
    if not isinstance(value, Tensor) or value.numel() != count or value.dtype != dtype:
        found = f"{value.numel()} values of {value.dtype}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"{name} is {found}, but {owner} needs {count} of {dtype}")


@reads(bitsandbytes.MODULES, "Linear4bit")
@reads(bitsandbytes.MODULES, "LinearNF4")
@reads(bitsandbytes.MODULES, "LinearFP4")
def _read_4bit(module: Any, read: Read) -> Linear:
    """FSDP hands back a plain parameter with no quant_state, and then the module's copy counts."""
    data, shape = own_tensor(module, "weight"), (module.out_features, module.in_features)
    require(data is not None and data.dim() == 2 and not data.is_meta and not hasattr(data, "placements"), SHARDED)
    state: Any = getattr(data, "quant_state", None)
    state, owner = module.quant_state if state is None else state, f"a 4-bit weight of shape {list(shape)}"
    if state is None:
        raise ValueError(f"{owner} has no quant_state: move the model to its device, which quantises it")
    if not bitsandbytes.is_whole_state(state):
        raise ValueError(f"{owner} has a quant_state that is not a whole QuantState")
    require(not vars(state).get(bitsandbytes.REPACKED), "bitsandbytes has repacked a weight for inference on the CPU")
    require(tuple(state.shape or ())[::-1] != shape or shape[0] == shape[1], "a weight was quantised transposed")
    require(module.compute_dtype in _COMPUTE_DTYPES, f"there are no kernels for {module.compute_dtype}")

    count, block, size = math.prod(shape), state.blocksize, data.numel() * data.element_size()
    if tuple(state.shape or ()) != shape or size != (count + 1) // 2:
        raise ValueError(f"{owner} has {size} bytes, and a quant_state for the shape {list(state.shape or ())}")
    if state.quant_type not in FORMATS or type(block) is not int or block < 2 or block & (block - 1):
        raise ValueError(f"{owner} has a quant_state of type {state.quant_type!r}, with blocks of {block}")
    blocks, packing = -(-count // block), Packing(*shape, 1, block)
    _check_count("quant_state.absmax", state.absmax, blocks, torch.uint8 if state.nested else torch.float32, owner)
    if state.nested:
        inner = state.state2
        require(inner.blocksize == SCALE_GROUP, "a weight's scales are quantised in groups of another size than 256")
        _check_count("quant_state.state2.code", inner.code, 256, torch.float32, owner)
        _check_count("quant_state.state2.absmax", inner.absmax, -(-blocks // SCALE_GROUP), torch.float32, owner)
        _check_count("quant_state.offset", state.offset, 1, torch.float32, owner)
        packing = Packing(*shape, 1, block, inner.code, inner.absmax, state.offset)
    return Linear(Weight(data, FORMATS[state.quant_type], state.absmax, packing=packing), _cast_bias(module))


def _cast_bias(module: Any) -> Tensor | None:
    """In place, as the module's first call does. Left to that, it could come between a checkpoint's two passes."""
    bias, dtype = own_tensor(module, "bias"), module.compute_dtype
    if bias is not None and dtype not in (None, bias.dtype) and not torch.compiler.is_compiling():
        bias.data = bias.data.to(dtype)
    return bias


@reads(FP8_HOME, "FP8Linear")
def read_fp8(module: Any, read: Read | None = None) -> Linear:
    """The inputs are not quantised, so their scale is not read. Despite its name, `weight_scale_inv` multiplies."""
    shape = module.out_features, module.in_features
    linear = float_linear(module, shape, transposed=False)
    data, scales = linear.weight.data, own_tensor(module, "weight_scale_inv")
    if data.element_size() > 1:
        if is_kept(module):
            raise ValueError(f"an FP8 weight has become {data.dtype} without its scales: {DEQUANTIZE}")
        return linear
    require(data.dtype == torch.float8_e4m3fn, f"there are no kernels for {data.dtype}")
    require(scales is not None and not hasattr(scales, "placements"), SHARDED)
    rows, cols = module.block_size or (_WHOLE, _WHOLE)
    needed = [-(-shape[0] // rows), -(-shape[1] // cols)]
    if list(scales.shape) != needed and not scales.numel() == math.prod(needed) == 1:
        raise ValueError(
            f"weight_scale_inv has shape {list(scales.shape)}, but an FP8 weight of shape {list(shape)} needs {needed}"
        )
    return Linear(Weight(data, FP8, scales, packing=Packing(*shape, rows, cols)), linear.bias)
