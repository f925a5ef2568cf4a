"""Times each operation on a GPU beside its peers: `python benchmarks/operations.py [ROW ...] [--compile]`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from contest import Operation, Run, passes_of, peak_mebibytes, require_agreement, run_rows
from timing import interleaved, print_table
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from fusedlm import functional as fused

HAS_LIGER = find_spec("liger_kernel") is not None
CONTENDERS = ("fusedlm", "stock", "Liger", "compile")


def copy_bandwidth(run: Run, width: int) -> float:
    source = run.random(run.size(32768), run.size(width)).detach()
    target = torch.empty_like(source)
    return 2 * source.nbytes / run.seconds({"copy": lambda: target.copy_(source)}, 10)["copy"]


def with_peers(run: Run, ours: Operation, stock: Operation, liger: Callable[..., object]) -> dict[str, Operation]:
    """`liger` takes Liger's functional module, then the inputs."""
    contenders = {"fusedlm": ours, "stock": stock}
    if HAS_LIGER and not run.tiny:
        from liger_kernel.transformers import functional

        contenders["Liger"] = lambda *inputs: liger(functional, *inputs)
    if run.compiled:
        torch._dynamo.reset()
        contenders["compile"] = torch.compile(stock, dynamic=False, backend="eager" if run.tiny else "inductor")
    return contenders


def bandwidth(run: Run) -> None:
    """The memory-bound operations, in TB/s of the fewest bytes that each must move."""
    copy, rows = copy_bandwidth(run, 4096), []

    def random(*shape: int) -> Tensor:
        return run.random(*map(run.size, shape))

    def measure(title: str, inputs: list[Tensor], passes: tuple[float, float], *operations: Operation) -> None:
        """`passes` counts the traffic of each direction in sizes of the first input."""
        contenders = with_peers(run, *operations)
        require_agreement(contenders, inputs)
        directions = run.both_directions({name: passes_of(each, inputs) for name, each in contenders.items()}, 10)

        def rates(name: str, unit: float) -> str:
            both = zip(passes, directions, strict=True) if name in contenders else ()
            return " / ".join(f"{count * inputs[0].nbytes / seconds[name] / unit:.2f}" for count, seconds in both)

        rows.append([title, *(rates(name, 1e12) for name in CONTENDERS), rates("fusedlm", copy)])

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

    length = run.size(4096)
    for dim in (64, 128):
        angles = torch.rand(1, length, dim // 2, device=run.device).mul(6.28).repeat(1, 1, 2)
        tables = angles.cos().bfloat16(), angles.sin().bfloat16()
        measure(
            f"RoPE, 8 x 4096, 32/8 heads of {dim}",
            [run.random(8, length, 32, dim), run.random(8, length, 8, dim)],
            (2.5, 2.5),
            lambda q, k, t=tables: fused.rope(q, k, *t),
            lambda q, k, t=tables: apply_rotary_pos_emb(q, k, *t, unsqueeze_dim=2),
            lambda liger, q, k, t=tables: [
                y.transpose(1, 2) for y in liger.liger_rope(q.transpose(1, 2), k.transpose(1, 2), *t)
            ],
        )

    halves = [random(16384, 8192), random(16384, 8192)]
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
    copies = {4096: copy, 896: copy_bandwidth(run, 896)}
    print_table(["TB/s forward / backward", *CONTENDERS, "fusedlm over a copy"], rows)
    print_table(["A copy", "TB/s"], [[f"32768 x {width}", f"{rate / 1e12:.2f}"] for width, rate in copies.items()])


def head(run: Run) -> None:
    rows, width, vocab = map(run.size, (8192, 2048, 128256))
    hidden, weight = run.random(rows, width), run.random(vocab, width, scale=0.02)
    target = torch.randint(vocab, (rows,), device=run.device)
    contenders = with_peers(
        run,
        lambda x, w: fused.linear_cross_entropy(x, w, target),
        lambda x, w: F.cross_entropy(F.linear(x, w).float(), target),
        lambda liger, x, w: liger.liger_fused_linear_cross_entropy(x, w, target),
    )
    contenders["fusedlm, 512 MiB budget"] = lambda x, w: fused.linear_cross_entropy(
        x, w, target, memory_budget=512 << 20
    )
    require_agreement(contenders, [hidden, weight])
    steps = {
        name: lambda loss=loss: torch.autograd.grad(loss(hidden, weight), [hidden, weight])
        for name, loss in contenders.items()
    }
    seconds = interleaved(steps, device=run.device, inner=3)
    print_table(
        [f"Head and loss, {rows} x {width} x {vocab}", "ms", "peak MiB"],
        [[name, f"{seconds[name] * 1e3:.1f}", peak_mebibytes(step, run.device)] for name, step in steps.items()],
    )


@torch.no_grad()
def host(run: Run) -> None:
    """What one call costs the CPU when the GPU has almost nothing to do."""
    x, module = run.random(1, 4096), LlamaRMSNorm(4096).to(run.device, torch.bfloat16)
    contenders = with_peers(
        replace(run, compiled=False),
        lambda x, w: fused.rms_norm(x, w, 1e-6),
        lambda x, _: module(x),
        lambda liger, x, w: liger.liger_rms_norm(x, w, 1e-6),
    )
    contenders["aten"] = lambda x, w: F.rms_norm(x, (4096,), w, 1e-6)
    weight, samples = module.weight, {name: [] for name in contenders}
    for _ in range(15):
        for name, norm in contenders.items():
            torch.get_device_module(run.device).synchronize()
            began = time.perf_counter()
            for _ in range(100):
                norm(x, weight)
            samples[name].append((time.perf_counter() - began) / 100)
    rows = [[name, f"{statistics.median(seconds) * 1e6:.1f}"] for name, seconds in samples.items()]
    print_table(["One-row RMSNorm", "microseconds on the host"], rows)


if __name__ == "__main__":
    run_rows(__doc__, bandwidth, head, host)
