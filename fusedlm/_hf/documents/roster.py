"""Whether a stack still consists of what its trial saw. Adapters, wrappers and new forwards come after patching."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fusedlm._hf.patch import RECORD, Detour, Patch, has_foreign_forward

# The Python modules whose layers treat each token alone, or pass a call on.
_TOKENWISE = (
    *(f"torch.nn.modules.{name}" for name in ("activation", "container", "dropout", "linear", "module", "sparse")),
    *(f"peft.tuners.{name}." for name in ("adalora", "boft", "ia3", "loha", "lokr", "lora", "oft", "vera")),
    *("peft.tuners.ln_tuning.", "peft.tuners.trainable_tokens.", "peft.tuners._buffer_dict", "peft.utils.other"),
    *("torch.distributed.", "torch._dynamo.", "torch.nn.utils.parametri", "torch.ao."),
    *("transformers.activations", "transformers.pytorch_utils", "transformers.integrations."),
    *(f"liger_kernel.transformers.{name}" for name in ("geglu", "layer_norm", "rms_norm", "swiglu")),
    *("bitsandbytes.", "fusedlm."),
)


@functools.lru_cache(maxsize=1024)
def _identity(forward: Any) -> tuple[str, str, int]:
    """Survives pickling, and the subclass that FSDP2 makes of a layer's class."""
    line = getattr(getattr(forward, "__code__", None), "co_firstlineno", 0)
    return str(getattr(forward, "__module__", "")), str(getattr(forward, "__qualname__", "")), line


def is_tokenwise(kind: type[nn.Module]) -> bool:
    return _identity(kind.forward)[0].startswith(_TOKENWISE)


def _is_stock_experts(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and type(module).__module__.startswith("transformers.")


class Roster:
    def __init__(self, stack: nn.Module, tried: Iterable[type[nn.Module]]) -> None:
        """`tried`: the classes whose own code the trial has run."""
        kinds = {*tried, *(type(part) for part in stack.modules() if _is_stock_experts(part))}
        self.forwards = frozenset(_identity(kind.forward) for kind in kinds)
        self.sources = tuple(sorted({kind.__module__ for kind in kinds})) + _TOKENWISE

    def stranger(self, stack: nn.Module) -> nn.Module | None:
        """A module that has not been shown to treat each token alone, if there is one. This has to be quick."""
        if torch.compiler.is_compiling():  # which follows classes, and not code objects
            for part in stack.modules():
                if not type(part).__module__.startswith(self.sources):
                    return part
            return None
        modules: list[Any] = [stack]
        kinds = {}
        for module in modules:
            if module is not None:
                state, kinds[type(module)] = module.__dict__, module
                modules += state["_modules"].values()
                if state.get("forward") is not state.get(RECORD) and _is_replaced(module):
                    return module
        for kind, module in kinds.items():
            if _identity(kind.forward) not in self.forwards and not is_tokenwise(kind):
                return module
        return None


def _is_replaced(module: nn.Module) -> bool:
    """Whether the instance has a forward that may compute something else. accelerate's hooks call `_old_forward`."""
    if isinstance(module, PreTrainedModel):  # trainers wrap these
        return has_foreign_forward(module)
    state = vars(module)
    forward = state.get("_old_forward", state.get("forward"))
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    if forward is None or isinstance(forward, (Patch, Detour)) or "_kernel_repo" in state:
        return False
    function = getattr(forward, "__func__", forward)
    if function is type(module).forward or type(module).__module__.startswith(("torch._dynamo.", "torch.dist")):
        return False
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith(_TOKENWISE)
