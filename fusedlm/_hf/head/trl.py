"""TRL's trainers, which compute the head themselves.

They wrap a model's forward with one that calls the layers, and hands the head's weights to an autograd function among
its globals. What takes that function's place runs the kernels for a patched model, and TRL's code for any other.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlm import functional
from fusedlm._hf.patch import REFUSALS, Fusion, patch_of
from fusedlm._hf.switches import FUSED_LOSS

_FUNCTION = "_ChunkedLogProbFunction"
_RESULTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")


class _Call(NamedTuple):
    """The function's parameters. A release of TRL that has others keeps its own head."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None
    vocab_size: int | None = None  # from TRL 1.21: the rows of a padded head that are scored


def _obstacle(call: _Call) -> str | None:
    if hasattr(call.weight, "ds_id"):
        return "ZeRO-3 frees the head's weights before the backward pass"
    if call.support_ids is not None or call.score_ids is not None:
        return "TRL scores a subset of the vocabulary"
    return None


@torch.no_grad()
def _mean_logits(call: _Call) -> Tensor:
    """Without a softcap, that is the logit of the head's mean row."""
    mean = (call.hidden * call.weight.mean(0, dtype=torch.float32)).sum(-1)
    return (mean if call.bias is None else mean + call.bias.float().mean()) * (call.logit_scale / call.temperature)


class _Dispatcher:
    """Takes the place of TRL's autograd function."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def apply(self, *args: Any) -> Any:
        # The arguments do not tell whose head this is, but the caller is that model's forward.
        model = None if torch.compiler.is_compiling() else sys._getframe(1).f_locals.get("self")
        patch = patch_of(model) if isinstance(model, nn.Module) else None
        if patch and (owner := patch.plan.fusion) and patch.plan.fuses(FUSED_LOSS):
            call = _Call(*args)
            if reason := _obstacle(call):
                owner.count_fallback(FUSED_LOSS, reason)
            elif not owner.lacks_kernels(FUSED_LOSS, call.hidden, call.weight, call.bias):
                try:
                    return self._launch(owner, call, len(args))
                except REFUSALS as error:
                    owner.count_refusal(FUSED_LOSS, error)
        return self.stock.apply(*args)

    def _launch(self, owner: Fusion, call: _Call, given: int) -> tuple[Tensor | None, ...]:
        """`given` is the number of parameters that this release has."""
        if (rows := call.vocab_size) not in (None, len(call.weight)):
            call = call._replace(weight=call.weight[:rows], bias=None if call.bias is None else call.bias[:rows])
        hidden, weight, bias, targets, temperature, _, softcap, scale, *_ = call
        options: dict[str, Any] = {"temperature": temperature, "softcap": softcap, "logit_scale": scale}
        log_probs, entropy, argmax = functional.linear_logprobs(
            hidden, weight, targets, bias, return_argmax=True, **options
        )
        results = {"log_probs": log_probs, "entropy": entropy, "is_top1": argmax == targets}
        if "mean_logits" in call.outputs and softcap is None:
            results["mean_logits"] = _mean_logits(call)
        # The log-probs stay ours even so: a reference model asks for less, and must round as the policy does.
        if missing := tuple(name for name in call.outputs if name not in results):
            owner.count_fallback(FUSED_LOSS, f"TRL's head runs too, for `{missing[0]}`")
            with torch.no_grad():
                theirs = self.stock.apply(*call._replace(outputs=missing)[:given])
            results = dict(zip(_RESULTS, theirs, strict=True)) | results
        return tuple(results[name] if name in ("log_probs", *call.outputs) else None for name in _RESULTS)


def install_dispatcher() -> None:
    """Once, and only in a process that has imported TRL."""
    if sys.modules.get("trl") is None:
        return
    with contextlib.suppress(ImportError, AttributeError):  # it has no such function, or ours is there already
        scope = importlib.import_module("trl.trainer.utils")
        stock = getattr(scope, _FUNCTION)
        if tuple(inspect.signature(stock.forward).parameters)[1:] in (_Call._fields, _Call._fields[:-1]):
            setattr(scope, _FUNCTION, _Dispatcher(stock))


def why_bypassed(model: nn.Module) -> str | None:
    """The reason, if TRL has given this model a head that does not reach the kernels."""
    for name in ("forward", "_original_forward"):  # accelerate keeps what it wraps under the second
        scope = getattr(vars(model).get(name), "__globals__", {})
        if scope.get("__name__", "").startswith("trl.") and not isinstance(scope.get(_FUNCTION), _Dispatcher):
            return "TRL computes the head itself: it was imported after patching, or is of an unknown release"
    return None
