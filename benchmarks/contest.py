"""What the GPU benchmarks share: inputs, checking that contenders agree, and timing them on the device alone."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from random import Random

import torch
import torch._functorch.config
from timing import describe_machine
from torch import Tensor

Operation = Callable[..., Tensor | Sequence[Tensor]]
Call = Callable[[], object]
Setting = Callable[[], AbstractContextManager[object]]  # in force while a contender runs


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


def both_directions(passes: Mapping[str, tuple[Call, Call]], inner: int) -> list[dict[str, float]]:
    """Each contender's seconds for the forward pass, and for the backward pass."""
    return [device_seconds({name: calls[i] for name, calls in passes.items()}, inner) for i in range(2)]


def peak_mebibytes(step: Call) -> int:
    """Beyond the inputs, and with the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def parse_rows(parser: argparse.ArgumentParser, names: Sequence[str], described: str = "") -> argparse.Namespace:
    """Reads the command line, with `rows` and `compile` added to it, and names the machine."""
    choices = described or ", ".join(names)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {choices}; all by default")
    parser.add_argument("--compile", action="store_true", help="also time the peers that need torch.compile")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(names):
        parser.error(f"there is no row {min(unknown)!r}; choose from {choices}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU; benchmarks/cpu.py times the CPU kernels")
    print(describe_machine("cuda"), end="\n\n")
    options.rows = options.rows or names
    return options


def run_rows(description: str | None, *rows: Callable[[bool], None]) -> None:
    """Runs a benchmark whose rows are functions of whether to time compiled peers."""
    by_name = {row.__name__: row for row in rows}
    options = parse_rows(argparse.ArgumentParser(description=description), list(by_name))
    torch._functorch.config.donated_buffer = False  # a compiled backward pass must be able to run twice
    for name in options.rows:
        by_name[name](options.compile)
