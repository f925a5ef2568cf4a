"""Half a decoder layer in one call. test_half_forms.py has the rarer forms, and two halves in one call."""

import re
from unittest import mock

import pytest
import torch

from fusedlm._blocks.halves import Binding
from fusedlm._fallback import Unsupported
from fusedlm._ops.activation import GELU_ERF, GELU_TANH
from fusedlm._ops.torch_library import TORCH

from . import halves
from .halves import GEMMA, GPT2, LINEARS, TABLES, attention, mlp
from .harness import as_tuple, check, evaluate, misaligned, randn, random_gradient, transposed

BF16 = torch.bfloat16
HEAD_NORMS = "norm", "q", "k"
EVERY_RANK = dict.fromkeys(LINEARS, 16)
MIXED_RANKS = {"in0": 3, "in2": 16, "out": 9}
TALL = 2, 150, 48  # enough rows for q's, k's and v's weights to be gathered

LAYOUTS = {
    "llama-mlp": (mlp, {}),
    "phi3-mlp": (mlp, {"parts": (2,), "biases": LINEARS}),
    "gemma-mlp": (mlp, {"form": GEMMA, "norms": ("norm", "post_norm"), "function": GELU_TANH}),
    "gpt2-mlp": (
        mlp,
        {"form": GPT2, "parts": (1,), "gated": False, "function": GELU_ERF, "transposed": True, "biases": LINEARS},
    ),
    "llama": (attention, {}),
    "qwen2": (attention, {"shape": TALL, "biases": ("in0", "in2")}),
    "qwen3": (attention, {"norms": HEAD_NORMS}),
    "phi3": (attention, {"fused": True, "rotary": 12, "window": 7}),
    "gemma3": (attention, {"form": GEMMA, "norms": (*HEAD_NORMS, "post_norm"), "softcap": 5.0, "scale": 0.3}),
    "gpt2": (
        attention,
        {"form": GPT2, "fused": True, "kv_heads": 4, "rotary": 0, "transposed": True, "biases": LINEARS},
    ),
}


def layout(name, device, dtype=BF16, **changes):
    make, options = LAYOUTS[name]
    if dtype == torch.float32 and device.type == "cuda" and make is attention and "autocast" not in changes:
        pytest.skip("attention on CUDA is 16-bit")
    return make(device, dtype, **options | changes)


def check_half(arguments, frozen=(), through=halves.fused):
    return check("halves", through=through, against=halves.plain, frozen=(*TABLES, *frozen), **arguments)


def exact_dtype(device):
    """Float32 leaves a mistake nowhere to hide, but CUDA's attention lacks it."""
    return torch.float32 if device.type == "cpu" else BF16


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(products, dtype, name):
    check_half(layout(name, products, dtype))


@pytest.mark.parametrize("name", ["gemma-mlp", "gemma3", "gpt2"])
def test_every_family_of_kernels(kernels, name):
    check_half(layout(name, kernels, shape=(2, 70, 64), ranks=MIXED_RANKS, residual_dropout=0.2))


