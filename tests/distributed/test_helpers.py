"""The functions of fusedlm.ulysses, against what slicing the whole tensor gives."""

import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from parity import assert_same, eager_twin
from torch.distributed.device_mesh import init_device_mesh
from training import fsdp2, gradients, one_process
from zoo import build, packed, padded, plain

import fusedlm
from fusedlm import ulysses


def test_without_a_group_nothing_changes():
    x = torch.randn(2, 5, 4, requires_grad=True)
    assert ulysses.get_ulysses_sequence_parallel_group() is None
    assert ulysses.get_ulysses_sequence_parallel_world_size() == 1
    assert ulysses.get_ulysses_sequence_parallel_rank() == 0
    results = [
        ulysses.slice_input_tensor(x, 1),
        ulysses.gather_seq_scatter_heads(x, 1, 2),
        ulysses.gather_heads_scatter_seq(x, 2, 1),
        ulysses.gather_outputs_and_unpad(x, 1, 1, 2),
        ulysses.all_to_all_tensor(x, 1, 2),
        ulysses.all_gather_tensor(x),
        ulysses.SeqAllToAll.apply(None, x, 1, 2),
        ulysses.Gather.apply(None, x, 1),
        ulysses.ulysses_pad_and_slice_inputs(x)[0],
    ]
    for result in results:
        assert torch.equal(result, x) and torch.autograd.grad(result.sum(), x)[0].eq(1).all()
    with ulysses.FSDPUlyssesShardingManager(None) as manager:
        assert manager.postprocess_data(manager.preprocess_data(x)) is x


@pytest.mark.parametrize("shape", [(1, 5), (3, 1, 5), (2, 5)])
def test_padding_is_a_document_of_its_own(shape):
    positions = torch.arange(7, 12, dtype=torch.int32).expand(shape)
    ids, positions, count = ulysses.ulysses_pad(torch.ones(shape[-2:], dtype=torch.long), positions, 4, pad_value=9)
    assert count == 3 and ids[0].tolist() == [1] * 5 + [9] * 3
    assert positions.dtype == torch.int32 and positions.shape == (*shape[:-1], 8)
    assert (positions == torch.tensor([7, 8, 9, 10, 11, 0, 1, 2])).all()


def test_bad_arguments_are_named():
    ids = torch.ones(2, 5, dtype=torch.long)
    cases = {
        "4 positions for 5 tokens": lambda: ulysses.ulysses_pad(ids, ids[:, 1:], 2),
        r"must have shape \[batch, seq\]": lambda: ulysses.ulysses_pad(ids[0]),
        "no sequence-parallel group is set": lambda: ulysses.ulysses_pad_and_slice_inputs(ids, sp_size=2),
        "28 attention heads cannot be split among 8": lambda: ulysses.validate_ulysses_config(28, 8),
        "needs input_ids or inputs_embeds": lambda: ulysses.shard_batch({"input_ids": ids.tolist()}),
        r"labels has shape \[2\]": lambda: ulysses.shard_batch({"input_ids": ids, "labels": ids[:, 0]}),
    }
    for message, call in cases.items():
        with pytest.raises(AssertionError, match=message):
            call()
    with pytest.raises(TypeError, match="must be a mapping"):
        ulysses.shard_batch(ids)
    with pytest.raises(TypeError, match="ProcessGroup"):
        ulysses.set_ulysses_sequence_parallel_group(2)


def test_in_one_process_a_sharded_batch_gives_the_same_loss():
    model, batch = build("llama"), padded()
    assert_same(model(**ulysses.shard_batch(batch)).loss, model(**batch).loss)


