"""On Hopper, a small half layer launches its kernels as one graph, whose arguments change at every call."""

import contextlib
import functools

import pytest
import torch

from fusedlm._ops.torch_library import Torch

from . import halves
from .harness import evaluate, random_gradient
from .test_halves import EVERY_RANK, LAYOUTS, TABLES, layout

TWO_SECONDS = 4_000_000_000  # cycles


@pytest.fixture
def hopper(gpu, deterministic):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("there is no Hopper GPU")
    torch.utils.deterministic.fill_uninitialized_memory = False  # those launches would fill the stream's queue
    yield gpu
    torch.utils.deterministic.fill_uninitialized_memory = True


def both_passes(name, device, length=100, width=128, **changes):
    sizes = {"inner": 256} if "mlp" in name else {"dim": 64}
    arguments = layout(name, device, shape=(2, length, width), **sizes | changes)
    return functools.partial(evaluate, halves.fused, arguments, [random_gradient(arguments["x"])], TABLES)


def launched_one_by_one(steps):
    """As kernels are while a stream is being captured."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for step in steps:
            step()
    with torch.cuda.graph(graph, stream=stream):
        results = [step() for step in steps]
    graph.replay()
    torch.cuda.synchronize()
    return results


@pytest.fixture
def slow_kernel(pytestconfig):
    """A context whose launches wait on the current stream, and in which the host must not."""

    @contextlib.contextmanager
    def running():
        torch.cuda.synchronize()
        torch.cuda._sleep(TWO_SECONDS)
        ended = torch.cuda.current_stream().record_event()
        yield
        assert pytestconfig.getoption("sanitized") or not ended.query()

    return running


@pytest.fixture
def count_calls(profiled_kernels):
    """Of a function of CUDA's, during these steps."""

    def count(function, steps):
        with profiled_kernels() as names:
            for step in steps:
                step()
        return sum(function in name for name in names)

    return count


def divided(device):
    """One half with products that only cuBLASLt takes, and one with more kernels than a graph holds."""
    lora = {"ranks": EVERY_RANK, "lora_dropout": dict.fromkeys(EVERY_RANK, 0.5)}
    return [
        both_passes("llama-mlp", device, inner=75),
        both_passes("gemma3", device, **lora, biases=EVERY_RANK, residual_dropout=0.5),
    ]


def many_kinds(device):
    """Each width has its own blocks for the norms, and so its own graphs."""
    return [both_passes(name, device, 64, width) for width in (16, 32, 64, 128, 256, 512, 1024) for name in LAYOUTS]


@pytest.mark.parametrize(("length", "graphs"), [(256, 2), (512, 0)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_pass_of_a_small_half_is_one_launch(hopper, count_calls, name, length, graphs):
    assert count_calls("GraphLaunch", [both_passes(name, hopper, length, 896)]) == graphs


def test_when_graphs_are_made_and_divided(hopper, count_calls):
    lengths = [both_passes("llama", hopper, length) for length in range(100, 110)]
    assert count_calls("GraphInstantiate", lengths) <= 2
    assert count_calls("GraphInstantiate", many_kinds(hopper)) > 64  # which is how many are kept
    assert count_calls("GraphLaunch", divided(hopper)[1:]) > 2


@pytest.mark.caching
@pytest.mark.parametrize("name", LAYOUTS)
def test_calls_that_wait_in_the_queue_keep_their_own_arguments(hopper, slow_kernel, name):
    steps = [both_passes(name, hopper, length) for length in (70, 200, 200, 71, 333) * 4]
    expected = launched_one_by_one(steps)
    torch.testing.assert_close([step() for step in steps], expected, rtol=0, atol=0)
    with slow_kernel():
        actual = [step() for step in steps]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.caching
def test_a_divided_half_keeps_its_order(hopper, monkeypatch):
    steps, seed = divided(hopper), torch.tensor([5], device=hopper)
    monkeypatch.setattr(Torch, "draw_seed", lambda *_: seed)
    torch.testing.assert_close([step() for step in steps], launched_one_by_one(steps), rtol=0, atol=0)


@pytest.mark.caching
def test_graphs_are_replaced_while_their_launches_wait(hopper, slow_kernel):
    steps = many_kinds(hopper)
    expected = launched_one_by_one(steps)
    torch.testing.assert_close([step() for step in steps], expected, rtol=0, atol=0)
    with slow_kernel():
        actual = [step() for step in steps]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.caching
def test_one_stream_does_not_wait_for_another(hopper, slow_kernel):
    step, other = both_passes("llama", hopper), torch.cuda.Stream()
    expected = step()
    with torch.cuda.stream(other):
        step()
    with slow_kernel():
        slow = step()
        with torch.cuda.stream(other):
            quick = step()
        other.synchronize()
    torch.testing.assert_close([slow, quick], [expected] * 2, rtol=0, atol=0)
