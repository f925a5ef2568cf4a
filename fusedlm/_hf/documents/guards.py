"""Sends a call with `position_ids` the way that keeps its documents apart.

Where masks are enough, the call passes, and nothing waits for the device. Any other stack looks at the positions. If
they restart, it runs its mixers on each document or, when even that has not been shown to be enough, all of itself.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from fusedlm._compat import transformers as requests
from fusedlm._fallback import run_while_tracing
from fusedlm._hf.documents import boundaries, caches
from fusedlm._hf.documents.splitting import MASK, POSITIONS, Documents, Inputs, Unsplittable, run_mixer, run_stack
from fusedlm._hf.documents.trial import DOCUMENTS, Verdict, is_mixer, judge
from fusedlm._hf.head.loss import FusedHead
from fusedlm._hf.masks.creators import IMPLEMENTATIONS
from fusedlm._hf.masks.patterns import pattern_of
from fusedlm._hf.masks.stack import CompactMasking
from fusedlm._hf.parallel.guards import ModelGuard
from fusedlm._hf.parallel.shard import Shard, current_shard
from fusedlm._hf.patch import Fusion, Guard, Plan, has_foreign_forward
from fusedlm._hf.rebind import Argument, Forward, positional_names
from fusedlm._ops.group import UlyssesError
from fusedlm._ops.torch_library import is_capturing

_TOKENS = ("input_ids", "inputs_embeds")


class _Given(NamedTuple):
    """What the caller gave the outermost model, which may drop the positions or make masks of its own."""

    positions: Any
    mask: Any


_given: ContextVar[_Given | None] = ContextVar("fusedlm_given", default=None)
_splitting: ContextVar[bool] = ContextVar("fusedlm_splitting", default=False)  # every mixer must be told the documents


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _refusal(module: nn.Module, reason: object) -> str:
    return (
        f"fusedlm cannot keep the documents of this packed batch apart in {type(module).__name__}: {reason}. "
        "Give each document a row of its own."
    )


@run_while_tracing
def _is_one_graph() -> bool:
    """Whether torch.compile or torch.export must trace this call without a graph break."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        return bool(InstructionTranslator.current_tx().one_graph)
    except AttributeError:  # Dynamo is not running: torch.export traces by itself
        return True


def _cannot_wait() -> bool:
    return _is_one_graph() if torch.compiler.is_compiling() else is_capturing()


