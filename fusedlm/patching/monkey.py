"""Patching every model of a type: those alive now, and those built later."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from fusedlm.patching.model import Plans, apply_plans, plan_model, prepare_parallel, require_something_to_fuse
from fusedlm.patching.parallel.guards import require_parallel
from fusedlm.patching.patch import Plan, patch_of
from fusedlm.patching.switches import Switches, without_verl_keywords
from fusedlm.patching.versions import check_transformers_version
from fusedlm.ulysses._group import UlyssesError

Kind = TypeVar("Kind")


def _plan_another(model: nn.Module, switches: Switches) -> Plans:
    """For a model that the caller did not name. If it cannot be sequence-parallel, it says so when called as such."""
    plans = plan_model(model, switches)
    if switches.ulysses_sp_size > 1:
        with contextlib.suppress(UlyssesError):
            require_parallel(model, plans, switches.ulysses_sp_size)  # now, before anything flattens its weights
    return plans


class _Constructions:
    """Patches models as they are built, by wrapping the `post_init` that ends every model's constructor."""

    def __init__(self) -> None:
        self.switches: dict[str, Switches] = {}  # by model type
        self.wrapper: Any = None

    def watch(self, model_type: str, switches: Switches) -> None:
        self.switches[model_type] = switches
        if self.wrapper is not None:
            return
        stock = PreTrainedModel.post_init

        @functools.wraps(stock)
        def post_init(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
            stock(model, *args, **kwargs)
            built_type = model.config.model_type
            if built_type in self.switches:
                apply_plans(_plan_another(model, self.switches[built_type]), built_type)

        PreTrainedModel.post_init = self.wrapper = post_init

    def forget(self, model_types: set[str]) -> None:
        self.switches = {name: switches for name, switches in self.switches.items() if name not in model_types}
        # If other code has wrapped the wrapper, it has to stay, and does nothing.
        if not self.switches and PreTrainedModel.post_init is self.wrapper:
            PreTrainedModel.post_init = self.wrapper.__wrapped__
            self.wrapper = None


_constructions = _Constructions()


def alive(kind: type[Kind]) -> list[Kind]:
    # isinstance would ask each object for its __class__, which wakes lazy proxies.
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kind)]


def _model_type(subject: object) -> str:
    config = getattr(subject, "config", None) if isinstance(subject, nn.Module) else subject
    model_type = getattr(config, "model_type", None)
    if not model_type or not isinstance(model_type, str):
        raise TypeError(f"expected a config with a model_type, or a model that has one, not {type(subject).__name__}")
    return model_type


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


def _patched_by_hand(model: nn.Module) -> bool:
    return any(patch and patch.monkey_type is None and patch.plan.findings for patch in map(patch_of, model.modules()))


def apply_monkey_patch(config: Any = None, verbose: bool = True, *, model: Any = None, **switches: Any) -> bool:
    """Fuses every model of this config's type, built before or after. A model may take its place.

    Other models that `patch_model` has patched keep their own switches. Returns True, or raises NotImplementedError
    if the type has nothing to fuse.
    """
    check_transformers_version()
    if not isinstance(verbose, bool):
        raise TypeError(f"verbose must be True or False, not {verbose!r}. Switches are passed by keyword.")
    if config is not None and model is not None:
        raise TypeError("apply_monkey_patch takes a config or a model, not both")
    config = model if config is None else config
    chosen, model_type = Switches.parse(without_verl_keywords(switches)), _model_type(config)

    subject = config if isinstance(config, nn.Module) else _skeleton(config)
    example = plan_model(subject, chosen)
    prepare_parallel(subject, example, chosen)
    require_something_to_fuse(example, f"the model type {model_type!r}")
    plans: Plans = dict(example) if isinstance(config, nn.Module) else {}
    for other in alive(PreTrainedModel):
        of_this_type = getattr(vars(other).get("config"), "model_type", None) == model_type
        if of_this_type and other not in plans and not _patched_by_hand(other):
            plans.update(_plan_another(other, chosen))

    apply_plans(plans, model_type)
    _constructions.watch(model_type, chosen)
    if verbose:
        fused = {operation for plan in example.values() for operation, reason in plan.findings.items() if not reason}
        print(f"fusedlm: {model_type} models now fuse {', '.join(sorted(fused)) or 'nothing'}")
    return True


def remove_monkey_patch(config: Any = None) -> None:
    """Undoes `apply_monkey_patch` for this config's or model's type, or for every type."""
    model_types = None if config is None else {_model_type(config)}
    _constructions.forget(model_types or set(_constructions.switches))
    for patch in map(patch_of, alive(nn.Module)):
        if patch and patch.monkey_type is not None and (model_types is None or patch.monkey_type in model_types):
            patch.apply(Plan())
