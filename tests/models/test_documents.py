"""A packed row gives each document what it gets alone, in every kind of layer, or the call says why it cannot."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from parity import assert_same, eager_twin, launches, stock_and_fused
from sweep import CAUSAL, VISION, types_with
from tiny import IMAGE_TOKEN, tiny
from torch import nn
from zoo import VOCAB, build

import fusedlm
from fusedlm._hf.documents.boundaries import restarts

pytestmark = pytest.mark.usefixtures("remembered_probes")
LENGTHS = (7, 1, 5)
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
IDS = torch.randint(8, VOCAB, POSITIONS.shape, generator=torch.Generator().manual_seed(0))
ONES = torch.ones_like(IDS)
EXTRAS = ({"use_cache": False}, {}, {"attention_mask": ONES})


def alone(stock, ids=IDS):
    return torch.cat([stock(input_ids=each).logits for each in ids.to(stock.device).split(LENGTHS, 1)], 1)


@torch.no_grad()
def assert_apart(stock, fused):
    expected = alone(stock)
    for extra in EXTRAS:
        assert_same(fused(input_ids=IDS, position_ids=POSITIONS, **extra).logits, expected)


def models(model_type, head=CAUSAL):
    if model_type not in types_with(head):
        pytest.skip(f"this release of transformers has no {model_type}")
    return stock_and_fused(tiny(model_type, getattr(transformers, head)).eval())


def calls_of(module):
    """Grows by the length of the input at each call."""
    lengths = []
    module.register_forward_hook(lambda _, args, output: lengths.append(output.size(1)))
    return lengths


@pytest.mark.parametrize(
    ("positions", "mask", "starts"),
    [
        ([0, 1, 2, 0, 1], None, [3]),
        ([2, 3, 2, 2, 3], None, [2, 3]),
        ([3, 4, 0, 1, 2], None, [2]),  # the row begins inside a document
        ([0, 0, 0, 1, 2], None, []),
        ([1, 1, 1, 1, 1], None, []),
        ([0, 0, 1, 1, 0], None, []),
        ([0, 1, 2, 1, 2], None, []),  # a tree
        ([0, 1, 0, 1, 5], None, []),
        ([1, 1, 0, 1, 2], [0, 0, 1, 1, 1], []),  # what generate gives to padding
        ([0, 1, 2, 0, 0], [1, 1, 1, 0, 0], []),
        ([0, 1, 0, 1, 1], [1, 1, 1, 1, 0], [2]),
        ([0, 1, 9, 0, 1], [1, 1, 0, 1, 1], [3]),
    ],
)
def test_where_documents_start(positions, mask, starts, device):
    real = mask and torch.tensor([mask], device=device).bool()
    assert restarts(torch.tensor([positions], device=device), real)[0].nonzero().flatten().tolist() == starts


@pytest.mark.parametrize("model_type", ["llama", "lfm2_moe", "rwkv"])
@torch.no_grad()
def test_positions_that_only_repeat_give_stocks_result(model_type):
    (stock, fused), steps = models(model_type), torch.arange(IDS.size(1))[None]
    for positions in (0 * steps, steps // 3, (steps - 4).clamp(min=0), (steps - 4).abs(), steps % 5 + steps // 5):
        for extra in EXTRAS:
            actual, expected = (model(IDS, position_ids=positions, **extra).logits for model in (fused, stock))
            assert_same(actual, expected)


# Delta nets, Mamba and convolutions; recurrences; ALiBi and attention that stays stock; positions from the length.
@pytest.mark.parametrize(
    "model_type", ["qwen3_next", "bamba", "lfm2_moe", "mamba", "rwkv", "recurrent_gemma", "bloom", "gpt_neo", "bart"]
)
def test_families(model_type):
    assert_apart(*models(model_type))


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl", "llava"])
def test_text_in_a_vision_model(model_type):
    stock, fused = models(model_type, VISION)
    with launches() as ran:
        assert_apart(stock, fused)
    assert ran["attention_forward"] == 2 * len(EXTRAS)


@torch.no_grad()
def test_documents_with_images():
    (stock, fused), ids, pixels = models("gemma3", VISION), IDS.clone(), torch.randn(2, 3, 16, 16)
    ids[0, 1:5] = ids[0, 9:13] = IMAGE_TOKEN

    def run(model, ids, pixels, **extra):
        return model(input_ids=ids, pixel_values=pixels, token_type_ids=(ids == IMAGE_TOKEN).long(), **extra).logits

    expected = [run(stock, *each) for each in zip(ids.split(LENGTHS, 1), (pixels[:1], None, pixels[1:]), strict=True)]
    for extra in EXTRAS:
        assert_same(run(fused, ids, pixels, position_ids=POSITIONS, **extra), torch.cat(expected, 1))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("model_type", ["lfm2_moe", "bloom"])
def test_gradients_of_padded_rows(model_type, checkpointing):
    stock, fused = (model.train() for model in models(model_type))
    if checkpointing:
        fused.gradient_checkpointing_enable()
    ids, mask = torch.cat((IDS, IDS.flip(1))), torch.cat((ONES, ONES))
    mask[1, 10:] = 0
    labels = ids.masked_fill((mask == 0) | (POSITIONS == 0), -100)
    loss = fused(ids, attention_mask=mask, position_ids=POSITIONS * mask, labels=labels).loss
    expected = nn.functional.cross_entropy(alone(stock, ids)[:, :-1].mT, labels[:, 1:])
    (loss + expected).backward()
    assert_same(loss, expected)
    ours, theirs = ({n: p.grad for n, p in m.named_parameters() if p.grad is not None} for m in (fused, stock))
    assert_same(ours, theirs, floor=1e-6)


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen3_next"])
def test_the_stack_runs_once_where_masks_and_mixers_are_enough(model_type):
    model = peft.get_peft_model(models(model_type)[1], peft.LoraConfig(target_modules=["q_proj"]))
    lengths = calls_of(model.get_input_embeddings())
    model(input_ids=IDS, position_ids=POSITIONS)
    assert lengths == [IDS.size(1)]


@torch.no_grad()
def test_a_hybrid_on_the_device(device):
    dtype, tolerance = (torch.float16, 3e-2) if device.type == "cuda" else (torch.float32, 1e-4)
    stock, fused = stock_and_fused(build("lfm2", layer_types=["conv", "full_attention"]).to(device, dtype).eval())
    assert_same(fused(IDS.to(device), position_ids=POSITIONS.to(device)).logits, alone(stock), tolerance)


def test_attention_that_is_switched_off():
    assert_apart(*stock_and_fused(build("llama"), attention=False))


class Shift(nn.Module):
    def __init__(self, only_in_training=False):
        super().__init__()
        self.only_in_training = only_in_training

    def forward(self, x):
        return x if self.only_in_training and not self.training else nn.functional.pad(x, (0, 0, 1, -1))


def a_shift(model):
    model.model.layers[0].mlp = Shift()


def a_shift_in_training(model):
    model.model.layers[0].mlp = Shift(only_in_training=True)


def a_forward_that_shifts(model):
    model.model.layers[0].mlp.forward = Shift().forward


def an_adapter_that_averages(model):
    if not hasattr(peft, "LilyConfig"):
        pytest.skip("this release of PEFT has no Lily")
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LilyConfig(r=4, target_modules=["down_proj"], init_weights=False), model)


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("change", [a_shift, a_shift_in_training, a_forward_that_shifts, an_adapter_that_averages])
def test_mixing_that_is_added_before_or_after_patching(change, before):
    fused = build("llama")
    stock = eager_twin(fused)
    change(stock)
    for step in (change, fusedlm.patch_model)[:: 1 if before else -1]:
        step(fused)
    assert_apart(stock.train(), fused.train())


@pytest.mark.filterwarnings("ignore:aLoRA")
@torch.no_grad()
def test_a_variant_of_lora_that_is_not_known_runs_on_each_document():
    model = fusedlm.patch_model(build("llama"))
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[5]), model)
    lengths = calls_of(model.get_input_embeddings())
    model(input_ids=IDS, position_ids=POSITIONS)
    assert lengths == list(LENGTHS)


@torch.no_grad()
def test_other_outputs_of_a_stack_that_runs_on_each_document():
    stock, fused = models("bloom")
    wanted = {"output_hidden_states": True, "output_attentions": True}
    output, last = fused(IDS, position_ids=POSITIONS, **wanted), stock(IDS[:, 8:], **wanted)
    assert_same(torch.stack(output.hidden_states)[:, :, 8:], torch.stack(last.hidden_states))
    assert_same(output.attentions[1][:, :, 8:], nn.functional.pad(last.attentions[1], (8, 0)))


@pytest.mark.parametrize("model_type", ["llama", "lfm2_moe"])
@torch.no_grad()
def test_a_4d_mask_of_the_callers_decides(model_type):
    (stock, fused), length = models(model_type), IDS.size(1)
    inputs = {"position_ids": POSITIONS, "attention_mask": torch.full((1, 1, length, length), -1e30).triu(1)}
    assert_same(fused(IDS, **inputs).logits, stock(IDS, **inputs).logits)


@pytest.mark.parametrize("duplicate", [lambda cache: cache, copy.deepcopy], ids=["itself", "copy"])
@torch.no_grad()
def test_only_an_unpacked_cache_can_be_continued(duplicate, device):
    stock, fused = stock_and_fused(build("llama").to(device, torch.float16))
    ids = IDS.to(device)

    def continued(positions):
        cache = fused(ids[:, :-1], position_ids=positions[:, :-1].to(device), use_cache=True).past_key_values
        return fused(ids[:, -1:], past_key_values=duplicate(cache)).logits

    assert_same(continued(torch.arange(ids.size(1))[None]), stock(ids).logits[:, -1:], 2e-2)
    with pytest.raises(ValueError, match="filled by a packed batch"):
        continued(POSITIONS)


def test_an_output_that_belongs_to_no_token_is_an_error():
    with pytest.raises(ValueError, match=r"cannot keep the documents .* `last_hidden_state_ngram`"):
        models("prophetnet")[1](IDS, position_ids=POSITIONS)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies(duplicate):
    stock, fused = models("lfm2_moe")
    assert_apart(stock, duplicate(fused))


@torch.no_grad()
def test_a_whole_graph_checks_the_positions_when_it_runs():
    stock, fused = stock_and_fused(build("lfm2", layer_types=["conv"], num_hidden_layers=1, use_cache=False).eval())
    compiled, steps = torch.compile(fused, backend="eager", fullgraph=True), torch.arange(IDS.size(1))[None]
    assert_same(compiled(IDS, position_ids=steps, use_cache=False).logits, stock(IDS).logits)
    with pytest.raises(RuntimeError, match="cannot keep the documents"):
        compiled(IDS, position_ids=POSITIONS, use_cache=False)


@torch.no_grad()
def test_a_whole_graph_keeps_them_apart_where_masks_are_enough():
    stock, fused = stock_and_fused(build("llama", num_hidden_layers=1, use_cache=False).eval())
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"], use_dora=True), fused)
    compiled = torch.compile(fused, backend="eager", fullgraph=True)
    assert_same(compiled(IDS, attention_mask=ONES, position_ids=POSITIONS).logits, alone(stock))


@torch.no_grad()
def test_a_graph_that_may_break_keeps_them_apart():
    torch.compiler.reset()
    stock, fused = stock_and_fused(build("lfm2", layer_types=["conv"], num_hidden_layers=1, use_cache=False).eval())
    compiled = torch.compile(fused, backend="eager")
    assert_same(compiled(IDS, position_ids=POSITIONS, use_cache=False).logits, alone(stock))


@pytest.mark.filterwarnings("ignore::fusedlm.FallbackWarning")
def test_positions_that_have_no_values():
    model = fusedlm.patch_model(build("llama")).to("meta")
    assert model(IDS.to("meta"), position_ids=POSITIONS.to("meta")).logits.shape == (*IDS.shape, VOCAB)
