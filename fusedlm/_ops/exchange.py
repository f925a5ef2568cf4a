"""A tensor's blocks among ranks: slicing, all-to-all and all-gather. Every rank must pass the same shape."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedlm._ops.group import Group, UlyssesError, device_of, resolve, validate_ulysses_config

_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"  # in older torch


def pad_to_multiple(x: Tensor, dim: int, multiple: int, value: float = 0) -> Tensor:
    shape = list(x.shape)
    shape[dim] = -shape[dim] % multiple
    return torch.cat((x, x.new_full(shape, value)), dim) if shape[dim] else x


def _block_size(x: Tensor, dim: int, ranks: int) -> int:
    if x.size(dim) % ranks:
        raise UlyssesError(f"dimension {dim} of a tensor of shape {list(x.shape)} cannot be split among {ranks} ranks")
    return x.size(dim) // ranks


def slice_input_tensor(x: Tensor, dim: int, padding: bool = True, group: Group = None) -> Tensor:
    """This rank's block along `dim`, contiguous. With `padding`, zeros are appended until the blocks are equal."""
    rank, ranks = (0, 1) if (group := resolve(group)) is None else (group.rank(), group.size())
    x = pad_to_multiple(x, dim, ranks) if padding else x
    size = _block_size(x, dim, ranks)
    return x.narrow(dim, rank * size, size).contiguous()


def _join(blocks: Tensor, dim: int) -> Tensor:
    """From [ranks, ...], the blocks end to end along their `dim`."""
    ndim = blocks.dim() - 1
    if not -ndim <= dim < ndim:
        raise IndexError(f"a tensor of shape {list(blocks.shape[1:])} has no dimension {dim} to gather along")
    dim %= ndim
    return blocks.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def all_to_all_tensor(
    local_input: Tensor, scatter_dim: int, gather_dim: int, group: Group = None, async_op: bool = False
) -> Any:
    """Sends block j of `scatter_dim` to rank j, and joins the blocks that arrive along `gather_dim`. No gradient.

    Returns the tensor, or with `async_op` a function that waits for it and returns it.
    """
    group = resolve(group)
    if group is None:
        return (lambda: local_input) if async_op else local_input
    size = _block_size(local_input, scatter_dim, group.size())
    scatter_dim %= local_input.dim()
    sent = local_input.detach().unflatten(scatter_dim, (group.size(), size)).movedim(scatter_dim, 0).contiguous()
    received = torch.empty_like(sent)
    work = dist.all_to_all_single(received, sent, group=group, async_op=async_op)

    def wait() -> Tensor:
        if work is not None:
            work.wait()
        return _join(received, gather_dim)

    return wait if async_op else wait()


def all_gather_tensor(local_tensor: Tensor, group: Group = None, async_op: bool = False) -> Tensor:
    """Every rank's tensor, in rank order along dimension 0. No gradient. It is ready to use, whatever `async_op`."""
    group = resolve(group)
    if group is None:
        return local_tensor
    sent = torch.atleast_1d(local_tensor.detach()).contiguous()
    received = sent.new_empty(group.size() * sent.size(0), *sent.shape[1:])
    getattr(dist, _ALL_GATHER)(received, sent, group=group)
    return received


def all_gather_numbers(numbers: list[int], group: Group) -> list[list[int]]:
    """Every rank's list. The host waits for them."""
    return all_gather_tensor(torch.tensor([numbers], device=device_of(group)), group).tolist()


class SeqAllToAll(torch.autograd.Function):
    """`all_to_all_tensor`, whose gradient is the opposite exchange. It returns a tensor, whatever `async_op`."""

    @staticmethod
    def forward(
        ctx: Any, group: Group, local_input: Tensor, scatter_dim: int, gather_dim: int, async_op: bool = False
    ) -> Tensor:
        ctx.group, ctx.dims = resolve(group), (scatter_dim, gather_dim)
        # Not a view, since autograd forbids writing to a view that a Function has made.
        return all_to_all_tensor(local_input, scatter_dim, gather_dim, group).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.group is not None:
            gradient = SeqAllToAll.apply(ctx.group, gradient, *reversed(ctx.dims))
        return None, gradient, None, None, None


class Gather(torch.autograd.Function):
    """All-gather along `gather_dim`, for a result from which every rank computes the same loss.

    The backward pass keeps this rank's block and sends nothing. With `grad_scaler` it multiplies the block by the
    number of ranks, which makes a sum of the average that DDP and FSDP take.
    """

    @staticmethod
    def forward(
        ctx: Any, group: Group, local_tensor: Tensor, gather_dim: int, grad_scaler: bool = True, async_op: bool = False
    ) -> Tensor:
        ctx.group, ctx.dim, ctx.scaled = resolve(group), gather_dim, grad_scaler
        return _join(all_gather_tensor(local_tensor[None], group), gather_dim).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.group is not None:
            gradient = slice_input_tensor(gradient, ctx.dim, group=ctx.group)
            if ctx.scaled:
                gradient = gradient * ctx.group.size()
        return None, gradient, None, None, None


def scatter_heads(q: Tensor, k: Tensor, v: Tensor, group: ProcessGroup) -> list[Tensor]:
    """From this rank's tokens of every head to every token of its heads, in one exchange.

    Tensors are [batch, seq, heads, dim], and travel as [seq, batch, channels]. The blocks that arrive then already lie
    in the order of the sequence, and the kernels read q, k and v where they are.
    """
    ranks = group.size()
    validate_ulysses_config(q.size(2), ranks)
    # The fewest copies of each KV head that the ranks can share equally. Their number divides the query heads too.
    copies = ranks // math.gcd(k.size(2), ranks)
    if copies > 1:
        k, v = k.repeat_interleave(copies, 2), v.repeat_interleave(copies, 2)

    blocks = [x.unflatten(2, (ranks, -1)).permute(2, 1, 0, 3, 4).flatten(3) for x in (q, k, v)]
    received = SeqAllToAll.apply(group, torch.cat(blocks, 3).flatten(0, 1), 0, 0)
    parts = received.transpose(0, 1).split([block.size(3) for block in blocks], 2)
    return [part.unflatten(2, (-1, x.size(3))) for part, x in zip(parts, (q, k, v), strict=True)]


def gather_heads(out: Tensor, group: ProcessGroup) -> Tensor:
    """The way back, for attention's output."""
    return SeqAllToAll.apply(group, out, 1, 2)


def preceding_tokens(x: Tensor, count: int, group: ProcessGroup) -> Tensor:
    """Of a [batch, seq, ...] tensor: the `count` tokens before this rank's block, or as many as there are.

    Every rank gets every block's end, so that each has a part in the backward pass too.
    """
    own = min(count, x.size(1))
    ends = SeqAllToAll.apply(group, torch.cat([x[:, x.size(1) - own :]] * group.size()), 0, 1)
    return ends[:, max(group.rank() * own - count, 0) : group.rank() * own]
