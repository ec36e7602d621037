"""Reads and writes users' files: clear errors, and no half-written result."""

import os
import uuid
from collections.abc import Iterable, Iterator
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
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{path}: cannot be written: {error.strerror or error}") from None


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A temporary path that replaces `path` only if the block finishes."""
    temporary = Path(path).parent / f".{uuid.uuid4().hex}.partial"
    try:
        with writing(path):
            yield temporary
            os.replace(temporary, path)
    finally:
        if temporary.exists():
            temporary.unlink()


def check_destination(path: PathLike, sources: Iterable[PathLike]) -> None:
    """Refuses, before long work starts, a path that cannot be written or would replace a source."""
    final = Path(path)
    if final.is_dir():
        raise Error(f"{final}: is a folder, not a file")
    if not final.parent.is_dir():
        raise Error(f"{final}: cannot be written: the folder {final.parent} does not exist")
    if any(final.resolve() == Path(source).resolve() for source in sources):
        raise Error(f"{final}: is one of the files being read: write to another")
