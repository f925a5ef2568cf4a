import pytest
import torch

import fusedlm.functional as F

pytest.register_assert_rewrite(f"{__package__}.harness")


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=F.__all__)
def name(request):
    """The name of each operation."""
    return request.param
