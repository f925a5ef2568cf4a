"""Padding a sequence and keeping this rank's block of it. Nothing here communicates."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedlm._ops.group import (
    UlyssesError,
    get_ulysses_sequence_parallel_rank,
    get_ulysses_sequence_parallel_world_size,
)


def pad_to_multiple(x: Tensor, dim: int, multiple: int, value: float = 0) -> Tensor:
    shape = list(x.shape)
    shape[dim] = -shape[dim] % multiple
    return torch.cat((x, x.new_full(shape, value)), dim) if shape[dim] else x


def block_size(x: Tensor, dim: int, ranks: int) -> int:
    if x.size(dim) % ranks:
        raise UlyssesError(f"dimension {dim} of a tensor of shape {list(x.shape)} cannot be split among {ranks} ranks")
    return x.size(dim) // ranks


def slice_input_tensor(x: Tensor, dim: int, padding: bool = True, group: ProcessGroup | None = None) -> Tensor:
    """This rank's block along `dim`, contiguous. With `padding`, zeros are appended until the blocks are equal."""
    ranks = get_ulysses_sequence_parallel_world_size(group)
    if padding:
        x = pad_to_multiple(x, dim, ranks)
    size = block_size(x, dim, ranks)
    return x.narrow(dim, get_ulysses_sequence_parallel_rank(group) * size, size).contiguous()


def _positions_of_pads(positions: Tensor, count: int) -> Tensor:
    """From 0, unless that would change whether the row is packed: by a new lowest position, or by a first return."""
    steps = torch.arange(count, dtype=positions.dtype, device=positions.device)
    if positions.dim() > 2:
        return steps.expand(*positions.shape[:-1], count)
    restarts, repeats = (test(positions.diff(), 0).any(-1, keepdim=True) for test in (torch.lt, torch.eq))
    return torch.where(restarts, positions.amin(-1, keepdim=True), (positions[..., -1:] + 1) * repeats) + steps


def ulysses_pad(
    input_ids_rmpad: Tensor, position_ids_rmpad: Tensor | None = None, sp_size: int = 1, pad_value: int = 0
) -> tuple[Tensor, Tensor | None, int]:
    """Pads [batch, seq] ids on the right to a multiple of `sp_size`. Returns ids, positions and the number of pads.

    Positions are [..., seq]. Those of the pads restart, which makes the padding a document of its own.
    """
    ids, positions = input_ids_rmpad, position_ids_rmpad
    if ids.dim() < 2:
        raise UlyssesError(f"input_ids_rmpad has shape {list(ids.shape)}, but must have shape [batch, seq]")
    if positions is not None and positions.size(-1) != ids.size(1):
        raise UlyssesError(f"there are {positions.size(-1)} positions for {ids.size(1)} tokens")
    count = -ids.size(1) % max(sp_size, 1)
    if count == 0:
        return ids, positions, 0
    if positions is not None:
        positions = torch.cat((positions, _positions_of_pads(positions, count)), -1)
    return pad_to_multiple(ids, 1, sp_size, pad_value), positions, count


def ulysses_pad_and_slice_inputs(
    input_ids_rmpad: Tensor,
    position_ids_rmpad: Tensor | None = None,
    sp_size: int = 1,
    skip_position_ids_rmpad: bool = False,
    pad_value: int = 0,
) -> tuple[Tensor, Tensor | None, int]:
    """`ulysses_pad`, then this rank's block of the ids and, unless they are skipped, of the positions."""
    ids, positions, count = ulysses_pad(input_ids_rmpad, position_ids_rmpad, sp_size, pad_value)
    if sp_size <= 1:
        return ids, positions, count
    ranks = get_ulysses_sequence_parallel_world_size()
    if ranks != sp_size:
        found = "no sequence-parallel group is set" if ranks == 1 else f"the sequence-parallel group has {ranks} ranks"
        raise UlyssesError(f"sp_size is {sp_size}, but {found}")
    if positions is not None and not skip_position_ids_rmpad:
        positions = slice_input_tensor(positions, -1)
    return slice_input_tensor(ids, 1), positions, count
