"""apex's norm classes, each with the arguments of apex's own and of its Megatron wrapper."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusedlm.nn._norm_functions import Shape, as_sizes, normalise
from fusedlm.nn._sequence_parallel import MarkedModule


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
        self.normalized_shape = torch.Size(as_sizes(normalized_shape))
        if min(self.normalized_shape) < 0:
            raise ValueError(f"normalized_shape is {normalized_shape!r}, but cannot have a negative size")
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in ("weight", "bias") if self._centered else ("weight",):
            values = torch.empty(self.normalized_shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if elementwise_affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self._centered and self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        self._mark_before_use()
        bias = self.bias if self._centered else None
        settings = self.normalized_shape, self.eps, self.memory_efficient
        return normalise(input, self.weight, bias, *settings, centered=self._centered, mixed=self._mixed)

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
        super().__init__(
            normalized_shape,
            eps,
            True,
            memory_efficient,
            sequence_parallel_enabled=sequence_parallel_enabled,
            device=device,
            dtype=dtype,
        )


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
        super().__init__(
            hidden_size,
            eps,
            True,
            memory_efficient,
            sequence_parallel_enabled=sequence_parallel_enabled,
            device=device,
            dtype=dtype,
        )

    @property
    def epsilon(self) -> float:
        return self.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.eps = value
