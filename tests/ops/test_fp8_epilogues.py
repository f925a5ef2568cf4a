"""Casts to FP8 in the epilogues of attention, RoPE and the norms, to the bit.

Where a Linear's input, or its result's gradient, is an identity, its weight's gradient is the other one. So a run in 16
bits shows the matrix that a kernel made, and a run in FP8 shows its cast.
"""

import math

import pytest
import torch

from fusedlm._blocks.cores.attention import QKV_BY_HEAD
from fusedlm._blocks.halves import binding_of

from . import halves
from .fp8_recipe import E4M3, E5M2, exponent_of, guided_exponent, rounded
from .halves import GEMMA, LINEARS, attention, mlp
from .harness import random_gradient
from .test_fp8_halves import assert_equal, fused
from .test_halves import BF16

pytestmark = pytest.mark.usefixtures("needs_fp8")

BATCH, SEQ, WIDTH = SHAPE = 2, 75, 160
ROWS = BATCH * SEQ
each_dtype = pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)


def identity(like, cols=WIDTH):
    return torch.eye(ROWS, cols, dtype=like.dtype, device=like.device).unflatten(0, (BATCH, SEQ))


def in_every_binade(x, dim=2):
    """Most columns, or with `dim` 1 most tokens, become so small that some values underflow, and show the scale."""
    factors = torch.rand(x.size(dim), device=x.device).mul(-24).exp2()
    factors[:: 8 if dim == 2 else 2] = 1
    return x * factors.view(-1, *[1] * (2 - dim)).to(x.dtype)


def small_gradient(arguments):
    return in_every_binade(random_gradient(arguments["x"]), 1)


def assert_cast(actual, matrix, format, guide, stands):
    assert (exponent_of(matrix, format, guide) == guided_exponent(guide, format)) == stands
    assert_equal(actual, rounded(matrix, format, guide))
    assert not stands or (actual != rounded(matrix, format)).sum() > 10, "it might not be the fused cast"


# ---- Attention's output ----


def check_output(arguments, stands=True):
    dy, x, v = identity(arguments["x"]), arguments["x"], arguments["in2_weight"]
    cols = arguments["out_weight"].size(1)
    arguments["out_weight"] = torch.eye(WIDTH, cols, dtype=x.dtype, device=x.device)
    v.copy_(torch.eye(*v.shape))
    attended = fused(arguments, [dy])["dout_weight"][:ROWS]
    results = fused(arguments | {"fp8": ["out"]}, [dy])
    cast = results["dout_weight"][:ROWS]
    assert_cast(cast, attended, E4M3, x.flatten(0, 1)[:, torch.arange(len(v)) % WIDTH] * v.any(1), stands)
    common = min(cols, WIDTH)
    assert_equal(results["out0"].flatten(0, 1)[:, :common], x.flatten(0, 1)[:, :common] + cast[:, :common])


@each_dtype
@pytest.mark.parametrize(
    "changes",
    [{}, {"dim": 24}, {"dim": 64, "kv_heads": 1}, {"dim": 128, "heads": 1, "kv_heads": 1}, {"dropout": 0.1}],
    ids=str,
)
def test_attentions_output(kernels, dtype, changes):
    arguments = attention(kernels, dtype, shape=SHAPE, norms=(), **changes)
    check_output(arguments | {"x": in_every_binade(arguments["x"])})


def test_an_outlier_in_attentions_output(kernels):
    arguments = attention(kernels, BF16, shape=SHAPE, norms=(), window=2)
    arguments["x"][1, 7, 3] = 1e4
    check_output(arguments, stands=False)


def test_an_output_far_smaller_than_the_values(kernels):
    arguments = attention(kernels, BF16, shape=SHAPE, norms=(), has_sinks=True)
    check_output(arguments | {"sinks": arguments["sinks"] + 16}, stands=False)


# ---- The gradient of q, k and v ----


def check_projections_gradient(arguments, dy, stands=True):
    x, inputs = arguments["x"], [name for name in LINEARS[:-1] if f"{name}_weight" in arguments]
    arguments |= {f"{name}_weight": (arguments[f"{name}_weight"] * 32).round().clamp(-7, 7) / 4 for name in inputs}
    arguments |= {"x": identity(x), "out_weight": torch.eye(*arguments["out_weight"].shape).to(x)}
    floats, results = (fused(arguments | {"fp8": fp8}, [dy]) for fp8 in ([], inputs))
    matrix, cast = (torch.cat([each[f"d{name}_weight"] for name in inputs]).T[:ROWS] for each in (floats, results))
    assert_cast(cast, matrix, E5M2, dy.flatten(0, 1).float() @ arguments["out_weight"].float(), stands)
    dx = dy.flatten(0, 1).float() + cast.float() @ torch.cat([arguments[f"{name}_weight"] for name in inputs]).float()
    assert torch.dist(results["dx"].flatten(0, 1).float(), dx) < 2**-8 * dx.norm()


