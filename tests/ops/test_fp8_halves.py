"""Halves whose Linears are in FP8: the casts to the bit, and then whole halves against the recipe in plain PyTorch."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from fusedlm._blocks.casts import Casts
from fusedlm._blocks.halves import binding_of
from fusedlm._fallback import Unsupported
from fusedlm._ops.activation import GELU_ERF, GELU_TANH, RELU_SQUARED, SILU
from fusedlm._ops.torch_library import TORCH

from . import halves
from .fp8_recipe import E4M3, E5M2, guessed_exponent, needed_exponent, rounded
from .halves import LINEARS, TABLES, delta_net, mlp
from .harness import THREADS, evaluate, guarded_memory, known_seed, misaligned, randn, random_gradient
from .test_halves import BF16, EVERY_RANK, LAYOUTS, MIXED_RANKS, exact_dtype, layout

pytestmark = pytest.mark.usefixtures("needs_fp8")

CPU = torch.device("cpu")
SHAPE = 2, 75, 48  # more rows than a tile, and no multiple of 4


def fused(arguments, upstream, frozen=()):
    with guarded_memory(), known_seed(), mock.patch.object(TORCH, "threads", return_value=THREADS):
        return evaluate(halves.fused, arguments, upstream, (*TABLES, *frozen))


# ---- Casts. Where one side of a GEMM is the identity, the result is the other side as it was cast. ----


def linear(x, weight, dy, **options):
    """x W^T, dy W and dy^T x, from the part of a half that follows attention."""
    sizes = {"heads": 1, "kv_heads": 1, "dim": x.size(1), "causal": True}
    arguments = {"x": torch.zeros_like(dy)[None], "attended": x[None], "out_weight": weight, "fp8": LINEARS}
    results = fused(arguments | sizes | options, [dy[None]])
    return results["out0"][0], results["dattended"][0], results["dout_weight"]


def eye(like, size):
    return torch.eye(size, dtype=like.dtype, device=like.device)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def _with_outlier(x):
    x[-1, -3] = 1e4
    return x


def _with_outlier_in_the_sample(x):
    x[0, 0] = -1e4
    return x


def _with_one_value(x):
    x = torch.zeros_like(x)
    x[5, 9] = 0.3
    return x


VALUES = {
    "normal": lambda x: x,
    "heavy tails": lambda x: x**3 / 8,
    "every binade": lambda x: x * torch.rand_like(x).mul(-24).exp2(),
    "an outlier": _with_outlier,
    "an outlier in the sample": _with_outlier_in_the_sample,
    "one value": _with_one_value,
    "zeros": torch.zeros_like,
}


@pytest.mark.parametrize("values", VALUES)
def test_each_operand_is_cast_as_the_recipe_says_both_ways(backend, dtype, values):
    a = VALUES[values](randn(272, 144, on=backend, dtype=dtype))
    rows, cols = eye(a, 272), eye(a, 144)
    y, dx, _ = linear(a, cols, a)
    assert_equal(y, rounded(a, E4M3)), assert_equal(dx, rounded(a, E5M2))
    assert_equal(linear(a, torch.zeros_like(a), rows)[2], rounded(a, E4M3))
    assert_equal(linear(rows, torch.zeros_like(a.T).contiguous(), a)[2], rounded(a, E5M2).T)
    assert_equal(linear(cols, a, torch.zeros_like(a.T).contiguous())[0], rounded(a, E4M3).T)
    assert_equal(linear(torch.zeros_like(a), a, rows)[1], rounded(a, E4M3))


def test_a_guess_serves_usual_values_and_an_outlier_raises_it():
    x = torch.randn(272, 144)
    assert guessed_exponent(x) > needed_exponent(x, E4M3)
    guess, x = guessed_exponent(x), _with_outlier_in_the_sample(x)
    assert guessed_exponent(x) == guess < needed_exponent(x, E4M3)
    ordinary = (rounded(x, E4M3) - x).flatten()[1:]
    assert ordinary.std() < 0.04 and rounded(x, E4M3)[0, 0] == pytest.approx(-1e4, rel=1 / 16)


@pytest.mark.parametrize("size", [1e-15, 1e30])
def test_the_range_of_bfloat16(device, size):
    a = randn(40, 32, on=device, dtype=BF16, std=size)
    y, dx, _ = linear(a, eye(a, 32), a)
    assert_equal(y, rounded(a, E4M3)), assert_equal(dx, rounded(a, E5M2))
    assert (y / size - a / size).abs().max() < 0.3


@pytest.mark.parametrize("size", [1e-12, 1e4])
def test_a_few_rows_that_the_sample_misses_keep_their_precision(device, size):
    """As in the last layer's gradient, when most labels are ignored."""
    a = torch.zeros(1000, 32, device=device, dtype=BF16)
    a[997:] = randn(3, 32, on=device, dtype=BF16, std=size)
    assert guessed_exponent(a) == guessed_exponent(a * 0)
    y, dx, _ = linear(a, eye(a, 32), a)
    assert_equal(y, rounded(a, E4M3)), assert_equal(dx, rounded(a, E5M2))
    torch.testing.assert_close(dx, a, rtol=1 / 8, atol=0)


