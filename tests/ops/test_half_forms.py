"""Every form that a half may take, beyond those of test_halves.py, and two halves in one call."""

import re
from unittest import mock

import pytest
import torch

from fusedlm import _C
from fusedlm._blocks import halves as blocks
from fusedlm._blocks.cores.attention import GATE_BY_HEAD, QKV_BY_HEAD
from fusedlm._fallback import Unsupported
from fusedlm._ops.activation import GELU_TANH, RELU, RELU_SQUARED

from . import halves
from .halves import GEMMA, GPT2, LINEARS, TABLES, attention, mlp
from .harness import as_tuple, check, evaluate, misaligned, random_gradient
from .test_halves import BF16, EVERY_RANK, HEAD_NORMS, MIXED_RANKS, check_half, count_products, exact_dtype

POST_NORM = {"norms": ("post_norm",)}
NEOX = {"form": GPT2, "fused": True, "order": QKV_BY_HEAD, "heads": 4, "kv_heads": 4, "rotary": 8}
QWEN3_5 = {"form": GEMMA, "norms": HEAD_NORMS, "gated": True, "order": GATE_BY_HEAD, "rotary": 8}
OLMO2 = {"norms": ("q", "k", "post_norm"), "whole_norms": True}

MLPS = {
    "mlp with no norm": {"norms": ()},
    "mlp with a post-norm alone": POST_NORM,
    "mlp with a scaled post-norm": {"norms": ("norm", "post_norm"), "residual_scale": 0.4},
    "scaled mlp": {"residual_scale": -1.5},
    "relu": {"function": RELU, "parts": (1,), "gated": False, "form": GPT2},
    "gated relu": {"function": RELU, "parts": (2,)},
    "squared relu": {"function": RELU_SQUARED, "parts": (1,), "gated": False},
    "gated squared relu": {"function": RELU_SQUARED},
}
ATTENTIONS = {
    "no norm": {"norms": ()},
    "scaled post-norm": POST_NORM | {"residual_scale": 0.4},
    "scaled": {"residual_scale": 0.22, "scale": 0.1},
    "whole norms": OLMO2,
    "whole layer norms": {"form": GPT2, "norms": HEAD_NORMS, "whole_norms": True, "fused": True},
    "sinks": {"has_sinks": True, "window": 5},
    "gate": {"gated": True},
    "gate and head norms": {"gated": True, "norms": HEAD_NORMS},
    "gate by head": QWEN3_5,
    "gate by head alone": {"gated": True, "order": GATE_BY_HEAD, "fused": True},
    "qkv by head": NEOX,
    "qkv by head, all rotated": NEOX | {"rotary": None},
    "clamp": {"clamp": halves.LIMIT, "rotary": 8},
    "clamp and whole norms": OLMO2 | {"clamp": halves.LIMIT, "gated": True},
    "query scales": {"scales_queries": True, "fused": True},
    "query scales and head norms": {"scales_queries": True, "norms": HEAD_NORMS, "interleaved": True},
}
PAIRS = {
    "in sequence": ((attention, {"norms": HEAD_NORMS}), (mlp, {}), {}),
    "post-norms in sequence": ((attention, OLMO2), (mlp, POST_NORM | {"function": GELU_TANH}), {}),
    "mlp first": ((mlp, {"residual_scale": 0.5}), (attention, {"gated": True}), {}),
    "in parallel": ((attention, NEOX), (mlp, {"form": GPT2}), {"parallel": True}),
    "with one norm": ((attention, {}), (mlp, {"residual_scale": 0.5}), {"parallel": True, "shares_norm": True}),
    "in parallel with no norm": ((mlp, {"norms": ()}), (mlp, POST_NORM), {"parallel": True}),
}
DECODED = [*MLPS, *ATTENTIONS, *PAIRS]

MLPS["mlp of BERT"] = {"form": GPT2, "norms": ("sum_norm",), "parts": (1,), "gated": False}
ATTENTIONS["a norm of the sum"] = {"norms": ("norm", "sum_norm"), "residual_scale": 0.4}
MLPS |= {"inner dropout": {"dropout": 0.3}, "ungated inner dropout": {"dropout": 0.3, "parts": (1,), "gated": False}}
PARTS = {
    "before": {"part": "before", "scales_queries": True},
    "before, with head norms and a gate": {"part": "before", "norms": HEAD_NORMS, "gated": True},
    "before, with whole norms": {"part": "before", "norms": ("q", "k"), "whole_norms": True, "clamp": halves.LIMIT},
    "before, with qkv by head": NEOX | {"part": "before"},
    "before, with a gate by head": {"part": "before", "gated": True, "order": GATE_BY_HEAD},
    "after": {"part": "after"},
    "after, with a gate": POST_NORM | {"part": "after", "gated": True, "residual_scale": 0.4},
}
FORMS = [*MLPS, *ATTENTIONS, *PARTS, *PAIRS]
each_form = pytest.mark.parametrize("name", FORMS)


