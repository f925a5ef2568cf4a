"""QLoRA on a vision-language model whose tower is in NF4 too."""

import copy

import peft
import pytest
import torch
import transformers
from four_bits import in_nf4, lora
from images import labelled, vision_model
from parity import assert_as_accurate, assert_same, step, stock_and_fused

import fusedlm

pytestmark = pytest.mark.slow
BF16 = torch.bfloat16


def tower_calls(model):
    """For each block: the calls that ran as a whole layer, and those that did not."""
    blocks = [entry for entry in fusedlm.report(model) if entry.operation == "layer" and "vis" in entry.module]
    return [(entry.fused_calls, entry.stock_calls) for entry in blocks]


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
    assert tower_calls(fused) == [(1, 0)] * 2


@pytest.mark.parametrize("case", ["bfloat16", "prepared"])
@pytest.mark.parametrize(
    ("head", "clips", "kind"), [(64, True, "nf4"), (64, False, "fp4"), (72, False, "nf4"), (72, True, "fp4")], ids=str
)
def test_gemma_4s_packed_tower_in_16_bits(device, head, clips, kind, case, tmp_path):
    """A prepared model has float32 norms and checkpoints, and runs under autocast.

    A rounding at a bound turns a gradient on or off, so there are enough patches for that to even out.
    """
    pytest.importorskip("bitsandbytes")
    sizes = {"head_dim": head, "hidden_size": 128, "intermediate_size": 256, "position_embedding_size": 24}
    model = vision_model("gemma4", use_clipped_linears=clips, **sizes)
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores, and sharp ones magnify each rounding
            weight.data *= len(weight) ** -0.5
    model.save_pretrained(tmp_path)
    model = in_nf4(tmp_path, transformers.AutoModelForImageTextToText, BF16, device, bnb_4bit_quant_type=kind)
    if case == "prepared":
        model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    stock, fused = stock_and_fused(peft.get_peft_model(model, lora(init_lora_weights=False)).train())
    wide = copy.deepcopy(stock).float()
    for module in wide.modules():
        module.compute_dtype = torch.float32

    batch, autocast = labelled(model, scale=4, length=280), BF16 if case == "prepared" else None
    ours = step(fused, batch, autocast=autocast)
    assert_as_accurate(ours, step(stock, batch, autocast=autocast), step(wide, batch), BF16)
    assert any("vision_tower" in name and "q_proj" in name for name in ours)
    assert [(bool(served), refused) for served, refused in tower_calls(fused)] == [(True, 0)] * 2


def test_gemma_4s_tower_saves_no_expanded_weight(tmp_path):
    """With four patches, all that a block saves is smaller than one of its weights in floats."""
    pytest.importorskip("bitsandbytes")
    vision_model("gemma4", head_dim=128, hidden_size=256, use_clipped_linears=True).save_pretrained(tmp_path)
    model = peft.get_peft_model(in_nf4(tmp_path, transformers.AutoModelForImageTextToText), lora())
    tower, saved = fusedlm.patch_model(model).get_base_model().model.vision_tower, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        tower(torch.rand(1, 4, 48), torch.cartesian_prod(torch.arange(2), torch.arange(2))[None])
    assert tower_calls(model) == [(1, 0)] * 2 and max(saved) < 256 * 256 * 4
