"""What a stack's callers have done with its logits, which decides whether skipping the padding pays.

A call that is repeated must do as it did before: a checkpoint expects the same saved tensors, and the same seed must
give the same dropout masks, which depend on the packing.
"""

import torch
from torch import nn

from fusedlm._compat.torch import backward_pass_id
from fusedlm._hf.live_tokens import Selection
from fusedlm._hf.padding.packing import Conditions

_PAUSE = 8  # calls. Computing the padding afterwards costs about as much as skipping it saves in so many.
_MOST_CALLS = 1024  # that are remembered

_READ = "its logits have been read lately"
_LEARNING = "it could not compute the padding later, and has yet to see that its logits go unread"


def draws(module: nn.Module, noise: str) -> bool:
    """Whether this module itself may draw random numbers, by a rate whose name has `noise` in it."""
    if not module.training:
        return False
    if isinstance(module, nn.Dropout):
        return noise == "drop" and module.p > 0
    return any(type(rate) is float and rate > 0 for name, rate in vars(module).items() if noise in name)


class Habits:
    """Of the callers in one mode, with gradients or without."""

    def __init__(self) -> None:
        self.calls, self.calls_unread = 0, _PAUSE
        self.has_read = self.has_read_late = False
        self.first_step: int | None = None  # the number of calls before it

    def note_reading(self, is_late: bool = False) -> None:
        """`is_late`: an optimizer has stepped since the call."""
        self.calls_unread, self.has_read, self.has_read_late = 0, True, self.has_read_late or is_late

    def may_read_late(self) -> bool:
        """Asked before a step, of logits that are still held. The first step shows whether the caller does."""
        self.first_step = self.first_step or self.calls
        return self.first_step == self.calls or self.has_read_late

    def obstacle(self, is_final: bool) -> str | None:
        """Counts a call. One reading is enough if the padding could not be computed for the next."""
        self.calls, self.calls_unread = self.calls + 1, self.calls_unread + 1
        if self.calls_unread <= _PAUSE or self.has_read_late or (is_final and self.has_read):
            return _READ
        return _LEARNING if is_final and self.calls <= _PAUSE else None


class Chooser:
    """One stack's."""

    def __init__(self) -> None:
        self._habits = {False: Habits(), True: Habits()}
        self._earlier: dict[tuple[int, int], str | None] = {}

    @property
    def habits(self) -> Habits:
        return self._habits[torch.is_grad_enabled()]

    def choose(
        self, wanted: Selection, start: Conditions | None, is_final: bool
    ) -> tuple[Selection | None, str | None]:
        """The tokens to pack, if any, and why those are not just the wanted ones.

        `start` is given if there is dropout. `is_final` says that what is skipped cannot be made up for.
        """
        key = wanted.digest(), 0 if start is None else start.digest()
        is_repeated = key in self._earlier and (start is not None or backward_pass_id() != -1)
        reason = self._earlier[key] if is_repeated else self.habits.obstacle(is_final)
        if len(self._earlier) >= _MOST_CALLS:
            self._earlier = dict(list(self._earlier.items())[_MOST_CALLS // 2 :])
        self._earlier[key] = reason
        if reason == _LEARNING:  # packing every token shows whether anything would notice
            return Selection.of_all(wanted.total), reason
        return None if reason else wanted, reason
