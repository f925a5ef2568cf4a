"""Data, parameter and tensor parallelism over two processes, each with a batch of its own and an untied head."""

import copy
import importlib.util
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from parity import assert_same, eager_twin, fused_layers, launches, step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from trainers import make_trainer, uneven_samples, update
from training import accumulating, average, gradients, one_process
from zoo import build, padded, plain

import fusedlm
from fusedlm._hf.patch import patch_of

pytestmark = pytest.mark.slow


def needs(package):
    """Without importing it here."""
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


def reference(model, micro_batches=1):
    """This rank's batches, and the results of one stock process that averages over the ranks."""
    stock, batches = eager_twin(model), [padded() for _ in range(2 * micro_batches)]
    loss = sum(stock(**batch).loss for batch in batches) / 2
    loss.backward()
    return batches[dist.get_rank() :: 2], {"loss": loss.detach(), **gradients(stock)}


def assert_accumulates(model, wrap, fused_head):
    (first, second), expected = reference(model, micro_batches=2)
    wrapped = wrap(fusedlm.patch_model(model))
    for _ in range(2):  # the second step fails if the first left a gradient unreduced
        model.zero_grad()
        with launches() as ran:
            with accumulating(wrapped):
                (early := wrapped(**first).loss).backward()
            (late := wrapped(**second).loss).backward()
        assert_same({"loss": average(early + late), **gradients(model)}, expected)
    assert (fused_layers(ran), ran["norm_backward"]) == (4, 10)
    assert (ran["head_backward"], ran["cross_entropy_backward"]) == ((2, 0) if fused_head else (0, 2))


def _ddp(options):
    assert_accumulates(build("llama"), lambda model: DistributedDataParallel(model, **options), fused_head=True)


@pytest.mark.parametrize("option", [None, "find_unused_parameters", "gradient_as_bucket_view"])
def test_ddp(two, option):
    two.run(_ddp, {option: True} if option else {})


def _trainer(folder):
    import accelerate

    stock, samples = eager_twin(build("llama")), uneven_samples()
    fused = fusedlm.patch_model(copy.deepcopy(stock))
    batch = {name: torch.stack([sample[name] for sample in samples]) for name in ("input_ids", "labels")}
    with torch.no_grad():
        logits = stock(**batch).logits
    expected = one_process(stock, [batch])

    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    predictor = make_trainer(folder, copy.deepcopy(fused), samples, per_device_eval_batch_size=1, **settings)
    assert_same(torch.from_numpy(predictor.predict(samples).predictions), logits)
    trainer = make_trainer(folder, fused, samples, **settings)
    with launches() as ran:
        changes = update(trainer)
    assert isinstance(trainer.model_wrapped, DistributedDataParallel), trainer.accelerator.state
    assert_same({name: average(value) if name == "loss" else -value for name, value in changes.items()}, expected)
    assert ran["head_backward"] == 2
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@needs("accelerate")
def test_trainer_weighs_tokens_and_gathers_logits_across_ranks(two, tmp_path):
    two.run(_trainer, tmp_path)


def fsdp2(model, layout):
    mesh = init_device_mesh("cpu", (2,))
    apart = {"head_apart": [model.lm_head], "norm_and_head_apart": [[model.model.norm, model.lm_head]]}
    for unit in (*model.model.layers, *apart.get(layout, ())):
        fully_shard(unit, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=layout == "root_resharded")


def _fsdp2(layout):
    assert_accumulates(build("llama"), lambda model: fsdp2(model, layout), fused_head="apart" not in layout)


def _fsdp2_with_lora_on_the_head(layout):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, build("llama"))
    (batch,), expected = reference(model)
    with launches() as ran:
        (loss := fsdp2(fusedlm.patch_model(model), layout)(**batch).loss).backward()
    assert_same({"loss": average(loss), **gradients(model)}, expected)
    assert ran["head_backward"] == ("apart" not in layout)


@needs("peft")
@pytest.mark.parametrize("layout", ["root_kept", "root_resharded", "head_apart"])
def test_fsdp2_with_lora_on_the_head(two, layout):
    two.run(_fsdp2_with_lora_on_the_head, layout)


