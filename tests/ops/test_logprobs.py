import itertools
import math

import pytest
import torch

import fusedlm.functional as F

from .harness import check, evaluate, misaligned, stock_code
from .test_head import MiB, head_arguments

# One logit's rounding sets a row's error, so it takes many rows for two largest errors to be comparable.
ROWS = (3, 101)
SEVERAL_CHUNKS = 200_000


@pytest.mark.parametrize(("width", "vocab"), [(8, 5), (64, 256), (33, 1000), (16, 4099)])
def test_sizes(backend, dtype, width, vocab):
    arguments = head_arguments(backend, dtype, ROWS, width, vocab)
    arguments["target"][0, :2] = torch.tensor([0, vocab - 1])
    check("linear_logprobs", temperature=0.6, memory_budget=SEVERAL_CHUNKS, **arguments)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": None},
        {"temperature": 0.05},
        {"temperature": 20},
        {"temperature": 0.5, "softcap": 2.0, "logit_scale": 1.5},
        {"memory_budget": 1},
    ],
    ids=str,
)
def test_options(device, dtype, options):
    check("linear_logprobs", **head_arguments(device, dtype, ROWS) | options)


@pytest.mark.parametrize("unused", [0, 1], ids=["entropy_alone", "log_probs_alone"])
def test_either_output_alone(device, unused):
    arguments = head_arguments(device, torch.float32)
    hidden, outputs = arguments["hidden"].requires_grad_(), itertools.count()
    expected = check("linear_logprobs", upstream=lambda y: torch.full_like(y, next(outputs) != unused), **arguments)
    F.linear_logprobs(**arguments)[1 - unused].sum().backward()
    torch.testing.assert_close(hidden.grad, expected["dhidden"])


def test_autocast(device):
    arguments = head_arguments(device, torch.float32)
    upstream = [torch.randn(3, 23, device=device) for _ in range(2)]
    actual = evaluate(torch.autocast(device.type, torch.bfloat16)(F.linear_logprobs), arguments, upstream)
    lowered = arguments | {key: arguments[key].bfloat16() for key in ("hidden", "weight", "bias")}
    expected = {key: value.float() for key, value in evaluate(F.linear_logprobs, lowered, upstream).items()}
    actual["dweight"] = actual["dweight"].bfloat16().float()  # a float32 weight is spared the last rounding
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_gradients_only_where_asked(device):
    for frozen in [("hidden",), ("weight",), ("weight", "bias"), ("hidden", "weight", "bias")]:
        check("linear_logprobs", frozen=frozen, **head_arguments(device, torch.bfloat16))


def test_ignored_rows_are_zero_whatever_they_hold(device):
    arguments = head_arguments(device, torch.float32)
    target = arguments["target"].clamp_(min=0)
    results = check("linear_logprobs", ignore_index=0, **arguments)
    arguments["hidden"][target == 0] = math.nan
    for key, output in zip(("out0", "out1"), F.linear_logprobs(**arguments, ignore_index=0), strict=True):
        assert torch.equal(output, results[key])
        assert output[target == 0].eq(0).all()
        assert not output[target == 0].signbit().any()


def test_no_rows(device):
    results = check("linear_logprobs", **head_arguments(device, torch.bfloat16, (0,)))
    assert results["dweight"].eq(0).all()


@pytest.mark.parametrize("banned", [slice(0, 2048), slice(1000, None)], ids=["first", "last"])
def test_tokens_banned_by_the_bias_are_as_if_absent(backend, banned):
    arguments = head_arguments(backend, torch.float32, vocab=3000)
    allowed = torch.ones(3000, dtype=torch.bool, device=backend)
    allowed[banned] = False
    place = arguments["target"] % 900
    smaller = arguments | {"weight": arguments["weight"][allowed], "bias": arguments["bias"][allowed], "target": place}
    arguments["bias"][banned] = -math.inf
    arguments["target"] = allowed.nonzero()[place, 0]

    upstream = [torch.randn(place.shape, device=backend) for _ in range(2)]
    actual, expected = (evaluate(F.linear_logprobs, given, upstream) for given in (arguments, smaller))
    for key in ("dweight", "dbias"):
        assert actual[key][banned].eq(0).all()
        actual[key] = actual[key][allowed]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_large_logits_keep_the_entropy_accurate(backend):
    """logsumexp(z) - sum(p z) would lose it to cancellation."""
    logits = torch.tensor([3e4, 3e4, 3e4, -3e4], device=backend)
    target = torch.tensor([1], device=backend)
    log_probs, entropy = F.linear_logprobs(torch.eye(1, 8, device=backend), logits[:, None].repeat(1, 8), target)
    assert (log_probs.item(), entropy.item()) == pytest.approx((-math.log(3), math.log(3)), rel=1e-6)


