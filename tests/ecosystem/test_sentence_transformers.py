"""A published embedder under sentence-transformers, which pools away the padding that the layers skip."""

import copy

import pytest
import torch
import transformers

import fusedlm

pytestmark = pytest.mark.slow
TEXTS = [
    "Hi",
    "A cat sat on the mat, and then it slept there for the whole of the afternoon",
    "Rain again",
    "Who is it?",
]


@pytest.fixture(scope="module")
def st():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def published(st):
    model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    for dropout in (module for module in model.modules() if isinstance(module, torch.nn.Dropout)):
        dropout.p = 0.0
    return model


@pytest.fixture
def models(published):
    return copy.deepcopy(published), fusedlm.patch_model(copy.deepcopy(published))


def skipped(model):
    return fusedlm.report(model).skipped.get("encoder_layer", 0)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_encode(models):
    assert_close(*(model.encode(TEXTS) for model in models))
    assert skipped(models[1]) > 0.4 and not fusedlm.report(models[1]).fallbacks


def test_modernbert(published):
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 64, "num_hidden_layers": 2}
    stock = copy.deepcopy(published)
    stock[0].model = transformers.ModernBertModel(transformers.ModernBertConfig(**sizes, local_attention=8))
    fused = fusedlm.patch_model(copy.deepcopy(stock))
    assert_close(fused.encode(TEXTS), stock.encode(TEXTS))
    assert fusedlm.report(fused).skipped["layer"] > 0.3


def test_a_release_that_has_not_been_read(st, models, monkeypatch):
    monkeypatch.setattr(st, "__version__", "99.0.0")
    models[1].encode(TEXTS)
    assert not skipped(models[1]) and "its release is not" in str(fusedlm.report(models[1]).fallbacks["skip_padding"])


def test_whoever_can_read_the_padding_gets_stocks(models):
    assert_close(*([row["token_embeddings"] for row in model.encode(TEXTS, output_value=None)] for model in models))
    assert_close(*(model(model.preprocess(TEXTS))["token_embeddings"] for model in models))
    seen = []
    for model in models:
        model[1].register_forward_pre_hook(lambda _, args: seen.append(args[0]["token_embeddings"]))
        model.encode(TEXTS)
    assert_close(*seen)
    assert not skipped(models[1])


@pytest.mark.parametrize("loss", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"])
def test_its_trainer(st, models, loss, tmp_path):
    data = pytest.importorskip("datasets").Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[1:] + TEXTS[:1]})
    options = {"optim": "sgd", "learning_rate": 0.01, "max_steps": 2, "save_strategy": "no", "use_cpu": True}
    arguments, before = st.SentenceTransformerTrainingArguments(tmp_path, **options), copy.deepcopy(models[0])
    for model in models:
        criterion = getattr(st.sentence_transformer.losses, loss)(model)
        st.SentenceTransformerTrainer(model, arguments, data, loss=criterion).train()
    stock, fused, start = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (*models, before))
    assert (fused - stock).norm() < 1e-2 * (stock - start).norm()
    report = fusedlm.report(models[1])
    assert report.fused_calls["encoder_layer"] >= 24 and not report.fallbacks
    assert (skipped(models[1]) > 0.3) == ("Cached" not in loss)
