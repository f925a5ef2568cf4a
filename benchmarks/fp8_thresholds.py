"""Times `fp8=True` where it gains least: at each smallest batch for which it puts more of a model's halves in FP8."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from timing import TINY_HELP, describe_machine, interleaved, print_table
from torch import nn
from training_contenders import Fused
from training_workloads import Workload

import fusedlm

LENGTH, MOST_TOKENS = 1024, 32768
MODELS = [Workload(name, 1, LENGTH) for name in ("GPT-2", "Qwen2.5-0.5B", "Llama-3.2-1B", "Qwen3-1.7B", "Qwen3.5-2B")]
MODELS += [Workload("Gemma-2-2B", 1, LENGTH), Workload("Llama-3-8B", 1, LENGTH, layers=8)]
USES = {
    "plain": lambda workload: workload,
    "LoRA": functools.partial(replace, lora=True),
    "fp32 weights, checkpoints": functools.partial(replace, float32=True, checkpointing=True),
    "evaluation": lambda workload: workload,
}


def halves_in_fp8(contender: Fused) -> int:
    before = fusedlm.report(contender.model).fused_calls.get("fp8", 0)
    evaluate(contender)
    return fusedlm.report(contender.model).fused_calls.get("fp8", 0) - before


def evaluate(contender: Fused) -> None:
    with torch.no_grad(), contender.workload.autocast():
        contender.criterion(next(contender.batches))


def thresholds(workload: Workload, stock: nn.Module, use: str, repeats: int) -> Iterator[tuple[int, float]]:
    """The tokens, and how many times as fast FP8 is there."""
    contenders = {name: Fused(stock, replace(workload, fp8=name == "fp8")) for name in ("fp8", "bf16")}
    take = evaluate if use == "evaluation" else Fused.step
    steps = {name: functools.partial(take, contender) for name, contender in contenders.items()}
    halves, most = 0, 2 * workload.config().num_hidden_layers
    while halves < most and (tokens := workload.batch * workload.length) <= MOST_TOKENS:
        for contender in contenders.values():
            contender.feed(workload)
        before, halves = halves, halves_in_fp8(contenders["fp8"])
        if halves > before:
            seconds = interleaved(steps, device=workload.device, repeats=repeats, warm_up=3)
            yield tokens, seconds["bf16"] / seconds["fp8"]
        workload = replace(workload, batch=2 * workload.batch)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="timings of each precision, whose median counts")
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    options = parser.parse_args(arguments)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny runs on the CPU")
    print(describe_machine("cpu" if options.tiny else "cuda"), end="\n\n")

    rows = []
    for model in [MODELS[2].tiny()] if options.tiny else MODELS:
        rows.append([model.model + f", {model.layers} layers" * bool(model.layers)])
        for use, adapt in USES.items():
            found = thresholds(workload := adapt(model), workload.build(), use, options.repeats)
            rows[-1].append("; ".join(f"{tokens}: {ratio:.2f}" for tokens, ratio in found) or "in 16 bits")
    print_table(["Tokens: FP8's speed over bf16's", *USES], rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
