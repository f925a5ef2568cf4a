"""The one patch mechanism: an object that stands in for one module's `forward`.

Only the instance's `__dict__` is written to. Classes, configs and parameters stay as they were, so other models do
too, and a copy or a pickle of the module carries its own patch along.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as everywhere
from transformers import PreTrainedModel

from fusedlm._compat.accelerate import ORIGINAL_FORWARD, autocasting
from fusedlm._compat.trl import without_head
from fusedlm._fallback import Unsupported, warn_of_fallback
from fusedlm._hf.deferred import Deferred
from fusedlm._hf.recognise.evidence import Evidence, mode_obstacle
from fusedlm._ops.torch_library import KERNEL_DTYPES, float_obstacle, obstacle

_Result = TypeVar("_Result")

RECORD = "_fusedlm_patch"  # the attribute that holds a module's Patch, whatever wraps its forward later
SWITCHED_OFF = "switched off"
FP8_LINEAR = "fp8_linear"  # the one operation that is a projection

# transformers calls these after loading and on each change between train() and eval(). They give norms and activations
# a kernel from the hub or else their class's forward, whatever was there.
_HUB_KERNEL_METHODS = ("set_use_kernels", "reset_kernels")
_CALLERS = ("_call_impl", "inner")  # the functions of nn.Module that call a forward, without hooks and with them
_FUNCTION_ATTRIBUTES = {"__annotations__", "__code__", "__defaults__", "__globals__", "__kwdefaults__", "__qualname__"}


class Fusion:
    """What runs in place of a forward. It is handed the module on every call, so replicas can share it."""

    operation = ""  # if it has one, an Unsupported from a call makes the class's forward run instead
    evidence: Evidence | None = None  # while this holds, the fusion computes what the class's forward would

    def __init__(self) -> None:
        self.fallbacks: Counter[tuple[str, str]] = Counter()  # calls that ran stock code, by operation and reason
        self.served: Counter[str] = Counter()  # calls that ran the kernels, by operation
        self.tokens: Counter[str] = Counter()  # given to each operation that can skip some
        self.skipped: Counter[str] = Counter()  # of those

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def or_stock(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self(module, *args, **kwargs)
        except Unsupported as refusal:
            self.count_refusal(self.operation, refusal)
        return type(module).forward(module, *args, **kwargs)

    def witness(self, module: nn.Module) -> None:
        """Takes the evidence, as the module is planned."""
        self.evidence = Evidence.of_code(module)

    def change(self, module: nn.Module) -> str | None:
        """Why the class's forward must run after all."""
        return None if self.evidence is None else self.evidence.change(module) or mode_obstacle()

    def retire(self) -> None:
        """Frees any memory that it keeps between calls, as its plan is replaced. A shallow copy may call again."""

    def other_methods(self) -> dict[str, Callable[..., Any]]:
        """Any other methods that the module gets. Each is handed the module first."""
        return {}

    def count_fallback(self, operation: str, reason: str) -> None:
        if not torch.compiler.is_compiling():  # a counter that changes would recompile every call
            self.fallbacks[operation, reason] += 1

    def count_served(self, operation: str) -> None:
        if not torch.compiler.is_compiling():
            self.served[operation] += 1

    def counted(self, operation: str, result: _Result) -> _Result:
        """Passes on a kernel's result. A call that was refused never gets here."""
        self.count_served(operation)
        return result

    def count_tokens(self, operation: str, given: int = 0, skipped: int = 0) -> None:
        if not torch.compiler.is_compiling():
            self.tokens[operation] += given
            self.skipped[operation] += skipped

    def count_refusal(self, operation: str, error: Exception) -> None:
        prefix = "the kernel refused its arguments: " if isinstance(error, (TypeError, ValueError)) else ""
        self.count_fallback(operation, prefix + error.args[0])

    def lacks_kernels(self, operation: str, *tensors: Any) -> bool:
        """Whether these tensors must go to the stock code. If so, counts that and warns once."""
        try:
            require_kernels(*tensors)
        except Unsupported as refusal:
            self.count_fallback(operation, refusal.args[0])
            return True
        return False


