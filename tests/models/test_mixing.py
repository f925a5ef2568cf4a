"""Which modules are known to treat each token alone."""

import peft
import pytest
import torch
from sweep import CAUSAL, types_with
from tiny import tiny
from torch import nn
from zoo import build

import fusedlm
from fusedlm._fallback import Unsupported
from fusedlm._hf.recognise.mixing import require_tokenwise


def last_block(model_type, name, **settings):
    if model_type not in types_with(CAUSAL):
        pytest.skip(f"this release of transformers has no {model_type}")
    return [part for path, part in tiny(model_type, **settings).named_modules() if path.endswith(f".{name}")][-1]


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        *((model_type, "mlp") for model_type in ("gpt2", "bloom", "mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss")),
        ("llama4_text", "feed_forward"),
        ("granitemoe", "block_sparse_moe"),
        ("dbrx", "ffn"),
    ],
)
def test_stock_mlps_and_experts_are_known(model_type, name):
    block, state = last_block(model_type, name), torch.get_rng_state()
    require_tokenwise(block)
    require_tokenwise(fusedlm.patch_model(nn.Sequential(nn.LayerNorm(64), block))[1])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("model_type", "name", "settings"),
    [("rwkv", "feed_forward", {}), ("doge", "mlp", {"is_moe": True}), ("mamba", "mixer", {}), ("gpt2", "attn", {})],
)
def test_stock_modules_that_mix_are_refused(model_type, name, settings):
    with pytest.raises(Unsupported):
        require_tokenwise(last_block(model_type, name, **settings))


@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True}, {"target_parameters": ["experts.down_proj"]}], ids=["lora", "dora", "experts"]
)
def test_adapters_are_known(settings):
    block = last_block("qwen2_moe", "mlp")
    require_tokenwise(peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"], **settings), block))


def a_subclass(mlp):
    mlp.__class__ = type("Own", (type(mlp),), {"forward": lambda self, x: x})


def another_forward(mlp):
    mlp.up_proj.forward = lambda x: x


def a_softmax(mlp):
    mlp.act_fn = nn.Softmax(1)


def a_function(mlp):
    del mlp.act_fn
    mlp.act_fn = lambda x: x if x.size(1) < 100 else x.flip(1)


def lora_that_starts_at_a_token(mlp):
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"], alora_invocation_tokens=[5]), mlp)


@pytest.mark.filterwarnings("ignore:aLoRA")
@pytest.mark.parametrize("change", [a_subclass, another_forward, a_softmax, a_function, lora_that_starts_at_a_token])
def test_anything_unknown_is_refused(change):
    mlp = build("llama").model.layers[0].mlp
    require_tokenwise(mlp)
    change(mlp)
    with pytest.raises(Unsupported, match="may mix tokens"):
        require_tokenwise(mlp)
