"""Forward and backward on the CPU, beside the stock code, at the shapes of SmolLM2-135M and Qwen3.5-0.8B.

python benchmarks/cpu.py [ROW ...] [--threads N] [--dtype bfloat16] [--compile]
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from timing import TINY_HELP, describe_machine, interleaved, print_table
from torch import Tensor
from training_workloads import MODELS
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import fusedlm
from fusedlm import functional as fused

CONFIG = AutoConfig.for_model(**MODELS["SmolLM2-135M"])
HYBRID = AutoConfig.for_model(**MODELS["Qwen3.5-0.8B"])
HIDDEN, MLP, HEAD_DIM = CONFIG.hidden_size, CONFIG.intermediate_size, CONFIG.head_dim
HEADS, KV_HEADS = CONFIG.num_attention_heads, CONFIG.num_key_value_heads


@dataclass
class Workload:
    """Two ways to compute the same outputs, and the tensors that each is differentiated by."""

    stock: Callable[[], Sequence[Tensor]]
    fused: Callable[[], Sequence[Tensor]]
    leaves: Sequence[Tensor]
    inner: int = 20


def leaf(*shape: int) -> Tensor:
    return torch.randn(*shape, requires_grad=True)


def heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def attention(length: int) -> Workload:
    q, k, v = (leaf(1, length, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    return Workload(
        lambda: heads_first(F.scaled_dot_product_attention(*heads_first(q, k, v), is_causal=True, enable_gqa=True)),
        lambda: [fused.attention(q, k, v, causal=True)],
        [q, k, v],
        inner=3,
    )


def rms_norm(length: int) -> Workload:
    x, norm = leaf(1, length, HIDDEN), llama.LlamaRMSNorm(HIDDEN)
    return Workload(lambda: [norm(x)], lambda: [fused.rms_norm(x, norm.weight)], [x, norm.weight])


def rope(length: int) -> Workload:
    q, k = leaf(1, length, HEADS, HEAD_DIM), leaf(1, length, KV_HEADS, HEAD_DIM)
    cos, sin = llama.LlamaRotaryEmbedding(CONFIG)(q, torch.arange(length)[None])
    return Workload(
        lambda: heads_first(*llama.apply_rotary_pos_emb(*heads_first(q, k), cos, sin)),
        lambda: fused.rope(q, k, cos, sin),
        [q, k],
    )


def swiglu(length: int) -> Workload:
    gate, up, activation = leaf(1, length, MLP), leaf(1, length, MLP), llama.LlamaMLP(CONFIG).act_fn
    return Workload(lambda: [activation(gate) * up], lambda: [fused.swiglu(gate, up)], [gate, up])


def conv(length: int) -> Workload:
    channels = 3 * HYBRID.linear_num_value_heads * HYBRID.linear_value_head_dim
    x, weight = leaf(1, length, channels), leaf(channels, HYBRID.linear_conv_kernel_dim)
    return Workload(
        lambda: [qwen.causal_conv1d_fn(x.mT, weight, activation="silu").mT],
        lambda: [fused.causal_conv1d(x, weight, activation="silu")[0]],
        [x, weight],
        inner=3,
    )


def delta_rule(length: int) -> Workload:
    shape = 1, length, HYBRID.linear_num_value_heads
    gates = -torch.rand(shape, dtype=torch.float32), torch.rand(shape)
    inputs = [*(leaf(*shape, HYBRID.linear_value_head_dim) for _ in "qkv"), *(x.requires_grad_() for x in gates)]
    return Workload(
        lambda: [qwen.torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]],
        lambda: [fused.chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]],
        inputs,
        inner=1,
    )


def step(length: int, config: Any = CONFIG) -> Workload:
    stock = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.get_default_dtype())
    patched = fusedlm.patch_model(copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()}))
    tokens = torch.randint(config.vocab_size, (1, length))
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return Workload(lambda: [stock(**batch).loss], lambda: [patched(**batch).loss], list(stock.parameters()), inner=1)


def hybrid_step(length: int) -> Workload:
    return step(length, HYBRID)


ROWS = {row.__name__: row for row in (attention, rms_norm, rope, swiglu, step, conv, delta_rule, hybrid_step)}
TITLES = {"attention": "Attention", "rms_norm": "RMSNorm", "rope": "RoPE", "swiglu": "SwiGLU", "step": "A whole step"}
TITLES |= {
    "conv": "Causal convolution",
    "delta_rule": "Gated delta rule",
    "hybrid_step": "A whole step of Qwen3.5-0.8B",
}


def measure(work: Workload, *, repeats: int, with_compile: bool) -> dict[str, float]:
    upstream = [torch.randn(y.shape, dtype=y.dtype) for y in work.stock()]

    def both_passes(forward: Callable[[], Sequence[Tensor]], leaves: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        def run() -> list[Tensor]:
            outputs = forward()
            return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]

        return run

    contenders = {
        "fusedlm": both_passes(work.fused, work.leaves),
        "stock": both_passes(work.stock, work.leaves),
    }
    if with_compile:
        contenders["compile"] = both_passes(torch.compile(work.stock), work.leaves)

    tolerance = 1e-3 if torch.get_default_dtype() == torch.float32 else 0.2
    for ours, theirs in zip(contenders["fusedlm"](), contenders["stock"](), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())
    return interleaved(contenders, device="cpu", repeats=repeats, inner=work.inner)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--length", type=int, default=1024, help="tokens in the sequence")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="also measure torch.compile")
    parser.add_argument("--tiny", action="store_true", help=TINY_HELP)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {list(ROWS)}")
    if args.tiny:
        args.length, args.repeats, CONFIG.num_hidden_layers, CONFIG.vocab_size = 16, 1, 1, 256
        HYBRID.num_hidden_layers, HYBRID.layer_types, HYBRID.vocab_size = 2, HYBRID.layer_types[2:4], 256

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    torch.set_default_dtype(getattr(torch, args.dtype))
    peers = ["stock", "compile"] if args.compile else ["stock"]
    table = []
    for name in args.rows or ROWS:
        seconds = measure(ROWS[name](args.length), repeats=args.repeats, with_compile=args.compile)
        times = [f"{seconds[contender] * 1e3:.2f}" for contender in ["fusedlm", *peers]]
        table.append([TITLES[name], *times, *(f"{seconds[peer] / seconds['fusedlm']:.2f}" for peer in peers)])

    print(describe_machine("cpu"), end="\n\n")
    title = f"ms on the CPU, {args.dtype}, 1 x {args.length} tokens"
    print_table([title, "fusedlm", *peers, *(f"times {peer}" for peer in peers)], table)


if __name__ == "__main__":
    main()
