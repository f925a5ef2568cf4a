"""A packed weight as floats, for code that has to multiply by all of it in torch."""

from typing import Any

import torch
from torch import Tensor

from fusedlm import _C
from fusedlm._ops.torch_library import TORCH


def expand(weight: Any, dtype: torch.dtype) -> Tensor:
    """[out, in], with no gradient. `weight` is a packed Weight."""
    out = torch.empty(weight.packing.outputs, weight.packing.inputs, dtype=dtype, device=weight.data.device)
    TORCH.launch(_C.expand_weight, out=out, weight=weight)
    return out
