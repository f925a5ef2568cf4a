from functools import partial

import pytest
import torch

from fusedlm import FallbackWarning
from fusedlm.functional import chunk_gated_delta_rule

from .harness import check, evaluate, randn, stock_code

check_rule = partial(check, "chunk_gated_delta_rule")


def arguments_of(on, dtype, batch=2, length=40, heads=(2, 4), dims=(16, 24), sequences=None):
    random, gates = partial(randn, batch, length, on=on, dtype=dtype), partial(randn, on=on, dtype=torch.float32)
    tensors = {"q": random(heads[0], dims[0]), "k": random(heads[0], dims[0]), "v": random(heads[1], dims[1])}
    tensors |= {"g": -0.2 * gates(batch, length, heads[1]).abs(), "beta": random(heads[1]).sigmoid()}
    state = {"initial_state": gates(sequences or batch, heads[1], *dims), "output_final_state": True}
    return tensors | state | {"use_qk_l2norm_in_kernel": True}


@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 63, 64, 65, 130])
def test_lengths_round_a_chunks_edge(cpu_kernels, dtype, length):
    check_rule(**arguments_of(cpu_kernels, dtype, length=length))


@pytest.mark.parametrize(
    ("heads", "dims"), [((2, 2), (128, 128)), ((1, 3), (96, 192)), ((3, 3), (5, 1)), ((1, 1), (512, 511))]
)
def test_sizes_of_heads(cpu_kernels, heads, dims):
    check_rule(**arguments_of(cpu_kernels, torch.float32, batch=1, heads=heads, dims=dims))


def test_no_norm_no_state_and_a_scale(cpu_kernels, dtype):
    arguments = arguments_of(cpu_kernels, dtype)
    check_rule(**{name: arguments[name] for name in ("q", "v", "g", "beta")}, k=arguments["k"] / 4, scale=0.7)


@pytest.mark.parametrize("doubled", [False, True])
def test_gates_that_the_kernel_applies(cpu_kernels, dtype, doubled):
    random = partial(randn, on=cpu_kernels, dtype=dtype)
    gates = {"g": random(2, 40, 4, std=15), "beta": random(2, 40, 4, std=3), "A_log": random(4), "dt_bias": random(4)}
    check_rule(**arguments_of(cpu_kernels, dtype) | gates, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=doubled)


@pytest.mark.parametrize("beta", [0.9, 1.0, 1.9])
@pytest.mark.parametrize("g", [0.0, -1e-4])
def test_equal_keys(cpu_kernels, beta, g):
    """A series for the triangle's inverse would be wrong by many orders here.

    With beta near 2 the written values alternate in sign. Any form in chunks then sums the gates' gradients from terms
    that cancel. In float32 they are off by up to 70 units in the last place, where the recurrence is off by 20.
    """
    arguments = arguments_of(cpu_kernels, torch.float32, length=130)
    arguments["k"] = arguments["k"][:, :1].expand_as(arguments["k"])
    gates = {"g": torch.full((2, 130, 4), g), "beta": torch.full((2, 130, 4), beta)}
    check_rule(**arguments | gates, noise={"dg": 3e-4, "dbeta": 3e-4} if beta > 1 else None)


def test_strong_decay(cpu_kernels, dtype):
    """Every gradient of g is then about 1e-9, and must still have its leading digits."""
    arguments = arguments_of(cpu_kernels, dtype, length=70)
    assert 0 < check_rule(**arguments | {"g": arguments["g"] - 20})["dg"].abs().max() < 1e-6


def test_strong_and_weak_decay_in_one_chunk(cpu_kernels):
    arguments = arguments_of(cpu_kernels, torch.float32, length=70)
    arguments["g"][:, 3], arguments["g"][:, 36], arguments["g"][:, 50] = -1e4, -300, -torch.inf
    check_rule(**arguments)


def test_keys_and_queries_of_zeros(cpu_kernels):
    arguments = arguments_of(cpu_kernels, torch.float32)
    arguments["k"][:, :5], arguments["q"][:, 4:7] = 0, 0
    check_rule(**arguments)


def packed(device, dtype):
    """Documents of one to three tokens and longer, an empty sequence, and a restart on a sequence's first token."""
    restarts = torch.zeros(1, 160, dtype=torch.bool, device=device)
    restarts[0, [1, 3, 6, 40, 47, 159]] = True
    boundaries = {"cu_seqlens": torch.tensor([0, 40, 40, 43, 45, 160], device=device), "restarts": restarts}
    return arguments_of(device, dtype, batch=1, length=160, sequences=5) | boundaries


def test_packed_sequences_and_documents(cpu_kernels, dtype):
    check_rule(**packed(cpu_kernels, dtype))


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
def test_empty_inputs(batch, length):
    arguments = arguments_of("cpu", torch.float32, batch, length) | {"A_log": torch.ones(4)}
    upstream = [torch.ones(batch, length, 4, 24), torch.randn(batch, 4, 16, 24)]
    results = evaluate(chunk_gated_delta_rule, arguments, upstream)
    assert torch.equal(results["out1"], arguments["initial_state"]) and not results["dA_log"].any()
    assert torch.equal(results["dinitial_state"], upstream[1])


def test_stock_code_with_packed_sequences(dtype):
    with stock_code():
        check_rule(fallback=True, **packed("cpu", dtype))


def test_a_gpu_runs_stock_code_and_says_so(gpu):
    with pytest.warns(FallbackWarning, match="no CUDA kernel for the gated delta rule"):
        check_rule(fallback=True, **packed(gpu, torch.bfloat16))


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
