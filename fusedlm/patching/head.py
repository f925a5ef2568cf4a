"""The output head and the loss of a language model.

The model's own forward runs. While it does, its head returns lazy logits, and its loss function, given those, computes
the loss from the hidden states a chunk at a time. Log-probs are computed from the same lazy logits, afterwards.
Under torch.compile, traced logits take their place.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import MethodType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm import functional
from fusedlm.functional import _stock
from fusedlm.functional._cross_entropy import Losses, losses_of_logits
from fusedlm.functional._logprobs import as_logprobs, check_temperature, logprob_options
from fusedlm.functional._torch import TORCH
from fusedlm.patching.logits import Inputs, LazyLogits, Projection, lazy_linear, loss_options
from fusedlm.patching.logprobs import TargetArguments, Targets, shifted, with_log_probs
from fusedlm.patching.patch import REFUSALS, SWITCHED_OFF, Detour, Fusion, Plan, has_hooks, patch_of
from fusedlm.patching.rebind import Argument, Forward
from fusedlm.patching.releases import loss as releases
from fusedlm.patching.survey import live_rows, surveying
from fusedlm.patching.switches import Switches
from fusedlm.patching.traced import TracedLogits, is_exporting, without_traced_logits
from fusedlm.patching.tying import TIED, Tie, embedding_obstacle, embedding_paths, find_tied

FUSED, PLAIN = "fused_linear_cross_entropy", "cross_entropy"
_CUSTOM = "the model has a custom loss function"


def _logits_dtype(owner: Fusion, head: nn.Linear, hidden: Tensor) -> torch.dtype | None:
    """None if the head has to run at once: the kernels cannot serve it, or torch has an error to raise."""
    device = hidden.device.type
    if owner.lacks_kernels(FUSED, hidden, head.weight, head.bias):
        return None
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return hidden.dtype if hidden.dtype == head.weight.dtype else None


class _LazyPass:
    """One forward pass of a model, in one thread, during which its head returns lazy logits."""

    def __init__(self, owner: FusedHead, head: nn.Linear, embeddings: list[nn.Embedding]) -> None:
        self.owner, self.head, self.embeddings = owner, head, embeddings
        self.tie = Tie(head.weight) if embeddings else None
        self.head_called = False
        self.projections: list[Projection] = []

    def project(self, input: Tensor) -> Tensor:
        self.head_called, hidden = True, input
        dtype = _logits_dtype(self.owner, self.head, hidden)
        if dtype is None:
            return nn.Linear.forward(self.head, hidden)
        weight: Tensor = self.head.weight
        bias: Tensor | None = self.head.bias
        if self.tie is not None and weight is self.tie.weight:
            weight = self.tie.alias
        if getattr(self.head, "_is_fsdp_managed_module", False) and not torch.is_grad_enabled():
            # FSDP may free them as the forward pass ends, and an evaluation reads its logits after that.
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        logits = lazy_linear(hidden, weight, bias, dtype)
        if isinstance(self.owner, FusedOwnLoss):
            logits.recipe.projection.cross_entropy = _cross_entropy
        self.projections.append(logits.recipe.projection)
        return logits

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        detours = [_PassDetour.join(module) for module in (self.head, *self.embeddings)]
        token = _current_pass.set(self)
        try:
            yield
        finally:
            _current_pass.reset(token)
            for detour in detours:
                detour.leave()
        if not self.head_called:
            self.owner.count_fallback(FUSED, "the forward pass does not call the head")
        elif any(projection.computed for projection in self.projections):
            self.owner.count_fallback(FUSED, "the forward pass itself reads the logits")


_current_pass: ContextVar[_LazyPass | None] = ContextVar("fusedlm_pass", default=None)


class _PassDetour(Detour):
    """A head's or a tied embedding's `forward` for as long as any thread has a lazy pass. Others get the class's."""

    lock = threading.Lock()
    # A module keeps its detour, or a compiled caller would be compiled again for every pass.
    known: ClassVar[weakref.WeakKeyDictionary[nn.Module, _PassDetour]] = weakref.WeakKeyDictionary()

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = weakref.ref(module)
        self.displaced, self.passes = None, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        # Reading the pass breaks a compiled graph, which is worth it only to keep the logits unbuilt.
        stays_in_graph = torch.compiler.is_compiling() and not isinstance(module, nn.Linear)
        current = None if stays_in_graph else _current_pass.get()
        if current is not None and current.head is module:
            return current.project(*args, **kwargs)
        if current is not None and current.tie is not None and module in current.embeddings:
            return current.tie.run(module, *args, **kwargs)
        return type(module).forward(module, *args, **kwargs)

    @classmethod
    def join(cls, module: nn.Module) -> _PassDetour:
        with cls.lock:
            detour = cls.known.get(module) or cls.known.setdefault(module, cls(module))
            if not detour.passes:
                detour.displaced, vars(module)["forward"] = vars(module).get("forward"), detour
            detour.passes += 1
            return detour

    def leave(self) -> None:
        with self.lock:
            self.passes -= 1
            if not self.passes:
                vars(self.module()).pop("forward", None)
                if self.displaced is not None:  # a hub kernel
                    vars(self.module())["forward"], self.displaced = self.displaced, None


