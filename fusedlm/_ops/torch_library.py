"""Torch as a Library, and the choice of a route for each call.

From the cheapest: straight to C; through an autograd.Function when a gradient is wanted; through the registered
operator when something is recording the call; and to stock PyTorch, with a warning, when the kernels cannot serve.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor as Tensor  # `library_of` takes it from here

from fusedlm import _C
from fusedlm._compat import torch as compat
from fusedlm._fallback import (
    Unsupported,
    UnsupportedTypeError,
    UnsupportedValueError,
    run_while_tracing,
    warn_of_fallback,
)
from fusedlm._ops import autograd as _autograd
from fusedlm._ops.operation import (
    OPERATIONS,
    REGISTRARS,
    SEEDS,
    Array,
    Arrays,
    DType,
    Library,
    Matrix,
    Named,
    Operation,
    check_ranges,
)

KERNEL_DTYPES = (torch.bfloat16, torch.float32, torch.float16)
_KNOWN_TYPES = (*_autograd.PLAIN_TYPES, *compat.STAND_IN_TYPES)
_cuda_obstacles: dict[int, str] = {}


@run_while_tracing
def _cuda_obstacle(index: int) -> str:
    if index not in _cuda_obstacles:
        _cuda_obstacles[index] = _C.cuda_obstacle(index) or ""
    return _cuda_obstacles[index]


def _device_obstacle(tensor: Any) -> str | None:
    if tensor.is_cuda:
        return _cuda_obstacle(tensor.get_device())
    return None if tensor.is_cpu else f"there are no kernels for the {tensor.device.type} device"


def obstacle(*tensors: Tensor | None) -> str | None:
    """Why the kernels cannot take these tensors just now, or None if they can."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _KNOWN_TYPES:
            return f"{type(tensor).__name__} is a tensor subclass, whose meaning the kernels cannot know"
        if reason := _device_obstacle(tensor):
            return reason
    if compat.is_transformed():
        return "the kernels have no rules for torch.func transforms or forward-mode derivatives"
    if compat.jit_tracing_state():
        return "torch.jit.trace cannot record the kernels"
    return None


def float_obstacle(x: Tensor) -> str | None:
    """`obstacle`, for a tensor that a kernel would do arithmetic on."""
    return obstacle(x) if x.dtype in KERNEL_DTYPES else f"there are no kernels for {x.dtype}"


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, in which the host must not wait for the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def require_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def run_reference(operation: Operation, given: Named, reason: str) -> Arrays:
    """The operation in plain PyTorch, with a warning that gives the reason."""
    if operation.reference is None:
        raise UnsupportedValueError(f"{operation.name} cannot run: {reason}")
    check_ranges(**given)
    warn_of_fallback(reason)
    return operation.reference(**given)


