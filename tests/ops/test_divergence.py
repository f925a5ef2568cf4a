import math
from unittest import mock

import pytest
import torch

import fusedlm.functional as F
from fusedlm import nn
from fusedlm._ops import divergence
from fusedlm._ops.lm_head import Plan
from fusedlm._ops.torch_library import TORCH

from . import reference
from .examples import divergence_noise
from .harness import as_double, check, evaluate, kernel_calls, misaligned, randn

BETAS = pytest.mark.parametrize("beta", [0, 0.3, 1])
STUDENT = "hidden", "weight", "bias"
MiB = 1 << 20


@pytest.fixture(params=[Plan.ACCUMULATE, Plan.RECOMPUTE], ids=lambda plan: plan.name.lower())
def plan(request):
    """With chunks so small that there are several, each filled in several pieces."""

    def forced(needs, hidden, weight, by_row, memory_budget):
        return request.param if needs and not by_row else Plan.RECOMPUTE, 20_000, 12_000

    with mock.patch.object(divergence, "choose_plan", forced):
        yield


def heads(device, dtype, rows=(3, 13), vocab=301, widths=(40, 24), biases=True):
    arguments = {"mask": (torch.rand(rows) < 0.75).to(device)}
    arguments["mask"].view(-1)[:2] = torch.tensor([True, False])
    for prefix, width in zip(("", "teacher_"), widths, strict=True):
        arguments[f"{prefix}hidden"] = randn(*rows, width, on=device, dtype=dtype)
        arguments[f"{prefix}weight"] = randn(vocab, width, on=device, dtype=dtype, std=width**-0.5)
        arguments[f"{prefix}bias"] = randn(vocab, on=device, dtype=dtype, std=0.5) if biases else None
    return arguments


def of_logits(student, teacher):
    """Heads whose logits are exactly these."""
    eye = torch.eye(len(student), device=student.device, dtype=student.dtype)
    return {"hidden": eye, "weight": student.T.contiguous(), "teacher_hidden": eye, "teacher_weight": teacher.T}


def check_divergence(**arguments):
    return check("linear_divergence", noise=divergence_noise(**arguments), **arguments)


def results_of(function, arguments, upstream=1.0):
    return evaluate(function, arguments, [torch.as_tensor(upstream, device=arguments["hidden"].device)])


def exact_results(arguments):
    return results_of(reference.linear_divergence, {key: as_double(value) for key, value in arguments.items()})


@BETAS
@pytest.mark.parametrize("vocab", [5, 1101])
def test_sizes(backend, dtype, plan, beta, vocab):
    check_divergence(**heads(backend, dtype, vocab=vocab), beta=beta, return_entropy=True)


@BETAS
@pytest.mark.parametrize(("vocab", "biases"), [(8200, True), (50257, True), (151936, False)])
@pytest.mark.parametrize(
    "options", [{}, {"float32_logits": True}, {"reduction": "none"}], ids=lambda options: "+".join(options) or "mean"
)
def test_rows_longer_than_shared_memory(gpu, dtype, beta, vocab, biases, options):
    """Plain rounds its logits after the bias, and over so few rows that may happen to cost it nothing."""
    arguments = heads(gpu, dtype, (2, 9), vocab, biases=biases) | options
    noise = dict.fromkeys(("out0", "out1"), torch.finfo(dtype).eps)
    check("linear_divergence", noise=noise, **arguments, beta=beta, return_entropy=True)


@BETAS
def test_two_chunks_of_a_real_width(gpu_kernels, beta):
    arguments = heads(gpu_kernels, torch.bfloat16, (1000,), 16384, (512, 1024), biases=False)
    assert divergence.choose_plan(STUDENT, arguments["hidden"], arguments["weight"], False, 48 * MiB)[0] is Plan.HALVE
    check_divergence(**arguments, beta=beta, memory_budget=48 * MiB)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": None, "bias": None, "teacher_bias": None},
        {"reduction": "sum", "beta": 0.01},
        {"reduction": "none", "beta": 0.99},
        {"num_items_in_batch": 40, "temperature": 2.5},
        {"softcap": 3.0, "teacher_logit_scale": 0.5, "temperature": 0.8, "beta": 0},
        {"teacher_softcap": 3.0, "logit_scale": 0.5, "beta": 1},
        {"float32_logits": True, "softcap": 3.0},
    ],
    ids="+".join,
)
def test_options(device, dtype, plan, options):
    check_divergence(**heads(device, dtype) | options)


