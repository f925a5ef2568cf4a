"""Learns whether a model can run on a block of a sequence.

Sequence parallelism is right only if attention is the one thing that looks across tokens. So a stand-in for the whole
model, in which attention does not, must give each half of a short sequence what it gives that half of the whole. A
recurrence, a pooled head or a position taken from the tensor's length all fail that test.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedlm._compat import transformers as routes
from fusedlm._compat.transformers import has_rope
from fusedlm._hf.documents.roster import Roster
from fusedlm._hf.head.loss import FusedHead, custom_loss
from fusedlm._hf.masks.patterns import require_shard
from fusedlm._hf.masks.stack import CompactMasking
from fusedlm._hf.parallel.shard import Shard
from fusedlm._hf.parallel.twins import mixes_in_training, tokenwise_attention, twin_of
from fusedlm._hf.patch import Plan
from fusedlm._hf.rebind import names_used, rebind
from fusedlm._hf.recognise.probe import agree, isolated
from fusedlm._ops.group import UlyssesError
from fusedlm.ulysses._batch import IGNORE_INDEX

_LENGTH = 12
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Verdict:
    """What is known of a model that has passed."""

    roster: Roster
    heads: tuple[int, ...]  # of each attention call, in order
    counts_from_zero: bool  # without position_ids, the model numbers its tokens 0, 1, 2...
    custom_loss: object  # the loss function that the user had set, if any
    loss_adds_up: bool  # given shift_labels and num_items_in_batch, the blocks' losses sum to the whole's


class _Attention:
    """For any attention function: each token's output depends on its own q, k and v."""

    def __init__(self) -> None:
        self.heads: list[int] = []

    def __call__(
        self, _: Any, /, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **__: Any
    ) -> tuple[Tensor, None]:
        require_shard(attention_mask, module)
        self.heads.append(query.size(1))
        return tokenwise_attention(query, key, value), None


def _equip(plan_of: Callable[[nn.Module], Plan], attention: _Attention, module: nn.Module, twin: nn.Module) -> None:
    plan, state = plan_of(module), vars(twin)
    if reason := _obstacle(module, plan):
        state["forward"] = functools.partial(_refuse, f"{type(module).__name__} {reason}")
    elif "attention" in plan.findings:
        overrides = routes.redirections(type(module), attention)
        state["forward"] = functools.partial(rebind(type(module).forward, overrides), twin)
    elif isinstance(plan.fusion, CompactMasking) or (plan.guard and not plan.encloses_patches):
        state["forward"] = functools.partial(plan.run, twin)
    elif isinstance(plan.fusion, FusedHead):
        state["forward"] = functools.partial(plan.fusion.run_stock, twin)


def _obstacle(module: nn.Module, plan: Plan) -> str | None:
    """What rules the model out if it calls this module. A vision tower, for one, is not called on text."""
    forward = type(module).forward
    if any(isinstance(child, nn.Conv1d) and child.kernel_size != (1,) for child in module.children()):
        return "has a convolution, which looks across tokens"  # the trial would tell too, but Mamba's takes a minute
    if "attention" not in plan.findings:
        return "was added after the model was patched" if routes.stock_functions(forward) else None
    if reason := plan.findings["attention"]:
        return f"is not fused: {reason}"
    # What it does with the numbers may show only after thousands of tokens, as in Llama 4.
    return "numbers the tokens itself" if "arange" in names_used(forward) else None


def _refuse(reason: str, /, *args: Any, **kwargs: Any) -> None:
    raise UlyssesError(reason)


def _batch(config: Any) -> dict[str, Tensor]:
    """The second half has high positions: beyond the trained ones where RoPE allows it, so that its scaling shows."""
    trained = getattr(config, "max_position_embeddings", None) or 0
    last = 2 * trained if has_rope(config) else trained - 4
    positions, mask = torch.arange(_LENGTH).repeat(2, 1), torch.ones(2, _LENGTH, dtype=torch.long)
    positions[:, _LENGTH // 2 :] += max(last - _LENGTH, 0)
    mask[1, :2] = 0
    tokens = torch.randint(config.vocab_size, (2, _LENGTH))
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}


