from functools import partial

import pytest
import torch

from fusedlm._ops.rope import rotate

from .harness import check, misaligned, randn

both_layouts = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def rope_arguments(device, dtype, batch=2, seq=9, heads=(4, 2), dim=64, table=None, table_dtype=None):
    """The tables are noise, so that reading a channel's entry from its partner's place cannot go unseen."""
    table = partial(randn, *(table or (batch, seq, dim)), on=device, dtype=table_dtype or dtype, std=0.7)
    q, k = (randn(batch, seq, count, dim, on=device, dtype=dtype) for count in heads)
    return {"q": q, "k": k, "cos": table(), "sin": table()}


@both_layouts
@pytest.mark.parametrize(
    ("dim", "rotary"),
    [(2, 2), (8, 8), (40, 40), (64, 64), (128, 128), (256, 256), (64, 16), (80, 20), (96, 48), (7, 6)],
)
def test_whole_and_partial_heads(backend, dtype, interleaved, dim, rotary):
    check("rope", interleaved=interleaved, **rope_arguments(backend, dtype, dim=dim, table=(2, 9, rotary)))


@pytest.mark.parametrize(("dim", "rotary"), [(4, 4), (48, 48), (64, 64), (72, 72), (80, 32), (26, 20)])
def test_along_two_axes(backend, dtype, dim, rotary):
    arguments = rope_arguments(backend, dtype, dim=dim, table=(2, 9, rotary))
    check("rope", through=rotate, interleaved=False, axial=True, **arguments)


@pytest.mark.parametrize(("dim", "interleaved"), [(6, False), (8, True)])
def test_two_axes_need_four_quarters(device, dim, interleaved):
    with pytest.raises(ValueError, match=f"axial needs a multiple of 4 channels .* cos has {dim}"):
        rotate(**rope_arguments(device, torch.bfloat16, dim=dim), interleaved=interleaved, axial=True)


@both_layouts
@pytest.mark.parametrize("table", [(9, 64), (1, 9, 64), (2, 9, 64)], ids=str)
def test_float32_tables_of_each_shape(backend, dtype, interleaved, table):
    check("rope", interleaved=interleaved, **rope_arguments(backend, dtype, table=table, table_dtype=torch.float32))


@pytest.mark.parametrize(
    ("batch", "seq", "heads"),
    [(1, 1, (1, 1)), (1, 9, (4, 1)), (3, 1, (4, 1)), (2, 0, (4, 2)), (2, 300, (33, 3))],
    ids=str,
)
def test_sizes(backend, batch, seq, heads):
    arguments = rope_arguments(backend, torch.bfloat16, batch, seq, heads)
    check("rope", **arguments)
    # Head-major memory gives dimensions of size one other strides.
    check("rope", **arguments | {"k": arguments["k"].transpose(1, 2).contiguous().transpose(1, 2)})


@both_layouts
def test_slices_of_one_projection(backend, dtype, interleaved):
    arguments = rope_arguments(backend, dtype)
    q, k, _ = randn(2, 9, 8, 64, on=backend, dtype=dtype).split([4, 2, 2], 2)
    check(
        "rope", interleaved=interleaved, **arguments | {"q": q, "k": k, "cos": arguments["cos"][:1].expand(2, -1, -1)}
    )


@pytest.mark.parametrize("key", ["q", "k", "cos", "sin"])
def test_misaligned(backend, dtype, key):
    arguments = rope_arguments(backend, dtype)
    check("rope", **arguments | {key: misaligned(arguments[key])})


@pytest.mark.parametrize("frozen", ["q", "k"])
def test_gradients_only_where_asked(device, frozen):
    check("rope", frozen=(frozen, "cos", "sin"), **rope_arguments(device, torch.bfloat16))
