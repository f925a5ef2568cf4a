"""From an ordinary HuggingFace batch to this rank's block of it."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fusedlm._hf.parallel import shard as blocks
from fusedlm._hf.parallel.shard import PADDING, Batch, ignore_index_of, tokens_of
from fusedlm._ops.exchange import all_gather_numbers, pad_to_multiple, slice_input_tensor
from fusedlm._ops.group import Group, UlyssesError, get_ulysses_sequence_parallel_world_size, parallel_group

_REFUSED = -1  # in place of a count of live labels


@overload
def shard_batch(batch: Batch, *, reduce_group: Group = None) -> dict[str, Any]: ...
@overload
def shard_batch(batch: Sequence[Batch], *, reduce_group: Group = None) -> list[dict[str, Any]]: ...


def shard_batch(batch: Batch | Sequence[Batch], *, reduce_group: Group = None) -> Batch | Sequence[Batch]:
    """This rank's block of a batch, as keywords for a patched causal language model. Every rank must call it.

    Shifts the labels, pads the sequence to a multiple of the group's size, and slices every [batch, seq, ...] tensor.
    `num_items_in_batch` is set so that the average of the ranks' losses, and so the gradient that DDP or FSDP gives,
    is that of the mean over every live label of every rank.

    Args:
        batch: the same on every rank of a sequence-parallel group. A list is the micro-batches of one optimizer
            step: their labels are counted together, so their losses are summed. If a batch has `num_items_in_batch`,
            that is taken as the step's number of live labels, each counted once.
        reduce_group: the ranks over which gradients are averaged; by default, all. It includes the whole
            sequence-parallel group.
    """
    _check_reduce_group(reduce_group)
    batches = [batch] if isinstance(batch, Mapping) else batch
    try:
        if not isinstance(batches, Sequence) or not all(isinstance(each, Mapping) for each in batches):
            found = type(batch).__name__
            raise TypeError(f"batch must be a mapping of a model's inputs, or a list of those, not {found}")
        shards = [_shard(each) for each in batches]
    except (TypeError, UlyssesError):
        _compare_ranks(_REFUSED, [], reduce_group)  # or the other ranks would wait for this one
        raise

    everyone = _compare_ranks(sum(map(blocks.live_labels, shards)), batches, reduce_group)
    live, groups, digests = zip(*everyone, strict=True)
    if _REFUSED in live:
        raise UlyssesError("shard_batch refused another rank's batch. That rank's error says why.")
    if len(set(zip(groups, digests, strict=True))) > len(set(groups)):
        raise UlyssesError(
            "the ranks of a sequence-parallel group were given different batches. Split the data by data-parallel "
            "rank, which is `rank // ulysses_sp_size`, or pass shard_batch the batches of the whole group in turn."
        )
    for shard in shards:
        if "shift_labels" in shard:
            count = shard.get("num_items_in_batch", sum(live))
            shard["num_items_in_batch"] = (count + (count == 0)) / len(live)  # no live label gives a loss of 0, not NaN
    return shards[0] if isinstance(batch, Mapping) else shards


def _check_reduce_group(reduce_group: Group) -> None:
    group = parallel_group()
    if group is None or reduce_group is None:
        return
    sharing, reducing = dist.get_process_group_ranks(group), dist.get_process_group_ranks(reduce_group)
    if not set(sharing) <= set(reducing):
        raise UlyssesError(
            f"reduce_group has ranks {reducing}, but must include all of the sequence-parallel group, {sharing}: "
            "each of those has only its own block's part of the gradients"
        )


def _compare_ranks(live: int, batches: Sequence[Batch], reduce_group: Group) -> list[list[int]]:
    """From each rank: its count of live labels, its sequence-parallel group's first rank, and its batches' digest."""
    own = [live, 0, 0]
    if (group := parallel_group()) is not None:
        shapes = [torch.tensor(tokens_of(batch).shape, device="cpu") for batch in batches]
        values = [batch.get(name) for batch in batches for name in ("input_ids", *blocks.PER_TOKEN)]
        own = [live, dist.get_global_rank(group, 0), blocks.digest(*shapes, *values)]
    return all_gather_numbers(own, reduce_group or dist.group.WORLD) if dist.is_initialized() else [own]


def _shard(batch: Batch) -> dict[str, Any]:
    blocks.check_shapes(batch)
    rows, length = tokens_of(batch).shape[:2]
    ranks = get_ulysses_sequence_parallel_world_size()
    padding = -length % ranks

    shard = {name: value for name, value in batch.items() if value is not None}
    if "shift_labels" in shard:
        shard.setdefault("labels", shard["shift_labels"])  # without them, transformers computes no loss
    elif "labels" in shard:
        shard["shift_labels"] = F.pad(shard["labels"][:, 1:], (0, 1), value=ignore_index_of(batch))

    for name, value in shard.items():
        if name == "position_ids":
            # Repeating the last keeps the lowest and the highest, on which documents and RoPE's scaling depend.
            shard[name] = slice_input_tensor(torch.cat((value, value[:, -1:].expand(-1, padding)), 1), 1)
        elif isinstance(value, Tensor) and value.shape[:2] == (rows, length):
            filler = ignore_index_of(batch) if name in ("labels", "shift_labels") else 0
            shard[name] = slice_input_tensor(pad_to_multiple(value, 1, ranks, filler), 1)
    return {**shard, PADDING: padding} if padding or _has_equal_blocks(tokens_of(batch), ranks) else shard


def _has_equal_blocks(tokens: Tensor, ranks: int) -> bool:
    """Unless it is told otherwise, the model takes these for a batch that no one has sharded."""
    parts = (tokens if tokens.dim() == 2 else tokens[..., 0]).unflatten(1, (ranks, -1))
    return ranks > 1 and bool((parts == parts[:, :1]).all())
