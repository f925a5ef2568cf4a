"""Compares a model of any type, with any head, with stock eager, and tells what ran fused."""

import contextlib
import inspect
import statistics

import torch
import transformers
from parity import KERNELS, assert_as_accurate, assert_same, eager_twin, launches, step, to, unpadded
from tiny import SETTINGS, tiny
from zoo import LOSSES, VOCAB

import fusedlm
from fusedlm.patching.layers.layouts import layout_of

CPU = torch.device("cpu")
LENGTH = 67  # more than a tile of the attention kernels
PADDING = 19  # enough to be worth skipping
DRAWS = 4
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


def _results(model, head, batch, dtype):
    """A training step, then inference: from a language model, the logits with each other kind of mask."""
    torch.manual_seed(0)
    results = step(model.train(), batch, _loss)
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
                results["packed"] = model(input_ids=tokens, position_ids=(tokens - 10) % 29, use_cache=False).logits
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
        exact = _results(reference, head, batch, dtype)
        stock = None if dtype == torch.float32 else _results(eager_twin(model).to(device), head, batch, dtype)

    with contextlib.suppress(NotImplementedError):  # there is nothing to fuse
        fusedlm.patch_model(model.to(device))
    with launches() as ran:
        actual = _results(model, head, batch, dtype)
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
    layouts = filter(None, map(layout_of, model.modules()))
    rotates = ran["rope"] or (ran["attention_half_forward"] and any(layout.core.rope for layout in layouts))
    return [entry for entry in entries if entry.operation != "rope" or rotates or entry.reason or entry.fallbacks]


def sweep(model_type, head=CAUSAL, device=CPU, dtype=None, data=batch_for):
    """Raises unless the patched model equals stock: by default in float32, or on a GPU in bfloat16.

    Returns the report's entries for the modules that were called.

    In 16 bits, rounding now and then flips a ReLU or a router's choice in one model and not in the other. So the
    weights are drawn again, up to DRAWS times: a fault in a kernel or a recipe shows in every draw. An indexer that
    picks keys for each query flips in nearly every draw, in the stock model too, so in 16 bits it keeps them all.
    """
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    sizes = SETTINGS if dtype == torch.float32 else SETTINGS | {"indexer_budget": 2 * LENGTH}

    def draw(seed):
        torch.manual_seed(seed)
        with _stock_code():
            model = tiny(model_type, getattr(transformers, head), sizes)
        return _compare(model, head, data(head), device, dtype)

    for seed in range(1, 1 if dtype == torch.float32 else DRAWS):
        with contextlib.suppress(AssertionError):
            return draw(seed)
    return draw(0)
