"""Adding and removing quantisers, and living beside copies, casts, fusedlm's other patches, Trainer and PEFT."""

import copy
import gc
import inspect
import logging
import pickle
import weakref

import pytest
import torch
import transformers

import fusedlm
from fusedlm import quantization
from fusedlm.quantization import PatchModule, add_qdq, quantizers, remove_qdq

from .encoders import CLASSIFIER, ENCODERS, MASKED, VOCAB, batch, build, calibrate, logits, slow_except


def snapshot(model):
    return {
        name: (type(m), sorted(vars(m)), list(m._modules)) for name, m in model.named_modules()
    }, model.config.to_dict()


def test_removal_restores_stock_bit_for_bit(name):
    model = build(name)
    expected, before, parameters = logits(model), snapshot(model), list(model.parameters())
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    assert add_qdq(add_qdq(model)) is model
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature
    assert not torch.equal(logits(calibrate(model)), expected)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert remove_qdq(remove_qdq(model)) is model
    assert torch.equal(logits(model), expected)
    assert snapshot(model) == before


def test_the_process_wide_patch_reaches_later_models_and_is_undone(process_wide, caplog):
    methods, earlier = dict(vars(transformers.PreTrainedModel)), {name: build(name) for name in ENCODERS}
    with caplog.at_level(logging.INFO, "fusedlm"):
        add_qdq()
    assert len(caplog.records) == len(quantization.tested_models) == 7
    add_qdq()
    later, kept = {name: calibrate(build(name)) for name in ENCODERS}, add_qdq(calibrate(build()))
    assert not any(map(quantizers, earlier.values()))
    with pytest.warns(UserWarning, match=r"call add_qdq\(model\) first"):
        remove_qdq()
    for name, model in later.items():
        assert torch.equal(logits(model), logits(earlier[name]))
        assert snapshot(model) == snapshot(earlier[name])
    assert quantizers(kept)
    remove_qdq(kept)
    assert dict(vars(transformers.PreTrainedModel)) == methods


def test_types_are_chosen_one_by_one(process_wide):
    add_qdq([PatchModule("transformers.models.roberta.modeling_roberta"), "albert"])
    models = {name: build(name) for name in ("bert", "roberta", "albert")}
    assert [name for name, model in models.items() if quantizers(model)] == ["roberta", "albert"]
    remove_qdq(quantization.tested_models[1:2])
    assert [name for name, model in models.items() if quantizers(model)] == ["albert"]
    assert quantizers(build("albert")) and not quantizers(build("roberta"))


