"""What a patched model must give, in terms that every release of transformers understands."""

import torch
import torch.nn.functional as F
from parity import fused_layers, step
from zoo import build

import fusedlm

# Fully fused in every release.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "mistral": {"sliding_window": 4},
    "gemma": {},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4},
}


def family(name, **settings):
    return build(name, **FAMILIES[name], **settings)


def with_documents_apart(stock, batch):
    """Before 4.53, stock code separates packed documents only in flash attention, or when given a 4-D mask."""
    if "position_ids" not in batch:
        return batch
    document = (batch["position_ids"] == 0).cumsum(-1)
    visible = (document[:, :, None] == document[:, None]).tril()
    if stock.config.model_type == "mistral":
        visible = visible.triu(1 - stock.config.sliding_window)
    hidden = torch.zeros(visible.shape, dtype=stock.dtype).masked_fill(~visible, torch.finfo(stock.dtype).min)
    return batch | {"attention_mask": hidden[:, None]}


def stock_step(stock, batch, **options):
    return step(stock, with_documents_apart(stock, batch), **options)


def token_losses(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")


def fallbacks(model):
    return {operation: " ".join(reasons) for operation, reasons in fusedlm.report(model).fallbacks.items()}


def assert_every_kernel_ran(ran):
    """Forward and backward, in a model of two layers."""
    calls = {"norm": 5, "activation": 2, "attention": 2, "head": 1}
    expected = {f"{kernel}_{way}": count for kernel, count in calls.items() for way in ("forward", "backward")}
    assert {kernel: ran[kernel] for kernel in expected} == expected
    assert ran["rope"] + 2 * fused_layers(ran) == 4
