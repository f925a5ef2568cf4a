"""A temporary wrapper round a method of every transformers model."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel


class Wrapper:
    """Replaces a method of PreTrainedModel with `wrap(method)` while `is_needed()`, and must be harmless otherwise."""

    def __init__(self, name: str, wrap: Callable[[Any], Any], is_needed: Callable[[], object]) -> None:
        self.name, self.wrap, self.is_needed = name, wrap, is_needed
        self.stock: Any = None
        self.installed: Any = None
        self.lock = threading.Lock()

    def update(self) -> None:
        with self.lock:
            current = vars(PreTrainedModel)[self.name]
            if self.is_needed():
                if self.installed is None:
                    self.stock, self.installed = current, self.wrap(current)
                    setattr(PreTrainedModel, self.name, self.installed)
            elif current is self.installed:  # if other code has wrapped it since, it has to stay
                setattr(PreTrainedModel, self.name, self.stock)
                self.installed = None
