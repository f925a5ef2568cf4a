"""`generate`'s options, stopping, streaming and caches; the calls that it leaves to transformers; and the patch."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers
from calls import EVERYTHING, TOKENS, assert_like_stock, assert_same_output, cache_of, generate, models, prompts
from parity import assert_same, launches, stock_and_fused
from zoo import VOCAB, build

import fusedlm

DOES_MORE = "the model does more than embed, run its layers, normalise and project"


class Recorder:
    """A streamer, and a stopping criterion that ends row i after `lengths[i]` tokens."""

    def __init__(self, *lengths):
        self.lengths, self.calls = lengths, []

    def put(self, tokens):
        self.calls.append(("put", tokens.device.type, tokens.tolist()))

    def end(self):
        self.calls.append("end")

    def __call__(self, input_ids, scores):
        self.calls.append((input_ids.tolist(), len(scores)))
        return torch.tensor(self.lengths, device=input_ids.device) == len(scores)


def stop_tokens(model, inputs):
    """Tokens that end the three rows after at most 2, 6 and 4 steps."""
    made = generate(model, inputs)[0].sequences[:, -TOKENS:]
    return [int(made[row, step - 1]) for row, step in enumerate((2, 6, 4))]


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_new_tokens": 5.0},
        {"max_new_tokens": 4.5},
        {"repetition_penalty": 1.7},
        {"do_sample": True, "temperature": 0.6, "top_k": 30, "top_p": 0.8, "min_p": 0.1, "num_return_sequences": 2},
        {"prefill_chunk_size": 4},
        {"suppress_tokens": [*range(0, VOCAB, 2)]},
        {"suppress_tokens": [*range(9, VOCAB + 5)], "do_sample": True, "top_k": 4, "repetition_penalty": 1.2},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(options):
    assert_like_stock(*models(), prompts(), **options)


@pytest.mark.parametrize("vocab", [24, 100, 5000])  # torch sorts each in another way on a GPU
@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 20, "min_p": 0.01, "repetition_penalty": 1.3}], ids=str)
def test_top_p_parts_equal_scores_as_transformers_does(device, vocab, options):
    """The logits are the head's bias, which has four values, so that no rounding tells the two loops apart."""
    model = build("phi", vocab_size=vocab).eval()
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.arange(vocab) % 4 / 2
    stock, fused = stock_and_fused(model.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32))
    inputs = {"input_ids": torch.randint(3, vocab, (3, 5), device=device)}
    options = options | {"do_sample": True, "top_p": 0.61, "min_new_tokens": 3, "eos_token_id": 2, "pad_token_id": 1}
    (actual, steps, _), (expected, _, _) = (generate(each, inputs, **options) for each in (fused, stock))
    logits, scores = torch.stack(expected.logits), torch.stack(expected.scores)
    least = logits.where(scores.isfinite(), torch.inf).amin(-1, keepdim=True)
    assert steps and ((logits == least) & scores.isinf()).any()
    torch.testing.assert_close(torch.stack(actual.scores), scores)
    assert torch.equal(actual.sequences, expected.sequences)
    assert torch.equal(generate(fused, inputs, **options, output_scores=False)[0].sequences, expected.sequences)


@torch.inference_mode()
def test_inference_mode():
    assert_like_stock(*models(), prompts(), do_sample=True, repetition_penalty=1.2)


def test_prompts_without_a_mask_or_without_tokens():
    (stock, fused), tokens = models(), prompts(1)["input_ids"]
    assert_like_stock(stock, fused, {"inputs_embeds": stock.get_input_embeddings()(tokens).detach()})
    assert torch.equal(fused.generate(tokens.int(), max_length=15), stock.generate(tokens.int(), max_length=15))


@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 6}, {"min_length": 12, "pad_token_id": 5}], ids=str)
def test_several_stop_tokens_and_a_streamer(options):
    (stock, fused), inputs, streamer = models(), prompts(), Recorder()
    stops = stop_tokens(stock, inputs)
    output = assert_like_stock(stock, fused, inputs, eos_token_id=stops, streamer=streamer, **options)
    assert options or len(output.logits) < TOKENS
    assert streamer.calls == 2 * streamer.calls[: len(output.logits) + 2]


@pytest.mark.parametrize("stop", [None, 1], ids=["unpadded", "padded"])
def test_a_stopping_criterion_sees_what_it_does_in_stock(stop):
    both = Recorder(2, 5, 3)
    output = assert_like_stock(*models(), prompts(), eos_token_id=stop, stopping_criteria=[both], streamer=both)
    assert len(output.logits) == 5 and both.calls == 2 * both.calls[:12]


