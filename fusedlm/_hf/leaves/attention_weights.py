"""The weights that an eager attention function returns, which the kernels never build, for a caller that reads them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedlm._compat.torch import without_subclass_overrides
from fusedlm._hf.deferred import Deferred
from fusedlm._hf.hooks import watched_by

Weigh = Callable[[Tensor, Tensor], Any]  # the stock function, of the queries and the keys


class _LazyWeights(Deferred):
    """[batch, heads, queries, keys]."""

    make: Callable[[], Tensor]
    value: Tensor | None = None

    def compute(self) -> Tensor:
        if self.value is None:
            with torch.inference_mode(False), torch.no_grad():
                self.value = self.make().to(self.dtype).contiguous()
        return self.value

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(isinstance(tensor, _LazyWeights) for tensor in watched_by(function, args, kwargs)):
            raise RuntimeError(
                "the gradient of fused attention does not pass through its weights: pass output_attentions=True, or "
                "patch the model with attention=False"
            )
        with without_subclass_overrides():
            return function(*args, **kwargs or {})


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weigh: Weigh, query: Tensor, key: Tensor) -> Tensor:
        ctx.weigh, ctx.operands = weigh, (query, key)  # not saved, since a checkpoint would count them
        weights = _LazyWeights.shell((*query.shape[:3], key.size(2)), query.dtype, query.device)
        weights.make = lambda: weigh(query, key)
        return weights

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = [tensor.detach().requires_grad_() for tensor in ctx.operands]
        with torch.enable_grad():
            weights = ctx.weigh(*operands).to(gradient.dtype)
        return None, *torch.autograd.grad(weights, operands, gradient)


def lazy_weights(weigh: Weigh, query: Tensor, key: Tensor) -> Tensor:
    device = query.device.type
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def weigh_as_now(query: Tensor, key: Tensor) -> Tensor:
        with torch.autocast(device, *autocast):
            return weigh(query, key)

    return _Weights.apply(weigh_as_now, query, key)
