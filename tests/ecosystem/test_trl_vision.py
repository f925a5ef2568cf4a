"""Vision-language models skip their padding under TRL's SFTTrainer, which calls the model round its head."""

import pytest
import torch
import transformers
from images import labelled, vision_model
from parity import assert_same, eager_twin, stock_and_fused
from trainers import SETTINGS, update
from zoo import save_on_bytes

import fusedlm

pytestmark = pytest.mark.slow

MODELS = {name: (name, {}) for name in ("gemma3", "gemma4", "qwen3_vl")}
MODELS["gemma4-E2B"] = "gemma4", {"blocks": False, "use_clipped_linears": True}


@pytest.fixture
def train(accelerate, tmp_path):
    """One step. With `images` the batch is as a processor would make it; otherwise TRL pads rows of text."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    save_on_bytes("llama", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token="!", eos_token="#")
    rows = datasets.Dataset.from_list([{"input_ids": list(range(8, 8 + length))} for length in (40, 17, 6)])

    def train(model, images, **settings):
        torch.manual_seed(0)
        batch = {name: x for name, x in labelled(model).items() if name != "use_cache"}
        config = trl.SFTConfig(tmp_path / "out", use_cpu=True, **SETTINGS | settings)
        collator = (lambda _: dict(batch)) if images else None
        return update(trl.SFTTrainer(model, config, collator, rows, processing_class=tokenizer))

    return train


def assert_skipped(model):
    report = fusedlm.report(model)
    assert report.skipped["skip_padding"] > 0.4 and not report.fallbacks, report


@pytest.mark.parametrize("images", [True, False], ids=["images", "text"])
@pytest.mark.parametrize("name", MODELS)
def test_in_float32(name, images, train):
    stock, fused = stock_and_fused(vision_model(MODELS[name][0], **MODELS[name][1]))
    expected = train(stock, images, bf16=False)
    assert_same(train(fused, images, bf16=False), expected, 1e-3, floor=1e-6)
    assert any(change.any() for name, change in expected.items() if "vis" in name) == images
    assert_skipped(fused)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4"])
def test_with_the_default_autocast(model_type, train):
    exact, fused = stock_and_fused(vision_model(model_type))
    stock = eager_twin(exact)
    results = train(fused, True), train(stock, True), train(exact, True, bf16=False)
    ours, theirs, reference = (torch.cat([x.flatten() for x in each.values()]) for each in results)
    assert ours.dist(reference) < 2 * theirs.dist(reference)
    assert_skipped(fused)


def test_other_code_round_the_layers_is_named(train):
    stock, fused = stock_and_fused(vision_model("gemma3"))
    forward = fused.model.forward
    fused.model.forward = lambda **given: forward(**given)
    assert_same(train(fused, True, bf16=False), train(stock, True, bf16=False), 1e-3, floor=1e-6)
    assert fusedlm.report(fused).fallbacks["skip_padding"] == {"other code stands between TRL and the layers": 1}
