"""What the operations ask of an array library, and NumPy's answer. Torch's is in `_torch`, loaded on first use."""

from __future__ import annotations

import itertools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy

from fusedlm._ops.operation import Array, Arrays, DType, Operation, tensor_names

Matrix: TypeAlias = tuple[memoryview, str, tuple[int, int], tuple[int, int]]  # memory, dtype, shape, strides

SEEDS = 2**63 - 1
_TILE = 2048  # 16 MiB in float32: enough for BLAS's full speed, and little beside a chunk of logits


class Library(ABC):
    array_type: type[Any]
    float32: DType
    uint8: DType

    @abstractmethod
    def run(self, operation: Operation, options: Any, *tensors: Array | None) -> Arrays:
        """The operation's results, possibly followed by other outputs."""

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

    def can_launch_at_once(self, *arrays: Array) -> bool:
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
        """The dtype of matrix products on the array's device, if autocast is on there."""
        return None

    def autocast(self, *arrays: Array | None, widest: bool = False) -> Arrays:
        """The arrays as autocast would hand them to a matrix product or, with `widest`, to an addition."""
        return arrays

    def divide(self, loss: Array, count: Any) -> Array:
        return self.cast(loss / count, loss.dtype)

    def require(self, name: str, value: object) -> None:
        if not isinstance(value, self.array_type):
            needed = f"{self.array_type.__module__}.{self.array_type.__name__}"
            raise TypeError(f"{name} is of type {type(value).__name__}, but must be a {needed} like the first argument")

    def check_types(self, operation: Operation, tensors: Arrays) -> None:
        for position, tensor in enumerate(tensors):
            if tensor is not None and not isinstance(tensor, self.array_type):
                self.require(tensor_names(operation.forward)[position], tensor)

    def workspace(self, beside: Array, size: int) -> Array:
        return self.empty(beside, (size,), self.uint8)

    def launch(self, kernel: Callable[..., int], /, *arguments: Any, **named: Any) -> None:
        """Runs the kernel, with the workspace and the contiguous copies that it asks for."""
        supplies = {"allocate": self.workspace, "copy": self.copy, "matmul": self.matmul}
        kernel(*arguments, **named, **supplies, threads=self.threads(), **self.gemm_switches())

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


class NumPy(Library):
    array_type = numpy.ndarray
    float32 = numpy.float32
    uint8 = numpy.uint8

    def run(self, operation: Operation, options: Any, *tensors: Array | None) -> Arrays:
        self.check_types(operation, tensors)
        return operation.forward(self, options, (False,) * len(tensors), *tensors)

    def empty(self, beside: Array, shape: Sequence[int], dtype: DType) -> Array:
        return numpy.empty(shape, dtype)

    def empty_like(self, model: Array, dtype: DType | None = None) -> Array:
        return numpy.empty(model.shape, model.dtype if dtype is None else dtype)

    def cast(self, array: Array, dtype: DType) -> Array:
        return numpy.asarray(array, dtype)

    def view(self, matrix: Matrix) -> Array:
        memory, name, shape, strides = matrix
        dtype = numpy.dtype(name)
        return numpy.ndarray(shape, dtype, memory, strides=[stride * dtype.itemsize for stride in strides])

    def threads(self) -> int:
        torch = sys.modules.get("torch")
        return torch.get_num_threads() if torch else _usable_cores()

    def draw_seed(self, beside: Array) -> Array:
        return numpy.random.randint(SEEDS, size=1, dtype=numpy.int64)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_NUMPY = NumPy()


def library_of(name: str, array: object) -> Library:
    """The library that an operation's first argument belongs to."""
    if isinstance(array, numpy.ndarray):
        return _NUMPY
    import fusedlm._ops.torch_library as bridge  # a third of the cost of `from ... import`

    if not isinstance(array, bridge.Tensor):
        raise TypeError(f"{name} is of type {type(array).__name__}, but must be a torch.Tensor or a numpy.ndarray")
    return bridge.TORCH
