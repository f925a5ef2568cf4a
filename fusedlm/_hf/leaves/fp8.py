"""transformers' FP8Linear, computed as in a whole layer: the weight is expanded, and the input is not quantised.

This needs neither FP8 arithmetic nor the Hub's kernels, as the class's own forward does.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._blocks.packed import DEQUANTIZE, FP8_HOME, is_kept, read_fp8
from fusedlm._blocks.spec import FP8, Packing, Weight
from fusedlm._fallback import require
from fusedlm._hf.leaves import only_argument
from fusedlm._hf.patch import FP8_LINEAR, Fusion, Plan, require_kernels
from fusedlm._hf.switches import Switches
from fusedlm._ops.expand import expand
from fusedlm._ops.torch_library import TORCH


@torch.library.custom_op("fusedlm::fp8_linear", mutates_args=())
def _linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, block: list[int], back: bool) -> Tensor:
    """With `back`, by the transposed weight. Were expanding an operator, torch.compile would save its result."""
    packing = Packing(codes.size(0), codes.size(1), block[0], block[1])
    weight = expand(Weight(codes.detach(), FP8, scales.detach(), packing=packing), x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight.T if back else weight, bias).contiguous()


@_linear.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, block: list[int], back: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.size(int(back)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, _, ctx.block, ctx.back = inputs
    ctx.save_for_backward(codes, scales)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    dx = _linear(dy, *ctx.saved_tensors, None, ctx.block, not ctx.back) if needs[0] else None
    dbias = dy.reshape(-1, dy.size(-1)).sum(0) if needs[3] else None
    return dx, None, None, dbias, None, None


_linear.register_autograd(_backward, setup_context=_save)


class _Untrainable(torch.autograd.Function):
    """A node of its own, which a backward pass that asks only for other gradients never reaches."""

    generate_vmap_rule = True

    @staticmethod
    def forward(codes: Tensor) -> Tensor:
        return codes.view_as(codes)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> None:
        raise RuntimeError(f"an FP8 weight cannot be trained: freeze it, as PEFT does for LoRA, or {DEQUANTIZE}")


def untrainable(module: nn.Module, codes: Tensor) -> Tensor:
    """transformers gives an FP8 weight no gradient either, but would have trained the floats for which one was kept."""
    is_missed = is_kept(module) and codes.requires_grad and torch.is_grad_enabled()
    return _Untrainable.apply(codes) if is_missed else codes.detach()


def moving_only(tensors: Iterable[Tensor], convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `Module._apply`. After `to(dtype)`, codes that had been cast would be taken for the weight itself."""
    packed = tuple(tensors)

    def move(tensor: Tensor) -> Tensor:
        if not any(tensor is each for each in packed):
            return convert(tensor)
        sample = convert(tensor.new_empty(0))
        return convert(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

    return move


def _apply(module: Any, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    return type(module)._apply(module, moving_only((module.weight, module.weight_scale_inv), convert), *args, **kwargs)


class FusedFp8Linear(Fusion):
    operation = FP8_LINEAR

    def other_methods(self) -> dict[str, Callable[..., Any]]:
        return {"_apply": _apply}

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, linear = only_argument(args, kwargs), read_fp8(module)
        weight, bias = linear.weight, linear.bias
        require(weight.packing, "its weight is not in FP8")
        require_kernels(x, weight.data, weight.scales, bias)
        dtype, block = TORCH.autocast_dtype(x) or x.dtype, list(weight.packing[2:4])  # type: ignore[index]
        codes, scales = untrainable(module, weight.data), weight.scales.detach()
        y = _linear(x.to(dtype), codes, scales, None if bias is None else bias.to(dtype), block, False)
        return self.counted(self.operation, y.to(x.dtype))  # which stock's has too, even under autocast


def is_fp8_linear(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == (FP8_HOME, "FP8Linear")


def block_obstacle(module: Any) -> str | None:
    is_regular = all(side & (side - 1) == 0 for side in module.block_size or ())
    return None if is_regular else "a side of its blocks is not a power of two"


def plan_fp8_linear(module: Any, switches: Switches) -> Plan | None:
    """It goes with whole layers, so that a call rounds alike whether or not they take it."""
    if not (is_kept(module) or (is_fp8_linear(module) and module.weight.element_size() == 1)):
        return None
    if reason := block_obstacle(module):
        return Plan.decline(FP8_LINEAR, reason)
    return Plan.fuse(FP8_LINEAR, switches.fuse_layers, FusedFp8Linear())
