"""Reads and writes users' files: clear errors, and no half-written result."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tvm_ext.errors import Error

PathLike = str | os.PathLike[str]


def existing_file(path: PathLike) -> Path:
    found = Path(path)
    if found.is_dir():
        raise Error(f"{found}: is a folder, not a file")
    if not found.exists():
        raise Error(f"{found}: no such file")
    if not os.access(found, os.R_OK):
        raise Error(f"{found}: no permission to read it")
    return found


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A temporary path that replaces `path` only if the block finishes."""
    final = Path(path)
    temporary = final.parent / f".{uuid.uuid4().hex}.partial"
    try:
        yield temporary
        os.replace(temporary, final)
    except OSError as error:
        raise Error(f"{final}: cannot be written: {error.strerror or error}") from None
    finally:
        if temporary.exists():
            temporary.unlink()
