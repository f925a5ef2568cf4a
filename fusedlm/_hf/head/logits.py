"""Logits that remember how to compute themselves, so that the loss can go straight to the hidden states.

The model's forward treats them as any tensor. Scaling, tanh and casts are noted and not run, which is how a logit
scale or a softcap reaches the fused loss with no knowledge of the model. Anything else computes them, once.
After the forward pass only casts are put off.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm._compat.torch import bare_apply, without_subclass_overrides
from fusedlm._hf.deferred import UNTRACEABLE, Deferred
from fusedlm._hf.head.projection import Projection
from fusedlm._hf.hooks import watched_by
from fusedlm._hf.partial import is_unread
from fusedlm._ops.autograd import can_call_directly, released

aten = torch.ops.aten

Score = Callable[[Tensor], tuple[Tensor, ...]]  # a loss, or log-probs and entropy, of built logits
Step = tuple[Any, tuple[Any, ...], dict[str, Any]]  # an operation, its other operands and its options

_WRAPPERS = ("torch.nn.", "torch.distributed.", "torch.utils.", "torch._", "deepspeed.", "fusedlm.")
_DETACHING = {Tensor.detach, Tensor.detach_, torch.detach, torch.detach_}
# These change what the tensor itself is, which takes one that has memory.
_REMAKING = {
    *(Tensor.squeeze_, Tensor.unsqueeze_, Tensor.transpose_, Tensor.t_, Tensor.swapaxes_, Tensor.swapdims_),
    *(Tensor.apply_, Tensor.resize_, Tensor.resize_as_, Tensor.as_strided_, Tensor.share_memory_, Tensor.data.__set__),  # type: ignore[attr-defined]
}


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


def follow(value: Tensor, steps: tuple[Step, ...]) -> Tensor:
    for operation, operands, options in steps:
        value = operation(value, *operands, **options)
    return value


class Recipe:
    """A projection and the steps after it. Logits that alias each other share one."""

    def __init__(self, projection: Projection, steps: tuple[Step, ...] = ()) -> None:
        self.projection, self.steps = projection, steps
        self.value: Tensor | None = None
        projection.recipes.append(weakref.ref(self))

    def compute(self) -> Tensor:
        if self.value is None:
            # The first reader's modes must not shape what later readers get.
            with torch.inference_mode(False), torch.autocast(self.projection.device.type, enabled=False):
                self.value = follow(self.projection.compute(), self.steps)
        return self.value


class LazyLogits(Deferred):
    """The head's output, which follows its Recipe when it is first read."""

    recipe: Recipe
    is_attached: bool  # its autograd history is the recipe's steps, and nothing else

    @classmethod
    def of(cls, recipe: Recipe, dtype: torch.dtype, is_attached: bool) -> "LazyLogits":
        projection = recipe.projection
        return cls.shell(projection.shape, dtype, projection.device, recipe=recipe, is_attached=is_attached)

    def compute(self) -> Tensor:
        return self.recipe.compute()

    def postpone(self, operation: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        recipe, projection, dtype = self.recipe, self.recipe.projection, self.dtype
        if operation is aten.detach_.default:
            self.is_attached = False
            return self
        if operation is aten.detach.default:
            with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
                return LazyLogits.of(recipe, dtype, is_attached=False)
        if torch.Tag.inplace_view in operation.tags:
            raise RuntimeError(f"lazy logits cannot change shape in place ({operation}); pass skip_logits=False")
        if recipe.value is not None:
            return None
        if operation in (aten._to_copy.default, aten.to.dtype):  # accelerate calls .float() on every output
            dtype = operands[0] if operands else options.get("dtype", dtype)
            is_moved = options.get("device", self.device) != self.device or options.get("pin_memory")
            if dtype not in (torch.float32, self.dtype) or is_moved:
                return None
            if dtype == self.dtype and operands == (dtype,):
                return self
        elif projection.inputs is None:
            return None
        elif operation in (aten.view.default, aten.reshape.default) and projection.cross_entropy:
            count, vocab = projection.shape[:-1].numel(), projection.shape[-1]
            is_rows = list(operands[0]) in ([-1, vocab], [count, -1], [count, vocab])
            return LazyRows.shell((count, vocab), dtype, projection.device, logits=self) if is_rows else None
        elif operation in (aten.mul.Tensor, aten.div.Tensor):
            if not is_scale(operands[0]):
                return None
        elif operation not in (aten.tanh.default, aten.clone.default):
            return None
        is_attached = self.is_attached and torch.is_grad_enabled() == projection.differentiable
        return LazyLogits.of(Recipe(projection, (*recipe.steps, (operation, operands, options))), dtype, is_attached)

    @classmethod
    @torch.compiler.disable(reason=UNTRACEABLE)  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Notices what the dispatcher never sees."""
        first = args[0] if args else None
        with without_subclass_overrides():
            for logits in watched_by(function, args, kwargs):
                if isinstance(logits, LazyLogits):
                    logits.recipe.projection.watch()
            if isinstance(first, LazyLogits):
                if function in _DETACHING:  # as one does to keep them, perhaps past a change of the weights
                    first.compute()
                elif function == Tensor.data.__get__:  # type: ignore[attr-defined]
                    return first.compute().data
                elif function in _REMAKING:
                    first._become_plain()
            return function(*args, **kwargs or {})

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """Whoever holds the node can hook it. Wrappers such as DDP only ask whether there is one."""
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_WRAPPERS):
            self.recipe.projection.watch()
        return super().grad_fn

    def _become_plain(self) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            plain = _Built.apply(self)
        try:
            if self.retains_grad or self._backward_hooks:
                raise RuntimeError("they have hooks")
            torch.utils.swap_tensors(self, plain)
        except RuntimeError as error:
            raise RuntimeError("these lazy logits cannot be remade in place; pass skip_logits=False") from error


class _Built(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits) -> Tensor:
        return logits.compute().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class LazyRows(Deferred):
    """Lazy logits with a row for each token, as a forward views them on its way to torch's `cross_entropy`.

    That call goes to the projection's `cross_entropy` first, which returns None to decline.
    """

    logits: LazyLogits

    def compute(self) -> Tensor:
        return self.logits.compute().view(self.shape)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with without_subclass_overrides():
            if function is F.cross_entropy and isinstance(rows := args[0], LazyRows):
                fused = rows.logits.recipe.projection.cross_entropy
                if fused and (loss := fused(rows.logits, *args[1:], **kwargs or {})) is not None:
                    return loss
            return function(*args, **kwargs or {})


class _LazyLinear(torch.autograd.Function):
    """Gives lazy logits the head's place in the graph, so that whatever is computed from them trains the model."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.completion, copy = (hidden.completion, None) if is_unread(hidden) else (None, hidden.clone())
        ctx.save_for_backward(copy, weight)
        projection = Projection(ctx.completion or copy, (hidden, weight, bias), dtype)
        return LazyLogits.of(Recipe(projection), dtype, is_attached=True)

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Tensor | None, ...]:
        completion = released(ctx, "completion")
        if dlogits is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        rows, needs = dlogits.reshape(-1, weight.size(0)), ctx.needs_input_grad
        if needs[1] and hidden is None:
            hidden = completion.complete()
        return (
            dlogits @ weight.to(dlogits.dtype) if needs[0] else None,
            rows.T @ hidden.to(dlogits.dtype).reshape(-1, weight.size(1)) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
            None,
        )


