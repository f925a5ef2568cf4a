"""The report counts what ran, and says what to change."""

import ast
import re
from pathlib import Path

import pytest
import torch
import transformers
from parity import launches
from tiny import tiny
from zoo import build, plain

import fusedlm
from fusedlm._hf import advice
from fusedlm._hf.layers.snapshots import describe

pytestmark = pytest.mark.usefixtures("remembered_probes")
HEAD, PADDING = "fused_linear_cross_entropy", "skip_padding"
LEAVES = {"attention": 2, "rope": 2, "swiglu": 2, "rms_norm": 5, "rope_tables": 1}  # of one pass through a Llama


def half_padded():
    """Of 64 tokens, 32 are real. The head has 28 to predict."""
    batch, mask = plain(4, 16), (torch.arange(16) < torch.tensor([[16], [8], [4], [4]])).long()
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def test_what_is_only_planned_does_not_read_as_run():
    report = fusedlm.report(fusedlm.patch_model(build("llama")))
    assert report.fused["layer"] == 2 and not (report.fused_calls or report.stock_calls or report.skipped)
    assert "fused in" not in str(report) and str(report).startswith(report.summary)
    assert report.summary.splitlines()[1:] == [f"  Planned, but no call counted: {', '.join(sorted(report.fused))}"]


@pytest.mark.parametrize("whole", [True, False])
def test_a_leaf_is_counted_once_inside_a_layer_or_on_its_own(whole):
    model = fusedlm.patch_model(build("llama", tie_word_embeddings=True), fuse_layers=whole)
    for _ in range(3):
        model(**plain()).loss.backward()
    once = LEAVES | {HEAD: 1, "tied_embedding": 1} | ({"layer": 2} if whole else {})
    assert fusedlm.report(model).fused_calls == {name: 3 * calls for name, calls in once.items()}


def test_the_norm_before_a_stock_core_is_counted_once():
    model = fusedlm.patch_model(tiny("mixtral", router_jitter_noise=0.1))
    model(plain()["input_ids"])
    assert fusedlm.report(model).fused_calls == LEAVES | {"half": 2, "experts": 2}


def test_a_call_is_either_fused_or_stock():
    model, tokens = fusedlm.patch_model(build("llama")), plain(1, 4)["input_ids"]
    model(tokens)
    model(tokens, attention_mask=torch.zeros(1, 1, 4, 4))
    report = fusedlm.report(model)
    assert report.stock_calls == {"attention": 2, "layer": 2}
    assert report.fused_calls == {name: 2 * calls for name, calls in LEAVES.items()} | {"attention": 2, "layer": 2}
    assert "To fuse attention, layer: pass a 2-D attention_mask" in report.summary


def test_the_loss_alone_is_counted_when_the_logits_are_built():
    model = fusedlm.patch_model(build("llama"))
    model(**plain(), skip_logits=False)
    calls = fusedlm.report(model).fused_calls
    assert calls["cross_entropy"] == 1 and HEAD not in calls


def test_encoder_layers_and_a_masked_models_head():
    model = fusedlm.patch_model(tiny("bert", transformers.AutoModelForMaskedLM))
    model(**half_padded())
    assert fusedlm.report(model).fused_calls["encoder_layer"] == 2
    with torch.no_grad():
        model.eval()(plain()["input_ids"])
    report = fusedlm.report(model)
    leaves = {"attention": 4, "gelu": 6, "layer_norm": 12}
    assert report.fused_calls == leaves | {"encoder_layer": 4, HEAD: 1, "tied_embedding": 1}
    assert report.skipped == {HEAD: 0.5, "encoder_layer": 0}


def test_a_classifiers_skipped_tokens():
    model, batch = fusedlm.patch_model(tiny("bert", transformers.AutoModelForSequenceClassification)), half_padded()
    with torch.no_grad():
        model.eval()(batch["input_ids"], batch["attention_mask"])
    assert fusedlm.report(model).skipped == {"encoder_layer": 0.5}


def test_the_share_of_tokens_skipped():
    model = fusedlm.patch_model(build("llama"))
    model(**half_padded())
    report = fusedlm.report(model)
    assert report.skipped == {PADDING: 0.5, HEAD: 0.5} and report.fused_calls[PADDING] == 1
    assert "50% of the layers' tokens" in report.summary
    model(plain(4, 16)["input_ids"])
    assert fusedlm.report(model).skipped[PADDING] == 0.25


def test_padding_that_is_computed_later_was_not_skipped():
    model = fusedlm.patch_model(build("llama"))
    model(**half_padded()).logits.sum().item()
    assert fusedlm.report(model).skipped[PADDING] == 0
    model(**half_padded())
    assert "read only the loss" in fusedlm.report(model).summary


def test_generate():
    model, prompt = fusedlm.patch_model(build("llama").eval()), plain(1, 4)["input_ids"]
    for beams in (1, 1, 2):
        model.generate(prompt, max_new_tokens=2, num_beams=beams)
    report = fusedlm.report(model)
    assert (report.fused_calls["generate"], report.stock_calls["generate"]) == (2, 1)
    assert "without beams" in report.summary


def test_counting_changes_no_description_and_recompiles_nothing():
    model, batch, graphs = fusedlm.patch_model(build("llama")), plain(), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    before = describe(model)[0]
    with launches() as ran:
        compiled(**batch)
    report = fusedlm.report(model)
    assert ran and not report.fused_calls and "torch.compile are not counted" in report.summary
    model(**batch)
    assert fusedlm.report(model).fused_calls["layer"] == 2 and describe(model)[0] == before
    compiled(**batch)
    assert len(graphs) == 1


# ---- Advice ----


def strings_in(node):
    """With {} for each field of an f-string."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    elif isinstance(node, ast.Constant):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from strings_in(child)


def test_every_reason_with_advice_is_worded_as_in_the_source():
    files = set(Path(fusedlm.__file__).parent.rglob("*.py")) - {Path(advice.__file__)}
    source = {text for file in files for text in strings_in(ast.parse(file.read_text()))}
    reasons = [reason for reasons in advice.REASONS.values() for reason in reasons]
    assert [reason for reason in reasons if re.sub("{.*?}", "{}", reason) not in source] == []


def test_following_the_advice_ends_the_fallback():
    model = fusedlm.patch_model(build("llama"))
    hook = model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    model(**half_padded())
    report = fusedlm.report(model)
    ((text, operations),) = report.advice.items()
    assert text.startswith("remove the hooks") and operations == {"layer", PADDING} and f"-> {text}" in str(report)
    hook.remove()
    model(**half_padded())
    assert fusedlm.report(model).stock_calls == report.stock_calls


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("it was given `output_hidden_states`", "only in the calls that read them"),
        ("it was given `encoder_hidden_states`", None),
        ("the model was set to use flash_attention_2", "sdpa"),
        ("the head is a peft.tuners.lora.layer.Linear, not a plain Linear", "target_modules"),
        ("torch's own operators train as fast at this size", None),
    ],
)
def test_advice_goes_by_a_reasons_fields(reason, words):
    assert words in advice.advice_for(reason) if words else advice.advice_for(reason) is None


def test_a_summary_stays_short():
    model = fusedlm.patch_model(build("llama", attn_implementation="eager"), rope=False)
    model.lm_head.register_forward_hook(lambda *_: None)
    model(**half_padded(), output_attentions=True)
    model(**plain(1, 4), attention_mask=torch.zeros(1, 1, 4, 4))
    report = fusedlm.report(model)
    assert len(report.advice) > 3 and report.summary.count("To fuse") == 3
    assert all(text in str(report) for text in report.advice)
