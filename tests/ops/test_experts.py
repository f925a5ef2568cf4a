from functools import partial

import pytest
import torch

from fusedlm import FallbackWarning
from fusedlm.functional import experts

from .examples import mixture
from .harness import check, stock_code

check_experts = partial(check, "experts")
GPT_OSS = {"transposed": True, "biased": True, "interleaved": True, "sharpness": 1.702, "up_offset": 1.0}
LAYOUTS = {
    "usual": {},
    "gpt_oss": GPT_OSS | {"limit": 7.0},
    "transposed": {"transposed": True, "activation": "gelu_tanh"},
    "biased": {"biased": True, "activation": "gelu"},
    "clamped": {"limit": 7.0, "sharpness": 1.702},
    "relu": {"activation": "relu"},
    "ungated": {"gated": False, "activation": "relu2"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(kernels, dtype, layout):
    if kernels.type == "cuda" and dtype == torch.float32:
        pytest.skip("the kernels need 16 bits")
    check_experts(**mixture(kernels, dtype, tokens=70, width=72, inner=40, **LAYOUTS[layout]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [9, 400])
def test_a_gate_of_several_tiles_gives_the_same_when_nothing_is_saved(gpu_kernels, tokens, layout):
    arguments = mixture(gpu_kernels, torch.bfloat16, tokens=tokens, width=72, inner=328, **LAYOUTS[layout])
    with torch.no_grad():
        unsaved = experts(**arguments)
    assert torch.equal(check_experts(**arguments)["out0"], unsaved)


@pytest.mark.parametrize(("tokens", "count", "top_k"), [(1, 1, 1), (1, 128, 8), (5, 64, 4), (33, 3, 3), (700, 5, 2)])
@pytest.mark.parametrize("transposed", [False, True])
def test_few_and_many_rows_for_an_expert(products, tokens, count, top_k, transposed):
    sizes = {"tokens": tokens, "count": count, "top_k": top_k, "width": 136, "inner": 88}
    check_experts(**mixture(products, torch.bfloat16, **sizes, transposed=transposed, biased=True))


@pytest.mark.parametrize(("width", "inner", "count"), [(2048, 768, 16), (2880, 2880, 4)])
@pytest.mark.parametrize("tokens", [1, 24, 1500])
def test_published_sizes(gpu_kernels, tokens, width, inner, count):
    options = GPT_OSS if width == inner else {}
    check_experts(**mixture(gpu_kernels, torch.bfloat16, tokens, count, 4, width, inner, **options))


def test_odd_sizes_and_rows_longer_than_a_span():
    check_experts(**mixture("cpu", torch.float32, width=1031, inner=3, biased=True))


def test_the_limit_binds():
    arguments = mixture("cpu", torch.float32, **GPT_OSS)
    assert not torch.allclose(check_experts(**arguments, limit=0.5)["out0"], experts(**arguments), atol=0.1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_limit_binds_in_an_epilogue(gpu_kernels, interleaved):
    """Rounding moves some inputs across the limit, where their gradients jump. So those are not taken."""
    arguments = mixture(gpu_kernels, torch.bfloat16, tokens=200, interleaved=interleaved)
    clamped = check_experts(**arguments, limit=0.5, frozen={"x", "up"})["out0"]
    assert not torch.allclose(clamped, experts(**arguments), atol=0.1)


def test_skew_leaves_experts_empty_and_their_gradients_zero(kernels):
    arguments = mixture(kernels, torch.bfloat16, tokens=300, count=9, biased=True)
    arguments["indices"][:, 0], arguments["indices"][:, 1], arguments["indices"][7, 1] = 4, 4, 8
    results = check_experts(**arguments)
    for name in ("dup", "ddown", "dup_bias", "ddown_bias"):
        assert results[name].flatten(1).any(1).nonzero().flatten().tolist() == [4, 8], name


@pytest.mark.parametrize("share", [0.4, 1.0])
def test_another_ranks_experts_add_nothing_and_get_no_gradient(kernels, share):
    arguments = mixture(kernels, torch.bfloat16, tokens=40, biased=True)
    is_foreign = torch.rand(40, 2).to(kernels) < share
    arguments["indices"] += 5 * is_foreign + 2**40 * (is_foreign & (arguments["indices"] == 0))
    results = check_experts(**arguments)
    assert not results["dweights"][is_foreign].any()
    poisoned = arguments["weights"].masked_fill(is_foreign, torch.nan)
    assert torch.equal(experts(**arguments | {"weights": poisoned}), results["out0"])


@pytest.mark.parametrize("trained", ["x", "weights", "up", "down", "up_bias", "down_bias"])
def test_each_gradient_alone(device, trained):
    arguments = mixture(device, torch.bfloat16, biased=True)
    check_experts(**arguments, frozen=set(arguments) - {trained})


def test_float32_weights_under_autocast_get_float32_gradients(device):
    arguments = mixture(device, torch.float32, biased=True)
    up = arguments["up"].requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        y = experts(**arguments)
    narrow = {name: arguments[name].detach().bfloat16().requires_grad_() for name in ("x", "up", "down")}
    expected = experts(**arguments | narrow)
    assert torch.equal(y, expected)
    (y.sum() + expected.sum()).backward()
    assert up.grad.dtype == torch.float32
    torch.testing.assert_close(up.grad.bfloat16(), narrow["up"].grad)


@pytest.mark.parametrize("transposed", [False, True])
def test_float32_gradients_of_several_tiles(kernels, transposed):
    """The last expert has no rows."""
    arguments = mixture(kernels, torch.bfloat16, 200, 4, 2, 328, 136, transposed=transposed)
    arguments["indices"].clamp_(max=2)
    expected, dy = check_experts(**arguments), torch.randn(200, 328).to(kernels, torch.bfloat16)

    def gradients(dtype):
        stacks = {name: arguments[name].detach().to(dtype).requires_grad_() for name in ("up", "down")}
        with torch.autocast(kernels.type, torch.bfloat16):
            y = experts(**arguments | stacks)
        assert torch.equal(y, expected["out0"])
        return torch.autograd.grad(y, [*stacks.values()], dy)

    for wide, narrow in zip(gradients(torch.float32), gradients(torch.bfloat16), strict=True):
        assert wide.dtype == torch.float32 and not wide[3].any()
        torch.testing.assert_close(wide.bfloat16(), narrow)


def test_the_most_experts(kernels):
    """Most are empty, and the last is the deepest."""
    arguments = mixture(kernels, torch.bfloat16, tokens=150, count=1024, width=16, inner=8, biased=True)
    arguments["indices"][:, 0] = 1023
    check_experts(**arguments)


def test_nan_stays_with_its_token(device):
    arguments = mixture(device, torch.bfloat16)
    arguments["x"][3] = torch.nan
    assert experts(**arguments).isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("transposed", [False, True])
def test_nan_stays_with_its_expert_at_every_depth(kernels, transposed):
    """The depths lie round a step of the weights' gradients, and round the steps whose tokens are found together."""
    depths = torch.tensor([0, 1, 63, 64, 65, 128, 255, 256, 257, 321, 600])
    rows = torch.stack((depths, torch.full_like(depths, 3)), 1).flatten()  # each is followed by an expert with NaN
    chosen = torch.arange(len(rows)).repeat_interleave(rows)[torch.randperm(rows.sum())]
    arguments = mixture(kernels, torch.bfloat16, len(chosen), len(rows), 1, 328, 136, transposed=transposed)
    arguments["indices"][:, 0] = chosen
    check_experts(**arguments)

    def gradients():
        stacks = [arguments[name].requires_grad_() for name in ("up", "down")]
        return torch.autograd.grad(y := experts(**arguments), stacks, y.detach())

    clean = gradients()
    arguments["x"].data[chosen % 2 == 1] = torch.nan
    for spoiled, expected in zip(gradients(), clean, strict=True):
        assert torch.equal(spoiled[::2], expected[::2])
        assert spoiled[1::2].isnan().all()


def test_results_repeat_to_the_bit(gpu_kernels):
    arguments, runs = mixture(gpu_kernels, torch.bfloat16, 3000, 16, 4, 256, 128), []
    leaves = [arguments[name].requires_grad_() for name in ("x", "weights", "up", "down")]
    for _ in range(3):
        y = experts(**arguments)
        runs.append((y, *torch.autograd.grad(y, leaves, y.detach())))
    assert all(torch.equal(*pair) for run in runs[1:] for pair in zip(run, runs[0], strict=True))


@pytest.mark.caching
def test_a_graph_follows_new_routes(gpu):
    arguments, graph = mixture(gpu, torch.bfloat16, tokens=200), torch.cuda.CUDAGraph()
    experts(**arguments)
    with torch.cuda.graph(graph):
        y = experts(**arguments)
    arguments["indices"].copy_(torch.tensor([3, 1]))
    graph.replay()
    assert torch.equal(y, experts(**arguments))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_fallback(layout):
    arguments = mixture("cpu", torch.float32, **LAYOUTS[layout])
    arguments["indices"][0, 0] = 5
    with stock_code():
        check_experts(**arguments, fallback=True)


def test_no_tokens_give_gradients_of_zero():
    arguments = mixture("cpu", torch.float32, tokens=0)
    up = arguments["up"].requires_grad_()
    with pytest.warns(FallbackWarning, match="no tokens"):
        experts(**arguments).sum().backward()
    assert not up.grad.any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": torch.tensor([[0, -1]] * 12)}, IndexError, r"indices\[0, 1\] is -1"),
        ({"indices": torch.zeros(12, 2)}, TypeError, "indices"),
        ({"weights": torch.zeros(12, 3)}, ValueError, "weights"),
        ({"x": torch.zeros(2, 6, 24)}, ValueError, "x has 3 dimensions"),
        ({"up": torch.zeros(5, 31, 24)}, ValueError, "must make an even number"),
        ({"down": torch.zeros(4, 24, 16)}, ValueError, "down.weight"),
        ({"down": torch.zeros(5, 24, 16).half()}, TypeError, "down.weight"),
        ({"up_bias": torch.zeros(32)}, ValueError, "up.bias"),
        ({"up": torch.zeros(1025, 2, 24)}, ValueError, "1025 experts"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"activation": "gelu", "limit": 7.0}, ValueError, "only a gated SiLU"),
        ({"limit": 0}, ValueError, "limit is 0"),
        ({"limit": -1.0}, ValueError, "limit is -1"),
        ({"sharpness": 0}, ValueError, "sharpness is 0"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        experts(**mixture("cpu", torch.float32) | changes)