@pytest.mark.parametrize("ranks", [None, EVERY_RANK], ids=["plain", "lora"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_sizes_of_a_real_model(gpu_kernels, name, ranks):
    sizes = {"inner": 1408} if "mlp" in name else {"heads": 8, "dim": 128}
    check_half(layout(name, gpu_kernels, shape=(3, 200, 1536), ranks=ranks, **sizes))


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("gated", [False, True], ids=["bert", "modernbert"])
def test_an_encoders_mlp(gpu_kernels, gated, dtype):
    """On Hopper the exact GELU's gradient is an epilogue of a GEMM."""
    form = {"parts": (1 + gated,), "gated": gated, "function": GELU_ERF, "biases": LINEARS}
    check_half(mlp(gpu_kernels, dtype, shape=(3, 401, 256), inner=328, **form))


@pytest.mark.parametrize("name", ["llama-mlp", "gpt2-mlp", "llama"])
def test_odd_sizes(device, name):
    sizes = {"inner": 19} if "mlp" in name else {"heads": 3, "kv_heads": 1, "dim": 8}
    check_half(layout(name, device, exact_dtype(device), shape=(3, 7, 37), ranks={"in0": 1, "out": 5}, **sizes))


@pytest.mark.parametrize(
    "heads",
    [
        {"dim": 8, "rotary": 0},
        {"dim": 24, "rotary": 16},
        {"dim": 80, "rotary": 20, "heads": 3, "kv_heads": 3},
        {"dim": 64, "interleaved": True},
        {"dim": 128, "heads": 10, "kv_heads": 5},
        {"dim": 256, "heads": 2, "kv_heads": 1},
    ],
    ids=str,
)
def test_norm_of_each_head(device, heads):
    check_half(layout("qwen3", device, exact_dtype(device), **heads))


@pytest.mark.parametrize("tables", ["shared", "of each entry", "float32"])
@pytest.mark.parametrize(
    "heads",
    [
        {"dim": 64, "heads": 6, "kv_heads": 1, "biases": LINEARS},
        {"dim": 64, "heads": 3, "kv_heads": 3, "fused": True, "ranks": {"in0": 8}},
        {"dim": 128, "heads": 2, "kv_heads": 1},
        {"dim": 256, "heads": 1, "kv_heads": 1},
        {"dim": 128, "heads": 2, "kv_heads": 1, "rotary": 64},
    ],
    ids=str,
)
def test_rope_in_its_neighbours_kernels(gpu_kernels, heads, tables):
    arguments = layout("llama", gpu_kernels, shape=(3, 101, 72), **heads)
    angles = randn(1 if tables == "shared" else 3, *arguments["cos"].shape[1:], on=gpu_kernels, dtype=torch.float32)
    dtype = torch.float32 if tables == "float32" else BF16
    check_half(arguments | {"cos": (3 * angles).cos().to(dtype), "sin": (3 * angles).sin().to(dtype)})


@pytest.mark.parametrize("name", ["llama-mlp", "llama"])
def test_several_tiles_for_each_multiprocessor(gpu_kernels, name):
    sizes = {"inner": 2056} if "mlp" in name else {"heads": 30, "kv_heads": 2, "dim": 64}
    check_half(layout(name, gpu_kernels, shape=(70, 101, 136), ranks=EVERY_RANK, **sizes))


@pytest.mark.parametrize("length", [64, 65, 127, 129, 449, 1025, 4033])
def test_lengths_that_share_a_plan(gpu_kernels, dtype, length):
    check_half(layout("phi3-mlp", gpu_kernels, dtype, shape=(1, length, 128), inner=320, ranks=EVERY_RANK))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(BF16, {}), (torch.float16, {"ranks": MIXED_RANKS}), (torch.float32, {"autocast": BF16, "ranks": EVERY_RANK})],
    ids=["plain", "lora", "autocast"],
)
@pytest.mark.parametrize("shape", [(1, 2, 8), (1, 129, 200), (3, 171, 904)], ids=str)
@pytest.mark.parametrize("name", ["llama-mlp", "gpt2-mlp", "qwen2", "gpt2"])
def test_sizes_that_wait_for_the_host(gpu, name, shape, dtype, options):
    sizes = {"inner": 2056} if "mlp" in name else {"heads": 12, "kv_heads": 4, "dim": 64}
    check_half(layout(name, gpu, dtype, shape=shape, **sizes, **options))


@pytest.mark.parametrize(("length", "small"), [(512, 9), (1024, 0)])
def test_only_those_sizes_take_the_small_product(gpu, profiled_kernels, length, small):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("there is no Hopper GPU")
    shape = 1, length, 896
    both = layout("llama-mlp", gpu, shape=shape, inner=4864), layout("qwen2", gpu, shape=shape, heads=14, dim=64)
    with profiled_kernels() as names:
        for arguments in both:
            evaluate(halves.fused, arguments, [random_gradient(arguments["x"])], TABLES)
    assert sum("small_matmul_kernel" in name for name in names) == small


