"""convert_to_int8: its results, its refusals and its checkpoints. Never rewrite checkpoints/int8_version_1."""

import copy
import json
import pickle
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fusedlm
from fusedlm import _C
from fusedlm._hf.layers import encoder
from fusedlm.quantization import (
    CalibrationError,
    _int8,
    add_qdq,
    convert_to_int8,
    export_onnx,
    from_pretrained,
    quantizers,
    remove_qdq,
)
from fusedlm.quantization._int8 import host_copy, int8_linears

from .encoders import CLASSIFIER, MASKED, VOCAB, batch, build, calibrate, logits, slow_except

VERSION_1 = Path(__file__).parent / "checkpoints/int8_version_1"
QUERY = "bert.encoder.layer.0.attention.self.query"


def launches(function):
    before = Counter(_C.call_counts())
    return function(), Counter(_C.call_counts()) - before


def converted_and_simulated(model):
    """The simulation keeps the sites of the Linears that were converted, and no other."""
    simulated, converted = copy.deepcopy(model), convert_to_int8(model)
    for name, site in quantizers(simulated).items():
        if name.rpartition(".")[0] not in int8_linears(converted):
            site.disable()
    return converted, simulated


def assert_simulates(actual, expected):
    """A last bit may tip a value to the next level, and so move one sequence by as much as rounding to int8 does."""
    errors = (actual - expected).abs().flatten(1).amax(1)
    assert errors.median() < 1e-5 and errors.max() < 0.1


# ---- Results ----


def test_it_equals_the_simulation(name):
    converted, simulated = converted_and_simulated(calibrate(build(name, num_labels=2)))
    inputs = batch((9, 5, 7, 2, 8), seed=5)
    actual, ran = launches(lambda: logits(converted, inputs))
    assert_simulates(actual, logits(simulated, inputs))
    assert (actual - logits(build(name, num_labels=2), inputs)).abs().max() > 1e-4
    assert (
        ran["encoder_layer"] == (0 if "deberta" in name else 2)
        and ran["int8_linear"]
        and not ran["fake_quantize_forward"]
    )
    assert not quantizers(converted) and not any(type(module) is torch.nn.Linear for module in converted.modules())
    assert not fusedlm.report(converted).fallbacks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@slow_except("bert")
def test_in_16_bits(name, dtype, device):
    converted, simulated = converted_and_simulated(calibrate(build(name, transformers.AutoModel)).to(device))
    inputs = batch((9, 5, 7, 2, 8), device=device)
    real = inputs["attention_mask"].bool()
    with torch.no_grad():
        exact = simulated(**inputs)[0][real]
        plain, actual = (model.to(dtype)(**inputs)[0][real] for model in (simulated, converted))
    assert actual.dtype == dtype and torch.dist(actual.float(), exact) <= 2 * torch.dist(plain.float(), exact)
    assert {linear.weight_step.dtype for linear in int8_linears(converted).values()} == {torch.float32}
    assert not fusedlm.report(converted).fallbacks


def test_float32_on_a_gpu_runs_a_linear_at_a_time(gpu):
    converted, simulated = converted_and_simulated(calibrate(build()).to(gpu))
    actual, ran = launches(lambda: logits(converted))
    assert_simulates(actual, logits(simulated))
    assert ran["int8_linear"] == 14 and "encoder_layer" in fusedlm.report(converted).fallbacks


@pytest.mark.parametrize("hidden_size, layers", [(16, 2), (18, 0)], ids=["inner", "all"])
def test_odd_widths_and_ranges_per_tensor(hidden_size, layers):
    model = calibrate(build(hidden_size=hidden_size, intermediate_size=21, num_labels=3), per_channel=False)
    converted, simulated = converted_and_simulated(model)
    actual, ran = launches(lambda: logits(converted))
    assert_simulates(actual, logits(simulated))
    assert ran["encoder_layer"] == layers


