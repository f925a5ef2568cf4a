"""What lazy logits are to eager code, for torch.compile, which cannot trace a tensor without storage.

These are plain objects. They exist only while the compiler reads a forward pass, and leave nothing in its graph but the
operations that were needed.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm._compat.torch import tree_map_only
from fusedlm._fallback import run_while_tracing
from fusedlm._hf.head.inputs import Inputs
from fusedlm._hf.head.logits import Step, aten, follow, is_scale


@run_while_tracing
def is_exporting() -> bool:
    """Torch 2.11's compiler answers True whenever it traces the question."""
    return torch.compiler.is_exporting()


def _computing(name: str) -> Callable[..., Any]:
    """Python looks for operators on the class, and never asks `__getattr__`."""

    def operator(logits: "TracedLogits", *operands: Any) -> Any:
        return getattr(logits.compute(), name)(*computed(operands))

    return operator


class TracedLogits:
    """Notes scaling, tanh and casts. Any other use computes the logits, once, and goes to them."""

    def __init__(self, inputs: Inputs, dtype: torch.dtype, steps: tuple[Step, ...] = ()) -> None:
        self.inputs, hidden, weight = inputs, inputs.hidden, inputs.weight
        self.steps, self.dtype, self.device = steps, dtype, hidden.device
        self.shape = torch.Size((*hidden.shape[:-1], weight.size(0)))
        self.value: Tensor | None = None

    def compute(self) -> Tensor:
        if self.value is None:
            self.value = follow(F.linear(*self.inputs[:3]), self.steps)
        return self.value

    def _then(self, operation: Any, *operands: Any, dtype: torch.dtype | None = None) -> Any:
        if self.value is not None:  # which may have been written to
            return operation(self.value, *operands)
        return TracedLogits(self.inputs, dtype or self.dtype, (*self.steps, (operation, operands, {})))

    def __mul__(self, other: Any) -> Any:
        return self._then(aten.mul.Tensor, other) if is_scale(other) else self.compute() * computed(other)

    def __truediv__(self, other: Any) -> Any:
        return self._then(aten.div.Tensor, other) if is_scale(other) else self.compute() / computed(other)

    def tanh(self) -> Any:
        return self._then(aten.tanh.default)

    def float(self) -> Any:
        return self if self.dtype == torch.float32 else self._then(aten.to.dtype, torch.float32, dtype=torch.float32)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    __rmul__ = __mul__
    __add__, __radd__, __sub__, __rsub__ = map(_computing, ("__add__", "__radd__", "__sub__", "__rsub__"))
    __neg__, __pow__, __matmul__, __rtruediv__ = map(_computing, ("__neg__", "__pow__", "__matmul__", "__rtruediv__"))
    __lt__, __le__, __gt__, __ge__ = map(_computing, ("__lt__", "__le__", "__gt__", "__ge__"))
    __getitem__, __setitem__, __len__ = map(_computing, ("__getitem__", "__setitem__", "__len__"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        return function(*computed(args), **computed(kwargs or {}))


def computed(tree: Any) -> Any:
    return tree_map_only(TracedLogits, TracedLogits.compute, tree)


def without_traced_logits(output: Any) -> Any:
    """A model's output as it may leave the graph: logits that nothing has read become None."""

    def settle(field: Any) -> Any:
        return field.value if isinstance(field, TracedLogits) else field

    if isinstance(output, tuple):
        return tuple(map(settle, output))
    if isinstance(output, dict):
        return type(output)(**{name: settle(field) for name, field in output.items()})
    return settle(output)
