"""Several threads, forked workers, and the step after memory has run out."""

import contextlib
import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import zoo
from ops.harness import kernel_calls

import fusedlm
import fusedlm.functional as F
from fusedlm import _C
from fusedlm._blocks import halves

from .cases import CASES, layer_dtype
from .programs import FILLS, Bench, programs_of
from .test_arguments import differing

WORKERS = 4


def side_by_side(work, device):
    """The results of `work(0)`, `work(1)`..., each on a new thread and, on CUDA, a stream of its own."""
    barrier, on_cuda = threading.Barrier(WORKERS), device.type == "cuda"

    def run(worker):
        barrier.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if on_cuda else contextlib.nullcontext():
            result = work(worker)
            if on_cuda:
                torch.cuda.current_stream().synchronize()
            return result

    if on_cuda:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(run, range(WORKERS)))


def test_every_operation_on_several_threads(device):
    programs = [program for name in CASES for program in programs_of(name, device, 1)]
    expected = [Bench(program, FILLS[0]).run() for program in programs]

    def work(_):
        benches = [Bench(program, FILLS[0]) for program in programs]
        return [bench.run() for _ in range(3) for bench in benches]

    for results in side_by_side(work, device):
        assert not any(map(differing, results, itertools.cycle(expected)))


def small_model(device):
    return zoo.build("llama").to(device, layer_dtype(device))


def batch_on(device, batch):
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}


def loss_and_gradients(model, batch):
    loss = model(**batch).loss
    return dict(enumerate((loss.detach(), *torch.autograd.grad(loss, list(model.parameters())))))


@pytest.mark.parametrize("fuse_layers", [True, False])
def test_one_model_on_several_threads(device, fuse_layers):
    """Each has a batch of another kind, so that anything which a forward pass keeps on the model would show."""
    model = fusedlm.patch_model(small_model(device), fuse_layers=fuse_layers)
    batches = [batch_on(device, batch) for batch in (zoo.plain(), zoo.padded(), zoo.packed(), zoo.padded())]
    batches[3] = {key: value.flip(0) for key, value in batches[3].items()}
    fresh = copy.deepcopy(model)
    expected = [loss_and_gradients(model, batch) for batch in batches]
    found = side_by_side(lambda worker: [loss_and_gradients(fresh, batches[worker]) for _ in range(4)], device)
    for results, right in zip(found, expected, strict=True):
        assert not any(differing(result, right) for result in results)


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.x, self.tokens = torch.randn(4, 300, 512), zoo.plain(4)["input_ids"]
        self.model = fusedlm.patch_model(small_model(torch.device("cpu")))

    def __len__(self):
        return len(self.x)

    @torch.no_grad()
    def __getitem__(self, index):
        y = torch.empty_like(self.x[index])
        _C.activation_forward(gate=self.x[index], function=0, y=y, threads=3)  # a worker's own count is 1
        return y[::50, :9], F.rms_norm(self.x[index], None)[::50, :9], self.model(self.tokens[index, None]).logits


@pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
def test_forked_workers(device):
    """The parent's pool of threads, and its CUDA context, are of no use in a child."""
    F.gelu(torch.ones(8, device=device))
    rows = Rows()
    expected = list(torch.utils.data.DataLoader(rows))
    found = list(torch.utils.data.DataLoader(rows, num_workers=2, multiprocessing_context="fork", timeout=120))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("fuse_layers", [True, False])
def test_the_step_after_any_allocation_has_failed(device, fuse_layers):
    """Every output and workspace of a step, in turn."""
    model = fusedlm.patch_model(small_model(device), fuse_layers=fuse_layers)
    batch, new_empty, allocator = batch_on(device, zoo.padded()), torch.Tensor.new_empty, halves.allocator
    expected = loss_and_gradients(copy.deepcopy(model), batch)

    for doomed in itertools.count(0, 2):
        count = itertools.count()

        def failing(allocate, count=count, doomed=doomed):
            def call(*args, **kwargs):
                if next(count) == doomed:
                    raise torch.OutOfMemoryError
                return allocate(*args, **kwargs)

            return call

        with (
            mock.patch.object(torch.Tensor, "new_empty", failing(new_empty)),
            mock.patch.object(halves, "allocator", lambda beside: failing(allocator(beside))),
            contextlib.suppress(torch.OutOfMemoryError),
        ):
            loss_and_gradients(model, batch)
            break
        with kernel_calls() as calls:
            assert not differing(loss_and_gradients(model, batch), expected)
        assert calls["halves_backward" if fuse_layers else "attention_backward"] == 2
    assert doomed > 10


@pytest.mark.caching
def test_the_step_after_cuda_has_run_out_of_memory(gpu):
    """Torch's allocator is capped ever higher, so that memory runs out at one point after another."""
    model = fusedlm.patch_model(zoo.build("llama", hidden_size=256, vocab_size=8000).to(gpu, torch.bfloat16))
    small, large = batch_on(gpu, zoo.padded()), batch_on(gpu, zoo.plain(256, 128))
    expected, total = loss_and_gradients(model, small), torch.cuda.get_device_properties(gpu).total_memory
    allocated, failures = torch.cuda.memory_allocated(), 0
    for room in (int(2 ** (22 + half / 2)) for half in range(22)):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min((torch.cuda.memory_reserved() + room) / total, 1.0))
        try:
            assert loss_and_gradients(model, large)[0].isfinite()
            break
        except torch.OutOfMemoryError:
            failures += 1
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert not differing(loss_and_gradients(model, small), expected)
        assert torch.cuda.memory_allocated() <= allocated + (1 << 20)
    assert 3 < failures < 22
