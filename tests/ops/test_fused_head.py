"""The head without a bias, as language models have it: on Hopper, its loss is an epilogue of the product."""

import pytest
import torch

import fusedlm.functional as F

from .harness import check, evaluate
from .test_head import check_head, head_arguments


def arguments_of(device, dtype=torch.bfloat16, rows=300, width=72, vocab=777):
    arguments = head_arguments(device, dtype, (rows,), width, vocab) | {"bias": None}
    arguments["target"][:3] = torch.tensor([0, vocab - 1, -100])[:rows]
    return arguments


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "width", "vocab"), [(1, 8, 5), (128, 64, 256), (300, 72, 777), (700, 328, 33000)])
def test_sizes(gpu_kernels, dtype, plan, rows, width, vocab):
    check_head(**arguments_of(gpu_kernels, dtype, rows, width, vocab))


@pytest.mark.parametrize(
    "options",
    [{"softcap": 2.0}, {"logit_scale": 0.3}, {"z_loss": 0.01}, {"label_smoothing": 0.1}],
    ids="+".join,
)
def test_options(gpu_kernels, plan, options):
    check_head(**arguments_of(gpu_kernels) | options)


@pytest.mark.parametrize("frozen", ["hidden", "weight"])
def test_one_gradient(gpu_kernels, plan, frozen):
    check_head(frozen=(frozen,), **arguments_of(gpu_kernels))


@pytest.mark.parametrize("shifts", [(-100, -100, -100), (120, 0, -120), (0, -60, 43), (45, 43, 44), (-45, -43, -200)])
def test_logits_beyond_the_range_of_their_exponentials(gpu_kernels, plan, shifts):
    """Each 256 columns are shifted alike. GPT-2's logits lie round -100."""
    arguments = arguments_of(gpu_kernels, vocab=768)
    arguments["hidden"][:, 0] = 1
    arguments["weight"][:, 0] = torch.tensor(shifts).repeat_interleave(256)
    check_head(**arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_log_probs(gpu_kernels, dtype):
    arguments = arguments_of(gpu_kernels, dtype, vocab=40001)
    check("linear_logprobs", temperature=0.7, memory_budget=4 << 20, **arguments)


def test_argmax_is_the_first_of_equals(gpu_kernels):
    arguments = arguments_of(gpu_kernels, vocab=40001)
    for key in ("hidden", "weight"):
        arguments[key] = arguments[key].sign()
    expected = (arguments["hidden"].float() @ arguments["weight"].float().T).argmax(-1)
    argmax = F.linear_logprobs(**arguments, return_argmax=True)[2]
    assert torch.equal(argmax, expected.masked_fill(arguments["target"] == -100, -1))


def test_more_rows_than_the_scratch_holds(gpu_kernels):
    check_head(**arguments_of(gpu_kernels, rows=8300, width=16, vocab=66000))


def test_a_bad_label_gives_no_gradient_after_its_error_was_raised(gpu_kernels, plan):
    arguments = arguments_of(gpu_kernels)
    arguments["target"][5] = 777
    hidden = arguments["hidden"].requires_grad_()
    loss = F.linear_cross_entropy(**arguments)
    assert loss.isnan()
    with pytest.raises(IndexError, match="777"):
        F.linear_cross_entropy(**arguments)
    (dhidden,) = torch.autograd.grad(loss, hidden)
    assert not dhidden.any()


def test_an_ignored_row_may_hold_anything(gpu_kernels, plan):
    arguments = arguments_of(gpu_kernels)
    arguments["hidden"][2] = torch.nan
    results = evaluate(F.linear_cross_entropy, arguments, [torch.ones((), device=gpu_kernels)], ("weight",))
    assert results["out0"].isfinite()
    assert results["dhidden"].isfinite().all()
