"""TRL's trainers give a patched model the losses, metrics and updates that they give the stock one."""

import inspect

import pytest
import torch
import transformers
from parity import assert_same, launches, stock_and_fused, to
from trainers import SETTINGS, update
from zoo import SOFTCAPPED, build, plain, save_on_bytes

import fusedlm

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("monkey_patches")]

HEAD = "fused_linear_cross_entropy"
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
@pytest.mark.parametrize("loss", ["trl", "model"])
def test_sft(loss, layout, trl, compare):
    class FusedSFTTrainer(trl.SFTTrainer):
        compute_loss = transformers.Trainer.compute_loss

    fused_class, settings = (FusedSFTTrainer, {"loss_type": "nll"}) if loss == "model" else (None, {})
    rows = [{"text": text} for text in TEXTS]
    ran = compare(trl.SFTTrainer, trl.SFTConfig, rows, fused_class, **SFT | LAYOUTS[layout] | settings)
    assert ran["head_backward"] == ran["activation_backward"] / 2  # once for each batch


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
    assert ran["head_backward"] == (HEAD in fusedlm.report(model).fused) == patch_first


@pytest.mark.parametrize("weighted", [False, True])
def test_dpo(weighted, trl, compare):
    ran = compare(trl.DPOTrainer, trl.DPOConfig, PAIRS, per_device_train_batch_size=2, use_weighting=weighted)
    assert ran["activation_forward"] == 3 * ran["activation_backward"]  # the policy, its checkpoints and the reference
    assert (ran["head_forward"], ran["head_backward"]) == (4, 2)


def test_grpo(trl, compare):
    def reward(completion_ids, **_):
        return [sum(tokens) / 1000 for tokens in completion_ids]

    settings = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 5}
    parts = {"reward_funcs": reward}
    ran = compare(trl.GRPOTrainer, trl.GRPOConfig, PROMPTS, parts=parts, beta=0.1, temperature=0.8, **settings)
    assert ran["head_forward"] > ran["head_backward"] == 2


def with_trls_head(model, *outputs):
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy", *outputs))
    return model


@pytest.mark.parametrize(
    ("model_type", "settings", "outputs", "fallback"),
    [
        ("phi", {}, ["mean_logits", "is_top1"], None),
        ("granite", {"logits_scaling": 3.0}, ["mean_logits"], None),
        ("gemma2", SOFTCAPPED, ["is_top1"], None),
        ("gemma2", SOFTCAPPED, ["mean_logits"], "TRL's head runs too, for `mean_logits`"),
    ],
    ids=["bias", "scale", "softcap", "mean_under_a_softcap"],
)
def test_trls_head_runs_the_kernels_in_a_patched_model_alone(model_type, settings, outputs, fallback, trl, device):
    stock, fused = (
        with_trls_head(model, *outputs) for model in stock_and_fused(build(model_type, **settings).to(device))
    )
    batch = to(device, plain())
    batch["labels"][:, 1:] = stock(**batch).logits[:, :-1].argmax(-1).where(batch["labels"][:, 1:] % 2 == 0, 5)
    batch["labels"][0, :4] = -100

    def run(model):
        with launches() as ran:
            output = model(**batch, fused_lm_head=True)
            (output.loss + output.entropy.mean()).backward()
        results = {name: value.float() for name, value in output.items()}
        return results | {name: weight.grad for name, weight in model.named_parameters()}, ran

    (expected, stock_ran), (actual, ran) = run(stock), run(fused)
    assert_same(actual, expected)
    assert not stock_ran and ran["head_backward"] == 1
    assert fusedlm.report(fused).fallbacks.get(HEAD) == (fallback and {fallback: 1})


def test_the_rows_that_pad_a_head_are_not_scored(trl):
    if "unpadded_vocab_size" not in inspect.getsource(trl.trainer.utils.add_fused_lm_head):
        pytest.skip("this TRL scores every row")
    batch, results = plain(), []
    batch["labels"] %= 200
    for model in stock_and_fused(build("phi", unpadded_vocab_size=200)):
        trl.trainer.utils.add_fused_lm_head(model)
        with launches() as ran:
            (loss := model(**batch, fused_lm_head=True).loss).backward()
        results.append({"loss": loss} | {name: weight.grad for name, weight in model.named_parameters()})
    assert_same(*results[::-1])
    assert ran["head_backward"] == 1


def test_a_subset_of_the_vocabulary_is_left_to_trl(trl):
    (stock, fused), batch = stock_and_fused(build("llama")), plain()
    batch |= {
        "support_ids": torch.stack([batch["labels"], torch.zeros_like(batch["labels"])], -1),
        "fused_lm_head": True,
    }
    assert_same(*(with_trls_head(model)(**batch).log_probs for model in (fused, stock)))
    assert "subset" in str(fusedlm.report(fused).fallbacks[HEAD])


def test_the_report_tells_when_trl_keeps_the_head(trl, monkeypatch):
    model = with_trls_head(fusedlm.patch_model(build("llama")))
    assert HEAD in fusedlm.report(model).fused
    utils = trl.trainer.utils  # as if it had been imported only now
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", utils._ChunkedLogProbFunction.stock)
    assert "TRL computes the head itself" in str(fusedlm.report(model).declined[HEAD])
    assert HEAD in fusedlm.report(fusedlm.patch_model(model)).fused
