"""BERT-base inference with a two-class head: stock, fused, and in int8. The CPU adds onnxruntime.

    python benchmarks/encoder.py [--device cpu] [--batch N] [--length N] [--threads N] [--compile]

The baseline is stock float16 on a GPU, and stock float32 on the CPU. Weights are random. One CPU thread is timed by
its processor time, which other processes disturb less.
"""

from __future__ import annotations

import argparse
import copy
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import TINY_HELP, describe_machine, interleaved, print_table
from torch import Tensor
from transformers import BertConfig, BertForSequenceClassification

import fusedlm
from fusedlm import _C, quantization

Batch = dict[str, Tensor]
Runner = Callable[[Batch], Tensor]
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}


def make_batch(size: int, length: int, shortest: int, device: str) -> Batch:
    real = torch.arange(length) < torch.linspace(length, shortest, size)[:, None]
    ids = torch.randint(1000, 30000, (size, length)) * real
    return {"input_ids": ids.to(device), "attention_mask": real.long().to(device)}


def runner(model: Any) -> Runner:
    return lambda batch: model(**batch).logits


def simulation(stock: Any, batch: Batch) -> Any:
    """With the sites that convert_to_int8 keeps."""
    model = quantization.add_qdq(copy.deepcopy(stock))
    for name, site in quantization.quantizers(model).items():
        if not name.endswith(("_input_quantizer", "_weight_quantizer")):
            site.disable()
    sample = {name: x[:2] for name, x in batch.items()}
    return quantization.QATCalibrate("max", progress=False).calibrate(model, [sample])


def int8_runners(simulated: Any, dtype: torch.dtype) -> dict[str, Runner]:
    """The mixed one leaves in float the Linear that the search for sensitive sites most often does."""
    whole, mixed = copy.deepcopy(simulated), copy.deepcopy(simulated)
    for layer in mixed.bert.encoder.layer:
        layer.output.dense._input_quantizer.disable()
    models = {"fusedlm int8": whole, "fusedlm int8, mixed": mixed}
    return {name: runner(quantization.convert_to_int8(model).to(dtype)) for name, model in models.items()}


def gpu_runners(stock: Any, simulated: Any) -> dict[str, Runner]:
    def cast(dtype: torch.dtype) -> Any:
        return copy.deepcopy(stock).to(dtype)

    return {
        "stock float16": runner(cast(torch.float16)),
        "stock float32": runner(stock),
        "fusedlm float16": runner(fusedlm.patch_model(cast(torch.float16))),
        "fusedlm bfloat16": runner(fusedlm.patch_model(cast(torch.bfloat16))),
        **int8_runners(simulated, torch.float16),
    }


def onnx_runner(path: Path) -> Runner:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(["logits"], {k: v.int().numpy() for k, v in batch.items()})[0])


def onnx_runners(simulated: Any) -> dict[str, Runner]:
    """The calibrated graph; then the float one, as it is and under onnxruntime's own dynamic quantisation."""
    try:
        from onnxruntime.quantization import quantize_dynamic
    except ModuleNotFoundError:
        print("onnxruntime is not installed, and is left out: install the `onnx` extra\n")
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        paths = {name: Path(scratch, f"{i}.onnx") for i, name in enumerate(("int8, Q/DQ", "float32", "int8, dynamic"))}
        static, plain, dynamic = paths.values()
        quantization.export_onnx(simulated, static)
        # An export needs one active site, and the head's weight costs nothing.
        model = copy.deepcopy(simulated)
        for site in list(quantization.quantizers(model).values())[:-1]:
            site.disable()
        quantization.export_onnx(model, plain)
        quantize_dynamic(plain, dynamic, op_types_to_quantize=["MatMul"], per_channel=True)
        return {f"onnxruntime {name}": onnx_runner(path) for name, path in paths.items()}


def cpu_runners(stock: Any, simulated: Any) -> dict[str, Runner]:
    floats = {"stock float32": runner(stock), "fusedlm float32": runner(fusedlm.patch_model(copy.deepcopy(stock)))}
    return floats | int8_runners(simulated, torch.float32) | onnx_runners(simulated)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, help="32 on a GPU, and 4 on the CPU")
    parser.add_argument("--length", type=int, help="256 on a GPU, and 128 on the CPU")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="also measure torch.compile of the baseline")
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    options = parser.parse_args()
    if options.tiny:
        options.device, options.length = "cpu", 16
    device, on_gpu = options.device, options.device != "cpu"
    size, length = options.batch or (32 if on_gpu else 4), options.length or (256 if on_gpu else 128)

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    with torch.device(device):
        stock = BertForSequenceClassification(BertConfig(**TINY if options.tiny else {})).eval()
    full, padded = (make_batch(size, length, shortest, device) for shortest in (length, max(length // 8, 1)))
    runners = (gpu_runners if on_gpu else cpu_runners)(stock, simulation(stock, full))
    baseline = next(iter(runners))
    if options.compile:
        runners["torch.compile"] = runner(torch.compile(copy.deepcopy(stock).half() if on_gpu else stock))

    expected = stock(**padded).logits
    errors = [[name, f"{(run(padded) - expected).abs().max():.1e}"] for name, run in runners.items()]
    rows = {name: [name] for name in runners}
    clock = time.process_time if options.threads == 1 else time.perf_counter
    for batch in (full, padded):
        calls = {name: functools.partial(run, batch) for name, run in runners.items()}
        seconds = interleaved(calls, device=device, repeats=options.repeats, inner=10 if on_gpu else 1, clock=clock)
        for name, taken in seconds.items():
            rows[name].append(f"{taken * 1e3:.2f} ({seconds[baseline] / taken:.2f})")

    cpuinfo, flag = Path("/proc/cpuinfo"), {"avx512": "avx512_vnni", "avx2": "avx_vnni"}.get(_C.cpu_isa())
    vnni = "" if on_gpu or not cpuinfo.exists() else ", VNNI" if flag in cpuinfo.read_text().split() else ", no VNNI"
    print(f"{describe_machine(device)}{vnni}\n")
    print_table(["Against stock float32", "largest error in a logit"], errors)
    title = f"BERT-base, {size} x {length} tokens, {'GPU' if on_gpu else _C.cpu_isa()}"
    print_table([title, "full", "padded"], rows.values())


if __name__ == "__main__":
    main()
