"""The private steps of transformers' from_pretrained. Importing this imports neither torch nor transformers."""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

LOADER = "_load_pretrained_model"  # the step with both the model and the files: a class or a static method, by release
IGNORED_IF_MISSING = "_keys_to_ignore_on_load_missing"


def around_loader(stock: Any, around: Callable[[dict[str, Any], Callable[[], Any]], Any]) -> Any:
    """A LOADER that returns `around(its arguments by name, a function that runs the stock one)`."""
    signature = inspect.signature(load := stock.__func__)

    @functools.wraps(load)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        return around(signature.bind(*args, **kwargs).arguments, lambda: load(*args, **kwargs))

    return type(stock)(load_weights)


def stored_keys(arguments: dict[str, Any]) -> set[str]:
    """The names of the tensors that LOADER is about to read."""
    if arguments["state_dict"] is not None:
        return set(arguments["state_dict"])
    read, files = sys.modules["transformers.modeling_utils"].load_state_dict, arguments["checkpoint_files"]
    weights_only = arguments["load_config"].weights_only
    return {key for file in files for key in read(file, map_location="meta", weights_only=weights_only)}


class _AfterImport:
    """A finder that leaves the finding to those after it, and calls back once one module has run."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, stock: Callable[[ModuleType], None], module: ModuleType) -> None:
        stock(module)
        if module.__name__ == self.name:  # a loader may serve many
            self.callback(module)


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back with the module now if it has been imported, and otherwise when it is."""
    if module := sys.modules.get(name):
        callback(module)
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))
