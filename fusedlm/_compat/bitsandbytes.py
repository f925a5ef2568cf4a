"""The private names of bitsandbytes. It is never imported here: a model that needs it has done so."""

import sys
from typing import Any

MODULES = "bitsandbytes.nn.modules"
REPACKED = "packing_format_for_cpu"  # a QuantState has this once inference on a CPU has reordered its weight
MAY_REPACK = "support_avx512bf16_for_cpu"  # a Linear4bit does so only while it has this


def loaded_types() -> tuple[type, ...]:
    """Params4bit and QuantState, or nothing."""
    modules = sys.modules.get(MODULES)
    return (modules.Params4bit, modules.QuantState) if hasattr(modules, "Linear4bit") else ()  # type: ignore[union-attr]


def is_whole_state(state: Any) -> bool:
    return isinstance(state, sys.modules[MODULES].QuantState) and not (state.nested and state.state2 is None)
