"""RoPE along an image's two axes, as in Gemma 4's vision tower. Each half of a head is rotated on its own."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._compat.reflection import globals_used
from fusedlm._fallback import Unsupported, require
from fusedlm._hf.leaves import rope
from fusedlm._hf.leaves.attention import FusedAttention, plan_attention
from fusedlm._hf.patch import Plan
from fusedlm._hf.rebind import rebind
from fusedlm._hf.recognise.probe import agree, probe, random
from fusedlm._hf.switches import Switches

AXIAL = rope.Layout(axial=True, heads_axis=2, promotes=True)


def require_two_axes(positions: Any) -> None:
    require(isinstance(positions, Tensor) and positions.shape[-1:] == (2,), "its positions do not have two axes")


class _FusedAxialRope(rope.FusedRope):
    def _rotate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) != 4 or kwargs or args[0].size(-1) % 4:
            raise Unsupported("it was called with other arguments than (x, cos, sin, position_ids)")
        require_two_axes(args[3])
        return super()._rotate(args[:3], {})


class AxialAttention(FusedAttention):
    def bind(self, axial: str, **recipe: Any) -> None:  # type: ignore[override]
        """`axial` names the function among the forward's globals."""
        super().bind(**recipe)
        forward = recipe["module_class"].forward
        self.rotate = globals_used(forward)[axial]
        self.overrides[axial] = _FusedAxialRope(self, axial, self.rotate, {(1, 3, None): AXIAL})
        self.forward = rebind(forward, self.overrides)

    def skipped_functions(self) -> list[Any]:
        return [*super().skipped_functions(), self.rotate]


@probe
def _is_axial(function: rope.Rotate) -> bool:
    for dim in (16, 24):
        x, (cos, sin) = torch.logspace(-3, 3, 5).view(5, 1, 1) * random(2, 5, 3, dim), random(2, 2, 5, dim)
        actual = function(x.clone(), cos.clone(), sin.clone(), torch.randint(-1, 64, (2, 5, 2)))
        if not agree(actual, AXIAL.evaluate(x, cos, sin)):
            return False
    return bool(function(x.bfloat16(), cos, sin, torch.zeros(2, 5, 2)).dtype == torch.float32)


def plan_axial_attention(module: nn.Module, switches: Switches) -> Plan | None:
    functions = rope.functions(globals_used(type(module).forward)) if switches.rope else {}
    if len(functions) != 1:
        return None
    ((name, function),) = functions.items()
    is_candidate = inspect.isfunction(function) and [*inspect.signature(function).parameters][3:4] == ["position_ids"]
    plan = plan_attention(module, switches) if is_candidate and _is_axial(function) else None
    if plan and isinstance(plan.fusion, FusedAttention):
        return Plan(AxialAttention(axial=name, **plan.fusion.recipe), plan.findings | {"rope": None})
    return plan
