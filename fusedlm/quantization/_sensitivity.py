"""Finding the few sites that cause most of a quantised model's error."""

from __future__ import annotations

import contextlib
import heapq
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from fusedlm._ops.torch_library import require_module
from fusedlm.quantization._calibration import Batch, evaluating, run
from fusedlm.quantization._quantizer import CalibrationError, Quantizer, calibrated_sites

Error = Callable[[Any, Any, Batch], Tensor | float]
Measure = Callable[[Iterable[str]], float]


def _prediction(output: Any, batch: Batch) -> Tensor:
    """The first output that is not a loss, at the real tokens. Logits are centred, since a shift means nothing."""
    if not isinstance(output, Mapping):
        output = dict(enumerate(output if isinstance(output, tuple) else [output]))
    name, x = next((name, x.float()) for name, x in output.items() if x.ndim and name != "loss")
    mask = batch.get("attention_mask")
    if mask is not None and x.shape[:-1] == mask.shape:
        x = x[mask.to(x.device) != 0]
    elif mask is not None and name == "start_logits":
        return x[mask.to(x.device) != 0]
    return x - x.mean(-1, keepdim=True) if name == "logits" and x.size(-1) > 1 else x


def _relative_error(expected: Any, actual: Any, batch: Batch) -> Tensor:
    """Not a divergence of probabilities, to which the confident majority of a few examples would add nothing."""
    target = _prediction(expected, batch)
    return (_prediction(actual, batch) - target).norm() / target.norm()


@contextlib.contextmanager
def _only(sites: Mapping[str, Quantizer], names: Iterable[str]) -> Iterator[None]:
    """Leaves the other sites in float for a while, and the buffers alone."""
    states = {sites[name]: sites[name]._state for name in sites.keys() - set(names)}
    for site, state in states.items():
        site._state = replace(state, enabled=False)
    try:
        yield
    finally:
        for site, state in states.items():
            site._state = state


def _worst_first(names: Iterable[str], measure: Measure) -> Iterator[str]:
    """Sites in falling order of the error that each causes alone.

    A group does at least about as much harm as its worst member, so halving the most harmful group until it is one site
    finds the worst without trying the rest. Like sites of different layers tend to be alike, and so are kept together.
    """
    groups = [(0.0, sorted(names, key=lambda name: re.sub(r"\.\d+\.", ".", name)))]
    while groups:
        _, group = heapq.heappop(groups)
        if len(group) == 1:
            yield group[0]
            continue
        for half in group[: len(group) // 2], group[len(group) // 2 :]:
            heapq.heappush(groups, (-measure(half), half))


def disable_sensitive_sites(
    model: nn.Module,
    batches: Iterable[Batch],
    max_sites: int | None = None,
    *,
    tolerance: float = 0.02,
    error: Error | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """Leaves in float the sites that do most harm, until the error is within `tolerance` or `max_sites` are disabled.

    `max_sites` defaults to a fifth of the active sites. `error(float_output, quantised_output, batch)` is averaged over
    the batches, and defaults to the relative error of the first output. Returns the sites in the order in which they
    were chosen, each with the error that then remained.
    """
    require_module(model)
    sites, batches, judge = calibrated_sites(model), list(batches), error or _relative_error
    max_sites = len(sites) // 5 if max_sites is None else max_sites
    if not isinstance(max_sites, int) or max_sites < 0:
        raise ValueError(f"max_sites is {max_sites!r}, but must be an integer of 0 or more")
    if not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance!r}, but must be 0 or more")
    if not batches:
        raise ValueError("batches is empty")

    def measure(names: Iterable[str]) -> float:
        with _only(sites, names):
            errors = [
                float(judge(target, run(model, batch), batch)) for target, batch in zip(targets, batches, strict=True)
            ]
        bar.update()
        if not math.isfinite(sum(errors)):
            raise CalibrationError(f"the error is {sum(errors)} on some batch: check the batches and the weights")
        return sum(errors) / len(errors)

    disabled: dict[str, float] = {}
    with evaluating(model), torch.no_grad(), tqdm(desc="Searching", unit="trial", disable=not progress) as bar:
        with _only(sites, ()):
            targets = [run(model, batch) for batch in batches]
        remaining, candidates = measure(sites), _worst_first(sites, measure)
        while len(disabled) < min(max_sites, len(sites)) and remaining > tolerance:
            name = next(candidates)
            disabled[name] = remaining = measure(sites.keys() - {*disabled, name})
    for name in disabled:
        sites[name].disable()
    return disabled
