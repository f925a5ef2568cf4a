"""Padding, packing, windows and caches, and the masks that send attention back to the stock code."""

import copy
import itertools

import pytest
import torch
import transformers
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import send_to_device
from parity import assert_same, eager_twin, launches, step, stock_and_fused, to
from templates import patched, stock_and_patched
from tiny import tiny
from torch.profiler import profile
from zoo import SOFTCAPPED, WINDOWED, build, left_padded, packed, padded, plain

import fusedlm
from fusedlm._hf.masks.patterns import pattern_of

pytestmark = pytest.mark.usefixtures("remembered_probes")
MODELS = {"llama": {}, "gpt2": {}, "qwen2": WINDOWED, "mistral": {"sliding_window": 4}, "gemma2": SOFTCAPPED}


def attention_fallbacks(model):
    return " ".join(fusedlm.report(model).fallbacks.get("attention", ()))


def assert_close(actual, expected):
    """In the precision at which the device has an attention kernel."""
    assert_same(actual.float(), expected.float(), 2e-2 if actual.is_cuda else 1e-4)


def pair(model_type, device):
    model = build(model_type, **MODELS[model_type]).eval()
    return stock_and_fused(model.to(device, torch.float16 if device.type == "cuda" else torch.float32))


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("model_type", MODELS)
def test_left_padded_generation(model_type, cache):
    stock, fused = pair(model_type, torch.device("cpu"))
    tokens, mask = left_padded("cpu").values()
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with launches() as ran:
        actual = fused.generate(tokens, attention_mask=mask, cache_implementation=cache, **options)
    for row, prompt in enumerate([tokens[:1, 7:], tokens[1:]]):
        solo = stock.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        assert_same(torch.stack(actual.logits)[:, row], torch.cat(solo.logits))
    assert ran["attention_forward"] + 2 * ran["decoder_step"] == 2 * 8


@pytest.mark.parametrize("cache", [None, "static"])
def test_the_tokens_under_the_padding_change_nothing(cache, device):
    (_, fused), (tokens, mask) = pair("llama", device), left_padded(device).values()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    first, second = (
        fused.generate(tokens.masked_fill(mask == 0, pad), attention_mask=mask, cache_implementation=cache, **options)
        for pad in (0, 7)
    )
    assert torch.equal(torch.stack(first.logits), torch.stack(second.logits))
    assert not attention_fallbacks(fused)


def test_beam_search():
    stock, fused = pair("llama", torch.device("cpu"))
    tokens, mask = left_padded("cpu").values()
    options = {"attention_mask": mask, "max_new_tokens": 6, "num_beams": 3, "do_sample": False}
    assert torch.equal(fused.generate(tokens, **options), stock.generate(tokens, **options))


def static_cache_of_junk(model):
    """Slots that have not been written must never be read."""
    cache = transformers.StaticCache(model.config, max_cache_len=64)
    model(torch.ones(2, 1, dtype=torch.long, device=model.device), past_key_values=cache)
    cache.reset()
    for layer in cache.layers:
        layer.keys.fill_(100)
        layer.values.fill_(100)
    return cache


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("model_type", MODELS)
@torch.no_grad()
def test_decoding_in_pieces_equals_one_pass(model_type, static, padding, device):
    stock, fused = pair(model_type, device)
    tokens = plain(2, 14)["input_ids"].to(device)
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0
    cache = static_cache_of_junk(fused) if static else transformers.DynamicCache(config=fused.config)

    pieces, bounds = [], [0, 5, 6, 9, 10, 11, 14]
    with launches() as ran:
        for start, end in itertools.pairwise(bounds):
            seen = mask[:, :end] if padding else None
            pieces.append(fused(tokens[:, start:end], attention_mask=seen, past_key_values=cache).logits)
    assert ran["attention_forward"] == 2 * len(pieces)
    assert_close(torch.cat(pieces, 1)[mask.bool()], stock(tokens, attention_mask=mask).logits[mask.bool()])


@torch.no_grad()
def test_generation_on_the_device_follows_stock(device):
    stock, fused = pair("llama", device)
    tokens, mask = left_padded(device).values()
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = fused.generate(tokens, attention_mask=mask, **options)
    for row, skipped in enumerate([7, 0]):
        expected = stock(generated.sequences[None, row, skipped:-1]).logits[0, -8:]
        assert_close(torch.stack(generated.logits)[:, row], expected)
    assert not attention_fallbacks(fused)


