"""The output head and the loss of a language model.

The model's own forward runs. While it does, its head returns lazy logits, and its loss function, given those, computes
the loss from the hidden states a chunk at a time. Log-probs are computed from the same lazy logits, afterwards.
Under torch.compile, traced logits take their place.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm import functional
from fusedlm._hf.head.logits import bypassing
from fusedlm._hf.head.logprobs import TargetArguments, Targets, shifted, with_log_probs
from fusedlm._hf.head.passes import HeadSlot, LazyPass, find_head, unbuilt_operands
from fusedlm._hf.head.traced import is_exporting
from fusedlm._hf.head.tying import TIED, embedding_obstacle, embedding_paths, find_tied
from fusedlm._hf.live_tokens import current_live_tokens, indexing, live_rows
from fusedlm._hf.parallel.shard import current_shard
from fusedlm._hf.partial import is_unread, known_part, readable
from fusedlm._hf.patch import SWITCHED_OFF, Fusion, Method, Plan, unpatched_state
from fusedlm._hf.rebind import Argument, Forward
from fusedlm._hf.recognise.evidence import Evidence
from fusedlm._hf.releases import loss as releases
from fusedlm._hf.switches import FUSED_LOSS, PLAIN_LOSS, Switches
from fusedlm._ops import stock as _stock
from fusedlm._ops.cross_entropy import Losses, losses_of_logits
from fusedlm._ops.logprobs import as_logprobs, check_temperature, logprob_options
from fusedlm._ops.torch_library import TORCH

_CUSTOM = "the model has a custom loss function"


class FusedHead(Fusion):
    """The forward of a model whose head returns lazy logits when there are tokens to score."""

    calls_torch_loss = False

    def __init__(self, model: PreTrainedModel, switches: Switches) -> None:
        super().__init__()
        head = model.get_output_embeddings()
        self.head_path = next((name for name, module in model.named_modules() if module is head), "").split(".")
        self.embedding_paths = embedding_paths(model, head)
        self.head_size = getattr(head, "out_features", 0) * getattr(head, "in_features", 0)
        self.fuse_head, self.skip_padding = switches.fused_linear_cross_entropy, switches.skip_padding
        self.arguments = TargetArguments(type(model).forward)
        self.adapter: Forward | None = None  # what runs in place of the class's forward
        self.adapted: Evidence | None = None  # while this holds

    def witness(self, module: nn.Module) -> None:
        """This fusion calls whatever forward the class has, and must take its own keywords in any case."""
        self.adapted = self.adapter and Evidence.of_code(module)

    def __call__(
        self, model: Any, /, *args: Any, skip_logits: bool | None = None, return_log_probs: bool = False, **kwargs: Any
    ) -> Any:
        if skip_logits is not None and not isinstance(skip_logits, bool):
            raise TypeError(f"skip_logits must be True, False or None, not {skip_logits!r}")
        if not isinstance(return_log_probs, bool):
            raise TypeError(f"return_log_probs must be True or False, not {return_log_probs!r}")
        scored = return_log_probs or self.arguments.labels.find(args, kwargs) is not None
        if skip_logits and not scored:
            raise ValueError("skip_logits=True needs labels: without them there would be neither logits nor a loss")

        compiling = torch.compiler.is_compiling()
        if skip_logits is None and compiling:  # a graph cannot put its logits off, so only training goes without
            lazy = model.training and not return_log_probs and not is_exporting()
        else:
            lazy = skip_logits is not False
        slot = self._plain_head(model, for_loss=not return_log_probs) if scored and lazy and self.fuse_head else None

        forward = self._forward_with_log_probs if return_log_probs else self.run_stock
        if scored and self.skip_padding and not compiling:
            forward = functools.partial(self._surveyed, forward, return_log_probs)
        if slot is None:
            output = forward(model, *args, **kwargs)
        elif compiling:
            output = slot.run_traced(self, forward, model, *args, **kwargs)
        else:
            embeddings = self._tied_embeddings(model, slot.head)
            with LazyPass(self, slot.head, embeddings, self.calls_torch_loss).running():
                output = forward(model, *args, **kwargs)
        return dataclasses.replace(output, logits=None) if skip_logits and hasattr(output, "logits") else output

    def _tied_embeddings(self, model: Any, head: nn.Linear) -> list[nn.Embedding]:
        """Those whose gradient can be added to the head's."""
        embeddings = find_tied(model, self.embedding_paths, head) if torch.is_grad_enabled() else []
        if not embeddings or not head.weight.requires_grad:
            return []
        if reason := next(filter(None, map(embedding_obstacle, embeddings)), None):
            self.count_fallback(TIED, reason)
            return []
        return embeddings

    def run_stock(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The model's own forward."""
        if self.adapter is None or (self.adapted is not None and self.adapted.change(model)):
            return type(model).forward(model, *args, **kwargs)
        return self.adapter(model, *args, **kwargs)

    def _surveyed(self, forward: Forward, for_log_probs: bool, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward` while it is known which positions feed a label. Here that is each label's own."""
        with indexing(None, self.arguments.labels.find(args, kwargs), -100, None, self.head_size):
            return forward(model, *args, **kwargs)

    def _forward_with_log_probs(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(f"return_log_probs=True needs transformers' causal loss, which {type(model).__name__} lacks")

    def _plain_head(self, model: Any, for_loss: bool) -> HeadSlot | None:
        """Checked on every call: adapters come and go."""
        found = find_head(model, self.head_path)
        if isinstance(found, HeadSlot):
            return found
        self.count_fallback(FUSED_LOSS, found)
        return None


class FusedOwnLoss(FusedHead):
    """A forward that takes the cross-entropy itself, as masked and encoder-decoder models do."""

    calls_torch_loss = True

    def _plain_head(self, model: Any, for_loss: bool) -> HeadSlot | None:
        return None if torch.compiler.is_compiling() else super()._plain_head(model, for_loss)


class FusedLoss(FusedHead):
    """A forward that calls transformers' causal loss, and finds `loss` in its place."""

    def __init__(self, model: PreTrainedModel, switches: Switches) -> None:
        super().__init__(model, switches)
        self.adapter, self.fuse_plain = releases.forward_of(model), switches.cross_entropy
        self.mask = Argument(type(model).forward, "attention_mask")

    def other_methods(self) -> dict[str, Callable[..., Any]]:
        return {"_loss_function": self.loss}

    def _forward_with_log_probs(self, model: Any, /, *args: Any, temperature: float = 1.0, **kwargs: Any) -> Any:
        check_temperature(temperature)
        if kwargs.get("return_dict") is False:
            raise ValueError("return_log_probs=True needs return_dict=True: a tuple has no place for them")
        targets, args, kwargs = self.arguments.take(args, kwargs)
        output = self.run_stock(model, *args, **{**kwargs, "return_dict": True})
        return with_log_probs(output, *self.log_probs(output.logits, targets, temperature))

    def log_probs(self, logits: Tensor, targets: Targets, temperature: float) -> tuple[Tensor, ...]:
        """Each position's log-prob and entropy."""
        target, ignore_index = targets.of(logits), targets.ignore_index
        options = logprob_options(temperature, ignore_index)

        def of_built(logits: Tensor) -> tuple[Tensor, ...]:
            if self.fuse_plain and not self.lacks_kernels(PLAIN_LOSS, logits):
                return as_logprobs(losses_of_logits(TORCH, options, logits, target))
            return as_logprobs(Losses(*_stock.cross_entropy(options, logits, target)))

        if not (unbuilt := unbuilt_operands(logits)):
            return of_built(logits.view(logits.shape))  # this computes lazy logits
        (hidden, weight, bias), transform = unbuilt
        # A position that has no label gets zeros, whatever its hidden state.
        given = readable(hidden) if current_live_tokens() is None else known_part(hidden)
        keywords: dict[str, Any] = {"temperature": temperature, "ignore_index": ignore_index, **transform}
        results = functional.linear_logprobs(given, weight, target, bias, **keywords)
        if is_unread(hidden) and not results[0].isfinite().all():  # a packed row's NaN can reach its neighbours
            results = functional.linear_logprobs(readable(hidden), weight, target, bias, **keywords)
        return bypassing(logits, of_built, *results)

    def _has_our_loss(self, model: Any) -> bool:
        """The user may have set another since the model was patched, or changed transformers'."""
        return isinstance(releases.loss_function_of(model), Method) and releases.changed_loss(model) is None

    def _surveyed(self, forward: Forward, for_log_probs: bool, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (for_log_probs or self._has_our_loss(model)):
            return forward(model, *args, **kwargs)
        labels, kept = self.arguments.labels.find(args, kwargs), self.arguments.logits_to_keep.find(args, kwargs)
        mask = None if isinstance(kept, Tensor) or kept else self.mask.find(args, kwargs)
        with indexing(labels, kwargs.get("shift_labels"), kwargs.get("ignore_index", -100), mask, self.head_size):
            return forward(model, *args, **kwargs)

    def _plain_head(self, model: Any, for_loss: bool) -> HeadSlot | None:
        if for_loss and not self._has_our_loss(model):
            self.count_fallback(FUSED_LOSS, _CUSTOM)
            return None
        return super()._plain_head(model, for_loss)

    def loss(self, model: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """Takes the place of transformers' causal language-model loss."""
        if (changed := releases.changed_loss(model)) is None:
            return self._causal_loss(model, *args, **kwargs)
        self.count_fallback(PLAIN_LOSS, _CUSTOM)
        return changed(*args, **kwargs)

    def _causal_loss(
        self,
        model: Any,
        /,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if shift_labels is not None and current_shard() is None and releases.ignores_shift_labels(model):
            shift_labels = None
        target = shifted(labels, ignore_index) if shift_labels is None else shift_labels
        target = target.reshape(-1).to(logits.device)
        options: dict[str, Any] = {"ignore_index": ignore_index, "num_items_in_batch": num_items_in_batch}

        def of_built(logits: Tensor) -> tuple[Tensor]:
            rows = logits.reshape(-1, vocab_size)  # this computes lazy logits
            if self.fuse_plain and not self.lacks_kernels(PLAIN_LOSS, rows):
                return (functional.cross_entropy(rows, target, **options),)
            return (releases.stock_loss(rows, target, **options),)

        if logits.size(-1) != vocab_size or not (unbuilt := unbuilt_operands(logits)):
            return of_built(logits)[0]
        (hidden, weight, bias), transform = unbuilt
        rows, live = live_rows(hidden, target, labels, shift_labels, ignore_index)
        loss = functional.linear_cross_entropy(rows, weight, live, bias, **options, **transform)
        return bypassing(logits, of_built, loss)[0]


def custom_loss(model: nn.Module) -> object:
    """The loss function that the user has set, if any."""
    return unpatched_state(model).get("_loss_function")


def plan_loss(module: nn.Module, switches: Switches) -> Plan | None:
    """A language model is one that takes labels and has an output embedding."""
    if not isinstance(module, PreTrainedModel):
        return None
    if "labels" not in inspect.signature(type(module).forward).parameters or module.get_output_embeddings() is None:
        return None
    reason = releases.loss_obstacle(module) if custom_loss(module) is None else _CUSTOM
    findings = {name: reason if getattr(switches, name) else SWITCHED_OFF for name in (FUSED_LOSS, PLAIN_LOSS)}
    if reason and reason != _CUSTOM and switches.fused_linear_cross_entropy:
        return Plan(FusedOwnLoss(module, switches), findings | {FUSED_LOSS: None})
    if all(findings.values()):
        return Plan(None, findings)
    return Plan(FusedLoss(module, switches), findings)


def plan_tying(plans: Mapping[nn.Module, Plan]) -> None:
    """Lists the embeddings that are tied by now to a fused head."""
    for model, plan in plans.items():
        if isinstance(fusion := plan.fusion, FusedHead) and fusion.fuse_head:
            head = model.get_submodule(".".join(fusion.head_path))
            if find_tied(model, fusion.embedding_paths, head):
                plan.findings[TIED] = None
