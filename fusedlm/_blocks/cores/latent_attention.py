"""The core of DeepSeek's latent attention. csrc/ops/blocks/latent_attention.c has the formula.

Its state is the normed latent and the channels that all keys share, which a cache holds as its keys and its values.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlm._blocks.trace import Call, Section, Trace
from fusedlm._fallback import Unsupported, require

_UNLIKE = "its latent attention does more than project, normalise, expand, rotate and attend"
_OF_A_CALL: tuple[str, ...] = "causal", "window", "returns_state", "cos", "sin", "query_scales"
_OF_A_CALL += "key_mask", "key_range", "cu_seqlens", "k_cache"


class LatentAttention(NamedTuple):
    inputs: tuple[Any, ...]  # q or its latent; then the latent of k and v, with the shared channels after it
    output: Any
    heads: int
    dim: int
    v_dim: int
    scale: float
    kv_up: Any = None
    kv_norm: Any = None
    q_up: Any = None
    q_norm: Any = None
    interleaved: bool = False
    dropout: Any = 0.0
    causal: bool = False

    # For whoever makes a call's inputs, as in Attention.
    module: Any = None
    rope: Any = None
    rotary: int = 0
    needs_tables: bool = True
    query_scale: Any = None
    cache_slot: Any = None
    rank: int = 0  # of the latent of k and v
    shared_dim: int = 0
    regroups: bool = False  # the model's RoPE moves each pair to the two halves. Only a cache can tell.
    softcap: float = 0.0  # this and the next are declined
    sinks: Any = None

    @classmethod
    def read(cls, trace: Trace, section: Section) -> "LatentAttention | None":
        """Works back from what attention was given."""
        attention = trace.take("attention") if {"attention", "projection"} <= section.roles else None
        if attention is None:
            return None
        q, k, v = attention.given  # [batch, seq, heads, dim]
        core = cls((), section.output.subject, q.size(2), q.size(3), v.size(3), **attention.subject)
        is_plain = k.shape == q.shape and len(section.inputs) == 2 and not (core.softcap or core.sinks)
        require(is_plain and trace.same(section.output.given[0], attention.results[0].flatten(2)), _UNLIKE)

        kv_up, latent, shared = _before_expansion(trace, k, v)
        core = core._replace(kv_up=kv_up, rank=latent.size(3), shared_dim=shared.size(3))
        if "cache" in section.roles and (cache := trace.take("cache")):
            require(all(map(trace.same, (latent, shared), cache.results)), _UNLIKE)
            core, (latent, shared) = core._replace(cache_slot=cache.subject), cache.given
        if "query_scale" in section.roles and (factors := trace.take("query_scale")):
            core, q = core._replace(query_scale=factors.subject), q / factors.results[0]
        if "rope" in section.roles and (rope := trace.take("rope")):
            own, rotated = q.split([core.dim - core.shared_dim, core.shared_dim], 3)
            require(len(rope.given) == 2 and all(map(trace.same, (rotated, shared), rope.results)), _UNLIKE)
            core, q, shared = core._with_rope(rope.subject), torch.cat((own, rope.given[0]), 3), rope.given[1]
        return core._with_inputs(trace, section, q.flatten(2), latent.flatten(2), shared.flatten(2))

    def _with_rope(self, layout: Any) -> "LatentAttention":
        """Scores do not depend on the order of the channels, so the kernels leave each pair where it is."""
        require(not layout.axial, "it rotates q and k in a way of its own")
        own = dataclasses.replace(layout, interleaved=True, regroups=False) if layout.regroups else layout
        return self._replace(rope=own, rotary=self.shared_dim, interleaved=own.interleaved, regroups=layout.regroups)

    def _with_inputs(self, trace: Trace, section: Section, q: Tensor, latent: Tensor, shared: Tensor) -> Any:
        kv_norm, latent = trace.source("norm", latent)
        core = self._replace(kv_norm=kv_norm)
        if q_up := trace.take("projection", lambda call: trace.same(q, call.results[0])):
            q_norm, q = trace.source("norm", q_up.given[0])
            core = core._replace(q_up=q_up.subject, q_norm=q_norm)
        require(kv_norm and bool(core.q_up) == bool(core.q_norm), _UNLIKE)
        sizes = q.size(-1), self.rank, self.shared_dim
        require(not any(size % 8 for size in sizes), "a latent, or the part of k that heads share, is no multiple of 8")
        for first, second in itertools.permutations(section.inputs):
            if trace.same(q, first.results[0]) and trace.same(torch.cat((latent, shared), 2), second.results[0]):
                return core._replace(inputs=(first.subject, second.subject))
        raise Unsupported(_UNLIKE)

    def rotates(self, tables: Any) -> bool:
        return self.rope is not None and (self.needs_tables or tables is not None)

    def named(self, call: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(zip(self._fields[: self._fields.index("module")], self, strict=False))
        return own | {name: call[name] for name in _OF_A_CALL if name in call}

    def cached(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """What the model would give its cache, each [batch, seq, 1, channels]."""
        sizes = [state.size(2) - self.shared_dim - self.rank, self.shared_dim, self.rank]
        _, shared, latent = state[:, :, None].split(sizes, 3)
        return latent, self.in_model_order(shared)

    def in_model_order(self, shared: Tensor) -> Tensor:
        return shared.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.regroups else shared

    def in_kernel_order(self, shared: Tensor) -> Tensor:
        return shared.unflatten(-1, (2, -1)).mT.flatten(-2) if self.regroups else shared


def _before_expansion(trace: Trace, k: Tensor, v: Tensor) -> tuple[Any, Tensor, Tensor]:
    """The projection that made v, its input and the rest of k, each as one head."""

    def made_v(call: Call) -> bool:
        made = call.results[0]
        is_by_head = made.numel() > v.numel() and made.numel() % v.shape[:3].numel() == 0
        return is_by_head and trace.same(v, made.view(*v.shape[:3], -1)[..., -v.size(3) :])

    if (call := trace.take("projection", made_v)) is None:
        raise Unsupported(_UNLIKE)
    own = call.results[0].view(*v.shape[:3], -1)[..., : -v.size(3)]
    shared = k[:, :, :1, own.size(3) :]
    require(shared.numel() and trace.same(k, torch.cat((own, shared.expand(*k.shape[:3], -1)), 3)), _UNLIKE)
    return call.subject, call.given[0].view(*v.shape[:2], 1, -1), shared


CORE = LatentAttention
