"""Logits that remember how to compute themselves, so that the loss can go straight to the hidden states.

The model's forward treats them as any tensor. Scaling, tanh and casts are noted and not run, which is how a logit
scale or a softcap reaches the fused loss with no knowledge of the model. Anything else computes them, once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm.patching.deferred import Deferred

aten = torch.ops.aten

Step = tuple[Any, tuple[Any, ...], dict[str, Any]]  # an operation, its other operands and its options
Inputs = tuple[Tensor, Tensor, Tensor | None]  # the head's input, weight and bias


def is_scale(operand: Any) -> bool:
    """Whether the loss's kernels can multiply or divide the logits by this."""
    return isinstance(operand, (int, float)) and operand > 0


def loss_options(steps: tuple[Step, ...]) -> dict[str, Any] | None:
    """The steps as the loss's `logit_scale` and `softcap`, if they amount to that."""
    factors = [1.0]  # before the tanh, and after it
    for operation, operands, _ in steps:
        if operation is aten.tanh.default:
            factors.append(1.0)
        elif operation is aten.mul.Tensor:
            factors[-1] *= operands[0]
        elif operation is aten.div.Tensor:
            factors[-1] /= operands[0]
    if len(factors) == 1:
        return {"logit_scale": factors[0]}
    if len(factors) == 2:
        return {"logit_scale": factors[0] * factors[1], "softcap": factors[1]}
    return None


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Projection:
    """One call of the head, and enough evidence to tell later whether it would still give the same result."""

    def __init__(self, inputs: Inputs, dtype: torch.dtype) -> None:
        self.operands = [tensor.detach() for tensor in inputs if tensor is not None]
        self.dtype = dtype
        self.computed = False
        self.cross_entropy: Callable[..., Tensor | None] | None = None  # see LazyRows
        self.captured = _is_capturing(inputs[0])
        self.versions = self._versions()
        self.sample = self._sample()

    def _versions(self) -> list[int]:
        return [tensor._version for tensor in self.operands if not tensor.is_inference()]

    def _sample(self) -> Tensor:
        """Fused optimizers and writes through `.data` leave version counters alone, but not this column."""
        column, bias = self.operands[1].select(1, 0), self.operands[2:]
        return torch.cat((column, *bias)) if bias else column.clone()

    def _has_the_same_sample(self) -> bool:
        return self._sample().allclose(self.sample, rtol=0, atol=0, equal_nan=True)

    def compute(self) -> Tensor:
        capturing = _is_capturing(self.operands[0])
        if self.captured and not capturing:
            raise RuntimeError(
                "these logits are not part of the CUDA graph, so its replays would not update them. "
                "Capture the model with skip_logits=False."
            )
        freed = any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in self.operands)
        # Comparing values waits for the device, which a capture forbids.
        if freed or self._versions() != self.versions or not (capturing or self._has_the_same_sample()):
            raise RuntimeError(
                "these logits were not built during the forward pass, and the head's weights or input have since been "
                "changed or freed. Read them before the optimizer steps, or call the model with skip_logits=False."
            )
        self.computed = True
        return F.linear(*(tensor.to(self.dtype) for tensor in self.operands))


@dataclass
class Recipe:
    """A projection and the steps after it. Logits that alias each other share one."""

    projection: Projection
    steps: tuple[Step, ...] = ()
    value: Tensor | None = None


class LazyLogits(Deferred):
    """The head's output, which follows its Recipe when it is first read."""

    recipe: Recipe
    inputs: Inputs | None  # with their autograd history, which detached logits must not keep alive

    @classmethod
    def of(cls, recipe: Recipe, dtype: torch.dtype, inputs: Inputs | None) -> LazyLogits:
        hidden, weight = recipe.projection.operands[:2]
        logits = cls.shell((*hidden.shape[:-1], weight.size(0)), dtype, hidden.device)
        logits.recipe, logits.inputs = recipe, inputs
        return logits

    def compute(self) -> Tensor:
        recipe = self.recipe
        if recipe.value is None:
            # The first reader's modes must not shape what later readers get.
            with torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
                value = recipe.projection.compute()
                for operation, operands, options in recipe.steps:
                    value = operation(value, *operands, **options)
            recipe.value = value
        return recipe.value

    def postpone(self, operation: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        recipe, dtype = self.recipe, self.dtype
        if operation is aten.detach_.default:
            self.inputs = None
            return self
        if operation is aten.detach.default:
            with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
                return LazyLogits.of(recipe, dtype, None)
        if torch.Tag.inplace_view in operation.tags:
            raise RuntimeError(f"lazy logits cannot change shape in place ({operation}); pass skip_logits=False")
        if recipe.value is not None:
            return None
        if operation in (aten.view.default, aten.reshape.default) and recipe.projection.cross_entropy:
            return LazyRows.of(self, list(operands[0]))
        if operation in (aten.mul.Tensor, aten.div.Tensor):
            if not is_scale(operands[0]):
                return None
        elif operation in (aten._to_copy.default, aten.to.dtype):  # accelerate calls .float() on every output
            dtype = operands[0] if operands else options.get("dtype", dtype)
            if dtype not in (torch.float32, self.dtype) or options.get("device", self.device) != self.device:
                return None
        elif operation not in (aten.tanh.default, aten.clone.default):
            return None
        steps = (*recipe.steps, (operation, operands, options))
        return LazyLogits.of(Recipe(recipe.projection, steps), dtype, self.inputs)


class LazyRows(Deferred):
    """Lazy logits with a row for each token, as a forward views them on its way to torch's `cross_entropy`.

    That call goes to the projection's `cross_entropy` first, which returns None to decline.
    """

    logits: LazyLogits

    @classmethod
    def of(cls, logits: LazyLogits, shape: list[int]) -> LazyRows | None:
        count, vocab = logits.shape[:-1].numel(), logits.size(-1)
        if shape not in ([-1, vocab], [count, -1], [count, vocab]):
            return None
        rows = cls.shell((count, vocab), logits.dtype, logits.device)
        rows.logits = logits
        return rows

    def compute(self) -> Tensor:
        return self.logits.compute().view(self.shape)

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is F.cross_entropy and isinstance(rows := args[0], LazyRows):
                fused = rows.logits.recipe.projection.cross_entropy
                if fused and (loss := fused(rows.logits, *args[1:], **kwargs or {})) is not None:
                    return loss
            return function(*args, **kwargs or {})


class _LazyLinear(torch.autograd.Function):
    """Gives lazy logits the head's place in the graph, so that whatever is computed from them trains the model."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        inputs = hidden, weight, bias
        return LazyLogits.of(Recipe(Projection(inputs, dtype)), dtype, inputs)

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Tensor | None, ...]:
        if dlogits is None:
            return None, None, None, None
        hidden, weight = (tensor.to(dlogits.dtype) for tensor in ctx.saved_tensors)
        rows = dlogits.reshape(-1, weight.size(0))
        return (
            dlogits @ weight if ctx.needs_input_grad[0] else None,
            rows.T @ hidden.reshape(-1, weight.size(1)) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


def lazy_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> LazyLogits:
    """`F.linear` in `dtype`, computed if and when the result is read."""
    return _LazyLinear.apply(hidden, weight, bias, dtype)
