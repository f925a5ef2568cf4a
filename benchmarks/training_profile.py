"""Where the GPU's time goes in a step."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

import torch

Kernel = tuple[str, int, float]  # its name, launches and seconds

# Inductor names its elementwise kernels and reductions after their neighbours, which may be GEMMs.
_PRODUCT = re.compile(
    r"(?!triton_(poi|red|per)_).*(gemm|gemv|nvjet|cutlass|cublas|matmul|attention|flash|fmha|sdpa|cudnn|triton_tem_"
    r"|(grouped|outer)_kernel|_fused_\w+_proj|_moe_bwd_"  # the experts' GEMMs, fusedlm's and Liger's
    r"|(notes|round_sums|mask_prepass)_kernel)",  # these prepare and finish fusedlm's attention
    re.I,
)


def totals(launches: Iterable[tuple[int, int, str]]) -> list[Kernel]:
    """The kernels, longest first, from each launch's start and end in nanoseconds and its name.

    A kernel that starts early waits for its predecessor, so where they overlap the time is the predecessor's alone.
    """
    spans: dict[str, list[int]] = {}
    busy_until = 0
    for start, end, name in sorted(launches):
        spans.setdefault(name, []).append(max(0, end - max(start, busy_until)))
        busy_until = max(busy_until, end)
    return sorted(((name, len(ns), sum(ns) / 1e9) for name, ns in spans.items()), key=lambda kernel: -kernel[2])


def kernels_of(step: Callable[[], object]) -> list[Kernel]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    return totals(
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()  # `key_averages` takes seconds
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    )


def product_seconds(kernels: Iterable[Kernel]) -> float:
    """The time in GEMMs and attention."""
    return sum(seconds for name, _, seconds in kernels if _PRODUCT.match(name))
