"""transformers' logits processors as options of the sampler."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from fusedlm._engine.sampler import BANNED, SEEN, STOP, Options, Sampling
from fusedlm._fallback import require

# In the kernel's order, which is transformers': each processor's option, and the attribute that holds it.
_PROCESSORS = {
    transformers.RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty"),
    transformers.MinLengthLogitsProcessor: ("min_tokens", "min_length"),
    transformers.MinNewTokensLengthLogitsProcessor: ("min_tokens", "min_new_tokens"),
    transformers.SuppressTokensLogitsProcessor: ("", ""),  # which marks tokens
    transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
    transformers.TopKLogitsWarper: ("top_k", "top_k"),
    transformers.TopPLogitsWarper: ("top_p", "top_p"),
    transformers.MinPLogitsWarper: ("min_p", "min_p"),
}
_MARKS = {transformers.RepetitionPenaltyLogitsProcessor: SEEN, transformers.SuppressTokensLogitsProcessor: BANNED}
_LONGEST_UNSTABLE_SORT = 32  # on CUDA. Beyond it torch's sort orders ties as the kernel does; on a CPU it does not.
_USUAL = {"filter_value": -math.inf, "min_tokens_to_keep": 1}


def stop_tokens(owner: Any) -> set[int]:
    return set(owner.eos_token_id.flatten().tolist())


def _options_of(processors: Sequence[Any], prompt_length: int, stops: set[int]) -> Options:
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
        if not option:
            continue
        value = getattr(processor, attribute)
        if option == "min_tokens":
            require(stop_tokens(processor) == stops, f"its {name} bans other tokens than those that stop it")
            value = max(options[option], value + getattr(processor, "prompt_length_to_skip", 0) - prompt_length)
        options[option] = value
    return Options(**options)


def sampling_of(processors: Any, stops: set[int], is_random: bool, pad: int, input_ids: Tensor, vocab: int) -> Sampling:
    options, top_p = _options_of(processors, input_ids.size(1), stops), None
    marks = input_ids.new_zeros(len(input_ids), vocab, dtype=torch.uint8)
    marks[:, [token for token in stops if 0 <= token < vocab]] = STOP  # no other is ever sampled
    sorts = options.top_p < 1 and (not input_ids.is_cuda or vocab <= _LONGEST_UNSTABLE_SORT)
    for processor in processors:  # releases differ on which tokens count, so ask
        if sorts and type(processor) is transformers.TopPLogitsWarper:
            top_p = functools.partial(processor, input_ids)
        if mark := _MARKS.get(type(processor)):
            marks |= mark * (processor(input_ids.long(), torch.ones_like(marks, dtype=torch.float32)) != 1).byte()
    return Sampling(options._replace(pad_token=pad), marks, bool(is_random), top_p)
