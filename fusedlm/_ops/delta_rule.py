"""The gated delta rule: linear attention whose state decays, and is corrected towards each new value."""

import contextlib

from fusedlm._fallback import UnsupportedValueError
from fusedlm._ops.library import library_of
from fusedlm._ops.operation import Array, Arrays, ArrayT, Library, Named, Needs, Operation, Pass, widened
from fusedlm._ops.sequences import each_sequence, require_ndim, sequence_count

_CHUNK = 64  # the reference's
_L2_EPS = 1e-6  # FL_L2_EPS


def _scale(given: Named) -> float:
    scale = given.get("scale")
    return (given["q"].shape[3] or 1) ** -0.5 if scale is None else scale  # the kernel rejects a head dim of 0


def _state_shape(given: Named) -> tuple[int, ...]:
    q, v = given["q"], given["v"]
    return sequence_count(q, given.get("cu_seqlens")), v.shape[2], q.shape[3], v.shape[3]


def _outputs(library: Library, needs: Needs, given: Named) -> Named:
    v = given["v"]
    final_state = library.empty(v, _state_shape(given), library.float32) if given.get("output_final_state") else None
    return {"scale": _scale(given), "out": library.empty_like(v), "final_state": final_state}


def _gradients(library: Library, needs: Needs, given: Named) -> Named:
    gradients = {f"d{name}": library.empty_like(given[name]) for name in {"q", "k", "v", "g", "beta", *needs}}
    return {"scale": _scale(given), **gradients}


def _in_chunks(q: Array, k: Array, v: Array, g: Array, beta: Array, restarts: Array, state: Array) -> Arrays:
    """The formulas of csrc/cpu/kernels/delta.h, with the decays masked between documents."""
    import torch

    outs = [v[:, :0]]
    for first in range(0, q.shape[1], _CHUNK):
        qs, ks, vs, gs, betas = (x[:, first : first + _CHUNK].transpose(1, 2) for x in (q, k, v, g, beta))
        document = restarts[:, None, first : first + _CHUNK, None].cumsum(2)
        below = torch.ones(gs.shape[2], gs.shape[2], dtype=torch.bool, device=q.device).tril(-1)
        spans = gs.where(below, 0).cumsum(2)  # [i, j] sums g over (j, i]
        decay = spans.masked_fill(below.mT | (document != document.mT), -torch.inf).exp()
        kept = gs.cumsum(2).masked_fill(document > 0, -torch.inf).exp()
        system, residual = betas * (ks @ ks.mT) * decay, betas * (vs - kept * (ks @ state))
        u = torch.linalg.solve_triangular(system, residual, upper=False, unitriangular=True)
        outs.append((kept * (qs @ state) + (qs @ ks.mT * decay) @ u).transpose(1, 2))
        state = kept[:, :, -1:] * state + ks.mT @ (decay[:, :, -1:].mT * u)
    return torch.cat(outs, 1), state


def stock_delta_rule(**given: Array) -> Arrays:
    import torch
    import torch.nn.functional as F

    q, k, v, g, beta = (widened(given[name]) for name in ("q", "k", "v", "g", "beta"))
    state, restarts = given.get("initial_state"), given.get("restarts")
    if given.get("l2_norm"):
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _L2_EPS) for x in (q, k))
    if given.get("A_log") is not None:
        g = -widened(given["A_log"]).exp() * F.softplus(g if given.get("dt_bias") is None else g + given["dt_bias"])
    if given.get("beta_limit"):
        beta = given["beta_limit"] * beta.sigmoid()
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q * _scale(given), k))
    restarts = q.new_zeros(q.shape[:2], dtype=torch.bool) if restarts is None else restarts
    state = v.new_zeros(_state_shape(given)) if state is None else state
    with contextlib.nullcontext() if q.is_meta else torch.autocast(q.device.type, enabled=False):
        tokens = q, k, v, g.unsqueeze(-1), beta.unsqueeze(-1), restarts
        out, final_state = each_sequence(_in_chunks, tokens, state, given.get("cu_seqlens"))
    return out.to(given["v"].dtype), final_state if given.get("output_final_state") else None


_DELTA_RULE = Operation(
    "gated_delta_rule",
    Pass("delta_rule_forward", _outputs, output_final_state="bool"),
    Pass("delta_rule_backward", _gradients),
    results={"out": "dout", "final_state": "dfinal_state"},
    reference=stock_delta_rule,
)


def chunk_gated_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: ArrayT,
    beta: ArrayT,
    scale: float | None = None,
    initial_state: ArrayT | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    A_log: ArrayT | None = None,
    dt_bias: ArrayT | None = None,
    cu_seqlens: ArrayT | None = None,
    restarts: ArrayT | None = None,
) -> tuple[ArrayT, ArrayT | None]:
    """For each token, `S = exp(g) S`, `S += k (beta (v - Sᵀk))ᵀ` and `out = scale Sᵀq`. Returns out and the last S.

    q and k are [batch, seq, key_heads, key_dim], v is [batch, seq, heads, value_dim], and g and beta are
    [batch, seq, heads]. Neighbouring heads share a key head.

    Args:
        scale: `key_dim ** -0.5` by default.
        initial_state: float32 [sequences, heads, key_dim, value_dim]; zeros by default.
        output_final_state: without it, the final state is None.
        use_qk_l2norm_in_kernel: divides each head of q and of k by `sqrt(sum(x²) + 1e-6)`.
        use_beta_sigmoid_in_kernel: beta is given before its sigmoid.
        allow_neg_eigval: doubles that sigmoid.
        A_log: [heads]. With it, the decay's logarithm is `-exp(A_log) * softplus(g + dt_bias)`.
        dt_bias: [heads].
        cu_seqlens: integer [sequences + 1], the boundaries of sequences packed into a batch of one.
        restarts: bool [batch, seq]; True marks a token that starts from a state of zeros.
    """
    library = library_of("q", q)
    library.require("v", v)
    require_ndim("q", q, "batch, seq, key_heads, key_dim")
    require_ndim("v", v, "batch, seq, heads, value_dim")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise UnsupportedValueError("allow_neg_eigval doubles the sigmoid, so it needs use_beta_sigmoid_in_kernel")
    if dt_bias is not None and A_log is None:
        raise UnsupportedValueError("dt_bias was given without A_log")
    q, k, v = library.autocast(q, k, v)
    given: Named = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "A_log": A_log, "dt_bias": dt_bias}
    given |= {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "restarts": restarts, "scale": scale}
    given |= {"l2_norm": use_qk_l2norm_in_kernel, "output_final_state": output_final_state}
    given["beta_limit"] = (2.0 if allow_neg_eigval else 1.0) if use_beta_sigmoid_in_kernel else 0.0
    out, final_state = library.run(_DELTA_RULE, given)
    return out, final_state
