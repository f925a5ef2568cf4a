"""Fused C and CUDA kernels for HuggingFace models.

Importing this package imports neither torch nor transformers: each name is loaded when it is first used.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fusedlm import _checkpoint_guard  # noqa: F401 (a script may resume QAT before it asks for quantisers)
from fusedlm._fallback import FallbackWarning

# Such a Python lays its objects out differently, yet would load the stable-ABI extension and crash in it.
if "t" in getattr(sys, "abiflags", ""):
    raise ImportError("this Python is free-threaded, but fusedlm needs the usual build, with the GIL")

if TYPE_CHECKING:
    from fusedlm import functional, nn, quantization, ulysses
    from fusedlm._hf.auto import AutoFusedForCausalLM, AutoFusedForSequenceClassification, AutoFusedModel
    from fusedlm._hf.model import patch_model, unpatch_model
    from fusedlm._hf.monkey import apply_monkey_patch, remove_monkey_patch
    from fusedlm._hf.report import report
    from fusedlm._hf.versions import is_transformers_version_in_range

__version__ = "0.1.0"
__all__ = [
    "AutoFusedForCausalLM",
    "AutoFusedForSequenceClassification",
    "AutoFusedModel",
    "FallbackWarning",
    "apply_monkey_patch",
    "functional",
    "is_transformers_version_in_range",
    "nn",
    "patch_model",
    "quantization",
    "remove_monkey_patch",
    "report",
    "ulysses",
    "unpatch_model",
]

_HOMES = {
    "AutoFusedForCausalLM": "_hf.auto",
    "AutoFusedForSequenceClassification": "_hf.auto",
    "AutoFusedModel": "_hf.auto",
    "apply_monkey_patch": "_hf.monkey",
    "is_transformers_version_in_range": "_hf.versions",
    "patch_model": "_hf.model",
    "remove_monkey_patch": "_hf.monkey",
    "report": "_hf.report",
    "unpatch_model": "_hf.model",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
