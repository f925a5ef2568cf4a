"""Gated MLPs, experts and lone GELUs. Projections are still called as modules, so adapters and hooks work."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm import functional
from fusedlm._hf.hooks import GLOBAL_HOOKS, has_hooks
from fusedlm._hf.patch import REFUSALS, Fusion, Plan, unpatched_state
from fusedlm._hf.recognise.evidence import Evidence, require_probeable, why_unmatched
from fusedlm._hf.recognise.probe import agree, has_weights, probe, random, rows, settings, stand_in
from fusedlm._hf.switches import Switches
from fusedlm._ops import stock as _stock
from fusedlm._ops.activation import GELU_ERF, GELU_TANH, SILU
from fusedlm._ops.clamped_swiglu import ClampOptions, clamped_swiglu

# By GELU's `approximate` argument, with None for SiLU.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: F.silu,
    "none": F.gelu,
    "tanh": functools.partial(F.gelu, approximate="tanh"),
}
KERNEL_CODES = {None: SILU, "none": GELU_ERF, "tanh": GELU_TANH}
_APPLY_GATE = "_apply_gate"
_WIDTH = 16
_TOLERANCE = 1e-6  # the two GELUs differ by about 1e-4


def switch_of(approximate: str | None) -> str:
    """The switch for an activation, and its name in a report."""
    return "swiglu" if approximate is None else "geglu"


@dataclass(frozen=True)
class Gate:
    """activation(gate) * up."""

    approximate: str | None
    child: str | None  # the name of the activation, if that is a module


@dataclass(frozen=True)
class Wiring:
    """down(activation(gate(x)) * up(x)), by the children's names."""

    gate: str
    up: str | None  # None if `gate` computes both, with the gate in its first half
    down: tuple[str, ...]  # called in turn: a projection, and any norm or dropout before or after it


class FusedGate(Fusion):
    """A module that computes activation(gate) * up. One kernel does that, so its activation child is not called."""

    def __init__(self, gate: Gate) -> None:
        super().__init__()
        self.approximate, self.child = gate.approximate, gate.child
        self.operation = switch_of(gate.approximate)

    def witness(self, module: nn.Module) -> None:
        self.evidence = Evidence.of_formula(module, children=[self.child] if self.child else [])

    def change(self, module: Any) -> str | None:
        """Or skipping the activation child would be noticed."""
        reason = Fusion.change(self, module)
        if not reason and self.child is not None and (has_hooks(module._modules[self.child]) or any(GLOBAL_HOOKS)):
            return "its activation has hooks"
        return reason

    def activate(self, gate: Tensor, up: Tensor, stock: Callable[[Tensor], Tensor] | None) -> Tensor:
        if not self.lacks_kernels(self.operation, gate, up):
            try:
                if self.approximate is None:
                    return functional.swiglu(gate, up)
                return functional.geglu(gate, up, approximate=self.approximate)
            except REFUSALS as error:
                self.count_refusal(self.operation, error)
        return (ACTIVATIONS[self.approximate] if stock is None else stock)(gate) * up


class FusedGatedMlp(FusedGate):
    """Calls the MLP's children as `wiring` says, with the kernel between them."""

    def __init__(self, gate: Gate, wiring: Wiring) -> None:
        super().__init__(gate)
        self.wiring = wiring

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            self.count_fallback(self.operation, "it was not called with one positional argument")
            return type(module).forward(module, *args, **kwargs)

        wiring, children = self.wiring, module._modules
        gate = children[wiring.gate](args[0])
        gate, up = gate.chunk(2, dim=-1) if wiring.up is None else (gate, children[wiring.up](args[0]))
        x = self.activate(gate, up, children.get(self.child))
        for name in wiring.down:
            x = children[name](x)
        return x


