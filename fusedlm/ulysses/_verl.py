"""The helpers that verl's trainers and model patches call, with its names and signatures."""

import itertools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fusedlm._ops import exchange
from fusedlm._ops import group as groups
from fusedlm._ops.exchange import Gather, SeqAllToAll, pad_to_multiple, slice_input_tensor
from fusedlm._ops.group import Group, UlyssesError, resolve

Rows = Tensor | np.ndarray[Any, Any] | list[Any]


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
    ranks = groups.get_ulysses_sequence_parallel_world_size()
    if ranks != sp_size:
        found = "no sequence-parallel group is set" if ranks == 1 else f"the sequence-parallel group has {ranks} ranks"
        raise UlyssesError(f"sp_size is {sp_size}, but {found}")
    if positions is not None and not skip_position_ids_rmpad:
        positions = slice_input_tensor(positions, -1)
    return slice_input_tensor(ids, 1), positions, count


def _trim(x: Tensor, dim: int, length: int) -> Tensor:
    if not 0 <= length <= x.size(dim):
        raise UlyssesError(f"dimension {dim} has size {x.size(dim)} once gathered, and cannot be cut to {length}")
    return x.narrow(dim, 0, length)


def gather_seq_scatter_heads(
    x: Tensor, seq_dim: int, head_dim: int, unpadded_dim_size: int = 0, group: Group = None
) -> Tensor:
    """From this rank's tokens of every head to every token of its heads, cut to `unpadded_dim_size` unless 0."""
    if resolve(group) is None:
        return x
    x = SeqAllToAll.apply(group, x, head_dim, seq_dim)
    return _trim(x, seq_dim, unpadded_dim_size) if unpadded_dim_size else x


def gather_heads_scatter_seq(x: Tensor, head_dim: int, seq_dim: int, group: Group = None) -> Tensor:
    """The inverse of `gather_seq_scatter_heads`. Appends zeros to a sequence that the ranks cannot share equally."""
    if resolve(group) is None:
        return x
    x = pad_to_multiple(x, seq_dim, groups.get_ulysses_sequence_parallel_world_size(group))
    return SeqAllToAll.apply(group, x, seq_dim, head_dim)


def gather_outputs_and_unpad(
    x: Tensor,
    gather_dim: int,
    unpad_dim: int | None = None,
    padding_size: int = 0,
    grad_scaler: bool = True,
    group: Group = None,
) -> Tensor:
    """`Gather`, less the last `padding_size` entries of `unpad_dim`, if that is given."""
    if resolve(group) is None:
        return x
    if not isinstance(padding_size, int):
        raise TypeError(f"padding_size must be an int, not {padding_size!r}")
    x = Gather.apply(group, x, gather_dim, grad_scaler)
    return x if unpad_dim is None else _trim(x, unpad_dim, x.size(unpad_dim) - padding_size)


class FSDPUlyssesShardingManager:
    """Sets the mesh's `sp` group on entry, and the earlier group on exit. With no mesh it does nothing.

    Data is a tensor, a NumPy array or a list with a row for each sample, or a mapping of those.
    """

    def __init__(self, device_mesh: DeviceMesh | None) -> None:
        self.device_mesh = device_mesh
        self._group = None if device_mesh is None else device_mesh.get_group("sp")
        self._earlier: list[Group] = []

    def __enter__(self) -> "FSDPUlyssesShardingManager":
        if self._group is not None:
            self._earlier.append(groups.get_ulysses_sequence_parallel_group())
            groups.set_ulysses_sequence_parallel_group(self._group)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._group is not None:
            groups.set_ulysses_sequence_parallel_group(self._earlier.pop())

    def preprocess_data(self, data: Any) -> Any:
        """The samples of every rank in the group, so that all of them work on the same ones."""
        if self._group is None:
            return data
        form = _describe(data)
        digests = exchange.all_gather_numbers([zlib.crc32(form.encode())], self._group)
        if min(digests) != max(digests):
            raise UlyssesError(f"the ranks of the group hold different shapes, dtypes or keys: this one has {form}")
        return _map(_gather_rows, data, self._group)

    def postprocess_data(self, data: Any) -> Any:
        """This rank's share of the samples again."""
        return data if self._group is None else _map(_own_rows, data, self._group)


def _describe(data: Any) -> str:
    """What must be the same on every rank."""
    if isinstance(data, Mapping):
        return "{" + ", ".join(f"{name!r}: {_describe(data[name])}" for name in sorted(data, key=repr)) + "}"
    if isinstance(data, Tensor):
        return f"{data.dtype}{list(data.shape)}"
    return type(data).__name__ + (f"[{len(data)}]" if isinstance(data, (np.ndarray, list)) else "")


def _map(function: Callable[[Rows, ProcessGroup], Rows], data: Any, group: ProcessGroup) -> Any:
    if isinstance(data, Mapping):  # ranks may hold the same keys in different orders, as when those come from a set
        return dict.fromkeys(data) | {name: _map(function, data[name], group) for name in sorted(data, key=repr)}
    if not isinstance(data, (Tensor, np.ndarray, list)):
        raise TypeError(f"data must be a tensor, an array, a list or a mapping of those, not {type(data).__name__}")
    return function(data, group)


def _gather_rows(rows: Rows, group: ProcessGroup) -> Rows:
    if isinstance(rows, Tensor):
        sent = rows.to(groups.device_of(group)) if rows.is_cpu else rows
        return exchange.all_gather_tensor(sent, group).to(rows.device)
    parts: list[Any] = [None] * group.size()
    dist.all_gather_object(parts, rows, group)
    return list(itertools.chain(*parts)) if isinstance(rows, list) else np.concatenate(parts)


def _own_rows(rows: Rows, group: ProcessGroup) -> Rows:
    share, rest = divmod(len(rows), group.size())
    if rest:
        raise UlyssesError(f"{len(rows)} samples cannot be split among {group.size()} ranks")
    return rows[group.rank() * share : (group.rank() + 1) * share]
