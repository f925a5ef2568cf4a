"""The private names of transformers, and where its releases differ. The rest of fusedlm is written for the newest."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import transformers
from packaging.version import Version
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils

from fusedlm._compat.reflection import GO_BETWEENS, Amended, Forward, callers, globals_used, names_used
from fusedlm._compat.transformers4 import attention as attention4
from fusedlm._compat.transformers4 import loss as loss4
from fusedlm._compat.transformers4 import masks as masks4

try:
    from transformers import masking_utils
except ImportError:
    masking_utils = None


def since(release: str) -> bool:
    """A release's development versions count as that release."""
    return Version(transformers.__version__).release >= Version(release).release


IS_4X = not since("5.0")
DTYPE = "dtype" if since("4.56") else "torch_dtype"  # in from_pretrained and from_config


def logits_to_keep(forward: Forward) -> str:
    """This forward's name for that argument."""
    return "num_logits_to_keep" if "num_logits_to_keep" in inspect.signature(forward).parameters else "logits_to_keep"


def has_rope(config: Any) -> bool:
    return any(getattr(config, name, None) for name in ("rope_parameters", "rope_scaling", "rope_theta"))


def use_eager_attention(model: Any) -> None:
    if IS_4X:
        attention4.use_eager_attention(model)
    else:
        model.set_attn_implementation("eager")


def set_implementation(config: Any, name: str) -> None:
    """Of attention, in this config and not in those that it holds."""
    vars(config)["_attn_implementation_internal"] = name


def implementation_of(config: Any) -> Any:
    """Of attention, such as "sdpa"."""
    return getattr(config, "_attn_implementation", None)


def experts_function(config: Any) -> Any:
    """The one that the config names, or None for each class's own loop."""
    functions = getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", {})
    return functions.get(getattr(config, "_experts_implementation", None))


def logits_processors(model: Any, config: Any) -> list[Any]:
    """Those that `generate_batch` starts from."""
    return list(model._get_logits_processor(config))


def has_batching_manager(model: Any) -> bool:
    """Whether an earlier call has left one for `generate_batch` to use."""
    return getattr(model, "_cached_continuous_batching_manager", None) is not None


def _collector() -> Any:
    return getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)


def is_recording(output: str) -> bool:
    """Whether a model's forward is collecting these from hooks. torch.compile cannot trace it."""
    return output in (((collector := _collector()) and collector.get()) or ())


def last_recorded(output: str) -> Any:
    """What those hooks have collected last, or None."""
    return next(reversed(_collector().get()[output]), None) if is_recording(output) else None


def can_record(model: Any, output: str) -> bool:
    """Whether it takes these from hooks, and not from what its layers return."""
    return _collector() is not None and output in (getattr(model, "_can_record_outputs", None) or ())


@contextlib.contextmanager
def recording(output: str) -> Iterator[list[Any]]:
    """Collects what those hooks see meanwhile."""
    found: list[Any] = []
    token = _collector().set({output: found})
    try:
        yield found
    finally:
        _collector().reset(token)


def takes_only_loss(any_looks: Callable[[Any], bool]) -> bool:
    """Whether the running model's output goes to Trainer, which drops all but the loss, past no hook that looks."""
    for frame, home, name in callers():
        if (home, name) == ("transformers.trainer", "compute_loss"):
            return frame.f_locals.get("return_outputs") is False and frame.f_locals["self"].compute_loss_func is None
        is_call = (home, name) == ("torch.nn.modules.module", "_call_impl")
        if not home.startswith(GO_BETWEENS) or (is_call and any_looks(frame.f_locals["self"]._forward_hooks)):
            break
    return False


def chosen_functions(config: Any) -> list[Any]:
    """Those of attention and of experts that the config names, if they are in the tables that anyone may add to."""
    chosen = getattr(modeling_utils, TABLE, {}).get(implementation_of(config))
    return [*filter(None, (chosen, experts_function(config)))]


# Attention. A forward finds its function with `TABLE.get_interface(name, eager_attention_forward)`. From 4.48 until the
# first releases of 5, it is `TABLE[name]` or else that global.

# (module, query, key, value, attention_mask, **options): [batch, heads, seq, dim] in, [batch, seq, heads, dim] out.
Attend = Callable[..., tuple[Tensor, Tensor | None]]
TABLE, _EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"


class StockFunctions(NamedTuple):
    """Those that a forward may call, and that the kernels may stand in for."""

    eager: Attend | None
    sdpa: Attend
    table: Any = None  # where the forward looks them up, if it does


def uses_table(forward: Forward) -> bool:
    return TABLE in globals_used(forward)