class Torch(Library):
    array_type = Tensor
    float32 = torch.float32
    int32 = torch.int32
    uint8 = torch.uint8

    def run(self, operation: Operation, given: Named) -> Arrays:
        forward, needs = operation.forward, []
        tensors = [*map(given.get, forward.tensors)]
        direct = _autograd.can_call_directly(tensors)
        if not direct:
            self.check_types(operation, given)
        if torch.is_grad_enabled():
            needs = [name for name, value in given.items() if isinstance(value, Tensor) and value.requires_grad]
            for name in needs:
                if name in forward.scalars:  # the kernels would read it as a number, and give it no gradient
                    raise UnsupportedTypeError(f"{name} is a tensor that requires a gradient, but must be a number")

        # The kernels themselves check that the others are on the first tensor's device.
        if reason := _device_obstacle(tensors[0]) if direct else obstacle(*tensors):
            return run_reference(operation, given, reason)
        if operation.require:
            try:
                operation.require(needs, given)
            except Unsupported as refusal:
                return run_reference(operation, given, refusal.args[0])
        if direct and needs:
            return _FUNCTIONS[operation.name](*tensors, needs, given)
        outputs = forward.run(self, needs, given) if direct else _autograd.dispatch(operation, forward, needs, given)
        return tuple(map(outputs.get, operation.returned))

    def can_launch_at_once(self, *arrays: Array | None) -> bool:
        return not torch.is_grad_enabled() and _autograd.can_call_directly(arrays) and not _device_obstacle(arrays[0])

    def empty(self, beside: Array, shape: Sequence[int], dtype: DType) -> Array:
        # Torch takes half as long again with a tuple.
        return beside.new_empty(*shape, dtype=dtype) if shape else beside.new_empty((), dtype=dtype)

    def workspace(self, beside: Array, size: int) -> Array:
        return beside.new_empty(size, dtype=torch.uint8)

    def empty_like(self, model: Array, dtype: DType | None = None) -> Array:
        if (dtype is None or dtype is model.dtype) and model.is_contiguous():
            return torch.empty_like(model)  # torch takes a third longer with keywords
        return torch.empty_like(model, dtype=dtype, memory_format=torch.contiguous_format)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.to(dtype)

    def view(self, matrix: Matrix) -> Array:
        memory, name, shape, strides = matrix
        return torch.frombuffer(memory, dtype=getattr(torch, name)).as_strided(shape, strides)

    threads = staticmethod(torch.get_num_threads)

    def draw_seed(self, beside: Array) -> Array:
        # Drawn on the device, so that checkpointing repeats it and each replay of a CUDA graph does not.
        return torch.randint(SEEDS, (1,), device=beside.device)

    def draw_seeds(self, beside: Array, count: int) -> Sequence[Array]:
        """In one launch."""
        return torch.randint(SEEDS, (count, 1), device=beside.device).unbind() if count else ()

    def is_cuda(self, array: Array) -> bool:
        return array.is_cuda

    def allows_tf32(self, array: Array) -> bool:
        return array.is_cuda and array.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def gemm_switches(self) -> dict[str, Any]:
        # cuBLASLt always reduces in float32 here, so of each pair of switches only the second matters.
        bfloat16, float16 = compat.bfloat16_reduction()[1], compat.float16_reduction()[1]
        if bfloat16 and float16:
            return {}
        return {"no_split_k": (not bfloat16) << 1 | (not float16) << 2}  # by their fl_dtype

    def is_deterministic(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()

    def autocast_dtype(self, array: Array) -> DType | None:
        if not compat.is_any_autocast_enabled():
            return None
        device = array.device.type
        enabled = device != "meta" and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if enabled else None

    def autocast(self, *arrays: Array | None, widest: bool = False) -> Arrays:
        dtype = self.autocast_dtype(arrays[0])
        if dtype is None:
            return arrays
        dtypes = [array.dtype if isinstance(array, Tensor) else None for array in arrays]
        if widest:
            if all(other in (None, dtypes[0]) for other in dtypes):
                return arrays
            dtype = torch.float32
        # What autocast would leave alone goes on unchanged, for the checks to name.
        return tuple(self.cast(a, dtype) if d in KERNEL_DTYPES else a for a, d in zip(arrays, dtypes, strict=True))

    def divide(self, loss: Array, count: Any) -> Array:
        # A scalar on the CPU divides anywhere, and copying it to a GPU would synchronise.
        if isinstance(count, Tensor) and not (count.is_cpu and count.ndim == 0):
            count = count.to(loss.device)
        return super().divide(loss, count)

    def matmul(self, a: Matrix, b: Matrix, c: Matrix, alpha: float, accumulate: bool) -> None:
        # Torch's CPU GEMMs cannot widen their output, and in float16 a sum could overflow before alpha shrinks it.
        # They can also take an alpha of NaN for one.
        if a[1] == c[1] != "float16" and not math.isnan(alpha):
            self.view(c).addmm_(self.view(a), self.view(b), beta=int(accumulate), alpha=alpha)
        else:
            with torch.autocast("cpu", enabled=False):
                super().matmul(a, b, c, alpha, accumulate)


class _ShapesOnly(Torch):
    """For fake tensors: a pass allocates its outputs and stops there."""

    def empty_like(self, model: Array, dtype: DType | None = None) -> Array:
        return model.new_empty(model.shape, dtype=dtype)  # asking about strides would add guards

    def launch(self, kernel: Callable[..., int], /, *arguments: Any, **named: Any) -> None:
        pass


TORCH = Torch()
_FUNCTIONS: dict[str, Callable[..., Arrays]] = {}


def _register(operation: Operation) -> None:
    _FUNCTIONS[operation.name] = _autograd.register(operation, TORCH, _ShapesOnly())


REGISTRARS.append(_register)
for _operation in tuple(OPERATIONS):
    _register(_operation)
