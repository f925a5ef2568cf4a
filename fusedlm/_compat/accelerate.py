"""The private names of accelerate."""

import inspect
from typing import Any

import torch

from fusedlm._fallback import require

ORIGINAL_FORWARD = "_original_forward"  # the attribute in which `prepare` keeps what it has wrapped


def autocasting(forward: Any) -> Any:
    """If `prepare` made this forward for mixed precision, the function in it that turns autocast on. Otherwise None."""
    converter: Any = getattr(forward, "__wrapped__", None)
    function = converter.model_forward if type(converter).__name__ == "ConvertOutputsToFp32" else None
    is_torchs = getattr(function, "__globals__", None) is vars(torch.amp.autocast_mode)
    return function if is_torchs else None


def autocast_in(wrapper: Any) -> torch.dtype | None:
    """The dtype of a function from `autocasting`, and None for any other."""
    cells = inspect.getclosurevars(wrapper).nonlocals.values()
    if (autocast := next((cell for cell in cells if isinstance(cell, torch.autocast)), None)) is None:
        return None
    require(autocast._enabled, "its forward turns autocast off")
    return autocast.fast_dtype
