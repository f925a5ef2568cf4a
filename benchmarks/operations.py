"""Times each operation on a GPU beside its peers: `python benchmarks/operations.py [ROW ...] [--compile]`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from contest import (
    Operation,
    both_directions,
    device_seconds,
    passes_of,
    peak_mebibytes,
    random,
    require_agreement,
    run_rows,
)
from timing import interleaved, print_table
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from fusedlm import functional as fused

HAS_LIGER = find_spec("liger_kernel") is not None
TOKENS = 16384


def copy_bandwidth(width: int) -> float:
    source = random(32768, width).detach()
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_seconds({"copy": lambda: target.copy_(source)}, 10)["copy"]


def with_peers(ours: Operation, stock: Operation, liger: Callable[..., object], compiled: bool) -> dict[str, Operation]:
    """`liger` takes Liger's functional module, then the inputs."""
    contenders = {"fusedlm": ours, "stock": stock}
    if HAS_LIGER:
        from liger_kernel.transformers import functional

        contenders["Liger"] = lambda *inputs: liger(functional, *inputs)
    if compiled:
        torch._dynamo.reset()
        contenders["compile"] = torch.compile(stock, dynamic=False)
    return contenders


def bandwidth(compiled: bool) -> None:
    """The memory-bound operations, in TB/s of the fewest bytes that each must move."""
    copy = copy_bandwidth(4096)
    rows = []

    def measure(title: str, inputs: list[Tensor], passes: tuple[float, float], *operations: Operation) -> None:
        """`passes` counts the traffic of each direction in sizes of the first input."""
        contenders = with_peers(*operations, compiled)
        require_agreement(contenders, inputs)
        directions = both_directions({name: passes_of(run, inputs) for name, run in contenders.items()}, 10)
        rates = [
            {n: count * inputs[0].nbytes / s for n, s in d.items()} for count, d in zip(passes, directions, strict=True)
        ]
        row = {name: " / ".join(f"{rate[name] / 1e12:.2f}" for rate in rates) for name in rates[0]}
        rows.append(
            {
                "TB/s forward / backward": title,
                **row,
                "share of a copy": " / ".join(f"{rate['fusedlm'] / copy:.2f}" for rate in rates),
            }
        )

    for width in (4096, 896):
        measure(
            f"RMSNorm, 32768 x {width}",
            [random(32768, width), random(width)],
            (2, 3),
            fused.rms_norm,
            lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
            lambda liger, x, w: liger.liger_rms_norm(x, w, 1e-6),
        )
    measure(
        "LayerNorm, 32768 x 4096",
        [random(32768, 4096), random(4096), random(4096)],
        (2, 3),
        fused.layer_norm,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        lambda liger, x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
    )

    for dim in (64, 128):
        angles = torch.rand(1, 4096, dim // 2, device="cuda").mul(6.28).repeat(1, 1, 2)
        tables = angles.cos().bfloat16(), angles.sin().bfloat16()
        measure(
            f"RoPE, 8 x 4096, 32/8 heads of {dim}",
            [random(8, 4096, 32, dim), random(8, 4096, 8, dim)],
            (2.5, 2.5),
            lambda q, k, t=tables: fused.rope(q, k, *t),
            lambda q, k, t=tables: apply_rotary_pos_emb(q, k, *t, unsqueeze_dim=2),
            lambda liger, q, k, t=tables: [
                y.transpose(1, 2) for y in liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), *t)
            ],
        )

    halves = [random(TOKENS, 8192), random(TOKENS, 8192)]
    measure(
        "SwiGLU, 16384 x 8192",
        halves,
        (3, 5),
        fused.swiglu,
        lambda g, u: F.silu(g) * u,
        lambda liger, g, u: liger.liger_swiglu(g, u),
    )
    measure(
        "GeGLU, 16384 x 8192",
        halves,
        (3, 5),
        fused.geglu,
        lambda g, u: F.gelu(g, approximate="tanh") * u,
        lambda liger, g, u: liger.liger_geglu(g, u),
    )
    short_copy = copy_bandwidth(896)
    print(f"A copy of 32768 x 4096 moves {copy / 1e12:.2f} TB/s, and one of 32768 x 896 {short_copy / 1e12:.2f}.\n")
    print_table(list(rows[0]), [list(row.values()) for row in rows])


def head(compiled: bool) -> None:
    hidden, weight = random(8192, 2048), random(128256, 2048, scale=0.02)
    target = torch.randint(128256, (8192,), device="cuda")
    contenders = with_peers(
        lambda x, w: fused.linear_cross_entropy(x, w, target),
        lambda x, w: F.cross_entropy(F.linear(x, w).float(), target),
        lambda liger, x, w: liger.liger_fused_linear_cross_entropy(x, w, target),
        compiled,
    )
    contenders["fusedlm, 512 MiB budget"] = lambda x, w: fused.linear_cross_entropy(
        x, w, target, memory_budget=512 << 20
    )
    require_agreement(contenders, [hidden, weight])
    steps = {
        name: lambda run=run: torch.autograd.grad(run(hidden, weight), [hidden, weight])
        for name, run in contenders.items()
    }
    seconds = interleaved(steps, device="cuda", inner=3)
    rows = [[name, f"{seconds[name] * 1e3:.1f}", peak_mebibytes(step)] for name, step in steps.items()]
    print_table(["Head and loss, 8192 x 2048 x 128256", "ms", "peak MiB"], rows)


@torch.no_grad()
def host(_compiled: bool) -> None:
    """What one call costs the CPU when the GPU has almost nothing to do."""
    x, module = random(1, 4096), LlamaRMSNorm(4096).to("cuda", torch.bfloat16)
    contenders = with_peers(
        lambda x, w: fused.rms_norm(x, w, 1e-6),
        lambda x, _: module(x),
        lambda liger, x, w: liger.liger_rms_norm(x, w, 1e-6),
        compiled=False,
    )
    contenders["aten"] = lambda x, w: F.rms_norm(x, (4096,), w, 1e-6)
    weight, samples = module.weight, {name: [] for name in contenders}
    for _ in range(15):
        for name, run in contenders.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(100):
                run(x, weight)
            samples[name].append((time.perf_counter() - began) / 100)
    print_table(["One-row RMSNorm", "host us"], [[n, f"{statistics.median(s) * 1e6:.1f}"] for n, s in samples.items()])


if __name__ == "__main__":
    run_rows(__doc__, bandwidth, head, host)
