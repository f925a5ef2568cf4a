from functools import partial

import pytest
import torch

from . import halves
from .harness import check, evaluate, randn

check_half = partial(check, "halves", through=halves.fused, against=halves.plain, frozen=halves.TABLES)
each_order = pytest.mark.parametrize("inputs", [2, 4, 6])
ALL_ADAPTERS = dict.fromkeys((*halves.INPUTS, "out"), 4)
# With a few small heads, plain PyTorch's largest error in 16 bits is often small by luck.
LARGER = {"key_heads": 8, "heads": 16, "key_dim": 16, "value_dim": 16, "shape": (2, 40, 48)}


@each_order
def test_orders_of_the_inputs(backend, dtype, inputs):
    check_half(**halves.delta_net(backend, dtype, inputs=inputs, shape=(2, 40, 48), beta_limit=2.0))


@pytest.mark.parametrize("value_dim", [7, 16, 72, 128, 192, 500, 512])
def test_the_gated_norm_at_each_width(backend, dtype, value_dim):
    """An odd count of heads leaves a GPU's last block with spare threads."""
    check_half(
        **halves.delta_net(backend, dtype, **LARGER | {"heads": 8, "value_dim": value_dim, "shape": (1, 37, 48)})
    )


@pytest.mark.parametrize("form", [halves.LLAMA, halves.GEMMA], ids=["cast first", "offset"])
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_forms_of_the_gated_norm(backend, form, weights):
    arguments = halves.delta_net(backend, torch.bfloat16, form=form, **LARGER)
    check_half(**arguments | {"head_weight": arguments["head_weight"].to(weights)})


def test_a_gated_norm_with_a_bias(backend, dtype):
    check_half(**halves.delta_net(backend, dtype, **LARGER), head_bias=randn(16, on=backend, dtype=dtype))


def test_more_heads_than_a_gpu_normalises_at_once(device):
    sizes = {"key_heads": 4, "heads": 32, "key_dim": 8, "value_dim": 128, "shape": (9, 63, 48)}
    check_half(**halves.delta_net(device, torch.bfloat16, **sizes))


def test_more_key_heads_than_one_copy_can_regroup():
    check_half(**halves.delta_net("cpu", torch.float32, inputs=2, key_heads=7, heads=14))


@each_order
def test_a_mask_and_documents(inputs):
    masks = {"token_scales": (torch.rand(2, 20) < 0.7).float(), "restarts": torch.rand(2, 20) < 0.2}
    check_half(**halves.delta_net("cpu", torch.float32, inputs=inputs, **masks))


@each_order
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
def test_lora_with_dropout_on_every_linear(inputs, autocast):
    options = {"ranks": ALL_ADAPTERS, "lora_dropout": dict.fromkeys(ALL_ADAPTERS, 0.25), "autocast": autocast}
    arguments = halves.delta_net("cpu", torch.float32, inputs=inputs, **LARGER, **options)
    # The results are float32, but their floor is a unit in the last place of autocast's dtype.
    sizes = evaluate(halves.plain, arguments, [torch.randn(LARGER["shape"])]) if autocast else {}
    check_half(**arguments, noise={name: torch.finfo(autocast).eps * x.abs().max().item() for name, x in sizes.items()})


def test_with_a_post_norm_and_an_mlp_in_one_call(dtype):
    first = halves.delta_net("cpu", dtype, norms=["post_norm"], residual_scale=0.6, **LARGER)
    check_half(**halves.both(first, halves.mlp("cpu", dtype, shape=LARGER["shape"])))


@pytest.mark.parametrize("inputs", [2, 4])
def test_any_one_tensor_may_be_the_only_one_trained(inputs):
    arguments = halves.delta_net("cpu", torch.float32, inputs=inputs, ranks={"in1": 3, "out": 2})
    tensors = {name for name, value in arguments.items() if torch.is_tensor(value)}
    for name in sorted(tensors):
        assert f"d{name}" in check_half(**arguments, frozen=tensors - {name})


def test_batches_of_one_size_and_other_shapes():
    """They share a binding, which remembers the size of its workspace."""
    for shape in ((16, 8, 48), (1, 128, 48)):
        arguments = halves.delta_net("cpu", torch.float32, shape=shape)
        x = arguments.pop("x").requires_grad_()
        actual, expected = (torch.autograd.grad(f(x, **arguments).sum(), x) for f in (halves.fused, halves.plain))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("length", [150, 163], ids=["prepared twice", "saved with no room to spare"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_published_heads_with_documents(gpu_kernels, dtype, length):
    sizes = {"key_heads": 2, "heads": 4, "key_dim": 128, "value_dim": 128, "shape": (2, length, 64)}
    restarts = (torch.rand(2, length) < 0.03).to(gpu_kernels)
    check_half(**halves.delta_net(gpu_kernels, dtype, restarts=restarts, **sizes))


@pytest.mark.parametrize("starts", [(0, 500), range(0, 1100, 100)], ids=["saved", "prepared twice"])
def test_rows_end_to_end(kernels, starts):
    """So few heads of so many tokens are also cut into pieces."""
    bounds, places = torch.tensor([*starts, 1100], device=kernels), torch.arange(1100, device=kernels)
    sizes = {"key_heads": 2, "heads": 4, "key_dim": 32, "value_dim": 32, "shape": (1, 1100, 48)}
    spans = {"cu_seqlens": bounds, "restarts": torch.isin(places, bounds)[None]}
    check_half(**halves.delta_net(kernels, torch.bfloat16, **sizes, **spans))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 3}, "heads is 3, but must be a positive multiple of key_heads, 2"),
        ({"key_dim": 9}, "the inputs make 136 features, but must make 140"),
        ({"value_dim": 513}, "must be 1 to 512"),
        ({"conv_weight": torch.ones(80, 1, 5)}, "conv_weight has 5 taps"),
        ({"A_log": torch.ones(2)}, r"A_log has shape \[2\]"),
        ({"in0_bias": torch.ones(80)}, r"inputs\[0\] has a bias"),
        ({"beta_limit": 0.0}, "beta_limit is 0"),
        ({"restarts": torch.ones(2, 19, dtype=torch.bool)}, r"restarts has shape \[2, 19\]"),
        ({"initial_conv": torch.ones(2, 80, 3)}, r"initial_conv has shape \[2, 80, 3\]"),
        ({"final_conv": torch.ones(1, 80, 4)}, r"final_conv has shape \[1, 80, 4\]"),
        ({"initial_state": torch.ones(2, 4, 12, 8)}, r"initial_state has shape \[2, 4, 12, 8\]"),
        ({"final_state": torch.ones(2, 2, 8, 12)}, r"final_state has shape \[2, 2, 8, 12\]"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        halves.fused(**halves.delta_net("cpu", torch.float32) | change)


def test_a_state_has_no_gradient():
    state = torch.randn(2, 4, 8, 12, requires_grad=True)
    with pytest.raises(ValueError, match="no gradient to a state"):
        halves.fused(**halves.delta_net("cpu", torch.float32), initial_state=state).sum().backward()
