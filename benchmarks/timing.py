"""Timing and reporting, shared by the benchmarks."""

from __future__ import annotations

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from random import Random

import torch

from fusedlm import _C

TINY_HELP = "only try the script, at a tiny size on the CPU"


def _seconds(function: Callable[[], object], device: str, calls: int, clock: Callable[[], float]) -> float:
    if torch.device(device).type != "cuda":
        began = clock()
        for _ in range(calls):
            function()
        return clock() - began
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(calls):
            function()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def interleaved(
    contenders: dict[str, Callable[[], object]],
    *,
    device: str,
    repeats: int = 7,
    inner: int = 1,
    warm_up: int = 2,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each contender's median seconds a call, from `repeats` timings of `inner` calls after `warm_up` calls.

    Contenders take turns in shuffled order, so that heat and other load fall on all of them alike: each inherits the
    clock that its predecessor's power draw has left.
    """
    names = list(contenders)
    for name in names:
        _seconds(contenders[name], device, warm_up, clock)
    samples: dict[str, list[float]] = {name: [] for name in names}
    shuffler = Random(0)
    for _ in range(repeats):
        for name in shuffler.sample(names, len(names)):
            samples[name].append(_seconds(contenders[name], device, inner, clock) / inner)
    return {name: statistics.median(times) for name, times in samples.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table whose columns line up."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |")
    print(flush=True)


def describe_machine(device: str) -> str:
    """One line that names the hardware and the versions behind a measurement."""
    if torch.device(device).type == "cuda":
        parts = [torch.cuda.get_device_name(device), f"CUDA {torch.version.cuda}"]
    else:
        cpuinfo = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        parts = [model[1] if model else platform.machine(), _C.cpu_isa(), f"threads: {torch.get_num_threads()}"]
    for package in ("torch", "transformers", "liger-kernel"):
        parts += [f"{package} {found.version}" for found in metadata.distributions(name=package)][:1]
    return ", ".join(parts)
