"""A stack and the DynamicCache that transformers' prefill has filled, as a Decoder's model."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm._engine.cache import Recurs
from fusedlm._engine.decoder import RECURRENT_INPUTS, Store
from fusedlm._hf.generate.weights import Weights


class Dense:
    """`mask` and `positions` include the next token."""

    def __init__(self, weights: Weights, cache: Any, batch: int, mask: Tensor | None, positions: Tensor | None) -> None:
        weights.take()
        self.weights, self.cache, self.batch, self.mask = weights, cache, batch, mask
        self.embedding, self.logit_transform = weights.embedding, weights.logit_transform
        self.seeds, self.generator = weights.seeds, weights.generator
        positions = positions if positions is None or positions.dim() == 2 else positions[-1]  # RoPE's axes agree
        self.position: Any = int(cache.get_seq_length()) if positions is None else positions[:, -1:]

    def _positions(self, start: int, end: int) -> Tensor:
        return self.position + torch.arange(start, end, device=self.embedding.device)[None]

    def ends(self, start: int, end: int) -> dict[str, Any]:
        return self.weights.ends(self._positions(start, end).expand(self.batch, -1))

    def halves(self, start: int, end: int, stores: list[Store]) -> Iterator[dict[str, Any]]:
        mask = None if self.mask is None else F.pad(self.mask.bool(), (0, end - 1), value=True)
        zeros = functools.cache(lambda heads, dim: self.embedding.new_zeros(self.batch, heads, end - start, dim))

        def inputs_of(slot: int) -> dict[str, Any]:
            if isinstance(mixer := self.weights.mixers[slot], Recurs):
                return _recurrent_inputs(self.cache.layers[slot], stores)
            inputs = self._kv_inputs(slot, zeros(mixer.kv_heads, mixer.dim), stores)
            return inputs | {"key_mask": None if mask is None else mask[:, -inputs["k_cache"].size(1) :]}

        halves = self.weights.halves(self._positions(start, end), inputs_of, self.batch)
        return ({"halves": each} for _, each in halves)

    def _kv_inputs(self, slot: int, room: Tensor, stores: list[Store]) -> dict[str, Any]:
        """The entry becomes a view of the buffers, so that its tokens are not held twice."""
        cache, entry = self.cache, self.cache.layers[slot]
        length, dtypes = entry.keys.size(2), (entry.keys.dtype, entry.values.dtype)  # under autocast, RoPE widens keys
        keys, values = (torch.cat((old, room), 2).to(room.dtype) for old in (entry.keys, entry.values))
        entry.keys, entry.values = keys.narrow(2, 0, length), values.narrow(2, 0, length)

        def store(steps: int) -> None:
            cache.update(keys.narrow(2, length, steps), values.narrow(2, length, steps), slot)
            entry.keys, entry.values = map(Tensor.to, (entry.keys, entry.values), dtypes)

        stores.append(store)
        return {"k_cache": keys.transpose(1, 2), "v_cache": values.transpose(1, 2)}


def _recurrent_inputs(entry: Any, stores: list[Store]) -> dict[str, Any]:
    """Steps alternate between two copies of each state, so a step that is interrupted or unwanted leaves no trace."""
    conv_state, state = (getattr(entry, name)[0] for name in RECURRENT_INPUTS)
    copies = torch.stack([conv_state] * 2), torch.stack([state.float()] * 2)

    def store(steps: int) -> None:
        conv_state.copy_(copies[0][steps % 2])
        state.copy_(copies[1][steps % 2])
        if hasattr(entry, "cumulative_length_linear"):
            entry.cumulative_length_linear.add_(steps)

    stores.append(store)
    return dict(zip(RECURRENT_INPUTS, copies, strict=True))
