"""A group of one rank, made to go through every exchange: all of NCCL that one GPU can show."""

import copy

import pytest
import torch
import torch.distributed as dist
from parity import assert_as_accurate, assert_same, eager_twin, launches, to
from ranks import LOOPBACK
from training import across_ranks, assert_ran_the_kernels, ddp, fsdp2, gradients, one_process
from zoo import WINDOWED, build, packed, padded, plain

import fusedlm
from fusedlm import ulysses
from fusedlm._ops import group as _group


@pytest.fixture
def exchanges(device, monkeypatch):
    """Sets the group. Lists the device of each all-to-all, as it is made."""
    monkeypatch.setattr(_group, "MIN_SIZE", 1)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, LOOPBACK)
    made, exchange = [], dist.all_to_all_single

    def listed(received, sent, **options):
        made.append(sent.device.type)
        return exchange(received, sent, **options)

    monkeypatch.setattr(dist, "all_to_all_single", listed)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    ulysses.set_ulysses_sequence_parallel_group(dist.new_subgroups(1)[0])
    yield made
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", [ddp, fsdp2])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
def test_a_step_in_bfloat16(device, exchanges, wrap, checkpointing):
    model, batches = build("qwen2", **WINDOWED).to(device), to(device, [packed(), padded()])
    exact = one_process(eager_twin(model), batches)
    stock = one_process(eager_twin(model.bfloat16()), batches)
    if checkpointing:
        model.gradient_checkpointing_enable()
    with launches() as ran:
        actual = across_ranks(fusedlm.patch_model(model), wrap, batches)
    assert_as_accurate(actual, stock, exact, torch.bfloat16)
    assert_ran_the_kernels(ran)
    shared = "the sequence is shared among ranks"
    assert fusedlm.report(model).fallbacks == {"skip_padding": {shared: 1}}
    assert exchanges == [device.type] * (2 * 2 * (6 if checkpointing else 4))


def test_a_step_in_float32_which_a_gpu_leaves_to_stock_attention(device, exchanges):
    model, batches = build("qwen2", **WINDOWED).to(device), to(device, [packed(), padded()])
    expected = one_process(eager_twin(model), batches)
    assert_same(across_ranks(fusedlm.patch_model(model), ddp, batches), expected)
    assert ("attention" in fusedlm.report(model).fallbacks) == (device.type == "cuda") and len(exchanges) == 16


@pytest.mark.usefixtures("needs_fp8")
@pytest.mark.parametrize("wrap", [ddp, fsdp2])
def test_fp8_with_accumulation(device, exchanges, wrap, monkeypatch):
    """The weights change between the steps, where FSDP2 refills the same storage."""
    monkeypatch.setenv("FUSEDLM_ALWAYS_FP8", "1")
    ulysses.set_ulysses_sequence_parallel_group(None)
    model, batches = build("llama").to(device, torch.bfloat16), to(device, [plain() for _ in range(3)])
    alone = copy.deepcopy(fusedlm.patch_model(model, fp8=True))
    wrapped = wrap(model)
    for _ in range(2):
        model.zero_grad(), alone.zero_grad()
        for batch in batches:
            losses = [each(**batch).loss for each in (wrapped, alone)]
            torch.autograd.backward(losses)
            assert torch.equal(*losses)
        assert_same(gradients(model), gradients(alone), tolerance=0.02)
        for parameter in (*model.parameters(), *alone.parameters()):
            parameter.data.mul_(1.3)
    assert fusedlm.report(model).fused_calls["fp8"] == 24


def test_the_helpers(device, exchanges):
    x = torch.randn(2, 5, 4, 8, device=device, requires_grad=True)
    y = ulysses.gather_heads_scatter_seq(ulysses.gather_seq_scatter_heads(x, 1, 2), 2, 1)
    y = ulysses.gather_outputs_and_unpad(y, 1, 1, padding_size=1)
    y.backward(y.detach())
    assert torch.equal(y, x[:, :4]) and torch.equal(x.grad[:, :4], y) and not x.grad[:, 4].any()
    assert torch.equal(ulysses.all_to_all_tensor(x, 1, 2, async_op=True)(), x) and len(exchanges) == 5
    assert ulysses.shard_batch(packed())["num_items_in_batch"] == 32  # from the CPU, whatever the back end
