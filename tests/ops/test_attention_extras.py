"""Attention's sinks, dropout and deterministic backward pass."""

from unittest import mock

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedlm.functional as F
from fusedlm._ops.torch_library import TORCH

from .harness import check, evaluate, guarded_memory, randn
from .test_attention import check_mask, every_mask, every_tile_size, heads_of, masks, results_of

SOME_MASKS = ["left-padding", "holes", "padded-decode", "window-in-a-cache", "packed-with-tail", "scattered-ranges"]


def finest_dtype(device):
    return torch.float16 if device.type == "cuda" else torch.float32


# ---- Sinks ----


@pytest.mark.parametrize("mask", SOME_MASKS)
def test_sinks(kernels, mask):
    dtype = finest_dtype(kernels)
    check_mask(kernels, dtype, mask, causal=True, sinks=torch.tensor([0.5, 3.0]).to(kernels, dtype))


@pytest.mark.parametrize("sink_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_sinks_of_any_size(kernels, sink_dtype):
    sinks = torch.tensor([-torch.inf, -200.0, 2.0, 200.0]).to(kernels, sink_dtype)
    check("attention", sinks=sinks, softcap=5.0, **heads_of(kernels, torch.bfloat16, 130))


@pytest.mark.parametrize("ordered", [False, True], ids=["unordered", "ordered"])
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 5, 5), (2, 0, 5), (2, 0, 300), (2, 5, 0)])
def test_attention_to_nothing_gives_zero_gradients(kernels, ordered, batch, q_len, k_len):
    sinks = randn(4, on=kernels, dtype=torch.float32)
    with mock.patch.object(TORCH, "is_deterministic", return_value=ordered):
        results = check("attention", sinks=sinks, **heads_of(kernels, torch.bfloat16, q_len, k_len, batch))
    assert all(results[key].eq(0).all() for key in ("dq", "dk", "dv", "dsinks"))


def test_sinks_alone_may_want_a_gradient(kernels):
    sinks = randn(4, on=kernels, dtype=torch.float32)
    assert "dsinks" in check("attention", frozen="qkv", sinks=sinks, **heads_of(kernels, torch.bfloat16, 70))


# ---- Dropout ----


@pytest.mark.parametrize("mask", SOME_MASKS)
def test_dropout(kernels, mask):
    check_mask(kernels, finest_dtype(kernels), mask, causal=True, dropout=0.25)


@every_tile_size
def test_everything_at_once(kernels, dim):
    sinks, heads = randn(4, on=kernels, dtype=torch.float32), heads_of(kernels, torch.bfloat16, 137, 210, dim=dim)
    check("attention", dropout=0.1, sinks=sinks, softcap=3.0, window=150, **heads)


