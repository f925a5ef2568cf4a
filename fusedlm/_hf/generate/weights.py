"""A stack of whole layers and its DynamicCache, as the engine's Model."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlm._blocks.experts import AUTOCAST
from fusedlm._blocks.halves import Frozen, named
from fusedlm._blocks.weights import has_reader
from fusedlm._compat.accelerate import autocast_in
from fusedlm._engine.decoder import Store
from fusedlm._fallback import refuse, require
from fusedlm._hf.generate.stack import Parts, Stack, require_kind
from fusedlm._hf.head.inputs import read_head, scales_of
from fusedlm._hf.hooks import has_active_hooks, is_idle_in_generation, is_watched
from fusedlm._hf.layers.caches import usual_conv_state
from fusedlm._hf.layers.decoder import position_inputs, require_block
from fusedlm._hf.layers.operands import norm_operand
from fusedlm._hf.layers.program import Form
from fusedlm._hf.layers.spec import child
from fusedlm._hf.patch import known_wrappers, patch_of
from fusedlm._ops.group import parallel_group
from fusedlm._ops.torch_library import KERNEL_DTYPES, TORCH, obstacle

_ATTENTION_INPUTS = "k_cache", "v_cache", "key_mask", "cos", "sin", "query_scales"
_RECURRENT_INPUTS = "conv_states", "recurrent_states"  # as a cache's entry names them too
_MIXED = "it mixes dtypes or devices"
_WATCHED = "a module has hooks, or another forward"


def _autocast_of(model: Any, weight: Tensor) -> torch.dtype | None:
    """Of its forward, which accelerate and TRL may have wrapped. Refuses a model that anything else watches."""
    found: Any = known_wrappers(model, model.forward)
    require(found and not has_active_hooks(model, is_idle_in_generation), _WATCHED)
    dtypes = [*filter(None, map(autocast_in, found[0]))]
    return dtypes[-1] if dtypes else TORCH.autocast_dtype(weight)


def _fusion_of(module: nn.Module) -> Any:
    fusion: Any = patch_of(module).plan.fusion  # type: ignore[union-attr]
    refuse(fusion.change(module))
    return fusion


class Weights:
    """Making one raises Unsupported if reading the modules' tensors differs from calling them."""

    cache: Any
    embedding: Tensor
    mask: Tensor | None
    batch: int
    position: Tensor | int  # of the first step's token

    def __init__(self, model: Any, parts: Parts, stack: Stack, cache: Any) -> None:
        self.backbone, self.stack, self.source = parts.backbone, stack, parts.embedding.weight
        self.logit_transform = {"logit_scale": stack.logit_scale, "softcap": stack.softcap}
        stored, device, autocast = self.source.dtype, self.source.device, _autocast_of(model, self.source)
        # Autocast would round the weights at every step. bfloat16 also has the range for the residual stream.
        self.dtype = dtype = torch.bfloat16 if (stored, autocast) == (torch.float32, torch.bfloat16) else stored
        self.autocast = AUTOCAST, autocast is not None
        self._cast = functools.cache(lambda weight: weight.detach().to(dtype))  # tied weights share a copy
        outer = parts.base, parts.backbone, *parts.backbone.children(), *parts.layers, parts.head
        require(not any(is_watched(module, is_idle_in_generation) for module in outer), _WATCHED)
        require(parallel_group() is None, "the sequence is shared among ranks")
        require_kind(has_reader(parts.head), "head", parts.head)
        self.head = weight, bias, lora, _ = read_head(parts.head)
        require(not (lora and lora.dropout), "dropout is on")
        self.vocab = weight.packing.outputs if weight.packing else len(weight.data)
        require(len(self.source) <= self.vocab, "the head lacks some of the embedding's tokens")
        fusion = _fusion_of(parts.norm)
        self.norm = norm_operand(fusion.form, fusion.members, parts.norm)
        self.learned: Any = getattr(parts.backbone, stack.learned_positions) if stack.learned_positions else None

        learned = self.learned and self.learned.weight
        own = weight.data, bias, *scales_of(weight), *(lora[:2] if lora else ())
        floats = self.source, learned, self.norm.weight, self.norm.bias, *(() if weight.packing else own[:2])
        refuse(obstacle(*floats, *own))
        alike = all(t is None or t.dtype == stored for t in floats)
        alike = alike and all(t is None or t.device == device for t in (*floats, *own))
        require(alike and autocast in (None, dtype), _MIXED)
        has_kernels = dtype in KERNEL_DTYPES and (dtype != torch.float32 or device.type == "cpu")
        require(has_kernels, f"it is {dtype} on {device.type}")
        entries = [getattr(entry, "sliding_window", None) for entry in cache.layers] + [None] * len(parts.layers)
        windows = [min(filter(None, pair), default=0) for pair in zip(stack.windows, entries, strict=False)]
        self.layers = [self._read(layer, window) for layer, window in zip(parts.layers, windows, strict=True)]
        recurrent = [slot for slot, entry in enumerate(cache.layers) if hasattr(entry, "recurrent_states")]
        nets = [slot for slot, spec in enumerate(parts.specs) if spec.delta_net]
        require(recurrent == nets, "its cache has entries for other kinds of layer")
        seeds = sum(program.seeds for _, _, program, _ in self.layers)
        self.seeds = self.source.new_empty(seeds, 1, dtype=torch.int64) if seeds else None

    def _taken(self, value: Any) -> Any:
        """A weight as the decoder takes it, which keeps its memory if the parameter is given other data."""
        if not isinstance(value, Tensor):
            return value.tensor.detach() if isinstance(value, Frozen) else value
        # A float16 adapter's terms are scaled at each step, lest they underflow.
        return self._cast(value) if self.dtype == torch.bfloat16 != value.dtype else value.detach()

    def _read(self, layer: Any, window: int) -> tuple[Any, ...]:
        """Its attention core if it has one, the names of its program's inputs, that program, and their weights."""
        fusion, like, casts = _fusion_of(layer), self.source, self.dtype == torch.bfloat16
        core = fusion.spec.attention
        if core:
            require(core.causal, "its attention is not causal")
            fusion.dispatcher.require_implementation(child(layer, core.module).config._attn_implementation)
        else:
            usual_conv_state(layer, fusion.spec.delta_net)
        if fusion.spec.experts:
            require_block(layer, fusion.spec, like)
        names = _ATTENTION_INPUTS if core else _RECURRENT_INPUTS
        form = Form(self.dtype, self.dtype if casts else None, names, (("window", window), self.autocast), casts)
        program, weights = fusion.programs.find(layer, form)
        require(not program.drops_outside_adapters, "dropout is on")
        require(program.dtypes == {like.dtype} and all(weight.device == like.device for weight in weights), _MIXED)
        return core, names, program, weights

    def resume(self, cache: Any, batch: int, mask: Tensor | None, positions: Tensor | None) -> None:
        """After the prompt. `mask` and `positions` include the next token."""
        self.cache, self.batch, self.mask, self.embedding = cache, batch, mask, self._taken(self.source)
        for place, (core, names, program, weights) in enumerate(self.layers):
            frozen = set(program.frozen)  # which are plain tensors already
            taken = [w if at in frozen else self._taken(w) for at, w in enumerate(weights)]
            self.layers[place] = core, names, program, taken
        self.norm, self.head = (named(part, self._taken) for part in (self.norm, self.head))
        positions = positions if positions is None or positions.dim() == 2 else positions[0]  # the axes agree
        self.position = int(cache.get_seq_length()) if positions is None else positions[:, -1:]

    def _positions(self, start: int, end: int) -> Tensor:
        return self.position + torch.arange(start, end, device=self.embedding.device)[None]

    def ends(self, start: int, end: int) -> dict[str, Any]:
        learned = self.learned and self.learned(self._positions(start, end)).expand(self.batch, -1, -1)[:, :, None]
        learned = None if learned is None else learned.detach().to(self.dtype)
        embedding = {"embedding": self.embedding, "embedding_scale": self.stack.embedding_scale, "positions": learned}
        return embedding | {"norm": self.norm, "head": self.head}

    def halves(self, start: int, end: int, stores: list[Store]) -> Iterator[tuple[Any, Any]]:
        like, positions, batch = self.embedding, self._positions(start, end), self.batch
        seeds = iter(() if self.seeds is None else self.seeds)
        mask = None if self.mask is None else F.pad(self.mask.bool(), (0, end - 1), value=True)
        zeros = functools.cache(lambda heads, dim: like.new_zeros(batch, heads, end - start, dim))

        @functools.cache
        def of_positions(rotary: Any, core: Any) -> dict[str, Tensor]:
            """The model's own tables, for the segment's positions."""
            tables = rotary and getattr(self.backbone, rotary.child)(
                self.source[:batch, None], positions.expand(*rotary.axes, -1, -1), *rotary.extras
            )
            return {name: x.float() for name, x in position_inputs(core, tables, positions, batch, like.dtype).items()}

        inputs: dict[str, Any]
        for slot, (rotary, (core, names, program, weights)) in enumerate(
            zip(self.stack.rotaries, self.layers, strict=True)
        ):
            entry = self.cache.layers[slot]
            if core is None:
                inputs = _recurrent_inputs(entry, stores)
            else:
                inputs = self._kv_inputs(slot, zeros(entry.keys.size(1), entry.keys.size(3)), stores)
                inputs["key_mask"] = None if mask is None else mask[:, -inputs["k_cache"].size(1) :]
                inputs |= of_positions(rotary, core._replace(cache_slot=None, dropout=0.0))
            pool = [*map(inputs.get, names), *weights, *itertools.islice(seeds, program.seeds)]
            yield from ((step.run.handles, tuple(pool[place] for place in step.places)) for step in program.steps)

    def _kv_inputs(self, slot: int, room: Tensor, stores: list[Store]) -> dict[str, Any]:
        """The entry becomes a view of the buffers, so that its tokens are not held twice."""
        cache, entry = self.cache, self.cache.layers[slot]
        length, dtypes = entry.keys.size(2), (entry.keys.dtype, entry.values.dtype)  # under autocast, RoPE widens keys
        keys, values = (torch.cat((old, room), 2).to(room.dtype) for old in (entry.keys, entry.values))
        entry.keys, entry.values = keys.narrow(2, 0, length), values.narrow(2, 0, length)

        def store(steps: int) -> None:
            cache.update(keys.narrow(2, length, steps), values.narrow(2, length, steps), slot)
            entry.keys, entry.values = map(Tensor.to, (entry.keys, entry.values), dtypes)

        stores.append(store)
        return {"k_cache": keys.transpose(1, 2), "v_cache": values.transpose(1, 2)}


def _recurrent_inputs(entry: Any, stores: list[Store]) -> dict[str, Any]:
    """Steps alternate between two copies of each state, so a step that is interrupted or unwanted leaves no trace."""
    conv_state, state = (getattr(entry, name)[0] for name in _RECURRENT_INPUTS)
    copies = torch.stack([conv_state] * 2), torch.stack([state.float()] * 2)

    def store(steps: int) -> None:
        conv_state.copy_(copies[0][steps % 2])
        state.copy_(copies[1][steps % 2])
        if hasattr(entry, "cumulative_length_linear"):
            entry.cumulative_length_linear.add_(steps)

    stores.append(store)
    return dict(zip(_RECURRENT_INPUTS, copies, strict=True))