def test_a_row_that_is_all_padding_stays_finite(device):
    stock, fused = stock_and_fused(build("llama").to(device, torch.float16))
    tokens = plain(2, 4)["input_ids"].to(device)
    logits = fused(tokens, attention_mask=torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]], device=device)).logits
    logits.float().mean().backward()
    assert all(tensor.isfinite().all() for tensor in [logits, *(weight.grad for weight in fused.parameters())])
    assert_same(logits[:1, 2:], stock(tokens[:1, 2:]).logits, 2e-2)


@pytest.mark.parametrize("head_dim", [16, 12], ids=["fused", "fallback"])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("extra", ["no_cache", "cache", "mask_of_ones"])
def test_restarting_positions_separate_documents(extra, rows, head_dim, device):
    stock, fused = stock_and_fused(build("llama", head_dim=head_dim).to(device, torch.float16))
    tokens = plain(rows, 6)["input_ids"].to(device)
    options = {"position_ids": torch.tensor([[0, 1, 2, 0, 0, 1]], device=device), "use_cache": extra == "cache"}
    if extra == "mask_of_ones":
        options["attention_mask"] = torch.ones_like(tokens)
    logits = fused(tokens, **options).logits
    for document in (slice(0, 3), slice(3, 4), slice(4, 6)):
        assert_same(logits[:, document], stock(tokens[:, document]).logits, 2e-2)

    edited = tokens.clone()
    edited[:, :3] = 7
    assert torch.equal(fused(edited, **options).logits[:, 3:], logits[:, 3:])


@pytest.mark.parametrize(
    ("positions", "mask", "use_cache"),
    [
        ([5, 6, 7, 8, 9], None, False),
        ([0, 1, 7, 8, 9], None, False),  # stock starts a document at a jump here,
        ([0, 1, 7, 8, 9], None, True),  # but not here
        ([0, 1, 7, 8, 9], [1, 1, 1, 1, 1], False),
        ([0, 1, 0, 2, 3], [1, 1, 0, 1, 1], True),  # the position that generate gives to padding
    ],
)
def test_positions_that_do_not_restart_mean_what_they_do_in_stock(positions, mask, use_cache):
    stock, fused = stock_and_patched("llama")
    batch = {**plain(1, 5), "position_ids": torch.tensor([positions]), "use_cache": use_cache}
    if mask:
        batch["attention_mask"] = torch.tensor([mask])
    assert_same(step(fused, batch), step(stock, batch))


@pytest.mark.parametrize("axes", [3, 4])
def test_positions_along_several_axes(axes):
    """An image's rows restart, in one sequence. Given four axes, the first is the text's, which has two documents."""
    stock, fused = stock_and_fused(tiny("qwen2_vl", transformers.AutoModelForImageTextToText))
    positions = torch.stack([torch.arange(19) % period for period in (11, 19, 3, 2)])[-axes:, None].expand(-1, 2, -1)
    batch = {**plain(), "position_ids": positions, "use_cache": False}
    batch["input_ids"].clamp_(min=8)
    assert_same(step(fused, batch), step(stock, batch))
    assert not attention_fallbacks(fused)


@pytest.mark.parametrize("data", [plain, padded, packed])
def test_nothing_of_queries_by_keys_is_built_and_no_value_is_read_back(data):
    model, batch = patched("qwen2", **WINDOWED), data()
    with profile(record_shapes=True) as recorded:
        model(**batch).loss.backward()
    assert not [
        event.name for event in recorded.events() if any(shape[-2:] == [19, 19] for shape in event.input_shapes)
    ]
    assert "aten::_local_scalar_dense" not in {event.name for event in recorded.events()}


def prefix_mask():
    """The first six tokens all see each other."""
    visible = torch.ones(19, 19, dtype=torch.bool).tril()
    visible[:, :6] = True
    return torch.zeros(2, 1, 19, 19).masked_fill(~visible, torch.finfo(torch.float32).min)


@pytest.mark.parametrize(("model_type", "settings"), [("llama", {}), ("gemma2", SOFTCAPPED)], ids=["llama", "gemma2"])
def test_a_4d_mask_runs_the_stock_code(model_type, settings):
    stock, fused = stock_and_patched(model_type, **settings)
    batch = {**plain(), "attention_mask": prefix_mask()}
    assert_same(step(fused, batch), step(stock, batch))
    assert "4-D mask" in attention_fallbacks(fused)


