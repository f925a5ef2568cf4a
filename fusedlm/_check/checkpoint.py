"""Finds the class that a checkpoint was saved from, or a PEFT adapter's base model, and loads it."""

import contextlib
import copy
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import find_adapter_config_file
from transformers.utils import logging as their_logging

from fusedlm._check.errors import CheckError, explained
from fusedlm._compat.bitsandbytes import MAY_REPACK
from fusedlm._compat.transformers import DTYPE

# The classes for PEFT's tasks, and those to try for a config that names none.
_TASKS = {
    "CAUSAL_LM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "SEQ_2_SEQ_LM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "SEQ_CLS": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "TOKEN_CLS": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "QUESTION_ANS": transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    "FEATURE_EXTRACTION": transformers.MODEL_MAPPING,
}
_USUAL = (
    _TASKS["SEQ_2_SEQ_LM"],
    transformers.MODEL_FOR_MASKED_LM_MAPPING,
    _TASKS["CAUSAL_LM"],
    _TASKS["FEATURE_EXTRACTION"],
)
_CLASSIFIERS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The libraries would announce each retry, and list the weights of the layers that are cut."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Found unexpected adapter keys(?!.*missing)")
        for logger in map(logging.getLogger, ("huggingface_hub", "transformers")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if their_logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            stack.callback(their_logging.enable_progress_bar)
            their_logging.disable_progress_bar()
        yield


def _class_of(config: Any, task: str | None) -> Any:
    saved = [getattr(transformers, name, None) for name in config.architectures or ()]
    saved = [kind for kind in saved if kind and isinstance(config, kind.config_class)]
    mappings = [_TASKS[task]] if task in _TASKS else [] if saved else _USUAL
    kinds = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    # The causal class of a vision-language checkpoint may be its text model alone, whose weights have other names.
    kinds = [kind for kind in kinds if isinstance(config, getattr(kind, "config_class", ()))] + saved
    if not kinds:
        raise ValueError(f"transformers has no model for a {type(config).__name__}")
    return kinds[0]


def _require_folder(name: str, subject: str) -> None:
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):  # it would be called a malformed hub name
        raise CheckError(f"cannot load {subject}: there is no such folder")


class Checkpoint:
    """A hub name or a folder, or None for a small Llama with random weights. Only `load` reads the model's weights."""

    def __init__(self, name: str | None) -> None:
        self.name, self.adapter, self.subject = name, None, repr(name)
        if name is None:
            sizes = {"vocab_size": 32000, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
            self.config: Any = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
            self.kind: Any = transformers.LlamaForCausalLM
            return
        _require_folder(name, self.subject)
        with explained(f"cannot load {self.subject}"):
            path = find_adapter_config_file(name)
            settings = json.loads(Path(path).read_text()) if path else {}
        if path:
            self.adapter, self.name = name, settings.get("base_model_name_or_path")
            if not self.name:
                raise CheckError(f"cannot load {self.subject}: the adapter does not name its base model")
            self.subject = f"{self.name!r}, the base model of {name!r}"
            _require_folder(self.name, self.subject)
        with explained(f"cannot load {self.subject}"):
            self.config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            self.kind = _class_of(self.config, settings.get("task_type"))
        quantization = getattr(self.config, "quantization_config", None)
        if quantization and not (isinstance(quantization, dict) and quantization.get("load_in_4bit")):
            raise CheckError(
                f"{self.subject} is quantised, and not in bitsandbytes' 4 bits, so it has no float32 copy; "
                "check its unquantised original"
            )

    def outline(self, config: Any) -> Any:
        """The model on the meta device."""
        with torch.device("meta"):
            return self.kind(copy.deepcopy(config))

    def load(self, config: Any, dtype: torch.dtype) -> Any:
        """`config` may have fewer layers than the checkpoint."""
        if self.name is None:
            return transformers.AutoModelForCausalLM.from_config(config, **{DTYPE: dtype})
        if self.adapter is None:
            return self._load_base(config, dtype)
        with explained(f"cannot load the adapter {self.adapter!r}"):
            import peft

            for name, weight in peft.load_peft_weights(self.adapter, device="cpu").items():
                if name.endswith(_CLASSIFIERS):  # the base model's config does not know
                    config.num_labels = len(weight)
            is_prompt = peft.PeftConfig.from_pretrained(self.adapter).is_prompt_learning  # which loads only frozen
            model = peft.PeftModel.from_pretrained(
                self._load_base(config, dtype), self.adapter, is_trainable=not is_prompt
            )
        if is_prompt:
            model.prompt_encoder.requires_grad_()
        return model

    def _load_base(self, config: Any, dtype: torch.dtype) -> Any:
        with explained(f"cannot load {self.subject}"):
            options = {DTYPE: dtype, "config": config, "output_loading_info": True}
            if getattr(config, "quantization_config", None):
                options["device_map"] = {"": "cpu"}  # as for any other. It would take a GPU by itself.
            model, loading = self.kind.from_pretrained(self.name, **options)
        for module in model.modules():
            if MAY_REPACK in vars(module):  # after which it could not train
                setattr(module, MAY_REPACK, False)
        if 2 * len(loading["missing_keys"]) > len(model.state_dict()):
            raise CheckError(f"cannot load {self.subject}: its weights are not those of a {self.kind.__name__}")
        return model