def _exchanges(explicit):
    """An explicit group differs from the one that is set, in its size and in this rank's place."""
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    group = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0] if explicit else None
    size, rank = (2, dist.get_rank() // 2) if explicit else (4, dist.get_rank())
    assert ulysses.get_ulysses_sequence_parallel_world_size(group) == size
    assert ulysses.get_ulysses_sequence_parallel_rank(group) == rank

    whole, weights = torch.randn(2, 8, 7, 3).transpose(1, 2), torch.randn(2, 7, 8, 3)  # 7 tokens, 8 heads
    padded_whole, padded_weights = (torch.cat((x, torch.zeros(2, 1, 8, 3)), 1) for x in (whole, weights))
    block, block_weights = padded_whole.chunk(size, 1)[rank], padded_weights.chunk(size, 1)[rank]
    local = ulysses.slice_input_tensor(whole, -3, group=group).requires_grad_()
    assert torch.equal(local, block) and local.is_contiguous()

    heads = ulysses.gather_seq_scatter_heads(local, 1, -2, unpadded_dim_size=7, group=group)
    assert torch.equal(heads, whole.chunk(size, 2)[rank])
    assert torch.equal(torch.autograd.grad(heads, local, weights.chunk(size, 2)[rank], True)[0], block_weights)
    back = ulysses.gather_heads_scatter_seq(heads, head_dim=2, seq_dim=1, group=group)
    assert torch.equal(back, block)
    assert torch.equal(torch.autograd.grad(back, local, block_weights)[0], block_weights)

    for scaled in (True, False):
        gathered = ulysses.gather_outputs_and_unpad(local, 1, 1, 1, grad_scaler=scaled, group=group)
        assert torch.equal(gathered, whole)
        gradient = torch.autograd.grad(gathered.mul_(2), local, weights)[0]
        assert torch.equal(gradient, block_weights * 2 * (size if scaled else 1))

    exchanged = padded_whole.chunk(size, 2)[rank]
    assert torch.equal(ulysses.all_to_all_tensor(block, 2, 1, group, async_op=True)(), exchanged)
    result = ulysses.SeqAllToAll.apply(group, local, 2, 1, True)
    assert torch.equal(result, exchanged)
    assert torch.equal(torch.autograd.grad(result, local, padded_weights.chunk(size, 2)[rank])[0], block_weights)
    assert torch.equal(ulysses.Gather.apply(group, local, 1, True, True), padded_whole)
    assert torch.equal(ulysses.all_gather_tensor(block, group, True), torch.cat(padded_whole.chunk(size, 1)))

    for call in (
        lambda: ulysses.slice_input_tensor(whole, 1, padding=False, group=group),
        lambda: ulysses.all_to_all_tensor(whole, 1, 2, group),
    ):
        with pytest.raises(ValueError, match=f"cannot be split among {size} ranks"):
            call()
    with pytest.raises(ValueError, match="cannot be cut to 9"):
        ulysses.gather_seq_scatter_heads(local, 1, 2, 9, group)
    for call in (ulysses.gather_outputs_and_unpad, functools.partial(ulysses.gather_seq_scatter_heads, head_dim=2)):
        with pytest.raises(IndexError, match="no dimension 4"):
            call(local, 4, group=group)


@pytest.mark.parametrize("explicit", [False, True], ids=["the group that is set", "another group"])
def test_slicing_exchanging_and_gathering(four, explicit):
    four.run(_exchanges, explicit)


def _pad_and_slice():
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    ids = torch.arange(1, 6)[None]
    with pytest.raises(ValueError, match="sp_size is 4, but the sequence-parallel group has 2 ranks"):
        ulysses.ulysses_pad_and_slice_inputs(ids, sp_size=4)
    assert ulysses.ulysses_pad_and_slice_inputs(ids, ids, 2, skip_position_ids_rmpad=True)[1].shape == (1, 6)
    ids, positions, count = ulysses.ulysses_pad_and_slice_inputs(ids, (ids + 10).expand(3, 1, 5), 2, pad_value=7)
    return ids.tolist(), positions[2].tolist(), count


def test_pad_and_slice(two):
    assert two.run(_pad_and_slice) == [([[1, 2, 3]], [[11, 12, 13]], 1), ([[4, 5, 7]], [[14, 15, 0]], 1)]


def _sharded_batch():
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    ids = torch.arange(1, 6)[None]
    batch = {"input_ids": ids, "labels": ids.clone(), "position_ids": ids - 1, "advantages": ids / 2, "name": "a"}
    shard = ulysses.shard_batch(batch)
    assert len(batch) == 5 and torch.equal(batch["labels"], ids)
    return {name: value.tolist()[0] if torch.is_tensor(value) else value for name, value in shard.items()}


def test_what_a_sharded_batch_holds(two):
    first, second = two.run(_sharded_batch)
    assert {name: (first[name], second[name]) for name in first} == {
        "input_ids": ([1, 2, 3], [4, 5, 0]),
        "labels": ([1, 2, 3], [4, 5, -100]),
        "shift_labels": ([2, 3, 4], [5, -100, -100]),
        "position_ids": ([0, 1, 2], [3, 4, 4]),
        "advantages": ([0.5, 1, 1.5], [2, 2.5, 0]),
        "name": ("a", "a"),
        "num_items_in_batch": (2, 2),
        "ulysses_padding": (1, 1),
    }


def _counted_over_a_part_of_the_world():
    fusedlm.patch_model(build("llama"), ulysses_sp_size=2)
    batch, group = plain(1, 5 if dist.get_rank() < 2 else 9), ulysses.get_ulysses_sequence_parallel_group()
    data_parallel = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    with pytest.raises(ValueError, match="must include all of the sequence-parallel group"):
        ulysses.shard_batch(batch, reduce_group=data_parallel)
    return [ulysses.shard_batch(batch, reduce_group=each)["num_items_in_batch"] for each in (None, group)]


def test_labels_are_counted_over_the_ranks_that_average_gradients(four):
    assert four.run(_counted_over_a_part_of_the_world) == [[3, 2], [3, 2], [3, 4], [3, 4]]


def _one_bad_batch():
    fusedlm.patch_model(build("llama"), ulysses_sp_size=2)
    batch, at_fault = plain(), dist.get_rank() == 3
    for bad, message in [(batch | {"labels": batch["labels"][:, 1:]}, "labels has shape"), (None, "must be a mapping")]:
        with pytest.raises((ValueError, TypeError), match=message if at_fault else "another rank's batch"):
            ulysses.shard_batch(bad if at_fault else batch)
    return ulysses.shard_batch(batch)["num_items_in_batch"]


def test_one_ranks_bad_batch_raises_on_every_rank(four):
    assert four.run(_one_bad_batch) == [18] * 4


@pytest.mark.parametrize("count", [0, torch.tensor(0)], ids=["int", "tensor"])
def test_a_given_count_of_zero_gives_a_loss_of_zero(count):
    batch = plain() | {"num_items_in_batch": count}
    batch["labels"][:] = -100
    assert build("llama")(**ulysses.shard_batch(batch)).loss == 0


def _manager():
    mesh, rank = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "sp")), dist.get_rank()
    manager = ulysses.FSDPUlyssesShardingManager(mesh)
    data = {"ids": torch.tensor([[rank, 9]]), "extra": {"names": [str(rank)], "scores": np.array([rank])}}
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    with pytest.raises(ValueError, match="different shapes"), manager, manager:
        assert ulysses.get_ulysses_sequence_parallel_group() is mesh.get_group("sp")
        gathered, pair = manager.preprocess_data(data), [rank // 2 * 2, rank // 2 * 2 + 1]
        assert gathered["ids"][:, 0].tolist() == gathered["extra"]["scores"].tolist() == pair
        assert gathered["extra"]["names"] == list(map(str, pair))
        assert repr(manager.postprocess_data(gathered)) == repr(data)
        manager.preprocess_data(torch.zeros(1, 1 + rank))
    assert ulysses.get_ulysses_sequence_parallel_group() is dist.group.WORLD


def test_the_sharding_manager(four):
    four.run(_manager)


def _unlike_data():
    manager = ulysses.FSDPUlyssesShardingManager(init_device_mesh("cpu", (2,), mesh_dim_names=("sp",)))
    data, first = {"a": torch.zeros(1), "b": torch.ones(1)}, dist.get_rank() == 0
    for other in ({"a": data["a"]}, data | {"b": data["b"].int()}, data | {"b": [1.0]}, data | {"b": None}):
        with pytest.raises(ValueError, match="different shapes, dtypes or keys"):
            manager.preprocess_data(data if first else other)
    gathered = manager.preprocess_data(data if first else dict(reversed(data.items())))
    return [(name, value.tolist()) for name, value in gathered.items()]


def test_the_manager_pairs_values_by_key_and_refuses_unlike_ones(two):
    expected = [("a", [0, 0]), ("b", [1, 1])]
    assert two.run(_unlike_data) == [expected, expected[::-1]]


def _verl_step():
    """docs/from-verl.md's loop, with each pair of ranks on a packed row of its own."""
    model, rows = build("qwen2"), packed()
    expected = one_process(eager_twin(model), [rows])
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "sp"))
    ids, positions, labels = (
        rows[name][mesh["dp"].get_local_rank()][None] for name in ("input_ids", "position_ids", "labels")
    )
    live, count = labels.roll(-1, 1) != -100, (rows["labels"] != -100).sum()

    fsdp2(fusedlm.patch_model(model))
    with ulysses.FSDPUlyssesShardingManager(mesh):
        block, positions, pads = ulysses.ulysses_pad_and_slice_inputs(ids, positions, sp_size=2)
        log_probs = model(block, position_ids=positions, use_cache=False, return_log_probs=True).log_probs
        log_probs = ulysses.gather_outputs_and_unpad(log_probs, gather_dim=1, unpad_dim=1, padding_size=pads)
        (-log_probs[live].sum() / count * 2).backward()
    del expected["loss"]
    assert_same(gradients(model), expected)


def test_a_step_written_as_in_verl(four):
    four.run(_verl_step)
