"""The pages of the manual, their code blocks, and a way to run a command from them. Needs only the standard library.

Run as a program, it prints the shell blocks that install something, for .ci/install to run.
"""

import os
import re
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
FENCED = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```\n", re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str
    after: str  # the rest of its section of the page

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def installs(self):
        return self.language == "sh" and re.search(r"\bpip ", self.code) is not None

    @property
    def runs_another(self):
        return self.language == "sh" and self.code.startswith("fusedlm run ")

    @property
    def shown_output(self):
        """What the page says that it prints, if it does."""
        match = FENCED.match(self.after.lstrip("\n"))
        return match[2] if match and match[1] == "text" else None


BLOCKS = [
    Block(page, text.count("\n", 0, match.start()) + 1, match[1], match[2], text[match.end() :].partition("\n## ")[0])
    for page, text in PAGES.items()
    for match in FENCED.finditer(text)
]


class OnlyTheFirstTest:
    def pytest_collection_finish(self, session):
        del session.items[1:]


def run_python(arguments, environment, folder, output):
    """Makes this process `python *arguments >> output`."""
    os.environ.update(environment)
    os.chdir(folder)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    if arguments[:2] == ["-m", "pytest"]:
        import pytest

        os.chdir(ROOT)
        sys.exit(pytest.main([*arguments[2:], "-p", "no:cacheprovider"], [OnlyTheFirstTest()]))
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    # With `set -e`, a failure before && would not end the script.
    print("".join(block.code.replace(" && ", "\n") for block in BLOCKS if block.installs), end="")
