"""The core `output(attention(q, k, v) * sigmoid(gate))`. csrc/ops/blocks/attention.c lists the steps before attention.

Its state is the keys and values. A call returns them if given `returns_state`, and a decoder keeps a KV cache.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlm._blocks.trace import Section, Trace
from fusedlm._fallback import Unsupported, require

SIDE_BY_SIDE, QKV_BY_HEAD, GATE_BY_HEAD = range(3)  # the order of the inputs' columns

_UNLIKE = "its attention does more than project, normalise, rotate, attend and gate"
_OF_A_CALL = (
    *("causal", "window", "returns_state", "cos", "sin", "query_scales", "key_mask", "key_range", "cu_seqlens"),
    *("attended", "gate", "k_cache", "v_cache"),
)


class Attention(NamedTuple):
    inputs: tuple[Any, ...]
    output: Any
    heads: int
    kv_heads: int
    dim: int
    scale: float
    order: int = SIDE_BY_SIDE
    gated: bool = False
    clamp: float = 0.0
    q_norm: Any = None
    k_norm: Any = None
    interleaved: bool = False
    softcap: float = 0.0
    sinks: Any = None
    dropout: Any = 0.0
    causal: bool = False  # unless a call says otherwise

    # For whoever makes a call's inputs. Most come from the trace's subjects.
    module: Any = None
    rope: Any = None
    rotary: int = 0  # the channels that RoPE is given
    needs_tables: bool = True  # otherwise it leaves RoPE out when a call has none
    query_scale: Any = None
    cache_slot: Any = None

    @classmethod
    def read(cls, trace: Trace, section: Section) -> "Attention | None":
        """Works back from what attention was given. That call's subject has the fields that only it knows."""
        attention = trace.take("attention") if "attention" in section.roles else None
        if attention is None:
            return None
        q, k, v = attention.given  # [batch, seq, heads, dim]
        core = cls((), section.output.subject, q.size(2), k.size(2), q.size(3), **attention.subject)
        if "cache" in section.roles and (cache := trace.take("cache")):
            require(trace.same(k, cache.results[0]) and trace.same(v, cache.results[1]), _UNLIKE)
            core, (k, v) = core._replace(cache_slot=cache.subject), cache.given
        if "query_scale" in section.roles and (factors := trace.take("query_scale")):
            core, q = core._replace(query_scale=factors.subject), q / factors.results[0]
        if "rope" in section.roles and (rope := trace.take("rope")):
            rotary = rope.results[0].size(3)
            require(all(trace.same(x[..., :rotary], y) for x, y in zip((q, k), rope.results, strict=True)), _UNLIKE)
            q, k = (torch.cat((x, y[..., rotary:]), 3) for x, y in zip(rope.given, (q, k), strict=True))
            core = core._replace(rope=rope.subject, rotary=rotary, interleaved=rope.subject.interleaved)
        (q_norm, q), (k_norm, k) = _before_norm(trace, q), _before_norm(trace, k)
        limits, qkv = zip(*(trace.source("clamp", x.flatten(2)) for x in (q, k, v)), strict=True)
        require(len(set(limits)) == 1, _UNLIKE)
        core = core._replace(q_norm=q_norm, k_norm=k_norm, clamp=limits[0] or 0.0)
        return core._with_inputs(trace, section, qkv, attention.results[0].flatten(2))

    def _with_inputs(self, trace: Trace, section: Section, qkv: tuple[Tensor, ...], attended: Tensor) -> "Attention":
        cols = sum(call.results[0].size(-1) for call in section.inputs)
        extra = cols - (self.heads + 2 * self.kv_heads) * self.dim
        require(extra in (0, self.heads * self.dim) and len(section.inputs) <= 4, _UNLIKE)
        orders = [SIDE_BY_SIDE, *([GATE_BY_HEAD] if extra else [QKV_BY_HEAD] * (self.heads == self.kv_heads))]
        for inputs, order in itertools.product(itertools.permutations(section.inputs), orders):
            core = self._replace(inputs=tuple(call.subject for call in inputs), order=order, gated=bool(extra))
            projected = torch.cat([call.results[0] for call in inputs], -1)
            q, k, v, *gate = (x.flatten(2) for x in core.split(projected))
            factor = trace.factor(qkv[0], q) if trace.same(qkv[1], k) and trace.same(qkv[2], v) else None
            can_fold = factor == 1 or (factor and factor > 0 and not (core.q_norm or core.clamp))
            gated = attended * gate[0].sigmoid() if gate else attended
            if factor and can_fold and trace.same(section.output.given[0], gated):
                return core._replace(scale=core.scale * factor)
        raise Unsupported(_UNLIKE)

    def rotates(self, tables: Any) -> bool:
        return self.rope is not None and (self.needs_tables or tables is not None)

    def named(self, call: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(zip(self._fields[: self._fields.index("module")], self, strict=False))
        return own | {name: call[name] for name in _OF_A_CALL if name in call}

    def split(self, state: Tensor) -> list[Tensor]:
        """q, k, v and any gate, each [batch, seq, heads, dim]. Staged heads take the place of the raw ones."""
        heads, kv_heads, x = self.heads, self.kv_heads, state.unflatten(-1, (-1, self.dim))
        if self.order == QKV_BY_HEAD:
            return list(x.unflatten(2, (heads, 3)).unbind(3))
        is_paired = self.order == GATE_BY_HEAD
        sizes = [heads * (1 + is_paired), kv_heads, kv_heads, heads * (self.gated and not is_paired)]
        staged = x.size(2) - sum(sizes)
        q, k, v, gate, staged_k, staged_q = x.split([*sizes, min(staged, kv_heads), max(staged - kv_heads, 0)], 2)
        if is_paired:
            q, gate = q.unflatten(2, (heads, 2)).unbind(3)
        return [staged_q if staged > kv_heads else q, staged_k if staged else k, v, *[gate] * self.gated]


def _before_norm(trace: Trace, heads: Tensor) -> tuple[Any, Tensor]:
    """The norm that gave these heads, if one did, and its input."""
    for axis in (1, 2):
        norm, x = trace.source("norm", heads.transpose(1, axis))
        if norm:
            return norm, x.transpose(1, axis)
    return trace.source("norm", heads.flatten(2))


CORE = Attention
