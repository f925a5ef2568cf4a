"""An embedding whose gradient is added to the one that a tied head has made. Patched models use it; it is not public.

Torch would fill a second [vocab, width] matrix with zeros, write a few rows of it, and add the two.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm import _C
from fusedlm._ops.autograd import bare_apply, can_call_directly
from fusedlm._ops.torch_library import TORCH

_SORTED_IN_ONE_BLOCK = 4096  # by torch on CUDA


def add_rows(dweight: Tensor, dy: Tensor, ids: Tensor, padding_id: int) -> None:
    """`dweight[ids] += dy`, the same on every run, with one rounding for each row of `dweight`."""
    ids = ids.flatten()
    if ids.numel() > _SORTED_IN_ONE_BLOCK and dweight.size(0) < 2**31:
        ids = ids.int()  # half as many passes
    ids, order = ids.sort(stable=True)
    TORCH.launch(_C.embedding_backward, dy=dy, ids=ids, order=order, padding_id=padding_id, dweight=dweight)


class _TiedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_id = weight.shape, padding_id
        return F.embedding(ids, weight), weight.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dweight: Tensor | None) -> tuple[None, Tensor | None, None]:
        if dy is None:
            return None, dweight, None
        (ids,) = ctx.saved_tensors
        if torch.is_grad_enabled() or not can_call_directly((dy, dweight)):
            rows = torch.ops.aten.embedding_dense_backward(dy, ids, ctx.shape[0], ctx.padding_id, False)
            return None, rows if dweight is None else rows + dweight, None
        dweight = dy.new_zeros(ctx.shape) if dweight is None else dweight.contiguous()
        add_rows(dweight, dy, ids, ctx.padding_id)
        return None, dweight, None


_apply = bare_apply(_TiedEmbedding)


def tied_embedding(ids: Tensor, weight: Tensor, padding_idx: int | None) -> tuple[Tensor, Tensor]:
    """The embeddings, and the weight again. Whatever uses that must give it a gradient that may be written to."""
    return _apply(ids, weight, -1 if padding_idx is None else padding_idx % weight.size(0))
