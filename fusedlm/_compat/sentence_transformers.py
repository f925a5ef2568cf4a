"""The private names of sentence-transformers, which hands every token's hidden state back to whoever calls it.

So only the callers' frames can show that nothing will read the padding.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fusedlm._compat.reflection import GO_BETWEENS, callers
from fusedlm._fallback import require

KNOWN_RELEASES = "6.0", "6.3"  # whose pooling and losses have been read
UNKNOWN = f"sentence-transformers may read the padding, since its release is not {' or '.join(KNOWN_RELEASES)}"
_NOT_POOLED = "a hook, or a module other than Pooling, may read the padding"
_HANDED_BACK = "the caller of the SentenceTransformer may read the padding"

_PACKAGE = "sentence_transformers"
_CALLERS = (f"{_PACKAGE}.base.modules.transformer", "forward"), (f"{_PACKAGE}.base.model", "forward")
_MODEL = f"{_PACKAGE}.sentence_transformer.model"
# Where `encode` calls the model in each release, and the values of `output_value` that then hide the padding.
_ENCODE = {
    (_MODEL, "encode"): ("sentence_embedding",),
    (_MODEL, "_inference"): ("sentence_embedding", "token_embeddings"),
}
# The trainer's step, and what the cached losses call in both passes. Those keep only the pooled vectors.
_TRAINING = {
    (f"{_PACKAGE}.base.trainer", "compute_loss"),
    (f"{_PACKAGE}.base.losses.gradcache", "embed_minibatch"),
    (f"{_PACKAGE}.sentence_transformer.losses.cached_gist_embed", "embed_minibatch"),
}
_AFTER_POOLING = ("Dense", "Dropout", "LayerNorm", "Normalize")
# These read only the pooled vectors.
_LOSSES = {
    *("angle", "batch_all_triplet", "batch_hard_soft_margin_triplet", "batch_hard_triplet", "batch_semi_hard_triplet"),
    *("contrastive", "cosent", "cosine_similarity", "distill_kl_div", "gist_embed", "margin_mse", "matryoshka", "mse"),
    *("multiple_negatives_ranking", "multiple_negatives_symmetric_ranking", "online_contrastive", "softmax", "triplet"),
}
_LOSS_HOMES = {f"{_PACKAGE}.sentence_transformer.losses.{name}" for name in _LOSSES}
_LOSS_HOMES.add(f"{_PACKAGE}.base.losses.merged_forward")


def _pools(modules: list[Any], is_watched: Callable[[nn.Module], bool]) -> bool:
    """Whether the modules pool the first one's tokens, and nothing else sees those."""
    kinds = [type(module) for module in modules]
    names = [kind.__name__ for kind in kinds if kind.forward.__globals__["__name__"].startswith(_PACKAGE)]
    if len(names) < len(kinds) or names[:2] != ["Transformer", "Pooling"] or any(map(is_watched, modules)):
        return False
    inputs = {getattr(module, "module_input_name", "sentence_embedding") for module in modules[2:]}
    return set(names[2:]).issubset(_AFTER_POOLING) and inputs <= {"sentence_embedding"}


def _wraps(outer: Any, model: nn.Module, is_watched: Callable[[nn.Module], bool]) -> bool:
    """Whether it is the model, or a PeftModel that hands on the model's tokens and shows them to no one."""
    if outer is model or type(outer).__module__ != "peft.peft_model":
        return outer is model
    is_seen = is_watched(outer) or is_watched(outer.base_model) or outer.active_peft_config.is_prompt_learning
    return outer.get_base_model() is model and not is_seen


def only_pools(model: nn.Module, is_watched: Callable[[nn.Module], bool], *, keeps_first: bool) -> bool:
    """Whether sentence-transformers is running the model. Refuses if it may read what the mask hides.

    `keeps_first`: each row's first position is computed in any case. CLS pooling takes that if it has no token to pool.
    """
    if _PACKAGE not in sys.modules:
        return False
    outer = (((home, name), frame) for frame, home, name in callers() if not home.startswith(GO_BETWEENS))
    frames = []
    for expected, (name, frame) in zip(_CALLERS, outer, strict=False):
        if name != expected:
            return False
        frames.append(frame.f_locals)
    transformer, whole = (each["self"] for each in frames)
    require(".".join(sys.modules[_PACKAGE].__version__.split(".")[:2]) in KNOWN_RELEASES, UNKNOWN)
    if not _wraps(transformer.model, model, is_watched):
        return False
    is_usual = frames[0]["method_output_name"] == ("last_hidden_state",) and not whole._forward_hooks
    is_usual = is_usual and transformer.module_output_name == "token_embeddings"
    require(is_usual and _pools(list(whole.children()), is_watched), _NOT_POOLED)
    require(keeps_first or "cls" not in whole[1].pooling_mode, "CLS pooling may read the padding of an empty text")
    name, frame = next(((name, frame) for name, frame in outer if name[0] not in _LOSS_HOMES), (("", ""), frame))
    require(name in _TRAINING or (name in _ENCODE and frame.f_locals["output_value"] in _ENCODE[name]), _HANDED_BACK)
    return True
