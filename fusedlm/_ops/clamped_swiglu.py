"""The clamped SwiGLU of gpt-oss's experts and their kin. Patched models use it; it is not public."""

from __future__ import annotations

from typing import NamedTuple

from fusedlm import _C
from fusedlm._ops.library import Library, library_of
from fusedlm._ops.operation import Array, ArrayT, Needs, Operation, keep_inputs


class ClampOptions(NamedTuple):
    limit: float
    sharpness: float
    up_offset: float
    interleaved: bool
    inclusive: bool  # an input exactly on its limit keeps its gradient, as in some releases of torch's clamp


def _forward(library: Library, options: ClampOptions, needs: Needs, x: Array) -> tuple[Array]:
    y = library.empty(x, (*x.shape[:-1], *(size // 2 for size in x.shape[-1:])), x.dtype)
    library.launch(_C.clamped_swiglu_forward, x, *options, y)
    return (y,)


def _backward(library: Library, options: ClampOptions, needs: Needs, dy: Array, x: Array) -> tuple[Array]:
    dx = library.empty_like(x)
    library.launch(_C.clamped_swiglu_backward, dy, x, *options, dx)
    return (dx,)


_CLAMPED_SWIGLU = Operation(
    "clamped_swiglu", ClampOptions, _forward, results=1, keep=keep_inputs, backward=_backward, gradients=(0,)
)


def clamped_swiglu(x: ArrayT, options: ClampOptions) -> ArrayT:
    """`g * sigmoid(sharpness * g) * (clamp(up, -limit, limit) + up_offset)`, with `g = min(gate, limit)`.

    Gate and up are the halves of x's last dimension or, if `interleaved`, its even and odd elements.
    """
    return library_of("x", x).run(_CLAMPED_SWIGLU, options, x)[0]
