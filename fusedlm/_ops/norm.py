"""RMSNorm and LayerNorm, with an optional residual addition."""

import math
from typing import Any, overload

from fusedlm import _C
from fusedlm._ops.library import library_of
from fusedlm._ops.operation import Array, ArrayT, DType, Library, Named, Needs, Operation, Pass, widened


def _result(library: Library, given: Named) -> Array:
    x, weight, dtype = given["x"], given["weight"], given["out_dtype"]
    if dtype is None and given.get("cast_before_weight") and weight is not None and weight.dtype != x.dtype:
        dtype = library.float32
    return library.empty_like(x, dtype)


def _outputs(library: Library, needs: Needs, given: Named) -> Named:
    x = given["x"]
    return {
        "y": _result(library, given),
        "sum": None if given.get("residual") is None else library.empty_like(x),
        "stats": library.empty(x, (math.prod(x.shape[:-1]), 2), library.float32) if needs else None,
    }


def _keep(known: Named) -> Named:
    """What was normalised or, as with apex's `memory_efficient`, the output. The bias is read only with that."""
    if known.get("keeps_output"):
        return {"x": None, "x_dtype": known["x"].dtype}
    return {"x": known["x"] if known["sum"] is None else known["sum"], "y": None}


def _gradients(library: Library, needs: Needs, given: Named) -> Named:
    x = given["x"]
    return {
        "dx": library.empty_like(given["y"], given["x_dtype"]) if x is None else library.empty_like(x),
        "dweight": library.empty_like(given["weight"]) if "weight" in needs else None,
        "dbias": library.empty_like(given["bias"]) if "bias" in needs else None,
        "bias": given["bias"] if x is None else None,
    }


def stock_norm(x: Array, weight: Array | None, bias: Array | None, eps: float, **options: Any) -> tuple[Array, Array]:
    """The result, and what was normalised."""
    import torch

    total = x if options.get("residual") is None else x + options["residual"]
    y, dtype = widened(total), total.dtype
    if options.get("centered"):
        y = y - y.mean(-1, keepdim=True)
    y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()
    if options.get("cast_before_weight"):
        y = y.to(dtype)
        dtype = dtype if weight is None else torch.promote_types(dtype, weight.dtype)
    if weight is not None:
        y = y * (widened(weight) + options.get("weight_offset", 0.0))
    if bias is not None:
        y = y + bias
    return y.to(options.get("out_dtype") or dtype), total


NORM = Operation(
    "norm",
    Pass("norm_forward", _outputs, out_dtype="ScalarType", keeps_output="bool"),
    Pass("norm_backward", _gradients, x_dtype="ScalarType"),
    results={"y": "dy", "sum": "dsum"},
    reference=stock_norm,
    gradients={"residual": "dx"},
    keep=_keep,
)


def normalise(
    library: Library, x: Array, weight: Array, bias: Array, out_dtype: DType, residual: Array = None, **options: Any
) -> Any:
    """`options` are norm_forward's. With a residual, the sum is returned too."""
    if residual is not None:
        x, residual = library.autocast(x, residual, widest=True)
    options |= {"x": x, "residual": residual, "weight": weight, "bias": bias, "out_dtype": out_dtype}
    # Decoding makes this call on a single row several times a layer, and host time is all that it costs.
    if residual is None and library.can_launch_at_once(x, weight, bias):
        y = options["y"] = _result(library, options)
        if not _C.norm_forward(options, copy=library.copy, threads=library.threads()):
            return y
    outputs = library.run(NORM, options)
    return outputs[0] if residual is None else outputs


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
    options = {"eps": eps, "weight_offset": offset, "cast_before_weight": cast_before_weight}
    return normalise(library, x, weight, None, out_dtype, residual, **options)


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
    return normalise(library, x, weight, bias, out_dtype, residual, eps=eps, centered=True)
