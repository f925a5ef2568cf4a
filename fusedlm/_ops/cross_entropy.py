"""Cross-entropy of given logits, and what it shares with the fused head."""

from __future__ import annotations

import math
from typing import NamedTuple

from fusedlm import _C
from fusedlm._ops.library import Library, library_of
from fusedlm._ops.operation import Array, Arrays, ArrayT, Needs, Operation, code_of, reject_zero

NONE, SUM, MEAN = range(3)
_REDUCTIONS = {"none": NONE, "sum": SUM, "mean": MEAN}


class LossOptions(NamedTuple):
    ignore_index: int
    reduction: int
    label_smoothing: float
    z_loss: float
    softcap: float  # 0 for none
    logit_scale: float
    token_scaling: bool = False
    # The kernels take the fields above, and are asked for these by being given somewhere to write.
    entropy: bool = False
    details: bool = False


KERNEL_OPTIONS = LossOptions._fields.index("entropy")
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
            raise ValueError(f"num_items_in_batch has shape {list(shape)}, but must be one number")
        code = SUM
    return LossOptions(ignore_index, code, label_smoothing, z_loss, softcap or 0.0, logit_scale)


def empty_losses(
    library: Library, options: LossOptions, rows: Array, target: Array
) -> tuple[Array, Array, Array, Array]:
    leading = rows.shape[:-1]
    return (
        library.empty(rows, leading if options.reduction == NONE else (), library.float32),
        library.empty(rows, leading, library.float32) if options.entropy else None,
        library.empty_like(target) if options.details else None,
        library.empty(rows, (math.prod(leading), len(_STATS)), library.float32),
    )


def _forward(
    library: Library, options: LossOptions, needs: Needs, logits: Array, target: Array, class_weight: Array | None
) -> tuple[Array, Array | None, Array | None, Array]:
    outputs = empty_losses(library, options, logits, target)
    library.launch(_C.cross_entropy_forward, logits, target, class_weight, *options[:KERNEL_OPTIONS], *outputs)
    return outputs


def keep_stats_and_inputs(tensors: Arrays, outputs: Arrays) -> Arrays:
    """With whatever follows the statistics among the outputs."""
    return *outputs[3:], *tensors


def _backward(
    library: Library,
    options: LossOptions,
    needs: Needs,
    dloss: Array,
    dentropy: Array | None,
    stats: Array,
    logits: Array,
    target: Array,
    class_weight: Array | None,
) -> tuple[Array]:
    dlogits = library.empty_like(logits)
    inputs = logits, target, class_weight, *options[:KERNEL_OPTIONS]
    library.launch(_C.cross_entropy_backward, dloss, dentropy, stats, *inputs, dlogits)
    return (dlogits,)


_CROSS_ENTROPY = Operation(
    "cross_entropy",
    LossOptions,
    _forward,
    results=2,
    details=2,
    keep=keep_stats_and_inputs,
    backward=_backward,
    gradients=(0,),
)


def losses_of_logits(
    library: Library, options: LossOptions, logits: Array, target: Array, class_weight: Array | None = None
) -> Losses:
    """`cross_entropy` with all that its kernels offer. `class_weight` is float32, and must not need a gradient."""
    if options.details:
        library.require("target", target)
    return Losses(*library.run(_CROSS_ENTROPY, options, logits, target, class_weight))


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
