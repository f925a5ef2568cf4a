"""RMSNorm and LayerNorm, with an optional residual addition."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, overload

from fusedlm import _C
from fusedlm._ops.library import Library, library_of
from fusedlm._ops.operation import Array, Arrays, ArrayT, DType, Needs, Operation


class NormOptions(NamedTuple):
    eps: float
    offset: float
    centered: bool
    cast_before_weight: bool
    out_dtype: DType | None


def forward_pass(
    library: Library,
    options: NormOptions,
    needs: Needs,
    x: Array,
    residual: Array | None,
    weight: Array | None,
    bias: Array | None,
) -> tuple[Array, Array | None, Array | None]:
    eps, offset, centered, cast_before_weight, out_dtype = options
    if out_dtype is None and cast_before_weight and weight is not None and weight.dtype != x.dtype:
        out_dtype = library.float32
    y = library.empty_like(x, out_dtype)
    total = None if residual is None else library.empty_like(x)
    stats = library.empty(x, (math.prod(x.shape[:-1]), 2), library.float32) if True in needs else None
    library.launch(
        _C.norm_forward, x, residual, weight, bias, eps, offset, centered, cast_before_weight, y, total, stats
    )
    return y, total, stats


def _keep(tensors: Arrays, outputs: Arrays) -> Arrays:
    (x, _, weight, bias), (_, total, stats) = tensors, outputs
    return x if total is None else total, weight, bias, stats


def _backward(
    library: Library,
    options: NormOptions,
    needs: Needs,
    dy: Array,
    dsum: Array | None,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    stats: Array,
) -> tuple[Array, Array | None, Array | None]:
    dx = library.empty_like(x)
    dweight = library.empty_like(weight) if needs[2] else None
    dbias = library.empty_like(bias) if needs[3] else None
    scalars = options.offset, options.centered
    library.launch(_C.norm_backward, dy, dsum, x, None, weight, None, stats, *scalars, dx, dweight, dbias)
    return dx, dweight, dbias


_NORM = Operation("norm", NormOptions, forward_pass, results=2, keep=_keep, backward=_backward, gradients=(0, 0, 1, 2))


def _normalise(library: Library, options: NormOptions, x: Array, residual: Array, weight: Array, bias: Array) -> Any:
    if residual is None:
        return library.run(_NORM, options, x, None, weight, bias)[0]
    x, residual = library.autocast(x, residual, widest=True)
    outputs = library.run(_NORM, options, x, residual, weight, bias)
    return outputs[0], outputs[1]


@overload
def rms_norm(
    x: ArrayT,
    weight: ArrayT | None,
    eps: float = ...,
    *,
    offset: float = ...,
    residual: None = None,
    cast_before_weight: bool | None = ...,
    out_dtype: DType | None = ...,
) -> ArrayT: ...
@overload
def rms_norm(
    x: ArrayT,
    weight: ArrayT | None,
    eps: float = ...,
    *,
    offset: float = ...,
    residual: ArrayT,
    cast_before_weight: bool | None = ...,
    out_dtype: DType | None = ...,
) -> tuple[ArrayT, ArrayT]: ...
def rms_norm(
    x: ArrayT,
    weight: ArrayT | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    residual: ArrayT | None = None,
    cast_before_weight: bool | None = None,
    out_dtype: DType | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """`x / sqrt(mean(x²) + eps) * (weight + offset)`, over the last dimension.

    With `residual`, normalises `x + residual` and returns the result and that sum.

    `cast_before_weight` rounds the normalised value to x's dtype before the weight is applied, as Llama does; the
    result is then float32 if the two dtypes differ. Otherwise there is one rounding, to x's dtype, as in Gemma.
    The default is Llama's form when `offset` is zero. `out_dtype` overrides the result's dtype.
    """
    library = library_of("x", x)
    if cast_before_weight is None:
        cast_before_weight = offset == 0
    # Decoding makes this call on a single row several times a layer, and host time is all that it costs.
    usual = residual is None and out_dtype is None
    if usual and weight is not None and library.can_launch_at_once(x, weight) and weight.dtype is x.dtype:
        y = library.empty_like(x)
        scalars = eps, offset, False, cast_before_weight
        if not _C.norm_forward(x, None, weight, None, *scalars, y, copy=library.copy, threads=library.threads()):
            return y
    options = NormOptions(eps, offset, False, cast_before_weight, out_dtype)
    return _normalise(library, options, x, residual, weight, None)


@overload
def layer_norm(
    x: ArrayT,
    weight: ArrayT | None,
    bias: ArrayT | None,
    eps: float = ...,
    *,
    residual: None = None,
    out_dtype: DType | None = ...,
) -> ArrayT: ...
@overload
def layer_norm(
    x: ArrayT,
    weight: ArrayT | None,
    bias: ArrayT | None,
    eps: float = ...,
    *,
    residual: ArrayT,
    out_dtype: DType | None = ...,
) -> tuple[ArrayT, ArrayT]: ...
def layer_norm(
    x: ArrayT,
    weight: ArrayT | None,
    bias: ArrayT | None,
    eps: float = 1e-5,
    *,
    residual: ArrayT | None = None,
    out_dtype: DType | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last dimension.

    With `residual`, normalises `x + residual` and returns the result and that sum. Unless `out_dtype` is given, the
    result has x's dtype, or float32 under CUDA autocast as torch's has.
    """
    library = library_of("x", x)
    if out_dtype is None and library.autocast_dtype(x) is not None and library.is_cuda(x):
        out_dtype = library.float32
    return _normalise(library, NormOptions(eps, 0.0, True, False, out_dtype), x, residual, weight, bias)
