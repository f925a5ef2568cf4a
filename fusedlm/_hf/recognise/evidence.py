"""What a verdict on a module rests on: its code and its settings. Each call first checks that they are the same.

Evidence holds neither the module nor its weights, so the module's copies can share it.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Iterable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fusedlm._fallback import Unsupported, require, run_while_tracing
from fusedlm._hf.recognise.code import SCALARS, Code, is_stateless, is_stock

Path = tuple[str, ...]  # from a module to one inside it
Settings = tuple[tuple[str, Any], ...]

CODE_CHANGED = "its class, or a function that it calls, has changed since the model was patched"

# Attributes that say how a module is called or where it sits, not what it computes.
PLUMBING = {
    *vars(nn.Module()),
    *("_fusedlm_patch", "forward", "_old_forward", "_hf_hook", "_is_hf_initialized", "_kernel_repo", "_kernel_funcs"),
    *("_replicate_for_data_parallel", "__reduce_ex__", "_apply_gate", "_compiled_call_impl"),
}
# These choose a route, which every call looks at, or are defaults for a model's arguments.
_UNWATCHED = {
    *PLUMBING,
    *("config", "gradient_checkpointing", "_gradient_checkpointing_func", "_attn_implementation", "__call__"),
    *("dtype", "torch_dtype", "use_cache", "return_dict", "output_attentions", "output_hidden_states"),
}

_attributes = object.__getattribute__
_codes: dict[tuple[Any, ...], Code] = {}
_MOST_CODES = 512


def code_of(*roots: Any) -> Code:
    """As it is now. Modules of one class share theirs."""
    code = _codes.get(roots)
    if code is None or not code.holds():
        if len(_codes) >= _MOST_CODES:
            _codes.clear()
        code = Code(*roots)
        if not any(type(root) is FunctionType and not is_stock(root) for root in roots):  # it may hold its model
            _codes[roots] = code
    return code


@run_while_tracing
def is_plain(root: Any, method: str | None = None) -> bool:
    """Whether this function, or this class's forward or method, is still what its library wrote, with all it calls."""
    code = code_of(root if method is None else (root, method))
    return not (code.foreign or code.replaced)


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    return all(map(_is_data, value)) if isinstance(value, (tuple, list, set)) else isinstance(value, SCALARS)


def _noted(value: Any) -> Any:
    return copy.deepcopy(value) if _is_data(value) else value


def _member(module: nn.Module, name: str) -> Any:
    """What the instance has under this name, in whichever of its tables."""
    state = module.__dict__
    for table in (state, state["_parameters"], state["_buffers"], state["_modules"]):
        if name in table:
            return table[name]
    return None


def _differs(value: Any, noted: Any) -> bool:
    return value is not noted and (type(value) is not type(noted) or value != noted)


def settings_of(module: nn.Module, code: Code, live: Collection[object] = ()) -> Settings:
    """The plain attributes that the code may read, with None for what it may look for and the module lacks.

    Those in `live` are read at each call.
    """
    slots = {*vars(module), *module._parameters, *module._buffers, *module._modules}
    names = code.strings | {name for name in code.names if name in slots or name in code.keys_of(type(module))}
    members = [(name, _member(module, name)) for name in sorted(names - _UNWATCHED) if name not in live]
    return tuple((name, _noted(value)) for name, value in members if not isinstance(value, (Tensor, nn.Module)))


def changed_setting(module: nn.Module, settings: Settings, unread: str = "") -> str | None:
    for name, noted in settings:
        if name != unread and _differs(_member(module, name), noted):
            return f"`{name}` has changed since the model was patched"
    return None


def _options_of(module: nn.Module, code: Code) -> Settings:
    """The entries of its config that the code may read."""
    config = vars(module).get("config")
    if config is None or "config" not in code.names:
        return ()
    present = {name for name in code.names - _UNWATCHED if not callable(getattr(config, name, callable))}
    return tuple((name, _noted(getattr(config, name, None))) for name in sorted(present | (code.strings - _UNWATCHED)))


def roots_of(module: nn.Module) -> tuple[Any, ...]:
    """Its class, and the functions that it has been given and may call."""
    names = code_of(type(module)).names - _UNWATCHED
    given = [value for name, value in vars(module).items() if name in names]
    functions = [value.func if isinstance(value, functools.partial) else value for value in given]
    functions = [value.__func__ if isinstance(value, MethodType) else value for value in functions]
    return type(module), *(value for value in functions if isinstance(value, FunctionType))


def require_probeable(subject: Any) -> None:
    """Refuses a module or a function of which a few calls cannot show what it computes."""
    is_module = isinstance(subject, nn.Module)
    code = code_of(*roots_of(subject)) if is_module else code_of(subject)
    require(not code.replaced, f"other code has replaced {code.replaced}")
    require(not code.stateful, f"`{code.stateful}` keeps or reads state of its own, or draws random numbers")
    require(not code.uneven, f"{code.uneven}, whose effect a few inputs may not show")
    for name, value in settings_of(subject, code) if is_module and code.foreign else ():
        require(is_stateless(value), f"its forward may change `{name}`")


def why_unmatched(module: nn.Module, otherwise: str) -> str:
    """For the report: why no probe could be run, or else `otherwise`."""
    try:
        require_probeable(module)
    except Unsupported as refusal:
        return refusal.args[0]
    return otherwise


