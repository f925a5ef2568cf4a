import itertools
from unittest import mock

import pytest
import torch

import fusedlm.functional as F
from fusedlm._ops.lm_head import Plan, choose_plan
from fusedlm._ops.torch_library import Torch

from .examples import head_noise
from .harness import check, evaluate, labels, misaligned, randn
from .test_cross_entropy import OPTIONS

MiB = 1 << 20
ALLOCATORS = "empty", "empty_like", "workspace"


def head_arguments(device, dtype, rows=(3, 23), width=40, vocab=301):
    return {
        "hidden": randn(*rows, width, on=device, dtype=dtype),
        "weight": randn(vocab, width, on=device, dtype=dtype, std=width**-0.5),
        "bias": randn(vocab, on=device, dtype=dtype, std=0.5),
        "target": labels(*rows, vocab=vocab, on=device),
    }


def check_head(**arguments):
    return check("linear_cross_entropy", noise=head_noise(**arguments), **arguments)


@pytest.mark.parametrize(("width", "vocab"), [(8, 5), (64, 256), (40, 301), (33, 1000), (16, 4099)])
def test_sizes(backend, dtype, plan, width, vocab):
    arguments = head_arguments(backend, dtype, width=width, vocab=vocab)
    arguments["target"][0, :2] = torch.tensor([0, vocab - 1])
    check_head(**arguments)


@pytest.mark.parametrize(
    "options", [{"bias": None}, {"reduction": "sum"}, {"num_items_in_batch": 40}, *OPTIONS], ids="+".join
)
def test_options(device, dtype, plan, options):
    check_head(**head_arguments(device, dtype) | options)


@pytest.mark.parametrize("memory_budget", [None, 30_000, 1])
def test_loss_of_each_row(backend, dtype, memory_budget):
    check_head(reduction="none", memory_budget=memory_budget, **OPTIONS[-1], **head_arguments(backend, dtype))


def test_gradients_only_where_asked(device, plan):
    arguments = head_arguments(device, torch.bfloat16)
    for count in range(4):
        for frozen in itertools.combinations(("hidden", "weight", "bias"), count):
            check_head(frozen=frozen, **arguments)


def test_misaligned(device, dtype, plan):
    arguments = head_arguments(device, dtype, width=64, vocab=256)
    for key, tensor in arguments.items():
        check_head(**arguments | {key: misaligned(tensor)})


def test_shifted_views(device, plan):
    arguments = head_arguments(device, torch.bfloat16)
    check_head(**arguments | {"hidden": arguments["hidden"][:, :-1], "target": arguments["target"][:, 1:].int()})


@pytest.mark.parametrize("rows", [0, 4])
def test_no_live_labels(device, plan, rows):
    arguments = head_arguments(device, torch.bfloat16, (rows,))
    arguments["target"].fill_(-100)
    assert all(result.eq(0).all() for result in check_head(reduction="sum", **arguments).values())
    mean = evaluate(F.linear_cross_entropy, arguments, [torch.ones((), device=device)])
    assert mean.pop("out0").isnan()
    assert all(gradient.eq(0).all() for gradient in mean.values())


def test_two_backward_passes(device, plan):
    arguments = head_arguments(device, torch.float32)
    inputs = [arguments[key].requires_grad_() for key in ("hidden", "weight", "bias")]
    loss = F.linear_cross_entropy(**arguments)
    once, twice = (torch.autograd.grad(loss * scale, inputs, retain_graph=True) for scale in (1, 2))
    torch.testing.assert_close(twice, tuple(2 * gradient for gradient in once), rtol=1e-6, atol=0)


def test_weight_gradient_does_not_drift_over_many_chunks(device, plan):
    """Over 100 chunks whose gradients point the same way: a bfloat16 sum would stall."""
    arguments = head_arguments(device, torch.bfloat16, (16384,), width=32, vocab=64)
    check_head(**arguments | {"hidden": arguments["hidden"].abs(), "target": arguments["target"] % 4})


@pytest.mark.parametrize("rows", [8192, 8321])
@pytest.mark.parametrize("bias", [True, False])
def test_two_halves_are_summed_in_bfloat16(device, rows, bias):
    arguments = head_arguments(device, torch.bfloat16, (rows,), width=32, vocab=64) | ({} if bias else {"bias": None})
    assert plan_for(arguments["hidden"], arguments["weight"]) is Plan.HALVE
    assert plan_for(arguments["hidden"].half(), arguments["weight"].half()) is Plan.KEEP
    check_head(**arguments)
    check_head(**arguments | {"hidden": arguments["hidden"].abs(), "target": arguments["target"] % 4})


def test_float16_under_a_loss_scale(device, plan):
    """Each probability over the token count is far below what float16 can hold, until it is scaled."""
    arguments = head_arguments(device, torch.float16, (512,), width=16, vocab=2000)
    results = check_head(upstream=lambda loss: torch.full_like(loss, 65536.0), **arguments)
    assert results["dweight"].eq(0).float().mean() < 1e-3


def test_overflow_reaches_the_gradients(device, plan):
    """A gradient scaler needs to see it, to skip the step."""
    results = evaluate(
        F.linear_cross_entropy, head_arguments(device, torch.float16), [torch.tensor(2.0**30, device=device)]
    )
    assert not any(results[key].isfinite().all() for key in ("dhidden", "dweight", "dbias"))


def test_products_larger_than_a_tile_of_the_cpu_callback():
    check_head(**head_arguments("cpu", torch.float16, (2100,), width=8, vocab=2100))


