"""Gated MLPs, and GELU modules outside them. Projections are still called as modules, so adapters and hooks work."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm import functional
from fusedlm.patching.patch import REFUSALS, Fusion, Plan, has_hooks
from fusedlm.patching.probe import agree, has_weights, probe, random, rows, stand_in
from fusedlm.patching.switches import Switches

# By GELU's `approximate` argument, with None for SiLU.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: F.silu,
    "none": F.gelu,
    "tanh": functools.partial(F.gelu, approximate="tanh"),
}
_WIDTH = 16
_TOLERANCE = 1e-6  # the two GELUs differ by about 1e-4


@dataclass(frozen=True)
class Layout:
    """down(activation(gate(x)) * up(x)), by the children's names."""

    gate: str
    up: str | None  # None if `gate` computes both, with the gate in its first half
    down: str
    activation: str
    approximate: str | None


class FusedGatedMlp(Fusion):
    def __init__(self, layout: Layout, activation_class: type[nn.Module]) -> None:
        super().__init__()
        self.layout, self.activation_class = layout, activation_class
        self.operation = "swiglu" if layout.approximate is None else "geglu"

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        layout, children = self.layout, module._modules
        activation = children[layout.activation]
        if kwargs or len(args) != 1:
            self.count_fallback(self.operation, "it was not called with one positional argument")
            return type(module).forward(module, *args, **kwargs)
        if type(activation) is not self.activation_class or has_hooks(activation):
            self.count_fallback(self.operation, "its activation has hooks or was replaced")
            return type(module).forward(module, *args)

        gate = children[layout.gate](args[0])
        gate, up = gate.chunk(2, dim=-1) if layout.up is None else (gate, children[layout.up](args[0]))
        return children[layout.down](self._activate(activation, gate, up))

    def _activate(self, stock: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
        if not self.lacks_kernels(self.operation, gate, up):
            try:
                if self.layout.approximate is None:
                    return functional.swiglu(gate, up)
                return functional.geglu(gate, up, approximate=self.layout.approximate)
            except REFUSALS as error:
                self.count_refusal(self.operation, error)
        return stock(gate) * up


class FusedGelu(Fusion):
    def __init__(self, approximate: str) -> None:
        super().__init__()
        self.approximate = approximate

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            self.count_fallback("gelu", "it was not called with one positional argument")
        elif not self.lacks_kernels("gelu", args[0]):
            return functional.gelu(args[0], approximate=self.approximate)
        return type(module).forward(module, *args, **kwargs)


@probe
def _identify_gated(module: nn.Module, activation: str) -> Layout | None:
    names = [name for name, _ in module.named_children() if name != activation]
    called: list[str] = []
    matrices: dict[str, Tensor] = {}

    def project(name: str, x: Tensor) -> Tensor:
        # Of only two projections, the first must compute both halves.
        width = 2 * _WIDTH if len(names) == 2 and not called else _WIDTH
        called.append(name)
        matrices[name] = random(_WIDTH, width, dtype=torch.float64)
        return x @ matrices[name]

    members: dict[str, Any] = {name: functools.partial(project, name) for name in names}
    members[activation] = stand_in(module.get_submodule(activation))
    x = rows(_WIDTH, dtype=torch.float64)
    actual = stand_in(module, **members).forward(x)
    if sorted(called) != sorted(names):
        return None

    *inputs, down = called
    for gate, up in [(inputs[0], None)] if len(inputs) == 1 else [inputs, inputs[::-1]]:
        halves = (x @ matrices[gate]).chunk(2, dim=-1) if up is None else (x @ matrices[gate], x @ matrices[up])
        for approximate, function in ACTIVATIONS.items():
            if agree(actual, (function(halves[0]) * halves[1]) @ matrices[down], _TOLERANCE):
                return Layout(gate, up, down, activation, approximate)
    return None


@probe
def _identify_gelu(module: nn.Module) -> str | None:
    x = rows(_WIDTH, dtype=torch.float64)
    actual = stand_in(module).forward(x.clone())
    return next((name for name in ("none", "tanh") if agree(actual, ACTIVATIONS[name](x), _TOLERANCE)), None)


def _is_gelu(module: nn.Module) -> bool:
    return "gelu" in type(module).__name__.lower() and not has_weights(module)


def plan_mlp(module: nn.Module, switches: Switches) -> Plan | None:
    """A gated MLP is two or three projections and one child without weights."""
    if not 1 <= len(module._modules) <= 5:
        return None
    children = dict(module.named_children())
    weightless = [name for name, child in children.items() if not has_weights(child)]
    if len(children) in (3, 4) and len(weightless) == 1 and (layout := _identify_gated(module, weightless[0])):
        fusion = FusedGatedMlp(layout, type(children[layout.activation]))
        return Plan.fuse(fusion.operation, getattr(switches, fusion.operation), fusion)

    # The name decides only whether the report mentions it. A GELU inside gets a line of its own.
    if type(module).__name__.lower().endswith(("mlp", "experts")) and not any(map(_is_gelu, children.values())):
        return Plan.decline("swiglu", "it does not compute down(act(gate(x)) * up(x)) with SiLU or GELU")
    return None


def plan_gelu(module: nn.Module, switches: Switches) -> Plan | None:
    if not _is_gelu(module):
        return None
    approximate = _identify_gelu(module)
    if approximate is None:
        return Plan.decline("gelu", "it is neither the exact GELU nor its tanh approximation")
    return Plan.fuse("gelu", switches.geglu, FusedGelu(approximate))
