"""The private names of TRL, whose trainers compute the head themselves.

They give a model a forward that calls the layers, and hands the head's weights to an autograd function among its
globals. Its arguments do not say whose head that is, nor do the layers get the labels, so both are read from its frame.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlm._compat.loading import after_import
from fusedlm._compat.reflection import GO_BETWEENS, callers
from fusedlm._fallback import Unsupported, require

KNOWN_RELEASES = ("1.20", "1.21")  # whose forward has been read, and scores nothing but labelled positions
UNKNOWN = f"TRL's own code runs, since its release is not {' or '.join(KNOWN_RELEASES)}"

_HOME, _FORWARD, _FUNCTION = "trl.trainer.utils", "_fused_forward", "_ChunkedLogProbFunction"
_DISTILLATION, _DIVERGENCE = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"
_RESULTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")
_IGNORED = -100
# Trainers that compare whole logits, by package, and their methods that see the logits.
_ON_LOGITS = {"gkd": "GKDTrainer", "gold": "GOLDTrainer", "iw_opd": "IWOPDTrainer"}
_READERS = ("generalized_jsd_loss", "_get_teacher_logits", "_reduce_divergence_loss")


class HeadCall(NamedTuple):
    """The function's parameters. A release of TRL that has others keeps its own head."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None
    vocab_size: int | None = None  # from TRL 1.21: the rows of a padded head that are scored


class DivergenceCall(NamedTuple):
    """The parameters of DistillationTrainer's loss, which also returns the summed entropy and the token count."""

    student_hidden_states: Tensor
    teacher_hidden_states: Tensor
    student_lm_head_weight: Tensor
    teacher_lm_head_weight: Tensor
    completion_mask: Tensor
    beta: float
    num_items_in_batch: Tensor | int | None = None
    student_lm_head_bias: Tensor | None = None
    teacher_lm_head_bias: Tensor | None = None
    student_logit_scale: float = 1.0
    teacher_logit_scale: float = 1.0
    student_final_logit_softcapping: float | None = None
    teacher_final_logit_softcapping: float | None = None
    temperature: float = 1.0
    vocab_size: int | None = None


Serve = Callable[[Any, HeadCall], dict[str, Tensor]]  # of a model: the results that it can give, by name
# Of a student: all the results, or None. The call is None in a release whose loss has not been read.
Distil = Callable[[nn.Module, DivergenceCall | None], tuple[Tensor, ...] | None]


def _is_known() -> bool:
    return ".".join(getattr(sys.modules.get("trl"), "__version__", "").split(".")[:2]) in KNOWN_RELEASES


def scoring() -> tuple[Any, Any, bool, Any] | None:
    """If the caller's result goes to TRL's forward: the model, its labels, whether those are shifted, and the mask."""
    is_direct = True
    for frame, home, name in callers() if _HOME in sys.modules else ():
        if home == _HOME and (is_direct or name == _FORWARD):
            require(name == _FORWARD and _is_known(), UNKNOWN)
            given = frame.f_locals
            require(is_direct or not given["fused_lm_head"], "other code stands between TRL and the layers")
            shifted, mask = given["shift_labels"], given["kwargs"].get("attention_mask")
            labels = given["labels"] if shifted is None else shifted
            return (given["self"], labels, shifted is not None, mask) if given["fused_lm_head"] else None
        is_direct = is_direct and home.startswith(GO_BETWEENS)
    return None


def averages_tokens() -> bool:
    """Whether the trainer that is calling will take the plain mean of the tokens' losses."""
    for frame, home, name in callers() if _is_known() else ():
        if (home, name) == ("trl.trainer.sft_trainer", "compute_loss"):
            return frame.f_locals["self"].args.loss_type != "dft"
    return False


def without_head(forward: Any) -> Any:
    """What TRL's forward passes an ordinary call on to. Any other forward is returned as it is."""
    function: Any = getattr(forward, "__func__", forward)
    if not inspect.isfunction(function) or function.__code__.co_name != _FORWARD or not _is_known():
        return forward
    return inspect.getclosurevars(function).nonlocals.get("original_forward", forward)


class _Dispatcher(NamedTuple):
    """Takes the place of the function, and leaves it what `serve` does not give."""

    stock: Any
    serve: Serve

    def apply(self, *args: Any) -> Any:
        caller, call = {} if torch.compiler.is_compiling() else sys._getframe(1).f_locals, HeadCall(*args)
        if not isinstance(model := caller.get("self"), nn.Module):
            return self.stock.apply(*args)
        scored = call
        if _is_known() and not caller["compact"]:  # on a CPU it passes the ignored positions too, and drops the results
            scored = call._replace(targets=call.targets.where(caller["mask"].flatten(), _IGNORED))
        if not (results := self.serve(model, scored)):
            return self.stock.apply(*args)
        # The log-probs stay ours even so: a reference model asks for less, and must round as the policy does.
        if missing := tuple(name for name in call.outputs if name not in results):
            with torch.no_grad():
                theirs = self.stock.apply(*call._replace(outputs=missing)[: len(args)])
            results = dict(zip(_RESULTS, theirs, strict=True)) | results
        return tuple(results[name] if name in ("log_probs", *call.outputs) else None for name in _RESULTS)


