"""SwiGLU, GeGLU and GELU."""

from __future__ import annotations

from typing import NamedTuple

from fusedlm import _C
from fusedlm._ops.library import Library, library_of
from fusedlm._ops.operation import Array, ArrayT, Needs, Operation, code_of, keep_inputs

SILU, GELU_TANH, GELU_ERF, RELU, RELU_SQUARED = range(5)
_GELUS = {"tanh": GELU_TANH, "none": GELU_ERF}


class ActivationOptions(NamedTuple):
    function: int


def _forward(library: Library, options: ActivationOptions, needs: Needs, gate: Array, up: Array | None) -> tuple[Array]:
    y = library.empty_like(gate)
    library.launch(_C.activation_forward, gate, up, options.function, y)
    return (y,)


def _backward(
    library: Library, options: ActivationOptions, needs: Needs, dy: Array, gate: Array, up: Array | None
) -> tuple[Array, Array | None]:
    dgate = library.empty_like(gate)
    dup = None if up is None else library.empty_like(up)
    library.launch(_C.activation_backward, dy, gate, up, options.function, dgate, dup)
    return dgate, dup


_ACTIVATION = Operation(
    "activation", ActivationOptions, _forward, results=1, keep=keep_inputs, backward=_backward, gradients=(0, 1)
)


def _gated(function: int, gate: ArrayT, up: ArrayT) -> ArrayT:
    library = library_of("gate", gate)
    library.require("up", up)
    return library.run(_ACTIVATION, ActivationOptions(function), *library.autocast(gate, up, widest=True))[0]


def swiglu(gate: ArrayT, up: ArrayT) -> ArrayT:
    """`silu(gate) * up`, for two tensors of one shape and dtype."""
    return _gated(SILU, gate, up)


def geglu(gate: ArrayT, up: ArrayT, *, approximate: str = "tanh") -> ArrayT:
    """`gelu(gate) * up`, for two tensors of one shape and dtype. `approximate` is "tanh" or "none"."""
    return _gated(code_of("approximate", approximate, _GELUS), gate, up)


def gelu(x: ArrayT, *, approximate: str = "none") -> ArrayT:
    """The Gaussian error linear unit. `approximate` is "none" or "tanh"."""
    options = ActivationOptions(code_of("approximate", approximate, _GELUS))
    return library_of("x", x).run(_ACTIVATION, options, x, None)[0]
