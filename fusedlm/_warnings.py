"""The warning that announces stock code in place of a kernel."""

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
def warn_once(message: str) -> None:
    """Issues a FallbackWarning, unless this process has already issued the same one."""
    if message not in _announced:
        warnings.warn(message, FallbackWarning, stacklevel=3)
        _announced.add(message)
