"""The function with which a modeling file applies rotary position embeddings."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedlm import functional
from fusedlm.patching.patch import REFUSALS, Fusion
from fusedlm.patching.probe import agree, probe, random

GLOBAL_NAME = "apply_rotary_pos_emb"


class FusedRope:
    """Takes the place of `apply_rotary_pos_emb`, on [batch, heads, seq, dim]."""

    def __init__(self, owner: Fusion, stock: Callable[..., Any], interleaved: bool) -> None:
        self.owner, self.stock, self.interleaved = owner, stock, interleaved

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 4:
            self.owner.count_fallback("rope", "it was called with other arguments than (q, k, cos, sin)")
            return self.stock(*args, **kwargs)
        q, k, cos, sin = args
        if q.dim() != 4 or cos.dim() != 3 or not q.size(2) == k.size(2) == cos.size(1) or q.size(3) != k.size(3):
            self.owner.count_fallback("rope", "q, k and the tables do not have the usual shapes")
        elif cos.requires_grad or sin.requires_grad:
            self.owner.count_fallback("rope", "its tables are being trained")
        elif not self.owner.lacks_kernels("rope", q, k, cos, sin):
            try:
                q, k = functional.rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin, interleaved=self.interleaved)
                return q.transpose(1, 2), k.transpose(1, 2)
            except REFUSALS as error:
                self.owner.count_refusal("rope", error)
        return self.stock(*args)


def replacements(owner: Fusion, used: dict[str, Any], interleaved: bool) -> dict[str, Callable[..., Any]]:
    """For the globals that a forward uses. It may choose another rotary function, which is then only counted."""

    def counted(name: str, /, *args: Any, **kwargs: Any) -> Any:
        owner.count_fallback("rope", f"it called `{name}`, which has no kernel")
        return used[name](*args, **kwargs)

    others = {name: functools.partial(counted, name) for name in used if "rotary" in name and callable(used[name])}
    return {**others, GLOBAL_NAME: FusedRope(owner, used[GLOBAL_NAME], interleaved)}


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    rotary = cos.size(-1)
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = x[..., :rotary].unflatten(-1, pairs).unbind(axis)
    turned = torch.stack((-b, a), axis).flatten(-2)
    return torch.cat((x[..., :rotary] * cos[:, None] + turned * sin[:, None], x[..., rotary:]), -1)


@probe
def is_interleaved(function: Callable[..., Any]) -> bool | None:
    """Whether the function pairs neighbouring channels or the two halves. None if it does something else."""
    q, k = random(2, 4, 5, 16), random(2, 3, 5, 16)

    def matches(rotary: int, interleaved: bool) -> bool:
        cos, sin = random(2, 5, rotary), random(2, 5, rotary)
        actual = function(q.clone(), k.clone(), cos, sin)
        return all(agree(y, _rotate(x, cos, sin, interleaved)) for x, y in zip((q, k), actual, strict=True))

    for interleaved in (False, True):
        if matches(16, interleaved):
            with contextlib.suppress(RuntimeError):  # most refuse narrow tables, and so are never given any
                if not matches(8, interleaved):
                    return None
            return interleaved
    return None
