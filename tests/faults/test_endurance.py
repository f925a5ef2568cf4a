"""Nothing grows with the number of calls, and no cost grows faster than the rows."""

import contextlib
import ctypes
import gc
import itertools
import math
import signal
import sys
import time
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import zoo
from ops import halves
from ops.examples import example
from ops.harness import as_tuple, evaluate, kernel_calls

import fusedlm
import fusedlm.functional as F
from fusedlm import _C
from fusedlm._blocks import halves as _halves
from fusedlm._fallback import UnsupportedValueError
from fusedlm._ops.torch_library import TORCH

from .cases import CASES, layer_dtype
from .layouts import HandMade
from .programs import REFUSALS, programs_of


class _MallocInfo(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def malloc_bytes():
    """What glibc has handed out, from its heaps and by mmap."""
    info = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("this C library does not count its bytes")
    info.restype = _MallocInfo
    words = info().words
    return words[4] + words[7]


@pytest.fixture(autouse=True)
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def live_blocks():
    gc.collect()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # which holds thousands of names
    return sys.getallocatedblocks()


def is_traced(device):
    """Whether torch's own launches grow the heap too, as they would under a tracer that a profile had left behind."""
    x, before = torch.zeros(1, device=device), malloc_bytes()
    for _ in range(8192):
        x.add_(1)
    return x.item() and malloc_bytes() - before > 16 * 8192


def assert_steady(work, times, watched, device, slack_bytes=64 << 10):
    """Caches fill in the first tenth. After that, what `work` leaks shows even if it is one small object a time."""

    def measure(count):
        for _ in range(count):
            work()
        blocks = live_blocks()
        references = [sys.getrefcount(each) for each in watched]
        on_device = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        return references, on_device, blocks, malloc_bytes()

    before, after = measure(max(times // 10, 3)), measure(times)
    assert after[:2] == before[:2]
    assert after[2] - before[2] < max(times // 4, 50), "Python's objects grew"
    if after[3] - before[3] >= slack_bytes:  # a table that doubles does so once, and a leak goes on
        before, after = after, measure(times)
    assert after[3] - before[3] < slack_bytes or is_traced(device), "the C heap grew"


def times(default, slow):
    return pytest.mark.parametrize("count", [default, pytest.param(slow, marks=pytest.mark.slow)])


@times(10, 500)
def test_raw_calls_of_every_operation(device, count):
    """More than 100,000 in the slow test: through each kind of intake, and to each kind of end."""
    programs = [program for name in CASES for program in programs_of(name, device, 1)]
    tensors = [[tensor.clone() for tensor in program.tensors] for program in programs]
    wrong = None, "tensor", torch.ones(3, 1, 2, 1, 2, device=device)
    made = [[HandMade(first, **change) for change in ({}, {"byte_offset": 1}, {"major": 2})] for first, *_ in tensors]
    cheap_matmul = {"matmul": lambda *_: None, "threads": 1}

    def work():
        for program, (first, *others), (good, *malformed) in zip(programs, tensors, made, strict=True):
            for each in (first, good):
                program.launch([each, *others], **cheap_matmul)
            for each in (*wrong, *malformed):
                with contextlib.suppress(REFUSALS):
                    program.launch([each, *others], **cheap_matmul)
            with contextlib.suppress(ZeroDivisionError):
                program.launch([first, *others], matmul=lambda *_: 1 / 0)

    watched = [
        *(tensor for each in tensors for tensor in each),
        *wrong[1:],
        cheap_matmul["matmul"],
        UnsupportedValueError,
    ]
    assert_steady(work, count, watched, device)


def test_a_hundred_thousand_calls(device):
    x, y = torch.ones(16, device=device)[::2], torch.zeros(8, device=device)
    module, kinds, copy = torch.nn.Linear(2, 2), (torch.nn.Module, (torch.nn.Parameter,), (), ()), x.clone()

    def work():
        _C.activation_forward(gate=x, y=y, copy=lambda _: copy)
        _C.describe(module, *kinds, [])
        _C.new_decoder()

    assert_steady(work, 100_000, [x, y, copy, module, module.weight, vars(module), *kinds], device)


def test_a_decoder_keeps_nothing_of_a_call_that_it_refused():
    handle, x = _C.new_decoder(), torch.ones(3)
    references = sys.getrefcount(x)
    with pytest.raises(ValueError):
        _C.decoder_begin(x=x, steps=1, decoder=handle)
    assert sys.getrefcount(x) == references


def test_the_workspace_lives_as_long_as_an_interrupted_product_can_be_seen():
    program, workspaces = programs_of("mlp_half", torch.device("cpu"), 1)[0], []

    def allocate(beside, size):
        workspaces.append(weakref.ref(workspace := TORCH.workspace(beside, size)))
        return workspace

    with pytest.raises(KeyboardInterrupt) as caught:
        tensors = [tensor.clone() for tensor in program.tensors]
        program.launch(tensors, allocate=allocate, matmul=lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert workspaces[0]() is not None
    del caught
    gc.collect()
    assert workspaces[0]() is None


@times(20, 500)
def test_operations_with_their_gradients(device, count):
    examples = {name: example(name, device, torch.bfloat16, length=2) for name in F.__all__}
    upstream = {name: list(map(torch.ones_like, as_tuple(getattr(F, name)(**examples[name])))) for name in examples}

    def work():
        for name, arguments in examples.items():
            evaluate(getattr(F, name), arguments, upstream[name], frozen=("cos", "sin"))

    watched = [value for each in examples.values() for value in each.values() if torch.is_tensor(value)]
    assert_steady(work, count, watched, device)


@times(15, 250)
def test_patching_and_unpatching(device, count):
    """The slow test notices one object in four rounds, or 64 bytes a round."""
    model = zoo.build("llama", num_hidden_layers=1).to(device, torch.bfloat16)
    tokens, cycle = zoo.plain(1, 4)["input_ids"].to(device), iter(range(3 * count))

    def work():
        fusedlm.patch_model(model)
        if next(cycle) % 10 == 0:
            model(tokens, labels=tokens).loss.backward()
        fusedlm.unpatch_model(model)

    slack_bytes = 64 * count if count > 100 and device.type == "cpu" else 64 << 10
    with kernel_calls() as calls:
        assert_steady(work, count, [*model.modules(), *model.parameters(), model.config], device, slack_bytes)
    assert calls["halves_backward"] > count // 10


def test_training_steps_of_ever_other_shapes(device, monkeypatch):
    """What is kept for a shape is given up again."""
    monkeypatch.setattr(_halves, "_MOST_SIZES", 3)
    # In 16 bits, torch's products on the CPU keep megabytes for each shape.
    model = fusedlm.patch_model(zoo.build("llama", num_hidden_layers=1).to(device, layer_dtype(device)))
    lengths = itertools.count(2)

    def work():
        for length in itertools.islice(lengths, 3):
            model(**{key: value.to(device) for key, value in zoo.plain(1, length).items()}).loss.backward()

    slack_bytes = math.inf if device.type == "cuda" else 64 << 10  # cuBLAS loads kernels as it meets new shapes
    assert_steady(work, 10, list(model.parameters()), device, slack_bytes)


# ---- Ten times the rows ----


def cost_of(function, arguments):
    """The least CPU time of both passes, and the bytes of their outputs and workspaces."""
    upstream = list(map(torch.ones_like, as_tuple(function(**arguments))))
    seconds, sizes = [], []

    def counted(make, *args):
        sizes.append((tensor := make(*args)).nbytes)
        return tensor

    makers = {name: partial(counted, getattr(TORCH, name)) for name in ("empty", "empty_like", "workspace")}
    allocator = _halves.allocator
    with (
        mock.patch.multiple(TORCH, **makers),
        mock.patch.object(_halves, "allocator", lambda beside: partial(counted, allocator(beside))),
    ):
        for _ in range(3):
            sizes.clear()
            start = time.thread_time()
            evaluate(function, arguments, upstream, frozen=("cos", "sin"))
            seconds.append(time.thread_time() - start)
    return min(seconds), sum(sizes)


def long_call(name, device, length):
    """Attention has a window or short documents, which make its work linear."""
    dtype = layer_dtype(device)
    if name == "mlp_half":
        return halves.fused, halves.mlp(device, dtype, shape=(2, length, 48), ranks={"in0": 4, "out": 4})
    if name == "attention_half":
        documents = torch.arange(0, 2 * length + 1, 20, device=device)
        return halves.fused, halves.attention(device, dtype, shape=(1, 2 * length, 48), cu_seqlens=documents)
    return getattr(F, name), example(name, device, dtype, length)


@pytest.mark.parametrize("name", [*F.__all__, "mlp_half", "attention_half"])
def test_ten_times_the_rows(device, name):
    """A quadratic cost would be a hundredfold. Time gets room for the caches that the larger call outgrows."""
    (seconds, size), (more_seconds, more_size) = (cost_of(*long_call(name, device, n)) for n in (500, 5000))
    if name == "chunk_gated_delta_rule" and device.type == "cuda":  # each pass cuts only the long one into pieces
        more_size -= 2 * (96 << 10) * torch.cuda.get_device_properties(device).multi_processor_count
    assert 0 < more_size <= 10.5 * size
    assert device.type == "cuda" or more_seconds <= 35 * seconds