def test_no_limit_on_the_length():
    (stock, fused), inputs = models(), prompts()
    assert_like_stock(stock, fused, inputs, max_new_tokens=float("inf"), eos_token_id=stop_tokens(stock, inputs))


def test_stop_strings():
    (stock, fused), inputs = models(), prompts(1)
    words = ["abcdef", *(f"<{token}>" for token in range(1, VOCAB))]  # transformers encodes the first to clean the rest
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    stop = tokenizer.decode(generate(stock, inputs)[0].sequences[0, -TOKENS:][:3])
    assert len(assert_like_stock(stock, fused, inputs, stop_strings=[stop], tokenizer=tokenizer).logits) in (2, 3)


def test_rollouts_between_steps_with_gradient_checkpointing():
    (stock, fused), inputs = models(), prompts()
    before = assert_like_stock(stock, fused, inputs).logits[-1]
    for model in (stock, fused):
        model.gradient_checkpointing_enable()
        tokens = inputs["input_ids"]
        model.train()(input_ids=tokens, labels=tokens).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.05).step()
        model.eval()
    assert not torch.allclose(assert_like_stock(stock, fused, inputs).logits[-1], before, atol=1e-3)
    for model in (stock, fused):
        model.train().gradient_checkpointing_disable()
        model.enable_input_require_grads()
    assert_like_stock(stock, fused, inputs)
    for model in (stock, fused):
        model.get_input_embeddings().register_forward_hook(lambda module, args, output: output * 2)
    assert_like_stock(stock, fused, inputs, "a module has hooks, or another forward")


def test_running_ahead_changes_nothing(gpu):
    """A criterion makes the host wait for each token."""
    (_, fused), inputs = models(device=gpu), prompts(device=gpu)
    options, streamers = {"eos_token_id": stop_tokens(fused, inputs)}, (Recorder(), Recorder())
    ahead, steps, _ = generate(fused, inputs, **options, streamer=streamers[0])
    waiting, fewer, _ = generate(fused, inputs, **options, streamer=streamers[1], stopping_criteria=[Recorder(0, 0, 0)])
    assert steps == fewer + 1 and streamers[0].calls == streamers[1].calls
    assert_same_output(ahead, waiting)


def test_a_seed_gives_the_tokens_of_transformers_sampler(device):
    """From the same logits, so that rounding in the model cannot part them."""
    (stock, fused), inputs = models(device=device), prompts(16, device=device)
    options = {"do_sample": True, "temperature": 1.4, "top_k": 60, "top_p": 0.9, "repetition_penalty": 1.3}
    actual, steps, _ = generate(fused, inputs, **options)
    recorded = iter(actual.logits)
    stock.lm_head.register_forward_hook(lambda *_: next(recorded)[:, None])
    assert steps and torch.equal(actual.sequences, generate(stock, inputs, **options)[0].sequences)


def test_sampling_from_nan_raises(device):
    _, fused = models(device=device)
    fused.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RuntimeError, match="cannot sample"):
        fused.generate(**prompts(device=device), do_sample=True, max_new_tokens=3)


