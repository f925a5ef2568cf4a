"""Gated delta nets: as halves, and as stock modules whose convolution and rule are fused."""

import contextlib
import copy
import functools
import pickle
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from parity import assert_as_accurate, assert_same, launches, step, stock_and_fused, to
from tiny import hybrid, nets_of, tiny
from zoo import left_padded, packed, padded, plain

import fusedlm
from fusedlm._hf.layers import decoder
from fusedlm._hf.leaves import delta_net

pytestmark = pytest.mark.usefixtures("remembered_probes")
each_family = pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "olmo_hybrid"])
each_depth = pytest.mark.parametrize("fuse_layers", [True, False], ids=["half", "leaf"])
KERNELS = "conv_forward", "conv_backward", "delta_rule_forward", "delta_rule_backward"


def conv_inputs(monkeypatch):
    """A list that gets the [rows, tokens] of each call of the convolution, in the leaf or in a half."""
    seen = []

    def spy(function, x, *args, **kwargs):
        seen.append(tuple(x.shape[:2]))
        return function(x, *args, **kwargs)

    for home, name in ((delta_net, "causal_conv1d"), (decoder, "_delta_net_inputs")):
        monkeypatch.setattr(home, name, functools.partial(spy, getattr(home, name)))
    return seen


def padded_at_the_ends():
    batch = plain(3, 40) | {"attention_mask": torch.ones(3, 40, dtype=torch.long), "use_cache": False}
    batch["attention_mask"][1, :17] = batch["attention_mask"][2, 9:] = batch["attention_mask"][2, :2] = 0
    batch["labels"][(batch["attention_mask"] == 0) | (batch["attention_mask"].roll(1, 1) == 0)] = -100
    return batch


def long_documents():
    """They start on both sides of a chunk's edge."""
    positions = torch.cat([torch.arange(length) for length in (63, 1, 2, 30, 50, 3, 43)]).view(2, -1)
    batch = plain(*positions.shape) | {"position_ids": positions, "use_cache": False}
    batch["labels"][positions == 0] = -100
    return batch


def each_alone(model, batch):
    """`step`, with a call for each document."""
    count, logits, loss = int(batch["labels"][:, 1:].ne(-100).sum()), [], 0
    model.zero_grad()
    for row, positions in enumerate(batch["position_ids"]):
        starts = positions.eq(0).nonzero()[1:, 0].tolist()
        for ids, labels in zip(*(batch[n][row].tensor_split(starts) for n in ("input_ids", "labels")), strict=True):
            output = model(ids[None], labels=labels[None], num_items_in_batch=count)
            logits, loss = [*logits, output.logits[0].detach()], loss + output.loss
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"loss": loss.detach(), "output": torch.cat(logits).view(*batch["labels"].shape, -1), **gradients}


@each_family
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_step_runs_the_kernels(model_type, use_cache):
    (stock, fused), batch = stock_and_fused(hybrid(model_type)), plain(length=70) | {"use_cache": use_cache}
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    report, nets = fusedlm.report(fused), len(nets_of(fused))
    assert nets and [ran[kernel] for kernel in KERNELS] == [nets] * 4
    assert report.fused_calls["delta_rule"] == report.fused_calls["causal_conv1d"] == nets
    assert ran["deltanet_half_backward"] == (0 if use_cache else nets)


def test_every_half_of_a_vision_models_text_is_in_c():
    stock, fused = stock_and_fused(tiny("qwen3_5", transformers.AutoModelForImageTextToText))
    batch = padded_at_the_ends()
    batch["input_ids"] = batch["input_ids"].clamp(min=8)  # the lowest ids stand for images
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert [ran[f"{core}_half_backward"] for core in ("deltanet", "attention", "mlp")] == [1, 1, 2]


