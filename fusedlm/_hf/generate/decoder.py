"""The C decoder, made anew from the model for each segment of a call, so that nothing about it can go stale."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm import _C
from fusedlm._hf.generate.layer import MIXED, read_layer
from fusedlm._hf.generate.sampler import Sampler
from fusedlm._hf.generate.stack import Parts, Rotary, Stack, require, require_kind
from fusedlm._hf.hooks import is_idle_in_generation, is_watched
from fusedlm._hf.layers.operands import norm_operand
from fusedlm._hf.patch import patch_of
from fusedlm._hf.recognise.evidence import is_plain
from fusedlm._ops.group import parallel_group
from fusedlm._ops.layer import DTYPE_CODES, Linear
from fusedlm._ops.torch_library import TORCH, obstacle

SEGMENT_STEPS = 512  # the cache grows by this many tokens at a time


class Weights:
    """A stack's tensors as they are now. Raises DeclinedError if reading them differs from calling its modules."""

    def __init__(self, model: Any, parts: Parts, stack: Stack) -> None:
        self.backbone, self.stack, self.embedding = parts.backbone, stack, parts.embedding.weight
        dtype, device = self.embedding.dtype, self.embedding.device
        # accelerate's wrapper only turns autocast on.
        is_autocast = dtype == torch.bfloat16 and vars(model).get("_original_forward", model) is patch_of(model)
        outer = [parts.backbone, *parts.backbone.children(), *parts.layers, parts.head, *[model] * (not is_autocast)]
        is_hooked = any(is_watched(module, is_idle_in_generation) for module in outer)
        require(not is_hooked, "a module has hooks, or another forward")
        require(parallel_group() is None, "the sequence is shared among ranks")
        require_kind(type(parts.head) is nn.Linear, "head", parts.head)
        require(is_plain(nn.Linear), "other code has changed nn.Linear, or a function that it calls")
        self.head = Linear(parts.head.weight, parts.head.bias)
        require(len(self.embedding) <= len(self.head.weight), "the head lacks some of the embedding's tokens")

        fusion: Any = patch_of(parts.norm).plan.fusion  # type: ignore[union-attr]
        require(not (reason := fusion.change(parts.norm)), reason)
        self.norm = norm_operand(fusion.form, fusion.members, parts.norm)

        self.learned: Any = getattr(parts.backbone, stack.learned_positions) if stack.learned_positions else None
        outermost = [self.embedding, self.learned and self.learned.weight, *self.head[:2], *self.norm[:2]]
        require(not (reason := obstacle(*outermost)), reason or "")
        alike = all(t is None or (t.dtype == dtype and t.device == device) for t in outermost)
        require(alike and TORCH.autocast_dtype(self.embedding) in (None, dtype), MIXED)
        require(
            dtype in DTYPE_CODES and (dtype != torch.float32 or device.type == "cpu"), f"it is {dtype} on {device.type}"
        )
        self.layers = [read_layer(layer, self.embedding) for layer in parts.layers]


class Decoder:
    """Takes up to `steps` steps after the tokens in a DynamicCache. `mask` and `positions` include the next token."""

    def __init__(
        self, weights: Weights, sampler: Sampler, cache: Any, mask: Tensor | None, positions: Tensor | None, steps: int
    ) -> None:
        self.weights, self.sampler, self.cache, self.mask, self.steps = weights, sampler, cache, mask, steps
        self.prompt_length = cache.get_seq_length()
        self.x = weights.embedding.new_empty(len(sampler.tokens), weights.embedding.size(1))  # the residual stream
        self.position = self.prompt_length if positions is None else positions[:, -1:]
        self.stream = torch.cuda.current_stream(self.x.device).cuda_stream if self.x.is_cuda else None
        self.taken = self.start = self.end = 0  # steps, and the segment that they are in
        self.buffers: list[tuple[Tensor, Tensor]] = []  # each layer's keys and values, with room for the segment's
        self.handle: object = None
        self.workspace: Tensor | None = None

    def step(self) -> None:
        if self.taken == self.end:
            self.store(self.taken)
            self._begin_segment()
        self.sampler.renew_noise()
        while wanted_bytes := _C.decoder_step(
            self.handle,
            workspace=self.workspace,
            threads=TORCH.threads(),
            stream=self.stream,
            matmul=TORCH.matmul,
            **TORCH.gemm_switches(),
        ):
            self.workspace = self.x.new_empty(wanted_bytes, dtype=torch.uint8)
        self.taken += 1

    def store(self, steps: int) -> None:
        """Ends the segment, and leaves the cache as it would be after this many steps in all."""
        self.handle = self.workspace = None
        while self.buffers:
            keys, values = (buffer[:, :, self.start - self.end :] for buffer in self.buffers.pop())
            if (count := steps - self.start) > 0:
                self.cache.update(keys[:, :, :count], values[:, :, :count], len(self.buffers))

    def _begin_segment(self) -> None:
        weights, stack = self.weights, self.weights.stack
        self.start, self.end = self.taken, min(self.taken + SEGMENT_STEPS, self.steps)
        steps, self.handle = self.end - self.start, _C.new_decoder()
        sampler = self.sampler.restart(self.start + 1, logit_scale=stack.logit_scale, softcap=stack.softcap)
        positions = self.position + torch.arange(self.start, self.end, device=self.x.device)[None]
        learned = weights.learned and weights.learned(positions).expand(len(self.x), -1, -1)[:, :, None]
        ends = weights.embedding, stack.embedding_scale, learned, *weights.norm, *weights.head[:2]
        aliases = (each.detach() if isinstance(each, Tensor) else each for each in ends)
        TORCH.launch(_C.decoder_begin, self.x, steps, *aliases, *sampler, self.handle)

        mask = None if self.mask is None else F.pad(self.mask.bool(), (0, self.end - 1), value=True)
        tables = functools.cache(functools.partial(self._tables, positions))
        zeros = functools.cache(lambda batch, heads, dim: self.x.new_zeros(batch, heads, steps, dim))
        for slot, (core, attention, mlp) in enumerate(weights.layers):
            entry = self.cache.layers[slot]
            keys, values = self._grow(entry, zeros(*entry.keys.shape[:2], entry.keys.size(3)))
            windows = stack.windows[slot], getattr(entry, "sliding_window", None)
            TORCH.launch(
                _C.decoder_add_attention,
                *(self.x, *attention),
                *(tables(stack.rotaries[slot], core.rope) if core.rope else (None, None, False)),
                *(keys.transpose(1, 2), values.transpose(1, 2), None if mask is None else mask[:, -keys.size(2) :]),
                *(min(filter(None, windows), default=0), core.scale, core.softcap or 0.0, self.handle),
            )
            TORCH.launch(_C.decoder_add_mlp, self.x, *mlp, self.handle)

    def _grow(self, entry: Any, room: Tensor) -> tuple[Tensor, Tensor]:
        """The cache's entry becomes a view of the result, so that its tokens are not held twice."""
        length = entry.keys.size(2)
        keys, values = (torch.cat((old, room), 2).to(room.dtype) for old in (entry.keys, entry.values))
        entry.keys, entry.values = keys.narrow(2, 0, length), values.narrow(2, 0, length)
        self.buffers.append((keys, values))
        return keys, values

    def _tables(self, positions: Tensor, rotary: Rotary, rope: Any) -> tuple[Tensor, Tensor, bool]:
        """The model's own, for the segment's positions."""
        cos, sin = getattr(self.weights.backbone, rotary.child)(self.x[:, None], positions, *rotary.extras)
        return rope.table(cos).float(), rope.table(sin).float(), rope.interleaved
