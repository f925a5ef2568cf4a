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

from fusedlm._blocks.spec import Lora, Weight
from fusedlm._compat.torch import (
    Checkpoint,
    bare_apply,
    current_checkpoint,
    no_gradients,
    saved_tensors_hooks,
    version_of,
    without_subclass_overrides,
)
from fusedlm._hf.deferred import UNTRACEABLE, Deferred
from fusedlm._hf.head.checksums import Checksums, are_equal, checksums_of
from fusedlm._hf.head.inputs import Inputs, draw_mask, gradients_of, logits_of, scales_of, vocab_of
from fusedlm._hf.hooks import watched_by
from fusedlm._hf.partial import Completion, is_unread
from fusedlm._hf.stepping import living, warn_before_step
from fusedlm._ops.autograd import can_call_directly, released

aten = torch.ops.aten

Score = Callable[[Tensor], tuple[Tensor, ...]]  # a loss, or log-probs and entropy, of built logits
Step = tuple[Any, tuple[Any, ...], dict[str, Any]]  # an operation, its other operands and its options

_FEW_ROWS = 8  # times fewer than the head has columns: their GEMM then takes about as long as copying the weights
_NOT_CAPTURED = (
    "these logits are not part of the CUDA graph, so its replays would not update them. "
    "Capture the model with skip_logits=False."
)
_CHANGED = (
    "these logits were not built during the forward pass, and the head's weights have since been changed or freed. "
    "Read them before that, or call the model with skip_logits=False."
)
_TANH = torch.tanh, Tensor.tanh
_WRAPPERS = ("torch.nn.", "torch.distributed.", "torch.utils.", "torch._", "deepspeed.", "fusedlm.")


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
    return {"logit_scale": factors[0] * factors[1], "softcap": factors[1]} if len(factors) == 2 else None


def follow(value: Tensor, steps: tuple[Step, ...]) -> Tensor:
    for operation, operands, options in steps:
        value = operation(value, *operands, **options)
    return value


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _may_offload() -> bool:
    """Whether there are hooks on saved tensors, other than a checkpoint's."""
    return saved_tensors_hooks(False) is not None and current_checkpoint() is Checkpoint.NONE


