"""The head of TRL's trainers, run by the kernels for a patched model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm._compat.torch import COMPILED_CHILD
from fusedlm._compat.trl import UNKNOWN, DivergenceCall, HeadCall, Rows, averages_tokens
from fusedlm._fallback import Unsupported, require
from fusedlm._hf import context
from fusedlm._hf.head.logits import bypassing, is_scale
from fusedlm._hf.head.passes import LazyPass, find_head, unbuilt_operands
from fusedlm._hf.hooks import has_hooks
from fusedlm._hf.live_tokens import index_tokens, take_rows
from fusedlm._hf.partial import known_part
from fusedlm._hf.patch import patch_of, require_kernels
from fusedlm._hf.switches import FUSED_LOSS
from fusedlm._ops.divergence import linear_divergence
from fusedlm._ops.lm_head import losses_of_head
from fusedlm._ops.logprobs import as_logprobs, logprob_options
from fusedlm._ops.torch_library import TORCH


def serve_trl(model: nn.Module, call: HeadCall) -> dict[str, Tensor]:
    """The results that the kernels can give, by TRL's names."""
    patch = patch_of(model)
    if not (patch and (owner := patch.plan.fusion) and patch.plan.fuses(FUSED_LOSS)):
        return {}
    try:
        require(not hasattr(call.weight, "ds_id"), "ZeRO-3 frees the head's weights before the backward pass")
        require(call.support_ids is None and call.score_ids is None, "TRL scores a subset of the vocabulary")
        results = {} if owner.lacks_kernels(FUSED_LOSS, call.hidden, call.weight, call.bias) else _score(call)
    except Unsupported as refusal:
        owner.count_fallback(FUSED_LOSS, refusal.args[0])
        return {}
    if results:
        owner.count_served(FUSED_LOSS)
    if results and (missing := [name for name in call.outputs if name not in results]):
        owner.count_fallback(FUSED_LOSS, f"TRL's head runs too, for `{missing[0]}`")
    return results


def _score(call: HeadCall) -> dict[str, Tensor]:
    hidden, weight, bias, targets, temperature, _, softcap, scale, *_ = call
    require(all(map(is_scale, (temperature, scale, 1 if softcap is None else softcap))), "a scale is not positive")
    if (rows := call.vocab_size) not in (None, len(weight)):
        weight, bias = weight[:rows], None if bias is None else bias[:rows]
    options = logprob_options(temperature, -100, softcap, scale, argmax=True)
    losses = losses_of_head(TORCH, options, hidden, weight, bias, targets, is_averaged=averages_tokens())
    log_probs, entropy, argmax = as_logprobs(losses)
    results = {"log_probs": log_probs, "entropy": entropy, "is_top1": argmax == targets}
    if "mean_logits" in call.outputs and softcap is None:  # which is then the logit of the head's mean row
        with torch.no_grad():
            mean = (hidden * weight.mean(0, dtype=torch.float32)).sum(-1)
            results["mean_logits"] = (mean if bias is None else mean + bias.float().mean()) * (scale / temperature)
    return results


def _language_model(model: nn.Module) -> Any:
    """Inside PEFT's or DDP's wrapper."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def distil_for_trl(student: nn.Module, call: DivergenceCall | None) -> tuple[Tensor, ...] | None:
    """The results of DistillationTrainer's loss, if the kernels can give them."""
    patch = patch_of(_language_model(student))
    if not (patch and (owner := patch.plan.fusion) and patch.plan.fuses(FUSED_LOSS)):
        return None
    try:
        if call is None:
            raise Unsupported(UNKNOWN)
        return owner.counted(FUSED_LOSS, _distil(call))
    except Unsupported as refusal:
        owner.count_fallback(FUSED_LOSS, refusal.args[0])
        return None


def _live_head(call: DivergenceCall, side: str) -> dict[str, Any]:
    """The student's or the teacher's arguments of `linear_divergence`, for the tokens that count."""
    names = "hidden_states", "lm_head_weight", "lm_head_bias", "logit_scale", "final_logit_softcapping"
    hidden, weight, bias, scale, softcap = (getattr(call, f"{side}_{name}") for name in names)
    require(not hasattr(weight, "ds_id"), "ZeRO-3 frees the head's weights before the backward pass")
    require(all(map(is_scale, (call.temperature, scale, 1 if softcap is None else softcap))), "a scale is not positive")
    head = {"hidden": hidden[call.completion_mask != 0], "logit_scale": scale, "softcap": softcap}
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None:
            whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # FSDP2 leaves it sharded
            whole = whole if call.vocab_size in (None, len(whole)) else whole[: call.vocab_size]
            head[name] = whole if TORCH.autocast_dtype(hidden) else whole.to(hidden.dtype)
    require_kernels(head["hidden"], head["weight"], head.get("bias"))
    return head


