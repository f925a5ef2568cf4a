"""The sampler's noise for rows that come and go. A row's noise never depends on which others run beside it."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fusedlm import _C
from fusedlm._engine.scheduler import Row
from fusedlm._ops.torch_library import TORCH


class Noise(Protocol):
    def begin(self, rows: Sequence[Row], waiting_at: Collection[int]) -> None:
        """A segment starts. Other rows wait, each having made one of these numbers of tokens."""

    def fill(self, noise: Tensor) -> None:
        """For the segment's next step."""

    def end(self, steps: int) -> None:
        """The longest row has made this many tokens."""


class StockNoise:
    """In step t, row r gets row r of the global generator's t-th draw for the whole batch, as in transformers' loop.

    So rows must run in step. For those that have waited, a copy of the generator draws earlier steps again.
    """

    def __init__(self, batch: int, device: torch.device) -> None:
        self.batch, self.copy = batch, torch.Generator(device)
        self.generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self.states: dict[int, Tensor] = {}  # before some of the steps
        self.step = self.drawn = 0  # the segment's next, and the first that the global generator has yet to draw
        self.index: Tensor | None = None

    def begin(self, rows: Sequence[Row], waiting_at: Collection[int]) -> None:
        self.step, numbers = len(rows[0].tokens), [row.number for row in rows]
        self.index = None if numbers == list(range(self.batch)) else torch.tensor(numbers, device=self.copy.device)
        kept = {self.step, self.drawn - 1, self.drawn, *waiting_at}
        self.states = {step: state for step, state in self.states.items() if step in kept}

    def fill(self, noise: Tensor) -> None:
        is_new = self.step == self.drawn
        generator = self.generator if is_new else self.copy.set_state(self.states[self.step])
        whole = noise if self.index is None else noise.new_empty(self.batch, noise.size(1))
        self.states[self.step] = generator.get_state()
        whole.exponential_(generator=generator)
        self.step, self.drawn = self.step + 1, self.drawn + is_new
        self.states[self.step] = generator.get_state()
        if self.index is not None:
            torch.index_select(whole, 0, self.index, out=noise)

    def end(self, steps: int) -> None:
        """Takes back a step that a GPU ran ahead in vain, unless others have drawn since."""
        if self.drawn > steps and self.generator.get_state().equal(self.states[self.drawn]):
            self.generator.set_state(self.states[steps])


class KeyedNoise:
    """A hash of the seed, the row's number and its step. Only rows that run cost anything."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device, self.offset = seed, device, 0

    def begin(self, rows: Sequence[Row], waiting_at: Collection[int]) -> None:
        keys = [(self.seed + (row.number << 32) + len(row.tokens)) % 2**63 for row in rows]
        self.keys, self.offset = torch.tensor(keys, device=self.device), 0

    def fill(self, noise: Tensor) -> None:
        TORCH.launch(_C.draw_noise, noise=noise, keys=self.keys, offset=self.offset)
        self.offset += 1

    def end(self, steps: int) -> None:
        pass
