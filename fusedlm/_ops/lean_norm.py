"""A norm that keeps its output for the backward pass, not its input: apex's `memory_efficient`."""

from __future__ import annotations

from typing import NamedTuple

from fusedlm import _C
from fusedlm._ops.library import Library, library_of
from fusedlm._ops.norm import NormOptions, forward_pass
from fusedlm._ops.operation import Array, Arrays, DType, Needs, Operation


class LeanNormOptions(NamedTuple):
    eps: float
    centered: bool
    in_dtype: DType
    out_dtype: DType

    def ordinary(self) -> NormOptions:
        return NormOptions(self.eps, 0.0, self.centered, False, self.out_dtype)


def _forward(
    library: Library, options: LeanNormOptions, needs: Needs, x: Array, weight: Array | None, bias: Array | None
) -> tuple[Array, Array | None]:
    y, _, stats = forward_pass(library, options.ordinary(), needs, x, None, weight, bias)
    return y, stats


def _keep(tensors: Arrays, outputs: Arrays) -> Arrays:
    return *outputs, *tensors[1:]


def _backward(
    library: Library,
    options: LeanNormOptions,
    needs: Needs,
    dy: Array,
    y: Array,
    stats: Array,
    weight: Array | None,
    bias: Array | None,
) -> tuple[Array, Array | None, Array | None]:
    dx = library.empty_like(y, options.in_dtype)
    dweight = library.empty_like(weight) if needs[1] else None
    dbias = library.empty_like(bias) if needs[2] else None
    library.launch(_C.norm_backward, dy, None, None, y, weight, bias, stats, 0.0, options.centered, dx, dweight, dbias)
    return dx, dweight, dbias


_LEAN_NORM = Operation(
    "lean_norm", LeanNormOptions, _forward, results=1, keep=_keep, backward=_backward, gradients=(0, 1, 2)
)


def lean_norm(
    x: Array, weight: Array | None, bias: Array | None, eps: float, centered: bool, out_dtype: DType
) -> Array:
    """LayerNorm if `centered`, else RMSNorm with one rounding."""
    options = LeanNormOptions(eps, centered, x.dtype, out_dtype)
    return library_of("x", x).run(_LEAN_NORM, options, x, weight, bias)[0]