class _Reference:
    """A trainer's `ref_model`, which calls `match(policy, reference)` whenever the trainer reaches for it."""

    def __init__(self, match: Callable[[nn.Module, nn.Module], None]) -> None:
        self.match = match

    def __get__(self, trainer: Any, kind: type | None = None) -> Any:
        state = {} if trainer is None else vars(trainer)
        if "ref_model" not in state:
            raise AttributeError("ref_model")
        if isinstance(state.get("model"), nn.Module) and isinstance(state["ref_model"], nn.Module):
            self.match(state["model"], state["ref_model"])
        return state["ref_model"]

    def __set__(self, trainer: Any, model: Any) -> None:
        vars(trainer)["ref_model"] = model

    def __delete__(self, trainer: Any) -> None:
        del vars(trainer)["ref_model"]


def _replace_function(serve: Serve, scope: ModuleType) -> None:
    stock: Any = getattr(scope, _FUNCTION, None)
    parameters = tuple(inspect.signature(stock.forward).parameters)[1:] if hasattr(stock, "forward") else ()
    if parameters in (HeadCall._fields, HeadCall._fields[:-1]):
        setattr(scope, _FUNCTION, _Dispatcher(stock, serve))


def _replace_divergence(distil: Distil, scope: ModuleType) -> None:
    if not inspect.isfunction(stock := getattr(scope, _DIVERGENCE, None)):
        return
    is_same = tuple(inspect.signature(stock).parameters) in (DivergenceCall._fields, DivergenceCall._fields[:-1])

    @functools.wraps(stock)
    def divergence(*args: Any, **kwargs: Any) -> Any:
        caller = {} if torch.compiler.is_compiling() else sys._getframe(1).f_locals
        if not isinstance(student := caller.get("unwrapped_student"), nn.Module):
            return stock(*args, **kwargs)
        call = DivergenceCall(*args, **kwargs) if is_same and _is_known() else None
        return distil(student, call) or stock(*args, **kwargs)

    setattr(scope, _DIVERGENCE, divergence)


class Rows(NamedTuple):
    """Stands for some of a model's logits in a trainer's `compute_loss`, which only indexes and widens them."""

    source: Any
    positions: Tensor  # flat, in the shape of the logits but for a vocabulary of 1

    def __getitem__(self, key: Any) -> "Rows":
        return Rows(self.source, self.positions[key])

    def float(self) -> "Rows":
        return self


class _Unbuilt(NamedTuple):
    """Stands for a model there."""

    model: nn.Module
    run: Callable[..., Rows]

    def __call__(self, **inputs: Any) -> SimpleNamespace:
        return SimpleNamespace(logits=self.run(**inputs))

    def eval(self) -> None:
        self.model.eval()


def _require_divergence(trainer: Any, stock: Any, scope: ModuleType) -> None:
    """Refuses unless `stock`, its `compute_loss`, gives the logits to TRL's divergence and to nothing else."""
    require(_is_known(), UNKNOWN)
    methods = stock, *(getattr(trainer, name) for name in _READERS if hasattr(trainer, name))
    is_theirs = all(getattr(method, "__globals__", None) is vars(scope) for method in methods)
    require(is_theirs, "other code has replaced the trainer's loss")
    setting = vars(trainer).get
    require(not (setting("use_uld_loss") or setting("xtoken_loss_fn")), "TRL's cross-tokenizer loss reads the logits")
    is_partial = setting("distillation_objective") == "iw_opd" or setting("loss_top_k") or setting("use_teacher_server")
    require(not is_partial, "TRL scores a subset of the vocabulary")
    require(not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled), "FSDP or DeepSpeed manages the heads")


def _replace_loss(comparison: Callable[[nn.Module], Any], name: str, scope: ModuleType) -> None:
    """TRL's own `compute_loss` runs, on a copy of the trainer whose models and divergence are stand-ins."""
    if not inspect.isfunction(stock := getattr(getattr(scope, name, None), "compute_loss", None)):
        return

    @functools.wraps(stock)
    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if ours := comparison(model):
            try:
                _require_divergence(self, stock, scope)
                require(not (args[0] if args else kwargs.get("return_outputs")), "the trainer asks for the logits")
                pair = [_Unbuilt(each, ours.forward_of(each, inputs)) for each in (model, self.teacher_model)]
            except Unsupported as refusal:
                ours.refuse(refusal)
            else:
                divergence, self = functools.partial(ours.loss, self.generalized_jsd_loss), copy.copy(self)
                model, self.teacher_model, self.generalized_jsd_loss = *pair, divergence
        return stock(self, model, inputs, *args, **kwargs)

    getattr(scope, name).compute_loss = compute_loss


def _watch_references(match: Callable[[nn.Module, nn.Module], None], scope: Any) -> None:
    if hasattr(scope, "_BaseTrainer"):
        scope._BaseTrainer.ref_model = _Reference(match)


@functools.cache
def install(serve: Serve, distil: Distil, comparison: Any, match: Callable[[nn.Module, nn.Module], None]) -> None:
    """Now, or when TRL is imported. A model that is not patched sees no change."""
    after_import(_HOME, functools.partial(_replace_function, serve))
    after_import(_DISTILLATION, functools.partial(_replace_divergence, distil))
    for home, name in _ON_LOGITS.items():
        after_import(f"trl.experimental.{home}.{home}_trainer", functools.partial(_replace_loss, comparison, name))
    after_import("trl.trainer.base_trainer", functools.partial(_watch_references, match))


def why_bypassed(model: nn.Module) -> str | None:
    """The reason, if TRL has given this model a head that does not reach the kernels."""
    for name in ("forward", "_original_forward"):  # accelerate keeps what it wraps under the second
        scope = getattr(vars(model).get(name), "__globals__", {})
        if scope.get("__name__", "").startswith("trl.") and not isinstance(scope.get(_FUNCTION), _Dispatcher):
            return UNKNOWN
    return None
