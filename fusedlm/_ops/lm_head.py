"""The language-model head fused with its loss, and the choice of how to spend memory on it."""

import enum
import math
from typing import Any

from fusedlm import _C
from fusedlm._fallback import UnsupportedValueError, require
from fusedlm._ops.cross_entropy import (
    DETAILS,
    NONE,
    REQUESTS,
    RESULTS,
    SUM,
    Losses,
    LossOptions,
    empty_losses,
    loss_options,
    stock_losses,
)
from fusedlm._ops.library import library_of
from fusedlm._ops.operation import Array, ArrayT, Library, Named, Needs, Operation, Pass, named

_SMALLEST_DEFAULT_BUDGET = 2 << 30
# GEMMs over this many rows run at full speed, and hide a pass over the float32 sum of the weight's gradient.
_AMPLE_ROWS = 4096
_ROWS_WITHOUT_SUM = 2048  # enough where the weight is frozen
_WIDE = 2048  # from this width on, half as many rows still give dhidden's GEMM a tile for each SM
# With fewer rows in a chunk, each chunk's pass over the weight and its sum costs more than a fourth GEMM would.
_FEWEST_ROWS = 512
_OPERANDS = "hidden", "weight", "bias", "lora_hidden", "lora_weight"


class Plan(enum.Enum):
    """What the forward pass leaves for the backward pass. fusedlm/loss.h says what each costs."""

    KEEP = "the gradient of all the logits"
    ACCUMULATE = "the inputs' gradients, summed in float32 over chunks of rows"
    HALVE = "the same over two chunks, so that the weight's can be summed in bfloat16"
    RECOMPUTE = "nothing"


def _padded(vocab: int) -> int:
    return (vocab + _C.LOGITS_ALIGNMENT - 1) // _C.LOGITS_ALIGNMENT * _C.LOGITS_ALIGNMENT


def _vocab(given: Named) -> int:
    return given.get("outputs") or given["weight"].shape[0]


def choose_plan(
    needs: Needs, hidden: Array, vocab: int, by_row: bool, memory_budget: int | None, is_expanded: bool = False
) -> tuple[Plan, int]:
    """The fastest plan within the budget, and the bytes that it leaves for a chunk of logits.

    `is_expanded`: the weight is packed or cast, and so each chunk costs two passes over it.
    """
    rows, width = math.prod(hidden.shape[:-1]), hidden.shape[-1] if hidden.ndim else 0
    row_bytes = _padded(vocab) * hidden.dtype.itemsize
    ample_bytes = (_AMPLE_ROWS if "weight" in needs else _ROWS_WITHOUT_SUM) * row_bytes
    dhidden_bytes, dweight_bytes = 4 * rows * width, 4 * vocab * width
    budget = memory_budget or max(_SMALLEST_DEFAULT_BUDGET, dweight_bytes + dhidden_bytes + ample_bytes)
    beside_dhidden = budget - dhidden_bytes if "hidden" in needs else budget

    if needs and not by_row:
        # A frozen head has no large sum, so chunks cost it no time and save memory.
        if "weight" not in needs and beside_dhidden >= _FEWEST_ROWS * row_bytes:
            ample_bytes //= 1 if is_expanded or width < _WIDE else 2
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


def _planned(library: Library, needs: Needs, given: Named) -> tuple[Plan, list[str], Named]:
    """The plan, the operands whose gradients are needed, and the arguments that both passes derive."""
    wanted = [name for name in _OPERANDS if name in needs or (name == "weight" and "master" in needs)]
    # These are served only by rebuilding the logits.
    by_row = (given["reduction"] == NONE and not given["is_averaged"]) or given["class_weight"] is not None
    is_expanded = bool(given.get("outputs")) or given["weight"].dtype != given["hidden"].dtype
    plan, chunk_bytes = choose_plan(wanted, given["hidden"], _vocab(given), by_row, given["memory_budget"], is_expanded)
    return plan, wanted, {"chunk_bytes": max(chunk_bytes, 1), "allow_tf32": library.allows_tf32(given["hidden"])}


def _outputs(library: Library, needs: Needs, given: Named) -> Named:
    hidden, weight = given["hidden"], given["weight"]
    plan, wanted, arguments = _planned(library, needs, given)
    arguments |= empty_losses(library, given, hidden)
    if plan is Plan.KEEP:
        shape = math.prod(hidden.shape[:-1]), _padded(_vocab(given))
        arguments["dlogits"] = library.empty(hidden, shape, hidden.dtype)
    elif plan is not Plan.RECOMPUTE:
        for name in wanted:
            dtype = weight.dtype if plan is Plan.HALVE and name == "weight" else library.float32
            arguments[f"d{name}_sum"] = library.empty_like(given[name], dtype)
    return arguments


