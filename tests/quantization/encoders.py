"""Tiny encoders of every supported kind, and batches for them."""

import pytest
import torch
import transformers

from fusedlm.quantization import QATCalibrate

VOCAB = 50
_COMMON = {"vocab_size": VOCAB, "max_position_embeddings": 24, "pad_token_id": 0}
_BERT = {**_COMMON, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_RELATIVE = {**_BERT, "pooler_hidden_size": 16, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
# By name: the model type and its settings.
ENCODERS = {
    "bert": ("bert", _BERT),
    "roberta": ("roberta", _BERT),
    "electra": ("electra", {**_BERT, "embedding_size": 8}),
    "distilbert": ("distilbert", {**_COMMON, "dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}),
    "albert": ("albert", {**_BERT, "embedding_size": 8}),
    "deberta": ("deberta", _RELATIVE),
    "deberta-v2": ("deberta-v2", {**_RELATIVE, "conv_kernel_size": 3}),
    "deberta-talking": (
        "deberta",
        {**_RELATIVE, "talking_head": True, "pos_att_type": ["p2c"], "max_relative_positions": 6},
    ),
    "deberta-v3": ("deberta-v2", {**_RELATIVE, "share_att_key": True, "position_buckets": 6, "legacy": False}),
}
CLASSIFIER, MASKED = transformers.AutoModelForSequenceClassification, transformers.AutoModelForMaskedLM


def slow_except(*quick):
    """Runs a test on each kind of encoder, but by default only on these."""
    names = [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in ENCODERS]
    return pytest.mark.parametrize("name", names)


def build(name="bert", auto=CLASSIFIER, **settings):
    """The same weights each time, and none of the zeros, ones and tiny values that would hide a fault."""
    model_type, base = ENCODERS[name]
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **{**base, **settings}))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            mean, std = (0, parameter.size(-1) ** -0.5) if parameter.ndim > 1 else (0.8 * key.endswith("weight"), 0.2)
            parameter.normal_(mean, std, generator=generator)
    return model.eval()


def batch(lengths=(9, 5, 7), width=None, device="cpu", seed=0):
    """Padded on the right. The real tokens do not depend on the width."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.zeros(mask.shape, dtype=torch.long)
    tokens[mask] = torch.randint(1, VOCAB, (sum(lengths),), generator=generator)
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def calibrate(model, batches=None, **options):
    batches = [batch(seed=seed) for seed in range(3)] if batches is None else batches
    return QATCalibrate(**options, progress=False).calibrate(model, batches)


def logits(model, inputs=None):
    with torch.no_grad():
        return model(**(inputs or batch(device=model.device))).logits
