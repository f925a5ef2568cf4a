"""The sharding probe, which learns whether a model can run on a block of a sequence.

Sequence parallelism is right only if nothing but attention and delta nets looks across tokens. So a light stand-in for
the model, in which they do not, must give each half of a short sequence what it gives that half of the whole. Another
recurrence, a pooled head or a position taken from the tensor's length all fail that test.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlm._compat import transformers as routes
from fusedlm._compat.reflection import names_used
from fusedlm._compat.transformers import has_rope
from fusedlm._fallback import Unsupported, require
from fusedlm._hf import context
from fusedlm._hf.head.loss import FusedHead, custom_loss
from fusedlm._hf.leaves.delta_net import FusedDeltaNet
from fusedlm._hf.masks.patterns import require_shard
from fusedlm._hf.masks.stack import CompactMasking
from fusedlm._hf.parallel.shard import IGNORE_INDEX, Shard
from fusedlm._hf.patch import Plan
from fusedlm._hf.recognise import mixing
from fusedlm._hf.recognise.probe import agree, isolated, their_errors_refused

_LENGTH = 12
_WHOLE, _HALVES = slice(None), (slice(_LENGTH // 2), slice(_LENGTH // 2, None))
_LOOKS = "something other than attention looks across tokens"
_FAILED = (
    "a probe on a few tokens failed. If FSDP1 has flattened its weights, patch it with ulysses_sp_size before that"
)


class Verdict(NamedTuple):
    """What is known of a model that has passed."""

    allowed: mixing.AllowList
    heads: tuple[int, ...]  # of each call of attention or of a delta net, in order
    counts_from_zero: bool  # without position_ids, the model numbers its tokens 0, 1, 2...
    custom_loss: object  # the loss function that the user had set, if any
    loss_adds_up: bool  # given shift_labels and num_items_in_batch, the blocks' losses sum to the whole's


@isolated()
def probe_sharding(model: Any, plan_of: Callable[[nn.Module], Plan]) -> Verdict:
    """Raises if the model cannot be sequence-parallel. Every rank reaches the same verdict, without communicating."""
    heads: list[int] = []

    def check(module: nn.Module, query: Tensor, key: Tensor, mask: Any, options: dict[str, Any]) -> None:
        require_shard(mask, module)
        heads.append(query.size(1))

    batch = _batch(model.config.get_text_config())
    twin = mixing.light_stand_in(model, lambda module, twin: _equip(module, twin, plan_of(module), check, heads))
    whole, calls = _per_token(twin, batch), tuple(heads)
    require(calls, "it has no fused attention")
    joined = torch.cat([_per_token(twin, batch, half) for half in _HALVES], 1)
    examples = "such as a recurrence or positions that do not come from position_ids"
    require(agree(joined, whole, mixing.TOLERANCE), f"{_LOOKS}, {examples}")
    if mixing.mixes_in_training(twin, lambda ids: _per_token(twin, batch | {"input_ids": ids}), batch["input_ids"]):
        raise Unsupported(f"in training, {_LOOKS}")
    allowed = mixing.AllowList(model, twin.modules())
    if (stranger := allowed.stranger(model)) is not None:
        kind = mixing.full_name(type(stranger))
        raise Unsupported(f"a {kind} may look across tokens: it is an unknown adapter, or its forward was replaced")

    unnumbered = {name: value for name, value in batch.items() if name != "position_ids"}
    numbered = unnumbered | {"position_ids": torch.arange(_LENGTH).repeat(2, 1)}
    counts_from_zero = agree(_per_token(twin, unnumbered), _per_token(twin, numbered), mixing.TOLERANCE)
    return Verdict(allowed, calls, counts_from_zero, custom_loss(model), _loss_adds_up(twin, batch))


def _equip(module: nn.Module, twin: nn.Module, plan: Plan, check: mixing.AttentionCheck, heads: list[int]) -> None:
    """A layer keeps its stock forward. What is forbidden counts only if called: a vision tower is not, on text."""
    state, name, forward = vars(twin), type(module).__name__, type(module).forward
    if type(plan.fusion) is FusedDeltaNet and plan.guard and not plan.fusion.change(module):
        state["forward"] = functools.partial(_as_delta_net, plan.fusion, twin, heads)
    elif mixing.convolves(module):  # running it would tell too, but Mamba's takes a minute
        mixing.forbid(twin, f"{name} has a convolution, which looks across tokens")
    elif reason := plan.findings.get("attention"):
        mixing.forbid(twin, f"{name} is not fused: {reason}")
    elif "attention" in plan.findings and "arange" in names_used(forward):  # Llama 4's shows after thousands of tokens
        mixing.forbid(twin, f"{name} numbers the tokens itself")
    elif "attention" in plan.findings:
        mixing.attend_tokenwise(twin, check)
    elif routes.stock_functions(forward):
        mixing.forbid(twin, f"{name} was added after the model was patched")
    elif isinstance(plan.fusion, CompactMasking) or (plan.guard and not plan.encloses_patches):
        state["forward"] = functools.partial(plan.run, twin)
    elif isinstance(plan.fusion, FusedHead):
        state["forward"] = functools.partial(plan.fusion.run_stock, twin)
        for name, method in plan.fusion.other_methods().items():
            state.setdefault(name, functools.partial(method, twin))


def _as_delta_net(fusion: FusedDeltaNet, twin: Any, heads: list[int], /, *args: Any, **kwargs: Any) -> Tensor:
    """Its own probe has shown that it mixes tokens only where it exchanges them. It has a decay for each head."""
    require(isinstance(getattr(twin, "A_log", None), Tensor), f"{type(twin).__name__} has no `A_log`")
    heads.append(twin.A_log.numel())
    return (args[0] if args else kwargs[fusion.input]).tanh()


def _batch(config: Any) -> dict[str, Tensor]:
    """The second half has high positions: beyond the trained ones where RoPE allows it, so that its scaling shows."""
    require(getattr(config, "vocab_size", None), "it takes no token ids")
    trained = getattr(config, "max_position_embeddings", None) or 0
    last = 2 * trained if has_rope(config) else trained - 4
    positions, mask = torch.arange(_LENGTH).repeat(2, 1), torch.ones(2, _LENGTH, dtype=torch.long)
    positions[:, _LENGTH // 2 :] += max(last - _LENGTH, 0)
    mask[1, :2] = 0
    return {
        "input_ids": torch.randint(config.vocab_size, mask.shape),
        "attention_mask": mask,
        "position_ids": positions,
    }


def _run(twin: Any, batch: dict[str, Tensor], block: slice, **options: Any) -> dict[str, Tensor]:
    """The outputs that are tensors."""
    inputs = {name: value[:, block].contiguous() for name, value in batch.items()}
    shard = Shard(None, _LENGTH, batch["attention_mask"], None, batch.get("position_ids", torch.arange(_LENGTH)).max())
    if hasattr(twin.config.get_text_config(), "output_router_logits"):
        options["output_router_logits"] = False
    with context.scope(shard=shard), their_errors_refused(_FAILED, twin):
        output = twin(**inputs, **options, use_cache=False, return_dict=True)
    require(isinstance(output, dict), "its outputs have no names")
    return {name: value for name, value in output.items() if isinstance(value, Tensor)}


def _per_token(twin: Any, batch: dict[str, Tensor], block: slice = _WHOLE) -> Tensor:
    """Every output, side by side: [batch, seq, channels]."""
    shape = batch["input_ids"][:, block].shape
    outputs = {name: value for name, value in _run(twin, batch, block).items() if value.dim()}
    require(outputs, "it has no output for each token")
    for name, value in outputs.items():
        require(
            value.shape[:2] == shape, f"its output `{name}` pools the sequence, of which each rank has only a block"
        )
    return torch.cat([value.reshape(*shape, -1) for value in outputs.values()], 2)


def _loss_adds_up(twin: Any, batch: dict[str, Tensor]) -> bool:
    labels = torch.full((2, _LENGTH), IGNORE_INDEX)  # a loss that reads these is 0 or NaN
    batch = batch | {"labels": labels, "shift_labels": torch.randint(2, labels.shape)}
    try:
        outputs = [_run(twin, batch, block, num_items_in_batch=7) for block in (_WHOLE, *_HALVES)]
    except Unsupported:  # it takes no such labels
        return False
    whole, first, second = (output.get("loss", torch.zeros(())).flatten() for output in outputs)
    return len(whole) == 1 and bool(whole != 0) and agree(first + second, whole, mixing.TOLERANCE)
