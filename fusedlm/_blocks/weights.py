"""The readers that turn a module into a Linear, when that is the same as calling it.

A reader looks at nothing but the module's attributes, and the dicts, lists and QuantStates among them, so that a layer
which is described as before need not be read again.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from fusedlm._blocks.spec import Linear, Weight
from fusedlm._fallback import Unsupported, require

Read = Callable[[Any], Any]  # a module inside the one that is being read: a Linear, or a dropout's rate
Reader = Callable[[Any, Read], Linear]
_Reader = TypeVar("_Reader", bound=Reader)

SHARDED = "a weight is sharded, or has been resized"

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
