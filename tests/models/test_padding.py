"""No work for padding: the layers see a packed batch, the head only live rows, and the results are stock's."""

import contextlib
import copy
import functools
import inspect
import pickle
from unittest import mock

import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, eager_twin, fused_layers, launches, step, stock_and_fused, to
from tiny import tiny
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.masking_utils import create_causal_mask
from zoo import SOFTCAPPED, WINDOWED, build, plain

import fusedlm
from fusedlm import _C
from fusedlm._hf import live_tokens
from fusedlm._hf.padding import packing
from fusedlm._hf.padding import stack as padding

pytestmark = pytest.mark.usefixtures("remembered_probes")
ROWS, LENGTH, REAL = 4, 24, 53
PACKED = (1, 56)  # the real tokens, rounded up
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


def padded(left_feeds_a_label=False):
    """A full row, then padding on the right, on the left, and in two holes and on the right."""
    batch, mask = plain(ROWS, LENGTH), torch.ones(ROWS, LENGTH, dtype=torch.long)
    mask[1, 7:] = mask[2, :15] = mask[3, 3:6] = mask[3, 9:11] = mask[3, 18:] = 0
    assert mask.sum() == REAL
    batch["labels"][mask == 0] = -100  # the token after a hole keeps its label, which the hole's last position feeds
    if not left_feeds_a_label:
        batch["labels"][2, 15] = -100
    return {**batch, "attention_mask": mask}


def only_real_tokens_feed_labels():
    batch = padded()
    batch["labels"][batch["attention_mask"].roll(1, -1) == 0] = -100
    return batch


def with_documents():
    batch = padded()
    batch["position_ids"] = (batch["attention_mask"].cumsum(-1) - 1).clamp(min=0) % 5
    return batch


@contextlib.contextmanager
def work():
    """The [batch, seq] of each layer's call, the rows that the head is given, and how often a batch is unpacked.

    What runs only because the skipped positions are read does not count.
    """
    seen = {"layers": [], "head": [], "unpacked": 0}
    call, loss, unpack = torch.nn.Module._call_impl, _C.head_forward, packing.Packing.unpack

    def calling(module, *args, **kwargs):
        if padding.spec_of(module):
            seen["layers"].append(tuple(args[0].shape[:2]))
        return call(module, *args, **kwargs)

    def scoring(*args, **kwargs):
        seen["head"].append(dict(*args, **kwargs)["hidden"].shape[:-1].numel())
        return loss(*args, **kwargs)

    def unpacking(packing, x):
        seen["unpacked"] += x.dim() == 3
        return unpack(packing, x)

    def completing(replay):
        before = copy.deepcopy(seen)
        try:
            return complete(replay)
        finally:
            seen.update(before)

    complete = padding.Replay.complete
    with (
        mock.patch.object(padding.Replay, "complete", completing),
        mock.patch.object(torch.nn.Module, "_call_impl", calling),
        mock.patch.object(_C, "head_forward", scoring),
        mock.patch.object(packing.Packing, "unpack", unpacking),
    ):
        yield seen


def reasons(model):
    return " ".join(fusedlm.report(model).fallbacks.get("skip_padding", ()))


MODELS = {"llama": {}, "qwen2": WINDOWED, "gpt2": {}, "gemma2": SOFTCAPPED, "mistral": {"sliding_window": 4}}


@pytest.mark.parametrize(
    ("data", "fuse_layers"), [(padded, True), (only_real_tokens_feed_labels, True), (padded, False)]
)
@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_is_packed_once(name, data, fuse_layers):
    (stock, fused), batch = stock_and_fused(build(name, **MODELS[name]), fuse_layers=fuse_layers), data()
    with work() as seen, launches() as ran:
        actual = step(fused, batch)
    assert fused_layers(ran) == 2 * fuse_layers
    assert_same(actual, step(stock, batch))
    assert seen["layers"] == [PACKED] * 2 and seen["unpacked"] == 1 and seen["head"][0] <= 56
    assert not reasons(fused)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["weights", "autocast"])
