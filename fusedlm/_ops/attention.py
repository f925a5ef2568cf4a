"""Attention that never holds the matrix of scores."""

from __future__ import annotations

from typing import NamedTuple

from fusedlm import _C
from fusedlm._ops.library import Library, library_of
from fusedlm._ops.operation import Array, Arrays, ArrayT, Needs, Operation, reject_zero


class AttentionOptions(NamedTuple):
    causal: bool
    window: int | None
    scale: float | None
    softcap: float | None
    dropout: float


def _scalars(options: AttentionOptions, q: Array) -> tuple[bool, int, float, float, float]:
    causal, window, scale, softcap, dropout = options
    if scale is None:
        scale = (q.shape[3] or 1) ** -0.5  # the kernel's checks reject a head dim of 0
    return causal, window or 0, scale, softcap or 0.0, dropout


def _forward(
    library: Library,
    options: AttentionOptions,
    needs: Needs,
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    key_mask: Array | None,
    key_range: Array | None,
    cu_seqlens: Array | None,
    cu_seqlens_k: Array | None,
    seed: Array | None,
) -> tuple[Array, Array | None]:
    batch, q_len, heads, _ = q.shape
    out = library.empty_like(q)
    lse = library.empty(q, (batch, heads, q_len), library.float32) if True in needs else None
    inputs = (q, k, v, sinks, key_mask, key_range, cu_seqlens, cu_seqlens_k, seed, *_scalars(options, q))
    library.launch(_C.attention_forward, *inputs, out, lse)
    return out, lse


def _keep(tensors: Arrays, outputs: Arrays) -> Arrays:
    return *outputs, *tensors


def _backward(
    library: Library,
    options: AttentionOptions,
    needs: Needs,
    dout: Array,
    out: Array,
    lse: Array,
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    key_mask: Array | None,
    key_range: Array | None,
    cu_seqlens: Array | None,
    cu_seqlens_k: Array | None,
    seed: Array | None,
) -> tuple[Array, Array, Array, Array | None]:
    dq, dk, dv = library.empty_like(q), library.empty_like(k), library.empty_like(v)
    dsinks = library.empty_like(sinks) if needs[3] else None
    inputs = (q, k, v, sinks, key_mask, key_range, cu_seqlens, cu_seqlens_k, seed, *_scalars(options, q))
    library.launch(_C.attention_backward, dout, out, lse, *inputs, library.is_deterministic(), dq, dk, dv, dsinks)
    return dq, dk, dv, dsinks


def _obstacle(library: Library, options: AttentionOptions, needs: Needs, q: Array, *others: Array) -> str | None:
    if library.is_cuda(q) and q.dtype == library.float32:
        return "attention on CUDA needs bfloat16 or float16, but q is float32"
    return None


_ATTENTION = Operation(
    "attention",
    AttentionOptions,
    _forward,
    results=1,
    keep=_keep,
    backward=_backward,
    gradients=(0, 1, 2, 3),
    obstacle=_obstacle,
)


def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    cu_seqlens: ArrayT | None = None,
    cu_seqlens_k: ArrayT | None = None,
    key_mask: ArrayT | None = None,
    key_range: ArrayT | None = None,
    sinks: ArrayT | None = None,
    dropout: float = 0.0,
) -> ArrayT:
    """`softmax(scale * q kᵀ) v`, for q of [batch, q_len, heads, dim] and k and v of [batch, k_len, kv_heads, dim].

    A query sees the keys that every given restriction allows, and gets zeros if there are none. Queries and keys are
    aligned at their ends: the last query sits on the last key.

    Args:
        causal: hides the keys after a query's own.
        scale: `dim ** -0.5` by default.
        window: keeps the keys fewer than this many positions from a query's own.
        softcap: scores become `softcap * tanh(score / softcap)`.
        cu_seqlens: integer [sequences + 1], the boundaries of sequences packed into a batch of one.
        cu_seqlens_k: the keys' boundaries, if they differ from the queries'.
        key_mask: bool [batch, k_len]; False hides a key.
        key_range: int32 [1 or batch, q_len, 2], each query's keys as [first, end).
        sinks: [heads], the score of one more key that every query sees and whose value is zero.
        dropout: the share of weights to zero, drawn from the generator of q's device; the rest are scaled up to match.
    """
    library = library_of("q", q)
    if q.ndim != 4:
        raise ValueError(f"q has shape {list(q.shape)}, but must have shape [batch, seq, heads, dim]")
    reject_zero("window", window)
    reject_zero("softcap", softcap)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout:g}, but must be at least 0 and below 1")
    options = AttentionOptions(causal, window, scale, softcap, dropout)
    masks = key_mask, key_range, cu_seqlens, cu_seqlens_k
    seed = library.draw_seed(q) if dropout else None
    return library.run(_ATTENTION, options, *library.autocast(q, k, v), sinks, *masks, seed)[0]
