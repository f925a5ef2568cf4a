"""How an operation describes itself, once, for NumPy, autograd and torch.compile, and what it asks of an array library.

Arguments go by the names in the kernel's table in C, which also says what a pass takes, what it writes and what the
backward pass must be kept. By default the gradient of `x` is named `dx`.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from fusedlm import _C
from fusedlm._fallback import UnsupportedTypeError, UnsupportedValueError

if TYPE_CHECKING:
    import numpy
    import torch

ArrayT = TypeVar("ArrayT", bound="torch.Tensor | numpy.ndarray[Any, Any]")
Array: TypeAlias = Any  # a tensor or an array, whichever the Library at hand deals in
DType: TypeAlias = Any
Arrays: TypeAlias = tuple[Any, ...]  # None stands for an absent one
Named: TypeAlias = dict[str, Any]  # arguments, of which any that is left out is None
Needs: TypeAlias = Collection[str]  # the forward pass's tensors that want a gradient
Prepare: TypeAlias = Callable[["Library", Needs, Named], Named]
Matrix: TypeAlias = tuple[memoryview, str, tuple[int, int], tuple[int, int]]  # memory, dtype, shape, strides

SEEDS = 2**63 - 1
OPERATIONS: list[Operation] = []
REGISTRARS: list[Callable[[Operation], None]] = []  # each is handed every operation that is defined from then on
_TILE = 2048  # 16 MiB in float32: enough for BLAS's full speed, and little beside a chunk of logits


class Pass:
    """One launch of a kernel. `prepare` allocates its outputs, and works out what the caller does not give.

    `extras` are arguments for `prepare` alone, each with its type in a torch.library schema. With no kernel, `prepare`
    does all the work, and `outputs` names what it returns.
    """

    operator: str  # its name in torch.ops.fusedlm

    def __init__(self, kernel: str | None, prepare: Prepare, outputs: tuple[str, ...] = (), **extras: Any) -> None:
        self.kernel, self.prepare = kernel, prepare
        table = _C.parameters(kernel) if kernel else []
        inputs = {name: kind for name, kind, access, _ in table if access == "in"} | extras
        self.tensors = tuple(name for name, kind in inputs.items() if kind == "Tensor")
        self.scalars = {name: kind for name, kind in inputs.items() if kind != "Tensor"}
        self.outputs = outputs or tuple(name for name, _, access, _ in table if access == "out")

    def run(self, library: Library, needs: Needs, given: Named) -> Named:
        """Adds the outputs to what was given, and returns that."""
        given |= self.prepare(library, needs, given)
        if self.kernel:
            library.launch(getattr(_C, self.kernel), given)
        return given


@dataclass(eq=False)
class Operation:
    name: str
    forward: Pass
    backward: Pass
    results: Mapping[str, str]
    """The outputs that the caller gets, each with the name under which the backward pass takes its gradient."""
    reference: Callable[..., Arrays] | None = None
    """The results and the details in plain PyTorch, for arguments that the kernels cannot take."""
    details: tuple[str, ...] = ()
    """More outputs for the caller, with no gradient. The rest serve only the backward pass."""
    gradients: Mapping[str, str] = field(default_factory=dict)
    """For a tensor whose gradient has another name than the default, that output of the backward pass."""
    keep: Callable[[Named], Named] | None = None
    """What to change among the forward pass's arguments before the backward pass takes those that it names."""
    require: Callable[[Needs, Named], None] | None = None
    """Raises Unsupported for torch tensors that only the reference can serve."""

    def __post_init__(self) -> None:
        self.returned = *self.results, *self.details
        self.forward.operator, self.backward.operator = self.name, f"{self.name}_backward"
        OPERATIONS.append(self)
        for register in REGISTRARS:
            register(self)


