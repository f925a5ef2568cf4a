"""Sends a call with `position_ids` the way that keeps its documents apart.

Where masks are enough, the call passes, and nothing waits for the device. Any other stack looks at the positions. If
they restart, it runs its mixers on each document or, when even that has not been shown to be enough, all of itself.
"""

import contextlib
import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from fusedlm._compat import transformers as requests
from fusedlm._compat.reflection import Forward
from fusedlm._compat.torch import FSDP_CHILD, assert_async, is_one_graph, jit_tracing_state
from fusedlm._fallback import Unsupported
from fusedlm._hf import context
from fusedlm._hf.documents import boundaries, caches
from fusedlm._hf.documents.probe import Verdict, is_mixer, probe_packing
from fusedlm._hf.documents.splitting import (
    MASK,
    POSITIONS,
    Documents,
    Inputs,
    has_boundaries,
    refusal,
    without_boundaries,
)
from fusedlm._hf.head.loss import FusedHead
from fusedlm._hf.leaves.delta_net import DOCUMENTS, FusedDeltaNet, Spans
from fusedlm._hf.masks.creators import IMPLEMENTATIONS
from fusedlm._hf.masks.patterns import pattern_of
from fusedlm._hf.masks.stack import CompactMasking
from fusedlm._hf.parallel.shard import Shard, current_shard, option
from fusedlm._hf.patch import Guard, Plan, has_foreign_forward
from fusedlm._hf.rebind import Argument, positional_names
from fusedlm._ops.exchange import slice_input_tensor
from fusedlm._ops.group import UlyssesError
from fusedlm._ops.torch_library import is_capturing

_UNTOLD = "its layer was called without the model's keyword arguments"


def _assert_unpacked(module: nn.Module, positions: Tensor, real: Tensor | None) -> None:
    """For a graph, which cannot branch on the positions. It checks them whenever it runs."""
    reason = "that takes a run for each document, which a CUDA graph, fullgraph=True and torch.export rule out"
    assert_async(~boundaries.restarts(boundaries.text_positions(positions), real).any(), refusal(module, reason))


