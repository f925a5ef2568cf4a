"""The core `output(norm(rule(conv(q, k, v), a, b)) * silu(z))`: a gated delta net.

Its states are the convolution's last inputs and the rule's matrix. A call starts from zeros unless it is given the
initial ones, and writes the final ones only if it is given room for them. A decoder keeps its own.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm._blocks.trace import Call, Section, Trace
from fusedlm._fallback import Unsupported, require

_UNLIKE = "its delta net does more than project, convolve, apply the rule, normalise and gate"
_OF_A_CALL: tuple[str, ...] = "token_scales", "restarts", "cu_seqlens", "conv_states", "recurrent_states"
_OF_A_CALL += "initial_conv", "final_conv", "initial_state", "final_state"


class DeltaNet(NamedTuple):
    inputs: tuple[Any, ...]
    output: Any
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    conv_weight: Any
    norm: Any
    by_key_head: bool = False  # the order of the inputs' columns, as in Qwen3-Next
    A_log: Any = None
    dt_bias: Any = None
    beta_limit: float = 1.0

    module: Any = None  # for whoever makes a call's inputs

    @classmethod
    def read(cls, trace: Trace, section: Section) -> "DeltaNet | None":
        """The rule's subject is its module's path, and that module's own weights by their Refs."""
        if "rule" not in section.roles:
            return None
        conv, rule, norm = map(trace.take, ("conv", "rule", "gated_norm"))
        if conv is None or rule is None or norm is None:
            raise Unsupported(_UNLIKE)
        (q, k, v, g, beta), (module, weights), mixed = rule.given, rule.subject, conv.results[0]
        heads, value_dim, key_dim = *v.shape[2:], q.size(3)
        key_heads = (mixed.size(2) - heads * value_dim) // (2 * key_dim)
        require(key_heads > 0 and q.size(2) % key_heads == 0 and heads % q.size(2) == 0, _UNLIKE)

        # Some releases repeat q and k for each value head.
        keys = mixed[..., : 2 * key_heads * key_dim].unflatten(2, (-1, key_dim))
        keys = keys.repeat_interleave(q.size(2) // key_heads, 2)
        pairs = (torch.cat((q, k), 2), keys), (v.flatten(2), mixed[..., 2 * key_heads * key_dim :])
        require(all(itertools.starmap(trace.same, pairs)), _UNLIKE)
        require(trace.same(norm.given[0], rule.results[0].view(-1, value_dim)), _UNLIKE)
        require(trace.same(section.output.given[0], norm.results[0].view(*v.shape[:2], -1)), _UNLIKE)

        sizes = key_heads, heads, key_dim, value_dim
        core = cls((), section.output.subject, *sizes, conv.subject, norm.subject, module=module)
        core, a = core._with_inputs(trace, section, conv, norm, beta)
        for (A_log, rates), (dt_bias, offsets) in itertools.permutations(weights.items(), 2):
            if trace.same(g.to(a.dtype), (-rates.float().exp() * F.softplus(a.float() + offsets)).to(a.dtype)):
                return core._replace(A_log=A_log, dt_bias=dt_bias)
        raise Unsupported(_UNLIKE)

    def _with_inputs(
        self, trace: Trace, section: Section, conv: Call, norm: Call, beta: Tensor
    ) -> tuple["DeltaNet", Tensor]:
        """With its inputs, their order and beta's limit. Also returns a."""
        cols = sum(call.results[0].size(-1) for call in section.inputs)
        require(cols == conv.given[0].size(2) + self.heads * (self.value_dim + 2), _UNLIKE)
        # Those that make q, k, v and z side by side show their order. Only the others need a search.
        first, rest = list[Call](), section.inputs
        known = torch.cat((conv.given[0], norm.given[1].view(*beta.shape[:2], -1)), 2)
        while call := next((each for each in rest if _begins(trace, known, each.results[0])), None):
            first, rest, known = (
                [*first, call],
                [each for each in rest if each is not call],
                known[..., call.results[0].size(2) :],
            )
        require(len(rest) <= 2 and len(section.inputs) <= 6, _UNLIKE)
        for last, by_key_head in itertools.product(itertools.permutations(rest), (False, True)):
            inputs = *first, *last
            core = self._replace(inputs=tuple(call.subject for call in inputs), by_key_head=by_key_head)
            q, k, v, z, b, a = core.split(torch.cat([call.results[0] for call in inputs], -1))
            is_convolved = trace.same(conv.given[0], torch.cat((q, k, v), -1))
            is_gated = is_convolved and trace.same(norm.given[1], z.reshape(-1, self.value_dim))
            if is_gated and (limit := _limit_of(trace, beta, b)):
                return core._replace(beta_limit=limit), a
        raise Unsupported(_UNLIKE)

    def split(self, projected: Tensor) -> list[Tensor]:
        """q, k, v, z, b and a, each [batch, seq, channels]."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        runs, groups = ((keys, keys, values, values), (self.heads,) * 2), self.key_heads if self.by_key_head else 1
        return [
            part.flatten(2)
            for x, widths in zip(projected.split([*map(sum, runs)], 2), runs, strict=True)
            for part in x.unflatten(2, (groups, -1)).split([width // groups for width in widths], 3)
        ]

    def named(self, call: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(zip(self._fields[: self._fields.index("module")], self, strict=False))
        return own | {name: call[name] for name in _OF_A_CALL if name in call}


def _begins(trace: Trace, x: Tensor, columns: Tensor) -> bool:
    return trace.same(x[..., : columns.size(2)], columns)


def _limit_of(trace: Trace, beta: Tensor, b: Tensor) -> float | None:
    return next((limit for limit in (1.0, 2.0) if trace.same(beta, limit * b.sigmoid())), None)


CORE = DeltaNet