def stock_functions(forward: Forward) -> StockFunctions | None:
    """None if the forward calls no attention function that can be replaced."""
    used = globals_used(forward)
    if TABLE in used:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        eager = used.get(_EAGER)
        return StockFunctions(eager, sdpa_attention_forward, used[TABLE]) if inspect.isfunction(eager) else None
    calls_torch = IS_4X and "scaled_dot_product_attention" in names_used(forward)
    return StockFunctions(None, attention4.torch_sdpa) if calls_torch else None


def why_unreachable(module_class: type[nn.Module]) -> str:
    """For a class whose forward has no `stock_functions`."""
    if IS_4X and any(stock_functions(other.forward) for other in module_class.__subclasses__()):
        return 'in this release of transformers, it is fused only when loaded with attn_implementation="sdpa"'
    return "it does not go through transformers' attention interface"


def redirections(module_class: type[nn.Module], attend: Attend) -> dict[str, Any]:
    """Globals under which the forward calls `attend(stock, ...)` in place of each `stock(...)`."""
    used = globals_used(module_class.forward)
    if TABLE not in used:
        return attention4.redirect_torch(module_class, attend)
    if "get_interface" in names_used(module_class.forward):
        return {TABLE: _Table(used[TABLE], _attend=attend)}
    return {TABLE: _Table(used[TABLE], _attend=attend), _EAGER: functools.partial(attend, used[_EAGER])}


class _Table(Amended):
    def get_interface(self, implementation: str, default: Attend) -> Attend:
        return functools.partial(self._attend, self._original.get_interface(implementation, default))

    def __getitem__(self, implementation: str) -> Attend:
        return functools.partial(self._attend, self._original[implementation])


# Masks. A creator, such as `create_causal_mask`, works out a request: a dict of lengths, offsets and a mask function.
# It gives that to the builder that is registered for the config's attention implementation.

_ABSENT = object()
_HAS_OFFSETS = masking_utils is not None and "q_offset" in inspect.signature(masking_utils.sdpa_mask).parameters


def masking_member(name: str) -> Any:
    """Of `masking_utils`, or if this release has none, an object that nothing else is."""
    return getattr(masking_utils, name, _ABSENT)


def finds_documents() -> bool:
    """Whether this release's mask creators look at the positions at all."""
    return masking_member("find_packed_sequence_indices") is not _ABSENT


def register_collector() -> None:
    if masking_utils is not None:
        masking_utils.AttentionMaskInterface.register(masks4.COLLECTOR, lambda **request: request)


def collecting(config: Any) -> Amended:
    """A config with which a creator returns its request, and builds nothing."""
    return Amended(config, _attn_implementation=masks4.COLLECTOR)


def has_stock_builder(name: str) -> bool:
    """One that other code has registered under a stock name may give any pattern."""
    return masking_utils is None or masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[name] is masking_member(f"{name}_mask")


def build_mask(implementation: str, request: dict[str, Any]) -> Tensor | None:
    # The builders of 4.x use vmap, which fails while a compact mask is being read.
    if masks4.FROM_METHOD in request or (IS_4X and not request["allow_is_causal_skip"]):
        return masks4.build(implementation, request)
    return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[implementation](**request)


def replace_creator(original: Forward, create: Forward) -> Forward:
    """Calls `create(creator, **arguments)`, as if both were of the newest release."""
    if _HAS_OFFSETS:
        return functools.partial(create, original)
    return functools.partial(masks4.create_with_offsets, create, original)


# The loss. A forward calls `self.loss_function`, which prefers this attribute to the table's entry for its `loss_type`.

LOSS_ATTRIBUTE = "_loss_function"
_PROPERTY: Any = getattr(PreTrainedModel, "loss_function", property())
LOSS_IS_REPLACEABLE = _PROPERTY.fset is not None
_LOSS_TYPE_IS_IN_CONFIG = "config" in names_used(_PROPERTY.fget)  # in 4.46 and 4.47


def loss_function_of(model: Any) -> Any:
    return model.loss_function if LOSS_IS_REPLACEABLE else model._loss_function


def listed_loss(model: Any) -> Any:
    """The table's entry for this model. None in 4.45, which has no table."""
    losses = getattr(modeling_utils, "LOSS_MAPPING", {})
    loss_type = getattr(model.config if _LOSS_TYPE_IS_IN_CONFIG else model, "loss_type", None)
    return losses.get(loss_type, losses.get("ForCausalLM"))


def has_causal_loss_type(model: Any) -> bool:
    return listed_loss(model) is modeling_utils.LOSS_MAPPING["ForCausalLM"]


def ignores_shift_labels(model: Any) -> bool:
    """Whether the stock model would accept them, and score `labels` all the same."""
    if not LOSS_IS_REPLACEABLE:
        return loss4.takes_any_keyword(model)
    return IS_4X and "shift_labels" not in inspect.signature(modeling_utils.LOSS_MAPPING["ForCausalLM"]).parameters
