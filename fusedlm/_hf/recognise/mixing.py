"""Whether a module may mix tokens: give one token a result that depends on the others, or on its place among them.

It may, unless its forward is on the allow-list here, or a probe has run that forward on a light stand-in.
Hooks are not looked at.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fusedlm._compat import transformers as routes
from fusedlm._compat.torch import COMPILED_FUNCTION, WRAPPED_CHILDREN
from fusedlm._fallback import Unsupported, require
from fusedlm._hf.packed_experts.adapters import is_fp8_experts_leaf
from fusedlm._hf.patch import RECORD, Detour, Patch, has_foreign_forward, is_fp8_leaf
from fusedlm._hf.rebind import rebind
from fusedlm._hf.recognise.evidence import is_plain, roots_of
from fusedlm._hf.recognise.probe import agree, isolated, linear_features, random, stand_in_tree, their_errors_refused
from fusedlm._ops.autograd import PLAIN_TYPES

AttentionCheck = Callable[[nn.Module, Tensor, Tensor, Any, dict[str, Any]], None]  # module, q, k, mask and options

TOLERANCE = 1e-3  # between two runs of a light stand-in

_ACTIVATIONS = ("ELU", "GELU", "Hardtanh", "LeakyReLU", "Mish", "ReLU", "SiLU", "Sigmoid", "Softplus", "Tanh")
_ADAPTERS = ("adalora", "boft", "ia3", "ln_tuning", "loha", "lokr", "lora", "oft", "trainable_tokens", "vera")
# The forwards that treat each token alone, or pass a call on, by how their full names start.
_TOKENWISE = (
    *(f"torch.nn.modules.{name}." for name in ("container", "dropout.Dropout", "linear", "module", "sparse.Embedding")),
    *(f"torch.nn.modules.activation.{name}." for name in _ACTIVATIONS),
    *("torch.distributed.", "torch._dynamo.", "torch.nn.utils.parametri"),
    *(f"peft.tuners.{name}." for name in _ADAPTERS),
    *("peft.tuners._buffer_dict.", "peft.utils.other.", "transformers.activations.", "transformers.pytorch_utils."),
    *(f"liger_kernel.transformers.{name}." for name in ("geglu", "layer_norm", "rms_norm", "swiglu")),
    *("bitsandbytes.nn.modules.Linear4bit.", "fusedlm.nn."),
)
# With those that may quantise a batch by one scale. Separate rows would share it too, but padding may change it.
_NEARLY_TOKENWISE = (*_TOKENWISE, "bitsandbytes.", "fusedlm.", "torch.ao.", "transformers.integrations.")
# Others average over tokens, or start at a given one.
_LORA_VARIANTS = tuple(f"peft.tuners.lora.variants.{name}" for name in ("BdLora", "Dora", "MiCA"))
_WEIGHTS = ("bitsandbytes.nn.modules.Params4bit", "torch.distributed.tensor.DTensor")  # beside plain ones
_OTHER_EXPERTS = ("DbrxExperts", "Llama4TextExperts")  # transformers gives the rest an `_apply_gate`
_WRAPPED = ("base_layer", "original_module", *WRAPPED_CHILDREN)  # where PEFT and torch keep a module that they wrap
_LARGEST_WEIGHT = 1 << 26  # that a stand-in may multiply by, which expands it


def full_name(definition: Any) -> str:
    return f"{getattr(definition, '__module__', '')}.{getattr(definition, '__qualname__', '')}"


@functools.lru_cache(maxsize=1024)
def _identity(forward: Any) -> str:
    """Survives pickling, and the subclass that FSDP2 makes of a layer's class."""
    return f"{full_name(forward)}:{getattr(getattr(forward, '__code__', None), 'co_firstlineno', 0)}"


def without_wrappers(module: nn.Module, names: tuple[str, ...] = _WRAPPED) -> nn.Module:
    """By default PEFT's go too, and with them the adapters and the trained copies."""
    inner = next((module._modules[name] for name in names if module._modules.get(name) is not None), None)
    return module if inner is None else without_wrappers(inner, names)


def convolves(module: nn.Module) -> bool:
    """Whether a child of it is a convolution over tokens."""
    children = map(without_wrappers, module.children())
    return any(isinstance(child, nn.Conv1d) and child.kernel_size != (1,) for child in children)


def _kind(module: nn.Module) -> Any:
    """Packed experts compute what their float class does."""
    return getattr(type(module), "float_class", type(module))


def _is_stock_experts(module: nn.Module) -> bool:
    has_experts = hasattr(module, "_apply_gate") or type(module).__name__ in _OTHER_EXPERTS
    return has_experts and _identity(_kind(module).forward).startswith("transformers.")


