"""The two exchanges round an attention layer. Tensors are [batch, seq, heads, dim].

What travels is laid out as [seq, batch, channels]. The blocks that arrive then already lie in the order of the
sequence, and the kernels read q, k and v where they are.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedlm._ops.collectives import SeqAllToAll
from fusedlm._ops.group import validate_ulysses_config


def scatter_heads(q: Tensor, k: Tensor, v: Tensor, group: ProcessGroup) -> list[Tensor]:
    """From this rank's tokens of every head to every token of its heads, in one exchange."""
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