def test_what_cannot_be_quantised_is_refused_untouched():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    subclassed, replaced, rebuilt = build(), build(), build()
    subclassed.classifier = Scaled(16, 2)
    replaced.classifier.forward = lambda x: x
    rebuilt.bert.encoder.layer[1].output = torch.nn.Identity()
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=8))
    for subject, message in [
        (gpt2, "cannot quantise this GPT2Model; it supports the model types bert, roberta"),
        (torch.nn.Linear(2, 2), "cannot quantise this Linear"),
        (build(is_decoder=True), "has is_decoder set"),
        (subclassed, "classifier .* it is a Scaled"),
        (replaced, "other code has replaced its forward"),
        (rebuilt, "2 stock attention modules and 3 stock residual sums"),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            add_qdq(subject)
        assert not quantizers(subject)
    with pytest.raises(NotImplementedError, match="cannot quantise 'gpt2'"):
        add_qdq(["bert", "gpt2"])
    with pytest.raises(ValueError, match="monkey_patch"):
        add_qdq([PatchModule("transformers.models.bert.modeling_bert", {"f": print})])
    with pytest.raises(TypeError, match="not int"):
        add_qdq(3)
    assert not quantizers(build())


@pytest.mark.parametrize(
    "function",
    [
        fusedlm.patch_model,
        fusedlm.unpatch_model,
        fusedlm.report,
        fusedlm.nn.sum_sequence_parallel_gradients,
        quantizers,
        quantization.convert_to_int8,
        quantization.QATCalibrate().setup_model_qat,
        lambda model: quantization.export_onnx(model, "unwritten.onnx"),
        lambda model: quantization.disable_sensitive_sites(model, []),
    ],
)
def test_whatever_takes_a_model_refuses_a_list_of_them(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not list"):
        function([torch.nn.Linear(2, 2)])


def test_loading_needs_a_class_before_the_path(tmp_path):
    with pytest.raises(TypeError, match="model_class must be a transformers model class"):
        quantization.from_pretrained(str(tmp_path), transformers.AutoModel)


def test_an_encoder_inside_a_model_of_the_users():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = build("bert", transformers.AutoModel), torch.nn.Linear(16, 3)

        def forward(self, input_ids, attention_mask):
            return self.head(self.encoder(input_ids, attention_mask).pooler_output)

    model, alone = calibrate(Wrapper()), calibrate(build("bert", transformers.AutoModel))
    torch.testing.assert_close(model.encoder.state_dict(), alone.state_dict())
    assert not quantizers(model.head)


def test_a_resized_vocabulary_is_calibrated_again():
    model = calibrate(build("bert", MASKED))
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    with pytest.raises(quantization.CalibrationError, match=r"decoder._weight_quantizer was calibrated for 50 rows"):
        logits(model)
    assert logits(calibrate(model)).size(-1) == len(model.cls.predictions.decoder._weight_quantizer.amax) == VOCAB + 3


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
@slow_except("bert", "deberta")
def test_a_copy_is_quantised_and_independent(name, clone):
    model = calibrate(build(name))
    expected, twin = logits(model), clone(model)
    remove_qdq(model)
    assert torch.equal(logits(twin), expected)
    assert torch.equal(logits(remove_qdq(twin)), logits(model))


def test_a_pickle_saves_its_ranges(tmp_path):
    pickle.loads(pickle.dumps(calibrate(build()))).save_pretrained(tmp_path)
    assert "fusedlm_quantization" in (tmp_path / "config.json").read_text()
    assert torch.equal(logits(quantization.from_pretrained(CLASSIFIER, tmp_path)), logits(calibrate(build())))


def test_a_deleted_model_is_freed_at_once():
    model = calibrate(build())
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.classifier.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_ranges_follow_the_device_but_not_the_dtype(device, dtype):
    model = calibrate(build())
    expected, before = logits(model), {name: site.amax for name, site in quantizers(model).items()}
    model.half().to(device, dtype)
    for name, site in quantizers(model).items():
        assert site.amax.device.type == device.type
        torch.testing.assert_close(site.amax.cpu(), before[name], rtol=0, atol=0)
    torch.testing.assert_close(logits(model).cpu(), expected.to(dtype), atol=0.1, rtol=0)


def test_data_parallel_replicas_use_their_own_weights():
    linear = calibrate(build()).classifier
    replica = linear._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(2, 16), torch.ones(2)
    assert replica(torch.randn(16)).tolist() == [1, 1]


# ---- Beside patch_model ----


@pytest.mark.parametrize("fused_first", [True, False])
@slow_except("bert", "distilbert", "deberta")
def test_patch_model_fuses_the_rest(name, fused_first):
    fused, quantised = fusedlm.patch_model(build(name)), calibrate(build(name))
    model = add_qdq(fusedlm.patch_model(build(name))) if fused_first else fusedlm.patch_model(add_qdq(build(name)))
    model.load_state_dict(quantised.state_dict())
    torch.testing.assert_close(logits(model), logits(quantised), atol=0.02, rtol=0)
    report = fusedlm.report(model)
    assert "attention" not in report.fused
    assert report.fused.get("layer_norm") == fusedlm.report(fused).fused.get("layer_norm")
    assert "deberta" in name or report.declined["attention"] == {"it is quantised"}

    assert torch.equal(logits(fusedlm.unpatch_model(copy.deepcopy(model))), logits(quantised))
    remove_qdq(model)
    restored = fusedlm.report(model)
    refusals = restored.fallbacks.get("skip_padding")  # which is listed once it has counted
    assert refusals in (None, {"it is quantised": 1})
    assert restored.fused == fusedlm.report(fused).fused | ({"skip_padding": 1} if refusals else {})
    assert torch.equal(logits(model), logits(fused))
    assert snapshot(fusedlm.unpatch_model(model)) == snapshot(build(name))


@pytest.mark.parametrize("name", ["bert", "distilbert", "albert", "deberta-v2"])
def test_patch_model_skips_no_site_in_training_with_dropout(name, device):
    model, inputs = fusedlm.patch_model(calibrate(build(name, MASKED))).to(device).train(), batch(device=device)
    reached = set()
    for key, site in quantizers(model).items():
        site.register_forward_hook(lambda *_, key=key: reached.add(key))
    model(**inputs, labels=inputs["input_ids"])
    assert reached == set(quantizers(model))


def test_both_process_wide_patches_at_once(process_wide):
    stock = transformers.PreTrainedModel.post_init
    expected = logits(calibrate(build()))
    fusedlm.apply_monkey_patch(build().config, verbose=False)
    add_qdq()
    model = build()
    assert quantizers(model) and fusedlm.report(model).fused["layer_norm"] == 5
    fusedlm.remove_monkey_patch()
    assert not fusedlm.report(model).fused
    assert torch.equal(logits(calibrate(add_qdq(model))), expected)
    remove_qdq()
    fusedlm.remove_monkey_patch()
    assert transformers.PreTrainedModel.post_init is stock


# ---- Training ----


def test_trainer_learns_with_frozen_ranges_and_resumes(device, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    data = batch((6,) * 16)
    dataset = [{key: x[row] for key, x in data.items()} | {"labels": row % 2} for row in range(16)]
    model = calibrate(build(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    model.bert.pooler.dense._input_quantizer.disable()
    frozen = {key: x.clone() for key, x in model.state_dict().items() if "quantizer" in key}

    def train(model, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=12,
            save_steps=11,
            learning_rate=1e-2,
            per_device_train_batch_size=16,
            report_to=[],
            use_cpu=device.type == "cpu",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
        before = trainer.evaluate(dataset)["eval_loss"] if resume is None else None
        trainer.train(resume)
        return before, trainer.evaluate(dataset)["eval_loss"]

    try:
        before, after = train(model)
        assert after < 0.7 * before
        assert train(
            add_qdq(build(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)), tmp_path / "checkpoint-11"
        )[1] == pytest.approx(after, rel=0.05)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    loaded = quantization.from_pretrained(CLASSIFIER, tmp_path / "checkpoint-12")
    torch.testing.assert_close({key: loaded.state_dict()[key] for key in frozen}, frozen, rtol=0, atol=0)


@pytest.mark.parametrize("adapters_first", [True, False])
def test_lora_stays_in_float_and_trains(adapters_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["query", "dense"], task_type="SEQ_CLS")
    model = (
        calibrate(peft.get_peft_model(build(), config))
        if adapters_first
        else peft.get_peft_model(calibrate(build()), config)
    )
    assert torch.equal(logits(model.eval()), logits(calibrate(build())))
    model(**batch()).logits.sum().backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)


def test_a_head_that_peft_has_set_aside_needs_no_range():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(add_qdq(build()), peft.LoraConfig(r=2, target_modules=["query"], task_type="SEQ_CLS"))
    assert torch.equal(logits(calibrate(model).eval()), logits(calibrate(build())))
    assert len(quantization.disable_sensitive_sites(model, [batch()], 1, tolerance=0, progress=False)) == 1
