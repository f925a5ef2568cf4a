"""Trainer, accelerate, PEFT, torch.distributed and torch.compile on a patched model."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from parity import assert_same, eager_twin, launches, step, stock_and_fused, to
from zoo import VOCAB, build, packed, padded, plain

import fusedlm


@pytest.fixture
def make_trainer(accelerate, tmp_path):
    def make(model, samples, compute_metrics=None, **settings):
        defaults = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=model.device.type == "cpu", save_strategy="no", report_to="none", **defaults | settings
        )
        return transformers.Trainer(model, arguments, train_dataset=samples, compute_metrics=compute_metrics)

    return make


def uneven_samples():
    """With 3, 9, 1 and 6 live labels, and a column that Trainer must drop."""
    samples = []
    for tokens, live in zip(plain(4, 12)["input_ids"], (3, 9, 1, 6), strict=True):
        labels = tokens.clone()
        labels[:-live] = -100
        samples.append({"input_ids": tokens, "labels": labels, "source": ["not a tensor"]})
    return samples


def update(trainer):
    before = copy.deepcopy(trainer.model.state_dict())
    loss = trainer.train().training_loss
    changes = {name: weight - before[name] for name, weight in trainer.model.state_dict().items()}
    return {"loss": torch.tensor(loss), **changes}


@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (1, 4)])
def test_accumulation_does_not_change_the_update(batch, accumulation, make_trainer, device):
    stock, fused = stock_and_fused(build("llama").to(device))
    samples = uneven_samples()
    expected = update(make_trainer(stock, samples, per_device_train_batch_size=4))
    trainer = make_trainer(fused, samples, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation)
    with launches() as ran:
        assert_same(update(trainer), expected)
    assert ran["head_backward"] == accumulation


def test_trainers_label_smoothing(make_trainer):
    samples = uneven_samples()
    expected, actual = (
        update(make_trainer(model, samples, label_smoothing_factor=0.2)) for model in stock_and_fused(build("llama"))
    )
    assert_same(actual, expected)


@pytest.mark.parametrize("batch", [1, 4])
def test_evaluation_gets_real_logits(batch, make_trainer, device):
    def metrics(evaluation):
        assert evaluation.predictions.shape == (4, 12, VOCAB)
        return {"largest": evaluation.predictions.max()}

    samples = uneven_samples()
    expected, actual = (
        make_trainer(model, samples, metrics, per_device_eval_batch_size=batch).predict(samples)
        for model in stock_and_fused(build("llama").to(device))
    )
    assert_same(torch.from_numpy(actual.predictions), torch.from_numpy(expected.predictions))
    for name in ("test_loss", "test_largest"):
        assert actual.metrics[name] == pytest.approx(expected.metrics[name], rel=1e-4)


def test_mixed_precision_keeps_the_patch_and_the_logits_unbuilt(accelerate, device):
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device.type == "cpu")
    model, batch = accelerator.prepare(fusedlm.patch_model(build("llama"))), to(device, plain())

    def head_launches():
        with launches() as ran:
            model(**batch)
        return ran["head_forward"]

    logits = model(**batch).logits
    assert logits.dtype == torch.float32 and logits.recipe.value is None
    fusedlm.unpatch_model(model)  # from under accelerate's wrapper
    assert head_launches() == 0
    fusedlm.patch_model(model)
    assert head_launches() == 1
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert head_launches() == 1


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch_first", "offload_first"])
def test_offloaded_weights(patch_first, accelerate, device):
    model, batch = build("llama").eval(), to(device, plain())
    expected = eager_twin(model).to(device)(**batch)
    if patch_first:
        fusedlm.patch_model(model)
    accelerate.cpu_offload(model, device)
    if not patch_first:
        fusedlm.patch_model(model)

    for norms in (5, 0):
        with launches() as ran, torch.no_grad():
            actual = model(**batch)
        assert ran["norm_forward"] == norms
        assert_same(actual.loss, expected.loss)
        assert_same(actual.logits, expected.logits)
        fusedlm.unpatch_model(model)


PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS = {
    "every_projection": {"target_modules": PROJECTIONS},
    "dropout": {"target_modules": PROJECTIONS, "lora_dropout": 0.3},
    "dora": {"target_modules": PROJECTIONS, "use_dora": True},
    "head": {"target_modules": ["lm_head"]},
    "saved_modules": {"target_modules": ["q_proj"], "modules_to_save": ["norm", "lm_head"]},
}


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch_first", "peft_first"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_lora(adapter, patch_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **ADAPTERS[adapter]))

    def seeded_step(model):
        torch.manual_seed(2)
        return step(model, batch)

    model, batch = build("llama"), padded()
    stock = adapt(eager_twin(model))
    fused = adapt(fusedlm.patch_model(model)) if patch_first else fusedlm.patch_model(adapt(model))
    with launches() as ran:
        assert_same(seeded_step(fused), seeded_step(stock))
    assert (ran["norm_forward"], ran["activation_forward"], ran["attention_forward"]) == (5, 2, 2)
    assert ran["head_forward"] == (adapter not in ("head", "saved_modules"))
    with fused.disable_adapter(), stock.disable_adapter():
        assert_same(fused(**batch).loss, stock(**batch).loss)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("find_unused", [False, True])
def test_ddp(find_unused):
    stock, fused = stock_and_fused(build("llama"))
    wrapped, batch = torch.nn.parallel.DistributedDataParallel(fused, find_unused_parameters=find_unused), plain()
    for _ in range(2):  # the second step fails if the first left a gradient unreduced
        actual = {name.removeprefix("module."): value for name, value in step(wrapped, batch).items()}
    assert_same(actual, step(stock, batch))


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("head_apart", [False, True])
def test_fsdp2(head_apart):
    from torch.distributed.fsdp import fully_shard

    stock, fused = stock_and_fused(build("llama"))
    mesh, batch = dist.device_mesh.init_device_mesh("cpu", (1,)), padded()
    for module in [*fused.model.layers, *([fused.lm_head] if head_apart else []), fused]:
        fully_shard(module, mesh=mesh)
    with launches() as ran:
        loss = fused(**batch).loss
        loss.backward()
    actual = {"loss": loss, **{name: weight.grad.full_tensor() for name, weight in fused.named_parameters()}}
    assert_same(actual, {name: value for name, value in step(stock, batch).items() if name != "output"})
    assert (ran["head_backward"], ran["cross_entropy_backward"]) == (not head_apart, head_apart)


@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
def test_torch_compile(whole):
    stock, fused = stock_and_fused(build("llama", num_hidden_layers=1))
    torch.compiler.reset()
    for module in [fused] if whole else fused.model.layers:
        module.compile(backend="eager", fullgraph=whole)
    for batch in (padded(), packed()):
        with launches() as ran:
            assert_same(step(fused, batch), step(stock, batch))
        assert ran["norm_backward"] == 3


def test_torch_export():
    stock, fused = stock_and_fused(build("llama", num_hidden_layers=1, use_cache=False).eval())
    program = torch.export.export(fused, (plain()["input_ids"],)).module()
    tokens = plain()["input_ids"]
    with launches() as ran:
        assert_same(program(tokens).logits, stock(tokens).logits)
    assert ran["norm_forward"] == 3


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_compiled_function_can_read_the_logits():
    (stock, fused), batch = stock_and_fused(build("llama")), plain()
    torch.compiler.reset()
    read = torch.compile(lambda logits: logits.logsumexp(-1).mean(), backend="eager")
    assert_same(*(step(model, batch, lambda output: read(output.logits)) for model in (fused, stock)))
