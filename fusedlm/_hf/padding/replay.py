"""Computes the positions that a packed pass skipped, by running the layers again on the padded batch.

It runs copies of the modules as they were, so leaving `disable_adapter()` or calling `train()` in between does no harm.
The weights' values are not kept. That they are still the same is shown by repeating the packed pass bit for bit.
An opaque core may add in no fixed order. If a second repetition shows that, the pass need only come as close as those
two do to each other, and the weights' version counters must agree.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedlm._compat.torch import WRAPPED_CHILDREN, bare_apply, no_gradients, version_of
from fusedlm._hf.layers.snapshots import Blueprint
from fusedlm._hf.padding.packing import Packing
from fusedlm._hf.partial import PartialHidden
from fusedlm._hf.recognise.mixing import without_wrappers
from fusedlm._ops.autograd import released
from fusedlm._ops.operation import Arrays

_SPREAD = 4  # times as far as two repetitions are from each other
_CHANGED = (
    "the padding was skipped in the forward pass, and cannot be computed now: the model's weights have since changed, "
    "or all modules have been hooked. Read the logits before that, or call the model with skip_logits=False."
)
_SHARDED = (
    "the padding was skipped in the forward pass, since no earlier call had read its logits, and one rank of a sharded "
    "model cannot compute it alone. Call the model with skip_logits=False, or "
    "patch it with skip_padding=False."
)


class Replay:
    """The Completion of one pass. `blueprint` is None for a sharded model, whose ranks would all have to run it."""

    def __init__(
        self, packing: Packing, blueprint: Blueprint | None, weights: Arrays, y: Tensor, is_exact: bool
    ) -> None:
        assert packing.first is not None and packing.conditions is not None
        self.packing, self.conditions, self.blueprint, self.weights = packing, packing.conditions, blueprint, weights
        given = packing.first, *packing.addends
        self.inputs, self.are_trained = [x.detach().clone() for x in given], [x.requires_grad for x in given]
        self.y = y.detach()
        self.on_read: Callable[[], None] = lambda: None
        self.on_computed: Callable[[], None] = lambda: None  # once, if the skipped positions are
        self.may_be_read_late: Callable[[], bool] = lambda: False  # asked before an optimizer's step
        self.reached: list[int] = []  # the places of the weights that are inputs of its autograd node
        self.versions = None if is_exact else list(map(version_of, weights))
        self.value: Tensor | None = None
        self.expected: tuple[Tensor, int] | None = None

    def known(self) -> Tensor:
        return self.packing.unpack(self.y)

    def complete(self) -> Tensor:
        self.on_read()
        return self.values()

    def settle(self) -> bool:
        if not any(weight.requires_grad for weight in self.weights):
            return True
        if not self.conditions.differentiable and self.packing.skips:  # an evaluation's result that has been kept
            self.on_read()
        if not self.conditions.differentiable or self.may_be_read_late() or not self.packing.skips:
            self.values()
        return self.value is not None

    def values(self) -> Tensor:
        if self.value is None and not self.packing.skips:
            self.value = self.known()
        if self.value is None:
            self._verify()
            self.on_computed()
            with self.conditions.restored(differentiable=False):
                padded = self._run_padded(self.inputs, self.weights)
                # With dropout the two passes differ, and the loss came from the first.
                index = self.packing.kept(padded.device)
                self.value = padded.flatten(0, 1).index_copy(0, index, self.y[0, : len(index)]).view(padded.shape)
        return self.value

    def expect(self, gradient: Tensor) -> None:
        self.expected = gradient, gradient._version

    def _verify(self) -> None:
        if self.blueprint is None:
            raise RuntimeError(_SHARDED)
        again = self._run_packed()
        if _is_identical(again, self.y):
            return
        other = self._run_packed() if self.versions == list(map(version_of, self.weights)) else again
        if _is_identical(again, other) or _distance(again, self.y) > _SPREAD * _distance(again, other):
            raise RuntimeError(_CHANGED)

    def _leaves(self, are_trained: Sequence[bool]) -> list[Tensor]:
        return [x.detach().requires_grad_(is_trained) for x, is_trained in zip(self.inputs, are_trained, strict=True)]

    def _modules(self, weights: Arrays) -> list[Any]:
        assert self.blueprint is not None
        return self.blueprint.build(weights)

    def _run_packed(self) -> Tensor:
        with self.conditions.restored(self.conditions.differentiable):
            x, *addends = self._leaves(self.are_trained)
            modules, x = [*self._modules(self.weights), *reversed(addends)], self.packing.pack(x)
            loans: dict[str, Any] = {}
            for step in self.packing.steps:
                x = step.packed(modules[step.place], x, **step.keywords(addends, loans, self.packing.pack))
                x = x.detach().requires_grad_(x.requires_grad)
        return x.detach()

    def _run_padded(self, inputs: list[Tensor], weights: Arrays) -> Tensor:
        modules, x = self._modules(weights), inputs[0]
        loans: dict[str, Any] = {}
        for step in self.packing.steps:
            if step.place < 0:
                x = step.padded(inputs[-step.place], x)
                continue
            module: Any = without_wrappers(modules[step.place], WRAPPED_CHILDREN)
            module.gradient_checkpointing = False
            run = functools.partial(step.padded, module, **step.keywords(inputs[1:], loans))
            x = checkpoint(run, x, use_reentrant=False) if torch.is_grad_enabled() else run(x)
        return x

    def gradients_of_skipped(self, gradient: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None] | None:
        """For the inputs and the reached weights, from the gradient at the skipped positions. None if that is zero."""
        expected, self.expected = self.expected, None
        if expected and (gradient.data_ptr(), gradient._version) == (expected[0].data_ptr(), expected[1]):
            return None
        skipped = gradient.flatten(0, 1).index_fill(0, self.packing.kept(gradient.device), 0).view(gradient.shape)
        if not self.packing.skips or not skipped.any():
            return None
        self.complete()
        inputs, weights = self._leaves(needs[: len(self.inputs)]), list(self.weights)
        for place, need in zip(self.reached, needs[len(inputs) :], strict=True):
            weights[place] = weights[place].detach().requires_grad_(need)
        with self.conditions.restored(differentiable=True):
            y = self._run_padded(inputs, tuple(weights))
        y.backward(skipped)  # a weight behind a reentrant checkpoint gets its gradient here, as it does from that
        return [*(x.grad for x in inputs), *(weights[place].grad for place in self.reached)]


def _is_identical(x: Tensor, y: Tensor) -> bool:
    return torch.allclose(x, y, rtol=0, atol=0, equal_nan=True)


def _distance(x: Tensor, y: Tensor) -> float:
    """The mean over tokens, less the furthest tenth: one whose router was near a tie may be far off."""
    errors = ((x - y).float().norm(dim=-1) / y.float().norm(dim=-1)).flatten().nan_to_num(0).sort().values
    return float(errors[: len(errors) - len(errors) // 10].mean())


class _Completed(torch.autograd.Function):
    """The packed pass has a graph of its own. The skipped positions' gradients go straight to its input and weights."""

    @staticmethod
    def forward(ctx: Any, replay: Replay, y: Tensor, *inputs_and_weights: Tensor) -> Tensor:
        ctx.replay = replay
        ctx.set_materialize_grads(False)
        return PartialHidden.of(replay, (*replay.packing.shape, y.size(2)), y, [])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Arrays:
        replay, needs = released(ctx, "replay"), ctx.needs_input_grad[2:]
        if gradient is None:
            return (None,) * (2 + len(needs))
        others = replay.gradients_of_skipped(gradient, needs)
        packed = replay.packing.pack(gradient)
        if others:  # the tokens that round the length up are skipped ones too
            packed[:, replay.packing.selection.count :] = 0
        return None, packed, *(others or no_gradients(ctx, first=2))


_apply = bare_apply(_Completed)


def reached_weights(y: Tensor, x: Any, weights: Arrays) -> list[int]:
    """The places of those in the graph from x to y. An edge to any other would run its hooks once too often."""
    nodes: set[Any] = {x.grad_fn, None}
    pending: list[Any] = [y.grad_fn]
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            pending += (following for following, _ in node.next_functions)
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return [place for place, weight in enumerate(weights) if id(weight) in leaves or weight.grad_fn is not None]


def partial_hidden(replay: Replay, y: Tensor) -> Tensor:
    """The pass's result `y`, as the padded batch."""
    inputs = replay.packing.first, *replay.packing.addends
    return _apply(replay, y, *inputs, *(replay.weights[place] for place in replay.reached))
