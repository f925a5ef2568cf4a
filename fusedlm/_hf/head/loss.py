"""The forward of a language model, and its loss function.

The model's own forward runs. While it does, its head returns lazy logits, and its loss function, given those, computes
the loss from the hidden states a chunk at a time. Log-probs are computed from the same lazy logits, afterwards.
"""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm._compat import transformers as compat
from fusedlm._compat.reflection import Forward, names_used
from fusedlm._compat.transformers4.loss import LossAfterwards, probe_loss, stock_loss
from fusedlm._fallback import Unsupported, require, run_while_tracing
from fusedlm._hf import context
from fusedlm._hf.head.inputs import Inputs, cross_entropy_of, losses_of, select_rows, vocab_of
from fusedlm._hf.head.logits import bypassing
from fusedlm._hf.head.passes import LazyPass, find_head, run_traced, unbuilt_operands
from fusedlm._hf.head.traced import is_exporting
from fusedlm._hf.head.tying import TIED, embedding_paths, find_tied
from fusedlm._hf.live_tokens import LiveTokens, current_live_tokens, index_tokens, live_rows, mask_obstacle
from fusedlm._hf.parallel.shard import current_shard
from fusedlm._hf.partial import known_part, readable
from fusedlm._hf.patch import SWITCHED_OFF, Fusion, Method, Plan, unpatched_state
from fusedlm._hf.rebind import Argument
from fusedlm._hf.recognise.evidence import Evidence, is_plain
from fusedlm._hf.recognise.probe import agree, probe, random, stand_in
from fusedlm._hf.router_logits import BALANCING_LOSS, with_masked_balancing
from fusedlm._hf.switches import FUSED_LOSS, PLAIN_LOSS, Switches
from fusedlm._ops.cross_entropy import cross_entropy, losses_of_logits, stock_losses
from fusedlm._ops.logprobs import as_logprobs, check_temperature, logprob_options
from fusedlm._ops.torch_library import TORCH

_CUSTOM = "the model has a custom loss function"
_output_classes: dict[type[Any], type[Any]] = {}


