"""Reading who is calling and which names another library's function mentions, and standing in for its objects."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

Forward = Callable[..., Any]

# Packages whose frames, between a trainer and its model, hand a result on without reading it.
GO_BETWEENS = ("torch.", "transformers.", "fusedlm.", "accelerate.", "deepspeed.", "peft.")


@functools.cache
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def names_used(function: Forward) -> set[str]:
    """The globals and attributes that the function under the decorators mentions."""
    inner = inspect.unwrap(function)
    return set(_names(inner.__code__)) if isinstance(inner, FunctionType) else set()


def globals_used(function: Forward) -> dict[str, Any]:
    """The globals that the function under the decorators mentions, with their values."""
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    return {name: scope[name] for name in names_used(function) if name in scope}


def callers() -> Iterator[tuple[FrameType, str, str]]:
    """Each frame from the caller's outwards, with the names of its module and its function."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        scope = frame.f_globals  # a rebound forward's has no `__name__`
        yield frame, scope.get("__name__") or getattr(scope.get("__spec__"), "name", ""), frame.f_code.co_name
        frame = frame.f_back


class Amended:
    """`original`, with these members in place of its own."""

    def __init__(self, original: Any, **members: Any) -> None:
        self._original = original
        for name, member in members.items():
            setattr(self, name, member)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
