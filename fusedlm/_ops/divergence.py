"""Distillation: the divergence between a student's head and a teacher's, and how to spend memory on it."""

import math
import numbers
from typing import Any

from fusedlm import _C
from fusedlm._fallback import UnsupportedTypeError, UnsupportedValueError
from fusedlm._ops.cross_entropy import MEAN, NONE, empty_losses, loss_options
from fusedlm._ops.library import library_of
from fusedlm._ops.lm_head import Plan
from fusedlm._ops.logprobs import check_temperature
from fusedlm._ops.operation import Array, Arrays, ArrayT, Library, Named, Needs, Operation, Pass, widened

_DEFAULT_ROOM = 2 << 30  # beside the sums. At a vocabulary of 152k, that holds the gradient of 4096 rows.
_FEWEST_ROWS = 256  # with fewer in a chunk, its pass over the weight's sum costs more than two more GEMMs would
_COMPARISON_FLOATS = 6  # fl_comparison
_LEAST_SCORE = -(2.0**100)
_OPERANDS = ("hidden", "weight", "bias", "teacher_hidden", "teacher_weight", "teacher_bias")


def choose_plan(
    needs: Needs, hidden: Array, weight: Array, by_row: bool, memory_budget: int | None
) -> tuple[Plan, int, int]:
    """The fastest plan within the budget, and the bytes that it leaves for a chunk's gradient and for logits."""
    rows, (vocab, width) = math.prod(hidden.shape[:-1]), weight.shape
    row_bytes = -(-vocab // _C.LOGITS_ALIGNMENT) * _C.LOGITS_ALIGNMENT * hidden.dtype.itemsize
    dhidden_bytes = 4 * rows * width if "hidden" in needs else 0
    dweight_bytes = 4 * vocab * width if "weight" in needs or "master" in needs else 0

    plans = []  # each with the bytes of its sums, and the fewest rows in a chunk
    if needs and not by_row:
        if "weight" in needs and "bfloat16" in str(hidden.dtype):
            plans.append((Plan.HALVE, dhidden_bytes + dweight_bytes // 2, (rows + 255) // 256 * 128))
        plans.append((Plan.ACCUMULATE, dhidden_bytes + dweight_bytes, _FEWEST_ROWS))
    for plan, sums, fewest in plans:
        room = memory_budget - sums if memory_budget else _DEFAULT_ROOM
        if room > 0 and room * 3 // 5 >= min(rows, fewest) * row_bytes:
            return plan, room * 3 // 5, room * 2 // 5
    room = max(memory_budget - dhidden_bytes, memory_budget // 4) if memory_budget else _DEFAULT_ROOM
    return Plan.RECOMPUTE, room // 2, room // 2


def _planned(library: Library, needs: Needs, given: Named) -> tuple[Plan, list[str], Named]:
    """The plan, the operands whose gradients are needed, and the arguments that both passes derive."""
    hidden, by_row = given["hidden"], given["reduction"] == NONE
    plan, chunk_bytes, logits_bytes = choose_plan(needs, hidden, given["weight"], by_row, given["memory_budget"])
    allow_tf32 = library.allows_tf32(hidden) or library.allows_tf32(given["teacher_hidden"])
    arguments = {"chunk_bytes": max(chunk_bytes, 1), "logits_bytes": max(logits_bytes, 1), "allow_tf32": allow_tf32}
    return plan, ["weight" if name == "master" else name for name in needs], arguments


def _outputs(library: Library, needs: Needs, given: Named) -> Named:
    hidden = given["hidden"]
    plan, wanted, arguments = _planned(library, needs, given)
    arguments |= empty_losses(library, given | {"details": False}, hidden)
    arguments["comparison"] = library.empty(hidden, (math.prod(hidden.shape[:-1]), _COMPARISON_FLOATS), library.float32)
    # Hidden's gradient is written once, and the CPU's bfloat16 GEMMs cannot widen their output.
    is_narrow = {
        "weight": plan is Plan.HALVE,
        "hidden": "bfloat16" in str(hidden.dtype) and not library.is_cuda(hidden),
    }
    for name in wanted if plan is not Plan.RECOMPUTE else ():
        arguments[f"d{name}_sum"] = library.empty_like(given[name], None if is_narrow.get(name) else library.float32)
    return arguments


def _gradients(library: Library, needs: Needs, given: Named) -> Named:
    _, wanted, arguments = _planned(library, needs, given)
    for name in wanted:
        dtype = library.float32 if name == "weight" and "master" in needs else None
        arguments[f"d{name}"] = library.empty_like(given[name], dtype)
    return arguments


def _reference(ignored: Array, beta: float, reduction: int, with_entropy: bool, **given: Any) -> Arrays:
    import torch
    import torch.nn.functional as F

    live = ignored == 0
    if given["master"] is not None:
        given["weight"] = given["master"].to(given["weight"].dtype)

    def log_probs(prefix: str) -> Array:
        hidden, weight, bias = (given[prefix + name] for name in ("hidden", "weight", "bias"))
        hidden, cap = torch.where(live[..., None], hidden, 0), given[prefix + "softcap"]
        if given["float32_logits"]:
            hidden, weight, bias = widened(hidden), widened(weight), None if bias is None else widened(bias)
        z = widened(F.linear(hidden, weight, bias)) * given[prefix + "logit_scale"]
        return (cap * torch.tanh(z / cap) if cap else z).clamp(min=_LEAST_SCORE).log_softmax(-1)

    def kl(log_a: Array, log_b: Array) -> Array:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    log_q, log_p = log_probs(""), log_probs("teacher_")
    if 0 < beta < 1:
        log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
        losses = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    else:
        losses = kl(log_q, log_p) if beta else kl(log_p, log_q)
    losses = torch.where(live, losses, 0)
    loss = losses if reduction == NONE else losses.sum() / live.sum() if reduction == MEAN else losses.sum()
    return loss, torch.where(live, -kl(log_q.detach(), 0), 0) if with_entropy else None


# `master` is the float32 weight that autocast has cast, and takes the gradient without that rounding.
_DIVERGENCE = Operation(
    "divergence",
    Pass("divergence_forward", _outputs, master="Tensor", memory_budget="int", with_entropy="bool"),
    Pass("divergence_backward", _gradients, memory_budget="int"),
    {"loss": "dloss"},
    _reference,
    ("entropy",),
    gradients={"master": "dweight"},
)


def check_beta(name: str, beta: object) -> None:
    if not isinstance(beta, numbers.Real):
        raise TypeError(f"{name} is of type {type(beta).__name__}, but must be a number")
    if not 0 <= float(beta) <= 1:
        raise UnsupportedValueError(f"{name} is {beta}, but must be between 0 and 1")


def _over_temperature(name: str, value: object, temperature: float) -> float:
    """Dividing `cap * tanh(scale * logits / cap)` by the temperature divides both the cap and the scale."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is of type {type(value).__name__}, but must be a number")
    if not 0 < float(value) < math.inf:
        raise UnsupportedValueError(f"{name} is {value}, but must be positive and finite")
    return float(value) / temperature


def _constant(array: Array) -> Array:
    return array.detach() if getattr(array, "requires_grad", False) else array


def _ignored_rows(library: Library, hidden: Array, mask: Array | None) -> Array:
    rows = hidden.shape[:-1]
    if mask is None:
        ignored = library.empty(hidden, rows, library.int32)
        ignored[...] = 0
        return ignored
    library.require("mask", mask)
    if mask.shape != rows:
        raise UnsupportedValueError(f"mask has shape {list(mask.shape)}, but must have shape {list(rows)}")
    if getattr(mask, "device", None) != getattr(hidden, "device", None):
        raise UnsupportedValueError(f"mask is on {mask.device}, but must be on {hidden.device} like hidden")
    if "bool" not in str(mask.dtype):  # labels in its place would count every row but those of token 0
        raise UnsupportedTypeError(f"mask has dtype {mask.dtype}, but must be bool, as `labels != -100` is")
    return library.cast(~mask, library.int32)


def linear_divergence(
    hidden: ArrayT,
    weight: ArrayT,
    teacher_hidden: ArrayT,
    teacher_weight: ArrayT,
    mask: ArrayT | None = None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    bias: ArrayT | None = None,
    teacher_bias: ArrayT | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    reduction: str = "mean",
    num_items_in_batch: float | ArrayT | None = None,
    return_entropy: bool = False,
    float32_logits: bool = False,
    memory_budget: int | None = None,
) -> Any:
    """The float32 divergence between a student's next-token distribution q and a teacher's, p, in bounded memory.

    Each is `softmax((hidden @ weight.T + bias) / temperature)`, with `hidden` [..., width] and `weight`
    [vocab, width]. The two may differ in width and dtype. Only the student gets gradients.

    Args:
        mask: bool [...]. A row that is False has no loss and no gradient, and does not count in the mean.
        beta: 0 gives the forward KL(p || q), and 1 the reverse KL(q || p). Between them is the generalised JSD:
            `beta KL(p || m) + (1 - beta) KL(q || m)`, where `m = beta p + (1 - beta) q`.
        softcap, logit_scale: as in `cross_entropy`, for each head. They apply before the temperature.
        reduction, num_items_in_batch: as in `cross_entropy`.
        return_entropy: the result is `(loss, entropy)`, with the entropy of each row's q. That has no gradient.
        float32_logits: 16-bit heads' logits are not rounded to 16 bits, as a Linear's would be. That takes longer.
        memory_budget: the bytes to spend on logits and on sums of gradients. Its default is those sums and 2 GiB.
    """
    library = library_of("hidden", hidden)
    check_beta("beta", beta)
    check_temperature(temperature)
    if memory_budget is not None and not (isinstance(memory_budget, int) and memory_budget > 0):
        raise ValueError(f"memory_budget is {memory_budget!r}, but must be a positive int (bytes) or None")
    for name, array in ("weight", weight), ("teacher_hidden", teacher_hidden), ("teacher_weight", teacher_weight):
        library.require(name, array)
    if weight.ndim != 2:
        raise UnsupportedValueError(f"weight has shape {list(weight.shape)}, but must have shape [vocab, width]")

    given: Named = {"beta": float(beta), "with_entropy": return_entropy, "float32_logits": float32_logits}
    given["reduction"] = loss_options(1, reduction, 0.0, 0.0, None, 1.0, num_items_in_batch).reduction
    for prefix, cap, scale in ("", softcap, logit_scale), ("teacher_", teacher_softcap, teacher_logit_scale):
        given[f"{prefix}softcap"] = None if cap is None else _over_temperature(f"{prefix}softcap", cap, temperature)
        given[f"{prefix}logit_scale"] = _over_temperature(f"{prefix}logit_scale", scale, temperature)

    is_cast = weight.dtype == library.float32 and library.autocast_dtype(hidden) not in (None, library.float32)
    given |= {"ignored": _ignored_rows(library, hidden, mask), "master": weight if is_cast else None}
    teacher = [_constant(array) for array in (teacher_hidden, teacher_weight, teacher_bias)]
    operands = library.autocast(hidden, _constant(weight) if is_cast else weight, bias, *teacher)
    given |= dict(zip(_OPERANDS, operands, strict=True))
    loss, entropy = library.run(_DIVERGENCE, given | {"memory_budget": memory_budget})
    if num_items_in_batch is not None:
        loss = library.divide(loss, num_items_in_batch)
    return (loss, entropy) if return_entropy else loss
