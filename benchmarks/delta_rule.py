"""Times the gated delta rule on a GPU beside flash-linear-attention: `python benchmarks/delta_rule.py [ROW ...]`."""

from __future__ import annotations

import statistics
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from contest import Operation, Run, passes_of, portable_kernels, run_rows
from timing import print_table
from torch import Tensor

from fusedlm import functional

DIM = 128
PEER = "flash-linear-attention"


def inputs_of(run: Run, batch: int, length: int, key_heads: int, heads: int) -> list[Tensor]:
    """Unit keys and queries. A head keeps its state for between one token and a thousand."""
    tokens = batch, run.size(length)
    q, k = (F.normalize(run.random(*tokens, key_heads, DIM), dim=3) for _ in range(2))
    g = -F.softplus(run.random(*tokens, heads).float()) * torch.logspace(-3, 0, heads, device=run.device)
    return [q, k, run.random(*tokens, heads, DIM), g, run.random(*tokens, heads).sigmoid()]


def contenders(run: Run) -> dict[str, Operation]:
    found: dict[str, Operation] = {"fusedlm": lambda *x: functional.chunk_gated_delta_rule(*x)[0]}
    if not run.tiny and find_spec("fla"):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        found[PEER] = lambda *x: chunk_gated_delta_rule(*x)[0]
    return found


def require_same_gradients(operations: dict[str, Operation], inputs: list[Tensor]) -> None:
    upstream, results = torch.randn_like(inputs[2]), {}
    for name, operation in operations.items():
        out = operation(*inputs)
        assert isinstance(out, Tensor)
        results[name] = out, *torch.autograd.grad(out, inputs, upstream)
    for name, result in results.items():
        if not all(torch.dist(a, b) < 0.02 * b.norm() for a, b in zip(result, results["fusedlm"], strict=True)):
            raise SystemExit(f"fusedlm and {name} disagree")


def compare(run: Run, shapes: dict[str, tuple[int, int, int, int]], title: str) -> None:
    rows, operations = [], contenders(run)
    gains: dict[str, list[float]] = {"fusedlm": [], "portable": []}
    for name, shape in shapes.items():
        inputs = [x.detach().requires_grad_() for x in inputs_of(run, *shape)]
        require_same_gradients(operations, inputs)
        passes = {each: passes_of(operation, inputs) for each, operation in operations.items()}
        passes["portable"] = passes_of(operations["fusedlm"], inputs, portable_kernels)
        forward, backward = run.both_directions(passes, 3)
        cells = [f"{forward[n] * 1e3:.2f} / {backward[n] * 1e3:.2f}" if n in passes else "" for n in (*gains, PEER)]
        for each in gains if PEER in passes else ():
            gains[each].append((forward[PEER] + backward[PEER]) / (forward[each] + backward[each]))
        rows.append([name, *cells, " / ".join(f"{each[-1]:.2f}" for each in gains.values() if each)])
    if PEER in operations:
        means = " / ".join(f"{statistics.geometric_mean(each):.2f}" for each in gains.values())
        rows.append(["Geometric mean", "", "", "", means])
    print_table([f"{title}: ms forward / backward", *gains, PEER, "times the peer: fusedlm / portable"], rows)


def rule(run: Run) -> None:
    shapes = {f"{batch} x {length}": (batch, length, 16, 32) for batch, length in ((1, 8192), (4, 2048), (1, 32768))}
    compare(run, shapes, "16 / 32 heads")


def few_heads(run: Run) -> None:
    """As each rank has under sequence parallelism."""
    compare(run, {f"{heads} heads": (1, 32768, heads, heads) for heads in (16, 4)}, "1 x 32768")


if __name__ == "__main__":
    run_rows(__doc__, rule, few_heads)
