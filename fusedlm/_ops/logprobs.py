"""Each token's log-probability and entropy: the head's loss by row, with a temperature."""

import numbers
from typing import Literal, overload

from fusedlm._ops.cross_entropy import NONE, Losses, LossOptions
from fusedlm._ops.library import library_of
from fusedlm._ops.lm_head import losses_of_head
from fusedlm._ops.operation import Arrays, ArrayT, check_ranges, reject_zero


def _check_positive(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is of type {type(value).__name__}, but must be a number")
    check_ranges(**{name: float(value)})


def check_temperature(temperature: object) -> None:
    _check_positive("temperature", temperature)


def logprob_options(
    temperature: float, ignore_index: int, softcap: float | None = None, logit_scale: float = 1.0, argmax: bool = False
) -> LossOptions:
    """Dividing `cap * tanh(scale * logits / cap)` by the temperature divides both the cap and the scale."""
    check_temperature(temperature)
    # The kernels check these two as well, but would quote the quotients.
    _check_positive("logit_scale", logit_scale)
    if softcap is not None:
        reject_zero("softcap", softcap)
        _check_positive("softcap", softcap)
    cap, scale = softcap and softcap / temperature, logit_scale / temperature
    return LossOptions(ignore_index, NONE, 0.0, 0.0, cap, scale, with_entropy=True, details=argmax)


def as_logprobs(losses: Losses) -> Arrays:
    """The log-probs, the entropy, and the argmax if there is one."""
    results = 0 - losses.loss, losses.entropy  # negating would give ignored rows -0.0
    return results if losses.argmax is None else (*results, losses.argmax)


@overload
def linear_logprobs(
    hidden: ArrayT,
    weight: ArrayT,
    target: ArrayT,
    bias: ArrayT | None = ...,
    *,
    temperature: float = ...,
    ignore_index: int = ...,
    softcap: float | None = ...,
    logit_scale: float = ...,
    return_argmax: Literal[False] = ...,
    memory_budget: int | None = ...,
) -> tuple[ArrayT, ArrayT]: ...
@overload
def linear_logprobs(
    hidden: ArrayT,
    weight: ArrayT,
    target: ArrayT,
    bias: ArrayT | None = ...,
    *,
    temperature: float = ...,
    ignore_index: int = ...,
    softcap: float | None = ...,
    logit_scale: float = ...,
    return_argmax: Literal[True],
    memory_budget: int | None = ...,
) -> tuple[ArrayT, ArrayT, ArrayT]: ...
def linear_logprobs(
    hidden: ArrayT,
    weight: ArrayT,
    target: ArrayT,
    bias: ArrayT | None = None,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    return_argmax: bool = False,
    memory_budget: int | None = None,
) -> tuple[ArrayT, ...]:
    """`(log_probs, entropy)` of `softmax((hidden @ weight.T + bias) / temperature)`, in bounded memory.

    `hidden` is [..., width], `weight` [vocab, width] and `target` [...], already shifted. Both results are float32
    [...] and differentiable; `log_probs` is that of each row's target.

    Args:
        ignore_index: rows with this target get zero for both, and no gradient.
        softcap, logit_scale: as in `cross_entropy`. They apply before the temperature.
        return_argmax: also returns each row's likeliest token, or -1 if it is ignored, in target's dtype.
        memory_budget: as in `linear_cross_entropy`.
    """
    library = library_of("hidden", hidden)
    options = logprob_options(temperature, ignore_index, softcap, logit_scale, return_argmax)
    return as_logprobs(losses_of_head(library, options, hidden, weight, bias, target, memory_budget=memory_budget))
