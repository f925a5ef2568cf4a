"""Loading a model and patching it in one call."""

import re
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from fusedlm._blocks.packed import has_packed_stacks
from fusedlm._fallback import FallbackWarning
from fusedlm._hf.building import keeping_packed
from fusedlm._hf.model import patch_model
from fusedlm._hf.switches import NAMES, Switches, nearest_switch
from fusedlm._hf.versions import check_transformers_version

_NEEDS = {
    "keep_mxfp4": "an MXFP4 checkpoint in safetensors, with no dequantize=True",
    "quantize_experts": "a 4-bit BitsAndBytesConfig, a model with stacked experts",
}
_COMMON_NEEDS = "transformers 5.17 or newer, and no option that shards or renames weights"


class _Patching:
    """Makes an Auto class take fusedlm's switches too, and patch the one model it returns."""

    # Both methods go through this by name: remote code is looked up under the name of the class that is asked.
    _stock: ClassVar[Any]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        """A model with nothing to fuse is returned as it is, with a FallbackWarning."""
        return _load(cls._stock.from_pretrained, (pretrained_model_name_or_path, *model_args), kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _load(cls._stock.from_config, (config,), kwargs)


class AutoFusedModel(_Patching, AutoModel):
    """`AutoModel`, then `patch_model`. Takes the arguments of both."""

    _stock = AutoModel


class AutoFusedForCausalLM(_Patching, AutoModelForCausalLM):
    """`AutoModelForCausalLM`, then `patch_model`. Takes the arguments of both."""

    _stock = AutoModelForCausalLM


class AutoFusedForSequenceClassification(_Patching, AutoModelForSequenceClassification):
    """`AutoModelForSequenceClassification`, then `patch_model`. Takes the arguments of both."""

    _stock = AutoModelForSequenceClassification


def _load(loader: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    switches = {name: kwargs.pop(name) for name in NAMES if name in kwargs}
    check_transformers_version()
    chosen = Switches.parse(switches)  # before minutes are spent on loading

    try:
        with keeping_packed(lambda _: chosen, kwargs):
            loaded = loader(*args, **kwargs)
    except TypeError as error:
        # Only transformers can tell a misspelt switch from a config override such as `rope_theta`.
        refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if refused and refused[1] in kwargs and (nearest := nearest_switch(refused[1])):
            raise TypeError(f"unknown argument {refused[1]!r}. Did you mean the switch {nearest!r}?") from error
        raise

    model = loaded[0] if isinstance(loaded, tuple) else loaded  # a tuple with output_loading_info
    for name, need in _NEEDS.items():
        if switches.get(name) and not any(map(has_packed_stacks, model.modules())):
            warnings.warn(f"{name} has packed no experts. It needs {need}, {_COMMON_NEEDS}.", FallbackWarning, 3)
    try:
        patch_model(model, **switches)
    except NotImplementedError as error:
        warnings.warn(str(error), FallbackWarning, stacklevel=3)
    return loaded