def test_more_tiles_than_blocks(gpu):
    a = _with_outlier(randn(9001, 2064, on=gpu, dtype=BF16))
    y, dx, _ = linear(a, eye(a, 2064), a)
    assert_equal(y, rounded(a, E4M3)), assert_equal(dx, rounded(a, E5M2))


def test_misaligned_operands(device, dtype):
    x, weight, dy = (randn(*shape, on=device, dtype=dtype) for shape in ((21, 32), (48, 32), (21, 48)))
    with mock.patch.object(torch, "zeros_like", lambda like: misaligned(like * 0)):  # the residual
        moved = linear(x, misaligned(weight), misaligned(dy))
    for actual, expected in zip(moved, linear(x, weight, dy), strict=True):
        assert_equal(actual, expected)


@pytest.mark.parametrize("fault", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("row", [0, 7], ids=["in the sample", "outside it"])
def test_a_fault_shows_in_its_own_row_and_no_other(device, fault, row):
    sound = randn(600, 32, on=device, dtype=BF16)
    sound[row, 0] = 0
    a = sound.clone()
    a[row, 0] = fault
    weight = randn(32, 32, on=device, dtype=BF16)
    (y, dx, dweight), expected = linear(a, weight, a), linear(sound, weight, sound)
    expected[0][row] = expected[1][row] = expected[2][0] = expected[2][:, 0] = math.nan
    for actual, wanted in zip((y, dx, dweight), expected, strict=True):
        assert_equal(actual, wanted)


def test_each_gemm_is_the_product_of_the_casts(device):
    """No rounding can tip within one GEMM. Hopper's short sums leave it about 1e-4 off, and FP8 itself 4e-2."""
    x, weight, dy = (randn(*shape, on=device, dtype=torch.float32) for shape in ((150, 144), (80, 144), (150, 80)))
    actual = linear(x, weight, dy)
    x, weight, dy = rounded(x, E4M3).double(), rounded(weight, E4M3).double(), rounded(dy, E5M2).double()
    for result, exact in zip(actual, (x @ weight.T, dy @ weight, dy.T @ x), strict=True):
        assert torch.dist(result.double(), exact) < (1e-3 if device.type == "cuda" else 1e-6) * exact.norm()


def test_a_long_sum_of_like_terms_keeps_its_size(device):
    x, dy = (randn(16384, 32, on=device, dtype=BF16, mean=1) for _ in range(2))
    exact = rounded(dy, E5M2).double().T @ rounded(x, E4M3).double()
    assert (linear(x, eye(x, 32), dy)[2] / exact - 1).abs().max() < 2**-7


# ---- Whole halves ----


def check_fp8(arguments, frozen=(), fp8=LINEARS):
    """The kernels are much nearer to the recipe than that is to plain floats.

    An operand's last place can tip its rounding to FP8. That happens often in 16 bits, and at times after Hopper's
    short sums, so there the distances are closer. The recipe with sums cut to 14 bits is up to 0.24 of the way off.
    """
    with known_seed():
        upstream = [random_gradient(output) for output in evaluate(halves.plain, arguments).values()]
        floats = evaluate(halves.plain, arguments, upstream, (*TABLES, *frozen))
        recipe = evaluate(halves.plain, arguments := arguments | {"fp8": fp8}, upstream, (*TABLES, *frozen))
    actual, x = fused(arguments, upstream, frozen), arguments["x"]
    share, floor = (
        (0.8, 8e-3) if (arguments.get("autocast") or x.dtype).itemsize == 2 else (0.3 if x.is_cuda else 0.1, 1e-5)
    )
    assert actual.keys() == recipe.keys()
    for key, value in recipe.items():
        error, gap = ((other[key].double() - value.double()).norm() for other in (actual, floats))
        assert error <= share * gap + floor * value.double().norm(), (
            f"{key}: {error:.3g} from the recipe, {gap:.3g} apart"
        )
    with torch.no_grad():
        assert_equal(fused(arguments, None)["out0"], actual["out0"])
    return actual


def in_fp8(name, device, dtype=None, **changes):
    sizes = {"inner": 144} if "mlp" in name else {}
    return layout(name, device, dtype or exact_dtype(device), **{"shape": SHAPE} | sizes | changes)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(device, dtype, name):
    check_fp8(in_fp8(name, device, dtype))


@pytest.mark.parametrize("name", ["llama-mlp", "gpt2-mlp", "qwen2", "gpt2"])
@pytest.mark.parametrize(
    "changes",
    [
        {"ranks": EVERY_RANK},
        {"ranks": MIXED_RANKS, "lora_dropout": {"in0": 0.2, "out": 0.3}, "biases": LINEARS},
        {"dtype": torch.float32, "autocast": BF16, "biases": LINEARS},
        {"transposed": True, "residual_dropout": 0.2},
    ],
    ids=["lora", "lora with dropout", "autocast", "transposed"],
)
def test_forms(device, name, changes):
    check_fp8(in_fp8(name, device, **changes))


@pytest.mark.parametrize(
    "frozen", [["in0", "in1", "in2", "out"], ["in0"], ["out"], ["x", "norm", "in0", "in1", "in2"]], ids=str
)
@pytest.mark.parametrize("ranks", [None, MIXED_RANKS], ids=["plain", "lora"])
@pytest.mark.parametrize("name", ["llama-mlp", "llama"])
def test_frozen_weights(device, name, ranks, frozen):
    check_fp8(in_fp8(name, device, ranks=ranks), frozen=[part if part == "x" else f"{part}_weight" for part in frozen])


@pytest.mark.parametrize("fp8", [["in0"], ["in0", "in1"], ["out"]], ids=str)
def test_only_some_linears(device, fp8):
    check_fp8(in_fp8("llama-mlp", device, ranks=MIXED_RANKS), fp8=fp8)


@pytest.mark.parametrize("changes", [{"function": RELU_SQUARED}, {"dropout": 0.2}], ids=str)
def test_an_activation_whose_kernel_does_not_cast(device, changes):
    check_fp8(in_fp8("llama-mlp", device, **changes))


@pytest.mark.parametrize("function", [SILU, GELU_TANH, GELU_ERF])
@pytest.mark.parametrize("parts", [(1, 1), (1,)], ids=["gated", "plain"])
@pytest.mark.parametrize("outlier", [1, 300])
def test_a_cast_within_the_activation_is_the_same_as_one_after_it(device, function, parts, outlier):
    """A dropout that drops nothing keeps the two apart. The outlier has both of the activation's casts done again."""
    arguments = mlp(
        device, BF16, shape=SHAPE, inner=144, parts=parts, gated=len(parts) > 1, function=function, norms=()
    )
    upstream, arguments = [random_gradient(arguments["x"])], arguments | {"fp8": LINEARS}
    arguments["x"][1, 3] *= outlier
    upstream[0][1, 3] *= outlier**2
    apart = fused(arguments | {"dropout": 1e-30}, upstream)
    for key, value in fused(arguments, upstream).items():
        assert value.isfinite().all()
        assert_equal(value, apart[key])


@pytest.mark.parametrize("name", ["llama-mlp", "gemma-mlp", "gpt2-mlp"])
@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, None), (torch.float16, None), (torch.float32, BF16)], ids=str)
@pytest.mark.parametrize("frozen", [(), ("x", "norm_weight", "norm_bias")], ids=["trained", "first"])
def test_a_cast_within_the_norm_is_the_same_as_one_after_it(device, name, dtype, autocast, frozen):
    """An adapter that adds nothing keeps the two apart. One channel is an outlier."""
    arguments = in_fp8(name, device, dtype, autocast=autocast, fp8=LINEARS, shape=(2, 75, 272), biases=())
    arguments["norm_weight"][-1] = 500
    arguments["in0_weight"][:, -1] /= 500
    upstream, weight = [random_gradient(arguments["x"]) / 64], arguments["in0_weight"]
    cols, width = (weight.T if arguments.get("transposed") else weight).shape
    adapter = {"in0_a": arguments["x"].new_zeros(8, width), "in0_b": arguments["x"].new_zeros(cols, 8)}
    apart = fused(arguments | adapter, upstream, frozen)
    for key, value in fused(arguments, upstream, frozen).items():
        assert torch.dist(value.float(), apart[key].float()) <= 1e-3 * value.float().norm(), key


