"""Where a causal language model computes its loss.

4.48.3 on     in `self.loss_function`, which prefers the instance's `_loss_function`
4.46 to 4.48  in `self.loss_function`, which cannot be replaced for one instance
4.45          in its forward

For the last two, the forward is called without labels, and `_loss_function` afterwards. A probe first checks that this
gives the stock result.
"""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils

from fusedlm._hf.rebind import Argument, Forward, names_used
from fusedlm._hf.recognise.evidence import is_plain
from fusedlm._hf.recognise.probe import agree, probe, random, stand_in

_REPLACEABLE = getattr(getattr(PreTrainedModel, "loss_function", None), "fset", None) is not None
_LOSS_OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")
_ROUTER_LOSS = "output_router_logits"


def loss_function_of(model: Any) -> Any:
    """The one that `forward_of(model)` calls."""
    return model.loss_function if _REPLACEABLE else model._loss_function


def changed_loss(model: Any) -> Any:
    """The loss that the stock model would call now, unless that is transformers' own causal one."""
    if (losses := getattr(modeling_utils, "LOSS_MAPPING", None)) is None:
        return None
    loss = losses.get(getattr(model, "loss_type", None), losses["ForCausalLM"])
    return None if getattr(loss, "__name__", None) == "ForCausalLMLoss" and is_plain(loss) else loss


def ignores_shift_labels(model: Any) -> bool:
    """Whether the stock model would accept them, and score `labels` all the same."""
    if _REPLACEABLE:
        return "shift_labels" not in inspect.signature(modeling_utils.LOSS_MAPPING["ForCausalLM"]).parameters
    return _takes_any_keyword(model)


def _takes_any_keyword(model: Any) -> bool:
    return any(given.kind is given.VAR_KEYWORD for given in inspect.signature(type(model).forward).parameters.values())


def stock_loss(rows: Tensor, target: Tensor, num_items_in_batch: Tensor | int | None, ignore_index: int) -> Tensor:
    """Transformers' loss for targets that are already shifted, which its older releases do not accept."""
    count, reduction = num_items_in_batch, "mean" if num_items_in_batch is None else "sum"
    loss = F.cross_entropy(rows.float(), target, ignore_index=ignore_index, reduction=reduction)
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def loss_obstacle(model: PreTrainedModel) -> str | None:
    """Why a causal loss that is set as `_loss_function` would not give what the stock forward does."""
    if not _REPLACEABLE:
        return None if _precision(model) else "its loss is not just the cross-entropy of the next token"
    forwards = [vars(base)["forward"] for base in type(model).__mro__ if "forward" in vars(base)]
    if not any("loss_function" in names_used(forward) for forward in forwards):
        return "its forward computes the loss itself"
    from transformers.loss.loss_utils import LOSS_MAPPING

    causal = LOSS_MAPPING["ForCausalLM"]
    if LOSS_MAPPING.get(getattr(model, "loss_type", ""), causal) is not causal:
        return "its loss is not that of a causal language model"
    return None


def forward_of(model: PreTrainedModel) -> Forward | None:
    """What to call in place of the class's forward, if that would not call `_loss_function`."""
    precision = None if _REPLACEABLE else _precision(model)
    return precision and _LossAfterwards(type(model), precision)


class _Precision(NamedTuple):
    """What a forward that is given labels returns in float32, when its head gives 16 bits."""

    logits: bool
    loss: bool


class _LossAfterwards:
    def __init__(self, module_class: type[nn.Module], precision: _Precision) -> None:
        self.widens = precision
        self.labels, self.router_loss = (Argument(module_class.forward, name) for name in ("labels", _ROUTER_LOSS))

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        labels, balanced = self.labels.find(args, kwargs), self.router_loss.find(args, kwargs)
        if balanced is None:
            balanced = getattr(model.config, _ROUTER_LOSS, False)
        if labels is not None and (balanced or changed_loss(model)):  # only the forward knows its loss then
            return type(model).forward(model, *args, **kwargs)
        options = {name: kwargs.pop(name) for name in _LOSS_OPTIONS if name in kwargs}
        if labels is None:
            return type(model).forward(model, *args, **kwargs)

        args, kwargs = self.labels.replace(args, kwargs, None)
        output = type(model).forward(model, *args, **kwargs)
        logits = output[0] if isinstance(output, tuple) else output.logits
        loss = model._loss_function(logits, labels, logits.size(-1), **options)
        if not self.widens.loss and not torch.is_autocast_enabled(loss.device.type):
            loss = loss.to(logits.dtype)
        if self.widens.logits:
            logits = logits.float()
        if isinstance(output, tuple):
            return loss, logits, *output[1:]
        return dataclasses.replace(output, loss=loss, logits=logits)


class _Backbone:
    """Stands in for the layers under the head, and for their output."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state, self.decoder = hidden, self
        self.calls: list[str] = []

    def __call__(self, *args: Any, **kwargs: Any) -> _Backbone:
        self.calls.append(repr((args, kwargs)))
        return self

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


@probe
def _precision(model: Any) -> _Precision | None:
    """None unless labels change nothing but the loss, and that is the next token's cross-entropy."""
    vocab, head = model.config.get_text_config().vocab_size, model.get_output_embeddings()
    logits, labels = 5 * random(2, 4, vocab), torch.randint(vocab, (2, 4))
    labels[0, 2] = -100
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": torch.ones(2, 4).tril(2), "return_dict": True}
    if _ROUTER_LOSS in inspect.signature(type(model).forward).parameters:
        batch[_ROUTER_LOSS] = False
    backbone = _Backbone(random(2, 4, 8))

    def run(dtype: torch.dtype, **options: Any) -> Any:
        children = {
            name: (lambda _: logits.to(dtype, copy=True)) if head in child.modules() else backbone
            for name, child in model.named_children()
        }
        return type(model).forward(stand_in(model, **children), **batch, **options)

    bare, scored = run(torch.float32), run(torch.float32, labels=labels)
    if len(set(backbone.calls)) != 1 or not bare.logits.equal(scored.logits):
        return None
    losses: dict[int | None, Tensor] = {None: scored.loss}
    if _takes_any_keyword(model):
        losses[7] = run(torch.float32, labels=labels, num_items_in_batch=7).loss
    rows, target = bare.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    if not all(agree(loss[None], stock_loss(rows, target, count, -100)[None]) for count, loss in losses.items()):
        return None
    narrow = run(torch.bfloat16, labels=labels)
    return _Precision(narrow.logits.dtype == torch.float32, narrow.loss.dtype == torch.float32)
