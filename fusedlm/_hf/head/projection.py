"""One call of the head, put off. It gives what the call would have given, or raises."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fusedlm._compat.torch import version_of
from fusedlm._hf.partial import Completion

Inputs = tuple[Tensor, Tensor, Tensor | None]  # the head's input, weight and bias

_FEW_ROWS = 8  # times fewer than the head has columns: their GEMM then takes about as long as copying the weights
_NOT_CAPTURED = (
    "these logits are not part of the CUDA graph, so its replays would not update them. "
    "Capture the model with skip_logits=False."
)
_CHANGED = (
    "these logits were not built during the forward pass, and the head's weights have since been changed or freed. "
    "Read them before that, or call the model with skip_logits=False."
)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _checksums(weight: Tensor, *bias: Tensor) -> tuple[Tensor, Tensor]:
    """Fused optimizers and writes through `.data` leave version counters alone. Integer sums lose no bit."""
    weight = weight.contiguous()
    word = torch.int16 if (weight.size(1) | weight.storage_offset()) % 4 else torch.int64
    # The sums miss a permutation of the columns, and may miss a row's change of sign.
    return weight.view(word).sum(1), torch.cat((weight.select(0, 0), weight.select(1, 0), *bias))


class Projection:
    """The head's operands. Its input is a private copy; its weights are too large for that, and are checked."""

    differentiable = True  # gradients were enabled
    computed = is_watched = is_late = False
    cross_entropy: Callable[..., Tensor | None] | None = None  # see LazyRows
    on_reading: Callable[[bool], None] | None = None  # told whether an optimizer has stepped since
    _built: tuple[Tensor, tuple[Tensor, Tensor]] | None = None  # the logits, and the checksums of what gave them

    def __init__(self, hidden: Tensor | Completion, inputs: Inputs, dtype: torch.dtype) -> None:
        given, weight, bias = inputs
        self.hidden, self.dtype, self.device = hidden, dtype, weight.device
        self.shape = torch.Size((*given.shape[:-1], weight.size(0)))
        self.inputs: Inputs | None = inputs  # with their autograd history, until the forward pass ends
        self.recipes: list[weakref.ref[Any]] = []  # of the logits that come from it
        self.losses: list[weakref.ref[Any]] = []  # autograd's contexts of those that bypass the logits
        self._is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        self._keep([weight.detach()] if bias is None else [weight.detach(), bias.detach()])
        self._checksums = None if _is_capturing(self.device) else _checksums(*self._weights)
        if self._checksums:
            _alive().add(self)

    def _keep(self, weights: list[Tensor]) -> None:
        self._weights, self._versions = weights, [*map(version_of, weights)]

    def watch(self) -> None:
        """Says that someone wants to see the gradient of the logits."""
        self.is_watched = True
        for loss in _living(self.losses):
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
            pairs = zip(self._built[1] if self._built else _checksums(*self._weights), self._checksums, strict=True)
            if not all(now.allclose(then, rtol=0, atol=0, equal_nan=True) for now, then in pairs):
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
        return F.linear(*(tensor.to(self.dtype) for tensor in (hidden, *self._weights)))

    def outlive_step(self) -> None:
        """Keeps the head's weights from an optimizer that is about to step, or the logits if those are far smaller."""
        self.is_late = True
        if not (isinstance(self.hidden, Tensor) or self.hidden.settle()) or not self._is_trained:
            return
        self._require_unwritten()
        if _FEW_ROWS * self.shape[:-1].numel() <= self._weights[0].size(1):
            self._built = self._linear(), _checksums(*self._weights)
        else:
            self._keep([tensor.clone() for tensor in self._weights])


def _living(references: list[weakref.ref[Any]]) -> list[Any]:
    return [found for reference in references if (found := reference()) is not None]


@functools.cache
def _alive() -> weakref.WeakSet[Projection]:
    """Those whose logits someone still holds, and that have seen no optimizer's step."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    return weakref.WeakSet()


_stepped: list[weakref.ref[Projection]] = []  # those that the last step found


def _before_step(*_: Any) -> None:
    projections = []
    with contextlib.suppress(KeyError):  # another thread may add to them meanwhile, which iterating would not survive
        while True:
            projections.append(_alive().pop())
    if not projections:
        return
    for earlier in _living(_stepped):  # the caller collects logits, and will read them late
        if earlier.on_reading:
            earlier.on_reading(True)
    _stepped.clear()
    for projection in projections:
        if any(recipe.value is None for recipe in _living(projection.recipes)) and not _is_capturing(projection.device):
            _stepped.append(weakref.ref(projection))
            # One that cannot be kept raises again, if it is ever read.
            with contextlib.suppress(RuntimeError), torch.autocast(projection.device.type, enabled=False):
                projection.outlive_step()