def test_a_model_made_bidirectional_stays_so():
    stock, fused = stock_and_patched("llama")
    for batch in ({**plain(), "is_causal": False}, {**padded(), "is_causal": False}):
        assert_same(step(fused, batch), step(stock, batch))


@pytest.mark.parametrize("data", [plain, padded])
def test_bert(data):
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    stock, fused = stock_and_fused(build("bert", transformers.AutoModelForMaskedLM, **dropouts))
    batch = data()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["attention_backward"] == 2


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_output_attentions_and_hidden_states(model_type):
    stock, fused = stock_and_fused(eager_twin(build(model_type)))
    embeddings = torch.randn(2, 7, 64)
    actual, expected = (
        model(inputs_embeds=embeddings, output_attentions=True, output_hidden_states=True) for model in (fused, stock)
    )
    for name in ("attentions", "hidden_states"):
        assert_same(torch.stack(actual[name]), torch.stack(expected[name]))
    assert "output_attentions" in attention_fallbacks(fused)


@pytest.mark.parametrize("data", [plain, padded, packed])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_attention_dropout_follows_the_seed_and_the_mode(implementation, data, device):
    model, batch = build("gpt2", attn_pdrop=0.3).to(device, torch.float16), data()
    model.set_attn_implementation(implementation)

    def step_from(seed):
        torch.manual_seed(seed)
        return step(fusedlm.patch_model(model), batch)  # which forgets that the padding has been read

    first = step_from(1)
    assert not torch.equal(first["output"], step_from(2)["output"])
    model.gradient_checkpointing_enable()
    assert_same(step_from(1), first, 2e-3)
    model.eval()
    assert torch.equal(step_from(1)["output"], step_from(2)["output"])
    assert not attention_fallbacks(model)


def test_attention_dropout_has_the_stock_mean_and_spread(device):
    stock, fused = stock_and_fused(build("llama", attention_dropout=0.3).to(device, torch.float16))
    tokens = plain(1, 12)["input_ids"].expand(400, -1).to(device)
    with torch.no_grad():
        (expected_spread, expected), (spread, mean) = (
            torch.std_mean(m(tokens).logits.float(), 0) for m in (stock, fused)
        )
    assert abs(spread.mean() / expected_spread.mean() - 1) < 0.05
    assert (mean - expected).norm() < 0.1 * expected_spread.norm()  # sampling alone gives 0.07


def test_a_head_size_without_a_kernel_runs_the_stock_code(device):
    stock, fused = stock_and_fused(build("gemma2", head_dim=12, **SOFTCAPPED).to(device))
    for batch in (plain(), padded()):
        assert_same(step(fused, batch), step(stock, batch))
    assert "head size is 12" in attention_fallbacks(fused)


def test_stock_code_that_reads_the_mask_sees_all_of_it():
    """With this setting GPT-2 adds the mask to the scores itself."""
    stock, fused = stock_and_fused(eager_twin(build("gpt2", reorder_and_upcast_attn=True)))
    batch = padded()
    assert_same(step(fused, batch), step(stock, batch))


def test_a_mask_edited_in_place_takes_effect(device):
    def hide_the_second_key(layer, args, kwargs):
        kwargs["attention_mask"][..., 1] = torch.finfo(torch.float32).min

    stock, fused = stock_and_fused(eager_twin(build("llama")).to(device))
    for model in (stock, fused):
        model.model.layers[1].register_forward_pre_hook(hide_the_second_key, with_kwargs=True)
    batch = to(device, plain())
    with torch.no_grad():
        assert_same(fused(**batch).logits, stock(**batch).logits)


def test_a_function_registered_over_sdpa_is_still_called(monkeypatch):
    """DeepSpeed's sequence parallelism works this way."""
    registry, masks = transformers.AttentionInterface._global_mapping, []
    sdpa = registry["sdpa"]

    def spy(module, query, key, value, attention_mask, **options):
        masks.append(attention_mask)
        return sdpa(module, query, key, value, attention_mask, **options)

    stock, fused = stock_and_patched("llama")
    monkeypatch.setitem(registry, "sdpa", spy)
    batch = padded()
    assert_same(step(fused, batch), step(stock, batch))
    assert len(masks) == 2
    fused(**plain())
    assert masks[2:] == [None, None]  # as in stock, where such a function relies on is_causal


