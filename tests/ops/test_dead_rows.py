"""Rows that must give no gradient, whatever arrives from above: ignored ones, and on a GPU all beside a bad label."""

import contextlib
import math

import pytest
import torch

import fusedlm.functional as F
from fusedlm.nn import LigerCrossEntropyLoss, LigerFusedLinearCrossEntropyLoss

from .examples import example
from .harness import evaluate, stock_code

LOSSES = ["cross_entropy", "linear_cross_entropy"]
NOT_FINITE = math.inf, -math.inf, math.nan


def gradients(function, arguments, *upstream):
    results = evaluate(function, arguments, upstream)
    return {key: value for key, value in results.items() if key.startswith("d")}


def assert_zero(found):
    assert found and all(gradient.eq(0).all() for gradient in found.values()), found


def without_labels(name, device, dtype, **changes):
    arguments = example(name, device, dtype) | changes
    arguments["target"].fill_(-100)
    return arguments


def assert_no_label_gives_no_gradient(name, device, dtype, **changes):
    function, arguments = getattr(F, name), without_labels(name, device, dtype, **changes)
    for count in (0, torch.tensor(0, device=device)):
        assert function(**arguments, num_items_in_batch=count).isnan()  # 0 / 0, as in transformers
        assert_zero(gradients(function, arguments | {"num_items_in_batch": count}, torch.ones((), device=device)))
    for reduction, shape in (("mean", ()), ("sum", ()), ("none", arguments["target"].shape)):
        if reduction != "none" or name == "cross_entropy":
            for value in NOT_FINITE:
                upstream = torch.full(shape, value, device=device)
                assert_zero(gradients(function, arguments | {"reduction": reduction}, upstream))


def test_logits_without_a_label(backend, dtype):
    assert_no_label_gives_no_gradient("cross_entropy", backend, dtype)


def test_a_head_without_a_label(device, dtype, plan):
    assert_no_label_gives_no_gradient("linear_cross_entropy", device, dtype)


def test_a_plain_head_without_a_label(gpu_kernels, plan):
    plain = {"bias": None, "label_smoothing": 0.0, "z_loss": 0.0}  # as Hopper's epilogue takes it
    assert_no_label_gives_no_gradient("linear_cross_entropy", gpu_kernels, torch.bfloat16, **plain)


@pytest.mark.parametrize("name", LOSSES)
def test_stock_code_without_a_label(name):
    with stock_code():
        assert_no_label_gives_no_gradient(name, "cpu", torch.float32)


@pytest.mark.parametrize("plain", [{}, {"bias": None, "label_smoothing": 0.0, "z_loss": 0.0}], ids=["all", "plain"])
def test_only_live_rows_meet_a_scale_that_is_not_finite(device, dtype, plan, plain):
    arguments = example("linear_cross_entropy", device, dtype) | plain
    ignored = arguments["target"] == -100
    for value in NOT_FINITE:
        found = gradients(F.linear_cross_entropy, arguments, torch.tensor(value, device=device))
        assert ignored.any() and found["dhidden"][ignored].eq(0).all()
        assert not found["dhidden"][~ignored].isfinite().any()  # a loss scaler must see the overflow


@pytest.mark.parametrize("route", [contextlib.nullcontext, stock_code], ids=["kernels", "stock"])
def test_log_probs_ignore_what_reaches_ignored_rows(device, dtype, route):
    arguments = example("linear_logprobs", device, dtype)
    ignored, upstream = arguments["target"] == -100, torch.randn(2, 2, 12, device=device)
    with route():
        expected = gradients(F.linear_logprobs, arguments, *upstream.masked_fill(ignored, 0))
        for value in NOT_FINITE:
            found = gradients(F.linear_logprobs, arguments, *upstream.masked_fill(ignored, value))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_modules_without_a_label(device, reduction, weighted):
    arguments = without_labels("linear_cross_entropy", device, torch.float32)
    hidden, weight, bias, target = (arguments[key] for key in ("hidden", "weight", "bias", "target"))
    weights = torch.rand(len(weight), device=device) if weighted else None
    upstream = torch.full(target.shape if reduction == "none" else (), math.inf, device=device)
    head = LigerFusedLinearCrossEntropyLoss(weights, reduction=reduction, use_token_scaling=True)
    assert_zero(gradients(head, {"lin_weight": weight, "_input": hidden, "target": target, "bias": bias}, upstream))
    loss = LigerCrossEntropyLoss(weights, reduction=reduction)
    assert_zero(gradients(loss, {"_input": hidden @ weight.T, "target": target}, upstream))


def behind_a_slow_kernel(step, spoil, message):
    """Both passes are queued before a kernel meets what `spoil` has written, so the error comes after them."""
    step()  # loading a kernel would wait for the GPU
    spoil()
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    try:
        return step()
    finally:
        torch.cuda.synchronize()
        with pytest.raises(IndexError, match=message):
            F.gelu(torch.ones(8, device="cuda"))


@pytest.fixture
def host_runs_ahead(pytestconfig):
    if pytestconfig.getoption("sanitized"):
        pytest.skip("the sanitizer makes the host wait for each kernel")


@pytest.mark.usefixtures("host_runs_ahead")
@pytest.mark.parametrize("plain", [{}, {"bias": None, "label_smoothing": 0.0, "z_loss": 0.0}], ids=["all", "plain"])
def test_a_bad_label_gives_the_head_no_gradient(gpu_kernels, plan, plain):
    arguments = example("linear_cross_entropy", gpu_kernels, torch.bfloat16) | plain
    upstream = [torch.ones((), device=gpu_kernels)]
    results = behind_a_slow_kernel(
        lambda: evaluate(F.linear_cross_entropy, arguments, upstream),
        lambda: arguments["target"][1, 2].fill_(50),
        "vocabulary",
    )
    assert results.pop("out0").isnan()
    assert_zero(results)


@pytest.mark.usefixtures("host_runs_ahead")
@pytest.mark.parametrize(("name", "leaf"), [("cross_entropy", "logits"), ("linear_logprobs", "weight")])
def test_a_bad_label_whose_nan_spreads_to_other_rows(gpu_kernels, name, leaf):
    changes = {"reduction": "none"} if name == "cross_entropy" else {"bias": None}
    arguments = example(name, gpu_kernels, torch.bfloat16) | changes
    arguments[leaf].requires_grad_()

    def step():
        loss = sum(getattr(F, name)(**arguments)).sum().square()
        return loss, *torch.autograd.grad(loss, arguments[leaf])

    loss, gradient = behind_a_slow_kernel(step, lambda: arguments["target"][1, 2].fill_(-1), "vocabulary")
    assert loss.isnan() and gradient.eq(0).all()


@pytest.mark.usefixtures("host_runs_ahead")
def test_bad_boundaries_give_attention_no_gradient(gpu_kernels):
    arguments = dict(zip("qkv", torch.randn(3, 1, 150, 2, 64, device=gpu_kernels).bfloat16(), strict=True))
    arguments["cu_seqlens"] = torch.tensor([0, 50, 150], device=gpu_kernels)
    upstream = [torch.ones_like(arguments["q"])]
    results = behind_a_slow_kernel(
        lambda: evaluate(F.attention, arguments, upstream), lambda: arguments["cu_seqlens"][1].fill_(200), "cu_seqlens"
    )
    assert_zero(results)
