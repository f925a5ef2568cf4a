import sys
from pathlib import Path
from unittest import mock

import pytest

from fusedlm._engine import decoder as _decoder

sys.path.append(str(Path(__file__).parents[1] / "models"))  # for its helpers


@pytest.fixture(autouse=True)
def _probes(remembered_probes):
    """No test here is about recognition."""


@pytest.fixture(autouse=True)
def _short_segments():
    """So that a few tokens make the cache grow."""
    with mock.patch.object(_decoder, "SEGMENT_STEPS", 4):
        yield