def form(name, device, dtype, of_attention=(), of_mlp=(), **changes):
    def half(make, options):
        own = dict(of_mlp if make is mlp else of_attention)
        if options.get("order") == QKV_BY_HEAD and "heads" in own:
            own["kv_heads"] = own["heads"]
        if "part" in options:
            own = {key: value for key, value in own.items() if key not in ("returns_state", "dropout")}
        return make(device, dtype, **options | changes | own)

    if name in PAIRS:
        first, second, how = PAIRS[name]
        return halves.both(half(*first), half(*second), **how)
    return halves.off_the_kinks(half(mlp, MLPS[name]) if name in MLPS else half(attention, (ATTENTIONS | PARTS)[name]))


def check_under_autocast(arguments):
    """Each result is a float32 sum of bfloat16 terms, so its floor is bfloat16's last place."""
    upstream = list(map(random_gradient, as_tuple(halves.plain(**arguments))))
    plain = evaluate(halves.plain, arguments, upstream, TABLES)
    floats = {key: value for key, value in plain.items() if value.dtype == torch.float32}
    noise = {key: torch.finfo(BF16).eps * value.abs().max().item() for key, value in floats.items()}
    check("halves", through=halves.fused, against=halves.plain, frozen=TABLES, noise=noise, **arguments)


@each_form
def test_forms(products, name):
    check_half(form(name, products, exact_dtype(products), biases=LINEARS))


@each_form
def test_with_lora_dropout_and_the_state(products, name):
    lora = {"ranks": MIXED_RANKS | {"in3": 5}, "lora_dropout": {"in0": 0.2, "in3": 0.3, "out": 0.1}}
    own = {"returns_state": True, "dropout": 0.2}
    check_half(form(name, products, exact_dtype(products), own, **lora, residual_dropout=0.1))


@pytest.mark.parametrize("ranks", [None, EVERY_RANK], ids=["plain", "lora"])
@each_form
def test_float32_weights_under_autocast(products, name, ranks):
    own = {"returns_state": not ranks}
    check_under_autocast(form(name, products, torch.float32, own, autocast=BF16, ranks=ranks, biases=("in0", "out")))


@pytest.mark.parametrize("norms", [HEAD_NORMS, ("norm",)], ids=["head norms", "none"])
@pytest.mark.parametrize(("dim", "rotary"), [(64, 64), (72, 72), (48, 48), (64, 32)])
def test_rope_along_two_axes(kernels, dim, rotary, norms):
    """On CUDA, a head's norm rotates in passing if a quarter is whole packs. A GEMM or attention must never."""
    sizes = {"dim": dim, "rotary": rotary, "shape": (2, 70, 64)}
    check_half(attention(kernels, BF16, axial=True, norms=norms, fused=True, returns_state=dim == 48, **sizes))


@pytest.mark.parametrize("name", ["gated relu", "squared relu", "gate by head", "clamp and whole norms", "scaled"])
def test_every_family_of_kernels(kernels, name):
    check_half(form(name, kernels, torch.float16, {"dim": 24}, shape=(2, 70, 64)))


@pytest.mark.parametrize(
    "changes", [{}, {"ranks": EVERY_RANK, "of_attention": {"returns_state": True}}], ids=["plain", "lora and state"]
)
@each_form
def test_sizes_of_a_real_model(gpu_kernels, name, changes):
    own = {"heads": 8, "dim": 128} | changes.get("of_attention", {})
    sizes = {"shape": (3, 200, 1536), "of_attention": own, "of_mlp": {"inner": 1408}}
    check_half(form(name, gpu_kernels, BF16, **changes | sizes))


@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, None), (torch.float32, BF16)], ids=["plain", "autocast"])
@each_form
def test_sizes_that_wait_for_the_host(gpu, name, dtype, autocast):
    sizes = {"heads": 12, "kv_heads": 4, "dim": 64}, {"inner": 2056}
    arguments = form(name, gpu, dtype, *sizes, shape=(3, 171, 904), autocast=autocast, biases=("in0", "out"))
    (check_under_autocast if autocast else check_half)(arguments)


@pytest.mark.parametrize("name", ["no norm", "mlp with no norm", "gate", "after, with a gate", "in parallel"])
def test_odd_sizes_and_addresses(device, name):
    """With no norm before them, the GEMMs read x where it lies."""
    arguments = form(name, device, exact_dtype(device), {"dim": 8}, {"inner": 19}, shape=(3, 7, 37), biases=LINEARS)
    check_half({key: misaligned(value) if torch.is_tensor(value) else value for key, value in arguments.items()})


@pytest.mark.parametrize(
    "name",
    [
        *("inner dropout", "no norm", "whole layer norms", "sinks", "gate and head norms", "clamp and whole norms"),
        *("before, with head norms and a gate", "after, with a gate", "post-norms in sequence", "with one norm"),
    ],
)
def test_any_one_tensor_may_be_the_only_one_trained(products, name):
    arguments = form(name, products, exact_dtype(products), shape=(2, 9, 48), biases=("in1",), ranks={"out": 4})
    tensors = [key for key, value in arguments.items() if torch.is_tensor(value) and key not in TABLES]
    for trained in tensors:
        check_half(arguments, [key for key in tensors if key != trained])


