"""The warning that announces stock code in place of a kernel, and the marker that lets compiled code issue it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_announced: set[str] = set()


class FallbackWarning(UserWarning):
    """Stock PyTorch code ran where a kernel was expected. Results are right, but slower."""


def run_while_tracing(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def warn_of_fallback(reason: str) -> None:
    """Issues a FallbackWarning, unless this process has already issued one for the same reason."""
    if reason not in _announced:
        message = f"fusedlm runs stock PyTorch code in place of its kernels: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=3)
        _announced.add(reason)
