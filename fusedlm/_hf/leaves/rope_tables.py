"""The module that turns positions into RoPE's tables. Stock code takes ten launches, while the GPU is idle."""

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

_ARGUMENTS = ("x", "position_ids")


def rope_tables(frequencies: Tensor, positions: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """cos and sin, each [batch, seq, 2 x frequencies]. No tracer sees the call, and it has no gradient."""
    cos, sin = (TORCH.empty(positions, (*positions.shape, 2 * frequencies.numel()), dtype) for _ in range(2))
    TORCH.launch(_C.rope_tables, frequencies=frequencies, positions=positions, scale=scale, cos=cos, sin=sin)
    return cos, sin


class FusedRopeTables(Fusion):
    """Its frequencies and its scale are read at each call."""

    operation = ROPE_TABLES

    def witness(self, module: nn.Module) -> None:
        self.evidence = Evidence.of_formula(module, live=("attention_scaling",))

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # which makes one kernel of the stock code
            return type(module).forward(module, *args, **kwargs)
        given = dict(zip(_ARGUMENTS, args, strict=False), **kwargs)
        x, positions = given.get("x"), given.get("position_ids")
        if len(args) + len(kwargs) != 2 or not isinstance(x, Tensor) or not isinstance(positions, Tensor):
            raise Unsupported("it was called with other arguments than (x, position_ids)")
        frequencies, scale = module.inv_freq, module.attention_scaling
        require(not isinstance(scale, Tensor), "its scale has become a tensor")
        is_usual = positions.dim() == 2 and not positions.is_floating_point() and positions.device == x.device
        require(is_usual, "its positions are not integers of [batch, seq] on its input's device")
        require(x.dtype in KERNEL_DTYPES, f"there are no kernels for {x.dtype}")
        require(not frequencies.requires_grad, "its frequencies are being trained")
        require(can_call_directly((frequencies, positions)), "something is recording the call")
        require_kernels(frequencies, positions)
        return self.counted(ROPE_TABLES, rope_tables(frequencies, positions, scale, x.dtype))


def _try(module: Any, positions: Tensor, dtype: torch.dtype) -> tuple[Any, list[Tensor]]:
    """A stand-in's tables, and the kernel's."""
    frequencies, scale = (torch.randn(module.inv_freq.shape) * 0.1).to(dtype), 1.25
    twin = stand_in(module, inv_freq=frequencies, attention_scaling=scale)
    angles = (positions[..., None].float() * frequencies.float()).tile(2)
    expected = [(table * scale).to(dtype) for table in (angles.cos(), angles.sin())]
    actual = twin.forward(random(2, 12, 4, dtype=dtype), positions)
    require(type(actual) is tuple and [*map(type, actual)] == [Tensor, Tensor], "it does not return two tables")
    return actual, expected


@probe
def _matches(module: nn.Module, end: int, dtype: torch.dtype) -> bool:
    actual, expected = _try(module, torch.randint(end, (2, 12)), dtype)
    return all(a.dtype == dtype and agree(a, e) for a, e in zip(actual, expected, strict=True))


@probe
def _merges_axes(module: nn.Module) -> bool:
    """A vision-language model's matches on text's positions, but is given one for each of time, height and width."""
    return _try(module, torch.randint(8, (3, 2, 12)), torch.float32)[0][0].dim() == 3


def plan_rope_tables(module: nn.Module, switches: Switches) -> Plan | None:
    """A module with another formula is left alone, as an embedding is."""
    frequencies, scale = getattr(module, "inv_freq", None), getattr(module, "attention_scaling", None)
    if type(frequencies) is not Tensor or frequencies.dim() != 1 or not isinstance(scale, (int, float)):
        return None
    # Other code that extends a context may act only in eval mode or past some length, where no probe would find it.
    forward = type(module).forward
    if not is_stock(forward) or positional_names(forward)[:2] != _ARGUMENTS or _merges_axes(module):
        return None
    # Past the trained length, some kinds of RoPE change their frequencies.
    if not all(_matches(module, end, dtype) for end in (8, 2**31) for dtype in (torch.float32, torch.bfloat16)):
        return None
    return Plan.fuse(ROPE_TABLES, switches.rope, FusedRopeTables())
