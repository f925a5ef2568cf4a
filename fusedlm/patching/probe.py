"""Learns what a module computes by running a stand-in for it on a few rows of random numbers.

The real weights may be on the meta device, sharded or quantised, and their usual initial values (ones and zeros) hide
terms. So a stand-in has the module's class and settings, but weights and children that the probe chooses.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.pytorch_utils import Conv1D

from fusedlm.patching.patch import RECORD

Verdict = TypeVar("Verdict")

_verdicts: ContextVar[dict[Hashable, Any]] = ContextVar("fusedlm_verdicts")
_WITHHELD = object()
SCALARS = (bool, int, float, str, type(None))
# Attributes that say how a module is called or where it sits, not what it computes.
_PLUMBING = {
    *vars(nn.Module()),
    *(RECORD, "forward", "_old_forward", "_hf_hook", "_replicate_for_data_parallel", "_is_hf_initialized"),
    *("_kernel_repo", "_kernel_funcs"),
}


def settings(module: nn.Module) -> dict[str, Any]:
    """The module's plain attributes."""
    return {
        name: value for name, value in vars(module).items() if name not in _PLUMBING and not isinstance(value, Tensor)
    }


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def linear_features(module: Any) -> tuple[int, int] | None:
    """(out, in) if it is any kind of Linear: torch's, GPT-2's, an adapter's or a quantised one."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    is_linear = hasattr(module, "in_features") and not type(module).forward.__module__.startswith("transformers.models")
    return (module.out_features, module.in_features) if is_linear else None


def _members(module: nn.Module) -> dict[str, object]:
    """The names of the module's own tensors and children: None for an empty slot, else a value that nothing accepts."""
    tensors = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
    slots = {**module._parameters, **module._buffers, **module._modules, **tensors}
    return {name: None if value is None else _WITHHELD for name, value in slots.items()}


def stand_in(module: nn.Module, **members: Any) -> nn.Module:
    """A module of the same class and settings with no hooks, whose only weights and children are `members`.

    Using any other raises, even behind a `hasattr`. It is in training mode, so that dropout shows.
    """
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    vars(twin).update(settings(module) | _members(module) | members)
    return twin


def fingerprint(value: Any) -> Hashable:
    """A key that two modules share if they have the same class, settings and shapes."""
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, PretrainedConfig):
        return tuple(item for item in vars(value).items() if isinstance(item[1], SCALARS))
    if isinstance(value, nn.Module):
        weights = [(name, weight.shape) for name, weight in value.named_parameters(recurse=False)]
        members = [*settings(value).items(), *_members(value).items(), *value.named_children()]
        return type(value).forward, type(value), *weights, *((name, fingerprint(member)) for name, member in members)
    return repr(value)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Shields a probe from the caller's default device and autocast, and the caller's random state from the probe."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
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


def probe(identify: Callable[..., Verdict | None]) -> Callable[..., Verdict | None]:
    """Runs `identify` in isolation, once for each class and settings. If the stand-in raises, nothing matched."""

    @functools.wraps(identify)
    def cached(*subjects: Any) -> Verdict | None:
        verdicts = _verdicts.get()
        key = identify, *(fingerprint(subject) if isinstance(subject, nn.Module) else subject for subject in subjects)
        if key not in verdicts:
            with isolated():
                try:
                    verdicts[key] = identify(*subjects)
                except Exception:
                    verdicts[key] = None
        return verdicts[key]

    return cached


def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def rows(width: int, smallest: float = 1e-4, dtype: torch.dtype = torch.float32) -> Tensor:
    """[2, 12, width], off centre, in magnitudes from `smallest` to 1000: an epsilon or a clamp shows in some row."""
    scales = smallest * (1000 / smallest) ** torch.linspace(0, 1, 24, dtype=dtype)
    return (random(2, 12, width, dtype=dtype) + 0.5) * scales.view(2, 12, 1)


def agree(actual: object, expected: Tensor, tolerance: float = 2e-5) -> bool:
    """Whether `actual` is this tensor, each row being judged against its own magnitude."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    return bool(((actual - expected).abs() <= tolerance * expected.abs().amax(-1, keepdim=True)).all())