def test_attention_options(device):
    dtype = exact_dtype(device)
    key_mask = (torch.rand(2, 20) < 0.8).to(device)
    sinks = randn(4, on=device, dtype=dtype)
    check_half(layout("llama", device, dtype, key_mask=key_mask, sinks=sinks, dropout=0.2, interleaved=True))
    boundaries = torch.tensor([0, 9, 40], device=device)
    key_range = torch.tensor([2, 33], dtype=torch.int32, device=device).repeat(1, 40, 1)
    check_half(layout("llama", device, dtype, shape=(1, 40, 48), cu_seqlens=boundaries, key_range=key_range))


@pytest.mark.parametrize("autocast", [None, BF16], ids=["bfloat16", "float32-tables"])
@pytest.mark.parametrize("options", [{}, {"causal": False, "window": 65}, {"dropout": 0.2}], ids=str)
def test_rope_is_undone_where_attention_rounds_its_gradients(kernels, options, autocast):
    sizes = {"shape": (2, 200, 48), "heads": 2, "kv_heads": 2, "dim": 64}
    check_half(layout("llama", kernels, torch.float32 if autocast else BF16, autocast=autocast, **sizes, **options))


def test_keys_that_are_mended_are_rotated_too(kernels):
    """NaN in one document's gradient spoils the tile that it shares with another."""
    boundaries = torch.tensor([0, 90, 200], device=kernels)
    arguments = layout("llama", kernels, shape=(1, 200, 48), heads=2, kv_heads=2, dim=64, cu_seqlens=boundaries)
    dy = random_gradient(arguments["x"])
    clean = evaluate(halves.fused, arguments, [dy], TABLES)["dx"][0, 90:].float()
    dy[0, 80] = torch.nan
    dx = evaluate(halves.fused, arguments, [dy], TABLES)["dx"][0].float()
    assert dx[:81].isnan().all() and (dx[90:] - clean).norm() < 0.01 * clean.norm()


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_k_and_v_are_returned_and_differentiable(device, name):
    arguments = layout(name, device, exact_dtype(device), returns_state=True)
    assert check_half(arguments).keys() >= {"out1", "out2"}

    frozen = (*TABLES, "in0_weight", "q_weight", "out_weight")  # which k does not depend on
    only_k = {"through": lambda **a: halves.fused(**a)[1], "against": lambda **a: halves.plain(**a)[1]}
    check("halves", frozen=frozen, **only_k, **arguments)


# ---- LoRA, dropout and dtypes ----


@pytest.mark.parametrize("name", LAYOUTS)
def test_lora(products, name):
    check_half(layout(name, products, exact_dtype(products), ranks=MIXED_RANKS))


@pytest.mark.parametrize(
    "dropouts", [dict.fromkeys(LINEARS, 0.25), {"in1": 0.5}, {"in0": 0.1}], ids=["all", "second", "first"]
)
@pytest.mark.parametrize("name", ["llama-mlp", "llama"])
def test_lora_dropout(products, name, dropouts):
    check_half(layout(name, products, exact_dtype(products), ranks=EVERY_RANK, lora_dropout=dropouts))


@pytest.mark.parametrize("name", ["gpt2-mlp", "gemma-mlp", "phi3"])
def test_residual_dropout(products, name):
    check_half(layout(name, products, exact_dtype(products), residual_dropout=0.1))


@pytest.mark.parametrize("name", LAYOUTS)
def test_float32_weights_under_autocast(products, name):
    check_half(layout(name, products, torch.float32, autocast=BF16))


@pytest.mark.parametrize("autocast", [None, BF16], ids=str)
@pytest.mark.parametrize("name", ["llama-mlp", "qwen3"])
def test_float32_lora_on_frozen_bfloat16_weights(products, name, autocast):
    arguments = layout(name, products, ranks=EVERY_RANK, autocast=autocast)
    adapters = {key: value.float() for key, value in arguments.items() if key.endswith(("_a", "_b"))}
    norms = {key: arguments[key].float() for key in arguments.keys() & {"norm_weight", "q_weight", *TABLES}}
    frozen = [key for key in arguments if key.endswith("_weight")]
    check_half(arguments | adapters | (norms if autocast else {}), frozen)


