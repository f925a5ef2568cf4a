"""One optimizer step's loss and gradients, across ranks and in one process."""

import contextlib
import copy

import torch
import torch.distributed as dist
from parity import assert_same, eager_twin, launches
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from zoo import build, packed

import fusedlm
from fusedlm import ulysses

_patched = {}


def ddp(model):
    return DistributedDataParallel(model)


def fsdp2(model):
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in found.items()}


def average(value):
    total = value.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


@contextlib.contextmanager
def accumulating(wrapped):
    if isinstance(wrapped, DistributedDataParallel):
        with wrapped.no_sync():
            yield
    else:
        wrapped.set_requires_gradient_sync(False)
        yield
        wrapped.set_requires_gradient_sync(True)


def one_process(model, batches):
    """The mean over every live label of every batch."""
    count = sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
    loss = sum(model(**batch, num_items_in_batch=count).loss for batch in batches)
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def across_ranks(model, wrap, batches):
    wrapped, total = wrap(model), 0
    for index, shard in enumerate(ulysses.shard_batch(batches), start=1):
        with accumulating(wrapped) if index < len(batches) else contextlib.nullcontext():
            loss = wrapped(**shard).loss
            loss.backward()
        total += loss.detach()
    return {"loss": average(total), **gradients(model)}


def stock_and_parallel(size, *args, **settings):
    """Copies of `build(...)`, stock and patched, and sets the group. A rank patches each model once, which is slow."""
    key = repr((size, args, settings))
    if key not in _patched:
        with torch.random.fork_rng(devices=[]):  # so that a test draws the same numbers, whichever ran before it
            model = build(*args, **settings)
            models = eager_twin(model), fusedlm.patch_model(model, ulysses_sp_size=size)
        _patched[key] = models, ulysses.get_ulysses_sequence_parallel_group()
    models, group = _patched[key]
    ulysses.set_ulysses_sequence_parallel_group(group)
    return copy.deepcopy(models)


@contextlib.contextmanager
def whole_sequences():
    group = ulysses.get_ulysses_sequence_parallel_group()
    ulysses.set_ulysses_sequence_parallel_group(None)
    yield
    ulysses.set_ulysses_sequence_parallel_group(group)


def assert_same_step(reference, model, data, wrap=ddp, micro_batches=1):
    """Each sequence-parallel group gets batches of its own. Returns the kernels that this rank launched."""
    size = ulysses.get_ulysses_sequence_parallel_world_size()
    assert size > 1
    batches = [[data() for _ in range(micro_batches)] for _ in range(dist.get_world_size() // size)]
    with whole_sequences():
        expected = one_process(reference, [batch for group in batches for batch in group])
    with launches() as ran:
        assert_same(across_ranks(model, wrap, batches[dist.get_rank() // size]), expected)
    return ran


def assert_matches_one_process(model, data, size, **switches):
    return assert_same_step(eager_twin(model), fusedlm.patch_model(model, ulysses_sp_size=size, **switches), data)


def assert_ran_the_kernels(ran):
    assert ran["attention_forward"] and ran["attention_backward"] and ran["head_backward"], ran


def packed_and_padded():
    batch = packed()
    batch["attention_mask"] = torch.ones(2, 19, dtype=torch.long)
    batch["attention_mask"][1, 16:] = 0
    batch["labels"][1, 16:] = -100
    return batch
