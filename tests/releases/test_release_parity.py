"""Patched models against stock eager ones, with the kernels counted."""

import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, eager_twin, fused_layers, launches, of_leaves, step, stock_and_fused
from reference import FAMILIES, assert_every_kernel_ran, fallbacks, family, stock_step, token_losses
from torch.profiler import profile
from zoo import SOFTCAPPED, VOCAB, build, packed, padded, plain

import fusedlm
from fusedlm import is_transformers_version_in_range as in_range
from fusedlm._hf.padding import packing as padding

pytestmark = pytest.mark.slow
BATCHES = pytest.mark.parametrize("data", [plain, padded, packed])


@BATCHES
@pytest.mark.parametrize("name", FAMILIES)
def test_float32(name, data):
    (stock, fused), batch = stock_and_fused(family(name)), data()
    with launches() as ran:
        actual = step(fused, batch)
    assert_same(actual, stock_step(stock, batch))
    assert_every_kernel_ran(ran)
    assert not fallbacks(fused) and not of_leaves(fusedlm.report(fused).declined)
    if in_range("4.52"):
        assert fused_layers(ran) == 2
    elif not in_range("4.48"):
        assert "an attention class for each back end" in str(fusedlm.report(fused).declined["layer"])


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["weights", "autocast"])
@pytest.mark.parametrize(("name", "data"), [("llama", padded), ("qwen2", packed), ("mistral", plain)])
def test_bf16(name, data, autocast, device):
    model, batch = family(name).to(device, torch.bfloat16), data()
    exact = stock_step(eager_twin(model).float(), batch)
    stock, fused = stock_and_fused(model.float() if autocast else model)
    with launches() as ran:
        actual = step(fused, batch, autocast=autocast)
    assert_as_accurate(actual, stock_step(stock, batch, autocast=autocast), exact, torch.bfloat16)
    assert_every_kernel_ran(ran)


OTHERS = {
    "gpt2": {},
    "gemma2": SOFTCAPPED if in_range("4.48") else {**SOFTCAPPED, "attn_implementation": "eager"},
    "phi3": {},
    "phi": {},
    "cohere": {"logit_scale": 0.5},
    "starcoder2": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_models_are_fused_as_far_as_the_release_allows(name):
    stock, fused = stock_and_fused(build(name, **OTHERS[name]))
    for batch in (plain(), padded()):
        with launches() as ran:
            assert_same(step(fused, batch), step(stock, batch))
        assert ran["norm_backward"] and ran["head_backward"]
        assert ran["attention_backward"] == 2 or "attention" in {*fallbacks(fused), *fusedlm.report(fused).declined}


@pytest.mark.parametrize("data", [plain, padded])
def test_bert(data):
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    (stock, fused), batch = stock_and_fused(build("bert", transformers.AutoModelForMaskedLM, **dropouts)), data()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["norm_backward"] == 6
    assert ran["attention_backward"] == 2 or "4-D mask" in fallbacks(fused)["attention"]


def test_a_model_loaded_as_eager():
    (stock, fused), batch = stock_and_fused(family("llama", attn_implementation="eager")), padded()
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    if in_range("4.48"):
        assert_every_kernel_ran(ran)
    else:
        assert '"sdpa"' in str(fusedlm.report(fused).declined["attention"])
        assert ran["rope"] == 4


@BATCHES
def test_no_mask_is_built_no_head_repeated_and_no_value_read_back(data):
    model, batch = fusedlm.patch_model(family("mistral")), data()
    with profile(record_shapes=True) as recorded:
        model(**batch).loss.backward()
    views = ("aten::alias", "aten::slice", "PythonSubclass")  # of the compact mask, which has no storage
    shapes = [shape for event in recorded.events() if event.name not in views for shape in event.input_shapes]
    assert not [shape for shape in shapes if shape[-2:] == [19, 19]]
    assert not [shape for shape in shapes if shape[1:] == [2, 2, 19, 16] or shape[-2:] == [18, VOCAB]]
    assert not {"aten::_local_scalar_dense", "aten::masked_fill"} & {event.name for event in recorded.events()}


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    (stock, fused), batch = stock_and_fused(family("qwen2")), packed()
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with launches() as ran:
        assert_same(step(fused, batch), stock_step(stock, batch))
    assert (ran["attention_forward"], ran["attention_backward"]) == (4, 2)


@BATCHES
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_stock_attention_is_given_the_whole_mask(name, data):
    (stock, fused), batch = stock_and_fused(family(name, head_dim=12)), data()
    assert_same(step(fused, batch), stock_step(stock, batch))
    assert "head size is 12" in fallbacks(fused)["attention"]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"] if in_range(max_version="4.52.99") else ["eager"])
def test_output_attentions_and_hidden_states(implementation):
    stock, fused = stock_and_fused(family("llama", attn_implementation=implementation))
    batch = plain() | {"output_attentions": True, "output_hidden_states": True}
    actual, expected = fused(**batch), stock(**batch)
    for name in ("attentions", "hidden_states"):
        assert_same(torch.stack(actual[name]), torch.stack(expected[name]))
    with launches() as ran:  # some releases capture outputs by swapping forwards
        step(fused, plain())
    if implementation == "sdpa" or in_range("4.48"):
        assert_every_kernel_ran(ran)
    else:
        assert ran["norm_backward"] == 5 and ran["rope"] == 4


def test_a_mask_edited_through_a_slice_takes_effect():
    def hide_the_second_key(layer, args, kwargs):
        mask = kwargs["attention_mask"][:, :, :, :19]
        mask[..., 1] = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min

    (stock, fused), batch = stock_and_fused(family("llama")), padded()
    for model in (stock, fused):
        model.model.layers[1].register_forward_pre_hook(hide_the_second_key, with_kwargs=True)
    assert_same(step(fused, batch), step(stock, batch))


def test_a_4d_mask_runs_the_stock_code():
    stock, fused = stock_and_fused(family("llama"))
    batch = plain() | {"attention_mask": torch.zeros(2, 1, 19, 19)}
    assert_same(step(fused, batch), step(stock, batch))
    assert "4-D mask" in fallbacks(fused)["attention"]


def test_positions_that_jump_mean_what_they_do_in_stock():
    stock, fused = stock_and_fused(family("llama"))
    batch = plain(1, 5) | {"position_ids": torch.tensor([[0, 1, 7, 8, 9]]), "use_cache": False}
    assert_same(step(fused, batch), step(stock, batch))


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "mistral"])
def test_left_padded_generation(name, cache):
    stock, fused = stock_and_fused(family(name).eval())
    tokens, mask = plain(2, 9)["input_ids"], torch.ones(2, 9, dtype=torch.long)
    mask[0, :7] = 0
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": mask, "cache_implementation": cache}
    with launches() as ran:
        actual = fused.generate(tokens, **options)
    assert_same(torch.stack(actual.logits), torch.stack(stock.generate(tokens, **options).logits))
    whole_steps = 5 if in_range("5.17") and not cache else 0  # all but the prompt
    assert ran["decoder_step"] == whole_steps
    assert ran["attention_forward"] == (0 if cache and not in_range("4.53") else 2 * (6 - whole_steps))


