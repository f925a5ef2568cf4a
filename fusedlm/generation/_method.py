"""An object in a model's `__dict__` that stands in for its `generate`, as a Patch does for a forward."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

from torch import nn

from fusedlm.patching.patch import Fusion, patch_of

GENERATE = "generate"


class Generate:
    """It must not keep the weights alive after `del model`, yet `load().generate(...)` must work.

    So it holds the model weakly, and the model's `__dict__` strongly. When the model goes, it leaves that dict, which
    ends the cycle, and gives it to an heir that lives only as long as someone holds this object.
    """

    __name__ = GENERATE

    def __init__(self, model: nn.Module, fusion: Fusion) -> None:
        self.fusion, self.used = fusion, False
        self._kind, self._state, self._heir = type(model), vars(model), None
        self._model = weakref.ref(model, self._inherit)
        self.__doc__ = type(model).generate.__doc__  # type: ignore[attr-defined]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.used = True
        return self.fusion(self.__self__, *args, **kwargs)

    def __getstate__(self) -> tuple[nn.Module, type[Fusion]]:
        return self.__self__, type(self.fusion)

    def __setstate__(self, state: tuple[nn.Module, type[Fusion]]) -> None:
        Generate.__init__(self, state[0], state[1]())

    @property
    def __self__(self) -> Any:
        return self._heir if self._heir is not None else self._model()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._kind.generate.__get__(self.__self__))  # type: ignore[attr-defined]

    def _inherit(self, _: object) -> None:
        heir: Any = object.__new__(self._kind)
        vars(heir).update(self._state)
        self._heir, self._state = heir, {}
        vars(heir).pop(GENERATE, None)
        if (patch := patch_of(heir)) and patch.plan.attributes.get(GENERATE) is self:
            del patch.plan.attributes[GENERATE], patch.undo_log[GENERATE]
            patch._module = weakref.ref(heir)
