"""A patched model under sequence parallelism: its inputs are this rank's block of a sequence.

The outermost transformers model that is called checks the call, and gathers what attention must know of the other
blocks. Whatever one rank refuses, all of them refuse, so none is left waiting in an exchange.
"""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from fusedlm._compat.reflection import Forward
from fusedlm._compat.torch import tree_map_only
from fusedlm._compat.transformers import logits_to_keep
from fusedlm._fallback import Unsupported, require
from fusedlm._hf import context
from fusedlm._hf.documents.boundaries import restarts
from fusedlm._hf.documents.splitting import Inputs
from fusedlm._hf.head.loss import custom_loss
from fusedlm._hf.parallel import shard as blocks
from fusedlm._hf.parallel.probe import Verdict, probe_sharding
from fusedlm._hf.parallel.shard import PADDING, Shard, current_shard, option, tokens_of
from fusedlm._hf.patch import Guard, Plan, has_foreign_forward, patch_of
from fusedlm._hf.rebind import Argument, positional_names
from fusedlm._ops.exchange import Gather, all_gather_numbers, slice_input_tensor
from fusedlm._ops.group import UlyssesError, parallel_group, validate_ulysses_config

_TOKEN_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", "labels"}
_GATHERED = ("attention_mask", "position_ids", "input_ids")
_REFUSAL = [0] * (4 + len(_GATHERED))  # what a rank that is about to raise tells the others, in `_compare_blocks`
_PARTIAL_OUTPUTS = {
    "output_attentions": "each rank has the weights of some heads only",
    "output_router_logits": "the balancing loss would see one block of tokens only",
}
_CANNOT = "a sequence-parallel model cannot"
_TURN_OFF = "To run on whole sequences, call fusedlm.ulysses.set_ulysses_sequence_parallel_group(None) first."


def _plan_in_force(module: nn.Module) -> Plan:
    patch = patch_of(module)
    return patch.plan if patch else Plan()


