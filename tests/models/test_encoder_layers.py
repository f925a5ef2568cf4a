"""Whole layers of encoders, and the padding that they may skip."""

import copy
import functools
import gc
import itertools
import pickle
import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, eager_twin, launches, step, stock_and_fused, to
from tiny import tiny
from transformers.models.bert import modeling_bert
from zoo import packed

import fusedlm
from fusedlm import _C, quantization
from fusedlm._fallback import Unsupported
from fusedlm._hf.layers import two_way
from fusedlm._hf.layers.program import Programs
from fusedlm._hf.leaves.attention import Dispatcher

pytestmark = pytest.mark.usefixtures("remembered_probes")
BASE, CLASSIFIER = transformers.AutoModel, transformers.AutoModelForSequenceClassification


def padded(lengths=(19, 4, 11)):
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(5, 50, real.shape) * real, "attention_mask": real.long()}


def pair(model_type="bert", auto=BASE, switches=None, **settings):
    return stock_and_fused(tiny(model_type, auto, **settings).eval(), **(switches or {}))


@torch.no_grad()
def run(model, batch):
    """The first output, how many layers ran as one call, and whether they skipped padding."""
    with launches() as ran, mock.patch.object(_C, "encoder_layer", wraps=_C.encoder_layer) as launch:
        output = model(**to(model.device, batch))[0]
    skipped = any("slots" in call.kwargs for call in launch.call_args_list)
    return output, ran["encoder_layer"], skipped


@pytest.mark.parametrize("model_type", ["bert", "roberta", "electra", "distilbert", "albert", "xlm-roberta"])
def test_every_position_equals_stock_and_a_classifier_skips_padding(model_type):
    (stock, fused), batch = pair(model_type, CLASSIFIER), padded()
    for ours, theirs, skips in ((fused, stock, True), (fused.base_model, stock.base_model, False)):
        output, layers, skipped = run(ours, batch)
        assert_same(output, run(theirs, batch)[0])
        assert (layers, skipped) == (2, skips)
    assert not fusedlm.report(fused).fallbacks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("auto", [BASE, CLASSIFIER], ids=["states", "logits"])
def test_in_16_bits(device, dtype, auto):
    (stock, fused), batch = pair(auto=auto), padded((19, 4, 11, 7, 16, 2))
    exact = run(stock.to(device), batch)[0]
    output, layers, _ = run(fused.to(device, dtype), batch)
    assert layers == 2
    assert_as_accurate({"y": output}, {"y": run(stock.to(dtype), batch)[0]}, {"y": exact}, dtype)


@pytest.mark.parametrize("activation, layers", [("gelu_new", 2), ("silu", 2), ("relu", 0)])
def test_activations(activation, layers):
    (stock, fused), batch = pair(hidden_act=activation), {"input_ids": padded()["input_ids"]}
    assert_same(run(fused, batch)[0], run(stock, batch)[0], 1e-5)
    assert run(fused, batch)[1] == layers


def test_packed_documents():
    stock, fused = pair()
    batch = {name: x for name, x in packed().items() if name != "labels"}
    output, layers, _ = run(fused, batch)
    assert_same(output, run(stock, batch)[0])
    assert layers == 2


def test_padding_that_can_be_seen_is_computed():
    (stock, fused), batch = pair(auto=CLASSIFIER), padded()
    left = {name: x.flip(1) for name, x in batch.items()}
    assert_same(run(fused, left)[0], run(stock, left)[0])
    hook = fused.bert.encoder.register_forward_hook(lambda *_: None)
    assert run(fused, batch)[1:] == (2, False)
    hook.remove()
    with torch.no_grad():
        ours, theirs = (
            torch.stack(model(**batch, output_hidden_states=True).hidden_states) for model in (fused, stock)
        )
    assert_same(ours, theirs)
    assert run(pair(auto=transformers.AutoModelForTokenClassification)[1], batch)[1:] == (2, False)


def test_a_head_that_averages_every_position_is_no_classifier():
    class Averaging(transformers.BertForSequenceClassification):
        def forward(self, **inputs):
            return (self.classifier(self.bert(**inputs)[0].mean(1)),)

    fused = fusedlm.patch_model(Averaging(tiny("bert", CLASSIFIER).config).eval())
    assert run(fused, padded())[1:] == (2, False)


@pytest.mark.parametrize("is_training", [False, True])
def test_the_report_names_padding_on_the_left(is_training):
    model = pair(auto=CLASSIFIER)[1].train(is_training)
    with torch.set_grad_enabled(is_training):
        model(**padded())
        assert "skip_padding" not in fusedlm.report(model).fallbacks
        model(**{name: x.flip(1) for name, x in padded().items()})
    assert fusedlm.report(model).fallbacks["skip_padding"] == {"a row starts with padding, which a head may read": 1}