def test_a_linear_with_a_site_in_float_stays_in_float_within_the_same_call():
    model = calibrate(build())
    first, second = model.bert.encoder.layer
    in_float = [first.attention.self.key, first.output.dense, second.intermediate.dense]
    in_float[0]._weight_quantizer.disable()
    in_float[1]._input_quantizer.disable()
    in_float[2]._input_quantizer.disable_quant()
    second.attention.self.value._input_quantizer.amax = 1.0
    converted, simulated = converted_and_simulated(model)
    actual, ran = launches(lambda: logits(converted))
    assert_simulates(actual, logits(simulated))
    assert ran["encoder_layer"] == 2
    assert [module for module in converted.modules() if type(module) is torch.nn.Linear] == in_float


@pytest.mark.parametrize("part", ["bert", "bert.encoder.layer.0", "classifier"])
def test_converting_a_part_is_refused_while_the_rest_has_ranges(part):
    original = calibrate(build())
    for model in (original, copy.deepcopy(original)):
        expected = logits(model)
        with pytest.raises(NotImplementedError, match=r"is part of a Bert\w+ that also has"):
            convert_to_int8(model.get_submodule(part))
        assert not int8_linears(model) and torch.equal(logits(model), expected)


def test_a_part_converts_and_round_trips_once_the_rest_is_in_float(tmp_path):
    model = calibrate(build())
    remove_qdq(model.classifier)
    convert_to_int8(model.bert)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(CLASSIFIER, tmp_path)), logits(model))


def test_a_model_assembled_from_int8_and_ranges_is_not_converted_or_saved(tmp_path):
    model = calibrate(build())
    model.bert = convert_to_int8(copy.deepcopy(model.bert))
    with pytest.raises(NotImplementedError, match="is in int8 already"):
        convert_to_int8(model)
    with pytest.raises(NotImplementedError, match="cannot also hold the ranges of classifier"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
    remove_qdq(model).save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(CLASSIFIER, tmp_path)), logits(model))


def test_a_checkpoint_with_int8_and_ranges_is_refused():
    config = transformers.AutoConfig.from_pretrained(VERSION_1)
    config.fusedlm_quantization = {"version": 1}
    with pytest.raises(ValueError, match="both int8 weights and ranges"):
        from_pretrained(CLASSIFIER, VERSION_1, config=config)


def test_a_row_of_padding_alone_follows_sdpa_where_the_simulation_follows_eager():
    inputs, eager = batch((9, 0, 7)), build()
    eager.set_attn_implementation("eager")
    converted, simulated = converted_and_simulated(calibrate(build()))
    by_sdpa, by_eager = (logits(model, inputs)[1] for model in (build(), eager))
    assert (by_sdpa - by_eager).abs().max() > 0.1
    torch.testing.assert_close(logits(converted, inputs)[1], by_sdpa, atol=0.02, rtol=0)
    torch.testing.assert_close(logits(simulated, inputs)[1], by_eager, atol=0.02, rtol=0)


@slow_except("bert", "deberta")
@torch.no_grad()
def test_nan_comes_out_where_it_does_in_float(name):
    stock, simulated = build(name), calibrate(build(name))
    converted, embedded = convert_to_int8(copy.deepcopy(simulated)), stock.get_input_embeddings()(batch()["input_ids"])
    embedded[1, 3, 0] = torch.nan
    for model in (stock, simulated, converted, fusedlm.unpatch_model(copy.deepcopy(converted))):
        output = model(inputs_embeds=embedded, attention_mask=batch()["attention_mask"]).logits
        assert output.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]


def test_a_tied_head_stays_tied():
    converted, simulated = converted_and_simulated(calibrate(build(auto=MASKED)))
    assert converted.get_output_embeddings().weight is converted.get_input_embeddings().weight
    assert_simulates(logits(converted)[:, :5], logits(simulated)[:, :5])


@pytest.mark.parametrize("auto", [transformers.AutoModel, MASKED, CLASSIFIER], ids=["states", "words", "labels"])
@torch.no_grad()
def test_padding_is_skipped_only_where_it_cannot_show(auto):
    converted, simulated = converted_and_simulated(calibrate(build(auto=auto)))
    with mock.patch.object(encoder, "packing_of", wraps=encoder.packing_of) as packing:
        assert_simulates(converted(**batch())[0], simulated(**batch())[0])
    assert packing.call_count == 2 * (auto is CLASSIFIER)

    seen = []
    for model in (converted, simulated):
        with model.base_model.encoder.layer[1].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            model(**batch())
    assert_simulates(*seen)
    assert_simulates(
        *(model(**batch(), output_hidden_states=True).hidden_states[2] for model in (converted, simulated))
    )


