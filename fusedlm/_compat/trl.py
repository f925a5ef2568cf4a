"""The private names of TRL, whose trainers compute the head themselves.

They wrap a model's forward with one that calls the layers, and hands the head's weights to an autograd function among
its globals.
"""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_FUNCTION = "_ChunkedLogProbFunction"
_RESULTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")


class HeadCall(NamedTuple):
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


class _Dispatcher(NamedTuple):
    """Takes the place of the function. What `serve(model, call)` does not return by name is left to that."""

    stock: Any
    serve: Callable[[Any, HeadCall], dict[str, Tensor]]

    def apply(self, *args: Any) -> Any:
        # The arguments do not tell whose head this is, but the caller is that model's forward.
        model, call = None if torch.compiler.is_compiling() else sys._getframe(1).f_locals.get("self"), HeadCall(*args)
        if not isinstance(model, nn.Module) or not (results := self.serve(model, call)):
            return self.stock.apply(*args)
        # The log-probs stay ours even so: a reference model asks for less, and must round as the policy does.
        if missing := tuple(name for name in call.outputs if name not in results):
            with torch.no_grad():
                theirs = self.stock.apply(*call._replace(outputs=missing)[: len(args)])
            results = dict(zip(_RESULTS, theirs, strict=True)) | results
        return tuple(results[name] if name in ("log_probs", *call.outputs) else None for name in _RESULTS)


def install_dispatcher(serve: Callable[[Any, HeadCall], dict[str, Tensor]]) -> None:
    """Once, and only in a process that has imported TRL."""
    if sys.modules.get("trl") is None:
        return
    with contextlib.suppress(ImportError, AttributeError):  # it has no such function, or ours is there already
        scope = importlib.import_module("trl.trainer.utils")
        stock = getattr(scope, _FUNCTION)
        if tuple(inspect.signature(stock.forward).parameters)[1:] in (HeadCall._fields, HeadCall._fields[:-1]):
            setattr(scope, _FUNCTION, _Dispatcher(stock, serve))


def why_bypassed(model: nn.Module) -> str | None:
    """The reason, if TRL has given this model a head that does not reach the kernels."""
    for name in ("forward", "_original_forward"):  # accelerate keeps what it wraps under the second
        scope = getattr(vars(model).get(name), "__globals__", {})
        if scope.get("__name__", "").startswith("trl.") and not isinstance(scope.get(_FUNCTION), _Dispatcher):
            return "TRL computes the head itself: it was imported after patching, or is of an unknown release"
    return None
