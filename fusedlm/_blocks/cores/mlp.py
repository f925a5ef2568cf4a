"""The core `output(dropout(f(gate) * up))`, or `output(dropout(f(up)))`."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fusedlm._blocks.trace import Section, Trace
from fusedlm._fallback import Unsupported
from fusedlm._ops.activation import GELU_ERF, GELU_TANH, RELU, RELU_SQUARED, SILU

FUNCTIONS: dict[int, Callable[[Tensor], Tensor]] = {
    SILU: F.silu,
    GELU_ERF: F.gelu,
    GELU_TANH: functools.partial(F.gelu, approximate="tanh"),
    RELU: F.relu,
    RELU_SQUARED: lambda x: F.relu(x).square(),
}


class Mlp(NamedTuple):
    inputs: tuple[Any, ...]  # gate and up, or one Linear that makes them side by side; or if not gated, just one
    output: Any
    function: int
    gated: bool
    dropout: Any = 0.0

    @classmethod
    def read(cls, trace: Trace, section: Section) -> "Mlp | None":
        shapes = {call.results[0].shape for call in section.inputs}
        if not section.roles <= {"dropout"} or len(section.inputs) > 2 or len(shapes) > 1:
            return None
        dropout, activated = trace.source("dropout", section.output.given[0])
        for inputs in itertools.permutations(section.inputs):
            values = [call.results[0] for call in inputs]
            can_halve = len(values) == 1 and values[0].size(-1) % 2 == 0
            readings = [values, values[0].chunk(2, -1)] if can_halve else [values]
            for (gate, *up), (code, function) in itertools.product(readings, FUNCTIONS.items()):
                if trace.same(activated, function(gate) * up[0] if up else function(gate)):
                    return cls(
                        tuple(call.subject for call in inputs), section.output.subject, code, bool(up), dropout or 0.0
                    )
        raise Unsupported("its MLP is more than projections with SiLU, GELU or ReLU between them")

    def named(self, call: Mapping[str, Any]) -> dict[str, Any]:
        return self._asdict()


CORE = Mlp
