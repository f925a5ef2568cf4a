"""The raw decoder: what it keeps, what it refuses, and its GEMMs. tests/generation compares it with models."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from fusedlm import _C
from fusedlm._hf.leaves.activations import KERNEL_CODES
from fusedlm._ops.layer import DTYPE_CODES, Linear, Norm, flatten_half
from fusedlm._ops.torch_library import TORCH

from .harness import assert_accurate, randn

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


def check_gemms(device, dtype, rows, width, inner, vocab, gated=True):
    """One MLP and the head meet the accuracy rule, and give the same bits when launched and when replayed."""
    like, steps = {"on": device, "dtype": dtype}, 4

    def linear(outputs, inputs):
        return Linear(randn(outputs, inputs, **like, std=inputs**-0.5), randn(outputs, **like))

    table, gain = randn(rows, width, **like), 1 + randn(width, **like, std=0.2)
    inputs, down, head = [linear(inner, width) for _ in range(1 + gated)], linear(width, inner), linear(vocab, width)

    def reference(dtype):
        def project(x, by):
            return F.linear(x, by.weight.to(dtype), by.bias.to(dtype))

        def normed(x):
            return F.rms_norm(x, (width,), gain.to(dtype), 1e-6)

        x = table.to(dtype)
        gate, *up = (project(normed(x), each) for each in inputs)
        x = x + project(F.silu(gate) * up[0] if gated else F.gelu(gate), down)
        return x, project(normed(x), head)

    handle, norm, x = _C.new_decoder(), Norm(gain, None, 1e-6), torch.empty_like(table)
    state, logits = torch.zeros(3, rows, dtype=torch.int64, device=device), torch.empty(rows, vocab, device=device)
    marks = torch.zeros_like(logits, dtype=torch.uint8)
    sampler = 1.0, 0.0, 1.0, 0, 1.0, 0, 1.0, 0.0, 0, None, marks, state, logits, None
    TORCH.launch(_C.decoder_begin, x, steps, table, 1.0, None, *norm, *head[:2], *sampler, handle)
    tensors, _, options = flatten_half(TORCH, x, norm, inputs, down, None, False, 0.0)
    core = KERNEL_CODES[None if gated else "none"], gated
    TORCH.launch(_C.decoder_add_mlp, *tensors, DTYPE_CODES[dtype], False, *options, *core, handle)

    context = {"matmul": TORCH.matmul, "stream": torch.cuda.current_stream().cuda_stream if x.is_cuda else None}
    workspace, results = marks.new_empty(_C.decoder_step(handle, **context)), []
    for _ in range(steps):
        state[0] = torch.arange(rows)
        x.fill_(torch.nan), logits.fill_(torch.nan), workspace.fill_(255)
        assert _C.decoder_step(handle, workspace=workspace, **context) == 0
        results.append((x.clone(), logits.to(dtype)))
    for name, *each in zip(("x", "logits"), results[0], reference(dtype), reference(torch.float64), strict=True):
        assert_accurate(name, *each)
    assert all(torch.equal(*pair) for later in results[1:] for pair in zip(later, results[0], strict=True))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(("rows", "inner"), [(9, 40), (33, 43)])
def test_gemms_of_either_mlp(device, rows, inner, gated):
    check_gemms(device, torch.float16, rows, 72, inner, 211, gated)


# On 132 SMs the first four take tiles of 16, 32, 64 and 128 outputs, each ragged in N and K and deeper than its ring.
# The last two add the residual in wide tiles, and the very last has rows too wide for shared memory even at 8.
@pytest.mark.parametrize(
    ("width", "inner", "vocab"),
    [(2056, 40, 211), (2312, 1496, 3001), (1160, 3000, 7001), (584, 8200, 40001), (4232, 8, 65), (16392, 72, 99)],
)
@pytest.mark.parametrize("rows", [8, 9, 16, 17, 32, 33, 64, 65])
def test_gemms_in_every_tile(gpu_kernels, rows, width, inner, vocab):
    check_gemms(gpu_kernels, torch.float16 if rows in (16, 33) else torch.bfloat16, rows, width, inner, vocab)
