"""What a decode step computes, for each kind of layer and each way through the kernels."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from calls import TOKENS, assert_like_stock, generate, models, prompts
from parity import eager_twin, stock_and_fused
from tiny import tiny
from zoo import SMOLLM, SOFTCAPPED, VOCAB, WINDOWED, build, checkpoint

import fusedlm
from fusedlm._engine import decoder as _decoder

MODELS = {
    "llama_with_biases": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 1100}),
    "qwen2_windowed": ("qwen2", WINDOWED),
    "qwen3_head_norms": ("qwen3", {"head_dim": 24, "num_attention_heads": 18, "num_key_value_heads": 1}),
    "gemma2_softcapped": ("gemma2", {**SOFTCAPPED, "query_pre_attn_scalar": 4, "hidden_size": 72, "head_dim": 256}),
    "gemma3_two_ropes": ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
    "glm4_packed_partial_interleaved": ("glm4", {"head_dim": 72}),
    "granite_scaled": ("granite", {"embedding_multiplier": 3.3, "logits_scaling": 3.0, "attention_multiplier": 0.4}),
    "olmo2_post_norms": ("olmo2", {}),
    "smollm3_without_rope": ("smollm3", {"no_rope_layers": [1, 0], "hidden_size": 1024, "head_dim": 128}),
    "gpt2_learned_positions": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "starcoder2_ungated_layer_norm": ("starcoder2", {"sliding_window": 5}),
}
SERVED = """cwm ernie4_5 exaone gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode helium llama ministral mistral olmo
qwen2 qwen3 seed_oss smollm3 starcoder2 vaultgemma"""
every_model = pytest.mark.parametrize("name", MODELS)


@every_model
def test_float32_equals_stock(name):
    assert_like_stock(*models(*MODELS[name]), prompts(), do_sample=True)


@pytest.mark.parametrize("batch", [1, 5, 17])
def test_batches_on_both_sides_of_the_crossover(backend, batch):
    if backend.type == "cpu":
        assert_like_stock(*models("llama", {"intermediate_size": 101, "mlp_bias": True}), prompts(batch, 4))
    else:
        assert_accurate_steps(
            build("llama", intermediate_size=101).to(backend, torch.bfloat16), prompts(batch, 4, backend)
        )


def assert_accurate_steps(model, inputs):
    """Each step's logits are within twice the error of the stock model in the same dtype, on the same tokens."""
    stock, fused = stock_and_fused(model.eval())
    output, steps, _ = generate(fused, inputs, do_sample=True)
    assert steps == TOKENS - 1, fusedlm.report(fused)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, TOKENS - 1), value=1)
    whole = {"input_ids": output.sequences[:, :-1], "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
    with torch.no_grad():
        plain, exact = (m(**whole).logits[:, 1 - TOKENS :].float() for m in (stock, eager_twin(stock).float()))
    error, plain_error = ((logits - exact).abs().max() for logits in (torch.stack(output.logits[1:], 1), plain))
    assert error <= 2 * plain_error + torch.finfo(model.dtype).eps * exact.abs().max()


@every_model
def test_16_bits_meet_the_error_rule(device, name):
    model_type, settings = MODELS[name]
    model, cases = build(model_type, **settings), [(torch.bfloat16, 2)]
    if device.type == "cuda":
        cases += [(torch.bfloat16, 1), (torch.float16, 8), (torch.bfloat16, 9)]
    for dtype, batch in cases:
        assert_accurate_steps(copy.deepcopy(model).to(device, dtype), prompts(batch, device=device))


@pytest.mark.parametrize("batch", [9, 16, 17, 32, 33, 64, 65])
def test_a_large_batch_with_q_k_and_v_ending_within_a_tile(gpu, batch):
    sizes = {"hidden_size": 328, "head_dim": 24, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = build("llama", attention_bias=True, mlp_bias=True, intermediate_size=1096, **sizes)
    assert_accurate_steps(model.to(gpu, torch.bfloat16), prompts(batch, device=gpu))


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("length", [61, 1021])
def test_the_new_key_crosses_tiles_and_splits(gpu, monkeypatch, head_dim, length):
    monkeypatch.setattr(_decoder, "SEGMENT_STEPS", 512)
    windowed = WINDOWED | {"sliding_window": 900, "head_dim": head_dim, "max_position_embeddings": 2048}
    for batch in (1, 3):
        assert_accurate_steps(build("qwen3", **windowed).to(gpu, torch.bfloat16), prompts(batch, length, gpu))


@pytest.mark.parametrize("stop", [-1, -2, -VOCAB, VOCAB, 2**40])
def test_a_stop_outside_the_vocabulary_marks_no_token(stop):
    options = {"eos_token_id": stop, "pad_token_id": 0, "min_new_tokens": 3}  # the scores show what is banned
    assert len(assert_like_stock(*models(), prompts(), **options).logits) == TOKENS


def test_a_step_past_the_last_stop_leaves_the_generator_as_stock_does(gpu):
    states, inputs = [], prompts(1, device=gpu)
    for model in models(device=gpu):
        output, *_ = generate(model, inputs, do_sample=True, eos_token_id=list(range(VOCAB)), min_new_tokens=None)
        assert len(output.logits) == 1
        states.append(torch.cuda.get_rng_state())
    assert torch.equal(*states)


@pytest.mark.parametrize("batch", [1, 9, 64, 65])
def test_later_steps_are_replayed_without_a_capture(gpu, profiled_kernels, monkeypatch, batch):
    monkeypatch.setattr(_decoder, "SEGMENT_STEPS", 512)
    fused, inputs = models("llama", {}, gpu)[1], prompts(batch, device=gpu)

    def calls(tokens):
        with profiled_kernels() as names:
            generate(fused, inputs, max_new_tokens=tokens, min_new_tokens=tokens)
        assert not any("BeginCapture" in name for name in names)
        return sum("GraphLaunch" in name for name in names)

    assert calls(TOKENS) - calls(1) == (TOKENS - 3 if batch <= 64 else 0)  # cuBLASLt cuts a larger step up


@pytest.mark.parametrize("batch", [1, 17, 65])
def test_another_thread_may_wait_for_the_device(gpu, monkeypatch, batch):
    monkeypatch.setattr(_decoder, "SEGMENT_STEPS", 4)
    fused, inputs = models("llama", {}, gpu)[1], prompts(batch, device=gpu) | {"max_new_tokens": 40}
    expected = fused.generate(**inputs)
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(lambda: [fused.generate(**inputs) for _ in range(10)])
        while not outputs.done():
            torch.cuda.synchronize()
    assert all(torch.equal(output, expected) for output in outputs.result())


def with_lora(model, targets="all-linear"):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def test_float32_adapters_on_16_bit_weights(device):
    assert_accurate_steps(with_lora(build("qwen2").to(device, torch.bfloat16)), prompts(device=device))


def test_changed_weights_and_adapters_are_read_at_once():
    (stock, fused), inputs = stock_and_fused(with_lora(build("qwen2"))), prompts()
    seen = [assert_like_stock(stock, fused, inputs).logits[-1]]

    def disable(model):
        model.base_model.disable_adapter_layers()

    def step_in_place(model):
        model.get_decoder().layers[1].mlp.down_proj.base_layer.weight.data.mul_(-1)

    def move(model):
        model.bfloat16().float()

    def merge(model):
        model.base_model.enable_adapter_layers()
        model.merge_adapter()

    for change in (disable, step_in_place, move, merge):
        change(stock), change(fused)
        seen.append(assert_like_stock(stock, fused, inputs).logits[-1])
        assert not torch.allclose(seen[-1], seen[-2], atol=1e-4)


def test_a_switch_of_adapters_is_followed():
    model = with_lora(build("qwen2"))
    other = copy.deepcopy(model.peft_config["default"])
    other.r, other.target_modules = 5, {"q_proj", "down_proj"}
    model.add_adapter("other", other)
    (stock, fused), inputs, seen = stock_and_fused(model.eval()), prompts(), []
    for name in ("default", "other", "default"):
        stock.set_adapter(name), fused.set_adapter(name)
        seen.append(assert_like_stock(stock, fused, inputs).logits[-1])
    assert torch.equal(seen[0], seen[2]) and not torch.allclose(seen[0], seen[1], atol=1e-4)


def test_an_adapter_on_the_embedding_is_named():
    pair = stock_and_fused(with_lora(build("qwen2", tie_word_embeddings=False), ["embed_tokens"]))
    assert_like_stock(*pair, prompts(), "the embedding has a PEFT adapter")


def test_an_adapter_on_the_head_is_followed():
    (stock, fused), inputs = stock_and_fused(with_lora(build("qwen2"), ["lm_head"])), prompts()
    adapted = assert_like_stock(stock, fused, inputs).logits[0]
    with stock.disable_adapter(), fused.disable_adapter():
        assert not torch.allclose(assert_like_stock(stock, fused, inputs).logits[0], adapted, atol=1e-2)


def test_a_float32_adapter_on_a_16_bit_head(device):
    assert_accurate_steps(with_lora(build("qwen2").to(device, torch.bfloat16), ["lm_head"]), prompts(device=device))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SERVED.split())
def test_a_type_whose_steps_are_fused(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this release lacks it")
    stock, fused = stock_and_fused(tiny(model_type).eval())
    assert_like_stock(stock, fused, prompts(), eos_token_id=None, forced_eos_token_id=None)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", [SMOLLM, "distilbert/distilgpt2"])
def test_a_checkpoint_says_what_stock_says(monkeypatch, name):
    monkeypatch.setattr(_decoder, "SEGMENT_STEPS", 16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(name), padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    stock = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name), dtype=torch.float32)
    fused = fusedlm.AutoFusedForCausalLM.from_pretrained(checkpoint(name), dtype=torch.float32)
    inputs = tokenizer(["Once upon a time", "The sky is blue because the"], padding=True, return_tensors="pt")
    for options in ({"max_new_tokens": 40}, {"max_new_tokens": 12, "do_sample": True, "top_p": 0.9}):
        expected, actual = (generate(model, inputs, **options) for model in (stock, fused))
        assert torch.equal(actual[0].sequences, expected[0].sequences) and actual[1] == options["max_new_tokens"] - 1
