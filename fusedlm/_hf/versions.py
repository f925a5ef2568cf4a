"""Which releases of transformers can be patched."""

import importlib.metadata
import warnings

from packaging.version import Version

OLDEST = (4, 45)
NEWEST_TESTED = (5, 27)

_warned_about: set[Version] = set()


class UnsupportedVersionError(RuntimeError, AssertionError):
    """The installed transformers cannot be patched. Code written for verl catches this as an AssertionError."""


def _installed() -> Version:
    # Read from the metadata, since importing transformers takes seconds. Raises a ModuleNotFoundError if it is absent.
    return Version(importlib.metadata.version("transformers"))


def is_transformers_version_in_range(min_version: str | None = None, max_version: str | None = None) -> bool:
    """Whether the installed transformers lies between the bounds, both inclusive. None leaves a side open."""
    installed = _installed()
    recent_enough = min_version is None or Version(min_version) <= installed
    old_enough = max_version is None or installed <= Version(max_version)
    return recent_enough and old_enough


def check_transformers_version() -> None:
    """Raises outside the supported range, and warns once about a release newer than the last one tested."""
    installed = _installed()
    release = (installed.major, installed.minor)
    if release < OLDEST or installed.major > NEWEST_TESTED[0]:
        raise UnsupportedVersionError(
            f"fusedlm needs transformers>={OLDEST[0]}.{OLDEST[1]},<{NEWEST_TESTED[0] + 1}, but {installed} is installed"
        )
    if release > NEWEST_TESTED and installed not in _warned_about:
        _warned_about.add(installed)
        warnings.warn(
            f"fusedlm was tested up to transformers {NEWEST_TESTED[0]}.{NEWEST_TESTED[1]}, and {installed} is "
            "installed. Run `python -m fusedlm check MODEL` to compare your model with the stock one.",
            stacklevel=3,
        )
