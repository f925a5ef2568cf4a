import subprocess
import sys

import numpy
import pytest
import torch

import fusedlm.functional as F

from .examples import example
from .harness import as_tuple, kernel_calls


def as_numpy(arguments, order="C"):
    """Read-only arrays, since no input may be written."""
    arrays = {key: value.numpy().copy(order) for key, value in arguments.items() if torch.is_tensor(value)}
    for array in arrays.values():
        array.flags.writeable = False
    return arguments | arrays


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_arrays_give_what_tensors_give(name, dtype, order):
    arguments = example(name, "cpu", dtype)
    if name.startswith("linear"):  # the products come from another BLAS, but these sums are exact in any order
        arguments |= {
            key: (arguments[key] * 32).round() / 32 for key in arguments if key.endswith(("hidden", "weight"))
        }
    with kernel_calls() as calls:
        results = as_tuple(getattr(F, name)(**as_numpy(arguments, order)))
    assert calls.total() == 1
    assert all(type(result) is numpy.ndarray for result in results)
    expected = as_tuple(getattr(F, name)(**arguments))
    torch.testing.assert_close(tuple(map(torch.from_numpy, results)), expected, rtol=0, atol=0)


def test_negative_strides():
    x = numpy.random.default_rng(0).standard_normal((4, 6, 2, 8), numpy.float32)
    for view in (x[::-1], x[:, ::-1], x[..., ::-1]):
        numpy.testing.assert_array_equal(F.rms_norm(view, None), F.rms_norm(view.copy(), None))
        numpy.testing.assert_array_equal(F.attention(view, view, view), F.attention(*[view.copy()] * 3))


def test_num_items_in_batch():
    arguments = as_numpy(example("cross_entropy", "cpu", torch.float32))
    loss = F.cross_entropy(**arguments, num_items_in_batch=numpy.int64(4))
    assert (type(loss), loss.dtype) == (numpy.ndarray, numpy.float32)
    assert loss == F.cross_entropy(**arguments, reduction="sum") / 4


def test_torch_is_not_imported():
    script = """
import sys, numpy, fusedlm.functional as F
x = numpy.ones((4, 8), numpy.float32)
loss = F.linear_cross_entropy(F.rms_norm(x, x[0]), x, numpy.arange(4))
assert abs(loss - numpy.log(4)) < 1e-6 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
