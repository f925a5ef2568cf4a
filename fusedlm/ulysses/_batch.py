"""From an ordinary HuggingFace batch to this rank's block of it."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedlm._ops.collectives import all_gather_numbers
from fusedlm._ops.group import UlyssesError, device_of, get_ulysses_sequence_parallel_world_size, parallel_group
from fusedlm._ops.slicing import pad_to_multiple, slice_input_tensor

Batch = Mapping[str, Any]

IGNORE_INDEX = -100
PADDING = "ulysses_padding"  # the keyword that tells a patched model how many tokens at the end are not the user's
_TARGETS = ("labels", "shift_labels")
_PER_TOKEN = ("attention_mask", "position_ids", *_TARGETS)


@overload
def shard_batch(batch: Batch, *, reduce_group: ProcessGroup | None = None) -> dict[str, Any]: ...
@overload
def shard_batch(batch: Sequence[Batch], *, reduce_group: ProcessGroup | None = None) -> list[dict[str, Any]]: ...


def shard_batch(
    batch: Batch | Sequence[Batch], *, reduce_group: ProcessGroup | None = None
) -> dict[str, Any] | list[dict[str, Any]]:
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
    try:
        batches = _as_batches(batch)
        shards = [_shard(each) for each in batches]
    except (TypeError, UlyssesError):
        _count_over_ranks([], 0, reduce_group, refusing=True)  # or the other ranks would wait for this one
        raise

    labelled = [shard for shard in shards if "shift_labels" in shard]
    live = sum(int((shard["shift_labels"] != ignore_index_of(shard)).sum()) for shard in labelled)
    live, differing, refusing, ranks = _count_over_ranks(batches, live, reduce_group)
    if refusing:
        raise UlyssesError("shard_batch refused another rank's batch. That rank's error says why.")
    if differing:
        raise UlyssesError(
            "the ranks of a sequence-parallel group were given different batches. Split the data by data-parallel "
            "rank, which is `rank // ulysses_sp_size`, or pass shard_batch the batches of the whole group in turn."
        )
    for shard in labelled:
        count = shard.get("num_items_in_batch", live)
        shard["num_items_in_batch"] = (count + (count == 0)) / ranks  # no live label gives a loss of 0, not NaN
    return shards[0] if isinstance(batch, Mapping) else shards


def _check_reduce_group(reduce_group: ProcessGroup | None) -> None:
    group = parallel_group()
    if group is None or reduce_group is None:
        return
    sharing, reducing = dist.get_process_group_ranks(group), dist.get_process_group_ranks(reduce_group)
    if not set(sharing) <= set(reducing):
        raise UlyssesError(
            f"reduce_group has ranks {reducing}, but must include all of the sequence-parallel group, {sharing}: "
            "each of those has only its own block's part of the gradients"
        )


def _as_batches(batch: object) -> Sequence[Batch]:
    batches = [batch] if isinstance(batch, Mapping) else batch
    if not isinstance(batches, Sequence) or not all(isinstance(each, Mapping) for each in batches):
        raise TypeError(f"batch must be a mapping of a model's inputs, or a list of those, not {type(batch).__name__}")
    return batches


def _count_over_ranks(
    batches: Sequence[Batch], live: int, reduce_group: ProcessGroup | None, refusing: bool = False
) -> list[int]:
    """Counts over the ranks: live labels, ranks whose group's batches differ, ranks that refuse theirs, and ranks."""
    counts = [live, _batches_differ(batches), refusing, 1]
    if not dist.is_initialized():
        return counts
    totals = torch.tensor(counts, device=device_of(reduce_group))
    dist.all_reduce(totals, group=reduce_group)
    return totals.tolist()


def ignore_index_of(batch: Batch) -> int:
    return batch.get("ignore_index", IGNORE_INDEX)


def tokens_of(batch: Batch) -> Tensor:
    tokens = batch.get("inputs_embeds") if batch.get("input_ids") is None else batch["input_ids"]
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or not tokens.size(1):
        raise UlyssesError("the batch needs input_ids or inputs_embeds, as a tensor of [batch, seq, ...] with seq > 0")
    return tokens


def check_shapes(batch: Batch) -> None:
    rows, length = tokens_of(batch).shape[:2]
    for name in _PER_TOKEN:
        value = batch.get(name)
        allowed = [(rows, length), (1, length)] if name == "position_ids" else [(rows, length)]
        if value is not None and not (isinstance(value, Tensor) and value.shape in allowed):
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
            raise UlyssesError(
                f"{name} {found}, but sequence parallelism needs an entry for each token: [{rows}, {length}]"
            )


def _shard(batch: Batch) -> dict[str, Any]:
    check_shapes(batch)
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
            filler = ignore_index_of(batch) if name in _TARGETS else 0
            shard[name] = slice_input_tensor(pad_to_multiple(value, 1, ranks, filler), 1)
    return {**shard, PADDING: padding} if padding or _has_equal_blocks(tokens_of(batch), ranks) else shard


def _has_equal_blocks(tokens: Tensor, ranks: int) -> bool:
    """Unless it is told otherwise, the model takes these for a batch that no one has sharded."""
    blocks = (tokens if tokens.dim() == 2 else tokens[..., 0]).unflatten(1, (ranks, -1))
    return ranks > 1 and bool((blocks == blocks[:, :1]).all())


def _batches_differ(batches: Sequence[Batch]) -> bool:
    group = parallel_group()
    if group is None:
        return False
    digest = 0
    for batch in batches:
        digest = zlib.crc32(repr(list(tokens_of(batch).shape)).encode(), digest)
        for name in ("input_ids", *_PER_TOKEN):
            if batch.get(name) is not None:
                digest = zlib.crc32(batch[name].long().cpu().numpy().tobytes(), digest)
    return any(other != [digest] for other in all_gather_numbers([digest], group))
