import pytest
import torch

import fusedlm.functional as F

from . import reference
from .harness import check, labels, misaligned, randn

OPTIONS = [
    {"label_smoothing": 0.2},
    {"z_loss": 0.05},
    {"softcap": 3.0},
    {"logit_scale": 0.4},
    {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 5.0, "logit_scale": 0.7},
]
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def loss_arguments(device, dtype, rows=(3, 7), vocab=1001):
    return {
        "logits": randn(*rows, vocab, on=device, dtype=dtype, std=3),
        "target": labels(*rows, vocab=vocab, on=device),
    }


@pytest.mark.parametrize("vocab", [2, 7, 64, 1001, 4096, 50257, 151936])
def test_vocabularies(backend, dtype, vocab):
    arguments = loss_arguments(backend, dtype, (5,), vocab)
    arguments["target"][:2] = torch.tensor([0, vocab - 1])
    check("cross_entropy", reduction="none", **arguments)


@every_reduction
@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=lambda options: "+".join(options) or "plain")
def test_options(backend, reduction, options):
    for dtype in (torch.float32, torch.bfloat16):
        check("cross_entropy", reduction=reduction, **options, **loss_arguments(backend, dtype))


@pytest.mark.parametrize("rows", [(), (0,), (1,), (70000,)], ids=str)
def test_row_counts(backend, rows):
    check("cross_entropy", reduction="sum", **loss_arguments(backend, torch.float32, rows, vocab=8))


def test_int32_labels_and_an_ignore_index_in_the_vocabulary(backend):
    target = torch.arange(21, dtype=torch.int32, device=backend).view(3, 7) % 4
    check("cross_entropy", ignore_index=2, **loss_arguments(backend, torch.float32) | {"target": target})


def test_shifted_views(backend, dtype):
    logits, target = loss_arguments(backend, dtype).values()
    check("cross_entropy", logits=logits[:, :-1], target=target[:, 1:])
    check("cross_entropy", logits=misaligned(logits)[0, :-1, :992], target=target[0, 1:].clamp(max=991))


@pytest.mark.parametrize("kind", ["int", "tensor", "host-tensor"])
def test_num_items_in_batch(device, kind):
    count = 40 if kind == "int" else torch.tensor(40, device=device if kind == "tensor" else "cpu")
    check("cross_entropy", num_items_in_batch=count, **loss_arguments(device, torch.float32))


def test_micro_batches_add_up_to_the_batch(device):
    logits, target = loss_arguments(device, torch.float32, (4, 9)).values()
    count = target.ne(-100).sum()
    parts = [F.cross_entropy(*part, num_items_in_batch=count) for part in zip(logits, target, strict=True)]
    torch.testing.assert_close(sum(parts), F.cross_entropy(logits, target))


@every_reduction
def test_every_label_ignored(backend, reduction):
    logits = randn(4, 50, on=backend, dtype=torch.float32).requires_grad_()
    target = torch.full((4,), -100, device=backend)
    loss = F.cross_entropy(logits, target, reduction=reduction)
    loss.sum().backward()
    torch.testing.assert_close(
        loss, torch.nn.functional.cross_entropy(logits, target, reduction=reduction), equal_nan=True
    )
    assert logits.grad.eq(0).all()


def test_banned_tokens(backend, dtype):
    arguments = loss_arguments(backend, dtype, vocab=5000)
    arguments["logits"][..., :4500] = -torch.inf
    check("cross_entropy", **arguments | {"target": arguments["target"] % 500 + 4500})


def test_logits_far_from_zero(backend):
    arguments = loss_arguments(backend, torch.float32)
    check("cross_entropy", reduction="none", **arguments | {"logits": arguments["logits"] + 3000})


def test_sum_beyond_the_range_of_float16(backend):
    loss = check("cross_entropy", reduction="sum", **loss_arguments(backend, torch.float16, (20000,), 32))["out0"]
    assert loss > torch.finfo(torch.float16).max


def test_logits_shared_by_two_losses_and_two_backward_passes(device):
    x, target = loss_arguments(device, torch.float32).values()
    x.requires_grad_()
    gradients = []
    for module in (F, reference):
        logits = x.tanh()
        loss = module.cross_entropy(logits, target) + module.cross_entropy(logits, target.flip(0))
        gradients.append([torch.autograd.grad(loss * scale, x, retain_graph=True) for scale in (1000, 2000)])
        assert torch.equal(logits, x.tanh())
    torch.testing.assert_close(*gradients)
