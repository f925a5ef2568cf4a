"""Spares tests the probes that an earlier test ran on the same kind of model. They are most of a small test's time.

`patch_model` forgets its verdicts, because code may be replaced before its next call. So this is only for tests that
are not about recognition, and replace no model's code before they patch.
"""

import collections
import dataclasses
from unittest import mock

import torch
from transformers import PretrainedConfig

from fusedlm._hf import model as planning
from fusedlm._hf.recognise import probe


class _Verdicts(collections.UserDict):
    """Keeps no model alive: of a subject that has both a module and a key, it takes the key."""

    def __contains__(self, key):
        return _bare(key) in self.data

    def __getitem__(self, key):
        return self.data[_bare(key)]

    def __setitem__(self, key, verdict):
        self.data[_bare(key)] = verdict


def _bare(key):
    return tuple(part.key if dataclasses.is_dataclass(part) and hasattr(part, "key") else part for part in key)


_verdicts = collections.defaultdict(_Verdicts)
_plan_model = planning.plan_model.__wrapped__  # less `probing`


def _circumstances(model):
    """A probe's own key tells apart only the modules of one model, in one call."""
    configs = [vars(module).get("config") for module in model.modules()]
    configs = {id(config): config for config in configs if isinstance(config, PretrainedConfig)}
    settings = [repr(config.to_dict() | {"_name_or_path": ""}) for config in configs.values()]
    weights = frozenset((weight.dtype, weight.device) for weight in model.parameters())
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return *settings, weights, *modes, torch.get_default_dtype(), torch.get_default_device()


def _plan_from_memory(model, switches):
    with probe.probing():
        probe._verdicts.set(_verdicts[_circumstances(model)])
        return _plan_model(model, switches)


def remembered():
    return mock.patch.object(planning, "plan_model", _plan_from_memory)
