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
from training_workloads import Batch, Pairs, Workload
from transformers.integrations import hub_kernels
from transformers.modeling_layers import GradientCheckpointingLayer

import fusedlm


class Contender:
    """The stock model. Subclasses change their copy of it."""

    def __init__(self, stock: nn.Module, workload: Workload) -> None:
        self.workload, self.parameters = workload, list(stock.parameters())
        self.model = copy.deepcopy(stock, {id(parameter): parameter for parameter in self.parameters})
        self.inner, self.criterion = workload.inner(self.model), workload.criterion(self.model)
        self.feed(workload)
        if not isinstance(self, Fused):
            workload.tune_peer(self.inner)
        self.rebound: list[tuple[Any, str, Any]] = []  # an owner, a name, and its value during this contender's steps

    def feed(self, workload: Workload) -> None:
        self.batches: Iterator[Batch] = itertools.cycle(
            workload.batches(self.inner.config.get_text_config().vocab_size)
        )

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
                loss = self.criterion(batch)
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
    def __init__(self, stock: nn.Module, workload: Workload, use_cache: bool = False, fp8: bool = True) -> None:
        super().__init__(stock, workload)
        self.inner.config.use_cache = use_cache
        fusedlm.patch_model(self.model, fp8=fp8 and workload.fp8)

    def slow_paths(self) -> list[str]:
        """What has kept the steps so far off the fast path."""
        report = fusedlm.report(self.model)
        found = [f"{name}: {reason}" for name, reasons in report.fallbacks.items() for reason in reasons]
        found = [line for line in found if "as fast at this size" not in line]  # a small leaf, such as a head's
        for name in self.workload.FUSED:
            found += [f"{name}: {reason}" for reason in report.declined.get(name, ())]
            found += [f"{name}: it never ran"] * (not report.fused_calls.get(name))
        is_skipped = any(report.skipped.get(name) for name in ("skip_padding", "encoder_layer"))
        return found + ["the padding was computed"] * (self.workload.padded and not is_skipped)


class Liger(Contender):
    """Liger also rebinds names in transformers and torch, for every model. That is confined to this one's steps."""

    def __init__(self, stock: nn.Module, workload: Workload, **switches: bool) -> None:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        super().__init__(stock, workload)
        owners = [importlib.import_module(type(self.inner).__module__), type(self.inner), torch.nn.functional]
        before = [(owner, name, value) for owner in owners for name, value in vars(owner).items()]
        if workload.lora and workload.has_experts:  # its experts cannot run inside PEFT's wrappers
            switches["swiglu"] = False
        _apply_liger_kernel_to_instance(self.inner, **switches)
        displaced = [(owner, name, value) for owner, name, value in before if vars(owner)[name] is not value]
        self.rebound = [(owner, name, vars(owner)[name]) for owner, name, _ in displaced]
        _assign(displaced)


class Compiled(Contender):
    """Each layer and the loss on their own, which beats compiling the whole model."""

    def __init__(self, stock: nn.Module, workload: Workload, flex: bool = True) -> None:
        super().__init__(stock, workload)
        on_gpu, text = workload.device == "cuda", getattr(self.inner.base_model, "language_model", self.inner)
        if on_gpu and flex and (workload.suits_flex or not text._supports_sdpa) and text._supports_flex_attn:
            text.set_attn_implementation("flex_attention")
        # torch 2.11 says that it is exporting under any trace, and a hybrid would then drop flash-linear-attention.
        if hasattr(hub_kernels, "is_torchdynamo_exporting"):
            self.rebound = [(hub_kernels, "is_torchdynamo_exporting", lambda: False)]
        options = {"dynamic": workload.varying, "backend": "inductor" if on_gpu else "eager"}
        for module in self.inner.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.compile(**options)
            elif type(module).__name__ == "ParamWrapper":  # PEFT gives the experts a new class at every call
                module.forward = torch.compiler.disable(module.forward)
        if isinstance(workload, Pairs):  # whose loss is tiny, and has no gradient once torch 2.11 compiles it
            self.model[1].compile(**options)  # the pooling
        else:
            self.inner.loss_function = torch.compile(self.inner.loss_function, **options)


class Torchao(Compiled):
    """Every Linear but the head in FP8, by one of torchao's recipes."""

    def __init__(self, stock: nn.Module, workload: Workload, recipe: str) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        super().__init__(stock, workload)
        convert_to_float8_training(self.inner.base_model, config=Float8LinearConfig.from_recipe_name(recipe))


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
    "compile-sdpa": functools.partial(Compiled, flex=False),
    "compile-fp8": functools.partial(Torchao, recipe="tensorwise"),
    "compile-fp8-rowwise": functools.partial(Torchao, recipe="rowwise"),
    "fusedlm-bf16": functools.partial(Fused, fp8=False),
    "fusedlm-cache": functools.partial(Fused, use_cache=True),
    "compile-graph": Graphed,
}


def enters(name: str, workload: Workload) -> bool:
    if workload.fp8:
        return name in ("fusedlm", "fusedlm-bf16") or (name.startswith("compile-fp8") and workload.device == "cuda")
    if name.startswith("liger"):
        return workload.device == "cuda" and workload.model not in ("GPT-2", "ModernBERT-base", "BERT-base")
    if name in ("compile-graph", "compile-sdpa") and workload.device != "cuda":
        return False
    return name in ("stock", "fusedlm", "compile", *workload.extras)
