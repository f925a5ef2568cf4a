"""The command line, the example and real checkpoints."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from parity import launches, of_leaves
from zoo import DISTILGPT2, SMOLLM, build, checkpoint, save_on_bytes

import fusedlm
from fusedlm import _C
from fusedlm.__main__ import main
from fusedlm._blocks.cores.mlp import Mlp
from fusedlm._hf import versions
from fusedlm._ops.activation import GELU_TANH

FINETUNE = Path(__file__).parents[2] / "examples" / "finetune.py"


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(fact in printed for fact in (fusedlm.__version__, transformers.__version__, _C.cpu_isa()))


@pytest.mark.caching
def test_check_with_the_built_in_model(device, capsys):
    with launches() as ran:
        assert main(["check", "--device", device.type, "--length", "32"]) == 0
    printed = capsys.readouterr().out
    assert "4 x LlamaAttention" in printed and "stock in" not in printed and "\nOK" in printed
    assert ran["attention_backward"] and ran["head_backward"]


def test_check_fails_when_a_kernel_is_wrong(tmp_path, monkeypatch, capsys):
    build("llama").save_pretrained(tmp_path)
    arguments = ["check", str(tmp_path), "--device", "cpu"]
    assert main(arguments) == 0
    monkeypatch.setattr(Mlp, "named", lambda core, call: core._replace(function=GELU_TANH)._asdict())
    assert main(arguments) == 1
    assert "\nFAILED" in capsys.readouterr().out


def test_check_names_what_is_wrong_with_its_arguments(tmp_path, capsys):
    cases = {"cannot load": [str(tmp_path)], "abacus": ["--device", "abacus"], "no kernels": ["--device", "meta"]}
    for message, arguments in cases.items():
        assert main(["check", *arguments]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("release", "message"), [("6.0.0", "transformers>=4.45,<6"), ("4.44.2", "transformers>=4.45,<6")]
)
def test_check_names_a_transformers_that_it_cannot_use(release, message, monkeypatch, capsys):
    monkeypatch.setattr(versions, "_installed", lambda: versions.Version(release))
    assert main(["check"]) == 2
    assert message in capsys.readouterr().err


def test_check_tells_a_lack_of_memory_from_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr("fusedlm._check.Checkpoint.load", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert main(["check", "--device", "cpu"]) == 2
    assert "smaller --batch" in capsys.readouterr().err


@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOLLM, DISTILGPT2])
def test_greedy_text(name, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(name), padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The capital of France is", "Once upon a time, in a village at the foot of a mountain,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)

    def text(loader, **options):
        model = loader.from_pretrained(checkpoint(name), dtype=torch.float32, **options).to(device)
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        return tokenizer.batch_decode(tokens), fusedlm.report(model)

    expected, _ = text(transformers.AutoModelForCausalLM, attn_implementation="eager")
    actual, report = text(fusedlm.AutoFusedForCausalLM)
    assert actual == expected
    assert "attention" in report.fused and not report.declined
    assert set(of_leaves(report.fallbacks)) == ({"attention"} if device.type == "cuda" else set())


def assert_the_curves_match(device, *arguments):
    with launches() as ran:
        stock, fused = runpy.run_path(str(FINETUNE), run_name=__name__)["main"](["--device", device.type, *arguments])
    assert fused.losses == pytest.approx(stock.losses, rel=2e-2 if device.type == "cuda" else 1e-3)  # bf16 on a GPU
    assert all(ran[f"{kernel}_backward"] >= len(fused.losses) for kernel in ("norm", "activation", "attention", "head"))
    assert "stock" not in fused.report
    return fused.losses


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2"])
@pytest.mark.usefixtures("accelerate")
def test_finetuning_a_small_model_on_bytes(model_type, device, tmp_path):
    save_on_bytes(model_type, tmp_path)

    text = ["--model", str(tmp_path), "--text", str(FINETUNE), "--length", "64", "--accumulation", "2"]
    losses = assert_the_curves_match(device, *text, "--learning-rate", "3e-3")
    assert len(losses) == 20 and losses[-1] < 0.8 * losses[0]


@pytest.mark.hub
@pytest.mark.usefixtures("accelerate")
def test_finetuning_a_real_checkpoint(device):
    assert_the_curves_match(device, "--model", checkpoint(DISTILGPT2), "--steps", "2", "--batch", "1", "--length", "32")
