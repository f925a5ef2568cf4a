"""`python -m fusedlm check`: one training step of a model, stock beside fused.

Both are measured against the same weights in float32 with eager attention, so that the stock model's own rounding
error sets the bar.
"""

import copy
import itertools
import logging
import math
import os
import statistics
import time
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import fusedlm
from fusedlm._compat.transformers import DTYPE, use_eager_attention
from fusedlm._hf.versions import check_transformers_version

_TIMED_STEPS = 3
_ERROR_FLOOR = 1e-3  # in float32 the stock model may match the reference exactly
_HEADINGS = f"{'loss':>9}{'loss error':>16}{'logit error':>16}{'gradient error':>16}{'time, ms':>11}{'peak MiB':>10}"


class CheckError(Exception):
    """The comparison could not be made."""


class Measurement(NamedTuple):
    loss: float
    errors: list[float]  # relative, of the loss, the logits and the gradients
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        errors = "".join(f"{error:16.1e}" for error in self.errors)
        return f"{self.loss:9.5f}{errors}{self.seconds * 1e3:11.1f}{self.peak_bytes / 2**20:10.0f}"


def _load(name: str | None, dtype: torch.dtype) -> Any:
    if name is None:
        sizes = {"vocab_size": 32000, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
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


def _results(model: Any, tokens: Tensor) -> list[list[Tensor]]:
    """The loss, the logits and the gradients: on the CPU, so that they take none of the memory being measured."""
    output = _step(model, tokens)
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return [[x.detach().cpu() for x in group] for group in ([output.loss], [output.logits.detach()[0]], gradients)]


def _relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    difference = math.hypot(*(torch.dist(a.float(), b).item() for a, b in zip(actual, expected, strict=True)))
    return difference / math.hypot(*(tensor.norm().item() for tensor in expected))


def _seconds(model: Any, tokens: Tensor) -> float:
    start = time.perf_counter()
    _step(model, tokens)
    if tokens.is_cuda:
        torch.cuda.synchronize(tokens.device)
    return time.perf_counter() - start


def _peak_bytes(model: Any, tokens: Tensor) -> int:
    """The most that torch has allocated at once in a step, above what it held before."""
    model.zero_grad()
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats(tokens.device)
        before = torch.cuda.memory_allocated(tokens.device)
        _step(model, tokens)
        return torch.cuda.max_memory_allocated(tokens.device) - before

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _step(model, tokens)
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _measure(model: Any, tokens: Tensor, reference: list[list[Tensor]]) -> Measurement:
    results = _results(model, tokens)  # this also warms up
    errors = list(map(_relative_error, results, reference))
    seconds = statistics.median(_seconds(model, tokens) for _ in range(_TIMED_STEPS))
    return Measurement(results[0][0].item(), errors, seconds, _peak_bytes(model, tokens))


def _device(name: str | None) -> torch.device:
    try:
        device = torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CheckError(f"cannot use the device {name!r}: {error}") from error
    if device.type not in ("cpu", "cuda"):
        raise CheckError(f"there are no kernels for the {device.type} device")
    return device


def check(name: str | None, device_name: str | None, dtype: str | None, batch: int | None, length: int | None) -> bool:
    """Prints the report and the comparison. Returns whether the fused model is as accurate as the stock one."""
    check_transformers_version()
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
