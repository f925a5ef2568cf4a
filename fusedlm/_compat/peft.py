"""The private names of PEFT."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any


def base_of(module: Any) -> Any:
    """The module that an adapter wraps. Any other is its own base."""
    return module._modules.get("base_layer", module)


def copy_in_use(module: Any) -> list[str]:
    """`modules_to_save` wraps a module with a copy for each adapter. The path to the one that it calls, if any."""
    copies = module._modules.get("modules_to_save")
    if copies is None:
        return []
    active = [] if module.disable_adapters else [name for name in module.active_adapters if name in copies]
    return ["modules_to_save", active[0]] if active else ["original_module"]


def needs_float_weights(config: Any, paths: Iterable[str]) -> bool:
    """Whether this adapter may read or train the weight at any of these paths. Plain LoRA reads them only to merge."""
    variants = [field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")]
    is_variant = any(getattr(config, name, None) for name in (*variants, "use_dora", "target_parameters"))
    if config.peft_type != "LORA" or is_variant or config.init_lora_weights not in (True, False, "gaussian"):
        return True
    return any(f"{ending}." in f"{path}." for path in paths for ending in config.modules_to_save or ())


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
    _precede(peft.tuners.lora.Linear, "merge", lambda layer, *_, **__: merging(layer))
