"""How an operation describes itself, once, for NumPy, autograd and torch.compile.

Each pass is a function `(library, options, needs, *tensors) -> outputs` that allocates its outputs and launches a
kernel. `options` is a NamedTuple of scalars, and `needs` says which of the forward pass's tensors want a gradient.
The annotations of the options and of the passes become the schemas of the torch.library operators.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

if TYPE_CHECKING:
    import numpy
    import torch

ArrayT = TypeVar("ArrayT", bound="torch.Tensor | numpy.ndarray[Any, Any]")
Array: TypeAlias = Any  # a tensor or an array, whichever the Library at hand deals in
DType: TypeAlias = Any
Arrays: TypeAlias = tuple[Any, ...]  # None stands for an absent one
Needs: TypeAlias = Sequence[bool]
Pass: TypeAlias = Callable[..., Arrays]

OPERATIONS: list[Operation] = []


@dataclass(frozen=True)
class Operation:
    name: str
    options: type[Any]
    forward: Pass
    results: int
    """How many of forward's outputs are for the caller, with a gradient."""
    keep: Callable[[Arrays, Arrays], Arrays]
    """Picks, from forward's tensors and outputs, what backward takes after the gradients of the results."""
    backward: Pass
    gradients: tuple[int, ...] | Callable[[Any, Needs, Arrays, Arrays], Arrays]
    """For each of forward's leading tensors, the output of backward that is its gradient. Or a function of the options,
    the needs, what was kept and those outputs, for gradients that are views of them, which no operator may return."""
    obstacle: Callable[..., str | None] | None = None
    """Called like forward: why the kernels cannot serve these torch tensors, if they cannot."""
    details: int = 0
    """How many more outputs the caller gets, with no gradient. The rest serve only the backward pass."""
    zero_fills: bool = True
    """Whether a result that nothing used gets a gradient of zeros, rather than None."""

    def __post_init__(self) -> None:
        OPERATIONS.append(self)


def keep_inputs(tensors: Arrays, outputs: Arrays) -> Arrays:
    return tensors


def tensor_names(function: Pass) -> list[str]:
    return list(function.__annotations__)[3:-1]


def spelled_out(tensors: Sequence[str], outputs: int) -> Callable[[Pass], Pass]:
    """For a pass that takes `*tensors`: annotates it as if it named each, and all were optional."""

    def annotate(function: Pass) -> Pass:
        leading = dict(list(function.__annotations__.items())[:3])
        returned = f"tuple[{', '.join(['Array | None'] * outputs)}]"
        function.__annotations__ = leading | dict.fromkeys(tensors, "Array | None") | {"return": returned}
        return function

    return annotate


def code_of(name: str, value: str, codes: Mapping[str, int]) -> int:
    """The C enumerator for a string option."""
    if not isinstance(value, str) or value not in codes:
        raise ValueError(f"{name} is {value!r}, but must be {' or '.join(map(repr, codes))}")
    return codes[value]


def reject_zero(name: str, value: float | None) -> None:
    """For options where the C API reads zero as absent."""
    if value == 0:
        raise ValueError(f"{name} is {value!r}, but must be positive or None")
