"""Draws the training benchmark's results: `python benchmarks/training_chart.py RESULTS.json CHART.svg`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from html import escape
from pathlib import Path

from training_results import LABELS, Cells, Results, against_peers, load, timed

# Middle tones, which can be read on white and on black.
COLOURS = {"fusedlm": "#e8590c", "compile": "#3b82d6", "liger": "#2f9e77", "liger-ce": "#9775d9", "stock": "#8b949e"}
INK = "#768390"
WIDTH, TOP, BAR, PITCH, GAP, SPAN = 900, 84, 9, 11, 14, 190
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
        verdict = f"{1 / ratio:.2f}x {better}" if ratio < 1 else f"{ratio:.2f}x {worse}"
        yield text(left + SPAN + 42, top + 14, verdict, bold=True, colour=COLOURS["fusedlm"] if ratio < 1 else INK)


def draw(results: Results) -> str:
    parts, x = [], 10
    for name, colour in COLOURS.items():
        parts += [box(x, 13, 18, colour), text(x + 24, 22, LABELS[name])]
        x += 50 + 7 * len(LABELS[name])
    parts.append(text(10, 44, "Shorter is better. Each row has its own scale. Ratios are to the row's best peer."))
    parts += [text(left, TOP - 14, heading, 13, bold=True) for left, heading, _, _ in PANELS]

    y, machines = TOP, set()
    for entry in timed(results).values():
        cells = {name: entry["cells"][name] for name in COLOURS if name in entry["cells"]}
        if not cells:
            continue
        machines |= {cell["run"].rpartition(", ")[0] for cell in cells.values()}
        model, _, batch = entry["title"].partition(", ")
        parts += [text(10, y + 12, model, 13, bold=True), text(10, y + 28, batch)]
        for left, _, figure, unit in PANELS:
            parts += bars(cells, left, y, figure, unit)
        y += max(3, len(cells)) * PITCH + GAP
    parts.append(text(10, y + 6, "; ".join(sorted(machines)), 11))
    size = f'width="{WIDTH}" height="{y + 16}" viewBox="0 0 {WIDTH} {y + 16}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="Helvetica, Arial, sans-serif" role="img">'
    return "\n".join([opening, "<title>Time and memory of a training step</title>", *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    options.chart.write_text(draw(load(options.results)))
