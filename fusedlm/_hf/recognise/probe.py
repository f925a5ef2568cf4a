"""Learns what a module computes by running a stand-in for it on a few rows of random numbers.

The real weights may be on the meta device, sharded or quantised, and their usual initial values (ones and zeros) hide
terms. So a stand-in has the module's class and settings, but weights and children that the probe chooses.

A verdict must hold in training, in evaluation and without gradients. Where there are gradients, they are compared too.
"""

import contextlib
import functools
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.pytorch_utils import Conv1D

from fusedlm._fallback import Unsupported
from fusedlm._hf.patch import unpatched_state
from fusedlm._hf.recognise.code import SCALARS
from fusedlm._hf.recognise.evidence import PLUMBING, require_probeable

Verdict = TypeVar("Verdict")

_verdicts: ContextVar[dict[Hashable, Any]] = ContextVar("fusedlm_verdicts")
_WITHHELD = object()
_MODES = (True, True), (False, True), (False, False)  # training, and gradients
_NO_GRADIENT = torch.zeros((), device="cpu")
_GRADIENT_TOLERANCE = 20  # times that of the values


class _Run(NamedTuple):
    """One run of a probe."""

    training: bool
    inputs: list[Tensor]  # all that `random` has drawn


_run: ContextVar[_Run | None] = ContextVar("fusedlm_run", default=None)


def settings(module: nn.Module) -> dict[str, Any]:
    """The module's plain attributes."""
    own = unpatched_state(module)
    return {name: value for name, value in own.items() if name not in PLUMBING and not isinstance(value, Tensor)}


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def linear_features(module: Any) -> tuple[int, int] | None:
    """(out, in) if it is any kind of Linear: torch's, GPT-2's, an adapter's or a quantised one."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    is_linear = hasattr(module, "in_features") and not type(module).forward.__module__.startswith("transformers.models")
    return (module.out_features, module.in_features) if is_linear else None


def _slots(module: nn.Module) -> dict[str, Any]:
    """The module's own tensors and children. None is an empty slot."""
    tensors = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
    return {**module._parameters, **module._buffers, **module._modules, **tensors}


def stand_in(module: nn.Module, **members: Any) -> nn.Module:
    """A module of the same class and settings with no hooks, whose only weights and children are `members`.

    Using any other raises, even behind a `hasattr`. Outside a probe it is in training mode, so that dropout shows.
    """
    twin, run = object.__new__(type(module)), _run.get()
    nn.Module.__init__(twin)
    withheld = {name: None if value is None else _WITHHELD for name, value in _slots(module).items()}
    vars(twin).update(settings(module) | withheld | {"training": run is None or run.training} | members)
    return twin


def stand_in_tree(
    module: nn.Module,
    replace: Callable[[nn.Module], Any],
    tensor: Callable[[Tensor], Tensor] = lambda _: _WITHHELD,  # type: ignore[assignment,return-value]
    equip: Callable[[nn.Module, nn.Module], object] = lambda module, twin: None,
    **members: Any,
) -> Any:
    """`replace(module)`, or if that is None a stand-in with `members`, whose children are made in the same way.

    Each weight and buffer becomes `tensor(it)`. `equip(module, twin)` finishes each stand-in, children first.
    """
    if (replacement := replace(module)) is not None:
        return replacement
    twin = stand_in(module, **members)
    state = vars(twin)
    for name, value in _slots(module).items():
        if value is not None:
            is_tensor = isinstance(value, Tensor)
            state[name] = tensor(value) if is_tensor else stand_in_tree(value, replace, tensor, equip, **members)
    for table in ("_parameters", "_buffers", "_modules"):
        state[table].update({name: state.pop(name) for name in vars(module)[table] if state[name] is not _WITHHELD})
    if "_kernel_funcs" in vars(module):  # new ones, which have no GPU kernel from the hub
        state["_kernel_funcs"] = {name: type(function)() for name, function in vars(module)["_kernel_funcs"].items()}
    equip(module, twin)
    return twin


class WithMethods:
    """A module with some of its methods replaced, in a form that torch.compile can trace."""

    def __init__(self, module: nn.Module, methods: dict[str, Callable[..., Any]]) -> None:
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


def fingerprint(value: Any) -> Hashable:
    """A key that two modules share if they have the same class, settings and shapes."""
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, PretrainedConfig):
        return tuple(item for item in vars(value).items() if isinstance(item[1], SCALARS))
    if isinstance(value, nn.Module):
        weights: list[Any] = [(name, weight.shape) for name, weight in value.named_parameters(recurse=False)]
        members = [*settings(value).items(), *value.named_children()]
        weights += [(name, slot is None) for name, slot in _slots(value).items()]
        return type(value).forward, type(value), *weights, *((name, fingerprint(member)) for name, member in members)
    return repr(value)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Shields a probe from the caller's default device and autocast, and the caller's random state from the probe."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Probes run inside this, and their verdicts last no longer: code that a forward calls may be replaced later."""
    token = _verdicts.set({})
    try:
        yield
    finally:
        _verdicts.reset(token)


