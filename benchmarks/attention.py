"""Times causal attention on a GPU beside its peers: `python benchmarks/attention.py [ROW ...] [--compile]`."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.deterministic
from contest import Call, Operation, both_directions, passes_of, random, require_agreement, run_rows
from timing import print_table
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fusedlm import _C, functional

TOKENS = 16384
LAYOUTS = {"32/8 heads of 64": (32, 8, 64), "32/8 heads of 128": (32, 8, 128), "8/4 heads of 256": (8, 4, 256)}
attend = partial(functional.attention, causal=True)


def heads_of(layout: str, length: int) -> list[Tensor]:
    heads, kv_heads, dim = LAYOUTS[layout]
    return [random(round(TOKENS / length), length, count, dim) for count in (heads, kv_heads, kv_heads)]


def heads_first(function: Callable[..., Tensor], **options: Any) -> Operation:
    return lambda *qkv: function(*(x.transpose(1, 2) for x in qkv), enable_gqa=True, **options).transpose(1, 2)


def sdpa(backend: SDPBackend, **options: Any) -> Operation:
    return sdpa_kernel(backend)(heads_first(F.scaled_dot_product_attention, is_causal=True, **options))


@contextmanager
def portable_kernels() -> Iterator[None]:
    previous = _C.set_cuda_kernel_family("portable")
    yield
    _C.set_cuda_kernel_family(previous)


@contextmanager
def deterministic() -> Iterator[None]:
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch._C._set_deterministic_algorithms(True)  # the public function takes longer than a kernel
    yield
    torch._C._set_deterministic_algorithms(False)


def ratios(timings: Sequence[dict[str, float]], over: str, under: str, factor: float = 1.0) -> str:
    return " / ".join(f"{factor * seconds[over] / seconds[under]:.2f}" for seconds in timings)


def race(lengths: Sequence[int]) -> None:
    contenders = {
        "fusedlm": attend,
        "cuDNN": sdpa(SDPBackend.CUDNN_ATTENTION),
        "portable": portable_kernels()(attend),
        "FlashAttention-2": sdpa(SDPBackend.FLASH_ATTENTION),
    }
    rows, timings = [], []
    for layout, (heads, _, dim) in LAYOUTS.items():
        for length in lengths:
            inputs = heads_of(layout, length)
            require_agreement(contenders, inputs)
            passes = {name: passes_of(run, inputs) for name, run in contenders.items()}
            passes["portable"] = passes_of(attend, inputs, portable_kernels)
            timings.append(both_directions(passes, 3))
            (forward, backward), teraflop = timings[-1], 2 * TOKENS * heads * length * dim / 1e12
            cells = [f"{teraflop / forward[name]:.0f} / {2.5 * teraflop / backward[name]:.0f}" for name in contenders]
            rows.append([layout, length, *cells])
    print_table(["TFLOP/s forward / backward", "length", *contenders], rows)
    means = [{name: statistics.geometric_mean(t[i][name] for t in timings) for name in contenders} for i in range(2)]
    for ours, peer in (("fusedlm", "cuDNN"), ("portable", "FlashAttention-2")):
        print(f"Speed of {ours} over {peer}, geometric mean: {ratios(means, peer, ours)}\n")


def plain(_compiled: bool) -> None:
    race((1024, 4096, 16384))


def short(_compiled: bool) -> None:
    race((512, 2048))


@dataclass(frozen=True)
class Mask:
    length: int
    options: dict[str, Any]
    visible: Tensor  # the number of keys that each query sees
    flex: Callable[..., Tensor] | None = None


def padded(left: bool) -> Mask:
    key_mask = torch.arange(2048, device="cuda") < torch.arange(256, 2049, 256, device="cuda")[:, None]
    key_mask = key_mask.flip(1) if left else key_mask
    return Mask(2048, {"key_mask": key_mask}, key_mask.cumsum(1))


def gapped() -> Mask:
    """A right-padded prompt, and then a completion."""
    positions = torch.arange(2048, device="cuda")
    key_mask = (positions < torch.arange(288, 513, 32, device="cuda")[:, None]) | (positions >= 512)
    return Mask(2048, {"key_mask": key_mask}, key_mask.cumsum(1))


def packed(lengths: Sequence[int]) -> Mask:
    counts = torch.tensor(list(lengths) * (TOKENS // sum(lengths)), device="cuda")
    boundaries = F.pad(counts.cumsum(0), (1, 0)).int()
    starts = boundaries[:-1].repeat_interleave(counts)
    visible = torch.arange(TOKENS, device="cuda") - starts + 1
    return Mask(TOKENS, {"cu_seqlens": boundaries}, visible, lambda _b, _h, q, k: (k <= q) & (k >= starts[q]))


def windowed(window: int) -> Mask:
    visible = torch.arange(1, TOKENS + 1).clamp(max=window)
    return Mask(TOKENS, {"window": window}, visible, lambda _b, _h, q, k: (k <= q) & (q - k < window))


def flex(mask: Mask) -> Operation:
    blocks = create_block_mask(mask.flex, None, None, mask.length, mask.length, device="cuda")
    return heads_first(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def masks(compiled: bool) -> None:
    """The yardstick is unmasked attention at the length that gives a query as many keys, on average."""
    cases = {
        "right padding": padded(left=False),
        "left padding": padded(left=True),
        "padding in the middle": gapped(),
        "packed 1024, 512, 256, 256": packed([1024, 512, 256, 256]),
        "packed 2011, 1234, 701, 150": packed([2011, 1234, 701, 150]),
        "window of 1024": windowed(1024),
    }
    rows = []
    for layout in LAYOUTS:
        torch._dynamo.reset()
        for title, mask in cases.items():
            inputs, scores = heads_of(layout, mask.length), mask.visible.sum().item()
            contenders = {"fusedlm": partial(attend, **mask.options)}
            if compiled and mask.flex:
                contenders["flex"] = flex(mask)
            require_agreement(contenders, inputs)
            length = round(2 * scores / TOKENS / 128) * 128
            yardstick = heads_of(layout, length)
            passes = {name: passes_of(run, inputs) for name, run in contenders.items()}
            timings = both_directions({**passes, "plain": passes_of(attend, yardstick)}, 3)
            cost = ratios(timings, "fusedlm", "plain", len(yardstick[0]) * length * (length + 1) / 2 / scores)
            milliseconds = " / ".join(f"{seconds['fusedlm'] * 1e3:.2f}" for seconds in timings)
            rows.append(
                [layout, title, milliseconds, cost, ratios(timings, "flex", "fusedlm") if "flex" in passes else ""]
            )
    print_table(["Forward / backward", "", "ms", "time per score over plain", "speed over FlexAttention"], rows)


def options(_compiled: bool) -> None:
    rows = []
    for layout, (heads, _, _) in LAYOUTS.items():
        inputs = heads_of(layout, 4096)
        passes: dict[str, tuple[Call, Call]] = {
            "plain": passes_of(attend, inputs),
            "softcap": passes_of(partial(attend, softcap=50.0), inputs),
            "sinks": passes_of(lambda q, k, v, sinks: attend(q, k, v, sinks=sinks), [*inputs, random(heads)]),
            "dropout": passes_of(partial(attend, dropout=0.1), inputs),
            "deterministic": passes_of(attend, inputs, deterministic),
            "cuDNN's dropout": passes_of(sdpa(SDPBackend.CUDNN_ATTENTION, dropout_p=0.1), inputs),
        }
        timings, names = both_directions(passes, 3), list(passes)[1:]
        rows.append([layout, *(ratios(timings, name, "plain") for name in names)])
    print_table(["Time over plain at length 4096", *names], rows)


if __name__ == "__main__":
    run_rows(__doc__, plain, short, masks, options)
