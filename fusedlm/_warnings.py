"""The warning that announces stock code in place of a kernel."""

from __future__ import annotations

import warnings

_announced: set[str] = set()


class FallbackWarning(UserWarning):
    """Stock PyTorch code ran where a kernel was expected. Results are right, but slower."""


def warn_once(message: str) -> None:
    """Issues a FallbackWarning, unless this process has already issued the same one."""
    if message not in _announced:
        warnings.warn(message, FallbackWarning, stacklevel=3)
        _announced.add(message)
