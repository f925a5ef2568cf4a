import sys
from pathlib import Path

from ops.conftest import _one_torch_thread  # noqa: F401

sys.path.append(str(Path(__file__).parents[1] / "models"))  # for its helpers
