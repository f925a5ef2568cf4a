"""Patching every model of a type: those alive now, and those built later."""

import contextlib
import copy
import functools
import gc
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from fusedlm._hf.model import Plans, apply_plans, plan_checked, plan_model
from fusedlm._hf.parallel.guards import require_parallel
from fusedlm._hf.patch import Plan, patch_of
from fusedlm._hf.switches import Switches, without_verl_keywords
from fusedlm._hf.versions import check_transformers_version
from fusedlm._ops.group import UlyssesError

Kind = TypeVar("Kind")

_watched: dict[str, Switches] = {}  # the model types to patch as they are built


class Wrapper:
    """Replaces a method of PreTrainedModel with `wrap(method)` while `is_needed()`, and must be harmless otherwise."""

    def __init__(self, name: str, wrap: Callable[[Any], Any], is_needed: Callable[[], object]) -> None:
        self.name, self.wrap, self.is_needed = name, wrap, is_needed
        self.stock: Any = None
        self.installed: Any = None
        self.lock = threading.Lock()

    def update(self) -> None:
        with self.lock:
            current = vars(PreTrainedModel)[self.name]
            if self.is_needed():
                if self.installed is None:
                    self.stock, self.installed = current, self.wrap(current)
                    setattr(PreTrainedModel, self.name, self.installed)
            elif current is self.installed:  # if other code has wrapped it since, it has to stay
                setattr(PreTrainedModel, self.name, self.stock)
                self.installed = None


def _plan_another(model: nn.Module, switches: Switches) -> Plans:
    """For a model that the caller did not name. If it cannot be sequence-parallel, it says so when called as such."""
    plans = plan_model(model, switches)
    if switches.ulysses_sp_size > 1:
        with contextlib.suppress(UlyssesError):
            require_parallel(model, plans, switches.ulysses_sp_size)  # now, before anything flattens its weights
    return plans


def _wrap_post_init(stock: Any) -> Any:
    """`post_init` ends every model's constructor."""

    @functools.wraps(stock)
    def post_init(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        model_type = model.config.model_type
        if switches := _watched.get(model_type):
            apply_plans(_plan_another(model, switches), model_type)

    return post_init


_POST_INIT = Wrapper("post_init", _wrap_post_init, lambda: _watched)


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


def _has_own_switches(model: nn.Module) -> bool:
    """Whether `patch_model` or an Auto class has patched it."""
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
    example = plan_checked(subject, chosen, f"the model type {model_type!r}")
    plans: Plans = dict(example) if isinstance(config, nn.Module) else {}
    gc.collect()  # or the stand-ins that probes have left behind would be planned too
    for other in alive(PreTrainedModel):
        of_this_type = getattr(vars(other).get("config"), "model_type", None) == model_type
        if of_this_type and other not in plans and other not in example and not _has_own_switches(other):
            plans.update(_plan_another(other, chosen))

    apply_plans(plans, model_type)
    _watched[model_type] = chosen
    _POST_INIT.update()
    if verbose:
        fused = {operation for plan in example.values() for operation, reason in plan.findings.items() if not reason}
        print(f"fusedlm: {model_type} models now fuse {', '.join(sorted(fused)) or 'nothing'}")
    return True


def remove_monkey_patch(config: Any = None) -> None:
    """Undoes `apply_monkey_patch` for this config's or model's type, or for every type."""
    chosen = None if config is None else _model_type(config)
    for model_type in [name for name in _watched if chosen in (None, name)]:
        del _watched[model_type]
    _POST_INIT.update()
    for patch in map(patch_of, alive(nn.Module)):
        if patch and patch.monkey_type is not None and chosen in (None, patch.monkey_type):
            patch.apply(Plan())