def _fsdp2_checkpointed(reentrant):
    model = build("qwen3")
    (batch,), expected = reference(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with launches() as ran:
        (loss := fsdp2(fusedlm.patch_model(model), "root_kept")(**batch).loss).backward()
    assert_same({"loss": average(loss), **gradients(model)}, expected)
    assert (ran["mlp_half_forward"], ran["mlp_half_backward"]) == (4, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_fsdp2_with_checkpointing(two, reentrant):
    two.run(_fsdp2_checkpointed, reentrant)


def _fsdp2_with_a_balancing_loss(folder):
    import accelerate

    model, batch = build("mixtral", num_local_experts=2, output_router_logits=True), padded()
    stock, trainer = eager_twin(model), make_trainer(folder, build("llama"), uneven_samples(), ddp_backend="gloo")
    expected = stock(**batch)
    fsdp2(fusedlm.patch_model(model), "root_kept")
    for _ in range(9):  # after which a sharded model would skip
        model(**batch).loss.backward()
    is_real, output = batch["attention_mask"].flatten().bool(), model(**batch)
    assert_same(output.router_logits[1][is_real], expected.router_logits[1][is_real])
    output.loss.backward()
    assert "skip_padding" not in fusedlm.report(model).fused_calls
    for _ in range(9):
        (loss := trainer.compute_loss(model, batch)).backward()
    assert_same(loss, expected.loss)
    assert fusedlm.report(model).fused_calls["skip_padding"] == 1
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@needs("accelerate")
def test_fsdp2_skips_padding_only_for_a_caller_that_drops_the_routers_logits(two, tmp_path):
    two.run(_fsdp2_with_a_balancing_loss, tmp_path)


def _fp8(sharded):
    """Each rank's rounding is its own batch's, so one process can repeat it. FSDP2 refills the same storage."""
    model = fusedlm.patch_model(build("llama"), fp8=True)
    alone, batches = copy.deepcopy(model), [plain() for _ in range(4)]
    wrapped = fsdp2(model, "root_resharded") if sharded else DistributedDataParallel(model)
    for _ in range(2):
        model.zero_grad(), alone.zero_grad()
        for batch in batches:
            (alone(**batch).loss / 2).backward()
        with accumulating(wrapped):
            wrapped(**batches[dist.get_rank()]).loss.backward()
        wrapped(**batches[2 + dist.get_rank()]).loss.backward()
        assert_same(gradients(model), gradients(alone))
        for parameter in (*model.parameters(), *alone.parameters()):
            parameter.data.mul_(1.3)
    assert fusedlm.report(model).fused_calls["fp8"] == 16
    keepers = [patch_of(layer).plan.fusion.keeper for layer in model.model.layers]
    assert [bool(keeper.casts.buffers) for keeper in keepers] == [not sharded] * 2


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_fp8(two, sharded):
    two.run(_fp8, sharded)


def _fsdp2_evaluation(layout):
    model, batch = build("llama").eval(), plain()
    expected = eager_twin(model)(**batch)
    with torch.no_grad():
        actual = fsdp2(fusedlm.patch_model(model), layout)(**batch)
    assert_same(actual.loss, expected.loss)
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("layout", ["root_kept", "root_resharded", "head_apart", "norm_and_head_apart"])
def test_fsdp2(two, layout):
    two.run(_fsdp2, layout)
    two.run(_fsdp2_evaluation, layout)


def _fsdp2_round_the_heads_parent():
    model, batch = build("bert", is_decoder=True, tie_word_embeddings=False).eval(), plain()
    model.cls.predictions.bias = None  # which FSDP would find in two places
    expected, mesh = step(eager_twin(model), batch), init_device_mesh("cpu", (2,))
    fully_shard(fusedlm.patch_model(model).cls, mesh=mesh)
    output = fully_shard(model, mesh=mesh)(**batch)
    output.loss.backward()
    assert_same({"loss": output.loss, "output": output.logits, **gradients(model)}, expected)


def test_fsdp2_round_the_heads_parent(two):
    two.run(_fsdp2_round_the_heads_parent)


def _fsdp1(head_apart, lora, original_parameters):
    model = build("llama")
    units = [*model.model.layers]
    if lora:
        import peft

        saved = ["lm_head", "embed_tokens"]
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=saved, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    if head_apart:
        units.append(model.lm_head.modules_to_save.default if lora else model.lm_head)
    (batch,), expected = reference(model)
    before = copy.deepcopy(model.state_dict())

    policy, cpu = CustomPolicy(lambda module: module in units), torch.device("cpu")
    wrapped = FullyShardedDataParallel(
        fusedlm.patch_model(model), auto_wrap_policy=policy, device_id=cpu, use_orig_params=original_parameters
    )
    with launches() as ran:
        loss = wrapped(**batch).loss
        loss.backward()
    assert (ran["head_backward"], ran["cross_entropy_backward"]) == (not head_apart, head_apart)
    assert fused_layers(ran) == 2
    torch.optim.SGD(wrapped.parameters(), lr=1.0).step()
    with FullyShardedDataParallel.summon_full_params(wrapped):
        changes = {name: before[name] - weight for name, weight in wrapped.named_parameters() if name in expected}
    assert_same({"loss": average(loss), **changes}, expected)
    with torch.no_grad():
        output = wrapped(**batch)
        assert_same(output.logits.clone(), wrapped(**batch, skip_logits=False).logits)


@pytest.mark.parametrize("head_apart", [False, True], ids=["head_in_root", "head_apart"])
@pytest.mark.parametrize("kind", ["flat", "original", pytest.param("lora", marks=needs("peft"))])
def test_fsdp1(two, kind, head_apart):
    two.run(_fsdp1, head_apart, kind == "lora", kind != "flat")


def _tensor_parallel(folder):
    batch = padded()
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")):
        fused = fusedlm.AutoFusedForCausalLM.from_pretrained(folder, tp_plan="auto")
    with launches() as ran:
        output = fused(**batch)
        output.loss.backward()
    expected = step(stock, batch)
    actual = {"loss": output.loss, "output": output.logits[batch["attention_mask"].bool()], **gradients(fused)}
    assert_same(actual, expected)
    assert (ran["attention_backward"], ran["norm_backward"], ran["head_backward"]) == (2, 5, 0)
    assert not fused_layers(ran) and "layer" in fusedlm.report(fused).fallbacks | fusedlm.report(fused).declined


def test_tensor_parallelism(two, tmp_path):
    build("llama", vocab_size=212).save_pretrained(tmp_path)
    two.run(_tensor_parallel, tmp_path)


def _dtensor_activations():
    layer, mesh = fusedlm.patch_model(build("llama")).model.layers[0], init_device_mesh("cpu", (2,))
    block, x = torch.nn.Sequential(layer.post_attention_layernorm, layer.mlp), torch.randn(2, 6, 64)
    expected = fusedlm.unpatch_model(copy.deepcopy(block))(x)
    distribute_module(block, mesh)
    with pytest.warns(fusedlm.FallbackWarning, match="DTensor"), launches() as ran:
        for placement in (Replicate(), Shard(0), Shard(2)):
            assert_same(block(distribute_tensor(x, mesh, [placement])).full_tensor(), expected)
    assert not ran


def test_dtensor_activations_run_the_stock_code(two):
    two.run(_dtensor_activations)


def _deepspeed(stage, folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.utils import safe_get_full_grad
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    (batch,), expected = reference(transformers.AutoModelForCausalLM.from_pretrained(folder))
    config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True}
    # Small parameters would otherwise stay whole.
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    config["zero_optimization"] |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}

    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):  # which would compile C++ for a minute
        loading = HfDeepSpeedConfig(config)  # as Trainer does: while it lives, ZeRO-3 shards models as they load
        model = fusedlm.AutoFusedForCausalLM.from_pretrained(folder).train()
        del loading
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert (model.lm_head.weight.numel() == model.model.norm.weight.numel() == 0) == (stage == 3)

    with launches() as ran:
        loss = engine(**batch).loss
        engine.backward(loss)
    actual = {name: safe_get_full_grad(weight) for name, weight in model.named_parameters()}
    assert_same({"loss": average(loss), **actual}, expected)
    assert (ran["attention_backward"], ran["norm_backward"], ran["activation_backward"]) == (2, 5, 2)
    assert (ran["head_backward"], ran["cross_entropy_backward"]) == (stage < 3, stage == 3)


@needs("deepspeed")
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_zero(two, stage, tmp_path):
    build("llama").save_pretrained(tmp_path)
    two.run(_deepspeed, stage, tmp_path)
