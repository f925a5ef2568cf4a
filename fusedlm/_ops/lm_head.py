"""The language-model head fused with its loss, and the choice of how to spend memory on it."""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

from fusedlm import _C
from fusedlm._ops.cross_entropy import (
    KERNEL_OPTIONS,
    NONE,
    Losses,
    LossOptions,
    empty_losses,
    keep_stats_and_inputs,
    loss_options,
)
from fusedlm._ops.library import Library, library_of
from fusedlm._ops.operation import Array, ArrayT, Needs, Operation

_SMALLEST_DEFAULT_BUDGET = 2 << 30
# Products over this many rows run at full speed, and hide a pass over the float32 sum of the weight's gradient.
_AMPLE_ROWS = 4096
# With fewer rows in a chunk, each chunk's pass over the weight and its sum costs more than a fourth product would.
_FEWEST_ROWS = 512


class HeadOptions(NamedTuple):
    """LossOptions, then the budget."""

    ignore_index: int
    reduction: int
    label_smoothing: float
    z_loss: float
    softcap: float
    logit_scale: float
    token_scaling: bool
    entropy: bool
    details: bool
    memory_budget: int | None


class Plan(enum.Enum):
    """What the forward pass leaves for the backward pass. fusedlm/loss.h says what each costs."""

    KEEP = "the gradient of all the logits"
    ACCUMULATE = "the inputs' gradients, summed in float32 over chunks of rows"
    HALVE = "the same over two chunks, so that the weight's can be summed in bfloat16"
    RECOMPUTE = "nothing"


def _padded(vocab: int) -> int:
    return (vocab + _C.LOGITS_ALIGNMENT - 1) // _C.LOGITS_ALIGNMENT * _C.LOGITS_ALIGNMENT


