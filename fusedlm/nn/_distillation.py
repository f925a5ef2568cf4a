"""Distillation modules with the arguments of Liger's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._ops.divergence import check_beta, linear_divergence
from fusedlm._ops.lm_head import linear_cross_entropy
from fusedlm._ops.logprobs import check_temperature
from fusedlm._ops.torch_library import TORCH


def _live_rows(name: str, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The mask, and what divides the sum: with no live row, Liger's mean is zero rather than NaN."""
    TORCH.require(name, labels)
    mask = labels != ignore_index
    return mask, mask.sum().clamp(min=1)


class FusedLinearJSD(nn.Module):
    """The mean of `fusedlm.functional.linear_divergence`, from float32 logits.

    Called as `loss(student_input, student_weight, teacher_input, teacher_weight, shift_labels=None)`. The labels only
    say which rows are ignored.

    Args:
        jsd_beta: 0 for the forward KL, 1 for the reverse KL, and between them the generalised JSD.
        accum_dtype: has no effect, since gradients are always summed in float32.
        float32_logits, memory_budget: as in `linear_divergence`.
    """

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        *,
        float32_logits: bool = True,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__()
        check_beta("jsd_beta", jsd_beta)
        check_temperature(temperature)
        if accum_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"accum_dtype is {accum_dtype!r}, but gradients are summed in float32 and nothing wider")
        self.jsd_beta, self.ignore_index, self.temperature = jsd_beta, ignore_index, temperature
        self.accum_dtype, self.float32_logits, self.memory_budget = accum_dtype, float32_logits, memory_budget

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        mask, count = None, None
        if shift_labels is not None:
            mask, count = _live_rows("shift_labels", shift_labels, self.ignore_index)
        return linear_divergence(
            student_input,
            student_weight,
            teacher_input,
            teacher_weight,
            mask,
            beta=self.jsd_beta,
            temperature=self.temperature,
            num_items_in_batch=count,
            float32_logits=self.float32_logits,
            memory_budget=self.memory_budget,
        )


class FusedLinearJSDLoss(nn.Module):
    """A weighted sum of two means: the soft loss, `linear_divergence`, and the hard loss, `linear_cross_entropy`.

    Called as `loss(student_input, student_weight, teacher_input, teacher_weight, true_labels, student_bias=None,
    teacher_bias=None)`. If the teacher's vocabulary is the longer, the student has logits of zero for the rest of it
    in the soft loss.

    Args:
        temperature: of the soft loss alone.
        compiled, chunk_size: have no effect.
        return_soft_hard_loss: the result is `(loss, soft_loss, hard_loss)`. Only the first has a gradient.
        memory_budget: for each of the two losses.
    """

    def __init__(
        self,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
        *,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__()
        check_beta("beta", beta)
        check_temperature(temperature)
        self.weight_hard_loss, self.weight_soft_loss, self.beta = weight_hard_loss, weight_soft_loss, beta
        self.ignore_index, self.temperature, self.memory_budget = ignore_index, temperature, memory_budget
        self.compiled, self.chunk_size, self.return_soft_hard_loss = compiled, chunk_size, return_soft_hard_loss

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        mask, count = _live_rows("true_labels", true_labels, self.ignore_index)
        weight, bias = student_weight, student_bias
        if (missing := len(teacher_weight) - len(weight)) > 0:
            weight, bias = F.pad(weight, (0, 0, 0, missing)), None if bias is None else F.pad(bias, (0, missing))
        soft = linear_divergence(
            student_input,
            weight,
            teacher_input,
            teacher_weight,
            mask,
            beta=self.beta,
            temperature=self.temperature,
            bias=bias,
            teacher_bias=teacher_bias,
            num_items_in_batch=count,
            memory_budget=self.memory_budget,
        )
        if not self.weight_hard_loss and not self.return_soft_hard_loss:
            return self.weight_soft_loss * soft
        hard = linear_cross_entropy(
            student_input,
            student_weight,
            true_labels,
            student_bias,
            ignore_index=self.ignore_index,
            num_items_in_batch=count,
            memory_budget=self.memory_budget,
        )
        loss = self.weight_hard_loss * hard + self.weight_soft_loss * soft
        return (loss, soft.detach(), hard.detach()) if self.return_soft_hard_loss else loss


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    """`FusedLinearJSD` as a function, like that of `liger_kernel.transformers.functional`."""
    loss = FusedLinearJSD(jsd_beta, ignore_index, temperature, accum_dtype)
    return loss(student_input, student_weight, teacher_input, teacher_weight, shift_labels)


LigerFusedLinearJSD = FusedLinearJSD
LigerFusedLinearJSDLoss = FusedLinearJSDLoss