@each_dtype
@pytest.mark.parametrize("kv_heads", [1, 2], ids=["gqa", "mha"])
@pytest.mark.parametrize(
    "changes",
    [
        {"dim": 64},
        {"dim": 128},
        {"dim": 64, "rotary": 0},
        {"dim": 32, "rotary": 12},
        {"dim": 64, "interleaved": True},
        {"dim": 64, "norms": ("q", "k")},
        {"dim": 32, "norms": ("q", "k"), "rotary": 12},
        {"dim": 64, "norms": ("q", "k"), "whole_norms": True},
    ],
    ids=str,
)
def test_the_gradient_of_q_k_and_v(kernels, dtype, kv_heads, changes):
    arguments = attention(kernels, dtype, shape=SHAPE, **{"heads": 2, "kv_heads": kv_heads, "norms": ()} | changes)
    check_projections_gradient(arguments, in_every_binade(random_gradient(arguments["x"])))


def test_the_gradient_of_heads_that_are_interleaved(kernels):
    arguments = attention(kernels, BF16, shape=SHAPE, norms=(), kv_heads=4, fused=True, order=QKV_BY_HEAD, window=2)
    check_projections_gradient(arguments, in_every_binade(random_gradient(arguments["x"])))


@pytest.mark.parametrize("kv_heads", [1, 2], ids=["gqa", "mha"])
def test_an_outlier_in_the_gradient_of_q_k_and_v(kernels, kv_heads):
    arguments = attention(kernels, BF16, shape=SHAPE, norms=(), heads=2, kv_heads=kv_heads, dim=64, window=2)
    dy = random_gradient(arguments["x"])
    dy[1, 7, 3] = 1e6
    check_projections_gradient(arguments, dy, stands=False)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("kv_heads", [1, 2], ids=["gqa", "mha"])
def test_a_fault_stays_in_its_document(kernels, kv_heads, dim):
    """A GPU's tiles spread it, so the other document's rows are made again, and their codes must be too."""
    boundaries = torch.tensor([0, 40, ROWS], dtype=torch.int32, device=kernels)
    options = {"heads": 2, "kv_heads": kv_heads, "dim": dim, "cu_seqlens": boundaries, "fp8": LINEARS}
    arguments = attention(kernels, BF16, shape=(1, ROWS, WIDTH), **options)
    dy = random_gradient(arguments["x"])
    sound = fused(arguments, [dy])
    arguments["x"][0, 35, 0] = math.nan
    results = fused(arguments, [dy])
    for key, residual in (("out0", arguments["x"]), ("dx", dy)):
        actual, expected = ((each[key].float() - residual)[0, 40:] for each in (results, sound))
        assert results[key][0, 35].isnan().all() and torch.dist(actual, expected) < 0.1 * expected.norm()


# ---- The gradient that a norm makes ----


def after_attention(on, dtype, autocast=None, width=WIDTH, **options):
    """Its output Linear reads an identity, and has a weight that FP8 holds exactly."""
    sizes = {"shape": (BATCH, SEQ, width), "heads": 10, "kv_heads": 10, "autocast": autocast}
    arguments = attention(on, dtype, part="after", **sizes | options)
    weight = (arguments["out_weight"] * 32).round().clamp(-7, 7) / 4
    return arguments | {"attended": identity(arguments["attended"]), "out_weight": weight}


def check_norms_gradient(arguments, dy, stands=True):
    matrix, cast = (fused(arguments | {"fp8": fp8}, [dy])["dout_weight"].T[:ROWS] for fp8 in ([], ["out"]))
    assert_cast(cast, matrix, E5M2, dy.flatten(0, 1), stands)


@each_dtype
@pytest.mark.parametrize("width", [48, 2064, 8208])
def test_the_gradient_before_a_post_norm(device, dtype, width):
    arguments = after_attention(device, dtype, width=width, norms=("post_norm",), form=GEMMA)
    check_norms_gradient(arguments, small_gradient(arguments))


@pytest.mark.parametrize("gain", [1e-4, 1e5])
def test_a_post_norm_that_changes_the_gradients_size(device, gain):
    arguments = after_attention(device, BF16, norms=("post_norm",))
    arguments["post_norm_weight"] *= gain
    check_norms_gradient(arguments, random_gradient(arguments["x"]), stands=False)


@each_dtype
def test_the_gradient_between_two_halves(device, dtype):
    arguments = halves.both(after_attention(device, dtype), mlp(device, dtype, shape=SHAPE))
    check_norms_gradient(arguments, small_gradient(arguments))


def test_a_float32_stream_is_rounded_once(device):
    """Under autocast, both where the cast is fused and where it is not."""
    first = after_attention(device, torch.float32, BF16) | {"fp8": ["out"]}
    second = mlp(device, torch.float32, shape=SHAPE, autocast=BF16)
    dy = small_gradient(first)
    between = fused(second | {"x": fused(first, None)["out0"]}, [dy])["dx"]
    together, apart = fused(halves.both(first, second), [dy]), fused(first, [between])
    assert_cast(together["dout_weight"].T[:ROWS], between.flatten(0, 1), E5M2, dy.flatten(0, 1), stands=True)
    assert_equal(apart["dout_weight"].T[:ROWS], rounded(between.flatten(0, 1), E5M2))


@pytest.mark.parametrize("name", ["in0", "out"])
def test_no_transpose_is_saved_under_lora(name):
    def row_bytes(**options):
        return binding_of(halves.described(**attention("cpu", BF16, **options))[0]).row_bytes

    assert row_bytes(fp8=LINEARS) == row_bytes() + 64
    assert row_bytes(fp8=LINEARS, ranks={name: 8}) == row_bytes(ranks={name: 8})
