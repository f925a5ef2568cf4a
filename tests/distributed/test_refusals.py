"""What sequence parallelism cannot get right is an error on every rank, and leaves the group usable."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from parity import assert_same, eager_twin
from tiny import tiny
from torch import nn
from training import average, stock_and_parallel
from zoo import build, padded, plain

import fusedlm
from fusedlm import ulysses

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


def hybrid():
    return build("lfm2", layer_types=["conv", "full_attention"])


def with_a_token_shift_added():
    class Shift(nn.Module):
        def forward(self, x):
            return 0.1 * x.roll(1, 1)

    model = build("llama")
    model.model.layers[1].mlp = Shift()
    return model


def with_a_token_shift_in_training():
    class Shift(nn.Module):
        def forward(self, x):
            return 0.1 * x.roll(int(self.training), 1)

    model = build("llama")
    model.model.layers[1].mlp = Shift()
    return model


def with_an_unknown_adapter(model=None):
    class Averaging(nn.Module):
        def __init__(self, base_layer):
            super().__init__()
            self.base_layer = base_layer

        def forward(self, x):
            return self.base_layer(x + x.mean(1, keepdim=True))

    model = model or build("llama")
    mlp = model.model.layers[0].mlp
    mlp.down_proj = Averaging(mlp.down_proj)
    return model


def with_lora_that_starts_at_a_token():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[5])
    return peft.inject_adapter_in_model(config, build("llama"))


def pooled():
    return build("qwen2", transformers.AutoModelForSequenceClassification)


def with_a_pooler():
    return build("bert", transformers.AutoModel)


def with_attention_of_its_own():
    model = build("gpt2", reorder_and_upcast_attn=True)
    model.set_attn_implementation("eager")
    return model


def take(model, name):
    module = model.get_submodule(name)
    module.forward = lambda *args, **kwargs: type(module).forward(module, *args, **kwargs)
    return model


def taken_by_other_code():
    return take(build("llama"), "")


def with_a_layer_that_other_code_has_taken():
    return take(build("llama"), "model.layers.1.self_attn")


def with_scaled_rope_that_other_code_has_taken():
    model = build("llama", rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0})
    return take(model, "model.rotary_emb")


def with_another_back_end():
    model = build("llama")
    model.config._attn_implementation = "flash_attention_2"
    return model


def counting_tokens_in_attention():
    return build("llama4_text", intermediate_size_mlp=96, no_rope_layers=[0, 0], **EXPERTS)


def six_heads():
    return build("llama", hidden_size=48, num_attention_heads=6)


def llama():
    return build("llama")


UNFIT = [
    (six_heads, {}, "6 attention heads cannot be split among 4 ranks.*1, 2, 3, 6"),
    (hybrid, {}, "has a convolution"),
    (with_a_token_shift_added, {}, "other than attention looks across tokens"),
    (with_scaled_rope_that_other_code_has_taken, {}, "other than attention looks across tokens"),
    (with_a_token_shift_in_training, {}, "in training, something other than attention"),
    (with_an_unknown_adapter, {}, "Averaging may look across tokens"),
    (with_lora_that_starts_at_a_token, {}, "lora.layer.Linear may look across tokens"),
    (pooled, {}, "`logits` pools the sequence"),
    (with_a_pooler, {}, "`pooler_output` pools the sequence"),
    (with_attention_of_its_own, {}, "GPT2LMHeadModel cannot be sequence-parallel"),
    (with_a_layer_that_other_code_has_taken, {}, "other code has replaced its forward"),
    (taken_by_other_code, {}, "LlamaForCausalLM cannot be sequence-parallel: other code replaced its forward"),
    (with_another_back_end, {}, "set to use flash_attention_2"),
    (counting_tokens_in_attention, {}, "Llama4TextAttention numbers the tokens itself"),
    (llama, {"attention": False}, "LlamaAttention is not fused: switched off"),
]


def _unfit_model(make, switches, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        fusedlm.patch_model(model, ulysses_sp_size=dist.get_world_size(), **switches)
    assert not fusedlm.report(model).entries and ulysses.get_ulysses_sequence_parallel_group() is None

    fusedlm.patch_model(model, **switches)
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    with pytest.raises(ValueError, match=message):
        model(**ulysses.shard_batch({"input_ids": plain()["input_ids"]}))


@pytest.mark.parametrize(("make", "switches", "message"), UNFIT, ids=[case[0].__name__ for case in UNFIT])
def test_an_unfit_model_is_refused_when_patched_or_else_when_called(two, four, make, switches, message):
    (four if make is six_heads else two).run(_unfit_model, make, switches, message)


def test_head_counts_are_checked_with_no_process_group():
    config = six_heads().config
    with pytest.raises(AssertionError, match="6 attention heads"):
        fusedlm.apply_monkey_patch(config, ulysses_sp_size=4)
    with pytest.raises(ValueError, match="6 attention heads"):
        fusedlm.AutoFusedForCausalLM.from_config(config, ulysses_sp_size=4)
    assert not fusedlm.report(six_heads()).entries


def test_a_module_that_holds_no_model_is_refused():
    with pytest.raises(ValueError, match="needs a transformers model"):
        fusedlm.patch_model(nn.LayerNorm(8), ulysses_sp_size=2)


def test_the_switch_is_not_ignored_without_torch_distributed():
    model = fusedlm.patch_model(llama(), ulysses_sp_size=2)
    with pytest.raises(RuntimeError, match="init_process_group"):
        model(**plain())


def test_checking_a_model_leaves_no_trace():
    model, calls = llama(), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    fusedlm.patch_model(model, ulysses_sp_size=2)
    assert not calls and torch.equal(torch.get_rng_state(), state) and not fusedlm.report(model).fallbacks


def _sizes():
    model = build("llama", num_hidden_layers=1)
    with pytest.raises(ValueError, match="is 3, which does not divide the world size, 4"):
        fusedlm.patch_model(six_heads(), ulysses_sp_size=3)
    for size in (2, 4):  # a group that the switch made gives way to the next
        fusedlm.patch_model(model, ulysses_sp_size=size)
        first = dist.get_rank() // size * size
        assert dist.get_process_group_ranks(ulysses.get_ulysses_sequence_parallel_group()) == [
            *range(first, first + size)
        ]
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    fusedlm.patch_model(model, ulysses_sp_size=4)
    assert ulysses.get_ulysses_sequence_parallel_group() is dist.group.WORLD
    with pytest.raises(ValueError, match="is 2, but the group that was set has 4 ranks"):
        fusedlm.patch_model(model, ulysses_sp_size=2)


def test_the_switch_must_fit_the_world_and_the_users_group(four):
    four.run(_sizes)


def _bad_calls():
    model, batch = llama(), padded()
    expected = eager_twin(model)(**batch).loss
    fusedlm.patch_model(model, ulysses_sp_size=2)
    shard, first = ulysses.shard_batch(batch), dist.get_rank() == 0
    ids, square = shard["input_ids"], torch.ones(4, 1, 10, 10, dtype=torch.bool)
    hidden = model.model.embed_tokens(ids)
    tables = model.model.rotary_emb(hidden, torch.arange(10)[None])
    cases = [
        ("cannot generate", lambda: model.generate(ids, max_new_tokens=2)),
        ("cannot generate", lambda: model.generate(ids, max_new_tokens=2, use_cache=False)),
        ("cannot use a cache", lambda: model(ids, use_cache=True)),
        ("logits_to_keep", lambda: model(ids, logits_to_keep=torch.tensor([1, 2]))),
        ("output_attentions", lambda: model(ids, output_attentions=True)),
        ("shard_batch", lambda: model(ids, labels=ids)),
        ("shard_batch", lambda: model(ids, labels=ids, return_log_probs=True)),
        (r"attention_mask has shape \[4, 1, 10, 10\]", lambda: model(ids, square)),
        (r"attention_mask has shape \[4, 19\]", lambda: model.model(ids, batch["attention_mask"])),
        ("attention_mask is a dict", lambda: model(ids, {"full_attention": None})),
        (r"position_ids has shape \[1, 20\]", lambda: model(ids, position_ids=torch.arange(20)[None])),
        ("one rank's tokens only", lambda: model(ids, is_causal=False)),
        ("one rank's tokens only", lambda: model.model.layers[0](hidden, position_embeddings=tables)),
        ("the same tokens", lambda: model(batch["input_ids"], batch["attention_mask"])),
        ("the same tokens", lambda: model(inputs_embeds=model.model.embed_tokens(batch["input_ids"]))),
        # Only one rank is at fault.
        (r"have \[4, 10\]; \[4, 9\]", lambda: model(ids if first else ids[:, 1:])),
        (r"with attention_mask; \[4, 10\]$", lambda: model(ids, shard["attention_mask"] if first else None)),
        ("has shape" if first else "rank 0 .* refused", lambda: model(ids, square if first else None)),
        ("different batches", lambda: ulysses.shard_batch({"input_ids": ids})),
    ]
    for message, call in cases:
        with pytest.raises(ValueError, match=message):
            call()
    output = model(**shard)
    assert_same(average(output.loss), expected.detach())
    assert not {"cache", "past_key_values"} & set(output)

    ulysses.set_ulysses_sequence_parallel_group(None)
    prompt, options = batch["input_ids"][:1], {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), eager_twin(model).generate(prompt, **options))


def test_calls_that_cannot_be_right(two):
    two.run(_bad_calls)


def _refused_call(make, inputs, message):
    model = fusedlm.patch_model(make(), ulysses_sp_size=2)
    with pytest.raises(ValueError, match=message):
        model(**ulysses.shard_batch(plain()) | inputs)


def balanced_experts():
    return build("mixtral", output_router_logits=True, **EXPERTS)


def token_classifier():
    return build("qwen2", transformers.AutoModelForTokenClassification)


def with_a_mean_of_its_own():
    model = llama()
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


def numbering_by_the_mask():
    return build("opt", ffn_dim=96, word_embed_proj_dim=64)


def dropping_layers():
    return build("opt", ffn_dim=96, word_embed_proj_dim=64, layerdrop=1e-9)


def with_neftune():
    model = llama()
    model.model.embed_tokens.neftune_noise_alpha = 5.0
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: output + torch.rand_like(output))
    return model


def with_cross_attention():
    return build("gpt2", add_cross_attention=True)


def with_delta_nets():
    return tiny("qwen3_5_text")


@pytest.mark.parametrize(
    ("make", "inputs", "message"),
    [
        (balanced_experts, {}, "balancing loss"),
        (token_classifier, {}, "cannot be computed a block at a time"),
        (with_a_mean_of_its_own, {}, "cannot be computed a block at a time"),
        (numbering_by_the_mask, {}, "pass position_ids"),
        (dropping_layers, {}, "LayerDrop"),
        (with_neftune, {}, "NEFTune"),
        (with_cross_attention, {"encoder_hidden_states": torch.zeros(2, 3, 64)}, "cannot take encoder_hidden_states"),
        (with_delta_nets, {"position_ids": None, "cu_seq_lens_q": torch.tensor([0, 4, 20])}, "only position_ids can"),
    ],
)
def test_calls_that_this_model_cannot_get_right(two, make, inputs, message):
    two.run(_refused_call, make, inputs, message)


def _changed_later():
    _, model = stock_and_parallel(2, "llama")
    shard = ulysses.shard_batch(plain(length=20))
    attention = model.model.layers[1].self_attn
    attention.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(ValueError, match="LlamaAttention may look across tokens"):
        model(**shard)

    _, model = stock_and_parallel(2, "llama")
    model.config.num_hidden_layers = 1
    with pytest.raises(ValueError, match="1 of 2 attention layers"):
        model(**shard)

    model = with_an_unknown_adapter(stock_and_parallel(2, "llama")[1])
    with pytest.raises(ValueError, match="Averaging may look across tokens"):
        model(**shard)

    _, model = stock_and_parallel(2, "llama")
    model.loss_function = with_a_mean_of_its_own().loss_function
    with pytest.raises(ValueError, match="cannot be computed a block at a time"):
        model(**shard)

    _, model = stock_and_parallel(2, "llama")
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="one rank's tokens only"):
        model(**shard)


def test_a_model_that_has_changed_since_it_was_checked(two):
    two.run(_changed_later)
