"""The private names of PEFT."""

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