@pytest.mark.parametrize("part", ["", ".conv1d", ".norm", ".in_proj_z"])
def test_a_hook_in_a_net_leaves_the_mlp_in_c(part):
    (stock, fused), batch = stock_and_fused(hybrid()), plain() | {"use_cache": False}
    for model in (stock, fused):
        model.get_submodule(f"model.layers.0.linear_attn{part}").register_forward_hook(lambda _, __, y: 2 * y)
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert (ran["deltanet_half_backward"], ran["delta_rule_backward"], ran["mlp_half_backward"]) == (0, 1, 2)


def test_a_weight_that_is_replaced_is_read():
    (stock, fused), batch = stock_and_fused(hybrid()), plain() | {"use_cache": False}
    step(fused, batch)
    for net in (*nets_of(stock), *nets_of(fused)):
        net.A_log, net.conv1d.weight = (torch.nn.Parameter(-x.detach()) for x in (net.A_log, net.conv1d.weight))
    assert_same(step(fused, batch), step(stock, batch))


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("use_cache", [False, True], ids=["half", "leaf"])
def test_bfloat16(device, autocast, use_cache):
    exact, batch = hybrid().to(device), plain(length=70) | {"use_cache": use_cache}
    stock, fused = stock_and_fused(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16))
    with launches() as ran:
        results = [step(model, batch, autocast=torch.bfloat16 if autocast else None) for model in (fused, stock)]
    assert_as_accurate(*results, step(exact, batch), torch.bfloat16)
    assert ran["delta_rule_backward"]


@each_family
@pytest.mark.parametrize("data", [long_documents, padded_at_the_ends])
def test_documents_and_padding_on_a_gpu(gpu, model_type, data):
    exact, run = hybrid(model_type).to(gpu), each_alone if data is long_documents else step
    (stock, fused), batch = stock_and_fused(copy.deepcopy(exact).bfloat16()), to(gpu, data())
    with launches() as ran:
        actual = step(fused, batch)
    assert_as_accurate(actual, run(stock, batch), run(exact, batch), torch.bfloat16)
    assert ran["deltanet_half_backward"] == len(nets_of(fused))
    assert data is long_documents or fusedlm.report(fused).fused_calls["skip_padding"]


@pytest.mark.parametrize("data", [packed, padded_at_the_ends])
def test_float32_on_a_gpu_keeps_transformers_chunks(gpu, data):
    (stock, fused), batch = stock_and_fused(hybrid().to(gpu)), to(gpu, data())
    with launches() as ran:
        actual = step(fused, batch)
    assert_same(actual, (each_alone if data is packed else step)(stock, batch), tolerance=1e-3)
    assert set(fusedlm.report(fused).fallbacks["delta_rule"]) == {
        "a GPU's delta rule is fast only in bfloat16 or float16"
    }
    assert ran["conv_backward"] and not ran["delta_rule_backward"]


@pytest.mark.parametrize("dims", [(128, 128), (96, 192), (136, 128), (12, 16), (16, 12)], ids=str)
def test_which_heads_are_slow_on_a_gpu(dims):
    x = SimpleNamespace(is_cuda=True, dtype=torch.bfloat16)
    reason = "a GPU's delta rule is fast only for heads of a multiple of 8, with keys up to 128"
    expected = None if dims in ((128, 128), (96, 192)) else reason
    traced = torch.compile(lambda q: delta_net.slow_rule(x, *q.shape), backend="eager", fullgraph=True, dynamic=True)
    assert delta_net.slow_rule(x, *dims) == traced(torch.empty(dims)) == expected


@each_family
@each_depth
def test_packed_documents_take_one_call(model_type, fuse_layers):
    (stock, fused), batch = stock_and_fused(hybrid(model_type), fuse_layers=fuse_layers), packed()
    with launches() as ran:
        assert_same(step(fused, batch), each_alone(stock, batch))
    assert [ran[kernel] for kernel in KERNELS] == [len(nets_of(fused))] * 4


