"""Times a layer of experts on a GPU, with its plan and its combine: `python benchmarks/experts.py [ROW ...]`.

The peers are transformers' `grouped_mm`, with --compile also under torch.compile, and Liger if it is installed.
"""

from __future__ import annotations

import functools
from importlib.util import find_spec
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from contest import Operation, Run, passes_of, portable_kernels, require_agreement, run_rows
from timing import print_table
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

from fusedlm import functional

TOKENS = 8192
SHAPES = {"Qwen3-30B-A3B": (2048, 768, 128, 8), "Qwen3.5-35B-A3B": (2048, 512, 256, 8), "Mixtral": (4096, 14336, 8, 2)}
SKEWS = {"even": 0.0, "skewed": 1.0}  # an expert's popularity falls as this power of its rank


def routes(run: Run, tokens: int, experts: int, top_k: int, skew: float) -> Tensor:
    popularity = torch.arange(1, experts + 1, device=run.device).float().pow(-skew)[torch.randperm(experts)]
    return torch.multinomial(popularity.expand(tokens, -1), top_k)


def _gate(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _stock(indices: Tensor, x: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    flags = dict.fromkeys(("has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel"), False)
    members = {"gate_up_proj": up, "down_proj": down, "num_experts": len(up), "has_gate": True, "_apply_gate": _gate}
    return grouped_mm_experts_forward(SimpleNamespace(**flags, **members), x, indices, weights)


def contenders(run: Run, indices: Tensor) -> dict[str, Operation]:
    found: dict[str, Operation] = {
        "fusedlm": lambda x, *others: functional.experts(x, indices, *others),
        "stock": functools.partial(_stock, indices),
    }
    if run.compiled:
        found["compile"] = functools.partial(torch.compile(_stock, dynamic=False), indices)
    if not run.tiny and find_spec("liger_kernel"):
        from liger_kernel.ops import LigerFusedMoEFunction

        found["Liger"] = lambda x, weights, up, down: LigerFusedMoEFunction.apply(x, up, down, indices.int(), weights)
    return found


def compare(run: Run, names: list[str]) -> None:
    rows, columns = [], ["fusedlm", "portable", "stock", "compile", "Liger"]
    for name, (title, skew) in ((name, skew) for name in names for skew in SKEWS.items()):
        (width, inner, experts, top_k), tokens = SHAPES[name], run.size(TOKENS)
        width, inner = (32, 16) if run.tiny else (width, inner)
        stacks = run.random(experts, 2 * inner, width, scale=width**-0.5), run.random(experts, width, inner, scale=0.02)
        inputs = [run.random(tokens, width), run.random(tokens, top_k), *stacks]
        operations = contenders(run, routes(run, tokens, experts, top_k, skew))
        require_agreement(operations, inputs)
        passes = {each: passes_of(operation, inputs) for each, operation in operations.items()}
        passes["portable"] = passes_of(operations["fusedlm"], inputs, portable_kernels)
        forward, backward = run.both_directions(passes, 2)

        teraflop, both = 6 * tokens * top_k * width * inner / 1e12, {n: forward[n] + backward[n] for n in passes}
        cells = [
            f"{teraflop / forward[n]:.0f} / {2 * teraflop / backward[n]:.0f}" if n in both else "" for n in columns
        ]
        best = min(both[each] for each in columns[2:] if each in both)
        rows.append(
            [f"{name}, {title}", *cells, f"{3 * teraflop / both['fusedlm']:.0f}", f"{best / both['fusedlm']:.2f}"]
        )
    print_table(["Experts: TFLOP/s forward / backward", *columns, "fusedlm in all", "times the best peer"], rows)


def layer(run: Run) -> None:
    compare(run, [*SHAPES][:1])


def other_shapes(run: Run) -> None:
    compare(run, [*SHAPES][1:])


if __name__ == "__main__":
    run_rows(__doc__, layer, other_shapes)
