"""The Auto classes, and real checkpoints on real text."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import assert_same, eager_twin, step, stock_and_fused
from sweep import assert_as_exact
from zoo import build, checkpoint, padded

import fusedlm
from fusedlm._ops.torch_library import TORCH

# The opening words of novels by Austen, Melville and Dickens.
TEXTS = [
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife.",
    "Call me Ishmael.",
    "It was the best of times, it was the worst of times, it was the age of wisdom.",
]


@pytest.mark.parametrize("name", ["AutoModel", "AutoModelForSequenceClassification"])
def test_an_auto_class_loads_what_the_stock_one_does_and_patches_it(name, tmp_path):
    stock_class = getattr(transformers, name)
    fused_class = getattr(fusedlm, name.replace("ModelFor", "For").replace("Auto", "AutoFused"))
    build("qwen2", stock_class, num_labels=3).save_pretrained(tmp_path)
    stock = stock_class.from_pretrained(tmp_path, attn_implementation="eager")
    fused = fused_class.from_pretrained(tmp_path, rope=False)
    batch = padded()
    batch = {name: batch[name][:2] for name in ("input_ids", "attention_mask")}
    assert type(fused) is type(stock)
    assert_same(fused(**batch)[0], stock(**batch)[0])
    assert set(fusedlm.report(fused).fused) - {"skip_padding"} == {"rms_norm", "attention", "swiglu", "half"}
    assert ("skip_padding" in fusedlm.report(fused).fused) == (name == "AutoModel")  # which may be an embedder
    assert type(built := fused_class.from_config(stock.config)) is type(stock) and fusedlm.report(built).fused


def exact_matmul(a, b, c, alpha, accumulate):
    """The CPU's GEMMs are torch's. On some processors their rounding alone takes stock GPT-2 beyond the bound."""
    a, b, c = map(TORCH.view, (a, b, c))
    c.copy_(c.double().addmm_(a.double(), b.double(), beta=int(accumulate), alpha=alpha))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "openai-community/gpt2"])
def test_a_checkpoint_matches_stock_on_real_text(name, device):
    tokenizer, causal = transformers.AutoTokenizer.from_pretrained(checkpoint(name)), "gpt2" in name
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    if not causal:
        batch["input_ids"][:, 3] = tokenizer.mask_token_id

    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    stock, fused = stock_and_fused(auto.from_pretrained(checkpoint(name), dtype=dtype).to(device))
    with mock.patch.object(TORCH, "matmul", exact_matmul):
        actual, report = step(fused, batch), fusedlm.report(fused)
    assert {"layer_norm", "attention", "gelu"} <= set(report.fused) and not report.fallbacks
    if dtype != torch.float32:
        assert_as_exact(actual, step(stock, batch), step(eager_twin(stock).float(), batch), dtype)
        return

    def loss(output):
        """transformers' causal loss would go back to float32."""
        return F.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:]) if causal else output.loss

    # torch's own float32 loss puts errors beyond the bound into the gradients of GPT-2 and of RoBERTa.
    expected = {name: value.float() for name, value in step(stock.double(), batch, loss).items()}
    assert_same(actual, expected, floor=1e-6)  # a key's bias has no gradient, only rounding
