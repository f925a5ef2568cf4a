"""Modules as they were at some call: to tell that nothing in them has changed, or to build them again as they were."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedlm import _C
from fusedlm._compat import bitsandbytes
from fusedlm._compat.torch import without_subclass_overrides
from fusedlm._hf.hooks import GLOBAL_HOOKS
from fusedlm._hf.patch import Method, Patch, patch_of
from fusedlm._ops.autograd import PLAIN_TYPES
from fusedlm._ops.operation import Arrays

# Attributes of every module that no call depends on, or that matter only if it has hooks.
_IDLE = (
    *("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    "_non_persistent_buffers_set",
)
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)


def describe(modules: Any, kept: list[Any] | None = None, by_form: bool = True) -> tuple[bytes, Arrays] | None:
    """Everything in them but their tensors' values, as bytes, and those tensors. None if they hold a cycle.

    Unless `by_form`, a tensor counts by its identity, and is not exported, which torch would take for a write.
    """
    records = bitsandbytes.loaded_types() if by_form else ()
    tensors = (*PLAIN_TYPES, *records[:1]) if by_form else ()
    with without_subclass_overrides():  # Params4bit's change nothing, and are slow
        return _C.describe((modules, GLOBAL_HOOKS), nn.Module, tensors, records, _IDLE, kept)


class Description:
    """A result of `describe`, which is made of addresses, and the objects there, so that no other can take one."""

    def __init__(self, modules: Any = (), by_form: bool = True) -> None:
        kept: list[Any] = []
        seen = describe(modules, kept, by_form)
        self._bytes, self._gone = seen and seen[0], list[object]()
        # Weights must not be kept alive, as a patch would keep its module's.
        weakly = Patch, Method, Tensor
        self._kept = [weakref.ref(x, self._gone.append) if isinstance(x, weakly) else x for x in kept]

    def is_of(self, seen: tuple[bytes, Arrays]) -> bool:
        return seen[0] == self._bytes and not self._gone


class _Place(NamedTuple):
    number: int


class _Module(NamedTuple):
    kind: type[nn.Module]
    state: dict[str, Any]
    plan: Any


class Blueprint:
    """Modules without their hooks, and with places for their tensors. It holds neither modules nor plain weights."""

    def __init__(self, modules: Sequence[nn.Module], tensors: Arrays) -> None:
        places = {id(tensor): _Place(index) for index, tensor in enumerate(tensors)}
        self._outline = _outline(places, list(modules))

    def build(self, tensors: Arrays) -> list[Any]:
        """The modules, with these tensors in the order that `describe` gave."""
        return _filled(tensors, self._outline)


def _outline(places: dict[int, _Place], value: Any) -> Any:
    if isinstance(value, nn.Module):
        patch = patch_of(value)
        dropped = {*_HOOKS, *(patch.undo_log if patch else ())}
        state = {name: x for name, x in vars(value).items() if name not in dropped and not isinstance(x, Patch)}
        return _Module(type(value), _outline(places, state), patch and patch.plan)
    if isinstance(value, Tensor):
        return places.get(id(value), value)
    return _map(functools.partial(_outline, places), value)


def _filled(tensors: Arrays, value: Any) -> Any:
    if not isinstance(value, _Module):
        return tensors[value.number] if isinstance(value, _Place) else _map(functools.partial(_filled, tensors), value)
    module = object.__new__(value.kind)
    nn.Module.__init__(module)
    vars(module).update(_filled(tensors, value.state))
    if value.plan:
        Patch(module).apply(value.plan)
    return module


def _map(function: Any, value: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        return type(value)((name, function(member)) for name, member in value.items())
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value
