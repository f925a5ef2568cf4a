from unittest import mock

import pytest
import torch

import fusedlm.functional as F
from fusedlm._ops import lm_head as _head
from fusedlm._ops.lm_head import Plan

pytest.register_assert_rewrite(f"{__package__}.harness")


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=F.__all__)
def name(request):
    """The name of each operation."""
    return request.param


@pytest.fixture(params=[Plan.KEEP, Plan.ACCUMULATE, Plan.RECOMPUTE], ids=lambda plan: plan.name.lower())
def plan(request):
    """Forces each plan on calls that want a gradient, with chunks so small that every test has several."""

    def forced(needs, *_):
        return request.param if needs else Plan.RECOMPUTE, 20_000

    with mock.patch.object(_head, "choose_plan", forced):
        yield request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True, scope="package")
def _one_torch_thread():
    """On tensors this small, OpenMP's threads mostly wait for each other: ten times over on a busy machine."""
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(previous)