def _as_sum(library: Library, given: Named) -> Named:
    """The backward pass of losses that were expected to be averaged. Waits for the device, to learn if they were."""
    dloss, dentropy = given["dloss"], given["dentropy"]
    if type(dloss) is library.array_type:  # and no fake
        live = dloss[given["target"] != given["ignore_index"]]
        if len(live) and (live == live[0]).all() and (dentropy is None or not dentropy.any()):
            return {"reduction": SUM, "dloss": live[0], "dentropy": None}
    return dict.fromkeys(("dlogits", *(f"d{name}_sum" for name in _OPERANDS))) | {"is_averaged": False}


def _gradients(library: Library, needs: Needs, given: Named) -> Named:
    if given["is_averaged"]:
        given |= _as_sum(library, given)
    _, wanted, arguments = _planned(library, needs, given)
    for name in wanted:
        dtype = library.float32 if name == "weight" and "master" in needs else None
        arguments[f"d{name}"] = library.empty_like(given[name], dtype)
    return arguments


def _reference(hidden: Array, weight: Array, bias: Array | None, master: Array | None, **rest: Any) -> Losses:
    import torch.nn.functional as F

    require(not rest.get("format"), "a packed weight needs the kernels")
    weight = weight if master is None else master.to(weight.dtype)
    logits = F.linear(hidden, weight.to(hidden.dtype) if rest["cast_weight"] else weight, bias)
    if rest.get("lora_weight") is not None:
        logits = logits + F.linear(rest["lora_hidden"], rest["lora_weight"])
    options = LossOptions(*[rest[name] for name in LossOptions._fields])
    return stock_losses(options, logits, rest["target"], rest["class_weight"])


# `master` is the float32 weight that autocast has cast, and takes the gradient without that rounding.
_HEAD = Operation(
    "head",
    Pass("head_forward", _outputs, master="Tensor", memory_budget="int", is_averaged="bool", **REQUESTS),
    Pass("head_backward", _gradients, memory_budget="int", is_averaged="bool"),
    RESULTS,
    _reference,
    DETAILS,
    gradients={"master": "dweight"},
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
    is_averaged: bool = False,
    lora: tuple[Array, Array] | None = None,
    packed: Any = None,
) -> Losses:
    """`losses_of_logits` for the logits `hidden @ weight.T + bias`.

    `is_averaged`: the caller will probably weigh the rows' losses alike. That saves a GEMM if so, and else wastes two.
    `lora`: a second input and weight in the GEMMs' dtype, whose product is added to the logits.
    `packed`: the packed Weight, if `weight` is the data of one. There is no reference for that.
    """
    library.require("weight", weight)
    if options.details:
        library.require("target", target)
    if weight.ndim != 2:
        raise UnsupportedValueError(f"weight has shape {list(weight.shape)}, but must have shape [vocab, width]")
    if memory_budget is not None and not (isinstance(memory_budget, int) and memory_budget > 0):
        raise ValueError(f"memory_budget is {memory_budget!r}, but must be a positive int (bytes) or None")
    dtype = library.autocast_dtype(hidden)
    given = {"target": target, "class_weight": class_weight, "master": None, "cast_weight": False}
    if lora:
        given["lora_hidden"], given["lora_weight"] = lora
    if packed:
        given |= named(packed.packing) | {"format": packed.format, "scales": packed.scales}
    elif dtype is not None and not weight.requires_grad:  # the kernels cast it, a slice at a time
        given["cast_weight"] = True
    elif weight.dtype == library.float32 and dtype not in (None, library.float32):
        given["master"], weight = weight, library.cast(weight.detach(), dtype)
    else:
        weight = library.autocast(weight)[0]
    hidden, bias = library.autocast(hidden, bias)
    given |= {"hidden": hidden, "weight": weight, "bias": bias, **named(options), "memory_budget": memory_budget}
    return Losses(*library.run(_HEAD, given | {"is_averaged": is_averaged}))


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
    those sums and 4096 rows of logits take if that is more. A frozen head spends it on at most 2048 rows. A smaller
    budget costs time, not accuracy.
    """
    library = library_of("hidden", hidden)
    options = loss_options(ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale, num_items_in_batch)
    loss = losses_of_head(library, options, hidden, weight, bias, target, memory_budget=memory_budget).loss
    return loss if num_items_in_batch is None else library.divide(loss, num_items_in_batch)
