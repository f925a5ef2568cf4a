"""The raw int8 Linear, which must be exact, and the raw encoder layer."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from fusedlm import _C
from fusedlm._blocks.spec import INT8, LAYER_NORM, Linear, Norm, Weight
from fusedlm._ops.torch_library import TORCH

HALVES = [torch.bfloat16, torch.float16]
FUNCTIONS = {"silu": (0, F.silu), "tanh": (1, lambda x: F.gelu(x, approximate="tanh")), "erf": (2, F.gelu)}
GUARD = 64
LINEARS, NORMS = ("query", "key", "value", "output", "up", "down"), ("attention_norm", "mlp_norm")


def launch(kernel, arguments, shape):
    """Returns the result. It and the workspace start as NaN, and the bytes around both must stay as they were."""
    x, buffers = arguments["x"], []

    def poisoned(size):
        buffers.append(torch.full((size + 2 * GUARD,), 0xFF, dtype=torch.uint8, device=x.device))
        return buffers[-1][GUARD : GUARD + size]

    y = poisoned(torch.Size(shape).numel() * x.itemsize).view(x.dtype).view(shape)
    options = {"threads": 3, "matmul": TORCH.matmul}
    if size := kernel(**arguments, y=y, **options):
        assert kernel(**arguments, y=y, workspace=poisoned(size), **options) == 0
    assert all(buffer[:GUARD].eq(0xFF).all() and buffer[-GUARD:].eq(0xFF).all() for buffer in buffers)
    return y


def stored(levels):
    return F.pad(levels, (0, -levels.size(1) % 16)).to(torch.int8).unflatten(1, (-1, 16))


def moved(arguments, device, dtype=None):
    """Steps stay in float32."""

    def move(x):
        if isinstance(x, Weight) and x.format == INT8:
            return x._replace(data=x.data.to(device), scales=x.scales.to(device))
        return x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x

    return tree_map(move, arguments, is_leaf=lambda x: isinstance(x, Weight) and x.format == INT8)


def int8(levels, bias, steps, input_step):
    return Linear(Weight(stored(levels), INT8, steps), bias, input_step=input_step)


def project(x, linear, device="cpu", dtype=None):
    arguments = moved({"x": x, "linear": linear}, device, dtype)
    return launch(_C.int8_linear, arguments, (*x.shape[:-1], len(linear.weight.data)))


# ---- One Linear ----


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_sums_are_exact(kernels, dtype):
    """Levels are uniform, so that without VNNI a quarter of the pairs of weights could saturate."""
    shapes = [(1, 2, 1), (3, 2, 768), (5, 7, 17), (49, 40, 130), (130, 136, 272), (0, 3, 5)]
    if kernels.type == "cuda":
        shapes += [(4100, 1160, 1000), (300, 131, 3072)]
    for rows, outputs, inputs in shapes:
        x, weight = torch.randint(-128, 128, (rows, inputs)), torch.randint(-128, 128, (outputs, inputs))
        steps, bias = 2.0 ** torch.randint(-12, -8, (outputs,)), torch.randint(-9, 9, (outputs,))
        y = project(x / 4, int8(weight, bias.float(), steps, 0.25), kernels, dtype)
        expected = (x.double() @ weight.double().T) * steps / 4 + bias
        assert torch.equal(y.cpu(), expected.float().to(dtype)), (rows, outputs, inputs)


def test_the_largest_products_do_not_saturate(kernels):
    pairs = torch.tensor(list(itertools.product([-128, -65, -64, 0, 64, 65, 127], repeat=2)))
    levels = pairs.repeat(1, 2048)
    for rows in (levels, levels[[0, -1]].repeat(1, 16)):  # the second is as wide as a Linear may be
        y = project(rows.float(), int8(rows, None, torch.ones(len(rows)), 1.0), kernels)
        assert torch.equal(y.cpu(), (rows.double() @ rows.double().T).float())


def test_inputs_get_the_levels_of_the_simulation(backend):
    x = torch.randn(50, 40)[:, 1:38] * 40
    x[0, :8] = torch.tensor([0.5, 1.5, -2.5, 127.5, -128.5, torch.inf, -torch.inf, 1e30])
    for step in (1.0, 0.3):
        y = project(F.pad(x, (1, 2)).to(backend)[:, 1:38], int8(torch.eye(37), None, torch.ones(37), step), backend)
        assert torch.equal(y.cpu(), (x / torch.tensor(step)).round().clamp(-128, 127) * step)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_nan_fills_its_own_row_and_no_other(kernels, dtype):
    for rows, outputs, inputs in [(3, 2, 1), (70, 40, 37), (300, 136, 272), (9, 8, 4200)]:
        x, weight = torch.randint(-128, 128, (rows, inputs)).float(), torch.randint(-128, 128, (outputs, inputs))
        x[torch.rand(rows) < 0.2, torch.randint(inputs, ())] = x[0, 0] = x[-1, -1] = torch.nan
        x[1] = 1
        y = project(x, int8(weight, None, torch.full((outputs,), 2.0**-12), 1.0), kernels, dtype)
        expected = (x.double() @ weight.double().T * 2.0**-12).float().to(dtype)
        torch.testing.assert_close(y.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_panels_and_threads_divide_a_large_product():
    x, weight = torch.randint(-128, 128, (150, 4000)), (torch.randn(200, 4000) * 30).round().clamp(-128, 127)
    y = project(x.float(), int8(weight, None, torch.ones(200), 1.0))
    assert torch.equal(y, (x.double() @ weight.double().T).float())


# ---- A layer ----


class Layer:
    """`kinds` has a letter for each Linear: f for float, i for int8, and j for int8 with a finer step."""

    def __init__(self, kinds, width=48, inner=77, heads=3, function="erf"):
        self.heads, (self.function, self.activate), self.linears = heads, FUNCTIONS[function], []
        for kind, shape in zip(kinds, [(width, width)] * 4 + [(inner, width), (width, inner)], strict=True):
            weight, bias = torch.randn(shape) * shape[1] ** -0.5, torch.randn(shape[0]) / 4
            steps = weight.abs().amax(1) / 127
            levels = (weight / steps[:, None]).round()
            self.linears.append(Linear(Weight(weight), bias) if kind == "f" else int8(levels, bias, steps, STEPS[kind]))
        self.norms = [Norm(LAYER_NORM, 1 + torch.randn(width) / 4, torch.randn(width) / 4, eps) for eps in (1e-1, 1e-5)]

    def arguments(self, x, masks=None):
        parts = dict(zip(LINEARS + NORMS, self.linears + self.norms, strict=True))
        return {"x": x, **parts, "heads": self.heads, "scale": 0.2, "function": self.function, **(masks or {})}

    def __call__(self, x, **options):
        return launch(_C.encoder_layer, moved(self.arguments(x, **options), x.device, x.dtype), x.shape)

    def simulate(self, x, real):
        """In x's dtype, as a quantised model would."""

        def linear(index, x):
            (weight, _, steps, *_), bias, _, step, *_ = moved(self.linears[index], x.device, x.dtype)
            if step:
                weight = (weight.flatten(1)[:, : x.size(-1)] * steps[:, None]).to(x.dtype)
                x = ((x.float() / step).round().clamp(-128, 127) * step).to(x.dtype)
            return F.linear(x, weight, bias)

        def norm(index, x):
            return F.layer_norm(x, x.shape[-1:], *moved(self.norms[index], x.device, x.dtype)[1:4])

        q, k, v = (linear(i, x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for i in range(3))
        weights = (q @ k.mT * 0.2).masked_fill(~real[:, None, None], -torch.inf).softmax(-1)
        h = norm(0, x + linear(3, (weights @ v).transpose(1, 2).flatten(2)))
        return norm(1, h + linear(5, self.activate(linear(4, h))))


STEPS = {"i": 0.03, "j": 0.01}  # the second clips


def packed(real):
    slots = real.flatten().cumsum(0).view(real.shape) * real - 1
    return {"slots": slots.int(), "cu_seqlens": F.pad(real.sum(1).cumsum(0), (1, 0)), "tokens": int(real.sum())}


def check_layer(layer, x, real):
    exact, plain = layer.simulate(x.float(), real)[real], layer.simulate(x, real)[real].float()
    masked, skipping = layer(x, masks={"key_mask": real}), layer(x, masks=packed(real))
    assert masked.isfinite().all() and not skipping[~real].any()
    for y in (masked[real].float(), skipping[real].float()):
        errors = (y - exact).abs().amax(-1)
        if x.dtype == torch.float32:  # where a last bit tips a value to the next level, its tokens differ
            assert errors.median() < 1e-5 and errors.max() < 0.05
        else:
            assert torch.dist(y, exact) <= 1.5 * torch.dist(plain, exact)
            assert errors.max() <= 3 * (plain - exact).abs().max()


@pytest.mark.parametrize(
    "kinds, function",
    [
        ("ffffff", "erf"),
        ("iiiiii", "erf"),
        ("ijfjfi", "tanh"),
        ("fijfjf", "erf"),
        ("jiifij", "tanh"),
        ("iiiiii", "silu"),
    ],
)
def test_a_layer_equals_its_simulation(kernels, kinds, function):
    real = torch.arange(21) < torch.tensor([[21], [1], [13], [18]])
    real[3, 4] = False
    for dtype in HALVES if kernels.type == "cuda" else [torch.float32, HALVES[kinds[0] == "i"]]:
        for inner in (77, 80):
            x = torch.randn(4, 21, 48).to(kernels, dtype)
            check_layer(Layer(kinds, inner=inner, function=function), x, real.to(kernels))


@pytest.mark.parametrize("kinds", ["ffffff", "iiiiii", "ijfjfi", "jiifif"])
def test_nan_in_a_token_reaches_its_sequence_and_no_other(kernels, kinds):
    real = (torch.arange(21) < torch.tensor([[21], [6], [13]])).to(kernels)
    layer, x = Layer(kinds, inner=80), torch.randn(3, 21, 48).to(kernels, torch.float16)
    spoilt = x.clone()
    spoilt[1, 3, 40] = torch.nan
    for masks in ({"key_mask": real}, packed(real)):
        y, clean = layer(spoilt, masks=masks), layer(x, masks=masks)
        assert y[1, :6].isnan().all()
        if x.is_cuda and "slots" in masks:  # attention recomputes the NaN's neighbours, and rounds them otherwise
            exact, plain = (layer.simulate(each, real)[::2][real[::2]].float() for each in (x.float(), x))
            assert torch.dist(y[::2][real[::2]].float(), exact) <= 1.5 * torch.dist(plain, exact)
        else:
            assert torch.equal(y[::2], clean[::2])


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_infinity_is_clipped_for_other_tokens_and_spoils_its_own(device, dtype):
    if device.type == "cuda" and dtype == torch.float32:
        pytest.skip("float32 attention has no CUDA kernel")
    real = (torch.arange(40) < torch.tensor([[40], [35], [13], [3]])).to(device)
    layer, x = Layer("iiiiii"), torch.randn(4, 40, 48).to(device, dtype)
    x[1, 34, 47], x[2, 0, 0], x[3, 1, 5] = torch.inf, -torch.inf, min(torch.finfo(dtype).max, 1e18)
    expected = x.isinf().any(-1, keepdim=True).expand_as(x)
    for masks in ({"key_mask": real}, packed(real)):
        assert torch.equal(layer(x, masks=masks).isnan(), expected)


@pytest.mark.parametrize("source", ["query", "key", "value", "output", "up", "down", "norm"])
def test_nan_that_arises_inside_a_layer_comes_out(kernels, source):
    layer = Layer("iiiiii", inner=200)
    biases = [*(linear.bias for linear in layer.linears), layer.norms[0].bias]
    biases[["query", "key", "value", "output", "up", "down", "norm"].index(source)][-3] = torch.nan
    assert layer(torch.randn(7, 21, 48).to(kernels, torch.float16)).isnan().all()


@pytest.mark.parametrize("kinds", ["ffffff", "iiiiii"])
def test_any_bias_may_be_absent(kernels, kinds):
    layer = Layer(kinds)
    layer.linears[::2] = [linear._replace(bias=None) for linear in layer.linears[::2]]
    check_layer(layer, torch.randn(4, 21, 48).to(kernels, torch.float16), torch.ones(4, 21, device=kernels).bool())


@pytest.mark.parametrize("kinds", ["ffffff", "iiiiii", "iiiiif", "iiiifi"])
@pytest.mark.parametrize("width, heads", [(768, 12), (1280, 10)])
def test_a_layer_of_many_tiles(gpu_kernels, kinds, width, heads):
    real = torch.arange(250) < torch.randint(1, 251, (13, 1))
    x = torch.randn(13, 250, width).to(gpu_kernels, torch.float16)
    check_layer(Layer(kinds, width, 3000, heads), x, real.to(gpu_kernels))


@pytest.mark.caching
def test_a_layer_is_repeatable_and_can_be_captured(gpu_kernels):
    x = torch.randn(16, 256, 768).to(gpu_kernels, torch.bfloat16)
    arguments, y = moved(Layer("iiiiii", 768, 3072, 12).arguments(x), x.device, x.dtype), torch.empty_like(x)
    TORCH.launch(_C.encoder_layer, **arguments, y=y)
    expected, graph = y.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        TORCH.launch(_C.encoder_layer, **arguments, y=y)
    for _ in range(20):
        y.zero_()
        graph.replay()
        assert torch.equal(y, expected)


def test_slots_out_of_range_touch_no_memory(device):
    x = torch.randn(1, 4, 48).to(device, torch.bfloat16)
    slots = torch.tensor([[1, 2, 0, -(2**31)]], dtype=torch.int32)
    y = Layer("iiiiii")(x, masks={"slots": slots, "cu_seqlens": torch.tensor([0, 2]), "tokens": 2})
    assert y.isfinite().all() and y[0].any(-1).tolist() == [True, False, True, False]


def test_empty_batches(device):
    for shape in ((0, 5, 48), (2, 0, 48)):
        assert Layer("iiffii")(torch.ones(shape, device=device, dtype=torch.float16)).shape == shape


def test_every_tensor_is_checked(device):
    x = torch.randn(2, 3, 48)
    layer = moved(Layer("ififif").arguments(x, packed(torch.ones(2, 3).bool())) | {"y": x}, device, torch.float16)
    linear = {"x": layer["x"], "linear": layer["query"], "y": layer["y"]}
    for kernel, named in ((_C.encoder_layer, layer), (_C.int8_linear, linear)):
        arguments, tree = tree_flatten(named)
        for position, tensor in enumerate(arguments):
            if not torch.is_tensor(tensor):
                continue
            freed = tensor.clone()
            freed.untyped_storage().resize_(0)
            damage = [(tensor.to(torch.uint8), TypeError), (torch.stack([tensor] * 7), ValueError), (freed, ValueError)]
            for bad, error in damage:
                wrong = tree_unflatten([*arguments[:position], bad, *arguments[position + 1 :]], tree)
                with pytest.raises(error, match=r"has (dtype|shape|no data)"):
                    kernel(**wrong, matmul=TORCH.matmul)


@pytest.mark.parametrize(
    "path, value, message",
    [
        ("query.weight.scales", None, "query.weight_step must be a tensor"),
        ("query.input_step", 0.0, "query.input_step is 0, but must be a positive"),
        ("query.input_step", torch.nan, "query.input_step is nan"),
        ("key.weight.format", INT8, "key.weight has dtype float32, but must be int8"),
        ("key.weight.scales", torch.ones(48), "key.weight is in float, but was given scales"),
        ("attention_norm.weight", None, "attention_norm.weight must be a tensor"),
        ("attention_norm.eps", -1.0, "eps is -1"),
        ("heads", 5, "heads is 5, but must divide the width, 48"),
        ("heads", 4, "head dim 12"),
        ("function", 3, "function is a ReLU"),
        ("function", 5, "function is 5"),
        ("key_mask", torch.ones(2, 3).bool(), "slots was given with key_mask"),
        ("slots", None, "slots must be a tensor"),
        ("cu_seqlens", torch.tensor([0, 7]), "cu_seqlens[1] is 7"),
        ("tokens", 7, "tokens is 7, but must be 1 to 6"),
    ],
)
def test_bad_arguments_are_named(path, value, message):
    def replaced(owner, name, *deeper):
        if isinstance(owner, dict):
            return owner | {name: replaced(owner[name], *deeper) if deeper else value}
        return type(owner)(**replaced(owner._asdict(), name, *deeper))

    x = torch.randn(2, 3, 48)
    arguments = Layer("ififif").arguments(x, packed(torch.ones(2, 3).bool()))
    with pytest.raises((TypeError, ValueError, IndexError), match=re.escape(message)):
        launch(_C.encoder_layer, replaced(arguments, *path.split(".")), x.shape)


def test_a_linear_too_wide_for_exact_sums_is_refused():
    x = torch.ones(1, 65537)
    with pytest.raises(ValueError, match="has 65537 inputs, but in int8 may have at most 65536"):
        project(x, int8(x, None, torch.ones(1), 1.0))
