"""The core `output(dropout(f(gate) * up))`, or `output(dropout(f(up)))`."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from fusedlm._blocks.trace import Section, Trace
from fusedlm._fallback import Unsupported
from fusedlm._ops.activation import FUNCTIONS, stock_activation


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
            for (gate, *up), code in itertools.product(readings, FUNCTIONS):
                if trace.same(activated, stock_activation(code, gate, *up)):
                    return cls(
                        tuple(call.subject for call in inputs), section.output.subject, code, bool(up), dropout or 0.0
                    )
        raise Unsupported("its MLP is more than projections with SiLU, GELU or ReLU between them")

    def named(self, call: Mapping[str, Any]) -> dict[str, Any]:
        return self._asdict()


CORE = Mlp
