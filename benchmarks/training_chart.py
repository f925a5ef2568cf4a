"""Draws the training benchmark's results: `python benchmarks/training_chart.py RESULTS.json CHART.svg`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path

from training_results import LABELS, Cells, Results, against_peers, load, timed

# Middle tones, which can be read on white and on black.
COLOURS = {"fusedlm": "#e8590c", "compile": "#3b82d6", "liger": "#2f9e77", "liger-ce": "#9775d9", "stock": "#8b949e"}
COLOURS |= {"compile-fp8": "#15aabf", "compile-fp8-rowwise": "#d6609f"}
LINES = {"eager": "#c4cad1", "sdpa": COLOURS["stock"], "fusedlm": COLOURS["fusedlm"]}
INK = "#768390"
WIDTH, TOP, BAR, PITCH, GAP, SPAN, CURVE = 900, 84, 9, 11, 14, 190, 70
# Each panel's left edge, heading, figure and unit.
PANELS = (
    (200, "Step time, ms", "seconds", 1e-3),
    (560, "Peak memory above the weights, GiB", "bytes_above_weights", 2**30),
)


def text(x: float, y: float, content: str, size: int = 12, bold: bool = False, colour: str = INK) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.0f}" y="{y:.0f}" font-size="{size}" fill="{colour}"{weight}>{escape(content)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR}" rx="1.5" fill="{colour}"/>'


def bars(cells: Cells, left: int, top: int, figure: str, unit: float) -> Iterator[str]:
    """One row of one panel, on a scale of its own, and fusedlm's ratio to the best peer whether or not it wins."""
    longest = max(cell.get(figure, 0) for cell in cells.values())
    for index, (name, cell) in enumerate(cells.items()):
        y, width = top + index * PITCH, 0.0
        if figure in cell:
            width = SPAN * cell[figure] / longest
            yield box(left, y, width, COLOURS[name])
        label = f"{cell[figure] / unit:.1f}" if figure in cell else cell.get("error", "")
        yield text(left + width + 4, y + BAR - 1, label, 10, bold=name == "fusedlm")
    if found := against_peers(cells, figure):
        ratio, _ = found
        better, worse = ("faster", "slower") if figure == "seconds" else ("smaller", "larger")
        wins, loses = ratio < 0.995, ratio > 1.005
        verdict = f"{1 / ratio:.2f}x {better}" if wins else f"{ratio:.2f}x {worse}" if loses else "the same"
        yield text(left + SPAN + 42, top + 14, verdict, bold=True, colour=COLOURS["fusedlm"] if wins else INK)


def shown(cells: Cells) -> Cells:
    """In the legend's order. Compile has its faster attention."""
    compiled = [cells[name] for name in ("compile", "compile-sdpa") if "seconds" in cells.get(name, {})]
    best = {"compile": min(compiled, key=lambda cell: cell["seconds"])} if compiled else {}
    return {name: cell for name in COLOURS if (cell := (cells | best).get(name))}


def contexts(cells: Cells, top: int) -> Iterator[str]:
    """Only lengths at which a step has run."""
    lengths = {name: cells[name]["tokens"] for name in COLOURS if "tokens" in cells.get(name, {})}
    if lengths:
        yield text(10, top + 12, "Longest context, tokens", 13, bold=True)
        yield text(10, top + 28, "Longer is better")
    for index, (name, tokens) in enumerate(lengths.items()):
        y, width = top + 8 + index * PITCH, SPAN * tokens / max(lengths.values())
        yield box(PANELS[0][0], y, width, COLOURS[name])
        yield text(PANELS[0][0] + width + 4, y + BAR - 1, f"{tokens:,}", 10, bold=name == "fusedlm")


def loss_curves(curves: dict[str, list[list[float]]], top: int) -> Iterator[str]:
    """The first seed's. Each line is thinner than the one that it covers."""
    left, steps = PANELS[1][0], len(curves["eager"][0])
    low, high = (extreme(extreme(runs[0]) for runs in curves.values()) for extreme in (min, max))
    yield text(left, top + 12, f"Training loss over {steps} steps", 13, bold=True)
    yield text(left, top + 32, f"{high:.1f}", 10)
    yield text(left, top + 24 + CURVE, f"{low:.1f}", 10)
    for index, (name, colour) in enumerate(LINES.items()):
        points = " ".join(
            f"{left + 24 + SPAN * step / steps:.1f},{top + 24 + CURVE * (high - loss) / (high - low):.1f}"
            for step, loss in enumerate(curves[name][0])
        )
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{5 - 2 * index}"/>'
        yield text(left + SPAN + 42, top + 34 + 14 * index, name if name in LABELS else f"stock, {name}", colour=colour)


def draw(results: Results, curves: dict[str, list[list[float]]] | None = None) -> str:
    parts, x = [], 10
    for name, colour in COLOURS.items():
        parts += [box(x, 13, 18, colour), text(x + 24, 22, LABELS[name])]
        x += 50 + 7 * len(LABELS[name])
    parts.append(text(10, 44, "Shorter is better. Each row has its own scale. Ratios are to the row's best peer."))
    parts += [text(left, TOP - 14, heading, 13, bold=True) for left, heading, _, _ in PANELS]

    y, versions = TOP, set()
    for entry in timed(results).values():
        cells = shown(entry["cells"])
        if not cells:
            continue
        runs = [cell["run"].rpartition(", ")[0].partition(", ") for cell in cells.values()]
        versions |= {software for _, _, software in runs}
        parts.append(text(10, y + 40, ", ".join(sorted({card for card, _, _ in runs})), 9))
        model, _, batch = entry["title"].partition(", ")
        parts += [text(10, y + 12, model, 13, bold=True), text(10, y + 28, batch)]
        for left, _, figure, unit in PANELS:
            parts += bars(cells, left, y, figure, unit)
        y += max(4, len(cells)) * PITCH + GAP
    longest = list(contexts(results["context"]["cells"], y)) if "context" in results else []
    parts += [*longest, *(loss_curves(curves, y) if curves else ())]
    y += CURVE + 44 if curves else 3 * PITCH + GAP if longest else 0
    parts.append(text(10, y + 6, "; ".join(sorted(versions)), 11))
    size = f'width="{WIDTH}" height="{y + 16}" viewBox="0 0 {WIDTH} {y + 16}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Helvetica, Arial, sans-serif" role="img">'
    return "\n".join([opening, "<title>Time and memory of a training step</title>", *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    parser.add_argument("--curves", type=Path, metavar="FILE", help="the losses that training_curves.py has written")
    options = parser.parse_args()
    losses = json.loads(options.curves.read_text()) if options.curves else None
    options.chart.write_text(draw(load(options.results), losses))
