"""These tests pass on every supported release of transformers. `.ci/releases` runs them on the older ones."""

import os
import sys
from pathlib import Path

import pytest
import transformers

sys.path += [str(Path(__file__).parents[1] / suite) for suite in ("models", "distributed")]  # for their helpers


@pytest.fixture(autouse=True)
def _probes(remembered_probes):
    """Each release still probes each kind of model."""


@pytest.fixture(autouse=True, scope="session")
def _the_release_asked_for():
    assert transformers.__version__ == os.environ.get("FUSEDLM_TEST_RELEASE", transformers.__version__)