def test_it_still_runs_with_hooks_unpatched_copied_and_pickled():
    model = convert_to_int8(calibrate(build()))
    expected, seen = logits(model), []
    assert convert_to_int8(model) is model
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), expected)
    model.get_submodule(QUERY).register_forward_hook(lambda *_: seen.append(1))
    assert_simulates(logits(model), expected)
    assert seen == [1]
    assert_simulates(logits(fusedlm.unpatch_model(model)), expected)


@pytest.mark.slow
def test_it_compiles_as_one_graph_and_still_refuses_gradients():
    model = convert_to_int8(calibrate(build()))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    output = compiled(**batch()).logits
    assert_simulates(output, logits(model))
    with pytest.raises(RuntimeError, match="converted to int8 cannot be trained"):
        output.sum().backward()
    model.classifier.input_step.mul_(40)
    assert_simulates(compiled(**batch()).logits, logits(model))


def test_adapters_stay_in_float_beside_it():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build(), peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    converted, simulated = converted_and_simulated(calibrate(model.eval()))
    assert_simulates(logits(converted), logits(simulated))


# ---- Refusals ----


def test_training_and_the_steps_before_conversion_are_refused(tmp_path):
    model, labels = convert_to_int8(calibrate(build().train())), torch.tensor([0, 1, 0])
    output = model(**batch(), labels=labels)
    assert_simulates(output.logits, logits(model))
    with pytest.raises(RuntimeError, match="converted to int8 cannot be trained"):
        output.loss.backward()
    with pytest.raises(RuntimeError, match="converted to int8 cannot be trained"):
        model.train()(**batch(), labels=labels)
    for step in (add_qdq, calibrate, lambda model: export_onnx(model, tmp_path / "model.onnx")):
        with pytest.raises(NotImplementedError, match="was converted to int8"):
            step(model)


def test_a_model_that_is_not_calibrated_is_refused_and_left_as_it_was():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        convert_to_int8("bert")
    with pytest.raises(CalibrationError, match="it has no quantisers"):
        convert_to_int8(build())
    with pytest.raises(CalibrationError, match="no calibrated range"):
        convert_to_int8(add_qdq(build()))
    model = calibrate(build())
    for name, site in quantizers(model).items():
        if name.endswith("_input_quantizer"):
            site.disable()
    expected = logits(model)
    with pytest.raises(CalibrationError, match=r"no Linear .* has both"):
        convert_to_int8(model)
    assert torch.equal(logits(model), expected)


def test_a_weight_with_nan_is_refused_before_anything_changes():
    model = calibrate(build())
    model.classifier.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="the weight of classifier has NaN"):
        convert_to_int8(model)
    assert quantizers(model) and not int8_linears(model)


@slow_except("bert", "distilbert")
def test_an_int8_head_is_not_resized(name):
    if name == "deberta-v3":
        pytest.skip("this head always reads the embeddings")
    model = convert_to_int8(calibrate(build(name, MASKED, tie_word_embeddings=False)))
    expected, embeddings = logits(model), model.get_input_embeddings()
    for request in ({"new_num_tokens": VOCAB + 3}, {"new_num_tokens": VOCAB - 3}, {"pad_to_multiple_of": 16}):
        with pytest.raises(NotImplementedError, match="its vocabulary cannot be resized"):
            model.resize_token_embeddings(**request)
    assert model.resize_token_embeddings(VOCAB) is model.resize_token_embeddings() is embeddings
    assert len(embeddings.weight) == model.config.vocab_size == VOCAB and torch.equal(logits(model), expected)


def test_a_tied_head_is_still_resized():
    model = convert_to_int8(calibrate(build(auto=MASKED)))
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    assert logits(model).size(-1) == VOCAB + 3


def test_floats_and_parameters_cannot_replace_its_tensors():
    model = convert_to_int8(calibrate(build()))
    expected, floats = logits(model), torch.ones(2, 16)
    for name in ("weight", "weight_step", "input_step"):
        for value in (torch.nn.Parameter(floats), floats.double(), None):
            with pytest.raises(TypeError, match=f"converted to int8, so its {name} must be"):
                setattr(model.classifier, name, value)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert torch.equal(logits(model), expected)