@each_depth
def test_a_flattening_collators_other_keywords(fuse_layers):
    stock, fused = stock_and_fused(hybrid(), fuse_layers=fuse_layers)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": plain(1, length)["input_ids"][0].tolist()} for length in (7, 1, 40, 2)])
    assert_same(step(fused, batch), each_alone(stock, batch))


@each_family
def test_padding_at_either_end_never_reaches_the_kernels(model_type, monkeypatch):
    (stock, fused), batch = stock_and_fused(hybrid(model_type)), padded_at_the_ends()
    seen = conv_inputs(monkeypatch)
    assert_same(step(fused, batch), step(stock, batch))
    assert seen[0] == (1, 72)


def test_nan_stays_in_its_row_when_padding_is_skipped(device):
    model, batch = hybrid().to(device, torch.bfloat16), to(device, padded_at_the_ends())
    fused = fusedlm.patch_model(model)
    batch["input_ids"] = batch["input_ids"].clamp(min=2)
    batch["input_ids"][1, 30], model.get_input_embeddings().weight.data[1] = 1, torch.nan
    logits = fused(**batch).logits
    assert logits[:, [8, 35, 8]].isnan().any(2).diagonal().tolist() == [False, True, False]
    assert fusedlm.report(fused).fused_calls["skip_padding"]


def test_a_label_on_a_rows_first_token_and_the_logits_at_padding():
    (stock, fused), batch = stock_and_fused(hybrid()), padded_at_the_ends()
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    stock.set_attn_implementation("sdpa")  # whose queries with no key get zeros
    actual, expected = fused(**batch), stock(**batch)
    assert fusedlm.report(fused).skipped["skip_padding"] > 0.3
    assert_same({"loss": actual.loss, "all": actual.logits}, {"loss": expected.loss, "all": expected.logits})


@pytest.mark.parametrize("cause", ["a hole", "a cache", "an adapter's bias"])
def test_where_masked_tokens_count_the_net_gets_the_padded_batch(cause, monkeypatch):
    model, batch = hybrid(), padded() | {"use_cache": False} if cause == "a hole" else padded_at_the_ends()
    batch["use_cache"] = cause == "a cache"
    if cause == "an adapter's bias":
        adapter = peft.LoraConfig(target_modules=["in_proj_qkv"], lora_bias=True, init_lora_weights=False)
        model = peft.get_peft_model(model, adapter)
    (stock, fused), seen = stock_and_fused(model), conv_inputs(monkeypatch)
    assert_same(step(fused, batch), step(stock, batch))
    assert seen[0] == batch["labels"].shape and fusedlm.report(fused).fused_calls["skip_padding"]


@pytest.mark.parametrize("path", ["model.layers.0", "model.layers.0.linear_attn"])
def test_a_wrapper_that_drops_keywords_does_not_join_rows(path):
    (stock, fused), batch = stock_and_fused(hybrid()), padded_at_the_ends()

    def without_keywords(forward, *args, **kwargs):
        kept = ("hidden_states", "position_embeddings", "attention_mask")
        return forward(*args, **{name: kwargs[name] for name in kept if name in kwargs})

    for module in (stock.get_submodule(path), fused.get_submodule(path)):
        module.forward = functools.partial(without_keywords, module.forward)
    assert_same(step(fused, batch), step(stock, batch))


@pytest.mark.parametrize("name", ["seq_idx", "cu_seq_lens_q"])
def test_boundaries_without_positions_reach_transformers_functions(name):
    fused, batch = fusedlm.patch_model(hybrid()), padded_at_the_ends()
    batch[name] = torch.zeros(3, 40, dtype=torch.int32) if name == "seq_idx" else torch.tensor([0, 9, 40])
    with contextlib.suppress(ValueError):  # newer releases refuse them without flash-linear-attention
        fused(**batch)
    assert f"it was given `{name}`, but no position_ids that restart" in str(fusedlm.report(fused))