def lazy_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> LazyLogits:
    """`F.linear` in `dtype`, computed if and when the result is read."""
    apply = _lazy_linear if can_call_directly(()) else _LazyLinear.apply
    logits = apply(hidden, weight, bias, dtype)
    logits.recipe.projection.differentiable = torch.is_grad_enabled()
    return logits


class _Bypass(torch.autograd.Function):
    """A fused loss's gradient goes straight to the head's operands, unless someone wants to see that of the logits."""

    @staticmethod
    def forward(ctx: Any, score: Score, logits: LazyLogits, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.score, ctx.steps, ctx.projection = score, logits.recipe.steps, None  # until `Projection.watch`
        logits.recipe.projection.losses.append(weakref.ref(ctx))
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [place for place, gradient in enumerate(gradients) if gradient is not None]
        score, projection = released(ctx, "score"), released(ctx, "projection")
        if projection is None or not given:
            return None, None, *gradients
        logits = Recipe(projection, ctx.steps).compute().requires_grad_()  # as they were before any edit
        with torch.enable_grad():
            results = score(logits)
        (dlogits,) = torch.autograd.grad([results[i] for i in given], logits, [gradients[i] for i in given])
        return None, dlogits, *(None,) * len(gradients)


_lazy_linear, _bypass = bare_apply(_LazyLinear), bare_apply(_Bypass)


def bypassing(logits: Any, score: Score, *results: Tensor) -> tuple[Tensor, ...]:
    """`results`, which the kernels have computed from the head's operands, and `score` would from the logits."""
    is_trained = isinstance(logits, LazyLogits) and results[0].requires_grad
    return _bypass(score, logits, *results) if is_trained else results
