"""TRL's GRPO on a patched model: `python examples/grpo_trainer.py [--model NAME] [--stock]`.

The reward is the share of digits in a completion. With --stock the model is not patched. The seed is the same, and so
are the rewards, until rounding changes a token.
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import fusedlm

PROMPTS = ["The answer is", "In the year", "It costs about", "Her favourite thing is"]


def digits(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--stock", action="store_true")
    options = parser.parse_args(argv)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if not options.stock:
        fusedlm.patch_model(model)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=options.steps,
            learning_rate=options.learning_rate,
            per_device_train_batch_size=16,  # two prompts, with eight completions each
            max_completion_length=16,
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        data, tokenizer = Dataset.from_dict({"prompt": PROMPTS}), AutoTokenizer.from_pretrained(options.model)
        trainer = GRPOTrainer(model, digits, config, data, processing_class=tokenizer)
        trainer.train()
    rewards = [step["reward"] for step in trainer.state.log_history if "reward" in step]
    print("mean rewards:", *(f"{reward:.3f}" for reward in rewards))
    print(fusedlm.report(model).summary)
    return rewards


if __name__ == "__main__":
    main()
