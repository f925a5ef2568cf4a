"""RMSNorm and LayerNorm modules, whatever their class."""

import contextlib
import inspect
import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._fallback import require
from fusedlm._hf.leaves import only_argument, require_gain
from fusedlm._hf.patch import Fusion, Plan, require_kernels
from fusedlm._hf.recognise.evidence import Evidence, why_unmatched
from fusedlm._hf.recognise.probe import agree, probe, random, rows, settings, stand_in
from fusedlm._hf.switches import Switches
from fusedlm._ops.activation import swiglu
from fusedlm._ops.norm import normalise, stock_norm
from fusedlm._ops.torch_library import TORCH


@dataclass(frozen=True)
class Form:
    """y = normalise(x) * (weight + offset) + bias, and how it is rounded."""

    centered: bool
    offset: float = 0.0
    cast_before_weight: bool = False
    promotes: bool = False  # the result has the wider of the input's and the weight's dtypes, not the input's
    narrows: bool = False  # and the weight's even if that is the narrower, as in T5

    def dtype(self, x: Tensor, weight: Tensor | None) -> torch.dtype:
        """Of the result."""
        is_mixed = self.promotes and weight is not None and weight.dtype != x.dtype
        if not is_mixed or weight is None:
            return x.dtype
        return weight.dtype if self.narrows else torch.promote_types(x.dtype, weight.dtype)

    def options(self) -> dict[str, Any]:
        """As the kernel names them."""
        return {"weight_offset": self.offset, "centered": self.centered, "cast_before_weight": self.cast_before_weight}

    def evaluate(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        return stock_norm(x, weight, bias, eps, **self.options(), out_dtype=self.dtype(x, weight))[0]


FORMS = (
    Form(centered=False),  # Llama, OLMo 2, torch
    Form(centered=False, offset=1.0),  # Gemma
    Form(centered=True),  # GPT-2, Cohere, torch
    Form(centered=True, offset=1.0),  # Nemotron
)


class Members(NamedTuple):
    """What a module calls the terms of a Form."""

    eps: str | float  # a number if the forward has it as a constant
    weight: str | None = None
    bias: str | None = None

    def of(self, module: nn.Module) -> tuple[Tensor | None, Tensor | None, float]:
        eps, weight, bias = self.eps, self.weight, self.bias
        return (
            None if weight is None else getattr(module, weight),
            None if bias is None else getattr(module, bias),
            getattr(module, eps) if isinstance(eps, str) else eps,
        )


class _FusedAnyNorm(Fusion):
    """Its weights and epsilon are read at each call."""

    operation: str

    def __init__(self, form: Form, members: Members) -> None:
        super().__init__()
        self.form, self.members = form, members
        self.operation = "layer_norm" if form.centered else "rms_norm"

    def witness(self, module: nn.Module) -> None:
        self.evidence = Evidence.of_formula(module, live=self.members)


class FusedNorm(_FusedAnyNorm):
    """A module of a known Form."""

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, form = only_argument(args, kwargs), self.form
        if type(module) is nn.LayerNorm or type(module) is nn.RMSNorm:
            require_gain(self.operation, x)
        weight, bias, eps = self.members.of(module)
        require_kernels(x, weight, bias)
        dtype = form.dtype(x, weight)
        if form.centered and x.is_cuda and isinstance(module, nn.LayerNorm) and torch.is_autocast_enabled("cuda"):
            dtype = torch.float32  # as CUDA's autocast does for torch's own
        return self.counted(self.operation, normalise(TORCH, x, weight, bias, dtype, eps=eps, **form.options()))


class FusedGatedNorm(_FusedAnyNorm):
    """An RMSNorm whose input (Mamba 2) or output (Qwen3-Next) is multiplied by silu(gate)."""

    def __init__(self, gates_input: bool, promotes: bool, members: Members) -> None:
        super().__init__(Form(centered=False, promotes=promotes), members)
        self.gates_input = gates_input

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 2 and args[1] is not None and not kwargs
        require(is_usual, "it was not called with an input and a gate, by position")
        (x, gate), (weight, _, eps) = args, self.members.of(module)
        require_kernels(x, gate, weight)
        gate = gate.float() if x.dtype == torch.float32 else gate
        y = normalise(TORCH, swiglu(gate, x) if self.gates_input else x, weight, None, None, eps=eps)
        return self.counted(self.operation, y if self.gates_input else swiglu(gate, y)).to(self.form.dtype(x, weight))


def _inputs(module: nn.Module, members: Members) -> Tensor:
    """Rows of the module's width, the smallest of which show its epsilon."""
    weight, _, eps = members.of(module)
    shape = getattr(module, "normalized_shape", None) or (0 if weight is None else weight.shape)
    require(isinstance(shape, int) or len(shape) == 1, "it is not a norm over one axis")
    (width,) = (shape,) if isinstance(shape, int) else shape
    width = width or 67  # if it has no weight here. A prime, so that a norm over groups of channels fails.
    return rows(width, smallest=max(eps, 1e-12) ** 0.5)


@probe
def _identify_gated(module: nn.Module, members: Members) -> tuple[bool, bool] | None:
    """Whether it gates its input, and whether it promotes."""
    x = _inputs(module, members)
    width, gate = x.size(-1), 4 * random(*x.shape)
    twin = stand_in(module, **{name: random(width) for name, _ in module.named_parameters()})

    def norm(x: Tensor) -> Tensor:
        return Form(centered=False).evaluate(x, *members.of(twin))

    for gates_input, expected in ((True, norm(x * F.silu(gate))), (False, norm(x) * F.silu(gate))):
        shapes = (2, 12, width), (24, width), (24, 1, width), (2, 3, 4, width)  # some squeeze a single token
        if all(agree(twin.forward(x.view(shape), gate.view(shape)), expected.view(shape)) for shape in shapes):
            return gates_input, twin.forward(x.bfloat16(), gate.bfloat16()).dtype == torch.float32
    return None


@probe
def _identify(module: nn.Module, members: Members) -> Form | None:
    x = _inputs(module, members)
    width = x.size(-1)
    parameters = {name: random(width) for name, _ in module.named_parameters()}

    def run(form: Form, x_dtype: torch.dtype, weight_dtype: torch.dtype, x: Tensor = x) -> tuple[Tensor, Tensor]:
        twin = stand_in(module, **{name: values.to(weight_dtype) for name, values in parameters.items()})
        expected = form.evaluate(x.to(x_dtype), *members.of(twin))
        return twin.forward(x.to(x_dtype)), expected

    def bits_in_common(form: Form) -> int:
        return int(torch.eq(*run(form, torch.bfloat16, torch.bfloat16)).sum())

    form = next((form for form in FORMS if agree(*run(form, torch.float32, torch.float32))), None)
    if form is None or (members.bias and not form.centered):
        return None
    if not agree(*run(form, torch.float32, torch.float32, x.view(2, 3, 4, width))):
        return None  # it takes four dimensions for an image, with the channels first
    if not form.centered:  # the two roundings differ only in 16 bits
        form = max(form, replace(form, cast_before_weight=True), key=bits_in_common)

    # Mixed dtypes tell which one the result follows. A mixture that the module refuses tells nothing.
    with contextlib.suppress(RuntimeError):
        form = replace(form, promotes=run(form, torch.bfloat16, torch.float32)[0].dtype == torch.float32)
    with contextlib.suppress(RuntimeError):
        if run(form, torch.float32, torch.bfloat16)[0].dtype != torch.float32:
            return replace(form, narrows=True) if form.promotes and not form.centered else None
    return form


def _epsilons(module: nn.Module) -> list[str | float]:
    """The settings that may be the epsilon, or else the small constants in the forward."""
    names = [name for name, value in settings(module).items() if "eps" in name and isinstance(value, float)]
    if names or "norm" not in type(module).__name__.lower():
        return [*names]
    constants = getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_consts", ())
    return [constant for constant in constants if isinstance(constant, float) and 0 < constant < 1]


def _fusion(module: nn.Module, members: Members) -> FusedNorm | FusedGatedNorm | None:
    if members.bias is None and (gating := _identify_gated(module, members)):
        return FusedGatedNorm(*gating, members)
    form = _identify(module, members)
    return FusedNorm(form, members) if form else None


def plan_norm(module: nn.Module, switches: Switches) -> Plan | None:
    """A norm is a leaf with an epsilon, and at most a weight and a bias."""
    if operation := getattr(module, "_fusedlm_operation", None):  # one of fusedlm.nn's. A subclass may do anything.
        return Plan(None, {operation: None}) if type(module).forward.__module__.startswith("fusedlm.") else None
    if next(module.children(), None) is not None:
        return None

    epsilons, weights = _epsilons(module), [name for name, _ in module.named_parameters()]
    for eps, order in itertools.product(epsilons, itertools.permutations(weights) if len(weights) <= 2 else ()):
        if fusion := _fusion(module, Members(eps, *order)):
            return Plan.fuse(fusion.operation, getattr(switches, fusion.operation), fusion)

    class_name = type(module).__name__.lower()
    looks_like_a_norm = "norm" in class_name or (epsilons and (len(weights) == 1 or "weight" in weights))
    if looks_like_a_norm:  # this decides only whether the report mentions it
        operation = "rms_norm" if "rms" in class_name else "layer_norm"
        return Plan.decline(operation, why_unmatched(module, "it matches no known form of RMSNorm or LayerNorm"))
    return None