class Library(ABC):
    array_type: type[Any]
    float32: DType
    int32: DType
    uint8: DType

    @abstractmethod
    def run(self, operation: Operation, given: Named) -> Arrays:
        """The operation's results, then its details."""

    @abstractmethod
    def empty(self, beside: Array, shape: Sequence[int], dtype: DType) -> Array:
        """A contiguous array on the device of `beside`."""

    @abstractmethod
    def empty_like(self, model: Array, dtype: DType | None = None) -> Array:
        """Contiguous, whatever the model's strides."""

    @abstractmethod
    def cast(self, array: Array, dtype: DType) -> Array: ...

    @abstractmethod
    def view(self, matrix: Matrix) -> Array: ...

    @abstractmethod
    def threads(self) -> int: ...

    @abstractmethod
    def draw_seed(self, beside: Array) -> Array:
        """A random int64 [1], from the library's global generator for the device of `beside`."""

    def can_launch_at_once(self, *arrays: Array | None) -> bool:
        """True only if `run` would do nothing but call the forward pass, so that a caller in a hurry may skip it."""
        return False

    def is_cuda(self, array: Array) -> bool:
        return False

    def allows_tf32(self, array: Array) -> bool:
        return False

    def gemm_switches(self) -> dict[str, Any]:
        """Keywords for a kernel that pass the library's global settings on to cuBLASLt; none for the defaults."""
        return {}

    def is_deterministic(self) -> bool:
        return False

    def autocast_dtype(self, array: Array) -> DType | None:
        """The dtype of GEMMs on the array's device, if autocast is on there."""
        return None

    def autocast(self, *arrays: Array | None, widest: bool = False) -> Arrays:
        """The arrays as autocast would hand them to a GEMM or, with `widest`, to an addition."""
        return arrays

    def divide(self, loss: Array, count: Any) -> Array:
        return self.cast(loss / count, loss.dtype)

    def require(self, name: str, value: object) -> None:
        if not isinstance(value, self.array_type):
            needed = f"{self.array_type.__module__}.{self.array_type.__name__}"
            kind = type(value).__name__
            raise UnsupportedTypeError(f"{name} is of type {kind}, but must be a {needed} like the first argument")

    def check_types(self, operation: Operation, given: Named) -> None:
        for name in operation.forward.tensors:
            if given.get(name) is not None:
                self.require(name, given[name])

    def workspace(self, beside: Array, size: int) -> Array:
        return self.empty(beside, (size,), self.uint8)

    def launch(self, kernel: Callable[..., int], /, *arguments: Any, **named: Any) -> None:
        """Runs the kernel on keywords or a dict, with the workspace and the contiguous copies that it asks for."""
        named |= self.gemm_switches()
        kernel(*arguments, **named, allocate=self.workspace, copy=self.copy, matmul=self.matmul, threads=self.threads())

    def copy(self, array: Array) -> Array:
        copy = self.empty_like(array)
        copy[...] = array
        return copy

    def matmul(self, a: Matrix, b: Matrix, c: Matrix, alpha: float, accumulate: bool) -> None:
        """The CPU kernels' callback: c = alpha a b, or c += alpha a b, summed in float32 a tile at a time."""
        left, right, out = self.view(a), self.view(b), self.view(c)
        rows, cols, depths = ([slice(i, i + _TILE) for i in range(0, n, _TILE)] for n in (*out.shape, len(right)))
        for row, col in itertools.product(rows, cols):
            total = alpha * sum(
                self.cast(left[row, depth], self.float32) @ self.cast(right[depth, col], self.float32)
                for depth in depths
            )
            out[row, col] = total + out[row, col] if accumulate else total


# ---- Options ----

_POSITIVE = "positive and finite", lambda value: 0 < value < math.inf
_NOT_NEGATIVE = "finite and not negative", lambda value: 0 <= value < math.inf
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    **dict.fromkeys(("eps", "z_loss"), _NOT_NEGATIVE),
    **dict.fromkeys(("scale", "logit_scale", "softcap", "temperature"), _POSITIVE),
    "window": ("positive", lambda value: value > 0),
    "label_smoothing": ("between 0 and 1", lambda value: 0 <= value <= 1),
    "dropout": ("at least 0 and below 1", lambda value: 0 <= value < 1),
}


def check_ranges(**options: Any) -> None:
    """For options that no kernel will check as they are. A reference would give NaN, zeros or a plausible number."""
    for name, value in options.items():
        if name in _RANGES and isinstance(value, (int, float)) and not _RANGES[name][1](value):
            raise UnsupportedValueError(f"{name} is {value:g}, but must be {_RANGES[name][0]}")


def reject_zero(name: str, value: float | None) -> None:
    """For options where the C API reads zero as absent."""
    if value == 0:
        raise UnsupportedValueError(f"{name} is {value!r}, but must be positive or None")


def code_of(name: str, value: str, codes: Mapping[str, int]) -> int:
    """The C enumerator for a string option."""
    if not isinstance(value, str) or value not in codes:
        raise ValueError(f"{name} is {value!r}, but must be {' or '.join(map(repr, codes))}")
    return codes[value]


def named(options: Any) -> Named:
    """A NamedTuple's `_asdict()`, in a form that every release of Dynamo traces."""
    return dict(zip(options._fields, options, strict=True))


def widened(x: Array) -> Array:
    """For a reference: the tensor in float32, unless it is in float64."""
    return x if x.dtype.itemsize == 8 else x.float()
