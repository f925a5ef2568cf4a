"""NumPy as a Library, and the choice between it and torch, which is loaded on first use."""

import os
import sys
from collections.abc import Sequence

import numpy

from fusedlm._ops.operation import SEEDS, Array, Arrays, DType, Library, Matrix, Named, Operation


class NumPy(Library):
    array_type = numpy.ndarray
    float32 = numpy.float32
    int32 = numpy.int32
    uint8 = numpy.uint8

    def run(self, operation: Operation, given: Named) -> Arrays:
        self.check_types(operation, given)
        return tuple(map(operation.forward.run(self, (), given).get, operation.returned))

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
        if torch:
            return torch.get_num_threads()
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def draw_seed(self, beside: Array) -> Array:
        return numpy.random.randint(SEEDS, size=1, dtype=numpy.int64)


_NUMPY = NumPy()


def library_of(name: str, array: object) -> Library:
    """The library that an operation's first argument belongs to."""
    if isinstance(array, numpy.ndarray):
        return _NUMPY
    import fusedlm._ops.torch_library as bridge  # a third of the cost of `from ... import`

    if not isinstance(array, bridge.Tensor):
        raise TypeError(f"{name} is of type {type(array).__name__}, but must be a torch.Tensor or a numpy.ndarray")
    return bridge.TORCH