def _has_unknown_variant(lora: Any) -> bool:
    return not all(full_name(type(variant)).startswith(_LORA_VARIANTS) for variant in lora.lora_variant.values())


def is_replaced(module: nn.Module) -> bool:
    """Whether the instance has a forward that may compute something else. accelerate's hooks call `_old_forward`."""
    if isinstance(module, PreTrainedModel):  # trainers wrap these
        return has_foreign_forward(module)
    state = vars(module)
    forward = state.get("_old_forward", state.get("forward"))
    forward = getattr(forward, COMPILED_FUNCTION, forward)
    if forward is None or isinstance(forward, (Patch, Detour)) or "_kernel_repo" in state:
        return False
    function = getattr(forward, "__func__", forward)
    if function is type(module).forward or type(module).__module__.startswith(("torch._dynamo.", "torch.dist")):
        return False
    return not (getattr(function, "__globals__", {}).get("__name__", "") + ".").startswith(_NEARLY_TOKENWISE)


class AllowList:
    """The allow-list, with what a probe of a whole model has added. Adapters and wrappers come after patching."""

    def __init__(self, model: nn.Module, probed: Iterable[nn.Module]) -> None:
        """`probed`: the stand-ins, whose own code the probe has run."""
        experts = [type(part) for each in filter(_is_stock_experts, model.modules()) for part in each.modules()]
        kinds = {type(part) for part in probed}
        kinds |= {kind for kind in experts if _identity(kind.forward).startswith("transformers.")}
        self.forwards = frozenset(_identity(kind.forward) for kind in kinds)
        self.files = (*sorted({f"{kind.__module__}." for kind in kinds}), *_NEARLY_TOKENWISE)

    def stranger(self, model: nn.Module) -> nn.Module | None:
        """A module that may mix tokens, if there is one. This has to be quick."""
        if torch.compiler.is_compiling():  # which follows classes, and not code objects
            for part in model.modules():
                is_known = f"{type(part).__module__}.{type(part).__name__}.".startswith(self.files)
                if not is_known or (hasattr(part, "lora_variant") and _has_unknown_variant(part)):
                    return part
            return None
        modules: list[Any] = [model]
        kinds = {}
        for module in modules:
            if module is not None:
                state, kinds[type(module)] = module.__dict__, module
                modules += state["_modules"].values()
                if state.get("forward") is not state.get(RECORD) and is_replaced(module):
                    return module
                if state.get("lora_variant") and _has_unknown_variant(module):
                    return module
        for kind, module in kinds.items():
            if (name := _identity(kind.forward)) not in self.forwards and not name.startswith(_NEARLY_TOKENWISE):
                return module
        return None


def require_tokenwise(module: nn.Module) -> None:
    """Raises unless a token's result is the same whatever others the batch holds, and wherever it stands in it.

    For a projection, an MLP or a mixture of experts, with any adapters. Transformers' own classes are probed, which
    takes milliseconds, so keep the answer for as long as the module stays as it is.
    """
    needs_probe = False
    for part in module.modules():
        name, state = _identity(_kind(part).forward), vars(part)
        is_stock = name.startswith(("transformers.models.", "torch.nn.modules.normalization."))
        needs_probe |= is_stock and not _is_stock_experts(part)
        is_known = is_stock or name.startswith(_TOKENWISE) or is_fp8_leaf(part) or is_fp8_experts_leaf(part)
        is_known = is_known and all(map(is_plain, (_kind(part), *roots_of(part)[1:])))
        is_changed = is_replaced(part) or (state.get("lora_variant") and _has_unknown_variant(part))
        is_quantised = RECORD in state and linear_features(part) and not is_fp8_leaf(part)
        drops_tokens = any("capacity" in setting for setting in state)  # as only a long batch would show
        unknown: list[object] = [part] if not is_known or is_changed or is_quantised or drops_tokens else []
        unknown += [w for w in part.parameters(False) if type(w) not in PLAIN_TYPES]
        for kind in map(full_name, map(type, unknown)):
            require(kind in _WEIGHTS, f"a layer has a {kind}, which may mix tokens")
    reason = f"a layer has a {full_name(type(module))}, which may mix tokens"
    if needs_probe:
        with isolated(), their_errors_refused(reason, without_wrappers(module)):
            require(_ignores_other_tokens(light_stand_in(module)), reason)


