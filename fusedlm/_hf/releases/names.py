"""Arguments and settings that releases of transformers spell differently."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import transformers
from packaging.version import Version
from torch import nn


def since(release: str) -> bool:
    """A release's development versions count as that release."""
    return Version(transformers.__version__).release >= Version(release).release


DTYPE = "dtype" if since("4.56") else "torch_dtype"  # in from_pretrained and from_config


def logits_to_keep(forward: Callable[..., Any]) -> str:
    """This forward's name for that argument."""
    return "num_logits_to_keep" if "num_logits_to_keep" in inspect.signature(forward).parameters else "logits_to_keep"


def has_rope(config: Any) -> bool:
    return any(getattr(config, name, None) for name in ("rope_parameters", "rope_scaling", "rope_theta"))


def use_eager_attention(model: nn.Module) -> None:
    """In place. In 4.x a model may have copied the setting, or have chosen its attention class by it."""
    if since("5.0"):
        model.set_attn_implementation("eager")  # type: ignore[operator]
        return
    for module in model.modules():
        state = vars(module)
        if "Sdpa" in type(module).__name__:
            module.__class__ = type(module).__mro__[1]
        if hasattr(state.get("config"), "_attn_implementation"):
            state["config"]._attn_implementation = "eager"
        state.update({name: "eager" for name in ("_attn_implementation", "attn_implementation") if name in state})
        state.update({name: False for name in ("_use_sdpa", "use_sdpa") if name in state})
