"""Times LoRA over packed experts on a GPU: all of Qwen3-30B-A3B in NF4, and of gpt-oss-20b in MXFP4.

Attention and the experts have adapters of rank 8, and every layer is checkpointed. The weights are random. So that no
disk needs the whole checkpoint, two layers are loaded as users load them, and then copied to the full depth.
"""

from __future__ import annotations

import argparse
import copy
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import peft
import torch
import transformers
from timing import TINY_HELP, describe_machine, interleaved, print_table
from training_workloads import MODELS, STACKS, Workload

import fusedlm

LOADED_LAYERS = 2  # gpt-oss has two kinds
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def save_in_mxfp4(model: Any, folder: str) -> None:
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith(tuple(STACKS))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.save_pretrained(folder, state_dict=tensors)


def load(workload: Workload) -> Any:
    short = replace(workload, resized=(workload.resized or {}) | {"num_hidden_layers": LOADED_LAYERS}).build()
    with tempfile.TemporaryDirectory() as folder:
        if short.config.model_type == "gpt_oss":
            save_in_mxfp4(short, folder)
            options: dict[str, Any] = {"keep_mxfp4": True}
        else:
            short.save_pretrained(folder)
            settings = transformers.BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=torch.bfloat16)
            options = {"quantization_config": settings, "quantize_experts": True}
        model = fusedlm.AutoFusedForCausalLM.from_pretrained(folder, device_map={"": workload.device}, **options)

    layers, whole = model.model.layers, workload.config()
    for number in range(LOADED_LAYERS, whole.num_hidden_layers):
        layers.append(copy.deepcopy(layers[number % LOADED_LAYERS], {id(model.config): model.config}))
        layers[-1].self_attn.layer_idx = number
    model.config.update({name: value for name, value in whole.to_dict().items() if "layer" in name})
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig("CAUSAL_LM", r=8, target_modules=r".*\.[qkvo]_proj", target_parameters=STACKS)
    model = peft.get_peft_model(model, lora)
    for factor in (each for each in model.parameters() if each.requires_grad):  # a GPU multiplies zeros faster
        torch.nn.init.normal_(factor, std=0.01)
    return fusedlm.patch_model(model).train()


def measure(workload: Workload) -> list[str]:
    """The peak includes the weights and AdamW's state."""
    model = load(workload)
    (batch,) = workload.batches(model.config.vocab_size)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.0)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(workload.device, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()

    step()
    optimizer.step()
    if workload.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = interleaved({"step": step}, device=workload.device, repeats=5, warm_up=1)["step"]
    print(fusedlm.report(model).summary, end="\n\n")
    return [workload.title, f"{seconds * 1e3:.1f}", f"{torch.cuda.max_memory_allocated() / 2**30:.2f}"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    is_tiny = parser.parse_args(arguments).tiny
    workloads = [Workload(name, 1, 2048) for name in MODELS if Workload(name, 1, 1).has_experts]
    workloads = [each.tiny() if is_tiny else each for each in workloads]
    print(describe_machine(workloads[0].device), end="\n\n")
    print_table(["Forward and backward", "ms", "peak GiB"], map(measure, workloads))


if __name__ == "__main__":
    main()