def choose_plan(options: HeadOptions, needs: Needs, hidden: Array, weight: Array) -> tuple[Plan, int]:
    """The fastest plan within the budget, and the bytes that it leaves for a chunk of logits."""
    rows, (vocab, width) = math.prod(hidden.shape[:-1]), weight.shape
    row_bytes = _padded(vocab) * hidden.dtype.itemsize
    ample_bytes = _AMPLE_ROWS * row_bytes
    dhidden_bytes, dweight_bytes = 4 * rows * width, 4 * vocab * width
    budget = options.memory_budget or max(_SMALLEST_DEFAULT_BUDGET, dweight_bytes + dhidden_bytes + ample_bytes)
    beside_dhidden = budget - dhidden_bytes if needs[0] else budget

    if options.reduction != NONE and True in needs:
        # A frozen head has no large sum, so chunks cost it no time and save memory.
        if not needs[1] and beside_dhidden >= _FEWEST_ROWS * row_bytes:
            return Plan.ACCUMULATE, min(beside_dhidden, ample_bytes)
        half_bytes = (rows + 255) // 256 * 128 * row_bytes  # chunks are multiples of 128 rows
        tall = rows >= 2 * _AMPLE_ROWS and "bfloat16" in str(hidden.dtype)
        if tall and half_bytes + dweight_bytes // 2 <= beside_dhidden:
            return Plan.HALVE, half_bytes
        if rows * row_bytes <= budget:
            return Plan.KEEP, budget
        if beside_dhidden - dweight_bytes >= _FEWEST_ROWS * row_bytes:
            return Plan.ACCUMULATE, beside_dhidden - dweight_bytes
    return Plan.RECOMPUTE, min(max(beside_dhidden, budget // 4), ample_bytes)


def _plan(
    options: HeadOptions, needs: Needs, hidden: Array, weight: Array, class_weight: Array | None
) -> tuple[Plan, int]:
    """Class weights, like losses by row, are served only by rebuilding the logits."""
    if class_weight is not None:
        options = HeadOptions(options.ignore_index, NONE, *options[2:])
    return choose_plan(options, needs, hidden, weight)


def _of_operands(needs: Needs) -> Needs:
    """For hidden, weight and bias. The weight's gradient is also needed if only its master wants one."""
    return needs[0], needs[1] or needs[3], needs[2]


def _scalars(library: Library, options: HeadOptions, chunk_bytes: int, hidden: Array) -> tuple[Any, ...]:
    return *options[:KERNEL_OPTIONS], max(chunk_bytes, 1), library.allows_tf32(hidden)


def _forward(
    library: Library,
    options: HeadOptions,
    needs: Needs,
    hidden: Array,
    weight: Array,
    bias: Array | None,
    master: Array | None,
    target: Array,
    class_weight: Array | None,
) -> tuple[Array, Array | None, Array | None, Array, Array | None, Array | None, Array | None, Array | None]:
    """`master` is the float32 weight that autocast has cast, and takes the gradient without that rounding."""
    needs = _of_operands(needs)
    plan, chunk_bytes = _plan(options, needs, hidden, weight, class_weight)
    loss, entropy, argmax, stats = empty_losses(library, LossOptions(*options[:-1]), hidden, target)
    dlogits = None
    if plan is Plan.KEEP:
        dlogits = library.empty(hidden, (stats.shape[0], _padded(weight.shape[0])), hidden.dtype)
    dtypes = library.float32, weight.dtype if plan is Plan.HALVE else library.float32, library.float32
    dhidden_sum, dweight_sum, dbias_sum = (
        library.empty_like(tensor, dtype) if needed and plan in (Plan.ACCUMULATE, Plan.HALVE) else None
        for tensor, dtype, needed in zip((hidden, weight, bias), dtypes, needs, strict=True)
    )
    outputs = loss, entropy, argmax, stats, dlogits, dhidden_sum, dweight_sum, dbias_sum
    scalars = _scalars(library, options, chunk_bytes, hidden)
    library.launch(_C.head_forward, hidden, weight, bias, target, class_weight, *scalars, *outputs)
    return outputs


def _backward(
    library: Library,
    options: HeadOptions,
    needs: Needs,
    dloss: Array,
    dentropy: Array | None,
    stats: Array,
    dlogits: Array | None,
    dhidden_sum: Array | None,
    dweight_sum: Array | None,
    dbias_sum: Array | None,
    hidden: Array,
    weight: Array,
    bias: Array | None,
    target: Array,
    class_weight: Array | None,
) -> tuple[Array | None, Array | None, Array | None]:
    dtypes, needs = (None, library.float32 if needs[3] else None, None), _of_operands(needs)
    _, chunk_bytes = _plan(options, needs, hidden, weight, class_weight)
    dhidden, dweight, dbias = (
        library.empty_like(tensor, dtype) if needed else None
        for tensor, dtype, needed in zip((hidden, weight, bias), dtypes, needs, strict=True)
    )
    saved = stats, dlogits, dhidden_sum, dweight_sum, dbias_sum
    inputs = hidden, weight, bias, target, class_weight, *_scalars(library, options, chunk_bytes, hidden)
    library.launch(_C.head_backward, dloss, dentropy, *saved, *inputs, dhidden, dweight, dbias)
    return dhidden, dweight, dbias


_HEAD = Operation(
    "head",
    HeadOptions,
    _forward,
    results=2,
    details=2,
    keep=lambda tensors, outputs: keep_stats_and_inputs(tensors[:3] + tensors[4:], outputs),  # all but `master`
    backward=_backward,
    gradients=(0, 1, 2, 1),
)


def losses_of_head(
    library: Library,
    options: LossOptions,
    hidden: Array,
    weight: Array,
    bias: Array | None,
    target: Array,
    class_weight: Array | None = None,
    memory_budget: int | None = None,
) -> Losses:
    """`losses_of_logits` for the logits `hidden @ weight.T + bias`."""
    library.require("weight", weight)
    if options.details:
        library.require("target", target)
    if weight.ndim != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}, but must have shape [vocab, width]")
    if memory_budget is not None and not (isinstance(memory_budget, int) and memory_budget > 0):
        raise ValueError(f"memory_budget is {memory_budget!r}, but must be a positive int (bytes) or None")
    is_cast = weight.dtype == library.float32 and library.autocast_dtype(hidden) not in (None, library.float32)
    operands = *library.autocast(hidden, weight.detach() if is_cast else weight, bias), weight if is_cast else None
    return Losses(*library.run(_HEAD, HeadOptions(*options, memory_budget), *operands, target, class_weight)[:4])


def linear_cross_entropy(
    hidden: ArrayT,
    weight: ArrayT,
    target: ArrayT,
    bias: ArrayT | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    num_items_in_batch: float | ArrayT | None = None,
    memory_budget: int | None = None,
) -> ArrayT:
    """`cross_entropy(hidden @ weight.T + bias, target)`, in bounded memory.

    `hidden` is [..., width], `weight` [vocab, width] and `target` [...]. The options are `cross_entropy`'s, and
    `memory_budget`: the bytes to spend on logits and on float32 sums of gradients. Its default is 2 GiB, or what
    those sums and 4096 rows of logits take if that is more. A smaller budget costs time, not accuracy.
    """
    library = library_of("hidden", hidden)
    options = loss_options(ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale, num_items_in_batch)
    loss = losses_of_head(library, options, hidden, weight, bias, target, memory_budget=memory_budget).loss
    return loss if num_items_in_batch is None else library.divide(loss, num_items_in_batch)
