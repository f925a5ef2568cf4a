"""The head of TRL's trainers, run by the kernels for a patched model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm._compat.trl import UNKNOWN, DivergenceCall, HeadCall, averages_tokens
from fusedlm._fallback import Unsupported, require
from fusedlm._hf.head.logits import is_scale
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


def distil_for_trl(student: nn.Module, call: DivergenceCall | None) -> tuple[Tensor, ...] | None:
    """The results of DistillationTrainer's loss, if the kernels can give them. PEFT may have wrapped the student."""
    patch = patch_of(next((module for module in student.modules() if isinstance(module, PreTrainedModel)), student))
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
