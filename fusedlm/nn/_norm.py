"""apex's norms, with its arguments and those of its Megatron wrappers, over kernels that take one dimension."""

import numbers
import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.norm import NORM, normalise
from fusedlm._ops.torch_library import TORCH, is_capturing, run_reference
from fusedlm.nn._sequence_parallel import MarkedModule

Shape: TypeAlias = int | Sequence[int]


def _as_sizes(normalized_shape: Shape) -> tuple[int, ...]:
    if isinstance(normalized_shape, (numbers.Integral, torch.SymInt)):
        return (operator.index(normalized_shape),)
    if not isinstance(normalized_shape, Iterable):
        raise TypeError(f"normalized_shape is {normalized_shape!r}, but must be an int or a sequence of ints")
    if not (sizes := tuple(normalized_shape)):
        raise ValueError("normalized_shape is empty, but must have at least one dimension")
    return sizes


def _is_invertible(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether `(y - bias) / weight` is good to a few roundings. Read anew: `.data` writes leave no version behind."""
    if not can_call_directly((weight, bias)) or weight.is_meta or is_capturing() or not dtype.is_floating_point:
        return False
    least = torch.finfo(dtype).tiny ** 0.5
    return bool((weight.abs() > (least if bias is None else least + bias.to(weight.device).abs() / 4)).all())


def _normalise(
    input: Tensor, weight: Any, bias: Any, shape: Shape, eps: float, lean: bool, centered: bool, mixed: bool = False
) -> Tensor:
    """LayerNorm if `centered`, else RMSNorm. The result has the weight's dtype if `mixed`, else the input's."""
    sizes = _as_sizes(shape)
    if not isinstance(input, Tensor):
        raise TypeError(f"input is of type {type(input).__name__}, but must be a torch.Tensor")
    if input.shape[-len(sizes) :] != sizes:
        raise ValueError(f"input has shape {list(input.shape)}, but must end in normalized_shape {list(sizes)}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and getattr(parameter, "shape", None) != sizes:
            TORCH.require(name, parameter)
            raise ValueError(f"{name} has shape {list(parameter.shape)}, but normalized_shape is {list(sizes)}")

    x, weight, bias = TORCH.autocast(input, weight, bias)
    if len(sizes) > 1:
        x, weight, bias = (None if tensor is None else tensor.flatten(-len(sizes)) for tensor in (x, weight, bias))
    dtype = weight.dtype if mixed and weight is not None else x.dtype

    # apex serves these two cases, which fusedlm.functional would refuse.
    exporting = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    if exporting or any(tensor is not None and tensor.dtype == torch.float64 for tensor in (x, weight, bias)):
        reason = "ONNX cannot record the kernels" if exporting else "there are no kernels for torch.float64"
        given = {"x": x, "weight": weight, "bias": bias, "eps": eps, "centered": centered, "out_dtype": dtype}
        y = run_reference(NORM, given, reason)[0]
    elif lean and torch.is_grad_enabled() and (weight is None or _is_invertible(weight, bias, dtype)):
        y = normalise(TORCH, x, weight, bias, dtype, eps=eps, centered=centered, keeps_output=True)
    else:
        y = normalise(TORCH, x, weight, bias, dtype, eps=eps, centered=centered)
    return y.view(input.shape) if len(sizes) > 1 else y


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`FusedLayerNorm` with no parameters."""
    return _normalise(input, None, None, normalized_shape, eps, memory_efficient, centered=True)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """`FusedLayerNorm` with these parameters."""
    return _normalise(input, weight, bias, normalized_shape, eps, memory_efficient, centered=True)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """`MixedFusedLayerNorm` with these parameters."""
    return _normalise(input, weight, bias, normalized_shape, eps, memory_efficient, centered=True, mixed=True)


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    """`FusedRMSNorm` with no weight."""
    return _normalise(input, None, None, normalized_shape, eps, memory_efficient, centered=False)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`FusedRMSNorm` with this weight."""
    return _normalise(input, weight, None, normalized_shape, eps, memory_efficient, centered=False)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`MixedFusedRMSNorm` with this weight."""
    return _normalise(input, weight, None, normalized_shape, eps, memory_efficient, centered=False, mixed=True)


class _Norm(MarkedModule):
    _centered: ClassVar[bool]  # LayerNorm, with a bias
    _mixed: ClassVar[bool] = False  # the output takes the weight's dtype
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        sequence_parallel_enabled: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(sequence_parallel_enabled)
        self.normalized_shape = torch.Size(_as_sizes(normalized_shape))
        if min(self.normalized_shape) < 0:
            raise ValueError(f"normalized_shape is {normalized_shape!r}, but cannot have a negative size")
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in ("weight", "bias") if self._centered else ("weight",):
            values = torch.empty(self.normalized_shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if elementwise_affine else None)
        self.reset_parameters()

    @property
    def _fusedlm_operation(self) -> str:
        """Tells patch_model that this is fused already, and the report as what."""
        return "layer_norm" if self._centered else "rms_norm"

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self._centered and self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        self._mark_before_use()
        settings = self.normalized_shape, self.eps, self.memory_efficient, self._centered, self._mixed
        return _normalise(input, self.weight, self.bias if self._centered else None, *settings)

    def extra_repr(self) -> str:
        flags = [f"{name}=True" for name in ("memory_efficient", "sequence_parallel_enabled") if getattr(self, name)]
        shape = tuple(self.normalized_shape)
        return ", ".join([f"{shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}", *flags])


class FusedLayerNorm(_Norm):
    """LayerNorm over the trailing dimensions `normalized_shape`. The output has the input's dtype.

    Args:
        memory_efficient: the backward pass works from the output, so the input is kept only if a weight is too
            small to recover it. On a GPU the host waits to learn that.
        sequence_parallel_enabled: marks the module and its parameters for `sum_sequence_parallel_gradients`.
    """

    _centered = True


class FusedRMSNorm(_Norm):
    """RMSNorm, with no bias, and otherwise like `FusedLayerNorm`."""

    _centered = False


class _MixedNorm(_Norm):
    _mixed = True

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        sequence_parallel_enabled: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **ignored: Any,
    ) -> None:
        if "elementwise_affine" in ignored:
            message = f"{type(self).__name__} always has a weight, so it takes no elementwise_affine"
            warnings.warn(message, stacklevel=2)
            if not ignored["elementwise_affine"]:
                raise RuntimeError(f"{message}=False")
        keywords: Any = {"sequence_parallel_enabled": sequence_parallel_enabled, "device": device, "dtype": dtype}
        super().__init__(normalized_shape, eps, True, memory_efficient, **keywords)


class MixedFusedLayerNorm(_MixedNorm, FusedLayerNorm):
    """A `FusedLayerNorm` whose output has the weight's dtype. Like apex's, it ignores unknown keywords."""


class MixedFusedRMSNorm(_MixedNorm, FusedRMSNorm):
    """A `FusedRMSNorm` whose output has the weight's dtype. Like apex's, it ignores unknown keywords."""


class FastLayerNorm(_Norm):
    """A `MixedFusedLayerNorm` under the names of apex's FastLayerNorm, for any width."""

    _centered = _mixed = True

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        memory_efficient: bool = False,
        *,
        sequence_parallel_enabled: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        keywords: Any = {"sequence_parallel_enabled": sequence_parallel_enabled, "device": device, "dtype": dtype}
        super().__init__(hidden_size, eps, True, memory_efficient, **keywords)

    @property
    def epsilon(self) -> float:
        return self.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.eps = value
