"""On a GPU: sizes past 32-bit offsets and 16-bit grid dimensions, and the head's peak memory.

These are in a file of their own because they are too slow under compute-sanitizer.
"""

from functools import partial

import pytest
import torch

import fusedlm.functional as F

from . import halves, reference
from .examples import head_noise
from .harness import as_double, as_tuple, assert_accurate, check, evaluate, labels
from .test_attention import heads_of

MiB = 1 << 20
ROWS, WIDTH = 524289, 4096  # the last row starts at element 2^31


@pytest.fixture
def random(gpu):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 36 << 30:
        pytest.skip("needs 36 GiB of free GPU memory")
    yield partial(torch.randn, device=gpu, dtype=torch.bfloat16)
    torch.cuda.empty_cache()


def check_ends(name, large, frozen=("cos", "sin"), noise=0.0, **arguments):
    """Runs an operation whole, and holds both ends of the first dimension of `large` tensors to the accuracy rule.

    The incoming gradients are zero in between, so that the ends alone decide the gradients of the other arguments.
    """
    rows = len(arguments[large[0]])

    def ends(tensor):
        return torch.cat((tensor[:3], tensor[-3:])) if len(tensor) == rows else tensor

    upstream = list(as_tuple(getattr(F, name)(**arguments)))
    for gradient in upstream:
        gradient.zero_()
        gradient[:3].normal_()
        gradient[-3:].normal_()
    fused = {key: ends(value) for key, value in evaluate(getattr(F, name), arguments, upstream, frozen).items()}

    arguments |= {key: ends(arguments[key]) for key in large}
    upstream = [ends(gradient) for gradient in upstream]
    plain = evaluate(getattr(reference, name), arguments, upstream, frozen)
    exact = evaluate(getattr(reference, name), {k: as_double(v) for k, v in arguments.items()}, upstream, frozen)
    for key in exact:
        assert_accurate(key, fused[key], plain[key], exact[key], noise if key == "out0" else 0.0)


def test_rms_norm(random):
    check_ends("rms_norm", ["x"], x=random(ROWS, WIDTH), weight=random(WIDTH))


def test_layer_norm(random):
    check_ends("layer_norm", ["x"], x=random(ROWS, WIDTH), weight=random(WIDTH), bias=random(WIDTH))


def test_rope(random):
    tables = {"cos": random(ROWS, 1, 128), "sin": random(ROWS, 1, 128)}
    check_ends("rope", ["q", "k", *tables], q=random(ROWS, 1, 32, 128), k=random(ROWS, 1, 2, 128), **tables)


def test_swiglu(random):
    check_ends("swiglu", ["gate", "up"], gate=random(ROWS, WIDTH), up=random(ROWS, WIDTH))


def test_attention(random):
    batch = 8193  # of 2^18 elements each
    k, v = random(batch, 64, 2, 128), random(batch, 64, 2, 128)
    check_ends("attention", ["q", "k", "v"], q=random(batch, 64, 32, 128), k=k, v=v, causal=True)


def test_a_residual_whose_rows_are_far_apart(gpu_kernels, random):
    arguments = halves.mlp(gpu_kernels, torch.bfloat16, shape=(2, 1, 48))
    apart = random(2**31 + 56).as_strided((2, 1, 48), (2**31 + 8, 48, 1)).copy_(arguments["x"])
    torch.testing.assert_close(halves.fused(**arguments | {"x": apart}), halves.fused(**arguments), rtol=0, atol=0)


def test_hidden_states_whose_rows_are_far_apart(gpu, random):
    hidden, weight, target = random(2, 48), random(300, 48), labels(2, vocab=300, on=gpu, ignored=0)
    apart = random(2**31 + 56).as_strided((2, 48), (2**31 + 8, 1)).copy_(hidden)
    assert F.linear_cross_entropy(apart, weight, target) == F.linear_cross_entropy(hidden, weight, target)


def test_cross_entropy(gpu, random):
    target = labels(16800, vocab=128256, on=gpu, ignored=0)
    check_ends("cross_entropy", ["logits", "target"], logits=random(16800, 128256), target=target, reduction="none")


def test_head_that_recomputes(gpu, random):
    """Each loss holds the rounding of one logit near 1."""
    arguments = {"hidden": random(16800, 64), "weight": random(128256, 64) / 8}
    arguments["target"] = labels(16800, vocab=128256, on=gpu, ignored=0)
    check_ends("linear_cross_entropy", ["hidden", "target"], noise=2**-7, reduction="none", **arguments)


def test_head_that_keeps_all_logits(gpu, random):
    hidden, weight, target = random(16800, 64), random(128256, 64) / 8, labels(16800, vocab=128256, on=gpu, ignored=0)
    target[:-8] = -100
    upstream = [torch.ones((), device=gpu)]
    fused = evaluate(
        F.linear_cross_entropy,
        {"hidden": hidden, "weight": weight, "target": target, "memory_budget": 8 << 30},
        upstream,
    )
    assert fused["dhidden"][:-8].eq(0).all()
    fused["dhidden"] = fused["dhidden"][-8:]

    last = {"hidden": hidden[-8:], "weight": weight, "target": target[-8:]}
    plain = evaluate(reference.linear_cross_entropy, last, upstream)
    exact = evaluate(reference.linear_cross_entropy, {key: as_double(value) for key, value in last.items()}, upstream)
    for key in exact:
        assert_accurate(key, fused[key], plain[key], exact[key], head_noise(**last).get(key, 0.0))


@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(70000, 1, 1), (1, 70000, 70000), (9000, 8, 2)])
def test_more_heads_than_a_grid_dimension(gpu, batch, heads, kv_heads):
    check("attention", causal=True, **heads_of(gpu, torch.bfloat16, 5, 5, batch, heads, kv_heads, dim=8))


def peak_bytes(work):
    work()  # whatever is allocated once for the process is no part of the peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("frozen", "memory_budget", "most_mib"),
    [((), None, 2600), ((), 512 * MiB, 1100), (("weight",), None, 1150), (("hidden", "weight"), None, 1100)],
    ids=["training", "small-budget", "frozen-head", "evaluation"],
)
@pytest.mark.caching
def test_peak_memory_of_the_head(gpu, random, frozen, memory_budget, most_mib):
    """The peak includes the gradients: 501 MiB for the weight and 32 MiB for the hidden states."""
    arguments = {"hidden": random(8192, 2048), "weight": random(128256, 2048) / 45, "memory_budget": memory_budget}
    arguments["target"] = labels(8192, vocab=128256, on=gpu)
    upstream = [torch.ones((), device=gpu)]
    assert peak_bytes(lambda: evaluate(F.linear_cross_entropy, arguments, upstream, frozen)) < most_mib * MiB
