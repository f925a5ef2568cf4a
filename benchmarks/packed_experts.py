"""The QLoRA benchmark's mixtures of experts: Qwen3-30B-A3B in NF4, and gpt-oss-20b in MXFP4.

So that no disk needs the whole checkpoint, two layers are loaded as users load them, and then copied to the full depth.
"""

from __future__ import annotations

import copy
import sys
from dataclasses import replace
from typing import Any

import peft
import torch
import transformers
from training_workloads import STACKS, Workload

import fusedlm

LOADED_LAYERS = 2  # gpt-oss has two kinds
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
LORA: dict[str, Any] = {"r": 8, "lora_alpha": 16, "target_parameters": STACKS}
LORA |= {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}


def _is_in_mxfp4(workload: Workload) -> bool:
    return workload.config().model_type == "gpt_oss"


def save_checkpoint(workload: Workload, folder: str) -> None:
    """As the model is published: Qwen3 in bfloat16, and gpt-oss with its experts packed."""
    model: Any = replace(workload, resized=(workload.resized or {}) | {"num_hidden_layers": LOADED_LAYERS}).build()
    tensors = model.state_dict()
    if _is_in_mxfp4(workload):
        for name in [name for name in tensors if name.endswith(tuple(STACKS))]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)
        model.config.quantization_config = {"quant_method": "mxfp4"}
    model.save_pretrained(folder, state_dict=tensors)


def _deepened(model: Any, workload: Workload) -> Any:
    layers, whole = model.model.layers, workload.config()
    for number in range(LOADED_LAYERS, whole.num_hidden_layers):
        source = layers[number % LOADED_LAYERS]
        layers.append(copy.deepcopy(source, {id(model.config): model.config}))
        for weight, twin in zip(source.parameters(), layers[-1].parameters(), strict=True):
            vars(twin).update(vars(weight) | vars(twin))  # bitsandbytes' copy drops what a loader has noted on it
        layers[-1].self_attn.layer_idx = number
    model.config.update({name: value for name, value in whole.to_dict().items() if "layer" in name})
    return model


def load(name: str, workload: Workload, folder: str) -> Any:
    if name == "Unsloth":
        loader = sys.modules["unsloth"].FastModel
        options = {"max_seq_length": workload.length, "load_in_4bit": not _is_in_mxfp4(workload)}
        model, _ = loader.from_pretrained(folder, dtype=torch.bfloat16, **options)
        model = loader.get_peft_model(_deepened(model, workload), **LORA, use_gradient_checkpointing="unsloth")
        loader.for_training(model)
        return model
    settings = transformers.BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=torch.bfloat16)
    kept = (
        {"keep_mxfp4": True} if _is_in_mxfp4(workload) else {"quantization_config": settings, "quantize_experts": True}
    )
    model = fusedlm.AutoFusedForCausalLM.from_pretrained(folder, device_map={"": workload.device}, **kept)
    _deepened(model, workload).gradient_checkpointing_enable({"use_reentrant": False})
    return fusedlm.patch_model(peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", **LORA)))
