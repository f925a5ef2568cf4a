"""The package's layers import only downwards, with no cycle, and only `_compat` names other libraries' private parts.

The source is read, not run, so imports inside functions and under TYPE_CHECKING count too.
"""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fusedlm"
PUBLIC = {"", "__main__", "_check", "_checkpoint_guard", "_run", "functional", "nn", "quantization", "ulysses"}
LAYERS = [{"_compat", "_fallback"}, {"_C"}, {"_ops"}, {"_blocks"}, {"_engine"}, {"_hf"}, PUBLIC]  # from the bottom
LIBRARIES = {"torch", "transformers", "peft", "trl"}
WITHOUT_TRANSFORMERS = {"_ops", "_blocks", "_engine"}


class Sources:
    """Syntax trees by module name. The argument maps a path inside the package to its text."""

    def __init__(self, texts):
        paths = {path: ("fusedlm", *Path(path).with_suffix("").parts) for path in texts}
        names = {path: ".".join(parts).removesuffix(".__init__") for path, parts in paths.items()}
        self.trees = {names[path]: ast.parse(text) for path, text in texts.items()}
        self.packages = {names[path]: parts[:-1] for path, parts in paths.items()}

    def imports(self, module):
        """Each dotted name that it imports, with the local name and what that stands for."""
        for node in ast.walk(self.trees[module]):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    root = alias.name.partition(".")[0]
                    yield alias.name, alias.asname or root, alias.name if alias.asname else root
            elif isinstance(node, ast.ImportFrom):
                package = self.packages[module]
                base = package[: len(package) + 1 - node.level] if node.level else ()
                for alias in node.names:
                    name = ".".join(filter(None, (*base, node.module, alias.name)))
                    yield name, alias.asname or alias.name, name

    def dependencies(self, module):
        """Our own modules among those."""
        names = (name for name, _, _ in self.imports(module) if name.partition(".")[0] == "fusedlm")
        return {name if name in self.trees else name.rpartition(".")[0] for name in names} - {module}

    def mentions(self, module):
        """The dotted names that it imports, and those that it reaches from them by attribute or by `getattr`."""
        imports = list(self.imports(module))
        meanings = {local: meaning for _, local, meaning in imports}

        def dotted(node):
            match node:
                case ast.Name(id=name):
                    return meanings.get(name)
                case (
                    ast.Attribute(value=owner, attr=name)
                    | ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=str(name)), *_])
                ):
                    return (base := dotted(owner)) and f"{base}.{name}"

        return {name for name, _, _ in imports} | set(filter(None, map(dotted, ast.walk(self.trees[module]))))


def part_of(module):
    return [*module.split("."), ""][1]


def upward_imports(sources):
    heights = {part: height for height, parts in enumerate(LAYERS) for part in parts}
    if unplaced := [f"{module} is in no layer" for module in sources.trees if part_of(module) not in heights]:
        return unplaced
    return [
        f"{module} imports {other}"
        for module in sources.trees
        for other in sorted(sources.dependencies(module))
        if heights[part_of(other)] > heights[part_of(module)]
    ]


def cycles(sources):
    try:
        graphlib.TopologicalSorter({module: sources.dependencies(module) for module in sources.trees}).prepare()
    except graphlib.CycleError as error:
        return [" imports ".join(reversed(error.args[1]))]
    return []


def private_symbols(sources):
    return [
        f"{module} names {name}"
        for module in sources.trees
        if part_of(module) != "_compat"
        for name in sorted(sources.mentions(module))
        if name.partition(".")[0] in LIBRARIES
        if any(word.startswith("_") and not word.endswith("__") for word in name.split("."))
    ]


def transformers_below_hf(sources):
    above = LIBRARIES - {"torch"}
    return [
        f"{module} imports {name}"
        for module in sources.trees
        if part_of(module) in WITHOUT_TRANSFORMERS
        for name, _, _ in sources.imports(module)
        if name.removeprefix("fusedlm._compat.").partition(".")[0].rstrip("4") in above
    ]


RULES = [upward_imports, cycles, private_symbols, transformers_below_hf]


@pytest.fixture(scope="module")
def package():
    files = (*PACKAGE.rglob("*.py"), *PACKAGE.glob("*.pyi"))
    return Sources({path.relative_to(PACKAGE): path.read_text() for path in sorted(files)})


@pytest.mark.parametrize("rule", RULES)
def test_the_package_keeps_the_rule(rule, package):
    assert "fusedlm._hf.patch" in package.trees
    assert not (faults := rule(package)), "\n".join(faults)


SOUND = {
    "__init__.py": "from fusedlm._hf.a import patch",
    "functional.py": "from fusedlm._ops import a",
    "_compat/torch.py": "import torch\nmode = torch._C.mode",
    "_compat/transformers.py": "import transformers",
    "_hf/a.py": "import torch\nfrom . import b\ntorch.__version__, torch.nn.Module()._modules",
    "_hf/b.py": "from fusedlm._ops.a import norm",
    "_ops/a.py": "from fusedlm._compat.torch import mode",
}


@pytest.mark.parametrize(
    ("rule", "path", "text"),
    [
        (upward_imports, "_hf/c.py", "from fusedlm import functional"),
        (upward_imports, "_hf/c.py", "import fusedlm"),
        (upward_imports, "_ops/b.py", "def f():\n    from .._hf.b import x"),
        (upward_imports, "_compat/peft.py", "import fusedlm._ops.a"),
        (upward_imports, "_elsewhere.py", ""),
        (cycles, "_hf/b.py", "def f():\n    from fusedlm._hf import a"),
        (cycles, "_hf/b.py", "if TYPE_CHECKING:\n    from .a import patch"),
        (private_symbols, "_hf/b.py", "import torch.nn\ntorch._C._mode()"),
        (private_symbols, "_hf/b.py", "from torch.utils._pytree import tree_leaves"),
        (private_symbols, "_ops/a.py", "from torch import Tensor as T\ngetattr(T, '_make_subclass')"),
        (private_symbols, "functional.py", "from trl.trainer import _loss"),
        (transformers_below_hf, "_ops/a.py", "from transformers import Cache"),
        (transformers_below_hf, "_ops/a.py", "from fusedlm._compat import transformers"),
    ],
)
def test_a_planted_fault_breaks_its_rule_alone(rule, path, text):
    assert [each for each in RULES if each(Sources(SOUND | {path: text}))] == [rule]
