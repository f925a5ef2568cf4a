"""Indices that are each in range, but wrong together: an IndexError at once, or on a GPU in the next call."""

import contextlib

import pytest
import torch
from quantization.test_int8_kernels import Layer

from fusedlm import _C
from fusedlm._ops.torch_library import TORCH

from .programs import forget_bad_indices, raise_bad_indices

TOKENS = 4500  # several blocks check them on a GPU, each in several rounds


@contextlib.contextmanager
def raises_by_the_next_call(device, message):
    try:
        with pytest.raises(IndexError, match=message):
            yield
            raise_bad_indices(device)
    finally:
        forget_bad_indices(device)


def encode(x, slots):
    masks = {"slots": slots.int(), "cu_seqlens": torch.arange(0, TOKENS + 1, 50), "tokens": TOKENS}
    torch.manual_seed(1)
    return Layer("ffffff", width=16, inner=16, heads=1)(x, masks=masks)


@pytest.fixture
def padded(backend):
    """The tokens, and their slots in order, with padding at the end."""
    slots = torch.arange(TOKENS + 20).view(1, -1)
    return torch.randn(*slots.shape, 16).to(backend, torch.float16), slots


def test_slots_may_come_in_any_order(backend, padded):
    x, slots = padded
    order = torch.randperm(slots.numel())
    assert torch.equal(encode(x[:, order], slots[:, order]), encode(x, slots)[:, order])
    raise_bad_indices(backend)


@pytest.mark.parametrize("slot", [0, 2047, 2048, TOKENS - 1])
def test_a_slot_that_no_token_takes(backend, padded, slot):
    x, slots = padded
    slots[0, slot] = -1
    with raises_by_the_next_call(backend, rf"slots h\w+ {slot} for (0|no) token.* each number below {TOKENS} once"):
        encode(x, slots)


@pytest.mark.parametrize("slot", [0, TOKENS - 1])
def test_a_slot_that_two_tokens_take(backend, padded, slot):
    x, slots = padded
    slots[0, -1] = slot
    with raises_by_the_next_call(backend, rf"slots h\w+ {slot} for (2 tokens|no token or for several)"):
        encode(x, slots)


@pytest.mark.parametrize("place", [1, 16, 39])
def test_ids_that_fall(backend, place):
    ids, order = torch.full((40,), 3, device=backend), torch.arange(40, device=backend)
    ids[place] = 1
    dy, dweight = torch.ones(40, 8, device=backend), torch.zeros(4, 8, device=backend)
    with raises_by_the_next_call(backend, "1 after 3, but .*must be sorted"):
        TORCH.launch(_C.embedding_backward, dy=dy, ids=ids, order=order, padding_id=-1, dweight=dweight)
