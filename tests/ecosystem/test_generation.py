"""`generate`'s strategies and caches, `pipeline`, and a forward pass's optional outputs."""

import pytest
import torch
import transformers
from parity import assert_same, eager_twin, launches, of_leaves, stock_and_fused
from zoo import WINDOWED, build, left_padded, padded, plain, save_on_bytes

import fusedlm

STRATEGIES = {
    "sampling": {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "beams_in_a_static_cache": {"num_beams": 3, "cache_implementation": "static"},
    "no_cache": {"use_cache": False},
    "chunked_prefill": {"prefill_chunk_size": 4},
}
WITH_LOGITS = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}


def models(device="cpu"):
    """With a window of 4 in one of the two layers."""
    return stock_and_fused(build("qwen2", **WINDOWED).eval().to(device))


def assert_generate_alike(stock, fused, inputs, **options):
    """Returns the kernels that ran."""
    torch.manual_seed(1)
    expected = stock.generate(**inputs, **WITH_LOGITS | options | {"disable_compile": True, "compile_config": None})
    torch.manual_seed(1)
    with launches() as ran:
        actual = fused.generate(**inputs, **WITH_LOGITS | options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    return ran


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_left_padded_prompts(strategy):
    ran = assert_generate_alike(*models(), left_padded(), **STRATEGIES[strategy])
    assert ran["norm_forward"] >= 5 * (7 - ran["decoder_step"])
    assert ran["attention_forward"] >= 2 * (7 - ran["decoder_step"])


@pytest.mark.parametrize("source", ["assistant", "prompt"])
def test_assisted_decoding_past_the_window(source):
    """Rejected tokens are cut from the cache again."""
    options = {"assistant_model": models()[1]} if source == "assistant" else {"prompt_lookup_num_tokens": 3}
    (stock, fused), prompt = models(), plain(1, 5)["input_ids"].repeat(1, 2)
    with launches() as ran:
        actual = fused.generate(prompt, max_new_tokens=12, **options)
    assert torch.equal(actual, stock.generate(prompt, max_new_tokens=12))
    assert ran["attention_forward"] and not of_leaves(fusedlm.report(fused).fallbacks)


def test_a_conversation_continues_from_its_cache():
    (stock, fused), inputs = models(), left_padded()
    first = fused.generate(**inputs, **WITH_LOGITS)
    tokens = torch.cat([first.sequences, plain(2, 3)["input_ids"]], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    actual = fused.generate(tokens, attention_mask=mask, past_key_values=first.past_key_values, **WITH_LOGITS)
    expected = stock.generate(tokens, attention_mask=mask, **WITH_LOGITS)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    assert not of_leaves(fusedlm.report(fused).fallbacks)


@pytest.mark.slow
@pytest.mark.caching
def test_the_decoding_step_that_generate_compiles(device):
    """On a GPU, a static cache alone turns this on, with CUDA graphs."""
    config = transformers.CompileConfig(fullgraph=True)
    if device.type == "cpu":
        config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
        config._compile_all_devices = True
    torch.compiler.reset()
    stock, fused = models(device)
    ran = assert_generate_alike(stock, fused, left_padded(device), cache_implementation="static", compile_config=config)
    assert hasattr(fused, "_compiled_call")
    assert ran["attention_forward"] == 2 * 7 or device.type == "cuda"  # where float32 has no kernel


@pytest.mark.slow
@pytest.mark.caching
@torch.no_grad()
def test_the_compiled_decoding_step_replays_fused_attention(gpu):
    stock, fused = (model.half() for model in models(gpu))
    inputs, config = left_padded(gpu), transformers.CompileConfig(fullgraph=True)
    torch.compiler.reset()
    with launches() as ran:
        output = fused.generate(**inputs, **WITH_LOGITS, cache_implementation="static", compile_config=config)
    assert ran["attention_forward"] > 2  # those of the prompt. A replay is not counted.
    for row, skipped in enumerate([7, 0]):
        expected = stock(output.sequences[None, row, skipped:-1]).logits[0, -7:]
        assert_same(torch.stack(output.logits)[:, row], expected.float(), 2e-2)


@pytest.mark.usefixtures("monkey_patches")
@pytest.mark.parametrize("given", ["model", "folder"])
def test_the_text_generation_pipeline(given, tmp_path):
    save_on_bytes("llama", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token="<pad>", padding_side="left")

    def generate(model):
        pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
        return pipeline(["Hi", "A longer one"], batch_size=2, max_new_tokens=5, do_sample=False, return_tensors=True)

    expected = generate(str(tmp_path))
    if given == "folder":
        fusedlm.apply_monkey_patch(transformers.AutoConfig.from_pretrained(tmp_path))
    with launches() as ran:
        model = str(tmp_path) if given == "folder" else fusedlm.AutoFusedForCausalLM.from_pretrained(tmp_path)
        assert generate(model) == expected
    assert (ran["attention_forward"], ran["decoder_step"]) == (2, 5)


def test_the_classification_pipeline(tmp_path):
    save_on_bytes("llama", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token="<pad>")
    model = build("bert", transformers.AutoModelForSequenceClassification, vocab_size=260).eval()

    def scores(model):
        pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
        return [
            (result["label"], pytest.approx(result["score"])) for result in pipeline(["Hi", "Longer"], batch_size=2)
        ]

    expected = scores(eager_twin(model))
    with launches() as ran:
        assert scores(fusedlm.patch_model(model)) == expected
    assert (ran["norm_forward"], ran["encoder_layer"]) == (1, 2)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_hidden_states_leave_every_kernel_in_use(implementation):
    (stock, fused), batch = models(), padded()
    fused.set_attn_implementation(implementation)
    with launches() as ran:
        actual, expected = (model(**batch, output_hidden_states=True).hidden_states for model in (fused, stock))
    real = batch["attention_mask"].bool()
    assert_same(torch.stack(actual)[:, real], torch.stack(expected)[:, real])
    assert (ran["attention_forward"], ran["head_forward"]) == (2, 1)


@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_returns_attention_weights(cache):
    stock, fused = stock_and_fused(eager_twin(build("qwen2").eval()))
    prompt, options = plain(1, 5)["input_ids"], {"output_attentions": True, "cache_implementation": cache}
    actual, expected = (model.generate(prompt, **options, **WITH_LOGITS) for model in (fused, stock))
    for ours, theirs in zip(actual.attentions, expected.attentions, strict=True):
        assert_same(torch.stack(ours), torch.stack(theirs))
