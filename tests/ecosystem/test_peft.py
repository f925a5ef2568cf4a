"""PEFT's adapters."""

import copy

import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, eager_twin, launches, step, stock_and_fused
from zoo import build, padded, plain

import fusedlm

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "every_projection": {"target_modules": PROJECTIONS},
    "dropout": {"target_modules": PROJECTIONS, "lora_dropout": 0.3},
    "dora": {"target_modules": PROJECTIONS, "use_dora": True},
    "head": {"target_modules": ["lm_head"]},
    "saved_modules": {"target_modules": ["q_proj"], "modules_to_save": ["norm", "lm_head"]},
    "trainable_tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, 5]},
}


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def adapt(peft, model, adapter):
    """Whatever trains is moved from its starting value, so that using the frozen weight in its place would show."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **ADAPTERS[adapter]))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def seeded_step(model, batch, **options):
    torch.manual_seed(2)
    return step(model, batch, **options)


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch_first", "peft_first"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_lora(adapter, patch_first, peft):
    model, batch = build("llama"), padded()
    stock = adapt(peft, eager_twin(model), adapter)
    # Whole layers and packed batches draw other masks than stock does.
    switches = dict.fromkeys(["fuse_layers", "skip_padding"], adapter != "dropout")
    if patch_first:
        fused = adapt(peft, fusedlm.patch_model(model, **switches), adapter)
    else:
        fused = fusedlm.patch_model(adapt(peft, model, adapter), **switches)
    with launches() as ran:
        assert_same(seeded_step(fused, batch), seeded_step(stock, batch))
    assert (ran["norm_forward"], ran["activation_forward"], ran["attention_forward"]) == (5, 2, 2)
    assert ran["head_forward"] == 1
    with fused.disable_adapter(), stock.disable_adapter(), launches() as ran:
        assert_same(fused(**batch).loss, stock(**batch).loss)
    assert ran["head_forward"] == 1


@pytest.mark.parametrize("adapter", ["dora", "saved_modules"])
def test_float32_adapters_on_a_bf16_model(adapter, peft, device):
    stock, fused = stock_and_fused(adapt(peft, build("llama").to(device, torch.bfloat16), adapter))
    batch = padded()
    exact = step(copy.deepcopy(stock).float(), batch)
    with launches() as ran:
        assert_as_accurate(step(fused, batch), step(stock, batch), exact, torch.bfloat16)
    assert (ran["attention_backward"], ran["head_backward"]) == (2, 1)


def test_each_adapter_gets_its_own_saved_head(peft):
    model, batch = adapt(peft, build("llama"), "saved_modules"), plain()
    model.add_adapter("other", peft.LoraConfig(r=4, **ADAPTERS["saved_modules"]))
    stock, fused = stock_and_fused(model)
    for name in ("other", "default"):
        stock.set_adapter(name)
        fused.set_adapter(name)
        with launches() as ran:
            assert_same(step(fused, batch), step(stock, batch))
        assert ran["head_backward"] == 1


@pytest.mark.parametrize("adapter", ["head", "saved_modules"])
def test_a_merged_model_is_fused_throughout(adapter, peft):
    stock, fused = (model.merge_and_unload() for model in stock_and_fused(adapt(peft, build("llama"), adapter)))
    batch = plain()
    with launches() as ran:
        assert_same(fused(**batch).loss, stock(**batch).loss)
    assert (ran["norm_forward"], ran["head_forward"]) == (5, 1)


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens(method, peft):
    config = getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    stock, fused = stock_and_fused(peft.get_peft_model(build("llama"), config))
    batch = plain()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert (ran["attention_backward"], ran["head_backward"]) == (2, 1)


@pytest.mark.parametrize("adapter", ["every_projection", "saved_modules"])
def test_an_adapter_directory_through_the_auto_class(adapter, peft, tmp_path):
    build("llama").save_pretrained(tmp_path / "base")
    base, batch = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), plain()
    without_adapter = base(**batch).logits
    adapt(peft, base, adapter).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", attn_implementation="eager")
    fused = fusedlm.AutoFusedForCausalLM.from_pretrained(tmp_path / "adapter")
    with launches() as ran:
        actual, expected = fused(**batch), stock(**batch)
    assert (ran["attention_forward"], ran["head_forward"]) == (2, 1)
    assert_same(actual.loss, expected.loss)
    assert_same(actual.logits, expected.logits)
    assert not torch.allclose(actual.logits, without_adapter, atol=1e-2)