@pytest.mark.parametrize("trained", STUDENT)
def test_any_one_tensor_may_be_the_only_one_trained(device, plan, trained):
    check_divergence(**heads(device, torch.bfloat16), frozen=[name for name in STUDENT if name != trained])


def test_misaligned_operands(device, dtype):
    check_divergence(**{name: misaligned(tensor) for name, tensor in heads(device, dtype).items()})


@pytest.mark.parametrize(("student", "teacher"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_heads_of_different_dtypes(device, plan, student, teacher):
    theirs = {name: tensor for name, tensor in heads(device, teacher).items() if "teacher" in name}

    def plain(**arguments):
        return reference.linear_divergence(**arguments, float32_logits=True)

    check_divergence(**heads(device, student) | theirs, against=plain)


def test_autocast(device):
    arguments = heads(device, torch.float32)
    fused = results_of(torch.autocast(device.type, torch.bfloat16)(F.linear_divergence), arguments)
    cast = {name: tensor if name == "mask" else tensor.bfloat16() for name, tensor in arguments.items()}
    assert torch.equal(fused["out0"], F.linear_divergence(**cast))
    assert not torch.equal(fused["dweight"], fused["dweight"].bfloat16().float())
    for name, exact in exact_results(arguments).items():
        assert fused[name].dtype == torch.float32
        assert torch.dist(fused[name], exact) < 0.02 * exact.norm()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_graph_serves_every_length(device, reduction):
    torch.compiler.reset()
    compiled = torch.compile(F.linear_divergence, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in (9, "default"), (17, "fail_on_recompile"):
        arguments = heads(device, torch.bfloat16, (rows,)) | {"mask": None, "reduction": reduction}
        upstream = [0.5] * rows if reduction == "none" else 0.5
        with torch.compiler.set_stance(stance):
            results = results_of(compiled, arguments, upstream)
        torch.testing.assert_close(results, results_of(F.linear_divergence, arguments, upstream), rtol=0, atol=0)


def test_the_teacher_and_the_entropy_have_no_gradient(device):
    arguments = {name: t.requires_grad_(name != "mask") for name, t in heads(device, torch.float32).items()}
    loss, entropy = F.linear_divergence(**arguments, return_entropy=True)
    loss.backward()
    assert not entropy.requires_grad
    assert [name for name, tensor in arguments.items() if tensor.grad is not None] == list(STUDENT)


@BETAS
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_ignored_row_may_hold_anything(device, dtype, plan, beta, reduction):
    arguments = heads(device, dtype) | {"beta": beta, "reduction": reduction}
    mask = arguments["mask"]
    clean = results_of(F.linear_divergence, arguments, mask.float() if reduction == "none" else 1.0)
    arguments["hidden"][~mask], arguments["teacher_hidden"][~mask] = math.nan, math.inf
    upstream = torch.where(mask, 1, math.inf) if reduction == "none" else 1.0
    torch.testing.assert_close(results_of(F.linear_divergence, arguments, upstream), clean, rtol=0, atol=0)
    overflowed = results_of(F.linear_divergence, arguments, upstream * math.inf)
    assert not overflowed["dhidden"][~mask].any()
    assert not overflowed["dhidden"][mask].isfinite().any()


@pytest.mark.parametrize("rows", [0, 5])
def test_no_live_row(device, plan, rows):
    arguments = heads(device, torch.bfloat16, (5,)) | {"mask": torch.zeros(5, dtype=torch.bool, device=device)}
    arguments |= {name: arguments[name][:rows] for name in ("hidden", "teacher_hidden", "mask")}
    results = results_of(F.linear_divergence, arguments | {"reduction": "sum"}, math.inf)
    assert not any(result.any() for result in results.values())
    assert F.linear_divergence(**arguments).isnan()


@pytest.mark.parametrize("name", ["hidden", "teacher_hidden"])
def test_nan_in_a_live_row_stays_there(backend, dtype, name):
    arguments = heads(backend, dtype) | {"mask": None}
    arguments[name][1, 2, 0] = math.nan
    assert F.linear_divergence(**arguments, reduction="none").isnan().nonzero().tolist() == [[1, 2]]


@BETAS
def test_tokens_that_both_heads_forbid(backend, dtype, beta):
    arguments = heads(backend, dtype) | {"beta": beta}
    allowed = {name: t[:200] if name.endswith(("weight", "bias")) else t for name, t in arguments.items()}
    arguments["bias"][200:] = arguments["teacher_bias"][200:] = -math.inf
    results, expected = results_of(F.linear_divergence, arguments), exact_results(allowed)
    assert not results["dweight"][200:].any()
    for name in ("out0", "dhidden"):
        assert torch.dist(results[name], expected[name]) < 16 * torch.finfo(dtype).eps * expected[name].norm()


@BETAS
def test_distributions_far_apart(backend, dtype, beta):
    student, teacher = (randn(6, 200, on=backend, dtype=dtype, std=60) for _ in range(2))
    student[:, :3] = teacher[:, 2:6] = 250  # with no token in common, the JSD would have no gradient to compare
    check_divergence(**of_logits(student, teacher), beta=beta, return_entropy=True, frozen=["hidden"])


@BETAS
@pytest.mark.parametrize("options", [{"temperature": 0.7}, {"softcap": 3.0, "teacher_softcap": 3.0}], ids="+".join)
def test_a_copy_of_the_teacher_has_no_loss_and_no_gradient(backend, dtype, beta, options):
    logits = randn(8, 1000, on=backend, dtype=dtype, std=3)
    results = results_of(F.linear_divergence, of_logits(logits, logits) | options | {"beta": beta})
    assert not any(result.any() for result in results.values())


@BETAS
@pytest.mark.parametrize(("gap", "lead"), [(1e-4, 0), (1e-2, 30)], ids=["close", "confident"])
def test_small_losses_and_gradients_keep_their_digits(backend, beta, gap, lead):
    """Plain float32 arithmetic gets no digit of either loss."""
    teacher = randn(8, 1000, on=backend, dtype=torch.float32, std=2)
    teacher[:, 7] += lead
    arguments = of_logits(teacher + gap * torch.randn_like(teacher), teacher) | {"beta": beta}
    results, exact = results_of(F.linear_divergence, arguments), exact_results(arguments)
    assert torch.dist(results["dweight"], exact["dweight"]) < 1e-4 * exact["dweight"].norm()
    assert results["out0"].item() == pytest.approx(exact["out0"].item(), rel=0.02, abs=0)


@BETAS
def test_small_gradients_of_confident_16_bit_logits(backend, beta):
    student, teacher = (randn(8, 1000, on=backend, dtype=torch.bfloat16) for _ in range(2))
    student[:, 7] = teacher[:, 7] = 24
    arguments = of_logits(student, teacher) | {"beta": beta}
    results, exact = results_of(F.linear_divergence, arguments), exact_results(arguments)
    assert torch.dist(results["dweight"], exact["dweight"]) < 0.01 * exact["dweight"].norm()


def test_float32_logits_keep_what_rounding_would_lose(device):
    arguments = heads(device, torch.bfloat16, widths=(64, 64), biases=False)
    arguments["teacher_hidden"], arguments["teacher_weight"] = arguments["hidden"], arguments["weight"].clone()
    arguments["teacher_weight"][:, 0] *= 1.01
    exact = exact_results(arguments)["dhidden"]
    narrow, wide = (
        results_of(F.linear_divergence, arguments | {"float32_logits": on})["dhidden"] for on in (False, True)
    )
    assert torch.dist(wide, exact) < 0.01 * exact.norm() < torch.dist(narrow, exact)


@pytest.mark.parametrize("budget", [1 * MiB, 6 * MiB])
@pytest.mark.parametrize("float32_logits", [False, True])
def test_memory_stays_within_the_budget(budget, float32_logits):
    """One head's logits alone would take 7.8 MiB."""
    arguments = heads("cpu", torch.bfloat16, (1000,), 4096, (16, 8))
    with mock.patch.object(TORCH, "workspace", wraps=TORCH.workspace) as workspace:
        results_of(F.linear_divergence, arguments | {"memory_budget": budget, "float32_logits": float32_logits})
    assert max(call.args[1] for call in workspace.call_args_list) < budget + MiB // 8


def test_a_large_head_is_summed_in_two_chunks_by_default():
    hidden, weight = (torch.empty(rows, 2048, dtype=torch.bfloat16, device="meta") for rows in (8192, 151936))
    plan, chunk_bytes, logits_bytes = divergence.choose_plan(STUDENT, hidden, weight, False, None)
    assert plan is Plan.HALVE
    assert chunk_bytes + logits_bytes + weight.nbytes + 2 * hidden.nbytes < 3 << 30


# ---- Liger's modules ----


def liger_operands(device, teacher_vocab=301):
    arguments = heads(device, torch.float32, (20,))
    arguments |= {
        name: t for name, t in heads(device, torch.float32, (20,), teacher_vocab).items() if "teacher" in name
    }
    labels = torch.randint(301, (20,), device=device).masked_fill(~arguments["mask"], -1)
    operands = [arguments[name].requires_grad_() for name in ("hidden", "weight", "teacher_hidden", "teacher_weight")]
    return arguments, operands, labels


def assert_same_loss(loss, expected, leaves):
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), torch.autograd.grad(expected, leaves))


@pytest.mark.parametrize("has_labels", [True, False])
def test_ligers_jsd(device, has_labels):
    arguments, operands, labels = liger_operands(device)
    arguments |= {"bias": None, "teacher_bias": None} | ({} if has_labels else {"mask": None})
    given, settings = (*operands, labels if has_labels else None), (0.1, -1, 2.0)
    for loss in nn.LigerFusedLinearJSD(*settings)(*given), nn.liger_fused_linear_jsd(*given, *settings):
        assert_same_loss(loss, reference.linear_divergence(**arguments, beta=0.1, temperature=2.0), operands[:2])


@pytest.mark.parametrize("teacher_vocab", [301, 320])
def test_ligers_chunked_loss(device, teacher_vocab):
    arguments, operands, labels = liger_operands(device, teacher_vocab)
    module = nn.LigerFusedLinearJSDLoss(0.25, 2.0, 0.1, -1, 3.0, return_soft_hard_loss=True)
    loss, soft, hard = module(*operands, labels, arguments["bias"], arguments["teacher_bias"])

    logits = torch.nn.functional.linear(*(arguments[name] for name in STUDENT))
    expected_hard = torch.nn.functional.cross_entropy(logits, labels, ignore_index=-1)
    padded = {"hidden": logits, "weight": torch.eye(teacher_vocab, 301, device=device), "bias": None}
    expected_soft = reference.linear_divergence(**arguments | padded, beta=0.1, temperature=3.0)
    torch.testing.assert_close((soft, hard), (expected_soft, expected_hard))
    assert_same_loss(loss, 0.25 * expected_hard + 2 * expected_soft, operands[:2])


def test_a_hard_loss_of_no_weight_is_not_computed(device):
    arguments, operands, labels = liger_operands(device)
    with kernel_calls() as calls:
        loss = nn.LigerFusedLinearJSDLoss(0, 2.0, ignore_index=-1)(*operands, labels)
    assert calls == {"divergence_forward": 1}
    torch.testing.assert_close(
        loss, 2 * reference.linear_divergence(**arguments | {"bias": None, "teacher_bias": None})
    )


@pytest.mark.parametrize("module", [nn.LigerFusedLinearJSD, nn.LigerFusedLinearJSDLoss])
def test_ligers_mean_of_no_rows_is_zero(device, module):
    _, operands, labels = liger_operands(device)
    assert module()(*operands, torch.full_like(labels, -100)) == 0
    with pytest.raises(ValueError, match="temperature is 0"):
        module(temperature=0)