class _Witnessed(NamedTuple):
    path: Path
    kind: type[nn.Module] | None  # None if its class and its own settings are not checked here
    settings: Settings
    options: Settings  # of its config


class Evidence:
    """That the module has the same forward, that all its code is the same, and that these parts of it are."""

    def __init__(self, module: nn.Module, code: Code, parts: Iterable[_Witnessed] = ()) -> None:
        self.kind, self.code = type(module), code
        self.parts = tuple(part for part in parts if part.kind or part.options)
        self.outline = hash((id(code), repr(self.parts)))  # the same for modules that are judged alike
        self._configs: dict[Path, dict[str, Any]] = {}  # the entries of each when its options last matched

    @classmethod
    def of_code(cls, module: nn.Module) -> Evidence:
        """For a fusion that runs a copy of the module's own forward, which reads the settings itself."""
        return cls(module, code_of((type(module), "forward")))

    @classmethod
    def of_formula(cls, module: nn.Module, children: Iterable[str] = (), live: Collection[object] = ()) -> Evidence:
        """For a fusion that calls neither the forward nor these children."""
        return cls._without(module, ((type(module), "forward"), *roots_of(module)[1:]), children, live)

    @classmethod
    def of_method(cls, module: nn.Module, name: str, children: Iterable[str]) -> Evidence:
        """For a fusion that calls neither this method nor these children."""
        return cls._without(module, ((type(module), name),), children, ())

    @classmethod
    def _without(
        cls, module: nn.Module, roots: tuple[Any, ...], children: Iterable[str], live: Collection[object]
    ) -> Evidence:
        skipped: dict[Path, nn.Module] = {(name,): module.get_submodule(name) for name in children}
        code = code_of(*roots, *(root for child in skipped.values() for root in roots_of(child)))
        parts = [
            _Witnessed(path, type(part), settings_of(part, code, live), _options_of(part, code))
            for path, part in {(): module, **skipped}.items()
        ]
        return cls(module, code, parts)

    @classmethod
    def of_functions(cls, module: nn.Module, functions: Collection[Any]) -> Evidence:
        """For a fusion that runs a copy of the forward, but not these functions, which are given the module."""
        skipped = code_of(*functions)
        own = _Witnessed((), type(module), settings_of(module, skipped), _options_of(module, skipped))
        return cls(module, code_of((type(module), "forward"), *functions), [own])

    @classmethod
    def of_tree(cls, modules: dict[Path, nn.Module], roots: Iterable[Any]) -> Evidence:
        """For a fusion that calls none of these modules, and itself checks their classes and own settings."""
        found = [root for module in modules.values() for root in roots_of(module)]
        parts = [
            _Witnessed(path, None, (), _options_of(m, code_of(*roots_of(m), *roots))) for path, m in modules.items()
        ]
        return cls(modules[()], code_of(*dict.fromkeys((*found, *roots))), parts)

    def change(self, module: nn.Module) -> str | None:
        """What is no longer as it was, if anything."""
        if not self.code.holds():
            return CODE_CHANGED
        if type(module) is not self.kind and not inherits(type(module), self.kind, *self.code.keys_of(self.kind)):
            return CODE_CHANGED
        for path, kind, settings, options in self.parts:
            part: Any = module
            for name in path:
                part = part._modules.get(name)
                if part is None:
                    return "a module in it has been replaced"
            if path and kind is not None and type(part) is not kind:
                return "a module in it has been replaced"
            if settings and (reason := changed_setting(part, settings)):
                return reason
            if options and (reason := self._changed_option(path, part.__dict__.get("config"), options)):
                return reason
        return None

    def _changed_option(self, path: Path, config: Any, options: Settings) -> str | None:
        """Reading one attribute of a config takes longer than comparing all of its entries."""
        entries = None if torch.compiler.is_compiling() or config is None else _attributes(config, "__dict__")
        try:
            if entries is not None and entries == self._configs.get(path):
                return None
        except (RuntimeError, ValueError):  # an array among them has been replaced
            pass
        for name, noted in options:
            if _differs(getattr(config, name, None), noted):
                return f"the config's `{name}` has changed since the model was patched"
        if entries is not None:
            self._configs[path] = {name: _noted(value) for name, value in entries.copy().items()}
        return None


@run_while_tracing
def inherits(kind: type, base: type, *names: str) -> bool:
    """FSDP and parametrisations give a module a subclass. transformers may wrap its forward in a checkpoint again."""
    for name in names:
        member: Any = getattr(kind, name, None)
        original = getattr(base, name, None)
        while member is not original and is_stock(member) and hasattr(member, "__wrapped__"):
            member = member.__wrapped__
        if member is not original:
            return False
    return True


def mode_obstacle() -> str | None:
    """A function mode or a dispatch mode may change what any of torch's operations computes. Torch's own do not."""
    if torch.compiler.is_compiling() or not (_len_torch_function_stack() or _len_torch_dispatch_stack()):
        return None
    kinds = map(type, (*torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()))
    foreign = next((kind for kind in kinds if not kind.__module__.startswith(("torch.", "fusedlm."))), None)
    return f"a {foreign.__name__} is active" if foreign else None
