"""transformers.Trainer and accelerate on a patched model."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import assert_as_accurate, assert_same, eager_twin, launches, step, stock_and_fused, to
from tiny import tiny
from torch.autograd.graph import save_on_cpu
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from trainers import uneven_samples, update
from zoo import VOCAB, build, padded, plain

import fusedlm
from fusedlm._hf.head.logits import Projection


@pytest.fixture
def no_logits():
    """Fails the test if anything builds them."""
    with mock.patch.object(Projection, "compute", side_effect=AssertionError("the logits were built")):
        yield


@pytest.mark.usefixtures("no_logits")
@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (1, 4)])
def test_accumulation_does_not_change_the_update(batch, accumulation, make_trainer, device):
    stock, fused = stock_and_fused(build("llama").to(device))
    samples = uneven_samples()
    expected = update(make_trainer(stock, samples, per_device_train_batch_size=4))
    trainer = make_trainer(fused, samples, per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation)
    assert trainer.model_accepts_loss_kwargs
    with launches() as ran:
        assert_same(update(trainer), expected)
    assert ran["head_backward"] == accumulation


@pytest.mark.usefixtures("no_logits")
def test_masked_words_train_and_evaluate_without_logits(make_trainer, device):
    stock, fused = stock_and_fused(tiny("roberta", transformers.AutoModelForMaskedLM).to(device))
    samples, settings = uneven_samples(), {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    expected, actual = (make_trainer(model, samples, **settings) for model in (stock, fused))
    assert actual.evaluate(samples)["eval_loss"] == pytest.approx(expected.evaluate(samples)["eval_loss"], rel=1e-4)
    with launches() as ran:
        assert_same(update(actual), update(expected), floor=1e-6)
    assert ran["head_backward"] == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, make_trainer, device):
    (stock, fused), samples = stock_and_fused(build("llama").to(device)), uneven_samples()
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    with launches() as ran:
        assert_same(update(make_trainer(fused, samples, **settings)), update(make_trainer(stock, samples)))
    assert (ran["activation_forward"], ran["activation_backward"], ran["head_backward"]) == (4, 2, 1)


def selectively(model):
    """Keeps the products and recomputes the rest, which it decides under a dispatch mode."""
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    return contextlib.nullcontext()


def in_wrappers(model):
    """As accelerate does for FSDP."""
    apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    return contextlib.nullcontext()


@pytest.mark.parametrize("save", [selectively, in_wrappers, lambda _: save_on_cpu()], ids=["selective", "wrap", "host"])
def test_other_ways_to_save_activations(save, device):
    (stock, fused), batch = stock_and_fused(build("llama", use_cache=False).to(device)), padded()
    if device.type == "cuda":  # float32 runs torch's attention there, whose mask loses its alignment on the host
        batch = plain()
    with save(fused), launches() as ran:
        actual = step(fused, batch)
    actual = {name.replace("_checkpoint_wrapped_module.", ""): value for name, value in actual.items()}
    assert_same(actual, step(stock, batch))
    assert (ran["activation_backward"], ran["head_backward"]) == (2, 1)


@pytest.mark.usefixtures("no_logits")
@pytest.mark.parametrize(
    ("setting", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)], ids=["bf16", "fp16"]
)
def test_autocast(setting, dtype, make_trainer, device):
    (stock, fused), samples = stock_and_fused(build("llama").to(device)), uneven_samples()
    exact = update(make_trainer(copy.deepcopy(stock), samples))

    def lowered(model):
        trainer = make_trainer(model, samples, **{setting: True})
        if trainer.accelerator.native_amp:
            if trainer.accelerator.scaler is not None:  # or the first step would overflow, and be skipped
                trainer.accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
            return update(trainer)
        with torch.autocast(device.type, dtype):  # accelerate ignores fp16 on a CPU
            return update(trainer)

    with launches() as ran:
        actual = lowered(fused)
    assert ran["attention_backward"] == 2 and ran["head_backward"] == 1
    assert 0 < torch.dist(actual["lm_head.weight"], exact["lm_head.weight"]) < 0.1 * exact["lm_head.weight"].norm()
    assert_as_accurate(actual, lowered(stock), exact, dtype)


def squared_loss(output, labels, num_items_in_batch):
    return (
        F.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], reduction="none").square().sum() / num_items_in_batch
    )


@pytest.mark.parametrize(
    "settings",
    [{"label_smoothing_factor": 0.2}, {"compute_loss_func": squared_loss}, {"neftune_noise_alpha": 5.0}],
    ids=["label_smoothing", "custom_loss", "neftune"],
)
def test_other_objectives(settings, make_trainer):
    samples = uneven_samples()
    expected, actual = (update(make_trainer(model, samples, **settings)) for model in stock_and_fused(build("llama")))
    assert_same(actual, expected)


@pytest.mark.slow
def test_trainers_own_torch_compile(make_trainer):
    (stock, fused), samples = stock_and_fused(build("llama", num_hidden_layers=1)), uneven_samples()
    expected = update(make_trainer(stock, samples))
    torch.compiler.reset()
    # Compiling would otherwise turn TF32 on for the whole process.
    trainer = make_trainer(fused, samples, torch_compile_backend="eager", gradient_checkpointing=True, tf32=False)
    with launches() as ran:
        assert_same(update(trainer), expected)
    assert ran["head_backward"] == 1


@pytest.mark.parametrize("saved_by", ["stock", "fused"])
def test_training_resumes_from_either_models_checkpoint(saved_by, make_trainer, tmp_path):
    model, samples = build("llama", tie_word_embeddings=True), uneven_samples()
    settings = {"max_steps": 3, "per_device_train_batch_size": 1, "learning_rate": 0.1}
    settings |= {"optim_args": "momentum=0.9", "save_strategy": "steps", "save_steps": 2}
    first = eager_twin(model) if saved_by == "stock" else fusedlm.patch_model(copy.deepcopy(model))
    make_trainer(first, samples, **settings).train()

    second = fusedlm.patch_model(model) if saved_by == "stock" else eager_twin(model)
    with launches() as ran:
        make_trainer(second, samples, **settings).train(str(tmp_path / "checkpoint-2"))
    assert ran["head_backward"] == (saved_by == "stock")
    assert_same(second.state_dict(), first.state_dict())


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


@pytest.mark.usefixtures("no_logits")
def test_evaluation_of_the_loss_alone_builds_no_logits(make_trainer, device):
    samples = uneven_samples()
    expected, actual = (
        make_trainer(model, samples).evaluate(samples)["eval_loss"]
        for model in stock_and_fused(build("llama").to(device))
    )
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.caching
def test_evaluation_of_a_long_row_takes_less_memory_than_training(make_trainer, gpu):
    model = fusedlm.patch_model(build("llama", vocab_size=152_000, max_position_embeddings=8192).to(gpu))
    samples = [{name: value[0] for name, value in plain(1, 8192).items()}]
    trainer, peaks = make_trainer(model, samples, bf16=True), []
    for run in (lambda: trainer.evaluate(samples), trainer.train):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[0] < peaks[1] < 8192 * 152_000 * 4  # the float32 logits alone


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


@pytest.mark.usefixtures("accelerate")
@pytest.mark.parametrize("head", ["resident", "disk"])
@torch.no_grad()
def test_a_device_map(head, device, tmp_path):
    model, batch = build("llama").eval(), to(device, padded())
    model.save_pretrained(tmp_path)
    expected, real = eager_twin(model).to(device)(**batch), batch["attention_mask"].bool()

    main = 0 if device.type == "cuda" else "cpu"
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], main)
    places |= {"model.layers.1": "disk", "model.norm": "cpu", "lm_head": main if head == "resident" else head}
    fused = fusedlm.AutoFusedForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    with launches() as ran:
        actual = fused(**batch)
    assert (ran["norm_forward"], ran["activation_forward"], ran["cross_entropy_forward"]) == (5, 2, 1)
    assert_same(actual.loss, expected.loss)
    assert_same(actual.logits[real], expected.logits[real])
    assert fused.model.layers[1].input_layernorm.weight.is_meta
