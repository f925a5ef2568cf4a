"""fusedlm.nn's losses, against Liger's definitions written with torch's cross-entropy."""

from functools import partial

import pytest
import torch

from fusedlm import nn

from .harness import as_double, assert_accurate, evaluate, guarded_memory, kernel_calls, random_gradient, stock_code
from .reference import widen
from .test_cross_entropy import every_reduction, loss_arguments
from .test_head import head_arguments

METRICS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
EVERYTHING = {"label_smoothing": 0.2, "lse_square_scale": 0.01, "softcap": 6.0}


def expected_output(
    logits,
    target,
    classes=None,
    lse_square_scale=0.0,
    label_smoothing=0.0,
    reduction="mean",
    softcap=None,
    use_token_scaling=False,
):
    z, labels = widen(logits).flatten(0, -2), target.flatten()
    z = softcap * torch.tanh(z / softcap) if softcap else z
    classes = torch.ones_like(z[0]) if classes is None else classes.to(z)
    live, cross_entropy = labels != -100, partial(torch.nn.functional.cross_entropy, z, labels, reduction="none")
    scale = torch.exp(-cross_entropy().detach()) if use_token_scaling else 1
    main = scale * cross_entropy(weight=classes, label_smoothing=label_smoothing)
    z_loss = scale * lse_square_scale * z.logsumexp(-1).square() * live
    predicted = z.argmax(-1).where(live, -1)
    hits = (predicted == labels).to(z.dtype)
    if reduction == "none":
        main, z_loss, hits = (x.view_as(target) for x in (main, z_loss, hits))
    else:
        main, z_loss, hits = main.sum(), z_loss.sum(), hits.sum() / live.sum()
    if reduction == "mean":
        main, z_loss = main / classes[labels[live]].sum(), z_loss / live.sum()
    return main + z_loss, z_loss.detach(), hits, predicted.view_as(target)


def check_module(call, plain, arguments):
    """`call` gives a CrossEntropyOutput, and `plain` its four fields."""

    def fields(**arguments):
        output = call(**arguments)
        return output.loss, output.z_loss, output.token_accuracy, output.predicted_tokens

    upstream = [random_gradient(plain(**arguments)[0])]
    exact = evaluate(plain, {key: as_double(value) for key, value in arguments.items()}, upstream)
    stock, fused = evaluate(plain, arguments, upstream), evaluate(fields, arguments, upstream)
    assert fused.keys() == exact.keys()
    assert torch.equal(fused.pop("out3"), stock["out3"])
    assert 0 < fused["out2"].mean() < 1
    for key, value in fused.items():
        assert_accurate(key, value, stock[key], exact[key])


def with_some_hits(logits, target):
    return logits.argmax(-1).where(target % 3 == 0, target)


def check_plain(device, dtype, weighted, vocab=1500, wrap=lambda module: module, **settings):
    arguments = loss_arguments(device, dtype, (40,), vocab)
    arguments["target"] = with_some_hits(**arguments)
    classes = torch.rand(vocab).mul(3).to(device) if weighted else None
    module = wrap(nn.FusedCrossEntropyLoss(classes, **settings, **METRICS))
    check_module(
        lambda logits, target: module(logits, target), partial(expected_output, classes=classes, **settings), arguments
    )


def check_linear(device, weighted, wrap=lambda module: module, memory_budget=None, **settings):
    arguments = head_arguments(device, torch.float32)
    linear = torch.nn.functional.linear
    arguments["target"] = with_some_hits(
        linear(*(arguments[key] for key in ("hidden", "weight", "bias"))), arguments["target"]
    )
    classes = torch.rand(301).mul(3).to(device) if weighted else None
    module = wrap(nn.FusedLinearCrossEntropyLoss(classes, memory_budget=memory_budget, **settings, **METRICS))
    check_module(
        lambda hidden, weight, bias, target: module(weight, hidden, target, bias),
        lambda hidden, weight, bias, target: expected_output(linear(hidden, weight, bias), target, classes, **settings),
        arguments,
    )


@every_reduction
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("settings", [{}, EVERYTHING], ids=["plain", "everything"])
def test_loss_of_logits(backend, reduction, weighted, settings):
    for dtype in (torch.float32, torch.bfloat16):
        with guarded_memory(), kernel_calls() as calls:
            check_plain(backend, dtype, weighted, reduction=reduction, **settings)
        assert calls == {"cross_entropy_forward": 1, "cross_entropy_backward": 1}