class HeadGuard(Guard):
    """Tells a stack what the caller gave the model round it, which may drop the positions or make masks of its own."""

    def __init__(self, module_class: type[nn.Module]) -> None:
        self.positions, self.mask = (Argument(module_class.forward, name) for name in (POSITIONS, MASK))

    def __call__(self, forward: Forward, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        positions, mask = self.positions.find(args, kwargs), self.mask.find(args, kwargs)
        if not isinstance(positions, Tensor):
            return forward(model, *args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._tell((positions, mask), forward, model, *args, **kwargs)
        if self.positions.position is None:  # or it names them, and so has a use for them
            if not is_one_graph():
                return self._tell_outside_the_graph((positions, mask), forward, model, *args, **kwargs)
            if positions.dim() == 2:
                shape = len(mask) if isinstance(mask, Tensor) else len(positions), positions.size(1)
                _assert_unpacked(model, positions, boundaries.real_tokens(mask, *shape, positions.device))
        return forward(model, *args, **kwargs)

    def _tell(self, given: tuple[Tensor, Any], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with context.scope(given=context.current().given or given):
            return forward(*args, **kwargs)

    _tell_outside_the_graph = torch.compiler.disable(_tell)


class _Call(NamedTuple):
    """A call of a stack on several tokens that have positions."""

    inputs: Inputs  # every argument by name
    positions: Tensor
    real: Tensor | None
    rows: int
    cache: Any
    callers_mask: bool  # the stack's mask is the one that the caller gave, and not one that a model round it has made


class StackGuard(Guard):
    """Guards a decoder stack."""

    def __init__(self, module_class: type[nn.Module], verdict: Verdict | None, compact: bool) -> None:
        self.verdict, self.compact = verdict, compact  # the second says that fusedlm makes the stack's masks
        self.parameters = positional_names(module_class.forward)

    def __call__(self, forward: Forward, stack: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self._read(stack, args, kwargs)
        if call is None:
            return forward(stack, *args, **kwargs)
        verdict = self.verdict if call.inputs.get(POSITIONS) is not None else None
        if verdict is not None and verdict.allowed.stranger(stack) is not None:
            verdict = None
        if (shard := current_shard()) is not None:
            spans = {DOCUMENTS: _spans_of(shard, call.rows)} if self.verdict and self.verdict.mixers else {}
            return forward(stack, **_for_block(stack, call, verdict, shard), **spans)

        if verdict is not None and not self._masks_suffice(forward, stack, call, verdict):
            verdict = None
        if verdict and call.positions.dim() in verdict.text_axis and not boundaries.has_text_axis(call.positions):
            call.inputs[POSITIONS] = boundaries.with_text_axis(call.positions, call.real)
        if verdict is not None and not verdict.mixers:
            prompt = None if torch.compiler.is_compiling() else _prompt_of(stack, call)
            output = forward(stack, **call.inputs)
            if prompt is not None:
                caches.note(prompt, call.cache, output)
            return output

        if is_one_graph() if torch.compiler.is_compiling() else is_capturing():  # neither can wait for the device
            if isinstance(earlier := caches.length_of(call.cache), Tensor) or not earlier:
                _assert_unpacked(stack, call.positions, call.real)
        elif (documents := _find_documents(stack, call)) is not None:
            return _run_apart(forward, stack, call, documents, by_mixers=verdict is not None)
        return forward(stack, **call.inputs)

    def _read(self, stack: Any, args: tuple[Any, ...], kwargs: Inputs) -> _Call | None:
        """None if the call cannot be packed. Raises if it continues from a cache that was."""
        inputs, cache = dict(zip(self.parameters, args, strict=False)) | kwargs, None
        for name in caches.NAMES:
            if inputs.get(name) is not None:
                caches.require_continuable(cache := inputs[name])
        positions, mask, callers_mask = inputs.get(POSITIONS), inputs.get(MASK), True
        if not torch.compiler.is_compiling() and (given := context.current().given) is not None:
            positions, callers_mask = given[0] if positions is None else positions, given[1] is mask
            mask = mask if isinstance(mask, Tensor) and mask.dim() == 2 else given[1]
        tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        if not isinstance(positions, Tensor) or not isinstance(tokens, Tensor) or tokens.dim() < 2:
            return None
        rows, length = tokens.shape[:2]
        if (length < 2 and current_shard() is None) or not boundaries.numbers_tokens(positions, rows, length):
            return None
        is_causal = inputs.get("is_causal") is not False and getattr(stack.config, "is_causal", True) is not False
        if not is_causal or len(args) > len(self.parameters):
            return None
        real = boundaries.real_tokens(mask, rows, length, positions.device)
        return _Call(inputs, positions, real, rows, cache, callers_mask)

    def _masks_suffice(self, forward: Forward, stack: Any, call: _Call, verdict: Verdict) -> bool:
        """Whether the masks of this call keep documents apart, or are the caller's own affair."""
        mask, implementation = call.inputs.get(MASK), requests.implementation_of(stack.config)
        if _is_finished(mask):
            patterns = [pattern_of(each) for each in _masks_in(mask)]
            return call.callers_mask or all(pattern is not None and pattern.knows_documents for pattern in patterns)
        if not verdict.attends:
            return True
        if implementation in IMPLEMENTATIONS and not requests.has_stock_builder(implementation):
            return False
        if self.compact and forward is not type(stack).forward and implementation in IMPLEMENTATIONS:
            return True
        # Transformers' own rule, which knows no mask.
        if mask is not None:
            return False
        if "flash" in str(implementation):
            told = call.inputs.get("cu_seq_lens_q") is not None or call.rows == 1
            return told and verdict.tells_attention
        told = verdict.tells_masks and requests.finds_documents() and not _uses_cache(stack, call)
        return told and implementation in (*IMPLEMENTATIONS, "flex_attention")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_apart(forward: Forward, stack: Any, call: _Call, documents: Documents, by_mixers: bool) -> Any:
    if jit_tracing_state():
        raise documents.error("a trace would fix their lengths")
    if by_mixers:
        with context.scope(splits_mixers=True):
            output = forward(stack, **call.inputs, **{DOCUMENTS: documents})
    else:
        output = documents.run_stack(functools.partial(forward, stack), call.inputs)
        if not option(stack.config, call.inputs, "return_dict", True):
            output = output.to_tuple()
    caches.note(True, call.cache, output)
    return output


def _for_block(stack: Any, call: _Call, verdict: Verdict | None, shard: Shard) -> Inputs:
    """Under sequence parallelism only masks can keep documents apart. Every rank sees the same positions."""
    reaches_masks = verdict is not None and 2 not in verdict.text_axis
    if shard.positions is None or reaches_masks or not boundaries.restarts(shard.positions, shard.real()).any():
        return call.inputs
    if verdict is None:
        raise UlyssesError(refusal(stack, "each has to run on its own, which sequence parallelism rules out"))
    return call.inputs | {POSITIONS: call.positions.expand(4, -1, -1)}


def _spans_of(shard: Shard, rows: int) -> Spans:
    is_start = None if shard.positions is None else boundaries.restarts(shard.positions, shard.real())
    return Spans(is_start.expand(rows, -1) if is_start is not None and is_start.any() else None, shard)


def _uses_cache(stack: Any, call: _Call) -> bool:
    return call.cache is not None or option(stack.config, call.inputs, "use_cache")


def _prompt_of(stack: Any, call: _Call) -> caches.Prompt | None:
    """None unless the call may fill an empty cache with packed rows."""
    if not _uses_cache(stack, call) or (call.callers_mask and _is_finished(call.inputs.get(MASK))):
        return None
    if is_capturing() or not caches.has_values(call.positions):
        return None
    earlier = caches.length_of(call.cache)
    if isinstance(earlier, Tensor):  # after earlier tokens they count for nothing, like positions that are all 0
        return caches.Prompt(call.positions * (earlier.to(call.positions.device) == 0), call.real)
    return None if earlier else caches.Prompt(call.positions, call.real)


def _is_finished(mask: Any) -> bool:
    """Whether it says which keys each query sees, so that the stack makes no mask."""
    return mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)


def _masks_in(mask: Any) -> list[Any]:
    """Those for attention, of a mask or of a mask for each kind of layer."""
    kinds = mask if isinstance(mask, dict) else {"attention": mask}
    return [each for kind, each in kinds.items() if "attention" in kind and "linear" not in kind]


def _joins_documents(mask: Any, is_start: Tensor) -> bool:
    """Whether a finished mask shows some query a key of an earlier document."""
    length = is_start.size(1)
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return True
    visible = mask if mask.dtype == torch.bool else mask > -1e4 if mask.is_floating_point() else mask != 0
    starts = boundaries.starts_of(is_start).to(mask.device)
    earlier = torch.arange(length, device=mask.device) < starts[:, None, :, None]
    return bool((visible[..., :length] & earlier).any())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _find_documents(stack: nn.Module, call: _Call) -> Documents | None:
    """None unless some row is packed. Tokens after cached ones are not, nor those that the caller's 4-D mask joins."""
    if not caches.has_values(call.positions):
        return None
    is_start = boundaries.restarts(boundaries.text_positions(call.positions), call.real).expand(call.rows, -1)
    mask = call.inputs.get(MASK)
    if not is_start.any() or caches.holds_tokens(call.cache):
        return None
    if call.callers_mask and _is_finished(mask) and any(_joins_documents(each, is_start) for each in _masks_in(mask)):
        return None
    return Documents(is_start, stack, together=_has_peers())


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class MixerGuard(Guard):
    """Guards a recurrence or a convolution. The documents come as a keyword, which a checkpoint keeps for its rerun."""

    def __init__(self, module_class: type[nn.Module]) -> None:
        self.parameters = positional_names(module_class.forward)

    def __call__(self, forward: Forward, mixer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if DOCUMENTS in kwargs:
            return self._run_apart(forward, mixer, *args, **kwargs)
        if not torch.compiler.is_compiling() and context.current().splits_mixers:
            raise ValueError(refusal(mixer, _UNTOLD))
        if current_shard() is not None:
            raise UlyssesError(f"{type(mixer).__name__} cannot be sequence-parallel: {_UNTOLD}")
        return forward(mixer, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_apart(self, forward: Forward, mixer: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        """The keyword holds Documents or Spans. A mixer is causal, so padding on the right needs no mask."""
        told = kwargs.pop(DOCUMENTS)
        inputs = dict(zip(self.parameters[: len(args)], args, strict=True), **kwargs)
        spans, is_fused = told if type(told) is Spans else Spans(told.restarts), type(forward) is FusedDeltaNet
        if (shard := spans.shard) is not None:
            if not is_fused:
                raise UlyssesError(f"{type(mixer).__name__} has changed since the model was patched: patch it again")
            if shard.positions is None and has_boundaries(inputs):
                raise UlyssesError("under sequence parallelism, only position_ids can mark a delta net's documents")
            if shard.padding is not None:  # the stack drops the mask of a block of one token
                inputs[MASK] = slice_input_tensor(shard.padding, 1, group=shard.group)
        if is_fused:
            return forward(mixer, **without_boundaries(inputs), **{DOCUMENTS: spans})

        documents = Documents(spans.restarts, mixer, _has_peers()) if told is spans else copy.copy(told)
        documents.together = documents.together and any(map(_may_communicate, list(mixer.modules())[1:]))
        return documents.merge("hidden states", [forward(mixer, **call) for call in documents.calls(inputs)])


def _may_communicate(module: nn.Module) -> bool:
    """ZeRO-3, FSDP and tensor parallelism hook or wrap the modules whose weights they share out."""
    return bool(module._forward_pre_hooks or module._forward_hooks) or FSDP_CHILD in module._modules


def _reads_text(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and "input_ids" in positional_names(type(model).forward)


def _is_decoder(stack: Any, generates: bool) -> bool:
    """`generates`: it is part of a model with a `generate`. Bidirectional attention keeps transformers' own rule."""
    config = stack.config
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_encoder_decoder", False):
        return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    flags = [part.is_causal for part in stack.modules() if isinstance(getattr(part, "is_causal", None), bool)]
    if any(flags) or (config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and "Encoder" not in type(stack).__name__):
        return True
    return generates and not flags and not getattr(config, "is_encoder_decoder", False)


def plan_documents(plans: Mapping[nn.Module, Plan]) -> None:
    """Guards each decoder stack, its mixers and the models round it."""
    models = {model: set(model.modules()) - {model} for model in plans if isinstance(model, PreTrainedModel)}
    for stack, parts in models.items():
        around = [model for model, inner in models.items() if stack in inner]
        generates = any(hasattr(model, "generate") for model in (stack, *around))
        if not _reads_text(stack) or any(map(_reads_text, parts)) or not _is_decoder(stack, generates):
            continue
        if not has_foreign_forward(stack):
            plan, verdict = plans[stack], None
            mixers = [part for part in parts if is_mixer(part, plans[part]) and not has_foreign_forward(part)]
            with contextlib.suppress(Unsupported):  # then all of the stack runs on each document
                verdict = probe_packing(stack, plans, mixers)
                for mixer in mixers:
                    plans[mixer].guard = MixerGuard(type(mixer))
            masking = plan.fusion.adapter if isinstance(plan.fusion, FusedHead) else plan.fusion
            plan.guard = StackGuard(type(stack), verdict, isinstance(masking, CompactMasking))
        for model in around:  # an encoder-decoder's positions are its encoder's
            if not has_foreign_forward(model) and not getattr(model.config, "is_encoder_decoder", False):
                plans[model].guard = HeadGuard(type(model))
