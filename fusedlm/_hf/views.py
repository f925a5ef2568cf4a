"""Objects that stock code is handed in place of a module or a config, and that differ from it in a few members."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from fusedlm._hf.rebind import Forward


class Amended:
    """`original`, with these members in place of its own."""

    def __init__(self, original: Any, **members: Any) -> None:
        self._original = original
        for name, member in members.items():
            setattr(self, name, member)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class WithMethods:
    """A module with some of its methods replaced, in a form that torch.compile can trace."""

    def __init__(self, module: nn.Module, methods: dict[str, Forward]) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_methods", methods)

    def __getattr__(self, name: str) -> Any:
        if name in self._methods and name not in vars(self._module):
            return functools.partial(self._methods[name], self._module)
        return getattr(self._module, name)


class Disguised(WithMethods):
    """The same for eager code, where it also passes for the module with `super()` and can be written to."""

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)
