"""Keeps compiled programs on disk, so that compiling the same model again needs no compiler."""

import contextlib
import functools
import hashlib
import logging
import os
import sys
import time
from pathlib import Path

from tvm_ext.errors import Error
from tvm_ext.hardware import host
from tvm_ext.runtime import artifact, building
from tvm_ext.runtime_rules.limits import default_threads
from tvm_ext.support.files import atomic, lack_of_space

_log = logging.getLogger(__name__)

_DEFAULT_BYTES = 2 << 30
_ABANDONED_SECONDS = 3600
_DIGEST_BYTES = 32
_SOURCE_SUFFIXES = (".py", ".cc", ".h")
# They change what the linker or nvcc makes.
_SETTINGS = ("CXX", "CUDA_HOME", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")


def capacity() -> int:
    setting = os.environ.get("TVM_EXT_CACHE_BYTES") or str(_DEFAULT_BYTES)
    if not setting.isdecimal():
        raise Error(f"TVM_EXT_CACHE_BYTES must be a number of bytes, not {setting!r}")
    return int(setting)


def is_usable() -> bool:
    """A user's own implementation or operator may change between compiles without a trace."""
    tables = map(sys.modules.get, ("tvm_ext.strategies", "tvm_ext.frontend.onnx.registry"))
    return capacity() > 0 and all(table is None or table.are_built_in() for table in tables)


@functools.cache
def _compiler_digest() -> str:
    """The source counts as well as the version, since a checkout changes within one."""
    digest, package = hashlib.sha256(repr(artifact.versions()).encode()), Path(__file__).parents[1]
    # In a checkout those two are links, which rglob does not follow.
    for folder in (package, package / "schedules", package / "strategies"):
        for path in sorted(x for x in folder.rglob("*") if x.suffix in _SOURCE_SUFFIXES):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def entry(*parts: object) -> Path:
    """Where the program is kept that this compiler on this machine makes of `parts`."""
    machine = (host.cpu_name(), sorted(host.features()), host.l2_bytes(), default_threads())
    settings = [os.environ.get(name) for name in _SETTINGS]
    # Code for a stated level runs on any such machine, whichever one it was planned for.
    place = (host.architecture(), level) if (level := host.stated_level()) else (machine, settings)
    return _path(".tvmx", _compiler_digest(), place, *parts)


def fact_entry(*parts: object) -> Path:
    """Where something is kept that was learned from a model's file."""
    return _path(".fact", _compiler_digest(), *parts)


def _path(suffix: str, *key: object) -> Path:
    return _folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:40]}{suffix}"


def _note_use(path: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only cache evicts nothing
        os.utime(path)


def fetch(path: Path, loads: artifact.Accept = lambda platform: False) -> artifact.Contents | None:
    """A damaged entry, or one that another process evicts meanwhile, is a miss."""
    _note_use(path)
    try:
        return artifact.read(path, loads)
    except (OSError, Error):
        return None


def store(path: Path, contents: artifact.Contents) -> None:
    """Does nothing without a linker or a writable folder. A build that fails is raised."""
    if not building.compiler():
        return
    size = sum(len(x.binary()) for x in contents.programs)
    size += sum(y.size for x in contents.programs for y in x.weights.entries if y.blob)
    try:
        path.parent.mkdir(_folder_mode(), parents=True, exist_ok=True)
        if size < capacity():
            artifact.write(contents, path, with_source=True)
        evict()
    except (OSError, Error) as error:
        if reason := lack_of_space(error):
            _log.warning("the compile cache in %s was not written: %s", path.parent, reason)
        elif host.stated_level() and contents.source:
            _log.warning("the compile cache in %s lacks this model, and is read-only", path.parent)


def kernel_entry(target: str, digest: str) -> Path:
    """Where a kernel's machine code is kept. It follows from the kernel, whatever made that."""
    return _path(".o", _tvm_versions(), target, digest)


def fetch_bytes(path: Path) -> bytes | None:
    """An entry starts with the digest of the rest, and a damaged one is a miss."""
    _note_use(path)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def store_bytes(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError, Error):
        path.parent.mkdir(_folder_mode(), parents=True, exist_ok=True)
        with atomic(path) as temporary:
            Path(temporary).write_bytes(hashlib.sha256(code).digest() + code)


@functools.cache
def _tvm_versions() -> list[str]:
    return [version for name, version in artifact.versions().items() if name != "tvm-ext"]


def _folder() -> Path:
    return building.cache_folder() / "models"


def _folder_mode() -> int:
    """The entries hold users' weights. Only a cache that is made to be shipped is for others."""
    return 0o755 if host.stated_level() else 0o700


def evict() -> None:
    """The least recently used go first. A reader's open file outlives its name."""
    found = []
    for path in _folder().glob("*"):
        with contextlib.suppress(FileNotFoundError):
            found.append((path.stat().st_mtime, path.stat().st_size, path))
    total = 0
    for used, size, path in sorted(found, reverse=True):
        if path.suffix in (".tvmx", ".o", ".fact"):
            total += size
            if total > capacity():
                path.unlink(missing_ok=True)
        elif path.suffix == ".partial" and time.time() - used > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
