import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from ranks import Ranks

from fusedlm import ulysses

sys.path.append(str(Path(__file__).parents[1] / "models"))  # for zoo and parity


def _ranks(size, folders):
    if not dist.is_available():
        pytest.skip("this torch has no torch.distributed")
    ranks = Ranks(size, folders)
    yield ranks
    ranks.stop()


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    yield from _ranks(2, tmp_path_factory)


@pytest.fixture(scope="session")
def four(tmp_path_factory):
    yield from _ranks(4, tmp_path_factory)


@pytest.fixture(autouse=True)
def _no_group_is_left():
    yield
    ulysses.set_ulysses_sequence_parallel_group(None)