def kept_weights(device, dropout):
    """Bool [batch, seq, heads, key], read through one-hot values."""
    q = torch.zeros(4, 256, 8, 256, dtype=torch.bfloat16, device=device)
    return F.attention(q, q, torch.eye(256).to(q)[:, None].expand_as(q), dropout=dropout) > 0


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_is_independent_noise(device, dropout):
    first, second = (
        (kept_weights(device, dropout).double() - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5 for _ in range(2)
    )

    def is_noise(x, dims=(0, 1, 2, 3)):
        """Each mean over `dims` lies within 5.5 standard errors of zero."""
        means = x.mean(dims)
        return means.abs().max() < 5.5 * (means.numel() / x.numel()) ** 0.5

    assert all(is_noise(first, dims) for dims in [(0, 1, 2, 3), (0, 1, 2), (0, 2, 3), (1, 3), (3,)])
    assert is_noise(first * second), "two calls are correlated"
    for dim in range(4):
        for shift in (1, 2, 3):
            assert is_noise(first * first.roll(shift, dim)), f"neighbours along dimension {dim} are correlated"
    assert is_noise(first * first.roll((1, 1), (1, 3))), "diagonal neighbours are correlated"


def test_dropout_follows_the_torch_seed(device):
    heads, outputs = heads_of(device, torch.bfloat16, 70), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(F.attention(**heads, dropout=0.1))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


def test_dropout_follows_the_numpy_seed():
    q, outputs = numpy.random.default_rng(0).standard_normal((1, 20, 2, 8), numpy.float32), []
    for seed in (1, 1, 2):
        numpy.random.seed(seed)
        outputs.append(F.attention(q, q, q, dropout=0.1))
    assert numpy.array_equal(outputs[0], outputs[1])
    assert not numpy.array_equal(outputs[0], outputs[2])


def test_no_dropout_draws_nothing():
    heads = heads_of("cpu", torch.float32, 5)
    state = torch.get_rng_state()
    F.attention(**heads, dropout=0.0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("route", ["reentrant", "non-reentrant", "compiled"])
@pytest.mark.usefixtures("deterministic")
def test_both_passes_drop_the_same_weights(device, route):
    def attend(q, k, v):
        return F.attention(q, k, v, causal=True, dropout=0.3)

    def through_route(*heads):
        if route == "compiled":
            return torch.compile(attend, backend="aot_eager", fullgraph=True)(*heads)
        return checkpoint(attend, *heads, use_reentrant=route == "reentrant")

    heads, results = heads_of(device, torch.bfloat16, 70), []
    for function in (attend, through_route):
        torch.manual_seed(1)
        leaves = [x.clone().requires_grad_() for x in heads.values()]
        function(*leaves).backward(heads["q"])
        results.append([x.grad for x in leaves])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_both_passes_drop_the_same_weights_under_inductor(gpu):
    """The output is linear in v, so the two products below are one number if the masks are."""
    q, k, v = (x.requires_grad_() for x in heads_of(gpu, torch.float16, 70).values())
    out = torch.compile(lambda *heads: F.attention(*heads, dropout=0.5), fullgraph=True)(q, k, v)
    (dv,) = torch.autograd.grad(out, v, out.detach())
    torch.testing.assert_close((dv.float() * v).sum(), out.float().square().sum(), rtol=2e-3, atol=0)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.caching
def test_each_replay_of_a_graph_draws_anew(gpu_kernels):
    heads, graph = heads_of(gpu_kernels, torch.bfloat16, 130), torch.cuda.CUDAGraph()
    results_of(heads, heads["q"], dropout=0.3)
    with torch.cuda.graph(graph):
        results = results_of(heads, heads["q"], dropout=0.3)
    torch.manual_seed(1)
    expected = [results_of(heads, heads["q"], dropout=0.3) for _ in range(2)]
    assert not torch.equal(expected[0][0], expected[1][0])
    torch.manual_seed(1)
    for eager in expected:
        graph.replay()
        torch.testing.assert_close(results, eager, rtol=0, atol=0)


# ---- The deterministic backward pass ----


@every_tile_size
@every_mask
def test_ordered_sums(gpu_kernels, dim, mask):
    with mock.patch.object(TORCH, "is_deterministic", return_value=True):
        check_mask(gpu_kernels, torch.bfloat16, mask, dim, causal=True)


@every_tile_size
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 300}, {"window": 65}], ids=str)
def test_thirty_runs_are_identical(gpu_kernels, dim, options):
    arguments = heads_of(gpu_kernels, torch.bfloat16, 2100, batch=3, heads=6, kv_heads=3, dim=dim) | options
    arguments["sinks"] = randn(6, on=gpu_kernels, dtype=torch.float32)
    upstream = [torch.randn_like(arguments["q"])]
    unordered = evaluate(F.attention, arguments, upstream)
    with mock.patch.object(TORCH, "is_deterministic", return_value=True), guarded_memory():
        first = evaluate(F.attention, arguments, upstream)
        for _ in range(29):
            torch.testing.assert_close(evaluate(F.attention, arguments, upstream), first, rtol=0, atol=0)
    for name, expected in unordered.items():  # a few elements round the other way
        assert (first[name] - expected).float().norm() < 1e-3 * expected.float().norm(), name


@pytest.mark.usefixtures("deterministic")
def test_torch_s_switch_orders_the_sums(device):
    q_len, k_len, batch, restrictions = masks(device)["holes"]
    heads = heads_of(device, torch.bfloat16, q_len, k_len, batch)
    with mock.patch.object(TORCH, "launch", wraps=TORCH.launch) as launch:
        results_of(heads, heads["q"], **restrictions)
    assert launch.call_args.args[1]["deterministic"] is True