@pytest.mark.parametrize("inputs", [2, 4, 6])
@pytest.mark.parametrize("changes", [{}, {"ranks": MIXED_RANKS}, {"autocast": BF16}], ids=["plain", "lora", "autocast"])
def test_a_delta_net_keeps_its_gates_out_of_fp8(device, inputs, changes):
    dtype = torch.float32 if "autocast" in changes else exact_dtype(device)
    arguments = delta_net(device, dtype, shape=SHAPE, inputs=inputs, **changes)
    check_fp8(arguments, fp8=[*halves.INPUTS[: max(inputs - 2, 1)], "out"])


def test_two_halves_in_one_call():
    """In float32, which a GPU's attention lacks. In 16 bits tipped roundings put a CPU, too, 0.8 of the way off.

    The next test ties a GPU's two halves to single ones, which `test_layouts` ties to the recipe.
    """
    check_fp8(halves.both(in_fp8("qwen3", CPU), in_fp8("llama-mlp", CPU) | {"fp8": LINEARS}))


def test_two_halves_in_one_call_are_as_in_two(device):
    """No rounding tips here, but for the order in which a GPU sums attention's gradient. FP8's own error is 6%."""
    first, second = (in_fp8(name, device, BF16) | {"fp8": LINEARS} for name in ("qwen3", "llama-mlp"))
    dy = random_gradient(first["x"])
    together = fused(halves.both(first, second), [dy])
    later = fused(second | {"x": fused(first, None)["out0"]}, [dy])
    apart = fused(first, [later.pop("dx")]) | {"out0": later.pop("out0")}
    apart |= {f"dnext_{key[1:]}": value for key, value in later.items()}
    assert together.keys() == apart.keys()
    assert_equal(together["out0"], apart["out0"])
    for key, value in apart.items():
        assert torch.dist(together[key].float(), value.float()) <= 0.01 * value.float().norm(), key