class FusedExperts(FusedGate):
    """transformers' experts. Their products stay with its back ends, which call `_apply_gate` in between."""

    def __init__(self, gate: Gate) -> None:
        super().__init__(gate)
        self.calls = 0  # of `apply_gate`, to learn whether the back end uses it

    def witness(self, module: nn.Module) -> None:
        self.evidence = Evidence.of_formula(module, [self.child] if self.child else [], method=_APPLY_GATE)

    def other_methods(self) -> dict[str, Callable[..., Any]]:
        return {_APPLY_GATE: self.apply_gate}

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(module).forward(module, *args, **kwargs)
        calls = self.calls
        output = type(module).forward(module, *args, **kwargs)
        if self.calls == calls:
            self.count_fallback(self.operation, "its experts implementation applies the activation itself")
        return output

    def apply_gate(self, module: Any, gate_up: Tensor) -> Tensor:
        if self.change(module):
            return getattr(type(module), _APPLY_GATE)(module, gate_up)
        if not torch.compiler.is_compiling():
            self.calls += 1
        return self.compute_gate(gate_up)

    def compute_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.activate(gate, up, None)


class FusedClampedExperts(FusedExperts):
    """Experts that clamp gate and up first, as gpt-oss's do."""

    def __init__(self, child: str | None, options: ClampOptions) -> None:
        super().__init__(Gate(None, child))
        self.options = options

    def compute_gate(self, gate_up: Tensor) -> Tensor:
        if not self.lacks_kernels(self.operation, gate_up):
            return clamped_swiglu(gate_up, self.options)
        return _stock.clamped_swiglu(self.options, gate_up)[0]


class FusedGelu(Fusion):
    """A GELU module on its own."""

    def __init__(self, approximate: str) -> None:
        super().__init__()
        self.approximate = approximate

    def witness(self, module: nn.Module) -> None:
        self.evidence = Evidence.of_formula(module)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            self.count_fallback("gelu", "it was not called with one positional argument")
        elif not self.lacks_kernels("gelu", args[0]):
            return functional.gelu(args[0], approximate=self.approximate)
        return type(module).forward(module, *args, **kwargs)


def _activation_of(module: nn.Module, child: str | None) -> dict[str, Any]:
    """The activation child as a member of the module's stand-in."""
    if child is None:
        return {}
    require_probeable(module.get_submodule(child))
    return {child: stand_in(module.get_submodule(child))}


@probe
def _identify_gated(module: nn.Module, child: str | None, projections: int) -> tuple[Gate, Wiring] | None:
    """Every other child becomes a random matrix. The first `projections` to be called compute gate and up."""
    names = [name for name, _ in module.named_children() if name != child]
    called: list[str] = []
    matrices: dict[str, Tensor] = {}

    def project(name: str, x: Tensor) -> Tensor:
        width = 2 * _WIDTH if projections == 1 and not called else _WIDTH
        called.append(name)
        matrices[name] = random(_WIDTH, width, dtype=torch.float64)
        return x @ matrices[name]

    members = {name: functools.partial(project, name) for name in names} | _activation_of(module, child)
    x = rows(_WIDTH, dtype=torch.float64)
    actual = stand_in(module, **members).forward(x.clone())
    inputs, down = called[:projections], tuple(called[projections:])
    if sorted(called) != sorted(names) or not down:
        return None

    for gate, up in [(inputs[0], None)] if projections == 1 else [inputs, inputs[::-1]]:
        halves = (x @ matrices[gate]).chunk(2, dim=-1) if up is None else (x @ matrices[gate], x @ matrices[up])
        for approximate, function in ACTIVATIONS.items():
            expected = functools.reduce(
                torch.matmul, [matrices[name] for name in down], function(halves[0]) * halves[1]
            )
            if agree(actual, expected, _TOLERANCE):
                return Gate(approximate, child), Wiring(gate, up, down)
    return None


@probe
def _identify_experts(module: Any, child: str | None) -> Gate | None:
    x = rows(2 * _WIDTH, dtype=torch.float64).flatten(0, 1)
    actual = getattr(type(module), _APPLY_GATE)(stand_in(module, **_activation_of(module, child)), x.clone())
    gate, up = x.chunk(2, dim=-1)
    matches = (name for name, function in ACTIVATIONS.items() if agree(actual, function(gate) * up, _TOLERANCE))
    return next((Gate(approximate, child) for approximate in matches), None)