def test_a_replacement_for_torchs_sdpa_is_still_called(monkeypatch):
    """Torch's context parallelism works this way."""
    sdpa, stock = torch.nn.functional.scaled_dot_product_attention, build("llama")
    fused, batch = fusedlm.patch_model(copy.deepcopy(stock)), plain()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: 2 * sdpa(*a, **k))
    assert_same(step(fused, batch), step(stock, batch))
    assert "scaled_dot_product_attention" in attention_fallbacks(fused)


def test_a_mask_builder_registered_over_sdpa_is_still_called(monkeypatch):
    def no_lookback(batch_size, q_length, **_):
        return torch.eye(q_length, dtype=torch.bool).expand(batch_size, 1, -1, -1)

    stock = build("llama")
    fused, batch = fusedlm.patch_model(copy.deepcopy(stock)), plain()
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", no_lookback)
    assert_same(fused(**batch).logits, stock(**batch).logits)


def test_a_mask_shorter_than_the_positions_hides_the_rest():
    stock, fused = stock_and_patched("llama")
    batch = {**plain(), "attention_mask": torch.ones(2, 5), "position_ids": torch.arange(19)[None]}
    assert_same(fused(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_assisted_decoding(model_type):
    (stock, fused), (_, assistant) = pair(model_type, torch.device("cpu")), pair(model_type, torch.device("cpu"))
    prompt = plain(1, 9)["input_ids"]
    expected = stock.generate(prompt, max_new_tokens=8)
    assert torch.equal(fused.generate(prompt, max_new_tokens=8, assistant_model=assistant), expected)
    assert not attention_fallbacks(fused)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("data", [plain, padded, packed])
@pytest.mark.parametrize("offloaded", [False, True], ids=["hooked", "offloaded"])
def test_attention_stays_fused_behind_accelerates_hooks(offloaded, data, mode, device):
    (stock, fused), batch = pair("qwen2", device), to(device, data())
    real = batch.get("attention_mask", torch.ones_like(batch.pop("labels"))).bool()
    if offloaded:
        cpu_offload(fused, device)
    else:
        for layer in fused.model.layers:
            add_hook_to_module(layer, AlignDevicesHook(execution_device=device))
    with mode(), launches() as ran:
        assert_close(fused(**batch).logits[real], stock(**batch).logits[real])
    assert ran["attention_forward"] == 2 and not attention_fallbacks(fused)


def mask_given_to_a_layer(model, batch):
    masks = []
    model.model.layers[0].register_forward_pre_hook(lambda *a: masks.append(a[2]["attention_mask"]), with_kwargs=True)
    model(**batch)
    return masks[0]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("data", [padded, packed])
def test_a_mask_stays_compact_when_it_is_moved_or_copied(data, mode, device):
    (stock, fused), batch = stock_and_fused(eager_twin(build("llama"))), data()
    with mode():
        mask, expected = (mask_given_to_a_layer(model, batch) for model in (fused, stock))
        for move in (
            lambda x: x.to(device),
            lambda x: send_to_device([x], device)[0],
            torch.clone,
            torch.Tensor.double,
        ):
            moved = move(mask)
            assert pattern_of(moved).filled is None
            assert torch.equal(moved.clone() + 0, move(expected))
        pattern = pattern_of(mask.to("meta"))
        assert (pattern.key_mask if data is padded else pattern.key_range).is_meta
        mask.clone().fill_(1)
        assert mask.pattern.filled is None and torch.equal(mask + 0, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("data", [padded, packed])
def test_attention_stays_fused_on_a_second_device_cuda(data):
    (stock, fused), batch = stock_and_fused(build("llama").half().eval()), data()
    real = batch.get("attention_mask", torch.ones_like(batch.pop("labels"))).bool()
    add_hook_to_module(
        fused.model.layers[1], AlignDevicesHook(execution_device=0, io_same_device=True, place_submodules=True)
    )
    with launches() as ran:
        assert_same(fused(**batch).logits[real], stock(**batch).logits[real], 2e-2)
    assert ran["attention_forward"] == 2 and not attention_fallbacks(fused)
