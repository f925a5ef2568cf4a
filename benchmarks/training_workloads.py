"""Models at their published sizes with random weights, and the training benchmark's rows and batches."""

from __future__ import annotations

from dataclasses import dataclass, replace
from random import Random
from typing import Any

import tokenizers
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

Batch = dict[str, Tensor]


def _decoder(
    kind: str, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int, tied: bool = True
) -> dict[str, Any]:
    return {
        "model_type": kind,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": hidden // heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
    }


_DELTA_NETS = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
_QWEN3_EXPERTS = {"head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128, "norm_topk_prob": True}
_GPT_OSS = {"head_dim": 64, "num_local_experts": 32, "max_position_embeddings": 131072}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
MODELS: dict[str, dict[str, Any]] = {
    "Llama-3.2-1B": _decoder("llama", 2048, 8192, 16, 32, 8, 128256),
    "Qwen2.5-0.5B": _decoder("qwen2", 896, 4864, 24, 14, 2, 151936),
    "Qwen3-1.7B": _decoder("qwen3", 2048, 6144, 28, 16, 8, 151936),
    "Llama-3-8B": _decoder("llama", 4096, 14336, 32, 32, 8, 128256, tied=False),
    "OLMo-2-1B": _decoder("olmo2", 2048, 8192, 16, 16, 16, 100352, tied=False),
    "Qwen3.5-0.8B": _decoder("qwen3_5_text", 1024, 3584, 24, 8, 2, 248320) | _DELTA_NETS,
    "Qwen3.5-2B": _decoder("qwen3_5_text", 2048, 6144, 24, 8, 2, 248320) | _DELTA_NETS,
    "Qwen3-30B-A3B": _decoder("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, tied=False) | _QWEN3_EXPERTS,
    "gpt-oss-20b": _decoder("gpt_oss", 2880, 2880, 24, 64, 8, 201088, tied=False) | _GPT_OSS,
    "SmolLM2-135M": _decoder("llama", 576, 1536, 30, 9, 3, 49152),
    "Gemma-2-2B": {"model_type": "gemma2"},
    "GPT-2": {"model_type": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
_SHALLOW = {"num_hidden_layers": 2, "vocab_size": 1024, "bos_token_id": 1, "eos_token_id": 2}
_SHALLOW |= {"full_attention_interval": 2}  # so that a hybrid has a layer of each kind
_NARROW = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "moe_intermediate_size": 16,
}


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    length: int
    note: str = ""
    padded: bool = False  # on the right, with lengths evenly from an eighth of `length` to all of it
    packed: bool = False  # four times 4 + 2 + 1 + 1 thirty-seconds of `length`
    varying: bool = False  # no two steps have the same length
    lora: bool = False
    skewed: bool = False  # routers favour their first experts
    layers: int | None = None  # if the model is cut short
    float32: bool = False  # the weights; GEMMs are in bfloat16 all the same
    checkpointing: bool = False
    extras: tuple[str, ...] = ()  # contenders that are shown for information
    fills_the_card: bool = False  # so it waits until the other rows' processes have gone
    device: str = "cuda"
    resized: dict[str, int] | None = None

    @property
    def title(self) -> str:
        cut = f", {self.layers} layers" if self.layers else ""
        return f"{self.model}{cut}, {self.batch} x {self.length}" + (self.note and f", {self.note}")

    @property
    def has_experts(self) -> bool:
        return not {"num_experts", "num_local_experts"}.isdisjoint(MODELS[self.model])

    def shallow(self) -> Workload:
        """Two layers of the same shapes, which compile to the same kernels, and little memory."""
        return replace(self, resized=(self.resized or {}) | _SHALLOW)

    def tiny(self) -> Workload:
        return replace(self, length=32, device="cpu", resized=_SHALLOW | _NARROW)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.lora or self.float32)

    def config(self) -> Any:
        """Without a cache, which costs the peers time and keeps their packed documents from being separated."""
        cut = {"num_hidden_layers": self.layers} if self.layers else {}
        return AutoConfig.for_model(**MODELS[self.model] | cut | (self.resized or {}), use_cache=False)

    def build(self) -> nn.Module:
        dtype = torch.float32 if self.float32 else torch.bfloat16
        torch.manual_seed(0)
        with torch.device(self.device):
            model = AutoModelForCausalLM.from_config(self.config(), dtype=dtype)  # sdpa, if the model has it
            for router in (part for part in model.modules() if self.skewed and "Router" in type(part).__name__):
                router.weight.data *= torch.arange(1, len(router.weight) + 1)[:, None] ** -0.25
            if self.checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            if self.lora:
                import peft

                # The usual start has a factor of zeros, which a GPU multiplies faster than real data.
                of_experts = {"target_modules": r".*\.[qkvo]_proj", "target_parameters": STACKS}
                targets = of_experts if self.has_experts else {"target_modules": "all-linear"}
                lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, **targets, init_lora_weights=False)
                model = peft.get_peft_model(model, lora)
        return model.train()

    def batches(self, vocab: int) -> list[Batch]:
        """Steps take these in turn."""
        lengths = range(self.length * 3 // 4, self.length * 5 // 4 + 1) if self.varying else [self.length]
        torch.manual_seed(1)
        with torch.device(self.device):
            return [self._batch(vocab, length) for length in Random(0).sample(lengths, len(lengths))]

    def _batch(self, vocab: int, length: int) -> Batch:
        tokens = torch.randint(vocab, (self.batch, length))
        if self.padded:
            real = torch.arange(length) < torch.linspace(length // 8, length, self.batch).round()[:, None]
            return {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.where(real, -100)}
        if self.packed:
            positions = torch.cat([torch.arange(length * share // 32) for share in (4, 2, 1, 1) * 4])[None]
            return {"input_ids": tokens, "position_ids": positions, "labels": tokens.where(positions > 0, -100)}
        return {"input_ids": tokens, "labels": tokens}


def make_tokenizer(vocab: int) -> Any:
    """Each word is a token."""
    names = ["<pad>", "<unk>", "<eos>", *(f"w{token}" for token in range(3, vocab))]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: at for at, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


WORKLOADS = {
    "1": Workload("Llama-3.2-1B", 4, 2048),
    "2": Workload("Qwen2.5-0.5B", 8, 2048),
    "3": Workload("Qwen3-1.7B", 4, 2048),
    "4": Workload("Llama-3-8B", 1, 4096),
    "5": Workload("Gemma-2-2B", 2, 4096, fills_the_card=True),
    "6": Workload("GPT-2", 16, 1024),
    "7": Workload("Llama-3.2-1B", 8, 2048, "padded", padded=True, extras=("fusedlm-cache",)),
    "8": Workload("Llama-3.2-1B", 1, 8192, "packed", packed=True),
    "9": Workload("Llama-3.2-1B", 4, 2048, "LoRA", lora=True),
    "10": Workload("Llama-3.2-1B", 4, 2048, "fp32 weights", float32=True),
    "11": Workload("Qwen2.5-0.5B", 1, 512, extras=("compile-graph",)),
    "11v": Workload("Qwen2.5-0.5B", 1, 512, "varying", varying=True),
    "12": Workload("OLMo-2-1B", 4, 2048),
    "13": Workload("Qwen3.5-2B", 4, 2048),
    "14": Workload("Qwen3.5-2B", 8, 2048, "padded", padded=True, fills_the_card=True),
    "17": Workload("Qwen3-30B-A3B", 4, 2048, layers=12, fills_the_card=True),
    "17s": Workload("Qwen3-30B-A3B", 4, 2048, "skewed", layers=12, skewed=True, fills_the_card=True),
    "18": Workload("Qwen3-30B-A3B", 4, 2048, "LoRA", layers=12, lora=True, fills_the_card=True),
    "19": Workload("gpt-oss-20b", 2, 2048, layers=6, fills_the_card=True),
    "trainer": Workload("Llama-3.2-1B", 4, 2048, "Trainer", float32=True, checkpointing=True),
    "context": Workload("Llama-3.2-1B", 1, 8192, checkpointing=True),
}
