"""The private names of PEFT."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any


def base_of(module: Any) -> Any:
    """The module that an adapter wraps. Any other is its own base."""
    return module._modules.get("base_layer", module)


def is_parameter_wrapper(module: Any) -> bool:
    """As `target_parameters` makes. One wraps the next, where a module has several such parameters."""
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "ParamWrapper")


def innermost(module: Any) -> Any:
    """The module inside any such wrappers."""
    return innermost(base_of(module)) if is_parameter_wrapper(module) else module


def knows_inputs(wrapper: Any) -> bool:
    """Older releases take every stack of experts for a transposed one."""
    is_transposed = getattr(innermost(wrapper), "is_transposed", True)  # a lone matrix is not swapped
    return getattr(wrapper, "_did_swap_in_out_features", False) != is_transposed


def copy_in_use(module: Any) -> list[str]:
    """`modules_to_save` wraps a module with a copy for each adapter. The path to the one that it calls, if any."""
    copies = module._modules.get("modules_to_save")
    if copies is None:
        return []
    active = [] if module.disable_adapters else [name for name in module.active_adapters if name in copies]
    return ["modules_to_save", active[0]] if active else ["original_module"]


def needs_float_weights(config: Any, paths: Collection[str]) -> bool:
    """Whether this adapter may read or train the weight at any of these paths. Plain LoRA reads them only to merge."""
    variants = [field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")]
    is_variant = any(getattr(config, name, None) for name in (*variants, "use_dora"))
    if config.peft_type != "LORA" or is_variant or config.init_lora_weights not in (True, False, "gaussian"):
        return True
    targets = getattr(config, "target_parameters", None) or ()
    return any(f"{path}.weight".endswith(name) for path in paths for name in targets) or saves_any(config, paths)


def saves_any(config: Any, paths: Iterable[str]) -> bool:
    """Whether `modules_to_save` holds the module at any of these paths."""
    endings = getattr(config, "modules_to_save", None) or ()
    return any(f"{ending}." in f"{path}." for path in paths for ending in endings)


def stacked_factors(wrapper: Any, adapter: str) -> tuple[Any, Any, float]:
    """A ParamWrapper's A as [experts, rank, in], its B as [experts, out, rank], and its scale."""
    if not knows_inputs(wrapper):
        raise ValueError("this release of PEFT takes the experts' inputs for their outputs: upgrade it")
    a, b, experts = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, wrapper.num_experts
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1), wrapper.scaling[adapter]


def _precede(owner: type, name: str, before: Callable[..., None]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        before(*args, **kwargs)
        return stock(*args, **kwargs)

    setattr(owner, name, method)


def announce(peft: Any, adapting: Callable[[Any, Any], None], merging: Callable[[Any], None]) -> None:
    """Calls `adapting(module, config)` before PEFT adds an adapter, and `merging(module)` before it merges one."""

    def inject(tuner: Any, model: Any, adapter_name: str, *_: Any, **__: Any) -> None:
        adapting(model, tuner.peft_config[adapter_name])

    tuner = peft.tuners.tuners_utils.BaseTuner
    _precede(tuner, "inject_adapter", inject)
    for name in ("merge_adapter", "merge_and_unload"):
        _precede(tuner, name, lambda tuner, *_, **__: merging(tuner.model))
    for kind in filter(None, (peft.tuners.lora.Linear, getattr(peft.tuners.lora, "ParamWrapper", None))):
        _precede(kind, "merge", lambda layer, *_, **__: merging(layer))


def divert_parameters(
    peft: Any, is_ours: Callable[[Any], bool], parameter: Callable[[Any], Any], adapting: Callable[[Any, Any], Any]
) -> None:
    """A ParamWrapper that is ours sees `parameter(wrapper)`, and calls its base in `adapting(wrapper, adapters)`."""

    def divert(name: str, ours: Callable[..., Any]) -> None:
        stock = getattr(kind, name)

        @functools.wraps(stock)
        def method(wrapper: Any, *args: Any) -> Any:
            return (ours if is_ours(wrapper) else stock)(wrapper, *args)

        setattr(kind, name, method)

    if kind := getattr(peft.tuners.lora, "ParamWrapper", None):
        divert("get_param", parameter)
        divert("_activate_lora", adapting)