def _distil(call: DivergenceCall) -> tuple[Tensor, ...]:
    """From float32 logits, like TRL's own."""
    heads = _live_head(call, "student") | {
        f"teacher_{name}": value for name, value in _live_head(call, "teacher").items()
    }
    count = call.completion_mask.count_nonzero()
    loss, entropy = linear_divergence(
        **heads,
        beta=call.beta,
        temperature=call.temperature,
        num_items_in_batch=count.clamp(min=1) if call.num_items_in_batch is None else call.num_items_in_batch,
        return_entropy=True,
        float32_logits=True,
    )
    return loss, entropy.sum(), count


class Comparison(NamedTuple):
    """Serves a trainer that calls a student and a teacher, and takes a divergence of their logits."""

    owner: Any  # the student's FusedHead. The teacher need not be patched.

    @classmethod
    def of(cls, student: Any) -> "Comparison | None":
        patch = patch_of(_language_model(student)) if isinstance(student, nn.Module) else None
        return cls(patch.plan.fusion) if patch and patch.plan.fusion and patch.plan.fuses(FUSED_LOSS) else None

    def refuse(self, refusal: Unsupported) -> None:
        self.owner.count_fallback(FUSED_LOSS, refusal.args[0])

    def forward_of(self, model: nn.Module, batch: dict[str, Any]) -> Callable[..., Rows]:
        """Calls the model without building its logits. The rows' source is those, and the head's operands if known."""
        is_ddp = isinstance(model, nn.parallel.DistributedDataParallel) and not has_hooks(model)
        inner: Any = model.module if is_ddp else model
        is_wrapped = COMPILED_CHILD in inner._modules or not hasattr(inner, "get_output_embeddings")
        require(not is_wrapped, "the student or the teacher is compiled, or is inside a wrapper")
        head = (root := _language_model(inner)).get_output_embeddings()
        path = next((name for name, module in root.named_modules() if module is head), "")
        modules, name = find_head(root, path.split("."), only_plain=True)

        def forward(**inputs: Any) -> Rows:
            found, mask = [], batch["attention_mask"]
            tokens = index_tokens(batch["labels"], False, -100, mask, 0) if self.owner.switches.skip_padding else None
            # A hook sees the logits before DDP copies them, which hides their history.
            hook = inner.register_forward_hook(lambda _, args, output: found.append(unbuilt_operands(output.logits)))
            with hook, context.scope(live_tokens=tokens):
                logits = LazyPass(self.owner, modules[name], [], False).run(model, **inputs).logits
            positions = torch.arange(logits.shape[:-1].numel(), device=logits.device)
            return Rows((logits, found[-1]), positions.view(*logits.shape[:-1], 1))

        return forward

    def loss(self, stock: Any, student_logits: Rows, teacher_logits: Rows, **options: Any) -> Tensor:
        """What TRL's `stock` divergence gives: the sum over labelled rows, divided by a count."""
        sides, logits = {"": student_logits, "teacher_": teacher_logits}, student_logits.source[0]

        def of_built(built: Tensor) -> tuple[Tensor]:
            pairs = (built, student_logits), (teacher_logits.source[0], teacher_logits)
            return (stock(*(whole.flatten(0, -2)[rows.positions[..., 0]] for whole, rows in pairs), **options),)

        labels, count = options.get("labels"), options["num_items_in_batch"]
        arguments = {name: options[name] for name in ("beta", "temperature") if name in options}
        try:
            require(all(rows.source[1] for rows in sides.values()), "a model's logits are more than its scaled head's")
            for side, rows in sides.items():
                whole, ((hidden, weight, bias, *_), transform) = rows.source
                live = (rows.positions if labels is None else rows.positions[labels != -100]).flatten()
                head = {"hidden": take_rows(known_part(hidden).flatten(0, -2), live), "weight": weight, "bias": bias}
                dtype = whole.recipe.projection.dtype  # accelerate's autocast ended with the forward pass
                head = {name: tensor.to(dtype) for name, tensor in head.items() if tensor is not None} | transform
                arguments |= {side + name: value for name, value in head.items()}
            with torch.autocast(logits.device.type, enabled=False):
                count = max(len(live), 1) if count is None else count
                loss = linear_divergence(**arguments, num_items_in_batch=count)
        except Unsupported as refusal:
            self.refuse(refusal)
            return of_built(logits)[0]
        total = logits.shape[:-1].numel()
        self.owner.count_tokens(FUSED_LOSS, total, total - len(live))
        return self.owner.counted(FUSED_LOSS, bypassing(logits, of_built, loss)[0])
