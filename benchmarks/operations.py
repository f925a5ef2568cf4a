"""Times each operation on a GPU beside its peers: `python benchmarks/operations.py [ROW ...] [--compile]`."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch
import torch._functorch.config
import torch.nn.functional as F
from timing import describe_machine, interleaved, print_table
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from fusedlm import functional as fused

Operation = Callable[..., Tensor | Sequence[Tensor]]
Call = Callable[[], object]
HAS_LIGER = find_spec("liger_kernel") is not None
TOKENS = 16384


def random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale).requires_grad_()


def as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def require_agreement(contenders: dict[str, Operation], inputs: Sequence[Tensor]) -> None:
    """A timing means nothing unless the contenders compute the same thing."""
    results = {name: as_list(run(*(x.detach().clone() for x in inputs)))[0].float() for name, run in contenders.items()}
    for name, result in results.items():
        if not (result - results["fusedlm"]).norm() < 0.02 * result.norm():
            raise SystemExit(f"fusedlm and {name} disagree")


def device_seconds(calls: dict[str, Call], inner: int) -> dict[str, float]:
    """Median seconds on the GPU alone: contenders take turns, and their launches queue up behind a delay."""
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    for _ in range(9):
        for name, call in calls.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(1_000_000 * inner)
            start.record()
            for _ in range(inner):
                call()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in spans[name][2:]) / 1e3 / inner for name in calls}


def both_directions(contenders: dict[str, Operation], inputs: Sequence[Tensor], inner: int) -> list[dict[str, float]]:
    """Seconds for the forward pass and for the backward pass."""
    require_agreement(contenders, inputs)
    forward: dict[str, Call] = {}
    backward: dict[str, Call] = {}
    for name, run in contenders.items():
        own = [x.detach().clone().requires_grad_() for x in inputs]  # some peers write to their inputs
        outputs = as_list(run(*own))
        upstream = [torch.randn_like(y) for y in outputs]
        forward[name] = lambda run=run, own=own: run(*own)
        backward[name] = lambda y=outputs, x=own, dy=upstream: torch.autograd.grad(y, x, dy, retain_graph=True)
    return [device_seconds(forward, inner), device_seconds(backward, inner)]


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
        directions = both_directions(with_peers(*operations, compiled), inputs, 10)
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


def sdpa(backend: SDPBackend) -> Operation:
    def run(*qkv: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            heads_first = (x.transpose(1, 2) for x in qkv)
            return F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2)

    return run


def attention(_compiled: bool) -> None:
    contenders: dict[str, Operation] = {
        "fusedlm": lambda q, k, v: fused.attention(q, k, v, causal=True),
        "FlashAttention-2": sdpa(SDPBackend.FLASH_ATTENTION),
        "cuDNN": sdpa(SDPBackend.CUDNN_ATTENTION),
    }
    rows, timings = [], []
    for dim, heads, kv_heads in ((64, 32, 8), (128, 32, 8), (256, 8, 4)):
        for length in (1024, 4096, 16384):
            inputs = [random(TOKENS // length, length, count, dim) for count in (heads, kv_heads, kv_heads)]
            forward, backward = both_directions(contenders, inputs, 3)
            teraflop = 2 * TOKENS * heads * length * dim / 1e12
            cells = [f"{teraflop / forward[name]:.0f} / {2.5 * teraflop / backward[name]:.0f}" for name in contenders]
            rows.append([f"{heads}/{kv_heads} heads of {dim}", length, *cells])
            timings.append((forward, backward))
    ratios = [
        " / ".join(
            f"{statistics.geometric_mean(t[name] / t['fusedlm'] for t in d):.2f}" for d in zip(*timings, strict=True)
        )
        for name in contenders
    ]
    print_table(
        ["TFLOP/s forward / backward", "length", *contenders], [*rows, ["fusedlm's speed, geometric mean", "", *ratios]]
    )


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
    rows = []
    for name, seconds in interleaved(steps, device="cuda", inner=3).items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        steps[name]()
        rows.append([name, f"{seconds * 1e3:.1f}", (torch.cuda.max_memory_allocated() - before) >> 20])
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


def main() -> None:
    rows = {row.__name__: row for row in (bandwidth, attention, head, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; all by default")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"there is no row {min(unknown)!r}; choose from {', '.join(rows)}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU; benchmarks/cpu.py times the CPU kernels")
    torch._functorch.config.donated_buffer = False  # a compiled backward pass must be able to run twice
    print(describe_machine("cuda"), end="\n\n")
    for name in options.rows or rows:
        rows[name](options.compile)


if __name__ == "__main__":
    main()
