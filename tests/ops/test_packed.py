"""Weights in packed formats: expanded alone, and inside halves. tests/ecosystem compares them with bitsandbytes."""

import re

import pytest
import torch

from fusedlm import _C
from fusedlm._blocks.halves import binding_of
from fusedlm._blocks.spec import FP8, INT8, MXFP4, Packing, Weight
from fusedlm._fallback import Unsupported
from fusedlm._ops.expand import expand
from fusedlm._ops.torch_library import TORCH

from . import halves
from .halves import INPUTS, LINEARS, attention, delta_net, mlp
from .harness import guarded_memory, misaligned
from .packing import KINDS, eight_bits, expanded, four_bits, mxfp4, packed
from .test_delta_net_half import LARGER
from .test_halves import EVERY_RANK, MIXED_RANKS, check_half, exact_dtype

BF16 = torch.bfloat16


def check_expansion(weight, dtype):
    with guarded_memory():
        out = TORCH.empty(weight.scales, weight.packing[:2], dtype)
        TORCH.launch(_C.expand_weight, out=out, weight=weight)
    torch.testing.assert_close(out, expanded(weight, dtype), rtol=0, atol=0, equal_nan=True)


# Blocks cross rows in all but the first, and bytes do in the last two.
@pytest.mark.parametrize("shape", [(130, 2304), (259, 72), (7, 4104), (33, 45), (1, 1)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_expansion_is_exact(backend, dtype, kind, shape):
    check_expansion(KINDS[kind](*shape, backend), dtype)


@pytest.mark.parametrize("storage", [torch.int8, BF16, torch.float16, torch.float32], ids=str)
def test_storage_only_relabels_the_bytes(device, storage):
    check_expansion(four_bits(24, 64, on=device, storage=storage), BF16)


@pytest.mark.parametrize("kind", ["nf4", "fp8"])
def test_codes_at_any_address(device, kind):
    weight = KINDS[kind](24, 64, device)
    check_expansion(weight._replace(data=misaligned(weight.data), scales=misaligned(weight.scales)), BF16)


@pytest.mark.parametrize("cols", [256, 257])
def test_every_fp8_code_with_every_exponent(backend, cols):
    """Subnormals, negative zero and both NaNs are among them."""
    codes = (torch.arange(256 * cols, device=backend) % 256).byte().view(256, cols).view(torch.float8_e4m3fn)
    scales = torch.arange(256, device=backend).byte().view(256, 1).view(torch.float8_e8m0fnu)
    check_expansion(Weight(codes, FP8, scales, packing=Packing(256, cols, 1, 512)), torch.float32)


@pytest.mark.parametrize("place", [lambda x: x, misaligned], ids=["aligned", "misaligned"])
def test_every_mxfp4_byte_with_every_exponent_is_as_transformers_expands_it(backend, dtype, place):
    """But for 255, which the format makes NaN, and transformers a power of two."""
    stock = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    codes = torch.arange(256).byte().view(16, 16).repeat(256, 1, 1)
    scales = ((torch.arange(256)[:, None] + torch.arange(16)) % 256).byte()
    expected = stock(codes[None], scales[None], dtype=torch.float32)[0].T
    expected[(scales == 255).repeat_interleave(32, 1)] = torch.nan
    weight = Weight(place(codes.to(backend)), MXFP4, place(scales.to(backend)), packing=Packing(256, 512, 1, 32))
    torch.testing.assert_close(expand(weight, dtype).cpu(), expected.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_fp8_codes_may_be_a_stack_of_matrices(device):
    weight = eight_bits(48, 64, on=device, block=(8, 32))
    assert torch.equal(expand(weight._replace(data=weight.data.view(3, 16, 64)), BF16), expanded(weight, BF16))


def changed(weight, **changes):
    inner = {name: changes.pop(name) for name in Packing._fields if name in changes}
    return weight._replace(**changes, packing=weight.packing._replace(**inner))


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (four_bits, {"scales": None}, "weight.scales must be a tensor"),
        (four_bits, {"data": None}, "weight must be a tensor"),
        (four_bits, {"data": torch.zeros(255, 1).byte()}, "weight has 255 bytes, but must have two of its 512"),
        (four_bits, {"scales": torch.zeros(7).byte()}, "weight.scales has 7 elements, but must have 8"),
        (four_bits, {"scales": torch.zeros(8)}, "weight.scales has dtype float32, but must be uint8"),
        (four_bits, {"block_cols": 32}, "weight.scales has 8 elements, but must have 16"),
        (four_bits, {"block_cols": 48}, "blocks of 1 x 48, but each side must be a power of two"),
        (four_bits, {"block_rows": 2}, "a block must be whole bytes of one row"),
        (four_bits, {"scale_table": torch.zeros(16)}, "weight.scale_table has 16 elements, but must have 256"),
        (four_bits, {"group_scales": torch.zeros(0)}, "weight.group_scales has 0 elements, but must have 1"),
        (four_bits, {"scale_offset": None}, "weight.scale_offset must be a tensor"),
        (four_bits, {"outputs": 16, "inputs": 32}, "weight has 32 inputs and 16 outputs, which do not fit"),
        (four_bits, {"transposed": True}, "weight is in NF4, and so cannot be transposed"),
        (four_bits, {"format": INT8}, "weight has dtype uint8, but must be int8"),
        (eight_bits, {"block_cols": 32}, "weight.scales has 1 elements, but must have 2"),
        (eight_bits, {"data": torch.zeros(8, 64)}, "weight has dtype float32, but must be float8_e4m3fn"),
        (eight_bits, {"scale_offset": torch.zeros(())}, "weight is in FP8, so its scales cannot be quantised"),
        (eight_bits, {"data": torch.zeros(3, 2, 64).to(torch.float8_e4m3fn)}, "matrices cannot share its 8 outputs"),
        (mxfp4, {"block_cols": 64}, "each row must be whole blocks of 1 x 32"),
        (mxfp4, {"data": torch.zeros(255).byte()}, "weight has 255 elements, but must have 256"),
        (mxfp4, {"scales": torch.zeros(15).byte()}, "weight.scales has 15 elements, but must have 16"),
        (mxfp4, {"scales": torch.zeros(16)}, "weight.scales has dtype float32"),
        (mxfp4, {"scale_offset": torch.zeros(())}, "weight is in MXFP4, so its scales cannot be quantised"),
    ],
)
def test_scales_that_do_not_fit_are_refused(make, changes, message):
    with pytest.raises(Unsupported, match=re.escape(message)):
        TORCH.launch(_C.expand_weight, out=torch.empty(8, 64), weight=changed(make(8, 64, on="cpu"), **changes))


# ---- Halves ----


def check_packed_half(arguments, kinds, frozen=()):
    arguments, stand_ins = packed(arguments, dict.fromkeys((*INPUTS, "out"), kinds) if type(kinds) is str else kinds)
    check_half(arguments, (*stand_ins, *frozen))


CORES = {
    "mlp": (mlp, {"ranks": EVERY_RANK}),
    "joined-mlp": (mlp, {"parts": (2,), "biases": LINEARS, "norms": ("norm", "post_norm")}),
    "attention": (attention, {"ranks": MIXED_RANKS, "biases": ("in0", "in2"), "norms": ("norm", "q", "k")}),
    "dropout": (attention, {"ranks": EVERY_RANK, "lora_dropout": {"in1": 0.2, "out": 0.1}}),
    "delta_net": (delta_net, {"inputs": 6, "ranks": MIXED_RANKS, **LARGER}),
}


@pytest.mark.parametrize("kind", ["nf4", "fp4-plain-4096", "fp8"])
@pytest.mark.parametrize("core", CORES)
def test_halves(products, core, kind):
    make, options = CORES[core]
    check_packed_half(make(products, exact_dtype(products), **options), kind)


@pytest.mark.parametrize("autocast", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("core", ["mlp", "attention"])
def test_a_float32_stream_under_autocast(products, core, autocast):
    make, options = CORES[core]
    check_packed_half(make(products, torch.float32, autocast=autocast, **options), "nf4")


@pytest.mark.parametrize("kinds", [{"in0": "fp8", "in2": "nf4"}, {"in1": "nf4"}, {"out": "fp8"}], ids=str)
def test_float_weights_beside_packed_ones_still_train(device, kinds):
    check_packed_half(attention(device, BF16, ranks=MIXED_RANKS), kinds)


@pytest.mark.parametrize("autocast", [None, BF16], ids=str)
@pytest.mark.parametrize("make", [mlp, attention])
def test_sizes_of_a_real_model(gpu_kernels, make, autocast):
    sizes = {"inner": 1408} if make is mlp else {"heads": 8, "dim": 128}
    dtype, options = (torch.float32, {"autocast": autocast}) if autocast else (BF16, {})
    check_packed_half(make(gpu_kernels, dtype, shape=(3, 200, 1536), ranks=EVERY_RANK, **sizes, **options), "nf4")


def test_one_group_is_expanded_at_a_time_and_none_is_saved():
    width, inner = 256, 1024
    arguments, _ = packed(mlp("cpu", BF16, inner=inner, shape=(1, 2, width)), dict.fromkeys(LINEARS, "nf4"))
    key, tensors = halves.described(**arguments)
    binding, one_weight = binding_of(key), 2 * width * inner
    binding(arguments["x"].requires_grad_(), tensors)[0].sum().backward()
    assert binding.fixed_bytes < one_weight / 100
    assert [round(size / one_weight) for size in binding.workspace_bytes.values()] == [2, 2]  # gate and up
