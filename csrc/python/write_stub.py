"""Rewrites the operations in fusedlm/_C.pyi from the tables in the built extension. Run it after changing a table."""

import textwrap
from pathlib import Path

from fusedlm import _C

STUB = Path(__file__).parents[2] / "fusedlm" / "_C.pyi"
_MARK = "# csrc/python/write_stub.py writes the rest.\n# fmt: off\n"
_TENSORS = {"in": "_In", "out": "_Out", "in-out": "_InOut"}
_OTHERS = {"dict": "_Struct", "list": "_Structs", "object": "object"}


def _declaration(operation: str) -> str:
    parameters = [
        f"{name}: {_TENSORS[access] if kind == 'Tensor' else _OTHERS.get(kind, f'{kind} | None')} = ..."
        for name, kind, access, _ in _C.parameters(operation)
    ]
    # Lines break only between parameters.
    unbroken = ", ".join(
        text.replace(" ", "~")
        for text in (
            f"def {operation}(arguments: _Struct = ..., /, *",
            *parameters,
            "**context: Any) -> int: ...",
        )
    )
    return textwrap.fill(unbroken, 120, subsequent_indent="    ", break_on_hyphens=False).replace("~", " ") + "\n"


def current_stub() -> str:
    return STUB.read_text().partition(_MARK)[0] + _MARK + "".join(map(_declaration, sorted(_C.call_counts())))


if __name__ == "__main__":
    STUB.write_text(current_stub())
