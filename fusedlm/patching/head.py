"""The output head and the loss of a causal language model.

The model's own forward runs. While it does, its head returns lazy logits, and its loss function, given those, computes
the loss from the hidden states a chunk at a time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm import functional
from fusedlm.patching.logits import LazyLogits, Projection, lazy_linear
from fusedlm.patching.patch import SWITCHED_OFF, Detour, Fusion, Plan, has_hooks, patch_of
from fusedlm.patching.rebind import Argument, names_used
from fusedlm.patching.switches import Switches

FUSED, PLAIN = "fused_linear_cross_entropy", "cross_entropy"


def _stock_losses() -> dict[str, Any]:
    from transformers.loss.loss_utils import LOSS_MAPPING  # absent before 4.46

    return LOSS_MAPPING


class _LazyPass:
    """One forward pass of a model, in one thread, during which its head returns lazy logits."""

    def __init__(self, owner: Fusion, head: nn.Linear) -> None:
        self.owner, self.head = owner, head
        self.head_called = False
        self.projections: list[Projection] = []

    def project(self, hidden: Tensor) -> Tensor:
        self.head_called = True
        weight, bias, device = self.head.weight, self.head.bias, hidden.device.type
        if self.owner.lacks_kernels(FUSED, hidden, weight, bias):
            return F.linear(hidden, weight, bias)
        autocast = torch.is_autocast_enabled(device)
        if hidden.dtype != weight.dtype and not autocast:
            return F.linear(hidden, weight, bias)  # for torch's own error
        logits = lazy_linear(hidden, weight, bias, torch.get_autocast_dtype(device) if autocast else hidden.dtype)
        self.projections.append(logits.recipe.projection)
        return logits

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        detour, token = _HeadDetour.join(self.head), _current_pass.set(self)
        try:
            yield
        finally:
            _current_pass.reset(token)
            detour.leave()
        if not self.head_called:
            self.owner.count_fallback(FUSED, "the forward pass does not call the head")
        elif any(projection.computed for projection in self.projections):
            self.owner.count_fallback(FUSED, "the forward pass itself reads the logits")


_current_pass: ContextVar[_LazyPass | None] = ContextVar("fusedlm_pass", default=None)


class _HeadDetour(Detour):
    """The head's `forward` for as long as any thread has a lazy pass. Other threads get ordinary logits."""

    lock = threading.Lock()

    def __init__(self, head: nn.Linear) -> None:
        self.head, self.displaced, self.passes = head, vars(head).get("forward"), 0

    def __call__(self, input: Tensor) -> Tensor:
        current = _current_pass.get()
        if current is not None and current.head is self.head:
            return current.project(input)
        return nn.Linear.forward(self.head, input)

    @classmethod
    def join(cls, head: nn.Linear) -> _HeadDetour:
        with cls.lock:
            detour = vars(head).get("forward")
            if not isinstance(detour, cls):
                detour = vars(head)["forward"] = cls(head)
            detour.passes += 1
            return detour

    def leave(self) -> None:
        with self.lock:
            self.passes -= 1
            if not self.passes:
                vars(self.head).pop("forward", None)
                if self.displaced is not None:  # a hub kernel
                    vars(self.head)["forward"] = self.displaced


def _is_of_this_pass(logits: LazyLogits) -> bool:
    """Older logits may come from weights that have changed since, which only computing them checks."""
    current = _current_pass.get()
    return current is not None and logits.recipe.projection in current.projections


class FusedLoss(Fusion):
    def __init__(self, module_class: type[nn.Module], fuse_head: bool, fuse_plain: bool) -> None:
        super().__init__()
        self.fuse_head, self.fuse_plain = fuse_head, fuse_plain
        self.labels = Argument(module_class.forward, "labels")

    def attributes(self) -> dict[str, Any]:
        return {"_loss_function": self.loss}

    def __call__(self, model: Any, /, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        if skip_logits is not None and not isinstance(skip_logits, bool):
            raise TypeError(f"skip_logits must be True, False or None, not {skip_logits!r}")
        has_labels = self.labels.find(args, kwargs) is not None
        if skip_logits and not has_labels:
            raise ValueError("skip_logits=True needs labels: without them there would be neither logits nor a loss")

        head = self._plain_head(model) if has_labels and self.fuse_head and skip_logits is not False else None
        with contextlib.nullcontext() if head is None else _LazyPass(self, head).running():
            output = type(model).forward(model, *args, **kwargs)
        return dataclasses.replace(output, logits=None) if skip_logits and hasattr(output, "logits") else output

    def _plain_head(self, model: Any) -> nn.Linear | None:
        """The head, if reading its weights is the same as calling it. Checked on every call: adapters come and go."""
        if torch.compiler.is_compiling():
            return None
        head = model.get_output_embeddings()
        if model.loss_function != self.loss:
            reason = "the model has a custom loss function"
        elif type(head).forward is not nn.Linear.forward:
            reason = f"the head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
        elif has_hooks(head):
            reason = "the head has hooks"
        else:
            return head
        self.count_fallback(FUSED, reason)
        return None

    def loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Takes the place of transformers' causal language-model loss."""
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        target = target.reshape(-1).to(logits.device)
        options: dict[str, Any] = {"ignore_index": ignore_index, "num_items_in_batch": num_items_in_batch}

        if isinstance(logits, LazyLogits) and logits.inputs is not None and logits.recipe.value is None:
            (hidden, weight, bias), transform = logits.inputs, logits.recipe.loss_options()
            if transform is not None and weight.size(0) == vocab_size and _is_of_this_pass(logits):
                hidden = hidden.reshape(-1, hidden.size(-1))
                return functional.linear_cross_entropy(hidden, weight, target, bias, **options, **transform)
        rows = logits.reshape(-1, vocab_size)  # this computes lazy logits
        if self.fuse_plain and not self.lacks_kernels(PLAIN, rows):
            return functional.cross_entropy(rows, target, **options)
        return _stock_losses()["ForCausalLM"](rows, labels, vocab_size, shift_labels=target, **options, **kwargs)


def _loss_obstacle(model: PreTrainedModel) -> str | None:
    forwards = [vars(base)["forward"] for base in type(model).__mro__ if "forward" in vars(base)]
    if not any("loss_function" in names_used(forward) for forward in forwards):
        return "its forward computes the loss itself"
    patch = patch_of(model)
    ours = patch.undo_log.get("_loss_function") if patch else None
    if vars(model).get("_loss_function", ours) != ours:
        return "the model has a custom loss function"
    losses = _stock_losses()
    causal = losses["ForCausalLM"]
    if "shift_labels" not in inspect.signature(causal).parameters:
        return "this release of transformers is too old to have its loss replaced"
    if losses.get(getattr(model, "loss_type", ""), causal) is not causal:
        return "its loss is not that of a causal language model"
    return None


def plan_loss(module: nn.Module, switches: Switches) -> Plan | None:
    """A language model is one that takes labels and has an output embedding."""
    if not isinstance(module, PreTrainedModel):
        return None
    if "labels" not in inspect.signature(type(module).forward).parameters or module.get_output_embeddings() is None:
        return None
    reason = _loss_obstacle(module)
    findings = {name: reason if getattr(switches, name) else SWITCHED_OFF for name in (FUSED, PLAIN)}
    if all(findings.values()):
        return Plan(None, findings)
    return Plan(FusedLoss(type(module), switches.fused_linear_cross_entropy, switches.cross_entropy), findings)
