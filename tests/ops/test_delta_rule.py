import math
from functools import partial

import pytest
import torch

from fusedlm.functional import chunk_gated_delta_rule

from . import reference
from .harness import check, evaluate, randn, stock_code

check_rule = partial(check, "chunk_gated_delta_rule")


def arguments_of(on, dtype, batch=2, length=40, heads=(2, 4), dims=(16, 24), sequences=None):
    random, gates = partial(randn, batch, length, on=on, dtype=dtype), partial(randn, on=on, dtype=torch.float32)
    tensors = {"q": random(heads[0], dims[0]), "k": random(heads[0], dims[0]), "v": random(heads[1], dims[1])}
    tensors |= {"g": -0.2 * gates(batch, length, heads[1]).abs(), "beta": random(heads[1]).sigmoid()}
    state = {"initial_state": gates(sequences or batch, heads[1], *dims), "output_final_state": True}
    return tensors | state | {"use_qk_l2norm_in_kernel": True}


@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 63, 64, 65, 130])
def test_lengths_round_a_chunks_edge(kernels, dtype, length):
    check_rule(**arguments_of(kernels, dtype, length=length))


@pytest.mark.parametrize(
    ("heads", "dims"), [((2, 2), (128, 128)), ((1, 3), (96, 192)), ((3, 3), (5, 1)), ((1, 1), (512, 511))]
)
def test_sizes_of_heads(kernels, heads, dims):
    check_rule(**arguments_of(kernels, torch.float32, batch=1, heads=heads, dims=dims))


