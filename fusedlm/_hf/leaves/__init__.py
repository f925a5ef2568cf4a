"""Single modules. Each file recognises one kind by probing it, and has what then runs in its place.

Child Linears are still called as modules, so adapters, hooks and sharding work.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fusedlm._fallback import require

# Torch's operators run their backward pass without Python, which saves the host tens of microseconds. Where a leaf
# replaces only one or two, it wins that back on a GPU from about this many elements. Our GELU is only as fast.
FEWEST_ELEMENTS = {"layer_norm": 2**23, "rms_norm": 2**23, "swiglu": 2**22, "geglu": 2**22, "gelu": math.inf}


def require_gain(operation: str, x: Tensor) -> None:
    """For a leaf that replaces one or two of torch's operators."""
    if x.is_cuda and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        require(x.numel() >= FEWEST_ELEMENTS.get(operation, 0), "torch's own operators train as fast at this size")


def only_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    require(len(args) == 1 and not kwargs, "it was not called with one positional argument")
    return args[0]
