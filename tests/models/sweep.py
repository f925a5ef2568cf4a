"""Compares a model of any type, with any head, with stock eager, and tells what ran fused."""

import contextlib
import inspect
import statistics
from unittest import mock

import torch
import transformers
from parity import KERNELS, assert_as_accurate, assert_same, eager_twin, launches, step, to, unpadded
from tiny import ROUTED, SETTINGS, tiny
from torch.nn.functional import mish
from zoo import LOSSES, VOCAB

import fusedlm
from fusedlm._hf.layers.spec import spec_of

CPU = torch.device("cpu")
LENGTH = 67  # more than a tile of the attention kernels
PADDING = 19  # enough to be worth skipping
DOCUMENT = 29  # the length of each in a packed row, but for the last
CAUSAL, SEQUENCES, VISION = "AutoModelForCausalLM", "AutoModelForSequenceClassification", "AutoModelForImageTextToText"
SEQ2SEQ = "AutoModelForSeq2SeqLM"

# By Auto class: what its loss needs, given a batch with labels for a language model.
HEADS = {
    "AutoModel": lambda labels: {},
    CAUSAL: lambda labels: {"labels": labels},
    VISION: lambda labels: {"labels": labels},
    SEQ2SEQ: lambda labels: {"labels": labels},
    "AutoModelForMaskedLM": lambda labels: {"labels": labels},
    SEQUENCES: lambda labels: {"labels": torch.tensor([0, 1])},
    "AutoModelForTokenClassification": lambda labels: {"labels": labels.where(labels < 0, labels % 2)},
    "AutoModelForQuestionAnswering": lambda labels: {
        "start_positions": labels[:, 0] % 4,
        "end_positions": labels[:, 1] % 8,
    },
    "AutoModelForMultipleChoice": lambda labels: {"labels": torch.tensor([1])},
    "AutoModelForNextSentencePrediction": lambda labels: {"labels": torch.tensor([0, 1])},
}
LANGUAGE_HEADS = (CAUSAL, VISION, SEQ2SEQ, "AutoModelForMaskedLM")

# What a type needs in 16 bits besides SETTINGS, which sends every token to every expert of most types.
_NO_CHOICE = {
    "deepseek_v4": {"swiglu_limit": 100.0},  # so few values reach its clamp that one flip stands out
    "longcat_flash": {"zero_expert_num": 2, "moe_topk": 6},
    "zaya": {"num_experts": 1},  # it can only pick one
}


class StockError(Exception):
    """The stock model cannot be built or run at this size, so there is nothing to compare with."""


@contextlib.contextmanager
def _stock_code():
    try:
        yield
    except Exception as error:
        raise StockError(f"the stock model does not run at this size: {error!r}") from error


def types_with(head):
    """The model types that this Auto class can build."""
    return sorted(getattr(transformers, head)._model_mapping._model_mapping)


def batch_for(head):
    """A full row, and one padded on the right."""
    # A softmax over positions reads the padding, which past a window sees no key: stock's eager and sdpa differ there.
    padding = 3 if head == "AutoModelForQuestionAnswering" else PADDING
    tokens = torch.randint(8, VOCAB, (2, LENGTH))
    tokens[0, -1] = tokens[1, -padding - 1] = 2  # some heads look for the end of the sequence
    tokens[1, -padding:] = 0
    inputs = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    if head == "AutoModelForMultipleChoice":
        inputs = {name: value[None] for name, value in inputs.items()}
    return inputs | HEADS[head](tokens.masked_fill(tokens == 0, -100))


def _loss(output):
    if "loss" in output:
        return output.loss
    hidden = output.last_hidden_state[:, :-PADDING].float()
    return (hidden * torch.linspace(-1, 2, hidden.size(-1), device=hidden.device)).square().mean()


def _steady_loss(output):
    """Adds the gradient of a small head's outputs. Under a softmax alone, that of its bias is a sum that cancels."""
    outputs = [output[name].float() for name in ("logits", "start_logits", "end_logits") if name in output]
    total = sum((x[:, :-PADDING].mean() if x.size(1) == LENGTH else x.sum() for x in outputs), torch.zeros(()))
    return _loss(output) + (total - total.detach())


def _forced(row, tokens):
    return [30 + row + len(tokens)]


def _generated(model, allowed):
    """The logits of three cached steps after left-padded prompts."""
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    output = model.generate(
        **to(model.device, {"input_ids": torch.arange(10, 22).view(2, 6) * mask, "attention_mask": mask}),
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=allowed,
        forced_eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
    )
    return torch.stack(output.logits)


@torch.no_grad()
def _looks_ahead(model):
    """Whether a token sees later ones, as in XLM despite its head. Such a model has no packed documents."""
    tokens = torch.arange(10, 10 + LENGTH)[None]
    first, second = (
        model.eval()(input_ids=ids).logits[:, :DOCUMENT] for ids in (tokens, tokens.clamp(max=10 + DOCUMENT))
    )
    return not torch.allclose(first, second, atol=1e-4)