@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_sixteen_bits(name, autocast, device):
    model, batch = build(name, **MODELS[name]).bfloat16().float().to(device), padded()
    exact = step(eager_twin(model), batch)
    stock, fused = stock_and_fused(model if autocast else model.bfloat16())
    with work() as seen:
        actual = step(fused, batch, autocast=autocast)
    assert_as_accurate(actual, step(stock, batch, autocast=autocast), exact, torch.bfloat16)
    assert seen["layers"] == [PACKED] * 2


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
@pytest.mark.parametrize("data", [with_documents, lambda: padded(left_feeds_a_label=True)], ids=["documents", "left"])
def test_packing_changes_nothing_where_fusedlm_differs_from_eager(name, data):
    model, batch = build(name, **MODELS[name]), data()
    expected = step(fusedlm.patch_model(model, skip_padding=False), batch)
    with work() as seen:
        assert_same(step(fusedlm.patch_model(model), batch), expected)
    assert seen["layers"] == [PACKED] * 2


def test_a_length_that_needs_no_rounding_and_a_batch_with_nothing_in_it():
    stock, fused = stock_and_fused(build("llama"))
    mask = (torch.arange(LENGTH) < torch.tensor([[10], [0], [22], [0]])).long()
    batch = plain(ROWS, LENGTH) | {"attention_mask": mask, "num_items_in_batch": 5}
    batch["labels"][mask == 0] = -100
    with work() as seen:
        assert_same(step(fused, batch), step(stock, batch))
        empty = fusedlm.patch_model(fused)(
            batch["input_ids"], 0 * mask, labels=torch.full_like(mask, -100), num_items_in_batch=5
        )
    assert seen["layers"] == [(1, 32)] * 2 + [(1, 8)] * 2
    assert empty.loss == 0 and empty.logits.isfinite().all()


def test_masked_positions_with_labels_are_not_skipped():
    stock, fused = stock_and_fused(build("llama"))
    batch = plain(ROWS, LENGTH) | {"attention_mask": torch.ones(ROWS, LENGTH).tril(8)}
    with work() as seen:
        assert_same(step(fused, batch), step(stock, batch))
    assert seen["layers"] == [(ROWS, LENGTH)] * 2 and not reasons(fused)


def test_the_head_skips_prompts_in_any_model():
    stock, fused = stock_and_fused(build("mixtral", num_local_experts=2, output_hidden_states=True))
    for batch in (plain(ROWS, LENGTH), padded()):
        batch["labels"][:, :20] = -100
        with work() as seen:
            assert_same(step(fused, batch), step(stock, batch))
        assert seen["head"] == [16 if "attention_mask" not in batch else 8]
    assert reasons(fused) == "it was given `output_hidden_states`"


@pytest.mark.parametrize(("name", "auto"), [("bert", "AutoModelForMaskedLM"), ("t5", "AutoModelForSeq2SeqLM")])
def test_the_head_skips_rows_where_the_forward_takes_the_loss_itself(name, auto):
    (stock, fused), batch = stock_and_fused(tiny(name, getattr(transformers, auto))), plain(ROWS, LENGTH)
    batch["labels"] = batch["input_ids"].where(torch.arange(LENGTH) % 6 == 2, -100)
    with work() as seen:
        assert_same(step(fused, batch), step(stock, batch), floor=1e-6)
    assert seen["head"] == [16]


def test_nothing_is_skipped_if_the_forward_writes_to_the_labels_and_the_mask():
    class Filling(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels):
            logits = self.lm_head(self.model(input_ids, attention_mask.fill_(1))[0])
            loss = self.loss_function(logits, labels.clamp_(min=0), self.config.vocab_size)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    (stock, fused), batch = stock_and_fused(Filling(build("llama").config)), padded()
    assert_same(step(fused, copy.deepcopy(batch)), step(stock, batch))


