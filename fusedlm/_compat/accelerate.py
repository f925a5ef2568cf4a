"""The private names of accelerate."""

import inspect
from typing import Any

import torch
from torch import nn

ORIGINAL_FORWARD = "_original_forward"  # the attribute in which `prepare` keeps what it has wrapped


def autocasting(forward: Any) -> Any:
    """If `prepare` made this forward for mixed precision, the function in it that turns autocast on. Otherwise None."""
    converter: Any = getattr(forward, "__wrapped__", None)
    function = converter.model_forward if type(converter).__name__ == "ConvertOutputsToFp32" else None
    is_torchs = getattr(function, "__globals__", None) is vars(torch.amp.autocast_mode)
    return function if is_torchs else None


def without_autocast(module: nn.Module) -> tuple[Any, torch.dtype | None]:
    """The instance's forward from before `prepare` wrapped it for mixed precision, and that autocast's dtype."""
    forward = vars(module).get("forward")
    if (function := autocasting(forward)) is None or ORIGINAL_FORWARD not in vars(module):
        return forward, None
    cells = inspect.getclosurevars(function).nonlocals.values()
    autocast = next((cell for cell in cells if isinstance(cell, torch.autocast) and cell._enabled), None)
    return (vars(module)[ORIGINAL_FORWARD], autocast.fast_dtype) if autocast else (forward, None)
