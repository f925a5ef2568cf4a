"""Float32 adapters on float16 weights, at sizes that float16 cannot hold. PEFT multiplies them in float32."""

import pytest
import torch

from . import halves
from .harness import check, evaluate, randn
from .test_halves import MIXED_RANKS, TABLES, layout

# What multiplies every A, every B, and the incoming gradient.
SIZES = {
    "small_b": (1, 1e-5, 1e-2),
    "tiny_b": (1, 1e-12, 1),
    "zero_b": (1, 0, 1e-2),
    "small_a": (1e-7, 1, 1),
    "large_a": (1e5, 1e-5, 1),
    "large_b": (1e-6, 1e6, 1),
    "uneven_ranks": (1, None, 1e-2),
}


def check_sizes(name, device, size, **changes):
    a, b, dy = SIZES[size]
    arguments = layout(name, device, torch.float16, ranks=MIXED_RANKS, **changes)
    for linear, rank in MIXED_RANKS.items():
        if f"{linear}_a" in arguments:
            of_b = torch.logspace(0, -9, rank, device=device) if b is None else b
            arguments[f"{linear}_a"] = arguments[f"{linear}_a"].float() * a
            arguments[f"{linear}_b"] = arguments[f"{linear}_b"].float() * of_b

    # The adapters' gradients are float32 sums of float16 terms, so their floor is float16's last place.
    upstream = randn(*arguments["x"].shape, on=device, dtype=torch.float16, std=dy)
    plain = evaluate(halves.plain, arguments, [upstream], TABLES)
    unit = torch.finfo(torch.float16).eps
    noise = {key: unit * value.abs().max().item() for key, value in plain.items() if key.endswith(("_a", "_b"))}
    how = {"through": halves.fused, "against": halves.plain, "frozen": TABLES, "noise": noise}
    found = check("halves", upstream=lambda _: upstream, **how, **arguments)
    assert size == "zero_b" or found["dout_a"].any(1).all()  # the accuracy rule looks only at the largest rank


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["llama-mlp", "llama"])
def test_any_size_is_as_exact_as_in_peft(products, name, size):
    check_sizes(name, products, size)


def test_every_back_end_with_dropout(backend):
    check_sizes("gpt2-mlp", backend, "small_b", lora_dropout=dict.fromkeys(MIXED_RANKS, 0.2))