def test_the_report_says_why_a_classifier_computes_its_padding():
    model = pair(auto=CLASSIFIER)[1]
    model(**padded(), output_hidden_states=True)
    model.bert.pooler.register_forward_hook(lambda *_: None)
    model(**padded())
    reasons = {"it was asked for more than the logits and the loss": 1, "a hook may read the padding": 1}
    assert fusedlm.report(model).fallbacks["skip_padding"] == reasons
    averaging = pair("modernbert", CLASSIFIER, classifier_pooling="mean")[1]
    assert "may read the padding" in str(fusedlm.report(averaging).declined["skip_padding"])


def test_a_forward_of_the_users_own_may_read_padding_in_some_calls():
    class Choosing(transformers.BertForSequenceClassification):
        def forward(self, last=False, **inputs):
            return (self.classifier(self.bert(**inputs)[0][:, -1 if last else 0]),)

    (stock, fused), batch = stock_and_fused(Choosing(tiny("bert", CLASSIFIER).config).eval()), padded()
    with torch.no_grad():
        assert_same(fused(last=True, **batch)[0], stock(last=True, **batch)[0])


def test_a_pooler_that_was_replaced_since_patching_sees_padding():
    (stock, fused), batch = pair(auto=CLASSIFIER), padded()
    assert run(pickle.loads(pickle.dumps(fused)), batch)[2]
    stock.bert.pooler = fused.bert.pooler = torch.nn.Identity()
    assert_same(run(fused, batch)[0], run(stock, batch)[0])


def _average(self, states):
    return self.dense(states.mean(1))


def _new_code(model, patch):
    patch.setattr(type(model.bert.pooler), "forward", _average)


def _wrapped_code(model, patch):
    stock = type(model.bert.pooler).forward
    wrapper = functools.wraps(stock)(lambda self, states: stock(self, states.flip(1)))
    patch.setattr(type(model.bert.pooler), "forward", wrapper)


def _own_forward(model, patch):
    model.bert.pooler.forward = functools.partial(_average, model.bert.pooler)


def _one_more_layer(model, patch):
    class Mixing(torch.nn.Module):
        def forward(self, states, *args, **kwargs):
            return states + states.mean(1, keepdim=True)

    model.bert.encoder.layer.append(Mixing())


def _mixing_linear(model, patch):
    class Mixing(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x + x.mean(1, keepdim=True))

    model.bert.encoder.layer[1].attention.self.value.__class__ = Mixing


def _inner_hook(model, patch):
    model.bert.encoder.layer[1].intermediate.register_forward_hook(lambda module, args, y: y + y.mean(1, keepdim=True))


@pytest.mark.parametrize(
    "change", [_new_code, _wrapped_code, _own_forward, _one_more_layer, _mixing_linear, _inner_hook]
)
def test_a_classifier_that_starts_to_read_padding_gets_it(change, monkeypatch):
    (stock, fused), batch = pair(auto=CLASSIFIER), padded()
    assert run(fused, batch)[2]
    change(fused, monkeypatch)
    if change is not _wrapped_code:
        change(stock, monkeypatch)
    output, _, skipped = run(fused, batch)
    assert_same(output, run(stock, batch)[0])
    assert not skipped


def test_padding_is_skipped_again_once_nothing_reads_it(monkeypatch):
    fused, batch = pair(auto=CLASSIFIER)[1], padded()
    with monkeypatch.context() as patch:
        _new_code(fused, patch)
        assert not run(fused, batch)[2]
    assert run(fused, batch)[2]
    fused.classifier = torch.nn.Linear(fused.config.hidden_size, 2)
    with torch.inference_mode():
        assert run(fused, batch | {"labels": torch.tensor([0, 1, 1]), "output_hidden_states": False})[2]


@pytest.mark.parametrize("output", ["hidden_states", "attentions"])
def test_outputs_that_the_config_asks_for_have_their_padding(output):
    (stock, fused), batch = stock_and_fused(eager_twin(tiny("bert", CLASSIFIER).eval())), padded()
    for model in (stock, fused):
        setattr(model.config, f"output_{output}", True)
    with torch.no_grad():
        assert_same(*(torch.stack(model(**batch)[output]) for model in (fused, stock)))


@pytest.mark.parametrize("switch", ["fuse_layers", "attention", "layer_norm", "geglu", "skip_padding"])
def test_switches(switch):
    fused = pair(auto=CLASSIFIER, switches={switch: False})[1]
    assert run(fused, padded())[1:] == (2 * (switch == "skip_padding"), False)


