"""TRL's trainers that compare two models' logits give a patched student the stock losses, metrics and updates."""

import importlib
import os

import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, launches
from trainers import SETTINGS, update
from zoo import build, save_on_bytes

import fusedlm

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("trl")]

HEAD = "fused_linear_cross_entropy"
TURNS = [("One.", "A."), ("Two, and then some more, and more.", "Another, and a longer one."), ("Three?", "No.")]
TURNS += [("Four is longer than three.", "So it is, by far.")]
TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
OF_TRAINER = {
    "GKD": {"max_new_tokens": 5},
    "GOLD": {"max_completion_length": 5},
    "IWOPD": {"max_completion_length": 5, "distillation_objective": "jsd", "loss_top_k": 0},
}


@pytest.fixture
def trl(accelerate, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    return pytest.importorskip("trl")


def make(folder, device, name, switches=None, lora=False, **settings):
    """A trainer with a tied student, and an unpatched teacher of another width that has a softcap."""
    from datasets import Dataset

    transformers.set_seed(0)
    save_on_bytes("llama", folder := str(folder / f"model{os.getpid()}"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<pad>", eos_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    student = build("llama", vocab_size=260, tie_word_embeddings=True)
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 260}
    config = transformers.Gemma2Config(final_logit_softcapping=2.0, initializer_range=0.3, **sizes)
    teacher = transformers.AutoModelForCausalLM.from_config(config)
    student.config.name_or_path = teacher.config.name_or_path = folder
    if switches is not None:
        fusedlm.patch_model(student, **switches)

    rows = [[{"role": "user", "content": ask}, {"role": "assistant", "content": answer}] for ask, answer in TURNS]
    data = Dataset.from_list([{"messages": row, "privileged_context": "A hint."} for row in rows])
    defaults = {"use_cpu": device.type == "cpu", "bf16": False, "logging_steps": 1, "lmbda": 0.0}
    defaults |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2} | OF_TRAINER[name]
    if settings.get("use_uld_loss"):
        defaults |= {"teacher_tokenizer_name_or_path": folder, "use_extended_uld": False}
    home = importlib.import_module(f"trl.experimental.{'iw_opd' if name == 'IWOPD' else name.lower()}")
    arguments = getattr(home, f"{name}Config")(folder, **SETTINGS | defaults | settings)
    parts = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer}
    if lora:
        parts["peft_config"] = pytest.importorskip("peft").LoraConfig(r=4, target_modules="all-linear")
    return getattr(home, f"{name}Trainer")(student, teacher, args=arguments, **parts)


@pytest.fixture
def compare(tmp_path, device):
    return lambda *args, **kwargs: _compare(tmp_path, device, *args, **kwargs)


def _compare(folder, device, name, change=lambda trainer: None, switches=(), **settings):
    """Asserts stock's updates and logged losses. Returns the kernels that ran, and the student's report."""
    results = []
    for each in (None, dict(switches)):
        change(trainer := make(folder, device, name, each, **settings))
        with launches() as ran:
            changes = update(trainer)
        logged = {key: value for key, value in trainer.state.log_history[0].items() if "loss" in key}
        results.append((changes, logged))
        assert each is not None or not ran["divergence_forward"]
    assert results[0][0]["loss"] != 0
    assert_same(results[1][0], results[0][0], 1e-3)
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-3)
    return ran, fusedlm.report(trainer.model)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GKD", {}),
        ("GKD", {"lmbda": 1.0, "beta": 0.0}),
        ("GKD", {"lora": True, "beta": 1.0}),
        ("GOLD", {}),
        ("GOLD", {"lmbda": 1.0, "beta": 0.2}),
        ("GOLD", {"use_privileged_context": True}),
        ("IWOPD", {"temperature": 0.7}),
    ],
    ids=str,
)
def test_the_same_updates(compare, name, settings):
    ran, report = compare(name, **settings)
    assert ran["divergence_forward"] == ran["divergence_backward"] == report.fused_calls[HEAD] == 2
    assert HEAD not in report.fallbacks
    assert report.skipped[HEAD] > 0
    assert report.skipped["skip_padding"] > 0


