"""The core `output(attention(q, k, v) * sigmoid(gate))`. csrc/ops/blocks/attention.h lists the steps before attention.

Its state is the keys and values. A call returns them if given `returns_state`, or if it lends them to later
layers, and a decoder keeps a KV cache.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlm._blocks.trace import Section, Trace
from fusedlm._compat.torch import share_on_bound
from fusedlm._fallback import Unsupported, require

SIDE_BY_SIDE, QKV_BY_HEAD, GATE_BY_HEAD, V_FROM_K, BORROWED = range(5)  # the order of the inputs' columns

_UNLIKE = "its attention does more than project, normalise, rotate, attend and gate"
_OF_A_CALL = (
    *("causal", "window", "returns_state", "cos", "sin", "query_scales", "key_mask", "key_range", "cu_seqlens"),
    *("attended", "gate", "keys", "values", "k_cache", "v_cache"),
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
    clamp_share: float = 0.0  # of its gradient, that a value passes if it lies exactly on the limit
    q_norm: Any = None
    k_norm: Any = None
    v_norm: Any = None
    interleaved: bool = False
    axial: bool = False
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
    loan: str | None = None  # the name under which it lends its keys and values, or borrows them

    @classmethod
    def read(cls, trace: Trace, section: Section) -> "Attention | None":
        """Works back from what attention was given. That call's subject has the fields that only it knows."""
        attention = (
            trace.take("attention") if "attention" in section.roles and "projection" not in section.roles else None
        )
        if attention is None:
            return None
        q, k, v = attention.given  # [batch, seq, heads, dim]
        core = cls((), section.output.subject, q.size(2), k.size(2), q.size(3), **attention.subject)
        require(k.shape == v.shape, "keys and values differ in shape")
        if loan := trace.take("borrow") or trace.take("lend"):
            require(all(map(trace.same, (k, v), loan.given or loan.results)), _UNLIKE)
            core = core._replace(loan=loan.subject, order=SIDE_BY_SIDE if loan.given else BORROWED)
        if core.order != BORROWED and "cache" in section.roles and (cache := trace.take("cache")):
            require(trace.same(k, cache.results[0]) and trace.same(v, cache.results[1]), _UNLIKE)
            core, (k, v) = core._replace(cache_slot=cache.subject), cache.given
        if "query_scale" in section.roles and (factors := trace.take("query_scale")):
            core, q = core._replace(query_scale=factors.subject), q / factors.results[0]
        if "rope" in section.roles:
            core, (q, k) = core._before_rope(trace, q, k)
        (q_norm, q), (k_norm, k), (v_norm, raw) = (_before_norm(trace, x) for x in (q, k, v))
        require(not v_norm or raw.dim() == 4, _UNLIKE)  # a norm of all its heads together
        limits, qkv = zip(*(trace.source("clamp", x.flatten(2)) for x in (q, k, raw)), strict=True)
        require(len(set(limits)) == 1, _UNLIKE)
        core = core._replace(q_norm=q_norm, k_norm=k_norm, v_norm=v_norm)
        if limits[0]:
            core = core._replace(clamp=limits[0], clamp_share=share_on_bound(are_tensors=False))
        return core._with_inputs(trace, section, qkv, attention.results[0].flatten(2))

    def _before_rope(self, trace: Trace, q: Tensor, k: Tensor) -> tuple["Attention", list[Tensor]]:
        """One call rotates q and k, or one each."""
        heads, count = [q, k], 1 if self.order == BORROWED else 2
        calls = list(iter(lambda: trace.take("rope"), None))
        pairs = [pair for call in calls for pair in zip(call.given, call.results, strict=True)]
        layout, rotary = calls[0].subject, pairs[0][0].size(3)
        require(not layout.regroups, "it rotates q and k in a way of its own")
        require(len(pairs) == count and all(call.subject == layout for call in calls), _UNLIKE)
        for place, (x, rotated) in enumerate(pairs):
            require(trace.same(heads[place][..., :rotary], rotated), _UNLIKE)
            heads[place] = torch.cat((x, heads[place][..., rotary:]), 3)
        return self._replace(rope=layout, rotary=rotary, interleaved=layout.interleaved, axial=layout.axial), heads

    def _with_fewer_inputs(self, trace: Trace, section: Section, qkv: tuple[Tensor, ...], attended: Tensor) -> Any:
        """For the orders that lack v."""
        order, made = (BORROWED, qkv[:1]) if self.order == BORROWED else (V_FROM_K, qkv[:2])
        is_fed = order == BORROWED or (self.v_norm and trace.same(qkv[2], qkv[1]))
        require(is_fed and len(section.inputs) <= 2 and trace.same(section.output.given[0], attended), _UNLIKE)
        for inputs in itertools.permutations(section.inputs):
            if len(inputs) == len(made) and all(map(trace.same, made, (call.results[0] for call in inputs))):
                return self._replace(inputs=tuple(call.subject for call in inputs), order=order)
        raise Unsupported(_UNLIKE)

    def _with_inputs(self, trace: Trace, section: Section, qkv: tuple[Tensor, ...], attended: Tensor) -> "Attention":
        cols = sum(call.results[0].size(-1) for call in section.inputs)
        extra = cols - (self.heads + 2 * self.kv_heads) * self.dim
        if extra < 0 or self.order == BORROWED:
            return self._with_fewer_inputs(trace, section, qkv, attended)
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
        given = {name: call[name] for name in _OF_A_CALL if name in call}
        return own | given | ({"returns_state": True} if self.lends else {})

    @property
    def lends(self) -> bool:
        return self.loan is not None and self.order != BORROWED

    @property
    def borrows(self) -> bool:
        return self.order == BORROWED

    def cached(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """What the model would give its cache, each [batch, seq, kv_heads, dim]."""
        if self.v_norm:
            x = state.unflatten(-1, (-1, self.dim))
            _, k, v = x.split([x.size(2) - 2 * self.kv_heads, self.kv_heads, self.kv_heads], 2)
        else:
            _, k, v, *_ = self.split(state)
        return k, v

    def split(self, state: Tensor) -> list[Tensor]:
        """q, k, v and any gate, each [batch, seq, heads, dim]. Staged q and k take the place of the raw ones."""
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
