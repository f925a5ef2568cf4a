"""A packed experts module's forward in torch, for the calls that no fused core takes.

It waits once for the device, to learn each expert's rows. Only experts that have rows are expanded, one at a time, and
again in the backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm._blocks.packed_stacks import ADAPTERS, packed_weight, stack_names
from fusedlm._hf.packed_experts.expansion import expander
from fusedlm._ops.torch_library import TORCH

Runs = dict[int, int]  # the count of rows of each expert that has any, in the rows' order


class _Product(torch.autograd.Function):
    """With `back`, by the transposed weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Any, runs: Runs, back: bool) -> Tensor:
        ctx.arguments, expert = (stack, runs, not back), expander(stack, x.dtype)
        y, sizes = x.new_empty(len(x), stack.packing.inputs if back else stack.data.size(1)), list(runs.values())
        for i, rows, out in zip(runs, x.split(sizes), y.split(sizes), strict=True):
            torch.mm(rows, expert(i) if back else expert(i).T, out=out)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _Product.apply(dy, *ctx.arguments), None, None, None


def _project(module: Any, name: str, x: Tensor, runs: Runs, experts: Tensor) -> Tensor:
    y = _Product.apply(x, packed_weight(module, name), runs, False)
    if module.has_bias:  # an embedding's gradient is summed in float32, and an index's is not
        y = y + F.embedding(experts, getattr(module, f"{name}_bias").float()).to(y.dtype)
    for a, b, scale in vars(module).get(ADAPTERS, {}).get(name, ()):
        a, b = a.to(x.dtype).unbind(), b.to(x.dtype).contiguous().unbind()
        pieces = zip(runs, x.split(list(runs.values())), strict=True)
        y = y.add(torch.cat([F.linear(F.linear(rows, a[i]), b[i]) for i, rows in pieces]), alpha=scale)
    return y


@torch.compiler.disable
def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An index past the last expert is another rank's, and adds nothing."""
    (up, down), (tokens, top_k) = stack_names(module), top_k_index.shape
    count, dtype = len(getattr(module, up)), TORCH.autocast_dtype(hidden_states) or hidden_states.dtype
    experts, pairs = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count + 1, device=experts.device)).tolist()
    if ends[0]:
        raise IndexError("an expert's index is negative")
    runs = {i: ends[i + 1] - ends[i] for i in range(count) if ends[i + 1] > ends[i]} or {0: 0}
    experts, pairs = experts[: ends[-1]], pairs[: ends[-1]]

    h = _project(module, up, hidden_states.to(dtype)[pairs // top_k], runs, experts)
    h = module._apply_gate(h) if module.has_gate else module.act_fn(h)
    y = _project(module, down, h.to(dtype), runs, experts)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, experts)
    y = y * top_k_weights.flatten()[pairs, None]
    slots = y.new_zeros(tokens * top_k, y.size(1)).index_copy_(0, pairs, y)
    return slots.view(tokens, top_k, y.size(1)).sum(1).to(hidden_states.dtype)