def test_the_gradient_of_a_float_mask():
    batch, gradients = padded_at_the_ends(), []
    for model in stock_and_fused(hybrid()):
        mask = batch["attention_mask"].float().requires_grad_()
        gradients += torch.autograd.grad(model(**batch | {"attention_mask": mask}).loss, mask)
    assert_same(*gradients)


def test_packed_rows_with_padding():
    (stock, fused), batch = stock_and_fused(hybrid()), packed()
    expected = each_alone(stock, batch)
    pad = functools.partial(torch.nn.functional.pad, pad=(5, 8))
    batch |= {name: pad(batch[name]) for name in ("input_ids", "position_ids")}
    batch |= {"attention_mask": pad(torch.ones_like(batch["labels"])), "labels": pad(batch["labels"], value=-100)}
    assert_same(step(fused, batch), expected | {"output": expected["output"].flatten(0, 1)})
    assert fusedlm.report(fused).fused_calls["skip_padding"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("data", [packed, padded_at_the_ends])
def test_lora_under_checkpointing(data, reentrant):
    adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    (stock, fused), batch = stock_and_fused(peft.get_peft_model(hybrid(), adapter).train()), data()
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(fused, batch), (each_alone if data is packed else step)(stock, batch))
    assert not fusedlm.report(fused).fallbacks.keys() & {"delta_rule", "causal_conv1d", "layer"}