each_half = pytest.mark.parametrize("name", ["llama-mlp", "gpt2-mlp", "qwen2", "gpt2"])
each_form = pytest.mark.parametrize(
    "changes",
    [{}, {"ranks": MIXED_RANKS}, {"transposed": True}, {"dtype": torch.float32, "autocast": BF16}],
    ids=["plain", "lora", "transposed", "autocast"],
)


def assert_as_with_new_casts(kept, arguments, upstream, name):
    """The tolerance is for the order in which a GPU sums attention's gradient."""
    tolerance = 0.01 if arguments["x"].is_cuda and "mlp" not in name else 0
    for key, value in fused(arguments, upstream).items():
        assert torch.dist(kept[key].float(), value.float()) <= tolerance * value.float().norm(), key


@each_half
@each_form
def test_a_saved_cast_is_the_same_as_a_new_one(device, name, changes):
    """The outlier has a cast done again."""
    arguments = in_fp8(name, device, **{"dtype": BF16, "fp8": LINEARS} | changes)
    arguments["out_weight"][3, 5] *= 1000
    upstream = [random_gradient(arguments["x"])]
    assert_as_with_new_casts(fused(arguments | {"saves_casts": True}, upstream), arguments, upstream, name)


def casts_made(casts):
    """Of the first group, whose record starts the buffer."""
    (buffer,) = casts.buffers.values()
    return buffer[:8].view(torch.int64).item()