def _with_weights(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    return inputs._replace(weight=change(inputs.weight), bias=None if inputs.bias is None else change(inputs.bias))


class Projection:
    """One call of the head, put off. It gives what the call would have given, or raises.

    Its input and any adapter are private copies. Its weights are too large for that, and are checked.
    """

    differentiable = True  # gradients were enabled
    computed = is_watched = is_late = False
    cross_entropy: Callable[..., Tensor | None] | None = None  # for torch's, which runs if this returns None
    on_reading: Callable[[bool], None] | None = None  # told whether an optimizer has stepped since
    _built: tuple[Tensor, Checksums] | None = None  # the logits, and the checksums of what gave them

    def __init__(self, hidden: Tensor | Completion, inputs: Inputs, dtype: torch.dtype) -> None:
        """GEMMs run in `dtype`."""
        given, weight, bias, packed, lora, _ = inputs
        self.hidden, self.dtype, self.device = hidden, dtype, weight.device
        self.logits_dtype = given.dtype if packed else dtype  # a packed Linear's is its input's, even under autocast
        self.shape, self._width = torch.Size((*given.shape[:-1], vocab_of(inputs))), given.size(-1)
        self.inputs: Inputs | None = inputs  # with their autograd history, until the forward pass ends
        self.recipes: list[weakref.ref[Any]] = []  # of the logits that come from it
        self.losses: list[weakref.ref[Any]] = []  # autograd's contexts of those that bypass the logits
        self._is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        if lora:
            lora = lora._replace(a=lora.a.detach().to(dtype, copy=True), b=lora.b.detach().to(dtype, copy=True))
        self._keep(_with_weights(inputs._replace(hidden=None, lora=lora), Tensor.detach))
        self._checksums = None if _is_capturing(self.device) else checksums_of(self._own)
        if self._checksums:
            warn_before_step(self)

    def _keep(self, own: Inputs) -> None:
        self._own, self._weights = own, [x for x in (own.weight, own.bias, *scales_of(own.packed)) if x is not None]
        self._versions = [*map(version_of, self._weights)]

    def watch(self) -> None:
        """Says that someone wants to see the gradient of the logits."""
        self.is_watched = True
        for loss in living(self.losses):
            loss.projection = self

    def compute(self) -> Tensor:
        if self.on_reading:
            self.on_reading(self.is_late)
        if not isinstance(self.hidden, Tensor):
            self.hidden.complete()
        if self._built is None:
            self._require_unwritten()
        if not _is_capturing(self.device):  # comparing waits for the device, which a capture forbids
            if self._checksums is None:
                raise RuntimeError(_NOT_CAPTURED)
            if not are_equal(self._built[1] if self._built else checksums_of(self._own), self._checksums):
                raise RuntimeError(_CHANGED)
        logits = self._built[0].clone() if self._built else self._linear()
        self.computed = True
        return logits

    def _require_unwritten(self) -> None:
        is_freed = any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in self._weights)
        if is_freed or [*map(version_of, self._weights)] != self._versions:
            raise RuntimeError(_CHANGED)

    def _linear(self) -> Tensor:
        hidden = self.hidden if isinstance(self.hidden, Tensor) else self.hidden.values()
        return logits_of(self._own._replace(hidden=hidden), self.dtype).to(self.logits_dtype)

    def may_be_read(self) -> bool:
        return any(recipe.value is None for recipe in living(self.recipes)) and not _is_capturing(self.device)

    def outlive_step(self) -> None:
        """Keeps the head's weights from an optimizer that is about to step, or the logits if those are far smaller."""
        self.is_late = True
        if not (isinstance(self.hidden, Tensor) or self.hidden.settle()) or not self._is_trained:
            return
        self._require_unwritten()
        if _FEW_ROWS * self.shape[:-1].numel() <= self._width:
            self._built = self._linear(), checksums_of(self._own)
        else:
            self._keep(_with_weights(self._own, Tensor.clone))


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
    def of(cls, recipe: Recipe, shape: tuple[int, ...], dtype: torch.dtype, is_attached: bool) -> "LazyLogits":
        """`shape` is the projection's, or has a row for each token."""
        return cls.shell(shape, dtype, recipe.projection.device, recipe=recipe, is_attached=is_attached)

    def compute(self) -> Tensor:
        return self.recipe.compute().view(self.shape)

    def postpone(self, operation: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
        recipe, projection, shape, dtype = self.recipe, self.recipe.projection, self.shape, self.dtype
        is_attached = self.is_attached and torch.is_grad_enabled() == projection.differentiable
        if operation is aten.detach_.default:
            self.is_attached = False
            return self
        if operation is aten.detach.default:
            with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
                return LazyLogits.of(recipe, shape, dtype, is_attached=False)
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
            count, vocab = shape[:-1].numel(), shape[-1]
            is_rows = list(operands[0]) in ([-1, vocab], [count, -1], [count, vocab])
            return LazyLogits.of(recipe, (count, vocab), dtype, is_attached) if is_rows else None
        elif operation in (aten.mul.Tensor, aten.div.Tensor):
            if not is_scale(operands[0]):
                return None
        elif operation not in (aten.tanh.default, aten.clone.default):
            return None
        recipe = Recipe(projection, (*recipe.steps, (operation, operands, options)))
        return LazyLogits.of(recipe, shape, dtype, is_attached)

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
                if function in _TANH and first.recipe.value is None and _may_offload():
                    # Autograd saves the result, and a hook that offloaded it would have to build it.
                    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                        return first.given_to(function, args, kwargs)
                fused = first.recipe.projection.cross_entropy if function is F.cross_entropy else None
                loss = fused(*args, **kwargs or {}) if fused else None
                return first.given_to(function, args, kwargs) if loss is None else loss
            return function(*args, **kwargs or {})

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        """Whoever holds the node can hook it. Wrappers such as DDP only ask whether there is one."""
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_WRAPPERS):
            self.recipe.projection.watch()
        return super().grad_fn


