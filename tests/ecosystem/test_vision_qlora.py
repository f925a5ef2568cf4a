"""QLoRA on a vision-language model whose tower is in NF4 too."""

import peft
import pytest
import transformers
from four_bits import in_nf4, lora
from images import labelled, vision_model
from parity import assert_same, step, stock_and_fused

import fusedlm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "tower"),
    [
        *((name, {}) for name in ("qwen3_vl", "qwen2_5_vl", "gemma3", "gemma4")),
        ("gemma4", {"use_clipped_linears": True}),
    ],
)
def test_a_packed_tower_keeps_its_halves(model_type, tower, tmp_path):
    pytest.importorskip("bitsandbytes")
    vision_model(model_type, **tower).save_pretrained(tmp_path)
    model = in_nf4(tmp_path, transformers.AutoModelForImageTextToText)
    stock, fused = stock_and_fused(peft.get_peft_model(model, lora(init_lora_weights=False)).train())
    batch = labelled(model)
    results = step(fused, batch)
    assert_same(results, step(stock, batch), floor=1e-6)
    assert any("vis" in name for name in results)
    operation = "half" if model_type == "gemma4" else "layer"  # whose RoPE needs float weights for q and k
    blocks = [entry for entry in fusedlm.report(fused) if entry.operation == operation and "vis" in entry.module]
    assert [entry.fused_calls for entry in blocks] == [1, 1]