def require_kernels(*tensors: Any) -> None:
    """Refuses tensors that no kernel takes, with one warning. The first holds floats."""
    reason = obstacle(*tensors) if tensors[0].dtype in KERNEL_DTYPES else float_obstacle(tensors[0])
    if reason:
        if not isinstance(tensors[0], Deferred):  # the stock code will compute it
            warn_of_fallback(reason)
        raise Unsupported(reason)


class Guard:
    """Runs round a module's forward, fused or not, to keep it right under sequence parallelism."""

    def __call__(self, forward: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


@dataclass
class Plan:
    """The verdict on one module."""

    fusion: Fusion | None = None  # runs in place of the class's forward
    findings: dict[str, str | None] = field(default_factory=dict)  # by operation: None if fused, or why not
    encloses_patches: bool = False  # it is a transformers model, and so may reset the forwards inside it
    guard: Guard | None = None  # runs round the fusion, or round the class's forward
    spec: Any = None  # the LayerSpec of a layer that is recognised, whether or not it is fused
    attributes: dict[str, Any] = field(default_factory=dict)  # to set on the module, whether or not it is fused
    methods: dict[str, Callable[..., Any]] = field(default_factory=dict)  # likewise, to be handed the module first

    @property
    def intercepts(self) -> bool:
        return self.fusion is not None or self.guard is not None

    def fuses(self, operation: str) -> bool:
        return operation in self.findings and self.findings[operation] is None

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward: Any = self.fusion
        if forward is None:
            forward = type(module).forward
        elif reason := forward.change(module):
            for operation, declined in self.findings.items():
                if not declined:
                    forward.count_fallback(operation, reason)
            forward = type(module).forward
        elif forward.operation:
            forward = forward.or_stock
        if self.guard is None:
            return forward(module, *args, **kwargs)
        return self.guard(forward, module, *args, **kwargs)

    @classmethod
    def fuse(cls, operation: str, enabled: bool, fusion: Fusion) -> Plan:
        """`enabled` is the operation's switch."""
        return cls(fusion, {operation: None}) if enabled else cls.decline(operation, SWITCHED_OFF)

    @classmethod
    def decline(cls, operation: str, reason: str) -> Plan:
        return cls(None, {operation: reason})


class Detour:
    """A short-lived `forward` that computes what the module's class does, and so does not count as other code's."""


class Patch:
    """A module's `forward`. To code that inspects it, it looks like the bound method it replaces.

    It must not keep the weights in memory after `del model`, yet `load().forward` must stay usable. So it holds the
    module weakly and the module's `__dict__` strongly. When the module goes, the patch leaves that dict, which ends the
    cycle. If someone still holds the patch then, its next use makes a module of the dict again.
    """

    __name__ = "forward"
    _module: Callable[[], nn.Module | None] | None = None  # None while a pickle is half read

    def __init__(self, module: nn.Module) -> None:
        self._hold(module)
        self.plan = Plan()
        self.monkey_type: str | None = None  # the model type, if apply_monkey_patch made this patch
        self.entered = False  # it has been put in the module's `forward`, and has not stepped out
        self.displaced: Callable[..., Any] | None = None  # the instance's earlier forward, if it had one
        self.undo_log: dict[str, Any] = {}  # the attributes set beside `forward`

    def _hold(self, module: nn.Module) -> None:
        self._module, self._kind, self._state = weakref.ref(module, self._let_go), type(module), vars(module)

    def _let_go(self, _: object) -> None:
        """It may run as Python exits, when globals are gone."""
        for name, value in [*self._state.items()]:
            if value is self or (name in self.undo_log and value is self.undo_log[name]):
                del self._state[name]
        self.undo_log = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            # A copy made of `__dict__` alone, as accelerate makes, shows only in who is being called.
            caller = sys._getframe().f_back
            if caller and caller.f_code.co_name in _CALLERS and caller.f_globals is vars(everywhere):
                module: Any = caller.f_locals["self"]
                if module.__dict__ is not self._state and module.__dict__.get(RECORD) is self:
                    return (patch_of(module) or self).plan.run(module, *args, **kwargs)
        return self.plan.run(self.__self__, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_module": self.__self__, "_kind": None, "_state": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold(state["_module"])

    def __getattr__(self, name: str) -> Any:
        if name in _FUNCTION_ATTRIBUTES:  # torch.export reads these
            return getattr(type(self.__self__).forward, name)
        raise AttributeError(f"a patched forward has no attribute {name!r}")

    @property
    def __self__(self) -> nn.Module:
        assert self._module is not None
        module = self._module()
        return self._revive() if module is None else module

    def _revive(self) -> nn.Module:
        module = object.__new__(self._kind)
        vars(module).update(self._state)
        self._copy_onto(module)
        self._module, self._state = lambda: module, {}
        return module

    def _copy_onto(self, module: nn.Module) -> Patch:
        """Gives a module with a copy of this one's `__dict__` a patch of its own."""
        twin, state = object.__new__(type(self)), vars(module)
        twin.__setstate__(vars(self) | {"_module": module})
        state.update({name: twin for name, value in state.items() if value is self})
        if self.entered:
            state.setdefault(_slot(module), twin)
        Patch.apply(twin, self.plan, self.monkey_type)
        return twin

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(_class_forward(self.__self__))

    @property
    def __func__(self) -> Callable[..., Any]:
        """The unbound form, which accelerate and TRL wrap and bind again."""
        stock = type(self.__self__).forward

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            patch = patch_of(module)
            return (patch.plan.run if patch else stock)(module, *args, **kwargs)

        # No __wrapped__: accelerate follows that chain to its end to take its own wrapper off, and must stop here.
        vars(forward)["__signature__"] = inspect.signature(stock)
        return forward

    @property
    def in_call_path(self) -> bool:
        """Whether calls reach this patch, directly or through whatever has wrapped it since."""
        module = self.__self__
        if not (self.entered and has_own_forward(module)):
            return False
        # accelerate takes its wrapper off by following __wrapped__, which leads from TRL's past this patch.
        forward = vars(module)[_slot(module)]
        return not (isinstance(forward, MethodType) and forward.__func__ is inspect.unwrap(type(module).forward))

    def apply(self, plan: Plan, monkey_type: str | None = None) -> None:
        """Replaces the plan in force. It only writes attributes, so it cannot fail half-way."""
        module, state = self.__self__, vars(self.__self__)
        for name, value in self.undo_log.items():
            if state.get(name) == value:  # otherwise the user has set it since
                del state[name]
        if self.plan.fusion is not None and self.plan is not plan:
            self.plan.fusion.retire()
        self.plan, self.monkey_type, self.undo_log = plan, monkey_type, dict(plan.attributes)

        if plan.intercepts:
            self._enter_call_path()
        else:
            self._leave_call_path()
        methods = plan.methods | (plan.fusion.other_methods() if plan.fusion else {})
        if self.entered or methods:
            methods |= {"_replicate_for_data_parallel": _replicate, "__reduce_ex__": _reduce}
        for name in _HUB_KERNEL_METHODS if plan.encloses_patches else ():
            if hasattr(module, name):
                methods[name] = functools.partial(_call_and_repatch, name)
        self.undo_log |= {name: Method(self, name, function) for name, function in methods.items()}
        state.update(self.undo_log)

        if self.undo_log or plan.findings or plan.spec:
            state[RECORD] = self
        else:
            state.pop(RECORD, None)

    def _enter_call_path(self) -> None:
        if self.in_call_path:
            return
        state, slot = vars(self.__self__), _slot(self.__self__)
        if found := _innermost_wrapper(self.__self__):
            self._go_under(*found)
        else:
            self.displaced, state[slot] = state.get(slot), self
        self.entered = True

    def _go_under(self, wrapper: Any, stock: Any) -> None:
        """Leaves the wrapper as it would be had it wrapped this patch."""
        state, ours = vars(self.__self__), self if hasattr(stock, "__self__") else self.__func__
        for cell in wrapper.__closure__:
            if cell.cell_contents is stock:
                cell.cell_contents = ours
        if wrapper.__wrapped__ is stock:
            wrapper.__wrapped__ = ours
        if state.get(ORIGINAL_FORWARD) == _class_forward(self.__self__):
            state[ORIGINAL_FORWARD] = self

    def _leave_call_path(self) -> None:
        """Steps out, unless other code has wrapped this patch: then it stays, and passes calls through."""
        module = self.__self__
        state, slot = vars(module), _slot(module)
        if state.get(slot) is self:
            if self.displaced is None and slot == "forward":
                del state[slot]
            else:
                state[slot] = self.displaced or _class_forward(module)
        self.entered = self.in_call_path


class Method:
    """Any other method that a patch gives its module."""

    def __init__(self, patch: Patch, name: str, function: Callable[..., Any]) -> None:
        self.patch, self.__name__, self.function = patch, name, function
        self.__doc__ = getattr(patch._kind, name, function).__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.patch.__self__, *args, **kwargs)

    @property
    def __self__(self) -> nn.Module:
        return self.patch.__self__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(getattr(type(self.__self__), self.__name__, self.function), self.__self__))


