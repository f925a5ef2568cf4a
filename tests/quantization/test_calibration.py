"""Ranges: what each method chooses, what padding and bad data do, and the search for sensitive sites."""

import pytest
import torch
import transformers

from fusedlm.quantization import CalibrationError, QATCalibrate, add_qdq, disable_sensitive_sites, quantizers
from fusedlm.quantization._kernels import FIRST_BINS, MOST_BINS, Observer, fake_quantize

from .encoders import MASKED, VOCAB, batch, build, calibrate, logits

SITE = "bert.encoder.layer.0.output.layernorm_quantizer_0"


def ranges(model):
    return {name: site.amax for name, site in quantizers(model).items()}


def observed(batches, **recipe):
    observer = Observer(**recipe)
    for x in batches:
        observer.observe(x, None)
    return observer


# ---- Methods ----


@pytest.mark.parametrize("percentile", [50, 99, 99.9, 100])
@pytest.mark.parametrize("scales", [(1, 1), (1, 3), (0, 1), (1e-30, 1, 40)], ids=str)
def test_percentile_is_within_a_bin_of_the_true_one(device, percentile, scales):
    batches = [scale * torch.randn(5000, device=device) for scale in scales]
    observer = observed(batches, percentile=percentile)
    magnitudes = torch.cat(batches).abs().cpu()
    expected = magnitudes.kthvalue(round(len(magnitudes) * percentile / 100)).values
    assert 0 < observer.range() <= magnitudes.max()
    assert abs(observer.range() - expected) <= 1.001 * observer.width
    assert observer.width <= 1.001 * magnitudes.max() / FIRST_BINS
    assert len(observer.counts) <= MOST_BINS
    assert observer.counts.sum() == len(magnitudes)


def test_mse_is_as_good_as_a_search_over_the_values_themselves(device):
    x = torch.distributions.Laplace(0, 1).sample((400_000,)).to(device)

    def error(amax):
        return (fake_quantize(x, amax.to(device)) - x).square().mean()

    chosen, largest = observed([x], method="mse").range(), x.abs().max()
    assert error(chosen) < 1.01 * min(error(largest * share / 40) for share in range(10, 41))
    assert error(chosen) < 0.95 * error(largest)


@pytest.mark.parametrize("per_channel", [True, False])
def test_max_and_weights(device, per_channel):
    model = build().to(device)
    linear, inputs = model.bert.encoder.layer[1].output.dense, []
    linear.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    calibrate(model, [batch((6, 6), seed=seed) for seed in range(3)], method="max", per_channel=per_channel)
    assert linear._input_quantizer.amax == torch.cat(inputs).abs().max()
    expected = linear.weight.abs().amax(1 if per_channel else (0, 1))
    assert torch.equal(linear._weight_quantizer.amax, expected)
    calibrate(model, percentile=50, per_channel=per_channel)
    assert torch.equal(linear._weight_quantizer.amax, expected)


def test_a_pruned_row_gets_a_usable_range():
    model = build()
    model.classifier.weight.data[0] = 0
    assert calibrate(model).classifier._weight_quantizer.amax[0] == model.classifier.weight.abs().max()


@pytest.mark.parametrize("options", [{"method": "max"}, {"percentile": 80}], ids=["max", "percentile"])
def test_padding_has_no_say(name, options, device):
    # DeBERTa reads more of its table of positions as the width grows, up to max_relative_positions.
    settings = {"max_relative_positions": 6} if name == "deberta" else {}
    narrow, wide = (build(name, MASKED, **settings).to(device) for _ in range(2))
    for lengths in (7,), (7, 7):  # alone, a width of 12 gives DeBERTa's table the shape of the tokens
        padded = batch(lengths, width=12)
        padded["input_ids"][:, 7:] = VOCAB - 1
        expected = ranges(calibrate(narrow, [batch(lengths)], **options))
        # The last bit of a value may move it to the next bin.
        torch.testing.assert_close(ranges(calibrate(wide, [padded], **options)), expected, rtol=0.01, atol=0)


def test_padding_is_found_row_by_row(name):
    both = batch((9, 6))
    apart = [{key: x[row : row + 1, :length] for key, x in both.items()} for row, length in enumerate((9, 6))]
    expected = ranges(calibrate(build(name), apart, method="max"))
    torch.testing.assert_close(ranges(calibrate(build(name), [both], method="max")), expected)


# ---- The procedure ----


def test_transformer_deploys_steps(process_wide, tmp_path, capsys):
    build().save_pretrained(tmp_path)
    stock = build(attn_implementation="eager")
    with QATCalibrate(method="histogram", percentile=99.999, per_channel=True) as qat:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).train()
        qat.setup_model_qat(model)
        for seed in range(3):
            assert torch.equal(logits(model, batch(seed=seed)), logits(stock, batch(seed=seed)))
    assert "Calibrating: 3batch" in capsys.readouterr().err
    assert model.training
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert quantizers(build())
    assert torch.equal(logits(model.eval()), logits(calibrate(build())))

    with pytest.warns(UserWarning, match="discards its ranges"):
        QATCalibrate.restore()
    assert not quantizers(model) and not quantizers(build())


def test_a_site_calibrates_alone():
    model = calibrate(build())
    site, before = quantizers(model)[SITE], ranges(model)
    site.enable_calib()
    x = 50 * torch.randn(1000)
    assert site(x) is x
    site.load_calib_amax()
    site.disable_calib()
    torch.testing.assert_close(site.amax, x.abs().max(), rtol=1e-3, atol=0)
    assert [name for name, amax in ranges(model).items() if not torch.equal(amax, before[name])] == [SITE]
    site.disable_quant()
    assert site(x) is x
    site.enable_quant()
    assert not torch.equal(site(x), x)


