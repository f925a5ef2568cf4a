"""An input embedding that shares its weight with the fused head, and adds its gradient to the head's in place.

The embedding's own forward runs, whatever its class does besides. Only its call of `F.embedding` is replaced.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedlm._compat.peft import base_of
from fusedlm._fallback import require
from fusedlm._hf.patch import has_foreign_forward
from fusedlm._hf.recognise.evidence import is_plain
from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.embedding import tied_embedding
from fusedlm._ops.torch_library import obstacle

TIED = "tied_embedding"


def embedding_paths(model: nn.Module, head: Any) -> list[list[str]]:
    """Those that could be tied to the head, now or later. An encoder and a decoder have one each."""
    size = getattr(head, "out_features", None), getattr(head, "in_features", None)
    return [
        name.split(".")
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and (module.num_embeddings, module.embedding_dim) == size
    ]


def find_tied(model: nn.Module, paths: list[list[str]], head: nn.Module) -> list[nn.Embedding]:
    """Checked on every call: weights are tied and untied, and modules replaced."""
    weight, found = base_of(head)._parameters.get("weight"), []
    for path in paths if weight is not None else ():
        module: Any = model
        for name in path:
            module = None if module is None else module._modules.get(name)
        if isinstance(module, nn.Embedding) and module._parameters.get("weight") is weight:
            found.append(module)
    return found


def require_plain(embedding: nn.Embedding) -> None:
    has_options = embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse
    require(not has_options, "it has `max_norm`, `scale_grad_by_freq` or `sparse`")
    is_replaced = "_old_forward" in vars(embedding) or has_foreign_forward(embedding)
    require(not is_replaced, "other code has replaced its forward")
    require(is_plain(nn.Embedding), "other code has changed nn.Embedding, or a function that it calls")


class Tie(TorchFunctionMode):
    """One forward pass's uses of the shared weight. As a mode, it catches the embedding's call of `F.embedding`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = self.alias = weight  # the head takes the alias, whose gradient each earlier lookup adds to

    def run(self, embedding: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = type(embedding).forward
        if forward is nn.Embedding.forward and len(args) == 1 and self._serves(args[0], embedding.weight):
            return self._look_up(args[0], embedding.padding_idx)  # the GPU is idle, and a mode takes time
        with self:
            return forward(embedding, *args, **kwargs)

    def _look_up(self, ids: Tensor, padding_idx: int | None) -> Tensor:
        embeddings, self.alias = tied_embedding(ids, self.alias, padding_idx)
        return embeddings

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.embedding and self._serves(*args, **kwargs):
            return self._look_up(args[0], kwargs.get("padding_idx"))
        return function(*args, **kwargs)

    def _serves(self, ids: Tensor, weight: Tensor, **options: Any) -> bool:
        if options.get("max_norm") is not None or options.get("scale_grad_by_freq") or options.get("sparse"):
            return False
        if weight is not self.weight or not torch.is_grad_enabled() or weight.dtype == torch.float64:
            return False
        return can_call_directly((ids, weight)) and ids.device == weight.device and obstacle(weight) is None
