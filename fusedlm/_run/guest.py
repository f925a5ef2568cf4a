"""Inside a process of `fusedlm run` that is importing transformers: has its models patched, and reports on them."""

import functools
import json
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from fusedlm._compat.loading import after_import
from fusedlm._hf import building
from fusedlm._hf.switches import Switches

Part = tuple[int, str, str]  # of the report: a model's calls, its class and its summary
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class _Reporter:
    """Takes each model's summary as the model is freed, or else as the process ends. It keeps no model alive."""

    def __init__(self, deliver: Callable[[list[Part]], None]) -> None:
        self.deliver = deliver
        self.models: dict[int, weakref.ref[Any]] = {}  # the outermost, by id
        self.parts: dict[str, Part] = {}  # the busiest of each class
        self.pid: int | None = None
        self.rank: int | None = None  # the process group may be gone by the end

    def follow(self, model: Any) -> None:
        for module in model.modules():
            self.models.pop(id(module), None)
        self.models[id(model)] = weakref.ref(model)
        self._note_rank()
        if self.pid != os.getpid():  # unlike atexit, this also runs in a forked worker
            self.pid = os.getpid()
            multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def release(self, model: Any) -> None:
        if self.models.pop(id(model), None):
            from fusedlm._hf.report import report

            found = report(model)
            part = sum(entry.fused_calls + entry.stock_calls for entry in found), found.model_class, found.summary
            self.parts[found.model_class] = max(part, self.parts.get(found.model_class, part))
            self._note_rank()

    def _note_rank(self) -> None:
        distributed = sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized():
            self.rank = distributed.get_rank()

    def _finish(self) -> None:
        for reference in list(self.models.values()):
            if (model := reference()) is not None:
                self.release(model)
        given = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
        if given in ("0", "-1") if self.rank is None else self.rank == 0:
            self.deliver(list(self.parts.values()))


@functools.cache
def _request_group(size: int) -> None:
    """Once, so that the program may set another."""
    from fusedlm._ops.group import request_size

    request_size(size)


def start(switches: str, deliver: Callable[[list[Part]], None]) -> None:
    """`switches` is in JSON. `deliver` is called as the process ends, if it has built a model and is rank 0."""
    reporter, chosen = _Reporter(deliver), Switches.parse(json.loads(switches))
    building.watched[building.EVERY_TYPE] = chosen
    building.observers.append(reporter.follow)
    if chosen.ulysses_sp_size > 1:
        building.observers.append(lambda _: _request_group(chosen.ulysses_sp_size))

    def install(modeling_utils: Any) -> None:
        building.update_wrappers()
        # A weak reference would call back too late to read the model.
        modeling_utils.PreTrainedModel.__del__ = lambda model: reporter.release(model)

    after_import("transformers.modeling_utils", install)