@pytest.mark.parametrize(
    ("memory_budget", "expected"), [(8 * MiB, Plan.KEEP), (2 * MiB, Plan.ACCUMULATE), (MiB // 2, Plan.RECOMPUTE)]
)
def test_budget_bounds_the_memory(device, memory_budget, expected):
    arguments = head_arguments(device, torch.float32, (2500,), width=16, vocab=500)
    assert plan_for(arguments["hidden"], arguments["weight"], memory_budget=memory_budget) is expected
    check_head(memory_budget=memory_budget, **arguments)
    # cuBLASLt has a workspace of its own.
    if device.type == "cpu":
        assert max(allocations(arguments | {"memory_budget": memory_budget})) <= memory_budget * 1.05


def test_frozen_head_costs_no_buffer_of_its_size():
    arguments = head_arguments("cpu", torch.float32, (4,), width=256, vocab=1000)
    assert max(allocations(arguments)) >= arguments["weight"].nbytes
    assert max(allocations(arguments, frozen=("weight", "bias"))) < arguments["weight"].nbytes / 10


def test_frozen_head_is_never_cast_whole():
    arguments = head_arguments("cpu", torch.float32, (4,), width=256, vocab=4000) | {"memory_budget": 200_000}
    with torch.autocast("cpu", torch.bfloat16), mock.patch.object(Torch, "cast", wraps=Torch().cast) as cast:
        sizes = allocations(arguments, frozen=("weight", "bias"))
    assert max(*sizes, *(call.args[0].nbytes for call in cast.call_args_list)) < arguments["weight"].nbytes / 10


def test_a_frozen_float32_head_adds_little_to_the_peak(gpu):
    hidden, weight = torch.randn(8192, 2048, device=gpu, requires_grad=True), torch.randn(151936, 2048, device=gpu)
    target = labels(8192, vocab=len(weight), on=gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        loss = F.linear_cross_entropy(hidden, weight, target)
    loss.backward()
    assert torch.cuda.max_memory_allocated() - before <= 768 * MiB


def allocations(arguments, frozen=()):
    """The bytes of each tensor that the two passes allocate."""
    sizes = []

    def recorded(allocate):
        return lambda *args: (tensor := allocate(*args), sizes.append(tensor.nbytes))[0]

    with mock.patch.multiple(Torch, **{name: recorded(getattr(Torch, name)) for name in ALLOCATORS}):
        evaluate(F.linear_cross_entropy, arguments, [torch.ones(())], frozen)
    return sizes


def plan_for(hidden, weight, needs=("hidden", "weight"), by_row=False, memory_budget=None):
    return choose_plan(needs, hidden, len(weight), by_row, memory_budget)[0]


@pytest.mark.parametrize(
    ("rows", "width", "vocab", "settings", "expected"),
    [
        (8192, 2048, 128256, {}, Plan.HALVE),
        (8191, 2048, 128256, {}, Plan.KEEP),
        (512, 896, 151936, {}, Plan.KEEP),
        (16384, 4096, 128256, {}, Plan.HALVE),
        (32768, 4096, 128256, {}, Plan.ACCUMULATE),
        (131072, 8192, 262144, {}, Plan.ACCUMULATE),
        (8192, 2048, 128256, {"needs": ("hidden",)}, Plan.ACCUMULATE),
        (8192, 2048, 128256, {"needs": ()}, Plan.RECOMPUTE),
        (8192, 2048, 128256, {"by_row": True}, Plan.RECOMPUTE),
        (8192, 2048, 128256, {"memory_budget": 1024 * MiB}, Plan.RECOMPUTE),
    ],
)
def test_plans_of_real_models(rows, width, vocab, settings, expected):
    hidden, weight = (torch.empty(n, width, dtype=torch.bfloat16, device="meta") for n in (rows, vocab))
    assert plan_for(hidden, weight, **settings) is expected


@pytest.mark.parametrize(
    ("width", "is_expanded", "rows"), [(2048, False, 1024), (2048, True, 2048), (896, False, 2048)]
)
def test_a_frozen_head_takes_few_rows_at_a_time(width, is_expanded, rows):
    hidden = torch.empty(8192, width, dtype=torch.bfloat16, device="meta")
    assert choose_plan(("hidden",), hidden, 151936, False, None, is_expanded) == (Plan.ACCUMULATE, rows * 151936 * 2)


@pytest.mark.parametrize("vocab", [32000, 50257])
@pytest.mark.parametrize("memory_budget", [None, 250 * MiB, 64 * MiB], ids=["keep", "accumulate", "recompute"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_real_vocabularies(gpu, dtype, vocab, memory_budget):
    arguments = head_arguments(gpu, dtype, (8192,), width=256, vocab=vocab)
    check_head(upstream=lambda loss: torch.full_like(loss, 65536.0), memory_budget=memory_budget, **arguments)


def test_tf32_follows_torch(gpu):
    arguments = head_arguments(gpu, torch.float32, (512,), width=512, vocab=1024) | {"reduction": "none"}
    full = F.linear_cross_entropy(**arguments)
    previous, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        rounded = F.linear_cross_entropy(**arguments)
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous
    assert 2e-5 < (rounded - full).abs().max() < 2e-2


@pytest.mark.parametrize("frozen", [(), ("hidden", "bias")])
def test_a_float32_weight_under_autocast_gets_its_gradient_unrounded(device, plan, frozen):
    arguments, upstream = head_arguments(device, torch.float32), [torch.ones((), device=device)]
    lowered = arguments | {key: arguments[key].bfloat16() for key in ("hidden", "weight", "bias")}
    expected = evaluate(F.linear_cross_entropy, lowered, upstream, frozen)["dweight"]
    with torch.autocast(device.type, torch.bfloat16):
        dweight = evaluate(F.linear_cross_entropy, arguments, upstream, frozen)["dweight"]
    assert not torch.equal(dweight, dweight.bfloat16().float())
    torch.testing.assert_close(dweight.bfloat16(), expected)
