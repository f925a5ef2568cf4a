"""The code that a forward reaches, as it is now, and a quick test of whether it still is.

Bytecode names the globals, attributes and closure cells that a function reads. Each becomes a binding: an owner, a name
and the value there. Functions among the values are followed in turn.
"""

import builtins
import dis
import functools
import hashlib
import logging
import math
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlm import _C
from fusedlm._compat.torch import TensorBase
from fusedlm._fallback import run_while_tracing

SCALARS = (bool, int, float, str, type(None))

_HOMES = ("torch", "transformers", "peft", "bitsandbytes", "kernels")
_PURE = ("math", "functools", "itertools", "operator", "_operator", "typing", "builtins", "warnings", "einops")
# Libraries' own machinery. Only the names that lead into it are watched, and the functions that it wraps.
_MACHINERY = (
    *("torch.", "transformers.utils.", "fusedlm.", "logging."),
    *("transformers.integrations.hub_kernels.", "transformers.integrations.finegrained_fp8."),  # these load kernels
)
_HUB = "kernels."  # which wraps functions in modules, and forwards in closures
_MODULES_OF_TORCH = "torch.nn.modules."
# DeepSpeed replaces torch's constructors while it builds a model. Attention looks for the last at each call.
_UNWATCHED = {"empty", "zeros", "ones", "full", "arange", "eye", "tensor", "scaled_dot_product_attention"}
_IMPURE = {"print", "open", "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "bernoulli"}
_IMPURE |= {"bernoulli_", "uniform_", "normal_", "register_hook", "retain_grad"}
# What a probe's few inputs do show the whole effect of. A clamp, say, may act only on others.
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "mean", "sum", "var", "std"),
    *("add_", "sub_", "mul_", "div_", "norm", "normalize", "rms_norm", "layer_norm", "var_mean", "addcmul", "pi"),
    *("exp", "erf", "tanh", "sigmoid", "silu", "gelu", "softmax", "cos", "sin", "matmul", "bmm", "einsum", "linear"),
}
_MOVES = {
    *("to", "type", "type_as", "float", "double", "dtype", "device", "clone", "detach", "contiguous", "dropout"),
    *("view", "view_as", "reshape", "flatten", "unflatten", "transpose", "permute", "expand", "squeeze", "unsqueeze"),
    *("chunk", "split", "unbind", "cat", "stack", "repeat", "repeat_interleave", "flip", "roll"),
    *("Tensor", "scaled_dot_product_attention"),
}
_SIZES = {"shape", "size", "numel", "dim", "ndim", "len"}
_OF_EVERY_MODULE = frozenset(dir(nn.Module)) - {"forward", "__call__"}


class _Reading(NamedTuple):
    """What a function's bytecode mentions, with that of the functions defined in it."""

    chains: frozenset[tuple[str, ...]]  # a global or a closure's variable, and the attributes read from it in turn
    names: frozenset[str]
    strings: frozenset[str]  # those that it may give to getattr or hasattr
    writes: frozenset[str]  # the instructions with which it assigns outside its own frame
    comparisons: frozenset[str]