def integer_head(device, dtype, vocab):
    """Logits that every dtype holds exactly, with many ties."""
    arguments = head_arguments(device, dtype, vocab=vocab)
    return arguments | {key: torch.randint_like(arguments[key], -1, 2) for key in ("hidden", "weight", "bias")}


def first_largest(hidden, weight, bias, target):
    logits = torch.nn.functional.linear(hidden.double(), weight.double(), bias.double())
    return logits.argmax(-1).masked_fill(target == -100, -1).to(target.dtype)


@pytest.mark.parametrize("vocab", [3, 1001, 20_000])
def test_argmax_is_the_first_of_the_largest(backend, dtype, vocab):
    arguments = integer_head(backend, dtype, vocab)
    for changes in ({}, {"target": arguments["target"].int(), "bias": misaligned(arguments["bias"])}):
        given = arguments | changes
        *results, argmax = F.linear_logprobs(**given, return_argmax=True, memory_budget=MiB)
        torch.testing.assert_close(argmax, first_largest(**given))
        torch.testing.assert_close(tuple(results), F.linear_logprobs(**given))


@pytest.mark.parametrize("route", ["function", "compiled", "stock"])
def test_argmax_on_every_route(device, route):
    arguments = integer_head(device, torch.float32, 50)
    upstream = [torch.randn(3, 23, device=device) for _ in range(2)]
    expected = evaluate(F.linear_logprobs, arguments, upstream) | {"out2": first_largest(**arguments)}
    call = arguments | {"return_argmax": True}, upstream
    if route == "stock":
        with stock_code():
            results = evaluate(F.linear_logprobs, *call)
    else:
        compiled = torch.compile(F.linear_logprobs, fullgraph=True, backend="aot_eager")
        results = evaluate(compiled if route == "compiled" else F.linear_logprobs, *call)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


def test_compiled_with_a_changing_temperature(device):
    torch.compiler.reset()
    arguments = head_arguments(device, torch.float32)
    compiled = torch.compile(F.linear_logprobs, fullgraph=True, backend="aot_eager")
    for temperature in (0.5, 0.7, 1.3):
        given = arguments | {"temperature": temperature}
        torch.testing.assert_close(compiled(**given), F.linear_logprobs(**given), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["softcap", "logit_scale"])
def test_errors_quote_options_as_they_were_given(name):
    with pytest.raises(ValueError, match=f"{name} is -3, but"):
        F.linear_logprobs(**head_arguments("cpu", torch.float32), temperature=2, **{name: -3})


def test_nan_reaches_the_results(backend):
    arguments = head_arguments(backend, torch.bfloat16, (4,))
    arguments["target"].fill_(3)
    arguments["hidden"][1, 0] = math.nan
    log_probs, entropy, argmax = F.linear_logprobs(**arguments, return_argmax=True)
    assert log_probs.isnan().tolist() == entropy.isnan().tolist() == [False, True, False, False]
    assert 0 <= argmax[1] < 301


def test_results_may_be_masked_in_place(device):
    arguments = head_arguments(device, torch.float32)
    hidden, mask = arguments["hidden"].requires_grad_(), torch.rand(3, 23, device=device) < 0.5
    gradients = [
        torch.autograd.grad(sum(multiply(y, mask).sum() for y in F.linear_logprobs(**arguments)), hidden)
        for multiply in (torch.Tensor.mul_, torch.mul)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("vocab", [50257, 128256])
def test_real_vocabularies(gpu, vocab):
    arguments = head_arguments(gpu, torch.bfloat16, (2048,), width=256, vocab=vocab) | {"bias": None}
    check("linear_logprobs", temperature=0.5, memory_budget=128 * MiB, **arguments)


@pytest.mark.caching
def test_peak_memory_at_the_size_of_a_real_head(gpu):
    hidden, weight = (torch.zeros(n, 2048, device=gpu, dtype=torch.bfloat16).requires_grad_() for n in (8192, 128256))
    target = torch.zeros(8192, device=gpu, dtype=torch.long)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    log_probs, entropy = F.linear_logprobs(hidden, weight, target)
    (log_probs + entropy).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2.2 * 2**30
    torch.testing.assert_close(entropy, torch.full_like(entropy, math.log(128256)))
