"""Rotary position embedding."""

from __future__ import annotations

from typing import NamedTuple

from fusedlm import _C
from fusedlm._ops.library import Library, library_of
from fusedlm._ops.operation import Array, Arrays, ArrayT, Needs, Operation


class RopeOptions(NamedTuple):
    interleaved: bool


def _forward(
    library: Library, options: RopeOptions, needs: Needs, q: Array, k: Array, cos: Array, sin: Array
) -> tuple[Array, Array]:
    q_out, k_out = library.empty_like(q), library.empty_like(k)
    library.launch(_C.rope, q, k, cos, sin, options.interleaved, False, q_out, k_out)
    return q_out, k_out


def _keep(tensors: Arrays, outputs: Arrays) -> Arrays:
    return tensors[2:]


def _backward(
    library: Library, options: RopeOptions, needs: Needs, dq_out: Array, dk_out: Array, cos: Array, sin: Array
) -> tuple[Array, Array]:
    dq, dk = library.empty_like(dq_out), library.empty_like(dk_out)
    library.launch(_C.rope, dq_out, dk_out, cos, sin, options.interleaved, True, dq, dk)
    return dq, dk


def _obstacle(library: Library, options: RopeOptions, needs: Needs, *tensors: Array) -> str | None:
    return "rope's kernel gives no gradient to cos or sin" if needs[2] or needs[3] else None


_ROPE = Operation(
    "rope", RopeOptions, _forward, results=2, keep=_keep, backward=_backward, gradients=(0, 1), obstacle=_obstacle
)


def rope(q: ArrayT, k: ArrayT, cos: ArrayT, sin: ArrayT, *, interleaved: bool = False) -> tuple[ArrayT, ArrayT]:
    """Rotates q and k, each [batch, seq, heads, dim]. The results keep their dtype, whatever the tables'.

    `cos` and `sin` are [seq, rotary] or [1 or batch, seq, rotary], with an entry for each rotated channel as in
    transformers; channels from `rotary` on are copied. Channel i is paired with i + rotary / 2, or with its
    neighbour if `interleaved`.
    """
    library = library_of("q", q)
    library.require("k", k)
    q_out, k_out = library.run(_ROPE, RopeOptions(interleaved), q, k, cos, sin)
    return q_out, k_out