def test_under_autocast_with_a_patched_teacher(tmp_path, device, accelerate):
    results = []
    for switches, bf16 in ({}, True), (None, True), (None, False):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        trainer = make(tmp_path, device, "GKD", switches, bf16=bf16)
        if switches is not None:
            teacher = fusedlm.patch_model(trainer.teacher_model)
        with launches() as ran:
            results.append(update(trainer))
        assert ran["divergence_backward"] == (0 if switches is None else 2)
    assert_as_accurate(*results, torch.bfloat16)
    assert fusedlm.report(teacher).skipped["skip_padding"] > 0


@pytest.mark.parametrize("reads_logits", [False, True])
def test_evaluation(tmp_path, device, reads_logits):
    results = []
    for switches in (None, {}):
        trainer = make(tmp_path, device, "GKD", switches)
        if reads_logits:
            trainer.compute_metrics = lambda outputs: {"largest": outputs.predictions[:, -1].max()}
        with launches() as ran:
            metrics = trainer.evaluate()
        results.append((metrics["eval_loss"], metrics.get("eval_largest", 0)))
    assert results[1] == pytest.approx(results[0], rel=1e-4)
    assert ran["divergence_forward"] == (not reads_logits)


def another_loss(trainer):
    stock = trainer.generalized_jsd_loss
    trainer.generalized_jsd_loss = lambda **arguments: 2 * stock(**arguments)


def hooked_head(trainer):
    trainer.teacher_model.lm_head.register_forward_hook(lambda module, args, logits: -logits)


def adapted_head(trainer):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    torch.manual_seed(1)
    peft.inject_adapter_in_model(config, trainer.teacher_model)


def edited_logits(trainer):
    trainer.teacher_model.register_forward_hook(lambda module, args, output: type(output)(logits=-output.logits))


def compiled(trainer):
    trainer.teacher_model = torch.compile(trainer.teacher_model, backend="eager")


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("GOLD", {"use_uld_loss": True}, "cross-tokenizer"),
        ("IWOPD", {"loss_top_k": 4}, "subset of the vocabulary"),
        ("IWOPD", {"distillation_objective": "iw_opd", "lmbda": 1.0}, "subset of the vocabulary"),
        ("GKD", {"change": another_loss}, "replaced the trainer's loss"),
        ("GKD", {"change": hooked_head}, "the head has hooks"),
        ("GKD", {"change": adapted_head}, "not a plain Linear"),
        ("GKD", {"change": edited_logits}, "more than its scaled head's"),
        ("GKD", {"change": compiled}, "is compiled"),
    ],
)
def test_what_keeps_trls_loss_is_reported(compare, name, settings, reason):
    ran, report = compare(name, **settings)
    assert not ran["divergence_forward"]
    assert any(reason in each for each in report.fallbacks[HEAD])


def test_an_unknown_release_keeps_its_loss(compare, trl, monkeypatch):
    monkeypatch.setattr(trl, "__version__", "9.0.0")
    ran, report = compare("GKD")
    assert not ran["divergence_forward"]
    assert any("TRL's own code runs" in reason for reason in report.fallbacks[HEAD])


def test_the_switch_turns_it_off(compare):
    assert not compare("GKD", switches={HEAD: False})[0]["divergence_forward"]


def _ddp(folder):
    settings = {"ddp_backend": "gloo", "ddp_find_unused_parameters": True, "gradient_checkpointing": False}
    ran, _ = _compare(folder, torch.device("cpu"), "GKD", per_device_train_batch_size=1, **settings)
    assert ran["divergence_backward"] == 2


def test_ddp(two, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    two.run(_ddp, tmp_path)
