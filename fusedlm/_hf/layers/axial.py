"""A whole layer with RoPE along two axes.

A score does not change if the channels of q and k are reordered alike. So the halves are given copies of the
weights that make q and k, with each head's quarters swapped, and then rotate in their usual way.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fusedlm._blocks.cores.attention import SIDE_BY_SIDE
from fusedlm._blocks.halves import Tensors
from fusedlm._blocks.spec import Linear, Norm
from fusedlm._compat.torch import tree_leaves
from fusedlm._fallback import require
from fusedlm._hf.layers.decoder import HALF, LAYER, FusedLayer
from fusedlm._hf.layers.operands import operands_of
from fusedlm._hf.layers.program import Form, Program, Programs
from fusedlm._hf.layers.recognition import recognise
from fusedlm._hf.layers.spec import POSITIONS, LayerSpec
from fusedlm._hf.leaves.axial_rope import Axial, require_two_axes, swap_quarters
from fusedlm._hf.patch import Plan
from fusedlm._hf.switches import Switches

_UNUSUAL = "RoPE along two axes needs a projection each for q, k and v, and no cache"


def _by_channel(operand: Linear | Norm) -> list[Tensor | None]:
    """Its tensors whose first axis runs over its results."""
    if isinstance(operand, Norm):
        return [operand.weight, operand.bias]
    require(not (operand.weight.packing or operand.weight.transposed), "RoPE along two axes needs float weights")
    return [operand.weight.data, operand.bias, operand.lora and operand.lora.b]


class _Swapping(Programs):
    def find(self, layer: nn.Module, form: Form) -> tuple[Program, Tensors]:
        core: Any = self.spec.attention
        program, weights = super().find(layer, form)
        operands = operands_of(layer, self.spec.parts, checks=False)
        refs = filter(None, (*core.inputs[:2], core.q_norm, core.k_norm))
        own = [x for ref in refs for x in _by_channel(operands.pop(ref.path)) if x is not None]
        others = tree_leaves([each for each in operands.values() if isinstance(each, tuple)])
        require(not any(x is other for x in own for other in others), "q or k shares a weight with another module")
        return program, tuple(swap_quarters(w, core.dim, 0) if any(w is x for x in own) else w for w in weights)


class AxialLayer(FusedLayer):
    def bind(self, spec: LayerSpec, simpler: tuple[LayerSpec, ...] = ()) -> None:
        super().bind(spec, simpler)
        self.programs = _Swapping(spec)

    def _judge(self, layer: Any, x: Any, given: dict[str, Any]) -> tuple[Form, tuple[Any, ...]]:
        require_two_axes(given.get(POSITIONS))
        return super()._judge(layer, x, given)


def plan_axial_layers(plans: Mapping[nn.Module, Plan], switches: Switches) -> None:
    """A call that the attention half refuses, as with packed weights, still runs the MLP's."""
    for layer, plan in plans.items():
        core: Any = plan.fusion.spec.attention if type(plan.fusion) is FusedLayer else None
        if not (core and isinstance(core.rope, Axial)):
            continue
        whole = plan.fusion.spec  # type: ignore[union-attr]
        unplanned = {**plans, layer: Plan()}  # its own findings may name a stock MLP
        plan.spec = simpler = recognise(layer, unplanned, switches, **{core.module[0]: _UNUSUAL})
        plan.findings[HALF] = None
        if len(core.inputs) == 3 and core.order == SIDE_BY_SIDE and core.cache_slot is None and not core.loan:
            plan.fusion = AxialLayer(spec=whole, simpler=(simpler,))
        else:
            plan.fusion, plan.findings[LAYER] = FusedLayer(spec=simpler), simpler.refusal