def test_a_layer_that_computes_something_else_is_not_taken(monkeypatch):
    def forward(self, hidden_states, input_tensor):
        return self.LayerNorm(self.dense(hidden_states) + 1.01 * input_tensor)

    assert "encoder_layer" not in fusedlm.report(pair(is_decoder=True)[1]).fused
    monkeypatch.setattr(modeling_bert.BertOutput, "forward", forward)
    assert "encoder_layer" not in fusedlm.report(pair()[1]).fused


def _hook(model):
    model.encoder.layer[0].output.dense.register_forward_hook(lambda module, args, y: 2 * y)


def _dropout(model):
    model.encoder.layer[0].output.dropout.train().p = 1.0


def _no_bias(model):
    model.encoder.layer[0].output.LayerNorm.bias = None


def _quantise(model):
    batch = {"input_ids": torch.arange(5, 25)[None]}
    quantization.QATCalibrate(progress=False).calibrate(model, [batch])
    for name, site in quantization.quantizers(model).items():
        if name != "encoder.layer.0.output.dense._weight_quantizer":
            site.disable()


@pytest.mark.parametrize("change, layers", [(_hook, 1), (_dropout, 1), (_no_bias, 1), (_quantise, 0)])
def test_changes_since_patching_take_effect(change, layers):
    (stock, fused), batch = pair(), padded()
    change(stock), change(fused)
    output, ran, _ = run(fused, batch)
    assert_same(output, run(stock, batch)[0])
    assert ran == layers and ("encoder_layer" in fusedlm.report(fused).fallbacks) == (change is not _no_bias)


def test_weights_that_change_between_calls_take_effect_and_old_ones_are_freed():
    (stock, fused), batch = pair(), padded()
    run(fused, batch)
    old = weakref.ref(fused.encoder.layer[0].output.dense.weight)
    for model in (stock, fused):
        first, second = (layer.output.dense for layer in model.encoder.layer)
        first.weight, second.weight.data = torch.nn.Parameter(2 * first.weight), -second.weight.data
    output, layers, _ = run(fused, batch)
    assert_same(output, run(stock, batch)[0])
    gc.collect()  # the mock in `run` has kept its arguments
    assert layers == 2 and old() is None


def test_gradients_attention_weights_and_autocast_are_not_for_the_inference_kernel():
    (stock, fused), batch = stock_and_fused(eager_twin(tiny("bert", CLASSIFIER).eval())), padded()
    with launches() as ran:
        labelled = batch | {"labels": torch.tensor([0, 1, 1])}
        assert_same(step(fused, labelled), step(stock, labelled))
        with torch.no_grad():
            assert len(fused(**batch, output_attentions=True).attentions) == 2
            with torch.autocast("cpu"):
                assert fused(**batch).logits.dtype == torch.bfloat16
    assert not ran["encoder_layer"]
    with launches() as ran:
        fused.bert.requires_grad_(False)
        step(fused, labelled)
    assert ran["encoder_layer"] == 2


def test_a_copy_is_fused_too():
    fused, batch = pair(auto=CLASSIFIER)[1], padded()
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert run(twin, batch)[1:] == (2, True)


# ---- Halves ----

STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODERS = {
    "bert": STILL,
    "xlm-roberta": STILL,
    "distilbert": {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "modernbert": {
        "local_attention": 8,
        "layer_types": ["full_attention", "sliding_attention"],
        "classifier_pooling": "cls",
    },
}


def labelled(holes=False):
    batch = padded() | {"labels": torch.tensor([0, 1, 1])}
    batch["attention_mask"][0, 3:6] = int(not holes)
    return batch


def skipped(model):
    return sum(fusedlm.report(model).skipped.values())


@pytest.mark.parametrize("model_type", ENCODERS)
def test_training_runs_halves_and_a_classifier_skips_padding(model_type):
    stock, fused = (model.train() for model in pair(model_type, CLASSIFIER, **ENCODERS[model_type]))
    stock.set_attn_implementation("sdpa")  # some of ModernBERT's padding sees no key
    batch, inputs, weights = labelled(holes=True), padded(), torch.randn(3, 19, stock.config.hidden_size)
    with launches() as ran:
        states = [step(each.base_model, inputs, lambda y: (y[0] * weights).sum()) for each in (fused, stock)]
        assert not skipped(fused)
        assert_same(step(fused, batch), step(stock, batch))
    assert_same(*states, floor=1e-5)  # a key's bias has no gradient but rounding
    assert ran["halves_backward"] == ran["attention_half_backward"] == ran["mlp_half_backward"] == 4
    assert skipped(fused) > 0.2 and not fusedlm.report(fused).fallbacks


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_training_under_autocast(model_type, device):
    exact, fused = (model.to(device).train() for model in pair(model_type, CLASSIFIER, **ENCODERS[model_type]))
    batch = padded((19, 4, 11, 7, 16, 2)) | {"labels": torch.arange(6) % 2}
    with launches() as ran:
        results = [step(model, batch, autocast=torch.bfloat16) for model in (fused, exact)]
    assert_as_accurate(*results, step(exact, batch), torch.bfloat16, floor=1e-3)
    assert ran["halves_backward"] == 2 and skipped(fused)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_packing_and_the_dropout(reentrant):
    fused, batch = pair(auto=CLASSIFIER, hidden_dropout_prob=0.3)[1].train(), labelled()
    results = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(step(fused, batch))
        fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(*results[:2])
    assert results[0]["loss"] != results[2]["loss"] and skipped(fused) > 0.2


@pytest.mark.parametrize("reads", [False, True], ids=["unread", "read"])
def test_layers_hand_on_the_packed_row(reads, monkeypatch):
    stock, fused = (model.train() for model in pair(auto=CLASSIFIER, **STILL))
    if reads:  # as the code between two layers may, without the classifier's probe objecting
        hand_on = two_way._hand_on
        monkeypatch.setattr(two_way, "_hand_on", lambda y, row: hand_on(y, row) * 1)
    batch = labelled()
    with mock.patch.object(two_way, "unpack_tokens", wraps=two_way.unpack_tokens) as unpack:
        assert_same(step(fused, batch), step(stock, batch))
    assert unpack.call_count == 1 + reads


def test_nan_in_the_padding_reaches_a_classifiers_row():
    models, batch = pair(auto=CLASSIFIER, **STILL), padded()
    embeds = torch.randn(3, 19, models[0].config.hidden_size)
    embeds[1, -1] = torch.nan
    logits = [model.train()(inputs_embeds=embeds, attention_mask=batch["attention_mask"]).logits for model in models]
    assert logits[0].isnan().tolist() == logits[1].isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]
    assert skipped(models[1])


def test_dropout_is_as_strong_as_stocks():
    models, batch = pair(hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3), padded()
    with torch.no_grad():
        for model in models:
            model.train().embeddings.eval()
        stock, fused = (torch.stack([model(**batch)[0] for _ in range(30)]).var(0).mean() for model in models)
    assert 0.9 < fused / stock < 1.1


def test_lora():
    config = peft.LoraConfig(r=4, target_modules=["query", "value", "dense"], init_lora_weights=False)
    stock, fused = stock_and_fused(peft.get_peft_model(tiny("bert", CLASSIFIER, **STILL), config).train())
    batch = labelled()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["halves_backward"] == 2


def test_a_packed_row_that_falls_back_keeps_its_rows_apart():
    (stock, fused), batch = pair("modernbert", CLASSIFIER, **ENCODERS["modernbert"]), labelled()
    refusing = mock.Mock(side_effect=Unsupported("planted"))
    with mock.patch.object(Programs, "find", refusing), mock.patch.object(Dispatcher, "_launch", refusing):
        assert_same(step(fused, batch), step(stock, batch))
    assert skipped(fused) and "attention" in fusedlm.report(fused).fallbacks


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_no_other_attention_is_given_the_packed_row(model_type, monkeypatch):
    (stock, fused), batch = pair(model_type, CLASSIFIER, **ENCODERS[model_type]), labelled()
    stock.set_attn_implementation("sdpa")
    with pytest.warns(fusedlm.FallbackWarning, match="float64"):
        step(copied := copy.deepcopy(fused).double(), batch)
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def with_first_value(q, k, v, **options):
        return sdpa(q, k, v, **options) + v[:, :, :1]

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", with_first_value)
    assert_same(run(fused, batch)[0], run(stock, batch)[0])
    assert not skipped(fused) and not skipped(copied)


@pytest.mark.parametrize("dtypes", list(itertools.product((torch.float32, torch.bfloat16), repeat=2)), ids=str)
def test_t5s_norm_takes_its_weights_dtype(dtypes, device):
    stock = transformers.models.t5.modeling_t5.T5LayerNorm(48).to(device, dtypes[1])
    torch.nn.init.normal_(stock.weight)
    fused, x = fusedlm.patch_model(torch.nn.Sequential(copy.deepcopy(stock))), torch.randn(3, 48).to(device, dtypes[0])
    with launches() as ran:
        torch.testing.assert_close(fused(x), stock(x), rtol=1e-2 if torch.bfloat16 in dtypes else 1e-5, atol=1e-5)
    assert ran["norm_forward"] == 1
