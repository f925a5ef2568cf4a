"""Cross-entropy modules with the arguments of Liger's."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fusedlm._ops.cross_entropy import LARGEST, LOG_PROB, LOG_SUM, Losses, LossOptions, loss_options, losses_of_logits
from fusedlm._ops.lm_head import losses_of_head
from fusedlm._ops.torch_library import TORCH


@dataclass
class CrossEntropyOutput:
    """What a loss module returns if any of its `return_` flags is set. Only `loss` has a gradient."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


class _CrossEntropy(nn.Module):
    """The settings that both modules have. Callers may change them between calls."""

    return_z_loss: bool
    return_token_accuracy: bool
    return_predicted_tokens: bool

    def __init__(
        self, ignore_index: int, lse_square_scale: float, label_smoothing: float, reduction: str, softcap: float | None
    ) -> None:
        super().__init__()
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing is {label_smoothing}, but must be between 0 and 1")
        if not 0 <= lse_square_scale < math.inf:
            raise ValueError(f"lse_square_scale is {lse_square_scale}, but must be finite and not negative")
        if softcap is not None and not 0 < softcap < math.inf:
            raise ValueError(f"softcap is {softcap}, but must be positive and finite, or None")
        loss_options(ignore_index, reduction, label_smoothing, lse_square_scale, softcap, 1.0, None)  # for its checks
        self.ignore_index, self.lse_square_scale, self.label_smoothing = ignore_index, lse_square_scale, label_smoothing
        self.reduction, self.softcap = reduction, softcap

    def _evaluate(
        self, run: Callable[..., Losses], x: Tensor, target: Tensor, weights: Tensor | None, token_scaling: bool = False
    ) -> Tensor | CrossEntropyOutput:
        """`run` takes the options and the class weights to the kernels."""
        TORCH.require("_input", x)
        TORCH.require("target", target)
        live = target != self.ignore_index
        count, by_row, mean = live.sum().clamp(min=1), self.reduction == "none", self.reduction == "mean"
        details = self.return_z_loss or self.return_token_accuracy or self.return_predicted_tokens
        weights = None if weights is None else self._class_weights(weights, target, live, count)
        # The kernels give the sum in place of the mean: with no live target, Liger's mean is zero rather than NaN.
        settings = "sum" if mean else self.reduction, self.label_smoothing, self.lse_square_scale, self.softcap
        options = loss_options(self.ignore_index, *settings, 1.0, None)
        total, _, argmax, stats = run(options._replace(token_scaling=token_scaling, details=details), weights)
        loss = total / count if mean else total
        if not details:
            return loss

        output = CrossEntropyOutput(loss)
        if self.return_z_loss:
            terms = self.lse_square_scale * (stats[:, LARGEST] + stats[:, LOG_SUM]).square()
            if token_scaling:
                terms = terms * stats[:, LOG_PROB].exp()
            output.z_loss = terms.view(target.shape) if by_row else terms.sum() / (count if mean else 1)
        if self.return_token_accuracy:
            hits = ((argmax == target) & live).float()
            output.token_accuracy = hits if by_row else hits.sum() / count
        if self.return_predicted_tokens:
            output.predicted_tokens = argmax.long()
        return output

    def _class_weights(self, given: Tensor, target: Tensor, live: Tensor, count: Tensor) -> Tensor:
        """A mean divides the main term by the targets' weights but the z-loss by their count, so it rescales them."""
        if not isinstance(given, Tensor):
            raise TypeError(f"the class weights are a {type(given).__name__}, but must be a tensor")
        if not given.is_floating_point():
            raise TypeError(f"the class weights have dtype {given.dtype}, but must be floating-point")
        if given.ndim != 1 or not len(given):
            raise ValueError(f"the class weights have shape {list(given.shape)}, but must have shape [vocab]")
        if given.requires_grad and torch.is_grad_enabled():
            raise ValueError("the class weights require a gradient, but the loss gives them none")
        weights = given.to(target.device, torch.float32)
        if self.reduction != "mean":
            return weights
        # The kernels report a target that is out of range or of the wrong dtype.
        total = (weights[target.long().clamp(0, len(weights) - 1)] * live).sum()
        return weights * torch.where(live.any(), count / total, 0)


class FusedCrossEntropyLoss(_CrossEntropy):
    """`fusedlm.functional.cross_entropy`, with class weights and metrics. Called as `loss(logits, target)`.

    Args:
        weight: one for each class, as in torch.
        lse_square_scale: adds this times `logsumexp(logits)²` to each row's loss: the z-loss.
        return_z_loss, return_token_accuracy, return_predicted_tokens: any makes the result a `CrossEntropyOutput`.
        loss_dtype, in_place: have no effect. The loss is float32, and the logits are never overwritten.
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> None:
        super().__init__(ignore_index, lse_square_scale, label_smoothing, reduction, softcap)
        if loss_dtype not in (None, torch.float32):
            raise ValueError(f"loss_dtype is {loss_dtype!r}, but the loss is always float32")
        self.return_z_loss, self.return_token_accuracy = return_z_loss, return_token_accuracy
        self.return_predicted_tokens = return_predicted_tokens
        self.weight, self.loss_dtype, self.in_place = weight, loss_dtype, in_place

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        def run(options: LossOptions, class_weight: Tensor | None) -> Losses:
            return losses_of_logits(TORCH, options, _input, target, class_weight)

        return self._evaluate(run, _input, target, self.weight)


class FusedLinearCrossEntropyLoss(_CrossEntropy):
    """`FusedCrossEntropyLoss` of `_input @ lin_weight.T + bias`, in bounded memory.

    Called as `loss(lin_weight, _input, target, bias=None)`: the weight comes first.

    Args:
        ce_weight: one for each class, as in torch.
        accum_dtype: has no effect, since gradients are always summed in float32.
        use_token_scaling: multiplies each row's loss by its target's probability, taken as a constant.
        memory_budget: as in `fusedlm.functional.linear_cross_entropy`.
    """

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        *,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__(ignore_index, lse_square_scale, label_smoothing, reduction, softcap)
        if accum_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"accum_dtype is {accum_dtype!r}, but gradients are summed in float32 and nothing wider")
        self.return_z_loss, self.return_token_accuracy = return_z_loss, return_token_accuracy
        self.return_predicted_tokens, self.use_token_scaling = return_predicted_tokens, use_token_scaling
        self.ce_weight, self.accum_dtype, self.memory_budget = ce_weight, accum_dtype, memory_budget

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        def run(options: LossOptions, class_weight: Tensor | None) -> Losses:
            return losses_of_head(TORCH, options, _input, lin_weight, bias, target, class_weight, self.memory_budget)

        return self._evaluate(run, _input, target, self.ce_weight, token_scaling=self.use_token_scaling)


LigerCrossEntropyLoss = FusedCrossEntropyLoss
LigerFusedLinearCrossEntropyLoss = FusedLinearCrossEntropyLoss
