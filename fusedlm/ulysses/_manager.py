"""A context in which a device mesh's `sp` dimension is the sequence-parallel group."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from fusedlm._ops.collectives import all_gather_numbers, all_gather_tensor
from fusedlm._ops.group import (
    UlyssesError,
    device_of,
    get_ulysses_sequence_parallel_group,
    set_ulysses_sequence_parallel_group,
)

Rows = Tensor | np.ndarray[Any, Any] | list[Any]


class FSDPUlyssesShardingManager:
    """Sets the mesh's `sp` group on entry, and the earlier group on exit. With no mesh it does nothing.

    Data is a tensor, a NumPy array or a list with a row for each sample, or a mapping of those.
    """

    def __init__(self, device_mesh: DeviceMesh | None) -> None:
        self.device_mesh = device_mesh
        self._group = None if device_mesh is None else device_mesh.get_group("sp")
        self._earlier: list[ProcessGroup | None] = []

    def __enter__(self) -> FSDPUlyssesShardingManager:
        if self._group is not None:
            self._earlier.append(get_ulysses_sequence_parallel_group())
            set_ulysses_sequence_parallel_group(self._group)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._group is not None:
            set_ulysses_sequence_parallel_group(self._earlier.pop())

    def preprocess_data(self, data: Any) -> Any:
        """The samples of every rank in the group, so that all of them work on the same ones."""
        if self._group is None:
            return data
        form = _describe(data)
        if len({digest for (digest,) in all_gather_numbers([zlib.crc32(form.encode())], self._group)}) > 1:
            raise UlyssesError(f"the ranks of the group hold different shapes, dtypes or keys: this one has {form}")
        return _map(_gather_rows, data, self._group)

    def postprocess_data(self, data: Any) -> Any:
        """This rank's share of the samples again."""
        return data if self._group is None else _map(_own_rows, data, self._group)


def _shared_order(data: Mapping[Any, Any]) -> list[Any]:
    """Ranks may hold the same keys in different orders, as when those come from a set."""
    return sorted(data, key=repr)


def _describe(data: Any) -> str:
    """What must be the same on every rank."""
    if isinstance(data, Mapping):
        return "{" + ", ".join(f"{name!r}: {_describe(data[name])}" for name in _shared_order(data)) + "}"
    if isinstance(data, Tensor):
        return f"{data.dtype}{list(data.shape)}"
    return type(data).__name__ + (f"[{len(data)}]" if isinstance(data, (np.ndarray, list)) else "")


def _map(function: Callable[[Rows, ProcessGroup], Rows], data: Any, group: ProcessGroup) -> Any:
    if isinstance(data, Mapping):
        mapped = {name: _map(function, data[name], group) for name in _shared_order(data)}
        return {name: mapped[name] for name in data}
    if not isinstance(data, (Tensor, np.ndarray, list)):
        raise TypeError(f"data must be a tensor, an array, a list or a mapping of those, not {type(data).__name__}")
    return function(data, group)


def _gather_rows(rows: Rows, group: ProcessGroup) -> Rows:
    if isinstance(rows, Tensor):
        return all_gather_tensor(rows.to(device_of(group)) if rows.is_cpu else rows, group).to(rows.device)
    parts: list[Any] = [None] * group.size()
    dist.all_gather_object(parts, rows, group)
    return list(itertools.chain(*parts)) if isinstance(rows, list) else np.concatenate(parts)


def _own_rows(rows: Rows, group: ProcessGroup) -> Rows:
    share, rest = divmod(len(rows), group.size())
    if rest:
        raise UlyssesError(f"{len(rows)} samples cannot be split among {group.size()} ranks")
    return rows[group.rank() * share : (group.rank() + 1) * share]