def _assert_unpacked(module: nn.Module, positions: Tensor, real: Tensor | None) -> None:
    """For a graph, which cannot branch on the positions. It checks them whenever it runs."""
    reason = "that takes a run for each document, which a CUDA graph, fullgraph=True and torch.export rule out"
    torch._assert_async(
        ~boundaries.restarts(boundaries.text_positions(positions), real).any(), _refusal(module, reason)
    )


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class HeadGuard(Guard):
    """Guards a model round a decoder stack, and tells the stack what the caller gave."""

    def __init__(self, module_class: type[nn.Module]) -> None:
        self.positions, self.mask = (Argument(module_class.forward, name) for name in (POSITIONS, MASK))

    def __call__(self, forward: Forward, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        positions = self.positions.find(args, kwargs)
        if not isinstance(positions, Tensor):
            return forward(model, *args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._tell(forward, model, positions, args, kwargs)
        if self.positions.position is not None:  # it names them, and so has a use for them
            return forward(model, *args, **kwargs)
        if not _is_one_graph():
            return self._tell_outside_the_graph(forward, model, positions, args, kwargs)
        mask = self.mask.find(args, kwargs)
        if positions.dim() == 2:
            rows = len(mask) if isinstance(mask, Tensor) else len(positions)
            _assert_unpacked(model, positions, boundaries.real_tokens(mask, rows, positions.size(1), positions.device))
        return forward(model, *args, **kwargs)

    def _tell(self, forward: Forward, model: Any, positions: Tensor, args: tuple[Any, ...], kwargs: Inputs) -> Any:
        token = _given.set(_given.get() or _Given(positions, self.mask.find(args, kwargs)))
        try:
            return forward(model, *args, **kwargs)
        finally:
            _given.reset(token)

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
        self.positions = Argument(module_class.forward, POSITIONS)
        self.caches = [Argument(module_class.forward, name) for name in caches.NAMES]

    def __call__(self, forward: Forward, stack: Any, /, *args: Any, **kwargs: Any) -> Any:
        cache = None
        for argument in self.caches:
            if (found := argument.find(args, kwargs)) is not None:
                caches.require_continuable(cache := found)
        given = None if torch.compiler.is_compiling() else _given.get()
        if given is None and self.positions.find(args, kwargs) is None:
            return forward(stack, *args, **kwargs)
        call = self._read(stack, args, kwargs, given, cache)
        if call is None:
            return forward(stack, *args, **kwargs)

        verdict = self.verdict if call.inputs.get(POSITIONS) is not None else None
        if verdict is not None and verdict.roster.stranger(stack) is not None:
            verdict = None
        if (shard := current_shard()) is not None:
            return forward(stack, **self._for_block(stack, call, verdict, shard))
        if verdict is not None and self._masks_suffice(forward, stack, call, verdict):
            if call.positions.dim() in verdict.text_axis and not boundaries.has_text_axis(call.positions):
                lifted = boundaries.with_text_axis(call.positions, call.real)
                args, kwargs = self.positions.replace(args, kwargs, lifted)
            if not verdict.mixers:
                return self._run_noting_positions(forward, stack, call, args, kwargs)
        else:
            verdict = None

        if _cannot_wait():
            if _counted_on_host(cache) == 0:
                _assert_unpacked(stack, call.positions, call.real)
            return forward(stack, *args, **kwargs)
        documents = _find_documents(call)
        if documents is None:
            return forward(stack, *args, **kwargs)
        return self._run_apart(forward, stack, call, documents, verdict is not None, args, kwargs)

    def _read(
        self, stack: Any, args: tuple[Any, ...], kwargs: Inputs, given: _Given | None, cache: Any
    ) -> _Call | None:
        """None if the call cannot be packed."""
        inputs = dict(zip(self.parameters, args, strict=False)) | kwargs
        tokens = inputs.get(_TOKENS[0]) if inputs.get(_TOKENS[1]) is None else inputs[_TOKENS[1]]
        if not isinstance(tokens, Tensor) or tokens.dim() < 2 or len(args) > len(self.parameters):
            return None
        rows, length = tokens.shape[:2]
        positions, mask = inputs.get(POSITIONS), inputs.get(MASK)
        callers_mask = given is None or given.mask is mask
        if given is not None:
            positions = given.positions if positions is None else positions
            mask = mask if isinstance(mask, Tensor) and mask.dim() == 2 else given.mask
        if (length < 2 and current_shard() is None) or not boundaries.numbers_tokens(positions, rows, length):
            return None
        if inputs.get("is_causal") is False or getattr(stack.config, "is_causal", True) is False:
            return None
        assert isinstance(positions, Tensor)
        real = boundaries.real_tokens(mask, rows, length, positions.device)
        return _Call(inputs, positions, real, rows, cache, callers_mask)

    def _masks_suffice(self, forward: Forward, stack: Any, call: _Call, verdict: Verdict) -> bool:
        """Whether the masks of this call keep documents apart, or are the caller's own affair."""
        mask, implementation = call.inputs.get(MASK), stack.config._attn_implementation
        if _is_finished(mask):
            patterns = [pattern_of(each) for each in _masks_in(mask)]
            return call.callers_mask or all(pattern is not None and pattern.knows_documents for pattern in patterns)
        if not verdict.attends:
            return True
        if implementation in IMPLEMENTATIONS and not requests.has_stock_builder(implementation):
            return False
        if self.compact and isinstance(forward, Fusion) and implementation in IMPLEMENTATIONS:
            return True
        # Transformers' own rule, which knows no mask.
        if mask is not None:
            return False
        if "flash" in str(implementation):
            told = call.inputs.get("cu_seq_lens_q") is not None or call.rows == 1
            return told and verdict.tells_attention
        told = verdict.tells_masks and requests.finds_documents() and not _uses_cache(stack, call)
        return told and implementation in (*IMPLEMENTATIONS, "flex_attention")

    def _run_noting_positions(
        self, forward: Forward, stack: Any, call: _Call, args: tuple[Any, ...], kwargs: Inputs
    ) -> Any:
        prompt = None if torch.compiler.is_compiling() else _prompt_of(stack, call)
        output = forward(stack, *args, **kwargs)
        if prompt is not None:
            for cache in filter(caches.is_cache, (call.cache, *caches.in_output(output))):
                caches.note_prompt(cache, prompt)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_apart(
        self,
        forward: Forward,
        stack: Any,
        call: _Call,
        documents: Documents,
        by_mixers: bool,
        args: tuple[Any, ...],
        kwargs: Inputs,
    ) -> Any:
        try:
            if torch._C._get_tracing_state():
                raise Unsplittable("a trace would fix their lengths")
            if by_mixers:
                with _setting(_splitting, True):
                    output = forward(stack, *args, **kwargs, **{DOCUMENTS: documents})
            else:
                inputs = call.inputs | {"return_dict": True}
                output = run_stack(functools.partial(forward, stack), inputs, documents, _has_peers())
                wants_fields = call.inputs.get("return_dict")
                if not (getattr(stack.config, "return_dict", True) if wants_fields is None else wants_fields):
                    output = output.to_tuple()
        except Unsplittable as reason:
            raise ValueError(_refusal(stack, f"each has to run on its own, and {reason}")) from None
        for cache in filter(caches.is_cache, (call.cache, *caches.in_output(output))):
            caches.note_packed(cache)
        return output

    def _for_block(self, stack: Any, call: _Call, verdict: Verdict | None, shard: Shard) -> Inputs:
        """Under sequence parallelism only masks can keep documents apart. Every rank sees the same positions."""
        reaches_masks = verdict is not None and 2 not in verdict.text_axis
        if shard.positions is None or reaches_masks or not boundaries.restarts(shard.positions, shard.real()).any():
            return call.inputs
        if verdict is None:
            raise UlyssesError(_refusal(stack, "each has to run on its own, which sequence parallelism rules out"))
        return call.inputs | {POSITIONS: call.positions.expand(4, -1, -1)}


def _uses_cache(stack: Any, call: _Call) -> bool:
    wanted = call.inputs.get("use_cache")
    return call.cache is not None or bool(getattr(stack.config, "use_cache", False) if wanted is None else wanted)


def _prompt_of(stack: Any, call: _Call) -> caches.Prompt | None:
    """None unless the call may fill an empty cache with packed rows."""
    if not _uses_cache(stack, call) or (call.callers_mask and _is_finished(call.inputs.get(MASK))):
        return None
    if is_capturing() or not caches.has_values(call.positions):
        return None
    earlier = call.cache.get_seq_length() if hasattr(call.cache, "get_seq_length") else 0
    if isinstance(earlier, Tensor):  # after earlier tokens they count for nothing, like positions that are all 0
        return caches.Prompt(call.positions * (earlier.to(call.positions.device) == 0), call.real)
    return None if earlier else caches.Prompt(call.positions, call.real)


def _counted_on_host(cache: Any) -> int:
    """The tokens in the cache, or 0 if telling would wait for the device."""
    count = cache.get_seq_length() if hasattr(cache, "get_seq_length") and len(getattr(cache, "layers", "1")) else 0
    return 0 if isinstance(count, Tensor) else count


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
    earlier = (
        torch.arange(length, device=mask.device) < boundaries.starts_of(is_start).to(mask.device)[:, None, :, None]
    )
    return bool((visible[..., :length] & earlier).any())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _find_documents(call: _Call) -> Documents | None:
    """None unless some row is packed. Tokens after cached ones are not, nor those that the caller's 4-D mask joins."""
    if not caches.has_values(call.positions):
        return None
    is_start = boundaries.restarts(boundaries.text_positions(call.positions), call.real).expand(call.rows, -1)
    mask = call.inputs.get(MASK)
    if not is_start.any() or caches.holds_tokens(call.cache):
        return None
    if call.callers_mask and _is_finished(mask) and any(_joins_documents(each, is_start) for each in _masks_in(mask)):
        return None
    return Documents(is_start)


class MixerGuard(Guard):
    """Guards a recurrence or a convolution. The documents come as a keyword, which a checkpoint keeps for its rerun."""

    def __init__(self, module_class: type[nn.Module]) -> None:
        self.parameters = positional_names(module_class.forward)

    def __call__(self, forward: Forward, mixer: Any, /, *args: Any, **kwargs: Any) -> Any:
        documents = kwargs.pop(DOCUMENTS, None)
        if documents is not None:
            return self._run_apart(forward, mixer, documents, args, kwargs)
        if not torch.compiler.is_compiling() and _splitting.get():
            raise ValueError(_refusal(mixer, "its layer was called without the model's keyword arguments"))
        return forward(mixer, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_apart(
        self, forward: Forward, mixer: Any, documents: Documents, args: tuple[Any, ...], kwargs: Inputs
    ) -> Tensor:
        inputs = dict(zip(self.parameters[: len(args)], args, strict=True), **kwargs)
        together = _has_peers() and any(map(_may_communicate, list(mixer.modules())[1:]))
        return run_mixer(functools.partial(forward, mixer), inputs, documents, together)


def _may_communicate(module: nn.Module) -> bool:
    """ZeRO-3, FSDP and tensor parallelism hook or wrap the modules whose weights they share out."""
    return bool(module._forward_pre_hooks or module._forward_hooks) or "_fsdp_wrapped_module" in module._modules


def _reads_text(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and _TOKENS[0] in positional_names(type(model).forward)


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
    """Adds to the guards that the models have, and guards the mixers."""
    models = {model: set(model.modules()) - {model} for model in plans if isinstance(model, PreTrainedModel)}
    for stack, parts in models.items():
        around = [model for model, inner in models.items() if stack in inner]
        generates = any(hasattr(model, "generate") for model in (stack, *around))
        if not _reads_text(stack) or any(map(_reads_text, parts)) or not _is_decoder(stack, generates):
            continue
        plan = plans[stack]
        if isinstance(plan.guard, ModelGuard):
            mixers = [part for part in parts if is_mixer(part, plans) and not has_foreign_forward(part)]
            verdict = judge(stack, plans, mixers)
            masking = plan.fusion.adapter if isinstance(plan.fusion, FusedHead) else plan.fusion
            plan.guard.inner = StackGuard(type(stack), verdict, isinstance(masking, CompactMasking))
            for mixer in mixers if verdict else ():
                plans[mixer].guard = MixerGuard(type(mixer))
        for model in around:  # an encoder-decoder's positions are its encoder's
            guard = plans[model].guard
            if isinstance(guard, ModelGuard) and not getattr(model.config, "is_encoder_decoder", False):
                guard.inner = HeadGuard(type(model))
