"""Saving and loading ranges. Every checkpoint under checkpoints/ must load in every release: never rewrite one."""

import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fusedlm import is_transformers_version_in_range
from fusedlm.quantization import CalibrationError, QATCalibrate, add_qdq, from_pretrained, quantizers, remove_qdq

from .encoders import CLASSIFIER, MASKED, build, calibrate, logits

CHECKPOINTS = Path(__file__).parent / "checkpoints"
VERSION_1 = CHECKPOINTS / "version_1"
SITE = "bert.encoder.layer.0.attention.self.query._weight_quantizer"


def sites_of(model):
    return {
        name: (site._state, site.amax is not None and site.amax.tolist()) for name, site in quantizers(model).items()
    }


def varied(model):
    """Calibrated, with a site in each state that there is."""
    sites = list(quantizers(add_qdq(model)).values())
    sites[0].disable()
    calibrate(model)
    sites[2].disable()
    sites[3].disable_quant()
    next(site for site in sites[4:] if site.amax.ndim).amax = 0.75
    return model


def edited(tmp_path, edit):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    tensors, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    tensors = {key: x.clone() for key, x in tensors.items()}
    edit(tensors, config)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_version_1_opens_whole(device):
    record = json.loads((VERSION_1 / "expected.json").read_text())
    stored = load_file(VERSION_1 / "model.safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = from_pretrained(CLASSIFIER, VERSION_1)
    assert [name for name, site in quantizers(model).items() if not site.is_active] == record["in_float"]
    assert {f"{name}._amax" for name in quantizers(model)} == {key for key in stored if key.endswith("_amax")}
    for name, site in quantizers(model).items():
        amax = stored[f"{name}._amax"]
        assert not amax.any() if site.amax is None else (site.amax == amax).all()
    # These inputs keep every value well away from a tie, where another machine's last bit could change its level.
    inputs = {key: torch.tensor(x, device=device) for key, x in record["inputs"].items()}
    torch.testing.assert_close(logits(model.to(device), inputs).cpu(), torch.tensor(record["logits"]))


def test_the_stored_names_of_every_type_stay():
    for name, expected in json.loads((CHECKPOINTS / "version_1_sites.json").read_text()).items():
        names = quantizers(add_qdq(build(name, MASKED, num_hidden_layers=1)))
        assert [site for site in names if not site.endswith(("_input_quantizer", "_weight_quantizer"))] == expected


def test_a_round_trip(name, tmp_path):
    if name == "deberta-v3" and not is_transformers_version_in_range("5.27"):
        pytest.skip("older transformers cannot load this head even in float")
    model = varied(build(name, MASKED))
    model.save_pretrained(tmp_path, max_shard_size=8000)
    loaded, report = from_pretrained(MASKED, tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert sites_of(loaded) == sites_of(model)
    assert torch.equal(logits(loaded), logits(model))
    assert not any("fusedlm" in key for each in (model, loaded) for key in each.config.to_dict())
    assert not quantizers(build(name))


def test_transformers_own_loader_under_add_qdq(process_wide, device):
    expected = sites_of(from_pretrained(CLASSIFIER, VERSION_1))
    add_qdq()
    model = CLASSIFIER.from_pretrained(VERSION_1, dtype=torch.bfloat16, device_map=device)
    assert sites_of(model) == expected
    assert {buffer.device.type for buffer in model.buffers()} == {device.type}
    assert logits(model).dtype == torch.bfloat16


def test_a_state_dict_carries_everything(device):
    model, twin = varied(build()), add_qdq(build().to(device))
    twin.load_state_dict(model.state_dict())
    assert sites_of(twin) == sites_of(model)
    assert {buffer.device.type for buffer in twin.buffers()} == {device.type}
    with pytest.raises(RuntimeError, match=r"Missing key.*_amax"):
        twin.load_state_dict(build().state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected key.*_amax"):
        build().load_state_dict(model.state_dict())


def test_a_site_may_be_split_between_shards():
    """Trainer resumes from a sharded checkpoint with one load_state_dict for each file."""
    model, twin = varied(build()), add_qdq(build())
    shards = [{key: x for key, x in model.state_dict().items() if key.endswith("_amax") == half} for half in (0, 1)]
    for shard in shards:
        twin.load_state_dict(shard, strict=False)
    assert sites_of(twin) == sites_of(model)
    with pytest.raises(RuntimeError, match=r"Missing key.*_amax"):
        add_qdq(build()).load_state_dict(shards[0])


def test_ranges_are_assigned_to_layers_without_memory():
    model, twin = varied(build()), add_qdq(build())
    twin.bert.encoder.to("meta")
    twin.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(logits(twin), logits(model))


def test_a_new_head_whose_missing_keys_are_hidden_is_uncalibrated(tmp_path):
    class Quiet(transformers.BertForSequenceClassification):
        _keys_to_ignore_on_load_missing = ("^classifier|other",)

    encoder = calibrate(build("bert", transformers.AutoModel))
    encoder.save_pretrained(tmp_path)
    model, report = from_pretrained(Quiet, tmp_path, output_loading_info=True)
    assert sites_of(model.bert) == sites_of(encoder)
    assert sites_of(model.classifier) == sites_of(add_qdq(build()).classifier)
    assert "classifier.weight" not in report["missing_keys"]
    assert model._keys_to_ignore_on_load_missing == {"^classifier|other"}


def test_saving_before_calibration_ends_warns(tmp_path):
    model = build()
    QATCalibrate(progress=False).setup_model_qat(model)
    with pytest.warns(UserWarning, match="still calibrating"):
        model.save_pretrained(tmp_path)


def test_a_float_checkpoint_loads_uncalibrated_and_an_uncalibrated_model_saves_as_one(tmp_path):
    add_qdq(build()).save_pretrained(tmp_path)
    assert "fusedlm" not in (tmp_path / "config.json").read_text()
    model, report = from_pretrained(CLASSIFIER, tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert sites_of(model) == sites_of(add_qdq(build()))


@pytest.mark.parametrize("auto", [transformers.AutoModel, MASKED, CLASSIFIER], ids=["none", "other", "wider"])
def test_another_head_keeps_the_encoders_ranges_and_names_the_rest(auto):
    options = {"num_labels": 5, "ignore_mismatched_sizes": True} if auto is CLASSIFIER else {}
    with pytest.warns(UserWarning, match=r"ranges for .*classifier\._weight_quantizer.* were not loaded"):
        model = from_pretrained(auto, VERSION_1, **options)
    assert sites_of(model.base_model.encoder) == sites_of(from_pretrained(CLASSIFIER, VERSION_1).bert.encoder)
    if model is not model.base_model:
        with pytest.raises(CalibrationError, match="no calibrated range for cl"):
            logits(model)


def test_ranges_are_never_lost_in_silence(tmp_path):
    plain = CLASSIFIER.from_pretrained(VERSION_1)
    plain.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="built without its ranges"):
        add_qdq(plain)
    with pytest.warns(UserWarning, match="marked as quantised but holds no ranges"):
        model = from_pretrained(CLASSIFIER, tmp_path)
    assert sites_of(model) == sites_of(plain)


@pytest.mark.slow
def test_a_process_without_fusedlm_refuses_quantised_checkpoints_and_no_other(tmp_path):
    for name in ("version_1", "int8_version_1"):
        from_pretrained(CLASSIFIER, CHECKPOINTS / name).save_pretrained(tmp_path / name)
    remove_qdq(CLASSIFIER.from_pretrained(tmp_path / "version_1")).save_pretrained(tmp_path / "float")
    add_qdq(build()).save_pretrained(tmp_path / "uncalibrated")
    program = """
import sys, pytest, transformers
for loader in (transformers.AutoModel, transformers.BertForSequenceClassification):
    loader.from_pretrained("float"), loader.from_pretrained("uncalibrated")
    for name in ("version_1", "int8_version_1"):
        assert transformers.AutoConfig.from_pretrained(name).model_type == "bert"  # as a tokenizer asks
        with pytest.raises(ValueError, match="load it with fusedlm.quantization.from_pretrained"):
            loader.from_pretrained(name, ignore_mismatched_sizes=True)
assert "fusedlm" not in sys.modules
early = transformers.AutoConfig.from_pretrained("version_1")
from fusedlm import quantization
for config in (None, early):
    assert quantization.quantizers(quantization.from_pretrained(loader, "version_1", config=config))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["version_1", "int8_version_1"])
def test_a_config_may_be_read_from_its_file(tmp_path, name):
    (saved := from_pretrained(CLASSIFIER, CHECKPOINTS / name)).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    for config in transformers.BertConfig.from_json_file(file), transformers.BertConfig(**json.loads(file.read_text())):
        assert "transformers_weights" not in config.to_dict()
        assert torch.equal(logits(from_pretrained(CLASSIFIER, tmp_path, config=config)), logits(saved))


def test_a_config_may_still_name_its_weights(tmp_path):
    saved, file = from_pretrained(CLASSIFIER, VERSION_1), tmp_path / "config.json"
    saved.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"transformers_weights": "other.safetensors"}))
    from_pretrained(CLASSIFIER, tmp_path).save_pretrained(tmp_path / "again")
    for folder in tmp_path, tmp_path / "again":
        assert torch.equal(logits(from_pretrained(CLASSIFIER, folder)), logits(saved))


def test_a_config_without_the_mark_loses_nothing(tmp_path):
    expected = from_pretrained(CLASSIFIER, VERSION_1)
    assert sites_of(from_pretrained(CLASSIFIER, VERSION_1, config=expected.config)) == sites_of(expected)
    expected.config.save_pretrained(tmp_path)
    torch.save(expected.state_dict(), tmp_path / "pytorch_model.bin")
    assert sites_of(from_pretrained(CLASSIFIER, tmp_path)) == sites_of(expected)


def test_version_1_is_still_what_is_written(tmp_path):
    from_pretrained(CLASSIFIER, VERSION_1).save_pretrained(tmp_path)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, VERSION_1))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert json.loads((tmp_path / "config.json").read_text())["fusedlm_quantization"] == {"version": 1}


@pytest.mark.parametrize(
    ("message", "edit"),
    [
        ("version 2, .* Upgrade fusedlm", lambda t, config: config.update(fusedlm_quantization={"version": 2})),
        ("version 2, .* Upgrade fusedlm", lambda t, config: t[f"{SITE}._settings"][0].fill_(2)),
        ("has the settings", lambda t, config: t[f"{SITE}._settings"][1].fill_(7)),
        ("varies by channel", lambda t, config: t[f"{SITE}._settings"][3].fill_(0)),
        ("has no _settings", lambda t, config: t.pop(f"{SITE}._settings")),
        ("has no _amax", lambda t, config: t.pop(f"{SITE}._amax")),
        ("not finite and positive", lambda t, config: t[f"{SITE}._amax"][1].fill_(torch.nan)),
        ("not finite and positive", lambda t, config: t[f"{SITE}._amax"][1].fill_(0)),
    ],
)
def test_newer_and_damaged_checkpoints_are_refused(tmp_path, message, edit):
    loader = vars(transformers.PreTrainedModel)["from_pretrained"]
    with pytest.raises(ValueError, match=message):
        from_pretrained(CLASSIFIER, edited(tmp_path, edit))
    assert vars(transformers.PreTrainedModel)["from_pretrained"] is loader


def test_a_newer_state_dict_is_refused():
    state = load_file(VERSION_1 / "model.safetensors") | {f"{SITE}._settings": torch.tensor([2, 0, 0, 0, 0, 0])}
    with pytest.raises(ValueError, match="Upgrade fusedlm"):
        from_pretrained(CLASSIFIER, VERSION_1).load_state_dict(state)