@pytest.mark.parametrize("name", ["llama", "mistral"])
@torch.no_grad()
def test_decoding_in_pieces_equals_one_pass(name):
    stock, fused = stock_and_fused(family(name).eval())
    tokens, cache, pieces = plain(2, 14)["input_ids"], None, []
    with launches() as ran:
        for start, end in itertools.pairwise([0, 5, 6, 9, 10, 14]):
            output = fused(tokens[:, start:end], past_key_values=cache, use_cache=True)
            cache, pieces = output.past_key_values, [*pieces, output.logits]
    assert_same(torch.cat(pieces, 1), stock(tokens).logits)
    assert ran["attention_forward"] == 2 * 5


@pytest.mark.skipif(not in_range("4.53"), reason="older releases make the mask of a static cache themselves")
@torch.no_grad()
def test_a_static_cache_is_read_up_to_each_query():
    stock, fused = stock_and_fused(family("llama").eval())
    cache = transformers.StaticCache(config=fused.config, max_batch_size=2, max_cache_len=32)
    tokens, pieces = plain(2, 9)["input_ids"], []
    with launches() as ran:
        for start, end in itertools.pairwise([0, 5, 6, 9]):
            pieces.append(fused(tokens[:, start:end], past_key_values=cache).logits)
    assert_same(torch.cat(pieces, 1), stock(tokens).logits)
    assert ran["attention_forward"] == 2 * 3


@pytest.mark.parametrize("switches", [{}, {"fused_linear_cross_entropy": False}], ids=["head", "plain"])
def test_the_loss_takes_a_token_count(switches):
    (stock, fused), batch = stock_and_fused(family("llama"), **switches), padded()
    labels = batch["labels"]
    expected = step(stock, batch, lambda output: token_losses(output.logits, labels).sum() / 7)
    with launches() as ran:
        assert_same(step(fused, batch | {"num_items_in_batch": 7}), expected)
    assert ran["cross_entropy_backward" if switches else "head_backward"] == 1


@pytest.mark.skipif(not in_range("4.46"), reason="there is no table of losses")
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_loss_follows_a_change_to_the_table_of_losses(name):
    stock, fused = stock_and_fused(family(name))
    batch, changed = plain(), {"ForCausalLM": lambda logits, *_, **__: logits.square().mean()}
    with mock.patch.dict(transformers.modeling_utils.LOSS_MAPPING, changed):
        assert_same(step(fused, batch), step(stock, batch))


@pytest.mark.skipif(not in_range("4.46"), reason="there is no table of losses")
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_loss_follows_a_change_to_the_loss_type(name):
    """Some releases read the config's at each call, and others the model's."""
    stock, fused = stock_and_fused(family(name))
    batch, added = plain(), {"Squares": lambda logits, *_, **__: logits.square().mean()}
    for model in (stock, fused):
        (model if in_range("4.48") else model.config).loss_type = "Squares"
    with mock.patch.dict(transformers.modeling_utils.LOSS_MAPPING, added):
        assert_same(step(fused, batch), step(stock, batch))


