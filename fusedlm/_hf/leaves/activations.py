"""Gated MLPs and lone GELUs. Projections are still called as modules, so adapters and hooks work."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm._fallback import Unsupported
from fusedlm._hf.hooks import GLOBAL_HOOKS, has_hooks, now_or_at_first
from fusedlm._hf.leaves import only_argument, require_gain
from fusedlm._hf.patch import Fusion, Plan, require_kernels
from fusedlm._hf.recognise.evidence import Evidence, require_probeable, why_unmatched
from fusedlm._hf.recognise.probe import agree, has_weights, probe, random, rows, stand_in
from fusedlm._hf.switches import Switches
from fusedlm._ops.activation import GELU_ERF, GELU_TANH, SILU, gated, gelu

# By GELU's `approximate` argument, with None for SiLU.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: F.silu,
    "none": F.gelu,
    "tanh": functools.partial(F.gelu, approximate="tanh"),
}
KERNEL_CODES = {None: SILU, "none": GELU_ERF, "tanh": GELU_TANH}
_WIDTH = 16
_TOLERANCE = 1e-6  # the two GELUs differ by about 1e-4


def switch_of(approximate: str | None) -> str:
    """The switch for an activation, and its name in a report."""
    return "swiglu" if approximate is None else "geglu"


class Wiring(NamedTuple):
    """down(activation(gate(x)) * up(x)), by the children's names."""

    gate: str
    up: str | None  # None if `gate` computes both, with the gate in its first half
    down: tuple[str, ...]  # called in turn: a projection, and any norm or dropout before or after it


class FusedGate(Fusion):
    """A module that computes activation(gate) * up. One kernel does that, so its activation `child` is not called."""

    operation: str

    def __init__(self, approximate: str | None, child: str | None) -> None:
        super().__init__()
        self.approximate, self.child, self.operation = approximate, child, switch_of(approximate)

    def change(self, module: Any) -> str | None:
        """Or skipping the activation child would be noticed."""
        reason = Fusion.change(self, module)
        if reason or self.child is None:
            return reason
        is_hooked = has_hooks(module._modules[self.child]) or any(GLOBAL_HOOKS)
        return "its activation has hooks" if now_or_at_first(self, is_hooked) else None

    def activate(self, gate: Tensor, up: Tensor, stock: Callable[[Tensor], Tensor] | None) -> Tensor:
        """The projections have run by now, so a refusal ends here."""
        try:
            require_gain(self.operation, gate)
            require_kernels(gate, up)
            return self.counted(self.operation, gated(KERNEL_CODES[self.approximate], gate, up))
        except Unsupported as refusal:
            self.count_refusal(self.operation, refusal)
        return (ACTIVATIONS[self.approximate] if stock is None else stock)(gate) * up


class FusedGatedMlp(FusedGate):
    """Calls the MLP's children as `wiring` says, with the kernel between them."""

    def __init__(self, approximate: str | None, wiring: Wiring, child: str | None) -> None:
        super().__init__(approximate, child)
        self.wiring = wiring

    def witness(self, module: nn.Module) -> None:
        self.evidence = Evidence.of_formula(module, children=[self.child] if self.child else [])

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, wiring, children = only_argument(args, kwargs), self.wiring, module._modules
        gate = children[wiring.gate](x)
        gate, up = gate.chunk(2, dim=-1) if wiring.up is None else (gate, children[wiring.up](x))
        x = self.activate(gate, up, children.get(self.child))
        for name in wiring.down:
            x = children[name](x)
        return x


class FusedGelu(Fusion):
    """A GELU module on its own."""

    operation = "gelu"

    def __init__(self, approximate: str, is_one_operator: bool) -> None:
        super().__init__()
        self.approximate, self.is_one_operator = approximate, is_one_operator

    def witness(self, module: nn.Module) -> None:
        self.evidence = Evidence.of_formula(module)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = only_argument(args, kwargs)
        if self.is_one_operator:
            require_gain("gelu", x)
        require_kernels(x)
        return self.counted(self.operation, gelu(x, approximate=self.approximate))


def activation_of(module: nn.Module, child: str | None) -> dict[str, Any]:
    """The activation child as a member of the module's stand-in."""
    if child is None:
        return {}
    require_probeable(module.get_submodule(child))
    return {child: stand_in(module.get_submodule(child))}


@probe
def _identify_gated(module: nn.Module, child: str | None, projections: int) -> tuple[str | None, Wiring] | None:
    """Every other child becomes a random matrix. The first `projections` to be called compute gate and up."""
    names = [name for name, _ in module.named_children() if name != child]
    called: list[str] = []
    matrices: dict[str, Tensor] = {}

    def project(name: str, x: Tensor) -> Tensor:
        width = 2 * _WIDTH if projections == 1 and not called else _WIDTH
        called.append(name)
        matrices[name] = random(_WIDTH, width, dtype=torch.float64)
        return x @ matrices[name]

    members = {name: functools.partial(project, name) for name in names} | activation_of(module, child)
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
                return approximate, Wiring(gate, up, down)
    return None


@probe
def _identify_gelu(module: nn.Module) -> tuple[str, bool] | None:
    """Which GELU it is, and whether it is torch's operator rather than a formula."""
    x = rows(_WIDTH, dtype=torch.float64)
    actual = stand_in(module).forward(x.clone())
    approximate = next((name for name in ("none", "tanh") if agree(actual, ACTIVATIONS[name](x), _TOLERANCE)), None)
    if approximate is None:
        return None
    with torch.enable_grad():
        last_step = stand_in(module).forward(x.detach().requires_grad_().clone()).grad_fn
    return approximate, type(last_step).__name__.startswith("Gelu")


def _is_gelu(module: nn.Module) -> bool:
    return "gelu" in type(module).__name__.lower() and not has_weights(module)


def activation_children(module: nn.Module) -> list[str]:
    """Those, other than dropouts, that have no weights."""
    return [
        name for name, child in module.named_children() if not (has_weights(child) or isinstance(child, nn.Dropout))
    ]


def _fusion(module: nn.Module) -> FusedGate | None:
    children, projections = activation_children(module), sum(map(has_weights, module.children()))
    takes_one_tensor = len(inspect.signature(type(module).forward).parameters) == 2
    if len(children) > 1 or not (2 <= projections <= 4 and (children or takes_one_tensor)):
        return None
    child = children[0] if children else None
    found = _identify_gated(module, child, 2) or _identify_gated(module, child, 1)
    return FusedGatedMlp(*found, child) if found else None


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
    if found := _identify_gelu(module):
        return Plan.fuse("gelu", switches.geglu, FusedGelu(*found))
    return Plan.decline("gelu", "it is neither the exact GELU nor its tanh approximation")
