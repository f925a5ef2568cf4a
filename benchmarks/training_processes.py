"""Measures each row in a process of its own, so that a crash, a hang or a fault in a kernel costs only one cell."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from training_results import Cells

SPAWN = multiprocessing.get_context("spawn")

_suspect: Any = None  # in a worker: where its parent reads the name of the contender that ran last


def suspect(name: str) -> None:
    """Names the contender to blame if this process is lost from now on."""
    if _suspect is not None:
        _suspect.value = name.encode()


def _serve(connection: Connection, name: Any, first: Callable[[], object] | None) -> None:
    global _suspect
    _suspect = name
    connection.send(first() if first else None)
    while True:
        function, arguments = connection.recv()
        suspect("")
        connection.send(function(*arguments))


class LostError(Exception):
    """A worker has died or hangs."""


class Worker:
    """Starts at once with `first`, whose result the first `answer` gives. Any exception ends it."""

    def __init__(self, patience: float, first: Callable[[], object] | None = None) -> None:
        self.patience, self.suspect = patience, SPAWN.RawArray("c", 64)
        self._connection, theirs = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_serve, args=(theirs, self.suspect, first), daemon=True)
        self._process.start()
        theirs.close()

    def answer(self) -> Any:
        try:
            if self._connection.poll(self.patience):
                return self._connection.recv()
            reason = f"no answer in {self.patience:.0f} s"
        except (EOFError, ConnectionError):
            reason = "crashed"
        self.close()
        raise LostError(reason)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._connection.send((function, arguments))
        return self.answer()

    def close(self) -> None:
        """Returns once its memory is free."""
        self._process.kill()
        self._process.join()


def isolated(
    measure: Callable[[Sequence[str]], Cells], names: Sequence[str], worker: Worker | None, patience: float
) -> Cells:
    """`measure(names)` in the idle `worker`. If that is lost, again in a new one, without the contender to blame."""
    failed: Cells = {}
    while rest := [name for name in names if name not in failed]:
        try:
            if worker is None:
                worker = Worker(patience)
                worker.answer()
            return worker.call(measure, rest) | failed
        except LostError as error:
            blamed = worker.suspect.value.decode()
            failed |= {name: {"error": str(error)} for name in ([blamed] if blamed in rest else rest)}
        finally:
            worker.close()
            worker = None
    return failed
