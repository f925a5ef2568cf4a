"""The readers that turn a module into a Linear, when that is the same as calling it.

A reader looks at nothing but the module's attributes, and the dicts and lists among them, so that a layer which is
described as before need not be read again.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from fusedlm._blocks.spec import Linear, Weight
from fusedlm._fallback import Unsupported, require

Read = Callable[[Any], Any]  # a module inside the one that is being read: a Linear, or a dropout's rate
Reader = Callable[[Any, Read], Linear]

# By the module and the name of the exact class, since a subclass may do anything, and the package may be absent.
READERS: dict[tuple[str, str], Reader] = {}


def reads(home: str, name: str) -> Callable[[Reader], Reader]:
    return lambda reader: READERS.setdefault((home, name), reader)


def reader_of(module: nn.Module) -> Reader:
    kind = type(module)
    reader = READERS.get((kind.__module__, kind.__name__))
    if reader is None:
        raise Unsupported(f"a projection is a {kind.__module__}.{kind.__name__}")
    return reader


def float_linear(module: Any, shape: tuple[int, int], transposed: bool) -> Linear:
    """FSDP1 and nn.DataParallel give a module its weights as plain attributes."""
    state, parameters = module.__dict__, module._parameters
    weight = state.get("weight", parameters.get("weight"))
    is_whole = weight is not None and weight.shape == shape and ("bias" in state or "bias" in parameters)
    require(is_whole, "a weight is sharded, or has been resized")
    return Linear(Weight(weight, transposed=transposed), state.get("bias", parameters.get("bias")))


@reads(nn.Linear.__module__, "Linear")
def _read_linear(module: nn.Linear, read: Read) -> Linear:
    return float_linear(module, (module.out_features, module.in_features), transposed=False)
