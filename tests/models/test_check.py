"""`fusedlm check` on each kind of model, and on one that is too large."""

import json
from unittest import mock

import pytest
import torch
import transformers
from tiny import tiny
from zoo import build

from fusedlm.__main__ import main
from fusedlm._check import checkpoint, depth
from fusedlm._hf.layers import encoder
from fusedlm._ops.activation import SILU

CPU = torch.device("cpu")


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """Saves a model, checks it, and returns all that was printed."""
    monkeypatch.setattr("fusedlm._check._TIMED_STEPS", 1)

    def run(model, *options, status=0):
        if model is not None:
            model.save_pretrained(tmp_path)
        capsys.readouterr()
        assert main(["check", str(tmp_path), "--device", "cpu", "--batch", "2", "--length", "24", *options]) == status
        printed = capsys.readouterr()
        assert status != 2 or (printed.err.count("\n") == 1 and not printed.out), printed
        return printed.out + printed.err

    return run


@pytest.mark.parametrize(
    ("model_type", "auto", "words"),
    [
        ("bert", "AutoModel", "encoder_layer 8"),
        ("roberta", "AutoModelForMaskedLM", "fused_linear_cross_entropy 4"),
        ("gpt2", "AutoModelForSequenceClassification", "GPT2ForSequenceClassification"),
        ("bart", "AutoModelForSeq2SeqLM", "fused_linear_cross_entropy 3"),
        ("vit", "AutoModelForImageClassification", "2 x 1 image"),
        ("llava", "AutoModelForImageTextToText", "with an image in each row"),
        ("qwen3_vl", "AutoModelForImageTextToText", "with an image in each row"),
    ],
)
def test_each_kind_of_model(model_type, auto, words, check):
    printed = check(tiny(model_type, getattr(transformers, auto)))
    assert words in printed and "\nOK" in printed and "is cut" not in printed


def test_a_wrong_inference_kernel_fails_an_encoder(check, monkeypatch):
    launch = encoder._C.encoder_layer
    monkeypatch.setattr(encoder._C, "encoder_layer", lambda **named: launch(**named | {"function": SILU}))
    assert "\nFAILED" in check(tiny("bert", transformers.AutoModel), status=1)


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_an_adapter_is_put_on_its_base_model(task, check, tmp_path_factory, monkeypatch):
    peft, base = pytest.importorskip("peft"), tmp_path_factory.mktemp("base")
    build("llama").save_pretrained(base)
    auto = transformers.AutoModelForSequenceClassification if task == "SEQ_CLS" else transformers.AutoModelForCausalLM
    lora = peft.LoraConfig(task_type=task, init_lora_weights=False)
    saved = peft.get_peft_model(auto.from_pretrained(base, num_labels=5), lora)
    monkeypatch.setattr("fusedlm.report", report := mock.Mock())
    assert "first 1 of its 2 layers" in check(saved, "--layers", "1")
    trained = {name: weight for name, weight in report.call_args.args[0].named_parameters() if weight.requires_grad}
    assert len(trained) == 4 + (task == "SEQ_CLS")
    assert all(torch.equal(weight, saved.get_parameter(name)) for name, weight in trained.items())


def test_a_soft_prompt(check, tmp_path_factory):
    peft, base = pytest.importorskip("peft"), tmp_path_factory.mktemp("base")
    build("llama").save_pretrained(base)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    assert "\nOK" in check(peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), prompt))


def test_an_adapter_without_its_base_model(check, tmp_path):
    for base, words in ((None, "does not name its base model"), (str(tmp_path / "gone"), "no such folder")):
        (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
        assert words in check(None, status=2)


def test_positions_that_roberta_does_not_have(check):
    model = tiny("roberta", transformers.AutoModel, pad_token_id=1)
    assert "from 2 to 126" in check(model, "--length", "128", status=2)


def test_layers_keeps_one_of_each_kind(check):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    printed = check(build("gemma3_text", num_hidden_layers=6, layer_types=kinds), "--layers", "1")
    assert "first 3 of its 6 layers, to keep a layer of each kind" in printed and "3 x Gemma3DecoderLayer" in printed


def test_the_free_memory_chooses_the_depth_before_any_weight_is_read(check, monkeypatch):
    model, load = build("llama", num_hidden_layers=8), checkpoint.Checkpoint.load
    needed = depth._needed_bytes(build("llama", num_hidden_layers=3), CPU, torch.float32, 2, 24)[CPU]
    monkeypatch.setattr(depth, "free_bytes", lambda device: 1.01 * needed / depth._USABLE)
    with mock.patch.object(checkpoint.Checkpoint, "load", autospec=True, side_effect=load) as loading:
        assert "first 3 of its 8 layers, to fit in the free memory" in check(model)
        monkeypatch.setattr(depth, "free_bytes", lambda device: needed / 10)
        assert "with one layer of each kind, the model needs about" in check(None, status=2)
    assert [call.args[1].num_hidden_layers for call in loading.call_args_list] == [3]


@pytest.mark.parametrize(("model_type", "least"), [("llama", 1), ("deepseek_v3", 4), ("jamba", 5), ("qwen3_next", 4)])
def test_the_least_depth_of_a_full_sized_model(model_type, least):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=8)
    with torch.device("meta"):
        assert depth.Depths(transformers.AutoModelForCausalLM.from_config, config).at_least(1) == least


def test_free_memory_is_a_real_figure(device):
    assert 2**20 < depth.free_bytes(device) < 2**50