# ---- Checkpoints ----


def test_version_1_opens(device):
    record = json.loads((VERSION_1 / "expected.json").read_text())
    model, report = from_pretrained(CLASSIFIER, VERSION_1, output_loading_info=True)
    assert not any(report.values()) and list(int8_linears(model)) == record["in_int8"]
    # These inputs keep every value well away from a tie, where another machine's last bit could change its level.
    inputs = {key: torch.tensor(x, device=device) for key, x in record["inputs"].items()}
    torch.testing.assert_close(logits(model.to(device), inputs).cpu(), torch.tensor(record["logits"]))


def test_a_simulated_checkpoint_of_version_1_converts():
    converted, simulated = converted_and_simulated(from_pretrained(CLASSIFIER, VERSION_1.with_name("version_1")))
    assert_simulates(logits(converted), logits(simulated))


@pytest.mark.parametrize("auto", [CLASSIFIER, MASKED], ids=["labels", "words"])
@slow_except("bert", "albert")
def test_a_round_trip(name, auto, tmp_path):
    if name == "deberta-v3" and auto is MASKED and not fusedlm.is_transformers_version_in_range("5.27"):
        pytest.skip("older transformers cannot load this head even in float")
    model = pickle.loads(pickle.dumps(convert_to_int8(calibrate(build(name, auto)))))
    model.save_pretrained(tmp_path, max_shard_size=4000)
    loaded, report = from_pretrained(auto, tmp_path, output_loading_info=True)
    assert not any(report.values()) and fusedlm.report(loaded).fused == fusedlm.report(model).fused
    assert torch.equal(logits(loaded), logits(model))
    assert not any("fusedlm" in key for each in (model, loaded) for key in each.config.to_dict())


def test_loading_in_another_dtype_under_another_head_and_under_add_qdq(process_wide, device):
    model = from_pretrained(CLASSIFIER, VERSION_1)
    half = from_pretrained(CLASSIFIER, VERSION_1, dtype=torch.bfloat16, device_map=device)
    assert torch.equal(logits(half), logits(copy.deepcopy(model).to(device, torch.bfloat16)))
    add_qdq()
    with torch.no_grad():
        assert torch.equal(transformers.AutoModel.from_pretrained(VERSION_1)(**batch())[0], model.bert(**batch())[0])


def test_a_state_dict_carries_the_steps():
    model, twin = (convert_to_int8(calibrate(build(), [batch(seed=seed)])) for seed in (0, 1))
    assert not torch.equal(logits(twin), logits(model))
    twin.load_state_dict(model.state_dict())
    assert torch.equal(logits(twin), logits(model))


WRITES = {
    "assigned": lambda linear: setattr(linear, "input_step", linear.input_step * 40),
    "in_place": lambda linear: linear.input_step.mul_(40),
    "through_data": lambda linear: linear.input_step.data.mul_(40),
    "data_assigned": lambda linear: setattr(linear.input_step, "data", linear.input_step * 40),
}


@pytest.fixture
def steps_are_copied(monkeypatch):
    """On the CPU too."""
    monkeypatch.setattr(_int8, "_on_host", host_copy)


@pytest.mark.usefixtures("steps_are_copied")
@pytest.mark.parametrize(("part", "inference"), [(QUERY, False), ("classifier", False), (QUERY, True)])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_step_takes_effect(device, part, inference, write):
    model = convert_to_int8(calibrate(build())).to(device, torch.float16)
    linear = model.get_submodule(part)
    with torch.inference_mode(inference):
        linear.input_step = linear.input_step.clone()
        before = logits(model)
        WRITES[write](linear)
        after = logits(model)
    assert torch.equal(after, logits(copy.deepcopy(model))) and not torch.equal(after, before)


