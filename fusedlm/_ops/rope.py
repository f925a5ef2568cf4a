"""Rotary position embedding."""

from fusedlm._fallback import require
from fusedlm._ops.library import library_of
from fusedlm._ops.operation import Array, ArrayT, Library, Named, Needs, Operation, Pass


def _outputs(library: Library, needs: Needs, given: Named) -> Named:
    return {"q_out": library.empty_like(given["q"]), "k_out": library.empty_like(given["k"])}


def stock_rotation(x: Array, cos: Array, sin: Array, interleaved: bool, axial: bool = False) -> Array:
    import torch

    rotary = cos.shape[-1]
    head = x[..., :rotary]
    if interleaved:
        partners = torch.stack((-head[..., 1::2], head[..., ::2]), -1).flatten(-2)
    else:
        first, second = head.unflatten(-1, (1 + axial, 2, rotary // (2 + 2 * axial))).unbind(-2)
        partners = torch.cat((-second, first), -1).flatten(-2)
    rotated = head * cos.unsqueeze(-2) + partners * sin.unsqueeze(-2)
    return torch.cat((rotated.to(x.dtype), x[..., rotary:]), -1)


def _require(needs: Needs, given: Named) -> None:
    require("cos" not in needs and "sin" not in needs, "rope's kernel gives no gradient to cos or sin")


# The backward pass is the adjoint rotation of the incoming gradients.
_ROPE = Operation(
    "rope",
    Pass("rope", _outputs),
    Pass("rope", _outputs),
    results={"q_out": "q", "k_out": "k"},
    reference=lambda q, k, **rest: (stock_rotation(q, **rest), stock_rotation(k, **rest)),
    gradients={"q": "q_out", "k": "k_out"},
    keep=lambda known: {"adjoint": True},
    require=_require,
)


def rope(q: ArrayT, k: ArrayT, cos: ArrayT, sin: ArrayT, *, interleaved: bool = False) -> tuple[ArrayT, ArrayT]:
    """Rotates q and k, each [batch, seq, heads, dim]. The results keep their dtype, whatever the tables'.

    `cos` and `sin` are [seq, rotary] or [1 or batch, seq, rotary], with an entry for each rotated channel as in
    transformers; channels from `rotary` on are copied. Channel i is paired with i + rotary / 2, or with its
    neighbour if `interleaved`.
    """
    return rotate(q, k, cos, sin, interleaved=interleaved, axial=False)


def rotate(q: ArrayT, k: ArrayT, cos: ArrayT, sin: ArrayT, *, interleaved: bool, axial: bool) -> tuple[ArrayT, ArrayT]:
    """`rope`, for patched models. If `axial`, each half of the rotated channels is rotated on its own."""
    library = library_of("q", q)
    library.require("k", k)
    given = {"q": q, "k": k, "cos": cos, "sin": sin, "interleaved": interleaved, "axial": axial}
    q_out, k_out = library.run(_ROPE, given)
    return q_out, k_out
