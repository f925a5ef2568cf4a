"""Every model of the zoo, at each depth, against stock eager: the loss, the output and every gradient."""

import pytest
import torch
from parity import (
    KERNELS,
    assert_as_accurate,
    assert_same,
    eager_twin,
    fused_layers,
    launches,
    of_leaves,
    step,
    stock_and_fused,
)
from zoo import LOSSES, ZOO, build, packed, padded, plain

import fusedlm

pytestmark = pytest.mark.usefixtures("remembered_probes")
SIXTEEN_BIT = ["llama_padded", "qwen2_windowed_packed", "qwen3", "gpt2", "gemma2_softcapped"]
FLOAT32_ON_CUDA = {
    "attention": {"float32 attention has no CUDA kernel"},
    "experts": {"the kernel refused its arguments: experts on CUDA need bfloat16 or float16"},
    "layer": {"attention on CUDA needs bfloat16 or float16, but the layer is float32"},
}


def depths(names):
    """Parametrises over the zoo's entries, and over both depths for those that have both."""
    cases = [(name, deep) for name in names for deep in (False, True)[: 1 + ZOO[name].layer_depth]]
    ids = [f"{name}-{'layer' if deep else 'leaf'}" for name, deep in cases]
    return pytest.mark.parametrize(("name", "fuse_layers"), cases, ids=ids)


def assert_kernels_ran(model, ran, operations):
    """Once forward and once backward for each module that the report calls fused, or for its layer."""
    fused = fusedlm.report(model).fused
    assert fused_layers(ran) == (fused["layer"] if "layer" in operations else 0)
    if "layer" in operations:
        assert ran["norm_backward"] == 2 * fused["layer"] + 1
        operations = operations - {"rms_norm", "layer_norm", "rope"}
    for kernel in set(KERNELS.values()) - ({"norm"} if "layer" in operations else set()):
        expected = sum(fused[name] for name in operations if KERNELS.get(name) == kernel)
        assert ran[f"{kernel}_forward"] == ran[f"{kernel}_backward"] == expected, kernel
    assert ran["rope"] == (2 * fused["rope"] if "rope" in operations else 0)
    assert ran["rope_tables"] == ("rope_tables" in operations)


def fallback_reasons(model):
    fallbacks = fusedlm.report(model).fallbacks
    return {operation: set(reasons) for operation, reasons in fallbacks.items() if operation != "skip_padding"}


@depths(ZOO)
def test_float32(name, fuse_layers, device):
    entry = ZOO[name]
    stock, fused = stock_and_fused(entry.model().to(device), fuse_layers=fuse_layers)
    batch = entry.data()
    with launches() as ran:
        actual = step(fused, batch, entry.loss)
    assert_same(actual, step(stock, batch, entry.loss))

    operations = entry.operations(fuse_layers)
    expected_fallbacks = {
        name: FLOAT32_ON_CUDA[name] for name in FLOAT32_ON_CUDA.keys() & operations if device.type == "cuda"
    }
    assert set(fusedlm.report(fused).fused) - {"skip_padding", "tied_embedding"} == operations
    assert fallback_reasons(fused) == expected_fallbacks
    assert_kernels_ran(fused, ran, operations - set(expected_fallbacks))


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@depths(SIXTEEN_BIT)
def test_sixteen_bits(name, fuse_layers, dtype, autocast, device):
    check_sixteen_bits(ZOO[name], fuse_layers, dtype, autocast, device)


@depths([name for name in ZOO if name not in SIXTEEN_BIT and "mixtral" not in name])
def test_the_rest_of_the_zoo_in_bf16(name, fuse_layers, gpu):
    """Attention has no float32 kernel there. Mixtral is left out because rounding flips its choice of experts."""
    check_sixteen_bits(ZOO[name], fuse_layers, torch.bfloat16, False, gpu)


def check_sixteen_bits(entry, fuse_layers, dtype, autocast, device):
    model, batch = entry.model().to(device, dtype), entry.data()
    exact = step(eager_twin(model).float(), batch, entry.loss)
    stock, fused = stock_and_fused(model.float() if autocast else model, fuse_layers=fuse_layers)
    with launches() as ran:
        actual = step(fused, batch, entry.loss, dtype if autocast else None)
    assert_as_accurate(actual, step(stock, batch, entry.loss, dtype if autocast else None), exact, dtype)
    assert not fallback_reasons(fused)
    assert_kernels_ran(fused, ran, entry.operations(fuse_layers))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_model_loaded_as_eager_is_fused_too(model_type):
    stock, fused = stock_and_fused(eager_twin(build(model_type)))
    batch = padded()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["attention_backward"] == 2
    assert fused.config._attn_implementation == "eager"


@pytest.mark.parametrize("fuse_layers", [False, True], ids=["leaf", "layer"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_gradient_checkpointing(model_type, reentrant, fuse_layers):
    stock, fused = stock_and_fused(build(model_type), fuse_layers=fuse_layers)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = packed()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert (ran["attention_forward"], ran["attention_backward"], ran["mlp_half_backward"]) == (4, 2, 2 * fuse_layers)


def test_float32_norms_in_a_bf16_model(device):
    model, batch = build("llama").to(device, torch.bfloat16), plain()
    exact = step(eager_twin(model).float(), batch)
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.float()
    stock, fused = stock_and_fused(model)
    actual, expected = (step(each, batch, autocast=torch.bfloat16) for each in (fused, stock))
    assert_as_accurate(actual, expected, exact, torch.bfloat16)


@pytest.mark.parametrize("switch", ["attention", "rope", "rms_norm", "swiglu", "fused_linear_cross_entropy"])
def test_each_switch_turns_off_its_own_operation(switch):
    stock, fused = stock_and_fused(build("llama"), fuse_layers=False, **{switch: False})
    batch = padded()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    off = {"rope", "rope_tables"} if switch == "rope" else {switch}
    assert of_leaves(fusedlm.report(fused).declined) == {operation: {"switched off"} for operation in off}
    assert_kernels_ran(fused, ran, ZOO["llama"].fused - off)
    assert ran["cross_entropy_backward"] == (switch in LOSSES)


def test_with_every_switch_off_no_kernel_runs():
    off = dict.fromkeys(["attention", "layer_norm", "geglu", *LOSSES], False)
    model = fusedlm.patch_model(build("gpt2"), **off)
    with launches() as ran:
        step(model, plain())
    assert not ran


def test_float64_runs_the_stock_code_with_one_warning():
    stock, fused = stock_and_fused(build("gpt2").double())
    batch = padded()
    with pytest.warns(fusedlm.FallbackWarning, match="float64") as caught, launches() as ran:
        assert_same(step(fused, batch), step(stock, batch), 1e-9)
    assert len([warning for warning in caught if warning.category is fusedlm.FallbackWarning]) == 1
    assert not ran


@pytest.mark.parametrize("data", [plain, padded, packed])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_step_never_waits_for_the_gpu(model_type, data, gpu):
    model = fusedlm.patch_model(build(model_type, pad_token_id=None).to(gpu, torch.bfloat16))
    batch = {name: value.to(gpu) if torch.is_tensor(value) else value for name, value in data().items()}
    model(**batch).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(**batch).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