@pytest.mark.parametrize(
    ("heads", "dims"), [((2, 4), (128, 128)), ((1, 3), (96, 192)), ((2, 2), (72, 8)), ((1, 1), (256, 72))]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sizes_of_16_bit_heads(gpu_kernels, dtype, heads, dims):
    check_rule(**arguments_of(gpu_kernels, dtype, length=200, heads=heads, dims=dims))


def test_more_slices_than_a_gpu_has_sms(gpu_kernels):
    check_rule(**arguments_of(gpu_kernels, torch.bfloat16, batch=5, length=130, heads=(2, 10), dims=(16, 136)))


@pytest.mark.parametrize("packing", [None, "restarts", "cu_seqlens"])
def test_a_long_sequence_is_cut_into_pieces(gpu_kernels, packing):
    """Its decay is weak, so each piece needs the summaries of all before it."""
    sequences = 3 if packing == "cu_seqlens" else 1
    arguments = arguments_of(gpu_kernels, torch.bfloat16, 1, 1100, (1, 2), (128, 72), sequences)
    arguments["g"], arguments["beta"] = arguments["g"] / 200, arguments["beta"] / 8
    boundaries = {"restarts": torch.arange(1100)[None] == 700, "cu_seqlens": torch.tensor([0, 70, 70, 1100])}
    check_rule(**arguments | ({packing: boundaries[packing].to(gpu_kernels)} if packing else {}))


def test_a_slow_decay_survives_many_pieces(gpu_kernels):
    """A piece keeps 0.9981 of the state, which in bfloat16 is all of it."""
    arguments = arguments_of(gpu_kernels, torch.bfloat16, 1, 4096, (1, 1), (16, 16))
    arguments |= {"g": torch.full_like(arguments["g"], -0.0019 / 512), "beta": torch.zeros_like(arguments["beta"])}
    ratio = chunk_gated_delta_rule(**arguments)[1].norm() / arguments["initial_state"].norm()
    assert ratio.item() == pytest.approx(math.exp(-8 * 0.0019), abs=2e-3)


@pytest.mark.parametrize(
    "sizes", [{"k": 1e-4, "v": 100}, {"k": 100, "v": 1e-3}, {"q": 1e-2, "dout": 100}, {"q": 10, "dout": 1e-2}], ids=str
)
def test_the_l2_norm_costs_float16_no_range(gpu_kernels, sizes):
    arguments = arguments_of(gpu_kernels, torch.float16, 1, 128, (1, 2), (128, 64))
    arguments |= {name: arguments[name] * sizes.get(name, 1) for name in "qkv"}
    arguments |= {"initial_state": None, "output_final_state": False}
    frozen = ["k"] * (sizes.get("k", 1) < 1)  # whose true gradient overflows
    check_rule(**arguments, frozen=frozen, upstream=lambda out: torch.randn_like(out) * sizes.get("dout", 1))


@pytest.mark.caching  # or each free would wait for the GPU
def test_bad_boundaries_on_a_gpu_give_no_gradient(gpu, dtype):
    arguments = arguments_of(gpu, dtype, 1, 128, sequences=2) | {"A_log": torch.ones(4, device=gpu)}
    arguments["cu_seqlens"] = torch.tensor([0, 50, 90], device=gpu)
    upstream = [torch.randn_like(x) for x in (arguments["v"], arguments["initial_state"])]
    evaluate(
        chunk_gated_delta_rule, arguments | {"cu_seqlens": arguments["cu_seqlens"].new_tensor([0, 50, 128])}, upstream
    )
    torch.cuda._sleep(1 << 30)  # so that the host is ahead
    assert not any(x.any() for x in evaluate(chunk_gated_delta_rule, arguments, upstream).values())
    with pytest.raises(IndexError, match="must rise from 0 to the length 128"):
        chunk_gated_delta_rule(**arguments)


def test_a_gpu_repeats_its_results(gpu_kernels):
    arguments = arguments_of(gpu_kernels, torch.bfloat16, 2, 3000, (8, 16), (128, 128))
    upstream = [torch.randn_like(x) for x in (arguments["v"], arguments["initial_state"])]
    first, *others = (evaluate(chunk_gated_delta_rule, arguments, upstream) for _ in range(4))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


def test_no_norm_no_state_and_a_scale(kernels, dtype):
    arguments = arguments_of(kernels, dtype)
    check_rule(**{name: arguments[name] for name in ("q", "v", "g", "beta")}, k=arguments["k"] / 4, scale=0.7)


@pytest.mark.parametrize("doubled", [False, True])
def test_gates_that_the_kernel_applies(kernels, dtype, doubled):
    random = partial(randn, on=kernels, dtype=dtype)
    gates = {"g": random(2, 40, 4, std=15), "beta": random(2, 40, 4, std=3), "A_log": random(4), "dt_bias": random(4)}
    check_rule(**arguments_of(kernels, dtype) | gates, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=doubled)


@pytest.mark.parametrize("beta", [0.9, 1.0, 1.9])
@pytest.mark.parametrize("g", [0.0, -1e-4])
def test_equal_keys(kernels, dtype, beta, g):
    """A series for the triangle's inverse would be wrong by many orders here.

    With beta near 2 the written values alternate in sign. Any form in chunks then sums the gates' gradients from terms
    that cancel. In float32 they are off by up to 70 units in the last place, where the recurrence is off by 20.
    The final state is such a sum too.

    A GPU rounds each written value to 16 bits. With equal keys a chunk's 64 errors all meet, and so grow eightfold.
    """
    arguments = arguments_of(kernels, dtype, length=130)
    arguments["k"] = arguments["k"][:, :1].expand_as(arguments["k"])
    gates = {"g": torch.full_like(arguments["g"], g), "beta": torch.full_like(arguments["beta"], beta)}
    noise = {"dg": 3e-4, "dbeta": 3e-4, "out1": 3e-5} if beta > 1 else {}
    if kernels.type == "cuda" and dtype != torch.float32:
        upstream = [torch.randn_like(x) for x in (arguments["v"], arguments["initial_state"])]
        sizes = evaluate(reference.chunk_gated_delta_rule, arguments | gates, upstream)
        noise = {name: 8 * max(beta, 1) * torch.finfo(dtype).eps * x.abs().max().item() for name, x in sizes.items()}
    check_rule(**arguments | gates, noise=noise)


def test_strong_decay(kernels, dtype):
    """Every gradient of g is then about 1e-9, and must still have its leading digits."""
    arguments = arguments_of(kernels, dtype, length=70)
    assert 0 < check_rule(**arguments | {"g": arguments["g"] - 20})["dg"].abs().max() < 1e-6


def test_strong_and_weak_decay_in_one_chunk(kernels, dtype):
    arguments = arguments_of(kernels, dtype, length=70)
    arguments["g"][:, 3], arguments["g"][:, 36], arguments["g"][:, 50] = -1e4, -300, -torch.inf
    check_rule(**arguments)


def test_keys_and_queries_of_zeros(kernels, dtype):
    arguments = arguments_of(kernels, dtype)
    arguments["k"][:, :5], arguments["q"][:, 4:7] = 0, 0
    check_rule(**arguments)


def packed(device, dtype):
    """Documents of one to three tokens and longer, an empty sequence, and a restart on a sequence's first token."""
    restarts = torch.zeros(1, 160, dtype=torch.bool, device=device)
    restarts[0, [1, 3, 6, 40, 47, 159]] = True
    boundaries = {"cu_seqlens": torch.tensor([0, 40, 40, 43, 45, 160], device=device), "restarts": restarts}
    return arguments_of(device, dtype, batch=1, length=160, sequences=5) | boundaries


def test_packed_sequences_and_documents(kernels, dtype):
    check_rule(**packed(kernels, dtype))


def test_a_document_is_what_it_would_be_alone_even_beside_nan():
    arguments = arguments_of("cpu", torch.float32, length=80) | {"initial_state": None, "output_final_state": False}
    tokens, upstream = ("q", "k", "v", "g", "beta"), torch.randn(2, 80, 4, 24)
    alone = evaluate(
        chunk_gated_delta_rule, arguments | {n: arguments[n][:, 5:70] for n in tokens}, [upstream[:, 5:70]]
    )
    for name in tokens:
        arguments[name][:, :5], arguments[name][:, 70:] = torch.nan, torch.nan
    restarts = torch.zeros(2, 80, dtype=torch.bool).index_fill(1, torch.tensor([5, 70]), True)
    for name, together in evaluate(chunk_gated_delta_rule, arguments | {"restarts": restarts}, [upstream]).items():
        assert torch.equal(together[:, 5:70], alone[name]) and together[:, :5].isnan().all(), name


def test_a_final_state_continues_the_sequence():
    arguments = arguments_of("cpu", torch.float32, length=70)
    state, pieces = arguments["initial_state"], []
    for part in (slice(37), slice(37, 37), slice(37, 38), slice(38, 70)):
        tokens = {name: arguments[name][:, part] for name in ("q", "k", "v", "g", "beta")}
        out, state = chunk_gated_delta_rule(**arguments | tokens | {"initial_state": state})
        pieces.append(out)
    torch.testing.assert_close((torch.cat(pieces, 1), state), chunk_gated_delta_rule(**arguments))


@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0)])
def test_empty_inputs(device, dtype, batch, length):
    arguments = arguments_of(device, dtype, batch, length) | {"A_log": torch.ones(4, device=device)}
    upstream = [torch.randn_like(x) for x in (arguments["v"], arguments["initial_state"])]
    results = evaluate(chunk_gated_delta_rule, arguments, upstream)
    assert torch.equal(results["out1"], arguments["initial_state"]) and not results["dA_log"].any()
    assert torch.equal(results["dinitial_state"], upstream[1])


