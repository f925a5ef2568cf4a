"""Runs a module on each document of a packed batch, and puts the results back in the batch's shape.

Ranks that exchange weights or gradients must each call a module once, whatever their batches hold. There the documents
run together instead, as the rows of a batch that is padded on the right.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fusedlm._hf.documents import caches

Inputs = dict[str, Any]

MASK, POSITIONS = "attention_mask", "position_ids"
# How collators describe the documents of the whole batch.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_PER_ROW = ("encoder_hidden_states", "encoder_attention_mask")
_OF_THE_LOSS = ("num_items_in_batch", "shift_labels")


def refusal(module: nn.Module, reason: str) -> str:
    return (
        f"fusedlm cannot keep the documents of this packed batch apart in {type(module).__name__}: {reason}. "
        "Give each document a row of its own."
    )


def has_boundaries(inputs: Inputs) -> bool:
    return any(inputs.get(name) is not None for name in _BOUNDARIES)


def without_boundaries(inputs: Inputs) -> Inputs:
    """For a module that is told its documents in another way. No cache could hold their states."""
    return {name: None if name in caches.NAMES else x for name, x in inputs.items() if name not in _BOUNDARIES}


class Documents:
    """The documents of a stack's [rows, length] batch, in order. Padding belongs to the document that it adjoins."""

    def __init__(self, is_start: Tensor, stack: nn.Module, together: bool) -> None:
        """Waits for the device."""
        (self.rows, self.length), self.stack, self.together = is_start.shape, stack, together
        self.restarts = is_start
        bounds = {*is_start.flatten().nonzero()[:, 0].tolist(), *range(0, is_start.numel() + 1, self.length)}
        pairs = list(itertools.pairwise(sorted(bounds)))
        self.lengths = [stop - start for start, stop in pairs]
        self.spans = [(*divmod(a, self.length), a % self.length + b - a) for a, b in pairs]  # row, start and stop

    def error(self, obstacle: str) -> ValueError:
        return ValueError(refusal(self.stack, f"each has to run on its own, and {obstacle}"))

    def split(self, x: Tensor) -> list[Tensor]:
        """[rows, length, ...] as the batch of each run."""
        pieces = x.expand(self.rows, *x.shape[1:]).flatten(0, 1).split(self.lengths)
        return [pad_sequence(list(pieces), batch_first=True)] if self.together else [piece[None] for piece in pieces]

    def join(self, results: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        rows = results[0].unbind() if self.together else [result.squeeze(0) for result in results]
        pieces = [row[:length] for row, length in zip(rows, self.lengths, strict=True)]
        return torch.cat(pieces).unflatten(0, (self.rows, self.length))

    def calls(self, inputs: Inputs) -> list[Inputs]:
        """The arguments of each run, without a cache."""
        pieces = {name: iter(self._pieces(name, value)) for name, value in without_boundaries(inputs).items()}
        runs = range(1 if self.together else len(self.spans))
        return [{name: next(each) for name, each in pieces.items()} for _ in runs]

    def _pieces(self, name: str, value: Any) -> Any:
        if isinstance(value, dict) and name == MASK:
            by_kind = [self._pieces(name, mask) for mask in value.values()]
            return (dict(zip(value, masks, strict=True)) for masks in zip(*by_kind, strict=False))
        if isinstance(value, tuple) and name == "position_embeddings":
            return zip(*(self._pieces(name, table) for table in value), strict=False)
        if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
            raise self.error(f"its argument `{name}` cannot be divided among them")
        if not isinstance(value, Tensor) or not value.dim() or name in _OF_THE_LOSS:
            return itertools.repeat(value)

        if name in _PER_ROW and len(value) == self.rows:
            rows = [row for row, _, _ in self.spans]
            return [value[rows]] if self.together else [value[row : row + 1] for row in rows]
        if name == POSITIONS and value.dim() == 3:
            return [piece.permute(2, 0, 1) for piece in self.split(value.permute(1, 2, 0))]
        if name == MASK and value.dim() == 4 and value.shape[2:] == (self.length,) * 2 and not self.together:
            value = value.expand(self.rows, -1, -1, -1)
            return [value[row : row + 1, :, start:stop, start:stop] for row, start, stop in self.spans]
        if name == "cache_position" and value.shape == (self.length,):
            return [value[:length] for length in ([max(self.lengths)] if self.together else self.lengths)]
        if value.shape[:2] in ((self.rows, self.length), (1, self.length)) and (name != MASK or value.dim() == 2):
            return self.split(value)
        raise self.error(f"its argument `{name}`, of shape {list(value.shape)}, cannot be divided among them")

    def merge(self, name: str, results: list[Any]) -> Any:
        """One field of the runs' outputs, as a run on the whole batch would have shaped it."""
        first = results[0]
        if caches.is_cache(results[-1]) or first is None or name == "state":
            return results[-1]
        if isinstance(first, (tuple, list)):
            return type(first)(self.merge(name, list(each)) for each in zip(*results, strict=True))
        if isinstance(first, dict):
            return {key: self.merge(name, [result[key] for result in results]) for key in first}
        if name == "pooler_output":  # of a row's first token
            return torch.cat(results)[[index for index, (_, start, _) in enumerate(self.spans) if start == 0]]

        shapes = [(len(self.spans), max(self.lengths))] if self.together else [(1, length) for length in self.lengths]

        def all_have(matches: Callable[[torch.Size, int, int], bool]) -> bool:
            pairs = zip(results, shapes, strict=True)
            return all(isinstance(x, Tensor) and x.dim() > 1 and matches(x.shape, *shape) for x, shape in pairs)

        if name == "attentions" and all_have(lambda shape, rows, length: shape[2:] == (length, length)):
            return self._on_the_diagonal(results[0].unbind() if self.together else [x.squeeze(0) for x in results])
        if name != "cross_attentions" and all_have(lambda shape, *batch: shape[:2] == batch):
            return self.join(results)
        if all_have(lambda shape, *batch: shape[:3:2] == batch):  # [rows, heads, tokens, ...]
            return self.join([x.transpose(1, 2) for x in results]).transpose(1, 2)
        if all_have(lambda shape, rows, length: shape[0] == rows * length):  # as a router's logits are
            rows = [x.unflatten(0, shape) for x, shape in zip(results, shapes, strict=True)]
            return self.join(rows).flatten(0, 1)
        raise self.error(f"its output `{name}` does not have an entry for each token")

    def _on_the_diagonal(self, weights: Any) -> Tensor:
        whole = weights[0].new_zeros(self.rows, len(weights[0]), self.length, self.length)
        for (row, start, stop), block in zip(self.spans, weights, strict=True):
            whole[row, :, start:stop, start:stop] = block[:, : stop - start, : stop - start]
        return whole

    def run_stack(self, forward: Callable[..., Any], inputs: Inputs) -> Any:
        """Returns a ModelOutput. Only the last run makes a cache, so that the output has one if it should."""
        if self.together and inputs.get(MASK) is None:
            device = next(value for value in inputs.values() if isinstance(value, Tensor)).device
            inputs = inputs | {MASK: torch.ones(self.rows, self.length, dtype=torch.long, device=device)}
        *earlier, last = self.calls(inputs | {"return_dict": True})
        outputs = [forward(**call | {"use_cache": False}) for call in earlier] + [forward(**last)]
        fields = {name: self.merge(name, [output.get(name) for output in outputs]) for name in outputs[-1]}
        return dataclasses.replace(outputs[-1], **fields)
