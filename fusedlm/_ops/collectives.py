"""All-to-all and all-gather, bare and differentiable. Every rank must pass a tensor of the same shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedlm._ops.group import UlyssesError, device_of, get_ulysses_sequence_parallel_world_size, resolve
from fusedlm._ops.slicing import block_size, pad_to_multiple, slice_input_tensor


def _join(blocks: Tensor, dim: int) -> Tensor:
    """From [ranks, ...], the blocks end to end along their `dim`."""
    ndim = blocks.dim() - 1
    if not -ndim <= dim < ndim:
        raise IndexError(f"a tensor of shape {list(blocks.shape[1:])} has no dimension {dim} to gather along")
    dim %= ndim
    return blocks.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def all_to_all_tensor(
    local_input: Tensor, scatter_dim: int, gather_dim: int, group: ProcessGroup | None = None, async_op: bool = False
) -> Any:
    """Sends block j of `scatter_dim` to rank j, and joins the blocks that arrive along `gather_dim`. No gradient.

    Returns the tensor, or with `async_op` a function that waits for it and returns it.
    """
    group = resolve(group)
    if group is None:
        return (lambda: local_input) if async_op else local_input
    size = block_size(local_input, scatter_dim, group.size())
    scatter_dim %= local_input.dim()
    sent = local_input.detach().unflatten(scatter_dim, (group.size(), size)).movedim(scatter_dim, 0).contiguous()
    received = torch.empty_like(sent)
    work = dist.all_to_all_single(received, sent, group=group, async_op=async_op)

    def wait() -> Tensor:
        if work is not None:
            work.wait()
        return _join(received, gather_dim)

    return wait if async_op else wait()


def all_gather_tensor(local_tensor: Tensor, group: ProcessGroup | None = None, async_op: bool = False) -> Tensor:
    """Every rank's tensor, in rank order along dimension 0. No gradient. It is ready to use, whatever `async_op`."""
    group = resolve(group)
    if group is None:
        return local_tensor
    sent = torch.atleast_1d(local_tensor.detach()).contiguous()
    received = sent.new_empty(group.size() * sent.size(0), *sent.shape[1:])
    _all_gather()(received, sent, group=group)
    return received


def _all_gather() -> Callable[..., Any]:
    return getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in older torch


def all_gather_numbers(numbers: list[int], group: ProcessGroup) -> list[list[int]]:
    """Every rank's list. The host waits for them."""
    return all_gather_tensor(torch.tensor([numbers], device=device_of(group)), group).tolist()


class SeqAllToAll(torch.autograd.Function):
    """`all_to_all_tensor`, whose gradient is the opposite exchange. It returns a tensor, whatever `async_op`."""

    @staticmethod
    def forward(
        ctx: Any,
        group: ProcessGroup | None,
        local_input: Tensor,
        scatter_dim: int,
        gather_dim: int,
        async_op: bool = False,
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
        ctx: Any,
        group: ProcessGroup | None,
        local_tensor: Tensor,
        gather_dim: int,
        grad_scaler: bool = True,
        async_op: bool = False,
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


def _trim(x: Tensor, dim: int, length: int) -> Tensor:
    if not 0 <= length <= x.size(dim):
        raise UlyssesError(f"dimension {dim} has size {x.size(dim)} once gathered, and cannot be cut to {length}")
    return x.narrow(dim, 0, length)


def gather_seq_scatter_heads(
    x: Tensor, seq_dim: int, head_dim: int, unpadded_dim_size: int = 0, group: ProcessGroup | None = None
) -> Tensor:
    """From this rank's tokens of every head to every token of its heads, cut to `unpadded_dim_size` unless 0."""
    if resolve(group) is None:
        return x
    x = SeqAllToAll.apply(group, x, head_dim, seq_dim)
    return _trim(x, seq_dim, unpadded_dim_size) if unpadded_dim_size else x


def gather_heads_scatter_seq(x: Tensor, head_dim: int, seq_dim: int, group: ProcessGroup | None = None) -> Tensor:
    """The inverse of `gather_seq_scatter_heads`. Appends zeros to a sequence that the ranks cannot share equally."""
    if resolve(group) is None:
        return x
    x = pad_to_multiple(x, seq_dim, get_ulysses_sequence_parallel_world_size(group))
    return SeqAllToAll.apply(group, x, seq_dim, head_dim)


def gather_outputs_and_unpad(
    x: Tensor,
    gather_dim: int,
    unpad_dim: int | None = None,
    padding_size: int = 0,
    grad_scaler: bool = True,
    group: ProcessGroup | None = None,
) -> Tensor:
    """`Gather`, less the last `padding_size` entries of `unpad_dim`, if that is given."""
    if resolve(group) is None:
        return x
    if not isinstance(padding_size, int):
        raise TypeError(f"padding_size must be an int, not {padding_size!r}")
    x = Gather.apply(group, x, gather_dim, grad_scaler)
    return x if unpad_dim is None else _trim(x, unpad_dim, x.size(unpad_dim) - padding_size)
