"""On Hopper, a small half layer launches its kernels as one graph, whose arguments change at every call."""

import functools

import pytest
import torch

from . import halves
from .harness import evaluate, random_gradient
from .test_halves import EVERY_RANK, LAYOUTS, TABLES, layout

A_SECOND = 2_000_000_000  # cycles


@pytest.fixture
def hopper(gpu, deterministic):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("there is no Hopper GPU")
    return gpu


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


def behind_a_slow_kernel(steps):
    torch.cuda.synchronize()
    torch.cuda._sleep(A_SECOND)
    asleep = torch.cuda.current_stream().record_event()
    return [step() for step in steps], asleep


@pytest.mark.parametrize(("length", "graphs"), [(256, 4), (512, 0)])
def test_each_pass_of_a_small_half_is_one_launch(hopper, profiled_kernels, length, graphs):
    steps = [both_passes(name, hopper, length, 896) for name in ("llama-mlp", "qwen2")]
    with profiled_kernels() as names:
        for step in steps:
            step()
    assert sum(name.endswith("GraphLaunch") for name in names) == graphs


@pytest.mark.caching
@pytest.mark.parametrize("name", LAYOUTS)
def test_calls_that_wait_in_the_queue_keep_their_own_arguments(hopper, name):
    steps = [both_passes(name, hopper, length) for length in (70, 200, 200, 71, 333) * 4]
    expected = launched_one_by_one(steps)
    torch.testing.assert_close([step() for step in steps], expected, rtol=0, atol=0)
    actual, asleep = behind_a_slow_kernel(steps)
    assert not asleep.query()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.caching
def test_cublas_in_the_middle_and_more_kernels_than_a_graph_holds(hopper):
    dropout = dict.fromkeys(EVERY_RANK, 0.5)
    steps = [
        both_passes("llama-mlp", hopper, inner=75),
        both_passes("gemma3", hopper, ranks=EVERY_RANK, lora_dropout=dropout, biases=EVERY_RANK, residual_dropout=0.5),
    ]
    seed = torch.tensor([5], device=hopper)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fusedlm.functional._torch.Torch.draw_seed", lambda *_: seed)
        torch.testing.assert_close([step() for step in steps], launched_one_by_one(steps), rtol=0, atol=0)


@pytest.mark.caching
def test_graphs_are_replaced_while_their_launches_wait(hopper):
    """Each width has its own block for the norms, and so its own graphs. These are more than are kept."""
    steps = [both_passes(name, hopper, 64, width) for width in (16, 32, 64, 128, 256, 512, 1024) for name in LAYOUTS]
    expected = launched_one_by_one(steps)
    torch.testing.assert_close(behind_a_slow_kernel(steps)[0], expected, rtol=0, atol=0)


@pytest.mark.caching
def test_one_stream_does_not_wait_for_another(hopper):
    step, other = both_passes("llama", hopper), torch.cuda.Stream()
    expected = step()
    with torch.cuda.stream(other):
        step()
    (slow,), asleep = behind_a_slow_kernel([step])
    with torch.cuda.stream(other):
        quick = step()
    other.synchronize()
    assert not asleep.query()
    torch.testing.assert_close([slow, quick], [expected] * 2, rtol=0, atol=0)