# ---- What is computed and kept ----


def count_products(arguments, trained):
    frozen = [key for key in arguments if key not in trained]
    upstream = [random_gradient(arguments["x"])]
    with mock.patch.object(TORCH, "matmul", wraps=TORCH.matmul) as matmul:
        evaluate(halves.fused, arguments, upstream, frozen)
    return matmul.call_count


@pytest.mark.parametrize("name", ["gemma-mlp", "gemma3"])
def test_any_one_tensor_may_be_the_only_one_trained(products, name):
    arguments = layout(name, products, exact_dtype(products), biases=("in1", "out"), ranks={"in1": 4, "out": 4})
    tensors = [key for key, value in arguments.items() if torch.is_tensor(value) and key not in TABLES]
    for trained in [*([key] for key in tensors), ["in0_weight", "in2_weight"]]:
        check_half(arguments, [key for key in tensors if key not in trained])


def test_products_are_few_and_frozen_weights_cost_none():
    cpu, weights = torch.device("cpu"), [f"{name}_weight" for name in LINEARS]
    short, tall = (layout("llama", cpu, torch.float32, shape=shape) for shape in ((2, 20, 48), TALL))
    assert count_products(tall, ["x", *weights]) == 6
    assert count_products(tall, ["x"]) == 4
    assert count_products(tall, ["out_weight"]) == 3
    assert count_products(short, ["x", *weights]) == 10


@pytest.mark.parametrize(
    ("name", "columns", "floats"), [("llama-mlp", 2 * 72, 2), ("llama", 128 + 64, 2 + 4), ("qwen3", 128 + 64, 2 + 4)]
)
def test_little_is_saved_and_gradients_are_not_copied(device, name, columns, floats):
    arguments = layout(name, device, shape=(2, 500, 48))
    for key, value in arguments.items():
        if torch.is_tensor(value) and key not in TABLES:
            value.requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = as_tuple(halves.fused(**arguments))[0]
    made = [tensor for tensor in saved if not any(tensor is value for value in arguments.values())]
    assert 0 <= sum(tensor.nbytes for tensor in made) - 1000 * (2 * columns + 4 * floats) < 2000  # for alignment

    y.backward(torch.ones_like(y), retain_graph=True)
    first, second = arguments["in0_weight"].grad, arguments["in1_weight"].grad
    assert second.data_ptr() == first.data_ptr() + first.nbytes
    once = second.clone()
    y.backward(torch.ones_like(y))
    torch.testing.assert_close(second, 2 * once, rtol=0.02, atol=0.02 * once.abs().max().item())


