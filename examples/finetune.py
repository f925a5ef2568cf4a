"""Fine-tunes a causal language model with transformers.Trainer, stock and then fused, and prints both loss curves.

    python examples/finetune.py
    python examples/finetune.py --model distilbert/distilgpt2 --text my_corpus.txt --steps 100

The default text is the Python language reference, which comes with Python. Trainer needs `pip install accelerate`.
"""

from __future__ import annotations

import argparse
import gc
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

from fusedlm import AutoFusedForCausalLM, report


@dataclass
class Run:
    losses: list[float]
    seconds: float
    report: str


def make_dataset(options: argparse.Namespace) -> list[dict[str, list[int]]]:
    """The text, cut into blocks of equal length."""
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if len(tokens) < options.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --length {options.length}")
    blocks = [tokens[end - options.length : end] for end in range(options.length, len(tokens) + 1, options.length)]
    return [{"input_ids": block, "labels": block} for block in blocks]


def train(loader: type[AutoModelForCausalLM], dataset: list[dict[str, list[int]]], options: argparse.Namespace) -> Run:
    # Fused dropout draws other masks than stock's, so the curves match only without it. GPT-2 has it on.
    config = AutoConfig.from_pretrained(options.model)
    config.update({name: 0.0 for name in config.to_dict() if name.endswith(("_pdrop", "_dropout"))})
    model = loader.from_pretrained(options.model, config=config, dtype=torch.float32)

    with tempfile.TemporaryDirectory() as output_dir:
        arguments = TrainingArguments(
            output_dir,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            gradient_accumulation_steps=options.accumulation,
            learning_rate=options.learning_rate,
            use_cpu=options.device == "cpu",
            bf16=options.device == "cuda",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=dataset)
        trainer.remove_callback(PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
    return Run([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds, str(report(model)))


def main(argv: list[str] | None = None) -> tuple[Run, Run]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args(argv)

    dataset = make_dataset(options)
    stock = train(AutoModelForCausalLM, dataset, options)
    gc.collect()
    fused = train(AutoFusedForCausalLM, dataset, options)  # the only difference

    print(f"{fused.report}\n\n{'step':>4}{'stock':>10}{'fused':>10}")
    for step, losses in enumerate(zip(stock.losses, fused.losses, strict=True), start=1):
        print(f"{step:4}{losses[0]:10.5f}{losses[1]:10.5f}")
    print(f"time{stock.seconds:9.1f}s{fused.seconds:9.1f}s")
    return stock, fused


if __name__ == "__main__":
    main()
