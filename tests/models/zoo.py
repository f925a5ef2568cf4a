"""The models and batches of the parity tests: a name, a model, its data and its loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download

SMOLLM, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
VOCAB = 211
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-2,  # large enough to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
SMALL_GPT2 = {
    "vocab_size": VOCAB,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 128,
    "layer_norm_epsilon": 1e-2,
    "attn_pdrop": 0.0,
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# ColossalAI's zoo entry: head size 8, no grouping, and the full vocabulary of 151,936.
COLOSSAL_QWEN2 = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_window_layers": 4,
    "pad_token_id": 0,
}


def randomise(model):
    """Unit norm weights and zero biases would hide a dropped term, and tiny weights a wrong mask."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter.size(-1) ** -0.5)
            else:
                parameter.normal_(mean=0.0 if name.endswith("bias") else 0.8, std=0.2)
    return model


def build(model_type, auto=transformers.AutoModelForCausalLM, base=None, **settings):
    base = base or (SMALL_GPT2 if model_type == "gpt2" else SMALL)
    config = transformers.AutoConfig.for_model(model_type, **{**base, **settings})
    return randomise(auto.from_config(config))


def save_on_bytes(model_type, folder):
    """A small checkpoint with a tokenizer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    build(model_type, vocab_size=260).save_pretrained(folder)


@functools.cache
def _download(name):
    try:
        return snapshot_download(
            name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*"
        )
    except Exception:  # which one depends on the HTTP client and on how the network is missing
        return None


def checkpoint(name):
    return _download(name) or pytest.skip(f"{name} cannot be downloaded")


def plain(batch=2, length=19):
    tokens = torch.randint(1, VOCAB, (batch, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def padded():
    """A full row, then padding on the right, on the left and in the middle."""
    batch = plain(4)
    mask = torch.ones(4, 19, dtype=torch.long)
    mask[1, 11:] = mask[2, :7] = mask[3, 5:8] = 0
    # A padded position has no defined output, so it may neither be a label nor predict one.
    batch["labels"][(mask == 0) | (mask.roll(1, -1) == 0)] = -100
    return {**batch, "attention_mask": mask}


def left_padded(device="cpu"):
    """A prompt to generate from."""
    tokens = plain(2, 9)["input_ids"].to(device)
    mask = torch.ones_like(tokens)
    mask[0, :7] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def packed():
    lengths = [(3, 1, 9, 6), (12, 7)]
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    batch = plain()
    batch["labels"][positions == 0] = -100
    return {**batch, "position_ids": positions, "use_cache": False}


def eight_tokens():
    tokens = torch.randint(18839, (2, 8))
    tokens[0, 3] = 0  # the pad id, which is also a real label
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def eight_labelled_tokens():
    batch = eight_tokens()
    return {**batch, "labels": batch["input_ids"].clone()}


LLAMA_LIKE = frozenset({"rms_norm", "rope", "rope_tables", "attention", "swiglu"})
LOSSES = frozenset({"fused_linear_cross_entropy", "cross_entropy"})
GPT2_LIKE = frozenset({"layer_norm", "gelu", "attention"}) | LOSSES
GEMMA_LIKE = LLAMA_LIKE - {"swiglu"} | {"geglu"} | LOSSES


@dataclass(frozen=True)
class Entry:
    model_type: str
    settings: dict = field(default_factory=dict)
    data: Callable = plain
    loss: Callable = lambda output: output.loss
    fused: frozenset = LLAMA_LIKE | LOSSES  # exactly what the report must list as fused, at leaf depth
    layer_depth: bool = True  # and whether it must list `layer` too, if that is switched on

    def model(self):
        return build(self.model_type, **self.settings)

    def operations(self, fuse_layers=True):
        return self.fused | {"layer"} if fuse_layers and self.layer_depth else self.fused


WINDOWED = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
SOFTCAPPED = {"sliding_window": 4, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 1.5}

ZOO = {
    "qwen2": Entry(
        "qwen2",
        {"base": COLOSSAL_QWEN2, "auto": transformers.AutoModel},
        eight_tokens,
        lambda output: output["last_hidden_state"].mean(),
        LLAMA_LIKE,
    ),
    "qwen2_for_causal_lm": Entry("qwen2", {"base": COLOSSAL_QWEN2}, eight_labelled_tokens),
    "qwen2_for_sequence_classification": Entry(
        "qwen2",
        {"base": COLOSSAL_QWEN2, "auto": transformers.AutoModelForSequenceClassification},
        eight_tokens,
        lambda output: output["logits"].mean(),
        LLAMA_LIKE,
    ),
    "qwen2_grouped": Entry("qwen2"),
    "qwen2_padded": Entry("qwen2", data=padded),
    "qwen2_packed": Entry("qwen2", data=packed),
    "qwen2_windowed_packed": Entry("qwen2", WINDOWED, packed),
    "qwen3": Entry("qwen3", {"head_dim": 24}),
    "llama": Entry("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama_one_kv_head_tied": Entry("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "llama_padded": Entry("llama", data=padded),
    "llama_packed": Entry("llama", data=packed),
    "llama_exact_gelu": Entry("llama", {"hidden_act": "gelu"}, fused=GEMMA_LIKE),
    "llama_relu": Entry("llama", {"hidden_act": "relu"}, fused=GEMMA_LIKE - {"geglu"}, layer_depth=False),
    "gpt2": Entry("gpt2", {"scale_attn_by_inverse_layer_idx": True}, fused=GPT2_LIKE),
    "gpt2_padded": Entry("gpt2", data=padded, fused=GPT2_LIKE),
    "gpt2_packed": Entry("gpt2", data=packed, fused=GPT2_LIKE),
    "mistral_windowed_padded": Entry("mistral", {"sliding_window": 4}, padded),
    "gemma2_softcapped": Entry("gemma2", {**SOFTCAPPED, "query_pre_attn_scalar": 4}, fused=GEMMA_LIKE),
    "granite_scaled": Entry("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.4}),
    "phi3_one_projection_partial_rope": Entry("phi3", {"partial_rotary_factor": 0.5}),
    "cohere_interleaved": Entry(
        "cohere",
        {"logit_scale": 0.5},
        fused=LLAMA_LIKE - {"rms_norm", "rope_tables"} | {"layer_norm"} | LOSSES,
        layer_depth=False,
    ),
    "phi_head_bias": Entry("phi", fused=GPT2_LIKE | {"rope", "rope_tables"}, layer_depth=False),
    "mixtral_router_loss": Entry(
        "mixtral",
        {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0},
        fused=LLAMA_LIKE | LOSSES | {"experts"},
        layer_depth=False,
    ),
}
