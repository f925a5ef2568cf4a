"""Cross-entropy of given logits, and what it shares with the fused head."""

import math
from functools import partial
from typing import Any, NamedTuple

from fusedlm._fallback import UnsupportedValueError
from fusedlm._ops.library import library_of
from fusedlm._ops.operation import (
    Array,
    ArrayT,
    Library,
    Named,
    Operation,
    Pass,
    code_of,
    named,
    reject_zero,
    widened,
)

NONE, SUM, MEAN = range(3)
_REDUCTIONS = {"none": NONE, "sum": SUM, "mean": MEAN}


class LossOptions(NamedTuple):
    ignore_index: int
    reduction: int
    label_smoothing: float
    z_loss: float
    softcap: float | None
    logit_scale: float
    token_scaling: bool = False
    # The kernels take the fields above, and are asked for these by being given somewhere to write.
    with_entropy: bool = False
    details: bool = False


REQUESTS: Named = {"with_entropy": "bool", "details": "bool"}
RESULTS, DETAILS = {"loss": "dloss", "entropy": "dentropy"}, ("argmax", "stats")
LARGEST, LOG_SUM, LOG_PROB, _ENTROPY, _MASS, _FACTOR = _STATS = range(6)  # the columns of `stats`: fl_row_stats


class Losses(NamedTuple):
    """What both loss operations give. `LossOptions` asks for all but the first; the last two have no gradient."""

    loss: Array
    entropy: Array
    argmax: Array
    stats: Array


def loss_options(
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    logit_scale: float,
    num_items_in_batch: object,
) -> LossOptions:
    """With `num_items_in_batch` these ask for the sum, which the caller divides."""
    code = code_of("reduction", reduction, _REDUCTIONS)
    reject_zero("softcap", softcap)
    if num_items_in_batch is not None:
        if code == NONE:
            raise ValueError("reduction is 'none', but must be 'mean' or 'sum' when num_items_in_batch is given")
        if math.prod(shape := getattr(num_items_in_batch, "shape", ())) != 1:
            raise UnsupportedValueError(f"num_items_in_batch has shape {list(shape)}, but must be one number")
        code = SUM
    return LossOptions(ignore_index, code, label_smoothing, z_loss, softcap, logit_scale)


def empty_losses(library: Library, given: Named, rows: Array) -> Named:
    leading = rows.shape[:-1]
    return {
        "loss": library.empty(rows, leading if given["reduction"] == NONE else (), library.float32),
        "entropy": library.empty(rows, leading, library.float32) if given["with_entropy"] else None,
        "argmax": library.empty_like(given["target"]) if given["details"] else None,
        "stats": library.empty(rows, (math.prod(leading), len(_STATS)), library.float32),
    }


def stock_losses(options: LossOptions, logits: Array, target: Array, class_weight: Array | None = None) -> Losses:
    import torch
    import torch.nn.functional as F

    z = widened(logits).reshape(-1, logits.shape[-1])
    if options.logit_scale != 1:
        z = z * options.logit_scale
    if options.softcap:
        z = options.softcap * torch.tanh(z / options.softcap)
    labels, log_p = target.long().flatten(), z.log_softmax(-1)
    live = labels != options.ignore_index
    surprise = partial(F.nll_loss, log_p, labels, ignore_index=options.ignore_index, reduction="none")

    losses = surprise(weight=None if class_weight is None else class_weight.to(z.dtype))
    if options.label_smoothing:
        spread = -(log_p if class_weight is None else log_p * class_weight).mean(-1)
        losses = losses.lerp(torch.where(live, spread, 0), options.label_smoothing)
    if options.z_loss:
        losses = losses + torch.where(live, options.z_loss * z.logsumexp(-1).square(), 0)
    if options.token_scaling:
        losses = losses * torch.exp(-surprise().detach())
    if options.reduction == NONE:
        loss = losses.reshape(target.shape)
    else:
        loss = losses.sum() / live.sum() if options.reduction == MEAN else losses.sum()

    entropy = argmax = stats = None
    if options.with_entropy:
        terms = log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)
        entropy = torch.where(live, -terms.sum(-1), 0).reshape(target.shape)
    if options.details:
        largest, first = z.detach().max(-1)
        argmax = torch.where(live, first, -1).to(target.dtype).reshape(target.shape)
        columns = largest, z.logsumexp(-1) - largest, -surprise()  # those that Python reads
        stats = torch.where(live[:, None], torch.stack(columns, -1).detach(), 0)
    return Losses(loss, entropy, argmax, stats)


def _reference(logits: Array, target: Array, class_weight: Array | None, **options: Any) -> Losses:
    return stock_losses(LossOptions(**options), logits, target, class_weight)


_CROSS_ENTROPY = Operation(
    "cross_entropy",
    Pass("cross_entropy_forward", lambda library, _, given: empty_losses(library, given, given["logits"]), **REQUESTS),
    Pass("cross_entropy_backward", lambda library, _, given: {"dlogits": library.empty_like(given["logits"])}),
    RESULTS,
    _reference,
    DETAILS,
)


def losses_of_logits(
    library: Library, options: LossOptions, logits: Array, target: Array, class_weight: Array | None = None
) -> Losses:
    """`cross_entropy` with all that its kernels offer. `class_weight` is float32, and must not need a gradient."""
    if options.details:
        library.require("target", target)
    given = {"logits": logits, "target": target, "class_weight": class_weight, **named(options)}
    return Losses(*library.run(_CROSS_ENTROPY, given))


def cross_entropy(
    logits: ArrayT,
    target: ArrayT,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    num_items_in_batch: float | ArrayT | None = None,
) -> ArrayT:
    """The float32 cross-entropy of logits [..., vocab] against integer labels [...].

    Args:
        ignore_index: rows with this label have no loss and no gradient, and do not count in the mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: the share of the target's probability that is spread over the whole vocabulary.
        z_loss: adds `z_loss * logsumexp(logits)²` to each row's loss.
        softcap: logits become `softcap * tanh(logits / softcap)`, after `logit_scale`.
        logit_scale: multiplies the logits.
        num_items_in_batch: the result is the summed loss over this count, as gradient accumulation needs.
    """
    library = library_of("logits", logits)
    options = loss_options(ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale, num_items_in_batch)
    loss = losses_of_logits(library, options, logits, target).loss
    return loss if num_items_in_batch is None else library.divide(loss, num_items_in_batch)
