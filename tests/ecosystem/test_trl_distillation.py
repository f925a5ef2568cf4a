"""TRL's DistillationTrainer gives a patched student the losses, metrics and updates that it gives the stock one."""

import pytest
import torch
import transformers
from parity import assert_same, launches
from trainers import SETTINGS, update
from zoo import save_on_bytes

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
