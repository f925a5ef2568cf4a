"""Halves whose Linears clamp their inputs and results, as in Gemma 4's vision tower."""

import math

import pytest
import torch

from fusedlm._fallback import Unsupported
from fusedlm._ops.activation import GELU_TANH

from . import halves
from .halves import LINEARS, TABLES, attention, mlp
from .harness import evaluate, random_gradient
from .test_halves import BF16, MIXED_RANKS, check_half, exact_dtype
from .test_packed import check_packed_half

BOUNDS = (-1.0, 1.5, -0.75, 1.25), (-1.5, 0.5, -1.0, 0.5), (-0.25, 2.0, -math.inf, 1.0), (-0.25, 0.375, -0.125, 0.25)
OPEN = -math.inf, math.inf, -math.inf, math.inf
LORA = {"ranks": MIXED_RANKS, "lora_dropout": {"in0": 0.2, "out": 0.1}}
OPTIONS = {"plain": {}, "biases": {"biases": LINEARS, "transposed": True}, "lora": LORA}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def clipped_mlp(on, dtype, clips=BOUNDS[1:], **options):
    return mlp(on, dtype, **{"norms": ("norm", "post_norm"), "function": GELU_TANH} | options, clips=clips)


def clipped_attention(on, dtype, clips=BOUNDS, **options):
    form = {"norms": ("norm", "q", "k", "post_norm"), "norms_values": True, "causal": False}
    return attention(on, dtype, **form | options, clips=clips)


@each_option
def test_an_mlp(products, options):
    """In float32, where no rounding moves a value across a bound."""
    check_half(clipped_mlp(products, torch.float32, **options))


def test_an_mlp_with_no_gate(products):
    check_half(clipped_mlp(products, torch.float32, BOUNDS[2:], parts=(1,), gated=False))


@each_option
def test_a_layer(options):
    on = torch.device("cpu")
    check_half(halves.both(clipped_attention(on, torch.float32, **options), clipped_mlp(on, torch.float32, **options)))


@pytest.mark.parametrize("kind", ["nf4", "fp4-32", "fp8"])
@pytest.mark.parametrize("clips", [(), [OPEN] * 4], ids=["unclipped", "clipped"])
@pytest.mark.parametrize("dim", [64, 72])
def test_packed_weights_with_rope_along_two_axes(products, dim, clips, kind):
    sizes = {"dim": dim, "ranks": MIXED_RANKS, "shape": (2, 20, 64)}
    check_packed_half(clipped_attention(products, exact_dtype(products), clips, axial=True, **sizes), kind)


@pytest.mark.parametrize("frozen", [("x",), ("x", "norm_weight"), ("x", "norm_weight", "in0_weight", "in1_weight")])
def test_gradients_that_are_not_wanted(products, frozen):
    check_half(clipped_mlp(products, torch.float32), frozen)


@each_option
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_infinite_bounds_in_16_bits(products, dtype, options):
    pair = (
        clipped_attention(products, dtype, [OPEN] * 4, **options),
        clipped_mlp(products, dtype, [OPEN] * 3, **options),
    )
    check_half(halves.both(*pair))


@pytest.mark.parametrize("options", [{}, {"ranks": MIXED_RANKS}], ids=["plain", "lora"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("make", [clipped_attention, clipped_mlp])
def test_finite_bounds_in_16_bits(products, make, dtype, options):
    """A rounding at a bound turns a gradient on or off, so errors are compared by their norms, over many tokens."""
    arguments = make(products, dtype, shape=(2, 200, 128), **options)
    upstream = random_gradient(arguments["x"])
    wide = {name: x.float() if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    ours, plain = (evaluate(function, arguments, [upstream], TABLES) for function in (halves.fused, halves.plain))
    for name, exact in evaluate(halves.plain, wide, [upstream.float()], TABLES).items():
        error, theirs = ((each[name] - exact).norm() / exact.norm() for each in (ours, plain))
        assert error <= 2 * theirs + 0.02 < 0.5, name


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("bounds", [(0.0, 1.0), (-1.0, 0.0), (0.0, 0.0), (0.0, -1.0)], ids=str)
def test_values_on_a_bound_pass_their_share(products, bounds, share):
    """Zeros among the weights put some inputs and results on a bound, beside others that are moved there."""
    clips = (*bounds, *OPEN[2:]), (*OPEN[:2], *bounds), (*OPEN[:2], bounds[0], 1.0)
    arguments = clipped_mlp(products, torch.float32, clips, clip_share=share, biases=("in0",), shape=(2, 21, 40))
    for name in ("norm_weight", "in1_weight", "out_weight"):
        arguments[name][::3] = 0
    check_half(arguments)


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_q_k_and_v_on_their_limit_pass_their_share(kernels, share):
    """Their values are exact multiples of 1/8, so about one in twenty lies on the limit."""
    arguments = attention(kernels, BF16, clamp=1.0, clamp_share=share, dim=24, kv_heads=1, heads=3, shape=(2, 71, 64))
    check_half(halves.off_the_kinks(arguments))


def test_nan_comes_through_from_a_token_or_a_bound(device):
    arguments = clipped_mlp(device, BF16)
    arguments["x"][0, 3, 5] = math.nan
    assert halves.fused(**arguments).isnan().all(2).nonzero().tolist() == [[0, 3]]
    assert halves.fused(**arguments | {"clips": [OPEN, (math.nan, *OPEN[1:]), OPEN]}).isnan().all()


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (clipped_mlp, {"clips": BOUNDS[2:]}, "2 clips for 3 Linears"),
        (clipped_mlp, {"inner": 60}, "multiples of 8"),
        (clipped_mlp, {"dropout": 0.1}, "no kernel for clipped"),
        (clipped_mlp, {"norms": ("post_norm",)}, "no kernel for clipped"),
        (clipped_attention, {"norms": ("norm", "post_norm"), "norms_values": False}, "no kernel for clipped"),
    ],
)
def test_other_forms_are_refused(make, changes, message):
    with pytest.raises(Unsupported, match=message):
        halves.fused(**make(torch.device("cpu"), torch.float32, **changes))
