"""The head of TRL's trainers, run by the kernels for a patched model."""

import torch
from torch import Tensor, nn

from fusedlm._compat.trl import HeadCall, averages_tokens
from fusedlm._fallback import Unsupported, require
from fusedlm._hf.head.logits import is_scale
from fusedlm._hf.patch import patch_of
from fusedlm._hf.switches import FUSED_LOSS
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
