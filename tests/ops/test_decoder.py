"""The raw decoder: what it keeps, what it refuses, and its GEMMs. tests/generation compares it with models."""

import re
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusedlm import _C
from fusedlm._blocks.halves import binding_of
from fusedlm._blocks.spec import RMS_NORM, Linear, Norm, Weight
from fusedlm._ops.activation import GELU_ERF, SILU
from fusedlm._ops.torch_library import TORCH

from . import halves, reference
from .harness import THREADS, assert_accurate, guarded_memory, randn
from .test_half_forms import DECODED, form
from .test_halves import EVERY_RANK, exact_dtype
from .test_sample import NEUTRAL

BATCH, WIDTH, VOCAB, STEPS = 2, 16, 24, 3
NORM = Norm(RMS_NORM, None, None, 1e-6)


def add(handle, arguments):
    key, tensors = halves.described(**arguments)
    TORCH.launch(_C.decoder_add, halves=(binding_of(key).handles, tensors), decoder=handle)


class Raw:
    """A decoder whose head makes each token's successor the likeliest."""

    def __init__(self):
        self.handle, self.x = _C.new_decoder(), torch.empty(BATCH, WIDTH)
        self.state = torch.tensor([[3, 7], [0, 0], [0, 0]])

    def begin(self, steps=STEPS, vocab=VOCAB):
        table = torch.randn(VOCAB, WIDTH).sign()
        ends = {"embedding": table, "embedding_scale": 1.0, "norm": NORM, "head": Linear(Weight(table.roll(1, 0)))}
        sampler = NEUTRAL | {"marks": torch.zeros(BATCH, vocab, dtype=torch.uint8), "state": self.state}
        TORCH.launch(_C.decoder_begin, x=self.x, steps=steps, **ends, **sampler, decoder=self.handle)
        return weakref.ref(table)

    def attend(self, width=WIDTH, keys=STEPS, kv_heads=1, angles=STEPS, **changes):
        """Adds nothing to the residual stream. Returns the values."""
        cache, shape = torch.zeros(2, BATCH, keys, kv_heads, 8), (BATCH, angles, width)
        half = halves.attention("cpu", torch.float32, heads=2, kv_heads=1, dim=8, fused=True, shape=shape, **changes)
        half.get("out_weight", cache).zero_()
        add(self.handle, half | {"k_cache": cache[0], "v_cache": cache[1]})
        return cache[1]

    def step(self):
        TORCH.launch(partial(_C.decoder_step, workspace=torch.empty(1 << 20, dtype=torch.uint8)), decoder=self.handle)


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
        (lambda raw: (raw.begin(), raw.attend(width=8)), "does not both read and make the 16 features of x"),
        (lambda raw: (raw.begin(), raw.attend(part="before")), "does not both read and make"),
        (lambda raw: (raw.begin(), raw.attend(dropout=0.1)), "dropout is on"),
        (lambda raw: (raw.begin(), raw.attend(causal=False)), "its attention is not causal"),
        (lambda raw: (raw.begin(), raw.attend(keys=2)), "k_cache has room for 2 keys, but there are 3 steps"),
        (lambda raw: (raw.begin(), raw.attend(kv_heads=2)), "k_cache has shape"),
        (lambda raw: (raw.begin(), raw.attend(angles=2)), "cos has shape"),
        (lambda raw: (raw.begin(), raw.step(), raw.attend()), "can take no more halves"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(Raw())


def test_it_must_be_a_decoder_and_serves_one_call_at_a_time():
    with pytest.raises(TypeError, match="decoder is 3, but must come from new_decoder"):
        _C.decoder_step(decoder=3)
    with pytest.raises(ValueError, match="the decoder has not been begun"):
        _C.decoder_step(decoder=None)
    raw = Raw()
    raw.begin()
    with pytest.raises(RuntimeError, match="decoder is in use by another call"):
        _C.decoder_step(
            decoder=raw.handle, workspace=raw.x.byte()[0], matmul=TORCH.matmul, allocate=lambda *_: raw.step()
        )
    raw.step()
    assert raw.state[2].tolist() == [1, 1]


def check_gemms(device, dtype, rows, width, inner, vocab, gated=True):
    """One MLP and the head meet the accuracy rule, and give the same bits when launched and when replayed."""
    like, steps = {"on": device, "dtype": dtype}, 4

    def linear(outputs, inputs):
        return Linear(Weight(randn(outputs, inputs, **like, std=inputs**-0.5)), randn(outputs, **like))

    table, gain = randn(rows, width, **like), 1 + randn(width, **like, std=0.2)
    inputs, down, head = [linear(inner, width) for _ in range(1 + gated)], linear(width, inner), linear(vocab, width)

    def plain(dtype):
        def project(x, by):
            return F.linear(x, by.weight.data.to(dtype), by.bias.to(dtype))

        def normed(x):
            return F.rms_norm(x, (width,), gain.to(dtype), 1e-3)

        x = table.to(dtype)
        gate, *up = (project(normed(x), each) for each in inputs)
        x = x + project(F.silu(gate) * up[0] if gated else F.gelu(gate), down)
        return x, project(normed(x), head)

    handle, norm, x = _C.new_decoder(), Norm(RMS_NORM, gain, None, 1e-3), torch.empty_like(table)
    state, logits = torch.zeros(3, rows, dtype=torch.int64, device=device), torch.empty(rows, vocab, device=device)
    marks = torch.zeros_like(logits, dtype=torch.uint8)
    ends = {"embedding": table, "embedding_scale": 1.0, "norm": norm, "head": head}
    sampler = NEUTRAL | {"marks": marks, "state": state, "logits": logits}
    TORCH.launch(_C.decoder_begin, x=x, steps=steps, **ends, **sampler, decoder=handle)
    half = {"x": x, "norm_weight": gain, "function": SILU if gated else GELU_ERF, "gated": gated}
    for name, each in [*zip(halves.LINEARS, inputs, strict=False), ("out", down)]:
        half |= {f"{name}_weight": each.weight.data, f"{name}_bias": each.bias}
    add(handle, half)

    context = {"matmul": TORCH.matmul, "stream": torch.cuda.current_stream().cuda_stream if x.is_cuda else None}
    workspace, results = marks.new_empty(_C.decoder_step(decoder=handle, **context)), []
    for _ in range(steps):
        state[0] = torch.arange(rows)
        x.fill_(torch.nan), logits.fill_(torch.nan), workspace.fill_(255)
        assert _C.decoder_step(decoder=handle, workspace=workspace, **context) == 0
        results.append((x.clone(), logits.to(dtype)))
    for name, *each in zip(("x", "logits"), results[0], plain(dtype), plain(torch.float64), strict=True):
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


# ---- Steps from an empty cache, against one causal pass over the tokens that they drew ----


def draw_ends(device, dtype, width, vocab):
    random = partial(randn, on=device, dtype=dtype)
    ends = {"table": random(vocab, width), "gain": random(width, mean=1, std=0.3)}
    return ends | {"weight": random(vocab, width, std=width**-0.5)}


def check_steps(calls, ends):
    """`calls` has the arguments of one or two halves for each `decoder_add`. Their x is [batch, steps, width]."""
    (batch, steps, width), vocab, dtype = calls[0]["x"].shape, len(ends["table"]), ends["table"].dtype

    def plain(dtype, tokens):
        *layers, e = (
            {key: t.to(dtype) if torch.is_tensor(t) and t.is_floating_point() else t for key, t in each.items()}
            for each in (*calls, ends)
        )
        x = e["table"][tokens] + (e["positions"][:, :, 0] if "positions" in e else 0)
        for arguments in layers:
            x = halves.plain(**arguments | {"x": x})
        return F.linear(reference.rms_norm(x, e["gain"], 1e-3), e["weight"], e.get("bias"))

    handle, tokens, found = _C.new_decoder(), [], []
    state = F.pad(torch.randint(vocab, (1, batch)), (0, 0, 0, 2)).to(ends["table"].device)
    with guarded_memory(), mock.patch.object(TORCH, "threads", return_value=THREADS):
        empty = partial(TORCH.empty, state)
        x, logits = empty((batch, width), dtype), empty((batch, vocab), torch.float32)
        sampler = NEUTRAL | {"marks": empty((batch, vocab), torch.uint8).zero_(), "state": state, "logits": logits}
        embedding = {"embedding": ends["table"], "embedding_scale": 1.0, "positions": ends.get("positions")}
        head = {
            "norm": Norm(RMS_NORM, ends["gain"], None, 1e-3),
            "head": Linear(ends.get("packed") or Weight(ends["weight"]), ends.get("bias")),
        }
        TORCH.launch(_C.decoder_begin, x=x, steps=steps, **embedding, **head, **sampler, decoder=handle)
        for arguments in calls:
            own = {name: arguments[name].float() for name in ("cos", "sin") if name in arguments}
            for prefix in (prefix for prefix in ("", "next_") if f"{prefix}heads" in arguments):
                shape = batch, steps, arguments[f"{prefix}kv_heads"], arguments[f"{prefix}dim"]
                own |= {name: empty(shape, dtype).zero_() for name in ("k_cache", "v_cache")}
            add(handle, arguments | own)
        workspace = TORCH.workspace(state, _C.decoder_step(decoder=handle, threads=THREADS, matmul=TORCH.matmul))
        stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else None
        for _ in range(steps):
            tokens.append(state[0].clone())
            TORCH.launch(partial(_C.decoder_step, workspace=workspace, stream=stream), decoder=handle)
            found.append(logits.to(dtype, copy=True))
    expected = (plain(each, torch.stack(tokens, 1)) for each in (dtype, torch.float64))
    assert_accurate("logits", torch.stack(found, 1), *expected, max(2e-5, 4 * torch.finfo(dtype).eps))


def check_form(name, device, dtype, batch, width, *sizes, **changes):
    """Two layers, so that one reads what the other has left."""
    calls = [form(name, device, dtype, *sizes, shape=(batch, 5, width), **changes) for _ in range(2)]
    check_steps(calls, draw_ends(device, dtype, width, 50))


@pytest.mark.parametrize("changes", [{"biases": halves.LINEARS}, {"ranks": EVERY_RANK}], ids=["biases", "lora"])
@pytest.mark.parametrize("name", DECODED)
def test_every_form(device, name, changes):
    check_form(name, device, exact_dtype(device), 3, 48, **changes)


@pytest.mark.parametrize("name", ["gated relu", "squared relu", "gate", "clamp and whole norms", "query scales"])
def test_forms_on_every_back_end(backend, name):
    check_form(name, backend, torch.float16, 2, 48)


@pytest.mark.parametrize("batch", [1, 24, 70])  # for the matvec, the skinny GEMM and cuBLASLt
@pytest.mark.parametrize("name", DECODED)
def test_every_form_at_the_sizes_of_a_real_model(gpu, name, batch):
    check_form(name, gpu, torch.bfloat16, batch, 1024, {"heads": 8, "dim": 128}, {"inner": 1408})


def test_halves_in_parallel_may_be_added_one_by_one(device):
    dtype, shape = exact_dtype(device), (3, 5, 48)
    arguments = form("in parallel", device, dtype, shape=shape)
    launch = TORCH.launch

    def apart(kernel, **named):
        if kernel is not _C.decoder_add:
            return launch(kernel, **named)
        for binding in named["halves"][0]:
            launch(kernel, **named | {"halves": ((binding,), named["halves"][1])})

    with mock.patch.object(TORCH, "launch", apart):
        check_steps([arguments], draw_ends(device, dtype, 48, 50))


# ---- The norms and tails that a matvec or attention absorbs ----

SANDWICH = {"form": halves.GEMMA, "norms": ("norm", "post_norm"), "residual_scale": 0.6}
ABSORBED = {
    "post-norms": ("post-norms in sequence", {}),
    "sandwich norms": ("in sequence", SANDWICH),
    "scaled layer norms": ("in sequence", {"form": halves.GPT2, "norms": ("norm",), "residual_scale": 0.3}),
}


@pytest.mark.parametrize("batch", [1, 17])  # the second is too many rows for a matvec to take a tail
@pytest.mark.parametrize(
    ("name", "changes"),
    [*ABSORBED.values(), ("in parallel", SANDWICH), ("post-norms in sequence", {"form": halves.GPT2})],
    ids=[*ABSORBED, "in parallel", "layer norms after"],
)
def test_a_tail_reaches_the_next_half(device, name, changes, batch):
    check_form(name, device, exact_dtype(device), batch, 72, **changes)


@pytest.mark.parametrize(("batch", "width"), [(1, 2048), (1, 4360), (2, 2312), (5, 1032), (8, 2048)])
@pytest.mark.parametrize(("name", "changes"), ABSORBED.values(), ids=list(ABSORBED))
def test_a_thread_prepares_several_packs_of_x(gpu, name, changes, batch, width):
    check_form(name, gpu, torch.float16 if batch == 2 else torch.bfloat16, batch, width, **changes)


@pytest.mark.parametrize("heads", [(1, 1, 24), (16, 16, 128), (18, 1, 72), (40, 2, 64), (6, 3, 256)], ids=str)
def test_norms_over_all_heads(device, heads):
    sizes = dict(zip(("heads", "kv_heads", "dim"), heads, strict=True))
    check_form("whole norms", device, exact_dtype(device), 2, 48, sizes)


@pytest.mark.parametrize(("name", "changes"), ABSORBED.values(), ids=list(ABSORBED))
def test_no_norm_or_tail_has_a_kernel_of_its_own(gpu, profiled_kernels, name, changes):
    with profiled_kernels() as kernels:
        check_form(name, gpu, torch.bfloat16, 1, 72, **changes)
    ours = {found for kernel in kernels if "fl::" in kernel for found in re.findall(r"(\w+)_kernel", kernel)}
    assert "matvec" in ours and not ours & {"resident_forward", "general_forward", "dropout"}