def test_calibration_keeps_disabled_sites_off_and_turns_the_rest_on():
    model = add_qdq(build())
    quantizers(model)[SITE].disable()
    model.classifier._input_quantizer.disable_quant()
    assert [name for name, site in quantizers(calibrate(model)).items() if not site.is_active] == [SITE]


def test_ranges_set_under_inference_mode_serve_training():
    model = build()
    with torch.inference_mode():
        calibrate(model)
    model(**batch()).logits.sum().backward()
    assert model.classifier.weight.grad.any()


# ---- Errors ----


def test_an_uncalibrated_site_refuses_to_run():
    with pytest.raises(
        CalibrationError, match=r"no calibrated range for bert.encoder.layer.0.attention.self.query._in"
    ):
        logits(add_qdq(build()))


def test_a_site_that_saw_nothing_can_be_disabled_and_the_rest_kept():
    model, qat = build(), QATCalibrate(progress=False)
    qat.setup_model_qat(model)
    model.bert(**batch())
    with pytest.raises(
        CalibrationError, match=r"classifier._input_quantizer, classifier._weight_quantizer saw no data"
    ):
        qat.finalize_calibration()
    assert set(ranges(model).values()) == {None}
    for site in quantizers(model.classifier).values():
        site.disable()
    qat.finalize_calibration()
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("method", ["histogram", "max", "mse"])
def test_bad_batches_are_named_and_leave_the_earlier_ranges(device, method):
    model = calibrate(build().to(device))
    before, expected = ranges(model), logits(model)
    zeros = {key: torch.zeros_like(x) for key, x in batch().items()}
    poisoned = torch.randn(2, 5, 16)
    poisoned[1, 2, 3] = torch.nan
    for batches, message in [
        ([], "saw no data"),
        ([batch(), zeros], "all padding"),
        ([batch(), {"input_ids": zeros["input_ids"]}], "has no text"),
        ([{"inputs_embeds": torch.zeros(2, 5, 16)}], "has no text"),
        ([batch(), {"inputs_embeds": poisoned}], r"layer.0.attention.self.query._input_quantizer saw nan"),
    ]:
        with pytest.raises(CalibrationError, match=message):
            calibrate(model, batches, method=method)
        torch.testing.assert_close(ranges(model), before, rtol=0, atol=0)
        assert torch.equal(logits(model), expected)

    for parameter in model.bert.embeddings.LayerNorm.parameters():
        parameter.data.zero_()
    with pytest.raises(CalibrationError, match=r"query._input_quantizer, .* saw only zeros"):
        calibrate(model, method=method)


def test_bad_arguments():
    model = add_qdq(build())
    for error, message, action in [
        (ValueError, "method is 'entropy'", lambda: QATCalibrate("entropy")),
        (ValueError, "percentile is 0", lambda: QATCalibrate(percentile=0)),
        (ValueError, "percentile is nan", lambda: QATCalibrate(percentile=torch.nan)),
        (TypeError, "per_channel", lambda: QATCalibrate(per_channel="no")),
        (TypeError, "a batch must map", lambda: calibrate(model, batch())),
        (TypeError, "return_tensors", lambda: calibrate(model, [{key: x.tolist() for key, x in batch().items()}])),
        (
            ValueError,
            r"shape \[3, 1, 9, 9\]",
            lambda: calibrate(model, [batch() | {"attention_mask": torch.ones(3, 1, 9, 9)}]),
        ),
        (CalibrationError, "call setup_model_qat", QATCalibrate().finalize_calibration),
        (CalibrationError, "saw no data", quantizers(model)[SITE].load_calib_amax),
    ]:
        with pytest.raises(error, match=message):
            action()
    for value in 0, -1, torch.nan, torch.inf, [1, 2]:
        with pytest.raises(ValueError, match="amax"):
            quantizers(model)[SITE].amax = value


# ---- Sensitivity ----


@pytest.mark.parametrize(
    "auto",
    [transformers.AutoModel, MASKED, transformers.AutoModelForQuestionAnswering],
    ids=["hidden", "words", "spans"],
)
def test_the_search_finds_ruined_sites_in_fewer_trials_than_there_are_sites(device, auto):
    model = calibrate(build("bert", auto, num_hidden_layers=4).to(device), [batch()], method="max")
    sites, calls = quantizers(model), []
    ruined = {
        name
        for name in sites
        if name.endswith(("0.output.layernorm_quantizer_1", "3.attention.self.value._input_quantizer"))
    }
    for name in ruined:
        sites[name].amax *= 300
    model.register_forward_hook(lambda *_: calls.append(1))
    found = disable_sensitive_sites(model, [batch()], 2, progress=False)
    assert set(found) == {name for name, site in sites.items() if not site.is_active} == ruined
    first, second = found.values()
    assert 0 < second < first / 3
    assert len(calls) < len(sites) / 2


def test_the_search_takes_an_error_of_the_users_and_stops_within_tolerance():
    model = calibrate(build())
    quantizers(model)[SITE].amax = 1000

    def largest(expected, actual, inputs):
        return (expected.logits - actual.logits).abs().max()

    found = disable_sensitive_sites(model, [batch()], tolerance=0.05, error=largest, progress=False)
    assert found == {SITE: pytest.approx(float((logits(model) - logits(build())).abs().max()), abs=1e-5)}
    with pytest.raises(CalibrationError, match="the error is nan"):
        disable_sensitive_sites(model, [batch()], error=lambda *_: torch.nan, progress=False)
    assert [name for name, site in quantizers(model).items() if not site.is_active] == [SITE]
    assert len(disable_sensitive_sites(model, [batch()], tolerance=0, progress=False)) == (44 - 1) // 5
    with pytest.raises(CalibrationError, match="has no quantisers"):
        disable_sensitive_sites(build(), [batch()])
