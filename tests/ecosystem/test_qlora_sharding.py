"""QLoRA on packed documents, and under FSDP, which shards 4-bit codes that are stored as the model's dtype."""

import copy
import importlib.util

import peft
import pytest
import torch
import torch.distributed as dist
from four_bits import in_nf4, lora
from parity import assert_same, eager_twin, fused_layers, launches, step, stock_and_fused
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import CustomPolicy
from training import average, fsdp2, gradients
from zoo import build, packed, padded

import fusedlm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="bitsandbytes is not installed"),
]
BF16 = torch.bfloat16
RATE = 1024  # at which a weight's change has as many digits as its gradient


@pytest.fixture
def folder(tmp_path):
    build("llama", intermediate_size=128).save_pretrained(tmp_path)
    return tmp_path


def adapted(folder, dtype=torch.float32):
    """FSDP wants one dtype in a unit, so the adapters have the model's too."""
    model = in_nf4(folder, dtype=dtype, bnb_4bit_quant_storage=dtype)
    return peft.get_peft_model(model, lora(init_lora_weights=False), autocast_adapter_dtype=False).train()


def test_packed_documents_stay_apart(folder):
    (stock, fused), batch = stock_and_fused(adapted(folder)), packed()
    with launches() as ran:
        actual = step(fused, batch)
    assert_same(actual, step(stock, batch))
    assert fused_layers(ran) == 2
    assert_same(actual["output"][0, 4:13], stock(batch["input_ids"][:1, 4:13]).logits[0].detach())


def fsdp1(model, original_parameters):
    """Unless it keeps the original parameters, what trains must be in other units than what is frozen."""
    units = [*model.get_base_model().model.layers]
    if not original_parameters:
        units += [part for part in model.modules() if type(part) is torch.nn.Linear and part.weight.requires_grad]
    options = {"device_id": torch.device("cpu"), "use_orig_params": original_parameters}
    return FullyShardedDataParallel(model, auto_wrap_policy=CustomPolicy(lambda module: module in units), **options)


def _step(folder, kind, dtype, checkpointed):
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_OFFLINE = True  # importing bitsandbytes may download a kernel
    model, batches = adapted(folder, dtype), [padded(), packed()]
    stock, before = eager_twin(model), copy.deepcopy(dict(model.named_parameters()))
    loss = sum(stock(**batch).loss for batch in batches) / 2
    loss.backward()
    expected = {"loss": loss.detach(), **gradients(stock)}

    if checkpointed:
        model.gradient_checkpointing_enable()
    fusedlm.patch_model(model)
    wrapped = fsdp2(model) if kind == "fsdp2" else fsdp1(model, kind == "original")
    for _ in range(9):  # padding is skipped once the logits have gone unread eight times
        wrapped.zero_grad()
        with launches() as ran:
            (loss := wrapped(**batches[dist.get_rank()]).loss).backward()
    if kind == "fsdp2":
        found = gradients(model)
    else:
        torch.optim.SGD(wrapped.parameters(), lr=RATE).step()
        with FullyShardedDataParallel.summon_full_params(wrapped):
            found = {name: (before[name] - x) / RATE for name, x in wrapped.named_parameters() if name in expected}
    assert_same({"loss": average(loss), **found}, expected, 1e-4 if dtype == torch.float32 else 0.1)
    assert ran["head_backward"] == 1 and ran["attention_half_backward"] == ran["mlp_half_backward"]
    return ran["mlp_half_backward"], "skip_padding" in fusedlm.report(model).fused_calls


@pytest.mark.parametrize(("dtype", "checkpointed"), [(torch.float32, True), (BF16, False)], ids=str)
@pytest.mark.parametrize("kind", ["original", "flat", "fsdp2"])
def test_a_sharded_step_is_the_unsharded_one(kind, dtype, checkpointed, folder, two):
    """An adapter that is a unit of its own is gathered only when it is called, so its layer cannot run whole."""
    (padded_rank, skips), (packed_rank, _) = two.run(_step, folder, kind, dtype, checkpointed)
    assert padded_rank == packed_rank == (0 if kind == "flat" else 2) and skips