def test_a_conversation_continues_from_its_cache():
    (stock, fused), inputs = models(), prompts()
    first = generate(fused, inputs)[0]
    tokens = torch.cat([first.sequences, inputs["input_ids"][:, :2]], 1)
    inputs = {"input_ids": tokens, "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)}
    actual, steps, _ = generate(fused, inputs, **{list(first)[-1]: cache_of(first)})
    assert steps and cache_of(actual) is cache_of(first)
    assert_same_output(actual, generate(stock, inputs)[0])


def test_a_given_cache_is_filled_though_it_is_not_returned():
    pair, inputs = models(), prompts()
    name = list(generate(pair[0], inputs)[0])[-1]
    caches = [transformers.DynamicCache(config=model.config) for model in pair]
    for model, cache in zip(pair, caches, strict=True):
        model.generate(**inputs, **{name: cache}, max_new_tokens=TOKENS)
    assert_same(caches[1].layers[0].values[1], caches[0].layers[0].values[1])


class Interrupter(Recorder):
    """Raises when it is shown token number `lengths[0]`."""

    def put(self, tokens):
        super().put(tokens)
        if len(self.calls) > self.lengths[0]:  # the prompt comes first
            raise KeyboardInterrupt

    def __call__(self, input_ids, scores):
        if super().__call__(input_ids, scores).any():
            raise KeyboardInterrupt
        return torch.zeros(len(input_ids), dtype=torch.bool)


@pytest.mark.parametrize("role", ["streamer", "stopping_criteria"])
def test_an_interrupted_call_leaves_its_tokens_in_the_cache(role, monkeypatch):
    monkeypatch.setattr(Interrupter, "__module__", "transformers")  # as if Ctrl-C had landed in one of its own
    pair, inputs = models(), prompts(1)
    name = list(generate(pair[0], inputs)[0])[-1]
    for count in (1, 4, 5, 6):  # on both sides of a segment's end
        caches = [transformers.DynamicCache(config=model.config) for model in pair]
        for model, cache in zip(pair, caches, strict=True):
            interrupter = Interrupter(count) if role == "streamer" else [Interrupter(count)]
            with pytest.raises(KeyboardInterrupt):
                generate(model, inputs, **{name: cache, role: interrupter})
        for theirs, ours in zip(*(cache.layers for cache in caches), strict=True):
            assert ours.get_seq_length() == theirs.get_seq_length() == 8 + count
            assert_same(ours.keys, theirs.keys)
            assert_same(ours.values, theirs.values)
    assert "generate" not in fusedlm.report(pair[1]).fallbacks


def test_a_criterion_that_reads_the_callers_cache_sees_every_token():
    lengths = []
    for model in models():
        name, cache = list(generate(model, prompts(1))[0])[-1], transformers.DynamicCache(config=model.config)

        def criterion(input_ids, scores, cache=cache):
            lengths.append(cache.get_seq_length())
            return torch.tensor([False])

        generate(model, prompts(1), **{name: cache}, stopping_criteria=[criterion])
    assert lengths == 2 * list(range(9, 9 + TOKENS))


def test_a_criterion_that_changes_the_model_is_refused():
    model = models()[1]

    def criterion(input_ids, scores):
        model.model.layers[0].register_forward_hook(lambda _, __, output: 2 * output)
        return torch.tensor([False])

    with pytest.raises(RuntimeError, match="changed while it was generating"):
        generate(model, prompts(1), stopping_criteria=[criterion])


def test_an_embedding_that_treats_some_ids_in_its_own_way_is_called():
    class Added(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * (1 + (ids > 100))[..., None]

    pair = models()
    for model in pair:
        model.model.embed_tokens.__class__ = Added
    assert_like_stock(*pair, prompts(), declined="Added runs code from outside transformers")


def test_hooks_that_transformers_leaves_behind_do_not_count():
    stock, fused = models()
    fused(**prompts(), output_hidden_states=True)
    assert_like_stock(stock, fused, prompts())


def test_a_packed_prompt_is_refused():
    inputs = prompts(1) | {"position_ids": (torch.arange(9) % 5)[None]}
    with pytest.raises(ValueError, match="packed batch"):
        generate(models()[1], inputs)


def swap_layers(model):
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]


LATER_CHANGES = {
    "swapped_layers": ("llama", swap_layers, DOES_MORE),
    "no_first_layer": ("llama", lambda model: model.model.layers.pop(0), DOES_MORE),
    "no_last_layer": ("llama", lambda model: model.model.layers.pop(1), None),
    "max_norm": ("llama", lambda model: setattr(model.model.embed_tokens, "max_norm", 0.05), DOES_MORE),
    "rounded_scale": ("gemma3_text", lambda model: model.bfloat16().float(), None),
    "scale_in_place": ("gemma3_text", lambda model: model.model.embed_tokens.embed_scale.data.mul_(2), None),
    "layer_types": ("gemma3_text", lambda model: model.config.layer_types.reverse(), None),
}


@pytest.mark.parametrize("name", LATER_CHANGES)
def test_a_stack_that_changes_between_calls_is_recognised_again(name):
    model_type, change, reason = LATER_CHANGES[name]
    gemma = {"hidden_size": 72, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
    (stock, fused), inputs = models(model_type, {} if model_type == "llama" else gemma), prompts(1)
    assert generate(fused, inputs)[1]
    change(stock), change(fused)
    (expected, _, _), (actual, steps, _) = generate(stock, inputs), generate(fused, inputs)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    assert list(fusedlm.report(fused).fallbacks.get("generate", ())) == ([reason] if reason else [])
    assert steps == (0 if reason else TOKENS - 1)


def test_a_layer_that_changes_between_calls_is_read_again():
    stock, fused = models()
    assert_like_stock(stock, fused, prompts())
    for model in (stock, fused):
        first, second = model.model.layers
        first.mlp.up_proj.weight = torch.nn.Parameter(-first.mlp.up_proj.weight)
        first.self_attn.q_proj.bias = None
        second.mlp.up_proj.weight = second.mlp.gate_proj.weight
    assert_like_stock(stock, fused, prompts())


def test_two_threads_get_their_own_results(device):
    _, fused = models(device=device)
    jobs = [prompts(batch, 5 + batch, device) for batch in (1, 2, 2, 3)]
    with launches() as ran, ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda inputs: fused.generate(**inputs, **EVERYTHING), jobs))
    assert ran["decoder_step"] == len(jobs) * (TOKENS - 1)
    for actual, inputs in zip(together, jobs, strict=True):
        assert_same_output(actual, fused.generate(**inputs, **EVERYTHING))


