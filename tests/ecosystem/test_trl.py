"""TRL's trainers give a patched model the losses, metrics and updates that they give the stock one."""

import pytest
import torch
import transformers
from parity import assert_same, launches
from trainers import SETTINGS, update
from zoo import save_on_bytes

import fusedlm

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("monkey_patches")]

TEXTS = ["One.", "Two, and then some more.", "Three is longer.", "Four, which is the longest of them all."]
PROMPTS = [{"prompt": text} for text in TEXTS]
PAIRS = [{"prompt": text, "chosen": " Yes, it is.", "rejected": " No" + text} for text in TEXTS]


@pytest.fixture
def trl(accelerate):
    return pytest.importorskip("trl")


@pytest.fixture
def compare(trl, tmp_path, device):
    """Trains from a folder, so that TRL builds the model and any reference model. Returns the kernels that ran."""
    folder = str(tmp_path / "model")
    save_on_bytes("llama", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<pad>", eos_token="<end>")

    def run(trainer_class, config_class, rows, parts, settings):
        from datasets import Dataset

        defaults = {"use_cpu": device.type == "cpu", "bf16": False, "max_steps": 2, "learning_rate": 0.1}
        config = config_class(tmp_path / "out", **SETTINGS | defaults | {"logging_steps": 1} | settings)
        data = Dataset.from_list(rows)
        torch.manual_seed(0)
        trainer = trainer_class(folder, args=config, train_dataset=data, processing_class=tokenizer, **parts)
        return update(trainer), trainer.state.log_history[:-1]

    def compare(trainer_class, config_class, rows, fused_class=None, parts=None, **settings):
        expected, stock_log = run(trainer_class, config_class, rows, parts or {}, settings)
        fusedlm.apply_monkey_patch(transformers.AutoConfig.from_pretrained(folder))
        with launches() as ran:
            actual, log = run(fused_class or trainer_class, config_class, rows, parts or {}, settings)
        assert_same(actual, expected, 1e-3)
        assert len(log) == 2
        for step, stock_step in zip(log, stock_log, strict=True):
            metrics = {name: value for name, value in step.items() if "time" not in name and "second" not in name}
            assert metrics == pytest.approx({name: stock_step[name] for name in metrics}, rel=1e-3, abs=1e-4)
        assert ran["norm_backward"] and ran["activation_backward"]
        assert ran["attention_backward"] or device.type == "cuda"  # where float32 has no kernel
        return ran

    return compare


LAYOUTS = {"padded": {}, "packing": {"packing": True, "max_length": 48}, "padding_free": {"padding_free": True}}
SFT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_length": None}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("head", ["trl", "fusedlm"])
def test_sft(head, layout, trl, compare):
    class FusedSFTTrainer(trl.SFTTrainer):
        compute_loss = transformers.Trainer.compute_loss

    fused_class, settings = (FusedSFTTrainer, {"loss_type": "nll"}) if head == "fusedlm" else (None, {})
    rows = [{"text": text} for text in TEXTS]
    ran = compare(trl.SFTTrainer, trl.SFTConfig, rows, fused_class, **SFT | LAYOUTS[layout] | settings)
    assert bool(ran["head_backward"]) == (head == "fusedlm")


def test_sft_with_lora(trl, compare):
    parts = {"peft_config": pytest.importorskip("peft").LoraConfig(r=4, target_modules="all-linear")}
    compare(trl.SFTTrainer, trl.SFTConfig, [{"text": text} for text in TEXTS], parts=parts, **SFT)


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch_first", "trainer_first"])
def test_a_model_that_is_passed_in(patch_first, trl, tmp_path):
    """TRL and accelerate each wrap its forward."""
    from datasets import Dataset

    save_on_bytes("llama", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token="<pad>", eos_token="<end>")
    data = Dataset.from_list([{"text": text} for text in TEXTS])

    def make(model):
        config = trl.SFTConfig(tmp_path / "out", use_cpu=True, bf16=True, **SETTINGS)
        return trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)

    stock, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    trainer = make(fusedlm.patch_model(model) if patch_first else model)
    if not patch_first:
        fusedlm.patch_model(model)
    with launches() as ran:
        assert_same(update(trainer), update(make(stock)), 0.1)
    assert (ran["attention_backward"], ran["norm_backward"]) == (2, 5)


def test_dpo(trl, compare):
    ran = compare(trl.DPOTrainer, trl.DPOConfig, PAIRS, per_device_train_batch_size=2)
    assert ran["activation_forward"] == 3 * ran["activation_backward"]  # the policy, its checkpoints and the reference
    assert not ran["head_forward"]


def test_grpo(trl, compare):
    def reward(completion_ids, **_):
        return [sum(tokens) / 1000 for tokens in completion_ids]

    settings = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 5}
    parts = {"reward_funcs": reward}
    ran = compare(trl.GRPOTrainer, trl.GRPOConfig, PROMPTS, parts=parts, beta=0.1, temperature=0.8, **settings)
    assert not ran["head_forward"]
