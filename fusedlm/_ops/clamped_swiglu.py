"""The clamped SwiGLU of gpt-oss's experts and their kin. Patched models use it; it is not public."""

from typing import NamedTuple

from fusedlm._ops.library import library_of
from fusedlm._ops.operation import Array, ArrayT, Library, Named, Needs, Operation, Pass, named


class ClampOptions(NamedTuple):
    limit: float
    sharpness: float
    up_offset: float
    interleaved: bool
    inclusive: bool  # an input exactly on its limit keeps its gradient, as in some releases of torch's clamp


def _outputs(library: Library, needs: Needs, given: Named) -> Named:
    x = given["x"]
    return {"y": library.empty(x, (*x.shape[:-1], *(size // 2 for size in x.shape[-1:])), x.dtype)}


def stock_clamped_swiglu(x: Array, options: ClampOptions) -> Array:
    gate, up = (x[..., ::2], x[..., 1::2]) if options.interleaved else x.chunk(2, dim=-1)
    gate, up = gate.clamp(max=options.limit), up.clamp(-options.limit, options.limit)
    return gate * (options.sharpness * gate).sigmoid() * (up + options.up_offset)


_CLAMPED_SWIGLU = Operation(
    "clamped_swiglu",
    Pass("clamped_swiglu_forward", _outputs),
    Pass("clamped_swiglu_backward", lambda library, needs, given: {"dx": library.empty_like(given["x"])}),
    results={"y": "dy"},
    reference=lambda x, **options: (stock_clamped_swiglu(x, ClampOptions(**options)),),
)


def clamped_swiglu(x: ArrayT, options: ClampOptions) -> ArrayT:
    """`g * sigmoid(sharpness * g) * (clamp(up, -limit, limit) + up_offset)`, with `g = min(gate, limit)`.

    Gate and up are the halves of x's last dimension or, if `interleaved`, its even and odd elements.
    """
    return library_of("x", x).run(_CLAMPED_SWIGLU, {"x": x, **named(options)})[0]
