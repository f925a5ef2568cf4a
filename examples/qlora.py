"""Trains LoRA adapters on a model in 4 bits with TRL's SFTTrainer, stock and then fused, and prints both loss curves.

    python examples/qlora.py
    python examples/qlora.py --model Qwen/Qwen3-1.7B --text my_corpus.txt --steps 100 --output my-adapter

Each paragraph is a sample. The default text is the Python language reference, which comes with Python.
It needs `pip install bitsandbytes peft trl`.
"""

from __future__ import annotations

import argparse
import gc
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PrinterCallback, set_seed
from trl import SFTConfig, SFTTrainer

from fusedlm import AutoFusedForCausalLM, report


@dataclass
class Run:
    losses: list[float]
    seconds: float
    report: str


def make_dataset(options: argparse.Namespace) -> Dataset:
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]
    if not paragraphs:
        raise SystemExit("the text is empty")
    return Dataset.from_dict({"text": paragraphs})


def train(
    loader: type[AutoModelForCausalLM], dataset: Dataset, options: argparse.Namespace, output: Path | None
) -> Run:
    on_gpu = options.device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = loader.from_pretrained(options.model, quantization_config=nf4, dtype=dtype, device_map={"": options.device})

    with tempfile.TemporaryDirectory() as output_dir:
        arguments = SFTConfig(
            output_dir,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            max_length=options.length,
            learning_rate=options.learning_rate,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        lora = LoraConfig(
            task_type="CAUSAL_LM", r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear"
        )
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        set_seed(0)  # so that both runs start from the same adapters
        trainer = SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
        trainer.remove_callback(PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
    if output:
        trainer.model.save_pretrained(output)  # a plain PEFT adapter, which loads without fusedlm
    return Run([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds, str(report(model)))


def main(argv: list[str] | None = None) -> tuple[Run, Run]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--output", type=Path, help="a folder for the fused run's adapter")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    options = parser.parse_args(argv)

    dataset = make_dataset(options)
    stock = train(AutoModelForCausalLM, dataset, options, None)
    gc.collect()
    fused = train(AutoFusedForCausalLM, dataset, options, options.output)  # the only difference

    print(f"{fused.report}\n\n{'step':>4}{'stock':>10}{'fused':>10}")
    for step, losses in enumerate(zip(stock.losses, fused.losses, strict=True), start=1):
        print(f"{step:4}{losses[0]:10.5f}{losses[1]:10.5f}")
    print(f"time{stock.seconds:9.1f}s{fused.seconds:9.1f}s")
    return stock, fused


if __name__ == "__main__":
    main()