@pytest.mark.caching
def test_no_memory_outlasts_a_call(gpu):
    (_, fused), inputs = models(device=gpu), prompts(9, device=gpu)
    generate(fused, prompts(device=gpu))
    before = torch.cuda.memory_allocated()
    assert generate(fused, inputs)[1]
    assert torch.cuda.memory_allocated() == before


# ---- What transformers' own loop serves ----


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"no_repeat_ngram_size": 2}, "it was given a NoRepeatNGramLogitsProcessor"),
        ({"logits_processor": [transformers.TopKLogitsWarper(5, -9.0)]}, "its TopKLogitsWarper has a filter_value"),
        ({"num_beams": 2}, "it is neither greedy search nor sampling"),
        ({"cache_implementation": "static"}, "its cache is a StaticCache"),
        ({"use_cache": False}, "it uses no cache"),
        ({"output_hidden_states": True}, "it was given `output_hidden_states`"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_other_options_are_declined(options, reason):
    assert_like_stock(*models(), prompts(), reason, **options)


def test_rope_that_follows_the_length_is_declined():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 9.0}
    pair = models("llama", {"max_position_embeddings": 10, "rope_parameters": rope})
    assert_like_stock(*pair, prompts(), "RoPE's frequencies change with the length")


def test_learned_positions_are_not_read_past_their_end():
    (stock, fused), inputs = models("gpt2", {"n_positions": 15}), prompts()
    assert_like_stock(stock, fused, inputs)
    reason, stops = "it may run past the model's last position", stop_tokens(stock, inputs)
    assert_like_stock(stock, fused, inputs, reason, max_new_tokens=TOKENS + 1, eos_token_id=stops)


def test_another_attention_function_is_obeyed(monkeypatch):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    stock, fused = models()
    stock.set_attn_implementation("sdpa")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: -sdpa(*a, **k))
    assert_like_stock(stock, fused, prompts(), "other code has replaced torch's scaled_dot_product_attention")


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.1", "model.layers.0.mlp.up_proj", "lm_head"])
def test_a_hook_is_obeyed(name):
    stock, fused = models()
    for model in (stock, fused):
        model.get_submodule(name).register_forward_hook(lambda module, args, output: output * 2)
    reason = "a module in it has hooks" if "proj" in name else "a module has hooks, or another forward"
    assert_like_stock(stock, fused, prompts(), reason)


@pytest.mark.parametrize("rate", [0.5, 1])
def test_dropout_and_float16_autocast_are_declined(rate):
    stock, fused = models("llama", {"attention_dropout": rate})
    assert not generate(fused.train(), prompts())[1]
    with torch.autocast("cpu", torch.float16):
        assert not generate(fused.eval(), prompts())[1]
    assert set(fusedlm.report(fused).fallbacks["generate"]) == {"dropout is on", "it mixes dtypes or devices"}
    assert_like_stock(stock, fused, prompts())


def test_a_changed_config_is_followed():
    stock, fused = models("granite", {})
    assert_like_stock(stock, fused, prompts())
    stock.config.logits_scaling = fused.config.logits_scaling = 4.0
    assert_like_stock(stock, fused, prompts())


# ---- The patch ----


def test_it_looks_like_the_method_and_can_be_undone():
    stock, fused = models()
    assert inspect.signature(fused.generate) == inspect.signature(stock.generate)
    assert fused.generate.__doc__ == stock.generate.__doc__ and fused.generate.__self__ is fused
    assert "generate" not in vars(fusedlm.patch_model(fused, fuse_layers=False))
    assert "generate" not in vars(fusedlm.unpatch_model(fusedlm.patch_model(fused)))


def test_a_generate_of_the_users_own_is_left_alone():
    model = build("llama")
    own = model.generate = lambda: None
    assert fusedlm.patch_model(model).generate is own


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_generates_from_its_own_weights(clone):
    stock, fused = models()
    generate(fused, prompts())
    twin = clone(fused)
    fused.lm_head.weight.data.zero_()
    assert_like_stock(stock, twin, prompts())


def test_the_method_keeps_its_model_alive_and_the_model_does_not_keep_itself():
    (stock, fused), inputs = models(), prompts()
    weight, method = weakref.ref(fused.lm_head.weight), fused.generate
    gc.disable()
    try:
        del fused
        assert_same(torch.stack(method(**inputs, **EVERYTHING).logits), torch.stack(generate(stock, inputs)[0].logits))
        del method
        assert weight() is None
    finally:
        gc.enable()