def _is_probed_code(scope: dict[str, Any]) -> bool:
    """Whether a frame with these globals runs a model's code, rather than ours or a library that we may be calling."""
    home = scope.get("__name__", "")
    if home.startswith("torch.nn.modules."):
        return home != nn.Module.__module__
    return home.partition(".")[0] not in ("fusedlm", "torch", *sys.stdlib_module_names)


def _is_their_error(error: Exception, subjects: tuple[Any, ...]) -> bool:
    """Whether probed code raised it, or called what did, or is a subject's and takes other arguments than ours."""
    scopes = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, NameError):  # no argument that one of our stubs is given can cause it
        return _is_probed_code(scopes[-1])
    if any(map(_is_probed_code, scopes)):
        return True
    # A call whose arguments do not fit raises in the caller's frame. Only its message names the callee.
    callee = re.match(r"(\S+)\(\) (takes|missing|got) ", str(error)) if isinstance(error, TypeError) else None
    methods = [method for subject in subjects for base in type(subject).__mro__ for method in vars(base).values()]
    functions = (getattr(function, "func", function) for function in (*subjects, *methods))
    return callee is not None and callee[1] in (getattr(function, "__qualname__", None) for function in functions)


@contextlib.contextmanager
def their_errors_refused(reason: str, *subjects: Any) -> Iterator[None]:
    """Turns an exception from code that runs on stand-ins into `Unsupported(reason)`. One of ours is a bug, and stays.

    `subjects` are the modules and functions that are called directly, with arguments that they may not take.
    """
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        if _is_their_error(error, subjects):
            raise Unsupported(reason) from error
        raise


def _verdict(identify: Callable[..., Verdict | None], subjects: tuple[Any, ...], mode: tuple[bool, bool]) -> Any:
    token = _run.set(_Run(mode[0], []))
    try:
        with isolated(), torch.set_grad_enabled(mode[1]), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            for subject in [subject for subject in subjects if callable(subject)][-1:]:  # a function is given the rest
                require_probeable(subject)
            return identify(*subjects)
    except Exception:
        return None
    finally:
        _run.reset(token)


def _same(tensor: Tensor) -> Tensor:
    """In place of the hooks of a checkpoint round the caller."""
    return tensor.detach()


def probe(identify: Callable[..., Verdict | None]) -> Callable[..., Verdict | None]:
    """Runs `identify` in isolation and in each mode, once for each class and settings.

    Nothing matched if the stand-in raises, if the modes disagree, or if a subject's code has a state.
    """

    @functools.wraps(identify)
    def cached(*subjects: Any) -> Verdict | None:
        verdicts = _verdicts.get()
        key = identify, *(fingerprint(subject) if isinstance(subject, nn.Module) else subject for subject in subjects)
        if key not in verdicts:
            first = _verdict(identify, subjects, _MODES[0])
            holds = not first or all(_verdict(identify, subjects, mode) == first for mode in _MODES[1:])
            verdicts[key] = first if holds else None
        return verdicts[key]

    return cached


def as_input(values: Tensor) -> Tensor:
    """The values, with respect to which `agree` compares gradients. The result may be written to."""
    run = _run.get()
    if run is None or not torch.is_grad_enabled():
        return values
    run.inputs.append(values.detach().requires_grad_())
    return run.inputs[-1].clone()


def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return as_input(torch.randn(shape, dtype=dtype))


def rows(width: int, smallest: float = 1e-4, dtype: torch.dtype = torch.float32) -> Tensor:
    """[2, 12, width], off centre, in magnitudes from `smallest` to 1000: an epsilon or a clamp shows in some row."""
    scales = smallest * (1000 / smallest) ** torch.linspace(0, 1, 24, dtype=dtype)
    return as_input((torch.randn(2, 12, width, dtype=dtype) + 0.5) * scales.view(2, 12, 1))


def agree(actual: object, expected: Tensor, tolerance: float = 2e-5) -> bool:
    """Whether `actual` is this tensor, each row being judged against its own magnitude, and has its gradients."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    with torch.no_grad():
        if not ((actual - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all():
            return False
    run = _run.get()
    if run is None or not (actual.requires_grad or expected.requires_grad):
        return True
    upstream = 1000 * torch.randn(expected.shape, dtype=expected.dtype)  # large, so that clipping shows
    pairs = zip(*(_gradients((y * upstream).sum(), run.inputs) for y in (actual, expected)), strict=True)
    bound = min(_GRADIENT_TOLERANCE * tolerance, max(tolerance, 1e-3))
    return all(ours is theirs or (ours - theirs).abs().max() <= bound * theirs.abs().max() for ours, theirs in pairs)


def _gradients(total: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    found = torch.autograd.grad(total, inputs, retain_graph=True, allow_unused=True) if total.requires_grad else ()
    return [_NO_GRADIENT if gradient is None else gradient for gradient in found or [None] * len(inputs)]
