"""The public API, which every later release must keep. public_api.txt lists it; adding to it means adding there."""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import torch

import fusedlm
from fusedlm._hf.report import Entry, Report
from fusedlm._hf.switches import Switches

MODULES = ["fusedlm", *(f"fusedlm.{name}" for name in ("functional", "nn", "quantization", "ulysses"))]
# Users are handed these, and never make one.
NOT_CONSTRUCTED = (Report, Entry, fusedlm.quantization.Quantizer)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def describe(name, value):
    if not inspect.isclass(value):
        yield f"{name}{signature(value)}" if callable(value) else name
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("fusedlm")]
    members = {member for base in ours for member in vars(base)}
    yield f"{name}{signature(value.__init__)}" if "__init__" in members and value not in NOT_CONSTRUCTED else name
    if dataclasses.is_dataclass(value):
        members |= {field.name for field in dataclasses.fields(value)}
    inherited = set(dir(torch.nn.Module)) - {"forward"} | {"backward"}
    for member in sorted(members - inherited):
        if not member.startswith("_"):
            yield from describe(f"{name}.{member}", getattr(value, member, None))


def public_api():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield f"switches{signature(Switches.__init__)}"
    yield from describe("report()", Report)
    yield from describe("report().entries[0]", Entry)


def test_names_and_signatures_are_the_listed_ones():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_public_packages_show_nothing_else():
    for module in map(importlib.import_module, MODULES):
        assert {name for name in dir(module) if not name.startswith("_")} == set(module.__all__)


def test_no_other_module_exports_names():
    for found in pkgutil.walk_packages(fusedlm.__path__, "fusedlm."):
        if found.name not in MODULES:
            assert not getattr(importlib.import_module(found.name), "__all__", None), found.name