class ModelGuard(Guard):
    """Guards a transformers model. Without a group it passes calls through."""

    def __init__(self, module_class: type[nn.Module], size: int, obstacle: str | None, inner: Guard | None) -> None:
        self.size = size  # the switch; the group that is set at each call decides
        self.verdict: Verdict | None = None
        self.obstacle = obstacle  # in a model that encloses this one, and has no guard
        self.parameters = positional_names(module_class.forward)
        self.inner = inner  # runs between this guard and the forward

    def __call__(self, forward: Forward, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None:
            forward = functools.partial(self.inner.__call__, forward)
        if current_shard() is None:  # or an enclosing model has seen to it
            if (group := parallel_group()) is not None:
                inputs = dict(**dict(zip(self.parameters[: len(args)], args, strict=True)), **kwargs)
                return self._run_on_block(forward, model, group, inputs)
            if self.size > 1 and not dist.is_initialized():
                raise RuntimeError(
                    f"the model was patched with ulysses_sp_size={self.size}, but torch.distributed is not "
                    "initialised. Start the script with torchrun, and call torch.distributed.init_process_group()."
                )
        return forward(model, *args, **kwargs)

    def check(self, model: nn.Module, ranks: int, plan_of: Callable[[nn.Module], Plan] = _plan_in_force) -> Verdict:
        """Raises unless this many ranks can share the model's sequences."""
        if self.obstacle:
            raise UlyssesError(self.obstacle)
        verdict = self.verdict
        if verdict is None or verdict.custom_loss != custom_loss(model) or verdict.allowed.stranger(model) is not None:
            try:
                verdict = self.verdict = probe_sharding(model, plan_of)
            except Unsupported as refusal:
                cause = refusal.__cause__
                reason = cause if isinstance(cause, UlyssesError) else refusal
                raise UlyssesError(f"{type(model).__name__} cannot be sequence-parallel: {reason}") from cause
        for heads in set(verdict.heads):
            validate_ulysses_config(heads, ranks)
        return verdict

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a compact mask cannot be traced
    def _run_on_block(self, forward: Forward, model: Any, group: ProcessGroup, inputs: Inputs) -> Any:
        try:
            verdict = self.check(model, group.size())
            self._check_call(model, inputs, verdict)
        except (UlyssesError, Unsupported) as error:
            all_gather_numbers(_REFUSAL, group)
            raise UlyssesError(f"{error}\n{_TURN_OFF}") from error.__cause__
        live = _compare_blocks(inputs, group)

        if inputs.get("labels") is not None and inputs.get("num_items_in_batch") is None:
            inputs["num_items_in_batch"] = max(live, 1) / group.size()  # never a mean of the blocks' means
        shard = _gather(model, inputs, group)
        apart = _own_random_numbers(tokens_of(inputs).device, group) if model.training else contextlib.nullcontext()
        with context.scope(shard=shard), apart:
            output = forward(model, **inputs | {"use_cache": False})
        if shard.exchanges != len(verdict.heads):
            raise UlyssesError(
                f"{shard.exchanges} of {len(verdict.heads)} attention layers saw the whole sequence. "
                "Layers were skipped, or have been changed since the model was patched: patch it again."
            )
        return output

    def _check_call(self, model: Any, inputs: Inputs, verdict: Verdict) -> None:
        config, kind = model.config.get_text_config(), type(model).__name__
        given = {name for name, value in inputs.items() if value is not None}
        uses_cache = given & {"cache", "past_key_values"} or inputs.get("use_cache")
        require(not uses_cache, f"{_CANNOT} use a cache, and so cannot generate")
        for name in self.parameters:
            require(name in _TOKEN_INPUTS or not isinstance(inputs.get(name), Tensor), f"{_CANNOT} take {name}")
        kept = inputs.get(logits_to_keep(type(model).forward))
        require(not kept, f"{_CANNOT} take logits_to_keep, and so cannot generate")
        for name, reason in _PARTIAL_OUTPUTS.items():
            require(not option(config, inputs, name), f"{name} is on, but {reason}")
        for state in map(vars, model.modules() if model.training else ()):
            if state.get("layerdrop"):
                raise Unsupported(f"{_CANNOT} train with LayerDrop: every rank must run every layer")
            if state.get("neftune_noise_alpha") and state["_forward_hooks"]:
                raise Unsupported(f"{_CANNOT} train with NEFTune, which would scale its noise by the length of a block")
        blocks.check_shapes(inputs)

        is_numbered = "position_ids" in given or verdict.counts_from_zero
        require(is_numbered, f"{kind} numbers its tokens in a way of its own: pass position_ids")
        if "labels" in given and not inputs.get("return_log_probs") and not verdict.loss_adds_up:
            advice = "Leave out labels, and compute it from the outputs."
            raise Unsupported(f"the loss of {kind} cannot be computed a block at a time. {advice}")
        if "labels" in given and "shift_labels" not in given:  # most often a whole batch that no one has sharded
            raise Unsupported(
                "the target of a block's last token is on the next rank. Pass the batch through "
                "fusedlm.ulysses.shard_batch, or shift the labels before slicing and pass them as shift_labels too."
            )


@contextlib.contextmanager
def _own_random_numbers(device: torch.device, group: ProcessGroup) -> Iterator[None]:
    """Ranks that were seeded alike must not drop the same elements of every block, yet must stay seeded alike."""
    if device.type not in ("cpu", "cuda"):
        yield
        return
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    shared = generator.get_state()
    own = generator.manual_seed(zlib.crc32(shared.numpy().tobytes(), group.rank())).get_state()
    try:
        yield
    finally:
        has_drawn = not generator.get_state().equal(own)
        generator.set_state(shared)
        if has_drawn:  # so that the next call draws others
            torch.rand(1, device=device)


def _to_gather(inputs: Inputs) -> list[str]:
    """The ids only if they are scored themselves: the target of a block's last token is in the next block."""
    scores_ids = inputs.get("return_log_probs") and inputs.get("shift_labels") is None
    return [name for name in _GATHERED if inputs.get(name) is not None and (name != "input_ids" or scores_ids)]


def _compare_blocks(inputs: Inputs, group: ProcessGroup) -> int:
    """Raises unless every rank has a block like this one's. Returns their number of live labels."""
    tokens, positions, gathered = tokens_of(inputs), inputs.get("position_ids"), _to_gather(inputs)
    form = [*tokens.shape[:2], *(name in gathered for name in _GATHERED)]
    digest = blocks.digest(tokens if tokens.dim() == 2 else tokens[..., 0], positions)
    everyone = all_gather_numbers([blocks.live_labels(inputs), digest, *form], group)
    if _REFUSAL in everyone:
        raise UlyssesError(f"rank {everyone.index(_REFUSAL)} of the sequence-parallel group refused this call")
    if any(other[2:] != form for other in everyone):
        forms = "; ".join(
            " with ".join([str([rows, length]), *itertools.compress(_GATHERED, flags)])
            for _, _, rows, length, *flags in everyone
        )
        raise UlyssesError(f"the ranks of the group must have blocks of one shape, but have {forms}")
    if len({other[1] for other in everyone}) == 1 and not _is_a_block_anyway(inputs):
        raise UlyssesError(
            "every rank of the sequence-parallel group was given the same tokens, as if they were a whole batch and "
            f"not its block of one. Pass the batch through fusedlm.ulysses.shard_batch. {_TURN_OFF}"
        )
    return sum(other[0] for other in everyone)


def _is_a_block_anyway(inputs: Inputs) -> bool:
    """For equal blocks: `shard_batch` has made them, or each holds whole documents and so means the same either way."""
    positions = inputs.get("position_ids")
    if PADDING in inputs or inputs.get("shift_labels") is not None:
        return True
    return positions is not None and bool(restarts(positions.repeat(1, 2), None)[:, positions.size(1)].all())


def _gather(model: Any, inputs: Inputs, group: ProcessGroup) -> Shard:
    """Fetches the whole mask and positions, in one exchange. Adds positions and targets to inputs that lack them."""
    tokens = tokens_of(inputs)
    rows, block = tokens.shape[:2]
    length, pads = block * group.size(), inputs.pop(PADDING, 0)

    whole: dict[str, Tensor] = {}
    if names := _to_gather(inputs):
        parts = [inputs[name] != 0 if name == "attention_mask" else inputs[name] for name in names]
        local = torch.stack([part.to(tokens.device, torch.long).expand(rows, -1) for part in parts])
        whole.update(zip(names, Gather.apply(group, local, 2), strict=True))
    if "input_ids" in whole:
        targets = F.pad(whole["input_ids"][:, 1 : length - pads], (0, pads + 1), value=blocks.ignore_index_of(inputs))
        inputs["shift_labels"] = slice_input_tensor(targets, 1, group=group)
    positions = whole.get("position_ids")
    if positions is None:
        positions = torch.arange(length, device=tokens.device).clamp(max=length - pads - 1)[None]
        inputs["position_ids"] = slice_input_tensor(positions, 1, group=group)

    checkpointing = model.training and getattr(model.base_model, "gradient_checkpointing", False)
    cached = option(model.config.get_text_config(), inputs, "use_cache") and not checkpointing
    return Shard(group, length, whole.get("attention_mask"), whole.get("position_ids"), positions.max(), pads, cached)


class RopeRangeGuard(Guard):
    """Guards a rotary embedding whose frequencies may depend on the highest position, by showing it the group's."""

    def __init__(self, module_class: type[nn.Module]) -> None:
        self.position_ids = Argument(module_class.forward, "position_ids")

    def __call__(self, forward: Forward, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        shard = current_shard()
        if shard is None:
            return forward(module, *args, **kwargs)
        positions = self.position_ids.find(args, kwargs)
        highest = shard.highest_position.to(positions).expand(*positions.shape[:-1], 1)
        args, kwargs = self.position_ids.replace(args, kwargs, torch.cat((positions, highest), -1))
        return tree_map_only(Tensor, lambda table: table[..., :-1, :], forward(module, *args, **kwargs))


def _has_scaled_rope(module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", "default")
    scaled = any(kind != "default" for kind in (kinds.values() if isinstance(kinds, dict) else [kinds]))
    return scaled and "position_ids" in positional_names(type(module).forward)


def _why_unguarded(model: nn.Module) -> str:
    return f"{type(model).__name__} cannot be sequence-parallel: other code replaced its forward before it was patched"


def plan_guards(plans: dict[nn.Module, Plan], size: int) -> None:
    """Every model gets a guard, since a group may be set at any time after it is patched."""
    models = [module for module in plans if isinstance(module, PreTrainedModel)]
    obstacles = {
        inner: _why_unguarded(model) for model in filter(has_foreign_forward, models) for inner in model.modules()
    }
    for model in models:
        if not has_foreign_forward(model):
            plans[model].guard = ModelGuard(type(model), size, obstacles.get(model), plans[model].guard)
        # Not one inside a layer, which may be run again after the forward pass.
        for child in filter(_has_scaled_rope, model.children()):
            if not has_foreign_forward(child):
                plans[child].guard = RopeRangeGuard(type(child))


def require_parallel(subject: nn.Module, plans: dict[nn.Module, Plan], size: int) -> None:
    """Raises unless `size` ranks can share the sequences of every model in `subject`. Does not communicate."""
    models = [module for module in subject.modules() if isinstance(module, PreTrainedModel)]
    if not models:
        raise UlyssesError(f"ulysses_sp_size needs a transformers model, and {type(subject).__name__} holds none")
    inner = {part for model in models for part in model.modules() if part is not model}
    for model in (model for model in models if model not in inner):
        guard = plans[model].guard
        if not isinstance(guard, ModelGuard):
            raise UlyssesError(_why_unguarded(model))
        guard.check(model, size, plans.__getitem__)
