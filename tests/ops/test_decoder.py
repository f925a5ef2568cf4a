"""The raw decoder: what it keeps, and what it refuses. tests/generation compares its steps with models'."""

import weakref

import pytest
import torch

from fusedlm import _C
from fusedlm.functional._layer import Linear, Norm, flatten_half
from fusedlm.functional._torch import TORCH

BATCH, WIDTH, VOCAB, STEPS = 2, 16, 24, 3
NORM = Norm(None, None, 1e-6)


class Raw:
    """A decoder whose head makes each token's successor the likeliest."""

    def __init__(self):
        self.handle, self.x = _C.new_decoder(), torch.empty(BATCH, WIDTH)
        self.state = torch.tensor([[3, 7], [0, 0], [0, 0]])

    def begin(self, steps=STEPS, vocab=VOCAB):
        table = torch.randn(VOCAB, WIDTH).sign()
        head = *NORM, table.roll(1, 0), None
        options = 1.0, 0.0, 1.0, 0, 1.0, 0, 1.0, 0.0, 0
        sampler = *options, None, torch.zeros(BATCH, vocab, dtype=torch.uint8), self.state, None, None
        TORCH.launch(_C.decoder_begin, self.x, steps, table, 1.0, None, *head, *sampler, self.handle)
        return weakref.ref(table)

    def attend(self, x=None, keys=STEPS, kv_heads=1, angles=STEPS):
        """Adds nothing to the residual stream. Returns the values."""
        linears = [Linear(torch.randn(WIDTH + 16, WIDTH))], Linear(torch.zeros(WIDTH, WIDTH))
        tensors, _, options = flatten_half(TORCH, self.x if x is None else x, NORM, *linears, None, False, 0.0)
        cache, rope = torch.zeros(2, BATCH, keys, kv_heads, 8), torch.ones(2, 1, angles, 8)
        core = None, None, 0.0, 0.0, *rope, False, *cache, None, 0, 1.0, 0.0
        TORCH.launch(_C.decoder_add_attention, *tensors, 0, False, *options, *core, self.handle)
        return cache[1]

    def step(self):
        wanted_bytes = _C.decoder_step(self.handle, matmul=TORCH.matmul)
        _C.decoder_step(self.handle, workspace=torch.empty(wanted_bytes, dtype=torch.uint8), matmul=TORCH.matmul)


def test_it_keeps_its_tensors_for_as_long_as_it_lives():
    raw = Raw()
    table = raw.begin()
    raw.step()
    assert table() is not None and raw.state[0].tolist() == [4, 8]
    del raw
    assert table() is None


@pytest.mark.parametrize(("count", "slot"), [(1, 3), (-5, 2), (2**63 - 1, 4)])
def test_no_count_leads_outside_the_cache(count, slot):
    raw = Raw()
    raw.begin()
    values = raw.attend(keys=STEPS + 2)
    raw.state[2] = count
    raw.step()
    assert values.any(3).any(2).any(0).nonzero().flatten().tolist() == [slot]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda raw: raw.step(), "the decoder has not been begun"),
        (lambda raw: raw.attend(), "the decoder has not been begun"),
        (lambda raw: raw.begin(steps=0), "steps is 0"),
        (lambda raw: raw.begin(vocab=5), "marks has shape"),
        (lambda raw: (raw.begin(), raw.begin()), "has been begun already"),
        (lambda raw: (raw.begin(), raw.attend(x=raw.x.clone())), "is not what the decoder began with"),
        (lambda raw: (raw.begin(), raw.attend(keys=2)), "k has room for 2 keys, but there are 3 steps"),
        (lambda raw: (raw.begin(), raw.attend(kv_heads=2)), "does not fit 2 kv_heads of 8"),
        (lambda raw: (raw.begin(), raw.attend(angles=2)), "cos has shape"),
        (lambda raw: (raw.begin(), raw.step(), raw.attend()), "can take no more layers"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(Raw())


def test_it_must_be_a_decoder_and_serves_one_call_at_a_time():
    with pytest.raises(TypeError, match="decoder is None, but must come from new_decoder"):
        _C.decoder_step(None)
    raw = Raw()
    raw.begin()
    with pytest.raises(RuntimeError, match="decoder is in use by another call"):
        _C.decoder_step(raw.handle, matmul=TORCH.matmul, allocate=lambda *_: raw.step())
    raw.step()
    assert raw.state[2].tolist() == [1, 1]
