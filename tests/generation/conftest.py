import sys
from pathlib import Path

import pytest

from fusedlm._engine import decoder as _decoder

sys.path.append(str(Path(__file__).parents[1] / "models"))  # for its helpers


@pytest.fixture(autouse=True)
def _short_segments(monkeypatch):
    """So that a few tokens make the cache grow."""
    monkeypatch.setattr(_decoder, "SEGMENT_STEPS", 4)
