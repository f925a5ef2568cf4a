"""The core of a mixture of experts. It is not in cores/, since no trace of projections shows one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fusedlm._blocks.cores.mlp import Mlp
from fusedlm._blocks.spec import Linear, Path
from fusedlm._ops.experts import Gate

ROUTES = "indices", "weights"  # the inputs of a core with no router
AUTOCAST = "autocast"  # the option that says whether the model's own code would run under it


class Mixture(NamedTuple):
    """Each Linear has the weights of all the experts, as csrc/ops/mixture.h describes."""

    experts: int
    up: Linear
    down: Linear
    gate: Gate


class Routing(NamedTuple):
    """As in csrc/include/fusedlm/experts.h."""

    is_sigmoid: bool = False
    choice_bias: Any = None
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1
    normalises: bool = False
    eps: float = 0.0
    scale: float = 1.0
    is_wide: bool = False


class Experts(NamedTuple):
    """With no router, each call brings the routes, and the half adds no residual."""

    mixture: Any
    top_k: int
    router: Any = None
    routing: Routing | None = None
    shared: Mlp | None = None
    shared_gate: Any = None
    module: Path = ()  # the block that it stands for

    def named(self, call: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(zip(self._fields[:-1], self, strict=False))
        if self.routing is None:
            return own | {name: call[name] for name in ROUTES}
        return own | {"routing": self.routing._replace(is_wide=self.routing.is_wide and not call[AUTOCAST])}