def _call_and_repatch(method: str, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method that resets the forwards of the modules inside this one, and puts their patches back."""
    try:
        return getattr(type(model), method)(model, *args, **kwargs)
    finally:
        for patch in map(patch_of, model.modules()):
            if patch and patch.plan.intercepts:
                patch._enter_call_path()


def _replicate(module: nn.Module) -> nn.Module:
    """nn.DataParallel copies `__dict__`, which would leave each replica calling the original module."""
    replica = type(module)._replicate_for_data_parallel(module)
    patch_of(replica)
    return replica


def _reduce(module: nn.Module, protocol: Any) -> tuple[Any, ...]:
    """So does `copy.copy`, which asks the instance for this, and then the copy for its `__setstate__`."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    make, arguments, *rest = reduced
    return _blank, (make, arguments), *rest


def _blank(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    def fill(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        patch_of(module)

    module = make(*arguments)
    vars(module)["__setstate__"] = fill
    return module


def _class_forward(module: nn.Module) -> Callable[..., Any]:
    return type(module).forward.__get__(module)


def _slot(module: nn.Module) -> str:
    """accelerate's device hooks take `forward` for themselves and call `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def has_own_forward(module: nn.Module) -> bool:
    """Whether the instance may compute something else than its class does. A hub kernel promises not to."""
    forward = vars(module).get(_slot(module))
    if isinstance(forward, MethodType):
        return forward.__func__ is not type(module).forward and "_kernel_repo" not in vars(module)
    return forward is not None and not isinstance(forward, Detour)


def known_wrappers(module: nn.Module, forward: Any) -> tuple[list[Any], Any] | None:
    """accelerate's and TRL's functions round the module's own forward, outermost first, and what the last calls.

    Each trainer that is given the model adds its own. None if anything else has wrapped or replaced the forward.
    """
    wrappers: list[Any] = []
    while getattr(forward, "__self__", module) is module:  # a copy of the model may still call the original's
        function = getattr(forward, "__func__", forward)
        if (inner := without_head(forward)) is not forward:
            wrappers, forward = [*wrappers, function], inner
        elif autocast := autocasting(forward):
            wrappers, forward = [*wrappers, autocast], autocast.__wrapped__
        else:
            # Copies of a model share their wrappers, and a patch's unbound form serves each with its own plan.
            is_ours = getattr(function, "__globals__", None) is globals()
            return (wrappers, forward) if is_ours or function is type(module).forward else None
    return None


def _innermost_wrapper(module: nn.Module) -> tuple[Any, Any] | None:
    """If only accelerate and TRL have wrapped a model's forward: their innermost function, and what that calls."""
    found = known_wrappers(module, vars(module).get(_slot(module))) if isinstance(module, PreTrainedModel) else None
    return (found[0][-1], found[1]) if found and found[0] else None


def patch_of(module: nn.Module) -> Patch | None:
    """A shallow copy that still has the original's is given its own."""
    patch = vars(module).get(RECORD)
    if patch is None or patch._module is None or patch._module() is module:
        return patch
    return patch._copy_onto(module)


def is_fp8_leaf(module: nn.Module) -> bool:
    """Whether its patch computes what a whole layer would make of it. Any other patch on a projection quantises."""
    state = module.__dict__
    return RECORD in state and state[RECORD].plan.fuses(FP8_LINEAR)


def unpatched_state(module: nn.Module) -> dict[str, Any]:
    """The instance's attributes, less those that a patch has set beside `forward` and no one has changed since."""
    patch = patch_of(module)
    ours = patch.undo_log if patch else {}
    return {name: value for name, value in vars(module).items() if name not in ours or ours[name] != value}


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether other code has replaced this instance's forward, so that its class no longer tells what it does."""
    patch = patch_of(module)
    return has_own_forward(module) and not (patch and patch.in_call_path) and not _innermost_wrapper(module)
