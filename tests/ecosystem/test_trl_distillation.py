"""TRL's DistillationTrainer gives a patched student the losses, metrics and updates that it gives the stock one."""

import importlib

import pytest
import torch
import transformers
from parity import assert_same, launches
from trainers import SETTINGS, update
from zoo import build, save_on_bytes

import fusedlm

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("monkey_patches")]

HEAD = "fused_linear_cross_entropy"
PROMPTS = [{"prompt": text} for text in ("One.", "Two, and then some more.", "Three is longer.", "Four.")]


@pytest.fixture
def trl(accelerate):
    return pytest.importorskip("trl")


@pytest.fixture
def train(trl, tmp_path, device):
    """Returns the changes to the student, the metrics, the kernels that ran, and the student."""
    from datasets import Dataset

    folder = str(tmp_path / "model")
    save_on_bytes("llama", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<pad>", eos_token="<end>")

    def train(switches=None, parts=None, **settings):
        torch.manual_seed(0)
        student = transformers.AutoModelForCausalLM.from_pretrained(folder)
        sizes = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
        config = transformers.Gemma2Config(
            vocab_size=student.config.vocab_size, final_logit_softcapping=2.0, initializer_range=0.3, **sizes
        )
        teacher = transformers.AutoModelForCausalLM.from_config(config)
        if switches is not None:
            fusedlm.patch_model(student, **switches)
        greedy = {"do_sample": False}
        defaults = {"use_cpu": device.type == "cpu", "bf16": False, "logging_steps": 1, "generation_kwargs": greedy}
        defaults |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_completion_length": 5}
        arguments = trl.DistillationConfig(tmp_path / "out", **SETTINGS | defaults | settings)
        data = {"train_dataset": Dataset.from_list(PROMPTS), "processing_class": tokenizer}
        trainer = trl.DistillationTrainer(student, teacher, args=arguments, **data, **parts or {})

        compute_loss = trainer._compute_loss

        def with_ignored_tokens(model, inputs, count):
            inputs["completion_mask"][0, 3:] = 0
            return compute_loss(model, inputs, count)

        trainer._compute_loss = with_ignored_tokens
        with launches() as ran:
            changes = update(trainer)
        metrics = {name: trainer.state.log_history[0][name] for name in ("loss", "entropy")}
        return changes, metrics, ran, student

    return train


@pytest.mark.parametrize(("beta", "lora"), [(0.0, False), (0.3, False), (1.0, True)])
def test_the_same_updates(train, beta, lora):
    config = pytest.importorskip("peft").LoraConfig(r=4, target_modules="all-linear") if lora else None
    settings = {"parts": {"peft_config": config}, "beta": beta, "temperature": 0.8}
    actual, metrics, ran, student = train({}, **settings)
    expected, stock_metrics, stock_ran, _ = train(**settings)
    assert_same(actual, expected, 1e-3)
    assert metrics == pytest.approx(stock_metrics, rel=1e-3)
    assert ran["divergence_forward"] == ran["divergence_backward"] == 2
    assert not stock_ran["divergence_forward"]
    assert HEAD not in fusedlm.report(student).fallbacks


def test_the_switch_turns_it_off(train):
    assert not train({HEAD: False})[2]["divergence_forward"]


def test_an_unknown_release_keeps_its_loss_and_the_report_says_so(train, trl, monkeypatch):
    monkeypatch.setattr(trl, "__version__", "9.0.0")
    _, metrics, ran, student = train({})
    assert metrics["loss"] > 0
    assert not ran["divergence_forward"]
    assert any("TRL's own code runs" in reason for reason in fusedlm.report(student).fallbacks[HEAD])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("live", [0, 5])
def test_every_argument_of_the_loss(trl, device, autocast, live):
    """Float32 heads on bfloat16 hidden states, padded beyond the vocabulary."""
    unwrapped_student = fusedlm.patch_model(build("llama"))  # noqa: F841 (the loss finds it among its caller's locals)
    ours = importlib.import_module("trl.trainer.distillation_trainer")._chunked_divergence_loss
    hidden, teacher_hidden = (torch.randn(2, 4, width, device=device).bfloat16() for width in (16, 24))
    weight, teacher_weight = (torch.randn(40, width, device=device) / 4 for width in (16, 24))
    bias, teacher_bias = torch.randn(2, 40, device=device).bfloat16().float()
    mask = (torch.arange(8, device=device) < live).long().view(2, 4)
    leaves = [tensor.requires_grad_() for tensor in (hidden, weight, bias)]
    arguments = hidden, teacher_hidden, weight, teacher_weight, mask, 0.3, None, bias, teacher_bias, 0.5, 2.0, 3.0, 4.0

    results = []
    for function in (ours, ours.__wrapped__):
        with launches() as ran, torch.autocast(device.type, torch.bfloat16, autocast):
            loss, entropy, count = function(*arguments, temperature=0.7, vocab_size=33)
        assert ran["divergence_forward"] == (function is ours)
        results.append((loss, entropy, count, *torch.autograd.grad(loss, leaves)))
    torch.testing.assert_close(results[0][:3], results[1][:3])
    for gradient, expected in zip(results[0][3:], results[1][3:], strict=True):
        assert torch.dist(gradient, expected) <= 0.01 * expected.norm()
