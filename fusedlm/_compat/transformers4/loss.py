"""Before 4.48.3, one model's loss cannot be replaced: it is in the forward, or from 4.46 in a shared function.

So the forward is called without labels, and the model's `_loss_function` afterwards.
"""

import dataclasses
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlm._compat.reflection import Forward

_OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")
_ROUTER_LOSS = "output_router_logits"


def takes_any_keyword(model: Any) -> bool:
    return any(given.kind is given.VAR_KEYWORD for given in inspect.signature(type(model).forward).parameters.values())


def stock_loss(rows: Tensor, target: Tensor, num_items_in_batch: Tensor | int | None, ignore_index: int) -> Tensor:
    """Transformers' loss for targets that are already shifted, which these releases do not accept."""
    count, reduction = num_items_in_batch, "mean" if num_items_in_batch is None else "sum"
    loss = F.cross_entropy(rows.float(), target, ignore_index=ignore_index, reduction=reduction)
    return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


@dataclasses.dataclass
class LossAfterwards:
    """Takes the place of the forward."""

    changed_loss: Forward  # of the model: true if the stock forward would now compute another loss
    parameters: list[str]
    widens_logits: bool  # given labels, the stock forward returns them in float32 when its head gives 16 bits
    widens_loss: bool

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.parameters, args, strict=False)) | kwargs
        labels, balanced = named.get("labels"), named.get(_ROUTER_LOSS)
        if balanced is None:
            balanced = getattr(model.config, _ROUTER_LOSS, False)
        if labels is not None and (balanced or self.changed_loss(model)):  # only the forward knows its loss then
            return type(model).forward(model, *args, **kwargs)
        options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
        kwargs.pop("labels", None)
        place = self.parameters.index("labels")
        output = type(model).forward(model, *(None if i == place else arg for i, arg in enumerate(args)), **kwargs)
        if labels is None:
            return output

        logits = output[0] if isinstance(output, tuple) else output.logits
        loss = model._loss_function(logits, labels, logits.size(-1), **options)
        if not self.widens_loss and not torch.is_autocast_enabled(loss.device.type):
            loss = loss.to(logits.dtype)
        if self.widens_logits:
            logits = logits.float()
        if isinstance(output, tuple):
            return loss, logits, *output[1:]
        return dataclasses.replace(output, loss=loss, logits=logits)


class _Backbone:
    """Stands in for the layers under the head, and for their output."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state, self.decoder, self.calls = hidden, self, set[str]()

    def __call__(self, *args: Any, **kwargs: Any) -> "_Backbone":
        self.calls.add(repr((args, kwargs)))
        return self

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def probe_loss(model: Any, stand_in: Forward, random: Forward, agree: Forward) -> tuple[list[str], bool, bool] | None:
    """The last arguments for a LossAfterwards, if labels change nothing but the loss, and that is the next token's."""
    vocab, head = model.config.get_text_config().vocab_size, model.get_output_embeddings()
    logits, labels, backbone = 5 * random(2, 4, vocab), torch.randint(vocab, (2, 4)), _Backbone(random(2, 4, 8))
    labels[0, 2] = -100
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": torch.ones(2, 4).tril(2), "return_dict": True}
    parameters = list(inspect.signature(type(model).forward).parameters)[1:]
    if _ROUTER_LOSS in parameters:
        batch[_ROUTER_LOSS] = False

    def run(dtype: torch.dtype, **options: Any) -> Any:
        children = {
            name: (lambda _: logits.to(dtype, copy=True)) if head in child.modules() else backbone
            for name, child in model.named_children()
        }
        return type(model).forward(stand_in(model, **children), **batch, **options)

    bare, scored = run(torch.float32), run(torch.float32, labels=labels)
    is_scored = isinstance(getattr(scored, "loss", None), Tensor) and isinstance(getattr(bare, "logits", None), Tensor)
    if not is_scored or len(backbone.calls) != 1 or not bare.logits.equal(scored.logits):
        return None
    if bare.logits.shape != logits.shape:
        return None
    losses: dict[int | None, Tensor] = {None: scored.loss}
    if takes_any_keyword(model):
        losses[7] = run(torch.float32, labels=labels, num_items_in_batch=7).loss
    rows, target = bare.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    if not all(agree(loss[None], stock_loss(rows, target, count, -100)[None]) for count, loss in losses.items()):
        return None
    narrow = run(torch.bfloat16, labels=labels)
    return parameters, narrow.logits.dtype == torch.float32, narrow.loss.dtype == torch.float32
