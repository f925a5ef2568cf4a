"""What the patches of one forward pass tell each other. Every thread has its own."""

from contextvars import ContextVar
from typing import Any, NamedTuple


class Context(NamedTuple):
    """The fields' classes are above this module, so their names are in the comments."""

    live_tokens: Any = None  # LiveTokens: which positions feed a label
    unindexed: str | None = None  # why those do not cover the mask of a call that has labels
    head_pass: Any = None  # LazyPass: the head returns lazy logits
    stack: Any = None  # the module that is making masks for its layers
    given: Any = None  # the position_ids and attention_mask that the outermost model was called with
    splits_mixers: bool = False  # the batch is packed, and every mixer must be told its documents
    shard: Any = None  # Shard: the whole sequence, under sequence parallelism
    classifier: Any = None  # only each row's first token is read
    refusals: Any = None  # by fusion, in a checkpointed layer's first pass. The second repeats them.


_current = ContextVar("fusedlm_context", default=Context())  # noqa: B039  # it is immutable
current = _current.get  # torch.compile cannot trace this


def amend(**fields: Any) -> None:
    """Sets fields until the innermost `scope` ends."""
    _current.set(current()._replace(**fields))


class scope:
    """Sets fields for the length of a `with` block."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __enter__(self) -> None:
        self._token = _current.set(current()._replace(**self._fields))

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
