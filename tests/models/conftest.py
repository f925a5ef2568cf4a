import os
from unittest import mock

import pytest

import fusedlm


@pytest.fixture
def monkey_patches():
    """Undoes what the test leaves patched for the whole process."""
    yield
    fusedlm.remove_monkey_patch()


@pytest.fixture
def accelerate():
    """The package, which keeps its precision and device in process-wide state."""
    module = pytest.importorskip("accelerate")
    with mock.patch.dict(os.environ):
        yield module
    module.state.AcceleratorState._reset_state(reset_partial_state=True)