class FusedHead(Fusion):
    """A forward whose head returns lazy logits when there are tokens to score.

    This one takes the cross-entropy itself, as masked and encoder-decoder models do.
    """

    calls_torch_loss = True
    adapted: Evidence | None = None  # the adapter runs while this holds

    def __init__(self, model: PreTrainedModel, switches: Switches, adapter: Forward | None = None) -> None:
        super().__init__()
        head, forward = model.get_output_embeddings(), type(model).forward
        self.head_path = next((name for name, module in model.named_modules() if module is head), "").split(".")
        self.embedding_paths, self.switches = embedding_paths(model, head), switches
        self.head_size = getattr(head, "out_features", 0) * getattr(head, "in_features", 0)
        names = "input_ids", "attention_mask", "labels", compat.logits_to_keep(forward)
        self.input_ids, self.mask, self.labels, self.kept = (Argument(forward, name) for name in names)
        self.balances = BALANCING_LOSS in names_used(forward)
        self.adapter = adapter  # what runs in place of the class's forward

    def witness(self, module: nn.Module) -> None:
        """This fusion calls whatever forward the class has, and must take its own keywords in any case."""
        self.adapted = Evidence.of_code(module) if self.adapter else None

    def run_stock(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The model's own forward."""
        if self.adapter is None or (self.adapted is not None and self.adapted.change(model)):
            forward = type(model).forward
            is_rebound = self.balances and current_live_tokens() is not None
            return (with_masked_balancing(forward) if is_rebound else forward)(model, *args, **kwargs)
        return self.adapter(model, *args, **kwargs)

    def __call__(
        self, model: Any, /, *args: Any, skip_logits: bool | None = None, return_log_probs: bool = False, **kwargs: Any
    ) -> Any:
        if skip_logits is not None and not isinstance(skip_logits, bool):
            raise TypeError(f"skip_logits must be True, False or None, not {skip_logits!r}")
        if not isinstance(return_log_probs, bool):
            raise TypeError(f"return_log_probs must be True or False, not {return_log_probs!r}")
        if not return_log_probs and self.labels.find(args, kwargs) is None:
            if skip_logits:
                raise ValueError("skip_logits=True needs labels: without them there would be neither logits nor a loss")
            return self.run_stock(model, *args, **kwargs)

        forward = self._forward_with_log_probs if return_log_probs else self.run_stock
        is_ours = return_log_probs or self._has_our_loss(model)
        if torch.compiler.is_compiling():  # a graph cannot put its logits off, so only training goes without
            is_training = model.training and not return_log_probs and not is_exporting()
            is_lazy = (is_training if skip_logits is None else skip_logits) and not self.calls_torch_loss
            slot = self._find_head(model, is_ours) if is_lazy else None
            output = run_traced(self, *slot, forward, model, args, kwargs) if slot else forward(model, *args, **kwargs)
        else:
            tokens = self._index(args, kwargs) if is_ours and self.switches.skip_padding else None
            if skip_logits is not False and (slot := self._find_head(model, is_ours)):
                head = slot[0][slot[1]]
                lazy_pass = LazyPass(self, head, find_tied(model, self.embedding_paths, head), self.calls_torch_loss)
                forward = functools.partial(lazy_pass.run, forward)
            unindexed = None if tokens and tokens.has_mask else self._why_unindexed(is_ours, args, kwargs)
            with context.scope(live_tokens=tokens, unindexed=unindexed):
                output = forward(model, *args, **kwargs)
        return dataclasses.replace(output, logits=None) if skip_logits and hasattr(output, "logits") else output

    def _find_head(self, model: Any, has_our_loss: bool) -> tuple[dict[str, Any], str] | None:
        """Checked on every call: adapters come and go."""
        if self.switches.fused_linear_cross_entropy:
            try:
                require(has_our_loss, _CUSTOM)
                return find_head(model, self.head_path, only_plain=torch.compiler.is_compiling())
            except Unsupported as refusal:
                self.count_fallback(FUSED_LOSS, refusal.args[0])
        return None

    def _has_our_loss(self, model: Any) -> bool:
        return True

    def _index(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LiveTokens | None:
        return index_tokens(self.labels.find(args, kwargs), True, -100, None, self.head_size)

    def _why_unindexed(self, has_our_loss: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """None if there is no mask, and so no padding."""
        if (mask := self.mask.find(args, kwargs)) is None:
            return None
        if not has_our_loss:
            return _CUSTOM
        if isinstance(kept := self.kept.find(args, kwargs), Tensor) or kept:
            return f"it was given `{self.kept.name}`"
        shifted = kwargs.get("shift_labels")
        return mask_obstacle(self.labels.find(args, kwargs) if shifted is None else shifted, mask)

    def _forward_with_log_probs(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(f"return_log_probs=True needs transformers' causal loss, which {type(model).__name__} lacks")


class FusedLoss(FusedHead):
    """A forward that calls transformers' causal loss, and finds `loss` in its place."""

    calls_torch_loss = False

    def other_methods(self) -> dict[str, Forward]:
        return {compat.LOSS_ATTRIBUTE: self.loss}

    def _has_our_loss(self, model: Any) -> bool:
        """The user may have set another since the model was patched, or changed transformers'."""
        return isinstance(compat.loss_function_of(model), Method) and _changed_loss(model) is None

    def _index(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LiveTokens | None:
        kept, shifted = self.kept.find(args, kwargs), kwargs.get("shift_labels")
        labels = self.labels.find(args, kwargs) if shifted is None else shifted
        mask = None if isinstance(kept, Tensor) or kept else self.mask.find(args, kwargs)
        return index_tokens(labels, shifted is not None, kwargs.get("ignore_index", -100), mask, self.head_size)

    def _forward_with_log_probs(self, model: Any, /, *args: Any, temperature: float = 1.0, **kwargs: Any) -> Any:
        check_temperature(temperature)
        if kwargs.get("return_dict") is False:
            raise ValueError("return_log_probs=True needs return_dict=True: a tuple has no place for them")
        labels, tokens = self.labels.find(args, kwargs), kwargs.pop("shift_labels", None)
        are_inputs, ignore_index = tokens is None and labels is None, kwargs.get("ignore_index", -100)
        if tokens is None:
            if (source := self.input_ids.find(args, kwargs) if are_inputs else labels) is None:
                raise ValueError("return_log_probs=True needs tokens to score: shift_labels, labels or input_ids")
            tokens = _shifted(source, ignore_index)

        args, kwargs = self.labels.replace(args, kwargs | {"return_dict": True}, None)  # so that it computes no loss
        output = self.run_stock(model, *args, **kwargs)
        logits = output.logits
        target = _kept_targets(tokens, logits.shape[:-1], self.kept.find(args, kwargs), are_inputs).to(logits.device)
        log_probs, entropy = self._log_probs(logits, target, temperature, ignore_index)
        return _with_log_probs(type(output), {**output, "log_probs": log_probs, "entropy": entropy})

    def _log_probs(self, logits: Tensor, target: Tensor, temperature: float, ignore_index: int) -> tuple[Tensor, ...]:
        def of_built(logits: Tensor) -> tuple[Tensor, ...]:
            options = logprob_options(temperature, ignore_index)
            if self.switches.cross_entropy and not self.lacks_kernels(PLAIN_LOSS, logits):
                return as_logprobs(self.counted(PLAIN_LOSS, losses_of_logits(TORCH, options, logits, target)))
            return as_logprobs(stock_losses(options, logits, target))

        if not (unbuilt := unbuilt_operands(logits)):
            return of_built(logits.view(logits.shape))  # this computes lazy logits
        inputs, transform = unbuilt
        # A position that has no label gets zeros, whatever its hidden state.
        hidden = readable(inputs.hidden) if current_live_tokens() is None else known_part(inputs.hidden)
        options = logprob_options(temperature, ignore_index, **transform)
        self.count_served(FUSED_LOSS)
        self.count_tokens(FUSED_LOSS, target.numel())
        return bypassing(logits, of_built, *as_logprobs(losses_of(Inputs(hidden, *inputs[1:]), options, target)))

    def loss(self, model: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """Takes the place of transformers' causal language-model loss."""
        if (changed := _changed_loss(model)) is None:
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
        shift_labels: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        is_shifted = shift_labels is not None and not (current_shard() is None and compat.ignores_shift_labels(model))
        target = (shift_labels if is_shifted else _shifted(labels, ignore_index)).reshape(-1)
        options: dict[str, Any] = {"ignore_index": ignore_index, "num_items_in_batch": num_items_in_batch}

        def of_built(logits: Tensor) -> tuple[Tensor]:
            rows = logits.reshape(-1, vocab_size)  # this computes lazy logits
            if self.switches.cross_entropy and not self.lacks_kernels(PLAIN_LOSS, rows):
                return (self.counted(PLAIN_LOSS, cross_entropy(rows, target.to(rows.device), **options)),)
            return (stock_loss(rows, target.to(rows.device), **options),)

        if not (unbuilt := unbuilt_operands(logits)) or vocab_of(unbuilt[0]) != vocab_size:
            return of_built(logits)[0]
        inputs, transform = unbuilt
        source = shift_labels if is_shifted else labels, is_shifted, ignore_index
        rows, live, index = live_rows(inputs.hidden, target.to(inputs.weight.device), *source)
        self.count_served(FUSED_LOSS)
        self.count_tokens(FUSED_LOSS, target.numel(), target.numel() - live.numel())
        loss = cross_entropy_of(select_rows(inputs, rows, index), live, **options, **transform)
        return bypassing(logits, of_built, loss)[0]


def _shifted(labels: Tensor, ignore_index: int) -> Tensor:
    """What each position predicts. The last of a row predicts nothing."""
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, not {type(labels).__name__}")
    return F.pad(labels[..., 1:], (0, 1), value=ignore_index)


def _kept_targets(tokens: Tensor, shape: torch.Size, kept: int | Tensor | None, are_inputs: bool) -> Tensor:
    """Those for logits of this shape. Labels may have been cut to `logits_to_keep` already, but inputs cannot have."""
    target = tokens
    if kept is not None and (are_inputs or tokens.numel() != shape.numel()):
        target = tokens[..., slice(-kept, None) if isinstance(kept, int) else kept]
    if target.numel() != shape.numel():
        raise ValueError(f"the tokens to score have shape {list(tokens.shape)}, but the logits are for {list(shape)}")
    return target.reshape(shape)


@run_while_tracing
def _define_output_class(base: type[Any]) -> None:
    """A subclass with the two fields. DDP, FSDP and accelerate rebuild an output from its fields, and lose all else."""
    if base not in _output_classes:
        fields = [(name, "Tensor | None", None) for name in ("log_probs", "entropy")]
        namespace = {"__module__": __name__, "__reduce__": lambda output: (_with_log_probs, (base, dict(output)))}
        made = dataclasses.make_dataclass(f"{base.__name__}AndLogProbs", fields, bases=(base,), namespace=namespace)
        _output_classes.setdefault(base, made)


def _with_log_probs(base: type[Any], fields: dict[str, Any]) -> Any:
    _define_output_class(base)
    return _output_classes[base](**fields)  # looked up here, where torch.compile can guard on it


def _changed_loss(model: Any) -> Any:
    """The loss that the stock model would call now, unless that is transformers' own causal one."""
    loss = compat.listed_loss(model)
    return None if getattr(loss, "__name__", None) == "ForCausalLMLoss" and is_plain(loss) else loss


def custom_loss(model: nn.Module) -> object:
    """The loss function that the user has set, if any."""
    return unpatched_state(model).get(compat.LOSS_ATTRIBUTE)


@probe
def _probe_loss(model: nn.Module) -> Any:
    return probe_loss(model, stand_in, random, agree)


def _fused_loss(model: PreTrainedModel, switches: Switches) -> FusedLoss:
    """Refuses if a causal loss in `LOSS_ATTRIBUTE` would not give what the stock forward does."""
    if not compat.LOSS_IS_REPLACEABLE:
        found: Any = _probe_loss(model)
        require(found, "its loss is not just the cross-entropy of the next token")
        return FusedLoss(model, switches, LossAfterwards(_changed_loss, *found))
    forwards = [vars(base)["forward"] for base in type(model).__mro__ if "forward" in vars(base)]
    require(any("loss_function" in names_used(forward) for forward in forwards), "its forward computes the loss itself")
    require(compat.has_causal_loss_type(model), "its loss is not that of a causal language model")
    return FusedLoss(model, switches)


def plan_loss(module: nn.Module, switches: Switches) -> Plan | None:
    """A language model is one that takes labels and has an output embedding."""
    if not isinstance(module, PreTrainedModel):
        return None
    if "labels" not in inspect.signature(type(module).forward).parameters or module.get_output_embeddings() is None:
        return None
    switched_off = {name: SWITCHED_OFF for name in (FUSED_LOSS, PLAIN_LOSS) if not getattr(switches, name)}
    try:
        require(custom_loss(module) is None, _CUSTOM)
        fusion: FusedHead = _fused_loss(module, switches)
        findings: dict[str, str | None] = {FUSED_LOSS: None, PLAIN_LOSS: None}
    except Unsupported as refusal:
        fusion, reason = FusedHead(module, switches), refusal.args[0]
        findings = {FUSED_LOSS: reason if reason == _CUSTOM else None, PLAIN_LOSS: reason}
    findings |= switched_off
    return Plan(None if all(findings.values()) else fusion, findings)


def plan_tying(plans: Mapping[nn.Module, Plan]) -> None:
    """Lists the embeddings that are tied by now to a fused head."""
    for model, plan in plans.items():
        if isinstance(fusion := plan.fusion, FusedHead) and fusion.switches.fused_linear_cross_entropy:
            head = model.get_submodule(".".join(fusion.head_path))
            if find_tied(model, fusion.embedding_paths, head):
                plan.findings[TIED] = None
