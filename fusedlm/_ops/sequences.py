"""What the convolution and the delta rule share: sequences with states of their own, and documents within them."""

import itertools
from collections.abc import Callable

from fusedlm._fallback import UnsupportedValueError
from fusedlm._ops.operation import Array, Arrays


def require_ndim(name: str, x: Array, layout: str) -> None:
    if x.ndim != layout.count(",") + 1:
        raise UnsupportedValueError(f"{name} has shape {list(x.shape)}, but must have shape [{layout}]")


def sequence_count(tokens: Array, cu_seqlens: Array | None) -> int:
    return tokens.shape[0] if cu_seqlens is None else max(sum(cu_seqlens.shape[:1]) - 1, 0)


def each_sequence(run: Callable[..., Arrays], tokens: Arrays, state: Array, cu_seqlens: Array | None) -> Arrays:
    """For a reference: `run(*tokens, state)` gives outputs and final states, and knows only of batch entries."""
    import torch

    if cu_seqlens is None:
        return run(*tokens, state)
    bounds, (batch, length) = cu_seqlens.tolist(), tokens[0].shape[:2]
    if batch != 1 or bounds[:1] != [0] or bounds[-1] != length or bounds != sorted(bounds):
        raise IndexError(f"cu_seqlens must rise from 0 to the length {length}, and needs a batch of 1")
    parts = [
        run(*(x[:, first:end] for x in tokens), state[index : index + 1])
        for index, (first, end) in enumerate(itertools.pairwise(bounds))
    ]
    return torch.cat([out for out, _ in parts], 1), torch.cat([final for _, final in parts])
