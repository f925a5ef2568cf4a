"""What one sequence-parallel forward pass knows about the whole sequence.

It is gathered once, and is current while the model's forward runs. Masks made meanwhile carry it to the attention
layers, so a layer that gradient checkpointing runs again sees the same one, whatever group is set by then.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedlm._hf import context


@dataclass
class Shard:
    group: ProcessGroup | None  # None in a rehearsal, which exchanges nothing
    length: int  # of the whole sequence
    padding: Tensor | None  # the whole attention mask, if the caller gave one
    positions: Tensor | None  # the whole position ids, if the caller gave them
    highest_position: Tensor
    pads: int = 0  # how many tokens shard_batch has appended
    cached: bool = False  # one process would have made a cache, which changes the rule for where documents start
    exchanges: int = 0  # attention calls so far

    def real(self) -> Tensor | None:
        """[rows, length], given the positions: False at padding, the caller's or `shard_batch`'s. None without any."""
        if self.padding is not None:
            return self.padding.bool()
        if not self.pads or self.positions is None:
            return None
        real = torch.arange(self.length, device=self.positions.device) < self.length - self.pads
        return real.expand_as(self.positions)

    def running(self) -> context.scope:
        return context.scope(shard=self)


def current_shard() -> Shard | None:
    """None while torch.compile traces, since a sequence-parallel forward pass is never traced as a whole."""
    return None if torch.compiler.is_compiling() else context.current().shard
