"""Keeps a quantised checkpoint from being trained on in float, in a program that never asks for quantisers.

transformers drops the tensors for which a model has no place, and Trainer loads without `strict`. So importing this
module adds three checks to PreTrainedModel, now or when transformers first defines it. They act only on a checkpoint
that has fusedlm's tensors. A process without them is stopped by NOTICE. It imports neither torch nor transformers.
"""

import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from fusedlm._compat.loading import LOADER, after_import, around_loader

_LEFT_BEHIND = "_fusedlm_ranges_left_behind"  # on a float model that was loaded from a checkpoint with ranges
# transformers takes this entry of config.json for the name of the weights' file, and quotes it as it refuses it.
WEIGHTS_FILE = "transformers_weights"
NOTICE = "quantised by fusedlm. Install or upgrade fusedlm, and load it with fusedlm.quantization.from_pretrained"
# The module that owns a stored tensor of ours, and the member of it that the tensor needs.
RANGE_KEY = re.compile(r"(?:(.*)\.)?((?:_input|_weight|matmul|layernorm)_quantizer(?:_\d)?)\._settings")
STEP_KEY = re.compile(r"(?:(.*)\.)?(weight_step|input_step)")


def _homeless(model: Any, keys: Iterable[str], pattern: re.Pattern[str]) -> str | None:
    """The first such key that is for one of the model's modules, if the model is wholly in float."""
    matches = [match for key in keys if key.endswith(("._settings", "_step")) and (match := pattern.fullmatch(key))]
    modules = dict(model.named_modules(remove_duplicate=False)) if matches else {}
    if any("weight_step" in module._buffers or "_settings" in module._buffers for module in modules.values()):
        return None
    for match in matches:
        path, prefix = match[1] or "", f"{model.base_model_prefix}."
        for name in (path, path.removeprefix(prefix), prefix + path):  # a head may have been added or left out
            if name in modules and not hasattr(modules[name], match[2]):
                return match[0]
    return None


def allow_training(model: Any) -> None:
    """The caller has chosen between quantisers and float."""
    for module in model.modules():
        vars(module).pop(_LEFT_BEHIND, None)


def left_ranges_behind(model: Any) -> bool:
    return any(_LEFT_BEHIND in vars(module) for module in model.modules())


def _refuse_training(model: Any) -> None:
    if model is not None and _LEFT_BEHIND in vars(model):
        raise RuntimeError(
            f"this {type(model).__name__} was loaded from a quantised checkpoint without its ranges, and would train "
            "in float. To go on with quantisation-aware training, load it with fusedlm.quantization.from_pretrained. "
            "To train in float, first call fusedlm.quantization.remove_qdq(model)."
        )


def _check_leftovers(arguments: dict[str, Any], load: Callable[[], Any]) -> Any:
    """Looks at the tensors that from_pretrained drops."""
    given = (*arguments.values(), *arguments.get("args", ()))  # other code may have hidden the signature
    model: Any = next((x for x in given if hasattr(x, "_modules")), None)
    result = load()
    report = result[0] if isinstance(result, tuple) else result
    keys = () if model is None else getattr(report, "unexpected_keys", ())
    key = _homeless(model, keys, STEP_KEY)
    if key and all(f"{key.rpartition('.')[0]}.{step}" in keys for step in ("weight_step", "input_step")):
        raise RuntimeError(
            f"the checkpoint is in int8, which is a mismatch for a float {type(model).__name__}. Load it with "
            "fusedlm.quantization.from_pretrained."
        )
    if _homeless(model, keys, RANGE_KEY):
        reference = weakref.ref(model)
        for module in model.modules():
            if hasattr(module, "base_model_prefix"):  # a transformers model
                vars(module)[_LEFT_BEHIND] = True
        for parameter in model.parameters():  # for a loop that never calls train()
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda _: _refuse_training(reference()))
    return result


def _install(modeling_utils: ModuleType) -> None:
    if int(sys.modules["transformers"].__version__.partition(".")[0]) < 5:  # which has no quantisers to resume with
        return
    base = modeling_utils.PreTrainedModel
    stock_train = base.train

    @functools.wraps(stock_train)
    def train(self: Any, mode: bool = True) -> Any:
        if mode:
            _refuse_training(self)
        return stock_train(self, mode)

    def _load_from_state_dict(self: Any, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        errors = others[-1]  # which load_state_dict raises, strict or not
        keys = (key.removeprefix(prefix) for key in state_dict if key.startswith(prefix))
        if (key := _homeless(self, keys, RANGE_KEY)) and not any("fusedlm" in error for error in errors):
            errors.append(
                f"The checkpoint has ranges, such as {prefix}{key}, but this {type(self).__name__} has no quantisers "
                "to take them, and would go on in float. First call fusedlm.quantization.add_qdq(model). For a float "
                "model, call fusedlm.quantization.remove_qdq(model) after loading."
            )
        super(base, self)._load_from_state_dict(state_dict, prefix, *others)

    base.train, base._load_from_state_dict = train, _load_from_state_dict
    if LOADER in vars(base):
        setattr(base, LOADER, around_loader(vars(base)[LOADER], _check_leftovers))


class _WeightsFile:
    """That attribute of every config, however it is built. It never holds NOTICE, whose place the checks take."""

    def __get__(self, config: Any, kind: type | None = None) -> Any:
        if config is None or vars(config).get(WEIGHTS_FILE, NOTICE) == NOTICE:  # a config may be older than the import
            raise AttributeError(WEIGHTS_FILE)
        return vars(config)[WEIGHTS_FILE]

    def __set__(self, config: Any, value: Any) -> None:
        if value != NOTICE:
            vars(config)[WEIGHTS_FILE] = value

    def __delete__(self, config: Any) -> None:
        vars(config).pop(WEIGHTS_FILE, None)


def _lift_notice(configuration_utils: ModuleType) -> None:
    if base := getattr(configuration_utils, "PreTrainedConfig", None):  # its name from transformers 5
        setattr(base, WEIGHTS_FILE, _WeightsFile())


after_import("transformers.configuration_utils", _lift_notice)
after_import("transformers.modeling_utils", _install)
