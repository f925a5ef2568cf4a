"""`python -m fusedlm check`: one training step of a model, stock beside fused.

Both are measured against the same weights in float32 with eager attention, so that the stock model's own rounding
error sets the bar.
"""

import copy
import itertools
import math
import statistics
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusedlm
from fusedlm._check.batch import Batch, longest_input, make_batch
from fusedlm._check.checkpoint import Checkpoint, quiet
from fusedlm._check.depth import Depths, cut
from fusedlm._check.errors import CheckError, explained
from fusedlm._compat.transformers import use_eager_attention
from fusedlm._hf.versions import check_transformers_version

_TIMED_STEPS = 3
_ERROR_FLOOR = 1e-3  # in float32 the stock model may match the reference exactly
_FEWEST_OUTPUTS = 1000  # for their errors to average out
_HEADINGS = f"{'loss':>9}{'loss error':>16}{'output error':>16}{'gradient error':>16}{'time, ms':>11}{'peak MiB':>10}"


Results = list[dict[str, Tensor]]  # the loss, the outputs and the gradients


class Measurement(NamedTuple):
    loss: float
    errors: list[float]  # relative, of the loss, the outputs and the gradients
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        errors = "".join(f"{error:16.1e}" for error in self.errors)
        return f"{self.loss:9.5f}{errors}{self.seconds * 1e3:11.1f}{self.peak_bytes / 2**20:10.0f}"


def _step(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    model.zero_grad()
    loss, output = batch.run(model)
    loss.backward()
    return loss, output


def _results(model: Any, batch: Batch) -> Results:
    """On the CPU, so that they take none of the memory being measured."""
    loss, output = _step(model, batch)
    outputs = {"training": output.detach()}
    if not model.can_generate():  # an encoder has other kernels for inference
        with torch.no_grad():
            outputs["inference"] = batch.run(model)[1].detach()
    if "labels" in batch.inputs:  # one row of logits is plenty
        outputs = {name: logits[0] for name, logits in outputs.items()}
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return [{name: x.detach().cpu() for name, x in group.items()} for group in ({"loss": loss}, outputs, gradients)]


def _relative_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    zero = torch.zeros(())  # for a weight that has no gradient
    distances = (torch.dist(actual.get(name, zero).float(), expected.get(name, zero)) for name in actual | expected)
    return math.hypot(*map(float, distances)) / (math.hypot(*(x.norm().item() for x in expected.values())) or 1)


def _seconds(model: Any, batch: Batch) -> float:
    start = time.perf_counter()
    _step(model, batch)
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    return time.perf_counter() - start


def _peak_bytes(model: Any, batch: Batch) -> int:
    """The most that torch has allocated at once in a step, above what it held before."""
    model.zero_grad()
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(model.device)
        before = torch.cuda.memory_allocated(model.device)
        _step(model, batch)
        return torch.cuda.max_memory_allocated(model.device) - before

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _step(model, batch)
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _measure(model: Any, batch: Batch, reference: Results) -> Measurement:
    results = _results(model, batch)  # this also warms up
    errors = list(map(_relative_error, results, reference))
    seconds = statistics.median(_seconds(model, batch) for _ in range(_TIMED_STEPS))
    return Measurement(results[0]["loss"].item(), errors, seconds, _peak_bytes(model, batch))


def _reference(model: Any, batch: Batch) -> Results:
    exact = copy.deepcopy(model)
    if getattr(_base_of(exact), "is_quantized", False):
        trained = {name for name, weight in exact.named_parameters() if weight.requires_grad}
        _base_of(exact).dequantize(torch.float32)
        for name, weight in exact.named_parameters():
            weight.requires_grad_(name in trained)
    use_eager_attention(_base_of(exact))
    return _results(exact.float(), batch.as_float32())


def _base_of(model: Any) -> Any:
    """The transformers model, which PEFT's may hold."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _agrees(fused: Measurement, stock: Measurement, reference: Results) -> bool:
    """Stock may get a classifier's few outputs right by chance. Its gradients then show how much it rounds."""
    least = stock.errors[-1] if reference[1]["training"].numel() < _FEWEST_OUTPUTS else 0
    pairs = zip(fused.errors, stock.errors, strict=True)
    return all(ours <= 2 * max(theirs, least) + _ERROR_FLOOR for ours, theirs in pairs)


def _device(name: str | None) -> torch.device:
    try:
        device = torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CheckError(f"cannot use the device {name!r}: {error}") from error
    if device.type not in ("cpu", "cuda"):
        raise CheckError(f"there are no kernels for the {device.type} device")
    return device


@quiet()
def check(
    name: str | None,
    device_name: str | None,
    dtype: str | None,
    rows: int | None,
    length: int | None,
    layers: int | None,
) -> bool:
    """Prints the report and the comparison. Returns whether the fused model is as accurate as the stock one."""
    check_transformers_version()
    device = _device(device_name)
    on_gpu = device.type == "cuda"
    dtype = dtype or ("bfloat16" if on_gpu else "float32")

    checkpoint = Checkpoint(name)
    with explained(f"cannot build {checkpoint.subject}"):
        depths = Depths(checkpoint.outline, checkpoint.config)
        longest = longest_input(depths.whole)
        rows, length = rows or (4 if on_gpu else 1), length or int(min(2048 if on_gpu else 512, longest))
        if not 2 <= length <= longest:
            raise CheckError(f"--length is {length}, but must be from 2 to {longest} for this model")
        depth = depths.at_least(layers) if layers else depths.most_that_fit(device, getattr(torch, dtype), rows, length)
    torch.manual_seed(0)
    model = checkpoint.load(cut(checkpoint.config, depth), getattr(torch, dtype))
    model.to(device).eval()  # which turns dropout off

    with explained(f"the stock {checkpoint.kind.__name__} cannot run a random batch"):
        batch = make_batch(_base_of(model), rows, length)
        reference = _reference(model, batch)
        stock = _measure(model, batch, reference)
    with explained("cannot patch the model"):
        fusedlm.patch_model(model)
    with explained("the fused model cannot run"):
        fused = _measure(model, batch, reference)

    agrees = _agrees(fused, stock, reference)
    print(fusedlm.report(model), end="\n\n")
    if depth < depths.full:
        asked = "as --layers asks" if depth == layers else "to keep a layer of each kind"
        why = asked if layers else "to fit in the free memory beside a float32 copy"
        print(f"The model is cut to the first {depth} of its {depths.full} layers, {why}.")
    elif layers and layers < depth:
        print(f"The model keeps all {depth} layers, to have one of each kind.")
    print(f"Forward and backward over {batch.description} in {dtype} on {device}.")
    print("Errors are relative to float32 with eager attention; memory is above the weights.\n")
    print(f"     {_HEADINGS}\nstock{stock}\nfused{fused}\n")
    print(
        f"{'OK' if agrees else 'FAILED'}: the fused model is {'as' if agrees else 'less'} accurate, "
        f"at {stock.seconds / fused.seconds:.2f} x the speed in {fused.peak_bytes / stock.peak_bytes:.2f} x the memory."
    )
    return agrees
