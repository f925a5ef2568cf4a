"""The readers that turn a module into a Linear, when that is the same as calling it.

A reader looks at nothing but the module's attributes, and the dicts, lists and QuantStates among them, so that a layer
which is described as before need not be read again.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from fusedlm._blocks.spec import Linear, Lora, Weight
from fusedlm._fallback import Unsupported, require

Read = Callable[[Any], Any]  # a module inside the one that is being read: a Linear, or a dropout's rate
Reader = Callable[[Any, Read], Linear]
_Reader = TypeVar("_Reader", bound=Reader)

SHARDED = "a weight is sharded, or has been resized"
HOOKED = "a module in it has hooks"
REWRITTEN = "other code has changed the class of a projection or a dropout, or a function that it calls"

# By the module and the name of the exact class, since a subclass may do anything, and the package may be absent.
READERS: dict[tuple[str, str], Reader] = {}


def reads(home: str, name: str) -> Callable[[_Reader], _Reader]:
    def register(reader: _Reader) -> _Reader:
        READERS[home, name] = reader
        return reader

    return register


def has_reader(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in READERS


def reader_of(module: nn.Module) -> Reader:
    kind = type(module)
    reader = READERS.get((kind.__module__, kind.__name__))
    if reader is None:
        raise Unsupported(f"a projection is a {kind.__module__}.{kind.__name__}")
    return reader


def own_tensor(module: Any, name: str) -> Any:
    """FSDP1 and nn.DataParallel give a module its weights as plain attributes."""
    state = module.__dict__
    require(name in state or name in module._parameters, SHARDED)
    return state.get(name, module._parameters.get(name))


def float_linear(module: Any, shape: tuple[int, int], transposed: bool) -> Linear:
    weight = own_tensor(module, "weight")
    require(weight is not None and weight.shape == shape, SHARDED)
    return Linear(Weight(weight, transposed=transposed), own_tensor(module, "bias"))


@reads(nn.Linear.__module__, "Linear")
def _read_linear(module: nn.Linear, read: Read) -> Linear:
    return float_linear(module, (module.out_features, module.in_features), transposed=False)


def _active_names(module: Any) -> list[str]:
    factors = module._modules["lora_A"]._modules
    return [name for name in module.active_adapters if name in factors]


def adapter_of(module: Any, read: Read) -> Lora | None:
    """What one of PEFT's LoRA layers adds to its base."""
    children = module._modules
    require(not (module.disable_adapters and module.merged), "an adapter is disabled, but still merged")
    names = _active_names(module)
    if module.merged or not names:
        return None
    require(len(names) == 1, "several adapters are active")
    name = names[0]
    a, b, dropout = [children[part]._modules[name] for part in ("lora_A", "lora_B", "lora_dropout")]
    scale = module.scaling[name]
    is_variant = isinstance(scale, Tensor) or name in getattr(module, "lora_variant", ()) or module.use_dora.get(name)
    is_linear = type(a) is nn.Linear and type(b) is nn.Linear and a.bias is None and b.bias is None
    require(is_linear and not is_variant, "an adapter is not plain LoRA")
    require(type(dropout) in (nn.Dropout, nn.Identity), HOOKED)
    if module.disable_adapters:  # only now: as a trainer's reference it must round as the policy does, fused or not
        return None
    return Lora(read(a).weight.data, read(b).weight.data, scale, read(dropout))


def idle_rank_of(module: Any) -> int:
    """Of the adapter that `adapter_of` has accepted, if that is disabled."""
    names = _active_names(module) if module.disable_adapters else ()
    return module._modules["lora_A"]._modules[names[0]].out_features if names else 0