class _LazyLinear(torch.autograd.Function):
    """Gives lazy logits the head's place in the graph, so that whatever is computed from them trains the model."""

    @staticmethod
    def forward(ctx: Any, inputs: Inputs, dtype: torch.dtype, hidden: Any, *weights: Tensor | None) -> Tensor:
        """The tensors are those of `inputs` that `gradients_of` serves."""
        ctx.set_materialize_grads(False)
        completion = hidden.completion if is_unread(hidden) else None
        copy: Any = None if completion else hidden.to(dtype, copy=True)
        ctx.save_for_backward(copy, inputs.weight, inputs.kept, *weights[2:])
        ctx.others = completion, dtype, inputs.packed, inputs.lora and inputs.lora[2:]
        projection = Projection(completion or copy, inputs, dtype)
        return LazyLogits.of(Recipe(projection), projection.shape, projection.logits_dtype, is_attached=True)

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Tensor | None, ...]:
        (completion, dtype, packed, options), needs = released(ctx, "others"), ctx.needs_input_grad[2:]
        if dlogits is None:
            return no_gradients(ctx)
        hidden, weight, kept, a, b = ctx.saved_tensors
        if hidden is None and (needs[1] or any(needs[3:])):
            hidden = completion.complete()
        inputs = Inputs(hidden, weight, None, packed, options and Lora(a, b, *options), kept)
        return None, None, *gradients_of(inputs, dtype, dlogits, needs)


def lazy_linear(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    packed: Weight | None = None,
    lora: Lora | None = None,
) -> LazyLogits:
    """`F.linear` in `dtype`, computed if and when the result is read. The adapter's dropout is drawn now."""
    apply = _lazy_linear if can_call_directly(()) else _LazyLinear.apply
    inputs = Inputs(hidden, weight, bias, packed, lora, draw_mask(hidden, packed, lora))
    logits = apply(inputs, dtype, hidden, weight, bias, *(lora[:2] if lora else (None, None)))
    logits.recipe.projection.differentiable = torch.is_grad_enabled()
    return logits


class _Bypass(torch.autograd.Function):
    """A fused loss's gradient goes straight to the head's operands, unless someone wants to see that of the logits."""

    @staticmethod
    def forward(ctx: Any, score: Score, logits: LazyLogits, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.score, ctx.steps, ctx.projection = score, logits.recipe.steps, None  # until `Projection.watch`
        with without_subclass_overrides():
            ctx.shape = logits.shape
        logits.recipe.projection.losses.append(weakref.ref(ctx))
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [place for place, gradient in enumerate(gradients) if gradient is not None]
        score, projection = released(ctx, "score"), released(ctx, "projection")
        if projection is None or not given:
            return None, None, *gradients
        logits = Recipe(projection, ctx.steps).compute().view(ctx.shape).requires_grad_()  # without later edits
        with torch.enable_grad():
            results = score(logits)
        (dlogits,) = torch.autograd.grad([results[i] for i in given], logits, [gradients[i] for i in given])
        return None, dlogits, *(None,) * len(gradients)


_lazy_linear, _bypass = bare_apply(_LazyLinear), bare_apply(_Bypass)


def bypassing(logits: Any, score: Score, *results: Tensor) -> tuple[Tensor, ...]:
    """`results`, which the kernels have computed from the head's operands, and `score` would from the logits."""
    is_trained = isinstance(logits, LazyLogits) and results[0].requires_grad
    return _bypass(score, logits, *results) if is_trained else results
