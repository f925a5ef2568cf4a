"""Enters what the benchmarks have printed in docs/benchmarks.md: `python benchmarks/publish.py OUTPUT ...`.

A printed row goes to the page's table of the same header. It replaces the row with its first cell, or else is added.
The text round the tables, which names the machine and the versions, is left for you to check.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

Row = tuple[str, ...]
TABLE = re.compile(r"^(\|.*\|)\n\|[-| ]+\|\n((?:\|.*\|\n)*)", re.MULTILINE)


def _cells(line: str) -> Row:
    return tuple(cell.strip() for cell in line.split("|")[1:-1])


def _line(row: Row) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in row) + "\n"


def tables(text: str) -> Iterator[tuple[Row, list[Row]]]:
    """The header and the rows of each Markdown table."""
    for header, body in TABLE.findall(text):
        yield _cells(header), [_cells(line) for line in body.splitlines()]


def updated(page: str, output: str) -> str:
    """The page with the rows in `output`. Prints how much of each table is new."""
    printed = list(tables(output))

    def merge(match: re.Match[str]) -> str:
        ((header, old),) = tables(match[0])
        new = {row[0]: row for other, rows in printed if other == header for row in rows}
        if not new:
            print(f"unchanged: {header[0]}")
            return match[0]
        rows = {row[0]: row for row in old} | new
        print(f"{len(new)} of {len(rows)} rows are new: {header[0]}")
        return _line(header) + "|---" * len(header) + "|\n" + "".join(map(_line, rows.values()))

    return TABLE.sub(merge, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outputs", nargs="+", type=Path, metavar="OUTPUT", help="later files replace earlier rows")
    parser.add_argument("--page", type=Path, default=Path("docs/benchmarks.md"))
    options = parser.parse_args()
    output = "\n".join(path.read_text() for path in options.outputs)
    options.page.write_text(updated(options.page.read_text(), output))


if __name__ == "__main__":
    main()
