"""The private names of accelerate."""

import inspect
from typing import Any

import torch
from torch import nn


def without_autocast(module: nn.Module) -> tuple[Any, torch.dtype | None]:
    """The instance's forward from before `prepare` wrapped it for mixed precision, and that autocast's dtype."""
    forward = vars(module).get("forward")
    converter: Any = getattr(forward, "__wrapped__", None)
    if type(converter).__name__ != "ConvertOutputsToFp32" or "_original_forward" not in vars(module):
        return forward, None
    cells = inspect.getclosurevars(converter.model_forward).nonlocals.values()
    autocast = next((cell for cell in cells if isinstance(cell, torch.autocast) and cell._enabled), None)
    return (vars(module)["_original_forward"], autocast.fast_dtype) if autocast else (forward, None)