def test_stock_code_with_packed_sequences(dtype):
    with stock_code():
        check_rule(fallback=True, **packed("cpu", dtype))


def test_which_kernels_a_gpu_runs(gpu, profiled_kernels):
    for dtype, dims, expected in (
        (torch.bfloat16, (128, 128), "outputs_kernel"),
        (torch.float16, (96, 192), "outputs_kernel"),
        (torch.bfloat16, (136, 128), "recurrence_kernel"),
        (torch.float32, (128, 128), "recurrence_kernel"),
    ):
        arguments = arguments_of(gpu, dtype, dims=dims)
        with profiled_kernels() as names:
            chunk_gated_delta_rule(**arguments)
        assert any(expected in name for name in names), (dtype, dims)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(2, 40, 32)}, ValueError, r"q has shape \[2, 40, 32\], but must have shape \[batch, seq, key"),
        ({"k": torch.ones(2, 40, 4, 16)}, ValueError, r"k has shape \[2, 40, 4, 16\]"),
        ({"k": torch.ones(2, 40, 2, 16).half()}, TypeError, "k has dtype"),
        ({"v": torch.ones(2, 40, 3, 24)}, ValueError, "v has 3 heads and q has 2"),
        ({"v": torch.ones(2, 40, 4, 513)}, ValueError, "v has head dim 513, but it must be 1 to 512"),
        ({"g": torch.ones(2, 40, 2)}, ValueError, r"g has shape \[2, 40, 2\], but must have shape \[2, 40, 4\]"),
        ({"beta": None}, TypeError, "beta must be a tensor"),
        ({"initial_state": torch.ones(2, 4, 24, 16)}, ValueError, r"initial_state has shape \[2, 4, 24, 16\]"),
        ({"initial_state": torch.ones(2, 4, 16, 24).half()}, TypeError, "initial_state has dtype .*must be float32"),
        ({"A_log": torch.ones(2)}, ValueError, r"A_log has shape \[2\]"),
        ({"dt_bias": torch.ones(4)}, ValueError, "dt_bias was given without A_log"),
        ({"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        ({"scale": 0.0}, ValueError, "scale is 0, but must be positive"),
        ({"cu_seqlens": torch.tensor([0, 4, 40])}, ValueError, "cu_seqlens needs a batch of 1"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        chunk_gated_delta_rule(**arguments_of("cpu", torch.float32) | change)
