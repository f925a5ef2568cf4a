"""Times `model(**batch).loss.backward()` on a GPU: `python benchmarks/training.py [ROW ...] [--compile]`.

Models have their published sizes and random bfloat16 weights. Every contender has its own modules over one set of
parameters, so all fit on the GPU together and can take turns.
"""

from __future__ import annotations

import argparse
import copy
import gc
import importlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from contest import parse_rows
from timing import interleaved, print_table
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

import fusedlm


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    length: int
    config: PretrainedConfig


def decoder(
    kind: str, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int, tied: bool
) -> PretrainedConfig:
    return AutoConfig.for_model(
        kind,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=hidden // heads,
        vocab_size=vocab,
        tie_word_embeddings=tied,
        max_position_embeddings=8192,
        use_cache=False,
    )


WORKLOADS = {
    1: Workload("Llama-3.2-1B", 4, 2048, decoder("llama", 2048, 8192, 16, 32, 8, 128256, tied=True)),
    2: Workload("Qwen2.5-0.5B", 8, 2048, decoder("qwen2", 896, 4864, 24, 14, 2, 151936, tied=True)),
    3: Workload("Qwen3-1.7B", 4, 2048, decoder("qwen3", 2048, 6144, 28, 16, 8, 151936, tied=True)),
    4: Workload("Llama-3-8B", 1, 4096, decoder("llama", 4096, 14336, 32, 32, 8, 128256, tied=False)),
}

# A model, and what must be in force while it runs.
Contender = tuple[PreTrainedModel, Callable[[], AbstractContextManager[None]]]


def twin(model: PreTrainedModel) -> PreTrainedModel:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def with_liger(model: PreTrainedModel, **switches: bool) -> Contender:
    """Liger also rebinds names in transformers, for every model. Those changes are confined to this one's steps."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    owners = [importlib.import_module(type(model).__module__), type(model), torch.nn.functional]
    before = [dict(vars(owner)) for owner in owners]
    _apply_liger_kernel_to_instance(model, **switches)
    changes = [
        (owner, name, old[name], value)
        for owner, old in zip(owners, before, strict=True)
        for name, value in vars(owner).items()
        if old.get(name, value) is not value
    ]

    def undo() -> None:
        for owner, name, old, _ in changes:
            setattr(owner, name, old)

    @contextmanager
    def in_force() -> Iterator[None]:
        for owner, name, _, new in changes:
            setattr(owner, name, new)
        yield
        undo()

    undo()
    return model, in_force


def with_compile(model: PreTrainedModel) -> Contender:
    """Each layer and the loss on their own, which beats compiling the whole model."""
    torch._dynamo.reset()
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model, nullcontext


def contenders_for(workload: Workload, compiled: bool) -> dict[str, Contender]:
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(
            workload.config, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).train()
    contenders = {"stock": (stock, nullcontext), "fusedlm": (fusedlm.patch_model(twin(stock)), nullcontext)}
    if find_spec("liger_kernel"):
        contenders["Liger"] = with_liger(twin(stock))
        contenders["Liger, unfused head"] = with_liger(
            twin(stock), fused_linear_cross_entropy=False, cross_entropy=True
        )
    if compiled:
        contenders["compile"] = with_compile(twin(stock))
    return contenders


def step_of(contender: Contender, tokens: torch.Tensor) -> Callable[[], torch.Tensor]:
    model, in_force = contender

    def step() -> torch.Tensor:
        with in_force():
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        model.zero_grad(set_to_none=True)
        return loss.detach()

    return step


def measure(workload: Workload, compiled: bool, profile: bool) -> None:
    torch.manual_seed(0)
    tokens = torch.randint(workload.config.vocab_size, (workload.batch, workload.length), device="cuda")
    steps = {name: step_of(contender, tokens) for name, contender in contenders_for(workload, compiled).items()}

    losses, first_seconds, peaks = {}, {}, {}
    for name, step in steps.items():
        began = time.perf_counter()
        losses[name] = step().item()
        first_seconds[name] = time.perf_counter() - began
        if not abs(losses[name] - losses["stock"]) < 0.01 * losses["stock"]:
            raise SystemExit(f"{name}'s loss is {losses[name]}, but stock's is {losses['stock']}")
        torch.cuda.reset_peak_memory_stats()
        step()
        peaks[name] = torch.cuda.max_memory_allocated()

    seconds = interleaved(steps, device="cuda")
    print_table(
        [
            f"{workload.name}, {workload.batch} x {workload.length}",
            "ms",
            "times stock",
            "peak GiB",
            "first step, s",
            "loss",
        ],
        [
            [
                name,
                f"{s * 1e3:.1f}",
                f"{seconds['stock'] / s:.2f}",
                f"{peaks[name] / 2**30:.1f}",
                f"{first_seconds[name]:.1f}",
                f"{losses[name]:.4f}",
            ]
            for name, s in seconds.items()
        ],
    )
    if profile:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            steps["fusedlm"]().item()
        kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)[:20]
        print_table(
            ["fusedlm's kernels", "calls", "ms"],
            [[k.key[:80], k.count, f"{k.device_time_total / 1e3:.2f}"] for k in kernels],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(f"{row} ({workload.name})" for row, workload in WORKLOADS.items())
    parser.add_argument("--profile", action="store_true", help="list the kernels of fusedlm's step")
    options = parse_rows(parser, list(map(str, WORKLOADS)), names)
    for row in options.rows:
        measure(WORKLOADS[int(row)], options.compile, options.profile)
        gc.collect()  # or this row's weights count towards the next one's peak
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
