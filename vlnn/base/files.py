"""Paths as users give them, and writing a file whole."""

import os
from pathlib import Path
from typing import Any

from matlab_compat.atomic import replacing
from vlnn.base.errors import ArgumentError, ModelFileError

PathName = str | os.PathLike[str]


def checked_path(given: Any, name: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(f"{name} must be a path; got {given!r:.80}")
    return Path(os.path.expanduser(given))


def write_bytes(path: Path, content: bytes) -> None:
    """If it fails, a file already at `path` stays as it was."""
    try:
        with replacing(path) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise ModelFileError(f"cannot write {str(path)!r}: {error.strerror or error}") from error
