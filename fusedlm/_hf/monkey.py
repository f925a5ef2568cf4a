"""Patching every model of a type, or of every type: those alive now, and those built later."""

import copy
import gc
from collections.abc import Collection
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from fusedlm._hf.building import EVERY_TYPE, type_of, update_wrappers, watched
from fusedlm._hf.model import Plans, apply_plans, plan_checked, plan_unnamed
from fusedlm._hf.patch import Plan, patch_of
from fusedlm._hf.switches import Switches, without_verl_keywords
from fusedlm._hf.versions import check_transformers_version
from fusedlm._ops.group import request_size

Kind = TypeVar("Kind")


def alive(kind: type[Kind]) -> list[Kind]:
    """Every instance in the process."""
    # isinstance would ask each object for its __class__, which wakes lazy proxies.
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kind)]


def _model_type(subject: object) -> str:
    config = getattr(subject, "config", None) if isinstance(subject, nn.Module) else subject
    model_type = getattr(config, "model_type", None)
    if not model_type or not isinstance(model_type, str):
        raise TypeError(f"expected a config with a model_type, or a model that has one, not {type(subject).__name__}")
    return model_type


def _types_of(subject: Any) -> set[str]:
    """Its own, and that of the text model which a causal Auto class loads from a checkpoint that also has vision."""
    own, config = _model_type(subject), subject.config if isinstance(subject, nn.Module) else subject
    text = config.get_text_config(decoder=True) if isinstance(config, PretrainedConfig) else config
    return {own, getattr(text, "model_type", None) or own}


def _skeleton(config: Any) -> nn.Module:
    """A model of this type without weights, to see what there is to fuse."""
    factories = [
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
        (transformers.MODEL_MAPPING, transformers.AutoModel),
    ]
    if isinstance(config, PretrainedConfig) and any(type(config) in mapping for mapping, _ in factories):
        config = copy.deepcopy(config)  # building a model writes to its config
    elif config.model_type in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(config.model_type)

    for mapping, factory in factories:
        if type(config) in mapping:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                return factory.from_config(config, trust_remote_code=False)
    raise NotImplementedError(
        f"transformers has no model of type {config.model_type!r}. If the model brings its own code, pass the model."
    )


def _plan_alive(types: Collection[str], switches: Switches, planned: Plans) -> list[tuple[Plans, str]]:
    """The plans and the type of each outermost model of these types, other than those that are planned already."""
    gc.collect()  # or the stand-ins that probes have left behind would be planned too
    models = {model: kind for model in alive(PreTrainedModel) if (kind := type_of(model)) is not None}
    models = {model: kind for model, kind in models.items() if kind in types or EVERY_TYPE in types}
    covered = {part for model in models for part in model.modules() if part is not model} | planned.keys()
    return [(plan_unnamed(model, switches), kind) for model, kind in models.items() if model not in covered]


def apply_monkey_patch(config: Any = None, verbose: bool = True, *, model: Any = None, **switches: Any) -> bool:
    """Fuses every model of this config's type, built before or after. A model may take its place.

    With neither, it fuses models of every type. Other models that `patch_model` has patched keep their own switches.
    Returns True, or raises NotImplementedError if the one type has nothing to fuse.
    """
    check_transformers_version()
    if not isinstance(verbose, bool):
        raise TypeError(f"verbose must be True or False, not {verbose!r}. Switches are passed by keyword.")
    if config is not None and model is not None:
        raise TypeError("apply_monkey_patch takes a config or a model, not both")
    config = model if config is None else config
    chosen = Switches.parse(without_verl_keywords(switches))

    if config is None:
        types, message = {EVERY_TYPE}, "every transformers model is now fused where it can be"
        found = _plan_alive(types, chosen, {})
        if chosen.ulysses_sp_size > 1:
            request_size(chosen.ulysses_sp_size)
        watched.clear()
    else:
        model_type, types, is_model = _model_type(config), _types_of(config), isinstance(config, nn.Module)
        subject = config if is_model else _skeleton(config)
        example = plan_checked(subject, chosen, f"the model type {model_type!r}")
        found = _plan_alive(types, chosen, example) + [(example, model_type)] * is_model
        fused = {operation for plan in example.values() for operation, reason in plan.findings.items() if not reason}
        message = f"{model_type} models now fuse {', '.join(sorted(fused)) or 'nothing'}"

    for plans, kind in found:
        apply_plans(plans, kind)
    watched.update(dict.fromkeys(types, chosen))
    update_wrappers()
    if verbose:
        print(f"fusedlm: {message}")
    return True


def remove_monkey_patch(config: Any = None) -> None:
    """Undoes `apply_monkey_patch` for this config's or model's type, or for every type."""
    types = None if config is None else _types_of(config)
    watched.update(dict.fromkeys(watched if types is None else types))
    if not any(watched.values()):
        watched.clear()
    update_wrappers()
    for patch in map(patch_of, alive(nn.Module)):
        if patch and patch.monkey_type is not None and (types is None or patch.monkey_type in types):
            patch.apply(Plan())
