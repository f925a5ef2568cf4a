import functools
import sys
from pathlib import Path
from unittest import mock

import pytest
from models.conftest import accelerate, monkey_patches  # noqa: F401

sys.path += [str(Path(__file__).parents[1] / suite) for suite in ("models", "distributed")]  # for their helpers

import trainers
from ranks import Ranks


@pytest.fixture(autouse=True)
def _probes(remembered_probes):
    """No test here is about recognition."""


@pytest.fixture(autouse=True)
def _offline():
    """TRL reports each trainer to the Hub, and importing bitsandbytes may download a kernel."""
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        yield


@pytest.fixture
def make_trainer(request, tmp_path):
    request.getfixturevalue("accelerate")
    return functools.partial(trainers.make_trainer, tmp_path)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """New processes for each file, because DeepSpeed and accelerate change the ones they run in."""
    ranks = Ranks(2, tmp_path_factory)
    yield ranks
    ranks.stop()
