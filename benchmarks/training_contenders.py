"""The training benchmark's contenders. Each has its own modules over one set of parameters, so all can take turns."""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from training_workloads import Batch, Workload
from transformers.integrations import hub_kernels
from transformers.modeling_layers import GradientCheckpointingLayer

import fusedlm


class Contender:
    """The stock model. Subclasses change their copy of it."""

    def __init__(self, stock: nn.Module, workload: Workload) -> None:
        self.workload, self.parameters = workload, list(stock.parameters())
        self.model = copy.deepcopy(stock, {id(parameter): parameter for parameter in self.parameters})
        self.inner = self.model.get_base_model() if workload.lora else self.model
        self.batches = itertools.cycle(workload.batches(self.inner.config.vocab_size))
        self.rebound: list[tuple[Any, str, Any]] = []  # an owner, a name, and its value during this contender's steps

    @contextmanager
    def in_force(self) -> Iterator[None]:
        displaced = [(owner, name, getattr(owner, name)) for owner, name, _ in self.rebound]
        _assign(self.rebound)
        try:
            yield
        finally:
            _assign(displaced)

    def both_passes(self, batch: Batch) -> Tensor:
        with self.in_force():
            with self.workload.autocast():
                loss = self.model(**batch).loss
            loss.backward()
        return loss.detach()

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def first_step(self) -> tuple[float, float]:
        """The loss and the gradient's norm."""
        loss = self.both_passes(next(self.batches))
        norms = [p.grad.norm().float() for p in self.parameters if p.grad is not None]
        self.drop_gradients()
        return loss.item(), torch.stack(norms).norm().item()

    def step(self) -> None:
        self.both_passes(next(self.batches))
        self.drop_gradients()


def _assign(bindings: list[tuple[Any, str, Any]]) -> None:
    for owner, name, value in bindings:
        setattr(owner, name, value)


class Fused(Contender):
    def __init__(self, stock: nn.Module, workload: Workload, use_cache: bool = False) -> None:
        super().__init__(stock, workload)
        self.inner.config.use_cache = use_cache
        fusedlm.patch_model(self.model)


class Liger(Contender):
    """Liger also rebinds names in transformers and torch, for every model. That is confined to this one's steps."""

    def __init__(self, stock: nn.Module, workload: Workload, **switches: bool) -> None:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        super().__init__(stock, workload)
        owners = [importlib.import_module(type(self.inner).__module__), type(self.inner), torch.nn.functional]
        before = [(owner, name, value) for owner in owners for name, value in vars(owner).items()]
        _apply_liger_kernel_to_instance(self.inner, **switches)
        displaced = [(owner, name, value) for owner, name, value in before if vars(owner)[name] is not value]
        self.rebound = [(owner, name, vars(owner)[name]) for owner, name, _ in displaced]
        _assign(displaced)


class Compiled(Contender):
    """Each layer and the loss on their own, which beats compiling the whole model."""

    def __init__(self, stock: nn.Module, workload: Workload) -> None:
        super().__init__(stock, workload)
        on_gpu = workload.device == "cuda"
        needs_flex = workload.padded or workload.packed or not self.inner._supports_sdpa
        if on_gpu and needs_flex and self.inner._supports_flex_attn:
            self.inner.set_attn_implementation("flex_attention")
        # torch 2.11 says that it is exporting under any trace, and a hybrid would then drop flash-linear-attention.
        if hasattr(hub_kernels, "is_torchdynamo_exporting"):
            self.rebound = [(hub_kernels, "is_torchdynamo_exporting", lambda: False)]
        options = {"dynamic": workload.varying, "backend": "inductor" if on_gpu else "eager"}
        for module in self.inner.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.compile(**options)
        self.inner.loss_function = torch.compile(self.inner.loss_function, **options)


class Graphed(Compiled):
    """The compiled step as one CUDA graph, which serves one shape."""

    def __init__(self, stock: nn.Module, workload: Workload) -> None:
        super().__init__(stock, workload)
        # transformers builds this mask only during a capture, when it is too late to compile for it.
        causal = torch.ones(1, 1, workload.length, workload.length, dtype=torch.bool, device="cuda").tril()
        self.batch = next(self.batches) | {"attention_mask": causal}
        self.batches = itertools.repeat(self.batch)
        self.graph = torch.cuda.CUDAGraph()

    def first_step(self) -> tuple[float, float]:
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            outcome = super().first_step()
            super().step()
        with torch.cuda.graph(self.graph, stream=stream):
            super().step()
        return outcome

    def step(self) -> None:
        self.graph.replay()


CONTENDERS: dict[str, Callable[[nn.Module, Workload], Contender]] = {
    "stock": Contender,
    "fusedlm": Fused,
    "liger": Liger,
    "liger-ce": functools.partial(Liger, fused_linear_cross_entropy=False, cross_entropy=True),
    "compile": Compiled,
    "fusedlm-cache": functools.partial(Fused, use_cache=True),
    "compile-graph": Graphed,
}


def enters(name: str, workload: Workload) -> bool:
    if name.startswith("liger"):
        return workload.device == "cuda" and workload.model != "GPT-2"
    if name == "compile-graph" and workload.device != "cuda":
        return False
    return name in ("stock", "fusedlm", "compile", *workload.extras)
