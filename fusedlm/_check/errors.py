"""Why a comparison could not be made, in a line."""

import contextlib
from collections.abc import Iterator

import torch


class CheckError(Exception):
    """The comparison could not be made."""


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Each library that fetches, reads or runs a checkpoint has errors of its own."""
    try:
        yield
    except (CheckError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CheckError(f"{failure}: {str(error).strip() or type(error).__name__}") from error