@pytest.mark.parametrize("change", [misaligned, transposed])
@pytest.mark.parametrize("name", ["gemma-mlp", "gemma3"])
def test_any_layout_of_the_tensors(device, name, change):
    arguments = layout(name, device, biases=LINEARS, ranks=EVERY_RANK)
    check_half({key: change(value) if torch.is_tensor(value) else value for key, value in arguments.items()})


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "changes"), [("gpt2-mlp", {}), ("gemma3", {"returns_state": True})])
def test_one_graph_with_the_same_results(device, name, changes, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(halves.fused, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    check_half(layout(name, device, ranks=MIXED_RANKS, **changes), through=compiled)


# ---- Errors ----


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("llama-mlp", {"gated": False}, ValueError, "there are 2 inputs of 144 features in all, but there must be one"),
        ("llama-mlp", {"in1_weight": (70, 48)}, ValueError, "must be a gate and an up of one size"),
        ("llama-mlp", {"out_weight": (48, 70)}, ValueError, "output.weight reads 70 features, but must read 72"),
        ("llama-mlp", {"out_weight": (40, 72)}, ValueError, "output.weight makes 40 features, but the inputs read 48"),
        ("llama-mlp", {"in0_a": (4, 48), "in0_b": (72, 5)}, ValueError, "inputs[0].lora.b has shape [72, 5]"),
        ("llama-mlp", {"x": (2, 0, 48)}, ValueError, "x has 0 rows"),
        ("llama-mlp", {"residual_dropout": 1.0}, ValueError, "dropout is 1, but must be"),
        (
            "llama-mlp",
            {"autocast": torch.float16},
            TypeError,
            "weight has dtype bfloat16, but must be float32 or float16",
        ),
        ("llama-mlp", {"x": (2, 20, 40)}, ValueError, "x has shape [2, 20, 40]"),
        ("llama", {"kv_heads": 1}, ValueError, "make 128 features, but must make 96 for 4 heads and 1 kv_heads"),
        ("llama", {"q_weight": (16,)}, ValueError, "q and k are normalised in different ways"),
        ("llama", {"x": (40, 48)}, ValueError, "x has 2 dimensions, but must be [batch, seq, width]"),
    ],
)
def test_errors(device, name, changes, error, message):
    made = {key: randn(*size, on=device, dtype=BF16) for key, size in changes.items() if isinstance(size, tuple)}
    with pytest.raises(error, match=re.escape(message)):
        halves.fused(**layout(name, device) | changes | made)


def test_what_the_kernels_cannot_do_is_unsupported(device):
    arguments = layout("llama", device)
    x = arguments["x"]
    for wrong, message in [(x[:0], "x has 0 rows"), (x.double(), "float64"), (x.half(), "x has dtype float16")]:
        with pytest.raises(Unsupported, match=message):
            halves.fused(**arguments | {"x": wrong})
    y = halves.fused(**arguments | {"cos": arguments["cos"].requires_grad_()})
    with pytest.raises(ValueError, match="the kernels give no gradient to a table"):
        y.sum().backward()


def test_attention_on_cuda_has_16_bits(gpu):
    with pytest.raises(Unsupported, match="attention on CUDA needs bfloat16 or float16"):
        halves.fused(**attention(gpu, torch.float32))


def doubled_in_turn(value):
    """Copies of a call's argument, each with one of its tensors twice as wide."""
    if torch.is_tensor(value):
        yield torch.cat((value, value), -1)
    elif isinstance(value, tuple):
        for i, member in enumerate(value):
            yield from ((*value[:i], wrong, *value[i + 1 :]) for wrong in doubled_in_turn(member))


@pytest.mark.parametrize("name", ["gemma-mlp", "gemma3"])
def test_the_extension_checks_every_tensor_and_writes_nothing_without_workspace(device, name):
    extras = {"returns_state": True, "has_sinks": True} if name == "gemma3" else {}
    options = {"biases": LINEARS, "ranks": EVERY_RANK, "residual_dropout": 0.1, "autocast": BF16}
    arguments = layout(name, device, torch.float32, **options, **extras)
    upstream = [torch.ones_like(output) for output in as_tuple(halves.fused(**arguments))]
    with mock.patch.object(Binding, "_launch", autospec=True, side_effect=Binding._launch) as launch:
        evaluate(halves.fused, arguments, upstream, frozen=TABLES)

    assert launch.call_count == 2
    for (_, kernel, _, x, named), _ in launch.call_args_list:
        named = {"x": x, **named, "matmul": TORCH.matmul}
        values = [*named.values(), *named["halves"][1], *named.get("gradients", ((), ()))[1]]
        tensors = [value.detach().fill_(3) for value in values if torch.is_tensor(value)]
        assert kernel(**named) > 0
        assert all(tensor.eq(3).all() for tensor in tensors)
        saved = "spent" if "spent" in named else "saved"
        changes = [{key: wrong} for key in named.keys() - {saved} for wrong in doubled_in_turn(named[key])]
        assert len(changes) == len(tensors) - 1
        for change in [*changes, {saved: named[saved][: len(named[saved]) // 2]}]:
            with pytest.raises(ValueError, match=", but"):
                kernel(**named | change)
