"""Runs a class's own forward with some of its module's globals replaced.

Models reach RoPE, attention and mask building through globals of their modeling file. A copy of the function with a
private globals dict redirects those for one instance, with no copy of the source and no effect on other models.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

from fusedlm._compat.reflection import Forward
from fusedlm._hf.patch import Fusion
from fusedlm._hf.recognise.code import LOST, read


def can_rebind(function: Any) -> bool:
    """Whether every decorator is a plain closure over the function it wraps, and that assigns to no global."""
    if not isinstance(function, FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return "STORE_GLOBAL" not in read(function.__code__).writes
    return any(_holds(cell, inner) for cell in function.__closure__ or ()) and can_rebind(inner)


def rebind(
    function: Any, overrides: Mapping[str, Any], innermost: Callable[[Forward], Forward] | None = None
) -> Forward:
    """A copy of the function, decorators and all, in whose body `overrides` shadow the globals.

    `innermost` is one more decorator, to go under the others.
    """
    scope, closure = function.__globals__, function.__closure__
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        scope = {**scope, **overrides}
        del scope["__name__"]  # or torch.compile would look the overrides up in the module of that name
    else:
        rebound = CellType(rebind(inner, overrides, innermost))
        closure = tuple(rebound if _holds(cell, inner) else cell for cell in closure)
    # torch.compile keeps its work on the code object, and what that work calls in the globals: they must go together.
    twin = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__module__, twin.__qualname__ = function.__module__, function.__qualname__
    return innermost(twin) if innermost and inner is None else twin


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False


class Rebinding(Fusion):
    """A Fusion made of rebound functions. Those cannot be pickled, so `bind(**recipe)` builds a copy's anew."""

    def __init__(self, **recipe: Any) -> None:
        super().__init__()
        self.recipe = recipe
        self.bind(**recipe)

    bind: Callable[..., None]

    def __getstate__(self) -> dict[str, Any]:
        return {"recipe": self.recipe, "evidence": self.evidence}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Fusion.__init__(self)
        vars(self).update(state)
        if self.evidence is None or self.evidence.code.holds():
            self.bind(**self.recipe)
        else:  # the functions that it would bind now are not those that were probed
            self.evidence = copy.copy(self.evidence)
            self.evidence.code = LOST


def positional_names(forward: Forward) -> tuple[str, ...]:
    """The parameters after `self` that can be passed by position."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


class Argument:
    """Finds one argument of a forward, whether it was passed by name or by position."""

    def __init__(self, forward: Forward, name: str) -> None:
        self.name, positional = name, positional_names(forward)
        self.position = positional.index(name) if name in positional else None

    def find(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if self.position is not None and self.position < len(args):
            return args[self.position]
        return kwargs.get(self.name)

    def replace(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], value: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.position is not None and self.position < len(args):
            return (*args[: self.position], value, *args[self.position + 1 :]), dict(kwargs)
        return args, {**kwargs, self.name: value}
