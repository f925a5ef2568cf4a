"""Decode steps that read packed weights where they lie."""

import pytest
import torch

from . import halves
from .halves import LINEARS
from .packing import ALL_KINDS, expanded, packed
from .test_decoder import SANDWICH, check_steps, draw_ends

BF16 = torch.bfloat16
RANKS = {"in0": 16, "in2": 8, "out": 24}


def check_layer(device, dtype, kind, rows, width, inner, vocab=72, dim=16, mlp=(), adapters=None, **options):
    """Attention, an MLP and the head, all packed. `kind` may differ among the Linears."""
    kinds, calls = kind if type(kind) is dict else dict.fromkeys(LINEARS, kind), []
    options["shape"] = rows, 4, width
    first = halves.attention(device, dtype, heads=4, kv_heads=2, dim=dim, **options)
    for arguments in (first, halves.mlp(device, dtype, inner=inner, **dict(mlp), **options)):
        factors = {name: x.to(adapters) for name, x in arguments.items() if adapters and name[-2:] in ("_a", "_b")}
        calls.append(packed(arguments | factors, kinds)[0])
    head = ALL_KINDS[kinds["out"]](vocab, width, device)
    check_steps(calls, draw_ends(device, dtype, width, vocab) | {"packed": head, "weight": expanded(head, dtype)})


@pytest.mark.parametrize(("width", "inner"), [(96, 160), (192, 320)])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_format(backend, kind, width, inner):
    check_layer(backend, torch.float32 if backend.type == "cpu" else BF16, kind, 3, width, inner, biases=LINEARS)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("kind", ["nf4", "fp8", {"in0": "fp8", "in2": "nf4", "out": "nf4"}], ids=str)
def test_ragged_sizes_small_ranks_and_mixed_formats(device, kind, rows):
    check_layer(device, BF16, kind, rows, 72, 50, 51, ranks={"in1": 3, "out": 4}, biases=("in0", "out"))


FORMS = {
    "plain": {},
    "lora": {"ranks": RANKS, "biases": LINEARS},
    "joined": {"ranks": RANKS, "mlp": {"parts": (2,)}},
    "ungated": {"form": halves.GPT2, "mlp": {"parts": (1,), "gated": False}, "biases": LINEARS},
    "sandwich": SANDWICH,
    "sandwich-lora": SANDWICH | {"ranks": RANKS},
}


# A GPU has one kernel for up to 2 rows of 4-bit weights, one for blocks of 16, 32 or 64 rows, and past 192 expands.
@pytest.mark.parametrize("rows", [1, 2, 3, 17, 33, 70, 193])
@pytest.mark.parametrize("form", FORMS)
def test_every_form(device, form, rows):
    dtype = torch.float16 if rows in (2, 33) else BF16
    check_layer(device, dtype, "nf4-plain" if rows == 3 else "nf4", rows, 256, 768, dim=64, **FORMS[form])


@pytest.mark.parametrize("rows", [1, 9])
def test_float32_adapters_on_a_float16_model(device, rows):
    check_layer(device, torch.float16, "nf4", rows, 256, 256, dim=64, ranks=RANKS, adapters=torch.float32)


# The last has more tiles than one round of blocks takes.
@pytest.mark.parametrize(("width", "inner", "vocab"), [(2304, 4352, 8200), (4096, 1280, 3001), (512, 14336, 40008)])
@pytest.mark.parametrize(("kind", "rows"), [("nf4", 1), ("nf4-plain", 2), ("nf4", 17), ("fp8", 1), ("fp8", 64)])
def test_sizes_of_a_real_model(gpu_kernels, kind, rows, width, inner, vocab):
    check_layer(gpu_kernels, BF16, kind, rows, width, inner, vocab, dim=128, ranks=RANKS)


@pytest.mark.parametrize(
    ("kind", "rows", "kernel"), [("nf4", 1, "four_bit_matvec"), ("nf4", 128, "packed_gemm"), ("fp8", 1, "packed_gemm")]
)
def test_no_weight_is_expanded(gpu_kernels, profiled_kernels, kind, rows, kernel):
    with profiled_kernels() as names:
        check_layer(gpu_kernels, BF16, kind, rows, 256, 768, dim=64, ranks=RANKS)
    ours = [name for name in names if "fl::" in name]
    assert any(kernel in name for name in ours) and any("lora_down" in name for name in ours)
    assert not any("expand" in name or "copy_kernel" in name for name in ours)
