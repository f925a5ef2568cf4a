"""Writing a calibrated model as an ONNX graph of QuantizeLinear and DequantizeLinear pairs."""

import copy
import importlib.util
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._hf.model import unpatch_model
from fusedlm.quantization._kernels import exported_zero_point
from fusedlm.quantization._model import encoders_in
from fusedlm.quantization._quantizer import calibrated_sites, listing

_OLDEST_OPSET = 13  # the first with a scale for each channel
# onnxruntime makes int8 activations unsigned but leaves int8 weights, and an x86 CPU without VNNI adds such products
# in 16 bits, which saturate. It multiplies two unsigned operands exactly.
_ZERO_POINTS = {torch.uint8: 128, torch.int8: 0}
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


class _Positional(nn.Module):
    """The model as a function from tensors to named tensors."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        output = self.model(**{name: x.long() for name, x in zip(self.names, inputs, strict=True)})
        if not isinstance(output, Mapping):
            output = {f"output_{i}": x for i, x in enumerate(output if isinstance(output, tuple) else [output])}
        return {name: x for name, x in output.items() if isinstance(x, Tensor)}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*inputs).values())


def _float32_copy(model: nn.Module) -> nn.Module:
    """On the CPU, unfused, and without the autocast that Trainer's mixed precision leaves round the forward."""
    twin = copy.deepcopy(model)
    for state in map(vars, twin.modules()):
        if "_original_forward" in state:
            state["forward"] = state.pop("_original_forward")
    return unpatch_model(twin).to("cpu", torch.float32)


def _trace_length(model: nn.Module) -> int:
    """DeBERTa takes the least of the length and its span of relative positions, and a trace freezes that choice.

    The span is right for every length, so the trace is longer than it if the model allows.
    """
    length = 3
    for config in (encoder.config for encoder in encoders_in(model)):
        if config.model_type == "deberta" and config.relative_attention:
            longest = config.max_position_embeddings
            beyond = 1 + (config.max_relative_positions if config.max_relative_positions > 0 else longest)
            length = max(length, min(beyond, longest) if config.position_biased_input else beyond)
    return length


def _samples(leading: Mapping[str, Sequence[int]], length: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The mask has padding, so that the trace cannot take a short cut for a mask without any."""
    samples = {name: torch.zeros(*shape, length, dtype=dtype, device="cpu") for name, shape in leading.items()}
    if "attention_mask" in samples:
        samples["attention_mask"][..., :-1] = 1
    return tuple(samples.values())


def export_onnx(
    model: nn.Module,
    path: str | os.PathLike[str],
    inputs: Mapping[str, Any] | None = None,
    *,
    output_names: Sequence[str] | None = None,
    input_dtype: torch.dtype = torch.int32,
    opset: int = 18,
    quantized_dtype: torch.dtype = torch.uint8,
) -> None:
    """Writes the model in float32, with a Q/DQ pair at each active site, for any batch size and length.

    `inputs` is a tokenizer's output, of which only the names and ranks matter. Without it, the graph takes input_ids
    and attention_mask. The outputs have the model's names for them, unless `output_names` gives others.
    `quantized_dtype` holds the same levels either way: uint8 for onnxruntime, or symmetric int8 for TensorRT.
    """
    calibrated_sites(model)
    if input_dtype not in (torch.int32, torch.int64):
        raise ValueError(f"input_dtype is {input_dtype}, but must be torch.int32 or torch.int64")
    if quantized_dtype not in _ZERO_POINTS:
        raise ValueError(f"quantized_dtype is {quantized_dtype}, but must be torch.uint8 or torch.int8")
    if opset < _OLDEST_OPSET:
        raise ValueError(f"opset is {opset}, but must be {_OLDEST_OPSET} or more")
    inputs = {"input_ids": [[0]], "attention_mask": [[1]]} if inputs is None else inputs
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs or not set(inputs) <= set(_PER_TOKEN):
        given = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
        raise ValueError(f"inputs must have input_ids and may have {', '.join(_PER_TOKEN[1:])}, but is {given}")
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("export_onnx needs the onnx package: pip install 'fusedlm[onnx]'", name="onnx")
    if lost := [name for name, weight in model.named_parameters() if weight.isnan().any()]:
        raise ValueError(f"there is NaN in {listing(lost)}, which ONNX's QuantizeLinear would turn into a number")

    twin = _Positional(_float32_copy(model), list(inputs)).eval()
    leading = {name: (2, *torch.as_tensor(value).shape[1:-1]) for name, value in inputs.items()}
    samples = _samples(leading, _trace_length(model), input_dtype)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer's, about transformers' code, on which the caller cannot act
        short, longer = (twin.outputs(*_samples(leading, tokens, input_dtype)) for tokens in (2, 3))
        names = list(short if output_names is None else output_names)
        if len(names) != len(short):
            raise ValueError(f"output_names has {len(names)} names, but the model's outputs are {list(short)}")

        axes = {name: {0: "batch", len(shape): "sequence"} for name, shape in leading.items()}
        for name, a, b in zip(names, short.values(), longer.values(), strict=True):
            axes[name] = {0: "batch"} | {axis: "sequence" for axis in range(a.ndim) if a.size(axis) != b.size(axis)}
        token = exported_zero_point.set(_ZERO_POINTS[quantized_dtype])
        try:
            graph: Any = {"input_names": list(inputs), "output_names": names, "dynamic_axes": axes}
            torch.onnx.export(twin, samples, os.fspath(path), opset_version=opset, dynamo=False, **graph)
        finally:
            exported_zero_point.reset(token)
    _keep_inputs(path, {name: ["batch", *shape[1:], "sequence"] for name, shape in leading.items()}, input_dtype)


def _keep_inputs(path: str | os.PathLike[str], shapes: Mapping[str, list[Any]], dtype: torch.dtype) -> None:
    """torch drops an input that the model ignores, and a runtime would then refuse the tokenizer's output."""
    onnx = importlib.import_module("onnx")
    written = onnx.load(path, load_external_data=False)
    if len(written.graph.input) < len(shapes):
        element = onnx.TensorProto.INT32 if dtype == torch.int32 else onnx.TensorProto.INT64
        del written.graph.input[:]
        written.graph.input.extend(onnx.helper.make_tensor_value_info(name, element, shapes[name]) for name in shapes)
        onnx.save(written, path)
