"""The module that makes RoPE's tables is one kernel, unless it or the call is out of the ordinary."""

import copy

import pytest
import torch
from parity import launches
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from zoo import build

import fusedlm

TABLES = "rope_tables"
FACTORS = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 32}


def rotary_pair(device, model_type="llama", **rope):
    model = build(model_type, **{"rope_parameters": {"rope_theta": 1e4, **rope}} if rope else {}).to(device)
    return copy.deepcopy(model).model.rotary_emb, fusedlm.patch_model(model).model.rotary_emb


def inputs(device, dtype=torch.float32):
    return torch.zeros(2, 50, 4, device=device, dtype=dtype), torch.randint(10**5, (2, 50)).to(device)


def assert_like_stock(stock, fused, *args, kernels, **kwargs):
    with launches() as ran:
        actual = fused(*args, **kwargs)
    assert ran[TABLES] == kernels
    for ours, theirs in zip(actual, stock(*args, **kwargs), strict=True):
        assert ours.requires_grad == theirs.requires_grad
        last_place = 0 if ours.is_cuda or not kernels else 2 * torch.finfo(ours.dtype).eps  # the CPU's sines differ
        torch.testing.assert_close(ours, theirs, rtol=last_place, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rope", [{}, {"rope_type": "linear", "factor": 4.0}, {"rope_type": "yarn", "factor": 4.0}])
def test_fixed_frequencies_run_the_kernel(device, rope, dtype):
    stock, fused = rotary_pair(device, **rope)
    x, positions = inputs(device, dtype)
    assert_like_stock(stock, fused, x, positions, kernels=1)
    with torch.autocast(device.type, torch.bfloat16):
        assert_like_stock(stock.to(dtype), fused.to(dtype), x, position_ids=positions[:1], kernels=1)


def test_gpt_oss_has_each_angle_once(device):
    stock, fused = rotary_pair(device, "gpt_oss")
    assert_like_stock(stock, fused, *inputs(device, torch.bfloat16), kernels=1)


def by_layer_type(device, **full):
    rope = {"sliding_attention": {"rope_theta": 1e4}, "full_attention": {"rope_theta": 1e6, **full}}
    model = build("gemma3_text", rope_parameters=rope, layer_types=[*rope]).to(device)
    return copy.deepcopy(model).model.rotary_emb, fusedlm.patch_model(model).model.rotary_emb


def test_each_kind_of_layer_has_its_own_frequencies_and_scale(device):
    stock, fused = by_layer_type(device, rope_type="linear", factor=8.0)
    stock.full_attention_attention_scaling = fused.full_attention_attention_scaling = 1.5
    assert_like_stock(stock, fused, *inputs(device), "sliding_attention", kernels=1)
    assert_like_stock(stock, fused, *inputs(device), layer_type="full_attention", kernels=1)
    with pytest.raises(KeyError, match="chunked_attention"):
        fused(*inputs(device), "chunked_attention")


@pytest.mark.parametrize("when", ["before", "after"])
def test_one_dynamic_kind_of_layer_keeps_the_stock_code(device, when):
    dynamic = {"rope_type": "dynamic", "factor": 2.0}
    stock, fused = by_layer_type(device, **dynamic if when == "before" else {})
    for module in (stock, fused):
        module.rope_type["full_attention"] = "dynamic"
        module.config.rope_parameters["full_attention"] |= dynamic
    assert_like_stock(stock, fused, *inputs(device), "full_attention", kernels=0)


def test_frequencies_and_scale_are_read_at_each_call(device):
    stock, fused = rotary_pair(device)
    assert_like_stock(stock, fused, *inputs(device), kernels=1)
    for module in (stock, fused):
        module.inv_freq.data.mul_(0.5)
        module.attention_scaling = 1.5
    assert_like_stock(stock, fused, *inputs(device), kernels=1)


@pytest.mark.parametrize(
    ("model_type", "rope"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 2.0}),
        ("llama", {"rope_type": "longrope", **FACTORS}),
        ("cohere", {}),  # interleaved
        ("olmo2", {}),  # always float32
    ],
)
def test_other_formulas_are_left_alone(device, model_type, rope):
    stock, fused = rotary_pair(device, model_type, **rope)
    assert not list(fusedlm.report(fused))
    assert_like_stock(stock, fused, *inputs(device, torch.bfloat16), kernels=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda forward, self, x, positions: forward(self, x, positions % 10**6),
        lambda forward, self, x, positions: forward(self, x, positions + 1),
        lambda forward, self, x, positions: forward(self, x, positions)[::-1],
        lambda forward, self, x, positions: tuple(t / self.attention_scaling for t in forward(self, x, positions)),
    ],
    ids=["wraps", "shifts", "swaps", "unscaled"],
)
def test_near_misses_are_left_alone(change):
    class Nearly(LlamaRotaryEmbedding):
        def forward(self, x, position_ids):
            return change(LlamaRotaryEmbedding.forward, self, x, position_ids)

    Nearly.forward.__module__ = LlamaRotaryEmbedding.__module__  # as in some later release
    model = build("llama")
    model.model.rotary_emb = Nearly(model.config)
    assert TABLES not in fusedlm.report(fusedlm.patch_model(model)).fused


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_forward_from_outside_transformers_keeps_running(device, monkeypatch, when):
    def forward(self, x, position_ids, stock=LlamaRotaryEmbedding.forward):
        return stock(self, x, position_ids // 4 if position_ids.size(1) > 32 else position_ids)

    if when == "before":
        monkeypatch.setattr(LlamaRotaryEmbedding, "forward", forward)
    stock, fused = rotary_pair(device)
    monkeypatch.setattr(LlamaRotaryEmbedding, "forward", forward)
    assert_like_stock(stock, fused, *inputs(device), kernels=0)


def test_the_switch_is_rope():
    model = fusedlm.patch_model(build("llama"), rope=False)
    assert fusedlm.report(model).declined[TABLES] == {"switched off"}


def test_unusual_calls_run_the_stock_code_and_are_reported(device):
    stock, fused = rotary_pair(device)
    x, positions = inputs(device)
    assert_like_stock(stock, fused, x, positions / 3, kernels=0)
    assert_like_stock(stock, fused, x.double(), positions, kernels=0)
    with FlopCounterMode(display=False):
        assert_like_stock(stock, fused, x, positions, kernels=0)
    for module in (stock, fused):
        module.inv_freq.requires_grad_()
    assert_like_stock(stock, fused, x, positions, kernels=0)
    for module in (stock, fused):
        module.inv_freq.requires_grad_(False)
        module.rope_type, module.config.rope_parameters["factor"] = "dynamic", 2.0
    assert_like_stock(stock, fused, x, positions, kernels=0)
    assert list(fusedlm.report(fused).fallbacks[TABLES].values()) == [1] * 5
