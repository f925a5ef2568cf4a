"""The projections that are known to treat each token alone, and so may be given a packed batch."""

from __future__ import annotations

from torch import nn

from fusedlm._hf.patch import RECORD
from fusedlm._hf.recognise.evidence import is_plain
from fusedlm._ops.autograd import PLAIN_TYPES

# By exact class: a subclass may do anything, and some of PEFT's methods average over tokens.
_MODULES = {
    "torch.nn.modules.linear.Linear",
    "torch.nn.modules.linear.Identity",
    "torch.nn.modules.dropout.Dropout",
    "torch.nn.modules.container.ModuleDict",
    "torch.nn.modules.container.ParameterDict",
    "transformers.pytorch_utils.Conv1D",
    "bitsandbytes.nn.modules.Linear4bit",
    "peft.tuners._buffer_dict.BufferDict",
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.bnb.Linear4bit",
    "peft.tuners.lora.dora.DoraLinearLayer",
    "peft.tuners.adalora.layer.SVDLinear",
    "peft.tuners.ia3.layer.Linear",
    "peft.tuners.loha.layer.Linear",
    "peft.tuners.lokr.layer.Linear",
    "peft.tuners.vera.layer.Linear",
}
_LORA_VARIANTS = {"peft.tuners.lora.variants.DoraLinearVariant"}
_WEIGHTS = {"bitsandbytes.nn.modules.Params4bit", "torch.distributed.tensor.DTensor"}  # beside plain ones


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def mixing_obstacle(projection: nn.Module) -> str | None:
    """What in it may mix tokens, if anything."""
    for module in projection.modules():
        unknown: list[object] = [
            v for v in getattr(module, "lora_variant", {}).values() if _name(v) not in _LORA_VARIANTS
        ]
        unknown += [w for w in module.parameters(False) if type(w) not in PLAIN_TYPES and _name(w) not in _WEIGHTS]
        if _name(module) not in _MODULES or RECORD in vars(module) or not is_plain(type(module)):
            unknown.append(module)
        if unknown:
            return f"a projection has a {_name(unknown[-1])}, which may mix tokens"
    return None
