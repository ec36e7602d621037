"""Reads and writes users' files: clear errors, and no half-written result."""

import errno
import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tvm_ext.errors import Error, NoSuchFile

PathLike = str | os.PathLike[str]

_FULL = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def existing_file(path: PathLike) -> Path:
    found = Path(path)
    if found.is_dir():
        raise Error(f"{found}: is a folder, not a file")
    if not found.exists():
        raise NoSuchFile(f"{found}: no such file")
    if not os.access(found, os.R_OK):
        raise Error(f"{found}: no permission to read it")
    return found


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{path}: cannot be written: {error.strerror or error}") from None


def lack_of_space(error: Exception) -> str | None:
    """The system's words for a full disk, if they are in `error` or in a tool's output in it."""
    return next((words for words in _FULL if words in str(error)), None)


@contextmanager
def temporary_folder(free_bytes: int = 0) -> Iterator[Path]:
    """A full disk in the block, or fewer than `free_bytes` before it, is reported as that."""
    with writing("the temporary folder"):
        folder = tempfile.TemporaryDirectory()
    with folder:
        path = Path(folder.name)
        try:
            if shutil.disk_usage(path).free < free_bytes:
                raise OSError(_FULL[0])
            yield path
        except (OSError, RuntimeError, Error) as error:
            if reason := lack_of_space(error):
                advice = "free some space, or set TMPDIR"
                raise Error(
                    f"the temporary folder {path.parent} is full ({reason}): {advice}"
                ) from None
            raise


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A temporary path that replaces `path` only if the block finishes."""
    temporary = Path(path).parent / f".{uuid.uuid4().hex}.partial"
    try:
        with writing(path):
            yield temporary
            if os.path.isfile(path):
                shutil.copymode(path, temporary)
            os.replace(temporary, path)
    finally:
        if temporary.exists():
            temporary.unlink()


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """An empty folder on the same disk as `path`, from which finished files can be moved there."""
    temporary = (path if path.is_dir() else path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with writing(path):
            temporary.mkdir()
            yield temporary
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


class SharedFile(io.FileIO):
    """For reading. It keeps its own position, since a forked child shares the system's."""

    _position = 0

    def read(self, size: int | None = -1, /) -> bytes:
        size = os.fstat(self.fileno()).st_size if size is None or size < 0 else size
        data = os.pread(self.fileno(), size, self._position)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, os.fstat(self.fileno()).st_size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def __del__(self) -> None:
        self.close()


def check_destination(path: PathLike, sources: Iterable[PathLike]) -> None:
    """Refuses, before long work starts, a path that cannot be written or would replace a source."""
    final = Path(path)
    if final.is_dir():
        raise Error(f"{final}: is a folder, not a file")
    if not final.parent.is_dir():
        raise Error(f"{final}: cannot be written: the folder {final.parent} does not exist")
    if any(final.resolve() == Path(source).resolve() for source in sources):
        raise Error(f"{final}: is one of the files being read: write to another")


def beside(model: Path, location: str) -> Path:
    """The file that a model refers to, by ONNX Runtime's rule.

    Once links are followed, it must lie in the model's folder, or in that of the file which the
    model is a link to. Hugging Face's cache links both into one folder.
    """
    if os.path.isabs(location):
        raise Error(f"{location!r} is an absolute path")
    found = (model.parent / location).resolve()
    if not any(map(found.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise Error(f"{location!r} leads outside the model's folder")
    return existing_file(found)
