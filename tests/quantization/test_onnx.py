"""Exported graphs, run by onnxruntime at other batch sizes and lengths than they were traced at."""

import pytest
import torch
import transformers

import fusedlm
from fusedlm.quantization import CalibrationError, add_qdq, export_onnx

from .encoders import MASKED, batch, build, calibrate, logits, slow_except

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def session_of(path, optimise=False):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])


def run(session, inputs, dtype=torch.int32):
    return [torch.from_numpy(x) for x in session.run(None, {key: x.to(dtype).numpy() for key, x in inputs.items()})]


def axes(values):
    return {x.name: [axis.dim_param or axis.dim_value for axis in x.type.tensor_type.shape.dim][:2] for x in values}


def float_operands(graph):
    """The operands of matrix products that have not been through QuantizeLinear and DequantizeLinear."""
    makers = {output: node for node in graph.node for output in node.output}

    def path_to(name):
        node = makers.get(name)
        if node and node.op_type in ("Transpose", "DequantizeLinear"):
            return [node.op_type] * (node.op_type != "Transpose") + path_to(node.input[0])
        return [node and node.op_type]

    operands = [name for node in graph.node if node.op_type in ("MatMul", "Gemm") for name in node.input[:2]]
    assert len(operands) >= 16
    return [name for name in operands if path_to(name) != ["DequantizeLinear", "QuantizeLinear"]]


@slow_except("bert", "deberta-v3")
def test_every_type_exports_with_dynamic_shapes(name, path):
    model = calibrate(build(name, MASKED))
    export_onnx(model, path)
    graph = onnx.load(path)
    onnx.checker.check_model(graph)
    assert axes(graph.graph.output) == {"logits": ["batch", "sequence"]}

    assert float_operands(graph.graph) == []

    exact, optimised = session_of(path), session_of(path, optimise=True)
    for lengths in (1,), (4, 4), (20, 3, 11, 7, 16):
        inputs = batch(lengths, seed=5)
        real, expected = inputs["attention_mask"].bool(), logits(model, inputs)
        # A last bit may tip a value to the next level, and so change that one sequence.
        errors = ((run(exact, inputs)[0] - expected) * real[..., None]).abs().amax((1, 2))
        assert errors.median() < 1e-5 and errors.max() < 0.2
        assert (run(optimised, inputs)[0] - expected)[real].norm() < 0.1 * expected[real].norm()


@pytest.mark.parametrize("per_channel", [True, False])
def test_a_default_session_does_not_saturate(path, per_channel):
    """Weights of one magnitude take the largest levels, whose signed products overflow on x86 without VNNI."""
    model = build(hidden_size=64, num_hidden_layers=1)
    for linear in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        linear.weight.data = linear.weight.sign() / 8
    inputs = batch((9,) * 8)
    exact, simulated = logits(model, inputs), logits(calibrate(model, [inputs], per_channel=per_channel), inputs)
    export_onnx(model, path)
    assert torch.dist(run(session_of(path, optimise=True), inputs)[0], simulated) < torch.dist(simulated, exact)