def _clamp_is_inclusive() -> bool:
    """Whether this release of torch gives a gradient to a value that lies on the limit."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(max=1), x)[0])


@probe
def _identify_clamped(module: Any, child: str | None) -> ClampOptions | None:
    """The limit and the sharpness are looked for among the module's settings. The last rows exceed any of those."""
    x = rows(2 * _WIDTH, dtype=torch.float64).flatten(0, 1)
    x = torch.cat((x, x[-4:] * 1e12))
    actual = getattr(type(module), _APPLY_GATE)(stand_in(module, **_activation_of(module, child)), x.clone())
    numbers = [float(n) for n in settings(module).values() if type(n) in (int, float) and 0 < n < 1e12]
    inclusive = _clamp_is_inclusive()
    for form in itertools.product(numbers, [1.0, *numbers], (0.0, 1.0), (False, True)):
        if agree(actual, _stock.clamped_swiglu(options := ClampOptions(*form, inclusive), x)[0], _TOLERANCE):
            return options
    return None


def _experts_fusion(module: nn.Module, child: str | None) -> FusedExperts | None:
    for activation in dict.fromkeys((None, child)):  # a gate that works without the child never calls it
        if gate := _identify_experts(module, activation):
            return FusedExperts(gate)
        if options := _identify_clamped(module, activation):
            return FusedClampedExperts(activation, options)
    return None


@probe
def _identify_gelu(module: nn.Module) -> str | None:
    x = rows(_WIDTH, dtype=torch.float64)
    actual = stand_in(module).forward(x.clone())
    return next((name for name in ("none", "tanh") if agree(actual, ACTIVATIONS[name](x), _TOLERANCE)), None)


def _is_gelu(module: nn.Module) -> bool:
    return "gelu" in type(module).__name__.lower() and not has_weights(module)


def _fusion(module: nn.Module) -> FusedGate | None:
    """The activation is the one child, other than dropouts, that has no weights."""
    children = dict(module.named_children())
    weightless = [name for name, child in children.items() if not has_weights(child)]
    activations = [name for name in weightless if not isinstance(children[name], nn.Dropout)]
    if len(activations) > 1:
        return None
    child = activations[0] if activations else None

    if hasattr(type(module), _APPLY_GATE):
        is_stock = getattr(module, "has_gate", True) and _APPLY_GATE not in unpatched_state(module)
        return _experts_fusion(module, child) if is_stock else None
    takes_one_tensor = len(inspect.signature(type(module).forward).parameters) == 2
    if 2 <= len(children) - len(weightless) <= 4 and (child or takes_one_tensor):
        found = _identify_gated(module, child, 2) or _identify_gated(module, child, 1)
        return FusedGatedMlp(*found) if found else None
    return None


def _is_named_mlp(module: nn.Module) -> bool:
    return type(module).__name__.lower().endswith(("mlp", "experts"))


def plan_mlp(module: nn.Module, switches: Switches) -> Plan | None:
    """A gated MLP has a few children, of which at most one is an activation."""
    if len(module._modules) > 6 or isinstance(module, PreTrainedModel):
        return None
    if fusion := _fusion(module):
        return Plan.fuse(fusion.operation, getattr(switches, fusion.operation), fusion)

    # The name decides only whether the report mentions it. A GELU or experts inside get lines of their own.
    if _is_named_mlp(module) and not any(_is_gelu(child) or _is_named_mlp(child) for child in module.children()):
        unlike = "it does not compute down(act(gate(x)) * up(x)) with SiLU or GELU"
        return Plan.decline("swiglu", why_unmatched(module, unlike))
    return None


def plan_gelu(module: nn.Module, switches: Switches) -> Plan | None:
    if not _is_gelu(module):
        return None
    approximate = _identify_gelu(module)
    if approximate is None:
        return Plan.decline("gelu", "it is neither the exact GELU nor its tanh approximation")
    return Plan.fuse("gelu", switches.geglu, FusedGelu(approximate))