@each_half
@each_form
def test_a_kept_cast_is_the_same_as_a_new_one(device, name, changes):
    """The outlier has a cast done again."""
    arguments, casts = in_fp8(name, device, **{"dtype": BF16, "fp8": LINEARS} | changes), halves.ample_casts()
    upstream = [random_gradient(arguments["x"])]
    for weight, count in ((None, 1), (None, 1), ("out_weight", 1), ("in0_weight", 2), (None, 2)):
        if weight:
            arguments[weight][3, 5] *= 1000 if weight == "out_weight" else -3
        assert_as_with_new_casts(fused(arguments | {"casts": casts}, upstream), arguments, upstream, name)
        assert casts_made(casts) == count


@pytest.mark.parametrize("place", [lambda x: x, misaligned], ids=["aligned", "misaligned"])
def test_the_fingerprint_sees_each_change(device, dtype, place):
    """On a GPU there are more tiles than blocks. The last changes leave every sum of the bits as it was."""
    rows, cols = (4112, 2320) if device.type == "cuda" else (272, 144)
    x, dy, weight = (randn(*shape, on=device, dtype=dtype) for shape in ((16, cols), (16, rows), (rows, cols)))
    weight, casts = place(weight), halves.ample_casts()
    bits = weight.view(torch.int32 if dtype == torch.float32 else torch.int16)
    changes = [lambda at=at: bits[at].bitwise_xor_(1) for at in ((0, 0), (-1, -1), (7, 130), (133, 7), (-5, 3))]
    changes += [lambda: weight[:2].copy_(weight[:2].flip(0)), lambda: weight.copy_(weight.roll(8, 1))]
    changes += [lambda: weight.copy_(weight.roll(128, 0)), lambda: weight[5, 3::4][:2].neg_(), weight.zero_]
    for count, change in enumerate([lambda: None, *changes], 1):
        change()
        for _ in range(2):
            for actual, expected in zip(linear(x, weight, dy, casts=casts), linear(x, weight, dy), strict=True):
                assert_equal(actual, expected)
            assert casts_made(casts) == count


def test_both_passes_read_the_kept_codes(device):
    x, weight, dy = (randn(*shape, on=device, dtype=BF16) for shape in ((21, 32), (48, 32), (21, 48)))
    expected = linear(x, weight, dy, casts=(casts := halves.ample_casts()))
    (buffer,) = casts.buffers.values()
    buffer[256:] ^= 0x80  # the signs
    y, dx, dweight = linear(x, weight, dy, casts=casts)
    torch.testing.assert_close((-y, -dx, dweight), expected, rtol=0.01, atol=0.01)


def test_too_little_room_for_kept_casts_is_refused():
    arguments = in_fp8("llama-mlp", CPU, fp8=LINEARS)
    key, tensors = halves.described(**arguments)
    short = torch.zeros(binding_of(key).cast_bytes - 1, dtype=torch.uint8)
    with (
        mock.patch.object(Casts, "lent", return_value=contextlib.nullcontext({"casts": short})),
        pytest.raises(Unsupported, match=f"casts has {len(short)} bytes, but {len(short) + 1} are needed"),
    ):
        binding_of(key)(arguments["x"], tensors, casts=halves.ample_casts())


@pytest.mark.parametrize("ranks", [None, EVERY_RANK], ids=["plain", "lora"])
@pytest.mark.parametrize("name", ["llama-mlp", "gpt2-mlp", "qwen2"])
def test_sizes_of_a_real_model(gpu, name, ranks):
    sizes = {"inner": 4880} if "mlp" in name else {"heads": 8, "dim": 128}
    check_fp8(in_fp8(name, gpu, shape=(3, 1111, 1536), ranks=ranks, **sizes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"inner": 72}, "FP8 needs multiples of 16"), ({"fp8": ["in1"]}, "it is in FP8, but an earlier input is not")],
)
def test_refusals(changes, message):
    with pytest.raises(Unsupported, match=message):
        halves.fused(**in_fp8("llama-mlp", CPU, **{"fp8": LINEARS} | changes))