def test_signed_levels_are_symmetric_and_mean_the_same(path):
    model, outputs = calibrate(build(num_hidden_layers=1)), []
    for dtype, zero in ((torch.uint8, 128), (torch.int8, 0)):
        export_onnx(model, path, quantized_dtype=dtype)
        graph = onnx.load(path).graph
        constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
        for node in (node for node in graph.node if node.op_type == "QuantizeLinear"):
            points = torch.tensor(onnx.numpy_helper.to_array(constants[node.input[2]]))
            assert points.dtype == dtype and (points == zero).all()
        outputs += run(session_of(path), batch())
    assert torch.equal(*outputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("per_channel", [True, False])
def test_the_kernel_equals_onnxruntime_bit_for_bit(path, per_channel):
    model = calibrate(build(hidden_size=128), per_channel=per_channel)
    site = model.bert.pooler.dense._weight_quantizer
    x = ((torch.arange(-140, 140) + 0.5) * (site.amax[..., None] / 127)).expand(128, -1)
    x = torch.cat([x, x.nextafter(2 * x), x.nextafter(x / 2)], 1)
    torch.onnx.export(site, (x,), path, input_names=["x"], dynamo=False)
    (expected,) = run(session_of(path), {"x": x}, torch.float32)
    assert torch.equal(site(x).view(torch.int32), expected.view(torch.int32))


def test_inputs_outputs_and_sites_in_float(path):
    model = calibrate(build("bert", transformers.AutoModel, num_hidden_layers=1), per_channel=False)
    model.pooler.dense._weight_quantizer.disable()
    inputs = batch() | {"token_type_ids": torch.randint(2, (3, 9))}
    export_onnx(model, path, inputs, output_names=["tokens", "pooled"], input_dtype=torch.int64, opset=13)
    graph = onnx.load(path).graph
    assert axes(graph.input) == {name: ["batch", "sequence"] for name in inputs}
    assert [axes(graph.output)[name].count("sequence") for name in ("tokens", "pooled")] == [1, 0]
    assert float_operands(graph) == ["model.pooler.dense.weight"]
    torch.testing.assert_close(run(session_of(path), inputs, torch.int64), list(model(**inputs).values()))


@pytest.mark.slow
def test_an_input_that_the_model_ignores_is_still_accepted(path):
    model, inputs = calibrate(build("distilbert")), batch() | {"token_type_ids": torch.zeros(3, 9)}
    export_onnx(model, path, inputs)
    torch.testing.assert_close(run(session_of(path), inputs)[0], logits(model))


@pytest.mark.slow
def test_multiple_choice(path):
    inputs = {key: x.view(2, 3, -1) for key, x in batch((5, 6, 7, 4, 5, 6)).items()}
    model = calibrate(build("bert", transformers.AutoModelForMultipleChoice), [inputs])
    export_onnx(model, path, inputs)
    inputs = {key: x[:1, :, :6] for key, x in inputs.items()}
    torch.testing.assert_close(run(session_of(path), inputs)[0], logits(model, inputs))


def test_a_fused_half_model_in_training_exports_and_stays_as_it_was(path, device):
    model = fusedlm.patch_model(calibrate(build())).to(device, torch.bfloat16).train()
    export_onnx(model, path)
    assert model.training and model.dtype == torch.bfloat16 and fusedlm.report(model).fused
    expected = logits(fusedlm.unpatch_model(model).to("cpu", torch.float32).eval())
    torch.testing.assert_close(run(session_of(path), batch())[0], expected)


def test_a_model_that_trainer_left_in_mixed_precision_exports_in_float32(path):
    accelerate = pytest.importorskip("accelerate")
    model = calibrate(build(num_hidden_layers=1))
    expected = logits(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    export_onnx(model, path)
    torch.testing.assert_close(run(session_of(path), batch())[0], expected)
    assert not torch.equal(logits(model), expected)


def test_refusals_write_nothing(path):
    model, spoilt = calibrate(build()), calibrate(build())
    spoilt.bert.embeddings.LayerNorm.bias.data[3] = torch.nan
    for error, message, subject, options in [
        (CalibrationError, "has no quantisers", build(), {}),
        (CalibrationError, "no calibrated range for .* and 40 more", add_qdq(build()), {}),
        (ValueError, "inputs must have input_ids", model, {"inputs": batch() | {"labels": torch.ones(3)}}),
        (ValueError, r"outputs are \['logits'\]", model, {"output_names": ["a", "b"]}),
        (ValueError, "NaN in bert.embeddings.LayerNorm.bias", spoilt, {}),
        (ValueError, "quantized_dtype is torch.int32", model, {"quantized_dtype": torch.int32}),
        (ValueError, "opset is 12", model, {"opset": 12}),
        (ValueError, "input_dtype is torch.int8", model, {"input_dtype": torch.int8}),
    ]:
        with pytest.raises(error, match=message):
            export_onnx(subject, path, **options)
    assert not path.exists()
