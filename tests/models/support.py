"""The support table of docs/models.md, made from the sweep. Run this file to write it."""

import difflib
import functools
import re
from pathlib import Path

import transformers
from sweep import CAUSAL, StockError, sweep, types_with

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
HEADING = "## Causal language models\n"  # everything from here on is generated
RELEASE = "transformers " + ".".join(transformers.__version__.split(".")[:2])
COLUMNS = {
    "Norms": {"rms_norm", "layer_norm"},
    "Attention": {"attention"},
    "Loss": {"fused_linear_cross_entropy"},
    "RoPE": {"rope"},
    "Gated MLP": {"swiglu", "geglu"},
    "GELU": {"gelu"},
}
DEPTHS = {"Whole layers": "layer", "Skips padding": "skip_padding"}  # some calls of the sweep are not theirs to serve
BASIC = ("Norms", "Attention", "Loss")
FULL = (*BASIC, "RoPE", "Gated MLP")


@functools.cache
def swept(model_type):
    """The report's entries, from a model that has been found equal to stock. None if stock does not run."""
    try:
        return sweep(model_type)
    except StockError:
        return None


def wholly_fused(entries):
    """The columns in which every call of every module ran a kernel."""
    found = {name: [entry for entry in entries if entry.operation in group] for name, group in COLUMNS.items()}
    return {name for name, own in found.items() if own and all(entry.fused and not entry.fallbacks for entry in own)}


def count(columns):
    return sum(wholly_fused(swept(model_type) or []) >= set(columns) for model_type in types_with(CAUSAL))


def _has_depth(entries, operation):
    return {entry.fused for entry in entries if entry.operation == operation} == {True}


def _cell(entries, notes):
    """Adds any new reasons to `notes`."""
    reasons = sorted({reason for entry in entries for reason in (entry.reason, *entry.fallbacks) if reason})
    if not reasons:
        return "yes" if entries else ""
    numbers = sorted(notes.setdefault(reason, len(notes) + 1) for reason in reasons)
    some = any(entry.fused and not entry.fallbacks for entry in entries)
    return f"{'partly' if some else 'no'} ({', '.join(map(str, numbers))})"


def table():
    types, notes = types_with(CAUSAL), {}
    compared = [model_type for model_type in types if swept(model_type) is not None]
    rows = [["Type", *COLUMNS, *DEPTHS], ["---"] * (1 + len(COLUMNS) + len(DEPTHS))]
    for model_type in compared:
        groups = ([entry for entry in swept(model_type) if entry.operation in group] for group in COLUMNS.values())
        depths = ("yes" if _has_depth(swept(model_type), operation) else "" for operation in DEPTHS.values())
        rows.append([f"`{model_type}`", *(_cell(entries, notes) for entries in groups), *depths])
    lines = [
        HEADING,
        f"Of the {len(types)} types in {RELEASE}, {len(compared)} were compared with stock, and are equal to it.",
        f"{count(BASIC)} have their norms, attention and loss wholly fused, and {count(FULL)} of them RoPE and the "
        "gated MLP too.",
        "Numbers refer to the reasons below the table. A cell is empty where fusedlm found no such module, or in the",
        "last two columns, where the type lacks that depth: [whole layers](patching.md#whole-layers) or "
        "[padding](patching.md#padding).",
        "",
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
        *(f"{number}. {reason[0].upper()}{reason[1:]}." for reason, number in notes.items()),
        "",
        "Not compared, because the sweep cannot build or run the stock model at its size:",
        ", ".join(f"`{model_type}`" for model_type in types if model_type not in compared) + ".",
    ]
    return "\n".join(lines) + "\n"


def page():
    return PAGE.read_text().partition(HEADING)[0] + table()


def changes():
    """The lines in which the page differs from the installed release's results. Its number alone is no difference."""
    written = re.sub(r"(?<=types in )transformers [\d.]+", RELEASE, PAGE.read_text())
    return [line for line in difflib.ndiff(written.splitlines(), page().splitlines()) if line[0] in "+-"]


if __name__ == "__main__":
    PAGE.write_text(page())
