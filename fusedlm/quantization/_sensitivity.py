"""Finding the few sites that cause most of a quantised model's error."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from fusedlm.patching.model import require_module
from fusedlm.quantization._calibration import Batch, evaluating, run
from fusedlm.quantization._quantizer import CalibrationError, Quantizer, calibrated_sites

Error = Callable[[Any, Any, Batch], Tensor | float]
Measure = Callable[[Iterable[str]], float]


def _prediction(output: Any) -> tuple[Tensor, bool]:
    """The first output that is not a loss, and whether it is scores over classes."""
    named = (
        output.items() if isinstance(output, Mapping) else enumerate(output if isinstance(output, tuple) else [output])
    )
    name, tensor = next((name, tensor) for name, tensor in named if tensor.ndim and name != "loss")
    return tensor.float(), str(name).endswith("logits") and tensor.size(-1) > 1


def _default_error(expected: Any, actual: Any, batch: Batch) -> Tensor:
    """The KL divergence of logits or the squared error of anything else, averaged over sequences or real tokens."""
    (target, are_classes), (value, _) = _prediction(expected), _prediction(actual)
    mask = batch.get("attention_mask")
    if mask is not None and target.shape[:2] == mask.shape and (target.ndim > 2 or not are_classes):
        real = mask.to(target.device) != 0
        target, value = target[real], value[real]
    if not are_classes:
        return (value - target).square().mean()
    target = target.log_softmax(-1)
    return (target.exp() * (target - value.log_softmax(-1))).sum(-1).mean()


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


def _worst_first(names: Sequence[str], measure: Measure) -> Iterator[str]:
    """Sites in falling order of the error that each causes alone.

    A group of sites does about as much harm as its members together, so halving the most harmful group until it is one
    site finds the worst few without trying the rest.
    """
    groups = [(0.0, names)]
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
    max_sites: int = 8,
    *,
    tolerance: float = 0.0,
    error: Error | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """Leaves in float the sites that do most harm: at most `max_sites`, and only until the error is within `tolerance`.

    `error(float_output, quantised_output, batch)` is averaged over the batches. Returns the sites in the order in which
    they were disabled, each with the error that then remained.
    """
    require_module(model)
    if not isinstance(max_sites, int) or max_sites < 0:
        raise ValueError(f"max_sites is {max_sites!r}, but must be an integer of 0 or more")
    sites, batches, judge = calibrated_sites(model), list(batches), error or _default_error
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
        remaining, candidates = measure(sites), itertools.islice(_worst_first(list(sites), measure), 2 * max_sites)
        while len(disabled) < max_sites and remaining > tolerance and (name := next(candidates, None)):
            # Errors may cancel, so a site that does harm alone need not do any among the others.
            without = measure(sites.keys() - {*disabled, name})
            if without < remaining:
                disabled[name] = remaining = without
    for name in disabled:
        sites[name].disable()
    return disabled
