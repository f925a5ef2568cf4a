"""Every way of patching runs the same kernels, whether it comes before or after each tool that wraps a model."""

import copy
import functools
from types import MethodType

import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, launches
from tiny import tiny
from trainers import SETTINGS, make_trainer
from zoo import build, padded, plain, save_on_bytes

import fusedlm

pytestmark = pytest.mark.usefixtures("monkey_patches", "accelerate")

ENTRY_POINTS = {
    "patch_model": fusedlm.patch_model,
    "one_type": lambda model: fusedlm.apply_monkey_patch(model.config, verbose=False),
    "every_type": lambda model: fusedlm.apply_monkey_patch(verbose=False),
}
WHOLE_STEP = {"halves_backward", "head_backward", "embedding_backward"}


def lora(model, folder):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def prepare(model, folder):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # a trainer may have chosen float32
    return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)


def regions(model, folder):
    import accelerate

    torch.compiler.reset()
    return accelerate.utils.compile_regions(model, backend="eager")


def trainer(model, folder):
    """It prepares the model when it first runs."""
    made = make_trainer(folder, model, [{name: rows[0] for name, rows in plain().items()}], bf16=True, learning_rate=0)
    made.train()
    return made.model


def sft_trainer(model, folder):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    save_on_bytes("llama", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="!", eos_token="#")
    config = trl.SFTConfig(folder, **SETTINGS, use_cpu=True, bf16=False)
    data = datasets.Dataset.from_dict({"input_ids": plain()["input_ids"].tolist()})
    return trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer).model


def tie(model, folder):
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


def case(*tools, kernels=WHOLE_STEP, slow=False):
    name = "-".join(tool.__name__ for tool in tools)
    return pytest.param(tools, kernels, id=name, marks=[pytest.mark.slow] * slow)


def trained(tools, folder, patch=None, place=None):
    """The model, the kernels of a padded step and its results, when `patch` comes after `place` of the tools."""
    fusedlm.remove_monkey_patch()
    torch.manual_seed(0)
    batch, model = padded() | {"use_cache": False}, build("llama", tie_word_embeddings=tie not in tools)
    for index, tool in enumerate([*tools, lambda model, folder: model]):
        if index == place:
            patch(model)
        torch.manual_seed(0)
        model = tool(model, folder)
    model.train().zero_grad()
    with launches() as ran:
        loss = model(**batch).loss
        if sft_trainer in tools:  # whose forward has a path of its own
            loss = loss + model(**batch, fused_lm_head=True).loss
        loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return model, +ran, {"loss": loss.detach(), **gradients}


@pytest.mark.parametrize(
    ("tools", "kernels"),
    [
        case(tie),
        case(prepare),
        case(prepare, lora, kernels=WHOLE_STEP - {"embedding_backward"}, slow=True),
        case(lora, prepare, kernels=WHOLE_STEP - {"embedding_backward"}),
        case(trainer, slow=True),
        case(prepare, regions, kernels={"halves_backward", "head_backward"}, slow=True),
        case(sft_trainer, prepare, slow=True),
        case(prepare, sft_trainer, slow=True),
    ],
)
def test_the_order_changes_nothing(tools, kernels, tmp_path):
    *_, stock = trained(tools, tmp_path)
    model, expected_kernels, expected = trained(tools, tmp_path, fusedlm.patch_model, 0)
    assert kernels <= expected_kernels.keys()
    if {prepare, trainer}.isdisjoint(tools):
        assert_same(expected, stock)
    else:
        *_, exact = trained([tool for tool in tools if tool not in (prepare, trainer)], tmp_path)
        assert_as_accurate(expected, stock, exact, torch.bfloat16)

    last = len(tools)
    orders = [*(("patch_model", place) for place in range(1, last + 1)), ("one_type", last - 1), ("every_type", last)]
    for name, place in orders:
        model, ran, results = trained(tools, tmp_path, ENTRY_POINTS[name], place)
        assert ran == expected_kernels, (name, place)
        assert_same(results, expected, 0, 0)
        if regions not in tools:  # compiled layers get the padded batch
            report = fusedlm.report(model)
            assert not report.declined and not report.fallbacks, (name, place)
            assert report.skipped["skip_padding"] > 0, (name, place)


@pytest.mark.parametrize("first", [False, True])
def test_a_prepared_model_generates_and_is_unwrapped_and_unpatched(first):
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), build("llama")
    model = fusedlm.patch_model(accelerator.prepare(fusedlm.patch_model(model) if first else model))
    with launches() as ran:
        model.eval().generate(plain()["input_ids"], max_new_tokens=3, min_new_tokens=3)
    assert ran["decoder_step"]
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    with launches() as ran:
        model(**plain())
    assert ran["head_forward"]
    with launches() as ran:
        fusedlm.unpatch_model(model)(**plain())
    assert not +ran


def test_a_forward_of_the_users_under_a_known_wrapper_is_kept(tmp_path):
    @functools.wraps(stock := transformers.LlamaForCausalLM.forward)
    def forward(*args, **kwargs):
        return 2 * stock(*args, **kwargs).loss

    model, batch = build("llama"), plain()
    model.forward = MethodType(forward, model)
    expected = prepare(model, tmp_path)(**batch)
    assert_same(fusedlm.patch_model(model)(**batch), expected, 1e-2)
    assert fusedlm.report(model).declined["cross_entropy"] == {"other code has replaced its forward"}


@pytest.mark.parametrize("given", ["config", "nothing"])
def test_loading_gives_what_the_auto_class_does(given, tmp_path):
    build("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    expected = fusedlm.report(fusedlm.AutoFusedForCausalLM.from_pretrained(tmp_path)).fused
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    fusedlm.apply_monkey_patch(config if given == "config" else None, verbose=False)
    loaded, _ = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    for model in (loaded, copy.deepcopy(loaded), transformers.AutoModelForCausalLM.from_config(config)):
        assert fusedlm.report(model).fused == expected and "tied_embedding" in expected
        with launches() as ran:
            model(**plain()).loss.backward()
        assert (+ran).keys() >= WHOLE_STEP


def test_a_vision_checkpoints_config_reaches_its_text_model(tmp_path):
    tiny("qwen3_5", transformers.AutoModelForImageTextToText).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    models = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path)]
    fusedlm.apply_monkey_patch(config, verbose=False)
    for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        models.append(auto.from_pretrained(tmp_path))
    assert models[0].config.model_type != config.model_type
    for model in models:
        with launches() as ran:
            model(**plain())
        assert ran["attention_forward"] and ran["head_forward"]
    fusedlm.remove_monkey_patch(config)
    assert not any(fusedlm.report(model).entries for model in [*models, type(models[0]).from_pretrained(tmp_path)])
