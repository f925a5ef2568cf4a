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

from fusedlm import _C
from fusedlm._compat.torch import dispatch_mode_count, dispatch_modes, function_mode_count, function_modes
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
    *("config", "gradient_checkpointing", "_gradient_checkpointing_func", "__call__"),
    *("_attn_implementation", "_experts_implementation"),
    *("dtype", "torch_dtype", "use_cache", "return_dict", "output_attentions", "output_hidden_states"),
}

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
def is_plain(root: Any, *methods: str) -> bool:
    """Whether this function, or this class's forward or methods, are as their library wrote, with all they call."""
    code = code_of(*[(root, method) for method in methods] or [root])
    return not (code.foreign or code.replaced)


@run_while_tracing
def is_untouched(function: Any) -> bool:
    """Whether it is its library's, with all that it calls there. It may load other packages' kernels."""
    return is_stock(function) and not code_of(function).replaced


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
    if type(value) is functools.partial and type(noted) is functools.partial:  # whose identity torch.compile loses
        return (value.func, value.args, value.keywords) != (noted.func, noted.args, noted.keywords)
    if type(noted) in (dict, list, set):  # a copy, whose identity torch 2.11 could not trace
        return type(value) is not type(noted) or value != noted
    return value is not noted and (type(value) is not type(noted) or value != noted)


def settings_of(module: nn.Module, code: Code, live: Collection[object] = ()) -> Settings:
    """The plain attributes that the code may read, with None for what it may look for and the module lacks.

    Those in `live` are read at each call.
    """
    slots = {*vars(module), *module._parameters, *module._buffers, *module._modules}
    names = code.strings | {name for name in code.names if name in slots or name in code.members.get(type(module), ())}
    members = [(name, _member(module, name)) for name in sorted(names - _UNWATCHED) if name not in live]
    return tuple((name, _noted(value)) for name, value in members if not isinstance(value, (Tensor, nn.Module)))


def changed_setting(module: nn.Module, settings: Settings, unread: str = "") -> str | None:
    for name, noted in settings:
        if name != unread and _differs(_member(module, name), noted):
            return f"`{name}` has changed since the model was patched"
    return None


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


def _per_layer_settings(config: Any) -> set[str]:
    """Those that differ among the layers, as Gemma 4's head size does. The config raises if it is asked for one."""
    is_strict = not getattr(config, "allow_global_per_layer_attribute_access", False)
    return set(getattr(config, "per_layer_attributes", None) or ()) if is_strict else set()


class _Part(NamedTuple):
    """A module whose forward a fusion does not run, or not all of. csrc/python/unchanged.c reads these by position."""

    path: Path
    kind: type[nn.Module] | None  # None if its class is not checked here
    settings: Settings
    options: Settings  # the entries of its config that its code may read
    entries: dict[str, Any]  # all of the config's when the options last matched, which are quicker to compare

    @classmethod
    def of(cls, path: Path, module: nn.Module, code: Code, live: Collection[object] = ()) -> _Part:
        config, options = vars(module).get("config"), []
        if config is not None and "config" in code.names:
            unread = _UNWATCHED | _per_layer_settings(config)
            present = {name for name in code.names - unread if not callable(getattr(config, name, callable))}
            names = sorted(present | (code.strings - unread))
            options = [(name, _noted(getattr(config, name, None))) for name in names]
        return cls(path, type(module) if path else None, settings_of(module, code, live), tuple(options), {})


class Evidence:
    """That the module has the same forward, that all its code is the same, and that these parts of it are."""

    def __init__(self, module: nn.Module, code: Code, parts: Iterable[_Part] = ()) -> None:
        self.kind, self.code = type(module), code
        self.parts = tuple(part for part in parts if part.kind or part.settings or part.options)

    @classmethod
    def of_code(cls, module: nn.Module, functions: Collection[Any] = ()) -> Evidence:
        """For a fusion that runs a copy of the forward, but not these functions, which are given the module."""
        parts = [_Part.of((), module, code_of(*functions))] if functions else []
        return cls(module, code_of((type(module), "forward"), *functions), parts)

    @classmethod
    def of_formula(
        cls,
        module: nn.Module,
        children: Iterable[str] = (),
        live: Collection[object] = (),
        methods: Iterable[str] = ("forward",),
    ) -> Evidence:
        """For a fusion that calls neither these methods nor these children, and reads the `live` settings itself."""
        skipped: dict[Path, nn.Module] = {(name,): module.get_submodule(name) for name in children}
        roots = [root for child in skipped.values() for root in roots_of(child)]
        code = code_of(*((type(module), method) for method in methods), *roots_of(module)[1:], *roots)
        return cls(module, code, (_Part.of(path, part, code, live) for path, part in {(): module, **skipped}.items()))

    @classmethod
    def of_tree(cls, modules: dict[Path, nn.Module], roots: Collection[Any]) -> Evidence:
        """For a fusion that calls none of these modules, and itself checks their classes and own settings."""
        found = [root for module in modules.values() for root in roots_of(module)]
        parts = [_Part.of(path, m, code_of(*roots_of(m), *roots)) for path, m in modules.items() if "config" in vars(m)]
        code = code_of(*dict.fromkeys((*found, *roots)))
        return cls(modules[()], code, (part._replace(kind=None, settings=()) for part in parts))

    def change(self, module: nn.Module) -> str | None:
        """What is no longer as it was, if anything. The Python below finds what, and makes torch.compile's guards."""
        kind, code = self.kind, self.code
        if type(module) is not kind and not inherits(type(module), kind, *code.members.get(kind, ())):
            return CODE_CHANGED
        if not torch.compiler.is_compiling() and _C.unchanged(code.bindings, module, self.parts):
            return None
        if not code.holds():
            return CODE_CHANGED
        for path, its_kind, settings, options, entries in self.parts:
            part: Any = module
            for name in path:
                part = None if part is None else part._modules.get(name)
            if part is None or (its_kind is not None and type(part) is not its_kind):
                return "a module in it has been replaced"
            if reason := changed_setting(part, settings):
                return reason
            config = part.__dict__.get("config")
            for name, noted in options:
                if _differs(getattr(config, name, None), noted):
                    return f"the config's `{name}` has changed since the model was patched"
            if options and not torch.compiler.is_compiling():
                present = {name: _noted(value) for name, value in getattr(config, "__dict__", {}).copy().items()}
                entries.clear()
                entries.update(present)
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
    if torch.compiler.is_compiling() or not (function_mode_count() or dispatch_mode_count()):
        return None
    kinds = map(type, (*function_modes(), *dispatch_modes()))
    foreign = next((kind for kind in kinds if not kind.__module__.startswith(("torch.", "fusedlm."))), None)
    return f"a {foreign.__name__} is active" if foreign else None
