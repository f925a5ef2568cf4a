"""What the GPU benchmarks share: inputs, checking that contenders agree, and timing them on the device alone."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from random import Random
from typing import TypeVar

import torch
import torch._functorch.config
from timing import TINY_HELP, describe_machine, interleaved
from torch import Tensor

from fusedlm import _C

Operation = Callable[..., Tensor | Sequence[Tensor]]
Call = Callable[[], object]
Size = TypeVar("Size", int, Tensor)
Setting = Callable[[], AbstractContextManager[object]]  # in force while a contender runs


@dataclass(frozen=True)
class Run:
    """What the command line asks of every row."""

    compiled: bool  # whether to time the peers that need torch.compile
    tiny: bool

    @property
    def device(self) -> str:
        return "cpu" if self.tiny else "cuda"

    def size(self, full: Size) -> Size:
        return full // 64 if self.tiny else full

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16).mul_(scale).requires_grad_()

    def seconds(self, calls: dict[str, Call], inner: int) -> dict[str, float]:
        return interleaved(calls, device="cpu", repeats=1, warm_up=0) if self.tiny else _device_seconds(calls, inner)

    def both_directions(self, passes: Mapping[str, tuple[Call, Call]], inner: int) -> list[dict[str, float]]:
        """Each contender's seconds for the forward pass, and for the backward pass."""
        return [self.seconds({name: calls[i] for name, calls in passes.items()}, inner) for i in range(2)]


@contextmanager
def portable_kernels() -> Iterator[None]:
    previous = _C.set_cuda_kernel_family("portable")
    yield
    _C.set_cuda_kernel_family(previous)


def as_list(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def require_agreement(contenders: dict[str, Operation], inputs: Sequence[Tensor]) -> None:
    """A timing means nothing unless the contenders compute the same thing."""
    results = {name: as_list(run(*(x.detach().clone() for x in inputs)))[0].float() for name, run in contenders.items()}
    for name, result in results.items():
        if not (result - results["fusedlm"]).norm() < 0.02 * result.norm():
            raise SystemExit(f"fusedlm and {name} disagree")


def _device_seconds(calls: dict[str, Call], inner: int) -> dict[str, float]:
    """Median seconds on the GPU alone: launches queue up behind a delay. Turns are shuffled, as in `interleaved`."""
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    shuffler = Random(0)
    for _ in range(9):
        for name in shuffler.sample(list(calls), len(calls)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(1_000_000 * inner)
            start.record()
            for _ in range(inner):
                calls[name]()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    return {name: statistics.median(a.elapsed_time(b) for a, b in spans[name][2:]) / 1e3 / inner for name in calls}


def passes_of(run: Operation, inputs: Sequence[Tensor], setting: Setting = nullcontext) -> tuple[Call, Call]:
    """The forward pass and the backward pass, each to be called again and again."""
    own = [x.detach().clone().requires_grad_() for x in inputs]  # some peers write to their inputs

    def forward() -> list[Tensor]:
        with setting():
            return as_list(run(*own))

    outputs = forward()
    upstream = [torch.randn_like(y) for y in outputs]

    def backward() -> None:
        with setting():
            torch.autograd.grad(outputs, own, upstream, retain_graph=True)

    return forward, backward


def peak_mebibytes(step: Call, device: str) -> str:
    """Beyond the inputs, and with the gradients. Only a GPU counts them."""
    if device != "cuda":
        return ""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return str((torch.cuda.max_memory_allocated() - before) >> 20)


def run_rows(description: str | None, *rows: Callable[[Run], None]) -> None:
    """Names the machine, and runs the rows that the command line chooses."""
    by_name = {row.__name__: row for row in rows}
    parser, choices = argparse.ArgumentParser(description=description), ", ".join(by_name)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {choices}; all by default")
    parser.add_argument("--compile", action="store_true", help="also time the peers that need torch.compile")
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(by_name):
        parser.error(f"there is no row {min(unknown)!r}; choose from {choices}")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; benchmarks/cpu.py times the CPU kernels")

    run = Run(options.compile, options.tiny)
    print(describe_machine(run.device), end="\n\n")
    torch._functorch.config.donated_buffer = False  # a compiled backward pass must be able to run twice
    for name in options.rows or by_name:
        by_name[name](run)