class Deaf(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None, **ignored):
        return super().forward(input_ids, attention_mask, labels=labels)


@pytest.mark.parametrize("name", ["llama", "mistral", "deaf"])
def test_the_loss_ignores_the_options_that_stock_ignores(name):
    stock, fused = stock_and_fused(Deaf(family("llama").config) if name == "deaf" else family(name))
    batch = padded()
    other = torch.where(batch["labels"] < 0, -100, (batch["labels"] + 1) % VOCAB)
    options = {"shift_labels": torch.nn.functional.pad(other[:, 1:], (0, 1), value=-100), "num_items_in_batch": 7}
    try:
        expected = step(stock, batch | options)
    except TypeError:  # what stock refuses is honoured
        expected = step(stock, batch, lambda output: token_losses(output.logits, other).sum() / 7)
    assert_same(step(fused, batch | options), expected)


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_outputs_have_the_stock_form(name):
    stock, fused = stock_and_fused(build(name).bfloat16())
    batch = plain() | {"use_cache": False}
    for given in (batch, batch | {"labels": None}):
        actual, expected = fused(**given), stock(**given)
        assert type(actual) is type(expected) and list(actual) == list(expected)
        assert [value.dtype for value in actual.values()] == [value.dtype for value in expected.values()]
    loss, logits = fused(**batch, return_dict=False)
    assert loss == fused(**batch).loss and logits.shape == (2, 19, VOCAB)
    assert fused(**batch, skip_logits=True).logits is None


def test_the_router_loss_is_kept():
    model = build("mixtral", num_local_experts=2, output_router_logits=True, router_aux_loss_coef=1.0)
    (stock, fused), batch = stock_and_fused(model), plain()
    assert_same(step(fused, batch), step(stock, batch))


def test_a_forward_that_adds_to_the_loss_keeps_doing_so():
    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **options):
            output = super().forward(input_ids, labels=labels, **options)
            if labels is not None:
                output.loss = output.loss + output.logits.logsumexp(-1).mean()
            return output

    (stock, fused), batch = stock_and_fused(Penalised(family("llama").config)), plain()
    assert_same(step(fused, batch), step(stock, batch))


@pytest.mark.parametrize("kept", [0, 5])
def test_log_probs(kept):
    (stock, fused), tokens = stock_and_fused(family("qwen2")), plain()["input_ids"]
    keep = {"logits_to_keep" if in_range("4.49") else "num_logits_to_keep": kept}
    with launches() as ran:
        actual = fused(tokens, return_log_probs=True, temperature=0.7, **keep).log_probs
    assert_same(actual[:, :-1], -token_losses(stock(tokens).logits / 0.7, tokens)[:, -kept + bool(kept) :])
    assert ran["head_forward"] == 1


@pytest.mark.parametrize("data", [padded, packed])
def test_compiling_a_training_step(data):
    (stock, fused), batch = stock_and_fused(family("llama")), data() | {"use_cache": False}
    torch.compiler.reset()
    fused.compile(backend="eager", fullgraph=True)
    with launches() as ran:
        loss = fused(**batch).loss
        loss.backward()
    expected = stock_step(stock, batch)
    del expected["output"]
    assert_same({"loss": loss.detach()} | {name: weight.grad for name, weight in fused.named_parameters()}, expected)
    assert (ran["norm_backward"], ran["head_backward"]) == (5, 1)
    assert ran["attention_backward"] == (2 if in_range("4.48") else 0)  # older attention classes slice the mask


def test_copies_are_patched_and_unpatching_leaves_nothing():
    model, batch = family("qwen2"), packed()
    before = step(model, batch), [set(vars(module)) for module in model.modules()]
    expected = step(fusedlm.patch_model(model), batch)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with launches() as ran:
            assert_same(step(twin, batch), expected, 0)
        assert_every_kernel_ran(ran)
    fusedlm.unpatch_model(model)
    assert [set(vars(module)) for module in model.modules()] == before[1]
    assert_same(step(model, batch), before[0], 0)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_padding_is_skipped_or_the_report_says_why_not(name, checkpointing):
    (stock, fused), batch = stock_and_fused(family(name)), plain(4, 24)
    mask = batch["attention_mask"] = (torch.arange(24) < torch.tensor([[24], [3], [9], [12]])).long()
    batch["labels"][mask == 0] = -100
    if checkpointing:
        fused.gradient_checkpointing_enable()
    with mock.patch.object(padding.Packing, "unpack", autospec=True, side_effect=padding.Packing.unpack) as unpack:
        assert_same(step(fused, batch), stock_step(stock, batch))
    report = fusedlm.report(fused)
    assert unpack.called != ("skip_padding" in report.declined | report.fallbacks)
    assert unpack.called or not in_range("4.52")
