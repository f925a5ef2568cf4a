"""Times causal attention on a GPU beside its peers: `python benchmarks/attention.py [ROW ...] [--compile]`."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.deterministic
from contest import Call, Operation, Run, passes_of, portable_kernels, require_agreement, run_rows
from timing import print_table
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from fusedlm import functional

TOKENS = 16384
LAYOUTS = {"32/8 heads of 64": (32, 8, 64), "32/8 heads of 128": (32, 8, 128), "8/4 heads of 256": (8, 4, 256)}
attend = partial(functional.attention, causal=True)


def heads_of(run: Run, layout: str, length: int) -> list[Tensor]:
    heads, kv_heads, dim = LAYOUTS[layout]
    return [run.random(round(run.size(TOKENS) / length), length, count, dim) for count in (heads, kv_heads, kv_heads)]


def heads_first(function: Callable[..., Tensor], **options: Any) -> Operation:
    return lambda *qkv: function(*(x.transpose(1, 2) for x in qkv), enable_gqa=True, **options).transpose(1, 2)


def sdpa(run: Run, backend: SDPBackend, **options: Any) -> Operation:
    backend = SDPBackend.MATH if run.tiny else backend
    return sdpa_kernel(backend)(heads_first(F.scaled_dot_product_attention, is_causal=True, **options))


@contextmanager
def deterministic() -> Iterator[None]:
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch._C._set_deterministic_algorithms(True)  # the public function takes longer than a kernel
    yield
    torch._C._set_deterministic_algorithms(False)


def ratios(timings: Sequence[dict[str, float]], over: str, under: str, factor: float = 1.0) -> str:
    return " / ".join(f"{factor * seconds[over] / seconds[under]:.2f}" for seconds in timings)


def print_by_layout(title: str, rows: dict[str, list[str]]) -> None:
    print_table([title, *LAYOUTS], [[name, *cells] for name, cells in rows.items()])


def race(run: Run, lengths: Sequence[int]) -> None:
    contenders = {
        "fusedlm": attend,
        "cuDNN": sdpa(run, SDPBackend.CUDNN_ATTENTION),
        "portable": portable_kernels()(attend),
        "FlashAttention-2": sdpa(run, SDPBackend.FLASH_ATTENTION),
    }
    rows, timings, lengths = [], [], [run.size(length) for length in lengths]
    for layout, (heads, _, dim) in LAYOUTS.items():
        for length in lengths:
            inputs = heads_of(run, layout, length)
            require_agreement(contenders, inputs)
            passes = {name: passes_of(operation, inputs) for name, operation in contenders.items()}
            passes["portable"] = passes_of(attend, inputs, portable_kernels)
            timings.append(run.both_directions(passes, 3))
            (forward, backward), teraflop = timings[-1], 2 * run.size(TOKENS) * heads * length * dim / 1e12
            cells = [f"{teraflop / forward[name]:.0f} / {2.5 * teraflop / backward[name]:.0f}" for name in contenders]
            rows.append([f"{layout}, length {length}", *cells])
    print_table(["TFLOP/s forward / backward", *contenders], rows)
    means = [{name: statistics.geometric_mean(t[i][name] for t in timings) for name in contenders} for i in range(2)]
    pairs = {"fusedlm": "cuDNN", "portable": "FlashAttention-2"}
    print_table(
        ["Geometric mean of the speeds", *(f"{ours} over {peer}" for ours, peer in pairs.items())],
        [[f"Lengths {', '.join(map(str, lengths))}", *(ratios(means, peer, ours) for ours, peer in pairs.items())]],
    )


def plain(run: Run) -> None:
    race(run, (1024, 4096, 16384))


def short(run: Run) -> None:
    race(run, (512, 2048))


@dataclass(frozen=True)
class Mask:
    length: int
    options: dict[str, Any]
    visible: Tensor  # the number of keys that each query sees
    flex: Callable[..., Tensor] | None = None


def padded(run: Run, left: bool) -> Mask:
    length = run.size(2048)
    lengths = run.size(torch.arange(256, 2049, 256, device=run.device))
    key_mask = torch.arange(length, device=run.device) < lengths[:, None]
    key_mask = key_mask.flip(1) if left else key_mask
    return Mask(length, {"key_mask": key_mask}, key_mask.cumsum(1))


def gapped(run: Run) -> Mask:
    """A right-padded prompt, and then a completion."""
    positions = torch.arange(run.size(2048), device=run.device)
    prompts = run.size(torch.arange(288, 513, 32, device=run.device))
    key_mask = (positions < prompts[:, None]) | (positions >= run.size(512))
    return Mask(len(positions), {"key_mask": key_mask}, key_mask.cumsum(1))


def packed(run: Run, lengths: Sequence[int]) -> Mask:
    counts = torch.tensor(list(lengths) * (TOKENS // sum(lengths)), device=run.device)
    boundaries = run.size(F.pad(counts.cumsum(0), (1, 0))).int()
    starts = boundaries[:-1].repeat_interleave(boundaries.diff())
    visible = torch.arange(len(starts), device=run.device) - starts + 1
    return Mask(len(starts), {"cu_seqlens": boundaries}, visible, lambda _b, _h, q, k: (k <= q) & (k >= starts[q]))


def windowed(run: Run, window: int) -> Mask:
    length, window = run.size(TOKENS), run.size(window)
    visible = torch.arange(1, length + 1).clamp(max=window)
    return Mask(length, {"window": window}, visible, lambda _b, _h, q, k: (k <= q) & (q - k < window))


def flex(run: Run, mask: Mask) -> Operation:
    described = mask.flex, None, None, mask.length, mask.length
    if run.tiny:  # FlexAttention has no backward pass on the CPU
        return heads_first(F.scaled_dot_product_attention, attn_mask=create_mask(*described, device="cpu"))
    blocks = create_block_mask(*described, device="cuda")
    return heads_first(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def masks(run: Run) -> None:
    """The yardstick is unmasked attention at the length that gives a query as many keys, on average."""
    cases = {
        "Right padding": padded(run, left=False),
        "Left padding": padded(run, left=True),
        "Padding in the middle": gapped(run),
        "Packed 1024, 512, 256, 256": packed(run, [1024, 512, 256, 256]),
        "Packed 2011, 1234, 701, 150": packed(run, [2011, 1234, 701, 150]),
        "Window of 1024": windowed(run, 1024),
    }
    times, costs, gains = (defaultdict(list) for _ in range(3))
    for layout in LAYOUTS:
        torch._dynamo.reset()
        for title, mask in cases.items():
            inputs, scores = heads_of(run, layout, mask.length), mask.visible.sum().item()
            contenders = {"fusedlm": partial(attend, **mask.options)}
            if run.compiled and mask.flex:
                contenders["flex"] = flex(run, mask)
            require_agreement(contenders, inputs)
            length = round(2 * scores / run.size(TOKENS) / run.size(128)) * run.size(128)
            yardstick = heads_of(run, layout, length)
            passes = {name: passes_of(operation, inputs) for name, operation in contenders.items()}
            timings = run.both_directions({**passes, "plain": passes_of(attend, yardstick)}, 3)
            plain_scores = len(yardstick[0]) * length * (length + 1) / 2
            times[title].append(" / ".join(f"{seconds['fusedlm'] * 1e3:.2f}" for seconds in timings))
            costs[title].append(ratios(timings, "fusedlm", "plain", plain_scores / scores))
            if "flex" in passes:
                gains[title].append(ratios(timings, "flex", "fusedlm"))
    print_by_layout("ms forward / backward", times)
    print_by_layout("Time for each score, over plain", costs)
    if gains:
        print_by_layout("Speed over compiled FlexAttention", gains)


def options(run: Run) -> None:
    rows = defaultdict(list)
    for layout, (heads, _, _) in LAYOUTS.items():
        inputs = heads_of(run, layout, run.size(4096))
        passes: dict[str, tuple[Call, Call]] = {
            "plain": passes_of(attend, inputs),
            "Softcap": passes_of(partial(attend, softcap=50.0), inputs),
            "Sinks": passes_of(lambda q, k, v, sinks: attend(q, k, v, sinks=sinks), [*inputs, run.random(heads)]),
            "Dropout": passes_of(partial(attend, dropout=0.1), inputs),
            "Deterministic": passes_of(attend, inputs, deterministic),
            "cuDNN with dropout": passes_of(sdpa(run, SDPBackend.CUDNN_ATTENTION, dropout_p=0.1), inputs),
        }
        timings = run.both_directions(passes, 3)
        for name in list(passes)[1:]:
            rows[name].append(ratios(timings, name, "plain"))
    print_by_layout("Time over plain, at length 4096", rows)


if __name__ == "__main__":
    run_rows(__doc__, plain, short, masks, options)
