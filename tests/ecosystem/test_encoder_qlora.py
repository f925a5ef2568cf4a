"""QLoRA on an encoder."""

import peft
import pytest
import torch
import transformers
from four_bits import in_nf4, lora
from parity import assert_same, step, stock_and_fused
from tiny import tiny
from zoo import plain

import fusedlm

pytestmark = pytest.mark.slow
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.mark.parametrize(
    ("model_type", "operation"), [("bert", "encoder_layer"), ("roberta", "encoder_layer"), ("modernbert", "layer")]
)
def test_it_keeps_whole_layers_and_skips_padding(model_type, operation, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny(model_type, CLASSIFIER).save_pretrained(tmp_path)
    model = in_nf4(tmp_path, CLASSIFIER, llm_int8_skip_modules=["classifier"])
    stock, fused = stock_and_fused(peft.get_peft_model(model, lora(task_type="SEQ_CLS", init_lora_weights=False)))
    mask = (torch.arange(24) < torch.tensor([[24], [5], [11]])).long()
    batch = plain(3, 24) | {"attention_mask": mask, "labels": torch.tensor([0, 1, 0])}
    assert_same(step(fused.train(), batch), step(stock.train(), batch), floor=1e-6)
    report = fusedlm.report(fused)
    assert report.fused_calls[operation] == 2 and report.skipped[operation] > 0.4 and not report.fallbacks