def test_the_head_skips_nothing_if_the_forward_changes_the_labels():
    class Reversing(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = self.lm_head(self.model(input_ids)[0])
            loss = self.loss_function(logits, labels.flip(1), self.config.vocab_size)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    stock, fused = stock_and_fused(Reversing(build("llama").config))
    batch = plain(ROWS, LENGTH)
    batch["labels"][:, :12] = -100
    with work() as seen:
        assert_same(step(fused, batch), step(stock, batch))
    assert seen["head"] == [ROWS * LENGTH]


def test_other_ways_to_give_tokens_and_targets():
    (stock, fused), batch = stock_and_fused(build("gpt2")), padded()
    embeds = {"input_ids": None, "inputs_embeds": torch.randn(ROWS, LENGTH, 64), "token_type_ids": batch["input_ids"]}
    shifted = {"labels": batch["input_ids"], "shift_labels": batch["labels"].where(batch["attention_mask"] > 0, -100)}
    other_index = {"labels": batch["labels"].clamp(min=0), "ignore_index": 0}
    for change in (embeds, shifted, other_index):
        with work() as seen:
            assert_same(step(fusedlm.patch_model(fused), batch | change), step(stock, batch | change))
        assert seen["layers"] == [PACKED] * 2


def test_a_loss_from_the_logits_and_log_probs():
    (stock, fused), batch = stock_and_fused(build("llama")), padded()
    real, target = batch["attention_mask"].bool(), batch["labels"].roll(-1, 1)

    def loss(output):
        return output.loss + output.logits[real].square().mean()

    with work() as seen:
        assert_same(step(fused, batch, loss), step(stock, batch, loss))
        log_probs = fusedlm.patch_model(fused)(**batch, return_log_probs=True).log_probs
    expected = -torch.nn.functional.cross_entropy(stock(**batch).logits.mT, target, reduction="none")
    assert_same(log_probs[:, :-1], expected[:, :-1])
    assert seen["layers"] == [PACKED] * 4


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_the_returned_cache_can_be_continued(name):
    (stock, fused), batch = stock_and_fused(build(name, **MODELS[name])), padded()
    more = torch.cat((batch["attention_mask"], torch.ones(ROWS, 2, dtype=torch.long)), 1)
    results = []
    for model in (fused, stock):
        with work() as seen:
            (cache,) = (value for value in model(**batch).values() if isinstance(value, transformers.Cache))
        assert model is stock or seen["layers"] == [PACKED] * 2
        continued = {"input_ids": batch["input_ids"][:, :2], "attention_mask": more, CACHE: cache}
        results.append(step(model, continued, lambda output: output.logits.square().mean()))
    assert_same(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    (stock, fused), batch = stock_and_fused(build("qwen2", **WINDOWED)), padded()
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with work() as seen, launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert ran["mlp_half_backward"] == 2 and set(seen["layers"]) == {PACKED} and seen["unpacked"] == 1


def test_layers_in_torchs_checkpoint_wrapper():
    (stock, fused), batch = stock_and_fused(build("llama", use_cache=False)), padded()
    for model in (stock, fused):
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    with work() as seen:
        assert_same(step(fused, batch), step(stock, batch))
    assert set(seen["layers"]) == {PACKED}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation(mode):
    stock, fused = stock_and_fused(build("gpt2").eval())
    with mode():
        batch = padded()
        with work() as seen:
            actual = fused(**batch)
        expected, real = stock(**batch), batch["attention_mask"].bool()
        assert_same(actual.loss, expected.loss)
        assert_same(actual.logits[real], expected.logits[real])
    assert seen["layers"] == [PACKED] * 2 and seen["unpacked"] == 1


def test_a_projection_that_may_mix_tokens_is_given_the_padded_batch():
    class Centring(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(1, keepdim=True))

    model, batch = build("llama"), padded()
    model.model.layers[1].mlp.up_proj.__class__ = Centring
    stock, fused = stock_and_fused(model)
    batch["attention_mask"][2], batch["labels"][2, :16] = 1, -100  # rows of padding that see no key differ from eager
    assert_same(step(fused, batch), step(stock, batch))
    assert "Centring, which may mix tokens" in reasons(fused)


@pytest.mark.parametrize("kept", [0, 1])
def test_layers_that_are_removed_after_patching(kept):
    (stock, fused), batch = stock_and_fused(build("llama")), only_real_tokens_feed_labels()
    for model in (stock, fused):
        model.model.layers = model.model.layers[:kept]
    with work() as seen:
        assert_same(step(fused, batch), step(stock, batch))
    assert seen["layers"] == [PACKED] * kept


def test_batches_with_and_without_padding_take_turns():
    fused, full = (
        fusedlm.patch_model(build("llama")),
        plain(ROWS, LENGTH) | {"attention_mask": torch.ones(ROWS, LENGTH)},
    )
    with work() as seen:
        for batch in (full, padded(), padded(), full):
            fused(**batch)
    assert seen["layers"][::2] == [(ROWS, LENGTH), PACKED, PACKED, (ROWS, LENGTH)]
    for batch in (padded(), full, full, padded()):
        fused(**batch, output_hidden_states=True)
    assert fusedlm.report(fused).fallbacks["skip_padding"] == {"it was given `output_hidden_states`": 2}


def test_a_traced_graph_serves_other_padding():
    (stock, fused), batch = stock_and_fused(build("llama", num_hidden_layers=1, use_cache=False)), padded()
    other = plain(ROWS, LENGTH) | {"attention_mask": torch.ones_like(batch["attention_mask"])}
    with torch.no_grad():
        graph = make_fx(lambda batch: fused(**batch).loss)(batch)
        assert_same(graph(other), stock(**other).loss)


def test_compiled_code_reads_nothing(monkeypatch):
    (stock, fused), batch = stock_and_fused(build("llama", num_hidden_layers=1)), padded()
    monkeypatch.setattr(live_tokens, "LiveTokens", None)
    assert_same(torch.compile(fused, backend="eager", fullgraph=True)(**batch).loss, stock(**batch).loss)


@pytest.mark.parametrize("method", ["lora", "prompt"])
def test_peft(method):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    stock = peft.get_peft_model(build("llama"), lora if method == "lora" else prompt)
    fused, batch = fusedlm.patch_model(copy.deepcopy(stock)), padded()
    batch["labels"][:, 0] = -100
    with work() as seen, launches() as ran:
        actual, expected = step(fused, batch), step(stock, batch)
    assert fused_layers(ran) == 2
    assert_same(actual | {"output": actual["output"][0]}, expected | {"output": expected["output"][0]})
    assert [rows for rows, _ in seen["layers"]] == [1, 1]


def test_a_stack_that_works_between_its_layers():
    class Stack(transformers.LlamaModel):
        def forward(self, input_ids, attention_mask, **kwargs):
            x = self.embed_tokens(input_ids)
            mask = create_causal_mask(
                config=self.config, inputs_embeds=x, attention_mask=attention_mask, **{CACHE: None}
            )
            tables = self.rotary_emb(x, torch.arange(LENGTH)[None])
            for layer in self.layers:
                x = layer(x, attention_mask=mask, position_embeddings=tables)
                x += torch.arange(LENGTH).cos()[:, None]
            return transformers.modeling_outputs.BaseModelOutputWithPast(self.norm(x))

    model, batch = build("llama"), padded()
    model.model.__class__ = Stack
    stock, fused = stock_and_fused(model)
    with work() as seen:
        assert_same(step(fused, batch), step(stock, batch))
        fused(**batch)
    assert seen["layers"] == [PACKED] + [(ROWS, LENGTH)] * 4 and "reads the hidden states" in reasons(fused)


def test_what_would_notice_is_given_the_padded_batch():
    (stock, fused), batch = stock_and_fused(build("llama")), padded()
    fused.set_attn_implementation("eager")
    with work() as seen:
        for option in ("output_hidden_states", "output_attentions"):
            assert_same(step(fusedlm.patch_model(fused), batch | {option: True}), step(stock, batch))
            assert option in reasons(fused)
        with fused.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None):
            fused(**batch)
        fused(**batch | {"labels": batch["labels"][:, -4:]}, logits_to_keep=4)
        fused(batch["input_ids"], batch["attention_mask"])
        assert set(seen["layers"]) == {(ROWS, LENGTH)} and "hooks" in reasons(fused)
        pickle.loads(pickle.dumps(fused := fusedlm.patch_model(build("llama"))))(**batch)
        assert seen["layers"][-1] == PACKED
        fused.loss_function = lambda logits, **_: logits.mean()
        fused(**batch)
        assert seen["layers"][-1] == (ROWS, LENGTH)


@pytest.mark.parametrize("name", ["model", "model.norm", "model.embed_tokens"])
def test_a_hook_reads_stocks_values_at_padding(name):
    (stock, fused), batch, outputs = stock_and_fused(build("llama")), padded(), []
    for model in (stock, fused):
        model.get_submodule(name).register_forward_hook(lambda _, __, y: outputs.append(y[0] if name == "model" else y))
        with work() as seen:
            model(**batch)
    torch.testing.assert_close(outputs[1][1], outputs[0][1])  # the row that is padded on the right
    is_early = name == "model.embed_tokens"
    assert (seen["layers"] == [PACKED] * 2) == is_early and ("hooks" in reasons(fused)) != is_early


def test_fewer_layers_than_the_list_holds():
    (stock, fused), batch = stock_and_fused(build("llama")), padded()
    stock.config.num_hidden_layers = fused.config.num_hidden_layers = 1
    with work() as seen:
        assert_same(step(fused, batch), step(stock, batch))
    assert seen["layers"] == [PACKED] and not fusedlm.report(fused).fallbacks


def test_hooks_that_transformers_leaves_behind_do_not_count():
    fused, batch = fusedlm.patch_model(build("llama")), padded()
    fused(**batch, output_hidden_states=True)
    with work() as seen:
        fused(**batch)
    assert seen["layers"] == [PACKED] * 2


def test_another_librarys_attention_is_given_the_padded_batch(monkeypatch):
    fused, table = fusedlm.patch_model(build("llama")), transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa = table["sdpa"]
    monkeypatch.setitem(table._global_mapping, "sdpa", lambda *args, **kwargs: sdpa(*args, **kwargs))
    with work() as seen:
        fused(**padded())
    assert seen["layers"] == [(ROWS, LENGTH)] * 2 and "sdpa" in reasons(fused)


def _with_another_mask(model, batch):
    hook = lambda _, args, given: (args, given | {"attention_mask": given["attention_mask"].clone()})  # noqa: E731
    model.model.register_forward_pre_hook(hook, with_kwargs=True)


def _with_a_full_mask(model, batch):
    hidden = ~(batch["attention_mask"].bool()[:, None, None] & torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril())
    batch["attention_mask"] = hidden * -1e9


UNINDEXED = {
    "the model has a custom loss function": lambda model, _: setattr(
        model, "loss_function", lambda **_: torch.ones(())
    ),
    "it was given `logits_to_keep`": lambda _, batch: batch.update(logits_to_keep=LENGTH),
    "its mask is not a 2-D tensor": _with_a_full_mask,
    "its layers are given another mask than its caller's": _with_another_mask,
}


@pytest.mark.parametrize("reason", UNINDEXED)
def test_padding_that_cannot_be_found_has_its_reason(reason):
    fused, batch = fusedlm.patch_model(build("llama")), padded()
    UNINDEXED[reason](fused, batch)
    with work() as seen:
        fused(**batch)
    assert seen["layers"] == [(ROWS, LENGTH)] * 2 and reasons(fused) == reason


def test_a_loss_that_is_not_fused_is_the_reason_for_the_padding():
    model = build("llama")
    model.loss_function = lambda **_: torch.ones(())
    assert fusedlm.report(fusedlm.patch_model(model)).declined["skip_padding"] == {"its loss is not fused"}


def test_switched_off_nothing_is_read(monkeypatch):
    monkeypatch.setattr(live_tokens, "LiveTokens", None)
    fused = fusedlm.patch_model(build("llama"), skip_padding=False)
    with work() as seen:
        fused(**padded())
    assert seen == {"layers": [(ROWS, LENGTH)] * 2, "head": [ROWS * LENGTH], "unpacked": 0}
    assert fusedlm.report(fused).declined == {"skip_padding": {"switched off"}}


@pytest.mark.parametrize("on_host", [False, True])
def test_the_host_waits_once_at_most(gpu, on_host):
    fused, batch = fusedlm.patch_model(build("qwen2", **WINDOWED).to(gpu, torch.bfloat16)), padded()
    inputs = to(gpu, batch) | ({name: batch[name] for name in ("labels", "attention_mask")} if on_host else {})
    expected = fused(**to(gpu, batch)).loss
    with mock.patch.object(
        torch.cuda.Event, "synchronize", autospec=True, side_effect=torch.cuda.Event.synchronize
    ) as wait:
        torch.cuda.set_sync_debug_mode("default" if on_host else "error")  # transformers' own uploads block
        try:
            with work() as seen:
                loss = fused(**inputs, use_cache=False).loss
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert wait.call_count == (not on_host) and seen["layers"] == [PACKED] * 2
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("is_large", [False, True])
def test_without_a_mask_the_host_waits_only_for_a_large_head_once_every_layer_is_queued(gpu, is_large, monkeypatch):
    fused, batch = fusedlm.patch_model(build("llama").to(gpu, torch.bfloat16)), to(gpu, plain(ROWS, LENGTH))
    if is_large:
        monkeypatch.setattr(live_tokens, "_LEAST_GPU_HEAD", ROWS * LENGTH * fused.lm_head.weight.numel())
    with work() as seen, mock.patch.object(torch.cuda.Event, "synchronize", autospec=True) as wait:
        wait.side_effect = lambda event: (seen["layers"].append("wait"), torch.cuda.synchronize())
        fused(**batch)
    assert seen["layers"] == [(ROWS, LENGTH)] * 2 + ["wait"] * is_large


def test_the_live_token_index_waits_for_a_batch_that_is_still_being_written(gpu):
    fused, batch = fusedlm.patch_model(build("llama").to(gpu, torch.bfloat16)), to(gpu, padded())
    expected, late = fused(**batch).loss, {name: torch.zeros_like(tensor) for name, tensor in batch.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), work() as seen:
        torch.cuda._sleep(10**8)
        loss = fused(**{name: late[name].copy_(tensor) for name, tensor in batch.items()}).loss
    torch.cuda.synchronize()
    assert seen["layers"] == [PACKED] * 2 and loss == expected


@pytest.mark.caching
def test_a_cuda_graph_serves_other_padding(gpu):
    fused, batch = fusedlm.patch_model(build("llama").to(gpu, torch.bfloat16)), to(gpu, padded())
    graph, other = torch.cuda.CUDAGraph(), to(gpu, plain(ROWS, LENGTH) | {"attention_mask": torch.ones(ROWS, LENGTH)})
    with torch.no_grad():
        expected = fused(**other).loss
        with torch.cuda.graph(graph):
            loss = fused(**batch, use_cache=False).loss
    for name, tensor in batch.items():
        tensor.copy_(other[name])
    graph.replay()
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)


def test_float32_on_a_gpu_is_not_packed(gpu):
    fused = fusedlm.patch_model(build("llama").to(gpu))
    fused(**to(gpu, padded()))
    assert "float32 attention" in reasons(fused)


def test_a_deep_stack_with_lora_on_every_linear():
    peft = pytest.importorskip("peft")
    model = fusedlm.patch_model(build("llama", num_hidden_layers=48))
    with work() as seen:
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))(**padded())
    assert seen["layers"] == [PACKED] * 48


@pytest.mark.parametrize("path", ["layers.0", "layers.0.mlp", "layers.1.self_attn", "layers.1.input_layernorm", "norm"])
def test_a_forward_that_is_wrapped_after_patching_sees_the_padded_batch(path):
    (stock, fused), batch, seen = stock_and_fused(build("llama")), padded(), []
    stock.set_attn_implementation("sdpa")  # whose queries with no key get zeros
    fused(**batch)

    def capture(forward, *args, **kwargs):
        seen.append((args[0] if args else kwargs["hidden_states"]).detach())
        return forward(*args, **kwargs)

    for model in (fused, stock):
        module = model.model.get_submodule(path)
        module.forward = functools.partial(capture, module.forward)
        model(**batch)
    assert_same(*seen)