@pytest.mark.usefixtures("steps_are_copied")
def test_only_a_step_that_was_written_is_read_again(device):
    model = convert_to_int8(calibrate(build())).to(device, torch.float16)
    steps = {id(linear.input_step): name for name, linear in int8_linears(model).items()}
    logits(model)
    model.get_submodule(QUERY).input_step.data.mul_(2)
    read, item = [], torch.Tensor.item
    with mock.patch.object(torch.Tensor, "item", lambda x: read.append(steps.get(id(x))) or item(x)):
        logits(model), logits(model)
    assert list(filter(None, read)) == [QUERY]


def test_steps_that_share_memory_or_do_not_own_it_follow_a_write(device):
    owned, lender = torch.tensor([[1.0, 2.0]], device=device)[0], torch.tensor([1.0, 2.0], device=device)
    for whole, written in ((owned, owned.data), (torch.from_dlpack(lender), lender)):
        steps = [*whole, whole.data[0]]
        assert list(map(host_copy, steps)) == [1, 2, 1]
        written.mul_(3)
        assert list(map(host_copy, steps)) == [3, 6, 3]


@pytest.mark.parametrize("layout", [{}, {"max_shard_size": 4000}], ids=["whole", "shards"])
def test_the_config_may_be_saved_or_passed_alone(tmp_path, layout):
    model = convert_to_int8(calibrate(build()))
    model.save_pretrained(tmp_path, **layout)
    assert torch.equal(logits(from_pretrained(CLASSIFIER, tmp_path, config=build().config)), logits(model))
    model.config.id2label = {0: "no", 1: "yes"}
    model.config.save_pretrained(tmp_path)
    loaded, report = from_pretrained(CLASSIFIER, tmp_path, output_loading_info=True)
    assert not any(report.values()) and loaded.config.id2label[1] == "yes"
    assert list(int8_linears(loaded)) == list(int8_linears(model)) and torch.equal(logits(loaded), logits(model))


def test_its_config_does_not_make_float_weights_int8(tmp_path):
    model = calibrate(build())
    model.save_pretrained(tmp_path)
    model.config.fusedlm_int8 = transformers.AutoConfig.from_pretrained(VERSION_1).fusedlm_int8
    model.config.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(CLASSIFIER, tmp_path)), logits(model))


def test_version_1_is_still_what_is_written(tmp_path):
    from_pretrained(CLASSIFIER, VERSION_1).save_pretrained(tmp_path)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, VERSION_1))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, VERSION_1))
    assert ours["fusedlm_int8"] == theirs["fusedlm_int8"]


@pytest.mark.parametrize("ignore", [False, True])
def test_a_float_loader_cannot_take_levels_for_weights(ignore):
    with pytest.raises(RuntimeError, match=r"is in int8, .* fusedlm\.quantization\.from_pretrained"):
        CLASSIFIER.from_pretrained(VERSION_1, ignore_mismatched_sizes=ignore)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda tensors, mark: mark.update(version=2), "version 2, but this release of fusedlm reads up to version 1"),
        (lambda tensors, mark: mark.pop("linears"), "must list the converted linears"),
        (lambda tensors, mark: tensors.pop("classifier.input_step"), "lacks classifier.input_step"),
        (lambda tensors, mark: tensors["classifier.weight_step"].zero_(), "must be finite and positive"),
        (lambda tensors, mark: tensors["bert.encoder.layer.0.output.dense.weight"].fill_(1), "zero past its 21 inputs"),
    ],
)
def test_a_damaged_checkpoint_is_refused(edit, message, tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    tensors = {key: x.clone() for key, x in load_file(VERSION_1 / "model.safetensors").items()}
    config = json.loads((VERSION_1 / "config.json").read_text())
    edit(tensors, config["fusedlm_int8"])
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        from_pretrained(CLASSIFIER, tmp_path)


@pytest.mark.caching
def test_a_graph_checks_the_step_that_it_was_captured_with(gpu, monkeypatch):
    """The assertion itself would end this process's use of the GPU, so its condition is read instead."""
    step, conditions, graph = torch.tensor(0.5, device=gpu), [], torch.cuda.CUDAGraph()
    monkeypatch.setattr(_int8, "assert_async", lambda condition, message: conditions.append(condition))
    host_copy(step)
    with torch.cuda.graph(graph):
        assert host_copy(step) == 0.5
    for value in (0.5, 0.25):
        step.fill_(value)
        graph.replay()
        assert conditions[0].item() == (value == 0.5)
