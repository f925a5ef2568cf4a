"""Training that starts from a quantised checkpoint goes on quantised, or raises."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers

from fusedlm.quantization import add_qdq, from_pretrained, quantizers, remove_qdq

from .encoders import CLASSIFIER, MASKED, batch, build, calibrate, logits
from .test_checkpoint import VERSION_1, sites_of

WITHOUT_RANGES = r"without its ranges, and would train in float.*fusedlm\.quantization\.from_pretrained"
NO_QUANTISERS = r"has no quantisers to take them.*fusedlm\.quantization\.add_qdq"


@pytest.fixture
def train(tmp_path):
    """Two steps of Trainer, with a checkpoint after each."""
    accelerate = pytest.importorskip("accelerate")
    dataset = [{"input_ids": row, "labels": 1} for row in batch((6,) * 4)["input_ids"]]

    def train(model, resume=False):
        options = {"max_steps": 2, "save_steps": 1, "report_to": [], "use_cpu": True, "disable_tqdm": True}
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **options), train_dataset=dataset
        )
        trainer.train(str(tmp_path / "checkpoint-1") if resume else None)
        return model

    yield train
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_trainer(train, tmp_path):
    expected, checkpoint = sites_of(train(calibrate(build()))), tmp_path / "checkpoint-1"
    for model in (build(), CLASSIFIER.from_pretrained(checkpoint)):
        with pytest.raises(RuntimeError, match=NO_QUANTISERS):
            train(model, resume=True)
    with pytest.raises(RuntimeError, match=WITHOUT_RANGES):
        train(CLASSIFIER.from_pretrained(checkpoint))
    for model in (add_qdq(build()), from_pretrained(CLASSIFIER, checkpoint)):
        assert sites_of(train(model, resume=True)) == expected


@pytest.mark.parametrize("adapters_first", [True, False])
def test_adapters_carry_the_ranges(train, tmp_path, adapters_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["query"], task_type="SEQ_CLS"))

    model = train(calibrate(adapted(build())) if adapters_first else adapted(calibrate(build()))).eval()
    with pytest.raises(RuntimeError, match=NO_QUANTISERS):
        train(adapted(build()), resume=True)
    with pytest.raises(RuntimeError, match=NO_QUANTISERS):
        peft.PeftModel.from_pretrained(build(), tmp_path / "checkpoint-2", is_trainable=True)
    for base in (add_qdq(build()), calibrate(build())):
        assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-2")), logits(model))


@pytest.mark.parametrize("auto", [CLASSIFIER, MASKED, transformers.AutoModel], ids=["same", "other", "none"])
def test_a_float_load_runs_but_trains_only_when_asked_to(auto):
    model, inputs = auto.from_pretrained(VERSION_1), {"input_ids": torch.tensor([[1, 2, 3]])}
    expected = remove_qdq(from_pretrained(CLASSIFIER, VERSION_1)).bert(**inputs)[0]
    assert torch.equal(model.base_model(**inputs)[0], expected)
    for holder in (model, model.base_model, copy.deepcopy(model), torch.nn.Sequential(model)):
        with pytest.raises(RuntimeError, match=WITHOUT_RANGES):
            holder.train()
    with pytest.raises(RuntimeError, match=WITHOUT_RANGES):
        model(**inputs)[0].sum().backward()
    remove_qdq(model).train()(**inputs)[0].sum().backward()
    assert model.training and not quantizers(model)


def test_a_state_dict_is_refused_even_if_not_strict():
    model = calibrate(build())
    for float_model, source in ((build(), model), (torch.nn.Sequential(build()), torch.nn.Sequential(model))):
        with pytest.raises(RuntimeError, match=NO_QUANTISERS):
            float_model.load_state_dict(source.state_dict(), strict=False)


def test_ranges_that_the_caller_left_out_or_that_fit_no_module_are_no_error():
    model, twin = calibrate(build()), add_qdq(build())
    remove_qdq(twin.classifier)
    assert len(twin.load_state_dict(model.state_dict(), strict=False).unexpected_keys) == 4
    others = {f"teacher.{key}": x for key, x in model.state_dict().items()}
    assert build().load_state_dict(others, strict=False).unexpected_keys == list(others)


@pytest.mark.slow
def test_the_checks_wait_for_transformers_to_be_imported():
    program = f"""
import sys, fusedlm._checkpoint_guard
assert "torch" not in sys.modules and "transformers" not in sys.modules
from transformers import AutoModel
AutoModel.from_pretrained({str(VERSION_1)!r}).train()
"""
    assert (
        "would train in float" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )
