"""transformers' logits processors as options of one kernel, and that kernel's state. generation.h has its contract."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from fusedlm import _C
from fusedlm._hf.generate.stack import require
from fusedlm._ops.torch_library import TORCH

SEEN, STOP = 1, 2  # a token's marks
RUNNING, FINISHED, INVALID = range(3)  # a row's status

# In the kernel's order, which is transformers': each processor's option, and the attribute that holds it.
_PROCESSORS = {
    transformers.RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty"),
    transformers.MinLengthLogitsProcessor: ("min_tokens", "min_length"),
    transformers.MinNewTokensLengthLogitsProcessor: ("min_tokens", "min_new_tokens"),
    transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
    transformers.TopKLogitsWarper: ("top_k", "top_k"),
    transformers.TopPLogitsWarper: ("top_p", "top_p"),
    transformers.MinPLogitsWarper: ("min_p", "min_p"),
}
_USUAL = {"filter_value": -math.inf, "min_tokens_to_keep": 1}


class Options(NamedTuple):
    logit_scale: float = 1.0
    softcap: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    pad_token: int = 0


def stop_tokens(owner: Any) -> set[int]:
    return set(owner.eos_token_id.flatten().tolist())


def options_of(processors: Sequence[Any], prompt_length: int, stops: set[int]) -> Options:
    options: dict[str, Any] = {"min_tokens": 0}
    later = iter(_PROCESSORS)
    for processor in processors:
        name = type(processor).__name__
        require(type(processor) in later, f"it was given a {name}")
        for setting, usual in _USUAL.items():
            require(getattr(processor, setting, usual) == usual, f"its {name} has a {setting}")
        if (ignored := getattr(processor, "prompt_ignore_length", None)) is not None:
            require(torch.as_tensor(ignored).max() <= prompt_length, f"its {name} ignores more than the prompt")
        option, attribute = _PROCESSORS[type(processor)]
        value = getattr(processor, attribute)
        if option == "min_tokens":
            require(stop_tokens(processor) == stops, f"its {name} bans other tokens than those that stop it")
            value = max(options[option], value + getattr(processor, "prompt_length_to_skip", 0) - prompt_length)
        options[option] = value
    return Options(**options)


class Sampler:
    def __init__(self, processors: Any, stops: set[int], config: Any, input_ids: Tensor, vocab: int) -> None:
        options = options_of(processors, input_ids.size(1), stops)
        batch, pad = len(input_ids), config._pad_token_tensor
        self.options = options._replace(pad_token=0 if pad is None else int(pad))
        self.state = input_ids.new_zeros(3, batch, dtype=torch.int64)
        self.tokens, self.statuses, self.counts = self.state
        self.marks = input_ids.new_zeros(batch, vocab, dtype=torch.uint8)
        if options.repetition_penalty != 1:  # releases differ on which of the prompt's tokens count, so ask
            self.marks[processors[0](input_ids.long(), torch.ones_like(self.marks, dtype=torch.float32)) != 1] = SEEN
        for token in stops:
            if 0 <= token < vocab:  # no other is ever drawn
                self.marks[:, token] |= STOP

        reports = config.return_dict_in_generate
        wanted = config.do_sample, reports and config.output_logits, reports and config.output_scores
        self.noise, self.logits, self.scores = (
            torch.empty_like(self.marks, dtype=torch.float32) if wants else None for wants in wanted
        )
        is_random = config.do_sample and input_ids.is_cuda
        self.generator = torch.cuda.default_generators[input_ids.get_device()] if is_random else None
        self.offsets = 0, 0  # of that generator, before and after the latest noise

    def restart(self, drawn: int, **transform: float) -> tuple[Any, ...]:
        """The kernel's arguments, for counts that start again from zero after `drawn` tokens."""
        self.counts.zero_()
        options = self.options._replace(min_tokens=self.options.min_tokens - drawn, **transform)  # type: ignore[arg-type]
        return *options, self.noise, self.marks, self.state, self.logits, self.scores

    def renew_noise(self) -> None:
        """torch.multinomial draws the same, so a seed gives the tokens that it gives in transformers' loop."""
        if self.noise is None:
            return
        before = self._offset()
        self.noise.exponential_()
        self.offsets = before, self._offset()

    def take_back_noise(self) -> None:
        """For a step that a GPU ran ahead in vain: rewinds the generator, unless others have drawn from it since."""
        if self.generator is not None and self._offset() == self.offsets[1]:
            self.generator.set_offset(self.offsets[0])

    def _offset(self) -> int:
        return 0 if self.generator is None else self.generator.get_offset()

    def draw_first(self, logits: Tensor) -> None:
        self.renew_noise()
        names = *Options._fields, "noise", "marks", "state", "logits", "scores"
        TORCH.launch(_C.draw, products=logits, **dict(zip(names, self.restart(0), strict=True)))
