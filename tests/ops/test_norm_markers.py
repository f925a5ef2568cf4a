"""`sequence_parallel_enabled`, and summing the gradients that it marks."""

import copy
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from fusedlm import nn

CLASSES = [nn.FusedLayerNorm, nn.FusedRMSNorm, nn.MixedFusedLayerNorm, nn.MixedFusedRMSNorm, nn.FastLayerNorm]


def markers(module):
    holders = module, *module.parameters()
    return {getattr(holder, name) for holder in holders for name in ("sequence_parallel_enabled", "sequence_parallel")}


def assigned(module):
    module.load_state_dict({key: torch.ones(8) for key in module.state_dict()}, assign=True)
    return module


def swapped(module):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return assigned(module.half())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


CHANGES = {
    "none": lambda module: module,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "half": torch.nn.Module.half,
    "meta": lambda module: module.to("meta"),
    "to_empty": lambda module: module.to("meta").to_empty(device="cpu"),
    "assigned": lambda module: assigned(module.to("meta")),
    "swapped": swapped,
}


@pytest.mark.parametrize("change", CHANGES)
def test_markers_survive(change):
    for cls in CLASSES:
        for enabled in (False, True):
            assert markers(CHANGES[change](cls(8, sequence_parallel_enabled=enabled))) == {enabled}


def test_markers_follow_the_module():
    module = nn.FusedLayerNorm(8)
    module.sequence_parallel_enabled = True
    module.weight = torch.nn.Parameter(torch.ones(8))
    assert markers(module) == {True}
    module.sequence_parallel = False
    assert markers(module) == {False}
    module.weight.sequence_parallel = True  # as Megatron-Core does
    assert module.half().weight.sequence_parallel


def build():
    torch.manual_seed(0)
    marked = {"sequence_parallel_enabled": True}
    model = torch.nn.ModuleDict(
        {
            "norm": nn.FusedLayerNorm((2, 4), **marked),
            "loaded": nn.FusedRMSNorm(4, **marked),
            "lower": nn.MixedFusedRMSNorm(4, dtype=torch.bfloat16, **marked),
            "linear": torch.nn.Linear(4, 4),
            "unmarked": nn.FusedRMSNorm(4),
            "frozen": nn.FusedRMSNorm(4, **marked).requires_grad_(False),
            "rank_0_only": nn.FastLayerNorm(4, **marked),
            "unused": nn.FastLayerNorm(4, **marked),
        }
    )
    model["again"] = model.norm
    model.loaded._parameters["weight"] = torch.nn.Parameter(torch.randn(4))  # as accelerate loads one
    model.linear.sequence_parallel = model.linear.bias.sequence_parallel = True  # as in a row-parallel Linear
    return model


def backward(model, rank):
    x = torch.randn(5, 2, 4, generator=torch.Generator().manual_seed(rank))
    for name, module in model.items():
        if name != "unused" and (rank == 0 or name != "rank_0_only"):
            x = module(x).float().sin()
    x.sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    model = build()
    backward(model, rank)
    weight = model.norm.weight
    weight.main_grad, weight.grad = weight.grad, None
    model.norm.bias.main_grad = None
    group = dist.new_group([0, 1])
    nn.sum_sequence_parallel_gradients(model, group)
    with pytest.raises(RuntimeError, match="summed over this group already"):
        nn.sum_sequence_parallel_gradients(model, group)
    nn.sum_sequence_parallel_gradients(model.unmarked)
    dist.destroy_process_group()
    assert weight.grad is None
    weight.grad = weight.main_grad
    return pickle.dumps({name: parameter.grad for name, parameter in model.named_parameters()})


NEXT_STEPS = {
    "new_gradient": lambda weight: setattr(weight, "grad", torch.full((4,), 2.0)),
    "same_values_in_place": lambda weight: weight.grad.fill_(2.0),
    "no_new_version_as_in_a_graph_replay": lambda weight: weight.grad.data.fill_(3.0),
}


@pytest.mark.parametrize("step", NEXT_STEPS)
def test_only_a_second_sum_of_the_same_gradients_over_the_same_group_is_refused(step, monkeypatch):
    monkeypatch.setattr(dist, "all_reduce", lambda flat, group: flat.mul_(2))  # two ranks that are alike
    norm = nn.FusedRMSNorm(4, sequence_parallel_enabled=True)
    norm.weight.grad = torch.ones(4)
    nn.sum_sequence_parallel_gradients(norm)
    with pytest.raises(RuntimeError, match="summed over this group already"):
        nn.sum_sequence_parallel_gradients(norm)
    NEXT_STEPS[step](norm.weight)
    partial = norm.weight.grad.clone()
    nn.sum_sequence_parallel_gradients(norm)
    nn.sum_sequence_parallel_gradients(norm, group=object())
    assert torch.equal(norm.weight.grad, 4 * partial)


@pytest.mark.skipif(not dist.is_available(), reason="torch was built without torch.distributed")
def test_marked_gradients_are_summed_over_two_ranks(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = [pickle.loads(result) for result in pool.map(run_rank, range(2), [tmp_path / "store"] * 2)]
    alone = [backward(build(), rank) for rank in range(2)]
    for rank, gradients in enumerate(results):
        for name, gradient in gradients.items():
            parts = [own[name] for own in alone if own[name] is not None]
            if name.startswith(("frozen", "unused")):
                assert gradient is None
            else:
                expected = alone[rank][name] if name in ("linear.weight", "unmarked.weight") else sum(parts)
                torch.testing.assert_close(gradient, expected, msg=name)
