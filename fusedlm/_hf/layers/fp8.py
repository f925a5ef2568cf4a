"""The switch `fp8`: which of a layer's Linears round their GEMMs' operands to FP8, and why the others do not.

csrc/ops/fp8.h has the recipe. Checkpoints that are stored in FP8 are another matter, and _hf/fp8.py's.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlm._blocks.cores.delta_net import DeltaNet
from fusedlm._blocks.spec import HalfSpec, Linear, Opaque, Path
from fusedlm._fallback import is_turned_on, run_while_tracing
from fusedlm._hf.layers.operands import Operands

FP8 = "fp8"  # in a report, where a call is one half's
NOT_WHOLE = "FP8 needs a fused layer"

# On an H100, in seconds: what FP8 saves on a multiply-add, and what casts cost for a byte and for a half's launches.
_MULTIPLY_ADD, _BYTE, _LAUNCHES = 2 / 680e12 - 2 / 1250e12, 1 / 2.7e12, 60e-6
# Tokens times a layer's weights, and twice this with LoRA. With less, a slow host cannot launch the casts in time.
_LEAST_WORK = 2.4e11
_TOKENS = tuple([1 << shift for shift in range(16, 7, -1)])


def require_fp8(device: torch.device) -> None:
    if device.type == "cuda" and (lack := _lack_of_fp8(device.index)):
        raise RuntimeError(lack)


@run_while_tracing
def _lack_of_fp8(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    if (card.major, card.minor) >= (8, 9):
        return ""
    found = f"cuda:{index} ({card.name}) has {card.major}.{card.minor}"
    return f"fp8=True needs a GPU of compute capability 8.9 or more, but {found}. Leave the switch off."


def tokens_of(x: Tensor) -> float:
    """Rounded down, so that few programs serve every length. Infinite where speed is no concern."""
    require_fp8(x.device)
    if not x.is_cuda or is_turned_on("FUSEDLM_ALWAYS_FP8"):
        return math.inf
    for tokens in _TOKENS:
        if x.size(0) * x.size(1) >= tokens:
            return tokens
    return 1


def _sizes(linear: Linear) -> tuple[int, int]:
    """Outputs and inputs."""
    if packing := linear.weight.packing:
        return packing.outputs, packing.inputs
    rows, cols = linear.weight.data.shape
    return (cols, rows) if linear.weight.transposed else (rows, cols)


def _is_adapted(linear: Linear) -> bool:
    """A reference, whose adapters are off, must have the same halves in FP8 as its policy."""
    return bool(linear.lora or linear.idle_rank)


def _candidates(core: Any, operands: Operands) -> list[list[Path]]:
    """The Linears that may be in FP8, in groups that share an input. Routers and a delta net's gates are not."""
    if core is None or type(core) is Opaque:
        return []
    inputs = [ref.path for ref in core.inputs]
    gates = 2 * core.heads if type(core) is DeltaNet else 0
    while gates > 0:
        gates -= _sizes(operands[inputs.pop()])[0]
    return [group for group in (inputs, [core.output.path]) if group]


def _gains(groups: list[list[Linear]], tokens: float) -> bool:
    """With LoRA there is no weight's gradient, and its terms can no longer ride along in the GEMMs.

    Weights count as cast twice, so that checkpointing does not change which halves are in FP8.
    """
    seconds = -_LAUNCHES
    for linears in groups:
        cols, width = sum([_sizes(linear)[0] for linear in linears]), _sizes(linears[0])[1]
        gemms, row_bytes = (2, 7 * width + 7 * cols) if any(map(_is_adapted, linears)) else (3, 6 * width + 4 * cols)
        seconds += gemms * tokens * cols * width * _MULTIPLY_ADD - (tokens * row_bytes + 6 * cols * width) * _BYTE
    return seconds > 0


def _obstacle(core: Any, groups: list[list[Linear]], operands: Operands, tokens: float, work: float) -> str | None:
    inputs = [operands[ref.path] for ref in core.inputs]
    if any(linear.weight.packing for group in (inputs, *groups) for linear in group):
        return "its weights are packed, and FP8 would round them again"
    is_even = all(size % 16 == 0 for group in groups for linear in group for size in _sizes(linear))
    if not is_even or sum([_sizes(linear)[0] for linear in inputs]) % 8:
        return "FP8 needs sizes that are multiples of 16"
    if tokens < math.inf and not _gains(groups, _TOKENS[0]):
        return "it is too narrow to gain from FP8"
    has_lora = any(_is_adapted(linear) for group in groups for linear in group)
    if tokens < math.inf and not (work >= _LEAST_WORK * (1 + has_lora) and _gains(groups, tokens)):
        return "it has too few tokens to gain from FP8"
    return None


def with_fp8(halves: Sequence[HalfSpec], operands: Operands, tokens: float) -> tuple[Operands, tuple[str | None, ...]]:
    """The operands with some Linears marked. For each half: None if it has any, or else why it has none.

    Experts count as a half of their own, beside any shared MLP.
    """
    cores = [getattr(half.core, "shared", half.core) for half in halves]
    paths = [[] if half.clips else _candidates(core, operands) for half, core in zip(halves, cores, strict=True)]
    work = tokens * sum([math.prod(_sizes(operands[path])) for groups in paths for group in groups for path in group])
    marked = dict(operands)
    verdicts: list[str | None] = []
    for half, core, groups in zip(halves, cores, paths, strict=True):
        if half.clips:
            verdicts.append("clipped Linears have no FP8 kernels")
        elif core is not half.core or type(core) is Opaque:
            verdicts.append(NOT_WHOLE if type(core) is Opaque else "experts have no FP8 kernels")
        if not groups:
            continue
        linears = [[operands[path] for path in group] for group in groups]
        verdicts.append(_obstacle(core, linears, operands, tokens, work))
        if verdicts[-1] is None:
            marked |= {path: operands[path]._replace(fp8=True) for group in groups for path in group}
    return marked, tuple(verdicts)