@every_reduction
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("scaling", [False, True], ids=["unscaled", "scaled"])
def test_loss_of_the_head(backend, reduction, weighted, scaling):
    for budget in (None, 30_000):
        with guarded_memory(), kernel_calls() as calls:
            check_linear(
                backend, weighted, memory_budget=budget, reduction=reduction, use_token_scaling=scaling, **EVERYTHING
            )
        assert calls == {"head_forward": 1, "head_backward": 1}


def test_token_scaling_under_each_plan(device, plan):
    check_linear(device, False, use_token_scaling=True, **EVERYTHING)


def test_stock_code(device):
    with stock_code():
        check_plain(device, torch.float32, True, reduction="none", **EVERYTHING)
        check_linear(device, True, use_token_scaling=True, **EVERYTHING)


def test_compiled(device):
    torch.compiler.reset()
    check_linear(device, True, wrap=partial(torch.compile, fullgraph=True, backend="aot_eager"), **EVERYTHING)


def test_class_weights_that_would_overflow_a_saved_float16_gradient(device):
    arguments = head_arguments(device, torch.float16)
    hidden, gradients = arguments["hidden"].requires_grad_(), []
    for classes in (None, torch.full((301,), 64.0)):
        loss = nn.FusedLinearCrossEntropyLoss(classes, reduction="sum")(
            arguments["weight"], hidden, arguments["target"]
        )
        gradients.append(torch.autograd.grad(loss, hidden)[0])
    torch.testing.assert_close(gradients[1] / 64, gradients[0], rtol=0, atol=2e-3)


def test_only_what_was_asked_for_is_returned():
    logits, target = loss_arguments("cpu", torch.bfloat16, (9,)).values()
    loss = nn.LigerCrossEntropyLoss(loss_dtype=torch.float32, in_place=True)(logits, target)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits.float(), target))
    output = nn.LigerCrossEntropyLoss(return_predicted_tokens=True)(logits, target.int())
    assert (output.z_loss, output.token_accuracy, output.predicted_tokens.dtype) == (None, None, torch.int64)
    assert nn.LigerFusedLinearCrossEntropyLoss is nn.FusedLinearCrossEntropyLoss


@pytest.mark.parametrize("classes", [None, torch.ones(7)], ids=["unweighted", "weighted"])
def test_the_mean_of_no_targets_is_zero(device, classes):
    logits = torch.randn(4, 7, device=device, requires_grad=True)
    module = nn.FusedCrossEntropyLoss(classes, -1, **EVERYTHING, **METRICS)
    output = module(logits, torch.full((4,), -1, device=device))
    output.loss.backward()
    assert output.loss == output.z_loss == output.token_accuracy == 0
    assert logits.grad.eq(0).all()


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (nn.FusedCrossEntropyLoss, {"reduction": "avg"}),
        (nn.FusedCrossEntropyLoss, {"label_smoothing": 2}),
        (nn.FusedCrossEntropyLoss, {"loss_dtype": torch.float16}),
        (nn.FusedLinearCrossEntropyLoss, {"softcap": 0}),
        (nn.FusedLinearCrossEntropyLoss, {"lse_square_scale": -1}),
        (nn.FusedLinearCrossEntropyLoss, {"accum_dtype": torch.float64}),
    ],
)
def test_bad_settings(cls, settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} is .*, but"):
        cls(**settings)


@pytest.mark.parametrize(
    ("classes", "label", "error", "message"),
    [
        (torch.ones(6), 6, ValueError, r"class_weight has shape \[6\], but must have shape \[7\]"),
        (torch.ones(1, 7), 0, ValueError, r"shape \[1, 7\], but must have shape \[vocab\]"),
        (torch.ones(7).long(), 0, TypeError, "dtype torch.int64, but must be floating-point"),
        (torch.ones(7, requires_grad=True), 0, ValueError, "require a gradient"),
        (torch.ones(7), 7, IndexError, "outside the vocabulary"),
        ([1.0] * 7, 0, TypeError, "are a list, but must be a tensor"),
        (torch.ones(7), 0.5, TypeError, "target has dtype float32"),
    ],
    ids=["short", "matrix", "integer", "trainable", "label", "list", "float label"],
)
def test_bad_class_weights(classes, label, error, message):
    with pytest.raises(error, match=message):
        nn.FusedCrossEntropyLoss(classes)(torch.ones(1, 7), torch.tensor([label]))
