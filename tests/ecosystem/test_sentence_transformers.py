"""A published embedder under sentence-transformers, which pools away the padding that the layers skip."""

import copy
from functools import partial

import peft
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
    assert not skipped(models[1]) and len(fusedlm.report(models[1]).fallbacks["skip_padding"]) == 2


def test_a_peft_model_in_the_transformers_place(published):
    stock = copy.deepcopy(published)
    stock[0].model = peft.get_peft_model(
        stock[0].model, peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False)
    )
    fused = fusedlm.patch_model(copy.deepcopy(stock))
    assert_close(fused.encode(TEXTS), stock.encode(TEXTS))
    assert skipped(fused) > 0.4


@pytest.mark.parametrize("wrap", [partial(peft.LoraModel, adapter_name="default"), peft.PeftMixedModel])
def test_pefts_other_wrappers_in_the_transformers_place(published, wrap):
    stock = copy.deepcopy(published)
    stock[0].model = wrap(stock[0].model, peft.LoraConfig(init_lora_weights=False))
    fused = fusedlm.patch_model(copy.deepcopy(stock))
    assert_close(fused.encode(TEXTS), stock.encode(TEXTS))
    assert fusedlm.report(fused).fused_calls["encoder_layer"] and not skipped(fused)


def causal_embedder(published, side, pooling="lasttoken"):
    sizes = {"hidden_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Qwen3Config(**sizes, intermediate_size=64, num_hidden_layers=2, vocab_size=30522)
    stock = copy.deepcopy(published)
    stock[0].model, stock[0].tokenizer.padding_side, stock[1].pooling_mode = (
        transformers.Qwen3Model(config),
        side,
        pooling,
    )
    return stock, fusedlm.patch_model(copy.deepcopy(stock))


@pytest.mark.parametrize("pooling", ["lasttoken", "mean"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_causal_embedder(published, side, pooling):
    stock, fused = causal_embedder(published, side, pooling)
    assert_close(fused.encode(TEXTS), stock.encode(TEXTS))
    report = fusedlm.report(fused)
    assert report.skipped["skip_padding"] > 0.4 and report.fused_calls["layer"] == 2 and not report.fallbacks
    if side == "right":  # on the left, padding sees no key
        assert_close(*(model(model.preprocess(TEXTS))["token_embeddings"] for model in (fused, stock)))


@pytest.mark.parametrize("pooling", ["cls", ("mean", "cls")])
def test_cls_pooling_takes_the_padding_where_the_prompt_is_all_there_is(published, pooling):
    stock, fused = causal_embedder(published, "left", pooling)
    stock[1].include_prompt = fused[1].include_prompt = False
    for model in stock, fused:
        model[0].tokenizer.backend_tokenizer.post_processor = None  # which would end each text with a token
    assert_close(*(model.encode([*TEXTS, ""], prompt="query: ") for model in (fused, stock)))
    assert "CLS pooling" in str(fusedlm.report(fused).fallbacks["skip_padding"])


def test_a_cached_loss_drops_the_same_values_in_both_passes(st, published):
    model = fusedlm.patch_model(copy.deepcopy(published)).train()
    for dropout in (module for module in model.modules() if isinstance(module, torch.nn.Dropout)):
        dropout.p = 0.3
    embed = st.sentence_transformer.losses.CachedMultipleNegativesRankingLoss(model).embed_minibatch
    first, state = embed(model.preprocess(TEXTS), 0, 4, with_grad=False, copy_random_state=True)
    other, _ = embed(model.preprocess(TEXTS), 0, 4, with_grad=True, copy_random_state=False)
    again, _ = embed(model.preprocess(TEXTS), 0, 4, with_grad=True, copy_random_state=False, random_state=state)
    assert torch.equal(again, first) and not torch.allclose(other, first, atol=1e-2) and skipped(model) > 0.4


@pytest.mark.parametrize("is_causal", [False, True], ids=["minilm", "qwen3"])
@pytest.mark.parametrize("loss", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"])
def test_its_trainer(st, published, models, loss, is_causal, tmp_path):
    models = causal_embedder(published, "left") if is_causal else models
    data = pytest.importorskip("datasets").Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[1:] + TEXTS[:1]})
    options = {"optim": "sgd", "learning_rate": 0.01, "max_steps": 2, "save_strategy": "no", "use_cpu": True}
    arguments, before = st.SentenceTransformerTrainingArguments(tmp_path, **options), copy.deepcopy(models[0])
    for model in models:
        criterion = getattr(st.sentence_transformer.losses, loss)(model)
        st.SentenceTransformerTrainer(model, arguments, data, loss=criterion).train()
    stock, fused, start = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (*models, before))
    assert (fused - stock).norm() < 1e-2 * (stock - start).norm()
    report = fusedlm.report(models[1])
    assert report.fused_calls["layer" if is_causal else "encoder_layer"] >= 8 and not report.fallbacks
    assert report.skipped["skip_padding" if is_causal else "encoder_layer"] > 0.3
