"""Patched models, copied from one that is patched once. Probing takes twenty times as long as a copy."""

import copy

import torch
from parity import eager_twin
from zoo import build

import fusedlm

_templates = {}


def patched(model_type, **settings):
    key = repr((model_type, settings))
    if key not in _templates:
        with torch.random.fork_rng(devices=[]):  # so that no test depends on which ran first
            torch.default_generator.manual_seed(0)
            _templates[key] = fusedlm.patch_model(build(model_type, **settings))
    return copy.deepcopy(_templates[key])


def stock_and_patched(model_type, device="cpu", **settings):
    model = patched(model_type, **settings).to(device)
    return eager_twin(model), model
