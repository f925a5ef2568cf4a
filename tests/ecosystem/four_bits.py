"""Loading a checkpoint in NF4, and giving it adapters."""

import torch
import transformers


def in_nf4(folder, loader=transformers.AutoModelForCausalLM, dtype=torch.float32, device="cpu", **settings):
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | settings
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **settings)
    model = loader.from_pretrained(folder, quantization_config=config, device_map={"": device}, dtype=dtype)
    for module in model.modules():
        if hasattr(module, "quant_state"):
            module.support_avx512bf16_for_cpu = False  # or stock's inference would repack it, on some CPUs
    return model


def lora(**settings):
    import peft

    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear"} | settings)