def _run(twin: Any, batch: dict[str, Tensor], block: slice = slice(None), **options: Any) -> Any:
    inputs = {name: value[:, block].contiguous() for name, value in batch.items()}
    positions = batch.get("position_ids", torch.arange(_LENGTH))
    if hasattr(twin.config.get_text_config(), "output_router_logits"):
        options["output_router_logits"] = False
    with Shard(None, _LENGTH, batch["attention_mask"], None, positions.max()).running():
        return twin(**inputs, **options, use_cache=False, return_dict=True)


def _per_token(twin: Any, batch: dict[str, Tensor], block: slice = slice(None)) -> Tensor:
    """Every output, side by side: [batch, seq, channels]."""
    shape, outputs = batch["input_ids"][:, block].shape, []
    for name, value in _run(twin, batch, block).items():
        if isinstance(value, Tensor) and value.dim():
            if value.shape[:2] != shape:
                raise UlyssesError(f"its output `{name}` pools the sequence, of which each rank has only a block")
            outputs.append(value.reshape(*shape, -1))
    return torch.cat(outputs, 2)


def _loss_adds_up(twin: Any, batch: dict[str, Tensor], halves: tuple[slice, slice]) -> bool:
    labels = torch.full((2, _LENGTH), IGNORE_INDEX)  # a loss that reads these is 0 or NaN
    batch = batch | {"labels": labels, "shift_labels": torch.randint(2, labels.shape)}
    try:
        whole, first, second = (_run(twin, batch, block, num_items_in_batch=7).loss for block in (slice(None), *halves))
        return bool(whole != 0) and agree((first + second).view(1), whole.view(1), _TOLERANCE)
    except Exception:  # it takes no such labels
        return False


def _rehearse(model: Any, plan_of: Callable[[nn.Module], Plan]) -> Verdict:
    attention, tried = _Attention(), set()

    def equip(module: nn.Module, twin: nn.Module) -> None:
        tried.add(type(module))
        _equip(plan_of, attention, module, twin)

    twin = twin_of(model, plan_of, equip)
    batch = _batch(model.config.get_text_config())
    whole, heads = _per_token(twin, batch), tuple(attention.heads)
    if not heads:
        raise UlyssesError("it has no fused attention")
    halves = slice(_LENGTH // 2), slice(_LENGTH // 2, None)
    if not agree(torch.cat([_per_token(twin, batch, half) for half in halves], 1), whole, _TOLERANCE):
        raise UlyssesError(
            "something other than attention looks across tokens, such as a recurrence "
            "or positions that do not come from position_ids"
        )
    if mixes_in_training(twin, lambda tokens: _per_token(twin, batch | {"input_ids": tokens}), batch["input_ids"]):
        raise UlyssesError("in training, something other than attention looks across tokens")
    roster = Roster(model, tried)
    if (stranger := roster.stranger(model)) is not None:
        kind = f"{type(stranger).__module__}.{type(stranger).__name__}"
        raise UlyssesError(f"a {kind} may look across tokens: it is an unknown adapter, or its forward was replaced")

    unnumbered = {name: value for name, value in batch.items() if name != "position_ids"}
    numbered = {**unnumbered, "position_ids": torch.arange(_LENGTH).repeat(2, 1)}
    counts_from_zero = agree(_per_token(twin, unnumbered), _per_token(twin, numbered), _TOLERANCE)
    return Verdict(roster, heads, counts_from_zero, custom_loss(model), _loss_adds_up(twin, batch, halves))


def rehearse(model: nn.Module, plan_of: Callable[[nn.Module], Plan]) -> Verdict:
    """Raises if the model cannot be sequence-parallel. Every rank reaches the same verdict, without communicating."""
    refusal = f"{type(model).__name__} cannot be sequence-parallel"
    try:
        with isolated():
            return _rehearse(model, plan_of)
    except UlyssesError as error:
        raise UlyssesError(f"{refusal}: {error}") from None
    except Exception as error:
        raise UlyssesError(
            f"{refusal}: a trial on a few tokens failed with {error!r}. "
            "If its weights have been flattened, as by FSDP1, patch it with ulysses_sp_size before that."
        ) from error