def _ignores_other_tokens(block: nn.Module) -> bool:
    """Whether some of a batch's tokens, shuffled into one row, keep their results."""
    weights = [weight for part in block.modules() if isinstance(weight := getattr(part, "weight", None), Tensor)]
    if not weights or any(map(is_heavy, block.modules())):
        return False
    tokens, chosen = random(24, weights[0].size(-1)), torch.randperm(24)[:17]
    parameters = inspect.signature(block.forward).parameters.values()
    inputs = sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)

    def run(x: Tensor) -> Tensor:
        output = block(*[x] * inputs)  # a second is the residual
        return (output[0] if isinstance(output, tuple) else output).flatten(0, -2)

    whole = run(tokens.unflatten(0, (2, -1)))
    return len(whole) == len(tokens) and agree(run(tokens[None, chosen]), whole[chosen], TOLERANCE)


def _random(*shape: int) -> Tensor:
    """Its rows overlap, so a matrix takes no room."""
    values = random(sum(shape) + 1)
    values = values * max(shape[-1], 1) ** -0.5 if len(shape) > 1 else 0.8 + 0.2 * values
    return values.as_strided(shape, [1] * len(shape))


def _random_like(tensor: Tensor) -> Tensor:
    """Reads only the shape of a weight, which may be sharded."""
    shape = getattr(tensor, "ds_shape", tensor.shape)  # under ZeRO-3 the tensor itself is empty
    if tensor.is_floating_point():
        return _random(*shape)
    return torch.zeros(shape, dtype=tensor.dtype) if tensor.is_meta else tensor.to("cpu", copy=True)


class _Projection(nn.Module):
    """For a Linear of any kind: each output is one of the inputs, scaled."""

    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__()
        self.sources, self.scales = torch.randint(max(inputs, 1), (outputs,)), random(outputs)
        self.weight, self.bias = _random(outputs, inputs), None

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.sources] * self.scales


class _Experts(nn.Module):
    """For transformers' experts, which are given a list of tokens and their routes, or each expert's tokens in turn."""

    def forward(self, hidden: Tensor, routes: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        if routes is None or weights is None:
            return hidden.tanh()
        return hidden * (weights * (1 + routes % 2)).sum(-1).view(*hidden.shape[:-1], 1)


def light_stand_in(module: nn.Module, equip: Callable[[nn.Module, nn.Module], None] = lambda *_: None) -> Any:
    """A stand-in for a whole tree, in eval mode: its own code, random weights, and GEMMs that cost next to nothing.

    `equip(module, twin)` is called on each part that keeps its own code.
    """

    def replace(part: nn.Module) -> Any:
        if (inner := without_wrappers(part)) is not part:
            return light_stand_in(inner, equip)
        if (features := linear_features(part)) and _identity(type(part).forward).startswith(_NEARLY_TOKENWISE):
            return _Projection(*features)
        return _Experts() if hasattr(part, "_apply_gate") or _is_stock_experts(part) else None

    return stand_in_tree(module, replace, _random_like, equip, training=False, _compiled_call_impl=None)


def is_heavy(twin: nn.Module) -> bool:
    """Whether this part of a light stand-in would take long to run."""
    sizes = (weight.numel() for weight in twin.parameters(recurse=False))
    return not isinstance(twin, nn.Embedding) and max(sizes, default=0) > _LARGEST_WEIGHT


def forbid(twin: nn.Module, reason: str) -> None:
    """Makes a call of this part of a stand-in fail the probe."""

    def forward(*args: Any, **kwargs: Any) -> None:
        raise Unsupported(reason)

    vars(twin)["forward"] = forward


def attend_tokenwise(twin: nn.Module, check: AttentionCheck) -> None:
    """Gives an attention module's stand-in a function in which each token's output depends on its own q, k and v."""

    def attend(
        _: Any, /, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        check(module, query, key, attention_mask, options)
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
        q_and_k = (query + key).tanh()[..., torch.arange(value.size(3)) * query.size(3) // value.size(3)]
        return (value + q_and_k).transpose(1, 2).contiguous(), None

    vars(twin)["forward"] = functools.partial(rebind(type(twin).forward, routes.redirections(type(twin), attend)), twin)


def is_all_stock(twin: nn.Module) -> bool:
    return all(
        _identity(type(part).forward).startswith(("transformers.", "torch.", __name__)) for part in twin.modules()
    )


def mixes_in_training(twin: nn.Module, run: Callable[[Tensor], Tensor], tokens: Tensor) -> bool:
    """Whether, in training mode, a change to every second token shows in the others' results.

    `run` takes [rows, length] ids and gives [rows, length, channels]. Both runs draw the same dropout masks.
    """
    changed, results = tokens.clone(), []
    changed[:, 1::2] = tokens[:, 1::2].roll(1, 1)
    for part in twin.modules():
        vars(part).update(training=True, gradient_checkpointing=False)
    try:
        for ids in (tokens, changed):
            torch.default_generator.manual_seed(0)
            results.append(run(ids)[:, ::2])
    finally:
        for part in twin.modules():
            part.training = False
    return not agree(results[0], results[1], TOLERANCE)
