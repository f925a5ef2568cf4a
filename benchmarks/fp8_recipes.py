"""Compares recipes for FP8 training: how fast a layer's bare GEMMs are, and how far a real model's gradients move.

The first needs a Hopper GPU, and runs torch's own FP8 GEMMs. The second simulates the rounding, on any device.
`experts` is like the first, for a layer of experts, and adds the least that their casts would take.
"""

from __future__ import annotations

import argparse
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from experts import SHAPES, TOKENS
from fp8_curves import CHECKPOINT, real_text
from timing import TINY_HELP, describe_machine, interleaved, print_table
from torch import Tensor, nn
from training_workloads import MODELS, Workload
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedlm

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
Rounding = Callable[[Tensor, torch.dtype, str], Tensor]  # of an operand, whose GEMM sums along its rows

# ---- Speed ----


def gemms(m: int, n: int, k: int) -> dict[str, Callable[[], object]]:
    a, b = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
    ones = functools.partial(torch.ones, device="cuda")
    in_fp8 = functools.partial(torch._scaled_mm, (32 * a).to(E4M3), (32 * b).to(E4M3).T, out_dtype=a.dtype)
    return {
        "bfloat16": lambda: a @ b.T,
        "tensor, fast sums": functools.partial(in_fp8, ones(()), ones(()), use_fast_accum=True),
        "tensor": functools.partial(in_fp8, ones(()), ones(())),
        "row, fast sums": functools.partial(in_fp8, ones(m, 1), ones(1, n), use_fast_accum=True),
        "row": functools.partial(in_fp8, ones(m, 1), ones(1, n)),
        "block": functools.partial(in_fp8, ones(k // 128, m).T, ones(n // 128, k // 128).T),
    }


def print_speeds() -> None:
    rows, total = [], Counter[str]()
    for model, tokens in (("Llama-3.2-1B", 8192), ("Llama-3-8B", 4096)):
        total.clear()
        width, inner, kv = (MODELS[model][name] for name in ("hidden_size", "intermediate_size", "head_dim"))
        kv *= MODELS[model]["num_key_value_heads"]
        for n, k in ((width + 2 * kv, width), (width, width), (2 * inner, width), (width, inner)):
            for shape in ((tokens, n, k), (tokens, k, n), (n, k, tokens)):
                calls = 1 + int(6e12 / (tokens * n * k))  # about 10 ms
                total.update(interleaved(gemms(*shape), device="cuda", repeats=3, inner=calls))  # type: ignore[arg-type]
        rows.append([f"{model}, {tokens} tokens", *(f"{seconds * 1e3:.2f}" for seconds in total.values())])
    print_table(["A layer's 12 GEMMs, ms, by scale", *total], rows)


# ---- Experts ----


def grouped_gemms(n: int, k: int, ends: Tensor) -> dict[str, tuple[Callable[[], object], Callable[[], object]]]:
    """In bfloat16 and in FP8, for experts of [n, k]. Without a GPU the latter only checks its arguments."""
    experts, rows, device = len(ends), int(ends[-1]), ends.device if ends.is_cuda else "meta"
    shapes = (rows, k), (experts, n, k), (rows, n)
    x, weight, dy = (torch.randn(shape, device=ends.device, dtype=torch.bfloat16) for shape in shapes)

    def both(a: Tensor, b: Tensor) -> tuple[Callable[[], object], Callable[[], object]]:
        is_long = b.dim() == 2  # a weight's gradient, whose operands have scales for each expert
        sizes = [(experts * len(a),), (experts * b.size(1),)] if is_long else [(len(a),), (experts, b.size(2))]
        scales = [torch.ones(size, device=device) for size in sizes]
        a8, b8 = ((32 * each).contiguous().to(device, E4M3) for each in (a, b.mT))
        options: dict[str, Any] = {"offs": ends.to(device), "out_dtype": a.dtype, "use_fast_accum": not is_long}
        return (
            lambda: torch._grouped_mm(a, b, offs=ends),
            lambda: torch._scaled_grouped_mm(a8, b8.mT, scales[0], scales[1], **options),
        )

    return {"forward": both(x, weight.mT), "input's gradient": both(dy, weight), "weight's gradient": both(dy.T, x)}


def copy_moving(size: int, device: str) -> Callable[[], object]:
    source, target = torch.ones(2, size // 8, device=device)
    return lambda: target.copy_(source)


def print_experts(device: str, tokens: int, width: int, inner: int, experts: int, top_k: int) -> None:
    """Tokens are routed at random. FP8 needs each expert to have a multiple of 16 rows, and at least 16."""
    counts = torch.rand(tokens, experts).topk(top_k).indices.flatten().bincount(minlength=experts)
    ends = ((counts + 8) // 16 * 16).clamp(min=16).cumsum(0).to(device, torch.int32)
    times: dict[str, tuple[float, ...]] = {}
    timed = functools.partial(interleaved, device=device, repeats=5, inner=10)
    for linear, n, k in (("Gate and up", 2 * inner, width), ("Down", width, inner)):
        for name, (in_bfloat16, in_fp8) in grouped_gemms(n, k, ends).items():
            times[f"{linear}, {name}"] = tuple(timed({"bfloat16": in_bfloat16, "FP8": in_fp8}).values())

    # A cast reads 2 bytes, and writes 1 in each orientation. A GEMM can gather rows, but not columns.
    casts = {
        "the weights": 4 * experts * 3 * inner * width,
        "the input and the output's gradient": 2 * (3 + top_k) * tokens * width,
        "the activation and gate's and up's gradients": 4 * top_k * tokens * 3 * inner,
    }
    for name, size in casts.items():
        times[f"Casting {name}, as a copy of {size / 1e9:.2f} GB"] = 0, timed({name: copy_moving(size, device)})[name]
    times["In all"] = tuple(map(sum, zip(*times.values(), strict=True)))
    rows = [[name, *(f"{seconds * 1e3:.2f}" if seconds else "" for seconds in pair)] for name, pair in times.items()]
    print_table([f"A layer of experts, {tokens} tokens, ms", "bfloat16", "FP8"], rows)


# ---- Error ----


def _cast(x: Tensor, dtype: torch.dtype, scale: Tensor) -> Tensor:
    scale = scale.clamp(min=2**-60)
    return (x / scale).to(dtype).float() * scale


def by_tensor(x: Tensor, dtype: torch.dtype, role: str) -> Tensor:
    return _cast(x, dtype, x.abs().max() / torch.finfo(dtype).max)


def by_row(x: Tensor, dtype: torch.dtype, role: str) -> Tensor:
    return _cast(x, dtype, x.abs().amax(1, keepdim=True) / torch.finfo(dtype).max)


def by_block(x: Tensor, dtype: torch.dtype, role: str) -> Tensor:
    """1 x 128, and 128 x 128 in a weight."""
    height = 128 if role == "weight" else 1
    blocks = nn.functional.pad(x, (0, -x.size(1) % 128, 0, -len(x) % height))
    blocks = blocks.unflatten(1, (-1, 128)).unflatten(0, (-1, height))
    blocks = _cast(blocks, dtype, blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(dtype).max)
    return blocks.flatten(2).flatten(0, 1)[: len(x), : x.size(1)]


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rounding: Rounding, gradients: torch.dtype, weight: Tensor, x: Tensor) -> Tensor:
        ctx.saved = rounding, gradients, weight, x[0]
        return (rounding(x[0], E4M3, "input") @ rounding(weight, E4M3, "weight").T)[None]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, Tensor, Tensor]:
        rounding, gradients, weight, x = ctx.saved
        dweight = rounding(dy[0].T, gradients, "gradient") @ rounding(x.T, E4M3, "input").T
        return (
            None,
            None,
            dweight,
            (rounding(dy[0], gradients, "gradient") @ rounding(weight.T, E4M3, "weight").T)[None],
        )


def loss_and_gradient(model: Any, tokens: Tensor) -> tuple[float, Tensor]:
    """Of the layers' weights."""
    model.zero_grad()
    (loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
    return loss.item(), torch.cat([p.grad.flatten() for p in model.model.layers.parameters() if p.dim() == 2])


def print_errors(model: Any, tokens: Tensor) -> None:
    def row(name: str) -> list[str]:
        loss, gradient = loss_and_gradient(model, tokens)
        return [name, f"{loss:.4f}", f"{(gradient - exact).square().sum().div(exact.square().sum()).sqrt():.3f}"]

    loss, exact = loss_and_gradient(model, tokens)
    rows = [["float32", f"{loss:.4f}", "0"]]
    fusedlm.patch_model(model, fp8=True)
    rows.append(row("fusedlm"))
    fusedlm.unpatch_model(model)
    recipes = {
        "A scale for each tensor, from its maximum": (by_tensor, E5M2),
        "The same, with E4M3 gradients": (by_tensor, E4M3),
        "For each row, with E4M3 gradients": (by_row, E4M3),
        "For each block, with E4M3 gradients": (by_block, E4M3),
    }
    for name, recipe in recipes.items():
        for linear in (module for module in model.model.layers.modules() if isinstance(module, nn.Linear)):
            linear.forward = functools.partial(Rounded.apply, *recipe, linear.weight)  # type: ignore[method-assign]
        rows.append(row(name))
    print_table([f"Recipe, {tokens.numel()} tokens", "loss", "relative error of the gradient"], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["speed", "experts", "error"])
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    options = parser.parse_args(arguments)
    if options.table != "error" and not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU")
    device = "cpu" if options.table == "error" or options.tiny else "cuda"
    print(describe_machine(device), end="\n\n")
    if options.table == "experts":
        torch.manual_seed(0)
        print_experts(device, *((64, 32, 16, 4, 2) if options.tiny else (TOKENS, *SHAPES["Qwen3-30B-A3B"])))
    elif options.tiny:
        print_errors(Workload("SmolLM2-135M", 1, 32, float32=True).tiny().build(), torch.randint(1024, (1, 32)))
    elif options.table == "speed":
        print_speeds()
    else:
        tokens = AutoTokenizer.from_pretrained(CHECKPOINT)(
            real_text()[-1], return_tensors="pt", verbose=False
        ).input_ids[:, :1024]
        print_errors(AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32), tokens)


if __name__ == "__main__":
    main()
