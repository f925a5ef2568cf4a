"""Trains a small Llama in bfloat16, and tells whether fusedlm's losses track eager's as closely as sdpa's do.

A token either follows from the one before it, by a fixed random table, or repeats the one before that, which takes
attention to learn. Every other batch is padded.
"""

from __future__ import annotations

import argparse
import copy
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from timing import TINY_HELP, describe_machine, print_table
from torch import Tensor, nn
from training_workloads import Batch
from transformers import LlamaConfig, LlamaForCausalLM

import fusedlm

# Two runs that differ only in rounding drift apart at random, so equal closeness is judged within this factor.
ALLOWED = 2.0


def batches(steps: int, rows: int, length: int, vocab: int) -> list[Batch]:
    count = steps * rows
    table, tokens = torch.randint(vocab, (vocab, 2)), torch.randint(vocab, (count, length))
    for position in range(2, length):
        successor = table[tokens[:, position - 1], torch.randint(2, (count,))]
        tokens[:, position] = successor.where(torch.rand(count) < 0.7, tokens[:, position - 2])
    real = (torch.arange(length) < torch.randint(length // 8, length + 1, (count, 1))).view(steps, rows, length)
    real[::2] = True
    return [
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
        for ids, mask in zip(tokens.view_as(real), real, strict=True)
    ]


def train(model: nn.Module, data: list[Batch]) -> Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=len(data) // 10)
    losses = []
    for batch in data:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def curves(seed: int, steps: int, tiny: bool) -> dict[str, Tensor]:
    """Each contender's losses, from the same weights and data."""
    hidden, layers, vocab, rows, length = (64, 1, 32, 4, 32) if tiny else (512, 4, 4096, 16, 512)
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers, "vocab_size": vocab}
    torch.manual_seed(seed)
    with torch.device("cpu" if tiny else "cuda"):
        sdpa = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2)).bfloat16()
        data = batches(steps, rows, length, vocab)
    eager, fused = copy.deepcopy(sdpa), fusedlm.patch_model(copy.deepcopy(sdpa))
    eager.set_attn_implementation("eager")
    return {name: train(model, data) for name, model in {"eager": eager, "sdpa": sdpa, "fusedlm": fused}.items()}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every loss to this file")
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    options = parser.parse_args(arguments)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny runs on the CPU")
    print(describe_machine("cpu" if options.tiny else "cuda"), end="\n\n")

    runs = [curves(seed, options.steps, options.tiny) for seed in range(options.seeds)]
    losses = {name: torch.stack([run[name] for run in runs]).double() for name in runs[0]}
    gaps = {name: (curve - losses["eager"]).abs() for name, curve in losses.items()}
    if options.json:
        options.json.write_text(json.dumps({name: curve.tolist() for name, curve in losses.items()}))
    figures = {
        name: (curve[:, 0].mean(), curve[:, -10:].mean(), gaps[name].mean(), gaps[name].max())
        for name, curve in losses.items()
    }
    title = f"Loss, {options.steps} steps, {options.seeds} seeds"
    print_table(
        [title, "first", "mean of the last ten", "mean gap to eager", "largest gap"],
        [[name, *(f"{figure:.4f}" for figure in row)] for name, row in figures.items()],
    )
    ratio = (gaps["fusedlm"].mean() / gaps["sdpa"].mean()).item()
    print(f"fusedlm's mean gap is {ratio:.2f} times sdpa's: {'within' if ratio <= ALLOWED else 'NOT within'} {ALLOWED}")
    return 0 if ratio <= ALLOWED else 1


if __name__ == "__main__":
    sys.exit(main())
