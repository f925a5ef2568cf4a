"""A whole layer with RoPE along two axes. The stock function counts the axes of the positions at each call."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fusedlm._hf.layers.decoder import LAYER, FusedLayer
from fusedlm._hf.layers.program import Form
from fusedlm._hf.layers.spec import POSITIONS
from fusedlm._hf.leaves.axial_rope import AXIAL, require_two_axes
from fusedlm._hf.patch import Plan


class AxialLayer(FusedLayer):
    def _judge(self, layer: Any, x: Any, given: dict[str, Any]) -> tuple[Form, tuple[Any, ...]]:
        require_two_axes(given.get(POSITIONS))
        return super()._judge(layer, x, given)


def plan_axial_layers(plans: Mapping[nn.Module, Plan]) -> None:
    for plan in plans.values():
        core = plan.fusion.spec.attention if isinstance(plan.fusion, FusedLayer) else None
        if not (core and core.rope == AXIAL):
            continue
        if type(plan.fusion) is FusedLayer:
            plan.fusion = AxialLayer(**plan.fusion.recipe)
        else:
            plan.fusion, plan.findings = None, {LAYER: "it has RoPE along two axes in a layer of another kind"}
