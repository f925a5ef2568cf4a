"""The embedding's backward pass, which adds to a gradient that is already there."""

from unittest import mock

import pytest
import torch

from fusedlm import _C
from fusedlm._ops.embedding import add_rows, tied_embedding
from fusedlm._ops.torch_library import TORCH

from .harness import THREADS, assert_accurate, guarded_memory, kernel_calls, misaligned, randn, transposed

VOCAB = 90


def runs():
    """Every length up to 40, so that runs start and end at each place in a block, and one of 4000."""
    counts = torch.cat((torch.randperm(41), torch.ones(40).long(), torch.tensor([4000])))
    ids = torch.randperm(VOCAB)[: len(counts)].repeat_interleave(counts)
    return ids[torch.randperm(len(ids))]


def check(dweight, dy, ids, padding_id=-1):
    kept = (ids != padding_id) & (ids >= 0) & (ids < len(dweight))
    exact = dweight.double().index_add(0, ids[kept].long(), dy[kept].double())
    results = []
    with guarded_memory(), mock.patch.object(TORCH, "threads", return_value=THREADS), kernel_calls() as calls:
        for _ in range(2):
            results.append(TORCH.empty_like(dweight).copy_(dweight))
            add_rows(results[-1], dy, ids, padding_id)
    assert calls == {"embedding_backward": 2} and torch.equal(*results)
    for rows in (slice(None), torch.bincount(ids[kept], minlength=len(dweight)) < 50):  # a long sum hides the others
        assert_accurate("dweight", results[0][rows], exact[rows].to(dweight.dtype), exact[rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [1, 37, 264, 1032])
def test_runs_of_every_length(backend, width, dtype):
    ids = runs().to(backend)
    check(randn(VOCAB, width, on=backend, dtype=dtype), randn(len(ids), width, on=backend, dtype=dtype), ids)


@pytest.mark.parametrize("rows", [0, 1, 15, 16, 17, 32, 33])
def test_one_run_that_ends_with_the_rows(backend, rows):
    dweight, dy = (randn(count, 8, on=backend, dtype=torch.bfloat16) for count in (3, rows))
    check(dweight, dy, torch.ones(rows, dtype=torch.long, device=backend))


@pytest.mark.parametrize("layout", [misaligned, transposed])
def test_padding_and_ids_out_of_range_add_nothing(backend, layout):
    ids = (runs() - 5).to(backend).view(2, -1)
    dweight = randn(VOCAB - 10, 16, on=backend, dtype=torch.float32)
    dy = layout(randn(*ids.shape, 16, on=backend, dtype=torch.bfloat16))
    for padding_id in (ids.flatten().mode().values.item(), 7):
        check(dweight, dy, ids, padding_id)


def test_the_raw_operation_checks_its_arguments(backend):
    dy, dweight = torch.ones(40, 8, device=backend), torch.zeros(2, 8, device=backend)
    ids, order = (torch.arange(40, device=backend) > 2).long(), torch.arange(40, device=backend) * 2**20 - 2**20
    TORCH.launch(_C.embedding_backward, dy=dy, ids=ids, order=order, padding_id=-1, dweight=dweight)
    assert dweight[:, 0].tolist() == [1, 0]
    with pytest.raises(ValueError, match="order"):
        TORCH.launch(_C.embedding_backward, dy=dy, ids=ids, order=order[1:], padding_id=-1, dweight=dweight)
    with pytest.raises(ValueError, match="dweight"):
        TORCH.launch(_C.embedding_backward, dy=dy, ids=ids, order=order, padding_id=-1, dweight=dweight[:, :4])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_gradients_through_either_result(device, used, create_graph):
    ids, weight = runs()[:60].view(3, 20).to(device), torch.randn(VOCAB, 8, device=device, requires_grad=True)
    padding_idx, gradients = ids[0, 0].item() - VOCAB, []
    for results in (
        tied_embedding(ids, weight, padding_idx),
        (torch.nn.functional.embedding(ids, weight, padding_idx), weight),
    ):
        loss = sum(results[which].sin().sum() for which in used)
        gradients += torch.autograd.grad(loss, weight, create_graph=create_graph)
    torch.testing.assert_close(*gradients)
    assert gradients[0].requires_grad == create_graph


def test_rows_beyond_two_to_the_31_elements(gpu):
    dweight = torch.zeros(2**19 + 8, 4096, dtype=torch.bfloat16, device=gpu)
    ids = torch.tensor([len(dweight) - 1] * 20 + [len(dweight) - 2], device=gpu)
    add_rows(dweight, torch.ones(21, 4096, dtype=torch.bfloat16, device=gpu), ids, -1)
    assert dweight[-3:].float().mean(1).tolist() == [0, 1, 20]
