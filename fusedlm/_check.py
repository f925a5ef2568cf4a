"""`python -m fusedlm check`: one training step of a model, stock beside fused.

Both are measured against the same weights in float32 with eager attention, so that the stock model's own rounding
error sets the bar.
"""

from __future__ import annotations

import copy
import logging
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

import fusedlm
from fusedlm._hf.releases.names import DTYPE, use_eager_attention
from fusedlm._hf.versions import UnsupportedVersionError, check_transformers_version

_TIMED_STEPS = 3
_ERROR_FLOOR = 1e-3  # in float32 the stock model may match the reference exactly


class CheckError(Exception):
    """The comparison could not be made."""


@dataclass
class Results:
    """On the CPU, so that they take none of the memory being measured."""

    loss: float
    logits: list[Tensor]
    gradients: list[Tensor]


@dataclass
class Measurement:
    loss: float
    errors: tuple[float, float, float]  # relative, of the loss, the logits and the gradients
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        errors = "".join(f"{error:16.1e}" for error in self.errors)
        return f"{self.loss:9.5f}{errors}{self.seconds * 1e3:11.1f}{self.peak_bytes / 2**20:10.0f}"


_HEADINGS = f"{'loss':>9}{'loss error':>16}{'logit error':>16}{'gradient error':>16}{'time, ms':>11}{'peak MiB':>10}"


def _load(name: str | None, dtype: torch.dtype) -> Any:
    if name is None:
        config = transformers.LlamaConfig(
            vocab_size=32000,
            hidden_size=256,
            intermediate_size=1024,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
        return transformers.AutoModelForCausalLM.from_config(config, **{DTYPE: dtype})
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):  # it would be called a malformed hub name
        raise CheckError(f"cannot load {name!r}: there is no such folder")
    hub = logging.getLogger("huggingface_hub")  # which would announce each retry
    level = hub.level
    hub.setLevel(logging.ERROR)
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(name, **{DTYPE: dtype})
    except Exception as error:  # each library that fetches or reads a checkpoint has errors of its own
        raise CheckError(f"cannot load {name!r} as a causal language model: {error}") from error
    finally:
        hub.setLevel(level)


def _step(model: Any, tokens: Tensor) -> Any:
    model.zero_grad()
    output = model(input_ids=tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return output


def _results(model: Any, tokens: Tensor) -> Results:
    output = _step(model, tokens)
    gradients = [parameter.grad.cpu() for parameter in model.parameters() if parameter.grad is not None]
    return Results(output.loss.item(), [output.logits.detach()[0].cpu()], gradients)


def _relative_error(actual: Iterable[Tensor], expected: list[Tensor]) -> float:
    difference = math.hypot(*(torch.dist(a.float(), b).item() for a, b in zip(actual, expected, strict=True)))
    return difference / math.hypot(*(tensor.norm().item() for tensor in expected))


def _seconds(step: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most that torch had allocated at once, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def _measure(model: Any, tokens: Tensor, reference: Results) -> Measurement:
    results = _results(model, tokens)  # this also warms up
    errors = (
        abs(results.loss / reference.loss - 1),
        _relative_error(results.logits, reference.logits),
        _relative_error(results.gradients, reference.gradients),
    )
    seconds = statistics.median(_seconds(lambda: _step(model, tokens), tokens.device) for _ in range(_TIMED_STEPS))
    model.zero_grad()
    peak_bytes = _peak_bytes(lambda: _step(model, tokens), tokens.device)
    model.zero_grad()
    return Measurement(results.loss, errors, seconds, peak_bytes)


def _device(name: str | None) -> torch.device:
    try:
        device = torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CheckError(f"cannot use the device {name!r}: {error}") from error
    if device.type not in ("cpu", "cuda"):
        raise CheckError(f"there are no kernels for the {device.type} device")
    return device


def _require_transformers() -> None:
    try:
        check_transformers_version()
    except UnsupportedVersionError as error:
        raise CheckError(str(error)) from error


def check(name: str | None, device_name: str | None, dtype: str | None, batch: int | None, length: int | None) -> bool:
    """Prints the report and the comparison. Returns whether the fused model is as accurate as the stock one."""
    _require_transformers()
    device = _device(device_name)
    on_gpu = device.type == "cuda"
    dtype = dtype or ("bfloat16" if on_gpu else "float32")
    torch.manual_seed(0)
    model = _load(name, getattr(torch, dtype)).to(device).eval()  # eval turns dropout off

    config = model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or math.inf
    batch, length = batch or (4 if on_gpu else 1), length or int(min(2048 if on_gpu else 512, longest))
    if not 2 <= length <= longest:
        raise CheckError(f"--length is {length}, but must be from 2 to {longest} for this model")
    tokens = torch.randint(config.vocab_size, (batch, length), device=device)

    exact = copy.deepcopy(model).float()
    use_eager_attention(exact)
    reference = _results(exact, tokens)
    del exact

    stock = _measure(model, tokens, reference)
    try:
        fusedlm.patch_model(model)
    except NotImplementedError as error:
        raise CheckError(str(error)) from error
    fused = _measure(model, tokens, reference)

    agrees = all(ours <= 2 * theirs + _ERROR_FLOOR for ours, theirs in zip(fused.errors, stock.errors, strict=True))
    print(fusedlm.report(model))
    print(f"\nForward and backward over {batch} x {length} tokens in {dtype} on {device}.")
    print("Errors are relative to float32 with eager attention; memory is above the weights.\n")
    print(f"     {_HEADINGS}\nstock{stock}\nfused{fused}\n")
    print(
        f"{'OK' if agrees else 'FAILED'}: the fused model is {'as' if agrees else 'less'} accurate, "
        f"at {stock.seconds / fused.seconds:.2f} x the speed in {fused.peak_bytes / stock.peak_bytes:.2f} x the memory."
    )
    return agrees