@functools.cache
def read(code: CodeType) -> _Reading:
    chains: list[list[str]] = []
    writes, comparisons, is_open = set(), set(), False
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name == "LOAD_GLOBAL" or (name == "LOAD_DEREF" and value in code.co_freevars):
            chains.append([value])
            is_open = True
        elif is_open and name in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(value)
        elif name != "EXTENDED_ARG":
            is_open = False
        if name in ("STORE_ATTR", "STORE_GLOBAL") or (name == "STORE_DEREF" and value in code.co_freevars):
            writes.add(name)
        if name == "COMPARE_OP":
            comparisons.add(value)
    looks_up = not {"getattr", "hasattr"}.isdisjoint(code.co_names)
    strings = [text for text in code.co_consts if looks_up and type(text) is str and text.isidentifier()]
    own = map(frozenset, (map(tuple, chains), code.co_names, strings, writes, comparisons))
    inner = [read(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    whole = _Reading(*(first.union(*others) for first, *others in zip(own, *inner, strict=True)))
    return whole._replace(chains=frozenset(chain for chain in whole.chains if chain[0] not in code.co_cellvars))


def _module_of(value: Any) -> str:
    """Where it was written. `functools.wraps` would give a replacement its victim's `__module__`."""
    if isinstance(value, FunctionType):
        scope = value.__globals__
        files = scope.get("__file__"), f"<frozen {scope.get('__name__')}>"  # as os.path is, from Python 3.11
        return scope["__name__"] if value.__code__.co_filename in files else ""
    if isinstance(value, ModuleType):
        return value.__name__
    return (value if isinstance(value, (type, BuiltinFunctionType)) else type(value)).__module__ or "builtins"


def is_stock(value: Any) -> bool:
    """Whether torch, transformers or one of their companions defines this function, class or module."""
    return _module_of(value).partition(".")[0] in _HOMES


def _wraps_function(value: Any) -> bool:
    return isinstance(value, nn.Module) and _module_of(type(value).forward).startswith(_HUB)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, (tuple, frozenset)) else isinstance(value, SCALARS)


def is_stateless(value: Any) -> bool:
    """Whether reading or calling it can neither change anything nor depend on what may change unseen."""
    if isinstance(value, (Tensor, nn.Module, list, dict, set)):
        return _wraps_function(value)
    if _is_constant(value) or is_stock(value) or isinstance(value, logging.Logger):
        return True
    package = _module_of(value).partition(".")[0]
    if isinstance(value, (FunctionType, type, functools.partial)) and package not in sys.stdlib_module_names:
        return True  # these are followed
    return package in _PURE and callable(value) and isinstance(getattr(value, "__self__", builtins), ModuleType)


class _Globals:
    """A function's globals that are no module's, as after `exec`."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


class Code:
    """What the roots reach. A root is a function, a pair of a class and a method's name, or a class for its forward."""

    def __init__(self, *roots: Any) -> None:
        self.roots, self.names, self.strings = roots, set[str](), set[str]()
        self.stateful: str | None = None  # a function from elsewhere whose results no probe can foretell
        self.uneven: str | None = None  # how a function from elsewhere may treat some inputs unlike a probe's
        self.replaced: str | None = None  # a name in torch, or in transformers' shared code, that other code has taken
        self.foreign = False  # some of it is from elsewhere
        self._found: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._followed: set[tuple[FunctionType, type | None]] = set()
        for root in roots:
            if isinstance(root, type):
                self._follow_method(root, "forward")
                self._follow_method(root, "__call__")
            elif isinstance(root, tuple):
                self._follow_method(*root)
            else:
                self._follow(root)
        self.bindings = bindings = tuple(self._found.values())
        # torch.compile guards on those that it reads. Stock code would have it read these.
        self._guarded = [
            (owner, name, value)
            for owner, name, value in bindings
            if isinstance(owner, (type, ModuleType)) and not _module_of(owner).startswith("torch")
            if isinstance(value, FunctionType) and not name.startswith("__")
            if not _is_from_python(value) and not _module_of(value).startswith("torch.")
        ]
        # The attributes of each class that are reached.
        classes = {owner for owner, _, _ in bindings if isinstance(owner, type)}
        self.members = {kind: [name for owner, name, _ in bindings if owner is kind] for kind in classes}
        self._compare = run_while_tracing(lambda: _C.unchanged(bindings))

    def holds(self) -> bool:
        for owner, name, value in self._guarded if torch.compiler.is_compiling() else ():
            if getattr(owner, name, None) is not value:
                return False
        return self._compare()

    def _bind(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, None)
        if getattr(owner, name, None) is value:  # a bound method is made anew each time
            self._found[id(owner), name] = owner, name, value
        is_shared = isinstance(owner, (type, ModuleType)) and is_stock(owner) and ".models." not in _module_of(owner)
        is_code = callable(value) and not isinstance(value, (type, BuiltinFunctionType))
        is_ours = _module_of(value).startswith("fusedlm._compat.")  # which pass on all but packed weights
        if is_shared and is_code and not (is_stock(value) or is_ours or _is_from_python(value)):
            self.replaced = self.replaced or f"{owner.__name__}.{name}"
        return value

    def _follow(self, value: Any, kind: type | None = None) -> None:
        """`kind` is the class whose method it is."""
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            value = value.__func__
        elif isinstance(value, (property, functools.partial)):
            value = value.fget if isinstance(value, property) else value.func
        elif _wraps_function(value):
            value = type(value).forward
        if isinstance(value, FunctionType) and (value, kind) not in self._followed:
            self._followed.add((value, kind))
            self._follow_function(value, kind)
        elif isinstance(value, type) and issubclass(value, torch.autograd.Function) and not is_stock(value):
            for name in ("forward", "backward"):
                self._follow(self._bind(value, name))

    def _follow_method(self, kind: type, name: str) -> None:
        """In each base that defines it, since `super()` may lead there."""
        self._bind(kind, name)
        for base in kind.__mro__:
            if name in vars(base) and base not in nn.Module.__mro__:
                self._bind(base, name)
                self._follow(vars(base)[name], kind)

    def _follow_function(self, function: FunctionType, kind: type | None) -> None:
        where = _module_of(function) + "."
        if where.startswith(_HUB):
            for cell in function.__closure__ or ():
                self._follow(cell.cell_contents, kind)
            return
        is_library = where.partition(".")[0] in (*_PURE, *sys.stdlib_module_names)
        if is_library or (where.startswith(_MACHINERY) and not where.startswith(_MODULES_OF_TORCH)):
            self._follow(getattr(function, "__wrapped__", None), kind)
            return
        reading, is_foreign = read(self._bind(function, "__code__")), not is_stock(function)
        self.names |= reading.names
        self.strings |= reading.strings
        self.foreign |= is_foreign
        is_stateful = bool(reading.writes or reading.names & _IMPURE)
        for value in self._reached(function, reading):
            is_stateful |= not is_stateless(value)
            self._follow(value, kind)
        for name in sorted((reading.names | reading.strings) - _OF_EVERY_MODULE) if kind else ():
            if kind and any(name in vars(base) for base in kind.__mro__):
                self._follow_method(kind, name)
                is_stateful |= not isinstance(value := getattr(kind, name), property) and not is_stateless(value)
        if is_foreign and is_stateful:
            self.stateful = self.stateful or function.__qualname__
        if is_foreign and (reason := _unevenness(reading)):
            self.uneven = self.uneven or f"`{function.__qualname__}` {reason}"
        for name in sorted(reading.names & _ARITHMETIC):
            if hasattr(Tensor, name):
                self._bind(Tensor, name)

    def _reached(self, function: FunctionType, reading: _Reading) -> Iterator[Any]:
        """The value at the end of each chain."""
        scope = function.__globals__
        home: Any = sys.modules.get(scope.get("__name__", ""))
        home = home if getattr(home, "__dict__", None) is scope else _Globals(scope)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for root, *attributes in sorted(reading.chains):
            if root in cells:
                value = self._bind(cells[root], "cell_contents")
            elif root in scope or not hasattr(builtins, root):
                value = self._bind(home, root)
            else:
                continue
            for name in attributes:
                is_namespace = isinstance(value, (type, ModuleType)) or name in getattr(value, "__dict__", ())
                if name in _UNWATCHED or not is_namespace or isinstance(value, (Tensor, nn.Module)):
                    break
                value = self._bind(value, name)
            yield value
        yield from function.__defaults__ or ()

    def _digest(self) -> str:
        described = [(name, _identity(value)) for _, name, value in self.bindings]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def __deepcopy__(self, memo: Any) -> "Code":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _found_again, (self.roots, self._digest())


def _unevenness(reading: _Reading) -> str | None:
    if reading.comparisons and reading.names & _SIZES:
        return "compares sizes"
    others = sorted(reading.names - _ARITHMETIC - _MOVES - _SIZES - _OF_EVERY_MODULE)
    homes = vars(torch), vars(nn.functional), vars(TensorBase), vars(math) if "math" in reading.names else {}
    is_operation = (name for name in others if any(callable(home.get(name)) for home in homes))
    return next((f"uses `{name}`" for name in is_operation), None)


def _is_from_python(value: Any) -> bool:
    """Such as a function of the standard library that a file has imported, or one under `functools.cache`."""
    package = _module_of(value).partition(".")[0]
    return package != "unittest" and not isinstance(value, functools.partial) and package in sys.stdlib_module_names


def _identity(value: Any) -> Any:
    """What stays the same of a value in another process."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_identity(constant) for constant in value.co_consts]
    return value if isinstance(value, SCALARS) else getattr(value, "__qualname__", type(value).__name__)


def _found_again(roots: tuple[Any, ...], digest: str) -> Code:
    """A pickle's code may have changed since it was probed."""
    code = Code(*roots)
    return code if code._digest() == digest else LOST


LOST = Code()  # code that can no longer be shown to be what it was
LOST.bindings, LOST._compare = ((None, "lost", True),), run_while_tracing(lambda: False)