@each_family
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generation(model_type, options):
    stock, fused = stock_and_fused(hybrid(model_type).eval())
    prompt = {"input_ids": plain(1, 4)["input_ids"].repeat(1, 3)} if "prompt_lookup_num_tokens" in options else None
    call = (prompt or left_padded()) | {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    try:
        expected = stock.generate(**call, **options)
    except ValueError:
        pytest.skip("this release of transformers cannot roll a recurrent state back")
    actual = fused.generate(**call, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    assert not fusedlm.report(fused).fallbacks.keys() & {"delta_rule", "causal_conv1d"}


def test_stock_and_fused_continue_each_others_cache():
    (stock, fused), ids = stock_and_fused(hybrid().eval()), plain(2, 45)["input_ids"]
    cache, pieces = transformers.DynamicCache(config=stock.config), []
    with torch.no_grad(), launches() as ran:
        for model, piece in zip((fused, stock, fused, fused, stock), ids.split([2, 3, 1, 38, 1], 1), strict=True):
            pieces.append(model(piece, past_key_values=cache).logits)
        assert_same(torch.cat(pieces, 1), stock(ids).logits)
    assert ran["deltanet_half_forward"] == 3 * len(nets_of(fused))


@torch.no_grad()
def read_in_pieces(model, ids, mask, lengths, cache=None, autocast=False):
    """The logits and the states after each piece, and all else that the nets' entries then hold."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    values, rest, end = {}, [], 0
    for piece in ids.split(lengths, 1):
        end += piece.size(1)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
            logits = model(piece, attention_mask=mask[:, :end], past_key_values=cache).logits
        values[f"logits {end}"] = logits[mask[:, end - piece.size(1) : end].bool()].float()
        for slot in (net.layer_idx for net in nets_of(model)):
            held = dict(vars(cache.layers[slot]))
            for name in ("conv_states", "recurrent_states"):
                values[f"{name} {slot} {end}"] = (state := held[name][0]).float().clone()
                held[name] = state.shape, state.dtype, state.device
            rest.append(repr(held))
    return values, rest


def masked_prompts(length, device="cpu"):
    """Padding on the left, a hole, and padding on the right."""
    ids = plain(3, length)["input_ids"].to(device)
    mask = torch.ones_like(ids)
    mask[0, : length // 4] = mask[1, length // 2] = mask[2, -1] = 0
    return ids, mask


@each_family
@pytest.mark.parametrize("lengths", [[70], [2, 1, 4, 66, 1]], ids=str)
def test_a_half_leaves_the_cache_as_stock_does(model_type, lengths):
    (stock, fused), batch = stock_and_fused(hybrid(model_type).eval()), masked_prompts(sum(lengths))
    with launches() as ran:
        actual, our_rest = read_in_pieces(fused, *batch, lengths)
    expected, rest = read_in_pieces(stock, *batch, lengths)
    assert_same(actual, expected)
    assert our_rest == rest and ran["deltanet_half_forward"] == len(lengths) * len(nets_of(fused))


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("dim", [16, 128])
def test_a_half_fills_and_continues_a_cache_in_bfloat16(device, autocast, dim):
    exact = hybrid(linear_key_head_dim=dim, linear_value_head_dim=dim).eval().bfloat16().to(device, torch.float32)
    stock, fused = stock_and_fused(copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16))
    call = *masked_prompts(140, device), [70, 2, 68]
    with launches() as ran:
        actual, our_rest = read_in_pieces(fused, *call, autocast=autocast)
    expected, rest = read_in_pieces(stock, *call, autocast=autocast)
    assert_as_accurate(actual, expected, read_in_pieces(exact, *call)[0], torch.bfloat16)
    assert our_rest == rest and ran["deltanet_half_forward"] == 3 * len(nets_of(fused))


def test_a_cache_that_was_reset_keeps_its_tensors():
    (stock, fused), batch = stock_and_fused(hybrid().eval()), masked_prompts(9)
    cache = transformers.DynamicCache(config=stock.config)
    read_in_pieces(fused, *masked_prompts(5), [5], cache)
    cache.layers[0].reset()
    cache.layers[1:], state = transformers.DynamicCache(config=stock.config).layers[1:], cache.layers[0].conv_states[0]
    assert_same(read_in_pieces(fused, *batch, [9], cache)[0], read_in_pieces(stock, *batch, [9])[0])
    assert cache.layers[0].conv_states[0] is state


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        ("record", "its cache does more than hold the last states"),
        ("method", "other code has replaced its cache's `update_recurrent_state`"),
        ("subclass", "its cache has a Entry"),
        ("dtype", "its cache's states have another shape, dtype or device"),
    ],
)
def test_an_unusual_cache_is_left_to_the_leaf(cause, reason):
    (stock, fused), (ids, mask), results = stock_and_fused(hybrid().eval()), masked_prompts(9), []
    for model in (stock, fused):
        cache = transformers.DynamicCache(config=stock.config)
        read_in_pieces(stock, ids[:, :4], mask, [4], cache)
        entry = cache.layers[0]
        if cause == "record":
            entry.activate_past_recording()
        elif cause == "method":
            entry.update_recurrent_state = lambda state, *_, entry=entry, **__: entry.recurrent_states[0].add_(state)
        elif cause == "subclass":
            entry.__class__ = type("Entry", (type(entry),), {"_layer_type": None, "layer_type": None})
        elif cause == "dtype":
            entry.recurrent_states[0] = entry.recurrent_states[0].bfloat16()
        with torch.no_grad(), launches() as ran:
            logits = model(ids[:, 4:], past_key_values=cache).logits
        results.append({"logits": logits, "conv": entry.conv_states[0], "rule": entry.recurrent_states[0].float()})
    assert_same(*results)
    assert reason in fusedlm.report(fused).fallbacks["layer"]
    assert (ran["deltanet_half_forward"], ran["delta_rule_forward"]) == (0, 1)


@each_depth
def test_one_graph(fuse_layers):
    stock, fused = stock_and_fused(hybrid(), fuse_layers=fuse_layers)
    batch = plain() | {"use_cache": False, "skip_logits": False}
    torch.compiler.reset()
    fused.compile(fullgraph=True, backend="aot_eager")
    with launches() as ran:
        actual = step(fused, batch)
    del batch["skip_logits"]
    assert_same(actual, step(stock, batch))
    assert ran["delta_rule_backward"] == len(nets_of(fused))


def test_a_compiled_call_fills_the_cache_through_the_leaf():
    (stock, fused), ids = stock_and_fused(hybrid().eval()), plain(2, 9)["input_ids"]
    cache = transformers.DynamicCache(config=stock.config)
    torch.compiler.reset()
    fused.compile(fullgraph=True, backend="aot_eager")
    with torch.no_grad(), launches() as ran:
        pieces = fused(ids[:, :5], past_key_values=cache).logits, stock(ids[:, 5:], past_key_values=cache).logits
        assert_same(torch.cat(pieces, 1), stock(ids).logits)
    assert (ran["deltanet_half_forward"], ran["delta_rule_forward"]) == (0, 1)


def test_copies():
    (stock, fused), batch = stock_and_fused(hybrid()), packed()
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_same(step(twin, batch), each_alone(stock, batch))
        assert fusedlm.report(twin).fused_calls["delta_rule"]


def test_the_switch():
    (stock, fused), batch = stock_and_fused(hybrid(), delta_rule=False), packed()
    with launches() as ran:
        assert_same(step(fused, batch), each_alone(stock, batch))
    assert not any(map(ran.get, KERNELS)) and fusedlm.report(fused).declined["delta_rule"] == {"switched off"}


@pytest.mark.parametrize(
    ("settings", "operation"), [({"hidden_act": "gelu"}, None), ({"linear_conv_kernel_dim": 5}, "causal_conv1d")]
)
def test_other_convolutions(settings, operation):
    (stock, fused), batch = stock_and_fused(hybrid(**settings)), packed()
    assert_same(step(fused, batch), each_alone(stock, batch))
    assert fusedlm.report(fused).fallbacks.keys() & {"delta_rule", "causal_conv1d"} == {operation} - {None}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["torch_chunk_gated_delta_rule", "causal_conv1d_fn", "l2norm"])
def test_a_replaced_function_takes_effect(name, when, monkeypatch):
    model, batch = hybrid(), padded_at_the_ends()
    models, home = stock_and_fused(model) if when == "after" else None, sys.modules[type(model).__module__]
    original = getattr(home, name)

    @functools.wraps(original)
    def shifted(x, *args, **kwargs):
        return original(x + 0.25, *args, **kwargs)

    monkeypatch.setattr(home, name, shifted)
    stock, fused = models or stock_and_fused(model)
    with launches() as ran:
        assert_same(step(fused, batch), step(stock, batch))
    assert not ran["delta_rule_forward"]


def test_a_net_that_also_shifts_tokens_is_declined(monkeypatch):
    model = hybrid()
    home = sys.modules[type(model).__module__]
    monkeypatch.setattr(home, "apply_mask_to_padding_states", lambda x, mask: x + x.roll(1, 1))
    (reason,) = fusedlm.report(fusedlm.patch_model(model)).declined["delta_rule"]
    assert "mixes tokens outside its convolution and its rule" in reason


def test_the_loss_curve_under_trainer(device, tmp_path):
    """On a GPU, under bfloat16 autocast."""
    on_gpu = device.type == "cuda"
    rows = [{"input_ids": plain(1, length)["input_ids"][0]} for length in torch.randint(5, 70, (24,)).tolist()]

    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": ids.where(ids != 0, -100)}

    def curve(model):
        settings = {"per_device_train_batch_size": 4, "learning_rate": 2e-3, "logging_steps": 1, "bf16": on_gpu}
        settings["use_cpu"] = not on_gpu
        arguments = transformers.TrainingArguments(tmp_path, num_train_epochs=4, save_strategy="no", **settings)
        trainer = transformers.Trainer(model, arguments, collate, rows)
        trainer.train()
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:-1]])

    stock, fused = stock_and_fused(hybrid())
    expected = curve(stock)
    assert_same(curve(fused), expected, tolerance=1e-2 if on_gpu else 1e-3)
    report = fusedlm.report(fused)
    assert expected[-1] < expected[0] - 1 and report.fused_calls["delta_rule"] >= 24 and report.skipped["skip_padding"]
