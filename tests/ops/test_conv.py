from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusedlm.functional import causal_conv1d

from .harness import check, randn, stock_code

check_conv = partial(check, "causal_conv1d")


def arguments_of(on, dtype, batch=2, length=9, channels=20, taps=4, sequences=None):
    random = partial(randn, on=on, dtype=dtype)
    tensors = {"x": random(batch, length, channels), "weight": random(channels, taps), "bias": random(channels)}
    state = {"initial_state": random(sequences or batch, channels, taps), "output_final_state": True}
    return tensors | state | {"activation": "silu"}


@pytest.mark.parametrize("taps", [1, 2, 3, 4])
def test_sequences_shorter_and_longer_than_the_filter(backend, dtype, taps):
    for length, channels in ((1, 3), (2, 256), (3, 257), (5, 16), (70, 530), (130, 1032)):
        check_conv(**arguments_of(backend, dtype, length=length, channels=channels, taps=taps))


def test_it_is_torchs_convolution():
    x, weight, bias = torch.randn(2, 9, 6), torch.randn(6, 4), torch.randn(6)
    expected = F.conv1d(x.mT, weight[:, None], bias, padding=3, groups=6)[..., :9].mT
    torch.testing.assert_close(causal_conv1d(x, weight, bias), (expected, None))
    torch.testing.assert_close(causal_conv1d(x, weight, bias, activation="swish")[0], F.silu(expected))


def test_a_final_state_continues_the_sequence():
    x, weight, state, pieces = torch.randn(2, 9, 6), torch.randn(6, 4), None, []
    for piece in x.split([2, 0, 1, 5, 1], 1):
        y, state = causal_conv1d(piece, weight, initial_state=state, output_final_state=True)
        pieces.append(y)
    assert torch.equal(torch.cat(pieces, 1), causal_conv1d(x, weight)[0]) and torch.equal(state, x[:, -4:].mT)


def packed(device, dtype):
    """Documents of one to three tokens, an empty sequence, and a restart on a sequence's first token."""
    restarts = torch.zeros(1, 20, dtype=torch.bool, device=device)
    restarts[0, [1, 3, 6, 9, 19]] = True
    boundaries = {"cu_seqlens": torch.tensor([0, 9, 9, 11, 20], device=device), "restarts": restarts}
    return arguments_of(device, dtype, batch=1, length=20, sequences=4) | boundaries


def test_packed_sequences_and_documents(backend, dtype):
    check_conv(**packed(backend, dtype))


@pytest.mark.parametrize("restart", range(60, 69))
def test_a_document_that_starts_near_a_chunks_edge(device, restart):
    restarts = torch.arange(69, device=device).repeat(2, 1) == restart
    check_conv(**arguments_of(device, torch.bfloat16, length=69, channels=16), restarts=restarts)


def test_nan_stays_in_its_document(device):
    x = torch.randn(1, 8, 5).index_fill(1, torch.tensor([3, 4]), torch.nan).to(device).requires_grad_()
    restarts = torch.tensor([[0, 0, 0, 1, 0, 1, 0, 0]], device=device) > 0
    y, _ = causal_conv1d(x, torch.randn(5, 4, device=device), activation="silu", restarts=restarts)
    y.sum().backward()
    assert y.isnan().any(2).tolist() == x.grad.isnan().any(2).tolist() == [[i in (3, 4) for i in range(8)]]


def test_the_weights_gradient_over_many_tokens(device):
    x, weight = torch.rand(1, 100_000, 8, device=device), torch.randn(8, 4, device=device, requires_grad=True)
    causal_conv1d(x, weight)[0].sum().backward()
    torch.testing.assert_close(weight.grad[:, 3], x.double().sum((0, 1)).float(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8), (2, 5, 0)])
def test_empty_inputs(device, shape):
    random = partial(torch.randn, device=device, requires_grad=True)
    x, weight, state = random(shape), random(shape[2], 4), random(shape[0], shape[2], 4)
    y, final = causal_conv1d(x, weight, initial_state=state, output_final_state=True)
    (y.sum() + final.sum()).backward()
    assert y.shape == shape and torch.equal(final, state) and state.grad.eq(1).all() and not weight.grad.any()


def test_stock_code_with_packed_sequences(dtype):
    with stock_code():
        check_conv(fallback=True, **packed("cpu", dtype))


@pytest.mark.parametrize("boundaries", [[0, 4, 8], [0, 10, 9], [1, 4, 9], [0, -(2**40), 9]], ids=str)
def test_a_gpu_reports_bad_boundaries_at_the_next_call(gpu, boundaries):
    x, weight = torch.ones(1, 9, 8, device=gpu), torch.ones(8, 4, device=gpu)
    assert not causal_conv1d(x, weight, cu_seqlens=torch.tensor(boundaries, device=gpu))[0].any()
    with pytest.raises(IndexError, match="must rise from 0 to the length 9"):
        causal_conv1d(x, weight)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(9, 20)}, ValueError, r"x has shape \[9, 20\], but must have shape \[batch, seq, channels\]"),
        ({"x": torch.ones(2, 9, 20).long()}, TypeError, "x has dtype int64|x has dtype torch.int64"),
        ({"weight": torch.ones(20, 1, 4)}, ValueError, r"weight has shape \[20, 1, 4\]"),
        ({"weight": torch.ones(19, 4)}, ValueError, r"weight has shape \[19, 4\]"),
        ({"weight": torch.ones(20, 5)}, ValueError, "weight has 5 taps, but must have 1 to 4"),
        ({"bias": torch.ones(19)}, ValueError, r"bias has shape \[19\]"),
        ({"initial_state": torch.ones(2, 20, 3)}, ValueError, r"initial_state has shape \[2, 20, 3\]"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"restarts": torch.ones(2, 9)}, TypeError, "restarts has dtype"),
        ({"cu_seqlens": torch.tensor([0, 4, 9])}, ValueError, "cu_seqlens needs a batch of 1"),
        ({"x": torch.ones(1, 9, 20), "cu_seqlens": torch.tensor([0, 4, 8])}, IndexError, "cu_seqlens ends at 8"),
        ({"x": torch.ones(1, 9, 20), "cu_seqlens": torch.tensor([0, 10, 9])}, IndexError, r"cu_seqlens\[1\] is 10"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d(**arguments_of("cpu", torch.float32) | change)