class _TracedHead:
    """Sits in the head's place while torch.compile reads a forward pass. The compiler would not see a detour."""

    def __init__(self, owner: Fusion, head: nn.Linear) -> None:
        self._owner, self._head = owner, head

    def __call__(self, input: Tensor) -> Tensor | TracedLogits:
        head, dtype = self._head, _logits_dtype(self._owner, self._head, input)
        return head(input) if dtype is None else TracedLogits((input, head.weight, head.bias), dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)


class _Seat(NamedTuple):
    """Where a head is registered."""

    modules: dict[str, Any]
    name: str

    @property
    def head(self) -> Any:
        return self.modules[self.name]

    def run_traced(self, owner: Fusion, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        head = self.head
        self.modules[self.name] = _TracedHead(owner, head)
        try:
            return without_traced_logits(forward(*args, **kwargs))
        finally:
            self.modules[self.name] = head


def _copy_in_use(module: Any) -> list[str]:
    """PEFT's `modules_to_save` wraps a module with a copy for each adapter. The path to the one that it calls."""
    copies = module._modules.get("modules_to_save")
    if copies is None:
        return []
    active = [] if module.disable_adapters else [name for name in module.active_adapters if name in copies]
    return ["modules_to_save", active[0]] if active else ["original_module"]


def _find_head(model: nn.Module, path: list[str]) -> _Seat | str:
    """The head, if reading its weights after it has run is the same as calling it, or else the reason."""
    module, names = model, list(path)
    while names:
        seat = _Seat(module._modules, names.pop(0))
        if seat.modules.get(seat.name) is None or seat.name == "_fsdp_wrapped_module":
            return "the head has been moved, or is inside a wrapper"
        module = seat.head
        if has_hooks(module):  # which may free or offload the weights inside it
            return "the head has hooks"
        names = names or _copy_in_use(module)
    if type(module).forward is not nn.Linear.forward:
        return f"the head is a {type(module).__module__}.{type(module).__name__}, not a plain Linear"
    return seat


def _unbuilt(logits: Tensor | TracedLogits) -> tuple[Inputs, dict[str, Any]] | None:
    """The head's operands and the options that lead from them to these logits, if the kernels can start there."""
    if isinstance(logits, TracedLogits):
        transform = loss_options(logits.steps)
        return None if logits.value is not None or transform is None else (logits.inputs, transform)
    if not isinstance(logits, LazyLogits) or logits.inputs is None or logits.recipe.value is not None:
        return None
    # Older logits may come from weights that have changed since, which only computing them checks.
    current, transform = _current_pass.get(), loss_options(logits.recipe.steps)
    if current is None or logits.recipe.projection not in current.projections or transform is None:
        return None
    return logits.inputs, transform


def _cross_entropy(
    logits: LazyLogits, target: Tensor, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
) -> Tensor | None:
    """Torch's, of the logits' rows. None for class weights, soft targets and whatever torch has an error for."""
    unbuilt = _unbuilt(logits)
    if unbuilt is None or target.dtype != torch.int64 or any(option is not None for option in others.values()):
        return None
    (hidden, weight, bias), options = unbuilt
    options |= {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    hidden = hidden.reshape(-1, hidden.size(-1))
    if reduction != "none" and target.dim() == 1 and target.device == hidden.device:
        hidden, target = live_rows(hidden, target, None, target, ignore_index)
    try:
        loss = functional.linear_cross_entropy(hidden, weight, target, bias, **options)
    except REFUSALS:
        return None
    return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(logits.dtype)


class FusedHead(Fusion):
    """The forward of a model whose head returns lazy logits when there are tokens to score."""

    def __init__(self, model: PreTrainedModel, switches: Switches) -> None:
        super().__init__()
        head = model.get_output_embeddings()
        self.head_path = next((name for name, module in model.named_modules() if module is head), "").split(".")
        self.embedding_paths = embedding_paths(model, head)
        self.head_size = getattr(head, "out_features", 0) * getattr(head, "in_features", 0)
        self.fuse_head, self.skip_padding = switches.fused_linear_cross_entropy, switches.skip_padding
        self.arguments = TargetArguments(type(model).forward)
        self.adapter: Forward | None = None  # what runs in place of the class's forward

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
        seat = self._plain_head(model, for_loss=not return_log_probs) if scored and lazy and self.fuse_head else None

        forward = self._forward_with_log_probs if return_log_probs else self.run_stock
        if scored and self.skip_padding and not compiling:
            forward = functools.partial(self._surveyed, forward, return_log_probs)
        if seat is None:
            output = forward(model, *args, **kwargs)
        elif compiling:
            output = seat.run_traced(self, forward, model, *args, **kwargs)
        else:
            with _LazyPass(self, seat.head, self._tied_embeddings(model, seat.head)).running():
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
        return (self.adapter or type(model).forward)(model, *args, **kwargs)

    def _surveyed(self, forward: Forward, for_log_probs: bool, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward` while it is known which positions feed a label. Here that is each label's own."""
        with surveying(None, self.arguments.labels.find(args, kwargs), -100, None, self.head_size):
            return forward(model, *args, **kwargs)

    def _forward_with_log_probs(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(f"return_log_probs=True needs transformers' causal loss, which {type(model).__name__} lacks")

    def _plain_head(self, model: Any, for_loss: bool) -> _Seat | None:
        """Checked on every call: adapters come and go."""
        found = _find_head(model, self.head_path)
        if isinstance(found, _Seat):
            return found
        self.count_fallback(FUSED, found)
        return None


class FusedOwnLoss(FusedHead):
    """A forward that takes the cross-entropy itself, as masked and encoder-decoder models do."""

    def _plain_head(self, model: Any, for_loss: bool) -> _Seat | None:
        return None if torch.compiler.is_compiling() else super()._plain_head(model, for_loss)


class FusedLoss(FusedHead):
    """A forward that calls transformers' causal loss, and finds `loss` in its place."""

    def __init__(self, model: PreTrainedModel, switches: Switches) -> None:
        super().__init__(model, switches)
        self.adapter, self.fuse_plain = releases.forward_of(model), switches.cross_entropy
        self.mask = Argument(type(model).forward, "attention_mask")

    def attributes(self) -> dict[str, Any]:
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
        if unbuilt := _unbuilt(logits):
            (hidden, weight, bias), transform = unbuilt
            return functional.linear_logprobs(
                hidden, weight, target, bias, temperature=temperature, ignore_index=ignore_index, **transform
            )
        options = logprob_options(temperature, ignore_index)
        logits = logits.view(logits.shape)  # this computes lazy logits
        if self.fuse_plain and not self.lacks_kernels(PLAIN, logits):
            return as_logprobs(losses_of_logits(TORCH, options, logits, target))
        return as_logprobs(Losses(*_stock.cross_entropy(options, logits, target)))

    def _has_our_loss(self, model: Any) -> bool:
        loss = releases.loss_function_of(model)  # torch.compile finds no two bound methods equal
        return isinstance(loss, MethodType) and loss.__self__ is self

    def _surveyed(self, forward: Forward, for_log_probs: bool, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (for_log_probs or self._has_our_loss(model)):
            return forward(model, *args, **kwargs)
        labels, kept = self.arguments.labels.find(args, kwargs), self.arguments.logits_to_keep.find(args, kwargs)
        mask = None if isinstance(kept, Tensor) or kept else self.mask.find(args, kwargs)
        with surveying(labels, kwargs.get("shift_labels"), kwargs.get("ignore_index", -100), mask, self.head_size):
            return forward(model, *args, **kwargs)

    def _plain_head(self, model: Any, for_loss: bool) -> _Seat | None:
        if for_loss and not self._has_our_loss(model):
            self.count_fallback(FUSED, _CUSTOM)
            return None
        return super()._plain_head(model, for_loss)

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
        target = shifted(labels, ignore_index) if shift_labels is None else shift_labels
        target = target.reshape(-1).to(logits.device)
        options: dict[str, Any] = {"ignore_index": ignore_index, "num_items_in_batch": num_items_in_batch}

        if logits.size(-1) == vocab_size and (unbuilt := _unbuilt(logits)):
            (hidden, weight, bias), transform = unbuilt
            hidden, target = live_rows(hidden.reshape(-1, hidden.size(-1)), target, labels, shift_labels, ignore_index)
            return functional.linear_cross_entropy(hidden, weight, target, bias, **options, **transform)
        rows = logits.reshape(-1, vocab_size)  # this computes lazy logits
        if self.fuse_plain and not self.lacks_kernels(PLAIN, rows):
            return functional.cross_entropy(rows, target, **options)
        return releases.stock_loss(rows, target, **options)


def _loss_obstacle(model: PreTrainedModel) -> str | None:
    patch = patch_of(model)
    ours = patch.undo_log.get("_loss_function") if patch else None
    if vars(model).get("_loss_function", ours) != ours:
        return _CUSTOM
    return releases.loss_obstacle(model)


def plan_loss(module: nn.Module, switches: Switches) -> Plan | None:
    """A language model is one that takes labels and has an output embedding."""
    if not isinstance(module, PreTrainedModel):
        return None
    if "labels" not in inspect.signature(type(module).forward).parameters or module.get_output_embeddings() is None:
        return None
    reason = _loss_obstacle(module)
    findings = {name: reason if getattr(switches, name) else SWITCHED_OFF for name in (FUSED, PLAIN)}
    if reason and reason != _CUSTOM and switches.fused_linear_cross_entropy:
        return Plan(FusedOwnLoss(module, switches), findings | {FUSED: None})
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
