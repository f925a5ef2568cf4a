"""Times whole steps of TRL's trainers on Qwen3-1.7B with random weights: stock, with Liger, and with fusedlm.

The settings are TRL's defaults: float32 weights under bfloat16 autocast, checkpointing and AdamW. Only the batch and
the longest length are set. Each run has a process, since Liger patches classes. They take turns, alone on the GPU.
"""

import argparse
import gc
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from random import Random
from typing import Any, NamedTuple

import datasets
import peft
import torch
import transformers
import trl
from timing import TINY_HELP, describe_machine, print_table
from training_workloads import Workload, make_tokenizer

import fusedlm

ROWS = {"sft": "SFT, 8 rows", "dpo": "DPO with LoRA, 4 pairs", "grpo": "GRPO, 64 rollouts"}
CONTENDERS = ("stock", "Liger", "fusedlm")
STEPS = {"sft": (3, 6), "dpo": (3, 6), "grpo": (1, 2)}  # to warm up, and to time


class Result(NamedTuple):
    seconds: float
    peak_bytes: int
    first_log: dict[str, float]
    report: str


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def make_trainer(row: str, workload: Workload, **settings: Any) -> Any:
    """Every step of SFT and DPO has the same batch, whose lengths run evenly from an eighth of the longest."""
    vocab, longest, random = workload.config().vocab_size, workload.length, Random(0)
    lengths = torch.linspace(longest // 8, longest, 8).round().int().tolist()
    model = workload.build()
    model.config.use_cache = model.generation_config.use_cache = True  # as published
    parts = {"model": model, "processing_class": make_tokenizer(vocab)}

    def text(tokens: int) -> str:
        return "".join(f"w{random.randrange(3, vocab)} " for _ in range(tokens))

    if row == "sft":
        data = datasets.Dataset.from_list([{"text": text(length - 1)} for length in lengths])
        config = trl.SFTConfig(per_device_train_batch_size=8, max_length=longest, **settings)
        return trl.SFTTrainer(args=config, train_dataset=data, **parts)
    if row == "dpo":
        shared = longest // 16
        answers = [text(length - shared - 1) for length in lengths]
        pairs = [{"prompt": text(shared), "chosen": answers[i], "rejected": answers[i + 4]} for i in range(4)]
        config = trl.DPOConfig(per_device_train_batch_size=4, max_length=longest, **settings)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        return trl.DPOTrainer(args=config, train_dataset=datasets.Dataset.from_list(pairs), peft_config=lora, **parts)

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(tokens[0] % 2) for tokens in completion_ids]

    data = datasets.Dataset.from_list([{"prompt": text(max(length // 16, 1))} for length in lengths])
    config = trl.GRPOConfig(gradient_accumulation_steps=8, max_completion_length=longest // 4, **settings)
    return trl.GRPOTrainer(reward_funcs=reward, args=config, train_dataset=data, **parts)


def measure(row: str, contender: str, workload: Workload) -> Result:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        if contender == "fusedlm":
            fusedlm.apply_monkey_patch(verbose=False)
        (warm_up, timed), on_gpu = STEPS[row], workload.device == "cuda"
        settings = {"output_dir": folder, "max_steps": warm_up + timed, "use_liger_kernel": contender == "Liger"}
        settings |= {"use_cpu": not on_gpu, "save_strategy": "no", "logging_first_step": True, "disable_tqdm": True}
        trainer, clock = make_trainer(row, workload, **settings), Clock()
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
        seconds = statistics.median(end - start for start, end in itertools.pairwise(clock.ends[warm_up - 1 :]))
        peak = torch.cuda.max_memory_allocated() if on_gpu else 0
        return Result(seconds, peak, trainer.state.log_history[0], str(fusedlm.report(trainer.model)))


def measure_in_turn(row: str, contender: str, workload: Workload, everyone: Any, turn: Any) -> Result:
    everyone.wait()  # has finished importing
    with turn:
        result = measure(row, contender, workload)
        print(f"{ROWS[row]}, {contender}: {result.seconds * 1e3:.0f} ms", file=sys.stderr, flush=True)
        gc.collect()
        torch.cuda.empty_cache()  # for the next
    return result


def measure_all(runs: list[tuple[str, str]], workload: Workload) -> dict[tuple[str, str], Result]:
    if len(runs) == 1:  # here, where a profiler can see it
        return {runs[0]: measure(*runs[0], workload)}
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(runs), context) as pool:
        shared = workload, manager.Barrier(len(runs)), manager.Lock()
        futures = {run: pool.submit(measure_in_turn, *run, *shared) for run in runs}
        return {run: future.result() for run, future in futures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}")
    if not options.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU; try --tiny")
    workload = Workload("Qwen3-1.7B", 8, 2048, float32=True)
    workload = replace(workload.tiny(), length=64) if options.tiny else workload
    runs = [
        (row, name)
        for row, name in itertools.product(options.rows or ROWS, options.only)
        if name != "Liger" or (row != "grpo" and not options.tiny and find_spec("liger_kernel"))  # it does not decode
    ]
    if not runs:
        parser.error("Liger is not installed, or has no part in these rows")

    results = measure_all(runs, workload)
    print(f"{describe_machine(workload.device)}, TRL {trl.__version__}\n")
    lines = []
    for (row, name), (seconds, peak, log, report) in results.items():
        margin = f"{log['rewards/margins']:g}" if row == "dpo" else ""
        lines.append([ROWS[row], name, f"{seconds * 1e3:.0f}", f"{peak / 2**30:.1f}", f"{log['loss']:.4f}", margin])
        if name == "fusedlm":
            print(report, end="\n\n")
    print_table(["Step", "", "ms", "peak GiB", "first loss", "first margin"], lines)


if __name__ == "__main__":
    main()