@pytest.mark.parametrize("name", ["whole norms", "gate by head", "qkv by head", "in sequence", "in parallel"])
def test_only_the_state_may_have_a_gradient(device, name):
    def of_state(function):
        def call(**arguments):
            y, k, v = function(**arguments)
            return torch.cat((k, v), -1) + (0 if function is halves.fused else 0 * y.sum())  # which reaches every leaf

        return call

    arguments = form(name, device, exact_dtype(device), {"returns_state": True})
    check("halves", through=of_state(halves.fused), against=of_state(halves.plain), frozen=TABLES, **arguments)


# ---- Where the gradients lie, and what is saved ----


@pytest.mark.parametrize("frozen", [(), ("in1_weight", "in0_bias"), ("in0_weight", "in3_weight", "in2_bias")], ids=str)
@pytest.mark.parametrize("name", ["gate", "with one norm"])
def test_gradients_end_to_end_or_apart(products, name, frozen):
    """The operators, which torch.compile calls, may return no views."""
    arguments = form(name, products, exact_dtype(products), biases=LINEARS)
    joined = check_half(arguments, frozen)
    with mock.patch.object(blocks, "can_call_directly", return_value=False):
        apart = check_half(arguments, frozen)
    for part in ("weight", "bias"):
        keys = [key for key in joined if re.fullmatch(rf"din\d_{part}", key)]
        storages = [len({found[key].untyped_storage().data_ptr() for key in keys}) for found in (joined, apart)]
        assert storages == [1, len(keys)]


def test_neighbouring_gradients_come_from_one_gemm():
    arguments = form("gate", "cpu", torch.float32)
    counts = [count_products(arguments, [f"in{i}_weight" for i in trained]) for trained in ("0", "0123", "013")]
    assert [count - counts[0] for count in counts] == [0, 0, 1]


@pytest.mark.parametrize("parallel", [False, True])
def test_only_halves_in_sequence_save_what_lies_between_them(parallel):
    def saved_bytes(arguments):
        key, tensors = halves.described(**arguments)
        return len(blocks.binding_of(key).forward(arguments["x"], tensors, saves=True)[2])

    half = mlp("cpu", torch.float32, shape=(2, 100, 48))
    between = saved_bytes(halves.both(half, half, parallel)) - 2 * saved_bytes(half)
    assert between == (0 if parallel else half["x"].nbytes)


def test_each_core_counts_its_passes():
    arguments, before = form("in sequence", "cpu", torch.float32), _C.core_counts()
    evaluate(halves.fused, arguments, [random_gradient(as_tuple(halves.fused(**arguments))[0])], TABLES)
    for core in ("Attention", "Mlp"):
        assert _C.core_counts()[core] == (before[core][0] + 2, before[core][1] + 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"order": QKV_BY_HEAD}, "no kernel for heads in order 1"),
        ({"order": 3}, "no kernel for heads in order 3"),
        (NEOX | {"norms": HEAD_NORMS, "form": GEMMA}, "no kernel for heads in order 1"),
        (QWEN3_5 | {"clamp": 1.0}, "no kernel for heads in order 2"),
        (QWEN3_5 | {"part": "before"}, "no kernel for heads in order 2"),
        (NEOX | {"scales_queries": True}, "query_scales needs q's heads side by side"),
        ({"clamp": -1.0}, "clamp is -1"),
        ({"clamp": 1.0, "rotary": 0}, "a clamp needs RoPE or a norm after it"),
        ({"form": GPT2, "norms": HEAD_NORMS}, "not like RMSNorms with a weight"),
        ({"residual_scale": float("inf")}, "scale is inf, but must be finite"),
        ({"part": "before", "has_sinks": True}, "sinks was given to a part that does not run attention"),
        ({"part": "before", "norms": ("post_norm",)}, "a norm was given without the Linear"),
        ({"part": "after", "norms": ("norm",)}, "a norm was given without the Linear"),
        ({"part": "after", "returns_state": True}, "there are no inputs to work on"),
        ({"part": "after", "gated": True, "dim": 12}, "head dim 12"),
    ],
    ids=str,
)
def test_forms_with_no_kernel_are_refused(device, changes, message):
    with pytest.raises(Unsupported, match=re.escape(message)):
        halves.fused(**attention(device, BF16, **changes))


def test_attention_works_in_what_the_mlp_has_spent():
    """Unless the graph is kept. Either way the gradients are the same."""
    like = {"shape": (4, 256, 48)}
    first = attention("cpu", torch.bfloat16, heads=32, kv_heads=32, dim=16, **like)
    arguments = halves.both(first, mlp("cpu", torch.bfloat16, inner=768, **like))
    key, tensors = halves.described(**arguments)
    binding, x, sizes, gradients = blocks.Binding(key), arguments["x"].requires_grad_(), [], []
    y = binding(x, tensors)[0]
    for keeps in True, False:
        binding.workspace_bytes.clear()
        gradients += torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=keeps)
        sizes += binding.workspace_bytes.values()
    assert sizes[0] - sizes[1] >= 4 * 256 * 2 * 1536
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02 * gradients[0].abs().max().item())
