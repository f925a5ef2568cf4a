"""The inputs of one sequence-parallel forward pass, and what it knows about the whole sequence.

That is gathered once, and is current while the model's forward runs. Masks made meanwhile carry it to the attention
layers, so a layer that gradient checkpointing runs again sees the same one, whatever group is set by then.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedlm._hf import context
from fusedlm._ops.group import UlyssesError

Batch = Mapping[str, Any]

IGNORE_INDEX = -100
PADDING = "ulysses_padding"  # the keyword that tells a patched model how many tokens at the end are not the user's
PER_TOKEN = ("attention_mask", "position_ids", "labels", "shift_labels")


@dataclass
class Shard:
    group: ProcessGroup | None  # None in the sharding probe, which exchanges nothing
    length: int  # of the whole sequence
    padding: Tensor | None  # the whole attention mask, if the caller gave one
    positions: Tensor | None  # the whole position ids, if the caller gave them
    highest_position: Tensor
    pads: int = 0  # how many tokens shard_batch has appended
    cached: bool = False  # one process would have made a cache, which changes the rule for where documents start
    exchanges: int = 0  # calls of attention and of delta nets so far

    def real(self) -> Tensor | None:
        """[rows, length], given the positions: False at padding, the caller's or `shard_batch`'s. None without any."""
        if self.padding is not None:
            return self.padding.bool()
        if not self.pads or self.positions is None:
            return None
        real = torch.arange(self.length, device=self.positions.device) < self.length - self.pads
        return real.expand_as(self.positions)


def current_shard() -> Shard | None:
    """None while torch.compile traces, since a sequence-parallel forward pass is never traced as a whole."""
    return None if torch.compiler.is_compiling() else context.current().shard


def option(config: Any, batch: Batch, name: str, default: bool = False) -> bool:
    """A flag that the call gives, or else the config."""
    return bool(getattr(config, name, default) if batch.get(name) is None else batch[name])


def ignore_index_of(batch: Batch) -> int:
    return batch.get("ignore_index", IGNORE_INDEX)


def tokens_of(batch: Batch) -> Tensor:
    tokens = batch.get("inputs_embeds") if batch.get("input_ids") is None else batch["input_ids"]
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or not tokens.size(1):
        raise UlyssesError("the batch needs input_ids or inputs_embeds, as a tensor of [batch, seq, ...] with seq > 0")
    return tokens


def check_shapes(batch: Batch) -> None:
    rows, length = tokens_of(batch).shape[:2]
    for name in PER_TOKEN:
        value = batch.get(name)
        allowed = [(rows, length), (1, length)] if name == "position_ids" else [(rows, length)]
        if value is not None and not (isinstance(value, Tensor) and value.shape in allowed):
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
            raise UlyssesError(
                f"{name} {found}, but sequence parallelism needs an entry for each token: [{rows}, {length}]"
            )


def live_labels(batch: Batch) -> int:
    targets = batch.get("shift_labels")
    return 0 if targets is None else int((targets != ignore_index_of(batch)).sum())


def digest(*tensors: Tensor | None) -> int:
    """By which ranks compare their inputs."""
    return zlib.crc32(b"".join(x.detach().cpu().double().numpy().tobytes() for x in tensors if x is not None))
