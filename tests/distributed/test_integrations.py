"""Sequence parallelism through each entry point, and together with other tools."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from parity import assert_same, eager_twin, launches
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from training import (
    across_ranks,
    average,
    ddp,
    fsdp2,
    gradients,
    one_process,
    packed_and_padded,
    stock_and_parallel,
    whole_sequences,
)
from zoo import build, packed, padded, plain

import fusedlm
from fusedlm import ulysses
from fusedlm._hf.padding import packing as padding

WRAPPERS = pytest.mark.parametrize("wrap", [ddp, fsdp2])


def _monkey_patch():
    return fusedlm.apply_monkey_patch(build("llama").config, False, ulysses_sp_size=2) and build("llama")


def _auto_class():
    return fusedlm.AutoFusedForCausalLM.from_config(build("llama").config, ulysses_sp_size=2)


def _group_set_later():
    model = fusedlm.patch_model(build("llama"))
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    return model


def _patched_before_initialising():
    with mock.patch.object(dist, "is_initialized", return_value=False):
        return fusedlm.patch_model(build("llama"), ulysses_sp_size=2)


def _copied():
    model = fusedlm.patch_model(build("llama"), ulysses_sp_size=2)
    return pickle.loads(pickle.dumps(copy.deepcopy(model)))


def _entry_point(make, wrap):
    try:
        model, batch = make(), packed()
        expected = one_process(eager_twin(model), [batch])
        assert ulysses.get_ulysses_sequence_parallel_world_size() == 2
        assert_same(across_ranks(model, wrap, [batch]), expected)
    finally:
        fusedlm.remove_monkey_patch()


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (_monkey_patch, ddp),
        (_auto_class, ddp),
        (_copied, ddp),
        (_patched_before_initialising, ddp),
        (_group_set_later, ddp),
        (_group_set_later, fsdp2),
    ],
)
def test_every_entry_point(two, make, wrap):
    two.run(_entry_point, make, wrap)


def _fsdp1():
    model, batch = build("llama"), packed()
    expected = one_process(eager_twin(model), [batch])
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    fusedlm.patch_model(model, ulysses_sp_size=2)
    wrapped = FSDP(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)
    loss = wrapped(**ulysses.shard_batch(batch)).loss
    loss.backward()
    with FSDP.summon_full_params(wrapped, with_grads=True):
        assert_same({"loss": average(loss), **gradients(wrapped)}, expected)


def test_fsdp1(two):
    two.run(_fsdp1)


def _lora():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model, batch = peft.get_peft_model(build("llama"), config), packed()
    expected = one_process(copy.deepcopy(model), [batch])
    assert_same(across_ranks(fusedlm.patch_model(model, ulysses_sp_size=2), ddp, [batch]), expected)


def test_lora(two):
    pytest.importorskip("peft")
    two.run(_lora)


def _compiled(whole):
    model, batch = build("llama", num_hidden_layers=1), packed()
    expected = one_process(eager_twin(model), [batch])
    fusedlm.patch_model(model)
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    torch.compiler.reset()
    (model if whole else model.model.layers[0]).compile(backend="eager")
    assert_same(across_ranks(model, ddp, [batch]), expected)


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
def test_torch_compile(two, whole):
    two.run(_compiled, whole)


def _per_token_outputs(model_type, auto, data, settings):
    """With a loss that every rank computes from the gathered outputs, as a critic's is."""
    stock, model = (each.eval() for each in stock_and_parallel(2, model_type, getattr(transformers, auto), **settings))
    batch = data()
    del batch["labels"]
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()

    def step(module, logits):
        logits[real].square().mean().backward()
        return {"logits": logits[real].detach(), **gradients(module)}

    if data is packed_and_padded:  # where a patched model differs on purpose
        stock = copy.deepcopy(model)
    with whole_sequences():
        expected = step(stock, stock(**batch).logits)
    wrapped = ddp(model)
    with launches() as ran:
        logits = wrapped(**ulysses.shard_batch(batch)).logits
    assert_same(step(model, ulysses.gather_outputs_and_unpad(logits, 1, 1, padding_size=1)), expected)
    assert bool(ran["attention_forward"]) == ("hidden_size" not in settings)


@pytest.mark.parametrize("data", [plain, padded, packed, packed_and_padded])
@pytest.mark.parametrize(
    ("model_type", "auto", "settings"),
    [
        ("qwen2", "AutoModelForTokenClassification", {}),
        ("bert", "AutoModelForMaskedLM", {}),
        ("bert", "AutoModelForMaskedLM", {"hidden_size": 24}),
        ("bert", "AutoModelForCausalLM", {"is_decoder": True}),
    ],
    ids=["critic", "encoder", "encoder-stock-attention", "bert-decoder"],
)
def test_models_with_an_output_for_each_token(two, model_type, auto, data, settings):
    two.run(_per_token_outputs, model_type, auto, data, settings)


def _data_parallel_with_padding(wrap):
    """Only the first rank's batch is padded, so the ranks' layers see different shapes."""
    model = build("llama", tie_word_embeddings=True)
    batches = [plain(4, 16) | {"attention_mask": torch.ones(4, 16).long()} for _ in range(2)]
    batches[0]["attention_mask"][1:, 5:], batches[0]["labels"][1:, 5:] = 0, -100
    stock = eager_twin(model)
    (sum(stock(**batch).loss for batch in batches) / 2).backward()
    wrapped = wrap(fusedlm.patch_model(model))
    for _ in range(8):  # in which a sharded model sees that its logits go unread
        wrapped(**batches[dist.get_rank()]).loss.backward()
    model.zero_grad()
    before = fusedlm.report(model).fallbacks
    with mock.patch.object(padding, "Packing", wraps=padding.Packing) as packing, launches() as ran:
        wrapped(**batches[dist.get_rank()]).loss.backward()
    assert_same(gradients(model), gradients(stock))
    assert ran["embedding_backward"] == 1
    assert packing.call_count == (dist.get_rank() == 0) and fusedlm.report(model).fallbacks == before
    with torch.no_grad():
        for _ in range(9):
            logits = wrapped(**batches[0]).logits
        assert_same(logits + 0, stock(**batches[0]).logits)


def _distilled_behind_reentrant_checkpoints():
    model, batch = build("llama"), plain(4, 16) | {"attention_mask": torch.ones(4, 16).long().tril(4)}
    batch["labels"][batch["attention_mask"] == 0] = -100
    stock = eager_twin(model)
    fusedlm.patch_model(model).gradient_checkpointing_enable({"use_reentrant": True})
    for reads in (False, True):
        for each in (torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), stock):
            for _ in range(10):
                each.zero_grad()
                output = each(**batch)
                (output.loss + output.logits.square().mean() if reads else output.loss).backward()
            if each is not stock:
                actual = gradients(each.module)
        assert_same(actual, gradients(stock))


def test_ddp_with_reentrant_checkpoints_and_padding(two):
    two.run(_distilled_behind_reentrant_checkpoints)


@WRAPPERS
def test_each_data_parallel_rank_skips_its_own_padding(two, wrap):
    two.run(_data_parallel_with_padding, wrap)
