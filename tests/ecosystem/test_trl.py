"""TRL's trainers give a patched model the losses, metrics and updates that they give the stock one."""

import inspect
import runpy
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from parity import assert_same, launches, stock_and_fused, to
from trainers import SETTINGS, update
from zoo import SOFTCAPPED, build, padded, plain, save_on_bytes

import fusedlm
from fusedlm._hf.generate import paged
from fusedlm._hf.padding.packing import Packing
from fusedlm._ops.torch_library import Torch

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("monkey_patches")]

HEAD = "fused_linear_cross_entropy"
TEXTS = ["One.", "Two, and then some more.", "Three is longer.", "Four, which is the longest of them all."]
PROMPTS = [{"prompt": text} for text in TEXTS]
PAIRS = [{"prompt": text, "chosen": " Yes, it is.", "rejected": " No" + text} for text in TEXTS]


def fused_layers_of(ran):
    return ran["mlp_half_backward"] or ran["activation_backward"]


@pytest.fixture
def trl(accelerate):
    return pytest.importorskip("trl")


@pytest.fixture
def compare(trl, tmp_path, device, monkeypatch):
    """Trains from a folder, so that TRL builds the model and any reference model. Returns the kernels that ran."""
    folder = str(tmp_path / "model")
    save_on_bytes("llama", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<pad>", eos_token="<end>")

    packed, pack_mask = [], Packing.pack_mask
    monkeypatch.setattr(Packing, "pack_mask", lambda *args: packed.append(1) or pack_mask(*args))

    def run(trainer_class, config_class, rows, parts, settings):
        from datasets import Dataset

        defaults = {"use_cpu": device.type == "cpu", "bf16": False, "max_steps": 2, "learning_rate": 0.1}
        config = config_class(tmp_path / "out", **SETTINGS | defaults | {"logging_steps": 1} | settings)
        data = Dataset.from_list(rows)
        torch.manual_seed(0)
        trainer = trainer_class(folder, args=config, train_dataset=data, processing_class=tokenizer, **parts)
        compare.model, compare.vocab = trainer.model, trainer.model.config.vocab_size
        return update(trainer), trainer.state.log_history[:-1]

    def compare(trainer_class, config_class, rows, parts=None, **settings):
        expected, stock_log = run(trainer_class, config_class, rows, parts or {}, settings)
        fusedlm.apply_monkey_patch(transformers.AutoConfig.from_pretrained(folder))
        with launches() as ran:
            actual, log = run(trainer_class, config_class, rows, parts or {}, settings)
        assert_same(actual, expected, 1e-3)
        assert len(log) == 2
        for step, stock_step in zip(log, stock_log, strict=True):
            metrics = {name: value for name, value in step.items() if "time" not in name and "second" not in name}
            assert metrics == pytest.approx({name: stock_step[name] for name in metrics}, rel=1e-3, abs=1e-4)
        assert ran["head_backward"]
        if device.type == "cpu":  # on a GPU float32 has no attention kernel
            allowed = {HEAD, "layer"} if ran["experts_half_forward"] else {HEAD}
            assert fused_layers_of(ran) and set(fusedlm.report(compare.model).fallbacks) <= allowed
            assert packed or "padding_free" in settings or "packing" in settings
        return ran

    return compare


LAYOUTS = {"padded": {}, "packing": {"packing": True, "max_length": 48}, "padding_free": {"padding_free": True}}
SFT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_length": None}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sft(layout, trl, compare):
    ran = compare(trl.SFTTrainer, trl.SFTConfig, [{"text": text} for text in TEXTS], **SFT | LAYOUTS[layout])
    assert ran["head_backward"] == fused_layers_of(ran) / 2  # once for each batch


@pytest.mark.parametrize(("loss_type", "gemms"), [("nll", 3), ("dft", 4)])
def test_sft_multiplies_by_the_head_three_times(loss_type, gemms, trl, compare, monkeypatch, device):
    if device.type != "cpu":
        pytest.skip("only the CPU's GEMMs pass through Python")
    sizes, matmul = Counter(), Torch.matmul

    def counting(library, a, b, c, *options):
        (rows, depth), (_, cols) = a[2], b[2]
        sizes[rows * depth * cols] += compare.vocab in (rows, depth, cols)
        matmul(library, a, b, c, *options)

    monkeypatch.setattr(Torch, "matmul", counting)
    settings = {"per_device_train_batch_size": 4, "max_length": None, "loss_type": loss_type}
    compare(trl.SFTTrainer, trl.SFTConfig, [{"text": text} for text in TEXTS], **settings)
    assert sizes.total() == 2 * gemms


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
    assert ran["head_backward"] == 1 and HEAD in fusedlm.report(model).fused


@pytest.mark.parametrize("weighted", [False, True])
def test_dpo(weighted, trl, compare):
    ran = compare(trl.DPOTrainer, trl.DPOConfig, PAIRS, per_device_train_batch_size=2, use_weighting=weighted)
    forward = ran["mlp_half_forward"] or ran["activation_forward"]
    assert forward == 3 * fused_layers_of(ran)  # the policy, its checkpoints and the reference
    assert (ran["head_forward"], ran["head_backward"]) == (4, 2)


def test_kto(trl, compare):
    rows = [{"prompt": text, "completion": " No" + text, "label": len(text) % 2 == 0} for text in TEXTS]
    compare(trl.KTOTrainer, trl.KTOConfig, rows, per_device_train_batch_size=4)


def reward(completion_ids, **_):
    return [sum(tokens) / 1000 for tokens in completion_ids]


ROLLOUTS = {"per_device_train_batch_size": 8, "num_generations": 2, "max_completion_length": 5}


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_rollouts(name, trl, compare, device):
    classes = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    ran = compare(*classes, PROMPTS, parts={"reward_funcs": reward}, beta=0.1, temperature=0.8, **ROLLOUTS)
    assert ran["head_forward"] > ran["head_backward"] == 2
    assert ran["decoder_step"] == 2 * 5 or device.type == "cuda"


@pytest.fixture
def parts(trl, tmp_path, device):
    """A folder with a model, and a function that gives a trainer's arguments."""
    from datasets import Dataset

    save_on_bytes("llama", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token="<pad>", eos_token="<end>")

    def arguments(config_class, rows, **settings):
        config = config_class(tmp_path / "out", use_cpu=device.type == "cpu", logging_steps=1, **SETTINGS | settings)
        return {"args": config, "train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}

    return str(tmp_path), arguments


def lora(**settings):
    return pytest.importorskip("peft").LoraConfig(r=8, target_modules="all-linear", **settings)


@pytest.mark.parametrize("adapted", [False, True], ids=["float32_under_autocast", "lora_with_dropout"])
def test_rollouts_with_trls_defaults_are_served(adapted, trl, parts):
    folder, arguments = parts
    model = fusedlm.AutoFusedForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if adapted else torch.float32)
    arguments = arguments(trl.GRPOConfig, PROMPTS, generation_kwargs={"suppress_tokens": [7]}, **ROLLOUTS)
    trainer = trl.GRPOTrainer(model, reward, **arguments, peft_config=lora(lora_dropout=0.05) if adapted else None)
    with launches() as ran:
        trainer.train()
    assert ran["decoder_step"] == 5 and not fusedlm.report(model).fallbacks


@pytest.mark.parametrize("mixed", [False, True])
def test_rollouts_are_served_after_another_trainer(mixed, trl, parts):
    """Each wraps the forward again."""
    folder, arguments = parts
    model = fusedlm.AutoFusedForCausalLM.from_pretrained(folder, dtype=torch.float32 if mixed else torch.bfloat16)
    trl.SFTTrainer(model, **arguments(trl.SFTConfig, [{"text": text} for text in TEXTS], bf16=mixed)).train()
    with launches() as ran:
        trl.GRPOTrainer(model, reward, **arguments(trl.GRPOConfig, PROMPTS, bf16=mixed, **ROLLOUTS)).train()
    assert ran["decoder_step"] == 5 and not fusedlm.report(model).fallbacks


def test_the_report_says_if_unwrapping_took_the_head_off(trl, parts):
    folder, arguments = parts
    model = fusedlm.AutoFusedForCausalLM.from_pretrained(folder)
    trainer = trl.SFTTrainer(model, **arguments(trl.SFTConfig, [{"text": text} for text in TEXTS], bf16=True))
    trainer.train()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    with launches() as ran:
        model(**to(model.device, plain()))
    assert bool(ran["head_forward"]) == (HEAD in fusedlm.report(model).fused)


@pytest.mark.parametrize("reference", ["built", "precomputed", "adapter", "unfused_adapter"])
def test_dpo_starts_with_a_margin_of_zero(reference, trl, parts):
    folder, arguments = parts
    model = fusedlm.AutoFusedForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    settings = {"per_device_train_batch_size": 4, "precompute_ref_log_probs": reference == "precomputed"}
    arguments = arguments(trl.DPOConfig, PAIRS, **settings)
    adapter = lora(lora_bias=reference == "unfused_adapter") if "adapter" in reference else None
    trainer = trl.DPOTrainer(model, **arguments, peft_config=adapter)
    trainer.train()
    # Precomputing batches the rows otherwise, and on a GPU a packed row's place affects its rounding.
    bound = 2e-3 if reference == "precomputed" and model.device.type == "cuda" else 0
    assert abs(trainer.state.log_history[0]["rewards/margins"]) <= bound
    if reference == "built":
        assert fusedlm.report(trainer.ref_model).fused == fusedlm.report(model).fused
        fusedlm.unpatch_model(model)
        assert not fusedlm.report(trainer.ref_model).fused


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


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_padding_is_skipped_with_a_balancing_loss(model_type, trl):
    """A reference model is asked for none, and must be given the same rows as its policy."""
    batch, results = padded() | {"output_router_logits": True, "router_aux_loss_coef": 1.0}, []
    batch["labels"][2, 7] = batch["labels"][3, 8] = -100  # which a masked position would predict
    for model in map(with_trls_head, stock_and_fused(build(model_type, num_local_experts=4, num_experts_per_tok=2))):
        for _ in range(2):  # the first call hooks the routers
            (output := model(**batch, fused_lm_head=True)).loss.backward()
        results.append({"aux": output.aux_loss} | {name: weight.grad for name, weight in model.named_parameters()})
    assert_same(*results[::-1])
    assert fusedlm.report(model).fused_calls["skip_padding"] == 2


def test_the_report_says_when_a_hybrid_computes_its_left_padding(trl):
    model = with_trls_head(fusedlm.patch_model(build("lfm2", layer_types=["conv", "full_attention"])))
    batch = {name: rows[2:3] for name, rows in padded().items()}
    batch["labels"][0, 7] = -100
    model(**batch, fused_lm_head=True)
    assert "on the left" in str(fusedlm.report(model).fallbacks["skip_padding"])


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


@pytest.mark.parametrize("weighing", ["even", "uneven", "entropy"])
def test_a_head_that_expects_an_average_is_right_whatever_comes(weighing, trl, device, monkeypatch):
    monkeypatch.setattr("fusedlm._hf.head.trl.averages_tokens", lambda: True)
    batch, results = to(device, padded()), []
    for model in stock_and_fused(build("phi").to(device)):
        output = with_trls_head(model)(**batch, fused_lm_head=True)
        extra = {"even": 0, "uneven": output.log_probs[0].sum(), "entropy": output.entropy.sum()}[weighing]
        (output.loss + extra).backward()
        results.append({name: weight.grad for name, weight in model.named_parameters()})
    assert_same(*results[::-1])


def test_an_unknown_release_keeps_its_code(trl, monkeypatch):
    (stock, fused), batch = map(with_trls_head, stock_and_fused(build("llama"))), padded() | {"fused_lm_head": True}
    assert HEAD in fusedlm.report(fused).fused
    utils = trl.trainer.utils
    monkeypatch.setattr(trl, "__version__", "9.0.0")
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", utils._ChunkedLogProbFunction.stock)
    monkeypatch.setattr(Packing, "pack_mask", None)
    assert_same(fused(**batch).log_probs, stock(**batch).log_probs)
    report = fusedlm.report(fused)
    assert "TRL's own code runs" in str(report.declined[HEAD]) and "TRL's own" in str(report.fallbacks["skip_padding"])


def test_the_grpo_example_follows_stocks_rewards(trl, tmp_path):
    save_on_bytes("llama", tmp_path)
    transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token="<pad>", eos_token="<end>").save_pretrained(tmp_path)
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/grpo_trainer.py"))["main"]
    arguments = ["--model", str(tmp_path), "--steps=4", "--learning-rate=1e-3"]
    with mock.patch.object(paged, "generate", wraps=paged.generate) as on_pages:
        rewards, expected = main(arguments), main([*arguments, "--stock"])
    assert rewards == pytest.approx(expected, abs=0.03 if torch.cuda.is_available() else 1e-6) and all(rewards)
    assert on_pages.call_count == 4


@pytest.mark.parametrize("adapts", [False, True])
def test_sft_of_a_mixture_skips_padding_with_its_balancing_loss(adapts, trl, compare, tmp_path):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "router_aux_loss_coef": 0.5}
    build("qwen3_moe", vocab_size=260, **sizes).save_pretrained(tmp_path / "model")
    parts = {"peft_config": pytest.importorskip("peft").LoraConfig(r=4, target_modules="all-linear")} if adapts else {}
    ran = compare(trl.SFTTrainer, trl.SFTConfig, [{"text": text} for text in TEXTS], parts, **SFT)
    assert ran["experts_half_backward"] == 8
    assert "layer" not in fusedlm.report(compare.model).fallbacks
