"""The module that turns positions into RoPE's tables. Stock code takes ten launches, while the GPU is idle."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm import _C
from fusedlm._fallback import Unsupported, require
from fusedlm._hf.patch import Fusion, Plan, require_kernels
from fusedlm._hf.rebind import positional_names
from fusedlm._hf.recognise.code import is_stock
from fusedlm._hf.recognise.evidence import Evidence
from fusedlm._hf.recognise.probe import agree, probe, random, stand_in
from fusedlm._hf.switches import Switches
from fusedlm._ops.autograd import can_call_directly
from fusedlm._ops.torch_library import KERNEL_DTYPES, TORCH

ROPE_TABLES = "rope_tables"

_ARGUMENTS = ("x", "position_ids", "layer_type")  # the last only where each kind of layer has its own frequencies


def _arguments(layer_types: list[str | None]) -> tuple[str, ...]:
    return _ARGUMENTS[: 2 if layer_types == [None] else 3]


def _members(layer_type: str | None) -> tuple[str, str]:
    """The names of its frequencies and of its scale."""
    prefix = "" if layer_type is None else f"{layer_type}_"
    return f"{prefix}inv_freq", f"{prefix}attention_scaling"


def rope_tables(frequencies: Tensor, positions: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """cos and sin, each [batch, seq, 2 x frequencies]. No tracer sees the call, and it has no gradient."""
    cos, sin = (TORCH.empty(positions, (*positions.shape, 2 * frequencies.numel()), dtype) for _ in range(2))
    TORCH.launch(_C.rope_tables, frequencies=frequencies, positions=positions, scale=scale, cos=cos, sin=sin)
    return cos, sin


class FusedRopeTables(Fusion):
    """Its frequencies and its scale are read at each call."""

    operation = ROPE_TABLES

    def __init__(self, layer_types: list[str | None], repeats: bool) -> None:
        """Unless it `repeats`, a table has each angle once, as gpt-oss's do."""
        super().__init__()
        self.layer_types, self.repeats = layer_types, repeats
        self.arguments = _arguments(layer_types)

    def witness(self, module: nn.Module) -> None:
        self.evidence = Evidence.of_formula(module, live=[_members(kind)[1] for kind in self.layer_types])

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # which makes one kernel of the stock code
            return type(module).forward(module, *args, **kwargs)
        given = dict(zip(self.arguments, args, strict=False), **kwargs)
        x, positions, layer_type = map(given.get, _ARGUMENTS)
        is_complete = len(args) + len(kwargs) == len(self.arguments) and layer_type in self.layer_types
        if not (is_complete and isinstance(x, Tensor) and isinstance(positions, Tensor)):
            raise Unsupported(f"it was called with other arguments than ({', '.join(self.arguments)})")
        frequencies, scale = (getattr(module, name) for name in _members(layer_type))
        require(not isinstance(scale, Tensor), "its scale has become a tensor")
        is_usual = positions.dim() == 2 and not positions.is_floating_point() and positions.device == x.device
        require(is_usual, "its positions are not integers of [batch, seq] on its input's device")
        require(x.dtype in KERNEL_DTYPES, f"there are no kernels for {x.dtype}")
        require(not frequencies.requires_grad, "its frequencies are being trained")
        require(can_call_directly((frequencies, positions)), "something is recording the call")
        require_kernels(frequencies, positions)
        cos, sin = self.counted(ROPE_TABLES, rope_tables(frequencies, positions, scale, x.dtype))
        return (cos, sin) if self.repeats else (cos[..., : len(frequencies)], sin[..., : len(frequencies)])


def _try(module: Any, layer_type: str | None, positions: Tensor, dtype: torch.dtype) -> tuple[Any, list[Tensor]]:
    """A stand-in's tables, and the first half of the kernel's."""
    names = _members(layer_type)
    frequencies, scale = (torch.randn(getattr(module, names[0]).shape) * 0.1).to(dtype), 1.25
    twin = stand_in(module, **dict(zip(names, (frequencies, scale), strict=True)))
    angles = positions[..., None].float() * frequencies.float()
    expected = [(table * scale).to(dtype) for table in (angles.cos(), angles.sin())]
    actual = twin.forward(random(2, 12, 4, dtype=dtype), positions, *filter(None, [layer_type]))
    require(type(actual) is tuple and [*map(type, actual)] == [Tensor, Tensor], "it does not return two tables")
    return actual, expected


@probe
def _matches(module: nn.Module, layer_type: str | None, repeats: bool, end: int, dtype: torch.dtype) -> bool:
    actual, expected = _try(module, layer_type, torch.randint(end, (2, 12)), dtype)
    return all(a.dtype == dtype and agree(a, e.tile(1 + repeats)) for a, e in zip(actual, expected, strict=True))


@probe
def _merges_axes(module: nn.Module, layer_type: str | None, axes: int) -> bool:
    """A vision-language model's matches on text's positions, but is given one for each axis of an image or a video."""
    return _try(module, layer_type, torch.randint(8, (axes, 2, 12)), torch.float32)[0][0].dim() == 3


def _has_members(module: nn.Module, layer_type: str | None) -> bool:
    frequencies, scale = (getattr(module, name, None) for name in _members(layer_type))
    return type(frequencies) is Tensor and frequencies.dim() == 1 and isinstance(scale, (int, float))


def plan_rope_tables(module: nn.Module, switches: Switches) -> Plan | None:
    """A module with another formula is left alone, as an embedding is."""
    named = [name.removesuffix("_inv_freq") for name in module._buffers if name.endswith("_inv_freq")]
    layer_types: list[str | None] = (
        [None] if _has_members(module, None) else [n for n in named if _has_members(module, n)]
    )
    # Other code that extends a context may act only in eval mode or past some length, where no probe would find it.
    forward = type(module).forward
    arguments = _arguments(layer_types)
    if not (layer_types and is_stock(forward)) or positional_names(forward)[: len(arguments)] != arguments:
        return None
    if any(_merges_axes(module, kind, axes) for kind in layer_types for axes in (2, 3)):
        return None
    # Past the trained length, some kinds of RoPE change their frequencies.
    trials = [*itertools.product(layer_types, (8, 2**31), (torch.float32, torch.bfloat16))]
    for repeats in (True, False):
        if all(_matches(module, kind, repeats, end, dtype) for kind, end, dtype in trials):
            return Plan.fuse(ROPE_TABLES, switches.rope, FusedRopeTables(layer_types, repeats))
    return None