def _packed(model, tokens, size):
    """The logits of a packed row, of which each call takes `size` tokens."""
    positions = torch.arange(LENGTH, device=model.device)[None] % DOCUMENT
    rows = zip(tokens.split(size, 1), positions.split(size, 1), strict=True)
    return torch.cat([model(input_ids=ids, position_ids=at, use_cache=False).logits for ids, at in rows], 1)


def _results(model, head, batch, dtype, size):
    """A training step, then inference: from a language model, the logits with each other kind of mask."""
    torch.manual_seed(0)
    results = step(model.train(), batch, _loss if dtype == torch.float32 or head in LANGUAGE_HEADS else _steady_loss)
    model.eval()
    if head in (CAUSAL, VISION, SEQ2SEQ):
        results["generated"] = _generated(model, _forced)
        # Forcing tokens keeps generate in its own loop. In 16 bits, though, free runs would choose different ones.
        if dtype == torch.float32:
            results["greedy"] = _generated(model, None)
    else:
        with torch.no_grad():
            results["inferred"] = unpadded(model(**to(model.device, batch)), batch)
    # Given no mask, Moshi's eager attention is not causal in transformers 5.17, though its sdpa is.
    if head == CAUSAL and model.config.model_type != "moshi":
        tokens = torch.arange(10, 10 + LENGTH, device=model.device)[None]
        with torch.no_grad():
            results["unmasked"] = model(input_ids=tokens).logits
            if "position_ids" in inspect.signature(model.forward).parameters:
                results["packed"] = _packed(model, tokens, size)
    return to(CPU, results)


def assert_as_exact(actual, stock, exact, dtype):
    """Some gradients, such as that of a key's bias, are nothing but rounding. Their scale is the median tensor's."""
    median = statistics.median(tensor.norm().item() for tensor in exact.values())
    assert_as_accurate(actual, stock, exact, dtype, floor=torch.finfo(dtype).eps * median + 1e-6)


def _compare(model, head, batch, device, dtype):
    reference, called = eager_twin(model.to(dtype)).float(), set()
    for name, module in reference.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
    with _stock_code():
        # Stock code joins packed documents in some layers, so it is given one at a time.
        size = DOCUMENT if head == CAUSAL and not _looks_ahead(reference) else LENGTH
        exact = _results(reference, head, batch, dtype, size)
        stock = None if dtype == torch.float32 else _results(eager_twin(model).to(device), head, batch, dtype, size)

    with contextlib.suppress(NotImplementedError):  # there is nothing to fuse
        fusedlm.patch_model(model.to(device))
    with launches() as ran:
        actual = _results(model, head, batch, dtype, LENGTH)
    if size == LENGTH and getattr(model.config, "is_decoder", False):  # a decoder whose stock mask is not causal
        for results in filter(None, (actual, exact, stock)):
            results.pop("packed", None)
    ran["activation_forward"] += ran["clamped_swiglu_forward"]
    if stock is None:
        assert_same(actual, exact, floor=1e-6)  # a gradient may be a sum of terms near 1 that cancel
    else:
        assert_as_exact(actual, stock, exact, dtype)

    entries = [entry for entry in fusedlm.report(model) if entry.module in called]
    for entry in entries:
        idle = entry.module and entry.operation in LOSSES  # an inner language model is given no labels
        if entry.fused and not entry.fallbacks and entry.operation in KERNELS and not idle:
            assert ran[f"{KERNELS[entry.operation]}_forward"], f"the kernel of {entry} never ran"
        if entry.operation == "rope_tables":
            assert ran["rope_tables"] and not entry.fallbacks, entry
    # Some models have a rotary function, and settings under which they never call it.
    cores = [spec.attention for spec in map(spec_of, model.modules()) if spec and spec.attention]
    rotates = ran["rope"] or (ran["attention_half_forward"] and any(core.rope for core in cores))
    return [entry for entry in entries if entry.operation != "rope" or rotates or entry.reason or entry.fallbacks]


def _every_expert(scores, **_):
    return scores.softmax(-1), torch.arange(scores.size(-1), device=scores.device).repeat(len(scores), 1)


@contextlib.contextmanager
def _without_flips(model_type):
    """Yields arguments for `tiny`, and smooths stock code, so that one rounding cannot move a result far.

    In 16 bits, rounding flips a ReLU, a router's experts or an indexer's keys in one model and not in another. The
    float32 sweep keeps all those choices.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch.nn.functional.relu", lambda x, inplace=False: mish(x)))
        if model_type == "phimoe":  # it picks two experts whatever its config says
            stack.enter_context(mock.patch("transformers.models.phimoe.modeling_phimoe.sparsemixer", _every_expert))
        yield {"sizes": SETTINGS | {"indexer_budget": 2 * LENGTH}, **_NO_CHOICE.get(model_type, {})}


def sweep(model_type, head=CAUSAL, device=CPU, dtype=None, data=batch_for, seed=0):
    """Raises unless the patched model equals stock: by default in float32, or on a GPU in bfloat16.

    Returns the report's entries for the modules that were called.
    """
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    with (
        contextlib.nullcontext({"sizes": ROUTED}) if dtype == torch.float32 else _without_flips(model_type) as settings
    ):
        torch.manual_seed(seed)
        with _stock_code():
            model = tiny(model_type, getattr(transformers, head), **settings)
        return _compare(model, head, data(head), device, dtype)
