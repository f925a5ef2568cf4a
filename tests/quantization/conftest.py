import warnings

import pytest
import torch

import fusedlm
from fusedlm import quantization

from .encoders import ENCODERS


@pytest.fixture(params=ENCODERS)
def name(request):
    """Each kind of encoder."""
    return request.param


@pytest.fixture
def process_wide():
    """Undoes what the test leaves patched for the whole process."""
    yield
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantization.remove_qdq()
    fusedlm.remove_monkey_patch()


@pytest.fixture(autouse=True)
def _one_torch_thread():
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(previous)
