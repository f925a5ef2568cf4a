"""`fusedlm run`: a command, with every transformers model patched in each Python that it starts.

This file starts the command with `startup/` on PYTHONPATH, so that each Python imports the `sitecustomize` there. In
one that goes on to import transformers, that starts `guest`, which has the models patched and reports on them.
"""

import argparse
import dataclasses
import json
import os
import signal
import sys
from pathlib import Path

from fusedlm._hf.switches import Switches, nearest_switch

_STARTUP = str(Path(__file__).resolve().with_name("startup"))
_SWITCHES, _REPORTS = "FUSEDLM_RUN", "FUSEDLM_RUN_REPORTS"  # the variables that `sitecustomize` reads


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.allow_abbrev = "%(prog)s [SWITCH ...] COMMAND ...", False
    for field in dataclasses.fields(Switches):
        if isinstance(field.default, bool | None):
            default = {True: "on by default", False: "off by default", None: "by default, as suits the model"}[
                field.default
            ]
            parser.add_argument(_flag(field.name), action=argparse.BooleanOptionalAction, help=default)
        else:
            parser.add_argument(
                _flag(field.name), type=type(field.default), metavar="VALUE", help=f"default: {field.default}"
            )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")


def _hint(flag: str) -> str:
    name = flag.partition("=")[0].lstrip("-").replace("-", "_")
    prefix = "no_" * name.startswith("no_")
    nearest = nearest_switch(name.removeprefix(prefix))
    return f"Did you mean {_flag(prefix + nearest)}?" if nearest else "`fusedlm run --help` lists the switches."


def run(parser: argparse.ArgumentParser, options: argparse.Namespace, unknown: list[str]) -> int:
    """Becomes the command, which so has this process's signals, streams and exit status. Returns if it cannot."""
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    switches = {field.name: getattr(options, field.name) for field in dataclasses.fields(Switches)}
    switches = {name: value for name, value in switches.items() if value is not None}
    if unknown:
        parser.error(f"unknown flag {unknown[0]}. {_hint(unknown[0])}")
    if not words or not words[0]:
        parser.error("a command is needed, as in `fusedlm run python train.py`")
    try:
        Switches.parse(switches)
    except (TypeError, ValueError) as error:
        parser.error(str(error))

    environment = {name: value for name, value in os.environ.items() if name != _REPORTS}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (_STARTUP, environment.get("PYTHONPATH"))))
    environment[_SWITCHES] = json.dumps(switches)
    # Python ignores these, and so would the command.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(words[0], words, environment)
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        hint = f". Did you mean `python {words[0]}`?" if words[0].endswith(".py") else ""
        print(f"{parser.prog}: cannot run {words[0]!r}: {error.strerror}{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
