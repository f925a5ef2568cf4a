"""SwiGLU, GeGLU and GELU."""

from fusedlm._ops.library import library_of
from fusedlm._ops.operation import Array, ArrayT, Library, Named, Needs, Operation, Pass, code_of

SILU, GELU_TANH, GELU_ERF, RELU, RELU_SQUARED = FUNCTIONS = range(5)
_GELUS = {"tanh": GELU_TANH, "none": GELU_ERF}


def _outputs(library: Library, needs: Needs, given: Named) -> Named:
    return {"y": library.empty_like(given["gate"])}


def _gradients(library: Library, needs: Needs, given: Named) -> Named:
    up = given["up"]
    return {"dgate": library.empty_like(given["gate"]), "dup": None if up is None else library.empty_like(up)}


def stock_activation(function: int, gate: Array, up: Array | None = None) -> Array:
    import torch.nn.functional as F

    if function in (RELU, RELU_SQUARED):
        y = F.relu(gate) if function == RELU else F.relu(gate).square()
    else:
        y = F.silu(gate) if function == SILU else F.gelu(gate, approximate="tanh" if function == GELU_TANH else "none")
    return y if up is None else y * up


def _reference(**given: Array) -> tuple[Array]:
    return (stock_activation(**given),)


_ACTIVATION = Operation(
    "activation", Pass("activation_forward", _outputs), Pass("activation_backward", _gradients), {"y": "dy"}, _reference
)


def gated(function: int, gate: ArrayT, up: ArrayT) -> ArrayT:
    library = library_of("gate", gate)
    library.require("up", up)
    gate, up = library.autocast(gate, up, widest=True)
    return library.run(_ACTIVATION, {"gate": gate, "up": up, "function": function})[0]


def swiglu(gate: ArrayT, up: ArrayT) -> ArrayT:
    """`silu(gate) * up`, for two tensors of one shape and dtype."""
    return gated(SILU, gate, up)


def geglu(gate: ArrayT, up: ArrayT, *, approximate: str = "tanh") -> ArrayT:
    """`gelu(gate) * up`, for two tensors of one shape and dtype. `approximate` is "tanh" or "none"."""
    return gated(code_of("approximate", approximate, _GELUS), gate, up)


def gelu(x: ArrayT, *, approximate: str = "none") -> ArrayT:
    """The Gaussian error linear unit. `approximate` is "none" or "tanh"."""
    return library_of("x", x).run(_ACTIVATION, {"gate": x, "function": code_of("approximate", approximate, _GELUS)})[0]
